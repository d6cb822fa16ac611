"""A model's sizes, evened out so that several chips take equal shares."""

from typing import NamedTuple

from meshloom.frontend.llm.architecture import Architecture
from meshloom.ir.rounding import ceil_div


class Evened(NamedTuple):
    """Each head of keys and values has `copies`, among which its queries are dealt, `group` to each. Whatever more
    is needed to make up the sizes has weights of zero."""

    copies: int
    kv_heads: int
    group: int
    intermediate: int
    vocabulary: int


def evened(model: Architecture, chips: int) -> Evened:
    """With the fewest heads of queries, and then of keys."""

    def up(size: int) -> int:
        return ceil_div(size, chips) * chips

    choices = (
        Evened(
            copies,
            up(model.kv_heads * copies),
            ceil_div(model.group, copies),
            up(model.intermediate),
            up(model.vocabulary),
        )
        for copies in range(1, min(model.group, chips) + 1)
    )
    return min(choices, key=lambda each: (each.kv_heads * each.group, each.kv_heads))
