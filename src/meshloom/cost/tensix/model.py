"""The cycles of a schedule. The mapper ranks its candidates with the same function that the report reads."""

from typing import NamedTuple

from meshloom.cost.tensix.problem import TensixProblem
from meshloom.design.tensix import TensixSchedule
from meshloom.target.tensix import Tensix, tile_bytes


class ChunkFeed(NamedTuple):
    """One operand's chunks. A loader reads a chunk and then multicasts it, which takes `alone` cycles (`last` for the
    last chunk). All loaders together hold their NOC for `noc` cycles and DRAM for `dram`; the chunk is read in `read`
    where neither holds it up."""

    alone: float
    last: float
    read: float
    noc: float
    dram: float


class Drain(NamedTuple):
    """The cycles to write a block of C: for one core `alone`, for `all` at once, and those that they hold DRAM for."""

    alone: float
    all: float
    dram: float


class Cost(NamedTuple):
    """`a`, `b` and `compute` are the cycles between two chunks that each allows. `fill` is the first chunk's arrival,
    `busy` all the compute engine's work, `write` one block's way out, and `draining` the part of all the writes that no
    computing hides."""

    cycles: float
    a: float
    b: float
    compute: float
    fill: float
    busy: float
    write: float
    draining: float


def product_cost(problem: TensixProblem, target: Tensix, schedule: TensixSchedule) -> Cost:
    """A core runs its blocks in turn, and a block's chunks through double buffers.

    The engine that writes a block feeds nothing meanwhile, so its operand starts each block late. The other operand
    runs two chunks ahead. At a block's start all loaders ask at once and queue. That puts them out of step, so within
    the block only the total traffic counts. Teams, and the cores of a line, also end out of step, so one's writes pass
    while another's reads still queue for a NOC. They do not pass reads that queue for DRAM.
    """
    rounds, down, across, chunks = problem.trip_counts(schedule)
    blocks = rounds * down * across
    last_steps = problem.k - (chunks - 1) * schedule.chunk
    share = last_steps / schedule.chunk
    a = _feed(problem, target, schedule, "A", rounds, down)
    b = _feed(problem, target, schedule, "B", rounds, across)
    dram = a.dram + b.dram
    bias, transposing = _bias_feed(problem, target, schedule), _transposing(problem, target, schedule)
    chunk, last_chunk, finish = _compute(problem, target, schedule, chunks, last_steps)
    chunk, last_chunk = transposing + chunk, transposing + last_chunk

    def queue(feed: ChunkFeed, dram: float) -> float:
        return max(0.0, feed.noc - feed.read, dram - feed.read)

    def rest(*feeds: ChunkFeed) -> float:
        """From the first chunk's arrival until the last chunk starts."""
        if chunks == 1:
            return 0.0
        shared = max(dram, *(feed.noc for feed in feeds))
        steady = max(chunk, shared, *(feed.alone for feed in feeds))
        return (chunks - 2) * steady + max(chunk, shared * share, *(feed.last for feed in feeds))

    def exposed(write: float) -> float:
        """Strips leave as they are made, where there is room to make one while another leaves."""
        if schedule.out_strips == 1:
            return write
        strips, making = schedule.block[0] // schedule.subblock[0], finish or last_chunk
        return max(write / strips, write - making + making / strips)

    write = _write(problem, target, schedule, blocks, down, across)
    first_a, first_b = (a.alone, b.alone) if chunks > 1 else (a.last, b.last)
    first_b = bias + max(0.0, first_b - transposing)
    fill = max(first_a + queue(a, dram), first_b + queue(b, dram - bias))
    overtaken = min(fill - max(first_a, first_b, dram), exposed(write.all) - exposed(write.alone))
    independent = schedule.teams * (max(schedule.split) if min(schedule.split) == 1 else 1)
    draining = exposed(write.all) - overtaken * (1 - 1 / independent)
    ending = last_chunk + finish + draining
    total = fill + rest(a, b) + ending
    if blocks > 1:
        late, early, first = (a, b, first_a) if schedule.a_noc == schedule.c_noc else (b, a, first_b)
        first += queue(late, late.dram)
        period = max(early.alone, early.noc, dram)
        all_early = (chunks - 1) * period + max(early.last, max(early.noc, dram) * share) + bias * (early is b)
        caught_up = ending + first + chunk + all_early - 2 * period if chunks > 2 else 0.0
        total += (blocks - 1) * max(ending + first + rest(late), all_early, caught_up)
    total = max(total, blocks * (dram * (chunks - 1 + share) + write.dram))
    if "C" not in problem.sharded:
        total += target.dram.latency
    return Cost(
        cycles=target.timing.launch_cycles + total,
        a=max(a.alone, a.noc, dram),
        b=max(b.alone, b.noc, dram),
        compute=chunk if chunks > 1 else last_chunk,
        fill=fill,
        busy=blocks * ((chunks - 1) * chunk + last_chunk + finish),
        write=write.all,
        draining=blocks * draining,
    )


