"""If-conversion, scalar expansion and loop distribution in one walk: each store becomes a write of a whole region."""

from itertools import combinations_with_replacement
from typing import NamedTuple

from meshloom.analysis.dependence import Subscripts, distance, meet
from meshloom.analysis.symbols import Symbols, TermDefinition
from meshloom.errors import Span
from meshloom.ir import walk
from meshloom.ir.affine import Affine, single
from meshloom.ir.function import Apply, Assign, Check, Const, Expr, For, Function, If, Load, Stmt, Store, Var
from meshloom.ir.layout import row_major
from meshloom.ir.ops import Kind
from meshloom.ir.walk import Body
from meshloom.transform.raising.values import ElementPlace, NotRegular, RaisedValue, RaisedValues, Version


class RegionWrite(NamedTuple):
    """Stores `value` at each point of the address's loops, over what `version` holds."""

    version: Version
    address: Affine
    value: RaisedValue
    span: Span


class _ArrayUse(NamedTuple):
    """An access. `total` is the place of the statement, if it is part of an accumulation."""

    array: str
    reference: Subscripts[str]
    stores: bool
    span: Span
    total: int | None = None


class NestReader:
    """Reads statements into `writes`. `sizes` has each loop's trip count, and `versions` each array's version."""

    def __init__(self, function: Function, values: RaisedValues, fixed: dict[str, int]) -> None:
        self.values, self.arrays = values, {array.name: array for array in function.arrays}
        self.versions = dict.fromkeys(self.arrays, 0)
        self.sizes: dict[str, int] = {}
        self.variables = {
            each.name: values.literal(fixed[each.name])
            if each.name in fixed
            else values.make("scalar", each.kind, data=each.name)
            for each in function.scalars
        }
        self._definitions: dict[str, TermDefinition] = {}
        self._symbols = Symbols(self._definitions.__getitem__)
        self._lost: dict[str, NotRegular] = {}

    def read(self, body: Body) -> list[RegionWrite]:
        self._writes: list[RegionWrite] = []
        for statement in body:
            self._loops, self._uses, self._guards = tuple[str, ...](), list[_ArrayUse](), 0
            self._pending: dict[str, tuple[ElementPlace, RaisedValue, Store]] | None = None
            self._block((statement,))
            self._check_dependences()
        return self._writes

    def variable(self, name: str) -> RaisedValue:
        if name not in self.variables:
            raise self._lost.get(name) or NotRegular(f"'{name}' is not assigned on every path")
        return self.variables[name]

    def _check_dependences(self) -> None:
        for a, b in combinations_with_replacement(dict.fromkeys(self._uses), 2):
            conflict = a.array == b.array and (a.stores or b.stores) and (a.total is None or a.total != b.total)
            if conflict and self._cross(a.reference, b.reference):
                raise NotRegular(f"an iteration depends on another through '{a.array}'", b.span)

    def _cross(self, a: Subscripts[str], b: Subscripts[str]) -> bool:
        """Whether two iterations may touch one element. Accesses that move differently must never meet."""
        common = [loop for loop in a.loops if loop in b.loops]
        if any(
            x.coefficient(loop) != y.coefficient(loop) for x, y in zip(a.axes, b.axes, strict=True) for loop in common
        ):
            return meet(a, b, self._symbols)
        return any(distance(*pair, self._symbols, level) for level in range(len(common)) for pair in ((a, b), (b, a)))

    def _block(self, body: Body) -> None:
        for statement in body:
            try:
                self._statement(statement)
            except NotRegular as reason:
                reason.span = reason.span if reason.span.line else statement.span
                raise

    def _statement(self, statement: Stmt) -> None:
        match statement:
            case Assign():
                self.variables[statement.target.name] = self._value(statement.value)
            case Store():
                first = len(self._uses)
                self._store(statement, self._value(statement.value), first)
            case If():
                self._branch(statement)
            case For() if self._pending is None:
                self._loop(statement)
            case Check():
                raise NotRegular("it checks a value at run time")
            case _:
                raise NotRegular("a loop depends on data")

    def _loop(self, loop: For) -> None:
        start, stop = (self._value(bound).constant for bound in (loop.start, loop.stop))
        if not isinstance(start, int) or not isinstance(stop, int):
            raise NotRegular("a loop's trip count is not a constant")
        size, name = -((start - stop) // loop.step), f"l{len(self.sizes):06}"
        if size <= 1:
            self.variables[loop.var] = self.values.literal(start)
            self._block(loop.body if size == 1 else ())
            return
        self.sizes[name], before = size, dict(self.variables)
        self._loops += (name,)
        self._definitions[name] = TermDefinition(len(self._loops), "index", (Affine(0), Affine(size)))
        assigns = {each.target.name: each for each in walk.statements(loop.body) if isinstance(each, Assign)}
        carried = {var: self.values.make("carried", at.target.kind, data=(name, var)) for var, at in assigns.items()}
        self.variables |= carried | {loop.var: self.values.index(single(name).times(loop.step).shifted(start))}
        self._block(loop.body)
        self._loops = self._loops[:-1]
        for var, total in carried.items():
            update = self.variables.pop(var, total)
            gain = self.values.gain(update, total)
            if gain and var in before and all(of != name for of, _ in gain[1].carried):
                self.variables[var] = self.values.folded(gain[0], before[var], (name,), gain[1])
            else:
                self._lost[var] = NotRegular(f"'{var}' is a recurrence that is no reduction", assigns[var].span)

    def _branch(self, branch: If) -> None:
        condition = self._value(branch.condition)
        if condition.constant is not None:
            self._block(branch.then if condition.constant else branch.otherwise)
            return
        variables, pending, sides = self.variables, self._pending, []
        self._guards += 1
        for body in (branch.then, branch.otherwise):
            self.variables, self._pending = dict(variables), dict(pending or {})
            self._block(body)
            sides.append((self.variables, self._pending))
        self._guards -= 1
        (then, stored), (otherwise, also) = sides
        self.variables = {
            var: self.values.select(condition, then[var], otherwise[var]) for var in then if var in otherwise
        }
        self._pending = pending
        merged = []
        for array, (place, _, store) in (stored | also).items():
            if stored.get(array, (place,))[0] != place:
                raise NotRegular(f"the sides of a branch store to different elements of '{array}'")
            values = (side[array][1] if array in side else self._element(place) for side in (stored, also))
            merged.append((place, self.values.select(condition, *values), store))
        for place, value, store in merged:
            self._put(place, value, store, len(self._uses))

    def _store(self, store: Store, value: RaisedValue, first: int) -> None:
        place, _ = self._place(store)
        if place.borders or place.lookup:
            raise NotRegular(f"a store to '{store.array}' has no affine index inside the array")
        self._put(place, value, store, first)

    def _put(self, place: ElementPlace, value: RaisedValue, store: Store, first: int) -> None:
        """The uses from number `first` on are this statement's own."""
        if self._pending is not None:
            self._pending[store.array] = place, value, store
            return
        for _, var in value.carried:
            raise NotRegular(f"'{var}' is a recurrence that is no reduction", store.span)
        if over := tuple(loop for loop in self._loops if not place.address.coefficient(loop)):
            old, total = self._element(place), self.values.make("carried", value.kind, data=("", store.array))
            own = [at for at in range(first, len(self._uses)) if self._uses[at].reference == self._uses[-1].reference]
            own = [at for at in own if self._uses[at].array == store.array]
            gain = self.values.gain(self.values.mapped(value, lambda part: total if part is old else None), total)
            if len(own) != 2 or not gain or gain[1].carried:
                raise NotRegular(f"an element of '{store.array}' is stored to many times, and is no reduction")
            value = self.values.folded(gain[0], old, over, gain[1])
            for at in own:
                self._uses[at] = self._uses[at]._replace(total=first)
            self._check_one_to_one(store, place.address)
        self._writes.append(RegionWrite(place.version, place.address, value, store.span))
        self.versions[store.array] += 1

    def _check_one_to_one(self, store: Store, address: Affine) -> None:
        reach = 0
        for loop, stride in sorted(address.terms, key=lambda term: abs(term[1])):
            if abs(stride) <= reach:
                raise NotRegular(f"two iterations add to one element of '{store.array}'")
            reach += abs(stride) * (self.sizes[loop] - 1)

    def _value(self, expression: Expr) -> RaisedValue:
        match expression:
            case Const():
                return self.values.literal(expression.value)
            case Var():
                return self.variable(expression.name)
            case Apply():
                guarded = expression.op in ("select", "fselect")
                first = self._value(expression.args[0])
                self._guards += guarded
                others = [self._value(arg) for arg in expression.args[1:]]
                self._guards -= guarded
                return self.values.apply(expression.op, first, *others)
        place, found = self._place(expression)
        if self._pending and expression.array in self._pending:
            return self._pending[expression.array][1]
        return self._element(place, *found)

    def _element(self, place: ElementPlace, *found: RaisedValue) -> RaisedValue:
        array = self.arrays[place.version[0]]
        kind: Kind = array.precision.kind
        if array.role == "local" and not place.version[1] and not place.borders:
            return self.values.literal(0.0 if kind == "float" else 0)
        return self.values.make("element", kind, found, place)

    def _place(self, access: Load | Store) -> tuple[ElementPlace, list[RaisedValue]]:
        """With a gather comes the value that indexes it. An index may leave its axis only under a condition."""
        shape, name = self.arrays[access.array].shape, access.array
        address, axes, borders, found, lookup = Affine[str](), [], [], [], None
        for size, stride, index in zip(shape, row_major(shape), map(self._value, access.index), strict=True):
            if index.op != "index":
                found.append(self._gathered(index, size, name))
                lookup, unknown = (stride, size), f"gathered{len(self._definitions)}"
                self._definitions[unknown] = TermDefinition(len(self._loops))
                axes.append(single(unknown))
                continue
            axes.append(index.data)
            address, (low, high) = address.plus(index.data, stride), self._symbols.interval(index.data)
            if low < 0 or high >= size:
                borders.append((index.data, size))
        along = [loop for index, _ in borders for loop in index.unknowns]
        if len(found) > 1 or (borders and (not self._guards or len(set(along)) < len(along))):
            raise NotRegular(f"an index of '{name}' is not affine, or may be out of range")
        place = ElementPlace((name, self.versions[name]), address, tuple(borders), lookup)
        if self._pending and name in self._pending and self._pending[name][0] != place:
            raise NotRegular(f"a branch stores to '{name}' and touches another element of it")
        self._uses.append(_ArrayUse(name, Subscripts(tuple(axes), self._loops), isinstance(access, Store), access.span))
        return place, found

    def _gathered(self, index: RaisedValue, size: int, array: str) -> RaisedValue:
        """The element that an index comes from. A lookup counts from the end by itself."""
        if index.op == "select":
            plain, apply, literal = index.args[2], self.values.apply, self.values.literal
            wrapped = apply("select", apply("lt", plain, literal(0)), apply("add", plain, literal(size)), plain)
            index = plain if index is wrapped else index
        if index.op != "element" or index.args:
            raise NotRegular(f"an index of '{array}' is neither affine nor an element of an array")
        return index
