"""Scalars give way to the constants and loop indexes that they hold, and loops count from another start.

The two functions are walked side by side. They have the same statements, and each operand has the same value on both
sides, so by induction every scalar and array has. A loop's new index is the old one less the gap between their starts,
and it must reach the body for the same iterations.
"""

from collections.abc import Mapping

from msgspec.structs import replace

from meshloom.ir import walk
from meshloom.ir.function import Apply, Const, Expr, For, If, Load, Stmt, Var, While
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.walk import Body
from meshloom.ir.workload import Options, Workload
from meshloom.verify import instances
from meshloom.verify.findings import Findings, require
from meshloom.verify.instances import shape_of
from meshloom.verify.scalars import Scalars
from meshloom.verify.steps import functions

Shifts = Mapping[str, Expr]
"""The old indexes that are gone, in terms of the new."""


def check(before: Workload, step: Rewrite, options: Options, findings: Findings) -> None:
    before, after = functions(before, step.result)
    require(replace(after, body=()) == replace(before, body=()), "propagation changes more than the body")
    _BothVersions(walk.names(before)).block(before.body, after.body, Scalars.of(before), {})
    findings.steps += instances.count(before.body)


class _BothVersions:
    def __init__(self, taken: set[str]) -> None:
        self._taken = taken

    def block(self, olds: Body, news: Body, scalars: Scalars, shifts: Shifts) -> None:
        require(len(olds) == len(news), "propagation adds or drops a statement")
        for old, new in zip(olds, news, strict=True):
            if shifts or repr(old) != repr(new):
                self._statement(old, new, scalars, shifts)
            scalars.after(new)

    def _statement(self, old: Stmt, new: Stmt, scalars: Scalars, shifts: Shifts) -> None:
        fault = f"propagation changes the statement at line {old.span.line}"
        old = walk.with_operands(old, lambda operand: walk.substitute(operand, shifts))
        if isinstance(old, For) and isinstance(new, For) and old.var != new.var:
            self._shifted(old, new, scalars, shifts, fault)
            return
        require(shape_of(_bare(old)) == shape_of(_bare(new)), fault)
        here = scalars.without(walk.writes([old]) if isinstance(old, While) else set())
        for one, other in zip(walk.operands(old), walk.operands(new), strict=True):
            require(_same(here.reduced(one), here.reduced(other), here), fault)
        require(not isinstance(old, For) or old.var not in shifts, fault)
        for olds, news in zip(walk.blocks(old), walk.blocks(new), strict=True):
            self.block(olds, news, here.inside(new) if isinstance(new, For) else here.without(set()), shifts)

    def _shifted(self, old: For, new: For, scalars: Scalars, shifts: Shifts, fault: str) -> None:
        """The new loop may run further, if a guard round its body holds for just the old iterations."""
        require(new.var not in self._taken and old.step == new.step and old.var not in walk.writes(old.body), fault)
        start, stop, first, last = map(scalars.reduced, (old.start, old.stop, new.start, new.stop))
        require(all(map(scalars.text, (start, stop, first, last))), fault)
        index = Apply("add", (Var(new.var, "int"), Apply("sub", (start, first), old.span)), old.span)
        inner, sign, body, guard = scalars.inside(new), "<" if old.step > 0 else ">", new.body, "0 = 0"
        if _is_guarded(new.body, old.body):
            (branch,) = new.body
            assert isinstance(branch, If)
            body, guard = branch.then, _truth(inner.reduced(branch.condition), inner, fault)
        runs = f"{inner.text(index)} {sign} {inner.text(stop)}"
        require(inner.implies(f"(({runs}) and ({guard})) or (not ({runs}) and not ({guard}))"), fault)
        longer = "<=" if old.step > 0 else ">="
        lengths = (f"{scalars.text(end)} - {scalars.text(origin)}" for end, origin in ((stop, start), (last, first)))
        require(scalars.implies(f" {longer} ".join(lengths)), fault)
        self.block(old.body, body, inner, {**shifts, old.var: index})


def _is_guarded(news: Body, olds: Body) -> bool:
    """Whether a branch has come round a body."""

    def branches(body: Body) -> int:
        """How many stand one right inside the other."""
        match body:
            case (If(then=then, otherwise=()),):
                return 1 + branches(then)
        return 0

    return branches(news) > branches(olds)


def _truth(condition: Expr, scalars: Scalars, fault: str) -> str:
    if isinstance(condition, Const):
        return f"{condition.value} != 0"
    found = instances.condition_text(condition, instances.indexes(scalars.loops))
    require(found, fault)
    return str(found)


def _bare(statement: Stmt) -> Stmt:
    return walk.with_blocks(walk.with_operands(statement, lambda _: Const(0)), lambda _: ())


def _same(old: Expr, new: Expr, scalars: Scalars) -> bool:
    if shape_of(old) == shape_of(new) or (scalars.facts and scalars.implies("0 = 1")):
        return True
    if (first := scalars.text(old)) and (second := scalars.text(new)):
        return scalars.implies(f"{first} = {second}")
    match old, new:
        case (Apply(one, olds), Apply(other, news)) | (Load(one, olds), Load(other, news)):
            alike = one == other and len(olds) == len(news)
            return alike and all(_same(*pair, scalars) for pair in zip(olds, news, strict=True))
    return False
