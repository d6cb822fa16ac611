"""Softmax and the normalisations."""

from collections.abc import Sequence

import numpy as np

from meshloom.errors import BadInput
from meshloom.frontend.graph_builder import GraphBuilder, GraphValue, Host, derived, scalar
from meshloom.frontend.onnx.call import NodeCall, Operator, Unsupported
from meshloom.frontend.onnx.operators.convolutions import per_channel
from meshloom.frontend.onnx.operators.movement import windows_of
from meshloom.frontend.onnx.operators.reductions import mean
from meshloom.ir import views
from meshloom.ir.function import Expr
from meshloom.ir.layout import Layout
from meshloom.ir.views import Window

EPSILON = 1e-5


def normalising(parameters: Sequence[Host], epsilon: float) -> tuple[Host, Host]:
    """The scale and the shift that a BatchNormalization's gamma, beta, mean and variance come to."""
    gamma, beta, average, variance = parameters
    scale = derived(lambda g, v: g / np.sqrt(v + np.float32(epsilon)), gamma.shape, gamma, variance)
    return scale, derived(lambda b, m, s: b - m * s, beta.shape, beta, average, scale)


def folded_into(filters: Host, bias: Host | None, scale: Host, shift: Host) -> tuple[Host, Host]:
    """The filters and the bias of a convolution that does a following scale and shift itself."""
    scaled = derived(lambda w, s: (w.T * s).T, filters.shape, filters, scale)
    return scaled, derived(lambda b, s, t: b * s + t, bias.shape, bias, scale, shift) if bias else shift


def softmax(builder: GraphBuilder, x: GraphValue, axes: Sequence[int], *, log: bool = False) -> Layout:
    shifted = builder.apply("fsub", x, builder.reduce("fmax", x, axes))
    powers = builder.apply("exp", shifted)
    total = builder.reduce("fadd", powers, axes)
    if log:
        return builder.apply("fsub", shifted, builder.apply("log", total))
    return builder.apply("fmul", powers, builder.apply("fdiv", 1.0, total))


def _softmax(builder: GraphBuilder, call: NodeCall) -> GraphValue:
    """Before operator set 13, it runs over its axis and all after it."""
    x = call.inputs[0]
    axes = range(call.axis(1), len(x.shape)) if call.opset < 13 else [call.axis(-1)]
    return softmax(builder, x, axes, log=call.op == "LogSoftmax")


def _inverse_root(builder: GraphBuilder, call: NodeCall, variance: GraphValue) -> Layout:
    epsilon = call.attributes.get("epsilon", EPSILON)
    return builder.map(lambda each: scalar("fdiv", 1.0, scalar("sqrt", scalar("fadd", each, epsilon))), variance)


def _standardised(builder: GraphBuilder, call: NodeCall, x: GraphValue, axes: Sequence[int]) -> list[Layout]:
    """The result, the mean, and 1 over the standard deviation."""
    average = mean(builder, x, axes)
    centred = builder.apply("fsub", x, average)
    factor = _inverse_root(builder, call, mean(builder, builder.apply("fmul", centred, centred), axes))
    return [builder.apply("fmul", centred, factor), average, factor]


def _layer_norm(builder: GraphBuilder, call: NodeCall) -> list[GraphValue | None]:
    x, scale, *bias = call.inputs
    normal, *statistics = _standardised(builder, call, x, range(call.axis(-1), len(x.shape)))
    return [builder.apply("fmac" if bias else "fmul", normal, scale, *bias), *statistics]


def _instance_norm(builder: GraphBuilder, call: NodeCall) -> GraphValue:
    x, *parameters = call.inputs
    normal = _standardised(builder, call, x, range(2, len(x.shape)))[0]
    return builder.apply("fmac", normal, *(per_channel(builder, vector, len(x.shape)) for vector in parameters))


def _batch_norm(builder: GraphBuilder, call: NodeCall) -> GraphValue:
    x, *parameters = call.inputs
    if call.attributes.get("training_mode") or call.wants(1):
        raise Unsupported("training mode")
    weights = [vector for vector in parameters if isinstance(vector, Host)]
    if len(weights) == len(parameters):
        vectors = normalising(weights, call.attributes.get("epsilon", EPSILON))
        return builder.apply("fmac", x, *(per_channel(builder, vector, len(x.shape)) for vector in vectors))
    gamma, beta, average, variance = (per_channel(builder, vector, len(x.shape)) for vector in parameters)
    scale = builder.apply("fmul", gamma, _inverse_root(builder, call, variance))
    return builder.apply("fmac", builder.apply("fsub", x, average), scale, beta)


def _local_response_norm(builder: GraphBuilder, call: NodeCall) -> GraphValue:
    (x,), attributes = call.inputs, call.attributes
    size, rank = attributes["size"], len(x.shape)
    order = [0, *range(2, rank), 1]
    squares = views.transposed(builder.apply("fmul", x, x), order)
    near = windows_of(builder, squares, [Window(size, 1, 1, (size - 1) // 2, x.shape[1])])
    total = views.transposed(builder.reduce("fadd", near, [rank]), map(order.index, range(rank)))
    base = builder.apply("fmac", total, attributes.get("alpha", 1e-4) / size, attributes.get("bias", 1.0))
    return builder.apply("fmul", x, builder.apply("fpow", base, -attributes.get("beta", 0.75)))


def _unit_length(builder: GraphBuilder, call: NodeCall) -> GraphValue:
    """LpNormalization, which leaves a vector of zeros as it is."""
    if (power := call.attributes.get("p", 2)) not in (1, 2):
        raise BadInput(f"its p is {power}, and must be 1 or 2")
    x, squared = call.inputs[0], power == 2
    total = builder.reduce(
        "fadd", builder.apply("fmul", x, x) if squared else builder.apply("fabs", x), [call.axis(-1)]
    )

    def length(each: Expr) -> Expr:
        return scalar("fselect", scalar("feq", each, 0.0), 1.0, scalar("sqrt", each) if squared else each)

    return builder.apply("fdiv", x, builder.map(length, total))


OPERATORS: dict[str, Operator] = {
    "BatchNormalization": _batch_norm,
    "InstanceNormalization": _instance_norm,
    "LayerNormalization": _layer_norm,
    "LogSoftmax": _softmax,
    "LpNormalization": _unit_length,
    "LRN": _local_response_norm,
    "Softmax": _softmax,
}
