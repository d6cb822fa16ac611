"""What the experiments on a chip found, in words."""

from collections.abc import Sequence
from typing import Any

import msgspec

WORTHWHILE = 1.05
"""The least speedup for which a change is advised."""


class WhatIf(msgspec.Struct, frozen=True):
    """A change to the target, as `--set` takes it, and how many times as fast the workload then is."""

    set: dict[str, Any]
    speedup: float


def doubled(tried: WhatIf) -> str:
    first, *others = tried.set
    if first.endswith(".at"):
        return f"the elements of {first.removesuffix('.at')}"
    return f"{first} (with {' and '.join(others)})" if others else first


def doubling(tried: WhatIf) -> str:
    return f"Doubling {doubled(tried)} makes it {tried.speedup:.2f}x as fast"


def conclusion(ranked: Sequence[WhatIf]) -> str:
    if ranked and ranked[0].speedup >= WORTHWHILE:
        return f"of all the chip's resources, doubling {doubled(ranked[0])} gains most: {ranked[0].speedup:.2f}x."
    return f"no single resource of the chip, doubled, gains {WORTHWHILE - 1:.0%}."


def concluding_sentence(ranked: Sequence[WhatIf]) -> str:
    text = conclusion(ranked)
    return text[0].upper() + text[1:]


def listed(ranked: Sequence[WhatIf] | None) -> str:
    if ranked is None:
        return "--what-if finds which of the chip's resources would make it faster"
    gaining = [f"{doubled(each)} {each.speedup:.2f}x" for each in ranked if each.speedup >= WORTHWHILE]
    rest = len(ranked) - len(gaining)
    others = f"{rest} {'other ' if gaining else ''}resources under {WORTHWHILE}x"
    return "doubled: " + "; ".join(gaining + ([others] if rest else []))
