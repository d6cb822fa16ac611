"""Groups the cells of a nest's recurrences, so that the way round each passes through few compute units.

A value takes all of a unit's stages to pass through it, however few it uses. So each cell on a cycle starts in a group
of its own, and two groups join, on the costliest cycle first, wherever they fit one unit and no loop gets slower. That
is Sarkar's edge zeroing. Last, groups that feed the same one join. The latencies here are rough: the timetable has
the last word.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import combinations, groupby
from typing import NamedTuple

from meshloom.mapping.lowering.nest import Item, NestLoop

MAX_CELLS = 64
"""On the cycles of one nest. With more, they are not grouped."""
_GROUP_COST = 0.01
"""More groups are harder to place side by side."""


class Link(NamedTuple):
    """`after` waits `cycles` for `before`; with a `loop`, for that of its previous trip."""

    before: Item
    after: Item
    cycles: int
    loop: NestLoop | None = None


Ends = tuple[int, int]


Groups = Mapping[Item, list[Item]]
"""The group of each cell on a cycle, in the order of a trip."""


class Recurrences:
    """The cycles among some `items`, which are in the order of a trip. `upstream` has for each item a bit for every
    item on a cycle that it waits for: two cells that differ in this could close a new cycle if they shared a unit."""

    def __init__(self, items: Sequence[Item], links: Sequence[Link]) -> None:
        self._items, self._number = items, {item: at for at, item in enumerate(items)}
        numbered = [(self._number[before], self._number[after], cycles, loop) for before, after, cycles, loop in links]
        sources = _sources(len(items), [link[:2] for link in numbered])
        self._cyclic = sum(1 << at for at, own in enumerate(sources) if own >> at & 1)
        self.upstream = {item: own & self._cyclic for item, own in zip(items, sources, strict=True)}
        self._links = [link for link in numbered if sources[link[0]] >> link[1] & 1]

    def grouped(
        self, cells: Iterable[Item], trips: Mapping[NestLoop, int], can_share: Callable[[list[Item]], bool]
    ) -> tuple[int, Groups]:
        """About the cycles of all `trips`, and the groups. `can_share` says whether some cells may have one unit."""
        self._cells = [at for at in map(self._number.__getitem__, cells) if self._cyclic >> at & 1]
        self._trips, self._can_share = trips, can_share
        tries = (self._joined(direction) for direction in (1, -1) if 0 < len(self._cells) <= MAX_CELLS)
        cycles, found = min(tries, key=lambda each: each[0] * (1 + _GROUP_COST * len(each[1])), default=(0, {}))
        named = ([self._items[at] for at in members] for members in found.values())
        return cycles, {cell: group for group in named for cell in group}

    def _joined(self, direction: int) -> tuple[int, dict[int, list[int]]]:
        """The cycles of all trips and the groups, which go by their first cells. Of links that cost the same, the first
        is taken, or in the other `direction` the last."""
        groups = {cell: [cell] for cell in self._cells}
        group_of, refused = list(range(len(self._items))), set[tuple[int, ...]]()
        timed = self._timed(group_of)
        while timed:
            cost, urgency = timed
            feeders = groupby(sorted(urgency, key=lambda ends: ends[::-1]), lambda ends: ends[1])
            siblings = [(a[0], b[0]) for _, links in feeders for a, b in combinations(links, 2)]
            urgency = dict.fromkeys(siblings, -1) | urgency
            for ends in sorted(urgency, key=lambda ends: (-urgency[ends], direction * ends[0], direction * ends[1])):
                members = sorted(at for end in ends for at in groups[end])
                if tuple(members) not in refused and self._can_share([self._items[at] for at in members]):
                    joined = [members[0] if group in ends else group for group in group_of]
                    if (timed := self._timed(joined)) and timed[0] <= cost:
                        del groups[max(ends)]
                        groups[members[0]], group_of = members, joined
                        break
                refused.add(tuple(members))
            else:
                return cost, groups
        return 0, {}

    def _timed(self, group_of: list[int]) -> tuple[int, dict[Ends, int]] | None:
        """The cycles of all trips, and for each two linked groups those of the costliest cycle through the link. None
        if a group would wait for itself."""
        onward: dict[int, dict[int, int]] = defaultdict(dict)
        closing: dict[tuple[int, NestLoop], dict[int, int]] = defaultdict(dict)
        for first, second, cycles, loop in self._links:
            before, after = group_of[first], group_of[second]
            if loop:
                closing[after, loop][before] = cycles
            elif before != after:
                onward[before][after] = max(cycles, onward[before].get(after, 0))
        if (ordered := _in_order(onward)) is None:
            return None
        cells = {group_of[at] for at in self._cells}
        urgency = {(before, after): 0 for before, after, _ in ordered if before in cells and after in cells}
        iis: dict[NestLoop, int] = defaultdict(int)
        for (head, loop), tails in closing.items():
            since, until = {head: 0}, dict(tails)
            for before, after, cycles in ordered:
                if before in since:
                    since[after] = max(since.get(after, 0), since[before] + cycles)
            for before, after, cycles in reversed(ordered):
                if after in until and before in since:
                    until[before] = max(until.get(before, 0), until[after] + cycles)
                    if (before, after) in urgency:
                        length = since[before] + cycles + until[after]
                        urgency[before, after] = max(urgency[before, after], length * self._trips[loop])
            iis[loop] = max(iis[loop], until.get(head, 0))
        return sum(ii * self._trips[loop] for loop, ii in iis.items()), urgency


def _sources(count: int, links: list[Ends]) -> list[int]:
    """For each item, a bit for every item from which links lead to it."""
    sources, before = [0] * count, list[int]()
    while sources != before:
        before = list(sources)
        for first, second in links:
            sources[second] |= sources[first] | 1 << first
    return sources


def _in_order(onward: Mapping[int, Mapping[int, int]]) -> list[tuple[int, int, int]] | None:
    """The links, each after all those that lead to it. None if they close a cycle."""
    waiting: dict[int, int] = defaultdict(int)
    for afters in onward.values():
        for after in afters:
            waiting[after] += 1
    ready, found = [each for each in onward if each not in waiting], []
    for before in ready:
        for after, cycles in onward.get(before, {}).items():
            found.append((before, after, cycles))
            waiting[after] -= 1
            if not waiting[after]:
                ready.append(after)
    return None if any(waiting.values()) else found
