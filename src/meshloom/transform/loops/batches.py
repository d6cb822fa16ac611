"""Runs a few iterations of an innermost loop in each trip, whatever its bounds are.

Their loads can then all go first, and take from the batch's stores by comparing addresses. So a recurrence through an
element that data choose passes through its memory unit once for the batch.
"""

from collections.abc import Collection
from itertools import count

from msgspec.structs import replace

from meshloom.analysis import variables
from meshloom.analysis.polyhedra import size
from meshloom.ir import walk
from meshloom.ir.function import Apply, Const, For, Function, If, Stmt, Var
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.walk import Body
from meshloom.transform.loops.propagation import Known
from meshloom.transform.loops.unrolling import MAX_STATEMENTS


def batched(function: Function, places: Collection[int], factor: int) -> Rewrite | None:
    """For those of the loops with these statement numbers that load what they store."""
    numbers, notes = count(), []
    sizes = Known.on_entry(function)
    for statement in function.body:
        sizes.forget(statement)

    def block(body: Body) -> Body:
        return tuple(map(rewritten, body))

    def rewritten(statement: Stmt) -> Stmt:
        is_chosen = next(numbers) in places
        statement = walk.with_blocks(statement, block)
        if not (is_chosen and isinstance(statement, For) and _can_batch(statement, factor, sizes)):
            return statement
        notes.append(f"the loop at line {statement.span.line} runs in batches of {factor}")
        return _in_batches(statement, factor, sizes)

    body = block(function.body)
    return Rewrite("batching", replace(function, body=body), tuple(dict.fromkeys(notes))) if notes else None


def _length(loop: For, sizes: Known) -> int | None:
    start, stop = sizes.constant(loop.start), sizes.constant(loop.stop)
    return None if start is None or stop is None else len(range(start, stop, loop.step))


def _can_batch(loop: For, factor: int, sizes: Known) -> bool:
    """A short loop must leave no batch part empty."""
    if (length := _length(loop, sizes)) is not None and length < factor**2 and length % factor:
        return False
    is_steady = walk.reads(loop.stop).isdisjoint(walk.writes(loop.body))
    recurs = not variables.stored(loop.body).isdisjoint(variables.loaded(loop.body))
    return is_steady and recurs and not walk.loops(loop.body) and size(loop.body) * factor <= MAX_STATEMENTS


def _in_batches(loop: For, factor: int, sizes: Known) -> For:
    """An iteration that the last batch may not have gets a guard."""
    length, span = _length(loop, sizes), loop.span
    sure = 1 if length is None else length % factor or factor
    body = list(loop.body)
    for number in range(1, factor):
        index = Apply("add", (Var(loop.var, "int"), Const(number * loop.step)), span)
        copy = walk.rewritten(loop.body, lambda each, index=index: walk.substitute(each, {loop.var: index}))  # type: ignore[misc]
        runs = Apply("lt", (index, loop.stop) if loop.step > 0 else (loop.stop, index), span)
        body += copy if number < sure else [If(runs, copy, (), span)]
    return replace(loop, step=loop.step * factor, body=tuple(body))
