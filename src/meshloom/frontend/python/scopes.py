"""Which nodes of a Python syntax tree belong to one scope, and which names that scope binds."""

import ast
from collections.abc import Iterable, Iterator

ScopeNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef


def own_nodes(body: Iterable[ast.AST], nested: bool = False) -> Iterator[ast.AST]:
    """The nodes of one scope, in source order. With `nested`, also those of the functions and classes inside it."""
    pending = list(body)[::-1]
    while pending:
        yield (node := pending.pop())
        if isinstance(node, ast.comprehension):
            pending += [node.iter, *node.ifs]
        elif nested or not isinstance(node, ScopeNode | ast.Lambda):
            pending += list(ast.iter_child_nodes(node))[::-1]


def bound_names(body: Iterable[ast.AST], nested: bool = False) -> Iterator[tuple[str, int]]:
    """Each name that a scope sets or deletes, with the line."""
    declared = set()
    for node in own_nodes(body, nested):
        match node:
            case ast.AnnAssign(target, value=None):
                declared.add(target)
            case ast.Name(name, ast.Store() | ast.Del()) if node not in declared:
                yield name, node.lineno
            case ast.alias(name, other) if name != "*":
                yield other or name.partition(".")[0], node.lineno
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                yield name, node.lineno
            case ast.ExceptHandler(name=str(name)) | ast.MatchAs(name=str(name)) | ast.MatchStar(str(name)):
                yield name, node.lineno
            case ast.MatchMapping(rest=str(name)):
                yield name, node.lineno
