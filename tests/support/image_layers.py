"""Layers over channels-last images that run as loops, mapped alone, in DRAM or between homes."""

import numpy as np
from support.operations import A, B, call, layout, operation

from meshloom.ir.function import Const
from meshloom.ir.graph import Graph, TensorRead
from meshloom.ir.layout import Border, Digit, Layout
from meshloom.ir.precision import Precision
from meshloom.ir.tensor import Tensor
from meshloom.ir.workload import Options
from meshloom.mapping.rdu.home_sites import HomeSites, central_memories
from meshloom.pipeline.flow import compile_workload
from meshloom.pipeline.graphs.forms import variants
from meshloom.target.load import load_target
from meshloom.transform.fusion import fuse
from meshloom.transform.lowering import lowered


def _fused(nodes, sizes, precision=Precision.Bf16):
    """A graph of one call. Tensors that no operation writes come in, and the last one goes out."""
    written = [each.result.tensor for each in nodes]
    roles = {name: "output" if name == written[-1] else "temporary" if name in written else "input" for name in sizes}
    tensors = tuple(Tensor(name, precision, (size,), roles[name]) for name, size in sizes.items())
    return fuse(Graph("layer", tensors, tuple(nodes))).rewrite.result


def window(side, channels, taps=3, stride=1, pools=False, precision=Precision.Bf16):
    """A padded depthwise convolution with a bias, or a max pool."""
    pad, out, pitch = taps // 2, (side - 1) // stride + 1, side * channels
    sizes, kinds = (out, out, channels, taps, taps), ["parallel"] * 3 + ["reduce"] * 2
    outer = Digit(out, stride * pitch, 0, stride), Digit(out, stride * channels, 1, stride), Digit(channels, 1)
    axes = tuple((digit,) for digit in (*outer, Digit(taps, pitch, 0, 1), Digit(taps, channels, 1, 1)))
    image = Layout("x", axes, -pad * (pitch + channels), (Border(-pad, side),) * 2)
    sums, counts = layout("sums", sizes, (out * channels, channels, 1, 0, 0)), {"x": side * pitch}
    counts["sums"] = out * out * channels
    if pools:
        return _fused([operation(A, [TensorRead("a", image, -np.inf)], sums, kinds, "fmax")], counts, precision)
    filters, bias = layout("w", sizes, (0, 0, 1, taps * channels, channels)), layout("b", sizes[:3], (0, 0, 1))
    nodes = (
        operation(call("fmul", A, B), [image, filters], sums, kinds, "fadd"),
        operation(call("fadd", A, B), [layout("sums", sizes[:3]), bias], layout("y", sizes[:3])),
    )
    return _fused(nodes, counts | {"w": taps * taps * channels, "b": channels, "y": counts["sums"]}, precision)


def global_pool(places, channels, precision=Precision.Bf16):
    sizes = channels, places
    total = operation(
        A, [layout("x", sizes, (1, channels))], layout("y", sizes, (1, 0)), ["parallel", "reduce"], "fadd"
    )
    return _fused([total], {"x": places * channels, "y": channels}, precision)


def group_norm(places, groups, each, precision=Precision.Bf16):
    """Each group of channels less its mean, over its variance, times a scale for each channel."""
    sizes, kinds, count = (groups, places, each), ["parallel", "reduce", "reduce"], places * groups * each
    x, centred, scaled, y = (layout(name, sizes, (each, groups * each, 1)) for name in ("x", "centred", "scaled", "y"))
    total, mean, squares, spread = (layout(name, sizes, (1, 0, 0)) for name in ("total", "mean", "squares", "spread"))

    def averaged(source, result):
        share = call("fmul", A, Const(1 / (places * each)))
        return operation(share, [layout(source, (groups,))], layout(result, (groups,)))

    nodes = (
        operation(A, [x], total, kinds, "fadd"),
        averaged("total", "mean"),
        operation(call("fsub", A, B), [x, mean], centred),
        operation(call("fmul", A, A), [centred], squares, kinds, "fadd"),
        averaged("squares", "spread"),
        operation(call("fdiv", A, B), [centred, spread], scaled),
        operation(call("fmul", A, B), [scaled, layout("w", sizes, (each, 0, 1))], y),
    )
    counts = dict.fromkeys(["x", "centred", "scaled", "y"], count) | {"w": groups * each}
    return _fused(nodes, counts | dict.fromkeys(["total", "mean", "squares", "spread"], groups), precision)


def mapped(graph, units=None, chip="sn40l", **changes):
    """As the last of its variants. `units` are those of the homes of its image and of its result."""
    target, (node,) = load_target(chip, changes), graph.nodes
    function = lowered(*variants(node.callee, target)[-1]).callee
    free, sites = set(central_memories(target)), {}
    for name, count in zip(("x0", "y0"), units or (), strict=False):
        sites[name] = HomeSites(target, 64).among(free, count)
        free -= set(sites[name])
    options = Options(tier=dict.fromkeys(sites, "sram"), sites=sites)
    return compile_workload(function, target, options, arguments_of(function))


def arguments_of(function):
    """Numbers that bf16 holds exactly."""
    random, arrays = np.random.default_rng(0), function.parameter_arrays
    return {each.name: (random.integers(-32, 32, each.shape) / 16).astype(np.float32) for each in arrays}
