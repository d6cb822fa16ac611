"""What the checker concludes about a design."""

from typing import Any, Literal

import msgspec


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
