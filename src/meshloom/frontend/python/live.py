"""What the names around a live function mean: one that Python has already defined, as `@meshloom.kernel` gets it."""

import ast
import builtins
import inspect
import math
import textwrap
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from meshloom.errors import BadInput, Span
from meshloom.frontend.python.modules import Data, GlobalMeaning, Helper, Library, parse
from meshloom.ir.function import Source


def helper_for(function: Callable[..., Any], span: Span | None = None) -> Helper:
    """A function that Python has already defined, with the constants and helpers that it closes over."""
    function = inspect.unwrap(function)
    name = getattr(function, "__name__", "this")
    try:
        lines, first_line = inspect.getsourcelines(function)
    except (OSError, TypeError):
        raise BadInput(f"the source of '{name}' is not available; define it in a file or a notebook", span) from None
    not_plain = BadInput(f"'{name}' is not a plain function; write it with def", span)
    if not isinstance(function, FunctionType) or name == "<lambda>":
        raise not_plain
    file, indented = function.__code__.co_filename, lines[0][:1].isspace()
    # An indented definition parses under an `if`, which keeps its columns and its strings as they are.
    opening = "\n" * (first_line - 2) + "if 1:\n" if indented else "\n" * (first_line - 1)
    tree = parse(opening + "".join(lines), file)
    node = next((node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)), None)
    if node is None:
        raise not_plain
    node.decorator_list = []
    names = _surroundings(function, node)
    helpers: dict[str, GlobalMeaning] = {}

    def outside(name: str, span: Span) -> GlobalMeaning | None:
        if name in names and name not in helpers:
            helpers[name] = _live_meaning(names[name], span)
        return helpers.get(name)

    return Helper(node, file, outside)


def source_of(helper: Helper) -> Source:
    return Source("python", helper.file, textwrap.dedent(ast.unparse(helper.node)))


def _surroundings(function: FunctionType, node: ast.FunctionDef) -> dict[str, object]:
    """Every name that the function can see. Its defaults, already evaluated, go under names of their own."""
    names = {**vars(builtins), **function.__globals__}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        try:
            names[name] = cell.cell_contents
        except ValueError:
            names.pop(name, None)

    def held(default: ast.expr, value: object) -> ast.expr:
        name = f"default_{default.lineno}_{default.col_offset}"
        names[name] = value
        return ast.copy_location(ast.Name(name, ast.Load()), default)

    args, by_keyword = node.args, function.__kwdefaults__ or {}
    args.defaults = [held(*pair) for pair in zip(args.defaults, function.__defaults__ or (), strict=False)]
    keywords = zip(args.kwonlyargs, args.kw_defaults, strict=True)
    args.kw_defaults = [default and held(default, by_keyword[arg.arg]) for arg, default in keywords]
    return names


def _live_meaning(value: object, span: Span) -> GlobalMeaning:
    if isinstance(value, ModuleType):
        return Library(value.__name__)
    name = getattr(value, "__name__", None)
    if isinstance(name, str):
        for module in (builtins, math, np):
            if vars(module).get(name) is value:
                return Library(name if module is builtins else f"{module.__name__}.{name}")
    return helper_for(value, span) if callable(value) else Data(value)
