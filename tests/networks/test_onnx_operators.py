"""Operators with many settings, drawn at random, beside onnxruntime."""

from random import Random

import numpy as np
import pytest
from onnx import TensorProto, helper
from support.graph_values import assert_agrees, uniform
from support.models import RUNTIME, Graph

import meshloom


class Draw(Graph):
    """A graph whose inputs come with their values."""

    def __init__(self, seed, opset=21):
        super().__init__(opset, seed)
        self.pick, self.values = Random(seed), {}

    def floats(self, *shape):
        return self.given(uniform(*shape, seed=len(self.values)))

    def integers(self, low, high, *shape, dtype=np.int64):
        return self.given(self.random.integers(low, high, shape).astype(dtype))

    def given(self, values):
        name = f"x{len(self.values)}"
        self.values[name] = values
        return self.input(name, values.shape, helper.np_dtype_to_tensor_dtype(values.dtype))

    def sizes(self, count, low, high):
        return [self.pick.randint(low, high) for _ in range(count)]

    def maybe(self, make):
        return make() if self.pick.random() < 0.5 else ""

    def flag(self):
        return self.pick.randint(0, 1)


def transposed_convolution(g):
    rank, groups, depth, filters = g.sizes(4, 1, 2)
    taps, strides, dilations = (g.sizes(rank, 1, most) for most in (4, 3, 2))
    window = {"strides": strides, "dilations": dilations, "output_padding": [g.pick.randrange(s) for s in strides]}
    if g.flag() or any(tap < stride for tap, stride in zip(taps, strides, strict=True)):
        window["pads"] = g.sizes(2 * rank, 0, 1)
    else:
        window = {"strides": strides, "auto_pad": g.pick.choice(["SAME_UPPER", "SAME_LOWER"])}
    x, weights = g.floats(2, groups * depth, *g.sizes(rank, 3, 5)), g.weight(groups * depth, filters, *taps)
    return g.ConvTranspose(x, weights, g.maybe(lambda: g.weight(groups * filters)), group=groups, **window)


def pool(g):
    g.opset = g.pick.choice([11, 17, 19, 22])
    op, taps = g.pick.choice(["MaxPool", "AveragePool", "LpPool"][: 2 + (g.opset > 17)]), g.sizes(2, 2, 4)
    window = {"strides": g.sizes(2, 1, 3), "pads": [g.pick.randrange(tap) for tap in taps * 2], "ceil_mode": g.flag()}
    window |= {"count_include_pad": g.flag()} if op == "AveragePool" else {}
    return getattr(g, op)(g.floats(1, 2, *g.sizes(2, 4, 8)), kernel_shape=taps, **window)


def resize(g):
    settings = {
        "mode": g.pick.choice(["nearest", "linear", "linear", "cubic"]),
        "coordinate_transformation_mode": g.pick.choice(
            ["half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"]
        ),
        "nearest_mode": g.pick.choice(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]),
    }
    x = g.floats(1, 2, 5, 9)
    if g.flag():
        return g.Resize(x, "", "", [1, 2, *g.pick.choices([2, 4, 8, 16], k=2)], **settings)
    return g.Resize(
        x, "", [1.0, 1.0, *g.pick.choices([0.5, 1.0, 2.0, 4.0], k=2)], **settings | {"nearest_mode": "floor"}
    )


def early_resize(g):
    g.opset = g.pick.choice([9, 10])
    op, scales = g.Upsample if g.opset == 9 else g.Resize, g.pick.choices([1.0, 1.5, 2.0, 0.5][: g.opset - 6], k=2)
    return op(g.floats(1, 2, 4, 6), [1.0, 1.0, *scales], mode=g.pick.choice(["nearest", "linear"]))


def recurrent(g):
    op, way = g.pick.choice(["RNN", "GRU", "LSTM"]), g.pick.choice(["forward", "reverse", "bidirectional"])
    sides, gates = 1 + (way == "bidirectional"), {"RNN": 1, "GRU": 3, "LSTM": 4}[op] * 5
    inputs = [g.floats(4, 3, 2), g.weight(sides, gates, 2), g.weight(sides, gates, 5, terms=5)]
    inputs += [g.maybe(lambda: g.weight(sides, 2 * gates)), g.maybe(lambda: g.integers(1, 5, 3, dtype=np.int32))]
    inputs += [g.maybe(lambda: g.floats(sides, 3, 5)) for _ in range(1 + (op == "LSTM"))]
    inputs += [g.maybe(lambda: g.weight(sides, 15))] if op == "LSTM" else []
    settings = {"linear_before_reset": g.flag()} if op == "GRU" else {"clip": 0.8} if g.flag() else {}
    return getattr(g, op)(*inputs, hidden_size=5, direction=way, outputs=2 + (op == "LSTM"), **settings)


def ranking(g):
    x, axis = g.Cast(g.integers(-3, 3, 4, 5, 6), to=g.pick.choice([1, 6])), g.pick.randint(-3, 2)
    top = g.TopK(x, [g.pick.randint(1, 4)], axis=axis, largest=g.flag(), outputs=2)
    settings = {"axis": axis, "keepdims": g.flag(), "select_last_index": g.flag()}
    return [*top, g.ArgMax(x, **settings), g.ArgMin(x, **settings)]


