"""Which groups of operations a Tensix chip takes as one program."""

from meshloom.design.tensix_groups import UNPACKED_EXACT
from meshloom.errors import Refused
from meshloom.ir.function import Apply
from meshloom.ir.graph import Graph, Operation
from meshloom.mapping.tensix.groups.dimensions import workable
from meshloom.mapping.tensix.groups.search import CACHES
from meshloom.mapping.tensix.groups.terms import TileTerms
from meshloom.target.tensix import TILE, Tensix

SPARE_BUFFERS = 4
"""A group with many results leaves so many circular buffers for its own values, however its tensors are then paged."""


def declines(group: Graph, target: Tensix) -> str:
    """Why not, or nothing. It does not search, so the mapper may still find that the buffers do not fit."""
    try:
        terms = TileTerms(group, target)
    except Refused as refusal:
        return refusal.message
    if any((arg.bound or 0) > UNPACKED_EXACT for term in terms.every for arg in term.args if arg.over):
        return "a large integer comes back into DST exactly only from a tensor"
    moved = len(terms.outputs) + sum(1 + bool(term.stored) for term in terms.every if term.op == "read")
    if len(terms.outputs) > 1 and moved + CACHES + SPARE_BUFFERS > target.core.circular_buffers:
        return "its tensors could take more circular buffers than a core has"
    return "" if next(workable(terms), None) else "its values have no common tiles"


def joins(group: Graph, target: Tensix) -> str:
    """Why several fused groups cannot be one. A product's operand is made again by each core that needs it, so two
    products are worth the model's time only with a softmax between them, or if they add up in one register."""
    operations = group.operations
    products = [each for each in operations if each.macs]
    apart = len(products) > 1 and not any(each.combiner == "fmax" for each in operations) and not _add_up(operations)
    if apart or _is_chained(operations):
        return "a core would multiply the same blocks again"
    if len(products) == 1 and any(map(_cuts_rows, operations[operations.index(products[0]) + 1 :])):
        return "a fold over a few of a product's rows would take its operands out of their tiles"
    if _folds_parts(operations):
        return "the parts of a split sum would be worked out on one core again"
    return declines(group, target)


def is_large_sum(group: Graph, target: Tensix) -> bool:
    """Whether it adds up products that each fill every core's DST. Apart, all but one would be stored and read back."""
    products = [each for each in group.operations if each.macs]
    least = target.cores * target.core.dst_tiles * TILE * TILE
    return len(products) > 1 and min(each.result_size for each in products) >= least and _add_up(group.operations)


def _folds_parts(operations: list[Operation]) -> bool:
    """Whether a fold of several rows takes in the results of another fold."""
    folds = [each for each in operations if each.combiner and not each.macs]
    parts = {each.result.tensor for each in folds}
    return any(each.result_size > 1 and not parts.isdisjoint(each.sources) for each in folds)


def _add_up(operations: list[Operation]) -> bool:
    """Whether all the products are terms of one sum, and nothing else is folded."""
    terms: dict[str, set[str]] = {}
    for op in operations:
        if op.macs:
            terms[op.result.tensor] = {op.result.tensor}
        elif op.combiner:
            return False
        elif all(isinstance(each.value, Apply) and each.value.op == "fadd" for each in op.body):
            terms[op.result.tensor] = set[str]().union(*(terms.get(name, ()) for name in op.sources))
    return {op.result.tensor for op in operations if op.macs} in terms.values()


def _is_chained(operations: list[Operation]) -> bool:
    """Whether a product's result reaches another's operand with no softmax on the way."""
    multiplied, peaks = set[str](), set[str]()
    for op in operations:
        fed = not multiplied.isdisjoint(op.sources)
        if op.macs and fed:
            return True
        if op.macs:
            multiplied.add(op.result.tensor)
        elif op.combiner == "fmax" or not peaks.isdisjoint(op.sources):
            peaks.add(op.result.tensor)
        elif fed:
            multiplied.add(op.result.tensor)
    return False


def _cuts_rows(fold: Operation) -> bool:
    """Whether it folds each of several runs of a matrix's rows, and those do not end where tiles do."""
    if fold.iterators.count("reduce") != 1 or not fold.reads:
        return False
    strides, rows = [digit.stride for (digit,) in fold.reads[0].layout.axes], fold.iterators.index("reduce")
    return min(strides) < strides[rows] < max(strides) and bool(fold.sizes[rows] % TILE)
