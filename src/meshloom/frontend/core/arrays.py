"""Arrays and growing sequences: making, indexing, storing, pushing and copying."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from meshloom.errors import BadInput, Span
from meshloom.frontend.core import dtypes
from meshloom.frontend.core.code import Code
from meshloom.frontend.core.extents import unknown_size
from meshloom.frontend.core.terms import ONE, WRAP, ZERO, fold
from meshloom.frontend.core.values import (
    ArrayView,
    Number,
    NumberType,
    Renewal,
    Storage,
    Value,
    describe,
    is_ndarray,
    kind_of,
    literal,
    typed,
)
from meshloom.ir import walk
from meshloom.ir.formats import Array
from meshloom.ir.function import Apply, Assign, Const, Expr, Load, Store, Var
from meshloom.ir.limits import MAX_MAPPED_ELEMENTS
from meshloom.ir.precision import Precision


def element_type(dtype: np.dtype[np.generic]) -> NumberType:
    return {"b": "bool", "f": "float"}.get(dtype.kind, "int")


def precision_for(dtype: np.dtype[np.generic]) -> Precision:
    """The narrowest precision that holds an array of this type."""
    if dtype.kind == "f":
        return Precision.Fp32
    return Precision(f"int{min(64, dtype.itemsize * (16 if dtype.kind == 'u' else 8))}")


class Arrays:
    """`first` is the index of the first element in the language being read."""

    def __init__(self, code: Code, first: int) -> None:
        self.code = code
        self.first = first
        self.all: list[Storage] = []
        self.hint = "array"  # names the next array that is made

    # Making.

    def allocate(
        self, shape: tuple[int, ...], element: NumberType, span: Span, what: str, dtype: str | None = None
    ) -> ArrayView:
        """A new array, whose contents the caller sets. `what` tells apart those that one place makes."""
        code, lessons = self.code, self.code.lessons
        if math.prod(max(size, 1) for size in shape) > MAX_MAPPED_ELEMENTS:
            raise BadInput(f"this array passes the limit of {MAX_MAPPED_ELEMENTS:,} elements", span)
        key = code.key(span, what)
        element = element if dtype else code.settled_type(key, element.replace("unbounded", "mixed"), span)
        storage = Storage(code.fresh(self.hint), key, span, element, shape, dtype=dtype, has_rows=shape[0] > 0)
        storage.precision = precision_for(np.dtype(dtype)) if dtype else None
        if key in lessons.growing:
            storage.shape = (
                lessons.capacities.get(key, 1),
                *(shape[1:] if shape[0] else lessons.rows.get(key, shape[1:])),
            )
            storage.length = Var(code.fresh(f"{storage.name}_length"), "int")
            code.emit(Assign(storage.length, Const(shape[0]), span))
        if dtype and code.iteration is not None:
            code.mark(Renewal("new", storage.name), span)
        self.all.append(storage)
        return ArrayView(storage, fresh=True)

    def size(self, number: Number, span: Span) -> int:
        size = self.code.known(number)
        if size is None:
            raise unknown_size(span)
        return size

    def filled(self, shape: tuple[int, ...], item: Number, span: Span, dtype: str | None = None) -> ArrayView:
        made = self.allocate(shape, element_type(np.dtype(dtype)) if dtype else item.type, span, "filled", dtype)
        if item.constant == 0 and self.code.iteration is None and math.copysign(1, item.constant or 0) > 0:
            self._converted(made.storage, item, span)  # it is made once, and starts as zeros
        else:
            self.fill(made, self.code.reusable(item, span), span)
        return made

    def fill(self, view: ArrayView, item: Number, span: Span) -> None:
        def iteration(at: Number) -> None:
            if len(view.shape) > 1:
                self.fill(ArrayView(view.storage, (*view.prefix, at.expr)), item, span)
            else:
                self.put(view, at.expr, item, span)

        self.code.count("k", ZERO, self.length(view, span).expr, 1, iteration, span)

    def listed(self, items: Sequence[Value], span: Span, element: NumberType = "int", rank: int = 1) -> ArrayView:
        """An array of the given numbers or rows. `element` and `rank` describe one that starts empty."""
        row = (1,) * (rank - 1)
        if items:
            first = self._item(items[0], span)
            element, row = (first.type, ()) if isinstance(first, Number) else (first.storage.element, first.shape)
        made = self.allocate((len(items), *row), element, span, "listed")
        for at, item in enumerate(items):
            self.put(made, Const(at), item, span)
        return made

    def table(self, values: Array, span: Span) -> ArrayView:
        made = self.allocate(values.shape, element_type(values.dtype), span, "table", values.dtype.name)
        for index in np.ndindex(values.shape):
            item = self._converted(made.storage, literal(values[index].item()), span)
            self.code.emit(Store(made.storage.name, tuple(map(Const, index)), item, span))
        return made

    def repeated(self, items: Sequence[Value], times: Number, span: Span) -> ArrayView:
        """`items`, over and over. A count that is known only at run time makes a growing sequence."""
        count = self.code.known(times)
        items = [self.code.pinned(self._item(item, span), span) for item in items]
        if count is not None and len(items) == 1 and isinstance(items[0], Number):
            return self.filled((max(count, 0),), items[0], span)
        if count is not None and len(items) == 1 and isinstance(row := items[0], ArrayView):
            made = self.allocate((max(count, 0), *row.shape), row.storage.element, span, "repeated")
            self.code.count("k", ZERO, Const(count), 1, lambda at: self.put(made, at.expr, row, span), span)
            return made
        made = self.listed([], span)

        def iteration(_: Number) -> None:
            for item in items:
                self.push(made, item, span)

        self.code.count("k", ZERO, times.expr, 1, iteration, span)
        return made

    def copy(self, source: ArrayView, span: Span, what: str = "copy") -> ArrayView:
        storage = source.storage
        if source.grows:
            self.code.lessons.note(self.code.lessons.growing, self.code.key(span, what))
        made = self.allocate(source.shape, storage.element, span, what, storage.dtype)
        if made.storage.length:
            self.code.emit(Assign(made.storage.length, self.length(source, span).expr, span))
        self._copy(made, source, span)
        return made

    def joined(self, parts: Sequence[ArrayView], span: Span) -> ArrayView:
        made = self.listed([], span, parts[0].storage.element)
        for part in parts:
            self.each(part, "k", lambda item: self.push(made, item, span), span)
        return made

    def overwrite(self, target: ArrayView, source: ArrayView, span: Span) -> None:
        """Makes `target` hold what `source` does, length included."""
        if target == source:
            return
        storage = self.writable(target, span)
        if not target.prefix and (target.grows or source.grows or target.shape[0] != source.shape[0]):
            self._take_rows(storage, source.shape[1:])
            if length := self._length_variable(target, span):
                self.code.emit(Assign(length, self.length(source, span).expr, span))
        else:
            self._check_row(target.shape, source, span)
        self._copy(target, source, span)

    def _copy(self, target: ArrayView, source: ArrayView, span: Span) -> None:
        def iteration(at: Number) -> None:
            self.put(target, at.expr, self.at(source, at.expr, span), span)

        self.code.count("k", ZERO, self.length(source, span).expr, 1, iteration, span)

    # Reading.

    def length(self, view: ArrayView, span: Span) -> Number:
        if view.prefix:
            self.check_prefix(view, span)
        return Number(view.length, "int")

    def check_prefix(self, view: ArrayView, span: Span) -> None:
        """A row that is out of range is an error even if none of its elements is touched."""
        for at, size in zip(view.prefix, view.storage.shape, strict=False):
            message = f"an index is out of range: '{view.storage.name}' has {size} rows"
            self.code.check(fold("le", span, ZERO, at), message, span)
            self.code.check(fold("lt", span, at, Const(size)), message, span)

    def _position(self, view: ArrayView, index: Number, span: Span) -> Expr:
        """An index of the language as one that counts from 0."""
        if index.type != "int":
            raise BadInput(f"an index must be an integer, but this one can be {describe(index)}", span)
        if sum(isinstance(part, Load) for part in walk.parts(index.expr)) > 1:
            index = self.code.temporary(index, span)  # spelling out a wrap repeats its index
        at = Apply(WRAP, (index.expr, view.length, Const(self.first)), span)
        if view.grows:
            self.code.check(
                fold("lt", span, at, view.length), f"an index is past the end of '{view.storage.name}'", span
            )
        return at

    def at(self, view: ArrayView, at: Expr, span: Span) -> Number | ArrayView:
        """The element or row at a position that counts from 0."""
        index = (*view.prefix, at)
        if len(view.shape) > 1:
            return ArrayView(view.storage, index)
        return replace(self._element(view.storage), expr=Load(view.storage.name, index, span))

    def _element(self, storage: Storage) -> Number:
        """A number with the types of an array's elements."""
        types = frozenset({storage.dtype}) if storage.dtype else self.code.settled_dtypes(storage.key)
        return Number(ZERO, storage.element, 8, types)

    def item(self, view: ArrayView, index: Number, span: Span) -> Number | ArrayView:
        return self.at(view, self._position(view, index, span), span)

    def each(self, view: ArrayView, hint: str, body: Callable[[Number | ArrayView], None], span: Span) -> None:
        stop = self.length(view, span).expr
        self.code.count(hint, ZERO, stop, 1, lambda at: body(self.at(view, at.expr, span)), span)

    # Writing.

    def store(self, view: ArrayView, index: Number, value: Value, span: Span) -> None:
        self.writable(view, span)
        self.put(view, self._position(view, index, span), value, span)

    def push(self, view: ArrayView, value: Value, span: Span) -> None:
        storage, item = self.writable(view, span), self._item(value, span)
        length = self._length_variable(view, span)
        self._take_rows(storage, item.shape if isinstance(item, ArrayView) else ())
        self.put(view, length or ZERO, item, span)
        if length:
            self.code.emit(Assign(length, fold("add", span, length, ONE), span))

    def pop(self, view: ArrayView, span: Span) -> Value:
        self.writable(view, span)
        if length := self._length_variable(view, span):
            self.code.check(fold("lt", span, ZERO, length), "there is nothing left to pop", span)
            self.code.emit(Assign(length, fold("sub", span, length, ONE), span))
        last = self.at(view, length or ZERO, span)
        return self.copy(last, span) if isinstance(last, ArrayView) else self.code.temporary(last, span)

    def _length_variable(self, view: ArrayView, span: Span) -> Var | None:
        """None only in the reading that first finds that the array grows."""
        if view.prefix:
            raise BadInput("a row cannot change its length; build each row first, all of one length", span)
        if view.storage.role == "parameter" or view.storage.dtype:
            raise BadInput(f"'{view.storage.name}' cannot change its length; build a new sequence and return it", span)
        self.code.lessons.note(self.code.lessons.growing, view.storage.key)
        return view.storage.length

    def _take_rows(self, storage: Storage, row: tuple[int, ...]) -> None:
        """A sequence that starts empty gets the shape of its rows from the first one."""
        if not storage.has_rows and storage.shape[1:] != row:
            self.code.lessons.rows[storage.key] = row
            self.code.lessons.news = True
            storage.shape = (storage.shape[0], *row)
        storage.has_rows = True

    def writable(self, view: ArrayView, span: Span) -> Storage:
        if view.storage.role == "constant":
            raise BadInput(f"'{view.storage.name}' is made outside the function; to write it, pass it in", span)
        view.storage.version += 1
        return view.storage

    def _item(self, value: Value, span: Span) -> Number | ArrayView:
        if not isinstance(value, Number | ArrayView):
            raise BadInput(f"an array holds numbers or rows of them, not {describe(value)}", span)
        return value

    def _check_row(self, shape: tuple[int, ...], row: ArrayView, span: Span) -> None:
        message = "the rows of an array must all have one length, known before the run"
        if shape[1:] != row.shape[1:]:
            raise BadInput(message, span)
        self.code.check(fold("eq", span, self.length(row, span).expr, Const(shape[0])), message, span)

    def put(self, view: ArrayView, at: Expr, value: Value, span: Span) -> None:
        storage, item = view.storage, self._item(value, span)
        if isinstance(item, ArrayView) != (len(view.shape) > 1):
            wanted = "a number" if isinstance(item, ArrayView) else "a whole row; give an index for each axis"
            raise BadInput(f"{describe(item)} cannot take the place of {wanted}", span)
        if isinstance(item, ArrayView):
            self._check_row(view.shape[1:], item, span)
            storage.rows_are_ndarrays |= is_ndarray(item)
            row = ArrayView(storage, (*view.prefix, self.code.temporary(Number(at, "int"), span).expr))
            self._copy(row, item, span)
        else:
            self.code.emit(Store(storage.name, (*view.prefix, at), self._converted(storage, item, span), span))

    def _converted(self, storage: Storage, item: Number, span: Span) -> Expr:
        if storage.dtype:
            return self.cast(item, np.dtype(storage.dtype), span, checked=False).expr
        if storage.role == "parameter" and item.is_float and kind_of(storage.element) == "int":
            raise BadInput(f"'{storage.name}' holds integers, and this is a float", span)
        if self.code.given_type(item) in ("infinite", "unbounded"):  # only a variable can be unbounded
            item = replace(self.code.as_float(item, span), type="mixed")
        return self.code.give(storage.key, self._element(storage), item, span)

    def cast(self, number: Number, dtype: np.dtype[np.generic], span: Span, checked: bool = True) -> Number:
        """NumPy's conversion. A `checked` one, written as a call, wraps an integer of NumPy's; any other integer that
        does not fit is an error, which a store to a signed array raises itself."""
        code, name = self.code, dtype.name
        if dtype.kind == "b":
            return typed(code.truth(number, span), name)
        fits = all(each and np.can_cast(each, dtype) for each in number.dtypes)
        if dtype.kind == "f":
            exact = typed(replace(code.as_float(number, span), type="float"), name)
            return exact if fits else dtypes.rounded(code, number, exact.dtypes, span)
        number = code.finite_integer(number, span)
        wraps = checked and not number.is_float and "" not in number.dtypes and name not in ("int32", "int64", "uint64")
        number = code.apply("ftoi", span, number) if number.is_float else Number(number.expr, "int", number.depth)
        if wraps and not fits:
            return dtypes.wrapped(code, number, name, span)
        if (checked or dtype.kind == "u") and not fits:
            number, (low, high) = code.reusable(number, span), dtypes.limits(name)
            code.check(fold("le", span, Const(low), number.expr), f"the value does not fit {dtype}", span)
            if high < 2**63 - 1:
                code.check(fold("le", span, number.expr, Const(high)), f"the value does not fit {dtype}", span)
        return typed(number, name)
