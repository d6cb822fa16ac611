"""Removes what neither reaches a result nor can stop the run."""

from collections.abc import Iterable

from meshloom.frontend.core.terms import can_fail, negated
from meshloom.ir import walk
from meshloom.ir.function import Assign, For, If, Stmt, While
from meshloom.ir.walk import Body


def prune(body: Body, results: Iterable[str]) -> Body:
    return _block(body, set(results), {})


def _block(body: Body, live: set[str], at_heads: dict[int, set[str]]) -> Body:
    """Walks backwards, turning `live` from what is read after the block into what is read from its start on."""
    kept: list[Stmt] = []
    for statement in reversed(body):
        needed = can_fail(*walk.operands(statement))
        if isinstance(statement, Assign):
            needed |= statement.target.name in live
            live.discard(statement.target.name)
        elif isinstance(statement, If):
            statement = _branch(statement, live, at_heads)
            needed |= bool(statement.then)
        elif isinstance(statement, For | While):
            statement = _loop(statement, live, at_heads)
            needed |= isinstance(statement, While) or any(walk.blocks(statement))
        else:
            needed = True
        if needed:
            live |= walk.reads(*walk.operands(statement))
            kept.append(statement)
    return tuple(reversed(kept))


def _branch(node: If, live: set[str], at_heads: dict[int, set[str]]) -> If:
    other = set(live)
    then, otherwise = _block(node.then, live, at_heads), _block(node.otherwise, other, at_heads)
    live |= other
    if otherwise and not then:
        return If(negated(node.condition, node.span), otherwise, (), node.span)
    return If(node.condition, then, otherwise, node.span)


def _loop(node: For | While, live: set[str], at_heads: dict[int, set[str]]) -> Stmt:
    """`at_heads` keeps each loop's set between visits, so that a deep nest is not walked exponentially often."""
    head = at_heads.setdefault(id(node), set())
    head |= live | (walk.reads(node.condition) if isinstance(node, While) else set())
    while True:
        inside = set(head)
        body = _block(node.body, inside, at_heads)
        inside -= {node.var} if isinstance(node, For) else set()
        if inside <= head:
            break
        head |= inside
    live |= head
    return walk.with_blocks(node, lambda _: body)
