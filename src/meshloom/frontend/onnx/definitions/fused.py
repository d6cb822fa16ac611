"""The operators that onnxruntime's optimiser fuses from products, activations and normalisations."""

from typing import Any

from onnx import TensorProto

from meshloom.frontend.onnx.call import Unsupported
from meshloom.frontend.onnx.definitions.writer import FunctionWriter, OperatorDefinition

WINDOW = ("auto_pad", "kernel_shape", "dilations", "strides", "pads")
FUSED_ACTIVATIONS = {"Relu", "Tanh", "Sigmoid", "Softplus", "Softsign", "LeakyRelu", "Elu", "HardSigmoid", "Selu"}
FUSED_ACTIVATIONS |= {"ThresholdedRelu", "HardSwish"}


def _activated(f: FunctionWriter, x: str, name: bytes, parameters: dict[str, Any]) -> str:
    op = name.decode(errors="replace")
    if op == "Clip":
        return f.Clip(x, *parameters.values())
    if op and op not in FUSED_ACTIVATIONS:
        raise Unsupported(f"the activation '{op}'")
    return f.node(op, x, **parameters) if op else x


def _conv(f: FunctionWriter) -> str:
    x, filters, bias, addend = f.inputs(2, 4)
    result = f.plus(f.Conv(x, filters, bias, **f.attributes("group", *WINDOW)), addend)
    parameters = dict(zip(("alpha", "beta"), f.attribute("activation_params", []), strict=False))
    return _activated(f, result, f.attribute("activation", b""), parameters)


def _gemm(f: FunctionWriter) -> str:
    result = f.Gemm(*f.inputs(2, 3), **f.attributes("alpha", "beta", "transA", "transB"))
    given = f.attributes("activation_alpha", "activation_beta", "activation_gamma")
    parameters = {name.removeprefix("activation_"): value for name, value in given.items()}
    return _activated(f, result, f.attribute("activation", b""), parameters)


def _matmul(f: FunctionWriter) -> str:
    """`transBatchA` moves the first axis to just before the last."""
    operands = []
    for letter, x in zip("AB", f.inputs(2, 2), strict=True):
        order = plain = list(range(len(f.shape(x))))
        if f.attribute(f"transBatch{letter}", 0):
            order = order[1:-1] + order[:1] + order[-1:]
        if f.attribute(f"trans{letter}", 0):
            order = order[:-2] + order[:-3:-1]
        operands.append(x if order == plain else f.Transpose(x, perm=order))
    result, alpha = f.MatMul(*operands), f.attribute("alpha", 1.0)
    return result if alpha == 1 else f.Mul(result, alpha)


def _gelu(f: FunctionWriter) -> str:
    return f.Gelu(f.plus(*f.inputs(1, 2)), approximate="tanh" if f.op == "FastGelu" else "none")


def _quick_gelu(f: FunctionWriter) -> str:
    return f.Swish(*f.inputs(1, 1), alpha=f.attribute("alpha", 1.702))


def _layer_norm(f: FunctionWriter) -> list[str]:
    return f.several("LayerNormalization", 3, *f.inputs(2, 3), **f.attributes("axis", "epsilon", "stash_type"))


def _root_mean_square(f: FunctionWriter, x: str, scale: str, axes: range, epsilon: float) -> tuple[str, str]:
    factor = f.Reciprocal(f.Sqrt(f.Add(f.ReduceMean(f.Mul(x, x), list(axes)), epsilon)))
    return f.Mul(f.Mul(x, factor), scale), factor


def _simplified_norm(f: FunctionWriter) -> list[str]:
    (x, scale), axis = f.inputs(2, 2), f.attribute("axis", -1)
    f.ignore("stash_type")
    axes = range(axis, 0 if axis < 0 else len(f.shape(x)))
    return list(_root_mean_square(f, x, scale, axes, f.attribute("epsilon", 1e-5)))


def _skip_norm(f: FunctionWriter) -> list[str]:
    x, skip, scale, shift, bias = f.inputs(3, 5)
    total = f.plus(x, bias, skip)
    return [*f.several("LayerNormalization", 3, total, scale, shift, epsilon=f.attribute("epsilon", 1e-12)), total]


def _skip_simplified_norm(f: FunctionWriter) -> list[str]:
    x, skip, scale, bias = f.inputs(3, 4)
    total = f.plus(x, bias, skip)
    result, factor = _root_mean_square(f, total, scale, range(-1, 0), f.attribute("epsilon", 1e-12))
    return [result, f.ConstantOfShape([*f.shape(x)[:-1], 1]), factor, total]


def _embed_norm(f: FunctionWriter) -> list[str]:
    ids, segments, words, places, kinds, scale, shift, mask, positions = f.inputs(1, 9)
    f.ignore("mask_index_type")
    batch, tokens = f.shape(ids, 2)
    positions = positions or f.Range(0, tokens, 1)
    total = f.plus(f.Gather(words, ids), f.Gather(places, positions), segments and f.Gather(kinds, segments))
    lengths = f.ReduceSum(mask, [1], keepdims=0) if mask else f.Cast(f.ConstantOfShape([batch]), to=TensorProto.INT32)
    return [f.LayerNormalization(total, scale, shift, epsilon=f.attribute("epsilon", 1e-12)), lengths, total]


def _group_norm(f: FunctionWriter) -> str:
    x, scale, shift = f.inputs(3, 3)
    last = f.attribute("channels_last", 1)
    x = f.Transpose(x, perm=[0, 3, 1, 2]) if last else x
    result = f.GroupNormalization(x, scale, shift, num_groups=f.count("groups"), **f.attributes("epsilon"))
    result = f.Swish(result) if f.attribute("activation", 0) else result
    return f.Transpose(result, perm=[0, 2, 3, 1]) if last else result


DEFINITIONS: dict[str, OperatorDefinition] = {
    **dict.fromkeys(("Gelu", "BiasGelu", "FastGelu"), _gelu),
    **dict.fromkeys(("FusedMatMul", "TransposeMatMul"), _matmul),
    "EmbedLayerNormalization": _embed_norm,
    "FusedConv": _conv,
    "FusedGemm": _gemm,
    "GroupNorm": _group_norm,
    "QuickGelu": _quick_gelu,
    "SkipLayerNormalization": _skip_norm,
    "SkipSimplifiedLayerNormalization": _skip_simplified_norm,
}
IN_STANDARD_DOMAIN: dict[str, OperatorDefinition] = {
    "LayerNormalization": _layer_norm,
    "SimplifiedLayerNormalization": _simplified_norm,
}
