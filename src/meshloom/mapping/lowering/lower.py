"""Lowers statements to a nest: branches become selects and guards, and variables become carries."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from meshloom.analysis import variables
from meshloom.ir import walk
from meshloom.ir.function import Apply, Assign, Check, Const, Expr, For, Function, If, Load, Stmt, Store, Var, While
from meshloom.ir.ops import Kind
from meshloom.ir.precision import Precision
from meshloom.mapping.lowering import nest
from meshloom.mapping.lowering.dependence import accesses
from meshloom.mapping.lowering.forwarding import Forwarded, after_stores, stores_last
from meshloom.mapping.lowering.linear import Forms
from meshloom.mapping.lowering.nest import Assertion, Item, Nest, NestLoop, NestValue, Put, upstream
from meshloom.mapping.lowering.order import pruned
from meshloom.mapping.lowering.reductions import Spread, new_carry, results
from meshloom.mapping.lowering.values import NestValues

Env = dict[str, NestValue]


def lower(function: Function, fixed: Mapping[str, int], spread: Spread | None = None) -> Nest:
    """The whole function. Without a `spread`, every carry stays as the source wrote it."""
    lowering = Lowering(function, fixed)
    return lowering.passage(0, len(function.body), lowering.parameters, spread)[0]


class Lowering:
    """Lowers a function a run of top-level statements at a time."""

    def __init__(self, function: Function, fixed: Mapping[str, int]) -> None:
        self.function, self.fixed = function, dict(fixed)
        self.values = NestValues(fixed)
        self.parameters = {each.name: self.values.argument(each.name, each.kind) for each in function.scalars}

    def passage(
        self, start: int, stop: int, env: Env, spread: Spread | None, forwarded: Forwarded = frozenset()
    ) -> tuple[Nest, Env]:
        """The nest of statements `start` to `stop`, and the variables as the following passage finds them.

        What only the nest can know passes on as an output, and what depends on arguments alone is computed again.
        """
        body, rest = self.function.body[start:stop], self.function.body[stop:]
        returned = variables.returned(self.function)
        live = variables.live_before(rest, set(returned))
        walker = _Walker(self, body, spread, len(walk.loops(self.function.body[:start])), forwarded)
        env = walker.block(body, dict(env), walker.true, live)
        kinds = {name: var.kind for name, var in variables.assigned(self.function.body).items()}
        outputs, after = {}, {}
        for name in sorted(live) if rest else returned:
            after[name] = value = walker.variable(env, name, kinds.get(name, "int"))
            if not rest:
                outputs[name] = value
            elif any(each.op in ("final", "load") for each in upstream([value])):
                outputs[f"{name}@{stop}"] = value
                after[name] = self.values.argument(f"{name}@{stop}", value.kind)
        return pruned(Nest(walker.items, outputs, self.fixed)), after


class _Walker:
    def __init__(
        self, lowering: Lowering, body: Iterable[Stmt], spread: Spread | None, first_loop: int, forwarded: Forwarded
    ) -> None:
        self.values, self.spread, self.forwarded = lowering.values, spread, forwarded
        self.floats = {array.name for array in lowering.function.arrays if array.precision.is_float}
        self.rounded = {
            each.name for each in lowering.function.arrays if each.precision is not Precision.Fp32
        } & self.floats
        self.written = variables.stored(body)
        unwritten = (each for each in lowering.function.arrays if each.name not in self.written)
        self.images = {each.name: each.shape for each in unwritten if lowering.function.is_fused}
        """The shapes of the arrays whose loads may pad them."""
        self.true, self.false = self.values.const(1), self.values.const(0)
        self.items: list[Item] = []
        self.scope: NestLoop | None = None
        self.number = first_loop
        self.versions: Counter[str] = Counter()
        self.loads: dict[tuple[object, ...], NestValue] = {}
        self.passed: dict[str, list[Put]] = {}
        """For each array that this loop forwards, its stores so far, which the loads go ahead of."""

    def variable(self, env: Env, name: str, kind: Kind) -> NestValue:
        return env.get(name) or self.values.const(0.0 if kind == "float" else 0)

    def expression(self, expression: Expr, env: Env) -> NestValue:
        match expression:
            case Const():
                return self.values.const(expression.value)
            case Var():
                return self.variable(env, expression.name, expression.kind)
            case Apply():
                args = tuple(self.expression(arg, env) for arg in expression.args)
                value = self.values.apply(expression.op, args, expression.span)
                match expression.args:
                    case [_, Load(array), Const()] if array in self.images:
                        return self.values.padded(value, self.images[array])
                return value
            case Load():
                return self._load(expression, tuple(self.expression(each, env) for each in expression.index))

    def _load(self, load: Load, index: tuple[NestValue, ...]) -> NestValue:
        kind: Kind = "float" if load.array in self.floats else "int"
        if load.array not in self.written:
            return self.values.node("load", index, kind, load.span, load.array)
        key = load.array, index, self.versions[load.array], self.scope
        if key not in self.loads:
            carries = frozenset().union(*(each.carries for each in index))
            self.loads[key] = NestValue("load", index, kind, load.span, self.scope, load.array, carries)
            self.items.append(self.loads[key])
        return after_stores(self.loads[key], self.passed.get(load.array, ()), self.values, load.span)

    def _store(self, store: Put) -> None:
        self.items.append(store)
        if store.array in self.passed:
            self.passed[store.array].append(replace(store))  # a branch may yet merge it with another
            return
        self.versions[store.array] += 1
        if store.guard.constant and store.array not in self.rounded:
            self.loads[store.array, store.index, self.versions[store.array], self.scope] = store.value

    def block(self, body: tuple[Stmt, ...], env: Env, path: NestValue, live: set[str]) -> Env:
        """Runs `body` where `path` is not 0. `live` are the variables that are read after it."""
        if path.constant == 0:
            self.number += len(walk.loops(body))
            return env
        for place, statement in enumerate(body):
            span = statement.span
            read = [self.expression(each, env) for each in walk.operands(statement)]
            match statement:
                case Assign():
                    env[statement.target.name] = read[0]
                case Store():
                    self._store(Put(statement.array, tuple(read[:-1]), read[-1], path, span, self.scope))
                case Check():
                    holds = self.values.select(path, read[0], self.true, span)
                    self.items += [] if holds.constant else [Assertion(holds, statement.message, span)]
                case If() | For() | While():
                    later = variables.live_before(body[place + 1 :], live) if walk.loops([statement]) else live
                    if isinstance(statement, If):
                        env = self._branch(statement, read[0], env, path, later)
                    else:
                        env |= self._loop(statement, read, env, path, later)
        return env

    def _branch(self, branch: If, condition: NestValue, env: Env, path: NestValue, live: set[str]) -> Env:
        select, span = self.values.select, branch.span
        taken, skipped = select(path, condition, self.false, span), select(condition, self.false, path, span)
        start = len(self.items)
        then = self.block(branch.then, dict(env), taken, live)
        middle = len(self.items)
        otherwise = self.block(branch.otherwise, dict(env), skipped, live)
        for first, second in _store_pairs(self.items[start:middle], self.items[middle:], self.values.forms):
            if first.guard is taken and second.guard is skipped:
                self.items.remove(first)
                second.value, second.guard = select(condition, first.value, second.value, span), path
        for name, var in variables.assigned([branch]).items():
            chosen, other = (self.variable(side, name, var.kind) for side in (then, otherwise))
            env[name] = select(condition, chosen, other, span)
        return env

    def _loop(self, source: For | While, read: list[NestValue], env: Env, path: NestValue, live: set[str]) -> Env:
        inner, span = dict(env), source.span
        if isinstance(source, For):
            loop = NestLoop(self.number, self.scope, path, span, tuple(read), source.step)
            carries = frozenset().union(*(bound.carries for bound in read))
            inner[source.var] = loop.index = NestValue("index", (), "int", span, loop, loop, carries)
        else:
            loop = NestLoop(self.number, self.scope, self.values.select(path, read[0], self.false, span), span)
            loop.index = NestValue("iteration", (), "int", span, loop)
        if loop.guard.constant == 0 or self.values.forms.values(loop) == range(0):
            self.number += len(walk.loops([source]))
            return {}
        live = live | variables.live_before(source.body, set())
        live |= variables.names([source.condition]) if isinstance(source, While) else set()
        lines = {each.target.name: each.span for each in walk.statements(source.body) if isinstance(each, Assign)}
        for name, var in variables.assigned(source.body).items():
            if name in live:
                inner[name] = new_carry(name, loop, self.variable(env, name, var.kind), lines[name]).value

        outside = self.items, self.scope
        self.items, self.scope, self.number = loop.body, loop, self.number + 1
        self.passed = {
            name: [] for number, name in self.forwarded if number == loop.number and name not in self.rounded
        }
        inner = self.block(source.body, inner, self.true, live)
        if isinstance(source, While):
            loop.again = self.expression(source.condition, inner)
        loop.body = _without_overwritten(stores_last(loop.body, self.passed, self.values))
        self.versions.update(self.passed.keys())
        (self.items, self.scope), self.passed = outside, {}
        self.items.append(loop)
        for carry in loop.carries:
            carry.next = inner[carry.variable]
        return results(loop, self.values, self.spread)


def _without_overwritten(body: list[Item]) -> list[Item]:
    """Without the stores to an element that is sure to be stored again before anything can load it."""
    kept, later = [], set[tuple[str, tuple[NestValue, ...]]]()
    for item in reversed(body):
        if isinstance(item, Put):
            if (item.array, item.index) in later and item.value.kind == "float":
                continue
            later |= {(item.array, item.index)} if item.guard.constant else set()
        elif not isinstance(item, Assertion):
            later = {each for each in later if isinstance(item, NestValue) and each[0] != item.detail}
        kept.append(item)
    return kept[::-1]


def _store_pairs(then: list[Item], otherwise: list[Item], forms: Forms) -> Iterator[tuple[Put, Put]]:
    """Stores to one element, each the last use of its array on its side of a branch. One store can do for both."""
    firsts, seconds = ({each.array: each for each in accesses(nest.walk(side), forms)} for side in (then, otherwise))
    for array, first in firsts.items():
        if (second := seconds.get(array)) and first.index == second.index:
            a, b = first.item, second.item
            if isinstance(a, Put) and isinstance(b, Put) and a in then and b in otherwise:
                yield a, b
