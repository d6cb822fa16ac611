"""Traversals of a function's statements and expressions."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import NamedTuple

from meshloom.errors import Span
from meshloom.ir.function import Apply, Assign, Check, Const, Expr, For, Function, If, Load, Stmt, Store, Var, While

Body = tuple[Stmt, ...]


def blocks(statement: Stmt) -> tuple[Body, ...]:
    """The bodies that a statement holds."""
    if isinstance(statement, If):
        return statement.then, statement.otherwise
    return (statement.body,) if isinstance(statement, For | While) else ()


def statements(body: Iterable[Stmt]) -> Iterator[Stmt]:
    """Every statement at any depth, each before those that it holds."""
    pending = list(body)[::-1]
    while pending:
        statement = pending.pop()
        yield statement
        for block in reversed(blocks(statement)):
            pending += reversed(block)


def loops(body: Iterable[Stmt]) -> list[For | While]:
    return [statement for statement in statements(body) if isinstance(statement, For | While)]


def operands(statement: Stmt) -> tuple[Expr, ...]:
    """The expressions that a statement evaluates itself."""
    match statement:
        case Assign():
            return (statement.value,)
        case Store():
            return (*statement.index, statement.value)
        case For():
            return statement.start, statement.stop
    return (statement.condition,)


def expressions(body: Iterable[Stmt]) -> list[Expr]:
    """The operands of every statement at any depth."""
    return [operand for statement in statements(body) for operand in operands(statement)]


def parts(*expressions: Expr) -> Iterator[Expr]:
    """The expressions and all their subexpressions."""
    pending = list(expressions)
    while pending:
        expression = pending.pop()
        yield expression
        if isinstance(expression, Apply):
            pending += expression.args
        elif isinstance(expression, Load):
            pending += expression.index


def reads(*expressions: Expr) -> set[str]:
    """The variables and arrays that the expressions read."""
    inner = list(parts(*expressions))
    variables = {part.name for part in inner if isinstance(part, Var)}
    return variables | {part.array for part in inner if isinstance(part, Load)}


def writes(body: Iterable[Stmt]) -> set[str]:
    """The variables and arrays that a body assigns or stores to."""
    inner = list(statements(body))
    assigned = {statement.target.name for statement in inner if isinstance(statement, Assign)}
    return assigned | {statement.array for statement in inner if isinstance(statement, Store)}


def varying(body: Sequence[Stmt]) -> set[str]:
    """All that a body writes, and the variables of its loops."""
    return writes(body) | {loop.var for loop in loops(body) if isinstance(loop, For)}


def names(function: Function) -> set[str]:
    """Every name that a function uses."""
    declared = {each.name for own in (function.scalars, function.arrays, function.results) for each in own}
    return declared | varying(function.body) | reads(*expressions(function.body))


def substitute(expression: Expr, values: Mapping[str, Expr]) -> Expr:
    if isinstance(expression, Var):
        return values.get(expression.name, expression)
    return with_children(expression, lambda child: substitute(child, values))


def with_children(expression: Expr, change: Callable[[Expr], Expr]) -> Expr:
    """The expression with `change` applied to each of its arguments or indexes."""
    if isinstance(expression, Load):
        return Load(expression.array, tuple(map(change, expression.index)), expression.span)
    if isinstance(expression, Apply):
        return Apply(expression.op, tuple(map(change, expression.args)), expression.span)
    return expression


def rewritten(body: Body, change: Callable[[Expr], Expr]) -> Body:
    """The body with `change` applied to the operands of every statement at any depth."""
    return tuple(with_blocks(with_operands(each, change), lambda block: rewritten(block, change)) for each in body)


def in_loops(names: Sequence[str], lengths: Sequence[int], body: Body, span: Span) -> Body:
    """The body inside loops that count from 0, the first of them outermost."""
    for name, length in reversed(list(zip(names, lengths, strict=True))):
        body = (For(name, Const(0), Const(length), 1, body, span),)
    return body


def with_operands(statement: Stmt, change: Callable[[Expr], Expr]) -> Stmt:
    """The statement with `change` applied to each of its own expressions."""
    span = statement.span
    match statement:
        case Assign():
            return Assign(statement.target, change(statement.value), span)
        case Store():
            return Store(statement.array, tuple(map(change, statement.index)), change(statement.value), span)
        case If():
            return If(change(statement.condition), statement.then, statement.otherwise, span)
        case For():
            return For(
                statement.var, change(statement.start), change(statement.stop), statement.step, statement.body, span
            )
        case While():
            return While(change(statement.condition), statement.body, span)
    return Check(change(statement.condition), statement.message, span)


def with_blocks(statement: Stmt, change: Callable[[Body], Body]) -> Stmt:
    """The statement with `change` applied to each body that it holds."""
    span = statement.span
    match statement:
        case If():
            return If(statement.condition, change(statement.then), change(statement.otherwise), span)
        case For():
            return For(statement.var, statement.start, statement.stop, statement.step, change(statement.body), span)
        case While():
            return While(statement.condition, change(statement.body), span)
    return statement


class Effect(NamedTuple):
    """The names that a statement may change, itself or in its blocks, and those that it reads itself."""

    written: Set[str]
    read: Set[str]


def feeding(wanted: Set[str], effects: Sequence[Effect]) -> set[str]:
    """`wanted`, and the names whose values can reach those."""
    found = set(wanted)
    while more := {name for written, read in effects if written & found for name in read} - found:
        found |= more
    return found


def accesses(body: Iterable[Stmt]) -> Iterator[Load | Store]:
    """Every load and store, in the order of the text. A store follows the loads of its operands."""
    for statement in statements(body):
        yield from (part for part in parts(*operands(statement)) if isinstance(part, Load))
        if isinstance(statement, Store):
            yield statement
