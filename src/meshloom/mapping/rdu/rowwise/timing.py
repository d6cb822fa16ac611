"""A plan's rough time before placement, by which the search ranks it."""

from collections.abc import Iterator
from math import ceil, prod
from typing import NamedTuple

from meshloom.cost.regions import RegionTime, crowding, makespan, through_buffer
from meshloom.ir.addresses import matrix_inner_axis
from meshloom.ir.rounding import ceil_div
from meshloom.mapping.rdu.rowwise.home_streams import HomeCycles, home_streams
from meshloom.mapping.rdu.rowwise.plan import RowPlan, Streamed
from meshloom.mapping.rdu.rowwise.steps import RowProduct, RowStep, StepLink

TEAM_HOPS = 8
"""What a net within a team is taken to cost."""


class _OperandLoad(NamedTuple):
    """So many `streams` bring an operand to `user`. Each takes those cycles for its `first` block, and in `total`.
    An operand in a home has none of them from the DRAM."""

    user: RowStep
    kept: bool
    streams: int
    first: float
    total: float


def rough_cycles(plan: RowPlan, traffic: float = 0, meeting: bool = True) -> float:
    """With that share of its `traffic`'s time in the DRAM on top. Without their `meeting`, which takes long to work
    out, streams are taken to have their homes to themselves."""
    homes = home_streams(plan).cycles if meeting else {}
    loads, target = [_load(plan, key, homes) for key in plan.loads], plan.steps.target
    moving = _bytes(plan, loads) / target.read_rate
    return makespan(_regions(plan, loads, homes)) + traffic * moving


def rough_bytes(plan: RowPlan) -> float:
    """Those that pass the DRAM."""
    return _bytes(plan, [_load(plan, key, {}) for key in plan.loads])


def _bytes(plan: RowPlan, loads: list[_OperandLoad]) -> float:
    return plan.steps.target.ag.bytes_per_cycle * sum(load.streams * load.total for load in loads) + _written(plan)


def _written(plan: RowPlan) -> float:
    """A result that is stored column by column takes a burst for each column of a block."""
    total = 0.0
    for layout in (each for each in plan.steps.group.results if each.tensor not in plan.steps.homes):
        size = plan.precision(layout).bytes
        if matrix_inner_axis(layout) == 1:
            size = max(size, plan.steps.target.dram.burst_bytes / plan.height)
        total += prod(layout.shape) * size
    return total


def _load(plan: RowPlan, key: Streamed, homes: HomeCycles) -> _OperandLoad:
    loaders, (first, total) = plan.loaders[key], plan.loads[key]
    if plan.steps.tensor_of(key) in plan.steps.homes:
        user = key.user if isinstance(key, StepLink) else key
        return _OperandLoad(user, user is key, 0, *homes.get(key, (first / loaders, total / loaders)))
    if isinstance(key, StepLink):
        streams = loaders * (1 if plan.is_shared(key) else plan.squads)
        return _OperandLoad(key.user, key in plan.kept, streams, first / loaders, total / loaders)
    part = 1 / loaders
    if matrix_inner_axis(key.b) == 2 and not plan.is_cut_in_depth(key):
        own, burst = plan.multipliers[key], plan.steps.target.dram.burst_bytes / plan.precision(key.b).bytes
        columns = min(key.width, ceil_div(own.feeds, loaders) * own.block(key.width))
        part = (ceil(columns / burst) + (loaders > 1 and columns % burst > 0)) * burst / max(burst, key.width)
    return _OperandLoad(key, True, loaders * plan.squads, first * part, total * part)


def _regions(plan: RowPlan, loads: list[_OperandLoad], homes: HomeCycles) -> Iterator[RegionTime]:
    steps, target, times = plan.steps, plan.steps.target, plan.tile_cycles
    share = 1 / target.filling_streams()
    storing = _written(plan) / target.bytes_per_cycle(target.dram.tier, write=True)
    dram = share * sum(x.streams * x.total for x in loads) + storing
    busiest = max(map(plan.total, times.values()))
    steady = [share * x.total for x in loads if not x.kept for _ in range(x.streams)]
    bursts = [(share * (x.total - x.first), x.total - x.first) for x in loads if x.kept for _ in range(x.streams)]
    latency = target.pmu.stages + 2 * (target.pcu.stages + TEAM_HOPS)
    tiles = [plan.batches * segment.tiles for segment in plan.segments]
    for step in steps.steps:
        own = [load for load in loads if load.user is step]
        fetched = max((load.first for load in own if load.streams), default=0)
        first = max([share * sum(min(fetched, load.first) * load.streams for load in loads), *(x.first for x in own)])
        paces: list[float] = [plan.total(times[step]), *(load.total - load.first for load in own)]
        paces += [x.total - x.first + plan.segments[-1].tiles * times[step][-1] for x in own if x.kept]
        if isinstance(step, RowProduct) and plan.feed_slots(step)[0] == 1:
            paces[0] += sum(load.total - load.first for load in own if load.kept)
        if not isinstance(step, RowProduct):
            paces += [homes[each][1] for each in step.stores if each in homes]
            paces += [storing] * any(each.tensor not in steps.homes for each in step.stores)
        if step is steps.steps[0]:
            paces += [dram - first, busiest + crowding(busiest, steady, bursts)]
        for link in steps.inputs(step):
            if link.maker:
                paces.append(through_buffer(times[link.maker], times[step], tiles, latency, plan.slots(link)[0]))
        delay = latency
        if isinstance(step, RowProduct) and plan.collectors(step):
            delay += latency + ceil(plan.height * step.width / target.move_lanes(plan.sums(step)))
        fills = [words / plan.fill_lanes(link) for link, words in steps.held.items() if link.user is step]
        waits = bool(fills) or any(load.streams for load in own)
        ready = max([first, *fills]) + target.dram.read_latency * waits
        taken, given = plan.slivers_of(step)
        yield RegionTime(step.level, times[step][0] / given, max(paces), times[step][-1] / taken, delay, ready)
