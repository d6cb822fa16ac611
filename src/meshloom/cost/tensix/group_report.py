"""The estimate of a group's design, read off its programs."""

from collections import defaultdict
from math import ceil, prod
from typing import NamedTuple

from meshloom.cost.estimate import Estimate, Limit, stage_row
from meshloom.cost.graph_bound import compulsory_bytes, useful_macs
from meshloom.cost.tensix.groups import CoreWork, NestedOp, Pricing, tasks
from meshloom.cost.tensix.guards import mean_iterations
from meshloom.cost.tensix.limits import idle_cores, slow_start
from meshloom.cost.tensix.overlap import Feed, GroupCost, group_cost
from meshloom.cost.tensix.preloads import SlotLoad, SpareTime
from meshloom.cost.tensix.shards import busiest_bank, locality
from meshloom.design.design import Design, Phase, Stage
from meshloom.design.engines import buffer_bytes, laid_over_shards, preloaded, preloads
from meshloom.design.program import Loop, Op, Signal, Wait, leaves
from meshloom.design.tensix import Math, Movement, Multicast, TilePreload
from meshloom.design.tensix_groups import Contract, DstSweep, Gather, GroupSchedule, Scatter
from meshloom.design.tensix_storage import slot_tiles
from meshloom.ir.graph import Graph
from meshloom.ir.precision import Precision
from meshloom.target.tensix import Tensix, tile_bytes, tiles


class _PricedGroup(NamedTuple):
    """`is_masked` says whether its loops leave out iterations."""

    found: list[NestedOp]
    pricing: Pricing
    work: CoreWork
    feeds: dict[str, Feed]
    costs: GroupCost
    spare: SpareTime
    is_masked: bool


def spare_time(design: Design) -> SpareTime:
    return _priced(design).spare


def _priced(design: Design) -> _PricedGroup:
    """The first core sends all that is multicast."""
    graph, target, (phase,) = design.workload, design.target, design.phases
    assert isinstance(graph, Graph) and isinstance(target, Tensix)
    stages = [stage for stage in phase.stages if stage.units == (0,)]
    found = _in_order(stages, phase)
    loops = [loop for stage in stages for loop in _loops(stage.program)]
    counts = {loop.counter: loop.count for loop in loops}
    means = {loop.counter: mean_iterations(loop, counts, graph) for loop in loops}
    (math,) = (op for stage in stages if isinstance(op := stage.program[0], Math))
    (reader_noc,) = (op.noc for stage in stages if isinstance(op := stage.program[0], Movement) and op.processor)
    formats = {buffer.name: buffer.precision for buffer in phase.buffers}
    shapes = {buffer.name: slot_tiles(buffer.shape) for buffer in phase.buffers}
    parts, useful = _parts(design, found, counts)
    pricing = Pricing(found, formats, design.tensors_by_name, target, math.fidelity)
    planes = {op.buffer: op.plane for op, _ in found if isinstance(op, Gather | Scatter)}
    laid = laid_over_shards(phase)
    depths = {buffer.name: buffer.depth for buffer in phase.buffers}
    work = pricing.work(means, shapes, useful, planes, laid, depths)
    feeds, cores = _feeds(design, stages, parts), len(phase.units)
    readers = [op for stage in phase.stages if isinstance(op := stage.program[0], Movement) and op.processor]
    costs = group_cost(work, feeds, reader_noc, sum(op.noc != reader_noc for op in readers) / cores, cores, target)
    spare = SpareTime(costs.spare, (1 - reader_noc, reader_noc))
    return _PricedGroup(found, pricing, work, feeds, costs, spare, means != counts)


