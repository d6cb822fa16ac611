"""How long a `Compute` keeps its stage busy, and what its cells do in that time, from its counters' bounds."""

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from math import ceil, prod

from meshloom.design.cells import Cell, Compute, Count, Index, Linear, LoopFacts, Read, Repeat, Step, Write, walk
from meshloom.ir.gemm import Tensor
from meshloom.ir.ops import OPS
from meshloom.target.rdu import Rdu


@dataclass
class Work:
    """Totals over all runs of a stage. `trips` and `cycles` are by loop, and `bytes` by array and direction."""

    runs: int
    busy: float = 0.0
    macs: float = 0.0
    flops: float = 0.0
    trips: Counter[int] = field(default_factory=Counter)
    cycles: dict[int, float] = field(default_factory=dict)
    bytes: dict[tuple[str, bool], float] = field(default_factory=dict)


@dataclass(frozen=True)
class _Scope:
    """A loop's totals for one stage. Each of its `passes` is one iteration, on one lane."""

    loop: Count | Repeat | None
    entries: float
    trips: float
    passes: float
    laned: Count | None = None


class NestModel:
    """`counts` are the stage's counters, and `facts` the source's trip counts."""

    def __init__(
        self,
        op: Compute,
        counts: Mapping[str, int],
        facts: Mapping[int, LoopFacts],
        target: Rdu,
        tensors: Mapping[str, Tensor],
    ) -> None:
        self._op, self._counts, self._facts, self._target, self._tensors = op, counts, facts, target, tensors
        self._loops = {step.loop: step for step in walk(op.body) if isinstance(step, Count)}
        runs = prod(counts.values())
        self.work = Work(runs, busy=(runs - 1) * op.ii + 1)
        self._block(op.body, _Scope(None, runs, runs, runs), 1)

    def _block(self, body: tuple[Step, ...], scope: _Scope, source_passes: float) -> None:
        work = self.work
        for step in body:
            if isinstance(step, Count | Repeat):
                facts = self._facts[step.loop]
                inner = self._scope(step, facts, scope, facts.entries / source_passes if source_passes else 0)
                work.trips[step.loop] = round(inner.trips)
                work.cycles[step.loop] = max(0.0, inner.trips - inner.entries) * step.ii
                work.busy += work.cycles[step.loop]
                self._block(step.body, inner, facts.iterations)
            elif isinstance(step, Cell) and step.op in OPS:
                work.macs += scope.passes * step.op.endswith("mac")
                is_arithmetic = OPS[step.op].gives == "float" and OPS[step.op].func not in (None, "Convert")
                work.flops += scope.passes * is_arithmetic * (1 + (step.op == "fmac"))
            elif isinstance(step, Read | Write) and self._op.views[step.view].buffer is None:
                key = self._op.views[step.view].array, isinstance(step, Write)
                work.bytes[key] = work.bytes.get(key, 0.0) + self._burst_bytes(step, scope)

    def _scope(self, loop: Count | Repeat, facts: LoopFacts, outer: _Scope, entered: float) -> _Scope:
        """`entered` is the share of the outer loop's iterations that reach this one."""
        length = facts.iterations / facts.entries if facts.entries else 0.0
        lanes = loop.lanes if isinstance(loop, Count) else 1
        if isinstance(loop, Count) and loop.share:
            chunks = list(self._chunks(loop, round(length)))
            runs = sum(count for _, count in chunks) if not loop.share.every else 1
            iterations = sum(size * count for size, count in chunks) / runs
            trips = sum(ceil(size / lanes) * count for size, count in chunks) / runs
        elif facts.longest * facts.entries == facts.iterations:
            iterations, trips = length, ceil(length / lanes)
        else:
            # Lengths vary, so the last trip of an entry is half full on average.
            iterations, trips = length, min(length, (length + (lanes - 1) / 2) / lanes if facts.longest > lanes else 1)
        entries = outer.trips * entered
        laned = loop if isinstance(loop, Count) and lanes > 1 else outer.laned
        return _Scope(loop, entries, entries * trips, outer.passes * entered * iterations, laned)

    def _chunks(self, loop: Count, length: int) -> Iterator[tuple[int, int]]:
        """The sizes of the chunks that the stage takes, and how many there are of each."""
        assert loop.share
        size, first = loop.share.size, loop.share.chunk.const
        counter, stride = next(iter(loop.share.chunk.terms), ("", loop.share.every or 1))
        taken = self._counts[counter] if counter else max(0, -((first - ceil(length / size)) // stride))
        if taken:
            last = min(size, max(0, length - size * (first + stride * (taken - 1))))
            yield from ((size, taken - 1), (last, 1))

    def _burst_bytes(self, access: Read | Write, scope: _Scope) -> float:
        """An address that creeps along moves each burst once. One that jumps, or comes from data, moves one each time."""
        tensor = self._tensors[self._op.views[access.view].array]
        burst = self._target.drams[tensor.tier].burst_bytes
        loop = scope.laned or scope.loop
        if loop is None:
            return burst
        stride = self._stride(access.index, loop, scope, tensor)
        if stride is None or stride >= burst:
            return scope.passes * burst
        if loop is not scope.loop:
            # Lanes of an outer loop: each trip of this one starts afresh.
            return scope.trips * (burst - stride) + scope.passes * stride
        assert isinstance(loop, Count)
        first = self._stride(access.index, None, scope, tensor)
        resumes = bool(loop.start.terms) or (first or 0) * scope.entries == stride * scope.passes or not stride
        return scope.passes * stride + (1 if resumes else scope.entries) * (burst - stride)

    def _stride(
        self, index: tuple[Linear, ...], loop: Count | Repeat | None, scope: _Scope, tensor: Tensor
    ) -> float | None:
        """Bytes between two iterations of `loop`, or with None of the nearest loop outside the scope's that moves the
        address. None if data decides."""
        strides: dict[int, float] = {}
        for axis, linear in enumerate(index):
            for operand, coefficient in linear.terms:
                if isinstance(operand, Index):
                    step = coefficient * self._loops[operand.loop].step * prod(tensor.shape[axis + 1 :])
                    strides[operand.loop] = strides.get(operand.loop, 0) + step * tensor.precision.bytes
                elif loop is not None and (not isinstance(loop, Count) or not _moves(index, loop)):
                    return None
        if loop is None:
            outer = [number for number in strides if scope.loop and number < scope.loop.loop]
            return abs(strides[max(outer)]) if outer else 0.0
        return abs(strides.get(loop.loop, 0.0))


def _moves(index: tuple[Linear, ...], loop: Count) -> bool:
    """Whether the loop's index runs along the last axis alone, as in a row that data picked."""
    return [operand for operand, _ in index[-1].terms if isinstance(operand, Index) and operand.loop == loop.loop] != []
