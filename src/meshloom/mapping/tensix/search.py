"""Finds the schedule that the model finds best.

Arrangements of cores, and then their blocks, are opened in the order of a bound on their cost. Each block is tried
with one likely chunk and subblock, and the best few with all of them.
"""

from collections.abc import Iterable, Iterator
from functools import cache
from heapq import heapify, heappop, heappush
from math import prod
from typing import Literal, NamedTuple

from msgspec.structs import replace

from meshloom.cost.objective import Objective
from meshloom.cost.tensix.model import product_cost
from meshloom.design import events
from meshloom.design.tensix import FP32_TERMS, Pair, PartialSums, TensixSchedule
from meshloom.errors import Refused, exhausted
from meshloom.ir.rounding import ceil_div, even_cut
from meshloom.mapping.tensix.request import Request
from meshloom.mapping.tensix.storage import circular_buffers, even_sides, l1_bytes, semaphores
from meshloom.mapping.tensix.wiring import TeamGrid
from meshloom.target.tensix import PASSES, TILE, Tensix, tile_bytes

TRIED_BLOCKS = 1200
FINALISTS = 24
LIKELY_CHUNK_TILES = 64
"""A chunk of about this many tiles hides its handshake, and does not delay the start by much."""
AVOIDED_HANDICAP = 2
"""A path that the target avoids is taken only where it is this many times faster."""

_CHUNKS = (1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 24, 32, 48, 64, 96, 128)
_NOCS: tuple[tuple[Literal[0, 1], Literal[0, 1]], ...] = ((1, 0), (1, 1), (0, 1), (0, 0))


class Tried(NamedTuple):
    cost: float
    cores: int
    schedule: TensixSchedule


def search(request: Request, target: Tensix, objective: Objective) -> TensixSchedule:
    space = _Space(request, target, objective)
    needs = {grid: semaphores(request.problem, grid.split) for grid in space.grids()}
    if not needs:
        raise Refused(
            f"no arrangement of {request.cores} cores suits this product: they must form equal rectangles on the "
            f"{target.mesh.rows}x{target.mesh.cols} mesh, with a block of C for each core",
            [f"--par {request.cores}"],
        )
    if min(needs.values()) > target.core.semaphores:
        raise exhausted(f"--par {request.cores}", "semaphores", min(needs.values()), target.core.semaphores)
    queue = [
        (space.bound(grid, None), -grid.cores, grid, (0, 0))
        for grid, needed in needs.items()
        if needed <= target.core.semaphores
    ]
    heapify(queue)
    tried: list[Tried] = []
    best = float("inf")
    while queue and queue[0][0] < best and len(tried) < TRIED_BLOCKS:
        _, order, grid, block = heappop(queue)
        if block == (0, 0):
            for block in space.blocks(grid):
                heappush(queue, (space.bound(grid, block), order, grid, block))
        elif found := space.first_try(grid, block):
            tried.append(found)
            best = min(best, found.cost)
    if not tried:
        raise space.refusal()
    finalists = sorted(tried, key=_rank)[:FINALISTS]
    return min((each for finalist in finalists for each in space.all_tries(finalist)), key=_rank).schedule


def _rank(tried: Tried) -> tuple[int, int]:
    return round(tried.cost), tried.cores


