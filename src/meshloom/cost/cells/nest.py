"""How long a `Compute` keeps its stage busy, and what its cells do in that time, from its counters' bounds."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from fractions import Fraction
from functools import cached_property
from math import ceil, gcd, inf, isinf, prod

from meshloom.cost.cells.guards import enabled_share
from meshloom.design.access import Affine, Pin
from meshloom.design.cells import (
    Cell,
    Compute,
    Count,
    Fold,
    Index,
    Input,
    Local,
    LoopFacts,
    LoopSchedule,
    Operand,
    Read,
    Repeat,
    Step,
    Write,
    loops_in,
    walk,
)
from meshloom.design.design import Phase
from meshloom.ir.layout import row_major
from meshloom.ir.ops import OPS
from meshloom.ir.tensor import Tensor
from meshloom.target.rdu import Rdu

_CREEPING = frozenset({"copy", "add", "sub", "min", "max", "select", "mod", "rem", "div", "floordiv", "shr", "and"})


@dataclass
class Work:
    """Totals over all runs of a stage. `trips`, `iterations` and `cycles` are by loop, `bytes` by array and direction.

    The first run and the last have `first_share` and `last_share` of the work.
    """

    runs: int
    busy: float = 0.0
    first_share: float = 1.0
    last_share: float = 1.0
    macs: float = 0.0
    flops: float = 0.0
    trips: Counter[int] = field(default_factory=Counter)
    iterations: dict[int, float] = field(default_factory=dict)
    cycles: dict[int, float] = field(default_factory=dict)
    bytes: dict[tuple[str, bool], float] = field(default_factory=dict)


@dataclass(frozen=True)
class _LoopTotals:
    """A loop's totals for one stage."""

    loop: Count | Repeat | None
    entries: float
    trips: float
    iterations: float
    laned: Count | None = None
    load: float = 1.0
    around: tuple[Count | Repeat, ...] = ()


