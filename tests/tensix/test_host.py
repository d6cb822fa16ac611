"""What host.py does with a user's files. ttnn is a stand-in here; test_hardware.py runs the real one."""

import runpy
import sys
from unittest.mock import MagicMock

import numpy as np
import pytest
from support.tensix import mapped

from meshloom.emit.metalium import files

FILES = ["--a", "A.npy", "--b", "B.npy"]


@pytest.fixture
def ttnn(monkeypatch, tmp_path):
    """Every tensor that comes back from it is a 2x2 identity."""
    stand_in = MagicMock()
    stand_in.to_device().shape, stand_in.to_device().layout = [2, 2], stand_in.TILE_LAYOUT
    stand_in.to_device().dtype = stand_in.bfloat16
    stand_in.to_device().device().compute_with_storage_grid_size.return_value = MagicMock(x=8, y=8)
    for tensor in (stand_in.from_device(), stand_in.to_dtype()):
        tensor.to_numpy.return_value = np.eye(2, dtype=np.float32)
    monkeypatch.setitem(sys.modules, "ttnn", stand_in)
    monkeypatch.chdir(tmp_path)
    for name in "AB":
        np.save(f"{name}.npy", np.eye(2))
    return stand_in


@pytest.fixture
def host(ttnn, monkeypatch, tmp_path, capsys):
    def run(*arguments, dtype="bf16"):
        for name, text in files(mapped((2, 2, 2), dtype=dtype)).items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text)
        monkeypatch.setattr(sys, "argv", ["host.py", *arguments])
        with pytest.raises(SystemExit) as ended:
            runpy.run_path(str(tmp_path / "host.py"), run_name="__main__")
        return ended.value.code, capsys.readouterr().err

    return run


@pytest.mark.parametrize(
    ("array", "dtype", "message"),
    [
        (np.ones((2, 3)), "bf16", "A must have shape (2, 2)"),
        (np.full((2, 2), 1e300), "bf16", "too large for bf16"),
        (np.full((2, 2), np.nan), "bf16", "A holds a NaN"),
        (np.ones((2, 2), complex), "bf16", "real numbers"),
        (np.full((2, 2), None), "bf16", "A.npy is not a .npy file of numbers"),
        (np.full((2, 2), 200), "int8", "not int8"),
        (np.full((2, 2), 0.5), "int8", "not int8"),
        (np.full((2, 2), -128), "int8", "A holds -128"),
    ],
)
def test_a_bad_array_is_refused_before_the_device_is_opened(host, ttnn, array, dtype, message):
    np.save("A.npy", array)
    code, said = host(*FILES, dtype=dtype)
    assert code == 2 and message in said and not ttnn.open_device.called


def test_an_empty_file_is_refused(host, tmp_path):
    (tmp_path / "B.npy").write_bytes(b"")
    code, said = host(*FILES)
    assert code == 2 and "B.npy is not a .npy file" in said


def test_a_result_with_nowhere_to_go_is_refused_before_the_run(host, ttnn):
    code, said = host(*FILES, "--out", "absent/C.npy")
    assert code == 2 and "folder that exists" in said and not ttnn.open_device.called


def test_the_result_is_saved_under_the_name_that_was_given(host):
    assert host(*FILES, "--out", "result") == (0, "")
    assert np.array_equal(np.load("result"), np.eye(2))
