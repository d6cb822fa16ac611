"""Maps a function: lowers it, cuts it into contexts, schedules each, and lays out the words and the heap."""

from collections.abc import Callable, Container, Mapping
from math import prod
from typing import Any

from msgspec.structs import replace

from meshloom.analysis.width import integers_fit
from meshloom.design.cgra import Bounds, CgraSchedule, Context, HeapArray, LoopCounts, Modulo
from meshloom.errors import Refused, exhausted
from meshloom.ir.arguments import argument
from meshloom.ir.function import Function
from meshloom.ir.rounding import ceil_div
from meshloom.ir.workload import Options
from meshloom.mapping.cgra.accesses import AccessCounter
from meshloom.mapping.cgra.addresses import flatten
from meshloom.mapping.cgra.contexts import Cutter
from meshloom.mapping.cgra.dfg import Dfg
from meshloom.mapping.cgra.fusion import fuse
from meshloom.mapping.cgra.packing import Packing
from meshloom.mapping.cgra.trip_counts import count_trips
from meshloom.mapping.cgra.words import configure
from meshloom.mapping.lowering.lower import Lowering
from meshloom.mapping.lowering.nest import Nest, NestLoop, loops, upstream
from meshloom.mapping.lowering.reductions import update_of
from meshloom.mapping.lowering.values import Values
from meshloom.target.cgra import Cgra
from meshloom.target.cgra_encoding import unit_of


def map_function(
    function: Function, target: Cgra, options: Options, given: Mapping[str, Any]
) -> tuple[Modulo, CgraSchedule]:
    args = {name: argument(name, value) for name, value in given.items()}
    heap = _heap(function, target)
    lowering = Lowering(function, function.size_values)
    nest = lowering.part(0, len(function.body), lowering.parameters, None)[0]
    if not options.as_written:
        _shorten_sums(function, nest, lowering.values, target)
    trips, assumed = count_trips(function, nest, args)
    addresses = flatten(function, nest, lowering.values)
    packing = Packing(function, addresses, target, args, options.lanes)
    cut, contexts, bounds = _schedule_all(
        function.name, lambda serial: Cutter(function, nest, addresses, target, packing, serial), trips, target, options
    )
    expected = [_context_trips(draft, trips[scope]) for draft, scope in cut.drafts.items()]
    if any(context.lanes > 1 for context in contexts):
        assumed.append(f"values stay in the ranges that these arguments give them, which fit {target.packed}'s lanes")
    elif (options.lanes or 1) > 1:
        raise Refused(f"--lanes cannot be obeyed: {function.name} has no loop that can be pipelined", ["--lanes"])
    placed = _lay_out_words(contexts, expected, target)
    op = Modulo(placed, cut.program, tuple(cut.scalars), cut.arguments, cut.results, heap)
    loaded, stored, notes = AccessCounter(function, nest, addresses, lowering.values.forms, trips, args).counted(placed)
    outer = tuple(trips[loop] for loop in cut.outer)
    return op, CgraSchedule(tuple(bounds), tuple(expected), outer, (*assumed, *notes), loaded, stored)


def _schedule_all(
    name: str,
    cutter: Callable[[Container[NestLoop]], Cutter],
    trips: Mapping[NestLoop | None, LoopCounts],
    target: Cgra,
    options: Options,
) -> tuple[Cutter, list[Context], list[Bounds]]:
    """A loop that cannot be pipelined is cut again as straight-line code, which has no recurrence to fit."""
    serial: dict[NestLoop, str] = {}
    while True:
        cut, contexts, bounds = cutter(serial), [], []
        if len(cut.scalars) > target.scalars:
            raise exhausted(name, "the sequencer's scalars", len(cut.scalars), target.scalars)
        for draft, scope in cut.drafts.items():
            fuse(draft, target)
            try:
                context, limits = configure(
                    draft, draft.problem(target), _context_trips(draft, trips[scope]), target, options
                )
            except Refused as refusal:
                if draft.loop is None or scope is None:
                    raise
                serial[scope] = refusal.message
                break
            contexts.append(context)
            bounds.append(replace(limits, serial=serial.get(scope, "") if scope else ""))
        else:
            return cut, contexts, bounds


def _shorten_sums(function: Function, nest: Nest, values: Values, target: Cgra) -> None:
    """Moves the guards and further terms of an integer sum or extreme off its recurrence, leaving one operation.

    Terms that are added up first come to the difference of two of the source's sums, which needs one more bit.
    """
    for loop in loops(nest.body):
        for carry in loop.carries:
            if carry.next.op == "select" or carry.value not in carry.next.args:
                op, operand = update_of(carry, values, target.word_bits) or ("", carry.value)
                regrouped = set(upstream([operand])).difference(upstream([carry.next]))
                if any(each.op in ("add", "sub") for each in regrouped) and not integers_fit(
                    function, target.word_bits - 1
                ):
                    continue
                if op in ("add", "min", "max", "and", "or", "xor") and target.sites_with(unit_of(op)):
                    carry.next = values.apply(op, (carry.value, operand), carry.next.span)


def _context_trips(draft: Dfg, scope: LoopCounts) -> LoopCounts:
    """Straight-line code runs once for each trip of its scope. A packed loop's last trip may be part full."""
    if draft.loop is None:
        return LoopCounts(scope.total, scope.total, scope.total, scope.guessed)
    if draft.lanes == 1 or not scope.entered:
        return scope
    return replace(scope, total=scope.entered * ceil_div(scope.total, scope.entered * draft.lanes))


def _heap(function: Function, target: Cgra) -> dict[str, HeapArray]:
    """Each array starts on a multiple of eight bytes."""
    heap, base = {}, 0
    for array in function.arrays:
        if array.precision.is_float and array.precision not in target.precisions:
            missing = f"Precision({array.precision.name})"
            raise Refused(f"{target.name} lacks {missing}, the format of {array.name}", [missing])
        if not target.holds(prod(array.shape)):
            raise exhausted(f"the array {array.name}", "addresses", prod(array.shape), 2 ** (target.word_bits - 1) - 1)
        heap[array.name] = HeapArray(array.precision, base, prod(array.shape))
        base = ceil_div(heap[array.name].end, 8) * 8
    if base > target.sram_bytes:
        raise exhausted(function.name, "bytes of heap", base, target.sram_bytes)
    return heap


def _lay_out_words(contexts: list[Context], trips: list[LoopCounts], target: Cgra) -> tuple[Context, ...]:
    """The contexts that start most often stay resident. The others take turns in the words that are left."""
    order = sorted(range(len(contexts)), key=lambda number: -trips[number].reached)
    bases, used = {}, 0
    for number in order:
        others = [contexts[other].ii for other in order if other != number and other not in bases]
        if used + contexts[number].ii + max(others, default=0) <= target.config_words:
            bases[number], used = used, used + contexts[number].ii
    return tuple(
        replace(context, base=bases.get(number, used), resident=number in bases)
        for number, context in enumerate(contexts)
    )
