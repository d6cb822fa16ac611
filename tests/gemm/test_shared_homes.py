"""Several streams of a product share the home of an operand that is on the chip."""

import random
from collections import Counter

import pytest
from msgspec.structs import replace
from support.faults import put, walk
from support.groups import convolution, simulated

from meshloom.cost.matmul.estimate import estimate
from meshloom.design.access import Access
from meshloom.errors import CheckFailed, Refused
from meshloom.ir.gemm import Gemm
from meshloom.ir.gemm_graph import product_graph
from meshloom.ir.precision import Precision
from meshloom.ir.tensor import Tensor
from meshloom.ir.workload import Options
from meshloom.mapping.builder import PhaseBuilder
from meshloom.mapping.rdu.home_sites import HomeSites, central_memories
from meshloom.mapping.rdu.homes import Homes
from meshloom.mapping.rdu.matmul import map_gemm, route_fallback
from meshloom.pipeline.flow import compile_workload
from meshloom.pnr import Unroutable
from meshloom.target.load import load_target
from meshloom.verify import certify


def homes(target, **units):
    free = iter(central_memories(target))
    sites = {name: tuple(next(free) for _ in range(count)) for name, count in units.items()}
    return Options(tier=dict.fromkeys(units, "sram"), sites=sites)


def shared_accesses(design):
    return [(path, each) for path, each in walk(design.phases, ("phases",)) if isinstance(each, Access) and each.units]


@pytest.mark.parametrize("seed", range(6))
def test_more_units_give_a_thin_product_more_streams(seed):
    rng, target = random.Random(seed), load_target("plasticine" if seed % 2 else "plasticine-sara")
    gemm = Gemm(rng.randint(900, 2000), rng.choice((16, 24, 48)), rng.choice((8, 16, 20)), relu=seed % 3 == 0)
    counts = (target.pmus_for(4 * gemm.m * max(gemm.n, gemm.k)), rng.choice((4, 6, 8)))
    one, many = (compile_workload(gemm, target, homes(target, A=n, C=n), {}) for n in counts)
    run = many.simulate()
    assert many.row.certificate and run.matches_reference and shared_accesses(many.design)
    assert run.cycles == pytest.approx(many.row.modeled_cycles, rel=0.1)
    assert run.cycles < 0.7 * one.row.modeled_cycles


@pytest.mark.parametrize(
    ("chip", "gemm", "units"),
    [
        ("plasticine", Gemm(2048, 96, 8), {"C": 4}),
        ("plasticine", Gemm(1024, 2, 16), {"A": 4}),
        ("plasticine-sara", Gemm(1024, 24, 8), {"A": 8}),
    ],
)
def test_the_model_does_not_slow_streams_on_the_chip_by_those_in_dram(chip, gemm, units):
    target = load_target(chip)
    result = compile_workload(gemm, target, homes(target, **units), {})
    assert result.simulate().cycles == pytest.approx(result.row.modeled_cycles, rel=0.05)


def wide_homes(target, **units):
    free, sites = set(central_memories(target)), {}
    for name, count in units.items():
        sites[name] = HomeSites(target, count).among(free, count)
        free -= set(sites[name])
    return Options(tier=dict.fromkeys(units, "sram"), sites=sites)


@pytest.mark.parametrize(
    ("work", "units"),
    [
        (product_graph(Gemm(800, 64, 256, relu=True)), {"A": 32, "C": 40}),
        (product_graph(Gemm(1001, 80, 24)), {"A": 37, "C": 63}),
        (convolution(28, 8, 256), {"image": 33, "y": 49}),
    ],
)
def test_streams_share_the_units_of_wide_homes_and_beat_the_dram(work, units):
    target = load_target("sn40l")
    design = map_gemm(work, target, wide_homes(target, **units))
    ends = [each.pin.unit for _, each in shared_accesses(design)]
    assert certify(design).rechecked and len(set(ends)) < len(ends)
    cycles = simulated(design).cycles
    assert cycles == pytest.approx(estimate(design).modeled_cycles, rel=0.08)
    assert cycles < 0.9 * estimate(map_gemm(work, target, Options())).modeled_cycles


def test_streams_of_a_short_last_band_end_beside_its_unit():
    target = load_target("sn40l")
    homes = Homes(PhaseBuilder(""), target, Options(sites={"x": tuple(central_memories(target)[:4])}))
    tensor = Tensor("x", Precision.Bf16, (400,), "input", "sram")
    homes.spread(tensor, False, [range(390, 400)] * 8)
    ends = Counter(homes.end(tensor, "", writing=False).units[-1] for _ in range(8))
    assert sorted(ends.values()) == [2, target.pmu.vector_out]


def test_a_home_on_too_few_sites_is_refused():
    target = load_target("plasticine")
    with pytest.raises(Refused, match="A on the sites given"):
        map_gemm(Gemm(1024, 16, 128), target, homes(target, A=1))


def test_tentative_sites_are_given_up_after_a_few_brief_tries(monkeypatch):
    target, tries = load_target("plasticine-sara"), []

    def miss(_, ranked, patient):
        tries.append(patient)
        return Unroutable("links", 3, 2, "vector", 1)

    monkeypatch.setattr(route_fallback, "_laid_out", miss)
    with pytest.raises(Unroutable):
        map_gemm(Gemm(512, 2048, 512), target, replace(homes(target, A=4), tentative=True))
    assert 2 < len(tries) < 10 and not any(tries)


@pytest.fixture(scope="module")
def banded():
    target = load_target("plasticine")
    return map_gemm(convolution(40, 16, 2, stride=2), target, homes(target, image=8))


def test_bands_of_a_convolution_share_its_image(banded):
    assert certify(banded).rechecked and len(shared_accesses(banded)) > 1
    assert simulated(banded).cycles == pytest.approx(estimate(banded).modeled_cycles, rel=0.1)


def test_a_stream_that_misses_a_unit_is_refuted_and_does_not_run(banded):
    path, access = next(found for found in shared_accesses(banded)[::-1] if len(found[1].units) > 1)
    faulty = put(banded, (*path, "units"), access.units[1:])
    assert "which holds some of its words" in certify(faulty).failures[0]
    with pytest.raises(CheckFailed, match="has no way to part"):
        simulated(faulty)


def test_a_bias_lodges_in_the_home_of_the_result_if_it_is_there_before_the_first_store():
    target = load_target("plasticine")
    design = map_gemm(convolution(24, 8, 16, relu=True), target, homes(target, y=4))
    (phase,) = design.phases
    units = {buffer.name: buffer.units for buffer in phase.buffers}
    copies = [own for name, own in units.items() if name.endswith(" bias")]
    assert copies and all(own[0] in units["y"] for own in copies) and certify(design).rechecked
    assert simulated(design).cycles == pytest.approx(estimate(design).modeled_cycles, rel=0.1)
    at = next(at for at, stage in enumerate(phase.stages) if stage.name.startswith("store"))
    eager = put(design, ("phases", 0, "stages", at, "program"), phase.stages[at].program[1:])
    assert "over its 16 banks" in " ".join(certify(eager).failures)
