"""The cycles of a schedule. The mapper ranks its candidates with the same function that the report reads."""

from typing import NamedTuple

from meshloom.design.tensix import TensixSchedule
from meshloom.target.tensix import Tensix, tile_bytes
from meshloom.timing.tensix.problem import Problem


class Feed(NamedTuple):
    """One operand's chunks. A loader reads a chunk and then multicasts it, which takes `alone` cycles (`last` for the
    last chunk). All loaders together hold their NOC for `noc` cycles and DRAM for `dram`; the chunk is read in `read`
    where neither holds it up."""

    alone: float
    last: float
    read: float
    noc: float
    dram: float


class Cost(NamedTuple):
    """`a`, `b` and `compute` are the cycles between two chunks that each allows. `fill` is the first chunk's arrival,
    `busy` all the compute engine's work, and `write` one block's way out."""

    cycles: float
    a: float
    b: float
    compute: float
    fill: float
    busy: float
    write: float


def cost(problem: Problem, target: Tensix, schedule: TensixSchedule) -> Cost:
    """A core runs its blocks in turn, and a block's chunks through double buffers.

    The engine that writes a block feeds nothing meanwhile, so its operand starts each block late. The other operand
    runs two chunks ahead.
    """
    rounds, down, across, chunks = problem.trips(schedule)
    blocks = rounds * down * across
    a = _feed(problem, target, schedule, "A", rounds, down)
    b = _feed(problem, target, schedule, "B", rounds, across)
    dram = a.dram + b.dram
    late, early = (a, b) if schedule.a_noc == schedule.c_noc else (b, a)
    last_steps = problem.k - (chunks - 1) * schedule.chunk
    share = last_steps / schedule.chunk
    chunk, last_chunk, finish = _compute(problem, target, schedule, chunks, last_steps)
    bias = _bias_feed(problem, target, schedule)

    def arrival(feed: Feed, dram: float) -> float:
        """The first chunk: all loaders ask at once, so the last of them waits for the rest."""
        return (feed.alone if chunks > 1 else feed.last) + max(0.0, feed.noc - feed.read, dram - feed.read)

    def rest(*feeds: Feed) -> float:
        """From the first chunk's arrival until the last chunk starts."""
        if chunks == 1:
            return 0.0
        shared = max(dram, *(feed.noc for feed in feeds))
        steady = max(chunk, shared, *(feed.alone for feed in feeds))
        return (chunks - 2) * steady + max(chunk, shared * share, *(feed.last for feed in feeds))

    write = _write(problem, target, schedule, blocks, rounds, down, across)
    strips = schedule.block[0] // schedule.subblock[0]
    making = finish or last_chunk
    ending = last_chunk + finish + max(write / strips, write - making + making / strips)
    fill = bias + max(arrival(a, dram), arrival(b, dram))
    total = fill + rest(a, b) + ending
    if blocks > 1:
        restart = ending + arrival(late, late.dram) + bias * (late is b)
        period = max(early.alone, early.noc, dram)
        all_early = (chunks - 1) * period + max(early.last, max(early.noc, dram) * share) + bias * (early is b)
        caught_up = restart + chunk + all_early - 2 * period if chunks > 2 else 0.0
        total += (blocks - 1) * max(restart + rest(late), all_early, caught_up)
    if "C" not in problem.sharded:
        total += target.dram.latency
    busy = blocks * ((chunks - 1) * chunk + last_chunk + finish)
    periods = max(a.alone, a.noc, dram), max(b.alone, b.noc, dram)
    return Cost(target.timing.launch_cycles + total, *periods, chunk if chunks > 1 else last_chunk, fill, busy, write)


