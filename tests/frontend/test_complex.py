"""Complex arguments and results go through a design as pairs of real ones."""

import numpy as np
import pytest

import meshloom
from meshloom.errors import BadInput

SOURCE = """\
import numpy as np
def spectrum(z, w):
    return np.fft.fft(z * w), (z.conj() * z).sum().real
def rotate(z, s):
    z[:] = z * s
def orbit(c, n):
    z, k = 0j, 0
    while k < n and abs(z) < 2:
        z, k = z * z + c, k + 1
    return k, z
def once(x):
    for _ in range(1):
        tail = x[1:]
    tail += 1
"""
Z = (np.arange(16) / 7 - 1j * np.cos(np.arange(16))).astype(np.complex64)


@pytest.fixture
def compiled(tmp_path):
    (path := tmp_path / "kernels.py").write_text(SOURCE)
    return lambda fn, target="plasticine", **args: meshloom.compile(path, target, fn=fn, args=args)


@pytest.mark.parametrize("target", ["plasticine", "cgra-4x4"])
def test_an_array_is_written_in_place(compiled, target):
    run = compiled("rotate", target, z=Z, s=1 + 2j).simulate()
    assert run.matches_reference
    assert list(run.outputs) == ["z"]
    np.testing.assert_allclose(run.outputs["z"], Z * (1 + 2j), rtol=1e-6)


def test_a_result_is_joined_and_keeps_its_type(compiled):
    w = np.hanning(16).astype(np.float32)
    run = compiled("spectrum", z=Z, w=w).simulate()
    assert run.matches_reference
    assert run.outputs["result"].dtype == np.complex64
    np.testing.assert_allclose(run.outputs["result"], np.fft.fft(Z * w), atol=1e-5)
    assert run.result == pytest.approx(np.vdot(Z, Z).real)


def test_a_scalar_is_text_in_the_report(compiled, tmp_path):
    run = compiled("orbit", c=0.5 + 0.5j, n=3).simulate()
    assert run.result == [3, -0.25 + 1.5j]
    run.save(tmp_path / "out")
    assert '[3,"-0.25+1.5j"]' in (tmp_path / "out" / "report.json").read_text()


def test_a_design_for_real_values_refuses_complex_ones(compiled):
    with pytest.raises(BadInput, match="'w' is complex"):
        compiled("spectrum", z=Z, w=Z.real).simulate(w=Z)


def test_a_view_outlives_a_loop_of_one_iteration(compiled):
    assert compiled("once", x=np.zeros(3)).simulate().outputs["x"].tolist() == [0, 1, 1]
