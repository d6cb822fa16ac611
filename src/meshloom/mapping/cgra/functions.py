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
from meshloom.ir.ops import signed_range
from meshloom.ir.rounding import ceil_div
from meshloom.ir.workload import Options
from meshloom.mapping.cgra.accesses import AccessCounter
from meshloom.mapping.cgra.addresses import flatten
from meshloom.mapping.cgra.contexts import ContextCutter
from meshloom.mapping.cgra.dfg import Dfg
from meshloom.mapping.cgra.fusion import fuse
from meshloom.mapping.cgra.packing import Packing
from meshloom.mapping.cgra.trip_counts import trip_counts_of
from meshloom.mapping.cgra.words import configure
from meshloom.mapping.lowering.lower import Lowering
from meshloom.mapping.lowering.nest import Nest, NestLoop, loops, upstream
from meshloom.mapping.lowering.reductions import update_of
from meshloom.mapping.lowering.values import NestValues
from meshloom.target.cgra import Cgra
from meshloom.target.cgra_encoding import unit_of


def map_function(
    function: Function, target: Cgra, options: Options, given: Mapping[str, Any]
) -> tuple[Modulo, CgraSchedule]:
    args = {name: argument(name, value) for name, value in given.items()}
    heap = _heap(function, target)
    lowering = Lowering(function, function.size_values)
    nest = lowering.passage(0, len(function.body), lowering.parameters, None)[0]
    if not options.as_written:
        _shorten_sums(function, nest, lowering.values, target)
    trip_counts, assumed = trip_counts_of(function, nest, args)
    addresses = flatten(function, nest, lowering.values)
    packing = Packing(function, addresses, target, args, options.lanes)
    cutter, contexts, bounds = _schedule_all(
        function.name,
        lambda serial: ContextCutter(function, nest, addresses, target, packing, serial),
        trip_counts,
        target,
        options,
    )
    expected = [_context_counts(dfg, trip_counts[scope]) for dfg, scope in cutter.dfgs.items()]
    if any(context.lanes > 1 for context in contexts):
        assumed.append(f"values stay in the ranges that these arguments give them, which fit {target.packed}'s lanes")
    elif (options.lanes or 1) > 1:
        raise Refused(f"--lanes cannot be obeyed: {function.name} has no loop that can be pipelined", ["--lanes"])
    placed = _lay_out_words(contexts, expected, target)
    op = Modulo(placed, cutter.program, tuple(cutter.scalars), cutter.arguments, cutter.results, heap)
    accesses = AccessCounter(function, nest, addresses, lowering.values.forms, trip_counts, args)
    loaded, stored, notes = accesses.counted(placed)
    outer = tuple(trip_counts[loop] for loop in cutter.outer)
    return op, CgraSchedule(tuple(bounds), tuple(expected), outer, (*assumed, *notes), loaded, stored)


def _schedule_all(
    name: str,
    cut_with: Callable[[Container[NestLoop]], ContextCutter],
    trip_counts: Mapping[NestLoop | None, LoopCounts],
    target: Cgra,
    options: Options,
) -> tuple[ContextCutter, list[Context], list[Bounds]]:
    """A loop that cannot be pipelined is cut again as straight-line code, which has no recurrence to fit."""
    serial: dict[NestLoop, str] = {}
    while True:
        cutter, contexts, bounds = cut_with(serial), [], []
        if len(cutter.scalars) > target.scalars:
            raise exhausted(name, "the sequencer's scalars", len(cutter.scalars), target.scalars)
        for dfg, scope in cutter.dfgs.items():
            fuse(dfg, target)
            try:
                context, own_bounds = configure(
                    dfg, dfg.problem(target), _context_counts(dfg, trip_counts[scope]), target, options
                )
            except Refused as refusal:
                if dfg.loop is None or scope is None:
                    raise
                serial[scope] = refusal.message
                break
            contexts.append(context)
            bounds.append(replace(own_bounds, serial=serial.get(scope, "") if scope else ""))
        else:
            return cutter, contexts, bounds


def _shorten_sums(function: Function, nest: Nest, values: NestValues, target: Cgra) -> None:
    """Moves the guards and further terms of an integer sum or extreme off its recurrence, leaving one operation.

    Terms that are added up first come to the difference of two of the source's sums, which needs one more bit.
    """
    for loop in loops(nest.body):
        for carry in loop.carries:
            if carry.next.op == "select" or carry.value not in carry.next.args:
                op, operand = update_of(carry, values, target.word_bits) or ("", carry.value)
                regrouped = set(upstream([operand])).difference(upstream([carry.next]))
                adds_terms = any(each.op in ("add", "sub") for each in regrouped)
                if adds_terms and not integers_fit(function, target.word_bits - 1):
                    continue
                if op in ("add", "min", "max", "and", "or", "xor") and target.sites_with(unit_of(op)):
                    carry.next = values.apply(op, (carry.value, operand), carry.next.span)


def _context_counts(dfg: Dfg, scope: LoopCounts) -> LoopCounts:
    """Straight-line code runs once for each iteration of its scope. A packed loop's last vector may be part full."""
    if dfg.loop is None:
        return LoopCounts(scope.total, scope.total, scope.total, scope.guessed)
    if dfg.lanes == 1 or not scope.entered:
        return scope
    return replace(scope, total=scope.entered * ceil_div(scope.total, scope.entered * dfg.lanes))


def _heap(function: Function, target: Cgra) -> dict[str, HeapArray]:
    """Each array starts on a multiple of eight bytes."""
    heap, base = {}, 0
    for array in function.arrays:
        if array.precision.is_float and array.precision not in target.precisions:
            missing = f"Precision({array.precision.name})"
            raise Refused(f"{target.name} lacks {missing}, the format of {array.name}", [missing])
        if not target.holds(prod(array.shape)):
            raise exhausted(
                f"the array {array.name}", "addresses", prod(array.shape), signed_range(target.word_bits)[1]
            )
        heap[array.name] = HeapArray(array.precision, base, prod(array.shape))
        base = ceil_div(heap[array.name].end, 8) * 8
    if base > target.sram_bytes:
        raise exhausted(function.name, "bytes of heap", base, target.sram_bytes)
    return heap


def _lay_out_words(contexts: list[Context], trip_counts: list[LoopCounts], target: Cgra) -> tuple[Context, ...]:
    """The contexts that start most often stay resident. The others take turns in the words that are left."""
    order = sorted(range(len(contexts)), key=lambda number: -trip_counts[number].reached)
    bases, used = {}, 0
    for number in order:
        others = [contexts[other].ii for other in order if other != number and other not in bases]
        if used + contexts[number].ii + max(others, default=0) <= target.config_words:
            bases[number], used = used, used + contexts[number].ii
    return tuple(
        replace(context, base=bases.get(number, used), resident=number in bases)
        for number, context in enumerate(contexts)
    )
