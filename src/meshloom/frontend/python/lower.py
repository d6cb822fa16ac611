"""Lowers a Python function, with Python's own meaning."""

import ast
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from meshloom.errors import BadInput, Span
from meshloom.frontend.core.build import Builder, build
from meshloom.frontend.core.values import NOTHING, Lessons, Number, Symbol, Value, View, literal, typed
from meshloom.frontend.python.expressions import Expressions, library
from meshloom.frontend.python.library import Call, array
from meshloom.frontend.python.modules import Helper, Library, imported
from meshloom.ir.arguments import Argument, argument, as_float, check_names, missing
from meshloom.ir.function import Function, Source

# Decorators that leave a function's meaning alone.
_HARMLESS = {"meshloom.kernel", "meshloom.jobs.kernel", "numba.jit", "numba.njit", "jax.jit", "staticmethod"}
_HARMLESS |= {"functools.cache", "functools.lru_cache"}
_ADVICE = {
    ast.Try: "try is out of reach; test the condition with if",
    ast.With: "with is out of reach; open files outside the kernel and pass arrays in",
    ast.Global: "global is out of reach; pass the value in and return the new one",
    ast.Nonlocal: "nonlocal is out of reach; pass the value in and return the new one",
    ast.FunctionDef: "a nested function is out of reach; define it outside, and pass it what it needs",
    ast.Match: "match is out of reach; write if and elif",
}


def parameters(helper: Helper) -> dict[str, ast.expr | None]:
    """Each parameter, with its default."""
    args = helper.node.args
    if extra := args.vararg or args.kwarg:
        raise BadInput(f"'*{extra.arg}' is out of reach; name each parameter", helper.span(extra))
    positional = [*args.posonlyargs, *args.args]
    defaults = [*[None] * (len(positional) - len(args.defaults)), *args.defaults, *args.kw_defaults]
    return {arg.arg: default for arg, default in zip([*positional, *args.kwonlyargs], defaults, strict=True)}


def lower(helper: Helper, source: Source, args: Mapping[str, Any]) -> Function:
    name, span = helper.node.name, helper.span(helper.node)
    arguments = _arguments(helper, source, args)

    def read(builder: Builder) -> Value:
        given = {name: builder.parameter(name, span, writes_through=True, converts=True) for name in arguments}
        for key, value in given.items():
            if isinstance(value, Number) and isinstance(args.get(key), np.generic | np.ndarray):
                given[key] = typed(
                    value, args[key].dtype.name if value.is_float == (args[key].dtype.kind == "f") else None
                )
        return _Inliner(builder).inline(helper, [], dict(given), span, True)

    return build(name, source, arguments, span, read)


def _arguments(helper: Helper, source: Source, args: Mapping[str, Any]) -> dict[str, Argument]:
    """The run-time inputs, in the order of the parameters. A default that is a number is one of them."""
    defaults = parameters(helper)
    check_names(helper.node.name, args, defaults)
    annotations = {arg.arg: arg.annotation for arg in ast.walk(helper.node.args) if isinstance(arg, ast.arg)}
    arguments: dict[str, Argument] = {}
    for name, default in defaults.items():
        if name in args:
            arguments[name] = _annotated(name, argument(name, args[name]), annotations[name])
        elif default is None:
            raise missing(helper.node.name, name)
        else:
            value = _Inliner(Builder(source, Lessons(), {})).default(helper, name, default)
            if isinstance(value, Number) and value.constant is not None:
                number = bool(value.constant) if value.type == "bool" else value.constant
                arguments[name] = _annotated(name, number, annotations[name])
    return arguments


def _annotated(name: str, value: Argument, annotation: ast.expr | None) -> Argument:
    """`x: float` makes a float of a whole number, so that the design takes any float later."""
    wanted = annotation.id if isinstance(annotation, ast.Name) else None
    if wanted == "float" and isinstance(value, int | float):
        return as_float(name, value)
    if wanted == "float" or (wanted == "int" and not isinstance(value, int)):
        raise BadInput(f"argument '{name}' must be {'an integer' if wanted == 'int' else 'a number'}", field=name)
    return value


def _is_harmless(helper: Helper, decorator: ast.expr) -> bool:
    first, dot, rest = ast.unparse(decorator).partition("(")[0].partition(".")
    owner = helper.outside(first, helper.span(decorator))
    return isinstance(owner, Library) and owner.name + dot + rest in _HARMLESS


def _assigned(node: ast.AST) -> Iterator[str]:
    """The names that a function makes local. A comprehension's variables are its own."""
    pending = [node]
    while pending:
        node = pending.pop()
        if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        elif not isinstance(node, ast.comprehension):
            pending += ast.iter_child_nodes(node)


