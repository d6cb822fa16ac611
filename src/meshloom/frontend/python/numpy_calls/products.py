"""Contractions: `@`, `dot`, `tensordot` and `einsum`. Each is one nest that sums the products of two arrays."""

from collections.abc import Hashable, Sequence

import numpy as np

from meshloom.frontend.core.ndarrays import shown
from meshloom.frontend.core.nests import nest
from meshloom.frontend.core.terms import ONE, ZERO
from meshloom.frontend.core.values import NOTHING, ElementIndexes, NdArray, Number, Value, literal
from meshloom.frontend.python.numpy_calls.reductions import Running
from meshloom.frontend.python.numpy_calls.site import CallSite, function
from meshloom.ir.function import Expr

Labels = Sequence[Hashable]
"""A name for each axis. Axes of one name move together, and those named by a number may broadcast."""
LabelledArray = tuple[NdArray, Labels]
_TWO = literal(2)


def contraction(at: CallSite, operands: Sequence[LabelledArray], result: Labels, broadcasts: bool = False) -> NdArray:
    """One or two operands, summed over the labels that are not in `result`."""
    message = f"these shapes do not fit this product: {' and '.join(shown(array.shape) for array, _ in operands)}"
    seen: dict[Hashable, list[Expr]] = {}
    for array, labels in operands:
        for label, extent in zip(labels, array.shape, strict=True):
            seen.setdefault(label, []).append(extent)
    extents = {
        label: at.same([e for e in each if e != ONE or not (broadcasts or isinstance(label, int))] or [ONE], message)
        for label, each in seen.items()
    }
    summed = [label for label in extents if label not in result]
    moving = {label for label, extent in extents.items() if extent != ONE}
    operands = [
        (at.in_memory(array) if summed and moving - set(labels) else array, labels) for array, labels in operands
    ]
    dtype = np.result_type(*(array.dtype for array, _ in operands)).name

    def term(index: ElementIndexes) -> Number:
        where = dict(zip((*result, *summed), index, strict=True))
        first, *others = (
            at.element(array, tuple(ZERO if n == ONE else where[k] for k, n in zip(labels, array.shape, strict=True)))
            for array, labels in operands
        )
        return at.code.arithmetic("mul", first, others[0], at.span) if others else first

    def compute(outer: ElementIndexes) -> Number:
        running = Running(at, "add", dtype)
        nest(at.code, tuple(extents[k] for k in summed), lambda inner: running.take(term((*outer, *inner))), at.span)
        return running.result()

    shape = tuple(extents[label] for label in result)
    if summed:
        return at.computed(shape, dtype, compute)
    return at.formula(shape, dtype, lambda index: at.converted(term(index), dtype), [array for array, _ in operands])


def _leading(count: int) -> list[Hashable]:
    """Labels for axes that line up from the right."""
    return list(range(-count, 0))


@function()
def matmul(at: CallSite, x1: Value, x2: Value) -> Value:
    a, b = at.of(x1), at.of(x2)
    if not a.shape or not b.shape:
        raise at.error("'@' takes two arrays; to scale one, write '*'")
    rows, columns = ["row"] if len(a.shape) > 1 else [], ["column"] if len(b.shape) > 1 else []
    left, right = [*_leading(len(a.shape) - 2), *rows, "k"], [*_leading(len(b.shape) - 2), "k", *columns]
    batch = _leading(max(len(a.shape), len(b.shape)) - 2)
    return contraction(at, [(a, left), (b, right)], [*batch, *rows, *columns])


def _paired(at: CallSite, a: NdArray, b: NdArray, ours: Sequence[int], theirs: Sequence[int]) -> Value:
    if len(ours) != len(theirs):
        raise at.error("a product sums over as many axes of one array as of the other")
    left = [f"a{axis}" for axis in range(len(a.shape))]
    right = [left[ours[theirs.index(axis)]] if axis in theirs else f"b{axis}" for axis in range(len(b.shape))]
    return contraction(at, [(a, left), (b, right)], [k for k in (*left, *right) if (k in left) != (k in right)])


@function()
def dot(at: CallSite, a: Value, b: Value) -> Value:
    x, y = at.of(a), at.of(b)
    axes = ([len(x.shape) - 1], [max(len(y.shape) - 2, 0)]) if x.shape and y.shape else ([], [])
    return _paired(at, x, y, *axes)


@function()
def inner(at: CallSite, a: Value, b: Value) -> Value:
    x, y = at.of(a), at.of(b)
    return _paired(at, x, y, *(([len(x.shape) - 1], [len(y.shape) - 1]) if x.shape and y.shape else ([], [])))


@function()
def tensordot(at: CallSite, a: Value, b: Value, axes: Value = _TWO) -> Value:
    x, y = at.of(a), at.of(b)
    if isinstance(axes, tuple) and len(axes) == 2:
        return _paired(at, x, y, at.axes(axes[0], len(x.shape)), at.axes(axes[1], len(y.shape)))
    if not 0 <= (count := at.constant(axes)) <= min(len(x.shape), len(y.shape)):
        raise at.error(f"these arrays do not both have {count} axes")
    return _paired(at, x, y, range(len(x.shape) - count, len(x.shape)), range(count))


def _labels(at: CallSite, subscript: str, rank: int) -> list[Hashable]:
    before, dots, after = subscript.partition("...")
    spare = rank - len(before + after)
    if (before + after and not (before + after).isalpha()) or spare < 0 or (spare and not dots):
        raise at.error(f"the subscript '{subscript}' does not fit an array of {rank} axes")
    return [*before, *_leading(spare), *after]


@function()
def einsum(at: CallSite, subscripts: Value, first: Value, *others: Value, optimize: Value = NOTHING) -> Value:
    """Several operands are taken two at a time, from the left."""
    given, arrow, wanted = at.word(subscripts).replace(" ", "").partition("->")
    arrays = [at.of(operand) for operand in (first, *others)]
    if len(parts := given.split(",")) != len(arrays):
        raise at.error(f"einsum has {len(parts)} subscripts for {len(arrays)} arrays")
    operands: list[LabelledArray] = [
        (a, _labels(at, part, len(a.shape))) for a, part in zip(arrays, parts, strict=True)
    ]
    used = [label for _, labels in operands for label in labels]
    spare = len({label for label in used if isinstance(label, int)})
    if not arrow:
        wanted = "..." + "".join(sorted(label for label in used if isinstance(label, str) and used.count(label) == 1))
    result = _labels(at, wanted, len(wanted.replace("...", "")) + spare)
    if not set(result) <= set(used) or len(set(result)) < len(result):
        raise at.error(f"the result '{wanted}' must name each axis once, and only axes that an operand has")
    if len(operands) == 1 and set(result) == set(used):  # a transpose or a diagonal, which is a view
        ((array, labels),) = operands
        sizes = [[n for k, n in zip(labels, array.shape, strict=True) if k == label] for label in result]
        shape = tuple(at.same(each, "the axes of a diagonal differ in size") for each in sizes)
        return at.view(array, shape, lambda index: tuple(index[result.index(label)] for label in labels))
    while len(operands) > 2:
        later = {*result, *(label for _, labels in operands[2:] for label in labels)}
        kept = [label for label in dict.fromkeys((*operands[0][1], *operands[1][1])) if label in later]
        operands[:2] = [(contraction(at, operands[:2], kept, broadcasts=True), kept)]
    return contraction(at, operands, result, broadcasts=True)
