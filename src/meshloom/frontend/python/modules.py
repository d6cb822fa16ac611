"""What the names outside a function mean, and how the top level of a parsed file gives them their meanings."""

import ast
import builtins
import itertools
import math
import typing
import warnings
from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from types import ModuleType

import numpy as np

from meshloom.errors import BadInput, Span
from meshloom.frontend.core.values import Value
from meshloom.frontend.python.effects import Alias, Effects
from meshloom.frontend.python.scopes import bound_names, own_nodes
from meshloom.ir.function import Source


@dataclass(frozen=True)
class Helper:
    """A function of the user's. `outside` gives the meaning of a name that it does not assign, or None.

    One of NumPy's has the place of its `call`, which stands for every place in it. A nested one has the values of
    its `defaults`, by their text.
    """

    node: ast.FunctionDef
    file: str
    outside: Callable[[str, Span], "GlobalMeaning | None"]
    call: Span | None = None
    defaults: Mapping[str, Value] = field(default_factory=dict)

    def span(self, node: ast.stmt | ast.expr | ast.arg) -> Span:
        return self.call or Span(self.file, node.lineno, node.col_offset + 1)


@dataclass(frozen=True)
class Library:
    """A module, or something in one, by its full name, such as numpy.sqrt."""

    name: str


@dataclass(frozen=True)
class Data:
    value: object


@dataclass(frozen=True)
class Constant:
    """A global's one value. `writes` has the lines that may write into its parts, which matters if it has any."""

    value: ast.expr
    writes: Mapping[Alias, int]


@dataclass(frozen=True)
class Enclosed:
    """What a name of the function around a nested one holds now."""

    value: Value


GlobalMeaning = Helper | Library | Data | Constant | Enclosed
_TOO_DEEP = "the program is nested too deeply"
_STARRED = {"math": math, "numpy": np, "typing": typing, "itertools": itertools}


def parse(text: str, file: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text, "<kernel>")
    except SyntaxError as error:
        raise BadInput(error.msg, Span(file, error.lineno or 1, max(error.offset or 0, 0))) from None
    except ValueError as error:
        raise BadInput(str(error), Span(file)) from None
    except (RecursionError, MemoryError):
        raise BadInput(_TOO_DEEP, Span(file)) from None


