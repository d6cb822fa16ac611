"""Writes out the iterations of a loop round whole nests, such as a time loop, so that each nest can be raised."""

from collections.abc import Collection

from msgspec.structs import replace

from meshloom.analysis import variables
from meshloom.ir import walk
from meshloom.ir.affine import linear
from meshloom.ir.function import Assign, Const, For, Function, Stmt, Var
from meshloom.ir.rewrites import Rewrite


def unroll(function: Function, chosen: Collection[Stmt], limit: int) -> Rewrite | None:
    """Unrolls those of the `chosen` statements of the body that are counted loops round other loops, unless the body
    would then have more than `limit` loops."""
    assigned = walk.writes(function.body)
    sizes = {name: value for name, value in variables.sizing(function).items() if name not in assigned}
    body, places, notes = list[Stmt](), list[int](), list[str]()
    for place, loop in enumerate(function.body):
        if isinstance(loop, For) and any(loop is each for each in chosen) and (inner := walk.loops(loop.body)):
            start, stop = linear(loop.start), linear(loop.stop)
            if start and stop and sizes.keys() >= {*start.unknowns, *stop.unknowns}:
                values = range(start.at(sizes), stop.at(sizes), loop.step)
                if (limit := limit - len(values[: limit + 1]) * len(inner)) < 0:
                    return None
                body += (
                    each for at in values for each in (Assign(Var(loop.var, "int"), Const(at), loop.span), *loop.body)
                )
                places.append(place)
                notes.append(f"the {len(values)} iterations of line {loop.span.line}")
                continue
        body.append(loop)
    return (
        Rewrite("unrolling", replace(function, body=tuple(body)), (*notes,), {"loops": (*places,)}) if places else None
    )