def _feed(problem: Problem, target: Tensix, schedule: TensixSchedule, name: str, rounds: int, blocks: int) -> Feed:
    axis = name == "B"
    precision, size = (problem.b, problem.n) if axis else (problem.a, problem.m)
    side, chunk, noc = schedule.block[axis], schedule.chunk, target.noc
    real = min(side, size / blocks)
    read = real * chunk * target.transfer_cycles(precision)
    fixed = noc.l1_latency if name in problem.sharded else target.dram.latency
    if schedule.split[not axis] > 1:
        fixed += noc.multicast_cycles + side * chunk * tile_bytes(precision) / noc.bytes_per_cycle
    last = (
        fixed + read * ((problem.k - 1) % chunk + 1) / chunk + problem.padded_k * side * target.edit_cycles(precision)
    )
    if name in problem.sharded:
        return Feed(fixed + read, last, read, 0.0, 0.0)
    moved = problem.batch / rounds * size / blocks * chunk * tile_bytes(precision)
    rate = target.dram.read_bytes_per_cycle[schedule.a_noc ^ axis]
    return Feed(fixed + read, last, read, moved / rate, moved / target.dram_bytes_per_cycle)


def _bias_feed(problem: Problem, target: Tensix, schedule: TensixSchedule) -> float:
    if not problem.bias:
        return 0.0
    width, noc = schedule.block[1], target.noc
    cycles = width * (target.transfer_cycles(problem.c) + target.edit_cycles(problem.c))
    cycles += noc.l1_latency if "bias" in problem.sharded else target.dram.latency
    if schedule.split[0] > 1:
        cycles += noc.multicast_cycles + width * tile_bytes(problem.c) / noc.bytes_per_cycle
    return cycles


def _compute(
    problem: Problem, target: Tensix, schedule: TensixSchedule, chunks: int, last_steps: int
) -> tuple[float, float, float]:
    """The compute engine's time for a chunk, for the last one, and for the pass that finishes a block.

    DST has two halves, so a subblock takes the longer of its own work and the packing of the one before.
    """
    (height, width), sums, carry = schedule.subblock, schedule.accumulator, schedule.carry
    area, handover = height * width, target.core.subblock_cycles
    count = schedule.block[0] * schedule.block[1] // area
    step = target.step_cycles(schedule.subblock, schedule.fidelity, problem.multiplied_a, problem.b)
    pack_out = area * target.pack_cycles(problem.c)
    fixed = handover + problem.bias * area * target.load_cycles(problem.c) / chunks
    turn = finish = 0.0
    if problem.transpose_a:
        loading = handover + height * target.load_cycles(problem.a)
        turn = max(loading, height * target.pack_cycles(problem.multiplied_a))
        turn *= schedule.block[0] // height * schedule.chunk
    if carry == "dst":
        pack, last_pack = 0.0, pack_out
        fixed -= handover * (chunks - 1) / chunks
    elif carry == "reload":
        pack, last_pack = area * target.pack_cycles(sums), pack_out
        fixed += area * target.load_cycles(sums) * (chunks - 1) / chunks
    else:
        pack = last_pack = area * target.pack_cycles(sums, accumulate=True)
        if problem.finishes(carry, sums):
            finish = _pipelined(count, handover + area * target.load_cycles(sums), pack_out)
    chunk = turn + count * max(fixed + schedule.chunk * step, pack)
    return chunk, turn + _pipelined(count, fixed + last_steps * step, last_pack), finish


def _pipelined(count: int, first: float, second: float) -> float:
    return first + second + (count - 1) * max(first, second)


def swapped_cores(schedule: TensixSchedule) -> int:
    """The cores of a team that write on the other NOC."""
    return (schedule.team[0] - 1) * (schedule.team[1] - schedule.swap_from)


def _write(
    problem: Problem, target: Tensix, schedule: TensixSchedule, blocks: int, rounds: int, down: int, across: int
) -> float:
    height, width = schedule.block
    own = min(height, problem.m / down) * min(width, problem.n / across) * target.transfer_cycles(problem.c)
    if "C" in problem.sharded:
        return own
    moved = problem.batch * problem.m * problem.n * tile_bytes(problem.c) / blocks
    swapped = swapped_cores(schedule) / (schedule.team[0] * schedule.team[1])
    rates = target.dram.write_bytes_per_cycle
    return max(
        own,
        moved * (1 - swapped) / rates[schedule.c_noc],
        moved * swapped / rates[1 - schedule.c_noc],
        moved / target.dram_bytes_per_cycle,
    )
