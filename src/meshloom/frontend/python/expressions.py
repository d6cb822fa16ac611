"""Lowers the expressions of one inlined Python function."""

import ast
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from meshloom.errors import BadInput, Span, suggest
from meshloom.frontend.core.build import Builder
from meshloom.frontend.core.values import NOTHING, Number, Symbol, Value, View, describe, literal, typed
from meshloom.frontend.python.library import Call, Turn, array, number
from meshloom.frontend.python.modules import Constant, Data, Helper, Library, not_run
from meshloom.frontend.python.numbers import CONSTANTS, Numbers

MAX_TABLE = 4096  # elements of an array that a live function closes over

_SYMBOLS = {ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="}
_ADVICE = {
    ast.Slice: "this slice is out of reach; loop over its indexes",
    ast.GeneratorExp: "a generator is read only as the argument of sum, min, max, any or all; write a loop",
    ast.Lambda: "a lambda is out of reach; write a function with def",
    ast.NamedExpr: "':=' is out of reach; assign on a line of its own",
    ast.Starred: "'*' unpacking is out of reach; name each item",
    ast.Dict: "a dict is out of reach; use an array",
    ast.Set: "a set is out of reach; use an array",
}

Inline = Callable[[Helper, list[Value], dict[str, Value], Span, bool], Value]


class Expressions:
    """`locals` are the names that the function assigns, and `outer` caches those that it does not."""

    def __init__(
        self, builder: Builder, helper: Helper, locals: set[str], outer: dict[object, Value | None], inline: Inline
    ) -> None:
        self.builder, self.helper, self.locals, self.outer, self.inline = builder, helper, locals, outer, inline
        self.code, self.arrays, self.names = builder.code, builder.arrays, builder.names
        self.span = helper.span

    def number(self, node: ast.expr) -> Number:
        return number(self.value(node), self.span(node))

    def values(self, nodes: Sequence[ast.expr], span: Span) -> list[Value]:
        return self.code.in_order((partial(self.value, node) for node in nodes), span)

    def condition(self, node: ast.expr) -> Number:
        span = self.span(node)
        match node:
            case ast.BoolOp(op, [first, *others]):
                test = self.condition(first)
                for other in others:
                    join = self.code.both if isinstance(op, ast.And) else self.code.either
                    test = join(test, partial(self.condition, other), span)
                return test
            case ast.UnaryOp(ast.Not(), operand):
                return self.code.negation(self.condition(operand), span)
        value = self.value(node)
        if isinstance(value, View) and not value.storage.dtype:
            value = self.arrays.length(value, span)
        return literal(False) if value == NOTHING else self.code.truth(number(value, span), span)

    def value(self, node: ast.expr) -> Value:
        span, code = self.span(node), self.code
        match node:
            case ast.Constant(value):
                return self._data(value, span)
            case ast.Name(name):
                return self._name(name, span)
            case ast.BinOp():
                return self._binary(node, span)
            case ast.UnaryOp(ast.Not()):
                return self.condition(node)
            case ast.UnaryOp(op, operand):
                return Numbers(code, span).unary(op, self.number(operand))
            case ast.BoolOp(op, operands):
                return self._operand(isinstance(op, ast.And), operands, span)
            case ast.Compare(left, ops, rights):
                return self._comparison(self.value(left), ops, rights, span)
            case ast.IfExp(test, then, otherwise):
                return code.choose(
                    self.condition(test), lambda: self.number(then), lambda: self.number(otherwise), span
                )
            case ast.Subscript(owner, ast.Slice(lower, upper, step)):
                nothing = ast.copy_location(ast.Constant(None), node)
                base, *ends = self.values([owner, lower or nothing, upper or nothing, step or nothing], span)
                return Call(self.builder, span).window(array(base, span), *ends)
            case ast.Subscript():
                base, index = self.element(node)
                return (
                    self._tuple_item(base, index, span)
                    if isinstance(base, tuple)
                    else self.arrays.item(base, index, span)
                )
            case ast.Attribute(owner, name):
                return self._attribute(self.value(owner), name, span)
            case ast.Call():
                return self.call(node, wanted=True)
            case ast.Tuple(items):
                return tuple(self.values(items, span))
            case ast.List(items):
                return self.arrays.listed(self.values(items, span), span)
            case ast.ListComp(item, clauses):
                made = self.arrays.listed([], span)
                self._comprehension(item, clauses, lambda value: self.arrays.push(made, value, span))
                return made
        raise BadInput(_ADVICE.get(type(node), "this kind of expression is out of reach; use numbers and arrays"), span)

    # Names.

    def _name(self, name: str, span: Span) -> Value:
        if binding := self.names.find(name):
            return self.names.read(name, binding, span)
        if name in self.locals:
            self.names.hoist(name)
            raise BadInput(f"'{name}' is read before it has a value", span)
        meaning = self.helper.outside(name, span)
        if meaning is None:
            known = {name for scope in self.names.frames[-1].scopes for name in scope}
            raise BadInput(f"unknown name '{name}'; {suggest(name, sorted(known | self.locals))}", span)
        if isinstance(meaning, Library):
            return library(meaning.name)
        if isinstance(meaning, Helper):
            return Symbol(name, meaning)
        if id(meaning) not in self.outer:
            self.outer[id(meaning)] = None
            given = meaning.value if isinstance(meaning, Constant) else meaning
            self.outer[id(meaning)] = self.constant(given, name, span)
        if (value := self.outer[id(meaning)]) is None:
            raise BadInput(f"'{name}' is defined in terms of itself", span)
        for part, line in meaning.writes.items() if isinstance(meaning, Constant) else ():
            if _can_change(value, part.depth, part.needs_list):
                raise not_run(name, line, span)
        return value

    def constant(self, meaning: Data | ast.expr, name: str, span: Span) -> Value:
        """A value from outside any call. It is worked out once, before the kernel starts, and is read-only."""
        outside = Expressions(self.builder, self.helper, set(), self.outer, self.inline)
        hint, self.arrays.hint = self.arrays.hint, name
        with self.names.outside_calls(span):
            value = outside._data(meaning.value, span) if isinstance(meaning, Data) else outside.value(meaning)
            value = self.code.pinned(value, span)
        self.arrays.hint = hint
        for item in value if isinstance(value, tuple) else [value]:
            if isinstance(item, View):
                item.storage.role = "constant"
        return value

    def _data(self, value: object, span: Span) -> Value:
        if isinstance(value, np.integer | np.floating | np.bool_):
            return typed(literal(value.item()), value.dtype.name)
        if isinstance(value, int | float):
            return literal(value)
        if value is None or isinstance(value, str):
            return NOTHING if value is None else Symbol("str", value)
        if isinstance(value, tuple):
            return tuple(self._data(item, span) for item in value)
        if isinstance(value, list | np.ndarray):
            return self._table(value, span)
        raise BadInput(f"a {type(value).__name__} is out of reach; use numbers and arrays", span)

    def _table(self, value: object, span: Span) -> Value:
        try:
            table = np.asarray(value)
        except ValueError:
            raise BadInput("the rows of this array differ in length", span) from None
        if table.dtype.kind not in "biuf" or table.size > MAX_TABLE:
            raise BadInput(f"an array from outside holds up to {MAX_TABLE} numbers; pass this one as an argument", span)
        return self.arrays.table(table, span) if table.ndim else literal(table.item())

    def _attribute(self, owner: Value, name: str, span: Span) -> Value:
        if isinstance(owner, View):
            return Call(self.builder, span).attribute(owner, name)
        if isinstance(owner, Symbol) and isinstance(owner.target, dict) and name in owner.target:
            return literal(owner.target[name])
        if isinstance(owner, Symbol) and owner.target is None and owner != NOTHING:
            return library(f"{owner.name}.{name}")
        raise BadInput(f"{describe(owner)} has no .{name} in a kernel", span)

    # Operators.

    def _binary(self, node: ast.BinOp, span: Span) -> Value:
        if isinstance(node.op, ast.Mult):
            for items, times in ((node.left, node.right), (node.right, node.left)):
                if isinstance(items, ast.List):
                    values = self.values(items.elts, span)
                    if not all(isinstance(value, Number) for value in values):
                        raise BadInput("these rows would all be one list; use np.zeros((rows, columns))", span)
                    return self.arrays.repeated(values, Call(self.builder, span).integer(self.value(times)), span)
        # A long sum leans left, so it is walked with a loop.
        chain: list[ast.BinOp] = [node]
        while isinstance(inner := chain[-1].left, ast.BinOp) and not isinstance(inner.op, ast.Mult):
            chain.append(inner)
        total = self.number(chain[-1].left)
        for link in reversed(chain):
            total = self.combined(total, link.op, link.right, self.span(link))
        return total

    def combined(self, left: Value, op: ast.operator, right: ast.expr, span: Span) -> Number:
        a, b = self.code.in_order((lambda: left, lambda: self.value(right)), span)
        return Numbers(self.code, span).binary(op, number(a, span), number(b, self.span(right)))

    def _operand(self, is_and: bool, operands: list[ast.expr], span: Span) -> Number:
        """`and` and `or` give one of their operands."""
        code, first = self.code, self.number(operands[0])
        if len(operands) == 1:
            return first
        rest = partial(self._operand, is_and, operands[1:], span)
        if first.type == "bool":
            return (code.both if is_and else code.either)(first, rest, span)
        kept = code.reusable(first, span)
        then, otherwise = (rest, lambda: kept) if is_and else (lambda: kept, rest)
        return code.choose(code.truth(kept, span), then, otherwise, span)

    def _comparison(self, first: Value, ops: list[ast.cmpop], rights: list[ast.expr], span: Span) -> Number:
        code = self.code
        left, right = code.in_order((lambda: first, lambda: self.value(rights[0])), span)
        if len(ops) > 1:
            right = code.pinned(right, span)
        if isinstance(ops[0], ast.Eq | ast.NotEq) and isinstance(left, tuple) and isinstance(right, tuple):
            test = literal(len(left) == len(right))
            for a, b in zip(left, right, strict=False):
                test = code.both(test, partial(code.compare, "==", number(a, span), number(b, span), span), span)
            test = test if isinstance(ops[0], ast.Eq) else code.negation(test, span)
        elif symbol := _SYMBOLS.get(type(ops[0])):
            test = code.compare(symbol, number(left, span), number(right, span), span)
        elif isinstance(ops[0], ast.Is | ast.IsNot) and NOTHING in (left, right):
            test = literal((left == right) == isinstance(ops[0], ast.Is))
        elif isinstance(ops[0], ast.In | ast.NotIn) and isinstance(right, tuple):
            test, sought = literal(False), code.reusable(number(left, span), span)
            for item in right:
                test = code.either(test, partial(code.compare, "==", sought, number(item, span), span), span)
            test = test if isinstance(ops[0], ast.In) else code.negation(test, span)
        elif isinstance(ops[0], ast.In | ast.NotIn):
            test = Call(self.builder, span).contains(right, number(left, span))
            test = test if isinstance(ops[0], ast.In) else code.negation(test, span)
        else:
            raise BadInput("this comparison is out of reach; compare numbers with ==, < and the like", span)
        if len(ops) == 1:
            return test
        return code.both(test, lambda: self._comparison(right, ops[1:], rights[1:], span), span)

    # Indexes, calls and comprehensions.

    def element(self, node: ast.Subscript) -> tuple[View | tuple[Value, ...], Number]:
        """What the last index of `a[i, j]` applies to, and that index."""
        span = self.span(node)
        base, index = self.values([node.value, node.slice], span)
        indexes = [number(at, span) for at in (index if isinstance(index, tuple) else [index])]
        if isinstance(base, tuple) and len(indexes) == 1:
            return base, indexes[0]
        view = array(base, span)
        if not 0 < len(indexes) <= len(view.shape):
            raise BadInput(f"{len(indexes)} indexes are given for an array of {len(view.shape)} axes", span)
        for at in indexes[:-1]:
            view = array(self.arrays.item(view, at, span), span)
        return view, indexes[-1]

    def _tuple_item(self, items: tuple[Value, ...], index: Number, span: Span) -> Value:
        if not isinstance(index.constant, int):
            return self.arrays.item(self.arrays.listed(items, span), index, span)
        if not -len(items) <= index.constant < len(items):
            raise BadInput(f"index {index.constant} is out of range: the tuple has {len(items)} items", span)
        return items[index.constant]

    def call(self, node: ast.Call, wanted: bool) -> Value:
        span = self.span(node)
        receiver: list[Value] = []
        if isinstance(node.func, ast.Attribute):
            owner = self.value(node.func.value)
            receiver = [owner] if isinstance(owner, View) else []
            callee = Symbol(f".{node.func.attr}") if receiver else self._attribute(owner, node.func.attr, span)
        else:
            callee = self.value(node.func)
        if not isinstance(callee, Symbol):
            raise BadInput(f"{describe(callee)} cannot be called", span)
        if callee == Symbol("print"):
            raise BadInput("a design cannot print; return the value", span)
        if any(keyword.arg is None for keyword in node.keywords):
            raise BadInput("'**' unpacking is out of reach; name each argument", span)
        lazy = node.args[0] if len(node.args) == 1 and callee.target is None else None
        if lazy and callee.name in ("any", "all") and not node.keywords:
            return self._quantified(lazy, callee.name == "any", span)
        if isinstance(lazy, ast.GeneratorExp) and callee.name in ("sum", "min", "max"):
            args: list[Value] = [Symbol("generator", partial(self._comprehension, lazy.elt, lazy.generators))]
            args += self.values([keyword.value for keyword in node.keywords], span)
        else:
            args = self.values([*node.args, *(keyword.value for keyword in node.keywords)], span)
        keywords = {
            str(keyword.arg): value for keyword, value in zip(node.keywords, args[len(node.args) :], strict=True)
        }
        args = receiver + args[: len(node.args)]
        if isinstance(callee.target, Helper):
            return self.inline(callee.target, args, keywords, span, wanted)
        return Call(self.builder, span)(callee.name, args, keywords)

    def _quantified(self, items: ast.expr, is_any: bool, span: Span) -> Value:
        """`any` and `all` evaluate no item after the one that settles them."""
        code, settled = self.code, self.names.binding("settled", literal(False), span)

        def turn(item: Callable[[], Value]) -> None:
            def test() -> None:
                truth = code.truth(number(item(), span), span)
                self.names.assign("settled", settled, truth if is_any else code.negation(truth, span), span)

            code.branch(number(settled.value, span), lambda: None, test, span)

        if isinstance(items, ast.GeneratorExp):
            self._clauses(items.generators, lambda: turn(partial(self.value, items.elt)))
        else:
            Call(self.builder, span).loop(self.value(items), "k", lambda item: turn(lambda: item))
        return settled.value if is_any else code.negation(number(settled.value, span), span)

    def _comprehension(self, item: ast.expr, clauses: list[ast.comprehension], take: Turn) -> None:
        self._clauses(clauses, lambda: take(self.value(item)))

    def _clauses(self, clauses: list[ast.comprehension], innermost: Callable[[], None]) -> None:
        if not clauses:
            innermost()
            return
        clause, span = clauses[0], self.span(clauses[0].iter)

        def turn(value: Value) -> None:
            with self.names.scope():
                self.unpack(
                    clause.target, value, lambda name, value: self.names.declare(name.id, value, self.span(name))
                )
                test = (
                    self.condition(ast.copy_location(ast.BoolOp(ast.And(), clause.ifs), clause.iter))
                    if clause.ifs
                    else None
                )
                rest = partial(self._clauses, clauses[1:], innermost)
                self.code.branch(test or literal(True), rest, lambda: None, span)

        Call(self.builder, span).loop(self.value(clause.iter), "k", turn)

    def unpack(self, target: ast.expr, value: Value, assign: Callable[[ast.Name, Value], None]) -> None:
        """Gives `value` to a name, an element or a tuple of them."""
        span = self.span(target)
        if isinstance(target, ast.Name):
            assign(target, value)
        elif isinstance(target, ast.Subscript):
            value, place = self.code.in_order((lambda: value, lambda: self.element(target)), span)
            assert isinstance(place, tuple)
            self.arrays.store(array(place[0], span), number(place[1], span), value, span)
        elif isinstance(target, ast.Tuple | ast.List):
            if isinstance(value, View) and not value.grows and value.shape[0] == len(target.elts):
                value = tuple(self.arrays.item(value, literal(at), span) for at in range(len(target.elts)))
            items = self.code.pinned(value, span)
            if not isinstance(items, tuple) or len(items) != len(target.elts):
                raise BadInput(f"{describe(value)} does not unpack into {len(target.elts)} names here", span)
            for part, item in zip(target.elts, items, strict=True):
                self.unpack(part, item, assign)
        else:
            raise BadInput("only a name or an array's element can be assigned", span)


def _can_change(value: Value, depth: int, needs_list: bool) -> bool:
    """Whether a list or an array lies `depth` indexes into the value, or further."""
    if isinstance(value, tuple):
        return any(_can_change(item, max(depth - 1, 0), needs_list and depth > 1) for item in value)
    return isinstance(value, View) and depth < len(value.shape) and not (needs_list and value.storage.dtype)


def library(name: str) -> Value:
    module, _, last = name.partition(".")
    if name == "sys.maxsize":
        return literal(2**63 - 1)
    return literal(CONSTANTS[last]) if module in ("math", "numpy") and last in CONSTANTS else Symbol(name)