def running_total(g):
    x = g.Reshape(g.Transpose(g.floats(2, 3, 4)), [12, 2])
    return g.CumSum(x, g.pick.randint(-2, 1), exclusive=g.flag(), reverse=g.flag())


def by_data(g):
    table, axis = g.floats(3, 70, 4, 2), g.pick.randint(0, 3)
    reduction = g.pick.choice(["add", "mul", "max", "min"])
    places = g.integers(-2, 2, *[5 if each == axis else size for each, size in enumerate((3, 70, 4, 2))])
    points = g.integers(-3, 3, 3, 5, 2)
    return [
        picked := g.GatherElements(table, places, axis=axis),
        g.ScatterElements(table, places, picked, axis=axis, reduction=reduction),
        g.GatherND(table, points, batch_dims=g.flag()),
        g.ScatterND(table, points, g.floats(3, 5, 4, 2), reduction=reduction),
        g.OneHot(g.integers(-5, 5, 2, 3, 2), 4, [2.0, 5.0], axis=axis),
    ]


def einsum(g):
    equation = g.pick.choice(["b,bji->bji", "ab,bc,cd", "iij->ji", "...ij,...jk", "abc,cd->a", "ij,ij->i", "i,j"])
    sides = equation.partition("->")[0].replace("...", "z").split(",")
    return g.Einsum(*(g.floats(*(2 + ord(letter) % 3 for letter in side)) for side in sides), equation=equation)


def attention(g):
    g.opset = 23
    past = [g.floats(2, 2, 3, 4) for _ in range(2 * g.flag())]
    keys = 5 + 3 * bool(past)
    mask = g.maybe(
        lambda: g.pick.choice([g.floats, lambda *shape: g.integers(0, 9, *shape, dtype=bool)])(2, 1, 5, keys)
    )
    q, k, v = g.floats(2, 4, 5, 4), g.floats(2, 2, 5, 4), g.floats(2, 2, 5, 4)
    return g.Attention(q, k, v, mask, *past, is_causal=g.flag(), outputs=3 if past else 1)


def fused_products(g):
    x, activation = (
        g.floats(2, 3, 5, 5),
        g.pick.choice([("Relu", []), ("Clip", [-0.5, 1.0]), ("HardSigmoid", [0.3, 0.4])]),
    )
    settings = {"activation": activation[0]} | ({"activation_params": activation[1]} if activation[1] else {})
    flags = {name: g.flag() for name in ("transA", "transB", "transBatchA", "transBatchB")}
    return [
        g.FusedConv(x, g.weight(3, 3, 3, 3), g.weight(3), g.maybe(lambda: x), pads=[1] * 4, domain=RUNTIME, **settings),
        g.FusedGemm(g.floats(3, 4), g.weight(4, 2), activation="LeakyRelu", activation_alpha=0.2, domain=RUNTIME),
        g.FusedMatMul(g.floats(3, 3, 3), g.floats(3, 3, 3), alpha=0.5, domain=RUNTIME, **flags),
        g.QuickGelu(
            g.FastGelu(g.BiasGelu(g.Gelu(x, domain=RUNTIME), g.weight(5), domain=RUNTIME), domain=RUNTIME),
            domain=RUNTIME,
        ),
    ]


def fused_norms(g):
    g.opset = g.pick.choice([13, 17])
    x, skip, bias = g.floats(2, 3, 8), g.floats(2, 3, 8), g.maybe(lambda: g.weight(8))
    ids, mask = g.integers(0, 5, 2, 3, dtype=np.int32), g.given(np.array([[1, 1, 0], [1, 1, 1]], np.int32))
    tables = [g.weight(5, 8) for _ in range(3)]
    return [
        *g.SkipLayerNormalization(x, skip, g.weight(8), g.weight(8), bias, domain=RUNTIME, outputs=4)[::3],
        *g.SkipSimplifiedLayerNormalization(x, skip, g.weight(8), bias, domain=RUNTIME, outputs=4)[::3],
        g.SimplifiedLayerNormalization(x, g.weight(8)),
        *g.LayerNormalization(x, g.weight(3, 8), axis=1, outputs=3),
        *g.EmbedLayerNormalization(ids, ids, *tables, g.weight(8), g.weight(8), mask, domain=RUNTIME, outputs=2),
    ]


def fused_attention(g):
    x, settings = g.floats(2, 3, 8), {"num_heads": 2, "unidirectional": g.flag(), "domain": RUNTIME}
    masks = [np.array([2, 3], np.int32), np.array([[1, 1, 0], [1, 0, 1]], np.int32)]
    mask, bias = g.maybe(lambda: g.given(g.pick.choice(masks))), g.maybe(lambda: g.floats(2, 2, 3, 3))
    weights, past = [g.weight(8, 24, terms=8), g.weight(24)], g.floats(2, 2, 2, 4, 4)
    return [
        g.Attention(x, *weights, mask, "", bias, **settings),
        *g.Attention(x, *weights, "", past, outputs=2, **settings),
        g.MultiHeadAttention(
            x, g.floats(2, 3, 8), g.floats(2, 3, 8), g.maybe(lambda: weights[1]), mask, bias, **settings
        ),
    ]


