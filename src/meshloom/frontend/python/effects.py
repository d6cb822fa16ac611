"""What running a file's top level could change, found without running it.

This is a may-alias analysis that ignores the order of statements. It covers the top level, with its `__main__` block,
and every function or class that the covered code mentions. Where it cannot tell, it answers that a value changes.
"""

import ast
import inspect
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from meshloom.frontend.python.scopes import ScopeNode, bound_names, own_nodes

_DEEPEST = 9  # more axes than an array may have


def _words(text: str) -> set[str]:
    return set(text.split())


# These reach any name of the file.
_REFLECTION = _words("globals locals exec eval __import__ __builtins__ builtins __main__ inspect gc ctypes")
_REFLECTED = _words("__dict__ __globals__ __defaults__ __kwdefaults__ __code__ __closure__ f_globals f_locals")

# These leave their arguments alone. The last two kinds may hand back an argument, or a part of one.
_READING_MODULES = _words("math time json logging warnings matplotlib pylab pytest meshloom statistics pprint")
_READS = _words(
    "print len range abs int float bool str repr format round pow divmod isinstance type any all id hash open "
    "tolist item write save savez savetxt array_equal allclose isclose index count join info debug "
    "assertEqual assertTrue assertAlmostEqual assertListEqual plot imshow compile mean std var dot argmax argmin "
    "cumsum flatten astype zeros_like ones_like empty_like full_like concatenate stack vstack hstack outer where "
    "clip roll pad tile repeat triu tril norm"
)
_PICKS = _words("min max sum")
_VIEWS = _words("reshape ravel transpose view squeeze swapaxes get keys values items")
_WRITING_NUMPY = _words(
    "copyto put place putmask fill_diagonal put_along_axis shuffle at nditer apply_along_axis apply_over_axes "
    "nested_iters piecewise"
)


class Alias(NamedTuple):
    """The value of the global `name`, indexed `depth` times and then put inside `wraps` new containers.

    One that `needs_list` came through a copy, which shares a list's rows and not an array's.
    """

    name: str
    depth: int = 0
    wraps: int = 0
    needs_list: bool = False


Aliases = frozenset[Alias]
_NONE: Aliases = frozenset()


