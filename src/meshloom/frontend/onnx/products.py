"""Gemm, MatMul, Einsum and convolutions, as products."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod, sqrt

import numpy as np

from meshloom.errors import BadInput
from meshloom.frontend.convolution import convolution
from meshloom.frontend.graph_builder import GraphBuilder, Host, Value, derived
from meshloom.frontend.onnx.call import NodeCall, Operator, unsupported
from meshloom.ir import views
from meshloom.ir.layout import Layout
from meshloom.ir.views import Window


def sliding(call: NodeCall, taps: Sequence[int]) -> list[Window]:
    """The windows of a convolution or a pool."""
    rank, attributes = len(taps), call.attributes
    strides, dilations = (attributes.get(name) or [1] * rank for name in ("strides", "dilations"))
    pads, mode = attributes.get("pads") or [0] * rank, attributes.get("auto_pad", b"NOTSET")
    windows = []
    for axis, (side, count) in enumerate(zip(call.inputs[0].shape[2:], call.shape[2:], strict=True)):
        overhang = max(0, (count - 1) * strides[axis] + (taps[axis] - 1) * dilations[axis] + 1 - side)
        pad = {b"SAME_UPPER": overhang // 2, b"SAME_LOWER": (overhang + 1) // 2}.get(mode, pads[axis])
        windows.append(Window(taps[axis], strides[axis], dilations[axis], pad, count))
    return windows


def per_channel(builder: GraphBuilder, value: Value, rank: int) -> Layout:
    """A vector, to be broadcast along axis 1 of a tensor."""
    return builder.reshape(value, (prod(value.shape), *[1] * (rank - 2)))


def normalising(parameters: Sequence[Host], epsilon: float) -> tuple[Host, Host]:
    """The scale and the shift that a BatchNormalization's gamma, beta, mean and variance come to."""
    gamma, beta, mean, variance = parameters
    scale = derived(lambda g, v: g / np.sqrt(v + np.float32(epsilon)), gamma.shape, gamma, variance)
    return scale, derived(lambda b, m, s: b - m * s, beta.shape, beta, mean, scale)


def folded_into(filters: Host, bias: Host | None, scale: Host, shift: Host) -> tuple[Host, Host]:
    """The filters and the bias of a convolution that does a following scale and shift itself."""
    scaled = derived(lambda w, s: (w.T * s).T, filters.shape, filters, scale)
    return scaled, derived(lambda b, s, t: b * s + t, bias.shape, bias, scale, shift) if bias else shift


def _multiply(builder: GraphBuilder, a: Layout, b: Layout) -> Layout:
    """A batch that shares B is one product with more rows."""
    if "int" in (builder.kind(a), builder.kind(b)):
        raise unsupported("a product of integers")
    if a.shape[2] != b.shape[1]:
        raise BadInput(f"it sums over {a.shape[2]} elements of one operand and {b.shape[1]} of the other")
    if not any(digit.stride for digit in b.axes[0]):
        a, b = views.grouped(a, [], [0, 1], [2]), views.grouped(b, [], [1], [2])
    return builder.product(a, b)


def _seed_as_weight(builder: GraphBuilder, call: NodeCall, weight: Value, terms: int) -> None:
    """A seeded weight keeps the variance of what it multiplies, so a deep network stays in range."""
    call.seed_within(weight, builder, -sqrt(3 / terms), sqrt(3 / terms))


def _swapped(view: Layout, wanted: int | None) -> Layout:
    order = list(range(len(view.axes)))
    return views.transposed(view, order[:-2] + order[:-3:-1]) if wanted else view


def _matmul(builder: GraphBuilder, call: NodeCall) -> Value:
    """Also a Gemm's product, whose operands may have their last two axes swapped."""
    a, b = (
        _swapped(builder.view(x), call.attributes.get(f"trans{name}"))
        for name, x in zip("AB", call.inputs[:2], strict=True)
    )
    a = views.grouped(a, [], [0]) if len(a.axes) == 1 else a
    b = views.grouped(b, [0], []) if len(b.axes) == 1 else b
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    rank = len(batch)
    a, b = (views.grouped(views.broadcast(x, (*batch, *x.shape[-2:])), range(rank), [rank], [rank + 1]) for x in (a, b))
    _seed_as_weight(builder, call, b, b.shape[1])
    return builder.reshape(_multiply(builder, a, b), call.shape)