class _Inliner:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.outer: dict[object, Value | None] = {}

    def default(self, helper: Helper, name: str, node: ast.expr) -> Value:
        return Expressions(self.builder, helper, set(), self.outer, self.inline).constant(node, name, helper.span(node))

    def inline(self, helper: Helper, args: list[Value], keywords: dict[str, Value], span: Span, wanted: bool) -> Value:
        node, defaults = helper.node, parameters(helper)
        for decorator in node.decorator_list:
            if not _is_harmless(helper, decorator):
                raise BadInput("a decorator may change what a function means; remove it", helper.span(decorator))
        given = dict(zip(defaults, args, strict=False))
        if len(args) > len(defaults) - len(node.args.kwonlyargs):
            raise BadInput(f"'{node.name}' is given {len(args)} arguments, which is too many", span)
        for name in keywords:
            if name in given or name not in defaults:
                raise BadInput(f"'{node.name}' does not take '{name}' here", span)
        given |= keywords
        for name, default in defaults.items():
            if name not in given and default is None:
                raise BadInput(f"'{node.name}' needs the argument '{name}'", span)
            if name not in given and default is not None:
                given[name] = self.default(helper, name, default)
        statements = _Statements(self.builder, helper, {*_assigned(node), *defaults}, self.outer, self.inline)

        def body() -> None:
            for name, value in given.items():
                self.builder.names.declare(name, value, helper.span(node))
            statements.run(node.body)

        return self.builder.names.call(helper.span(node), node.name, span, body, wanted)


class _Statements(Expressions):
    def run(self, body: Sequence[ast.stmt]) -> None:
        for statement in body:
            if self.names.frames[-1].ended:
                break
            self._statement(statement)

    def _block(self, body: Sequence[ast.stmt]) -> None:
        with self.names.scope():
            self.run(body)

    def _set(self, name: ast.Name, value: Value) -> None:
        if binding := self.names.find(name.id):
            self.names.assign(name.id, binding, value, self.span(name))
        else:
            self.names.declare(name.id, value, self.span(name))

    def _statement(self, node: ast.stmt) -> None:
        span, code = self.span(node), self.code
        match node:
            case ast.Pass() | ast.Expr(ast.Constant()) | ast.AnnAssign(value=None):
                pass
            case ast.Import() | ast.ImportFrom():
                for name, meaning in imported(node).items():
                    self.names.declare(name, library(meaning.name), span)
            case ast.Expr(ast.Call() as call):
                code.pinned(self.call(call, wanted=False), span)
            case ast.Expr(value):
                code.pinned(self.value(value), span)
            case ast.Assign(targets, value):
                self._assign(targets, value)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._assign([target], value)
            case ast.AugAssign():
                self._update(node, span)
            case ast.If(test, then, otherwise):
                condition = self.condition(test)
                if condition.constant is None:
                    code.branch(condition, partial(self._block, then), partial(self._block, otherwise), span)
                else:
                    self.run(then if condition.constant else otherwise)
            case ast.For(orelse=[first, *_]) | ast.While(orelse=[first, *_]):
                raise BadInput("a loop's else is out of reach; set a flag before the break", self.span(first))
            case ast.For():
                self._for(node, span)
            case ast.While(test, body):
                code.repeat(partial(self.condition, test), partial(self._block, body), span)
            case ast.Break() | ast.Continue():
                self.names.leave_loop(type(node).__name__.lower(), span)
            case ast.Return(value):
                self.arrays.hint = "result"
                self.names.give_back(self.value(value) if value else NOTHING, span)
            case ast.Assert(test):
                code.check(self.condition(test).expr, f"the assertion fails: {ast.unparse(test)}", span)
            case ast.Raise():
                code.check(literal(0).expr, f"the kernel stops at {ast.unparse(node)}", span)
            case _:
                raise BadInput(_ADVICE.get(type(node), "this kind of statement is out of reach in a kernel"), span)

    def _assign(self, targets: list[ast.expr], node: ast.expr) -> None:
        self.arrays.hint = targets[0].id if isinstance(targets[0], ast.Name) else "array"
        value = self.value(node)
        if len(targets) > 1:
            value = self.code.pinned(value, self.span(node))
        if isinstance(value, Symbol) and value.name == "slice":
            raise BadInput(
                "a slice can be looped over or reduced, but not named; loop over its indexes", self.span(node)
            )
        if isinstance(value, Symbol) and value.name in ("zip", "enumerate", "reversed"):
            raise BadInput(f"write {value.name}(...) in the for statement that uses it", self.span(node))
        for target in targets:
            self.unpack(target, value, self._set)

    def _update(self, node: ast.AugAssign, span: Span) -> None:
        target = node.target
        if isinstance(target, ast.Name):
            self._set(target, self.combined(self.value(target), node.op, node.value, span))
        elif isinstance(target, ast.Subscript):
            base, index = self.element(target)
            view, at = array(base, span), self.code.reusable(index, span)
            self.arrays.store(
                view, at, self.combined(self.arrays.item(view, at, span), node.op, node.value, span), span
            )
        else:
            raise BadInput("only a name or an array's element can be assigned", span)

    def _for(self, node: ast.For, span: Span) -> None:
        over = self.value(node.iter)

        def turn(item: Value) -> None:
            with self.names.scope():
                self.unpack(node.target, item, self._set)
                self.run(node.body)
            if isinstance(over, View) and over.grows:
                same = self.code.compare("==", self.arrays.length(over, span), length, span)
                self.code.check(same.expr, "a list changes its length while a loop runs over it; use while", span)

        if isinstance(over, View):
            length = self.code.temporary(self.arrays.length(over, span), span)
        is_range = isinstance(over, Symbol) and isinstance(node.target, ast.Name)
        Call(self.builder, span).loop(over, ast.unparse(node.target) if is_range else "k", turn)
