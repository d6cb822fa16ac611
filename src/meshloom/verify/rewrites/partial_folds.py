"""Partial folds: two operations in a row, through a new tensor that loses no digit, are together one of the source."""

from meshloom.ir.rewrites import Rewrite
from meshloom.ir.workload import Options, Workload
from meshloom.verify.findings import Findings, require
from meshloom.verify.operations import may_reassociate, tensors_of
from meshloom.verify.operations.canonical import canonical
from meshloom.verify.rewrites.splitting import as_one, holds
from meshloom.verify.steps import doubled, graphs


def check(before: Workload, step: Rewrite, options: Options, findings: Findings) -> None:
    tensors, ordered = tensors_of(*graphs(step.result)), options.ordered_floats
    same = {name: name for name in tensors}
    for node, partial, final in doubled(before, step, findings):
        whole, what = as_one(partial, final), f"the parts of '{node.name}' do not add up to it"
        require(holds(tensors[partial.result.tensor], tensors[node.result.tensor]), what)
        require(whole and canonical(whole, same, ordered) == canonical(node, same, ordered), what)
        may_reassociate(node.combiner, ordered, findings)
