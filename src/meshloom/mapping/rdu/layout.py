"""Places and routes an RDU phase, then sizes its buffers for the routed distances."""

from collections import defaultdict
from collections.abc import Container, Mapping, Sequence
from math import ceil

from msgspec.structs import replace

from meshloom.cost.links import credit_depth
from meshloom.design.design import Buffer, Phase
from meshloom.design.wiring import Wiring
from meshloom.errors import exhausted
from meshloom.ir.workload import Options
from meshloom.mapping.rdu.home_sites import ribbon_folds
from meshloom.pnr import Unroutable, grid_start, place_and_route
from meshloom.pnr.placer import Start
from meshloom.target.rdu import Rdu


def lay_out(
    phase: Phase,
    target: Rdu,
    options: Options,
    start: Mapping[int, tuple[float, float]] | None = None,
    patient: bool = True,
) -> Phase:
    """The phase with sites and routes. `start` gives wished positions for a structured placement. If buffers
    land on occupied sites that have no room for them, it is laid out again with the large ones held off those."""
    placed = _placed(phase, target, options, start, patient)
    sizes, sites, occupied = unit_bytes(placed), target.graph.sites, dict(options.occupied)
    if all(size + occupied.get(placed.units[unit].site, 0) <= target.pmu.bytes for unit, size in sizes.items()):
        return placed
    spare = target.pmu.bytes - max(occupied.values(), default=0)
    large = {unit: placed.units[unit].site for unit, size in sizes.items() if size > spare}
    taken = {*large.values(), *occupied, *options.reserved, *(unit.site for unit in phase.units)}
    free = [number for number, site in enumerate(sites) if site.kind == "pmu" and number not in taken]
    moving = [unit for unit, site in large.items() if site in occupied]
    if len(moving) > len(free):
        raise Unroutable("PMUs with room", len(large), len(large) - len(moving) + len(free))
    for unit in moving:
        old = sites[large[unit]]
        large[unit] = min(free, key=lambda new: abs(sites[new].x - old.x) + abs(sites[new].y - old.y))
        free.remove(large[unit])
    units = tuple(replace(unit, site=large.get(number, unit.site)) for number, unit in enumerate(phase.units))
    before = {at: (sites[old.site].x, sites[old.site].y) for at, old in enumerate(placed.units) if units[at].site < 0}
    return _placed(replace(phase, units=units), target, options, before, patient)


def start_of(phase: Phase, grid: Mapping[tuple[int, ...], int], target: Rdu, options: Options) -> Start:
    """For a phase with a `grid` of units, whose first axis goes down the rows of its operands."""
    folds = ribbon_folds(target, max(map(len, options.sites.values()), default=0))
    upright = bool(options.sites) and target.has_ported_memories
    return grid_start(phase.units, phase.nets, target.graph, grid, options.reserved, folds, upright)


def unit_bytes(phase: Phase, without: Container[str] = ()) -> dict[int, float]:
    """What the buffers take of each unit, but for those named."""
    sizes = defaultdict[int, float](float)
    for buffer in (each for each in phase.buffers if each.name not in without):
        for unit in buffer.units:
            sizes[unit] += buffer.bytes / len(buffer.units)
    return sizes


def _placed(
    phase: Phase, target: Rdu, options: Options, start: Mapping[int, tuple[float, float]] | None, patient: bool
) -> Phase:
    placed = place_and_route(
        phase.units,
        phase.nets,
        target.graph,
        seed=options.seed,
        start=start,
        reserved=options.reserved,
        loads=options.link_loads,
        patient=patient,
    )
    return replace(phase, units=tuple(placed.units), nets=tuple(placed.nets), router=placed.router)


def deepen(phase: Phase, target: Rdu, token_cycles: Sequence[float]) -> Phase:
    """Gives each channel the credits, and its buffers the slots, that its round trip needs.

    `token_cycles` is the time between each channel's tokens. Slots must be addressed by a count of the blocks, so
    that any depth is right.
    """
    wiring = Wiring(phase, target.graph)
    buffers = {buffer.name: buffer for buffer in phase.buffers}
    channels = list(phase.channels)
    for index, (channel, cycles) in enumerate(zip(phase.channels, token_cycles, strict=True)):
        depth = credit_depth(wiring, channel, cycles)
        if channel.buffers and depth > channel.credits:
            channels[index] = replace(channel, credits=depth)
            for name in channel.buffers:
                buffers[name] = _fitted(replace(buffers[name], depth=max(depth, buffers[name].depth)), target)
    return replace(phase, buffers=tuple(buffers.values()), channels=tuple(channels))


def _fitted(buffer: Buffer, target: Rdu) -> Buffer:
    needed = ceil(buffer.bytes)
    available = len(buffer.units) * target.pmu.bytes
    if needed > available:
        raise exhausted(f"buffer {buffer.name} at depth {buffer.depth}", "PMU bytes", needed, available)
    return buffer