def _feed(
    problem: TensixProblem, target: Tensix, schedule: TensixSchedule, name: str, rounds: int, blocks: int
) -> ChunkFeed:
    axis = name == "B"
    precision, size = (problem.b, problem.n) if axis else (problem.a, problem.m)
    side, chunk, noc = schedule.block[axis], schedule.chunk, target.noc
    real = min(side, size / blocks)
    read = real * chunk * target.transfer_cycles(precision)
    fixed = noc.l1_latency if name in problem.sharded else target.dram.latency
    if schedule.split[not axis] > 1:
        fixed += target.multicast_cycles(side * chunk * tile_bytes(precision))
    last = (
        fixed + read * ((problem.k - 1) % chunk + 1) / chunk + problem.padded_k * side * target.edit_cycles(precision)
    )
    if name in problem.sharded:
        return ChunkFeed(fixed + read, last, read, 0.0, 0.0)
    moved = problem.batch / rounds * size / blocks * chunk * tile_bytes(precision)
    rate = target.dram.read_bytes_per_cycle[schedule.a_noc ^ axis]
    return ChunkFeed(fixed + read, last, read, moved / rate, moved / target.dram_bytes_per_cycle)


def _bias_feed(problem: TensixProblem, target: Tensix, schedule: TensixSchedule) -> float:
    if not problem.bias:
        return 0.0
    width, noc = schedule.block[1], target.noc
    cycles = width * (target.transfer_cycles(problem.c) + schedule.bias_terms * target.edit_cycles(problem.c))
    cycles += noc.l1_latency if "bias" in problem.sharded else target.dram.latency
    if schedule.split[0] > 1:
        cycles += target.multicast_cycles(schedule.bias_terms * width * tile_bytes(problem.c))
    return cycles


def _compute(
    problem: TensixProblem, target: Tensix, schedule: TensixSchedule, chunks: int, last_steps: int
) -> tuple[float, float, float]:
    """The compute engine's time for a chunk, for the last one, and for the pass that finishes a block.

    DST has two halves, so a subblock takes the longer of its own work and the packing of the one before.
    """
    (height, width), sums, carry = schedule.subblock, schedule.accumulator, schedule.carry
    area, handover = height * width, target.core.subblock_cycles
    count = schedule.block[0] * schedule.block[1] // area
    step = target.step_cycles(schedule.subblock, schedule.fidelity, problem.multiplied_a, problem.b)
    pack_out = area * target.pack_cycles(problem.c)
    fixed = handover + problem.bias * schedule.bias_terms * area * target.load_cycles(problem.c) / chunks
    finish = 0.0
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
        first = count * max(fixed + schedule.chunk * step, area * target.pack_cycles(sums))
    chunk = count * max(fixed + schedule.chunk * step, pack)
    if carry == "packer":
        chunk += (first - chunk) / (chunks - 1)
    return chunk, _pipelined(count, fixed + last_steps * step, last_pack), finish


def _transposing(problem: TensixProblem, target: Tensix, schedule: TensixSchedule) -> float:
    """Transposing a chunk of A, which need not wait for B."""
    if not problem.transpose_a:
        return 0.0
    height = schedule.subblock[0]
    loading = target.core.subblock_cycles + height * target.load_cycles(problem.a)
    count = schedule.block[0] // height * schedule.chunk
    return _pipelined(count, loading, height * target.pack_cycles(problem.multiplied_a))


def _pipelined(count: int, first: float, second: float) -> float:
    return first + second + (count - 1) * max(first, second)


def _write(
    problem: TensixProblem, target: Tensix, schedule: TensixSchedule, blocks: int, down: int, across: int
) -> Drain:
    (height, width), (rows, columns) = schedule.block, schedule.team
    alone = min(height, problem.m / down) * min(width, problem.n / across) * target.transfer_cycles(problem.c)
    if "C" in problem.sharded:
        return Drain(alone, alone, 0.0)
    moved = problem.batch * problem.m * problem.n * tile_bytes(problem.c) / blocks
    swapped = moved * (rows - 1) * (columns - schedule.swap_from) / (rows * columns)
    rates, dram = target.dram.write_bytes_per_cycle, moved / target.dram_bytes_per_cycle
    return Drain(
        alone, max(alone, dram, (moved - swapped) / rates[schedule.c_noc], swapped / rates[1 - schedule.c_noc]), dram
    )
