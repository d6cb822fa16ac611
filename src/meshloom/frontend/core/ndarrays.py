"""Whole arrays: views, formulas that are worked out where they are used, and the nests that store them.

An element-wise result starts as a formula. If a reading finds that it is used twice, is used in a later loop, is
written to, or outlives a value that it reads, the next reading stores it where it is made.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import zip_longest

import numpy as np

from meshloom.errors import BadInput, Span
from meshloom.frontend.core.arrays import Arrays, element_type
from meshloom.frontend.core.code import Code
from meshloom.frontend.core.extents import Extents
from meshloom.frontend.core.nests import nest, overlapping
from meshloom.frontend.core.terms import ONE, ZERO, trip_count
from meshloom.frontend.core.values import (
    ArrayView,
    Counted,
    ElementIndexes,
    Formula,
    Key,
    NdArray,
    Number,
    Renewal,
    Storage,
    Symbol,
    Value,
    is_ndarray,
    kind_of,
    not_an_array,
    pieces,
    rebuilt,
    storages,
    typed,
)
from meshloom.ir.function import Const, Expr, Var

MAX_AXES = 8
ElementMaker = Callable[[ElementIndexes], Number]


def dtype_of(number: Number) -> str:
    """The type of an array of such numbers."""
    return number.dtype or {"bool": "bool", "int": "int64"}.get(number.type, "float64")


def shown(shape: ElementIndexes) -> str:
    sizes = [str(max(extent.value, 0)) if isinstance(extent, Const) else "n" for extent in shape]
    return f"({', '.join(sizes)}{',' if len(sizes) == 1 else ''})"


class WholeArrays:
    """Operations on whole arrays at one place of the program."""

    def __init__(self, code: Code, arrays: Arrays, span: Span) -> None:
        self.code, self.arrays, self.span = code, arrays, span
        self.extents = Extents(code, span)

    # Between values and arrays.

    def of(self, value: Value) -> NdArray:
        """A number is an array of no axes, and a tuple is stacked."""
        if isinstance(value, NdArray):
            return value
        if isinstance(value, Number):
            number = self.code.settled(value, self.span)
            return NdArray(Formula(None, lambda _: number), (), dtype_of(number))
        if isinstance(value, Symbol) and isinstance(value.target, Counted) and value.name == "range":
            over = value.target
            extent = self.extents.settled(trip_count(over.start, over.stop, over.step, self.span))

            def point(index: ElementIndexes) -> Number:
                found = over.at(Number(self.code.offset(over.start, index[0], over.step, self.span), "int"))
                assert isinstance(found, Number)
                return typed(found, "int64")

            return self.formula((extent,), "int64", point, is_cheap=True)
        if isinstance(value, tuple):
            return self._table(value) or self.stacked([self.of(item) for item in value], 0)
        if not isinstance(value, ArrayView):
            raise not_an_array(value, self.span)
        storage = value.storage
        prefix = tuple(self.code.settled(Number(at, "int"), self.span).expr for at in value.prefix)
        rows = self.code.settled(self.arrays.length(value, self.span), self.span).expr
        if value.grows:
            rows = self.extents.apply("min", rows, storage.shape[0])
        dtype = storage.dtype or dtype_of(Number(ZERO, storage.element))
        locate = (lambda index: (*prefix, *index)) if prefix or value.grows else None
        return NdArray(storage, (rows, *map(Const, value.shape[1:])), dtype, locate)

    def _table(self, items: tuple[Value, ...]) -> NdArray | None:
        """Nested tuples of numbers, if they are that and rectangular."""
        shape, leaves = [len(items)], list(items)
        while (rows := [row for row in leaves if isinstance(row, tuple)]) and len(rows) == len(leaves):
            if len({len(row) for row in rows}) > 1:
                return None
            shape.append(len(rows[0]))
            leaves = [item for row in rows for item in row]
        if not leaves or len(numbers := [leaf for leaf in leaves if isinstance(leaf, Number)]) < len(leaves):
            return None
        made = self.allocate(tuple(map(Const, shape)), np.result_type(*set(map(dtype_of, numbers))).name)
        for index, number in zip(np.ndindex(*shape), numbers, strict=True):
            self.store(made, tuple(map(Const, index)), number)
        return made

    def value(self, array: NdArray) -> Value:
        """The plainest value that stands for the array."""
        if not array.shape:
            return self.element(array, ())
        is_whole = isinstance(array.source, Storage) and not array.locate and array.source.dtype
        return ArrayView(array.source) if isinstance(array.source, Storage) and is_whole else array

    def as_view(self, value: NdArray) -> ArrayView:
        """An array of its own with the same elements. Only its first size may vary."""
        if isinstance(whole := self.value(value), ArrayView):
            return whole
        self.extents.constants(value.shape[1:])
        made = self.allocate(value.shape, value.dtype, grows=not isinstance(value.shape[0], Const))
        self._fill(made, lambda index: self.element(value, index))
        assert isinstance(made.source, Storage)
        return ArrayView(made.source, fresh=True)

    # Reading.

    def element(self, array: NdArray, index: ElementIndexes) -> Number:
        at, source = array.locate(index) if array.locate else index, array.source
        if isinstance(source, Storage):
            number = self.arrays.at(ArrayView(source, at[:-1]), at[-1], self.span)
            assert isinstance(number, Number)
            return number if source.dtype else typed(number, array.dtype)
        if source.key is not None:
            source.uses += 1
            is_stale = any(storage.version != version for storage, version in source.versions.items())
            if is_stale or (not source.is_cheap and (source.uses > 1 or source.iteration is not self.code.iteration)):
                self.code.lessons.note(self.code.lessons.stored, source.key)
                return placeholder(array.dtype)
        return source.compute(at)

    def view(
        self, array: NdArray, shape: ElementIndexes, locate: Callable[[ElementIndexes], ElementIndexes]
    ) -> NdArray:
        """`locate` gives the index in `array` of each element of the view."""
        self._check_rank(shape)
        inner = array.locate
        return replace(array, shape=shape, locate=(lambda index: inner(locate(index))) if inner else locate)

    def _check_rank(self, shape: ElementIndexes) -> None:
        if len(shape) > MAX_AXES:
            raise BadInput(f"an array has at most {MAX_AXES} axes, not {len(shape)}", self.span)

    def common_shape(self, *shapes: ElementIndexes) -> ElementIndexes:
        """The shape that NumPy broadcasts them to."""
        axes = zip_longest(*(shape[::-1] for shape in shapes), fillvalue=ONE)
        message = f"these shapes do not broadcast together: {' and '.join(shown(shape) for shape in shapes if shape)}"
        return tuple(self.same([extent for extent in axis if extent != ONE] or [ONE], message) for axis in axes)[::-1]

    def same(self, extents: Sequence[Expr], message: str) -> Expr:
        """The one extent that they all are. Where that cannot be seen yet, the run checks it."""
        chosen = min(extents, key=lambda extent: not isinstance(extent, Const))
        for extent in extents:
            if not self.extents.equal(extent, chosen):
                if isinstance(extent, Const):
                    raise BadInput(message, self.span)
                self.extents.require("eq", self.extents.length(extent), self.extents.length(chosen), message)
        return chosen

    def broadcast(self, array: NdArray, shape: ElementIndexes) -> NdArray:
        if array.shape == shape:
            return array
        message = f"an array of the shape {shown(array.shape)} does not fit the shape {shown(shape)}"
        extra = max(len(array.shape) - len(shape), 0)
        for own, wanted in zip_longest(array.shape[::-1], shape[::-1], fillvalue=ONE):
            if own != ONE:
                self.same([own, wanted], message)
        kept = array.shape[extra:]

        def locate(index: ElementIndexes) -> ElementIndexes:
            pairs = zip(kept, index[len(index) - len(kept) :], strict=True)
            return (ZERO,) * extra + tuple(ZERO if own == ONE else at for own, at in pairs)

        return self.view(array, shape, locate)

    # Making.

    def allocate(self, shape: ElementIndexes, dtype: str, grows: bool = False) -> NdArray:
        """An array whose elements the caller sets, with room for the most that each extent can be."""
        self._check_rank(shape)
        room = tuple(max(self.extents.most(extent), int(not isinstance(extent, Const))) for extent in shape) or (1,)
        storage = self.arrays.allocate(room, element_type(np.dtype(dtype)), self.span, "array", dtype).storage
        if grows:
            storage.length = self.code.variable(Number(self.extents.length(shape[0]), "int"), self.span, "length")
        if not shape:
            return NdArray(storage, (), dtype, lambda _: (ZERO,))
        return NdArray(storage, shape, dtype, None if tuple(map(Const, room)) == shape else lambda index: index)

    def computed(self, shape: ElementIndexes, dtype: str, compute: ElementMaker) -> NdArray:
        """A new array, stored now."""
        if not shape:
            return self.of(self.converted(compute(()), dtype))
        made = self.allocate(shape, dtype)
        self._fill(made, compute)
        return made

    def _stored_copy(self, array: NdArray) -> NdArray:
        return self.computed(array.shape, array.dtype, lambda index: self.element(array, index))

    def formula(
        self,
        shape: ElementIndexes,
        dtype: str,
        compute: ElementMaker,
        operands: Sequence[NdArray] = (),
        is_cheap: bool = False,
        key: Key | None = None,
    ) -> NdArray:
        """A new array, stored only if it must be. One that `is_cheap` is worked out again at each use."""
        key = key or self.code.numbered_key(self.span, "formula")
        if not shape or key in self.code.lessons.stored:
            return self.computed(shape, dtype, compute)
        versions = {each.source: each.source.version for each in operands if isinstance(each.source, Storage)}
        return NdArray(Formula(key, compute, versions, self.code.iteration, is_cheap), shape, dtype)

    def copy(self, array: NdArray, dtype: str | None = None) -> NdArray:
        def compute(index: ElementIndexes) -> Number:
            return self.converted(self.element(array, index), dtype or array.dtype)

        return self.formula(array.shape, dtype or array.dtype, compute, [array])

    def in_memory(self, array: NdArray) -> NdArray:
        """The array, stored if it is a formula."""
        if isinstance(array.source, Formula) and array.source.key is not None:
            self.code.lessons.note(self.code.lessons.stored, array.source.key)
            return self.allocate(array.shape, array.dtype)
        if isinstance(array.source, Formula) and array.shape:
            return self._stored_copy(array)
        return array

    def converted(self, number: Number, dtype: str) -> Number:
        return number if number.dtype == dtype else self.arrays.cast(number, np.dtype(dtype), self.span)

    def map(self, function: Callable[..., Number], *values: Value) -> Value:
        """`function` of the values' elements, with broadcasting."""
        if all(isinstance(value, Number) for value in values):
            return function(*values)
        operands = [self.of(value) for value in values]
        shape = self.common_shape(*(operand.shape for operand in operands))
        with self.code.writing([]):
            dtype = dtype_of(function(*(placeholder(o.dtype) if o.shape else self.element(o, ()) for o in operands)))
        operands = [self._detachable(operand, shape) for operand in operands]
        spread = [self.broadcast(operand, shape) for operand in operands]

        def compute(index: ElementIndexes) -> Number:
            seen: dict[int, Number] = {}

            def element(at: int) -> Number:
                twins = [other for other, value in enumerate(values) if value is values[at]]
                if len(twins) == 1 or not isinstance(operands[at].source, Formula):
                    return self.element(spread[at], index)
                if twins[0] not in seen:  # as in d * d
                    seen[twins[0]] = self.code.reusable(self.element(spread[at], index), self.span)
                return seen[twins[0]]

            return self.converted(function(*map(element, range(len(values)))), dtype)

        return self.value(self.formula(shape, dtype, compute, operands))

    def _detachable(self, array: NdArray, shape: ElementIndexes) -> NdArray:
        """If a view that is broadcast to `shape` gets overwritten, a copy of it is smaller than one of the result."""
        if not isinstance(array.source, Storage) or sum(n != ONE for n in array.shape) == sum(n != ONE for n in shape):
            return array

        def compute(index: ElementIndexes) -> Number:
            number = self.element(array, index)
            self.code.operands[number.expr] = key
            return number

        key = self.code.numbered_key(self.span, "operand")
        return self.formula(array.shape, array.dtype, compute, [array], is_cheap=True, key=key)

    def concatenated(self, parts: Sequence[NdArray], axis: int) -> NdArray:
        message = f"these shapes cannot be joined along axis {axis}: {', '.join(shown(part.shape) for part in parts)}"
        if len({len(part.shape) for part in parts}) != 1:
            raise BadInput(message, self.span)
        starts: list[Expr] = [ZERO]
        for part in parts:
            starts.append(self.extents.apply("add", starts[-1], self.extents.length(part.shape[axis])))
        columns = zip(*(part.shape for part in parts), strict=True)
        shape = tuple(starts[-1] if at == axis else self.same(column, message) for at, column in enumerate(columns))
        made = self.allocate(shape, np.result_type(*(part.dtype for part in parts)).name)
        for part, start in zip(parts, starts, strict=False):
            self.assign(self.narrowed(made, axis, start, part.shape[axis]), part)
        return made

    def stacked(self, parts: Sequence[NdArray], axis: int) -> NdArray:
        if not parts:
            return self.allocate((ZERO,), "float64")
        if len({len(part.shape) for part in parts}) > 1:
            raise BadInput(f"these shapes cannot be stacked: {', '.join(shown(p.shape) for p in parts)}", self.span)
        return self.concatenated([self.with_axes(part, [axis]) for part in parts], axis)

    def narrowed(self, array: NdArray, axis: int, start: Expr, extent: Expr, step: int = 1) -> NdArray:
        def locate(index: ElementIndexes) -> ElementIndexes:
            return (*index[:axis], self.code.offset(start, index[axis], step, self.span), *index[axis + 1 :])

        return self.view(array, (*array.shape[:axis], extent, *array.shape[axis + 1 :]), locate)

    def front(self, value: Value, extents: ElementIndexes) -> NdArray:
        """The first elements along each axis, as many as `extents` are now."""
        array = self.of(value)
        pairs = zip(map(self.extents.settled, extents), array.shape, strict=True)
        return self.view(array, tuple(self.extents.apply("min", extent, room) for extent, room in pairs), tuple)

    def with_axes(self, array: NdArray, new: Sequence[int]) -> NdArray:
        """With an axis of one element at each of the positions `new`."""
        old = iter(array.shape)
        shape = tuple(ONE if at in new else next(old) for at in range(len(array.shape) + len(new)))
        return self.view(array, shape, lambda index: tuple(each for at, each in enumerate(index) if at not in new))

    def row(self, array: NdArray, at: Expr) -> NdArray:
        return self.view(array, array.shape[1:], lambda index: (at, *index))

    # Writing.

    def store(self, target: NdArray, index: ElementIndexes, number: Number) -> None:
        """`target` is in memory."""
        at, storage = target.locate(index) if target.locate else index, target.source
        assert isinstance(storage, Storage)
        self.arrays.put(ArrayView(storage, at[:-1]), at[-1], number, self.span)

    def _fill(self, target: NdArray, compute: ElementMaker) -> None:
        nest(self.code, target.shape, lambda index: self.store(target, index, compute(index)), self.span)

    def assign(self, target: NdArray, value: NdArray) -> None:
        """As in NumPy, all of `value` is read before any of `target` is written."""
        code, target = self.code, self.in_memory(target)
        if not isinstance(target.source, Storage):
            raise BadInput("a number cannot be written into; assign to its name", self.span)
        key = code.numbered_key(self.span, "overlap")
        if key in code.lessons.stored:
            value = self._stored_copy(value)
        value = self.broadcast(value, target.shape)

        def body(index: ElementIndexes) -> None:
            self.store(target, index, self.element(value, index))
            for load in overlapping(code, index, code.block, self.span) if key not in code.lessons.stored else ():
                code.lessons.note(code.lessons.stored, code.operands.get(load, key))

        nest(code, target.shape, body, self.span)
        self.wrote(target)

    def wrote(self, target: NdArray) -> None:
        assert isinstance(target.source, Storage)
        self.arrays.writable(ArrayView(target.source), self.span)

    def apart(self, array: NdArray, target: NdArray) -> NdArray:
        """The array, in a form that writes to `target` leave alone."""
        if array.source is target.source:
            return self._stored_copy(array)
        return self.in_memory(array) if isinstance(array.source, Formula) and not array.source.is_cheap else array

    def element_at(self, array: NdArray, index: ElementIndexes) -> NdArray:
        """One element as an array of no axes, whose place is worked out once."""
        at = tuple(self.code.settled(Number(each, "int"), self.span).expr for each in (array.locate or tuple)(index))
        return replace(array, shape=(), locate=lambda _: at)

    def renew(self, target: NdArray, value: NdArray) -> None:
        """Makes the whole of `target` stand for `value`, which Python would not have copied."""
        assert isinstance(target.source, Storage)
        self.code.mark(Renewal("filling", target.source.name), self.span)
        self.assign(target, value)
        source = value.source.name if isinstance(value.source, Storage) else None
        self.code.mark(Renewal("new", target.source.name, source), self.span)

    def snapshot(self, value: Value) -> Value:
        """With a copy in place of each view, since the array behind it is about to stand for another."""
        if (parts := pieces(value)) is not None:
            return rebuilt(value, map(self.snapshot, parts))
        if not is_ndarray(value) or not storages(value):
            return value
        array = self.of(value)
        self.renew(made := self.allocate(array.shape, array.dtype), array)
        return self.value(made)


def placeholder(dtype: str) -> Number:
    """Stands for an element in code that is thrown away."""
    type = element_type(np.dtype(dtype))
    return typed(Number(Var("element", kind_of(type)), type), dtype)
