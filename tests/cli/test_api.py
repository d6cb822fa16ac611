"""The Python API's names, and the forms that its arguments may take."""

import numpy as np
import pytest

import meshloom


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
    assert all(getattr(meshloom, name).__name__ == name for name in meshloom.__all__)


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
