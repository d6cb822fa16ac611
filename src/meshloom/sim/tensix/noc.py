"""Follows packets round the two NOCs, to count the switches that they pass."""

from collections.abc import Sequence
from functools import cache
from statistics import fmean

from meshloom.target.tensix import Tensix

Switch = tuple[int, int]


@cache
def _passed(start: Switch, end: Switch, noc: int, width: int, height: int) -> frozenset[Switch]:
    """NOC0 goes right and then down, NOC1 up and then left, and both wrap."""
    at, passed = list(start), {start}
    for axis, step in ((1, -1), (0, -1)) if noc else ((0, 1), (1, 1)):
        while at[axis] != end[axis]:
            at[axis] = (at[axis] + step) % (width, height)[axis]
            passed.add((at[0], at[1]))
    return frozenset(passed)


class Nocs:
    def __init__(self, target: Tensix) -> None:
        self._sides = target.noc.width, target.noc.height
        self._places = [(int(site.x), int(site.y)) for site in target.graph.sites]
        self.cores, self.banks = tuple(range(target.cores)), tuple(range(target.cores, len(self._places)))
        self._means: dict[tuple[int, tuple[int, ...], int, bool], float] = {}

    def switches(self, sender: int, receivers: Sequence[int], noc: int) -> int:
        """Those that one packet passes on its way from a site to all of these."""
        start = self._places[sender]
        return len({at for site in receivers for at in _passed(start, self._places[site], noc, *self._sides)})

    def mean(self, site: int, homes: tuple[int, ...], noc: int, writes: bool) -> float:
        """The switches that a byte passes, when a core's bytes are dealt evenly to `homes`."""
        if (key := (site, homes, noc, writes)) not in self._means:
            ways = ((site, [home]) if writes else (home, [site]) for home in homes)
            self._means[key] = fmean(self.switches(*way, noc) for way in ways)
        return self._means[key]
