"""A loop nest over scalars and arrays: what the LOGOS and Python front ends both produce.

Calls are inlined and every variable has one name and one kind for the whole function. Indexes count from 0, one
for each axis, and one outside the array is an error: a front end spells out counting from 1 or from the end.
`select` and `fselect` evaluate only the operand that they choose.
"""

from collections.abc import Iterable
from math import ceil, prod
from typing import Literal

from msgspec.structs import replace

from meshloom.errors import Span
from meshloom.ir.ops import Kind
from meshloom.ir.precision import Precision
from meshloom.ir.record import Node, Record


class Const(Node, frozen=True):
    value: int | float


class Var(Node, frozen=True):
    """A scalar parameter, a local or a loop variable."""

    name: str
    kind: Kind


class Apply(Node, frozen=True):
    """An operation of `ir.ops.OPS`."""

    op: str
    args: tuple["Expr", ...]
    span: Span


class Load(Node, frozen=True):
    array: str
    index: tuple["Expr", ...]
    span: Span


Expr = Const | Var | Apply | Load


class Assign(Node, frozen=True):
    target: Var
    value: Expr
    span: Span


class Store(Node, frozen=True):
    array: str
    index: tuple[Expr, ...]
    value: Expr
    span: Span


class If(Node, frozen=True):
    condition: Expr
    then: tuple["Stmt", ...]
    otherwise: tuple["Stmt", ...]
    span: Span


class For(Node, frozen=True):
    """`var` runs over range(start, stop, step), evaluated once. The body never assigns it; nothing later reads it."""

    var: str
    start: Expr
    stop: Expr
    step: int
    body: tuple["Stmt", ...]
    span: Span


class While(Node, frozen=True):
    """A loop whose trip count is not known on entry: one with an early exit, or a condition on data."""

    condition: Expr
    body: tuple["Stmt", ...]
    span: Span


class Check(Node, frozen=True):
    """Stops the run with `message` when the condition is 0."""

    condition: Expr
    message: str
    span: Span


Stmt = Assign | Store | If | For | While | Check


class Scalar(Record, frozen=True):
    """A scalar parameter. `value` is the argument that the design is sized for, and its default at run time."""

    name: str
    kind: Kind
    value: int | float


ArrayMemory = Literal["", "sram", "dram"]


class ArrayVar(Record, frozen=True):
    """An array in row-major order. A local starts as zeros; a parameter with `writes_through` is an output.

    A `nonnegative` parameter supplies indexes that were taken never to count from the end. The user chose the
    precision of one that `is_pinned`, and the `place` where it lives while the function runs.
    """

    name: str
    precision: Precision
    shape: tuple[int, ...]
    role: Literal["parameter", "local"]
    writes_through: bool = False
    nonnegative: bool = False
    is_pinned: bool = False
    place: ArrayMemory = ""

    @property
    def bytes(self) -> int:
        return ceil(prod(self.shape) * self.precision.bytes)


class Returned(Record, frozen=True):
    """One returned value: a variable or an array as the body leaves it. A `length` variable cuts an array short.

    An integer variable with an `infinity` holds that value, or its negative, in place of an infinite one.
    """

    name: str
    length: str | None = None
    truth: bool = False
    infinity: int = 0
    part: str = ""
    """Either ".real" or ".imag", of a complex value. The imaginary part follows the real one."""

    @property
    def names(self) -> tuple[str, ...]:
        """What must be kept to the end for it."""
        return (self.name, self.length) if self.length else (self.name,)


class Source(Record, frozen=True):
    """The text that a function was read from, which the reference runs."""

    language: Literal["logos", "python"]
    file: str
    text: str


class Hint(Record, frozen=True):
    """What the user asks of the counted loops at `span`. The compiler chooses what is 0."""

    span: Span
    instances: int = 0
    lanes: int = 0


class Function(Node, frozen=True):
    """`sizes` names the scalar parameters whose value fixed a shape or a step, and so cannot change at run time.

    `as_numpy` is the same program with NumPy's roundings and Python's errors spelled out, where it has any. Only the
    reference runs it.
    """

    name: str
    scalars: tuple[Scalar, ...]
    arrays: tuple[ArrayVar, ...]
    body: tuple[Stmt, ...]
    results: tuple[Returned, ...]
    source: Source | None = None
    sizes: tuple[str, ...] = ()
    as_numpy: "Function | None" = None
    hints: tuple[Hint, ...] = ()
    is_fused: bool = False
    """It is a fused group, whose loops the compiler has put in order already."""

    @property
    def parameter_arrays(self) -> list[ArrayVar]:
        return [array for array in self.arrays if array.role == "parameter"]

    @property
    def parameter_names(self) -> list[str]:
        return [scalar.name for scalar in self.scalars] + [array.name for array in self.parameter_arrays]

    @property
    def output_arrays(self) -> list[ArrayVar]:
        """The parameters whose writes the caller sees."""
        return [array for array in self.arrays if array.writes_through]

    @property
    def size_values(self) -> dict[str, int]:
        """The value of each parameter in `sizes`."""
        return {scalar.name: int(scalar.value) for scalar in self.scalars if scalar.name in self.sizes}

    @property
    def result_names(self) -> list[str]:
        """The variables and arrays that must be kept to the end for its `results`."""
        return [name for result in self.results for name in result.names]

    @property
    def is_hinted(self) -> bool:
        return bool(self.hints) or any(array.place for array in self.arrays)

    def sized_by(self, names: Iterable[str]) -> "Function":
        """With those scalars among its `sizes` too."""
        return replace(self, sizes=tuple(dict.fromkeys([*self.sizes, *names])))
