"""Lowers a Python function, with Python's own meaning."""

import ast
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np

from meshloom.errors import BadInput, Span
from meshloom.frontend.core.build import Builder, build
from meshloom.frontend.core.lessons import Lessons
from meshloom.frontend.core.values import ArrayView, Complex, Number, Value, is_ndarray, typed
from meshloom.frontend.python.carried import CarriedSlots
from meshloom.frontend.python.expressions import Expressions
from meshloom.frontend.python.library import LibraryCall
from meshloom.frontend.python.liveness import Liveness, without_loop_else
from meshloom.frontend.python.modules import Helper, Library
from meshloom.frontend.python.scopes import bound_names
from meshloom.frontend.python.statements import Statements
from meshloom.ir.arguments import ArgumentValue, argument, as_float, check_names, missing
from meshloom.ir.complex_parts import IMAGINARY, PARTS, REAL, is_complex, parted
from meshloom.ir.function import Const, Function, Source

# Decorators that leave a function's meaning alone.
_HARMLESS = {"meshloom.kernel", "meshloom.jobs.kernel", "numba.jit", "numba.njit", "jax.jit", "staticmethod"}
_HARMLESS |= {"functools.cache", "functools.lru_cache"}


@lru_cache(256)
def _prepared(node: ast.FunctionDef) -> tuple[list[ast.stmt], Liveness, set[str]]:
    """Its body, the liveness of its names, and those that it assigns."""
    body = without_loop_else(node.body)
    return body, Liveness(body), {name for name, _ in bound_names(body)}


def parameters(helper: Helper, is_kernel: bool = True) -> dict[str, ast.expr | None]:
    """Each named parameter, with its default. Only a helper may also take `*args`."""
    args = helper.node.args
    if extra := (args.vararg if is_kernel else None) or args.kwarg:
        raise BadInput(f"'*{extra.arg}' is out of reach; name each parameter", helper.span(extra))
    positional = [*args.posonlyargs, *args.args]
    defaults = [*[None] * (len(positional) - len(args.defaults)), *args.defaults, *args.kw_defaults]
    return {arg.arg: default for arg, default in zip([*positional, *args.kwonlyargs], defaults, strict=True)}


def lower(helper: Helper, source: Source, args: Mapping[str, Any]) -> Function:
    name, span = helper.node.name, helper.span(helper.node)
    check_names(name, args, parameters(helper))
    complex_names = [each for each, value in args.items() if is_complex(value)]
    args = parted(args, [each + REAL for each in complex_names])
    arguments = _arguments(helper, source, args)

    def read(builder: Builder) -> Value:
        given = {name: builder.parameter(name, span, writes_through=True, converts=True) for name in arguments}
        for key, value in given.items():
            if isinstance(value, Number) and isinstance(args.get(key), np.generic | np.ndarray):
                dtype = args[key].dtype
                given[key] = typed(value, dtype.name if value.is_float == (dtype.kind == "f") else None)
        values: dict[str, Value] = dict(given)
        for each in complex_names:
            values[each] = Complex(values.pop(each + REAL), values.pop(each + IMAGINARY))
        inliner = _Inliner(builder)
        returned = inliner.inline(helper, [], values, span, wanted=True)
        returned = builder.in_memory(returned, span)
        inliner.slots.finish(returned)
        return returned

    return build(name, source, arguments, span, read)


def _arguments(helper: Helper, source: Source, args: Mapping[str, Any]) -> dict[str, ArgumentValue]:
    """The run-time inputs, in the order of the parameters. A default that is a number is one of them."""
    defaults = parameters(helper)
    annotations = {arg.arg: arg.annotation for arg in ast.walk(helper.node.args) if isinstance(arg, ast.arg)}
    arguments: dict[str, ArgumentValue] = {}
    for name, default in defaults.items():
        if name in args:
            arguments[name] = _annotated(name, argument(name, args[name]), annotations[name])
        elif name + REAL in args:
            arguments |= {name + part: argument(name, args[name + part]) for part in PARTS}
        elif default is None:
            raise missing(helper.node.name, name)
        else:
            value = _Inliner(Builder(source, Lessons(), {})).default(helper, name, default)
            if isinstance(value, Number) and value.constant is not None:
                number = bool(value.constant) if value.type == "bool" else value.constant
                arguments[name] = _annotated(name, number, annotations[name])
    return arguments


def _annotated(name: str, value: ArgumentValue, annotation: ast.expr | None) -> ArgumentValue:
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


class _Inliner:
    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.outer: dict[object, Value | None] = {}
        self.slots = CarriedSlots(builder)

    def default(self, helper: Helper, name: str, node: ast.expr) -> Value:
        if helper.defaults:
            return helper.defaults[ast.unparse(node)]
        return Expressions(self.builder, helper, set(), self.outer, self.inline).constant(node, name, helper.span(node))

    def inline(self, helper: Helper, args: list[Value], keywords: dict[str, Value], span: Span, wanted: bool) -> Value:
        node, defaults = helper.node, parameters(helper, is_kernel=False)
        for decorator in node.decorator_list:
            if not _is_harmless(helper, decorator):
                raise BadInput("a decorator may change what a function means; remove it", helper.span(decorator))
        count = len(defaults) - len(node.args.kwonlyargs)
        given = dict(zip(defaults, args[:count], strict=False))
        if node.args.vararg:
            given[node.args.vararg.arg] = tuple(args[count:])
        elif len(args) > count:
            raise BadInput(f"'{node.name}' is given {len(args)} arguments, which is too many", span)
        for name in keywords:
            if name in given or name not in defaults:
                raise BadInput(f"'{node.name}' does not take '{name}' here", span)
        given |= keywords
        for name, default in defaults.items():
            if name not in given:
                if default is None:
                    raise BadInput(f"'{node.name}' needs the argument '{name}'", span)
                given[name] = self.default(helper, name, default)
        for arg in node.args.args if helper.call else ():
            if getattr(arg.annotation, "id", "") == "Array" and isinstance(given[arg.arg], tuple | ArrayView):
                given[arg.arg] = LibraryCall(self.builder, span)("numpy.asarray", [given[arg.arg]], {})
        lines, liveness, assigned = _prepared(node)
        statements = Statements(self.builder, helper, {*given, *assigned}, self.outer, self.inline)
        statements.liveness, statements.slots = liveness, self.slots

        def body() -> None:
            for name, value in given.items():
                self.builder.names.declare(name, value, helper.span(node))
            statements.run(lines)

        # A recursion on ever smaller arrays unrolls, as multigrid's does.
        arrays = (each.real if isinstance(each, Complex) else each for each in given.values())
        shapes = tuple(LibraryCall(self.builder, span).shape_of(each) for each in arrays if is_ndarray(each))
        is_sized = all(isinstance(extent, Const) for shape in shapes for extent in shape)
        return self.builder.names.call((node, is_sized and shapes), node.name, span, body, wanted)
