"""Faults planted in the programs of groups, in their handovers and in their transformations are never proved."""

import numpy as np
import pytest
from msgspec.structs import replace
from support import models
from support.faults import faults, get, put
from support.graphs import Graph
from support.tensix import program_faults, rewritten
from support.tensix_groups import HALVED, Arrays, first_layer, graph_of, layers, seeded

import meshloom
from meshloom.design.access import Affine
from meshloom.design.program import Loop, Signal, Wait
from meshloom.design.tensix import Math, NocBarrier
from meshloom.design.tensix_groups import (
    ByRow,
    Contract,
    DstSweep,
    FloatImmediate,
    Gather,
    Hide,
    Mask,
    Reduce,
    Scatter,
    Unpack,
    Vector,
)
from meshloom.ir.precision import Precision
from meshloom.ir.workload import Options
from meshloom.mapping.tensix.groups import map_group
from meshloom.mapping.tensix.groups.preparing import prepared
from meshloom.pipeline.graphs import map_graph
from meshloom.sim.run import run
from meshloom.target.load import load_target
from meshloom.verify import certify
from meshloom.verify.findings import Findings, Refuted
from meshloom.verify.rewrites import (
    channels_last,
    masked_scans,
    online_softmax,
    partial_folds,
    space_to_depth,
    split_softmax,
    unfolding,
    unrolled_windows,
)

TARGET = load_target("wormhole", {"mesh.rows": 2, "mesh.cols": 2})


def mapped(kind, **sizes):
    tile = (32,) if kind == "causal_attention" else None
    return map_group(graph_of(kind, **sizes), TARGET, Options(tile=tile, tile_k=32))


def steps(change):
    """A change of each step of each sweep, as a change of operations."""
    return lambda op: (
        [replace(op, steps=tuple(n for s in op.steps for n in change(s)))] if type(op) is DstSweep else [op]
    )


def each(kind, **fields):
    return lambda op: [replace(op, **fields) if isinstance(op, kind) else op]


def without(test):
    return lambda op: [] if test(op) else [op]


def swapped(old, new):
    return steps(lambda step: [replace(step, op=new) if getattr(step, "op", "") == old else step])


def reversed_operands(step):
    return [replace(step, operands=step.operands[::-1]) if isinstance(step, Vector) else step]


def exchanged_buffers(step):
    return [replace(step, a=step.b, b=step.a) if isinstance(step, ByRow) else step]


def ceiling(value):
    return lambda op: [replace(op, ceiling=FloatImmediate.of(value)) if getattr(op, "ceiling", None) else op]


def one_fewer(op):
    return [replace(op, count=op.count - 1) if isinstance(op, Loop) else op]


def lowered(field):
    return lambda op: [
        replace(op, **{field: tuple(each.shifted(-32) for each in getattr(op, field))}) if hasattr(op, field) else op
    ]


