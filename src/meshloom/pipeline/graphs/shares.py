"""Cuts a model's calls into phases, and shares the units of each out among its calls. It goes by rooflines alone.

A call that has a share of the units takes its `crowding` over that share, beyond its latency. Calls take turns, so
their sum is least if each has a share in proportion to the root of its crowding, over all its turns.
"""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby
from math import log, sqrt
from typing import NamedTuple

from meshloom.cost.group_roofline import GroupRoofline
from meshloom.target.rdu import Rdu

SHARES = 1 / 8, 1 / 6, 1 / 4, 1 / 3, 1 / 2, 2 / 3
"""Few, so that equal calls in different phases can have the same schedule."""
SHORT, FULL = 0.27, 0.42
"""In configurations, the most work of one call and of all in a phase. More takes too many links to route."""
PRELOADED = 1 / 3
"""A call that would wait a whole configuration for its weights waits this share of that alone, after its preloads."""
FILLED = 0.85
"""The share of the units that a phase gives out."""
MOST_PARTS = 4
LEAST_UNITS = 12
"""The compute units of the smallest share."""
DETOUR = 0.5
"""In barriers: what a call loses by having others' units and nets in its way."""


class PlannedPhase(NamedTuple):
    """Its calls, and the share of the chip's units for each."""

    calls: range
    shares: tuple[float, ...]


def barrier_cycles(target: Rdu) -> int:
    return target.mesh.cols + target.mesh.rows


def call_cycles(roofline: GroupRoofline, target: Rdu) -> float:
    """About what one more call of this size costs, in a phase of its own or beside others like it."""
    reconfigure = target.reconfigure_cycles
    beside = (1 + DETOUR) * barrier_cycles(target) + 2 * sqrt(roofline.crowding * reconfigure) - roofline.crowding
    return min(reconfigure, beside) if roofline.work < SHORT * reconfigure else reconfigure


def planned(kinds: Sequence[Hashable], rooflines: Sequence[GroupRoofline | None], target: Rdu) -> list[PlannedPhase]:
    """Those of several parts, in order. Equal calls are of one kind, and one that may not share has no roofline."""
    reconfigure, turn = target.reconfigure_cycles, (1 + DETOUR) * barrier_cycles(target)
    most = min(MOST_PARTS, target.pcus // LEAST_UNITS) if turn < reconfigure else 0
    short = [bool(each and each.work < SHORT * reconfigure) for each in rooflines]
    best: list[tuple[float, list[PlannedPhase]]] = [(0.0, [])] * (len(kinds) + 1)
    for start in reversed(range(len(kinds))):
        own, again = rooflines[start], start + 1 < len(kinds) and kinds[start] == kinds[start + 1]
        alone = (_alone(own, reconfigure) if own else 0) + reconfigure * (not again)
        best[start] = alone + best[start + 1][0], best[start + 1][1]
        for calls in _spans(kinds, short, start, most):
            turns = Counter(kinds[at] for at in calls)
            known = {kinds[at]: each for at in calls if (each := rooflines[at])}
            if sum(each.work for each in known.values()) > FULL * reconfigure:
                break
            roots = {kind: sqrt(turns[kind] * each.crowding) for kind, each in known.items()}
            shares = {kind: _nearest(FILLED * root / sum(roots.values())) for kind, root in roots.items()}
            over = max(1, sum(shares.values()))
            cycles = sum(turns[x] * max(each.crowding * over / shares[x], each.weights) for x, each in known.items())
            cycles += reconfigure + turn * len(list(groupby(kinds[at] for at in calls))) + best[calls.stop][0]
            if cycles < best[start][0]:
                phase = PlannedPhase(calls, tuple(shares[kinds[at]] for at in calls))
                best[start] = cycles, [phase, *best[calls.stop][1]]
    return best[0][1]


def _alone(roofline: GroupRoofline, reconfigure: int) -> float:
    return max(roofline.crowding, roofline.weights * (PRELOADED if roofline.weights > reconfigure else 1))


def _nearest(share: float) -> float:
    return min(SHARES, key=lambda each: abs(log(each / share)))


def _spans(kinds: Sequence[Hashable], short: Sequence[bool], start: int, most: int) -> Iterator[range]:
    """Runs from `start` of up to `most` distinct calls, and each of those for as long as it then repeats."""
    stop, seen = start, set[Hashable]()
    while stop < len(kinds) and short[stop] and (kinds[stop] not in seen or kinds[stop] == kinds[stop - 1]):
        seen.add(kinds[stop])
        stop += 1
        if len(seen) > most:
            return
        if len(seen) > 1:
            yield range(start, stop)
            if (end := repeated(kinds, start, stop)) > stop:
                yield from (range(start, each) for each in range(max(stop + 1, end - (stop - start) + 1), end + 1))


def repeated(kinds: Sequence[Hashable], start: int, stop: int) -> int:
    """Where the calls after these stop repeating them."""
    period = stop - start
    return next((at for at in range(stop, len(kinds)) if kinds[at] != kinds[at - period]), len(kinds))
