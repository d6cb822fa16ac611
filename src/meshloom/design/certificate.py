"""What the checker concludes about a design."""

from typing import Any, Literal

import msgspec

from meshloom.errors import CheckFailed


class Certificate(msgspec.Struct, frozen=True):
    """`proves` lists what was shown, in `steps` checks over `vars` symbolic values of `width` bits.

    `rechecked` is true only with the verdict "proved". Otherwise `failures` says what was refuted or left unknown,
    and `counterexample` holds arguments that show a refuted equivalence.
    """

    verdict: Literal["proved", "refuted", "unknown"]
    proves: tuple[str, ...]
    steps: int
    vars: int
    rechecked: bool
    width: int
    assumes: tuple[str, ...]
    failures: tuple[str, ...] = ()
    counterexample: dict[str, Any] | None = None

    @property
    def claims(self) -> list[str]:
        """The kinds of thing that it proves, each once."""
        return list(dict.fromkeys(claim.partition(":")[0] for claim in self.proves))

    @property
    def complaint(self) -> str:
        """The verdict with its failures, for one that is not proved."""
        return f"{self.verdict}: {'; '.join(self.failures)}"

    def unless_refuted(self) -> "Certificate":
        """Itself, for a design that may be reported. A refuted one is an error."""
        if self.verdict == "refuted":
            raise CheckFailed(f"the design is {self.complaint}", certificate=self)
        return self
