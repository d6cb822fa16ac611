"""Resize and Upsample, one axis at a time. The places and weights of each result's taps are worked out ahead."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from meshloom.errors import BadInput
from meshloom.frontend.graph_builder import GraphBuilder, GraphValue, constant
from meshloom.frontend.onnx.call import NodeCall, Operator, Unsupported
from meshloom.frontend.onnx.operators.elementwise import number_like, op_for
from meshloom.frontend.onnx.operators.movement import repeated
from meshloom.ir import views
from meshloom.ir.formats import Array

MAX_SIDE = 2**22


def _resize(builder: GraphBuilder, call: NodeCall) -> GraphValue:
    x, attributes = call.inputs[0], dict(call.attributes)
    rank, mode = len(x.shape), attributes.get("mode", b"nearest")
    if call.opset < 11:
        attributes |= {"coordinate_transformation_mode": b"asymmetric"}
    if mode != b"nearest" and builder.kind(x) != "float":
        raise Unsupported("interpolating integers")
    if max(call.shape + x.shape) > MAX_SIDE:
        raise BadInput(f"an axis is over the limit of {MAX_SIDE:,} elements")
    axes = [axis % rank for axis in attributes.get("axes", range(rank))]
    crops = attributes.get("coordinate_transformation_mode") == b"tf_crop_and_resize"
    region = call.constant(1, "region") if crops else None
    if region is not None and region.shape != (2 * len(axes),):
        raise BadInput(f"its region must have {2 * len(axes)} numbers")
    outside = []
    for place, (axis, scale) in enumerate(zip(axes, _scales(call, axes), strict=True)):
        side, count = x.shape[axis], call.shape[axis]
        ends = (0.0, 1.0) if region is None else (float(region[place]), float(region[len(axes) + place]))
        sources = _sources(attributes.get("coordinate_transformation_mode", b"half_pixel"), side, count, scale, ends)
        if np.array_equal(sources, np.arange(side)):
            continue
        if mode == b"nearest":
            early = b"floor" if scale >= 1 else b"ceil"
            x = _nearest(builder, x, axis, sources, early if call.opset < 11 else attributes.get("nearest_mode"))
        else:
            x = _interpolated(builder, x, axis, *_taps(attributes, sources, side, scale))
        if crops and np.any(beyond := (sources < 0) | (sources > side - 1)):
            outside.append(constant(beyond.reshape(-1, *[1] * (rank - 1 - axis))))
    for mask in outside:
        x = builder.apply(
            op_for(builder, "select", x), mask, number_like(builder, attributes.get("extrapolation_value", 0), x), x
        )
    return x


def _scales(call: NodeCall, axes: Sequence[int]) -> list[float]:
    given = call.attributes.get("scales") or call.constant(1 if call.opset < 11 else 2, "scales")
    if given is not None and len(given):
        return [float(scale) for scale in np.ravel(given)]
    ratios = [
        size / call.inputs[0].shape[axis] for axis, size in zip(axes, call.integers(3, "sizes") or (), strict=True)
    ]
    common = {b"not_larger": min(ratios), b"not_smaller": max(ratios)}
    return [common.get(call.attributes.get("keep_aspect_ratio_policy", b""), ratio) for ratio in ratios]


def _sources(transform: bytes, side: int, count: int, scale: float, ends: tuple[float, float]) -> Array:
    """Where each result lies among the inputs."""
    places = np.arange(count, dtype=float)
    centred = (places + 0.5) / scale - 0.5
    spread = places / max(count - 1, 1)
    match transform:
        case b"half_pixel":
            return centred
        case b"pytorch_half_pixel":
            return centred if count > 1 else places
        case b"half_pixel_symmetric":
            return centred + (side - count / scale) / 2
        case b"tf_half_pixel_for_nn":
            return centred + 0.5
        case b"asymmetric":
            return places / scale
        case b"align_corners":
            return places * (side - 1) / max(count - 1, 1)
        case b"tf_crop_and_resize":
            return (ends[0] + (spread if count > 1 else places + 0.5) * (ends[1] - ends[0])) * (side - 1)
    raise Unsupported(f"the coordinate transform '{transform.decode(errors='replace')}'")


def _nearest(builder: GraphBuilder, x: GraphValue, axis: int, sources: Array, rounding: bytes | None) -> GraphValue:
    """Repeating each element, or taking every so many, is a view."""
    view, side, near = builder.view(x), x.shape[axis], sources.round(9)
    ways = {b"floor": np.floor(near), b"ceil": np.ceil(near), b"round_prefer_ceil": np.floor(near + 0.5)}
    chosen = ways.get(rounding or b"", np.ceil(near - 0.5)).clip(0, side - 1).astype(np.int64)
    if np.array_equal(chosen, np.arange(side).repeat(len(chosen) // side)):
        return repeated(view, (*x.shape[:axis], len(chosen), *x.shape[axis + 1 :]), each=True)
    steps = np.unique(np.diff(chosen)).tolist() or [1]
    evenly = len(steps) == 1 and steps[0] > 0 and views.sliced(view, axis, range(chosen[0], chosen[-1] + 1, steps[0]))
    return evenly or builder.gather(view, constant(chosen), axis)


def _taps(attributes: Mapping[str, Any], sources: Array, side: int, scale: float) -> tuple[Array, Array]:
    """For each result, its inputs and their weights. Antialiasing widens the filter of a shrinking axis."""
    cubic = attributes["mode"] == b"cubic"
    stretch = min(scale, 1.0) if attributes.get("antialias") else 1.0
    reach = int(np.ceil((1 + cubic) / stretch))
    places = np.floor(sources)[:, None].astype(np.int64) + np.arange(1 - reach, reach + 1)
    distance = np.abs(places - sources[:, None]) * stretch
    if cubic:
        a = attributes.get("cubic_coeff_a", -0.75)
        near, far = np.polyval([a + 2, -a - 3, 0, 1], distance), np.polyval([a, -5 * a, 8 * a, -4 * a], distance)
        weights = np.select([distance <= 1, distance < 2], [near, far])
    else:
        weights = (1 - distance).clip(0)
    if attributes.get("exclude_outside"):
        weights *= (places >= 0) & (places < side)
    totals = weights.sum(axis=1, keepdims=True)
    return places.clip(0, side - 1), (weights / np.where(totals, totals, 1)).astype(np.float32)


def _interpolated(builder: GraphBuilder, x: GraphValue, axis: int, places: Array, weights: Array) -> GraphValue:
    rank = len(x.shape)
    taps = builder.gather(x, constant(places), axis)
    terms = builder.apply("fmul", taps, constant(weights.reshape(*weights.shape, *[1] * (rank - 1 - axis))))
    total = builder.reduce("fadd", terms, [axis + 1])
    return views.transposed(total, (each for each in range(rank + 1) if each != axis + 1))


OPERATORS: dict[str, Operator] = dict.fromkeys(("Resize", "Upsample"), _resize)