def _gemm(builder: GraphBuilder, call: NodeCall) -> Value:
    result = _matmul(builder, call)
    alpha, beta, addend = call.attributes.get("alpha", 1.0), call.attributes.get("beta", 1.0), call.optional(2)
    if alpha != 1:
        result = builder.apply("fmul", result, alpha)
    if addend is None or beta == 0:
        return result
    return builder.apply("fadd", result, addend) if beta == 1 else builder.apply("fmac", addend, beta, result)


def _einsum(builder: GraphBuilder, call: NodeCall) -> Value:
    """Of two operands, where each letter is a batch, a row, a column or summed over."""
    equation = call.attributes["equation"].decode(errors="replace").replace(" ", "")
    sides, arrow, out = equation.partition("->")
    left, _, right = sides.partition(",")
    plain = (left + right).isalpha() and all(len(set(term)) == len(term) for term in (left, right, out))
    if len(call.inputs) != 2 or not arrow or not plain or not set(left) ^ set(right) <= set(out) <= set(left + right):
        raise unsupported(f"the equation '{equation}'")
    batch = [letter for letter in out if letter in left and letter in right]
    rows, columns = ([letter for letter in out if letter not in other] for other in (right, left))
    summed = [letter for letter in left if letter not in out]
    a = views.grouped(builder.view(call.inputs[0]), *(map(left.index, group) for group in (batch, rows, summed)))
    b = views.grouped(builder.view(call.inputs[1]), *(map(right.index, group) for group in (batch, summed, columns)))
    if a.shape[0] != b.shape[0]:
        raise unsupported("broadcasting in an equation")
    order = batch + rows + columns
    result = builder.reshape(_multiply(builder, a, b), [call.shape[out.index(letter)] for letter in order])
    return views.transposed(result, map(order.index, out))


def _filters(builder: GraphBuilder, call: NodeCall, terms: int) -> Layout:
    """Filters are weights even where the model takes them as an input."""
    filters = call.inputs[1]
    _seed_as_weight(builder, call, filters, terms)
    return builder.view(replace(filters, streamed=False)) if isinstance(filters, Host) else builder.dense(filters)


def _biased(builder: GraphBuilder, call: NodeCall, result: Layout) -> Value:
    bias = call.optional(2)
    return result if bias is None else builder.apply("fadd", result, per_channel(builder, bias, len(call.shape)))


def _conv(builder: GraphBuilder, call: NodeCall) -> Value:
    image, groups = call.inputs[0], call.attributes.get("group", 1)
    count, depth, *taps = call.inputs[1].shape
    if groups < 1 or count % groups or image.shape[1] != depth * groups:
        raise BadInput(f"{count} filters of {depth} channels in {groups} groups do not fit {image.shape[1]} channels")
    if list(call.attributes.get("kernel_shape", taps)) != taps:
        raise BadInput(f"its kernel_shape is not its filters' {taps}")
    rest = _filters(builder, call, depth * prod(taps)), sliding(call, taps), groups
    last = call.channels_last
    lowered = convolution(builder.view(image), *rest, channels_last=last)
    lowered = lowered or convolution(builder.dense(image), *rest, channels_last=last)
    assert lowered, "a dense image has every view"
    stored = builder.product(lowered.a, lowered.b)
    return _biased(builder, call, Layout(stored.tensor, lowered.result.axes))


def _conv_transpose(builder: GraphBuilder, call: NodeCall) -> Value:
    """Where the patches that it paints do not overlap, each is a row of one product."""
    (images, channels, *sides), (_, count, *taps) = call.inputs[0].shape, call.inputs[1].shape
    rank, attributes = len(taps), call.attributes
    tiled = attributes.get("strides", [1] * rank) == taps and list(call.shape[2:]) == np.multiply(sides, taps).tolist()
    if (
        not tiled
        or attributes.get("group", 1) != 1
        or any(attributes.get("pads", ()))
        or max(attributes.get("dilations", [1])) > 1
    ):
        raise unsupported("a transposed convolution with groups, padding, or a stride other than its filter's size")
    a = views.grouped(builder.view(call.inputs[0]), [], [0, *range(2, 2 + rank)], [1])
    b = views.grouped(_filters(builder, call, channels), [], [0], [*range(2, 2 + rank), 1])
    result = builder.reshape(_multiply(builder, a, b), (images, *sides, *taps, count))
    return _biased(
        builder, call, views.grouped(result, [0], [-1], *([1 + axis, 1 + rank + axis] for axis in range(rank)))
    )


OPERATORS: dict[str, Operator] = {
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    "Einsum": _einsum,
    "Gemm": _gemm,
    "MatMul": _matmul,
}
