"""The number formats that a network runs in."""

from collections.abc import Callable, Iterator
from dataclasses import replace as replace_fields

from msgspec.structs import replace

from meshloom.errors import BadInput, Refused
from meshloom.ir.formats import Array
from meshloom.ir.function import Function
from meshloom.ir.gemm import Gemm
from meshloom.ir.graph import Call, Graph, Operation
from meshloom.ir.network import NamedArrays, Network
from meshloom.ir.precision import Precision
from meshloom.network.quantising import in_int8, in_integers, multiplies_floats
from meshloom.pipeline.request import with_formats
from meshloom.target.families import AnyTarget
from meshloom.target.rdu import Rdu
from meshloom.target.tensix import Tensix


def in_formats(
    network: Network, target: AnyTarget, dtype: Precision | None, dtype_b: Precision | None, out_dtype: Precision | None
) -> Network:
    """A list's products take the formats as one product would. In a graph each result is another layer's operand, so
    there is one format, and `dtype_b` is the weights'. Left out, it is the file's, if the target multiplies that."""
    graph = network.graph
    if graph.independent:
        product = with_formats(Gemm(1, 1, 1, 1, dtype, dtype_b, out_dtype), target)
        assert isinstance(product, Gemm)
        tensors = tuple(replace(each, precision=product.precision(each.name[0])) for each in graph.tensors)
        nodes = graph.nodes if product.precision("C").is_float else tuple(map(_in_integers, graph.nodes))
        return replace_fields(network, graph=replace(graph, tensors=tensors, nodes=nodes))
    if dtype is Precision.Int8 and dtype_b in (None, dtype):
        return in_formats(_costed_in_int8(network, target), target, None, None, out_dtype)
    network = _in_integer_formats(network if isinstance(target, Rdu) else _in_whole_bytes(network, target), target)
    graph = network.graph
    chosen = dtype or (network.precision if network.precision in target.precisions else target.usual_precision)
    assert chosen
    of_weights, weights = dtype_b or chosen, set(_weights(graph))
    if not (chosen.is_float and of_weights.is_float):
        raise BadInput("an ONNX model runs in a float format, or with all its products in int8", field="dtype")
    if dtype_b and not weights:
        raise BadInput("--dtype B= is the format of the products' weights, and the model has none", field="dtype")
    if out_dtype not in (None, chosen):
        raise BadInput(
            f"each layer's result is another's operand, so it is {chosen}, not {out_dtype}", field="out_dtype"
        )
    notes = network.notes
    if not dtype and network.precision not in (None, chosen):
        if _operands(graph, "add") and not _operands(graph, "fadd"):
            notes += (f"Between its integer products, its floats are stored in {chosen}, not {network.precision}.",)
        else:
            notes += (
                f"The file is in {network.precision}, which {target.name} does not multiply; it runs in {chosen}.",
            )
    formats = {
        each.name: each.precision
        if each.precision is not Precision.Fp32
        else of_weights
        if each.name in weights
        else chosen
        for each in graph.tensors
    }
    tensors = tuple(replace(each, precision=formats[each.name]) for each in graph.tensors)
    nodes = tuple(_call_in(node, formats) if isinstance(node, Call) else node for node in graph.nodes)
    coarsest = min(chosen, of_weights, key=lambda precision: precision.bits)
    return replace_fields(network, graph=replace(graph, tensors=tensors, nodes=nodes), precision=coarsest, notes=notes)


def _operands(graph: Graph, combiner: str) -> set[str]:
    products = (node for node in graph.operations if node.combiner == combiner)
    return {name for node in products if node.is_contraction for name in node.sources}


def _costed_in_int8(network: Network, target: AnyTarget) -> Network:
    if not _operands(network.graph, "fadd"):
        return network
    if Precision.Int8 not in target.precisions:
        raise Refused(f"{target.name} does not multiply int8", ["Precision(Int8)"])

    def no_values(_: NamedArrays) -> Array:
        raise BadInput("--dtype int8 only costs a float model; to simulate it, give a quantised file", field="dtype")

    note = "Its products are costed in int8, with the rounding and scaling around them. No data has chosen the scales."
    prepared: dict[str, Callable[[NamedArrays], Array]] = dict.fromkeys(network.prepared, no_values)
    return replace_fields(network, graph=in_int8(network.graph), prepared=prepared, notes=(*network.notes, note))


def _in_whole_bytes(network: Network, target: AnyTarget) -> Network:
    graph, note = network.graph, f"{target.name} addresses whole bytes, so 4-bit integers are stored in int8."
    tensors = tuple(
        replace(each, precision=Precision.Int8) if each.precision is Precision.Int4 else each for each in graph.tensors
    )
    if tensors == graph.tensors:
        return network
    return replace_fields(network, graph=replace(graph, tensors=tensors), notes=(*network.notes, note))


def _in_integer_formats(network: Network, target: AnyTarget) -> Network:
    """The integers that products read are held in the narrowest format that holds them all and that the target
    multiplies. With no such format, mapping refuses them."""
    graph, operands = network.graph, _operands(network.graph, "add")
    own = {tensor.precision for tensor in graph.tensors if tensor.name in operands}
    if own and isinstance(target, Tensix):
        note = "Its integer products run exactly on the vector unit, far more slowly than floats do on the matrix unit."
        return replace_fields(network, notes=(*network.notes, note))
    if own <= set(target.precisions):
        return network
    wider = [each for each in target.precisions if not each.is_float and each.bits >= max(one.bits for one in own)]
    if not wider:
        return network
    held = min(wider, key=lambda each: each.bits)
    tensors = tuple(replace(each, precision=held) if each.name in operands else each for each in graph.tensors)
    lacking = " or ".join(sorted(own - set(target.precisions)))
    note = f"{target.name} does not multiply {lacking}, so the model's integer products and their operands are {held}."
    return replace_fields(network, graph=replace(graph, tensors=tensors), notes=(*network.notes, note))


def _weights(graph: Graph) -> Iterator[str]:
    """A product's second operand counts if the model takes it as an input, as one exported without weights does."""
    tensors = graph.tensors_by_name
    for node in graph.nodes:
        if isinstance(node, Operation) and multiplies_floats(node):
            a, b = (tensors[read.layout.tensor] for read in node.reads)
            if (chosen := a if a.weight and not b.weight else b).role == "input":
                yield chosen.name


def _call_in(call: Call, formats: dict[str, Precision]) -> Call:
    bound = call.bindings
    assert isinstance(call.callee, Function), "a reader calls only loops"
    arrays = (replace(a, precision=formats[bound[a.name]]) if a.name in bound else a for a in call.callee.arrays)
    return replace(call, callee=replace(call.callee, arrays=tuple(arrays)))


def _in_integers(product: Operation | Call) -> Operation:
    assert isinstance(product, Operation)
    return in_integers(product, product.span)
