"""What a statement computes in all its iterations at once: an expression over loop indexes, elements and folds."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from meshloom.errors import Span
from meshloom.ir.affine import Affine, combine
from meshloom.ir.ops import IDENTITIES, OPS, ORDER_DEPENDENT, Kind, for_kind

MAX_DEPTH = 100

Version = tuple[str, int]
"""An array, and how many statements have written it."""


class NotRegular(Exception):
    """Why some statements are no structured operations."""

    def __init__(self, reason: str, span: Span | None = None) -> None:
        super().__init__(reason)
        self.span = span or Span()


class ElementPlace(NamedTuple):
    """A flat address. `borders` are the indexes that may leave their axis, each with that axis's size. A gather's
    `lookup` is the stride and the size of the axis that its argument indexes."""

    version: Version
    address: Affine
    borders: tuple[tuple[Affine, int], ...] = ()
    lookup: tuple[int, int] | None = None


@dataclass(frozen=True, eq=False)
class RaisedValue:
    """`op` is one of `ir.ops.OPS`, or one of these, with its `data`:

    "float" and "scalar" (a literal and a parameter), "index" (an affine form of loops that count from 0), "element"
    (an `ElementPlace`), "fold" (an operation and its loops), "started" (a first value, then a fold), and "carried"
    (a loop, and the variable that its iteration before left).
    """

    op: str
    kind: Kind
    args: tuple["RaisedValue", ...]
    data: Any
    loops: frozenset[str]
    versions: frozenset[Version]
    carried: frozenset[tuple[str, str]]
    has_fold: bool
    depth: int

    @property
    def constant(self) -> int | float | None:
        found: int | float | None = self.data.constant if self.op == "index" else None
        return float.fromhex(self.data) if self.op == "float" else found


class RaisedValues:
    """Makes each value once. With `ordered`, float sums keep their order."""

    def __init__(self, ordered: bool) -> None:
        self.ordered = ordered
        self._made: dict[Hashable, RaisedValue] = {}
        self._complete: set[RaisedValue] = set()

    def make(self, op: str, kind: Kind, args: Iterable[RaisedValue] = (), data: Any = None) -> RaisedValue:
        key = op, kind, (args := tuple(args)), data
        if key not in self._made:
            forms = [data] if op == "index" else []
            if op == "element":
                forms = [data.address, *(index for index, _ in data.borders)]
            loops = frozenset(loop for form in forms for loop in form.unknowns).union(*(arg.loops for arg in args))
            depth = 1 + max((arg.depth for arg in args), default=0)
            if depth > MAX_DEPTH:
                raise NotRegular(f"a value is over {MAX_DEPTH} operations deep")
            self._made[key] = RaisedValue(
                *key,
                loops=loops.difference(data[1]) if op == "fold" else loops,
                versions=frozenset([data.version] if op == "element" else []).union(*(arg.versions for arg in args)),
                carried=frozenset([data] if op == "carried" else []).union(*(arg.carried for arg in args)),
                has_fold=op == "fold" or any(arg.has_fold for arg in args),
                depth=depth,
            )
        return self._made[key]

    def literal(self, value: int | float) -> RaisedValue:
        return self.make("float", "float", data=value.hex()) if isinstance(value, float) else self.index(Affine(value))

    def index(self, form: Affine) -> RaisedValue:
        return self.make("index", "int", data=form)

    def apply(self, op: str, *args: RaisedValue) -> RaisedValue:
        if op in ("select", "fselect"):
            return self.select(*args)
        if all(arg.op == "index" for arg in args):
            if op in ("add", "sub", "mul") and (form := combine(op, args[0].data, args[1].data)):
                return self.index(form)
            if op in ("lt", "le", "eq", "ne", "min", "max") and not any(arg.loops for arg in args):
                return self.literal(OPS[op].meaning(*(arg.constant for arg in args)))
        return self.make(op, OPS[op].gives, args)

    def select(self, condition: RaisedValue, chosen: RaisedValue, other: RaisedValue) -> RaisedValue:
        """A running maximum and a guarded sum are spelled so that they can be folds."""
        if condition.constant is not None or chosen is other:
            return other if condition.constant == 0 else chosen
        if condition.op == for_kind("lt", chosen.kind) and {*condition.args} == {chosen, other}:
            best = "max" if condition.args[0] is other else "min"
            return self.apply(f"py{best}" if chosen.kind == "float" else best, other, chosen)
        if other.op == "carried" and (gain := self.gain(chosen, other)) and gain[0] in ("add", "wadd", "fadd"):
            return self.apply(gain[0], other, self.select(condition, gain[1], self.literal(IDENTITIES[gain[0]])))
        return self.make(for_kind("select", chosen.kind), chosen.kind, (condition, chosen, other))

    def gain(self, update: RaisedValue, total: RaisedValue) -> tuple[str, RaisedValue] | None:
        """The operation and the value that `update` combines with `total`, if it does no more than that."""
        op, args = update.op, update.args
        if op == "started":
            op = args[1].data[0]
        elif op in ("sub", "fsub"):
            negative = self.apply("fneg", args[1]) if op == "fsub" else self.apply("mul", self.literal(-1), args[1])
            op, args = op.replace("sub", "add"), (args[0], negative)
        if op not in IDENTITIES:
            return None
        regroups = op.endswith(("add", "mul")) and not (self.ordered and update.kind == "float")
        for first, second in (args, args[::-1])[: 1 if op in ("pymin", "pymax") else 2]:
            if first is total:
                return op, second
            if regroups and total.carried <= first.carried and (inner := self.gain(first, total)) and inner[0] == op:
                return op, self.apply(op, inner[1], second)
        return None

    def folded(self, op: str, first: RaisedValue, loops: tuple[str, ...], term: RaisedValue) -> RaisedValue:
        """`first`, combined with `term` in each iteration of the loops."""
        if term.op == "fold" and term.data[0] == op:
            if self.ordered and op in ORDER_DEPENDENT and term in self._complete:
                raise NotRegular("--ordered-floats keeps a sum of sums apart")
            loops, term = (*loops, *term.data[1]), term.args[0]
        return self.started(first, self.make("fold", term.kind, [term], (op, loops)))

    def started(self, first: RaisedValue, fold: RaisedValue) -> RaisedValue:
        if first is self.literal(IDENTITIES[fold.data[0]]):
            self._complete.add(fold)
            return fold
        return self.make("started", fold.kind, (first, fold))

    def mapped(self, value: RaisedValue, change: Callable[[RaisedValue], RaisedValue | None]) -> RaisedValue:
        """The value, with each part for which `change` has another in its place."""
        done: dict[RaisedValue, RaisedValue] = {}

        def visit(part: RaisedValue) -> RaisedValue:
            if part not in done:
                if changed := change(part):
                    done[part] = changed
                elif part.op == "started":
                    done[part] = self.started(*map(visit, part.args))
                else:
                    done[part] = self.make(part.op, part.kind, map(visit, part.args), part.data)
            return done[part]

        return visit(value)

    def renamed(self, value: RaisedValue, loops: dict[str, Affine]) -> RaisedValue:
        def change(part: RaisedValue) -> RaisedValue | None:
            if part.op == "element":
                borders = tuple((index.substituted(loops), size) for index, size in part.data.borders)
                place = part.data._replace(address=part.data.address.substituted(loops), borders=borders)
                return self.make("element", part.kind, (self.renamed(arg, loops) for arg in part.args), place)
            return self.index(part.data.substituted(loops)) if part.op == "index" else None

        return self.mapped(value, change)
