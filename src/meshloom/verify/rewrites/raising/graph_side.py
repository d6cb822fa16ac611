"""Runs a raised graph's operations on terms."""

from collections.abc import Hashable

from meshloom.ir.function import Apply, Const, Expr, Var
from meshloom.ir.graph import Operation, TensorRead, index
from meshloom.ir.layout import Layout
from meshloom.ir.ops import IDENTITIES
from meshloom.verify.findings import Refuted, require
from meshloom.verify.rewrites.raising.array_terms import ArrayTerm
from meshloom.verify.rewrites.raising.contents import Contents


class GraphSide:
    """A tensor that is none of the source's `arrays` stands for the value stored in it."""

    def __init__(self, contents: Contents, scalars: dict[str, ArrayTerm], arrays: set[str]) -> None:
        self.contents, self.terms, self.scalars, self.arrays = contents, contents.terms, scalars, arrays
        self.sizes: dict[Hashable, int] = {}

    def run(self, operation: Operation) -> None:
        terms, self.axes = self.terms, [object() for _ in operation.iterators]
        self.sizes |= dict(zip(self.axes, operation.sizes, strict=True))
        require(all(size > 1 for size in operation.sizes), f"'{operation.name}' has an iterator with under two values")
        require("scan" not in operation.iterators, f"'{operation.name}' is a scan, which no loop is raised to")
        known = self.scalars | {index(at).name: terms.linear(0, {axis: 1}) for at, axis in enumerate(self.axes)}
        for read in operation.reads:
            known[read.name] = self._read(read, known)
        for assign in operation.body:
            value = known[assign.target.name] = self._value(assign.value, known)
        address, tensor = self._address(operation.result), operation.result.tensor
        folded = [axis for axis, kind in zip(self.axes, operation.iterators, strict=True) if kind == "reduce"]
        require(
            address.free == {*self.axes} - {*folded} and not operation.result.borders, "a result is not stored once"
        )
        for axis in reversed(folded):
            value = terms.fold(operation.combiner, axis, self.sizes[axis], value)
        if folded:
            value = terms.started(operation.combiner, terms.literal(IDENTITIES[operation.combiner]), value)
        require(self.contents.is_float[tensor] == (operation.body[-1].target.kind == "float"), "a result changes kind")
        require(tensor in self.arrays or self.contents.states[tensor].op == "zeros", "a temporary is written twice")
        self.contents.write(tensor, address, self.sizes, value)

    def _read(self, read: TensorRead, known: dict[str, ArrayTerm]) -> ArrayTerm:
        layout, address = read.layout, self._address(read.layout)
        if layout.tensor not in self.arrays:
            require(not layout.borders and not read.lookup, f"the temporary '{layout.tensor}' is padded or gathered")
            return self.contents.written_value(layout.tensor, address, self.sizes)
        borders = []
        for number, border in enumerate(layout.borders):
            digits = zip(self.axes, layout.axes, strict=True)
            along = self.terms.linear(border.start, {axis: at.step for axis, (at,) in digits if at.border == number})
            borders.append(self.terms.make("border", [along], (number, border.limit)))
        found = read.lookup
        lookups = [self.terms.make("lookup", [known[found.index]], (found.stride, found.limit))] if found else []
        return self.contents.element(layout.tensor, address, borders, lookups)

    def _address(self, layout: Layout) -> ArrayTerm:
        require(layout.shape == tuple(self.sizes[axis] for axis in self.axes), "a layout is not of its operation's box")
        return self.terms.linear(layout.offset, {a: at.stride for a, (at,) in zip(self.axes, layout.axes, strict=True)})

    def _value(self, expression: Expr, known: dict[str, ArrayTerm]) -> ArrayTerm:
        match expression:
            case Const():
                return self.terms.literal(expression.value)
            case Var():
                return known[expression.name]
            case Apply():
                return self.terms.apply(expression.op, *(self._value(arg, known) for arg in expression.args))
        raise Refuted("an operation's body has a load")
