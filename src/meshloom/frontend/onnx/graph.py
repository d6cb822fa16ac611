"""An ONNX model as a network: its inputs and weights, a walk over its nodes, and its reference."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from math import prod
from pathlib import Path

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, defs, helper, inliner

from meshloom import progress
from meshloom.errors import BadInput, Span, suggest
from meshloom.frontend.dims import check_dims
from meshloom.frontend.graph_builder import Host
from meshloom.frontend.onnx.call import Typed
from meshloom.frontend.onnx.elements import FLOAT_ELEMENTS, INTEGERS, dtype_of, precision_of
from meshloom.frontend.onnx.file import Weight, read_model, split_model
from meshloom.frontend.onnx.functions import standard_opset
from meshloom.frontend.onnx.gaps import ModelUnsupported
from meshloom.frontend.onnx.nodes import NodeWalk, Skip
from meshloom.frontend.onnx.reference import evaluate
from meshloom.frontend.onnx.shapes import TensorType, tensor_type
from meshloom.frontend.onnx.widening import Widening
from meshloom.ir.formats import Array
from meshloom.ir.network import FileEvaluator, NamedArrays, Network, NetworkOutput, Skipped

OPSETS = range(7, min(29, defs.onnx_opset_version()) + 1)
"""A later operator set may change what an operator means."""
MULTIPLYING = ("Conv", "Gemm", "MatMul", "Einsum", "Attention", "RNN", "GRU", "LSTM")
"""A part of the name of each operator that holds a product."""


def read_onnx(
    source: str | Path | ModelProto, dims: Mapping[str, int] | None = None, skip: Collection[str] = ()
) -> Network:
    """`dims` gives the symbolic sizes of the model's inputs, and `skip` the operators to leave out. A model that is
    given in memory is left unchanged."""
    path = None if isinstance(source, ModelProto) else Path(source)
    name = (source.graph.name or "model") if isinstance(source, ModelProto) else Path(source).stem
    with progress.step(f"reading {path.name if path else name}"):
        model, weights = split_model(source) if isinstance(source, ModelProto) else read_model(Path(source))
        try:
            return _network(name, model, weights, dims or {}, skip)
        except BadInput as error:
            if isinstance(error, ModelUnsupported) and error.skips:
                with suppress(BadInput):
                    if _network(name, model, weights, dims or {}, [*skip, *error.skips]).graph.nodes:
                        error.advise()
            if "file" in error.details:
                raise
            located = BadInput(error.message, Span(str(path or "")))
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
    _check_model(model, skip)
    tensors = (weight.tensor for weight in weights)
    given = {tensor.name: tensor_type(tensor.data_type, tensor.dims, tensor.name) for tensor in tensors}
    for info in inputs:
        if not (stated := _stated(info, dims)):
            raise BadInput(f"the input '{info.name}' is not a tensor with a shape")
        given[info.name] = stated
    own = _own_format(model, given.values())
    widening = Widening({TensorProto.DOUBLE, own or TensorProto.DOUBLE} - {TensorProto.FLOAT})

    def widened(stated: TensorType) -> TensorType:
        return TensorType(widening.element(stated.element), stated.shape)

    infos = (*graph.value_info, *graph.output)
    declared = {info.name: widened(each) for info in infos if (each := _stated(info, dims))}
    walk = NodeWalk(model, widening, skip, declared)
    scope = {weight.tensor.name: _weight(walk, weight, widened(given[weight.tensor.name])) for weight in weights}
    scope |= {info.name: walk.seeded(info.name, widened(given[info.name]), streamed=True) for info in inputs}
    names = [info.name for info in graph.output]
    results = walk.run(graph.node, scope, names)
    if walk.gaps:
        raise ModelUnsupported(walk.gaps, walk.uses)
    outputs = {}
    for output, typed in zip(names, results, strict=True):
        walk.builder.origin = (output, "Transpose")
        whole = walk.builder.dense if prod(typed.value.shape) else walk.builder.view
        outputs[output] = NetworkOutput(whole(typed.value).tensor, typed.value.shape)
    built, prepared = walk.builder.finish(name, [*(output.tensor for output in outputs.values()), *walk.kept])
    notes = [*_notes(weights, given.values(), walk)]
    if caches := sum(tensor.role == "inout" for tensor in built.tensors):
        notes.append(f"{caches} of the outputs are caches: each shares its input's memory, and is updated in place.")
    doubles = {name for name, each in given.items() if each.element == TensorProto.DOUBLE}
    skipped = Counter(each.node.op_type for each in walk.skips)
    return Network(
        built,
        outputs,
        inputs={name: replace(seed, double=name in doubles) for name, seed in walk.state.seeds.items()},
        prepared=prepared,
        reference=_reference(model, weights, given, walk),
        precision=FLOAT_ELEMENTS.get(own or 0),
        skipped=tuple(Skipped(operator, count) for operator, count in skipped.items()),
        notes=tuple(notes),
    )


def _own_format(model: ModelProto, given: Collection[TensorType]) -> int | None:
    """The float type that the model runs in: that of most of its inputs' and weights' elements, if it multiplies, or
    else their widest. A value of any narrower type is rounded to it."""
    sizes = Counter[int]()
    for element, shape in given:
        if element in FLOAT_ELEMENTS:
            sizes[element] += prod(shape)
    nodes = (*model.graph.node, *(node for function in model.functions for node in function.node))
    multiplies = any(word in op for op in {node.op_type for node in nodes} for word in MULTIPLYING)
    return max(sizes, key=lambda element: (multiplies * sizes[element], FLOAT_ELEMENTS[element].bits), default=None)


def _notes(weights: list[Weight], given: Collection[TensorType], walk: NodeWalk) -> Iterator[str]:
    if absent := sum(weight.load is None for weight in weights):
        yield f"The values of {absent} weights are not in the file; a simulation seeds them."
    if any(each.element == TensorProto.DOUBLE for each in given):
        yield "The file has doubles, which are read as fp32."
    if walk.unread:
        yield f"These attributes are not the standard's, and were not read: {', '.join(walk.unread)}."
    yield from walk.state.notes


def _check_model(model: ModelProto, skip: Collection[str]) -> None:
    opset = standard_opset(model.opset_import)
    if opset not in OPSETS:
        raise BadInput(f"its operator set is {opset}; those from {OPSETS[0]} to {OPSETS[-1]} are read")
    if model.graph.sparse_initializer:
        raise BadInput("sparse initializers are not supported")
    bodies = (model.graph.node, *(function.node for function in model.functions)) if skip else ()
    present = {node.op_type for nodes in bodies for node in nodes}
    for operator in skip:
        if operator not in present:
            raise BadInput(
                f"it has no operator '{operator}' to skip; {suggest(operator, sorted(present))}", field="skip"
            )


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


def _stated(info: ValueInfoProto, dims: Mapping[str, int]) -> TensorType | None:
    sizes, tensor = _sizes(info), info.type.tensor_type
    if not tensor.HasField("shape") or any(
        isinstance(term, str) and term not in dims for size in sizes for term in size
    ):
        return None
    shape = [sum(dims[term] if isinstance(term, str) else term for term in size) for size in sizes]
    return tensor_type(tensor.elem_type, shape, info.name)


def _weight(walk: NodeWalk, weight: Weight, stated: TensorType) -> Typed:
    name, load, widened = weight.tensor.name, weight.load, walk.widening.array
    if load is None:
        return walk.seeded(name, stated, streamed=False)
    host = Host(stated.shape, precision_of(stated.element), lambda _: widened(load()), known=True, origin=name)
    return Typed(host, stated.element)


def _reference(
    model: ModelProto, weights: list[Weight], given: Mapping[str, TensorType], walk: NodeWalk
) -> FileEvaluator:
    """The user's own graph, changed only where a node was skipped. It shares nothing with the operations. Doubles
    stay doubles, so that it shows what fp32 loses."""
    inside = [
        Skip(node, passes=True) for function in model.functions for node in function.node if node.op_type in walk.skip
    ]
    skips, widening = [*walk.skips, *inside], Widening(set(walk.widening.elements) - {TensorProto.DOUBLE})
    elements = {
        name: widening.element(given[name].element) if name in given else each for name, each in walk.elements.items()
    }

    def outputs(inputs: NamedArrays) -> dict[str, Array]:
        while skips:
            node, passes = skips.pop()
            source, result = (node.input[0], node.output[0]) if passes else (node.output[0], f"{node.output[0]} unused")
            node.CopyFrom(NodeProto(op_type="Identity", input=[source], output=[result]))
        scope = {weight.tensor.name: widening.array(weight.load()) for weight in weights if weight.load}
        with np.errstate(all="ignore"):
            scope |= {name: inputs[name].astype(dtype_of(element), copy=False) for name, element in elements.items()}
        graph = (inliner.inline_local_functions(model) if model.functions else model).graph
        names = [info.name for info in graph.output]
        found = evaluate(graph.node, scope, names, standard_opset(model.opset_import), widening)
        return dict(zip(names, map(_in_numpy_types, found), strict=True))

    return outputs


def _in_numpy_types(values: Array) -> Array:
    """NumPy has no integers under a byte, and few narrow floats."""
    element = helper.np_dtype_to_tensor_dtype(values.dtype)
    if element not in INTEGERS:
        return values if element == TensorProto.DOUBLE else values.astype(np.float32, copy=False)
    return values.astype(np.int8) if 1 < INTEGERS[element].bits < 8 else values
