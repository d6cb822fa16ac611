"""Online softmax: a softmax's division moves past the product that reads it, so (e / l) @ v becomes (e @ v) / l.

Every sum along the keys is then one of terms exp(s - m) * w, where m is the largest score. A mapper can make all such
sums in one pass over the keys, by rescaling them whenever m grows, and never needs to hold a whole row of scores.
"""

from collections import Counter
from math import prod

from msgspec.structs import replace

from meshloom.ir.function import Apply, Assign, Var
from meshloom.ir.graph import Call, Graph, Operation, TensorRead
from meshloom.ir.layout import Digit, dense
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.tensor import Tensor
from meshloom.transform.iterators import finishing, normalised, through


def online_softmax(graph: Graph) -> Rewrite | None:
    """None if no product reads a softmax."""
    tensors = graph.tensors_by_name
    uses = Counter(name for node in graph.nodes for name in node.sources)
    writes = graph.writer_counts()
    makers = {
        node.result.tensor: node
        for node in graph.nodes
        if isinstance(node, Operation) and writes[node.result.tensor] == 1
        if tensors[node.result.tensor].role == "temporary"
    }
    nodes: list[Operation | Call] = []
    gone, notes = set[str](), []
    for node in graph.nodes:
        nodes.append(node)
        if not (isinstance(node, Operation) and node.is_contraction and "reduce" in node.iterators):
            continue
        for read in node.reads:
            scaling, name = makers.get(read.layout.tensor), f"{read.layout.tensor} (unscaled)"
            if scaling and uses[read.layout.tensor] == 1 and (moved := _moved(scaling, node, read, makers, name)):
                nodes[-1:] = moved
                tensors[name] = Tensor(
                    name, tensors[node.result.tensor].precision, (prod(moved[1].sizes),), "temporary"
                )
                gone.add(read.layout.tensor)
                notes.append(f"the softmax before '{node.name}' is normalised after it")
                break
    kept = tuple(node for node in nodes if gone.isdisjoint(node.destinations))
    result = replace(graph, tensors=tuple(each for each in tensors.values() if each.name not in gone), nodes=kept)
    return Rewrite("online_softmax", result, tuple(notes)) if notes else None


def _moved(
    scaling: Operation, product: Operation, read: TensorRead, makers: dict[str, Operation], name: str
) -> list[Operation] | None:
    """The product of the unscaled powers, which writes the tensor `name`, and then the scaling."""
    match scaling.body:
        case [Assign(value=Apply("fdiv" | "fmul" as op, (Var(first), Var(second))))] if not scaling.combiner:
            reads = {
                each.name: each for each in normalised(scaling, ordered=False).reads if each.layout.tensor in makers
            }
        case _:
            return None
    if reads.keys() != {first, second} or first == second or len(set(product.sources)) < 2:
        return None
    for powers, scale in [(first, second), (second, first)][: 1 + (op == "fmul")]:
        last, made = makers[reads[powers].layout.tensor].body[-1].value, normalised(scaling, ordered=False).result
        unscaled, factor = (through(read.layout, made, reads[each]) for each in (powers, scale))
        if not (isinstance(last, Apply) and last.op == "exp" and unscaled and factor):
            continue
        kept = [axis for axis, kind in enumerate(product.iterators) if kind == "parallel"]
        if kept != list(range(len(kept))) or any(digit.stride for (digit,) in factor.axes[len(kept) :]):
            continue
        sums = dense(name, product.sizes[: len(kept)])
        summed = tuple((Digit(size, 0),) for size in product.sizes[len(kept) :])
        operands = tuple(replace(each, layout=unscaled) if each is read else each for each in product.reads)
        parts = TensorRead(powers, sums), TensorRead(scale, replace(factor, axes=factor.axes[: len(kept)]))
        return [
            replace(product, reads=operands, result=replace(sums, axes=sums.axes + summed)),
            finishing(product, parts, scaling.body),
        ]
    return None