PLANTED = {
    "no read barrier": ("softmax", without(lambda op: op == NocBarrier("read")), "before the read barrier"),
    "no flush": ("softmax", without(lambda op: op == NocBarrier("flush")), "before the write is flushed"),
    "no pop": ("softmax", without(lambda op: isinstance(op, Signal) and op.side == "credit"), "deadlock|credit"),
    "no wait": ("linear", without(lambda op: isinstance(op, Wait) and op.side == "token"), "takes 0"),
    "wrong function": ("softmax", swapped("exp", "tanh"), "other values"),
    "wrong fold": ("softmax", swapped("fmax", "fmin"), "padding into a fold"),
    "operands exchanged": ("layer_norm", steps(reversed_operands), "operands|other values"),
    "padding in a sum": ("layer_norm", steps(each(Reduce, mask=None)), "padding into a fold"),
    "padding in a product": ("linear", steps(without(lambda step: isinstance(step, Mask))), "padding into a fold"),
    "mask too short": ("linear", steps(each(Mask, length=149)), "other than the padding"),
    "mask in the wrong chunk": ("linear", steps(each(Mask, block=Affine())), "other than the padding"),
    "no broadcast": ("layer_norm", steps(each(Unpack, mode="copy")), "do not correspond|runs outside"),
    "a sum for a product": ("depthwise", steps(each(ByRow, op="fadd")), "other values"),
    "row and block exchanged": ("depthwise", steps(exchanged_buffers), "runs outside|repeats one row"),
    "wrong ceiling": ("depthwise", ceiling(5.0), "other values"),
    "ceiling past bf16": ("depthwise", ceiling(6.001), "ceiling"),
    "no transpose": ("transposed", steps(each(Unpack, mode="copy")), "do not correspond|runs outside"),
    "DST overrun": ("softmax", steps(each(Reduce, register=3)), "register 4 of DST"),
    "sums overwritten": ("linear", each(DstSweep, accumulate=False), "no fold"),
    "a chunk left out": ("total", one_fewer, "each block of one dimension once"),
    "no rescaling": ("attention", swapped("fsub", "fadd"), "no fold|depend on the fold"),
    "a visible block left out": ("causal_attention", lowered("guards"), "no mask hides"),
    "another mask": ("causal_attention", steps(lowered("tests")), "hides other elements"),
    "no mask": ("causal_attention", steps(without(lambda step: isinstance(step, Hide))), "other values"),
    "another core's mask": ("causal_attention", each(Math, arguments=()), "another core's"),
    "wrong halo": ("max_pool", each(Gather, fill=FloatImmediate()), "other values"),
    "not tilized": ("convolution", steps(each(Unpack, mode="copy")), "while it is in row-major order"),
    "tilized and flattened": (
        "convolution",
        lambda op: [replace(op, flatten=True) if getattr(op, "tilizes", 0) else op],
        "more than element-wise",
    ),
    "gaps tilized": ("strided", steps(each(Unpack, plane=0)), "tilizes"),
    "no gaps gathered": ("strided", each(Gather, plane=0), "not one block"),
    "a plane of two runs": ("strided", each(Gather, plane=64), "planes"),
    "unaligned runs": ("max_pool", each(Gather, grain="runs"), "runs"),
    "wrong byte": ("integers", lambda op: [replace(op, byte=0) if getattr(op, "byte", 0) else op], "other values"),
    "one block for all": ("softmax", each(Scatter, origin=(Affine(), Affine())), "another block"),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_a_planted_fault_is_refuted(fault):
    kind, change, message = PLANTED[fault]
    design = mapped(kind)
    assert certify(design).verdict == "proved"
    found = certify(rewritten(design, change))
    assert found.verdict == "refuted" and any(part in "".join(found.failures) for part in message.split("|")), found


@pytest.mark.parametrize(
    "kind",
    ["attention", "layer_norm", "convolution", "embedding", "linear", "causal_attention", "in shards", "in halves"],
)
def test_every_random_fault_is_caught_or_harmless(kind):
    design = in_shards() if kind == "in shards" else in_halves() if kind == "in halves" else mapped(kind)
    arrays = seeded(design.tensors)
    right = run(design, arrays).outputs
    planted = [*program_faults(design, 50, 1), *((each.design, each.description) for each in faults(design, 15, 1))]
    accepted = [(faulty, description) for faulty, description in planted if certify(faulty).rechecked]
    assert len(accepted) < len(planted) / 3
    for faulty, description in accepted:
        found = run(faulty, arrays).outputs
        assert all(np.allclose(found[name], each, 1e-2, 1e-2) for name, each in right.items()), description


def test_a_race_with_the_writes_of_a_tensor_is_refuted():
    design = mapped("transposed", m=64, n=64)
    first, second, result = (tensor.name for tensor in design.tensors)

    def aliased(layout):
        return replace(layout, tensor=result) if layout.tensor == second else layout

    (op,) = design.workload.nodes
    op = replace(op, reads=tuple(replace(read, layout=aliased(read.layout)) for read in op.reads))
    design = rewritten(
        design, lambda each: [replace(each, window=aliased(each.window)) if type(each) is Gather else each]
    )
    for path, owner in ((("tensors",), design), (("workload", "tensors"), design.workload)):
        design = put(design, path, tuple(replace(t, role="inout") if t.name == result else t for t in owner.tensors))
    assert first != result and "races with the writes" in certify(put(design, ("workload", "nodes"), (op,))).failures[0]


def test_handovers_in_l1_are_checked(tmp_path):
    design = meshloom.compile(models.small_cnn(tmp_path / "m.onnx"), "wormhole").design.rewritten
    number = next(n for n, tensor in enumerate(design.workload.tensors) if tensor.shard)
    for field, value in (("paging", (1, 1)), ("shard", 700)):
        found = certify(put(design, ("workload", "tensors", number, field), value))
        assert "stored otherwise" in found.failures[0]


def in_shards():
    """A program whose blocks lie side by side in its cores' shards, and that copies its weights."""
    builder, target = Arrays(), load_target("wormhole", {"mesh.rows": 1, "mesh.cols": 4})
    return map_graph(builder.graph(layers(builder)), (), target, Options(tile=(256, 64), tile_k=64), {}).parts[1]


def in_halves():
    target = load_target("wormhole", {"mesh.rows": 1, "mesh.cols": 4})
    return map_group(graph_of("biased", **HALVED["columns"]), target, Options())


@pytest.mark.parametrize(
    "change",
    [
        lambda step: replace(step, a=step.rest, rest=step.a),
        lambda step: replace(step, rest=step.a),
        lambda step: replace(step, rest=""),
    ],
)
def test_halves_that_make_no_whole_block_are_refuted(change):
    faulty = rewritten(in_halves(), steps(lambda step: [change(step) if isinstance(step, Contract) else step]))
    assert "another part of its block" in certify(faulty).failures[0]


def other_shards(design):
    tensors = tuple(replace(each, shard=each.shard and each.shard + 4) for each in design.tensors)
    changed = {each.name: each for each in tensors}
    declared = tuple(changed.get(each.name, each) for each in design.workload.tensors)
    return put(put(design, ("tensors",), tensors), ("workload", "tensors"), declared)


def short_buffers(design):
    phase = design.phases[0]
    buffers = tuple(replace(each, depth=1) for each in phase.buffers)
    channels = tuple(replace(each, credits=min(each.credits, 1)) for each in phase.channels)
    return put(design, ("phases", 0), replace(phase, buffers=buffers, channels=channels))


def one_core_copies(design):
    stages = rewritten(design, each(Scatter, in_place=False)).phases[0].stages
    return put(design, ("phases", 0, "stages"), (*design.phases[0].stages[:-1], stages[-1]))


@pytest.mark.parametrize(
    ("plant", "message", "shows"),
    [
        (other_shards, "its own shard", True),
        (short_buffers, "another order", True),
        (one_core_copies, "the same buffers", False),
        (lambda design: rewritten(design, each(Gather, in_place=True)), "no shards", False),
    ],
)
def test_a_buffer_laid_wrongly_over_a_shard_is_refuted(plant, message, shows):
    design = in_shards()
    assert certify(design).verdict == "proved" and message in "".join(certify(plant(design)).failures)
    if shows:
        arrays = seeded(design.tensors)
        (right,), (wrong,) = (run(each, arrays).outputs.values() for each in (design, plant(design)))
        assert not np.allclose(right, wrong, 0.1, 0.1)


def grouped_convolutions(folder):
    graph = Graph()
    x = models.conv_norm(graph, graph.input("x", [2, 8, 6, 6]), 8, 16, 1)
    x = models.conv_norm(graph, graph.Relu(models.conv_norm(graph, x, 16, 16, 3, groups=16)), 16, 8, 1)
    return meshloom.compile(graph.save(folder / "m.onnx", x), "wormhole")


def transformed(kind, folder):
    builder = Arrays()
    if kind == "channels_last":
        return grouped_convolutions(folder).network.graph
    if kind == "unfolding":
        return graph_of("convolution", side=16, channels=3)
    if kind == "padded unfolding":
        return meshloom.load(first_layer(folder / "m.onnx")).workload.graph
    if kind == "space_to_depth":
        graph = meshloom.load(first_layer(folder / "m.onnx", places=128)).workload.graph
        return prepared(graph, TARGET, Options())[0].result
    if kind == "unrolled_windows":
        return graph_of("max_pool", channels=16)
    if kind == "online_softmax":
        return builder.graph(builder.product(builder.softmax(builder.given(2, 8, 12)), builder.given(2, 12, 4)))
    if kind == "split_softmax":
        return graph_of("attention", heads=1, queries=4, keys=2048, depth=32)
    if kind == "masked_scans":
        return builder.graph(builder.scan("fmax", builder.given(4, 6), 0))
    return builder.graph(builder.product(builder.given(1, 4, 8192), builder.given(1, 8192, 8)))


CHECKERS = {
    each.__name__.rpartition(".")[2]: each
    for each in (
        online_softmax,
        split_softmax,
        partial_folds,
        masked_scans,
        channels_last,
        unfolding,
        unrolled_windows,
        space_to_depth,
    )
}


@pytest.mark.parametrize("case", [*CHECKERS, "padded unfolding"])
def test_a_transformation_with_a_wrong_stride_or_step_is_refuted(case, tmp_path):
    source, checker = transformed(case, tmp_path), CHECKERS[kind := case.split()[-1]]
    (step,) = (each for each in prepared(source, TARGET, Options()) if each.kind == kind)
    checker.check(source, step, Options(), Findings())
    changed = [number for number, node in enumerate(step.result.nodes) if node not in source.nodes]
    assert changed
    for number in changed:
        node, at = step.result.nodes[number], ("result", "nodes", number)
        wrong = [put(step, (*at, "combiner"), "fmin"), put(step, (*at, "result", "offset"), node.result.offset + 1)]
        for place, read in enumerate(node.reads):
            wrong.append(put(step, (*at, "reads", place, "layout", "offset"), read.layout.offset + 1))
            for axis, (digit,) in (each for each in enumerate(read.layout.axes) if each[1][0].size > 1):
                wrong.append(put(step, (*at, "reads", place, "layout", "axes", axis, 0, "stride"), digit.stride + 1))
            for border in range(len(read.layout.borders)):
                where = (*at, "reads", place, "layout", "borders", border, "limit")
                wrong.append(put(step, where, read.layout.borders[border].limit - 1))
        for faulty in wrong:
            with pytest.raises((Refuted, ValueError)):
                checker.check(source, faulty, Options(), Findings())


def test_filters_whose_padding_is_not_zero_are_refuted(tmp_path):
    source = transformed("padded unfolding", tmp_path)
    step, _ = prepared(source, TARGET, Options())
    filters = ("result", "nodes", 1, "reads", 0, "layout", "borders")
    borders = get(step, filters)
    assert len(borders) == 2
    for number, border in enumerate(borders):
        with pytest.raises(Refuted):
            unfolding.check(source, put(step, (*filters, number, "limit"), border.limit + 1), Options(), Findings())


def test_filters_that_are_shifted_wrongly_are_refuted(tmp_path):
    source = transformed("space_to_depth", tmp_path)
    step = prepared(source, TARGET, Options())[0]
    for axis, (digit,) in enumerate(step.result.nodes[0].result.axes):
        faulty = put(step, ("result", "nodes", 0, "result", "axes", axis, 0, "stride"), digit.stride + 32)
        with pytest.raises(Refuted):
            space_to_depth.check(source, faulty, Options(), Findings())


def test_a_reciprocal_for_a_division_that_must_be_exact_is_refuted():
    builder = Arrays()
    graph = builder.graph(builder.apply("ffloor", builder.apply("fdiv", builder.given(4, 40), 41.0)))
    design, divisor = map_group(graph, TARGET, Options()), FloatImmediate.of(41.0)
    faulty = rewritten(
        design, steps(lambda s: [replace(s, operands=(0, divisor)) if getattr(s, "op", "") == "fdiv" else s])
    )
    assert certify(design).verdict == "proved" and "must be exact" in certify(faulty).failures[0]
    arrays = {name: np.full((4, 40), 41.0) for name in seeded(graph.tensors)}
    assert [[each.max() for each in run(one, arrays).outputs.values()] for one in (design, faulty)] == [[1], [0]]


def test_grouped_convolutions_store_their_channels_last_and_stay_right(tmp_path):
    result = grouped_convolutions(tmp_path)
    assert "channels_last" in [step.kind for step in result.design.rewrites] and result.simulate().matches_reference


def test_a_coarser_buffer_is_refuted():
    design = mapped("softmax")
    for number, buffer in enumerate(design.phases[0].buffers):
        assert not certify(put(design, ("phases", 0, "buffers", number, "precision"), Precision.Bfp8)).rechecked, buffer


def test_planes_that_overhang_a_flattened_block_are_refuted(tmp_path):
    graph = models.Graph()
    x = graph.input("x", [1, 32, 8, 8])
    for _ in range(2):
        x = graph.Relu(graph.Conv(x, graph.weight(32, 32, 3, 3, terms=288), pads=[1] * 4))
    design = meshloom.compile(graph.save(tmp_path / "m.onnx", x), TARGET).design
    part = next(each for each in design.parts if "flatten=True" in repr(each.phases))
    wider = rewritten(part, lambda op: [replace(op, plane=7 * 32) if getattr(op, "flatten", False) else op])
    assert certify(part) and "do not divide its block" in "".join(certify(wider).failures)
