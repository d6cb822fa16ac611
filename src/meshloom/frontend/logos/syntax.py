"""The tree of a LOGOS program. Every node has the place where it was written."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from meshloom.errors import Span, suggest
from meshloom.frontend.logos.runtime import BUILTINS

MAIN = "Main"


class Type(NamedTuple):
    """`element` under `rank` levels of Seq. A `refinement` is the condition after `where`."""

    element: str
    rank: int = 0
    refinement: "Expr | None" = None


class Literal(NamedTuple):
    value: int | float | str | None
    span: Span


class Name(NamedTuple):
    name: str
    span: Span


class Operation(NamedTuple):
    """An operator or a builtin, by its name in `runtime.OPERATIONS`; or `and`, `or`, `item`, `list` or `format`."""

    op: str
    args: tuple["Expr", ...]
    span: Span


class Call(NamedTuple):
    name: str
    args: tuple["Expr", ...]
    span: Span


class Empty(NamedTuple):
    type: Type
    span: Span


class Between(NamedTuple):
    """`low <= middle < high`, which evaluates its middle once."""

    ops: tuple[str, str]
    args: tuple["Expr", ...]
    span: Span


Expr = Literal | Name | Operation | Call | Empty | Between


class Let(NamedTuple):
    name: str
    value: Expr
    type: Type | None
    span: Span


class Set(NamedTuple):
    """`target` is a name or an item. With `binds`, a name that is new is bound."""

    target: Expr
    value: Expr
    binds: bool
    span: Span


class Swap(NamedTuple):
    one: Expr
    other: Expr
    span: Span


class Push(NamedTuple):
    value: Expr
    target: Expr
    span: Span


class Pop(NamedTuple):
    target: Expr
    into: str | None
    span: Span


class If(NamedTuple):
    condition: Expr
    then: "Statements"
    otherwise: "Statements"
    span: Span


class While(NamedTuple):
    condition: Expr
    body: "Statements"
    span: Span


class Count(NamedTuple):
    name: str
    low: Expr
    high: Expr
    body: "Statements"
    span: Span


class Each(NamedTuple):
    name: str
    items: Expr
    body: "Statements"
    span: Span


class Break(NamedTuple):
    span: Span


class Return(NamedTuple):
    value: Expr | None
    span: Span


class Show(NamedTuple):
    value: Expr
    span: Span


class Assert(NamedTuple):
    condition: Expr
    span: Span


class Do(NamedTuple):
    call: Expr
    span: Span


Stmt = Let | Set | Swap | Push | Pop | If | While | Count | Each | Break | Return | Show | Assert | Do
Statements = tuple[Stmt, ...]


class Parameter(NamedTuple):
    name: str
    type: Type
    mutable: bool
    span: Span


class Definition(NamedTuple):
    """A function; a native one has no body. `ensures` are checked when it returns."""

    name: str
    parameters: tuple[Parameter, ...]
    returns: Type | None
    body: Statements | None
    ensures: tuple[Assert, ...]
    span: Span


@dataclass
class Program:
    functions: dict[str, Definition] = field(default_factory=dict)
    natives: dict[str, Definition] = field(default_factory=dict)
    main: Statements | None = None

    def kernel(self, name: str) -> Definition | None:
        """A function to compile. Main is one with no parameters, which returns what its last statement shows."""
        if name in self.functions or name != MAIN or not self.main:
            return self.functions.get(name)
        *body, last = self.main
        ending = Return(last.value, last.span) if isinstance(last, Show) else last
        return Definition(MAIN, (), None, (*body, ending), (), self.main[0].span)

    def miscalled(self, call: Call) -> str:
        """What is wrong with a call that is not of native code, if anything."""
        if not (function := self.functions.get(call.name)):
            return f"unknown function '{call.name}'; {suggest(call.name, [*self.functions, *BUILTINS])}"
        count = len(function.parameters)
        return "" if len(call.args) == count else f"'{call.name}' takes {count} arguments, not {len(call.args)}"

    def calls(self) -> dict[str, set[str]]:
        return {
            name: {node.name for node in nodes(function) if isinstance(node, Call)}
            for name, function in self.functions.items()
        }


def nodes(tree: object) -> Iterator[object]:
    """The tuples in a tree, at any depth."""
    pending = [tree]
    while pending:
        node = pending.pop()
        if isinstance(node, tuple) and not isinstance(node, Span):
            yield node
            pending += node


def names_in(tree: object) -> set[str]:
    return {node.name for node in nodes(tree) if isinstance(node, Name)}


def place(target: Expr) -> tuple[Name, tuple[Expr, ...]] | None:
    """The variable that an item belongs to, and the indexes from the outside in."""
    indexes: tuple[Expr, ...] = ()
    while isinstance(target, Operation) and target.op == "item":
        indexes = (target.args[1], *indexes)
        target = target.args[0]
    return (target, indexes) if isinstance(target, Name) else None


def changed_by(statement: Set | Push | Pop | Swap) -> list[str]:
    """The variables that it changes, or an item of which it changes."""
    targets = (statement.one, statement.other) if isinstance(statement, Swap) else (statement.target,)
    return [found[0].name for found in map(place, targets) if found]


def changed_names(tree: object) -> set[str]:
    """The variables that statements may change, short of calling a function."""
    return {name for node in nodes(tree) if isinstance(node, Set | Push | Pop | Swap) for name in changed_by(node)}
