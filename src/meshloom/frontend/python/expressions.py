"""Lowers the expressions of one inlined Python function."""

import ast
from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

from meshloom.errors import BadInput, Span, suggest
from meshloom.frontend.core.build import Builder
from meshloom.frontend.core.values import (
    NOTHING,
    ArrayView,
    Complex,
    Dictionary,
    NdArray,
    NeedsConstant,
    Number,
    Storage,
    Symbol,
    Value,
    describe,
    is_ndarray,
    literal,
    number,
    storages,
    unset,
)
from meshloom.frontend.python import calls, complex_numbers, constants, dictionaries, operators
from meshloom.frontend.python.library import LibraryCall
from meshloom.frontend.python.modules import Constant, Data, Enclosed, GlobalMeaning, Helper, Library, not_run
from meshloom.frontend.python.numpy_calls import creation, shapes

NOT_ASSIGNABLE = "only a name or a part of an array can be assigned"
_ADVICE = {
    ast.NamedExpr: "':=' is out of reach; assign on a line of its own",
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
        self.unpicked: set[ast.Subscript] = set()  # masked operands that stand for their whole arrays

    def site(self, span: Span) -> LibraryCall:
        """What works on values at that place."""
        return LibraryCall(self.builder, span)

    def number(self, node: ast.expr) -> Number:
        return number(self.value(node), self.span(node))

    def values(
        self, nodes: Sequence[ast.expr], span: Span, as_tuples: bool = False, hints: Sequence[str] = ()
    ) -> list[Value]:
        """With what `*` unpacks in place. `hints` name the arrays that each one makes."""
        read = self.sequence if as_tuples else self.value

        def items(node: ast.expr) -> Value:
            self.arrays.hint = hints[nodes.index(node)] if hints else self.arrays.hint
            return self.site(span).items(self.sequence(node.value)) if isinstance(node, ast.Starred) else (read(node),)

        groups = self.code.in_order((partial(items, node) for node in nodes), span)
        return [item for group in groups if isinstance(group, tuple) for item in group]

    def sequence(self, node: ast.expr) -> Value:
        """A value that is only read, so that a tuple can stand for a list that is written out."""
        if isinstance(node, ast.List | ast.Tuple):
            return tuple(self.values(node.elts, self.span(node), as_tuples=True))
        return self.value(node)

    def iterable(self, node: ast.expr) -> Value:
        value = self.sequence(node)
        return dictionaries.keys(self.site(self.span(node)), value) if isinstance(value, Dictionary) else value

    def listed(self, node: ast.List, may_be_tuple: bool = False) -> Value:
        """A list of arrays or of tuples that never grows is kept as a tuple, which shares its items."""
        span, items = self.span(node), self.values(node.elts, self.span(node))
        if may_be_tuple and any(
            isinstance(item, tuple | Symbol | Complex | Dictionary) or is_ndarray(item) for item in items
        ):
            return tuple(items)
        at = self.site(span)
        made = self.arrays.listed([at.as_view(item) if isinstance(item, NdArray) else item for item in items], span)
        if arrays := tuple(item for item in items if is_ndarray(item)):
            at.note_kept(made, arrays)
        return made

    def condition(self, node: ast.expr) -> Number:
        span, code = self.span(node), self.code
        match node:
            case ast.BoolOp(op, [first, *others]):
                test = self.condition(first)
                for other in others:
                    join = code.both if isinstance(op, ast.And) else code.either
                    test = join(test, partial(self.condition, other), span)
                return test
            case ast.UnaryOp(ast.Not(), operand):
                return code.negation(self.condition(operand), span)
        return self._truth(self.value(node), span)

    def _truth(self, value: Value, span: Span) -> Number:
        at = self.site(span)
        if is_ndarray(value):
            if at.extents.product(at.shape_of(value)) != literal(1).expr:
                raise BadInput("an array has no one truth value; write .any() or .all()", span)
            value = creation.item(at, value)
        elif isinstance(value, ArrayView | tuple):
            value = at.len(value)
        test = literal(False) if value == NOTHING else self.code.truth(number(value, span), span)
        fixed = self.code.known(test) if self.helper.call else self.code.constant(test)
        return test if fixed is None else literal(bool(fixed))

    def value(self, node: ast.expr) -> Value:
        span = self.span(node)
        match node:
            case ast.Constant(value):
                return constants.of_data(self.site(span), value)
            case ast.Name(name):
                return self._name(name, span)
            case ast.BinOp():
                return self._binary(node, span)
            case ast.UnaryOp(ast.Not()):
                return self.condition(node)
            case ast.UnaryOp(op, operand):
                return operators.unary(self.site(span), op, self.value(operand))
            case ast.BoolOp(op, operands):
                return self._operand(isinstance(op, ast.And), operands, span)
            case ast.Compare(left, ops, rights):
                return self._comparison(self.value(left), ops, rights, span)
            case ast.IfExp(test, then, otherwise):
                return self._either(
                    self.condition(test), partial(self.value, then), partial(self.value, otherwise), span
                )
            case ast.Slice(lower, upper, step):
                nothing = ast.copy_location(ast.Constant(None), node)
                ends = self.values([lower or nothing, upper or nothing, step or nothing], span)
                return self.site(span).slice(*ends)
            case ast.Subscript(owner) if node in self.unpicked:
                return self.value(owner)
            case ast.Subscript(owner, index):
                base, picked = self.values([owner, index], span)
                return self._item(base, picked, span)
            case ast.Attribute(owner, name):
                return self.attribute(self.value(owner), name, span)
            case ast.Call():
                return calls.call(self, node, wanted=True)
            case ast.Tuple(items):
                return tuple(self.values(items, span))
            case ast.List():
                return self.listed(node, may_be_tuple=True)
            case ast.ListComp() | ast.GeneratorExp():
                return calls.comprehension(self, node)
            case ast.Dict(keys, items) if None not in keys:
                given = self.values([node for pair in zip(keys, items, strict=True) for node in pair if node], span)
                return dictionaries.made(self.site(span), zip(given[::2], given[1::2], strict=True))
            case ast.DictComp():
                return calls.dict_comprehension(self, node)
            case ast.Lambda(args, body):
                returning = ast.copy_location(ast.Return(body), body)
                return self.closure(ast.copy_location(ast.FunctionDef("lambda", args, [returning], [], None), node))
        raise BadInput(_ADVICE.get(type(node), "this kind of expression is out of reach; use numbers and arrays"), span)

    # Names.

    def _name(self, name: str, span: Span) -> Value:
        if binding := self.names.find(name):
            return self.names.read(name, binding, span)
        if name in self.locals:
            self.names.hoist(name)
            raise BadInput(unset(name), span)
        meaning = self.helper.outside(name, span)
        if meaning is None:
            known = {name for scope in self.names.frames[-1].scopes for name in scope}
            raise BadInput(f"unknown name '{name}'; {suggest(name, sorted(known | self.locals))}", span)
        if isinstance(meaning, Enclosed):
            return meaning.value
        if isinstance(meaning, Library):
            return constants.of_library(meaning.name)
        if isinstance(meaning, Helper):
            return Symbol(name, meaning)
        if id(meaning) not in self.outer:
            self.outer[id(meaning)] = None
            given = meaning.value if isinstance(meaning, Constant) else meaning
            self.outer[id(meaning)] = self.constant(given, name, span)
        if (value := self.outer[id(meaning)]) is None:
            raise BadInput(f"'{name}' is defined in terms of itself", span)
        for part, line in meaning.writes.items() if isinstance(meaning, Constant) else ():
            if constants.can_change(value, part.depth, part.needs_list):
                raise not_run(name, line, span)
        return value

    def closure(self, node: ast.FunctionDef) -> Value:
        """A nested function, which sees this one's names as they are when it is called."""
        frame, defaults = self.names.frames[-1], [*node.args.defaults, *filter(None, node.args.kw_defaults)]
        given = {ast.unparse(each): self.code.pinned(self.value(each), self.span(each)) for each in defaults}

        def outside(name: str, span: Span) -> GlobalMeaning | None:
            if binding := self.names.find(name, frame):
                return Enclosed(self.names.read(name, binding, span))
            if name in self.locals:
                raise BadInput(unset(name), span)
            return self.helper.outside(name, span)

        return Symbol(node.name, Helper(node, self.helper.file, outside, self.helper.call, given))

    def constant(self, meaning: Data | ast.expr, name: str, span: Span) -> Value:
        """A value from outside any call. It is worked out once, before the kernel starts, and is read-only."""
        outside = Expressions(self.builder, self.helper, set(), self.outer, self.inline)
        at = self.site(span)
        hint, self.arrays.hint = self.arrays.hint, name
        with self.names.outside_calls(span):
            value = constants.of_data(at, meaning.value) if isinstance(meaning, Data) else outside.value(meaning)
            value = constants.read_only(at, self.code.pinned(value, span))
        self.arrays.hint = hint
        return value

    def attribute(self, owner: Value, name: str, span: Span) -> Value:
        if isinstance(owner, ArrayView | NdArray | Number):
            return shapes.attribute(self.site(span), owner, name)
        match owner:
            case Complex():
                of_real = partial(self.attribute, name=name, span=span)
                return complex_numbers.attribute(self.site(span), owner, name, of_real)
            case Symbol("limits", dict(limits)) if name in limits:
                return literal(limits[name])
            case Symbol("slice", tuple(ends)) if name in ("start", "stop", "step"):
                return cast(Value, ends[("start", "stop", "step").index(name)])
            case Symbol("dtype", str()) if name == "type":
                return owner
            case Symbol(module, None) if owner != NOTHING:
                return constants.of_library(f"{module}.{name}")
        raise BadInput(f"{describe(owner)} has no .{name} in a kernel", span)

    # Operators.

    def _binary(self, node: ast.BinOp, span: Span) -> Value:
        if isinstance(node.op, ast.Mult):
            for items, other in ((node.left, node.right), (node.right, node.left)):
                if isinstance(items, ast.List):
                    return self._repeated(self.values(items.elts, span), self.value(other), span)
        # A long sum leans left, so it is walked with a loop.
        chain: list[ast.BinOp] = [node]
        while isinstance(inner := chain[-1].left, ast.BinOp) and not isinstance(inner.op, ast.Mult):
            chain.append(inner)
        total = self.value(chain[-1].left)
        for link in reversed(chain):
            total = self.combined(total, link.op, link.right, self.span(link))
        return total

    def _repeated(self, items: list[Value], times: Value, span: Span) -> Value:
        at = self.site(span)
        if is_ndarray(times):
            return operators.binary(at, ast.Mult(), tuple(items), times)
        if not all(isinstance(item, Number) for item in items):
            raise BadInput("these rows would all be one list; use np.zeros((rows, columns))", span)
        return self.arrays.repeated(items, at.integer(times), span)

    def combined(self, left: Value, op: ast.operator, right: ast.expr, span: Span) -> Value:
        a, b = self.code.in_order((lambda: left, lambda: self.value(right)), span)
        if isinstance(op, ast.Pow) and complex_numbers.holds_complex((a, b)):
            return calls.apply(self, Symbol("numpy.power"), [a, b], {}, span)
        return operators.binary(self.site(span), op, a, b)

    def _either(self, test: Number, then: Callable[[], Value], otherwise: Callable[[], Value], span: Span) -> Value:
        """Evaluates only the side that `test` picks."""
        if test.constant is not None:
            return then() if test.constant else otherwise()
        code, sides = self.code, []
        for make in (then, otherwise):
            with code.writing([]) as statements:
                sides.append((statements, make()))

        def side(k: int) -> Value:
            code.block += sides[k][0]
            return sides[k][1]

        (_, one), (_, other) = sides
        if isinstance(one, Number) and isinstance(other, Number):
            return code.choose(test, lambda: number(side(0), span), lambda: number(side(1), span), span)
        if (taken := code.known(test)) is not None:
            return side(1 - taken)
        at = self.site(span)
        kinds = [(each.shape, each.dtype) for value in (one, other) if is_ndarray(value) for each in [at.of(value)]]
        if len(kinds) < 2 or kinds[0] != kinds[1]:
            raise NeedsConstant("the two sides must be numbers, or arrays of one shape and type", span)
        made = at.allocate(tuple(literal(size).expr for size in at.extents.constants(kinds[0][0])), kinds[0][1])
        code.branch(test, lambda: at.renew(made, at.of(side(0))), lambda: at.renew(made, at.of(side(1))), span)
        return at.value(made)

    def _operand(self, is_and: bool, operands: list[ast.expr], span: Span) -> Value:
        """`and` and `or` give one of their operands."""
        code, first = self.code, self.value(operands[0])
        if len(operands) == 1:
            return first
        rest = partial(self._operand, is_and, operands[1:], span)
        if isinstance(first, Number) and first.type == "bool":
            kept: Value = literal(not is_and)
        else:
            first = kept = code.reusable(first, span) if isinstance(first, Number) else first
        then, otherwise = (rest, lambda: kept) if is_and else (lambda: kept, rest)
        return self._either(self._truth(first, span), then, otherwise, span)

    def _comparison(self, first: Value, ops: list[ast.cmpop], rights: list[ast.expr], span: Span) -> Value:
        code, at, op = self.code, self.site(span), ops[0]
        read = self.iterable if isinstance(op, ast.In | ast.NotIn) else self.value
        left, right = code.in_order((lambda: first, lambda: read(rights[0])), span)
        if len(ops) > 1:
            right = code.pinned(right, span)
        if symbol := operators.SYMBOLS.get(type(op)):
            test = operators.compare(at, symbol, left, right)
        elif isinstance(op, ast.Is | ast.IsNot) and NOTHING in (left, right):
            test = literal((left == right) == isinstance(op, ast.Is))
        elif isinstance(op, ast.In | ast.NotIn):
            test = at.contains(right, left)
            test = test if isinstance(op, ast.In) else code.negation(test, span)
        else:
            raise BadInput("this comparison is out of reach; compare numbers with ==, < and the like", span)
        if len(ops) == 1:
            return test
        rest = partial(self._comparison, right, ops[1:], rights[1:], span)
        return code.both(self._truth(test, span), lambda: number(rest(), span), span)

    # Subscripts and targets.

    def _item(self, base: Value, index: Value, span: Span) -> Value:
        match base:
            case Symbol("numpy.s_"):
                return index
            case Symbol("numpy.mgrid" | "numpy.ogrid" as name):
                return calls.apply(self, Symbol("numpy._grid"), [index, literal(name == "numpy.ogrid")], {}, span)
            case Symbol("numpy.r_" | "numpy.c_" as name):
                joining = Symbol("numpy._joined" if name == "numpy.r_" else "numpy.column_stack")
                return calls.apply(self, joining, [index if isinstance(index, tuple) else (index,)], {}, span)
        return operators.item(self.site(span), base, index)

    def overwritten_by(self, target: ast.expr) -> frozenset[Storage]:
        """The arrays that assigning to `target` would make stand for others."""
        return frozenset()

    def unpack(self, target: ast.expr, value: Value, assign: Callable[[ast.Name, Value], None]) -> None:
        """Gives `value` to a name, a part of an array or a tuple of them."""
        span = self.span(target)
        at = self.site(span)
        if isinstance(target, ast.Name):
            assign(target, value)
        elif isinstance(target, ast.Subscript):
            place = partial(self.value, target.value), partial(self.value, target.slice)
            value, base, index = self.code.in_order((lambda: value, *place), span)
            if isinstance(base, Dictionary) and isinstance(target.value, ast.Name):
                assign(target.value, dictionaries.with_item(at, target.value.id, base, index, value))
            else:
                operators.store(at, base, index, value)
        elif isinstance(target, ast.Tuple | ast.List):
            items = self._spread(at, target.elts, value)
            for k in range(len(items)):
                if any(storages(items[k]) & self.overwritten_by(earlier) for earlier in target.elts[:k]):
                    items[k] = at.snapshot(items[k])
            for part, item in zip(target.elts, items, strict=True):
                self.unpack(part.value if isinstance(part, ast.Starred) else part, item, assign)
        else:
            raise BadInput(NOT_ASSIGNABLE, span)

    def _spread(self, at: LibraryCall, targets: list[ast.expr], value: Value) -> list[Value]:
        """One value for each target, where a starred one takes the rest."""
        is_sequence = isinstance(value, tuple | NdArray | Complex) or (isinstance(value, ArrayView) and not value.grows)
        items = [self.code.pinned(item, at.span) for item in at.items(value)] if is_sequence else []
        star = next((k for k, target in enumerate(targets) if isinstance(target, ast.Starred)), None)
        if star is not None and (spare := len(items) - len(targets) + 1) >= 0:
            items[star : star + spare] = [tuple(items[star : star + spare])]
        if not is_sequence or len(items) != len(targets):
            raise BadInput(f"{describe(value)} does not unpack into {len(targets)} names here", at.span)
        return items
