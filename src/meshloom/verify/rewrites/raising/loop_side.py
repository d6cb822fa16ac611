"""Runs a function's loop nests on terms, a statement at a time over all its iterations.

That is the source's meaning only if no iteration sees what another stored, which is checked for each nest.
"""

from collections.abc import Hashable
from itertools import combinations_with_replacement
from math import prod
from typing import NamedTuple

from meshloom.ir import walk
from meshloom.ir.function import Apply, Assign, Const, Expr, For, Function, If, Load, Stmt, Store, Var
from meshloom.ir.ops import IDENTITIES
from meshloom.verify.findings import Undecided
from meshloom.verify.rewrites.raising.array_terms import ArrayTerm, is_number, parts
from meshloom.verify.rewrites.raising.contents import Contents, collides
from meshloom.verify.strides import extremes


class _LoopAccess(NamedTuple):
    """An access inside `loops`. Its address is None where it comes from data. `total` numbers an accumulation."""

    array: str
    address: ArrayTerm | None
    loops: tuple[int, ...]
    stores: bool
    total: int | None = None


class LoopSide:
    """`variables` holds the scalars that have a closed form. Loops are numbered as they are met."""

    def __init__(self, function: Function, contents: Contents, variables: dict[str, ArrayTerm]) -> None:
        self.contents, self.terms, self.variables = contents, contents.terms, variables
        self.shapes = {array.name: array.shape for array in function.arrays}
        self.sizes: dict[Hashable, int] = {}
        self.loops: tuple[int, ...] = ()
        self.touches: list[_LoopAccess] = []
        self.held: dict[tuple[str, ArrayTerm], tuple[ArrayTerm, ArrayTerm]] | None = None
        """Inside a branch, each element that it has stored to: the new value, and the one before."""

    def run(self, statement: Stmt) -> None:
        self.touches = []
        self._block((statement,))
        for a, b in combinations_with_replacement(dict.fromkeys(self.touches), 2):
            if a.array == b.array and (a.stores or b.stores) and self._meet(a, b):
                raise Undecided(f"iterations of the nest on line {statement.span.line} may meet in '{a.array}'")

    def _meet(self, a: _LoopAccess, b: _LoopAccess) -> bool:
        """Whether they touch one element in different iterations of the loops round both."""
        if a.total is not None and a.total == b.total:
            return False
        common = [loop for loop in a.loops if loop in b.loops and self.sizes[loop] > 1]
        if not common or a.address is None or b.address is None:
            return bool(common)
        ours, theirs = dict(a.address.data[1]), dict(b.address.data[1])
        same = [loop for loop in common if ours.get(loop, 0) == theirs.get(loop, 0)]
        steps = [(ours.get(loop, 0), 1 - self.sizes[loop], self.sizes[loop] - 1) for loop in same]
        others = [
            (sign * stride, 0, self.sizes[loop] - 1)
            for sign, strides in ((1, ours), (-1, theirs))
            for loop, stride in strides.items()
            if loop not in same
        ]
        anyhow = [(0, 0, 1)] if same != common else []
        return collides([*steps, *anyhow], others, b.address.data[0] - a.address.data[0])

    def _block(self, body: tuple[Stmt, ...]) -> None:
        for statement in body:
            match statement:
                case Assign():
                    self.variables[statement.target.name] = self._value(statement.value)
                case Store():
                    self._store(statement)
                case If():
                    self._branch(statement)
                case For() if self.held is None:
                    self._loop(statement)
                case _:
                    raise Undecided(f"line {statement.span.line} is no part of a structured operation")

    def _loop(self, loop: For) -> None:
        start, stop = self._value(loop.start), self._value(loop.stop)
        if not (is_number(start) and is_number(stop) and loop.step):
            raise Undecided(f"the loop on line {loop.span.line} has no fixed trip count")
        size, number = -((start.data[0] - stop.data[0]) // loop.step), len(self.sizes)
        if size < 1:
            return
        self.sizes[number] = size
        before, changed = dict(self.variables), walk.writes(loop.body) - self.shapes.keys() if size > 1 else set()
        carried = {name: self.terms.make("carried", data=(number, name)) for name in changed}
        self.variables |= carried | {loop.var: self.terms.linear(start.data[0], {number: loop.step * (size > 1)})}
        self.loops += (number,)
        self._block(loop.body)
        self.loops = self.loops[:-1]
        for name, total in carried.items():
            update = self.variables.pop(name, None)
            op, term = self._gain(update, total) if update else ("", None)
            if term and name in before and not parts(term) & {*carried.values()}:
                self.variables[name] = self.terms.started(op, before[name], self.terms.fold(op, number, size, term))

    def _gain(self, update: ArrayTerm, total: ArrayTerm) -> tuple[str, ArrayTerm | None]:
        """The operation and the term by which an update differs from `total`."""
        if update is total:
            return "add", self.terms.linear(0)
        if update.op == "started" and update.args[0] is total:
            return update.data, update.args[1]
        return update.op, self.terms.without(update, total)

    def _branch(self, branch: If) -> None:
        condition = self._value(branch.condition)
        if is_number(condition):
            self._block(branch.then if condition.data[0] else branch.otherwise)
            return
        variables, held, sides = self.variables, self.held, []
        for body in (branch.then, branch.otherwise):
            self.variables, self.held = dict(variables), dict(held or {})
            self._block(body)
            sides.append((self.variables, self.held))
        (then, then_held), (otherwise, otherwise_held) = sides
        kinds = {each.target.name: each.target.kind for each in walk.statements([branch]) if isinstance(each, Assign)}
        self.variables, self.held = {}, held
        for name in then.keys() & otherwise.keys():
            op = "fselect" if kinds.get(name) == "float" else "select"
            self.variables[name] = self.terms.apply(op, condition, then[name], otherwise[name])
        for (array, address), (_, old) in (then_held | otherwise_held).items():
            values = (side.get((array, address), (old,))[0] for side in (then_held, otherwise_held))
            chosen = self.terms.apply("fselect" if self.contents.is_float[array] else "select", condition, *values)
            self._put(array, address, chosen, len(self.touches))

    def _store(self, store: Store) -> None:
        first, states = len(self.touches), self.contents.states
        address, borders, lookups = self._place(store)
        if borders or lookups:
            raise Undecided(f"the store on line {store.span.line} has no affine address inside its array")
        state, sums = states[store.array], any(x not in address.free and self.sizes[x] > 1 for x in self.loops)
        if state.op == "zeros" and sums and self.held is None:
            # A running total that was read as 0 would vanish from its own update.
            states[store.array] = self.terms.make("given", data=(store.array, "so far"))
        value, total = self._value(store.value), self.contents.element(store.array, address)
        states[store.array] = state
        self._put(store.array, address, value, first, total)

    def _put(
        self, array: str, address: ArrayTerm, value: ArrayTerm, first: int, total: ArrayTerm | None = None
    ) -> None:
        """The accesses from number `first` on are this statement's own. In `value`, `total` is the element itself."""
        old = self.contents.element(array, address)
        if self.held is not None:
            self._alone(array, address)
            self.held[array, address] = value, old
            return
        if any(part.op == "carried" for part in parts(value)):
            raise Undecided(f"'{array}' is given a value that the iteration before made")
        store = _LoopAccess(array, address, self.loops, stores=True)
        if over := [loop for loop in self.loops if loop not in address.free and self.sizes[loop] > 1]:
            own = [at for at in range(first, len(self.touches)) if self.touches[at] == store._replace(stores=False)]
            update = self.terms.substituted(value, {total or old: self.terms.make("carried")})
            op, term = self._gain(update, self.terms.make("carried"))
            if len(own) != 1 or not term or op not in IDENTITIES or self.terms.make("carried") in parts(term):
                raise Undecided(f"an element of '{array}' is stored to many times, and is no sum")
            for loop in reversed(over):
                term = self.terms.fold(op, loop, self.sizes[loop], term)
            value, store = self.terms.started(op, old, term), store._replace(total=first)
            self.touches[own[0]] = store._replace(stores=False)
        self.touches.append(store)
        self.contents.write(array, address, self.sizes, value)

    def _alone(self, array: str, address: ArrayTerm | None) -> None:
        if any(name == array and other is not address for name, other in self.held or ()):
            raise Undecided(f"a branch stores to '{array}' and touches another element of it")

    def _value(self, expression: Expr) -> ArrayTerm:
        match expression:
            case Const():
                return self.terms.literal(expression.value)
            case Var() if expression.name in self.variables:
                return self.variables[expression.name]
            case Apply():
                return self.terms.apply(expression.op, *map(self._value, expression.args))
            case Load():
                address, borders, lookups = self._place(expression)
                known = None if lookups or borders else address
                self._alone(expression.array, known)
                self.touches.append(_LoopAccess(expression.array, known, self.loops, stores=False))
                if self.held and (expression.array, address) in self.held:
                    return self.held[expression.array, address][0]
                return self.contents.element(expression.array, address, borders, lookups)
        raise Undecided("a variable is read where it has no closed form")

    def _place(self, access: Load | Store) -> tuple[ArrayTerm, list[ArrayTerm], list[ArrayTerm]]:
        """A flat address, the axes along which it may leave the array, and those that data moves it along."""
        shape, steps, borders, lookups = self.shapes[access.array], [], list[ArrayTerm](), []
        for axis, (size, index) in enumerate(zip(shape, map(self._value, access.index), strict=True)):
            stride = prod(shape[axis + 1 :])
            if index.op != "linear":
                lookups.append(self.terms.make("lookup", [self._unwrapped(index, size)], (stride, size)))
                continue
            steps.append((index, stride))
            least, most = extremes(index.data[0], ((self.sizes[loop], step) for loop, step in index.data[1]))
            if least < 0 or most >= size:
                borders.append(self.terms.make("border", [index], (len(borders), size)))
        return self.terms.weighted(*steps), borders, lookups

    def _unwrapped(self, index: ArrayTerm, size: int) -> ArrayTerm:
        """An index that counts from the end if it is negative, as a lookup does by itself."""
        if index.op != "select":
            return index
        plain, terms = index.args[2], self.terms
        negative = terms.apply("lt", plain, terms.linear(0))
        wrapped = terms.apply("select", negative, terms.apply("add", plain, terms.linear(size)), plain)
        return plain if index is wrapped else index
