"""Partial folds: two operations in a row, through a new tensor that loses no digit, are together one of the source."""

from msgspec import msgpack

from meshloom.ir.graph import Operation
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.workload import Options, Workload
from meshloom.verify.findings import Findings, Refuted, require
from meshloom.verify.operations import check_form, graphs, tensors_of
from meshloom.verify.operations.canonical import canonical
from meshloom.verify.rewrites.splitting import as_one, holds


def check(before: Workload, step: Rewrite, options: Options, findings: Findings) -> None:
    source, result = graphs(before, step.result)
    old, new = tensors_of(source), tensors_of(result)
    require(result.scalars == source.scalars and old.items() <= new.items(), "a tensor or a scalar changes")
    require(all(new[name].role == "temporary" for name in new.keys() - old.keys()), "partial folds add an argument")
    nodes, same = iter(result.nodes), {name: name for name in old}
    for node in source.nodes:
        findings.steps += 1
        if msgpack.encode(partial := next(nodes)) == msgpack.encode(node):
            continue
        final, what = next(nodes), f"the parts of '{node.name}' do not add up to it"
        if not (isinstance(node, Operation) and isinstance(partial, Operation) and isinstance(final, Operation)):
            raise Refuted(what)
        check_form(partial, new)
        require(partial.result.tensor not in old and holds(new[partial.result.tensor], old[node.result.tensor]), what)
        whole = as_one(partial, final)
        require(
            whole and canonical(whole, same, options.ordered_floats) == canonical(node, same, options.ordered_floats),
            what,
        )
        if node.combiner in ("fadd", "fmul"):
            require(not options.ordered_floats, "a float sum is reordered, against the options")
            findings.assume("float sums and products may be reassociated")
    require(next(nodes, None) is None, "partial folds add an operation")
