"""Checks that copying an array, where Python would have shared it, cannot be noticed.

A name that a loop or a branch gives another array has one array of its own, and each assignment copies into that. The
copy and its source are then twins. Writing into one leaves the other stale, and nothing may read a stale array.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from meshloom.errors import Span
from meshloom.frontend.core.values import Renewal
from meshloom.ir import walk
from meshloom.ir.function import Assign, If, Stmt, Store


class Stale(NamedTuple):
    """`array` missed the write to its twin at `span`. It is refreshed later if the twin `is_borrowed` from it."""

    array: str
    twin: str
    span: Span
    is_borrowed: bool


@dataclass
class _SharingState:
    twins: set[tuple[str, str]] = field(default_factory=set)
    lasting: set[tuple[str, str]] = field(default_factory=set)  # the twins that are not just borrowed
    stale: set[Stale] = field(default_factory=set)

    def copy(self) -> "_SharingState":
        return _SharingState(set(self.twins), set(self.lasting), set(self.stale))

    def absorb(self, other: "_SharingState") -> bool:
        is_news = not (other.twins <= self.twins and other.lasting <= self.lasting and other.stale <= self.stale)
        self.twins |= other.twins
        self.lasting |= other.lasting
        self.stale |= other.stale
        return is_news


def first_stale(body: Iterable[Stmt], marks: Mapping[str, Renewal], outputs: set[str]) -> Stale | None:
    """`marks` has the meaning of each variable whose assignment marks a renewal. `outputs` are read at the end."""
    if not any(mark.source for mark in marks.values()):
        return None
    noticed: list[Stale] = []
    filling: set[str] = set()
    heads: dict[int, _SharingState] = {}

    def read(names: set[str], state: _SharingState) -> None:
        noticed.extend(sorted(each for each in state.stale if each.array in names))

    def renew(mark: Renewal, state: _SharingState) -> None:
        event, array, source = mark
        (filling.add if event == "filling" else filling.discard)(array)
        if event == "refreshed":
            state.stale = {each for each in state.stale if not (each.is_borrowed and each[:2] == (array, source))}
            return
        if event == "borrowed":
            state.lasting.discard((array, str(source)))
            return
        shared = {other for one, other in state.twins if one == source} | {source}
        if event == "new":
            state.twins = {pair for pair in state.twins if array not in pair}
            state.lasting &= state.twins
            state.stale = {each for each in state.stale if each.array != array}
        pairs = {pair for other in shared - {array} if other for pair in ((array, other), (other, array))}
        state.twins |= pairs
        state.lasting |= pairs

    def run(statements: Iterable[Stmt], state: _SharingState) -> None:
        for statement in statements:
            if state.stale:
                read(walk.reads(*walk.operands(statement)), state)
            if isinstance(statement, Assign) and (mark := marks.get(statement.target.name)):
                renew(mark, state)
            elif isinstance(statement, Store) and (written := statement.array) not in filling:
                state.stale |= {
                    Stale(other, one, statement.span, (one, other) not in state.lasting)
                    for one, other in state.twins
                    if one == written
                }
            elif isinstance(statement, If):
                other = state.copy()
                run(statement.then, state)
                run(statement.otherwise, other)
                state.absorb(other)
            elif blocks := walk.blocks(statement):
                head = heads.setdefault(id(statement), _SharingState())
                is_news = head.absorb(state) or not (head.twins or head.stale)
                while is_news:
                    run(blocks[0], inside := head.copy())
                    is_news = head.absorb(inside)
                state.absorb(head)
                read(walk.reads(*walk.operands(statement)), state)

    run(body, end := _SharingState())
    read(outputs, end)
    return noticed[0] if noticed else None
