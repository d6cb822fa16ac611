"""The Python API's names, and the forms that its arguments may take."""

import gc

import numpy as np
import pytest

import meshloom
from meshloom import progress


@meshloom.kernel
def scaled(x, factor):
    total = 0
    for value in x:
        total += factor * value
    return total


def test_every_public_name_is_there():
    promised = """compile Gemm CountedLoop Target Capability Precision AccPolicy WorkloadRow Kernel KernelRole Launch
    kernel load sweep"""
    assert set(promised.split()) <= set(meshloom.__all__)
    assert all(getattr(getattr(meshloom, name), "__name__", name) == name for name in meshloom.__all__)


def test_a_kernels_keywords_are_its_arguments_before_they_are_options():
    simulation = scaled.compile(np.arange(100), factor=3, lanes=4).simulate()
    assert simulation.result == scaled(np.arange(100), 3)
    assert simulation.design.options.lanes == 4


def test_options_may_be_numpy_numbers():
    row = meshloom.compile(meshloom.Gemm(np.int64(8), 8, 8), tile=(np.int64(2), 4), par=np.int32(2)).row
    assert (row.gemm.tile_m, row.gemm.tile_n, row.par) == (2, 4, 2)


@pytest.mark.parametrize("options", [{"target": ""}, {"tile": object()}, {"tiles": 4}, {"par": 1.5}])
def test_a_wrong_keyword_is_bad_input(options):
    with pytest.raises(meshloom.BadInput):
        meshloom.compile(meshloom.Gemm(8, 8, 8), **options)


def test_a_npy_file_with_a_broken_header_is_bad_input(tmp_path):
    np.save(path := tmp_path / "a.npy", np.ones((2, 2)))
    path.write_bytes(path.read_bytes().replace(b"(2, 2)", b"(2, 2 "))
    with pytest.raises(meshloom.BadInput, match="npy"):
        meshloom.compile("gemm:2x2x2", args={"A": path})


def test_a_gemm_takes_its_tile_and_par():
    gemm = meshloom.Gemm(64, 64, 64, tile=16, par=2)
    assert isinstance(gemm, meshloom.WorkloadKind) and not isinstance(scaled, meshloom.WorkloadKind)
    assert meshloom.compile(gemm).design == meshloom.compile(meshloom.Gemm(64, 64, 64), tile=16, par=2).design
    row = meshloom.compile(gemm, par=4, tile=None).row
    assert (row.par, row.gemm.tile_m) == (4, 16)
    with pytest.raises(meshloom.BadInput, match="par"):
        meshloom.compile(meshloom.Gemm(8, 8, 8, par=0))


def test_accumulators_are_ordered():
    policy = meshloom.AccPolicy
    assert sorted([policy.F32, policy.I32, policy.I64]) == [policy.I32, policy.I64, policy.F32]
    assert policy.I64 >= policy.I64 > policy.I32


def test_a_capability_takes_the_enums():
    capability, wormhole = meshloom.Capability, meshloom.load_target("wormhole")
    assert capability("Precision", meshloom.Precision.Bf16).held_by(wormhole)
    assert not capability("Precision", meshloom.Precision.Int64).held_by(wormhole)
    assert capability("Precision", "bf16") == capability("Precision", "Bf16")
    assert str(capability("Dataflow", meshloom.Dataflow.WeightStationary)) == "Dataflow(WeightStationary)"
    with pytest.raises(meshloom.BadInput, match="did you mean 'Precision'"):
        capability("Precison", "Bf16")


def test_par_capacity_counts_memory_units():
    result = meshloom.compile(meshloom.Gemm(64, 64, 64, tile=16, par=1))
    kinds = [unit.kind for unit in result.design.phases[0].units]
    assert kinds.count("pcu") < kinds.count("pmu")
    assert 1 < result.row.par_capacity < result.design.target.pcus


def test_compiling_leaves_the_garbage_collector_as_the_caller_set_it():
    before = gc.get_threshold()
    gc.set_threshold(900, 11, 12)
    try:
        with progress.step("waiting"):
            assert gc.get_threshold()[:2] == progress.RARE_COLLECTIONS
        meshloom.compile("gemm:32x32x32")
        assert gc.get_threshold() == (900, 11, 12)
    finally:
        gc.set_threshold(*before)
