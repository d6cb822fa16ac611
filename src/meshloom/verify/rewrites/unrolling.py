"""Unrolling: a loop gives way to its body, once for each of its iterations, in order."""

from collections.abc import Iterator

from msgspec.structs import replace

from meshloom.ir.function import Assign, Const, Expr, For, Stmt, Var, While
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.workload import Options, Workload
from meshloom.verify.findings import Findings, Refuted, require
from meshloom.verify.scalars import Scalars
from meshloom.verify.steps import functions, identical


def check(before: Workload, step: Rewrite, options: Options, findings: Findings) -> None:
    before, after = functions(before, step.result)
    require(replace(after, body=()) == replace(before, body=()), "unrolling changes more than the body")
    written, scalars = iter(after.body), Scalars.of(before)
    for place, source in enumerate(before.body):
        for statement in _iterations(source, scalars) if place in step.witness["loops"] else [source]:
            require(identical(statement, next(written, None)), "unrolling changes a statement")
            scalars.after(statement)
            findings.steps += 1
    require(next(written, None) is None, "unrolling adds a statement")


def _iterations(loop: Stmt, scalars: Scalars) -> Iterator[Stmt]:
    """The caller brings `scalars` up to date after each statement."""

    def value(expression: Expr) -> int:
        match scalars.reduced(expression):
            case Const(int(number)):
                return number
        raise Refuted("a loop with no fixed trip count is unrolled")

    require(isinstance(loop, For | While) and loop.body, "what is unrolled is no loop")
    if isinstance(loop, For):
        for index in range(value(loop.start), value(loop.stop), loop.step):
            yield Assign(Var(loop.var, "int"), Const(index), loop.span)
            yield from loop.body
    while isinstance(loop, While) and value(loop.condition):
        yield from loop.body
