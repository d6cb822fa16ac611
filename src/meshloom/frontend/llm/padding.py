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
    """A head of keys is copied only to chips that would have none, so no chip's cache grows as chips are added."""

    def up(size: int) -> int:
        return ceil_div(size, chips) * chips

    copies = max(1, min(model.group, chips // model.kv_heads))
    kv_heads, group = up(model.kv_heads * copies), ceil_div(model.group, copies)
    return Evened(copies, kv_heads, group, up(model.intermediate), up(model.vocabulary))
