"""The programs on the two sides of a logged step, as each checker under `rewrites` takes them."""

from msgspec import msgpack
from msgspec.structs import replace

from meshloom.ir.function import Function
from meshloom.ir.graph import Graph, Operation
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.workload import Workload
from meshloom.verify.findings import Findings, Refuted, require
from meshloom.verify.operations import check_form, tensors_of


def identical(a: object, b: object) -> bool:
    """To the bit, where `==` would take 0.0 for -0.0, and 1 for 1.0."""
    return msgpack.encode(a) == msgpack.encode(b)


def graphs(*programs: Workload) -> list[Graph]:
    if found := [each for each in programs if not isinstance(each, Graph)]:
        raise Refuted(f"the transformation applies to graphs, and {found[0].name} is none")
    return [each for each in programs if isinstance(each, Graph)]


def functions(*programs: Workload) -> list[Function]:
    if found := [each for each in programs if not isinstance(each, Function)]:
        raise Refuted(f"the transformation applies to functions, and {found[0].name} is none")
    return [each for each in programs if isinstance(each, Function)]


def same_tensors(before: Workload, step: Rewrite) -> tuple[Graph, Graph]:
    """The graphs on the two sides of a step that may change only their nodes."""
    source, result = graphs(before, step.result)
    require(
        replace(source, nodes=()) == replace(result, nodes=()),
        f"{step.kind.replace('_', ' ')} changes a tensor or a scalar",
    )
    return source, result


def with_temporaries(before: Workload, step: Rewrite) -> tuple[Graph, Graph]:
    """The graphs on the two sides of a step that may also add temporaries."""
    (source, result), what = graphs(before, step.result), step.kind.replace("_", " ")
    old, new = tensors_of(source), tensors_of(result)
    require(result.scalars == source.scalars and old.items() <= new.items(), f"{what} changes a tensor or a scalar")
    require(all(new[name].role == "temporary" for name in new.keys() - old.keys()), f"{what} adds an argument")
    return source, result


def doubled(before: Workload, step: Rewrite, findings: Findings) -> list[tuple[Operation, Operation, Operation]]:
    """Each operation that a step makes into two in a row, with those two. The first writes a new temporary, and the
    step changes nothing else."""
    (source, result), what = with_temporaries(before, step), step.kind.replace("_", " ")
    old, new = tensors_of(source), tensors_of(result)
    nodes, found = iter(result.nodes), []
    for node in source.nodes:
        findings.steps += 1
        if identical(first := next(nodes), node):
            continue
        second = next(nodes)
        if not (isinstance(node, Operation) and isinstance(first, Operation) and isinstance(second, Operation)):
            raise Refuted(f"{what} changes the call '{node.name}'")
        check_form(first, new)
        require(first.result.tensor not in old, f"{what} makes '{node.name}' write another tensor")
        found.append((node, first, second))
    require(next(nodes, None) is None, f"{what} adds an operation")
    return found
