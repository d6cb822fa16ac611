"""Two graphs compute the same values, however often each does and in whichever temporaries it keeps them."""

from msgspec import msgpack
from msgspec.structs import replace

from meshloom.ir.graph import Call, Graph
from meshloom.ir.layout import Layout
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.workload import Workload
from meshloom.verify.findings import Findings, require
from meshloom.verify.operations import tensors_of
from meshloom.verify.steps import graphs


def check_same_values(before: Workload, step: Rewrite, findings: Findings) -> None:
    source, result = graphs(before, step.result)
    what = step.kind.replace("_", " ")
    theirs, ours = (
        replace(graph, nodes=(), tensors=tuple(each for each in graph.tensors if each.role != "temporary"))
        for graph in (source, result)
    )
    require(theirs == ours, f"{what} changes an argument")
    numbers: dict[bytes, str] = {}
    wanted, known = _final_values(source, numbers), len(numbers)
    found = _final_values(result, numbers)
    for tensor in theirs.tensors:
        require(found[tensor.name] == wanted[tensor.name], f"{what} changes the value of {tensor.name}")
    require(len(numbers) == known, f"{what} computes a value that the source does not")
    findings.steps += len(source.nodes) + len(result.nodes)


def _final_values(graph: Graph, numbers: dict[bytes, str]) -> dict[str, str]:
    """The number of what each tensor holds at the end. A write may leave some elements alone, so its value depends on
    what was there."""

    def number(*value: object) -> str:
        return numbers.setdefault(msgpack.encode(value), str(len(numbers)))

    def on_value(layout: Layout) -> Layout:
        return replace(layout, tensor=held[layout.tensor])

    held = {name: number(name * each.comes_in, each.size, each.precision) for name, each in tensors_of(graph).items()}
    for node in graph.nodes:
        if isinstance(node, Call):
            bound = [{own: held[name] for own, name in side.items()} for side in (node.reads, node.writes)]
            held |= {name: number(node.callee, bound, own) for own, name in node.writes.items()}
        else:
            held[node.result.tensor] = number(replace(node.with_layouts(on_value), name="", operator=""))
    return held
