"""Chooses loop transformations by the model: steps are kept if their phases cost less than those that they replace."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import accumulate, islice, pairwise
from math import inf, isqrt
from typing import Any, NamedTuple

from meshloom.analysis import variables
from meshloom.analysis.polyhedra import Polyhedra, size
from meshloom.analysis.trip_counts import TripCounter
from meshloom.errors import BadInput, Refused
from meshloom.ir import walk
from meshloom.ir.function import For, Function, While
from meshloom.ir.precision import Precision
from meshloom.ir.rewrites import Rewrite
from meshloom.mapping.rdu.cells import time_depths
from meshloom.mapping.rdu.cells.phases import Phases, cost, streamed_again
from meshloom.mapping.rdu.cells.problem import CellsProblem
from meshloom.mapping.rdu.cells.search import SURE_GAIN
from meshloom.transform.loops import blocks, scans, time_steps, unrolling
from meshloom.transform.loops.batches import batched
from meshloom.transform.loops.commoning import carried_on
from meshloom.transform.loops.jamming import jammed
from meshloom.transform.loops.propagation import propagated
from meshloom.transform.loops.reschedule import fused_sweeps, orders, reschedules, streamed_once
from meshloom.transform.loops.schedules import Freedom, Outline
from meshloom.transform.loops.tables import in_registers
from meshloom.transform.unrolling import unroll

LEAST_GAIN = 1.05
_LEAST_SHARE = 0.02
"""A nest with less of the function's time is left alone."""
_FACTORS = (3, 7, 11)
"""Odd, so that the lanes of an unrolled loop still fall in different banks."""
_GROUPS = (2, 3, 4, 6)
"""How many iterations may share one way through a memory unit."""
_SHORT = 8
"""A loop of up to this many iterations is unrolled whole."""
_MAX_LOOPS = 96
"""In all the passes of a nest that are written out."""
_MANY_BLOCKS = 64
_MAX_CHAINS = 256
"""The blocks of a recurrence that goes round its unit, which the lanes of each instance take side by side."""
_MAX_SCANS = 2
_MAX_NOTES = 3


class Variant(NamedTuple):
    """The `function` after some `steps`, and the cost of its top-level statements `start` to `stop`."""

    function: Function
    steps: tuple[Rewrite, ...]
    start: int
    stop: int
    cost: float


