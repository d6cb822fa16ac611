"""A draft that is not a product, as a function of plain affine nests.

Names come from position alone, so that layers which do the same work have equal functions.
"""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from meshloom.errors import Span
from meshloom.frontend.nests.draft import Argument, Draft, Read
from meshloom.ir import views
from meshloom.ir.function import ArrayVar, Assign, Const, Expr, For, Function, Load, Stmt, Store, Var
from meshloom.ir.layout import Digit
from meshloom.ir.network import Layer
from meshloom.ir.ops import Kind
from meshloom.ir.precision import Precision
from meshloom.transform.indexing import Access, Coordinate, access, apply, array_strides

LOWEST_FLOAT = -3.3895313892515355e38
"""The lowest finite number that both fp32 and bf16 hold."""
IDENTITIES: dict[str, int | float] = {"fadd": 0.0, "fmul": 1.0, "fmax": LOWEST_FLOAT, "fmin": -LOWEST_FLOAT}
IDENTITIES |= {"add": 0, "mul": 1, "max": -(2**31), "min": 2**31 - 1}
MAX_UNROLLED = 9
"""A row as short as a 3x3 window is written out, which leaves the lanes to the loop around it."""

Arrays = Mapping[str, tuple[str, list[int]]]
"""For each tensor, its array's name and strides."""


class Tensors(NamedTuple):
    """The number of elements in each tensor, and the kind of each tensor and value."""

    sizes: Mapping[str, int]
    kinds: Mapping[str, Kind]


