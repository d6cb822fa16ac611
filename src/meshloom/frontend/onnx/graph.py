"""An ONNX model as a network: its inputs and weights, a walk over its nodes, and its reference."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path

from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, defs, inliner

from meshloom import progress
from meshloom.errors import BadInput, Span, suggest
from meshloom.frontend.dims import check_dims
from meshloom.frontend.graph_builder import Host
from meshloom.frontend.onnx.file import Loader, Weight, read_model
from meshloom.frontend.onnx.nodes import Skip, Walk
from meshloom.frontend.onnx.reference import evaluate, widen
from meshloom.frontend.onnx.shapes import Signature, Typed, kind_of, signature
from meshloom.ir.formats import Array
from meshloom.ir.network import Network, Output, Reference, Skipped, Values
from meshloom.ir.precision import Precision

OPSETS = range(7, min(29, defs.onnx_opset_version()) + 1)
"""A later operator set may change what an operator means."""
FORMATS: dict[int, Precision] = {
    TensorProto.FLOAT: Precision.Fp32,
    TensorProto.FLOAT16: Precision.Fp16,
    TensorProto.BFLOAT16: Precision.Bf16,
}


def read_onnx(path: str | Path, dims: Mapping[str, int] | None = None, skip: Collection[str] = ()) -> Network:
    """`dims` gives the symbolic sizes of the model's inputs, and `skip` the operators to leave out."""
    path = Path(path)
    with progress.step(f"reading {path.name}"):
        model, weights = read_model(path)
        try:
            return _network(path.stem, model, weights, dims or {}, skip)
        except BadInput as error:
            if "file" in error.details:
                raise
            located = BadInput(error.message, Span(str(path)))
            located.details |= error.details
            raise located from None


def _network(
    name: str, model: ModelProto, weights: list[Weight], dims: Mapping[str, int], skip: Collection[str]
) -> Network:
    graph = model.graph
    initialized = {weight.tensor.name for weight in weights}
    inputs = [info for info in graph.input if info.name not in initialized]
    symbols = dict.fromkeys(term for info in inputs for size in _sizes(info) for term in size if isinstance(term, str))
    check_dims(dims, symbols, Span())
    declared = {info.name: each for info in (*graph.value_info, *graph.output) if (each := _stated(info, dims))}
    for nodes in (graph.node, *(function.node for function in model.functions)):
        widen(nodes)
    walk = Walk(model, skip, declared)
    _check_model(model, walk.opsets.get("", 0), skip)

    scope = {weight.tensor.name: _weight(walk, weight) for weight in weights}
    for info in inputs:
        if not (stated := _stated(info, dims)):
            raise BadInput(f"the input '{info.name}' is not a tensor with a shape")
        scope[info.name] = walk.seeded(info.name, stated, streamed=True)
    names = [info.name for info in graph.output]
    results = walk.run(graph.node, scope, names)
    outputs = {}
    for output, (value, _) in zip(names, results, strict=True):
        walk.builder.origin = (output, "Transpose")
        outputs[output] = Output(walk.builder.dense(value).tensor, value.shape)

    built = walk.builder.finish(name, [*(output.tensor for output in outputs.values()), *walk.kept])
    elements = [*(weight.tensor.data_type for weight in weights), *(info.type.tensor_type.elem_type for info in inputs)]
    formats = Counter(FORMATS[element] for element in elements if element in FORMATS)
    skipped = Counter(each.node.op_type for each in walk.skips)
    return Network(
        built,
        outputs,
        inputs=walk.seeds,
        prepared={each.name: walk.builder.hosts[each.name].value for each in built.tensors if each.role == "input"},
        reference=_reference(model, weights, walk),
        precision=max(formats, key=formats.__getitem__, default=None),
        skipped=tuple(Skipped(operator, count) for operator, count in skipped.items()),
        notes=tuple(_notes(weights, elements, walk)),
    )


def _notes(weights: list[Weight], elements: list[int], walk: Walk) -> Iterator[str]:
    if absent := sum(weight.load is None for weight in weights):
        yield f"The values of {absent} weights are not in the file; a simulation seeds them."
    if TensorProto.DOUBLE in elements:
        yield "The file has doubles, which are read as fp32."
    for operator in sorted(walk.guessed):
        yield f"The file does not give the shape that {operator} makes; it is taken to be that of its first input."


def _check_model(model: ModelProto, opset: int, skip: Collection[str]) -> None:
    if opset not in OPSETS:
        raise BadInput(f"its operator set is {opset}; those from {OPSETS[0]} to {OPSETS[-1]} are read")
    if model.graph.sparse_initializer:
        raise BadInput("sparse initializers are not supported")
    bodies = (model.graph.node, *(function.node for function in model.functions))
    present = sorted({node.op_type for nodes in bodies for node in nodes})
    for operator in skip:
        if operator not in present:
            raise BadInput(f"it has no operator '{operator}' to skip; {suggest(operator, present)}", field="skip")


def _sizes(info: ValueInfoProto) -> list[list[int | str]]:
    """Each axis as the terms of a sum. An open size with no name is called after its tensor and its axis."""
    sizes: list[list[int | str]] = []
    for axis, dim in enumerate(info.type.tensor_type.shape.dim):
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            sizes.append([dim.dim_value])
        else:
            terms = [term.strip() for term in (dim.dim_param or f"{info.name}_{axis}").split("+")]
            sizes.append([int(term[:20]) if term.isdecimal() else term for term in terms])
    return sizes


def _stated(info: ValueInfoProto, dims: Mapping[str, int]) -> Signature | None:
    sizes, tensor = _sizes(info), info.type.tensor_type
    if not tensor.HasField("shape") or any(
        isinstance(term, str) and term not in dims for size in sizes for term in size
    ):
        return None
    return signature(
        tensor.elem_type, [sum(dims[term] if isinstance(term, str) else term for term in size) for size in sizes]
    )


def _weight(walk: Walk, weight: Weight) -> Typed:
    stated, load = signature(weight.tensor.data_type, weight.tensor.dims), weight.load
    if load is None:
        return walk.seeded(weight.tensor.name, stated, streamed=False)
    return Typed(Host(stated.shape, kind_of(stated.element), lambda _: load(), known=True), stated.element)


def _reference(model: ModelProto, weights: list[Weight], walk: Walk) -> Reference:
    """The user's own graph, changed only where a node was skipped. It shares nothing with the layers."""
    inside = [Skip(node, True) for function in model.functions for node in function.node if node.op_type in walk.skip]
    for node, passes in (*walk.skips, *inside):
        source, result = (node.input[0], node.output[0]) if passes else (node.output[0], f"{node.output[0]} unused")
        node.CopyFrom(NodeProto(op_type="Identity", input=[source], output=[result]))
    loaders: dict[str, Loader] = {weight.tensor.name: weight.load for weight in weights if weight.load}
    dtypes = walk.dtypes

    def outputs(inputs: Values) -> dict[str, Array]:
        feeds = {name: load() for name, load in loaders.items()}
        feeds |= {name: inputs[name].astype(dtype, copy=False) for name, dtype in dtypes.items()}
        values = evaluate(inliner.inline_local_functions(model), feeds)
        return {info.name: value for info, value in zip(model.graph.output, values, strict=True)}

    return outputs
