"""The cycles that each transfer and each sweep of a group's programs takes by itself."""

from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Mapping
from functools import cache
from itertools import pairwise
from math import ceil, gcd, prod
from typing import NamedTuple

from msgspec.structs import replace

from meshloom.cost.tensix.cache import lines_touched, uncached_share
from meshloom.design.program import Op, counted
from meshloom.design.tensix import Pair
from meshloom.design.tensix_groups import (
    CACHE_LINES,
    LINE_BYTES,
    Contract,
    DstSweep,
    Gather,
    GroupOp,
    Reduce,
    Scatter,
    Unpack,
    subblocks,
)
from meshloom.design.tensix_rates import fill_cycles, making_cycles
from meshloom.design.tensix_storage import PAGE_ELEMENTS, element_bytes
from meshloom.ir.layout import Digit, Layout
from meshloom.ir.precision import Precision
from meshloom.ir.rounding import ceil_div
from meshloom.ir.tensor import Tensor
from meshloom.target.tensix import TILE, Fidelity, Tensix, tile_bytes, tiles

NestedOp = tuple[GroupOp, tuple[str, ...]]
"""An operation, and the counters around it."""


class BlockTransfer(NamedTuple):
    """One block's transfer: how often a core makes it, its cycles alone, and its bytes in DRAM, in other cores' L1 and
    in its slot. The compute engine has `lead` cycles of work before it first needs the block, and the engine may be so
    many `slots` ahead of it. Gathers of one `batch` may share a barrier, and so wait for one `latency`. The share
    `upper` of a halo is needed at the start."""

    buffer: str
    writes: bool
    times: float
    cycles: float
    dram: float
    remote: float
    size: int
    lead: float
    slots: int = 2
    batch: int = -1
    latency: float = 0.0
    upper: float = 0.0

    @property
    def is_late(self) -> bool:
        """Whether it is a result with a slot for every block, which its engine writes after all its gathers."""
        return self.writes and self.slots >= self.times


class SweepCycles(NamedTuple):
    """Those until its last subblock is made, those until its `first` is, and those of `packing` the last."""

    making: float
    first: float
    packing: float


class CoreWork(NamedTuple):
    """A core's `moves`, all the cycles that it `computes`, and those of one block of each kind."""

    moves: list[BlockTransfer]
    computes: float
    one_round: float


def tasks(program: tuple[Op, ...]) -> Iterator[NestedOp]:
    return ((op, tuple(counts)) for op, counts in counted(program, {}) if isinstance(op, GroupOp))


