"""Writes out the iterations of a loop round whole nests, such as a time loop or the passes of an FFT."""

from collections.abc import Collection, Iterator
from itertools import islice

from msgspec.structs import replace

from meshloom.ir import walk
from meshloom.ir.function import Assign, Const, For, Function, Stmt, Var, While
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.walk import Body
from meshloom.transform.loops.propagation import Known


def unroll(function: Function, chosen: Collection[Stmt], limit: int) -> Rewrite | None:
    """Unrolls those of the `chosen` statements of the body that are loops round other loops, and that constants and
    sizes alone steer, unless the body would then have more than `limit` loops."""
    known, body, places, notes = Known.on_entry(function), list[Stmt](), list[int](), list[str]()
    for place, loop in enumerate(function.body):
        written: Body = (loop,)
        if isinstance(loop, For | While) and any(loop is each for each in chosen) and (inner := walk.loops(loop.body)):
            iterations = list(islice(_iterations(loop, known.copy()), limit // len(inner) + 1))
            if None not in iterations:
                if (limit := limit - len(iterations) * len(inner)) < 0:
                    return None
                written = tuple(each for iteration in iterations for each in iteration or ())
                places.append(place)
                notes.append(f"the {len(iterations)} iterations of line {loop.span.line}")
        for statement in written:
            known.run(statement)
        body += written
    return (
        Rewrite("unrolling", replace(function, body=tuple(body)), (*notes,), {"loops": (*places,)}) if places else None
    )


def _iterations(loop: For | While, known: Known) -> Iterator[Body | None]:
    """The statements of each. It ends with None where data decide whether there is another."""
    if isinstance(loop, For):
        start, stop = known.constant(loop.start), known.constant(loop.stop)
        if start is None or stop is None:
            yield None
        else:
            index = Var(loop.var, "int")
            yield from ((Assign(index, Const(at), loop.span), *loop.body) for at in range(start, stop, loop.step))
        return
    while goes := known.constant(loop.condition):
        yield loop.body
        for statement in loop.body:
            known.run(statement)
    if goes is None:
        yield None
