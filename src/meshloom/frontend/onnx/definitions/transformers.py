"""onnxruntime's attention operators and its rotary embedding, by the standard's."""

from typing import Any

import numpy as np
from onnx import TensorProto

from meshloom.errors import BadInput
from meshloom.frontend.onnx.call import Unsupported
from meshloom.frontend.onnx.definitions.writer import OPSET, FunctionWriter, OperatorDefinition


def _by_head(f: FunctionWriter, x: str, heads: int) -> str:
    return f.Transpose(f.Reshape(x, [0, 0, heads, -1]), perm=[0, 2, 1, 3])


def _by_token(f: FunctionWriter, x: str) -> str:
    return f.Reshape(f.Transpose(x, perm=[0, 2, 1, 3]), [0, 0, -1])


def _options(f: FunctionWriter, causal: int) -> dict[str, Any]:
    """A scale of 0 means the usual one."""
    return {"is_causal": causal} | {name: value for name, value in f.attributes("scale", "softcap").items() if value}


def _bias(f: FunctionWriter, mask: str, bias: str, batch: int, keys: int) -> str:
    """What is added to the scores. A mask has a length for each sequence, or is 0 for the keys to pass over."""
    penalty = f.attribute("mask_filter_value", -10000.0)
    if not mask:
        return bias
    if f.shape(mask) == (batch,):
        seen = f.Less(np.arange(keys, dtype=np.int32), f.Reshape(mask, [batch, 1, 1, 1]))
    elif len(f.shape(mask)) in (2, 3) and f.shape(mask)[-1] == keys:
        seen = f.Reshape(f.Cast(mask, to=TensorProto.BOOL), [batch, 1, -1, keys])
    else:
        raise Unsupported(f"a mask of shape {list(f.shape(mask))}")
    return f.plus(f.Where(seen, 0.0, penalty), bias)


