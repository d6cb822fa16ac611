"""A product with element-wise work round it, given as a graph, on an RDU."""

import numpy as np
import pytest
from msgspec.structs import replace
from support.faults import faults, get, put
from support.groups import Notation, convolution, random_epilogue, seeded, simulated
from support.trials import SMALL, outcome

from meshloom.cost.matmul.estimate import estimate
from meshloom.design import storage
from meshloom.design.region import TilePort
from meshloom.ir.gemm import Gemm
from meshloom.ir.precision import Precision
from meshloom.ir.workload import Options
from meshloom.mapping.rdu.matmul import declines, map_gemm
from meshloom.sim.run import run
from meshloom.target.load import load_target
from meshloom.verify import certify

PLASTICINE = load_target("plasticine")


def matmul(dtype="fp32", formats=None, i=24, j=40, k=30):
    return Notation(dtype, formats, i=i, j=j, k=k).product("t:ij", "a:ik", "b:kj")


def checked(graph, target=PLASTICINE, tolerance=1e-4, **options):
    design = storage.loads(storage.dumps(map_gemm(graph, target, Options(**options))))
    assert certify(design).verdict == "proved", certify(design).failures
    cycles = simulated(design, tolerance).cycles
    assert abs(estimate(design).modeled_cycles - cycles) <= max(0.05 * cycles, 30)
    return design


def blas():
    scaled = Notation(i=24, j=40, k=30).let("c:ij", ("fmul", "c:ij", "$beta")).product("t:ij", "a:ik", "b:kj")
    return scaled.let("c:ij", ("fadd", "c:ij", ("fmul", "$alpha", "t:ij"))).graph()


def long_epilogue():
    gelu = ("fmul", ("fmul", "t1:ij", 0.5), ("fadd", ("erf", ("fmul", "t1:ij", 0.7071)), 1.0))
    gated = ("fmul", ("fadd", ("fsub", gelu, "mean:i"), "skip:ji"), ("exp", "gate:ij"))
    masked = ("fselect", ("le", "#j", "#i"), gated, "$fill")
    return matmul().let("t1:ij", ("fadd", "t:ij", "bias:j")).let("y:ji", masked).graph()


@pytest.mark.parametrize("target", ["plasticine", "plasticine-sara"])
def test_an_epilogue_costs_the_same_however_it_is_written(target):
    target = load_target(target)
    graph = matmul(i=192, j=160, k=128).let("t1:ij", ("fadd", "t:ij", "bias:j")).let("y:ij", ("fmax", "t1:ij", 0.0))
    designs = [map_gemm(each, target, Options()) for each in (graph.graph(), Gemm(192, 160, 128, bias=True, relu=True))]
    assert len({estimate(design).modeled_cycles for design in designs}) == 1


def test_a_scaled_product_is_added_to_c_in_place():
    design = checked(blas())
    inputs = seeded(design.workload) | {"alpha": -2.0, "beta": 0.25}
    wanted = 0.25 * inputs["c"] - 2 * inputs["a"] @ inputs["b"]
    assert np.allclose(run(design, inputs).outputs["c"], wanted, atol=1e-4)


def test_a_long_epilogue_takes_several_units():
    _, cells = checked(long_epilogue()).phases[0].regions
    assert cells.schedule.pcus > 2 and cells.inputs


def test_integer_sums_are_scaled_as_floats_and_stored_narrow():
    scaled = ("fmin", ("fmax", ("fmul", ("itof", ("add", "t:ij", "bias:j")), 0.25), -100.0), 100.0)
    checked(matmul("int32", {"y": "int8"}).let("y:ij", ("ftoi", scaled)).graph(), tolerance=0)


def test_a_convolution_with_its_epilogue():
    checked(convolution(9, 5, 6, stride=2, images=2, order="ncyx", relu=True))


@pytest.mark.parametrize("name", ["c", "a"])
def test_any_tensor_may_live_on_the_chip(name):
    in_dram, on_chip = (estimate(checked(blas(), tier=tier)).dram_bytes for tier in ({}, {name: "sram"}))
    assert on_chip < in_dram


@pytest.mark.parametrize("seed", range(12))
def test_random_epilogues(seed):
    checked(random_epilogue(seed), load_target("plasticine-sara" if seed % 3 else "plasticine"))


@pytest.mark.parametrize(
    ("notation", "words"),
    [
        (matmul(i=30, j=30).let("a:ij", "t:ij"), "overwrites a while it still reads it"),
        (matmul(i=30, j=30).let("y:ij", ("fadd", "t:ij", "y:ji")), "overwrites y while it still reads it"),
        (matmul(i=30, j=30).let("y:ij", ("fadd", "t:ij", "t:ji")), "is not one product"),
        (Notation(i=4).let("y:i", "x:i"), "not a product"),
        (matmul("fp16").let("y:ij", "t:ij"), "lacks Precision(Fp16)"),
    ],
)
def test_what_is_declined(notation, words):
    assert words in declines(notation.graph(), PLASTICINE)


@pytest.mark.parametrize("graph", [blas(), long_epilogue()], ids=["blas", "long"])
def test_a_planted_fault_that_is_proved_changes_nothing(graph):
    design = map_gemm(graph, load_target("plasticine", SMALL), Options(par=2))
    inputs, refuted = seeded(graph), 0
    for fault in faults(design, 80, kinds=("operand", "opcode", "address", "bound")):
        if certify(fault.design).rechecked:
            assert outcome(fault.design, inputs) == outcome(design, inputs), fault.description
        else:
            refuted += 1
    assert refuted > 60


def test_a_design_for_another_graph_is_refuted():
    design = map_gemm(blas(), PLASTICINE, Options())
    scale, product, add = design.workload.nodes
    for nodes in ((product, add), (product, add, scale), (scale, scale, product, add), (scale, product)):
        assert certify(put(design, ("workload", "nodes"), nodes)).verdict == "refuted"


PORT = ("phases", 0, "regions", 1, "inputs", 0)


@pytest.mark.parametrize(
    ("path", "change", "words"),
    [
        (PORT[:-1], lambda ports: ports[1:], "lacks a port"),
        (PORT[:-1], lambda ports: (*ports, TilePort(0, (), ())), "meets no other"),
        ((*PORT, "order"), lambda order: (*order, ("q", 2)), "differ in the order"),
        ((*PORT, "tiles", 0), lambda tile: replace(tile, precision=Precision.Bf16), "other tiles than its buffers"),
        (("phases", 0, "regions", 1, "budget", "pcu"), lambda pcus: pcus - 1, "over its budget"),
        (("phases", 0, "stages", 0, "region"), lambda _: 2, "in no region"),
    ],
)
def test_ports_that_do_not_meet(path, change, words):
    design = map_gemm(blas(), PLASTICINE, Options(par=2))
    certificate = certify(put(design, path, change(get(design, path))))
    assert certificate.verdict == "refuted" and words in " ".join(certificate.failures)