class NestModel:
    """`counts` are the stage's counters, and `place` how far along the instances it is, from 0 up to 1."""

    def __init__(
        self,
        op: Compute,
        counts: Mapping[str, int],
        place: Fraction,
        phase: Phase,
        target: Rdu,
        tensors: Mapping[str, Tensor],
    ) -> None:
        assert isinstance(phase.schedule, LoopSchedule)
        self._op, self._counts, self._nets, self._target, self._tensors = op, counts, phase.nets, target, tensors
        self._facts = {each.loop: each for each in phase.schedule.loops}
        self._place = place
        self._loops = {step.loop: step for step in walk(op.body) if isinstance(step, Count)}
        runs = prod(counts.values())
        self.work = Work(runs, busy=(runs - 1) * op.ii + 1)
        self._shares: dict[Affine, tuple[float, float]] = {}
        self._block(op.body, _LoopTotals(None, runs, runs, runs), 1)
        self.work.first_share, self.work.last_share = (
            prod(each[end] for each in self._shares.values()) for end in (0, 1)
        )

    def _block(self, body: tuple[Step, ...], scope: _LoopTotals, source_iterations: float) -> None:
        work = self.work
        for step in body:
            if isinstance(step, Count | Repeat):
                facts = self._facts[step.loop]
                inner = self._scope(step, facts, scope, facts.entries / source_iterations if source_iterations else 0)
                work.trips[step.loop], work.iterations[step.loop] = round(inner.trips), inner.iterations
                work.cycles[step.loop] = max(0.0, inner.trips - inner.entries) * step.ii
                work.busy += work.cycles[step.loop]
                self._block(step.body, inner, facts.iterations)
            elif isinstance(step, Cell) and step.op in OPS:
                work.macs += scope.iterations * step.op.endswith("mac")
                is_arithmetic = OPS[step.op].gives == "float" and OPS[step.op].func not in (None, "Convert")
                work.flops += scope.iterations * is_arithmetic * (1 + (step.op == "fmac"))
            elif isinstance(step, Read | Write) and self._op.views[step.view].buffer is None:
                key = self._op.views[step.view].array, isinstance(step, Write)
                share = enabled_share(step, scope.around, self._maker) if isinstance(step, Write) else 1.0
                work.bytes[key] = work.bytes.get(key, 0.0) + share * self._burst_bytes(step, scope)

    def _scope(self, loop: Count | Repeat, facts: LoopFacts, outer: _LoopTotals, entered: float) -> _LoopTotals:
        """`entered` is the share of the outer loop's iterations that reach this one."""
        length = facts.iterations / facts.entries if facts.entries else 0.0
        lanes = loop.lanes if isinstance(loop, Count) else 1
        if isinstance(loop, Count) and loop.share:
            chunks = list(self._chunks(loop, round(length)))
            runs = sum(count for _, count in chunks) if not loop.share.every else 1
            each = sum(size * count for size, count in chunks) / runs
            self._shares[loop.share.chunk] = _end_shares(chunks, lanes) if not loop.share.every else (1.0, 1.0)
            trips = sum(ceil(size / lanes) * count for size, count in chunks) / runs
        else:
            each, trips = length, facts.trips / max(facts.entries, 1)
        entries = outer.trips * entered
        laned = loop if isinstance(loop, Count) and lanes > 1 else outer.laned
        load = facts.loads[int(self._place * len(facts.loads))] if facts.loads else outer.load
        more = load / outer.load if outer.load else 0.0
        iterations = outer.iterations * entered * each * more
        trips *= entries * more
        return _LoopTotals(loop, min(entries, trips), trips, iterations, laned, load, (*outer.around, loop))

    def _chunks(self, loop: Count, length: int) -> Iterator[tuple[int, int]]:
        """The sizes of the chunks that the stage takes, and how many there are of each."""
        assert loop.share
        size, first = loop.share.size, loop.share.chunk.const
        counter, stride = next(iter(loop.share.chunk.terms), ("", loop.share.every or 1))
        taken = self._counts[counter] if counter else max(0, -((first - ceil(length / size)) // stride))
        if taken:
            last = min(size, max(0, length - size * (first + stride * (taken - 1))))
            yield from ((size, taken - 1), (last, 1))

    def _burst_bytes(self, access: Read | Write, scope: _LoopTotals) -> float:
        """An address that creeps along moves each burst once. One that jumps moves a burst each time."""
        tensor = self._tensors[self._op.views[access.view].array]
        burst = self._target.drams[tensor.tier].burst_bytes
        loop = scope.laned or scope.loop
        if loop is None:
            return burst
        strides = self._strides(access, tensor)
        stride = abs(strides.get(loop.loop, 0))
        if stride >= burst:
            return scope.iterations * burst
        if loop is not scope.loop:
            # Lanes of an outer loop: each trip of this one starts afresh.
            return scope.trips * (burst - stride) + scope.iterations * stride
        outer = [strides[number] for number in sorted(strides) if number < loop.loop]
        follows_on = outer[-1] * scope.entries == strides.get(loop.loop, 0) * scope.iterations if outer else not stride
        ragged = isinstance(loop, Count) and any(not isinstance(operand, Index) for operand, _ in loop.start.terms)
        if follows_on or ragged:
            return scope.iterations * stride + self.work.runs * (burst - stride)
        contiguous = strides.get(loop.loop) == tensor.precision.bytes
        aligned = _alignment(access, tensor, loop, burst) if contiguous else 0
        return scope.iterations * stride + scope.entries * (burst - max(stride, aligned))

    def _strides(self, access: Read | Write, tensor: Tensor) -> dict[int, float]:
        """Bytes from one iteration to the next, by loop. A carry is taken to move by one, and other data to jump."""
        strides: dict[int, float] = {}
        for linear, pitch in zip(access.index, row_major(tensor.shape), strict=True):
            for operand, coefficient in linear.terms:
                if isinstance(operand, Index):
                    loop, step = operand.loop, float(self._loops[operand.loop].step)
                else:
                    loop, step = self._movers.get(self._made(operand, access.unit), (-1, 0.0))
                step *= coefficient * pitch * tensor.precision.bytes
                strides[loop] = inf if isinf(step) else strides.get(loop, 0) + step
        return {loop: stride for loop, stride in strides.items() if loop >= 0}

    def _made(self, operand: Operand, unit: int) -> int:
        """The number of the value that an operand reads, or -1 if this stage does not make it."""
        if isinstance(operand, Input):
            pin = Pin(unit, operand.port)
            root = next(
                net.root for net in self._nets if net.network == operand.network and not net.join and pin in net.leaves
            )
            sends = (
                each for each in self._op.sends if (each.network, Pin(each.unit, each.port)) == (operand.network, root)
            )
            return next((send.values[operand.word] for send in sends), -1)
        return operand.id if isinstance(operand, Local) else -1

    def _maker(self, operand: Operand, unit: int) -> Cell | None:
        return self._cells.get(self._made(operand, unit))

    @cached_property
    def _cells(self) -> dict[int, Cell]:
        return {step.id: step for step in walk(self._op.body) if isinstance(step, Cell)}

    @cached_property
    def _movers(self) -> dict[int, tuple[int, float]]:
        """For each value, the loop in which it changes and by how much."""
        found: dict[int, tuple[int, float]] = {}
        for loop in loops_in(self._op.body):
            for carry in loop.carries:
                found[carry.id] = loop.loop, 1.0
            for step in (step for step in loop.body if isinstance(step, Cell | Fold | Read)):
                found[step.id] = loop.loop, self._pace(step, loop, found)
        return found

    def _pace(self, step: Cell | Fold | Read, loop: Count | Repeat, found: dict[int, tuple[int, float]]) -> float:
        """A clamp, a wrap or an offset moves no faster than its operands."""
        if not isinstance(step, Cell) or step.op not in _CREEPING:
            return inf
        paces = [0.0]
        for operand in step.args[step.op == "select" :]:
            moves, pace = found.get(self._made(operand, step.unit), (-1, 0.0))
            if isinstance(operand, Index):
                moves, pace = operand.loop, abs(self._loops[operand.loop].step)
            if moves == loop.loop:
                paces.append(pace)
        return max(paces)


def _alignment(access: Read | Write, tensor: Tensor, loop: Count | Repeat, burst: int) -> float:
    """The bytes, up to a burst, of which both ends of the loop's run of addresses are always a multiple."""
    if not isinstance(loop, Count) or loop.share or loop.step != 1 or loop.start.terms or loop.stop.terms:
        return 0
    elements = []
    for linear, pitch in zip(access.index, row_major(tensor.shape), strict=True):
        steps = [linear.const]
        for operand, coefficient in linear.terms:
            ends = (loop.start.const, loop.stop.const) if operand == Index(loop.loop) else (1,)
            steps += [coefficient * end for end in ends]
        elements += [step * pitch for step in steps]
    return gcd(int(burst / tensor.precision.bytes), *elements) * tensor.precision.bytes


def _end_shares(chunks: list[tuple[int, int]], lanes: int) -> tuple[float, float]:
    """The first chunk and the last, as shares of all the trips."""
    chunks = [(ceil(size / lanes), count) for size, count in chunks]
    total = max(1, sum(size * count for size, count in chunks))
    return next(size for size, count in chunks if count) / total, chunks[-1][0] / total