def kernel(tensors: Tensors, draft: Draft, stored: Collection[str], operators: tuple[str, ...]) -> Layer:
    """The layer that computes the draft's values named in `stored`."""
    nests = [_Nest(tensors.kinds, part, stored) for part in draft.parts or [draft]]
    accesses: dict[str, list[Access]] = {}
    for nest in nests:
        for each in nest.accesses.values():
            accesses.setdefault(each.tensor, []).append(each)
    written = {name for nest in nests for name in nest.stored}
    reads: dict[str, str] = {}
    writes: dict[str, str] = {}
    arrays, declared = {}, []
    for tensor, uses in accesses.items():
        name = f"y{len(writes)}" if tensor in written else f"x{len(reads)}"
        (writes if tensor in written else reads)[name] = tensor
        strides = array_strides(tensors.sizes[tensor], uses)
        shape = tuple(outer // inner for outer, inner in itertools.pairwise([tensors.sizes[tensor], *strides]))
        precision = Precision.Fp32 if tensors.kinds[tensor] == "float" else Precision.Int32
        arrays[tensor] = name, strides
        declared.append(ArrayVar(name, precision, shape, "parameter", writes_through=tensor in written))
    variables = itertools.count()
    body = tuple(statement for nest in nests for statement in nest.statements(arrays, variables))
    return Layer(draft.name, Function("kernel", (), tuple(declared), body, ()), reads, writes, operators)


class _Nest:
    """Loops over the rows, around a loop over the columns for each reduction and one for the stores.

    Each of those computes afresh the values of a point that it needs, so nothing but a row's scalars is carried.
    """

    def __init__(self, kinds: Mapping[str, Kind], draft: Draft, stored: Collection[str]) -> None:
        self.kinds, self.draft = kinds, draft
        self.stored = [name for name in draft.works if name in stored]
        self.needed = draft.needed(self.stored)
        reads = {name: read for name, read in draft.reads.items() if name in self.needed}
        walks = [*(read.view.axes[0] for read in reads.values()), *(draft.works[name].walk for name in self.stored)]
        places = views.aligned([draft.walk(per_row=True), *walks])
        assert places is not None, "fusion keeps the walks aligned"
        names = [f"{'i' if place[0].stride else 'j'}{depth}" for depth, place in enumerate(places)]
        self.extents = {name: place[0].size for name, place in zip(names, places, strict=True)}
        self.rows, self.columns = ([name for name in names if name[0] == letter] for letter in "ij")
        self.accesses: dict[str, Access] = {}
        for position, value in enumerate([*reads, *self.stored], 1):
            digits = {name: place[position] for name, place in zip(names, places, strict=True)}
            if value in reads:
                self.accesses[value] = _read_access(reads[value], digits)
            else:
                self.accesses[value] = access(value, draft.works[value].offset, digits)

    def statements(self, arrays: Arrays, variables: "itertools.count[int]") -> Sequence[Stmt]:
        self.arrays, self.variables = arrays, variables
        body: list[Stmt] = []
        row: dict[str, Expr] = {}
        for name, work in self.draft.works.items():
            if name in self.needed and work.reduces:
                row[name] = self._reduction(name, row, body)
            elif name in self.needed and work.per_row:
                self._value(name, row, body, {})
        body += [self._store(name, row[name]) for name in self.stored if name in row]
        point: list[Stmt] = []
        known = dict(row)
        point += [self._store(name, self._value(name, known, point, {})) for name in self.stored if name not in row]
        body += self._loops(self.columns, point) if point else ()
        return self._loops(self.rows or ([] if self.columns else ["i0"]), body)

    def _reduction(self, name: str, row: dict[str, Expr], body: list[Stmt]) -> Expr:
        work = self.draft.works[name]
        if self.draft.columns <= MAX_UNROLLED:
            terms = [
                self._value(work.args[0], dict(row), body, dict(zip(self.columns, column, strict=True)))
                for column in itertools.product(*(range(self.extents[name]) for name in self.columns))
            ]
            while len(terms) > 1:
                terms = [*terms[2:], apply(work.op, *terms[:2])]
            return self._assign(terms[0], self.kinds[name], body)
        total = self._assign(Const(IDENTITIES[work.op]), self.kinds[name], body)
        inner: list[Stmt] = []
        term = self._value(work.args[0], dict(row), inner, {})
        body += self._loops(self.columns, [*inner, Assign(total, apply(work.op, total, term), Span())])
        return total

    def _value(self, name: Argument, known: dict[str, Expr], body: list[Stmt], bound: dict[str, int]) -> Expr:
        if not isinstance(name, str):
            return Const(name)
        if name not in known:
            if read := self.draft.reads.get(name):
                loaded = self._load(name, known, body, bound)
                known[name] = self._assign(loaded, self.kinds[read.view.tensor], body)
            else:
                work = self.draft.works[name]
                args = [self._value(arg, known, body, bound) for arg in work.args]
                known[name] = (
                    args[0] if work.op == "copy" else self._assign(apply(work.op, *args), self.kinds[name], body)
                )
        return known[name]

    def _load(self, name: str, known: dict[str, Expr], body: list[Stmt], bound: dict[str, int]) -> Expr:
        read, source = self.draft.reads[name], self.accesses[name]
        if read.lookup:
            index = self._value(read.lookup.index, known, body, bound)
            from_end = apply(
                "select", apply("lt", index, Const(0)), apply("add", index, Const(read.lookup.limit)), index
            )
            body.append(Assign(Var("found", "int"), from_end, Span()))
        array, strides = self.arrays[source.tensor]
        element = Load(array, source.indexes(strides, bound), Span())
        guard = source.guard(self.extents, bound)
        if isinstance(guard, bool):
            return element if guard else Const(read.fill)
        return apply("fselect" if self.kinds[source.tensor] == "float" else "select", guard, element, Const(read.fill))

    def _store(self, name: str, value: Expr) -> Stmt:
        array, strides = self.arrays[name]
        return Store(array, self.accesses[name].indexes(strides, {}), value, Span())

    def _assign(self, value: Expr, kind: Kind, body: list[Stmt]) -> Var:
        variable = Var(f"v{next(self.variables)}", kind)
        body.append(Assign(variable, value, Span()))
        return variable

    def _loops(self, names: Sequence[str], body: Sequence[Stmt]) -> Sequence[Stmt]:
        for name in reversed(names):
            body = [For(name, Const(0), Const(self.extents.get(name, 1)), 1, tuple(body), Span())]
        return body


def _read_access(read: Read, digits: Mapping[str, Digit]) -> Access:
    plain = access(read.view.tensor, read.view.offset, digits, read.view.borders)
    if not read.lookup:
        return plain
    found = Coordinate({"found": 1}, read.lookup.limit, read.lookup.stride)
    return replace(plain, coordinates=(found, *plain.coordinates))
