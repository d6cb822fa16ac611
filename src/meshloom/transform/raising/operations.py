"""Region writes as operations. Each fold gets an operation of its own, and a sum of products becomes a contraction."""

from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
from itertools import permutations
from math import prod

from meshloom.errors import Span
from meshloom.ir.affine import Affine, spelled
from meshloom.ir.function import Apply, Assign, Const, Expr, Function, Var
from meshloom.ir.graph import IteratorKind, Lookup, Operation, TensorRead, index
from meshloom.ir.layout import Border, Digit, Layout, row_major
from meshloom.ir.ops import ORDER_DEPENDENT
from meshloom.ir.precision import Precision
from meshloom.ir.tensor import Tensor
from meshloom.transform.raising.nests import RegionWrite
from meshloom.transform.raising.values import ElementPlace, NotRegular, RaisedValue, RaisedValues

SAFE_SCALE = 2.0**20
"""A scale further from 1 than this stays inside a sum, where it may be what keeps the terms from overflowing."""


class OperationWriter:
    """Collects `operations`, and the `temporaries` between them."""

    def __init__(self, function: Function, values: RaisedValues, sizes: Mapping[str, int], floats: Precision) -> None:
        self.values, self.sizes, self.floats = values, sizes, floats
        self.operations: list[Operation] = []
        self.temporaries: list[Tensor] = []
        self._formats = {array.name: array.precision for array in function.arrays}
        self._scalars = {scalar.name: scalar.value for scalar in function.scalars}
        self._taken = {*self._formats, *self._scalars, *(result.name for result in function.results)}
        self._stored: dict[RaisedValue, RaisedValue] = {}

    def write(self, write: RegionWrite, precision: Precision) -> None:
        self._span, self._like, self._precision = write.span, write.address, precision
        (array, _), value = write.version, write.value
        if value.op == "fold" and value not in self._stored and value.loops == {*write.address.unknowns}:
            value = self._contraction(value)
            if value.op == "fold" and all(name != array for name, _ in value.versions):
                self._operation(value, array, write.address)
                return
        self._operation(self._without_folds(value, {*write.address.unknowns}), array, write.address)

    def keep(self, value: RaisedValue, span: Span) -> None:
        """Works out a value now, since an array that it reads is about to change."""
        self._span, self._like, self._precision = span, Affine(), Precision.Int64
        self._temporary(value)

    def _without_folds(self, value: RaisedValue, loops: set[str] | frozenset[str]) -> RaisedValue:
        """Each fold becomes an element of a temporary, with whatever is worked out from it outside of some loops."""

        def change(part: RaisedValue) -> RaisedValue | None:
            if part in self._stored or part.op == "fold" or (part.has_fold and part.loops < loops):
                return self._temporary(part)
            if part.op == "started":
                if self.values.ordered and part.args[1].data[0] in ORDER_DEPENDENT:
                    raise NotRegular("--ordered-floats keeps a sum's first value first", self._span)
                return self.values.apply(part.args[1].data[0], *(self._without_folds(arg, loops) for arg in part.args))
            return None

        return self.values.mapped(value, change)

    def _temporary(self, value: RaisedValue, precision: Precision | None = None) -> RaisedValue:
        """What stands for the value from now on: an element of a new tensor, perhaps scaled."""
        if value not in self._stored:
            simple = self._contraction(value) if value.op == "fold" else self._without_folds(value, value.loops)
            if value.op == "fold" and simple.op != "fold":
                self._stored[value] = self._without_folds(simple, frozenset())
            else:
                self._stored[value] = self._stored_anew(simple, precision)
        return self._stored[value]

    def _stored_anew(self, value: RaisedValue, precision: Precision | None) -> RaisedValue:
        """A temporary lies in the order of the write that it serves, or else of its widest operand."""
        addresses = (self._like, *(each.data.address for each in _elements(value)))
        like = max(addresses, key=lambda address: len(value.loops.intersection(address.unknowns)))
        order = sorted(value.loops, key=lambda loop: (-abs(like.coefficient(loop)), loop))
        shape = tuple(self.sizes[loop] for loop in order)
        address = Affine(0, tuple(zip(order, row_major(shape), strict=True)))
        name = next(name for number in range(len(self._taken) + 1) if (name := f"t{number}") not in self._taken)
        self._taken.add(name)
        self._operation(value, name, address)
        narrow = self.operations[-1].is_contraction and self._precision is Precision.Int32
        usual = self.floats if value.kind == "float" else Precision.Int32 if narrow else Precision.Int64
        self._formats[name] = precision or usual
        self.temporaries.append(Tensor(name, self._formats[name], shape or (1,), "temporary"))
        return self.values.make("element", value.kind, data=ElementPlace((name, 0), address))

    def _contraction(self, fold: RaisedValue) -> RaisedValue:
        """A fold with no folds inside. Where it is a matrix product, each side's factors are multiplied beforehand,
        and a common scale afterwards."""
        (op, over), values = fold.data, self.values
        term = self._without_folds(fold.args[0], fold.loops.union(over))
        times = op.replace("add", "mul")
        regroups = not (values.ordered and op == "fadd")
        factors = list(self._factors(term, times)) if regroups else list(term.args) * (term.op == times)
        scale = [each for each in factors if not each.loops] if regroups else []
        if scale and not self._is_safe(scale):
            scale = []
        factors = [each for each in factors if each not in scale]
        sides = self._sides(factors, fold.loops) if op in ("add", "fadd") else None
        if not sides or (op == "add" and any(len(side) > 1 or side[0].op != "element" for side in sides)):
            return values.make("fold", fold.kind, [term], fold.data)
        a, b = (self._operand(reduce(lambda x, y: values.apply(times, x, y), side)) for side in sides)
        product = values.make("fold", fold.kind, [values.apply(times, a, b)], fold.data)
        return reduce(lambda x, y: values.apply(times, y, x), scale, product)

    def _factors(self, value: RaisedValue, times: str) -> Iterator[RaisedValue]:
        if value.op == "fneg":
            yield self.values.literal(-1.0)
        if value.op in (times, "fneg") and value.depth < 16:
            yield from (factor for arg in value.args for factor in self._factors(arg, times))
        else:
            yield value.args[0] if value.op == "fneg" else value

    def _is_safe(self, scale: Sequence[RaisedValue]) -> bool:
        known = [self._scalars[each.data] if each.op == "scalar" else each.constant for each in scale]
        size = prod(abs(each) for each in known if each is not None)
        return None not in known and (not size or 1 / SAFE_SCALE <= size <= SAFE_SCALE)

    def _sides(
        self, factors: list[RaisedValue], loops: frozenset[str]
    ) -> tuple[list[RaisedValue], list[RaisedValue]] | None:
        """The factors of A and of B. B has the loop along which the result's elements are closest."""
        order = sorted(loops, key=lambda loop: (abs(self._like.coefficient(loop)) or 2**64, loop))
        for column, row in permutations(order, 2):
            b = [each for each in factors if column in each.loops]
            a = [each for each in factors if column not in each.loops]
            if b and any(row in each.loops for each in a) and not any(row in each.loops for each in b):
                return a, b
        if len(factors) == 2 and all(each.op == "element" for each in factors):
            return factors[:1], factors[1:]
        return None

    def _operand(self, value: RaisedValue) -> RaisedValue:
        if value.op == "element" and not value.args:
            return value
        formats = [self._formats[each.data.version[0]] for each in _elements(value) if each.kind == value.kind]
        return self._temporary(value, max(formats, key=lambda precision: precision.bits, default=None))

    def _operation(self, value: RaisedValue, tensor: str, address: Affine) -> None:
        combiner, over = value.data if value.op == "fold" else ("", ())
        loops = [loop for loop, _ in sorted(address.terms, key=lambda term: -abs(term[1]))]
        kinds: list[IteratorKind] = ["parallel" for _ in loops]
        body = _ThreeAddress({loop: self.sizes[loop] for loop in (*loops, *over)}, self._span)
        last = body.expression(value.args[0] if combiner else value)
        if not body.assigns or body.assigns[-1].target != last:
            body.assigns.append(Assign(Var("value", value.kind), last, self._span))
        kinds += ["reduce" for _ in over]
        parts = tuple(kinds), tuple(body.reads), tuple(body.assigns), body.layout(ElementPlace((tensor, 0), address))
        self.operations.append(Operation(f"line {self._span.line}", *parts, combiner, span=self._span))


