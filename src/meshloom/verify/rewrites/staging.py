"""Staging: an operation writes a new tensor of the same format, and a copy puts that where the operation did."""

from msgspec import msgpack
from msgspec.structs import replace

from meshloom.ir.function import Assign, Var
from meshloom.ir.graph import Operation
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.workload import Options, Workload
from meshloom.verify.findings import Findings, Refuted, require
from meshloom.verify.operations import check_form, graphs, tensors_of


def check(before: Workload, step: Rewrite, options: Options, findings: Findings) -> None:
    source, staged = graphs(before, step.result)
    old, new = tensors_of(source), tensors_of(staged)
    require(staged.scalars == source.scalars and old.items() <= new.items(), "staging changes a tensor or a scalar")
    require(all(new[name].role == "temporary" for name in new.keys() - old.keys()), "staging adds an argument")
    nodes = iter(staged.nodes)
    for node in source.nodes:
        findings.steps += 1
        if msgpack.encode(first := next(nodes)) == msgpack.encode(node):
            continue
        copy = next(nodes)
        if not (isinstance(node, Operation) and isinstance(first, Operation) and isinstance(copy, Operation)):
            raise Refuted(f"staging changes the call '{node.name}'")
        between, what = first.result, f"staging changes what '{node.name}' does"
        check_form(first, new)
        require(between.tensor not in old and new[between.tensor].precision == old[node.result.tensor].precision, what)
        require(
            between.shape == node.sizes and msgpack.encode(replace(first, result=node.result)) == msgpack.encode(node),
            what,
        )
        kept = [axis for axis, kind in enumerate(node.iterators) if kind != "reduce"]
        read, written = (replace(each, axes=tuple(each.axes[axis] for axis in kept)) for each in (between, node.result))
        match copy.reads, copy.body:
            case [only], [Assign(value=Var(name))] if name == only.name and not only.lookup:
                require((only.layout, copy.result, copy.iterators) == (read, written, ("parallel",) * len(kept)), what)
            case _:
                raise Refuted(what)
    require(next(nodes, None) is None, "staging adds an operation")
