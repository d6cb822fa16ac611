"""Ways to share a group's work among cores, and what each engine then moves."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import product
from math import prod
from typing import NamedTuple

from meshloom.design.tensix import Pair
from meshloom.design.tensix_groups import Gather, Scatter
from meshloom.design.tensix_storage import pages
from meshloom.ir.rounding import ceil_div, even_cut
from meshloom.ir.tensor import Tensor
from meshloom.mapping.tensix.groups.dimensions import Dimensions
from meshloom.mapping.tensix.wiring import TeamCore, TeamGrid, placed
from meshloom.target.tensix import Tensix, tiles

LEAST_TEAM = 8
"""Teams that split a tiled dimension each read all of the operand that lacks it, so they must be few."""


class CoreSharing(NamedTuple):
    """The `splits` of each dimension. A team's rows and columns of parts are along the dimensions `down` and `across`,
    and the teams split the others, or one of those two further. With `beside`, the parts are dealt out to the cores
    beside the banks."""

    grid: TeamGrid
    splits: tuple[int, ...]
    down: int | None
    across: int | None
    beside: bool = False

    def cores(self, target: Tensix) -> list[TeamCore]:
        """Cores that get no part beside a bank still take part in the multicasts, on parts past the end."""
        if not self.beside:
            return placed(self.grid, target)
        near, parts = target.beside_banks, prod(self.splits)
        sites = [near[part % len(near)][part // len(near)] for part in range(parts)]
        places = [divmod(site, target.mesh.cols)[::-1] for site in dict.fromkeys([*sites, *range(target.cores)])]
        if self.across is None:
            return [TeamCore(x, y, part, 0, 0) for part, (x, y) in enumerate(places[:parts])]
        return [TeamCore(x, y, 0, 0, part) for part, (x, y) in enumerate(places)]

    def is_in_order(self, target: Tensix) -> bool:
        """Whether its cores are the first of the mesh, row by row, as the shards of a tensor in L1 are."""
        (height, width), columns = self.grid.team, target.mesh.cols
        if self.beside or self.cuts_tiled:
            return False
        return width == columns or (height == 1 and (self.grid.teams == 1 or not columns % width))

    @property
    def cuts_tiled(self) -> bool:
        """Whether the teams split a tiled dimension."""
        return any(n is not None and self.splits[n] > own for n, own in zip(self[2:4], self.grid.split, strict=True))

    def parts(self, core: TeamCore) -> list[int]:
        """Which part of each dimension a core has."""
        found, team = [0] * len(self.splits), core.team
        within = {self.down: (self.grid.split[0], core.row), self.across: (self.grid.split[1], core.column)}
        for dimension in reversed(range(len(found))):
            own, place = within.get(dimension, (1, 0))
            team, outer = divmod(team, ceil_div(self.splits[dimension], own))
            found[dimension] = outer * own + place
        return found

    def site_steps(self, target: Tensix) -> dict[int, int] | None:
        """How many sites apart the parts of each dimension that is split lie, if that alone gives each core's site."""
        cores = {tuple(self.parts(core)): core.y * target.mesh.cols + core.x for core in self.cores(target)}
        every = range(len(self.splits))
        steps = {n: cores[tuple(int(each == n) for each in every)] for n in every if self.splits[n] > 1}
        even = all(site == sum(parts[n] * step for n, step in steps.items()) for parts, site in cores.items())
        return steps if even else None

    def swapped(self, cores: list[TeamCore], period: int) -> set[int]:
        """Every so many cores exchange their NOCs, so that both carry reads. They are spread evenly, since later cores
        may lie further from their shards. None of them is first in a line."""
        free = [
            n
            for n, core in enumerate(cores)
            if (core.row or self.grid.split[0] == 1) and (core.column or self.grid.split[1] == 1)
        ]
        count = min(len(cores) // period, len(free) - (0 in free))
        return {free[-1 - each * len(free) // count] for each in range(count)} - {0}

    def lines(self, along_row: bool | None, target: Tensix) -> list[list[TeamCore]]:
        """The cores that share each block, for a gather that is `along_row`."""
        lines = defaultdict[object, list[TeamCore]](list)
        for core in self.cores(target):
            lines[core if along_row is None else (core.team, core.row if along_row else core.column)].append(core)
        return list(lines.values())

    def along_row(self, gather: Gather) -> bool | None:
        """Whether a row of parts shares the gather's blocks, or else a column. None if neither does."""
        for row, dimension in ((False, self.down), (True, self.across)):
            if dimension is not None and self.grid.split[row] > 1 and not gather.origin[dimension].terms:
                return row
        return None


def sharings(dimensions: Dimensions, divisible: list[int], target: Tensix, cores: int | None) -> Iterator[CoreSharing]:
    """Of the arrangements that give a core the same share of the work, only the smallest, and the smallest whose
    whole rows of cores take the parts in the order of a tensor's shards. `cores` pins their number."""
    mesh, extents = target.mesh, [dimensions.extent(each) for each in range(len(dimensions.sizes))]
    tiled = [each for each in divisible if each < dimensions.tiled]
    down, across = (*tiled, None, None)[:2]
    in_order = tuple(each for each in divisible if each not in tiled)
    longest_first = tuple(sorted(in_order, key=lambda each: -extents[each]))
    seen = set[object]()
    teams_of = sorted(product(range(1, mesh.rows + 1), range(1, mesh.cols + 1)), key=prod)
    for (h, w), order in product(teams_of, dict.fromkeys([longest_first, in_order])):
        splits, room = [1] * len(extents), (mesh.rows // h) * (mesh.cols // w)
        room = min(room, cores // (h * w)) if cores else room
        for each in order if room else ():
            most = min(room, extents[each])
            splits[each] = most if cores else even_cut(extents[each], most)
            room //= splits[each]
        teams = prod(splits)
        for split in dict.fromkeys([(h * w, 1), (h, w), (1, h * w)]):
            cut = list(splits)
            for dimension, count in zip((down, across), split, strict=True):
                if dimension is not None:
                    cut[dimension] = count
            key = *map(ceil_div, extents, cut), split[0] > 1, split[1] > 1, w == mesh.cols and prod(cut) == split[0]
            if prod(cut) == teams * h * w == (cores or prod(cut)) and key not in seen:
                seen.add(key)
                yield CoreSharing(TeamGrid((h, w), teams, split), tuple(cut), down, across)
            for dimension, other in ((down, split[1]), (across, split[0])) if room > 1 and h * w >= LEAST_TEAM else ():
                if dimension is not None and across is not None and other > 1 and not cores:
                    finer = tuple(count * room if each == dimension else count for each, count in enumerate(cut))
                    if (shares := (split, *map(ceil_div, extents, finer))) not in seen:
                        seen.add(shares)
                        yield CoreSharing(TeamGrid((h, w), teams * room, split), finer, down, across)
    for each in divisible if target.dram.beside_gbps and not cores else ():
        for per_bank in range(1, min(map(len, target.beside_banks)) + 1):
            parts = even_cut(extents[each], per_bank * len(target.beside_banks))
            cut = [parts if other == each else 1 for other in range(len(extents))]
            if each in tiled:
                yield CoreSharing(TeamGrid((mesh.rows, mesh.cols), 1, (1, target.cores)), tuple(cut), None, each, True)
            else:
                yield CoreSharing(TeamGrid((1, 1), parts, (1, 1)), tuple(cut), None, None, True)


def bank_shard(gather: Gather | Scatter, tensor: Tensor, sharing: CoreSharing, spans: Mapping[int, int]) -> Pair | None:
    """The rows and columns of tiles that are one core's, if the tensor can be sharded over the banks by them. `spans`
    are the lengths of a core's parts."""
    if not (
        sharing.beside
        and max(sharing.splits) > 1
        and gather.grain == "tiles"
        and tensor.role == "input"
        and tensor.tier != "sram"
    ):
        return None
    assert tensor.paging
    if prod(tensor.paging) < tensor.size:
        return None
    split, width = sharing.splits.index(max(sharing.splits)), tiles(tensor.paging[1])
    match gather.window.axes[split]:
        case [digit] if digit.stride * digit.size == width:
            return pages(tensor) // width, spans[split] * digit.stride
        case [digit] if digit.stride * digit.size == pages(tensor) and not digit.stride % width:
            return spans[split] * digit.stride // width, width
    return None