class _Space:
    """The choices that a request leaves open. `least_l1` and `least_buffers` are the least that any schedule seen has
    needed."""

    def __init__(self, request: Request, target: Tensix, objective: Objective) -> None:
        self.objective = objective
        self.request, self.target, self.problem = request, target, request.problem
        self.least_l1 = self.least_buffers = 2**63
        self.avoids_direct = target.core.avoid_direct_unpack and self.problem.loads_directly(request.accumulator)
        self.bias_terms = FP32_TERMS if self.avoids_direct and self.problem.bias and self.problem.c.is_float else 1
        capacity = target.dst_tiles(request.accumulator)
        shapes = [(h, w) for h in range(1, capacity + 1) for w in range(1, capacity // h + 1)]
        formats = self.problem.multiplied_a, self.problem.b
        self.tile_cycles = {
            shape: target.step_cycles(shape, request.fidelity, *formats) / (shape[0] * shape[1])
            for shape in ([request.subblock] if request.subblock else shapes)
        }
        self.subblocks = cache(self._subblocks)

    def grids(self) -> Iterator[TeamGrid]:
        """Of the arrangements that give a core the same share of the work, only the smallest."""
        problem, mesh, pinned = self.problem, self.target.mesh, self.request.cores
        height, width = self.request.block or (1, 1)
        down, across = ceil_div(problem.m, height), ceil_div(problem.n, width)
        seen = set()
        shapes = [(h, w) for h in range(1, mesh.rows + 1) for w in range(1, mesh.cols + 1)]
        for h, w in sorted(shapes, key=lambda shape: shape[0] * shape[1]):
            room = min(problem.batch, (mesh.rows // h) * (mesh.cols // w))
            teams = pinned // (h * w) if pinned else even_cut(problem.batch, room)
            if pinned and (pinned % (h * w) or teams > room):
                continue
            for rows, columns in dict.fromkeys([(h, w), (1, h * w), (h * w, 1)]):
                work = teams, ceil_div(down, rows), ceil_div(across, columns), rows > 1, columns > 1
                if pinned and (rows > down or columns > across):
                    continue
                if pinned or problem.sharded or work not in seen:
                    seen.add(work)
                    yield TeamGrid((h, w), teams, (rows, columns))

    def blocks(self, grid: TeamGrid) -> Iterator[Pair]:
        if self.request.block:
            yield self.request.block
            return
        problem, subblock = self.problem, self.request.subblock
        shared = sum(problem.bytes(name) for name in problem.sharded)
        room = self.target.core.l1_bytes - shared // grid.cores
        chunk = self._chunks()[0]
        a, b, c = chunk * tile_bytes(problem.a), chunk * tile_bytes(problem.b), tile_bytes(problem.c)
        heights = _sides(ceil_div(problem.m, grid.split[0]), subblock[0] if subblock else None)
        widths = _sides(ceil_div(problem.n, grid.split[1]), subblock[1] if subblock else None)
        hopeful = [(h, w) for h in heights for w in widths if h * a + w * b <= room and h * w * c <= room]
        yield from hopeful or [(heights[0], widths[0])]

    def bound(self, grid: TeamGrid, block: Pair | None) -> float:
        """A cost that no schedule with this block beats; with no block, that none on this grid does."""
        problem, target, (rows, columns) = self.problem, self.target, grid.split
        m, n, rounds = ceil_div(problem.m, rows), ceil_div(problem.n, columns), ceil_div(problem.batch, grid.teams)
        height, width = block or (m, n)
        down, across = ceil_div(m, height), ceil_div(n, width)
        rate = self.tile_cycles[self.subblocks(block)[0]] if block else min(self.tile_cycles.values())
        dram = feeding = 0.0
        for name, precision, size, own, copies, shared in (
            ("A", problem.a, problem.m, m, across, columns > 1),
            ("B", problem.b, problem.n, n, down, rows > 1),
        ):
            tile = target.transfer_cycles(precision) + shared * tile_bytes(precision) / target.noc.bytes_per_cycle
            padding = problem.padded_k * target.edit_cycles(precision)
            feeding = max(feeding, rounds * own * copies * (problem.k * tile + padding))
            if name not in problem.sharded:
                moved = problem.batch * size * problem.k * copies * tile_bytes(precision)
                feeding = max(feeding, moved / max(target.dram.read_bytes_per_cycle))
                dram += moved / target.dram_bytes_per_cycle
        computing = rounds * down * height * across * width * problem.k * rate
        writing = rounds * m * n * target.transfer_cycles(problem.c)
        if "C" not in problem.sharded:
            written = problem.batch * problem.m * problem.n * tile_bytes(problem.c)
            rates = target.dram.write_bytes_per_cycle
            writing = max(writing, written / (sum(rates) if min(grid.split) > 1 else max(rates)))
            dram += written / target.dram_bytes_per_cycle
        cycles = target.timing.launch_cycles + max(computing, feeding, dram, writing)
        if self.objective.is_time:
            return cycles
        products = grid.cores * rounds * down * height * across * width * problem.k
        return self._priced(cycles, dram * target.dram_bytes_per_cycle, products, grid.cores)

    def first_try(self, grid: TeamGrid, block: Pair) -> Tried | None:
        """The likely chunk, or the next shorter one that fits."""
        likely = max(1, LIKELY_CHUNK_TILES // max(block))
        chunks = self._chunks()
        for chunk in [chunk for chunk in reversed(chunks) if chunk <= likely] or chunks[:1]:
            if found := list(self._tries(grid, block, chunk, self.subblocks(block)[0])):
                return min(found, key=_rank)
        return None

    def all_tries(self, first: Tried) -> Iterable[Tried]:
        schedule = first.schedule
        grid = TeamGrid.of(schedule)
        for subblock in self.subblocks(schedule.block)[:4]:
            for chunk in self._chunks():
                yield from self._tries(grid, schedule.block, chunk, subblock)

    def refusal(self) -> Refused:
        core = self.target.core
        if self.least_buffers > core.circular_buffers:
            return exhausted("the simplest blocking", "circular buffers", self.least_buffers, core.circular_buffers)
        return exhausted("the smallest blocking", "L1 bytes on a core", self.least_l1, core.l1_bytes)

    def _subblocks(self, block: Pair) -> list[Pair]:
        """Those that divide a block, the fastest first."""
        dividing = [(h, w) for h, w in self.tile_cycles if block[0] % h == 0 and block[1] % w == 0]
        return sorted(dividing, key=lambda shape: (round(self.tile_cycles[shape], 6), -shape[0] * shape[1]))

    def _chunks(self) -> list[int]:
        """Lengths that cut K as evenly as their number of chunks allows."""
        k = self.problem.k
        return [self.request.chunk] if self.request.chunk else _even_chunks(k)

    def _tries(self, grid: TeamGrid, block: Pair, chunk: int, subblock: Pair) -> Iterator[Tried]:
        """Each choice of NOCs, if the blocking fits."""
        request, problem = self.request, self.problem
        carry: PartialSums = "packer" if request.accumulator.is_float else "reload"
        if chunk >= problem.k or (block == subblock and not problem.transpose_a):
            carry = "dst"
        reloads = carry == "reload" or problem.finishes(carry, request.accumulator)
        handicap = AVOIDED_HANDICAP if reloads and self.avoids_direct else 1
        out_strips = 2
        for number, (a_noc, c_noc) in enumerate(_NOCS):
            schedule = TensixSchedule(
                *grid,
                block,
                chunk,
                subblock,
                a_noc,
                c_noc,
                self._swap_from(grid, c_noc),
                request.fidelity,
                request.accumulator,
                carry,
                self.bias_terms,
                out_strips,
            )
            if not number and not self._fits(schedule):
                out_strips = 1
                if not self._fits(schedule := replace(schedule, out_strips=out_strips)):
                    return
            yield Tried(self._cost(schedule, grid.cores) * handicap, grid.cores, schedule)

    def _cost(self, schedule: TensixSchedule, cores: int) -> float:
        """Every core multiplies its whole blocks, padding too. An operand's tile enters L1 once for a block and leaves
        it for each subblock, and sums that leave DST go there and back for each chunk."""
        problem, cycles = self.problem, product_cost(self.problem, self.target, schedule).cycles
        if self.objective.is_time:
            return cycles
        *blocks, chunks = problem.trip_counts(schedule)
        results, a, b = cores * prod(blocks) * prod(schedule.block), tile_bytes(problem.a), tile_bytes(problem.b)
        operands = problem.k * sum(a / width + b / height for height, width in (schedule.block, schedule.subblock))
        sums = 2 * chunks * tile_bytes(schedule.accumulator) * (schedule.carry != "dst")
        return self._priced(
            cycles, problem.dram_bytes(schedule), results * problem.k, cores, results * (operands + sums)
        )

    def _priced(self, cycles: float, dram_bytes: float, tile_products: int, cores: int, l1_bytes: float = 0) -> float:
        counts = {
            events.SRAM_READ: l1_bytes,
            events.dram_bytes(self.target.dram.tier): dram_bytes,
            f"{events.PASS} {self.problem.a}": tile_products * TILE**3 * PASSES[self.request.fidelity],
            events.CONFIGURED: cores,
        }
        return self.objective.cost(cycles, counts)

    def _fits(self, schedule: TensixSchedule) -> bool:
        core, buffers = self.target.core, circular_buffers(self.problem, schedule)
        self.least_buffers = min(self.least_buffers, len(buffers))
        if len(buffers) > core.circular_buffers:
            return False
        needed = l1_bytes(self.problem, schedule, buffers)
        self.least_l1 = min(self.least_l1, needed)
        return needed <= core.l1_bytes

    def _swap_from(self, grid: TeamGrid, c_noc: int) -> int:
        """Shares the writes between the NOCs as their rates do. In a line of cores, every one loads an operand."""
        height, width = grid.team
        if min(grid.split) == 1:
            return width
        rates = self.target.dram.write_bytes_per_cycle
        columns = round(height * width * rates[1 - c_noc] / sum(rates) / (height - 1))
        return width - min(max(columns, 1), width - 1)


@cache
def _even_chunks(k: int) -> list[int]:
    return sorted({even_cut(k, chunk) for chunk in _CHUNKS})


@cache
def _sides(length: int, multiple: int | None) -> list[int]:
    """Block sides that cut a core's share evenly, and the next ones up that a larger subblock divides."""
    multiples = (multiple,) if multiple else (1, 2, 4)
    return sorted(
        {ceil_div(side, each) * each for side in even_sides(length) for each in multiples if multiple or side >= each}
    )
