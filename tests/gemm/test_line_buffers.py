"""A convolution's image leaves DRAM once, and its windows are gathered on the chip."""

import random

import numpy as np
import pytest
from msgspec.structs import replace
from support.faults import faults, put, walk
from support.groups import convolution, seeded, simulated
from support.trials import SMALL, outcome

from meshloom.cost.graph_bound import distinct_elements
from meshloom.cost.matmul.estimate import estimate
from meshloom.design.access import Affine, LineGather
from meshloom.ir.addresses import addresses
from meshloom.ir.gemm import Gemm
from meshloom.ir.workload import Options
from meshloom.mapping.rdu.matmul import map_gemm
from meshloom.target.load import load_target
from meshloom.verify import certify

PLASTICINE = load_target("plasticine")


def compulsory(design):
    return sum(tensor.size * tensor.precision.bytes for tensor in design.tensors if tensor.tier != "sram")


def test_an_image_is_fetched_once():
    design = map_gemm(convolution(66, 48, 24, pad=0), PLASTICINE, Options())
    model = estimate(design)
    assert certify(design).rechecked and model.dram_bytes < 1.01 * compulsory(design)
    assert "line buffers" in model.operands[0].why


@pytest.mark.parametrize("seed", range(1, 9))
def test_random_convolutions(seed):
    rng = random.Random(seed)
    taps, order = rng.choice((2, 3, 3, 5)), rng.choice(("nyxc", "nyxc", "ncyx"))
    shape = rng.randint(9, 20), rng.choice((3, 8, 16)), rng.choice((4, 12, 40)), taps, rng.choice((1, 1, 2))
    graph = convolution(*shape, rng.randint(0, taps // 2), rng.choice((1, 1, 3)), order, relu=seed % 2)
    tier = {"image": "sram"} if seed % 5 == 4 else {}
    design = map_gemm(graph, load_target("plasticine" if seed % 3 else "plasticine-sara"), Options(tier=tier))
    assert certify(design).rechecked, certify(design).failures
    done, model = simulated(design), estimate(design)
    assert model.dram_bytes == done.dram_bytes
    assert abs(model.modeled_cycles - done.cycles) <= max(0.08 * done.cycles, 50)


@pytest.mark.parametrize("seed", range(6))
def test_the_lower_bound_counts_each_element_that_a_window_touches_once(seed):
    rng = random.Random(seed)
    taps, stride, order = rng.choice((1, 2, 3, 5)), rng.choice((1, 2, 3)), rng.choice(("nyxc", "ncyx"))
    graph = convolution(rng.randint(9, 20), 16, 4, taps, stride, rng.randint(0, taps // 2), rng.choice((1, 3)), order)
    design = map_gemm(graph, load_target("plasticine", {"dram.gbps": 0.5}), Options())
    image = design.phases[0].windows["A"]
    address, real = addresses(image, [range(size) for size in image.shape])
    assert distinct_elements(image) == np.unique(address[real]).size
    assert estimate(design).lower_bound_cycles <= simulated(design).cycles


def test_a_bias_is_fetched_once():
    design = map_gemm(Gemm(600, 64, 16, bias=True), PLASTICINE, Options())
    assert certify(design).rechecked and estimate(design).dram_bytes == compulsory(design)


@pytest.fixture(scope="module", params=["nyxc", "ncyx"])
def small(request):
    graph = convolution(16, 4, 4, order=request.param, relu=True)
    design = map_gemm(graph, load_target("plasticine", SMALL), Options(par=4))
    assert design.phases[0].schedule.band_rows and design.phases[0].schedule.holds
    return design


def test_a_planted_fault_that_is_proved_changes_nothing(small):
    inputs = seeded(small.workload)
    for fault in faults(small, 60, kinds=("address", "bound", "depth")):
        if certify(fault.design).rechecked:
            assert outcome(fault.design, inputs) == outcome(small, inputs), fault.description


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda gather: replace(gather, slots=1), "its slots do not hold"),
        (lambda gather: replace(gather, slots=gather.slots + 1), "more slots than it holds tokens for"),
        (lambda gather: replace(gather, first=Affine(gather.first.const + 1, gather.first.terms)), "other addresses"),
    ],
)
def test_a_gather_that_misses(small, change, words):
    path, gather = next(found for found in walk(small) if isinstance(found[1], LineGather) and found[1].slots > 1)
    certificate = certify(put(small, path, change(gather)))
    assert certificate.verdict == "refuted" and words in " ".join(certificate.failures)