class Pricing:
    """Prices one set of programs at any sizes of their loops and slots."""

    def __init__(
        self,
        found: list[NestedOp],
        formats: Mapping[str, Precision],
        tensors: Mapping[str, Tensor],
        target: Tensix,
        fidelity: Fidelity,
    ) -> None:
        self.tasks, self.formats, self.tensors, self.target, self.fidelity = found, formats, tensors, target, fidelity
        self._sweeps: dict[object, SweepCycles] = {}
        self._moves: dict[object, tuple[float, float]] = {}
        self._lengths = [
            [
                *(each for step in op.steps if isinstance(step, Contract) for each in ((step.a, 1), (step.b, 0))),
                *((step.buffer, step.axis) for step in op.steps if isinstance(step, Reduce)),
            ]
            if isinstance(op, DstSweep)
            else []
            for op, _ in found
        ]
        self._shifts = list(_shifts(found))
        self._followers = _followers(found)
        batches, halos = _batches(found), _upper_halos(found)
        moves = (op for op, _ in found if isinstance(op, Gather | Scatter))
        self._traits = {op.buffer: (batches[op.buffer], self._latency(op), halos.get(op.buffer, 0.0)) for op in moves}

    def work(
        self,
        counts: Mapping[str, float],
        shapes: Mapping[str, Pair],
        useful: Mapping[int, float],
        planes: Mapping[str, int],
        in_place: Container[str],
        depths: Mapping[str, int],
    ) -> CoreWork:
        """`useful` is, for each dimension, the share of the cores' blocks that lies inside it. `planes` are those of
        the buffers that have any, `in_place` the buffers that are laid over shards, and `depths` their slots."""
        moves, computes, one_round, swept = [], 0.0, 0.0, dict[int, SweepCycles]()
        for number, (op, _) in enumerate(self.tasks):
            if isinstance(op, DstSweep):
                plane = planes.get(op.buffer, 0)
                key = number, plane, shapes[op.buffer], *(shapes[name][axis] for name, axis in self._lengths[number])
                swept[number] = self._sweeps.get(key) or self._sweeps.setdefault(
                    key, self._sweep(replace(op, plane=plane), shapes)
                )
        for number, (op, counters) in enumerate(self.tasks):
            times, shape = prod(map(counts.__getitem__, counters)), shapes[op.buffer]
            if isinstance(op, Gather | Scatter) and op.buffer in in_place:
                writes, slots = isinstance(op, Scatter), depths[op.buffer]
                moves.append(BlockTransfer(op.buffer, writes, times, 0.0, 0.0, 0.0, 0, one_round, slots))
                continue
            if isinstance(op, Gather | Scatter):
                if (moved := (number, shape, plane := planes.get(op.buffer, 0))) not in self._moves:
                    block = (laid := replace(op, plane=plane)).block(shape)
                    cycles, size = self._move(laid, block, self._shifts[number])
                    self._moves[moved] = cycles, size * _overhang(op, block, useful)
                cycles, size = self._moves[moved]
                size *= prod(share for axis, share in useful.items() if op.origin[axis].terms)
                on_chip = op.window.tensor and self.tensors[op.window.tensor].tier == "sram"
                slot = shape[0] * shape[1] * tile_bytes(self.formats[op.buffer])
                dram, remote = (0.0, size) if on_chip else (size, 0.0)
                move = BlockTransfer(
                    op.buffer,
                    isinstance(op, Scatter),
                    times,
                    cycles,
                    dram,
                    remote,
                    slot,
                    one_round,
                    depths[op.buffer],
                    *self._traits[op.buffer],
                )
                moves.append(move)
                continue
            follower = self._followers.get(number)
            cycles = swept[number].making + max(
                0, swept[number].packing - (0 if follower is None else swept[follower].first)
            )
            computes += times * cycles
            one_round += cycles
        return CoreWork(moves, computes, one_round)

    def _sweep(self, op: DstSweep, shapes: Mapping[str, Pair]) -> SweepCycles:
        """DST has two halves, so a subblock takes the longer of its own steps and the packing of the one before."""
        target, making, firsts, packing = self.target, 0.0, [], 0.0
        for each in subblocks(op, shapes[op.buffer], target.dst_tiles(Precision.Fp32)):
            once, steps = making_cycles(op, each.shape, shapes, self.formats, target, self.fidelity)
            firsts.append(once + steps)
            making += max(once + steps, packing)
            packing = prod(each.shape) * target.pack_cycles(self.formats[op.buffer], op.accumulate)
            making += (each.number - 1) * max(steps, packing)
        return SweepCycles(making, firsts[0], packing)

    def _latency(self, op: Gather | Scatter) -> float:
        tensor = self.tensors.get(op.window.tensor)
        return self.target.noc.l1_latency if tensor and tensor.tier == "sram" else self.target.dram.latency

    def _move(self, op: Gather | Scatter, shape: Pair, shifts: list[int]) -> tuple[float, float]:
        """A whole block's cycles, and the bytes of a mean one: the last along an axis may not fill its tiles."""
        target, window, tensor = self.target, op.window, self.tensors.get(op.window.tensor)
        reads, latency = isinstance(op, Gather), self._latency(op)
        unit = 1 if op.grain == "tiles" else TILE
        down, across = (
            leading(() if axis is None else window.axes[axis], side * unit)
            for axis, side in zip((op.rows, op.columns), shape, strict=True)
        )
        rows, columns = (prod(size for size, _ in digits) for digits in (down, across))
        if op.grain == "tiles":
            precision = self.formats[op.buffer]
            return rows * columns * target.transfer_cycles(precision) + latency * reads, rows * columns * tile_bytes(
                precision
            )
        run = min(op.run, columns)
        runs, width = rows * columns / run, element_bytes(tensor) if tensor else 0
        filled = [
            1.0 if axis is None or (length := window.shape[axis]) <= side * TILE else length / (tiles(length) * TILE)
            for axis, side in zip((op.rows, op.columns), shape, strict=True)
        ]
        cycles, size = runs * target.core.address_cycles, rows * columns * width
        if op.lookup:
            cycles += runs * target.core.address_cycles + latency * ceil_div(rows * 4, LINE_BYTES)
        if op.grain == "runs":
            joined = run if op.lookup else _mean_transfer(window.axes[op.columns or 0], round(columns))
            if op.plane:
                planes, length = ceil(columns / op.plane), round(down[0][0]) if down[1:] else 0
                stretches = (rows + length - gcd(round(rows), length)) / length if length else 1
                runs, size = planes * stretches, planes * rows * op.pitch * width
                run = joined = size / width / runs
                cycles = runs * (1 + bool(window.borders)) * target.core.address_cycles
            real, split = _real_share(window), bool(PAGE_ELEMENTS % joined or joined > PAGE_ELEMENTS)
            cycles += real * size / width * (1 / joined + split / PAGE_ELEMENTS) * target.noc.issue_cycles
            if isinstance(op, Gather):
                cycles += (1 - real) * runs * fill_cycles(op, run * width, target)
            return max(cycles, real * size / target.noc.bytes_per_cycle) + latency * reads, size * prod(filled) * real
        cycles += rows * columns * target.core.element_cycles
        if not reads:
            return cycles + (runs + size / LINE_BYTES) * target.noc.issue_cycles, size * prod(filled)
        lines = lines_touched([*across, *down], width) if tensor else 0
        if (lines > CACHE_LINES and lines_touched(across, width) > CACHE_LINES / 2) or op.lookup:
            lines = rows * lines_touched(across, width)
        elif lines <= CACHE_LINES:
            lines *= min((uncached_share([*across, *down], shift, width) for shift in shifts), default=1)
        return cycles + lines * target.miss_cycles(latency), lines * LINE_BYTES * filled[0]