class _ThreeAddress:
    """A value with no folds, in three-address form."""

    def __init__(self, sizes: dict[str, int], span: Span) -> None:
        self.sizes, self.span = sizes, span
        self.reads: list[TensorRead] = []
        self.assigns: list[Assign] = []
        self._known: dict[RaisedValue, Expr] = {}

    def expression(self, value: RaisedValue) -> Expr:
        if value not in self._known:
            self._known[value] = self._spelled(value, [self.expression(arg) for arg in value.args])
        return self._known[value]

    def layout(self, place: ElementPlace) -> Layout:
        digits = []
        for loop, size in self.sizes.items():
            steps = [(at, step) for at, (form, _) in enumerate(place.borders) if (step := form.coefficient(loop))]
            digits.append((Digit(size, place.address.coefficient(loop), *(steps[0] if steps else ())),))
        borders = tuple(Border(form.const, size) for form, size in place.borders)
        return Layout(place.version[0], tuple(digits), place.address.const, borders)

    def _spelled(self, value: RaisedValue, args: list[Expr]) -> Expr:
        if value.constant is not None:
            return Const(value.constant)
        if value.op == "scalar":
            return Var(value.data, value.kind)
        if value.op == "index":
            axes = {loop: index(axis).name for axis, loop in enumerate(self.sizes)}
            form = Affine(value.data.const, tuple((axes[loop], step) for loop, step in value.data.terms))
            return self._flattened(spelled(form, self.span))
        if value.op == "element":
            lookup = next((Lookup(arg.name, *value.data.lookup) for arg in args if isinstance(arg, Var)), None)
            self.reads.append(TensorRead(f"%r{len(self.reads)}", self.layout(value.data), lookup=lookup))
            return Var(self.reads[-1].name, value.kind)
        return self._assigned(Apply(value.op, tuple(args), self.span), value)

    def _flattened(self, expression: Expr) -> Expr:
        if not isinstance(expression, Apply):
            return expression
        return self._assigned(Apply(expression.op, tuple(map(self._flattened, expression.args)), self.span), None)

    def _assigned(self, expression: Expr, value: RaisedValue | None) -> Var:
        target = Var(f"%v{len(self.assigns)}", value.kind if value else "int")
        self.assigns.append(Assign(target, expression, self.span))
        return target


def _elements(value: RaisedValue) -> list[RaisedValue]:
    seen, pending = {value: None}, [value]
    while pending:
        fresh = [arg for arg in pending.pop().args if arg not in seen]
        seen |= dict.fromkeys(fresh)
        pending += fresh
    return [part for part in seen if part.op == "element"]
