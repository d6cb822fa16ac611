"""What the checkers have found so far."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, TypeVar

from meshloom.design.certificate import Certificate

T = TypeVar("T")

MAX_FAILURES = 20


class Refuted(Exception):
    """Ends a check that has found a fault and cannot go on."""


class Undecided(Exception):
    """Ends a check that can neither prove nor refute its claim."""


def require(condition: object, fault: str) -> None:
    if not condition:
        raise Refuted(fault)


def expect(value: object, kind: type[T], fault: str) -> T:
    """The value, which is refuted unless it is a `kind`."""
    if not isinstance(value, kind):
        raise Refuted(fault)
    return value


@contextmanager
def blaming(who: str) -> Iterator[None]:
    """A refutation from inside starts with `who`."""
    try:
        yield
    except Refuted as fault:
        raise Refuted(f"{who} {fault}") from None


@dataclass
class Findings:
    """Every checker writes here. `steps` counts checks, and `vars` the symbolic values of up to `width` bits."""

    proves: list[str] = field(default_factory=list)
    assumes: list[str] = field(default_factory=list)
    refutations: list[str] = field(default_factory=list)
    unknowns: list[str] = field(default_factory=list)
    counterexample: dict[str, Any] | None = None
    steps: int = 0
    vars: int = 0
    width: int = 0

    @property
    def failed(self) -> bool:
        return bool(self.refutations or self.unknowns)

    def prove(self, claim: str) -> None:
        self.proves.append(claim)

    def assume(self, assumption: str) -> None:
        self.assumes.append(assumption)

    def refute(self, fault: str, counterexample: dict[str, Any] | None = None) -> None:
        self.refutations.append(fault)
        self.counterexample = self.counterexample or counterexample

    def unknown(self, reason: str) -> None:
        self.unknowns.append(reason)

    def check(self, condition: object, fault: str) -> bool:
        """One step: refutes with `fault` unless `condition` holds, and says whether it did hold."""
        self.steps += 1
        if not condition:
            self.refute(fault)
        return bool(condition)

    def certificate(self) -> Certificate:
        failures = list(dict.fromkeys([*self.refutations, *(f"unknown: {reason}" for reason in self.unknowns)]))
        if len(failures) > MAX_FAILURES:
            failures[MAX_FAILURES:] = [f"and {len(failures) - MAX_FAILURES} more"]
        return Certificate(
            verdict="refuted" if self.refutations else "unknown" if self.unknowns else "proved",
            proves=tuple(dict.fromkeys(self.proves)),
            steps=self.steps,
            vars=self.vars,
            rechecked=not self.failed,
            width=self.width,
            assumes=tuple(dict.fromkeys(self.assumes)),
            failures=tuple(failures),
            counterexample=self.counterexample,
        )
