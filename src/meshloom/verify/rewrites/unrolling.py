"""Unrolling: a loop gives way to its body, once for each value of its index, in order."""

from collections.abc import Iterator

from msgspec import msgpack
from msgspec.structs import replace

from meshloom.ir import walk
from meshloom.ir.function import Apply, Assign, Const, Expr, For, Function, Stmt, Var
from meshloom.ir.ops import OPS
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.workload import Options, Workload
from meshloom.verify.findings import Findings, Refuted, require


def check(before: Workload, step: Rewrite, options: Options, findings: Findings) -> None:
    after = step.result
    if not isinstance(before, Function) or not isinstance(after, Function):
        raise Refuted("unrolling leads from a function to a function")
    require(replace(after, body=()) == replace(before, body=()), "unrolling changes more than the body")
    written = iter(after.body)
    for statement in _unrolled(before, step.witness["loops"]):
        require(msgpack.encode(statement) == msgpack.encode(next(written, None)), "unrolling changes a statement")
        findings.steps += 1
    require(next(written, None) is None, "unrolling adds a statement")


def _unrolled(function: Function, places: tuple[int | str, ...]) -> Iterator[Stmt]:
    fixed = {*function.sizes} - walk.writes(function.body)
    sizes = {scalar.name: scalar.value for scalar in function.scalars if scalar.name in fixed}

    def value(bound: Expr) -> int:
        match bound:
            case Const(int(number)):
                return number
            case Var(name, "int") if name in sizes:
                return int(sizes[name])
            case Apply("add" | "sub" | "mul" as op, args):
                return int(OPS[op].meaning(*map(value, args)))
        raise Refuted("a loop with no fixed trip count is unrolled")

    for place, statement in enumerate(function.body):
        if place in places and isinstance(statement, For):
            for index in range(value(statement.start), value(statement.stop), statement.step):
                yield Assign(Var(statement.var, "int"), Const(index), statement.span)
                yield from statement.body
        else:
            yield statement
