"""Masked scans: a last iterator takes the scan's place in all that is read, and terms past the result's are void."""

from msgspec.structs import replace

from meshloom.ir import walk
from meshloom.ir.function import Apply, Const
from meshloom.ir.graph import Operation, index
from meshloom.ir.layout import Digit
from meshloom.ir.ops import IDENTITIES, ORDER_DEPENDENT
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.workload import Options, Workload
from meshloom.verify.findings import Findings, Refuted, require
from meshloom.verify.steps import identical, same_tensors


def check(before: Workload, step: Rewrite, options: Options, findings: Findings) -> None:
    source, result = same_tensors(before, step)
    for old, new in zip(source.nodes, result.nodes, strict=True):
        findings.steps += 1
        if not identical(old, new):
            if not (isinstance(old, Operation) and isinstance(new, Operation) and _is_masked(old, new)):
                raise Refuted(f"masking changes what '{old.name}' gives")
            require(not options.ordered_floats or old.combiner not in ORDER_DEPENDENT, "a float sum is reordered")


def _is_masked(scan: Operation, fold: Operation) -> bool:
    count, axis, (*steps, last) = len(scan.iterators), scan.iterators.index("scan"), fold.body
    still, value = (Digit(scan.sizes[axis], 0),), scan.body[-1].target
    if set(scan.iterators[:axis] + scan.iterators[axis + 1 :]) - {"parallel"} or fold.combiner != scan.combiner:
        return False
    if (fold.iterators, fold.result) != (
        ("parallel",) * count + ("reduce",),
        replace(scan.result, axes=(*scan.result.axes, still)),
    ):
        return False
    for ours, theirs in zip(fold.reads, scan.reads, strict=True):
        *axes, summed = ours.layout.axes
        unmoved, axes[axis] = axes[axis], summed
        if unmoved != still or replace(ours, layout=replace(ours.layout, axes=tuple(axes))) != theirs:
            return False
    renamed = [replace(step, value=walk.substitute(step.value, {index(axis).name: index(count)})) for step in scan.body]
    match last.value:
        case Apply("fselect" | "select", (Apply("le", compared), kept, Const(void))):
            masked = (compared, kept, void) == ((index(count), index(axis)), value, IDENTITIES[scan.combiner])
            return masked and last.target.kind == value.kind and identical(steps, renamed)
    return False
