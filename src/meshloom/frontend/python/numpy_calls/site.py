"""One call of a library function: its place, and its arguments read as numbers, axes, shapes and types."""

import inspect
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import TypeVar

import numpy as np

from meshloom.errors import BadInput, Span
from meshloom.frontend.core.arrays import element_type
from meshloom.frontend.core.build import Builder
from meshloom.frontend.core.ndarrays import WholeArrays
from meshloom.frontend.core.values import (
    NOTHING,
    ArrayView,
    Complex,
    ElementIndexes,
    NdArray,
    NeedsConstant,
    Number,
    NumberType,
    Renewal,
    Symbol,
    Value,
    counted_in,
    describe,
    is_ndarray,
    literal,
    number,
    storages,
    string_in,
)
from meshloom.frontend.python.numbers import Numbers
from meshloom.ir.function import Const, Expr

_NUMPY_TYPES = "bool bool_ int8 int16 int32 int64 uint8 uint16 uint32 uint64 int_ intp float16 float32 float64"
DTYPES: dict[str, str] = {
    f"numpy.{name}": np.dtype(getattr(np, name)).name for name in f"{_NUMPY_TYPES} half single double intc".split()
}
DTYPES |= {"int": "int64", "float": "float64", "bool": "bool"}
MAX_ITEMS = 64  # of a sequence that is taken apart, or of a loop that is unrolled
NO, YES = literal(False), literal(True)

FUNCTIONS: dict[str, Callable[..., Value]] = {}
"""By full name. A method's name starts with a dot; one that is not here is NumPy's function of the same name."""

F = TypeVar("F", bound=Callable[..., Value])


def function(*names: str) -> Callable[[F], F]:
    """Lists a function under these names of NumPy's, or else under its own."""

    def listed(body: F) -> F:
        for name in names or [body.__name__]:
            FUNCTIONS[name if name.startswith(".") else f"numpy.{name}"] = body
        return body

    return listed


signature = cache(inspect.signature)


def text(value: str) -> Symbol:
    return Symbol("str", value)


FIRST_AXIS, ROW_MAJOR = literal(0), text("C")
"""The usual defaults of `axis` and `order`."""


def dtype_named(value: Value) -> str | None:
    if not isinstance(value, Symbol):
        return None
    if value.name in ("str", "dtype"):
        name = str(value.target)
        short = {"f2": "float16", "f4": "float32", "f8": "float64", "i4": "int32", "i8": "int64", "u1": "uint8"}
        return DTYPES.get(name) or DTYPES.get(f"numpy.{short.get(name, name)}")
    return DTYPES.get(value.name)