def estimate_group(design: Design) -> Estimate:
    """An iteration is one block of results, on one core."""
    graph, target, (phase,) = design.workload, design.target, design.phases
    assert isinstance(graph, Graph) and isinstance(target, Tensix)
    found, pricing, work, feeds, costs, spare, is_masked = _priced(design)
    formats, fidelity, cores = pricing.formats, pricing.fidelity, len(phase.units)
    early = sum(prod(op.shape) * tile_bytes(op.precision) for _, op in preloads(phase))
    waiting = [move.dram * _first_blocks(phase, move.buffer) for move in work.moves if feeds[move.buffer].preloaded]
    products = [step for op, _ in found if isinstance(op, DstSweep) for step in op.steps if isinstance(step, Contract)]
    cycles = ceil(costs.cycles + spare.overrun(_slot_loads(phase), target))
    launch, peak = target.timing.launch_cycles, target.peak_at(fidelity)
    blocks = round(max(move.times for move in work.moves if move.writes))
    computing = min(cycles, ceil(launch + costs.computes))
    moving = target.pin_cycles(compulsory_bytes(graph, {op.window.tensor for op in preloaded(phase).values()}))
    moved = _dram_bytes(design, found, work, feeds) + early
    random = ("the indexes that it looks up are spread at random, which is a guess for its DRAM bytes",)
    limit, limited_by = _limit(costs, target, found, cores)
    return Estimate(
        precision=formats[products[0].a] if products else _integer_format(graph) or Precision.Bf16,
        par=cores,
        par_capacity=target.cores,
        stages=tuple(
            stage_row(name, host, resource=ceil(busy / blocks), latency=ceil(busy / blocks), pcus=host == "compute")
            for name, host, busy in (
                ("reader", "movement", costs.engines[1]),
                ("compute", "compute", costs.computes),
                ("writer", "movement", costs.engines[0]),
            )
        ),
        token_cycles=((max(costs.computes, *costs.engines) / blocks,) * len(phase.channels),),
        fu_share=None,
        iterations=blocks,
        fill_cycles=ceil(launch + costs.fill),
        compute_cycles=computing,
        operand_stall_cycles=cycles - computing,
        dram_bytes=round(moved),
        dram_cycles=ceil(moved / target.dram_bytes_per_cycle),
        modeled_cycles=cycles,
        lower_bound_cycles=ceil(max((useful_macs(graph) if is_masked else graph.macs) / peak, moving)),
        bound="compute" if costs.computes >= max(costs.dram, *costs.engines) else "dram",
        limit=limit,
        limited_by=limited_by,
        macs=graph.macs,
        flops=2 * graph.macs,
        peak_macs=peak,
        assumed=(
            "the vector unit and the gathering engines run at assumed rates",
            *random * any(isinstance(op, Gather) and bool(op.lookup) and op.grain == "elements" for op, _ in found),
        ),
        details={
            "multicast": ", ".join(name for name, feed in feeds.items() if feed.sharers > 1) or "none",
            "fidelity": fidelity,
            "l1_bytes": buffer_bytes(phase),
            **({"preloaded_bytes": round(sum(waiting))} if waiting else {}),
            **({"bytes_for_later_layers": early} if early else {}),
        },
    )


def _first_blocks(phase: Phase, buffer: str) -> int:
    """How many different ones the cores have in a preloaded buffer."""
    names = [name for each in preloaded(phase)[buffer].origin for name in each.unknowns]
    openings = (op for stage in phase.stages if isinstance(op := stage.program[0], Movement))
    places = {tuple(op.arguments.get(name) for name in names) for op in openings}
    return max(1, sum(any(at is not None for at in place) for place in places))


def _slot_loads(phase: Phase) -> list[tuple[int, SlotLoad]]:
    """Each buffer's on each engine, as its first sender has it."""
    sent = defaultdict[tuple[int, str], list[TilePreload]](list)
    for stage, op in preloads(phase):
        opening = stage.program[0]
        assert isinstance(opening, Movement)
        sent[opening.processor, op.buffer].append(op)
    return [
        (key[0], SlotLoad(*op.shape, op.precision, 1 + len(rest), bool(op.fanout))) for key, (op, *rest) in sent.items()
    ]


def _in_order(stages: list[Stage], phase: Phase) -> list[NestedOp]:
    """A core's tasks as its compute engine meets them: a transfer where it waits for the slot, or pushes it."""
    (compute,) = (stage for stage in stages if isinstance(stage.program[0], Math))
    moved = {task[0].buffer: task for stage in stages if stage is not compute for task in tasks(stage.program)}
    made, found = tasks(compute.program), []
    for op in leaves(compute.program):
        if isinstance(op, DstSweep):
            found.append(next(made))
        elif isinstance(op, Wait | Signal) and op.side == "token":
            found += [moved.pop(name) for name in phase.channels[op.channel].buffers if name in moved]
    return [*found, *moved.values()]


