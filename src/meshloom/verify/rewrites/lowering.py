"""Lowering: each call's product or loops compute what its group did, on the same tensors."""

from msgspec import msgpack

from meshloom.ir.function import Function
from meshloom.ir.gemm import Gemm
from meshloom.ir.graph import Call, Graph
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.workload import Options, Workload
from meshloom.verify.findings import Findings, Refuted, blaming, require
from meshloom.verify.operations import loops, matmul
from meshloom.verify.steps import identical, same_tensors


def check(before: Workload, step: Rewrite, options: Options, findings: Findings) -> None:
    fused, lowered = same_tensors(before, step)
    require(len(fused.nodes) == len(lowered.nodes), "lowering drops or adds a call")
    done = set()
    for old, new in zip(fused.nodes, lowered.nodes, strict=True):
        if not isinstance(old, Call) or not isinstance(new, Call):
            raise Refuted("only a graph of calls is lowered")
        with blaming(f"in the lowering of '{old.name}',"):
            bound = _bound(old, new)
            if (key := msgpack.encode((old.callee, new.callee, bound))) not in done:
                _check_call(old, new, bound, options.ordered_floats, findings)
                done.add(key)
        findings.steps += 1


def _bound(old: Call, new: Call) -> dict[str, str]:
    """The group's tensor for each of the new callee's operands."""
    if not isinstance(new.callee, Gemm) or isinstance(old.callee, Gemm):
        require((old.reads, old.writes) == (new.reads, new.writes), "other tensors are bound")
        return {}
    require(list(new.writes) == ["C"] and "C" not in new.reads, "a product writes only C")
    require(list(old.writes.values()) == [new.writes["C"]], "another tensor is written")
    require(set(new.reads.values()) <= set(old.reads.values()), "another tensor is read")
    names = {tensor: name for name, tensor in (old.reads | old.writes).items()}
    return {operand: names[tensor] for operand, tensor in (new.reads | new.writes).items()}


def _check_call(old: Call, new: Call, bound: dict[str, str], ordered: bool, findings: Findings) -> None:
    match old.callee, new.callee:
        case Graph() as group, Gemm() as gemm:
            matmul.check(group, gemm, bound, findings)
        case Graph() as group, Function() as function:
            loops.check(group, function, ordered, findings)
        case _:
            require(identical(old.callee, new.callee), "the callee is changed")
