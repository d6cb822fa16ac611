"""A group as expressions in the vector unit's operations, over its index variables."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from math import inf, prod

from meshloom.design.tensix_groups import EXACT, IN_FLOATS, STORED_EXACT, VECTOR_OPS, FloatImmediate, WindowLookup
from meshloom.errors import Refused
from meshloom.ir.function import Apply, Const, Expr, Var
from meshloom.ir.graph import Graph, Operation, TensorRead, index
from meshloom.ir.layout import Layout
from meshloom.ir.ops import COMPARISONS, OPS, ORDER_DEPENDENT
from meshloom.ir.precision import Precision
from meshloom.ir.rounding import ceil_div
from meshloom.mapping.tensix.groups.variables import unfusable, unified
from meshloom.target.capability import for_operation
from meshloom.target.tensix import Tensix

_FOLDS = {"add": "fadd", "wadd": "fadd", "min": "fmin", "max": "fmax", "and": "fmin", "or": "fmax", "mul": "fmul"}
_FOLDS |= {"pymin": "fmin", "pymax": "fmax"} | {op: op for op in ("fadd", "fmul", "fmin", "fmax")}
_FORMATS = (Precision.Bf16, Precision.Bfp8, Precision.Bfp4, Precision.Fp32)


@dataclass(eq=False)
class TileTerm:
    """A "read" of `layout`, a "literal", an operation of the vector unit, or with `over` a fold by one.

    It varies with its `variables`. An integer has a `bound` on its magnitude, and is a `truth` if it is 0 or 1. One
    that is `stored` is a tensor of the source, in that format.
    """

    op: str
    args: tuple["TileTerm", ...] = ()
    variables: frozenset[int] = frozenset()
    over: frozenset[int] = frozenset()
    layout: Layout | None = None
    literal: FloatImmediate = field(default_factory=FloatImmediate)
    byte: int | None = None
    lookup: WindowLookup | None = None
    bound: float | None = None
    truth: bool = False
    stored: Precision | None = None


def refusal(op: Operation, what: str, missing: str) -> Refused:
    return Refused(f"{op.span}: " * any(op.span) + f"a Tensix core cannot {what}", [missing]).at(op.span)


def moving(layout: Layout) -> frozenset[int]:
    """The axes that an address, or its borders, move along."""
    return frozenset(n for n, axis in enumerate(layout.axes) if any(digit.stride or digit.step for digit in axis))


class TileTerms:
    """`outputs` pairs each stored result's layout with its value. `every` lists what they need, operands first."""

    def __init__(self, graph: Graph, target: Tensix) -> None:
        self.graph, self.target = graph, target
        self.operations = graph.operations
        self.tensors = graph.tensors_by_name
        if len(self.operations) < len(graph.nodes):
            raise unfusable("it holds a call")
        matrices = {each.name: each.shape if each.paging is None else each.paging for each in graph.tensors}
        self.variables = unified(self.operations, matrices)
        self._interned: dict[object, TileTerm] = {}
        self._made: dict[str, TileTerm] = {}
        self.outputs: list[tuple[Layout, TileTerm]] = []
        for number, op in enumerate(self.operations):
            value = self._made[op.result.tensor] = self._operation(number, op)
            if self.tensors[op.result.tensor].role != "temporary":
                self._check_format(op, op.result.tensor)
                self.outputs.append((self.variables.spelled(number, op.result), value))
        self.every = _reached(value for _, value in self.outputs)
        self.folds = [term for term in self.every if term.over]
        self.folded = frozenset[int]().union(*(fold.over for fold in self.folds))
        """The variables that any fold is over."""
        self._check_aliases()

    def _check_aliases(self) -> None:
        """Cores do not wait for each other, so a tensor is changed in place only element by element."""
        for layout, _ in self.outputs:
            reads = [term for term in self.every if term.layout and _may_meet(term.layout, layout, bool(term.lookup))]
            indexes = [term for term in self.every if term.lookup and term.lookup.window.tensor == layout.tensor]
            alike = all(term.layout == layout and not term.lookup for term in reads)
            folded = self.folded & moving(layout)
            if indexes or (reads and (folded or not alike or len(self.outputs) > 1)):
                raise unfusable(f"it reads {layout.tensor} while it overwrites it")

    def _check_format(self, op: Operation, name: str) -> None:
        precision = self.tensors[name].precision
        if precision.is_float and precision not in _FORMATS:
            raise refusal(op, f"hold {name} in {precision}", f"Precision({precision.name})")

    def _operation(self, number: int, op: Operation) -> TileTerm:
        if "scan" in op.iterators:
            raise refusal(op, "carry a running total this far", "Scan")
        names = {
            scalar.name: self._literal(FloatImmediate(scalar=scalar.name), scalar.value)
            for scalar in self.graph.scalars
        }
        for axis, size in enumerate(op.sizes):
            names[index(axis).name] = self._integer(self.variables.spelled(number, op.counting(axis)), size - 1)
        for read in op.reads:
            names[read.name] = self._made.get(read.layout.tensor) or self._read(number, op, read)
        for statement in op.body:
            value = names[statement.target.name] = self._expression(op, statement.value, names)
        spelled = zip(self.variables.iterators[number], op.iterators, strict=True)
        if over := frozenset(variable for each, kind in spelled if kind == "reduce" for variable in each):
            value = self._fold(op, value, over)
        precision = self.tensors[op.result.tensor].precision
        value.stored = value.stored or precision
        return value

    def _fold(self, op: Operation, value: TileTerm, over: frozenset[int]) -> TileTerm:
        if op.combiner not in _FOLDS or (op.combiner in ("and", "or") and not value.truth):
            raise refusal(op, f"reduce by '{op.combiner}'", f"Reduce({op.combiner})")
        combiner, bound, count = _FOLDS[op.combiner], value.bound, prod(self.variables.sizes[each] for each in over)
        if OPS[op.combiner].gives == "float":
            bound = None
        elif bound is not None and combiner in ORDER_DEPENDENT:
            bound = bound * count if combiner == "fadd" else bound if bound <= 1 else inf
        truth = value.truth and combiner != "fadd"
        return self._exact(op, TileTerm(combiner, (value,), value.variables - over, over, bound=bound, truth=truth))

    def _read(self, number: int, op: Operation, read: TensorRead) -> TileTerm:
        self._check_format(op, read.layout.tensor)
        layout, lookup = self.variables.spelled(number, read.layout), None
        if read.lookup:
            (source,) = (each for each in op.reads if each.name == read.lookup.index)
            if source.layout.tensor in self._made:
                raise unfusable("it computes the indexes of its own look-up")
            if source.lookup or source.layout.borders:
                raise refusal(op, "look up through two tables at once", "Lookup")
            lookup = WindowLookup(self.variables.spelled(number, source.layout), read.lookup.stride, read.lookup.limit)
        precision = self.tensors[layout.tensor].precision
        if precision.is_float:
            return self._leaf(layout, FloatImmediate.of(read.fill), None, lookup)
        return self._integer(layout, min(2 ** (precision.bits - 1), STORED_EXACT), int(read.fill), lookup)

    def _integer(self, layout: Layout, bound: int, fill: int = 0, lookup: WindowLookup | None = None) -> TileTerm:
        """The sum of its bytes."""
        parts = []
        for byte in range(max(1, ceil_div(bound.bit_length(), 8))):
            part = (abs(fill) & 255 << 8 * byte) * (-1 if fill < 0 else 1)
            parts.append(self._leaf(layout, FloatImmediate.of(part), byte, lookup))
            parts[-1].bound = min(bound, 255 << 8 * byte)
        total = parts[0]
        for higher in parts[1:]:
            total = self._apply("fadd", (total, higher))
            total.bound = bound
        return total

    def _leaf(self, layout: Layout, fill: FloatImmediate, byte: int | None, lookup: WindowLookup | None) -> TileTerm:
        variables = moving(layout) | (moving(lookup.window) if lookup else frozenset())
        fill = fill if layout.borders else FloatImmediate()
        term = TileTerm("read", (), variables, layout=layout, literal=fill, byte=byte, lookup=lookup)
        term.stored = self.tensors[layout.tensor].precision if byte is None else None
        return self._interned.setdefault((layout, fill, byte, lookup), term)

    def _literal(self, literal: FloatImmediate, value: int | float) -> TileTerm:
        whole = isinstance(value, int)
        truth = whole and not literal.scalar and value in (0, 1)
        term = TileTerm("literal", literal=literal, bound=abs(value) if whole else None, truth=truth)
        return self._interned.setdefault((literal, whole), term)

    def _apply(self, op: str, args: tuple[TileTerm, ...]) -> TileTerm:
        variables = frozenset[int]().union(*(arg.variables for arg in args))
        return self._interned.setdefault((op, args), TileTerm(op, args, variables))

    def _expression(self, op: Operation, value: Expr, names: dict[str, TileTerm]) -> TileTerm:
        if isinstance(value, Const):
            return self._literal(FloatImmediate.of(value.value), value.value)
        if isinstance(value, Var):
            return self._exact(op, names[value.name]) if value.name.startswith("#") else names[value.name]
        assert isinstance(value, Apply)
        args = tuple(self._expression(op, arg, names) for arg in value.args)
        known = value.op in VECTOR_OPS or value.op in IN_FLOATS
        if value.op in ("and", "or", "xor"):
            known = all((arg.bound or 0) <= STORED_EXACT for arg in args)
        elif value.op in ("floordiv", "mod"):
            known = args[1].op == "literal" and args[1].literal.value > 0 and (args[0].bound or 0) <= STORED_EXACT
        if not known or (OPS[value.op].gives == "float" and not for_operation(value.op).held_by(self.target)):
            raise refusal(op, f"compute '{value.op}' on these operands", str(for_operation(value.op)))
        term = self._formula(IN_FLOATS.get(value.op, (value.op, *range(len(args)))), args)
        if OPS[value.op].gives == "int":
            for part in (part for part in _reached([term], args)[:-1] if part.args):
                part.bound = part.bound or _bound(value.op.replace("mod", "add"), [arg.bound or 0 for arg in args])
            term.truth = term.op in COMPARISONS or (
                term.op in ("fmin", "fmax", "fmul", "or", "xor") and all(a.truth for a in args)
            )
            term.truth |= term.op == "and" and any(arg.truth for arg in args)
            term.truth |= term.op == "fselect" and all(arg.truth for arg in args[1:])
            term.bound = 1 if term.truth else _bound(value.op, [arg.bound or 0 for arg in args])
        return self._exact(op, term)

    def _formula(self, formula: object, args: tuple[TileTerm, ...]) -> TileTerm:
        if isinstance(formula, tuple):
            return self._apply(formula[0], tuple(self._formula(each, args) for each in formula[1:]))
        assert isinstance(formula, int | float)
        return args[formula] if isinstance(formula, int) else self._literal(FloatImmediate.of(formula), formula)

    def _exact(self, op: Operation, term: TileTerm) -> TileTerm:
        if (term.bound or 0) > EXACT:
            raise refusal(op, f"keep an integer exact that may pass {EXACT:,}: it works in fp32", "Alu(int32)")
        return term


def _may_meet(read: Layout, written: Layout, has_lookup: bool) -> bool:
    (low, high), (first, last) = (each.reach for each in (read, written))
    return read.tensor == written.tensor and (has_lookup or (low <= last and first <= high))


def _bound(op: str, bounds: list[float]) -> float:
    match op.removeprefix("w"):
        case "add" | "sub":
            return sum(bounds)
        case "mul":
            return prod(bounds)
        case "mac":
            return bounds[0] * bounds[1] + bounds[2]
        case "and" | "or" | "xor":
            return (1 << int(max(bounds)).bit_length()) - 1
        case "mod":
            return bounds[1]
        case "ftoi":
            return STORED_EXACT
    return max(bounds[op == "select" :])


def _reached(roots: Iterable[TileTerm], short_of: tuple[TileTerm, ...] = ()) -> list[TileTerm]:
    found: dict[TileTerm, None] = {}

    def visit(term: TileTerm) -> None:
        if term not in found and term not in short_of:
            for arg in term.args:
                visit(arg)
            found[term] = None

    for root in roots:
        visit(root)
    return list(found)
