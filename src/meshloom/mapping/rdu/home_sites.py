"""Chooses the memory units in which a tensor that stays on the chip has its home."""

from collections import defaultdict
from collections.abc import Iterable, Set
from itertools import chain
from math import ceil

from msgspec.structs import replace

from meshloom.errors import exhausted
from meshloom.ir.tensor import Tensor
from meshloom.ir.workload import Options
from meshloom.target.rdu import Rdu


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


Strips = list[list[int]]


def memory_strips(target: Rdu, units: int) -> Strips:
    """The sites of the memory units, in upright strips that hold at least so many `units`. Every other strip comes
    first, from the middle outwards, so that the nets of a home find free links on both sides of it."""
    sites, width = target.graph.sites, ceil(2 * units / target.mesh.rows)
    strips = defaultdict[int, list[int]](list)
    for site in sorted(central_memories(target), key=lambda site: abs(sites[site].y - target.mesh.rows / 2)):
        strips[(int(sites[site].x) - (target.mesh.cols - width) // 2) // width].append(site)
    return [strips[place] for place in sorted(strips, key=lambda place: (place % 2, abs(place)))]


def strip_sites(strips: Strips, free: Set[int], units: int) -> tuple[int, ...]:
    """A home among the `free` sites, in one strip if any has the room. Its units run from top to bottom, as the
    streams that share it do, so each is near the next."""
    rooms = [[site for site in strip if site in free] for strip in strips]
    return tuple(sorted(next((room for room in rooms if len(room) >= units), [*chain(*rooms)])[:units]))
