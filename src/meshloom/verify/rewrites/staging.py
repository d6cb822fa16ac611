"""Staging: an operation writes a new tensor of the same format, and a copy puts that where the operation did."""

from msgspec.structs import replace

from meshloom.ir.rewrites import Rewrite
from meshloom.ir.workload import Options, Workload
from meshloom.verify.findings import Findings, require
from meshloom.verify.operations import copied, tensors_of
from meshloom.verify.steps import doubled, graphs, identical


def check(before: Workload, step: Rewrite, options: Options, findings: Findings) -> None:
    tensors = tensors_of(*graphs(step.result))
    for node, first, copy in doubled(before, step, findings):
        between, what = first.result, f"staging changes what '{node.name}' does"
        require(tensors[between.tensor].precision == tensors[node.result.tensor].precision, what)
        same = identical(replace(first, result=node.result), node)
        require(between.shape == node.sizes and same, what)
        kept = [axis for axis, kind in enumerate(node.iterators) if kind != "reduce"]
        read, written = (replace(each, axes=tuple(each.axes[axis] for axis in kept)) for each in (between, node.result))
        only = copied(copy)
        require(only and (only.layout, copy.result, copy.iterators) == (read, written, ("parallel",) * len(kept)), what)
