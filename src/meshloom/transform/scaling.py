"""A constant scale on a product's operand moves to the product's result, where it costs no pass through memory.

Exporters scale attention's keys before the product, which would copy a whole cache.
"""

from collections import Counter

from msgspec.structs import replace

from meshloom.ir.function import Apply, Assign, Const, Var
from meshloom.ir.graph import Call, Graph, Operation, TensorRead
from meshloom.ir.rewrites import Rewrite
from meshloom.transform.iterators import finishing, normalised, through

MILD = 32
"""A sum is never left more than this many times larger or smaller than the source's, which could leave its range."""


def move_scales(graph: Graph) -> Rewrite | None:
    """None if no scale moves. One that is all that reads a value made just before stays: fusion will hide it."""
    tensors = graph.tensors_by_name
    uses = Counter(name for node in graph.nodes for name in (*node.sources, *node.destinations))
    last_write = {name: number for number, node in enumerate(graph.nodes) for name in node.destinations}
    scales: dict[str, tuple[int, Operation, float]] = {}
    nodes: dict[int, list[Operation | Call]] = {number: [node] for number, node in enumerate(graph.nodes)}
    notes = []
    for number, node in enumerate(graph.nodes):
        if not isinstance(node, Operation):
            continue
        if factor := scale_of(node):
            source, result = tensors[node.sources[0]], tensors[node.result.tensor]
            hidden = source.role == "temporary" and uses[source.name] == 2 and source.size == result.size
            private = result.role == "temporary" and uses[result.name] == 2 and result.precision == source.precision
            if private and not hidden and last_write.get(source.name, -1) < number:
                scales[result.name] = number, node, factor
        elif node.is_contraction and len(node.sources) == 2:
            reads, moved, total = list(node.reads), [], 1.0
            for place, read in enumerate(reads):
                if read.layout.tensor in scales:
                    at, scale, factor = scales[read.layout.tensor]
                    plain = normalised(scale, ordered=False)
                    layout = through(read.layout, plain.result, plain.reads[0])
                    if layout and 1 / MILD <= abs(total * factor) <= MILD:
                        reads[place], total, nodes[at] = replace(read, layout=layout), total * factor, []
                        moved.append(scale)
                        del tensors[read.layout.tensor]
            if moved:
                name = f"{node.result.tensor} (unscaled {number})"
                tensors[name] = replace(tensors[node.result.tensor], name=name, role="temporary", tier="")
                nodes[number] = [replace(node, reads=tuple(reads), result=replace(node.result, tensor=name))]
                nodes[number].append(_scale(node, name, moved[0], total))
                notes.append(f"the scale of {' and '.join(each.name for each in moved)} follows '{node.name}'")
    scaled = replace(
        graph, tensors=tuple(tensors.values()), nodes=tuple(each for made in nodes.values() for each in made)
    )
    return Rewrite("scaling", scaled, tuple(notes)) if notes else None


def scale_of(operation: Operation) -> float:
    """0 unless all that it does is multiply by a constant."""
    match operation.reads, operation.body:
        case [read], [Assign(value=Apply("fmul", (Var(name), Const(factor)) | (Const(factor), Var(name))))]:
            plain = name == read.name and not (read.lookup or read.layout.borders or operation.combiner)
            return factor if plain else 0
    return 0


def _scale(product: Operation, unscaled: str, model: Operation, factor: float) -> Operation:
    """It has the name and the span of `model`."""
    value = Apply("fmul", (Var("sum", "float"), Const(float(factor))), model.span)
    read = TensorRead("sum", replace(product.written, tensor=unscaled))
    body = [Assign(Var("scaled", "float"), value, model.span)]
    return finishing(replace(model, iterators=product.iterators, result=product.result), [read], body)
