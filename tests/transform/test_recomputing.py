"""Values that are made twice so that a norm can be fused with its readers, or once where they were spelled twice."""

import random

import numpy as np
import pytest
from support import models
from support.groups import Notation, seeded
from support.rewrites import agree, check, refuted_faults

import meshloom
from meshloom.transform.common_values import common_values
from meshloom.transform.fusion import fuse
from meshloom.transform.fusion.grouping import Apart
from meshloom.transform.recomputing import second_passes


def norm():
    notation = Notation(i=3, j=20).let("tmean:i", "x:ij", "fadd", "j").let("tgap:ij", ("fsub", "x:ij", "tmean:i"))
    notation.let("tsquare:ij", ("fmul", "tgap:ij", "tgap:ij")).let("tspread:i", "tsquare:ij", "fadd", "j")
    return notation.let("y:ij", ("fdiv", "tgap:ij", "tspread:i"))


def test_the_second_pass_of_a_norm_needs_only_the_statistics():
    graph = norm().graph()
    step = second_passes(graph, lambda operation: operation.fold_size > 10)
    check(graph, step)
    assert agree(graph, step.result, seeded(graph))
    assert refuted_faults(graph, seeded(graph), graph, step, random.Random(0), 100) > 80
    first, second = fuse(step.result, apart=Apart(step.witness["second"])).rewrite.result.nodes
    assert set(first.destinations) == {"tmean", "tspread"} and second.destinations == ("y",)


def test_there_is_no_second_pass_of_short_rows_or_of_an_input_that_has_changed():
    assert second_passes(norm().graph(), lambda operation: operation.fold_size > 20) is None
    notation = norm()
    last = notation.nodes.pop()
    notation.let("x:ij", ("fneg", "w:ij")).nodes.append(last)
    assert second_passes(notation.graph(), lambda operation: operation.fold_size > 10) is None


def masked_twice(between=False):
    notation = Notation(h=2, i=6).let("t1:i", ("fneg", "m:i")).let("y:hi", ("fadd", "x:hi", "t1:i"))
    if between:
        notation.let("m:i", ("fabs", "w:i"))
    return notation.let("t2:i", ("fneg", "m:i")).let("z:hi", ("fmul", "x:hi", "t2:i")).graph()


def test_a_mask_that_is_spelled_twice_is_made_once():
    graph = masked_twice()
    step = common_values(graph)
    check(graph, step)
    assert len(step.result.nodes) == 3 and agree(graph, step.result, seeded(graph))
    assert refuted_faults(graph, seeded(graph), graph, step, random.Random(0), 100) > 80
    assert common_values(masked_twice(between=True)) is None


def test_norms_too_large_for_the_chip_are_applied_with_a_pool_and_a_product(tmp_path):
    graph = models.Graph(opset=21)
    image = graph.input("x", [1, 3, 48, 48])

    def normalised():
        x = graph.Conv(image, graph.weight(16, 3, 1, 1, terms=3), graph.weight(16))
        return graph.Relu(graph.GroupNormalization(x, graph.weight(16), graph.weight(16), num_groups=2))

    pooled = graph.MaxPool(normalised(), kernel_shape=[2, 2], strides=[2, 2])
    path = graph.save(tmp_path / "m.onnx", pooled, graph.Conv(normalised(), graph.weight(4, 16, 1, 1, terms=16)))
    result = meshloom.compile(path, "plasticine", set={"pmu.kib": 4})
    layers = "; ".join(row.details["operators"] for row in result.rows)
    assert (
        "Conv; Conv, GroupNormalization; Conv, GroupNormalization, Relu, MaxPool" in layers
        and "GroupNormalization, Relu, Conv" in layers
    )
    run = result.simulate()
    for output, expected in models.runtime_outputs(path, run.inputs).items():
        np.testing.assert_allclose(run.outputs[output], expected, atol=1e-4)
    assert result.certificate.rechecked and run.cycles == pytest.approx(result.total.cycles, rel=0.05)