def _dram_bytes(design: Design, found: list[NestedOp], work: CoreWork, feeds: dict[str, Feed]) -> float:
    """The search reckons a cache's lines from the shape of a block. Here their addresses are followed."""
    cores = len(design.phases[0].units)
    fed = ((move, feeds[move.buffer]) for move in work.moves)
    moved = [(move.times - feed.preloaded) * move.dram * cores / feed.sharers for move, feed in fed]
    transfers = [op for op, _ in found if isinstance(op, Gather | Scatter)]
    if not any(isinstance(op, Gather) and op.cached for op in transfers):
        return sum(moved)
    from meshloom.cost.tensix.cache import fetched_bytes

    fetched = fetched_bytes(design)
    replaced = (isinstance(op, Gather) and op.grain == "elements" and op.buffer in fetched for op in transfers)
    return sum(fetched.values()) + sum(size for size, skip in zip(moved, replaced, strict=True) if not skip)


def _loops(program: tuple[Op, ...]) -> list[Loop]:
    return [loop for op in program if isinstance(op, Loop) for loop in (op, *_loops(op.body))]


def _parts(
    design: Design, found: list[NestedOp], counts: dict[str, int]
) -> tuple[tuple[tuple[int, int, int], ...], dict[int, float]]:
    """Each dimension that cores share out, with the number of its parts and their length; and the share of those that
    lies inside it."""
    schedule, parts, useful = design.phases[0].schedule, [], {}
    assert isinstance(schedule, GroupSchedule)
    openings = [op for stage in design.phases[0].stages if isinstance(op := stage.program[0], Movement)]
    for dimension, origin in enumerate(next(op.origin for op, _ in found if isinstance(op, Scatter))):
        for argument in (name for name, _ in origin.terms if name not in counts):
            count = len({each.arguments[argument] for each in openings if argument in each.arguments})
            span = prod(counts.get(name, 1) for name, _ in origin.terms) * max(1, schedule.blocks[dimension])
            size = prod(schedule.variables[each] for each in schedule.dimensions[dimension])
            parts.append((dimension, count, span))
            useful[dimension] = (tiles(size) if schedule.blocks[dimension] else size) / (count * span)
    return tuple(parts), useful


def _feeds(design: Design, stages: list[Stage], parts: tuple[tuple[int, int, int], ...]) -> dict[str, Feed]:
    phase, target, tensors = design.phases[0], design.target, design.tensors_by_name
    assert isinstance(phase.schedule, GroupSchedule) and isinstance(target, Tensix)
    in_order, feeds = all(unit.site == number for number, unit in enumerate(phase.units)), {}
    for stage in stages:
        opening, ops = stage.program[0], list(leaves(stage.program))
        for op in (op for op in ops if isinstance(op, Gather | Scatter)):
            assert isinstance(opening, Movement)
            feed = Feed(opening.processor, preloaded=isinstance(op, Gather) and op.preloaded)
            tensor = tensors.get(op.window.tensor)
            if opening.fanout and Multicast(op.buffer) in ops:
                feed = feed._replace(sharers=opening.fanout.num_dests + 1)
            elif tensor and tensor.shard and in_order:
                feed = feed._replace(lies=locality(op, tensor, parts))
            elif tensor and (shard := phase.schedule.banked.get(tensor.name)):
                feed = feed._replace(banked=busiest_bank(tensor, shard, target))
            feeds[op.buffer] = feed
    return feeds


def _limit(costs: GroupCost, target: Tensix, found: list[NestedOp], cores: int) -> tuple[Limit, str]:
    """Names the largest share of the time."""
    starting, moving = target.timing.launch_cycles + costs.fill, max(costs.engines)
    grains = {op.grain for op, _ in found if isinstance(op, Gather | Scatter)}
    limit: Limit
    if starting >= max(costs.computes, costs.dram, moving):
        limit, text = slow_start(starting, "block")
    elif costs.computes >= max(costs.dram, moving):
        limit, text = "compute", f"The compute engines are busy {costs.computes / costs.cycles:.0%} of the time."
    elif costs.dram >= moving:
        limit, text = "links", f"DRAM and the links around it are busy {costs.dram / costs.cycles:.0%} of the time."
    else:
        what = "single elements" if "elements" in grains else "runs of elements" if "runs" in grains else "tiles"
        limit, text = "ports", f"The movement engines are busy {moving / costs.cycles:.0%} of the time, moving {what}."
    return limit, text + idle_cores(cores, target)


def _integer_format(graph: Graph) -> Precision | None:
    """Of the operands of its product of integers, which the vector unit works out."""
    operands = {name for node in graph.nodes if node.macs for name in node.sources}
    formats = [each.precision for each in graph.tensors if each.name in operands and not each.precision.is_float]
    return max(formats, key=lambda precision: precision.bits, default=None)
