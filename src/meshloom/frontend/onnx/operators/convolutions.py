"""Convolutions and their transposes, as products."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from math import gcd, prod
from typing import NamedTuple

import numpy as np

from meshloom.errors import BadInput
from meshloom.frontend.convolution import convolution
from meshloom.frontend.graph_builder import GraphBuilder, GraphValue, Host, constant
from meshloom.frontend.onnx.call import NodeCall, Operator, Unsupported, known_number
from meshloom.frontend.onnx.operators import quantisation
from meshloom.frontend.onnx.operators.movement import padded, windows_of
from meshloom.frontend.onnx.operators.products import seed_as_weight
from meshloom.ir import views
from meshloom.ir.layout import Digit, Layout
from meshloom.ir.precision import Precision
from meshloom.ir.views import Window

MAX_TRANSPOSED_STRIDE = 4096


def sliding(call: NodeCall, taps: Sequence[int]) -> list[Window]:
    """The windows of a convolution or a pool."""
    rank, attributes = len(taps), call.attributes
    strides, dilations = _strides_and_dilations(call, rank)
    pads, mode = attributes.get("pads") or [0] * rank, attributes.get("auto_pad", b"NOTSET")
    windows = []
    for axis, (side, count) in enumerate(zip(call.inputs[0].shape[2:], call.shape[2:], strict=True)):
        window = Window(taps[axis], strides[axis], dilations[axis], 0, count)
        overhang = max(0, window.extent - side)
        pad = {b"SAME_UPPER": overhang // 2, b"SAME_LOWER": (overhang + 1) // 2}.get(mode, pads[axis])
        windows.append(window._replace(pad=pad))
    return windows


def _strides_and_dilations(call: NodeCall, rank: int) -> tuple[list[int], list[int]]:
    return call.attributes.get("strides") or [1] * rank, call.attributes.get("dilations") or [1] * rank


def _strides_of(axes: Sequence[views.Axis]) -> list[int]:
    """Of axes that are one digit, or none."""
    return [axis[0].stride if axis else 0 for axis in axes]


def per_channel(builder: GraphBuilder, value: GraphValue, rank: int) -> Layout:
    """A vector, to be broadcast along axis 1 of a tensor."""
    return builder.reshape(value, (prod(value.shape), *[1] * (rank - 2)))


def _as_weight(builder: GraphBuilder, filters: GraphValue) -> Layout:
    """Filters are weights even where the model takes them as an input."""
    return builder.view(replace(filters, streamed=False)) if isinstance(filters, Host) else builder.dense(filters)


def _convolved(
    builder: GraphBuilder, call: NodeCall, image: GraphValue, filters: Layout, windows: Sequence[Window]
) -> Layout:
    groups = call.attributes.get("group", 1)
    lowered = convolution(builder.view(image), filters, windows, groups, channels_last=True)
    lowered = lowered or convolution(builder.dense(image), filters, windows, groups, channels_last=True)
    assert lowered, "a dense image has every view"
    return Layout(builder.product(lowered.a, lowered.b).tensor, lowered.result.axes)


def _biased(builder: GraphBuilder, call: NodeCall, result: GraphValue) -> GraphValue:
    bias = call.optional(2)
    return result if bias is None else builder.apply("fadd", result, per_channel(builder, bias, len(call.shape)))


def _windows(call: NodeCall) -> list[Window]:
    channels, groups = call.inputs[0].shape[1], call.attributes.get("group", 1)
    count, depth, *taps = call.inputs[1].shape
    if groups < 1 or count % groups or channels != depth * groups:
        raise BadInput(f"{count} filters of {depth} channels in {groups} groups do not fit {channels} channels")
    if list(call.attributes.get("kernel_shape", taps)) != taps:
        raise BadInput(f"its kernel_shape is not its filters' {taps}")
    return sliding(call, taps)


def _conv(builder: GraphBuilder, call: NodeCall) -> GraphValue:
    (image, filters), windows, rank = call.inputs[:2], _windows(call), len(call.shape)
    if quantised := quantisation.byte_operands(builder, call, (range(rank), range(1, rank))):
        x, w = quantised
        sums = _integer_conv(builder, call, x.codes, w.codes, x.zero, w.zero)
        scales = quantisation.shaped(builder, w.scale, (call.shape[1], *[1] * (rank - 2)))
        return _biased(builder, call, quantisation.rescaled(builder, sums, x.scale, scales))
    seed_as_weight(builder, call, filters, prod(filters.shape[1:]))
    return _biased(builder, call, _convolved(builder, call, image, _as_weight(builder, filters), windows))


def _conv_integer(builder: GraphBuilder, call: NodeCall) -> GraphValue:
    codes = [quantisation.signed(builder, call, call.required(index)) for index in range(2)]
    zeros = [quantisation.zero_point(builder, call, 2 + index, call.required(index).element) for index in range(2)]
    return _integer_conv(builder, call, codes[0], codes[1], quantisation.shaped(builder, zeros[0], ()), zeros[1])


def _integer_conv(
    builder: GraphBuilder, call: NodeCall, image: GraphValue, filters: GraphValue, zero: GraphValue, zeros: GraphValue
) -> GraphValue:
    """Padding stands for the image's `zero`. A product pads with 0, so for any other the image is padded first."""
    windows, weights, (count, depth, *taps) = _windows(call), _as_weight(builder, filters), filters.shape
    rank, groups, channel = len(windows), call.attributes.get("group", 1), (count, *[1] * len(windows))
    if known_number(zero) != 0 and windows_of(builder, image, windows).borders:
        sides = [window.extent for window in windows]
        before = {2 + axis: window.pad for axis, window in enumerate(windows)}
        image = padded(builder, image, before, (*image.shape[:2], *sides), zero)
        windows = [window._replace(pad=0) for window in windows]

    def of_image() -> GraphValue:
        patches = windows_of(
            builder, builder.reshape(image, (image.shape[0], groups, depth, *image.shape[2:])), windows
        )
        sums = builder.reduce("add", patches, [2, *range(3 + rank, 3 + 2 * rank)])
        sums = views.broadcast(
            views.transposed(sums, range(3 + rank)), (call.shape[0], groups, count // groups, *call.shape[2:])
        )
        return views.grouped(sums, [0], [1, 2], *([axis] for axis in range(3, 3 + rank)))

    def of_filters() -> GraphValue:
        return quantisation.shaped(builder, quantisation.total(builder, weights, range(1, 2 + rank)), channel)

    sums = _convolved(builder, call, image, weights, windows)
    both = (zero, quantisation.shaped(builder, zeros, channel))
    return quantisation.centred(builder, sums, depth * prod(taps), both, (of_image, of_filters))


class _PhaseRun(NamedTuple):
    """Along one axis of a transposed convolution, the results `first`, `first` + stride, ... are an ordinary
    convolution with `window`, whose taps are every `step`th of the filter's, down from `tap`. So are `length` such
    neighbouring phases, each with the next taps."""

    first: int
    length: int
    tap: int
    step: int
    window: Window


def _phases(window: Window) -> list[_PhaseRun]:
    """The result o takes the input i through the tap t where o = i * stride + t * dilation - pad."""
    size, stride, dilation, pad, places = window
    shared, runs = gcd(stride, dilation), list[_PhaseRun]()
    for first in range(min(stride, places)):
        taps = [tap for tap in range(size) if (first + pad - tap * dilation) % stride == 0]
        last = max(taps, default=0)
        back = (last * dilation - first - pad) // stride if taps else 0
        seen = Window(len(taps), 1, dilation // shared, back, len(range(first, places, stride)))
        if runs and runs[-1].window == seen and (not taps or runs[-1].tap + runs[-1].length == last):
            runs[-1] = runs[-1]._replace(length=runs[-1].length + 1)
        else:
            runs.append(_PhaseRun(first, 1, last, stride // shared, seen))
    return runs


def _transposed_windows(call: NodeCall) -> list[Window]:
    """The windows of the convolution that a ConvTranspose is the transpose of, with the result's sides as places."""
    attributes, (_, _, *sides), (_, _, *taps) = call.attributes, call.inputs[0].shape, call.inputs[1].shape
    strides, dilations = _strides_and_dilations(call, len(taps))
    extra, pads = (attributes.get(name) or [0] * len(taps) for name in ("output_padding", "pads"))
    mode, windows = attributes.get("auto_pad", b"NOTSET"), []
    for axis, places in enumerate(call.shape[2:]):
        window = Window(taps[axis], strides[axis], dilations[axis], 0, sides[axis])
        spare = max(0, window.extent + extra[axis] - places)
        derived = "output_shape" in attributes or mode in (b"SAME_UPPER", b"SAME_LOWER")
        pad = (spare + (mode != b"SAME_UPPER")) // 2 if derived else pads[axis]
        windows.append(window._replace(pad=pad, places=places))
    return windows


def _conv_transpose(builder: GraphBuilder, call: NodeCall) -> GraphValue:
    """A convolution for each block of phases that share a window, so no zero is inserted and multiplied."""
    (image, given), groups, windows = call.inputs[:2], call.attributes.get("group", 1), _transposed_windows(call)
    count, rank = call.shape[1], len(windows)
    if groups < 1 or given.shape[0] != image.shape[1] or given.shape[0] % groups:
        raise BadInput(f"filters for {given.shape[0]} channels in {groups} groups do not fit {image.shape[1]} channels")
    if max(each.stride for each in windows) > MAX_TRANSPOSED_STRIDE:
        raise Unsupported(f"a stride over {MAX_TRANSPOSED_STRIDE:,}")
    if any(call.required(index).quantised for index in range(2)):
        call.model.notes["Transposed convolutions run in floats, on operands that the chip decodes first."] = None
    seed_as_weight(builder, call, given, max(1, prod(given.shape) // count // prod(each.stride for each in windows)))
    filters = builder.reshape(_as_weight(builder, given), (groups, given.shape[0] // groups, *given.shape[1:]))
    blocks = list(itertools.product(*map(_phases, windows)))
    if len(blocks) == 1:
        piece = _phase_block(builder, call, filters, blocks[0])
        return views.grouped(piece, [0], [1], *([2 + axis, 2 + rank + axis] for axis in range(rank)))
    result = builder.empty(call.shape, Precision.Fp32, [0, *range(2, 2 + rank), 1])
    units = _strides_of(result.axes[2:])
    for block in blocks:
        along = list(zip(block, windows, units, strict=True))
        places = [[Digit(phases.window.places, window.stride * unit)] for phases, window, unit in along]
        within = [[Digit(phases.length, unit)] for phases, _, unit in along]
        start = Layout(result.tensor, (), sum(phases.first * unit for phases, _, unit in along))
        builder.write(
            _phase_block(builder, call, filters, block), views.with_axes(start, (*result.axes[:2], *places, *within))
        )
    return result


def _phase_block(builder: GraphBuilder, call: NodeCall, filters: Layout, block: Sequence[_PhaseRun]) -> Layout:
    """[images, channels, places..., phases...], from filters [groups, channels in, channels out, taps...]."""
    (images, count, *_), rank = call.shape, len(block)
    places, phases = [each.window.places for each in block], [each.length for each in block]
    bias = call.optional(2)
    spread = bias and builder.reshape(bias, (count, *[1] * 2 * rank))
    if not all(each.window.size for each in block):
        return views.broadcast(
            spread or builder.view(constant(np.zeros((), np.float32))), (images, count, *places, *phases)
        )
    units = _strides_of(filters.axes[3:])
    along = list(zip(block, units, strict=True))
    made = (*filters.axes[0], *(Digit(each.length, unit) for each, unit in along), *filters.axes[2])
    taps = ([Digit(each.window.size, -each.step * unit)] for each, unit in along)
    start = Layout(filters.tensor, (), sum(each.tap * unit for each, unit in along))
    sums = _convolved(
        builder,
        call,
        call.inputs[0],
        views.with_axes(start, (made, filters.axes[1], *taps)),
        [each.window for each in block],
    )
    groups = filters.shape[0]
    parts = builder.reshape(sums, (images, groups, *phases, count // groups, *places))
    piece = views.grouped(
        parts, [0], [1, 2 + rank], *([axis] for axis in (*range(3 + rank, 3 + 2 * rank), *range(2, 2 + rank)))
    )
    return builder.apply("fadd", piece, spread) if spread else piece


OPERATORS: dict[str, Operator] = {"Conv": _conv, "ConvInteger": _conv_integer, "ConvTranspose": _conv_transpose}