def group_query_attention(g):
    tokens, before = g.pick.choice([(1, 4), (3, 0), (2, 3)])
    room, tables = g.pick.choice([before, 8]), [g.weight(9, 8), g.weight(9, 8)]
    caches = [g.given(uniform(1, 2, room, 16) * (np.arange(room) < before)[:, None]) for _ in range(2)]
    lengths = g.given(np.array([before + tokens - 1], np.int32)), np.int32(before + tokens)
    parts = [g.floats(1, tokens, 128), "", ""] if g.flag() else [g.floats(1, tokens, size) for size in (64, 32, 32)]
    settings = {"do_rotary": g.flag(), "rotary_interleaved": g.flag(), "local_window_size": g.pick.choice([-1, 2])}
    positions = g.integers(0, 5, *g.pick.choice([(1,), (2, 3)]))
    return [
        *g.GroupQueryAttention(
            *parts, *caches, *lengths, *tables, num_heads=4, kv_num_heads=2, domain=RUNTIME, outputs=3, **settings
        ),
        g.RotaryEmbedding(g.floats(2, 3, 32), positions, *tables, interleaved=g.flag(), domain=RUNTIME),
    ]


def integer_products(g):
    types = [g.pick.choice([np.uint8, np.int8]) for _ in range(2)]
    types[1] = np.int8 if types[0] is np.int8 else types[1]

    def codes(side, *shape):
        """Without VNNI, onnxruntime saturates pairs of uint8 x int8 products at 16 bits, so those weights have 7."""
        limits = (-64, 64) if side and types == [np.uint8, np.int8] else (0, 256)
        return g.random.integers(*limits, shape).astype(types[side])

    groups, image = g.pick.randint(1, 2), g.given(codes(0, 2, 4, 5, 5))
    window = {"group": groups, "pads": g.sizes(4, 0, 1), "strides": g.sizes(2, 1, 2)}
    conv = [image, 0.02, codes(0), codes(1, 6, 4 // groups, 3, 3), uniform(6) / 999 + 0.003, codes(1), 0.13, codes(0)]
    return [
        g.MatMulInteger(image, codes(1, 5, 3), codes(0), codes(1, 3)),
        g.QLinearConv(*conv, g.random.integers(-999, 999, 6).astype(np.int32), **window),
        g.QLinearMatMul(image, 0.02, codes(0), g.given(codes(1, 5, 3)), 0.011, codes(1), 0.07, codes(0)),
        g.QGemm(g.Flatten(image), 0.02, codes(0), codes(1, 3, 100), 0.01, codes(1), transB=1, domain=RUNTIME),
    ]


def weights_in_blocks(g):
    bits, depth = g.pick.choice([4, 4, 8]), g.pick.choice([32, 40])
    blocks = -(-depth // 16)

    def packed(*shape):
        return g.random.integers(0, 256, shape).astype(np.uint8)

    zeros = g.maybe(lambda: g.constant(packed(5, -(-blocks * bits // 8))))
    inputs = g.floats(g.pick.choice([1, 20]), depth), packed(5, blocks, 2 * bits), uniform(5, blocks) / 2**bits, zeros
    return g.MatMulNBits(*inputs, K=depth, N=5, bits=bits, block_size=16, domain=RUNTIME)


def narrow_integers(g):
    dtype = g.pick.choice([np.uint8, np.int8, np.uint16, np.int16])
    a, b = (g.integers(0, 2**16, 9, dtype=dtype) for _ in range(2))
    total = g.Sub(g.Mul(a, b), g.BitwiseNot(g.Add(a, b)))
    return [total, g.Cast(total, to=g.pick.choice([TensorProto.INT8, TensorProto.UINT8, TensorProto.FLOAT16]))]


FAMILIES = [transposed_convolution, pool, resize, early_resize, recurrent, ranking, running_total, by_data, einsum]
FAMILIES += [attention, fused_products, fused_norms, fused_attention, group_query_attention, integer_products]
FAMILIES += [weights_in_blocks, narrow_integers]


def drawn(family, seed, folder):
    graph = Draw(seed)
    outputs = family(graph)
    return graph.save(folder / "m.onnx", *([outputs] if isinstance(outputs, str) else outputs)), graph.values


@pytest.mark.parametrize("family", FAMILIES)
def test_the_graph_and_the_reference_agree_with_onnxruntime(family, tmp_path):
    for seed in range(12):
        assert_agrees(*drawn(family, seed, tmp_path))


@pytest.mark.parametrize("family", [resize, ranking, running_total, by_data, attention, narrow_integers])
def test_the_simulator_agrees(family, tmp_path):
    path, values = drawn(family, 1, tmp_path)
    assert meshloom.compile(path).simulate(**values).matches_reference
