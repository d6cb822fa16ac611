"""Chooses the memory units in which a tensor that stays on the chip has its home."""

from collections import defaultdict
from collections.abc import Iterable, Set
from itertools import chain
from math import ceil

import numpy as np
from msgspec.structs import replace

from meshloom.errors import exhausted
from meshloom.ir.tensor import Tensor
from meshloom.ir.workload import Options
from meshloom.target.rdu import Rdu

WIDE = 32
"""A home of so many units has more streams than the links beside a strip can carry."""
RIBBON_COLUMNS = 13


def in_its_tier(tensor: Tensor, target: Rdu, options: Options) -> Tensor:
    """That which the options ask for, or else the target's first."""
    return replace(tensor, tier=options.tier.get(tensor.name, target.tiers[0]))


def with_sites(options: Options, tensors: Iterable[Tensor], target: Rdu) -> Options:
    """Gives sites to the tensors in SRAM that have none, so that every phase finds them in the same place."""
    sites = dict(options.sites)
    for tensor in tensors:
        if tensor.tier == "sram" and tensor.name not in sites:
            taken = {*options.reserved, *(site for own in sites.values() for site in own)}
            free = [site for site in central_memories(target) if site not in taken]
            needed = target.pmus_for(tensor.bytes)
            if needed > len(free):
                raise exhausted(f"{tensor.name} in SRAM", "PMUs", needed, len(free))
            sites[tensor.name] = tuple(free[:needed])
    return replace(options, sites=sites)


def central_memories(target: Rdu) -> list[int]:
    """The sites of the memory units, those nearest the middle first."""
    sites, (x, y) = target.graph.sites, (target.mesh.cols / 2, target.mesh.rows / 2)
    memories = [number for number, site in enumerate(sites) if site.kind == target.memory_kind]
    return sorted(memories, key=lambda number: abs(sites[number].x - x) + abs(sites[number].y - y))


class HomeSites:
    """Gives a home sites that run in the order of its addresses, as the streams that share it do. A narrow home lies
    in an upright strip. A wide one follows a ribbon that is folded to and fro over the whole mesh, so that each of its
    units has compute units and links of its own around it."""

    def __init__(self, target: Rdu, most_streams: int) -> None:
        """A strip has room for so many streams. Those that are well apart come first, from the middle outwards, so
        that the nets of a home find free links on both sides of it."""
        sites, width = target.graph.sites, ceil(2 * min(most_streams, WIDE) / target.mesh.rows)
        strips = defaultdict[int, list[int]](list)
        for site in sorted(central_memories(target), key=lambda site: abs(sites[site].y - target.mesh.rows / 2)):
            strips[(int(sites[site].x) - (target.mesh.cols - width) // 2) // width].append(site)
        self._target, apart = target, max(2, len(strips) // 4 * target.has_ported_memories)
        self._strips = [strips[place] for place in sorted(strips, key=lambda place: (place % apart > 0, abs(place)))]

    def among(self, free: Set[int], units: int) -> tuple[int, ...]:
        if (folds := ribbon_folds(self._target, units)) > 1:
            return self._ribbon(sorted(free), units, folds)
        rooms = [[site for site in strip if site in free] for strip in self._strips]
        if self._target.has_ported_memories:  # the streams of one home are enough for a strip's links
            rooms = [room for room, strip in zip(rooms, self._strips, strict=True) if len(room) == len(strip)] + rooms
        room = next((room for room in rooms if len(room) >= units), [*dict.fromkeys(chain(*rooms))])
        return tuple(sorted(room[:units]))

    def _ribbon(self, free: list[int], units: int, folds: int) -> tuple[int, ...]:
        sites, mesh, found = self._target.graph.sites, self._target.mesh, []
        x, y = np.array([(sites[site].x, sites[site].y) for site in free], float).T
        for fold, along in zip(*np.divmod((np.arange(units) + 0.5) * folds / units, 1), strict=True):
            aside, down = x - (fold + 0.5) * mesh.cols / folds, y - abs(fold % 2 - along) * mesh.rows
            found.append(int(np.argmin(abs(aside) / 2 + abs(down))))
            x[found[-1]] = np.inf
        return tuple(free[at] for at in found)


def ribbon_folds(target: Rdu, units: int) -> int:
    """Those of a home of so many units. With 1 it lies in a strip."""
    return round(target.mesh.cols / RIBBON_COLUMNS) if units >= WIDE and target.mesh.cols > 2 * RIBBON_COLUMNS else 1