def _attention(f: FunctionWriter) -> list[str]:
    """With the projections to queries, keys and values as one product."""
    x, weights, shift, mask, past, bias = f.inputs(2, 6)
    f.refuse(do_rotary=0, past_present_share_buffer=0)
    (batch, tokens, _), heads = f.shape(x, 3), f.count("num_heads")
    widths = f.attribute("qkv_hidden_sizes", [f.shape(weights, 2)[1] // 3] * 3)
    parts = f.several("Split", 3, f.plus(f.MatMul(x, weights), shift), widths, axis=2)
    bias = _bias(f, mask, bias, batch, tokens + (f.shape(past, 5)[3] if past else 0))
    caches = [f.Gather(past, side) for side in range(2)] if past else []
    result, *present = _attended(f, [_by_head(f, part, heads) for part in parts], bias, caches)
    if widths[1] != widths[2]:
        return [result]
    return [result, f.Concat(*(f.Unsqueeze(each, [0]) for each in present), axis=0)]


def _multi_head(f: FunctionWriter) -> list[str]:
    q, k, v, shift, mask, bias, *caches = f.inputs(1, 8)
    if not (k and v and len(f.shape(q)) == 3 and len(f.shape(k)) == len(f.shape(v)) in (3, 4)):
        raise Unsupported("packing queries, keys or values in one input")
    heads, widths = f.count("num_heads"), [f.shape(q)[2]] * 2
    shifts = f.several("Split", 3, shift, [*widths, f.shape(shift, 1)[0] - sum(widths)]) if shift else [""] * 3
    parts = [
        x if len(f.shape(x)) == 4 else _by_head(f, f.plus(x, each), heads)
        for x, each in zip((q, k, v), shifts, strict=True)
    ]
    keys = f.shape(k)[-2] + (f.shape(caches[0], 4)[2] if caches[0] else 0)
    return _attended(f, parts, _bias(f, mask, bias, f.shape(q)[0], keys), list(filter(None, caches)))


def _attended(f: FunctionWriter, parts: list[str], bias: str, caches: list[str]) -> list[str]:
    """The result by token, and all the keys and values by head."""
    options = _options(f, f.attribute("unidirectional", 0))
    if not caches:
        return [_by_token(f, f.Attention(*parts, bias, **options)), *parts[1:]]
    result, *present = f.several("Attention", 3, *parts, bias, *caches, **options)
    return [_by_token(f, result), *present]


def _group_query(f: FunctionWriter) -> list[str]:
    """Each sequence's new keys and values go after its own earlier ones, in caches that grow to `total` if they are
    shorter. `last` is each sequence's last position, which in a prompt may be followed by padding."""
    q, k, v, past_keys, past_values, last, total, cosines, sines, positions, bias = f.inputs(1, 11)
    f.refuse(causal=1, sliding_window_cache=0, k_quant_type=b"NONE", v_quant_type=b"NONE", qk_output=0)
    f.ignore("qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon")
    if f.attribute("smooth_softmax", 0) > 0:
        raise Unsupported("the attribute smooth_softmax")
    if not last or not total:
        raise BadInput("it needs the lengths of its sequences")
    (batch, tokens, width), heads, shared = f.shape(q, 3), f.count("num_heads"), f.count("kv_num_heads")
    size = width // (heads if k else heads + 2 * shared)
    if not k:
        q, k, v = f.several("Split", 3, q, [heads * size, shared * size, shared * size], axis=2)
    q, k, v = _by_head(f, q, heads), _by_head(f, k, shared), _by_head(f, v, shared)
    start = f.Max(f.Sub(f.Cast(f.Reshape(last, [batch]), to=TensorProto.INT64), tokens - 1), 0)
    interleaved = f.attribute("rotary_interleaved", 0)
    if f.attribute("do_rotary", 0):
        positions = _positions(f, positions, tokens) if positions else _counted_from(f, start, tokens)
        q, k = (_rotated(f, x, cosines, sines, positions, interleaved) for x in (q, k))
    options, window = _options(f, 1), f.attribute("local_window_size", -1)
    if window > 0:
        if OPSET < 25:
            raise Unsupported("a sliding window, with this version of onnx,")
        options["left_window_size"] = window - 1
    if not past_keys or not f.shape(past_keys, 4)[2]:
        return [_by_token(f, f.Attention(q, k, v, bias, **options)), k, v]
    growth = f.Max(f.Sub(f.Cast(f.Reshape(total, [1]), to=TensorProto.INT64), f.shape(past_keys)[2]), 0)
    room = f.ConstantOfShape(f.Concat([batch, shared], growth, [size], axis=0))
    k, v = (f.TensorScatter(f.Concat(past, room, axis=2), x, start) for past, x in ((past_keys, k), (past_values, v)))
    return [_by_token(f, f.Attention(q, k, v, bias, "", "", f.Add(start, tokens), **options)), k, v]


def _counted_from(f: FunctionWriter, start: str, tokens: int) -> str:
    return f.Add(f.Reshape(start, [-1, 1]), np.arange(tokens))


def _positions(f: FunctionWriter, given: str, tokens: int) -> str:
    """One number stands for the first token's."""
    return given if f.shape(given)[1:] == (tokens,) else _counted_from(f, given, tokens)


def _rotated(f: FunctionWriter, x: str, cosines: str, sines: str, positions: str, interleaved: int) -> str:
    if not cosines or not sines:
        raise BadInput("it needs its tables of cosines and sines")
    positions = f.Expand(positions, f.Concat(f.Shape(x, end=1), [1], axis=0))
    rotated = 2 * f.shape(cosines, 2)[1]
    return f.RotaryEmbedding(x, cosines, sines, positions, interleaved=interleaved, rotary_embedding_dim=rotated)


def _rotary(f: FunctionWriter) -> str:
    x, positions, cosines, sines = f.inputs(4, 4)
    f.refuse(is_packed_batching=0, scale=1.0)
    f.ignore("rotary_embedding_dim")
    shape = f.shape(x, 3, 4)
    heads = f.attribute("num_heads", 0) or shape[-1] // max(1, 2 * f.shape(cosines, 2)[1])
    x = _by_head(f, x, heads) if len(shape) == 3 else x
    result = _rotated(f, x, cosines, sines, _positions(f, positions, shape[-2]), f.attribute("interleaved", 0))
    return _by_token(f, result) if len(shape) == 3 else result


DEFINITIONS: dict[str, OperatorDefinition] = {
    "Attention": _attention,
    "GroupQueryAttention": _group_query,
    "MultiHeadAttention": _multi_head,
    "RotaryEmbedding": _rotary,
}