class Effects:
    """`written` has, for each part of a global that may be written into, a line that does so.
    `assigned` has the line where a function sets a global, and `patched` each attribute that is set on one.
    `reflection` is a line that can change anything.

    `library` gives the full name of a global that is imported or built in, or None.
    """

    def __init__(self, module: ast.Module, library: Callable[[str], str | None]) -> None:
        self.written: dict[Alias, int] = {}
        self.assigned: dict[str, int] = {}
        self.patched: dict[tuple[str, str], int] = {}
        self.reflection: int | None = None
        self._library = library
        self._defined: dict[str, list[ScopeNode]] = defaultdict(list)
        for node in own_nodes(module.body):
            if isinstance(node, ScopeNode):
                self._defined[node.name].append(node)
        self._indexes_may_slice = any(
            getattr(node, "id", getattr(node, "attr", "")) in ("slice", "s_", "index_exp") for node in ast.walk(module)
        )
        self._held: dict[tuple[ScopeNode | None, str], Aliases] = defaultdict(frozenset)
        self._running: dict[ScopeNode, set[str]] = {}  # with its local names
        self._scope: ScopeNode | None = None
        self._line, self._news = 0, True
        while self._news:
            self._news, self._scope = False, None
            self._visit(module.body)
            for definition in list(self._running):
                self._scope = definition
                self._visit(definition.body)

    # Names.

    def _key(self, name: str) -> tuple[ScopeNode | None, str]:
        return self._scope if self._scope and name in self._running[self._scope] else None, name

    def _hold(self, key: tuple[ScopeNode | None, str], value: Aliases) -> None:
        if not value <= self._held[key]:
            self._held[key] |= value
            self._news = True

    def _run(self, definition: ScopeNode) -> None:
        if definition not in self._running:
            inside = list(own_nodes(definition.body))
            names = {name for name, _ in bound_names(definition.body)}
            if not isinstance(definition, ast.ClassDef):
                names |= {node.arg for node in ast.walk(definition.args) if isinstance(node, ast.arg)}
            names -= {name for node in inside if isinstance(node, ast.Global) for name in node.names}
            self._running[definition] = set() if isinstance(definition, ast.ClassDef) else names
            self._news = True

    def _name(self, name: str) -> Aliases:
        scope, _ = key = self._key(name)
        if scope:
            return self._held[key]
        if name in _REFLECTION and name not in self._defined:
            self.reflection = self.reflection or self._line
        for definition in self._defined.get(name, ()):  # whoever gets the function may call it
            self._run(definition)
            self._write(self._held[definition, "return"], through_containers=True)
        return self._held[key] | {Alias(name)}

    def _write(self, value: Aliases, through_containers: bool = False) -> None:
        for alias in value:
            if through_containers or not alias.wraps:
                self.written.setdefault(alias, self._line)

    def _item(self, value: Aliases) -> Aliases:
        step = not self._indexes_may_slice
        return frozenset(
            each._replace(wraps=each.wraps - 1) if each.wraps else each._replace(depth=min(each.depth + step, _DEEPEST))
            for each in value
        ) | (value if self._indexes_may_slice else _NONE)

    def _copied(self, value: Aliases) -> Aliases:
        marked = frozenset(alias if alias.wraps else alias._replace(needs_list=True) for alias in value)
        return self._wrapped(self._item(marked))

    def _wrapped(self, value: Aliases) -> Aliases:
        self._write(frozenset(alias for alias in value if alias.wraps == _DEEPEST), through_containers=True)
        return frozenset(alias._replace(wraps=min(alias.wraps + 1, _DEEPEST)) for alias in value)

    def _bind(self, target: ast.expr, value: Aliases) -> None:
        match target:
            case ast.Name(name):
                self._hold(self._key(name), value)
            case ast.Tuple(parts) | ast.List(parts):
                for part in parts:
                    self._bind(part, self._item(value))
            case ast.Starred(inner):
                self._bind(inner, self._wrapped(value))
            case ast.Subscript(owner, index):
                self._value(index)
                self._write(self._value(owner))
                if not isinstance(index, ast.Tuple):  # an array copies what it is given, and a list keeps it
                    self._write(self._item(value) if isinstance(index, ast.Slice) else value, through_containers=True)
            case ast.Attribute(owner, name):
                self._patch(self._value(owner), name)
                self._write(value, through_containers=True)
                self._value(ast.Attribute(owner, name, ast.Load()))

    def _patch(self, owner: Aliases, attribute: str) -> None:
        self._write(owner)
        for alias in owner:
            self.patched.setdefault((alias.name, attribute), self._line)

    # Statements.

    def _visit(self, nodes: Iterable[ast.AST], nested: bool = False) -> None:
        for node in nodes:
            self._line = getattr(node, "lineno", self._line)
            match node:
                case ast.expr():
                    self._value(node)
                case ast.Assign(targets, value) | ast.AnnAssign(targets, _, ast.expr() as value):
                    held = self._value(value)
                    self._value(getattr(node, "annotation", None))
                    for target in targets if isinstance(targets, list) else [targets]:
                        self._bind(target, held)
                case ast.AugAssign(target, _, value):
                    self._write(self._value(target))
                    rows = self._copied(self._value(value))
                    self._bind(target, rows if isinstance(target, ast.Name) else _NONE)
                case ast.Delete(targets):
                    for target in targets:
                        self._bind(target, _NONE)
                case ast.For(target, over, body, otherwise):
                    self._bind(target, self._item(self._value(over)))
                    self._visit([*body, *otherwise], nested)
                case ast.withitem(held_by, target) if target:
                    self._bind(target, self._value(held_by))
                case ast.Return(ast.expr() as value) if not nested:
                    self._hold((self._scope, "return"), self._value(value))
                case ast.Return(ast.expr() as value) | ast.Match(value) | ast.AsyncFor(_, value):
                    self._write(self._value(value), through_containers=True)
                    self._visit(ast.iter_child_nodes(node), nested)
                case ast.Global(names) if self._scope:
                    lines = {name: line for name, line in bound_names(self._scope.body, nested=True) if name in names}
                    self.assigned = lines | self.assigned
                case ast.ImportFrom(module) if module in ("__main__", "builtins"):
                    self.reflection = self.reflection or self._line
                case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                    self._definition(node)
                case _:
                    self._visit(ast.iter_child_nodes(node), nested)

    def _definition(self, node: ScopeNode) -> None:
        if self._scope:
            self._visit(ast.iter_child_nodes(node), nested=True)
            self._write(self._defaults(node), through_containers=True)
            return
        self._visit(node.decorator_list)
        decorators = [each.func if isinstance(each, ast.Call) else each for each in node.decorator_list]
        names = [self._full_name(each) or "" for each in decorators]
        if any(name.partition(".")[0] not in ("numba", "functools", "pytest", "meshloom") for name in names):
            self._name(node.name)
        if any("cache" in name for name in names):
            self._hold((node, "return"), frozenset({Alias(f"{node.name}()")}))
        if isinstance(node, ast.ClassDef):
            self._visit([*node.bases, *node.keywords])
            for statement in node.body:
                if not isinstance(statement, ScopeNode):
                    self._visit([statement])
                    self._write(self._value(getattr(statement, "value", None)), through_containers=True)
            return
        self._union([node.returns, *(each.annotation for each in ast.walk(node.args) if isinstance(each, ast.arg))])
        positional = [*node.args.posonlyargs, *node.args.args]
        pairs = [*zip(positional[::-1], node.args.defaults[::-1], strict=False)]
        for arg, default in [*pairs, *zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True)]:
            self._hold((node, arg.arg), self._value(default))

    def _defaults(self, node: ScopeNode | ast.Lambda) -> Aliases:
        given = [] if isinstance(node, ast.ClassDef) else [*node.args.defaults, *node.args.kw_defaults]
        return self._union(given)

    # Expressions.

    def _union(self, nodes: Iterable[ast.AST | None]) -> Aliases:
        return _NONE.union(*(self._value(node) for node in nodes if isinstance(node, ast.expr)))

    def _value(self, node: ast.expr | None) -> Aliases:
        match node:
            case None:
                return _NONE
            case ast.Name(name):
                return self._name(name)
            case ast.Attribute(owner, name):
                if name in _REFLECTED or self._full_name(node) == "sys.modules":
                    self.reflection = self.reflection or self._line
                value = self._value(owner)
                return _NONE if name in ("shape", "size", "ndim", "dtype") else value
            case ast.Subscript(owner, index):
                self._value(index)
                value = self._value(owner)
                for part in index.elts if isinstance(index, ast.Tuple) else [index]:
                    keeps = isinstance(part, ast.Slice) or ast.unparse(part).endswith(("None", "...", "newaxis"))
                    value = value if keeps else self._item(value)
                return value
            case ast.Call():
                return self._call(node)
            case ast.NamedExpr(target, value):
                self._bind(target, held := self._value(value))
                return held
            case ast.BinOp(left, ast.Add() | ast.Mult(), right):
                return self._copied(self._value(left) | self._value(right))
            case ast.Starred(inner):
                return self._item(self._value(inner))
            case ast.Lambda(_, value) | ast.Yield(value) | ast.YieldFrom(value):
                defaults = self._defaults(node) if isinstance(node, ast.Lambda) else _NONE
                self._write(self._value(value) | defaults, through_containers=True)
                return _NONE
        for clause in getattr(node, "generators", ()):
            self._bind(clause.target, self._item(self._value(clause.iter)))
            self._union(clause.ifs)
        parts = self._union(ast.iter_child_nodes(node))
        if isinstance(node, ast.BinOp | ast.UnaryOp | ast.Compare | ast.JoinedStr | ast.Slice):
            return _NONE
        return parts if isinstance(node, ast.IfExp | ast.BoolOp | ast.Await) else self._wrapped(parts)

    def _full_name(self, node: ast.expr) -> str | None:
        if isinstance(node, ast.Attribute):
            owner = self._full_name(node.value)
            return owner and f"{owner}.{node.attr}"
        return self._library(node.id) if isinstance(node, ast.Name) and not self._key(node.id)[0] else None

    def _call(self, node: ast.Call) -> Aliases:
        args = [self._value(arg) for arg in node.args]
        keywords = {keyword.arg: self._value(keyword.value) for keyword in node.keywords}
        name = node.func.id if isinstance(node.func, ast.Name) and not self._key(node.func.id)[0] else ""
        match self._defined.get(name):
            case [ast.FunctionDef(args=takes) as callee] if not takes.vararg and not takes.kwarg:
                if None not in keywords and not any(isinstance(arg, ast.Starred) for arg in node.args):
                    self._run(callee)
                    names = [arg.arg for arg in (*takes.posonlyargs, *takes.args)]
                    for parameter, value in [*zip(names, args, strict=False), *keywords.items()]:
                        self._hold((callee, str(parameter)), value)
                    return self._held[callee, "return"]
        receiver, full = self._value(node.func), self._full_name(node.func)
        method = node.func.attr if isinstance(node.func, ast.Attribute) and not full else ""
        if method and not any(_defines(each, method) for group in self._defined.values() for each in group):
            return self._library_call(node, f"numpy.{method}", [receiver, *args], keywords, is_method=True)
        if full:
            return self._library_call(node, full, args, keywords, is_method=False)
        self._write(_NONE.union(receiver, *args, *keywords.values()), through_containers=True)
        return _NONE

    def _library_call(
        self, node: ast.Call, name: str, args: list[Aliases], keywords: dict[str | None, Aliases], is_method: bool
    ) -> Aliases:
        module, last = name.partition(".")[0], name.rpartition(".")[2]
        given = _NONE.union(*args, *keywords.values())
        if name in ("setattr", "delattr", "vars") and args:
            self._patch(args[0], "*")
        elif name == "vars":
            self.reflection = self.reflection or self._line
        if module == "numpy":
            outputs = [*args[_first_output(name) :], keywords.get("out", _NONE), keywords.get(None, _NONE)]
            self._write(_NONE.union(*outputs), through_containers=True)
        in_place = "overwrite_input" in keywords or "copy" in keywords
        if module in _READING_MODULES or (name in ("copy.deepcopy", "numpy.array") and not in_place):
            return _NONE
        last = last if module in ("numpy", "copy", name) else ""
        if not in_place and last in _READS:
            return _NONE
        if not in_place and last == "copy":
            return self._copied(given)
        if name in ("list", "tuple", "sorted", "reversed", "iter"):
            return self._wrapped(self._item(given))
        if name in ("zip", "enumerate", "itertools.product"):
            return self._wrapped(self._wrapped(self._item(given)))
        if last in _PICKS:
            return self._item(given) | (given if len(node.args) > 1 else _NONE)
        if last in _VIEWS or (module == "numpy" and not (is_method or in_place or last in _WRITING_NUMPY)):
            whole = frozenset(alias._replace(wraps=0) for alias in given)
            return _NONE if isinstance(_numpy_object(name), np.ufunc) else given | whole | self._wrapped(given)
        self._write(args[0] if is_method else _NONE)
        self._write(_NONE.union(*args[is_method:], *keywords.values()), through_containers=True)
        return self._item(args[0]) if is_method else _NONE


def _defines(definition: ScopeNode, method: str) -> bool:
    return isinstance(definition, ast.ClassDef) and any(name == method for name, _ in bound_names(definition.body))


def _numpy_object(name: str) -> object:
    found: object = np
    for part in name.split(".")[1:]:
        found = getattr(found, part, None)
    return found


def _first_output(name: str) -> int:
    """The position from which a NumPy function's arguments are results."""
    function = _numpy_object(name)
    if isinstance(function, np.ufunc):
        return function.nin
    if callable(function):
        with suppress(ValueError):
            return [*inspect.signature(function).parameters].index("out")
    return 2 if name.endswith((".dot", ".concatenate")) else _DEEPEST
