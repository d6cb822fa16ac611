"""What the names outside a function mean: in a parsed file, or around a live function."""

import ast
import builtins
import inspect
import math
import textwrap
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from meshloom.errors import BadInput, Span
from meshloom.ir.function import Source


@dataclass(frozen=True)
class Helper:
    """A function of the user's. `outside` gives the meaning of a name that it does not assign, or None."""

    node: ast.FunctionDef
    file: str
    outside: Callable[[str, Span], "Meaning | None"]

    def span(self, node: ast.stmt | ast.expr | ast.arg) -> Span:
        return Span(self.file, node.lineno, node.col_offset + 1)


@dataclass(frozen=True)
class Library:
    """A module, or something in one, by its full name, such as numpy.sqrt."""

    name: str


@dataclass(frozen=True)
class Data:
    value: object


Meaning = Helper | Library | Data | ast.expr


def parse(text: str, file: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text, "<kernel>")
    except SyntaxError as error:
        raise BadInput(error.msg, Span(file, error.lineno or 1, max(error.offset or 0, 0))) from None
    except ValueError as error:
        raise BadInput(str(error), Span(file)) from None
    except (RecursionError, MemoryError):
        raise BadInput("the program is nested too deeply", Span(file)) from None


class File:
    """The top level of a file. A name means something only if one plain statement gives it a value."""

    def __init__(self, source: Source) -> None:
        self.file = source.file
        self.functions: dict[str, Helper] = {}
        self.meanings: dict[str, Meaning] = {}
        self.changed: dict[str, int] = {}
        self.starred: list[str] = []
        for statement in parse(source.text, source.file).body:
            self._read(statement)

    def _read(self, statement: ast.stmt) -> None:
        match statement:
            case ast.FunctionDef(name=name):
                self.functions[name] = self.meanings[name] = Helper(statement, self.file, self.meaning)
            case ast.ImportFrom(module, [ast.alias("*")]):
                self.starred.append(module or "")
            case ast.Import() | ast.ImportFrom():
                self.meanings |= imported(statement)
            case ast.Assign([target], value) | ast.AnnAssign(target, _, ast.expr() as value) if _pairs(target, value):
                for name, item in _pairs(target, value):
                    if name in self.meanings:
                        self.changed[name] = statement.lineno
                    self.meanings[name] = item
            case ast.If(ast.Compare(ast.Name("__name__"))):
                pass
            case _:
                self.changed |= dict.fromkeys(_changed_names(statement), statement.lineno)

    def meaning(self, name: str, span: Span) -> Meaning | None:
        if name in self.changed and not isinstance(self.meanings.get(name), Library):
            reason = f"line {self.changed[name]} sets '{name}', and the file is never executed"
            raise BadInput(f"{reason}; make '{name}' a constant or a parameter", span)
        if name in self.meanings:
            return self.meanings[name]
        for module in (math, np):
            if module.__name__ in self.starred and name in getattr(module, "__all__", vars(module)):
                return Library(f"{module.__name__}.{name}")
        return Library(name) if name in vars(builtins) else None

    def calls(self) -> dict[str, set[str]]:
        """The names that each function mentions."""
        return {
            name: {node.id for node in ast.walk(helper.node) if isinstance(node, ast.Name)}
            for name, helper in self.functions.items()
        }


def imported(statement: ast.Import | ast.ImportFrom) -> dict[str, Library]:
    if isinstance(statement, ast.ImportFrom):
        return {alias.asname or alias.name: Library(f"{statement.module}.{alias.name}") for alias in statement.names}
    packages = [(alias, alias.name.partition(".")[0]) for alias in statement.names]
    return {alias.asname or package: Library(alias.name if alias.asname else package) for alias, package in packages}


def _pairs(target: ast.expr, value: ast.expr) -> list[tuple[str, ast.expr]]:
    """The names that `N = 8` or `H, W = 4, 6` gives values to."""
    if isinstance(target, ast.Name):
        return [(target.id, value)]
    if isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple) and len(target.elts) == len(value.elts):
        pairs = [
            (name.id, item) for name, item in zip(target.elts, value.elts, strict=True) if isinstance(name, ast.Name)
        ]
        return pairs if len(pairs) == len(value.elts) else []
    return []


def _changed_names(statement: ast.stmt) -> Iterator[str]:
    for node in ast.walk(statement):
        match node:
            case ast.Name(name, ast.Store() | ast.Del()) | ast.Call(ast.Attribute(ast.Name(name))):
                yield name
            case ast.Subscript(base, _, ast.Store() | ast.Del()):
                yield from (part.id for part in ast.walk(base) if isinstance(part, ast.Name))


def live(function: Callable[..., Any], span: Span | None = None) -> Helper:
    """A function that Python has already defined, with the constants and helpers that it closes over."""
    function = inspect.unwrap(function)
    name = getattr(function, "__name__", "this")
    try:
        lines, first_line = inspect.getsourcelines(function)
    except (OSError, TypeError):
        raise BadInput(f"the source of '{name}' is not available; define it in a file or a notebook", span) from None
    if not isinstance(function, FunctionType) or name == "<lambda>":
        raise BadInput(f"'{name}' is not a plain function; write it with def", span)
    file, indented = function.__code__.co_filename, lines[0][:1].isspace()
    # An indented definition parses under an `if`, which keeps its columns and its strings as they are.
    opening = "\n" * (first_line - 2) + "if 1:\n" if indented else "\n" * (first_line - 1)
    tree = parse(opening + "".join(lines), file)
    node = next((node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)), None)
    if node is None:
        raise BadInput(f"'{name}' is not a plain function; write it with def", span)
    node.decorator_list = []
    names = _surroundings(function, node)
    helpers: dict[str, Meaning] = {}

    def outside(name: str, span: Span) -> Meaning | None:
        if name in names and name not in helpers:
            helpers[name] = _live_meaning(names[name], span)
        return helpers.get(name)

    return Helper(node, file, outside)


def live_source(helper: Helper) -> Source:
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


def _live_meaning(value: object, span: Span) -> Meaning:
    if isinstance(value, ModuleType):
        return Library(value.__name__)
    name = getattr(value, "__name__", None)
    if isinstance(name, str):
        for module in (builtins, math, np):
            if vars(module).get(name) is value:
                return Library(name if module is builtins else f"{module.__name__}.{name}")
    return live(value, span) if callable(value) else Data(value)
