"""Batching: a loop takes longer steps, and each trip runs the iterations that it steps over, in order.

One that may lie past the loop's end is guarded by that end, which the body must leave as it is.
"""

from msgspec.structs import replace

from meshloom.ir import walk
from meshloom.ir.function import Apply, Const, Expr, For, If, Stmt, Var
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.walk import Body
from meshloom.ir.workload import Options, Workload
from meshloom.verify import instances
from meshloom.verify.findings import Findings, require
from meshloom.verify.instances import Coefficients, shape_of
from meshloom.verify.steps import functions


def check(before: Workload, step: Rewrite, options: Options, findings: Findings) -> None:
    before, after = functions(before, step.result)
    require(replace(after, body=()) == replace(before, body=()), "batching changes more than the body")
    _block(before.body, after.body, instances.sizes(before))
    findings.steps += instances.count(after.body)


def _block(olds: Body, news: Body, sizes: dict[str, Coefficients]) -> None:
    require(len(olds) == len(news), "batching adds or drops a statement")
    for old, new in zip(olds, news, strict=True):
        if isinstance(old, For) and isinstance(new, For) and old.step != new.step:
            _batch(old, new, sizes)
            continue
        require(_head(old) == _head(new), f"batching changes the statement at line {old.span.line}")
        for blocks in zip(walk.blocks(old), walk.blocks(new), strict=True):
            _block(*blocks, sizes)


def _head(statement: Stmt) -> object:
    return shape_of(walk.with_blocks(statement, lambda _: ()))


def _batch(old: For, new: For, sizes: dict[str, Coefficients]) -> None:
    fault = f"the batches of the loop at line {old.span.line} are not its iterations"
    factor, rest = divmod(new.step, old.step)
    require(factor > 1 and not rest and _head(replace(new, step=old.step)) == _head(old), fault)
    changing = walk.varying(old.body)
    require(old.var not in changing and walk.reads(old.stop).isdisjoint({old.var, *changing}), fault)
    start, stop = (instances.sum_of(end, sizes) for end in (old.start, old.stop))
    length = None if start is None or stop is None else len(range(start.get("", 0), stop.get("", 0), old.step))
    left = new.body
    for number in range(factor):
        index: Expr = Var(old.var, "int")
        index = Apply("add", (index, Const(number * old.step)), old.span) if number else index
        iteration = _at(old, index)
        is_in_each_batch = not number or (length is not None and (length - 1) % factor >= number)
        if not is_in_each_batch:
            ends = (index, old.stop) if old.step > 0 else (old.stop, index)
            iteration = (If(Apply("lt", ends, old.span), iteration, (), old.span),)
        require(shape_of(left[: len(iteration)]) == shape_of(iteration), fault)
        left = left[len(iteration) :]
    require(not left, fault)


def _at(loop: For, index: Expr) -> Body:
    return walk.rewritten(loop.body, lambda operand: walk.substitute(operand, {loop.var: index}))