class Optimiser:
    """`source` is the function with the arguments that steps build in among its sizes. Each of `variants` is a list of
    steps that the model finds faster than the one before. `declined` says which steps it does not.
    The variants from number `unshortened` on only add steps that shorten recurrences."""

    def __init__(self, phases: Phases, args: Mapping[str, Any]) -> None:
        problem, searches = phases.problem, phases.whole()
        self._problem, self._args, target = problem, args, problem.target
        self.source = problem.function.sized_by(problem.lowering.fixed)
        self.variants: list[tuple[Rewrite, ...]] = []
        self.declined: list[str] = []
        latency = 2 * (target.pmu.stages + target.pcu.stages + 5)
        rounded = frozenset(name for name, each in problem.arrays.items() if each.precision is not Precision.Fp32)
        integers, memory = Precision(f"int{problem.width}"), target.pmu.bytes
        self._outline = Outline(problem.lanes, latency, target.pcus // 8, integers, memory, rounded)
        self._function, self._steps = self.source, tuple[Rewrite, ...]()
        self._phases, self._known = {id(self.source): phases}, phases.known
        self._least = _LEAST_SHARE * cost(searches)
        for run in reversed(_linked_runs(self.source, memory, range(len(self.source.body)))):
            self._fuse_run(run)
        for array in streamed_again(self.phases(self._function).whole()):
            self._stream_once(array)
        searches = self.phases(self._function).whole()
        for passage in reversed([each.passage for each in searches if each.is_slow and each.cost > self._least]):
            for place in reversed(range(passage.start, passage.stop)):
                if isinstance(self._function.body[place], For | While):
                    self._improve(place)
        self._fuse()
        self.unshortened = len(self.variants)
        searches = self.phases(self._function).whole()
        for passage in reversed([each.passage for each in searches if each.waiting and each.cost > self._least]):
            for place in reversed(range(passage.start, passage.stop)):
                if isinstance(self._function.body[place], For | While):
                    self._shorten(place)

    def phases(self, function: Function) -> Phases:
        if id(function) not in self._phases:
            source = self._problem
            problem = CellsProblem(function, source.target, source.options, self._args, source)
            self._phases[id(function)] = Phases(problem, self._known)
        return self._phases[id(function)]

    def _plain(self, function: Function, start: int, stop: int) -> Variant:
        """Some statements as they stand."""
        return Variant(function, (), start, stop, self._cost(function, start, stop))

    def _cost(self, function: Function, start: int, stop: int) -> float:
        with suppress(Refused, BadInput):
            return cost(self.phases(function).of(start, stop))
        return inf

    def _is_slow(self, variant: Variant) -> bool:
        if variant.cost == inf:
            return True
        return any(each.is_slow for each in self.phases(variant.function).of(variant.start, variant.stop))

    def _after(self, before: Variant, *steps: Rewrite) -> Variant:
        function = steps[-1].function
        stop = before.stop + len(function.body) - len(before.function.body)
        found = Variant(function, (*before.steps, *steps), before.start, stop, self._cost(function, before.start, stop))
        if found.cost * LEAST_GAIN >= before.cost:
            notes = [note for step in steps for note in step.notes]
            more = " and more" if len(notes) > _MAX_NOTES else ""
            self.declined.append(f"the step where {'; '.join(notes[:_MAX_NOTES])}{more}: the model finds it no faster")
        return found

    def _keep(self, plain: Variant, found: list[Variant]) -> None:
        """Slower variants are kept too, in case a faster one does not route."""
        better = sorted((each for each in found if each.cost * LEAST_GAIN < plain.cost), key=lambda each: -each.cost)
        self.variants += [(*self._steps, *each.steps) for each in better]
        if better:
            self._function, self._steps = better[-1].function, self.variants[-1]

    def _fuse_run(self, run: range) -> None:
        """All at once, since a temporary array leaves DRAM only when every nest that uses it has joined. Where one
        stays, the run is also tried on one instance, whose nests can pass rows on through line buffers."""
        function = self._function
        found = [self._plain(function, run.start, run.stop)]
        for outline in (self._outline, self._outline._replace(instances=1)):
            best = min(found, key=lambda each: each.cost)
            if best.cost > self._least and _linked_runs(best.function, outline.memory, range(best.start, best.stop)):
                steps = next(orders(function, run.start, run.stop, outline), [])
                found += [self._after(found[0], step) for step in steps]
        self._keep(found[0], found)

    def _stream_once(self, array: str) -> None:
        """Tries each nest that loads an array with the next one that does, from the last."""
        places = [place for place, each in enumerate(self._function.body) if array in variables.loaded([each])]
        for first in reversed(places[:-1]):
            function = self._function
            second = next(
                at for at, each in enumerate(function.body) if at > first and array in variables.accessed([each])
            )
            if step := streamed_once(function, first, second + 1, self._outline, array):
                plain = self._plain(function, first, second + 1)
                self._keep(plain, [self._after(plain, step)])

    def _improve(self, place: int) -> None:
        function = self._function
        plain = self._plain(function, place, place + 1)
        if plain.cost < self._least:
            return
        if (affine := self._made_affine(plain)) and affine.cost * LEAST_GAIN < plain.cost:
            self._keep(plain, [affine])
            if len(affine.steps) > 1:
                return
            function, plain = affine.function, affine._replace(steps=())
        if isinstance(function.body[place], While):
            return
        base = plain
        if moved := propagated(function, place, place + 1, by_element=True):
            base = plain._replace(function=moved.function, steps=(moved,))
        found = [
            plain,
            *(self._after(base, step) for step in reschedules(base.function, place, place + 1, self._outline)),
        ]
        if not self._is_slow(min(found, key=lambda each: each.cost)):
            self._keep(plain, found)
            return
        found += self._in_blocks(plain) if min(each.cost for each in found) > plain.cost / 4 else ()
        found.sort(key=lambda each: each.cost)
        near = [each for each in found if each.cost < 4 * found[0].cost]
        for base in [*near[:2], *(each for each in near[2:] if _gathers(each) and not any(map(_gathers, near[:2])))]:
            found += self._unrolled(base)
        found += self._pipelined(plain)
        best = min(found, key=lambda each: each.cost)
        for rival in (each for each in near[:2] if each is not best and self._waits(each)):
            found += [each for each in self._jammed(rival) if each.cost < SURE_GAIN * best.cost]
        self._keep(plain, found)

    def _made_affine(self, plain: Variant) -> Variant | None:
        """With fixed bounds for the loops that can have them. The passes of a nest that needs it are written out."""
        function, place = plain.function, plain.start
        alone = propagated(function, place, place + 1)
        inner = [each for each in walk.loops([function.body[place]])[1:] if isinstance(each, For)]
        moving = variables.assigned([function.body[place]]).keys()
        is_steered = any(not moving.isdisjoint(walk.reads(each.start, each.stop)) for each in inner)
        if is_steered and (first := unroll(function, [function.body[place]], _MAX_LOOPS)):
            stop = place + 1 + len(first.function.body) - len(function.body)
            second = propagated(first.function, place, stop)
            if second and (not alone or len(second.notes) > len(alone.notes)):
                return self._after(plain, first, second)
        return self._after(plain, alone) if alone else None

    def _in_blocks(self, plain: Variant) -> Iterator[Variant]:
        """For a loop that sums into arrays, with and without interleaving; or one with an affine recurrence."""
        function, place, problem = plain.function, plain.start, self._problem
        loop, ordered = function.body[place], problem.options.ordered_floats
        assert isinstance(loop, For)
        arrays, count = blocks.summed_arrays(function, loop, ordered), len(blocks.values_of(function, loop))
        memory = self._outline.memory
        streamed = max((each.bytes for each in function.arrays if each.name in variables.accessed([loop])), default=0)
        most = max(_MANY_BLOCKS, 4 * streamed // memory)
        for width in (1, problem.lanes * (1 if walk.loops(loop.body) else 2)) if arrays else ():
            largest = max(each.bytes for each in arrays) * width
            many = largest * most < count * 8
            blocked = blocks.blocked(function, place, blocks.Blocking(most if many else self._outline.instances, width))
            if blocked and largest * 2 <= memory:
                apart = blocks.privatised(blocked.function, place, arrays, width > 1)
                scratch = blocks.with_own_scratch(apart.function, place, width > 1)
                yield self._after(plain, blocked, apart, *filter(None, [scratch]))
        wide = Precision.Int64 in problem.target.precisions
        for recurrence in islice(scans.recurrences(loop.body, ordered), _MAX_SCANS) if wide else ():
            chains = most if recurrence.is_sum else max(most, min(_MAX_CHAINS, isqrt(count)))
            if blocked := blocks.blocked(function, place, blocks.Blocking(chains)):
                scan = scans.scanned(blocked.function, place, recurrence.scalar.name)
                yield from [self._after(plain, blocked, scan)] if scan else ()

    def _unrolled(self, base: Variant) -> Iterator[Variant]:
        """Ever further, while that pays."""
        nest, best = Polyhedra(base.function, base.start, base.stop), base.cost
        counter, everything = TripCounter(base.function, {}), list(walk.statements(base.function.body))
        numbers = list(accumulate(isinstance(each, For | While) for each in everything))
        work = {loop: counter.of(numbers[loop.place] - 1).total() for piece in nest.pieces for loop in piece.loops}
        busy = (loop for loop in unrolling.gathering_loops(nest) if work[loop] * 10 > max(work.values()))
        lengths = {loop: unrolling.length(loop) for loop in busy}
        tried = None
        for most in _FACTORS:
            factors = {loop: _factor(length, most) for loop, length in lengths.items()}
            if not factors or factors == tried:
                return
            yield (found := self._after(base, unrolling.unrolled(nest, tried := factors)))
            if found.cost * LEAST_GAIN >= best:
                return
            best = found.cost

    def _pipelined(self, plain: Variant) -> Iterator[Variant]:
        """A time loop on arrays that stay on the chip, to two depths; and one that streams them, if it goes far
        deeper. One that still waits for its last sweep is tried as deep as the chip has room for."""
        nest = Polyhedra(plain.function, plain.start, plain.stop)
        resident, streamed = time_depths.deepest(nest, self._problem.target)
        usual = min(resident, time_depths.usual(nest))
        yield from (found := list(islice(self._time_unrolled(plain, nest, usual, streamed=False), 2)))
        if found and resident >= 2 * usual and self._waits(found[0]):
            yield from islice(self._time_unrolled(plain, nest, resident, streamed=False), 1)
        if streamed > 2 * usual:
            yield from islice(
                (each for each in self._time_unrolled(plain, nest, streamed, streamed=True) if each.cost < inf), 1
            )

    def _time_unrolled(self, plain: Variant, nest: Polyhedra, most: int, streamed: bool) -> Iterator[Variant]:
        for factor in time_depths.factors(nest, most):
            if (first := time_steps.pipelined(nest, factor, streamed)) is None:
                return
            body = first.function.body
            place = plain.start + len(body) - len(plain.function.body) - bool(time_depths.steps(nest) % factor)
            versions = variables.stored(body[plain.start : place])
            freedom: Freedom = "one nest" if streamed else "in order"
            if second := fused_sweeps(first.function, place, self._outline, versions, freedom):
                yield self._after(plain, first, second)

    def _waiting(self, variant: Variant) -> dict[int, float]:
        """The statement numbers of its loops that wait for a recurrence, with their cycles."""
        body = variant.function.body
        numbers = [at for at, each in enumerate(walk.statements(body)) if isinstance(each, For | While)]
        own = range(size(body[: variant.start]), size(body[: variant.stop]))
        searches = self.phases(variant.function).of(variant.start, variant.stop) if variant.cost < inf else []
        slow = (each for each in searches if each.is_slow and each.cost > self._least)
        found = ((numbers[loop], share * each.cost) for each in slow for loop, share in each.waiting.items())
        return {place: cycles for place, cycles in found if place in own}

    def _waits(self, variant: Variant) -> bool:
        """Whether recurrences take over a third of its time."""
        return 3 * sum(self._waiting(variant).values()) > variant.cost

    def _jammed(self, base: Variant) -> Iterator[Variant]:
        nest, waiting = Polyhedra(base.function, base.start, base.stop), self._waiting(base)
        return self._while_it_pays(base, (jammed(nest, waiting, factor) for factor in _GROUPS))

    def _shorten(self, place: int) -> None:
        """Takes memory units out of a statement's recurrences, or passes through them less often."""
        function = self._function
        if not (waiting := self._waiting(plain := self._plain(function, place, place + 1))):
            return
        found = list(self._jammed(plain))
        found += self._while_it_pays(plain, (self._counted(batched(function, waiting, factor)) for factor in _GROUPS))
        found += self._while_it_pays(plain, [carried_on(Polyhedra(function, place, place + 1), waiting)])
        found += self._while_it_pays(plain, [self._counted(in_registers(function, place))])
        self._keep(plain, found)

    def _counted(self, step: Rewrite | None) -> Rewrite | None:
        """A step that keeps the loops and their ranges takes its trip counts from the function as it stands."""
        if step:
            counts = self.phases(self._function).problem.trip_counts
            self.phases(step.function).problem.trip_counts = counts.by_longer_steps(step.function)
        return step

    def _while_it_pays(self, plain: Variant, steps: Iterable[Rewrite | None]) -> Iterator[Variant]:
        best = plain.cost
        for step in filter(None, steps):
            yield (found := self._after(plain, step))
            if found.cost >= best:
                return
            best = found.cost

    def _fuse(self) -> None:
        """Tries each nest with the next, from the last, where the two use an array."""
        loops = [place for place, each in enumerate(self._function.body) if isinstance(each, For)]
        for first, second in reversed(list(pairwise(loops))):
            function = self._function
            if second > first + 1 or variables.accessed([function.body[first]]).isdisjoint(
                variables.accessed([function.body[second]])
            ):
                continue
            plain = self._plain(function, first, second + 1)
            for step in (
                reschedules(function, first, second + 1, self._outline, fusing=True) if plain.cost > self._least else ()
            ):
                self._keep(plain, [self._after(plain, step)])


def _linked_runs(function: Function, memory: int, among: range) -> list[range]:
    """The runs of statements that local arrays link, as in a chain of whole-array work, where one of those arrays
    has over `memory` bytes."""
    used = {place: variables.accessed([function.body[place]]) for place in among}
    local = (array for array in function.arrays if array.role == "local")
    lives = {array: [place for place in among if array.name in used[place]] for array in local}
    runs: list[range] = []
    for first, last in sorted((places[0], places[-1]) for places in lives.values() if len(places) > 1):
        if runs and first < runs[-1].stop:
            runs[-1] = range(runs[-1].start, max(runs[-1].stop, last + 1))
        else:
            runs.append(range(first, last + 1))
    large = [places[0] for array, places in lives.items() if len(places) > 1 and array.bytes > memory]
    return [run for run in runs if any(place in run for place in large)]


def _gathers(variant: Variant) -> bool:
    return bool(unrolling.gathering_loops(Polyhedra(variant.function, variant.start, variant.stop)))


def _factor(length: int | None, most: int) -> int:
    """A factor that divides the length leaves nothing over."""
    if length is not None and length <= _SHORT:
        return length
    return next((each for each in (most, most - 2, most + 2) if length and each > 1 and length % each == 0), most)