class File:
    """The top level of a file. A name means something only if one plain statement gives it a value, and nothing
    that the file would run can change that value."""

    def __init__(self, source: Source) -> None:
        self.file = source.file
        self.functions: dict[str, Helper] = {}
        self.meanings: dict[str, Helper | Library | ast.expr] = {}
        self.changed: dict[str, int] = {}
        self.starred: list[str] = []
        self._mentioned: set[str] = set()  # by the statements so far, outside functions
        self._unknown_star: int | None = None
        module = parse(source.text, source.file)
        for statement in module.body:
            self._read(statement)
        self._imports = {
            name: meaning.name
            for node in ast.walk(module)
            if isinstance(node, ast.Import | ast.ImportFrom)
            for name, meaning in imported(node).items()
        }
        try:
            self.effects = Effects(module, self._library)
        except RecursionError:
            raise BadInput(_TOO_DEEP, Span(source.file)) from None
        self.changed = self.effects.assigned | self.changed
        self._constants: dict[str, Constant] = {}

    def _read(self, statement: ast.stmt) -> None:
        given: dict[str, Helper | Library | ast.expr] = {}
        match statement:
            case ast.Try(body, _, [], []) if all(map(_is_sure_import, body)):
                for each in body:
                    self._read(each)
                return
            case ast.FunctionDef(name=name):
                self.functions[name] = given[name] = Helper(statement, self.file, self.meaning)
            case ast.Import() | ast.ImportFrom():
                given |= imported(statement)
            case ast.Assign([first, *others], value):
                given |= _pairs(first, value)
                if isinstance(first, ast.Name):
                    same = ast.copy_location(ast.Name(first.id, ast.Load()), first)
                    given |= {other.id: same for other in others if isinstance(other, ast.Name)}
            case ast.AnnAssign(target, _, ast.expr() as value):
                given |= _pairs(target, value)
        for node in own_nodes([statement]):
            if isinstance(node, ast.ImportFrom) and node.names[0].name == "*":
                self._star(node, is_sure=node is statement)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                self._mentioned.add(node.id)
            elif isinstance(node, ast.Import | ast.ImportFrom) and node is not statement:
                given |= {name: each for name, each in imported(node).items() if self.meanings.get(name) == each}
        bound = [*bound_names([statement])]
        if isinstance(statement, ast.FunctionDef):
            self._mentioned |= {node.id for node in ast.walk(statement.args) if isinstance(node, ast.Name)}
        counts = Counter(name for name, _ in bound)
        for name, line in bound:
            old, new = self.meanings.get(name), given.get(name)
            is_unused = self._mentioned.isdisjoint([name, *self.functions]) and not isinstance(old, ast.expr)
            if new is None or (old not in (None, new) and not is_unused) or (counts[name] > 1 and new != old):
                self.changed[name] = line
            elif isinstance(new, Helper | Library) and is_unused:
                self.changed.pop(name, None)
        self.meanings |= given

    def _star(self, node: ast.ImportFrom, is_sure: bool) -> None:
        """`from module import *` may replace any name, unless the module's own are known."""
        module = _STARRED.get(node.module or "") if is_sure else None
        if module:
            self.starred.append(module.__name__)
        else:
            self._unknown_star = node.lineno
        for name in self.meanings:
            if not module or (name in _exported(module) and self.meanings[name] != Library(f"{node.module}.{name}")):
                self.changed[name] = node.lineno

    def _library(self, name: str) -> str | None:
        if name in self.meanings or name in self.changed:
            return self._imports.get(name) if not isinstance(self.meanings.get(name), Helper | ast.expr) else None
        for module in reversed(self.starred):
            if name in _exported(_STARRED[module]):
                return f"{module}.{name}"
        return self._imports.get(name, name if name in vars(builtins) else None)

    def meaning(self, name: str, span: Span) -> GlobalMeaning | None:
        meaning = self.meanings.get(name)
        if line := self.changed.get(name) or self.effects.reflection or (meaning is None and self._unknown_star):
            raise not_run(name, line, span)
        if meaning is None:
            return Library(full) if name not in self._imports and (full := self._library(name)) else None
        if isinstance(meaning, ast.expr):
            writes = {alias: line for alias, line in self.effects.written.items() if alias.name == name}
            return self._constants.setdefault(name, Constant(meaning, writes))
        for (owner, attribute), line in self.effects.patched.items():
            if isinstance(meaning, Library) and self._imports.get(owner) == meaning.name:
                raise not_run(f"{name}.{attribute}", line, span)
        if line := next((line for alias, line in self.effects.written.items() if alias.name == f"{name}()"), 0):
            raise not_run(f"{name}()", line, span)
        return meaning

    def kernel(self, name: str) -> Helper:
        helper = self.functions[name]
        if self.meaning(name, helper.span(helper.node)) is not helper:
            raise not_run(name, getattr(self.meanings[name], "lineno", 0), helper.span(helper.node))
        return helper

    def calls(self, fn: str | None) -> dict[str, set[str]]:
        """The names that each function mentions. Unless `fn` is given, tests and a `main` that prints are left out."""
        mentions = {
            name: {node.id for node in ast.walk(helper.node) if isinstance(node, ast.Name)}
            for name, helper in self.functions.items()
        }
        scripts = {
            name for name in mentions if name.startswith("test_") or (name == "main" and "print" in mentions[name])
        }
        kernels = {name: names for name, names in mentions.items() if name not in scripts}
        return mentions if fn or not kernels else kernels


def imported(statement: ast.Import | ast.ImportFrom) -> dict[str, Library]:
    if isinstance(statement, ast.ImportFrom):
        named = [alias for alias in statement.names if alias.name != "*"]
        return {alias.asname or alias.name: Library(f"{statement.module}.{alias.name}") for alias in named}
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


def _is_sure_import(statement: ast.stmt) -> bool:
    """A fallback for one of these modules stands in for it, and so means the same."""
    if not isinstance(statement, ast.Import | ast.ImportFrom):
        return False
    return all(each.name.partition(".")[0] in ("numpy", "numba", "meshloom") for each in imported(statement).values())


def _exported(module: ModuleType) -> Collection[str]:
    names: Collection[str] = getattr(module, "__all__", vars(module))
    return names


def not_run(name: str, line: int, span: Span) -> BadInput:
    reason = f"line {line} can change '{name}', and the file is never executed"
    return BadInput(f"{reason}; build the value in one statement, or pass it as an argument", span)
