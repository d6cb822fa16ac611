"""Random shapes, formats and options: each is proved, simulated and compared with NumPy and with the model."""

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace
from support.tensix import CHIPS, error, inputs, mapped, random_case

import meshloom
from meshloom.cost.tensix import estimate
from meshloom.design.design import Design
from meshloom.design.tensix_error import tolerance
from meshloom.emit.metalium import files
from meshloom.errors import BadInput
from meshloom.mapping.tensix import map_gemm
from meshloom.sim.run import run
from meshloom.verify import certify


@pytest.mark.parametrize("seed", range(60))
def test_a_random_product_is_proved_and_right(seed):
    shape, settings = random_case(seed)
    design = msgspec.json.decode(msgspec.json.encode(mapped(shape, **settings)), type=Design)
    assert certify(design).failures == ()
    arrays = inputs(design, seed)
    ran, model = run(design, arrays), estimate(design)
    assert error(design, arrays, ran.outputs["C"]) <= tolerance(design)
    assert model.dram_bytes == ran.dram_bytes
    assert model.lower_bound_cycles <= min(ran.cycles, model.modeled_cycles)
    assert model.modeled_cycles == pytest.approx(ran.cycles, rel=0.15)
    assert "kernels/compute.cpp" in files(design)


@pytest.mark.parametrize("chip", CHIPS)
def test_the_model_follows_the_simulator_on_a_full_grid(chip):
    design = mapped((1024, 1056, 512), chip, dtype="int8")
    arrays = inputs(design)
    ran = run(design, arrays)
    assert np.array_equal(ran.outputs["C"], arrays["A"].astype(float) @ arrays["B"])
    assert estimate(design).modeled_cycles == pytest.approx(ran.cycles, rel=0.08)


def measured(**settings):
    design = mapped((64, 64, 2048), mesh=(1, 1), tile=(64,), tile_k=64, subblock=(1, 2), **settings)
    arrays = inputs(design)
    return error(design, arrays, run(design, arrays).outputs["C"])


@pytest.mark.parametrize(
    ("fidelity", "published"), [("lofi", 2.6e-2), ("hifi2", 4.1e-3), ("hifi3", 3.2e-4), ("hifi4", 3.1e-4)]
)
def test_each_fidelity_has_the_error_that_outside_simulators_give(fidelity, published):
    assert measured(fidelity=fidelity, out_dtype="fp32") == pytest.approx(published, rel=0.15)


def test_a_native_accumulator_has_the_error_that_outside_simulators_give():
    assert measured(acc="native") == pytest.approx(9.8e-3, rel=0.15)
    assert measured() < 2e-3


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("subblock", [(1, 2), (2, 2)])
def test_an_fp32_result_keeps_every_bit_of_its_bias_and_of_its_sum_through_a_relu(chip, subblock):
    """Small integers multiply and add exactly, and these sums have more bits than TF32."""
    settings = {"tile": (64,), "tile_k": 64, "subblock": subblock, "out_dtype": "fp32", "bias": True, "relu": True}
    design, rng = mapped((64, 64, 256), chip, (1, 1), **settings), np.random.default_rng(0)
    a, b, bias = rng.integers(0, 16, (64, 256)), rng.integers(0, 16, (256, 64)), rng.integers(-(2**23), 2**23, 64)
    ran = run(design, {name: array.astype(np.float32) for name, array in (("A", a), ("B", b), ("bias", bias))})
    assert np.array_equal(ran.outputs["C"], np.maximum(a @ b + bias, 0))
    assert certify(design).rechecked


def test_a_single_strip_of_c_is_run_and_modelled():
    settings = {"mesh": (1, 1), "tile": (128,), "tile_k": 32, "subblock": (1, 4)}
    roomy = mapped((128, 128, 96), **settings)
    tight = replace(roomy.target, core=replace(roomy.target.core, l1_bytes=estimate(roomy).details["l1_bytes"] - 1))
    design, arrays = map_gemm(roomy.workload, tight, roomy.options), inputs(roomy)
    ran, before = run(design, arrays), run(roomy, arrays)
    assert np.array_equal(ran.outputs["C"], before.outputs["C"]) and ran.cycles > before.cycles
    assert estimate(design).modeled_cycles == pytest.approx(ran.cycles, rel=0.08)


def test_an_infinity_is_refused():
    design = mapped((32, 32, 32))
    with pytest.raises(BadInput, match="B holds an infinity"):
        run(design, inputs(design) | {"B": np.full((32, 32), np.inf, np.float32)})


def test_minus_128_is_refused():
    design = mapped((40, 40, 40), dtype="int8")
    arrays = inputs(design)
    arrays["A"][7, 3] = -128
    with pytest.raises(BadInput, match="A holds -128"):
        run(design, arrays)


def test_a_bias_that_overflows_is_refused():
    design = mapped((32, 32, 32), "blackhole", dtype="int8", bias=True)
    with pytest.raises(BadInput, match="overflows int32"):
        run(design, inputs(design) | {"bias": np.full(32, 2**31 - 1)})


def test_the_public_api_gives_the_row_and_the_kernels():
    result = meshloom.compile(meshloom.Gemm(70, 90, 110, dtype="int8"), target="blackhole")
    arrays = inputs(result.design)
    assert np.array_equal(result.simulate(**arrays).outputs["C"], arrays["A"].astype(int) @ arrays["B"])
    assert result.row.certificate.rechecked
    assert {kernel.role.kind for kernel in result.kernels} == {"movement", "compute"}
