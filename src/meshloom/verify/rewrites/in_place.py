"""In place: results go to other temporaries, and each call still reads the values that it did."""

from msgspec.structs import replace

from meshloom.ir.graph import Call, Graph
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.workload import Options, Workload
from meshloom.verify.findings import Findings, Refuted, require
from meshloom.verify.operations import check_form, tensors_of
from meshloom.verify.steps import graphs, identical


def check(before: Workload, step: Rewrite, options: Options, findings: Findings) -> None:
    """Follows which of the source's tensors each of the result's holds."""
    source, result = graphs(before, step.result)
    theirs, ours = tensors_of(source), tensors_of(result)
    lost = [name for name, each in theirs.items() if name not in ours and each.role != "temporary"]
    same = replace(source, tensors=(), nodes=()) == replace(result, tensors=(), nodes=())
    require(same and ours.items() <= theirs.items() and not lost, "writing in place changes a tensor or a scalar")
    holds = {name: name for name in ours}
    for old, new in zip(source.nodes, result.nodes, strict=True):
        if not isinstance(old, Call) or not isinstance(new, Call):
            raise Refuted("only calls write in place")
        findings.steps += 1
        wanted = _sources(old, new)
        require(
            wanted.keys() == new.reads.keys() and old.writes.keys() == new.writes.keys(), f"'{old.name}' is rebound"
        )
        for operand, name in new.reads.items():
            require(holds[name] == wanted[operand], f"'{old.name}' reads {name}, which does not hold {wanted[operand]}")
        for operand, name in new.writes.items():
            was, now = theirs[old.writes[operand]], ours[name]
            alike = (was.size, was.precision, was.role, now.role) == (now.size, now.precision, "temporary", "temporary")
            require(was == now or alike, f"'{old.name}' writes {was.name} to {name}, which is not like it")
            others = [own for own, bound in (*new.reads.items(), *new.writes.items()) if bound == name]
            require(set(others) == {operand}, f"'{old.name}' has two names for {name}")
            holds = {each: "" if held == was.name else held for each, held in holds.items()} | {name: was.name}


def _sources(old: Call, new: Call) -> dict[str, str]:
    """The source's tensor that each of the new call's operands must hold."""
    if old.callee is new.callee or identical(old.callee, new.callee):
        return old.reads
    group, merged = graphs(old.callee, new.callee)
    (operand,), (result,) = old.reads.keys() - new.reads.keys(), old.writes
    _check_merged(group, merged, operand, result, old.name)
    return {result if own == operand else own: name for own, name in old.reads.items()}


def _check_merged(group: Graph, merged: Graph, operand: str, result: str, call: str) -> None:
    """An operation reads before it writes, so an input may be the result if only the last operation touches that."""
    tensors, fault = tensors_of(group), f"'{call}' is not its group with {result} in the place of {operand}"
    *earlier, last = operations = group.operations
    was, now = tensors[operand], tensors[result]
    check_form(last, tensors)
    whole = (last.result.tensor, last.result_size, now.role) == (result, now.size, "output")
    untouched = (
        all(result not in (*each.sources, *each.destinations) for each in earlier) and result not in last.sources
    )
    constant = was.role == "input" and all(operand not in each.destinations for each in operations)
    require(whole and untouched and constant and (was.size, was.precision) == (now.size, now.precision), fault)
    expected = replace(
        group,
        tensors=tuple(replace(each, role="inout") if each == now else each for each in group.tensors if each != was),
        nodes=tuple(
            each.with_layouts(lambda layout: replace(layout, tensor=result) if layout.tensor == operand else layout)
            for each in operations
        ),
    )
    require(len(operations) == len(group.nodes) and identical(expected, merged), fault)
