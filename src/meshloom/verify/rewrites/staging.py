"""Staging: an operation writes a new tensor of the same format, and a copy puts that where the operation did."""

from msgspec import msgpack
from msgspec.structs import replace

from meshloom.ir.function import Assign, Var
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.workload import Options, Workload
from meshloom.verify.findings import Findings, Refuted, require
from meshloom.verify.operations import tensors_of
from meshloom.verify.steps import doubled, graphs


def check(before: Workload, step: Rewrite, options: Options, findings: Findings) -> None:
    tensors = tensors_of(*graphs(step.result))
    for node, first, copy in doubled(before, step, findings):
        between, what = first.result, f"staging changes what '{node.name}' does"
        require(tensors[between.tensor].precision == tensors[node.result.tensor].precision, what)
        same = msgpack.encode(replace(first, result=node.result)) == msgpack.encode(node)
        require(between.shape == node.sizes and same, what)
        kept = [axis for axis, kind in enumerate(node.iterators) if kind != "reduce"]
        read, written = (replace(each, axes=tuple(each.axes[axis] for axis in kept)) for each in (between, node.result))
        match copy.reads, copy.body:
            case [only], [Assign(value=Var(name))] if name == only.name and not only.lookup:
                require((only.layout, copy.result, copy.iterators) == (read, written, ("parallel",) * len(kept)), what)
            case _:
                raise Refuted(what)
