"""Every error that a user can see."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple, Self


class Span(NamedTuple):
    """A place in a user's file. Lines and columns count from 1; 0 means unknown."""

    file: str = ""
    line: int = 0
    column: int = 0

    def __str__(self) -> str:
        return ":".join(str(part) for part in self if part)


class MeshloomError(Exception):
    """The base of all errors. `details` are the further keys of the JSON form."""

    kind: ClassVar[str]
    exit_code: ClassVar[int]

    def __init__(self, message: str, **details: Any) -> None:
        super().__init__(message)
        self.message = message
        self.details = {key: value for key, value in details.items() if value}

    def as_dict(self) -> dict[str, Any]:
        return {"kind": self.kind, "message": self.message, **self.details}

    def within(self, layer: str) -> Self:
        """The same error, saying which layer of a graph it is in."""
        self.message = f"layer '{layer}': {self.message}"
        self.args = (self.message,)
        self.details["layer"] = layer
        return self

    def located(self, layer: str) -> Self:
        """The same error, with its line or else with the layer that it is in."""
        return self if "line" in self.details else self.within(layer)


class CheckFailed(MeshloomError):
    """A mismatch, a deadlock or a refuted certificate."""

    kind = "check_failed"
    exit_code = 1


class BadInput(MeshloomError):
    """A file, an option or a program is wrong. Give the `span`, or the `field`, that is at fault."""

    kind = "bad_input"
    exit_code = 2

    def __init__(self, message: str, span: Span | None = None, *, field: str | None = None) -> None:
        span = span or Span()
        super().__init__(f"{span}: {message}" if any(span) else message, field=field, **span._asdict())


class Refused(MeshloomError):
    """The target cannot do it. `missing` lists each lacking capability or exhausted resource."""

    kind = "refused"
    exit_code = 3

    def __init__(self, message: str, missing: Iterable[str] = ()) -> None:
        self.missing = list(missing)
        super().__init__(message, missing=self.missing)

    def at(self, span: Span) -> Self:
        """The same refusal, with the place in its details."""
        self.details |= {key: value for key, value in span._asdict().items() if value}
        return self


@contextmanager
def in_layer(name: str) -> Iterator[None]:
    """Any error says which layer of a graph it is in."""
    try:
        yield
    except MeshloomError as error:
        raise error.within(name) from None


def exhausted(what: str, resource: str, needed: int, available: int) -> Refused:
    """The refusal for `what`, which needs more of a resource than the target has."""
    shortage = f"{resource}: needs {needed}, has {available}"
    return Refused(f"{what} does not fit ({shortage})", [shortage])


def out_of_memory(what: str) -> Refused:
    return Refused(f"{what} needs more memory than this process can get; use a smaller size", ["host memory"])


MALFORMED = (ArithmeticError, AssertionError, AttributeError, LookupError, StopIteration, TypeError, ValueError)
"""What code that trusts a design raises when the design's parts contradict each other."""


def follows_interrupt(error: BaseException) -> bool:
    """Ctrl-C inside an import or a native library may come out as any error."""
    return isinstance(error, KeyboardInterrupt) or any(
        map(follows_interrupt, filter(None, {error.__cause__, error.__context__} - {error}))
    )


def suggest(name: str, valid: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest valid one, or else all of them."""
    from difflib import get_close_matches

    names = {option.lower(): option for option in valid}
    nearest = get_close_matches(name.lower(), names, n=1)
    return f"did you mean '{names[nearest[0]]}'?" if nearest else f"valid names: {', '.join(names.values()) or 'none'}"


def abridged(names: Sequence[str], most: int) -> str:
    """A list of the first few names, and how many more there are."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def printable(text: str) -> str:
    """A user's text with its control characters spelled out, so that it cannot drive the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def flag_of(name: str) -> str:
    """An option as the command line spells it."""
    return f"--{name.replace('_', '-')}"
