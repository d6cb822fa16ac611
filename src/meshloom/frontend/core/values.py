"""What a program's names and expressions stand for while it is being read."""

from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Set
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import numpy as np

from meshloom.errors import BadInput, Span
from meshloom.ir.function import ArrayMemory, Const, Expr, Var
from meshloom.ir.ops import Kind
from meshloom.ir.precision import Precision

# "bool", "int", "float", or LOGOS's "word8" to "word64". A variable that is given both integers and floats runs as
# a float; its type is "zeroed" if the only integer is the literal 0, and otherwise "mixed". One that is given only
# integers and infinities, as a running minimum is, is "unbounded": it runs as an integer, with `Code.infinity` for an
# infinity, and becomes a float for all but comparisons, minima and maxima.
NumberType = str
FLOATS = frozenset({"float", "zeroed", "mixed", "unbounded"})

# The names of the NumPy types that a number may have, with "" for a number of Python's own. A variable that starts as 0
# and then sums an array's elements has two.
Dtypes = frozenset[str]
PYTHON: Dtypes = frozenset({""})

Key = Hashable  # names a variable or an array of the program in a way that every reading agrees on


def kind_of(type: NumberType) -> Kind:
    return "float" if type in FLOATS and type != "unbounded" else "int"


@dataclass(frozen=True)
class Number:
    expr: Expr
    type: NumberType
    depth: int = 0
    dtypes: Dtypes = PYTHON

    @property
    def dtype(self) -> str | None:
        """Its NumPy type, or the one that holds them all. A number of Python's own has none."""
        return np.result_type(*(self.dtypes - PYTHON)).name if self.dtypes != PYTHON else None

    @property
    def is_float(self) -> bool:
        return self.type in FLOATS

    @property
    def constant(self) -> int | float | None:
        return self.expr.value if isinstance(self.expr, Const) else None


def literal(value: int | float) -> Number:
    if isinstance(value, bool):
        return Number(Const(int(value)), "bool")
    return Number(Const(value), "int" if isinstance(value, int) else "float")


def typed(number: Number, dtype: str | None) -> Number:
    """The same value, known to be of that NumPy type."""
    return replace(number, dtypes=frozenset({dtype or ""}))


@dataclass(eq=False)
class Storage:
    """An array. One that grows has a `length`, and the first number of its shape is its capacity.

    With a `dtype` it converts what is stored as NumPy does; without, it takes the type of what it is given. `version`
    counts the writes read so far, and `generation` the times that it was made to stand for another array.
    """

    name: str
    key: Key
    span: Span
    element: NumberType
    shape: tuple[int, ...]
    role: Literal["parameter", "local", "constant"] = "local"
    length: Var | None = None
    dtype: str | None = None
    precision: Precision | None = None
    writes_through: bool = False
    has_rows: bool = False
    rows_are_ndarrays: bool = False
    place: ArrayMemory = ""
    version: int = 0
    generation: int = 0

    @property
    def written(self) -> bool:
        return self.version > 0


@dataclass(frozen=True)
class ArrayView:
    """An array, or the part of it under some leading indexes. It is `fresh` while no name holds it."""

    storage: Storage
    prefix: tuple[Expr, ...] = ()
    fresh: bool = field(default=False, compare=False)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.storage.shape[len(self.prefix) :]

    @property
    def grows(self) -> bool:
        return self.storage.length is not None and not self.prefix

    @property
    def length(self) -> Expr:
        """That of its first axis, as it is now."""
        return self.storage.length if self.storage.length and self.grows else Const(self.shape[0])


ElementIndexes = tuple[Expr, ...]


@dataclass(eq=False)
class Formula:
    """Elements that are worked out where they are used. That is right while the arrays that it reads keep their
    `versions`, and pays only for one use within the same `iteration`. A number has no `key`."""

    key: Key | None
    compute: Callable[[ElementIndexes], Number]
    versions: dict[Storage, int] = field(default_factory=dict)
    iteration: object = None
    is_cheap: bool = False
    uses: int = 0


@dataclass(frozen=True, eq=False)
class NdArray:
    """Any NumPy array: `locate` gives the index in `source` of each of its own, or is None where they are the same.
    An extent of the `shape` may follow a loop's counter or data, and stands for 0 if it is negative."""

    source: Storage | Formula
    shape: ElementIndexes
    dtype: str
    locate: Callable[[ElementIndexes], ElementIndexes] | None = None


@dataclass(frozen=True)
class Symbol:
    """Something that exists only while reading, such as None, a module or a function."""

    name: str
    target: object = None


@dataclass(frozen=True)
class Complex:
    """A complex number, or an array of them."""

    real: "Value"
    imag: "Value"


@dataclass(frozen=True, eq=False)
class Dictionary:
    """One state of a dict. All of its states have one `identity`."""

    entries: dict[Hashable, "Value"]
    identity: object


