"""The standard's Attention. A causal or sliding mask comes from the indexes, and shared heads are never expanded."""

import math
from functools import partial, reduce

from onnx import TensorProto

from meshloom.errors import BadInput
from meshloom.frontend.graph_builder import GraphBuilder, GraphValue, scalar
from meshloom.frontend.onnx.call import NodeCall, Operator, Unsupported
from meshloom.frontend.onnx.operators.masks import Diagonals, outside_band
from meshloom.frontend.onnx.operators.movement import joined, padded, repeated
from meshloom.frontend.onnx.operators.norms import softmax
from meshloom.frontend.onnx.operators.products import matmul
from meshloom.ir import views
from meshloom.ir.function import Expr
from meshloom.ir.layout import Layout

LOWEST_FP32 = -3.4028234663852886e38
"""The lowest finite number in fp32."""


def _attention(builder: GraphBuilder, call: NodeCall) -> list[GraphValue | None]:
    attributes = call.attributes
    q, k, v = (_by_head(builder, call, call.inputs[index], name) for index, name in enumerate(("q", "kv", "kv")))
    past_keys, past_values = call.optional(4), call.optional(5)
    if past_keys and past_values:
        k, v = (builder.view(joined(builder, pair, 2)) for pair in ((past_keys, k), (past_values, v)))
    if 0 in k.shape + v.shape or q.shape[1] % k.shape[1] or k.shape[:3] != v.shape[:3] or q.shape[0] != k.shape[0]:
        raise BadInput(f"queries {list(q.shape)}, keys {list(k.shape)} and values {list(v.shape)} do not fit")
    keys, values = (repeated(each, (*q.shape[:2], *each.shape[2:]), each=True) for each in (k, v))
    scores = matmul(builder, q, views.transposed(keys, (0, 1, 3, 2)))
    stages = [builder.apply("fmul", scores, attributes.get("scale", 1 / math.sqrt(q.shape[3])))]
    cap = attributes.get("softcap", 0.0)

    def capped(score: Expr) -> Expr:
        return scalar("fmul", scalar("tanh", scalar("fmul", score, 1 / cap)), cap)

    stages.append(builder.map(capped, stages[-1]) if cap > 0 else stages[-1])
    stages.append(_masked(builder, call, stages[-1], past_keys.shape[2] if past_keys else 0))
    # Only a mask from data, or a window that has slid past the keys, can leave a query with no key.
    may_be_empty = bool(call.optional(3) or call.optional(6) or attributes.get("left_window_size", -1) >= 0)
    stages.append(_softmax_or_zeros(builder, stages[-1]) if may_be_empty else softmax(builder, stages[-1], [3]))
    result = matmul(builder, stages[-1], values)
    if len(call.inputs[0].shape) == 3:
        result = views.grouped(result, [0], [2], [1, 3])
    return [result, k, v, stages[attributes.get("qk_matmul_output_mode", 0) % 4]]


def _by_head(builder: GraphBuilder, call: NodeCall, x: GraphValue, name: str) -> Layout:
    """As [batch, heads, tokens, width]."""
    if not math.prod(x.shape):
        raise Unsupported("an input with no elements")
    if len(x.shape) == 4:
        return builder.view(x)
    heads = call.attributes.get(f"{name}_num_heads", 0)
    if len(x.shape) != 3 or heads < 1 or x.shape[2] % heads:
        raise BadInput(f"an input of shape {list(x.shape)} cannot be cut into {heads} heads")
    return views.transposed(builder.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads)), (0, 2, 1, 3))


def _masked(builder: GraphBuilder, call: NodeCall, scores: Layout, past: int) -> Layout:
    mask, lengths, (batch, _, queries, keys) = call.optional(3), call.optional(6), scores.shape
    if mask:
        floats = builder.kind(mask) == "float"
        if not mask.shape:
            raise BadInput("its mask has no axis for the keys")
        if mask.shape[-1] < keys:
            mask = padded(builder, mask, {}, (*mask.shape[:-1], keys), -math.inf if floats else 0)
        if floats or call.required(3).element == TensorProto.BOOL:
            scores = (
                builder.apply("fadd", scores, mask) if floats else builder.apply("fselect", mask, scores, -math.inf)
            )
        else:
            scores = builder.map(lambda score, bias: scalar("fadd", score, scalar("itof", bias)), scores, mask)
    behind = call.attributes.get("left_window_size", -1)
    ahead = 0 if call.attributes.get("is_causal") else call.attributes.get("right_window_size", -1)
    if not lengths:
        band = Diagonals(past - behind if behind >= 0 else None, past + ahead if 0 <= ahead < keys - 1 - past else None)
        return scores if band == (None, None) else outside_band(builder, scores, band, -math.inf)
    call.seed_within(lengths, builder, min(queries, keys), keys)
    band = Diagonals(-queries - behind if behind >= 0 else None, ahead - queries if ahead >= 0 else None)

    def visible(score: Expr, query: Expr, key: Expr, length: Expr) -> Expr:
        tests = [scalar("lt", key, length), *band.tests(scalar("add", query, length), key)]
        return scalar("fselect", reduce(partial(scalar, "and"), tests), score, -math.inf)

    places = (builder.positions(scores.shape, axis) for axis in (2, 3))
    return builder.map(visible, scores, *places, builder.reshape(lengths, (batch, 1, 1, 1)))


def _softmax_or_zeros(builder: GraphBuilder, scores: Layout) -> Layout:
    """A row that is all masked sums to 0, and any other to 1 or more."""
    most = builder.apply("fmax", builder.reduce("fmax", scores, [3]), LOWEST_FP32)
    powers = builder.apply("exp", builder.apply("fsub", scores, most))
    total = builder.reduce("fadd", powers, [3])
    return builder.apply(
        "fmul", powers, builder.map(lambda each: scalar("fdiv", 1.0, scalar("fmax", each, 1.0)), total)
    )


OPERATORS: dict[str, Operator] = {"Attention": _attention}