def _followers(found: list[NestedOp]) -> dict[int, int]:
    """For each sweep whose slot is not read straight away, the next sweep of its loop, which starts while it is
    packed."""
    written, loops = {op.buffer for op, _ in found if isinstance(op, Scatter)}, defaultdict[object, list[int]](list)
    unread = set[int]()
    for number, (op, counters) in enumerate(found):
        if isinstance(op, DstSweep):
            loops[counters].append(number)
            later = op.piece + 1 < op.pieces or (counters and (op.accumulate or op.buffer in written))
            unread |= {number} if later else set()
    return {own: after for each in loops.values() for own, after in pairwise([*each, each[0]]) if own in unread}


def _batches(found: list[NestedOp]) -> dict[str, int]:
    """Numbers the transfers. Gathers that follow one another in a loop have one number if they are first needed
    together, or are taps of one window."""
    moves = [(n, op, loops) for n, (op, loops) in enumerate(found) if isinstance(op, Gather | Scatter)]
    numbers = {op.buffer: n for n, op, _ in moves}
    for (first, one, loops), (second, other, others) in pairwise(moves):
        plain = all(isinstance(op, Gather) and op.grain != "elements" and not op.lookup for op in (one, other))
        taps = [(op.window.tensor, op.window.axes, op.origin, op.grain == "runs") for op in (one, other)]
        if plain and loops == others and (first + 1 == second or (taps[0] == taps[1] and taps[0][-1])):
            numbers[other.buffer] = numbers[one.buffer]
    return numbers


def _upper_halos(found: list[NestedOp]) -> dict[str, float]:
    """For each gather, the share of its traffic with other shards that is the halo above a core's first rows. A whole
    window has as much below, and its first piece the most. A stride leaves out rows of the shard, but none of those."""
    sweeps = [op for op, _ in found if isinstance(op, DstSweep) and op.pieces > 1]
    places = {
        step.buffer: (op.piece + 0.5) / op.pieces for op in sweeps for step in op.steps if isinstance(step, Unpack)
    }
    shares = {}
    for op in (op for op, _ in found if isinstance(op, Gather)):
        stride = 1 if op.rows is None else max(1, op.window.axes[op.rows][-1].step)
        is_tap = op.window.borders and op.columns is not None and not any(d.step for d in op.window.axes[op.columns])
        share = (
            2 * max(0, 1 - 2 * places[op.buffer]) if op.buffer in places else op.window.offset < 0 if is_tap else 0.5
        )
        shares[op.buffer] = share * stride
    return shares


def _overhang(op: Gather | Scatter, shape: Pair, shared: Container[int]) -> float:
    """How many times a block is larger than the whole of the `shared` dimensions that it overhangs."""
    sides = zip((op.rows, op.columns), shape, strict=True)
    lengths = op.window.shape if op.grain == "tiles" else tuple(map(tiles, op.window.shape))
    return prod(max(1, side / lengths[axis]) for axis, side in sides if axis is not None and axis in shared)


@cache
def _real_share(window: Layout) -> float:
    """That of a window's elements which lies inside its borders. The rest is filled in, and not fetched."""
    share = 1.0
    for number, border in enumerate(window.borders):
        places = Counter([border.start])
        for digit in (digit for digit in window.digits if digit.border == number):
            before, places = places, Counter()
            for shift in (digit.step * each for each in range(digit.size)):
                places.update({place + shift: count for place, count in before.items()})
        share *= sum(count for place, count in places.items() if 0 <= place < border.limit) / places.total()
    return share


def _shifts(found: list[NestedOp]) -> Iterator[list[int]]:
    """How far each gather lies from those before it that walk the same tensor alike, as a stencil's taps do."""
    offsets: dict[object, list[int]] = {}
    for op, counters in found:
        if isinstance(op, Gather) and op.cached and not op.lookup:
            earlier = offsets.setdefault((op.window.tensor, op.window.axes, op.origin, counters), [])
            yield [op.window.offset - each for each in earlier]
            earlier.append(op.window.offset)
        else:
            yield []


def leading(axis: tuple[Digit, ...], count: float) -> list[tuple[float, int]]:
    """The sizes and strides of the digits, innermost first, that so many steps along an axis go through."""
    digits = []
    for digit in reversed(axis):
        if count > 1:
            digits.append((min(count, digit.size), abs(digit.stride)))
            count /= digit.size
    return digits


def _mean_transfer(axis: tuple[Digit, ...], width: int) -> float:
    """The mean length of the pieces of a block's row that lie side by side. The block's edges cut some short."""
    length = 1
    for digit in reversed(axis):
        if abs(digit.stride) != length:
            break
        length *= digit.size
    return min(length, width) if len(axis) == 1 else width * length / (width + length - gcd(width, length))