NOTHING = Symbol("None")
Value = Number | ArrayView | NdArray | Complex | Dictionary | Symbol | tuple["Value", ...]


@dataclass(frozen=True)
class Counted:
    """Something to loop over, whose item at each point of range(start, stop, step) is `at(point)`. It reads the
    arrays `walked`. A tuple also has its `items`, and a Cartesian product its `factors`."""

    start: Expr
    stop: Expr
    step: int
    at: Callable[[Number], Value]
    walked: frozenset[Storage] = frozenset()
    items: tuple[Value, ...] | None = None
    factors: tuple[Value, ...] = ()


def counted_in(value: Value) -> Counted | None:
    """What a range, or the result of `zip` or the like, loops over."""
    return value.target if isinstance(value, Symbol) and isinstance(value.target, Counted) else None


def string_in(value: Value) -> str | None:
    return str(value.target) if isinstance(value, Symbol) and value.name == "str" else None


def is_ndarray(value: Value) -> bool:
    """Whether it is NumPy's array, and not a list."""
    if isinstance(value, ArrayView):
        return bool(value.storage.dtype or (value.prefix and value.storage.rows_are_ndarrays))
    return isinstance(value, NdArray)


def pieces(value: Value) -> tuple[Value, ...] | None:
    """What a tuple, a dict or a complex value is made of."""
    if isinstance(value, Dictionary):
        return tuple(value.entries.values())
    return (value.real, value.imag) if isinstance(value, Complex) else value if isinstance(value, tuple) else None


def rebuilt(value: Value, parts: Iterable[Value]) -> Value:
    """The same kind of value, of other pieces."""
    if isinstance(value, Dictionary):
        return Dictionary(dict(zip(value.entries, parts, strict=True)), value.identity)
    return Complex(*parts) if isinstance(value, Complex) else tuple(parts)


def members(value: Value) -> Iterator[Value]:
    """The value, and its pieces at any depth."""
    yield value
    for piece in pieces(value) or ():
        yield from members(piece)


def storages(value: Value) -> frozenset[Storage]:
    """The arrays in memory that it is a view of."""
    sources = (
        part.storage if isinstance(part, ArrayView) else getattr(part, "source", None) for part in members(value)
    )
    return frozenset(source for source in sources if isinstance(source, Storage))


class Renewal(NamedTuple):
    """A point where an array's meaning changes, for `sharing`. Stores after "filling" only fill it. It is then "new",
    as a copy of `source` if there is one, and perhaps only "borrowed" from it. A lender is "refreshed" from the
    `source` that borrowed it. A list is "extended" by `source`."""

    event: Literal["filling", "new", "borrowed", "refreshed", "extended"]
    array: str
    source: str | None = None


class NeedsConstant(BadInput):
    """Something has to be known while the program is read. Unrolling a loop around it may make it so."""


class ChangesKind(NeedsConstant):
    """A name changes its shape or type in a loop, perhaps in the first iteration alone."""


class Shrinks(ChangesKind):
    """A name's array gets smaller in a loop or a branch."""


def describe(value: Value) -> str:
    match value:
        case Number():
            nouns = {"int": "an integer", "bool": "a truth value"}
            return "a float" if value.is_float else nouns.get(value.type, "a word")
        case ArrayView() | NdArray():
            return "an array"
        case Complex():
            return "a complex value"
        case Dictionary():
            return "a dict"
        case Symbol():
            return "no value" if value == NOTHING else f"'{value.name}'"
    return "a tuple"


def is_unbounded(types: Set[NumberType]) -> bool:
    """Whether they are all integers and infinities, and at least one may be an infinity."""
    return bool(types & {"infinite", "unbounded"}) and types <= {"infinite", "unbounded", "int", "zero"}


def common_type(types: Collection[NumberType], span: Span, truths_are_numbers: bool) -> NumberType:
    """The type of a place that is given all of `types`, in which "zero" is the literal 0 and "infinite" an infinity."""
    if is_unbounded(set(types)):
        return "unbounded"
    distinct = {{"zero": "int", "infinite": "float", "unbounded": "mixed"}.get(type, type) for type in types}
    if len(distinct) == 1:
        return distinct.pop()
    if not distinct <= FLOATS | {"int"} | ({"bool"} if truths_are_numbers else set()):
        names = sorted({"float" if type in FLOATS else type for type in distinct})
        raise BadInput(f"this holds both {names[0]} and {names[1]} values; give each type a name of its own", span)
    if not distinct & FLOATS:
        return "int"
    return "zeroed" if set(types) <= {"zero", "zeroed", "float", "infinite"} else "mixed"


def number(value: Value, span: Span) -> Number:
    if isinstance(value, Number):
        return value
    raise BadInput(f"a number is needed here, not {describe(value)}", span)


def not_an_array(value: Value, span: Span) -> BadInput:
    return BadInput(f"an array is needed here, not {describe(value)}", span)


def unset(name: str) -> str:
    return f"'{name}' is read before it has a value"