class CallSite(WholeArrays):
    def __init__(self, builder: Builder, span: Span) -> None:
        super().__init__(builder.code, builder.arrays, span)
        self.builder, self.names = builder, builder.names
        self.numbers = Numbers(builder.code, span, by_numpy=True)

    def error(self, message: str) -> BadInput:
        return BadInput(message, self.span)

    def too_many_indexes(self, count: int, rank: int) -> BadInput:
        return self.error(f"{count} indexes are given for an array of {rank} axes")

    def plain(self, value: Value) -> Value:
        if isinstance(value, tuple):
            return tuple(map(self.plain, value))
        return self.value(value) if isinstance(value, NdArray) else value

    def integer(self, value: Value) -> Number:
        if (given := number(value, self.span)).is_float:
            raise self.error("an integer is needed here, and this can be a float")
        return Number(given.expr, "int", given.depth)

    def extent(self, value: Value) -> Expr:
        return self.extents.settled(self.integer(value).expr)

    def constant(self, value: Value, what: str = "this argument") -> int:
        known = self.code.known(self.integer(value))
        if known is None:
            message = f"{what} must follow from constants, scalar arguments and the sizes of arrays"
            raise NeedsConstant(message, self.span)
        return known

    def flag(self, value: Value) -> bool:
        return value != NOTHING and bool(self.constant(value))

    def word(self, value: Value, *choices: str) -> str:
        if (word := string_in(value)) is None or (choices and word not in choices):
            raise self.error(f"this argument must be {' or '.join(map(repr, choices)) or 'a string'} in a kernel")
        return word

    def items(self, value: Value) -> tuple[Value, ...]:
        """The items of a tuple, a range, or an array of few rows. Anything else is one item."""
        if over := counted_in(value):
            if over.items is not None:
                return over.items
            start, stop = (self.constant(Number(end, "int"), "this range") for end in (over.start, over.stop))
            return tuple(over.at(literal(at)) for at in self.few(range(start, stop, over.step)))
        if isinstance(value, Complex) and is_ndarray(value.real):
            return tuple(map(Complex, self.items(value.real), self.items(value.imag)))
        if isinstance(value, ArrayView | NdArray):
            array = self.of(value)
            (rows,) = self.extents.constants(array.shape[:1])
            return tuple(self.item(value, array, Const(at)) for at in self.few(range(rows)))
        return value if isinstance(value, tuple) else (value,)

    def item(self, value: Value, array: NdArray, at: Expr) -> Value:
        return self.arrays.at(value, at, self.span) if isinstance(value, ArrayView) else self.value(self.row(array, at))

    def few(self, points: range) -> range:
        if points[MAX_ITEMS:]:
            raise NeedsConstant(f"this has more than {MAX_ITEMS} items to take one by one; use an array", self.span)
        return points

    def shape(self, value: Value) -> ElementIndexes:
        shape = tuple(map(self.extent, self.items(value)))
        if any(isinstance(extent, Const) and extent.value < 0 for extent in shape):
            raise self.error("the size of an array cannot be negative")
        return shape

    def axis(self, value: Value, rank: int) -> int:
        if not -rank <= (axis := self.constant(value, "an axis")) < rank:
            raise self.error(f"there is no axis {axis} in an array of {rank} axes")
        return axis % rank

    def axes(self, value: Value, rank: int) -> list[int]:
        """None stands for all."""
        axes = list(range(rank)) if value == NOTHING else [self.axis(item, rank) for item in self.items(value)]
        if len(set(axes)) < len(axes):
            raise self.error("an axis is named twice")
        return axes

    def dtype(self, given: Value, default: str) -> str:
        if given == NOTHING:
            return default
        if name := dtype_named(given):
            return name
        raise self.error("a dtype must be a boolean, integer or float type, such as np.int32")

    def write(self, target: Value, value: Value) -> Value:
        """As `out=` and `+=` do, which never narrow a float to an integer."""
        if not isinstance(target, ArrayView | NdArray):
            raise self.error(f"the result goes into an array, not {describe(target)}")
        place, result = self.of(target), self.of(value)
        self.require_room(result.dtype, place.dtype)
        self.assign(place, result)
        return target

    def require_room(self, result: str, place: str) -> None:
        if not np.can_cast(result, place, "same_kind"):
            raise self.error(f"NumPy does not put a result of {result} into an array of {place}")

    def shape_of(self, value: Value) -> ElementIndexes:
        return tuple(map(Const, value.shape)) if isinstance(value, ArrayView) else self.of(value).shape

    def element_type(self, value: Value) -> NumberType:
        return value.storage.element if isinstance(value, ArrayView) else element_type(np.dtype(self.of(value).dtype))

    def keep(self, items: ArrayView, value: Value, put: Callable[[Value], None]) -> None:
        """`put`s a value in a list, which keeps a copy of an array where Python's shares it."""
        if not is_ndarray(value):
            put(value)
            return
        self.code.mark(Renewal("filling", items.storage.name), self.span)
        put(self.as_view(value) if isinstance(value, NdArray) else value)
        self.note_kept(items, value)

    def note_kept(self, items: ArrayView, value: Value) -> None:
        for name in sorted(storage.name for storage in storages(value)) or [""]:
            self.code.mark(Renewal("extended", items.storage.name, name), self.span)

    def chosen(self, tests: Sequence[Number], values: Sequence[Value], name: str) -> Value:
        """A copy of the array whose test holds."""
        arrays = [self.of(value) for value in values]
        if len({(array.shape, array.dtype) for array in arrays}) > 1:
            raise NeedsConstant(f"'{name}' may be arrays of different shapes or types here", self.span)
        self.arrays.hint = name
        made = self.allocate(arrays[0].shape, arrays[0].dtype)
        for test, array in zip(tests, arrays, strict=True):
            self.code.branch(test, partial(self.renew, made, array), lambda: None, self.span)
        return self.value(made)
