"""Emitted programs through Tenstorrent's compiler, on a card or an outside simulator.

MESHLOOM_TTNN_HOST is the command that runs a ttnn script, with {chip} standing for the chip's name. A command with
no {chip} has one chip: pick its cases with `-k wormhole` or `-k blackhole`. With `-s`, each case prints its errors.
"""

import shlex
import subprocess

import numpy as np
import pytest
from support.tensix import CHIPS, HOST, error, inputs, mapped, needs_host

from meshloom.design.tensix_error import tolerance
from meshloom.emit.metalium import files
from meshloom.sim.run import run
from meshloom.verify import certify

pytestmark = needs_host

RAGGED = (120, 110, 150)
ON_2X2 = {"mesh": (2, 2), "par": 4, "tile": (64,), "tile_k": 64, "subblock": (1, 2)}
IN_L1 = dict.fromkeys("ABC", "sram")

CASES = {
    "1x1": ((70, 40, 100), {"mesh": (1, 1)}, (1, 1)),
    "1x1-blocks": ((130, 100, 170), {"mesh": (1, 1), "tile": (64, 96), "tile_k": 64}, (1, 1)),
    "2x2": (RAGGED, ON_2X2, (2, 2)),
    "2x3-blocks": ((380, 470, 200), ON_2X2 | {"mesh": (2, 3), "par": 6, "tile": (96, 96), "subblock": (3, 1)}, (2, 3)),
    "3x2-native": ((280, 190, 330), {"mesh": (3, 2), "par": 6, "tile": (96,), "tile_k": 96, "acc": "native"}, (3, 2)),
    "1d-columns": ((20, 380, 300), {"mesh": (2, 3), "par": 6, "tile_k": 64}, (1, 6)),
    "1d-rows": ((380, 20, 300), {"mesh": (3, 2), "par": 6, "tile_k": 64}, (6, 1)),
    "bf16-bfp8": (RAGGED, ON_2X2 | {"dtype_b": "bfp8"}, (2, 2)),
    "bfp8-bias": (RAGGED, ON_2X2 | {"dtype": "bfp8", "bias": True, "transpose_a": True}, (2, 2)),
    "bfp4": (RAGGED, ON_2X2 | {"dtype": "bfp4", "acc": "native", "transpose_b": True}, (2, 2)),
    "fp32-result": ((120, 110, 2040), ON_2X2 | {"out_dtype": "fp32"}, (2, 2)),
    "fp32-fused": (RAGGED, ON_2X2 | {"out_dtype": "fp32", "bias": True, "relu": True, "subblock": (2, 2)}, (2, 2)),
    "native-long": ((120, 110, 2040), ON_2X2 | {"acc": "native", "fidelity": "hifi2"}, (2, 2)),
    "lofi": (RAGGED, ON_2X2 | {"fidelity": "lofi"}, (2, 2)),
    "int8": (RAGGED, ON_2X2 | {"dtype": "int8", "subblock": (2, 2), "relu": True, "transpose_b": True}, (2, 2)),
    "int8-sharded": (RAGGED, ON_2X2 | {"dtype": "int8", "subblock": (2, 2), "tier": IN_L1}, (2, 2)),
    "int8-spilled": (RAGGED, ON_2X2 | {"dtype": "int8", "bias": True, "transpose_a": True}, (2, 2)),
    "fused": (RAGGED, ON_2X2 | dict.fromkeys(("transpose_a", "transpose_b", "bias", "relu"), True), (2, 2)),
    "batch": ((60, 50, 100), {"mesh": (2, 4), "par": 8, "tile": (32,), "tile_k": 32, "batch": 3, "bias": True}, None),
    "sharded": (RAGGED, ON_2X2 | {"tier": IN_L1, "transpose_b": True}, (2, 2)),
    "sharded-batch": (
        (20, 250, 100),
        {"mesh": (2, 2), "batch": 2, "bias": True, "tier": IN_L1 | {"bias": "sram"}},
        None,
    ),
}
"""A shape, the settings, and the cut of C that the case is there for."""

FULL_GRIDS = {
    ("wormhole", "full-grid"): ((1024, 1024, 1024), {}, (8, 8)),
    ("wormhole", "full-grid-sharded"): ((512, 512, 512), {"par": 64, "tile": (64,), "tier": IN_L1}, (8, 8)),
    ("blackhole", "full-grid"): ((1280, 1056, 512), {"par": 110, "tile": (128, 96)}, (10, 11)),
    ("blackhole", "13x10-sharded"): (
        (640, 832, 416),
        {"mesh": (10, 13), "par": 130, "tile": (64,), "tier": IN_L1},
        (10, 13),
    ),
}
RUNS = {(chip, name): case for chip in CHIPS for name, case in CASES.items()} | FULL_GRIDS


def host(folder, design, *arguments, script="host.py"):
    for name, text in files(design).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    command = [*shlex.split(HOST.replace("{chip}", design.target.name)), str(folder / script), *map(str, arguments)]
    return subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)


def saved(folder, arrays):
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)
        yield from (f"--{name.lower()}", folder / f"{name}.npy")


@pytest.mark.parametrize(("chip", "case"), RUNS)
def test_gives_the_answer_and_the_error_that_we_predict(chip, case, tmp_path):
    shape, settings, split = RUNS[chip, case]
    design = mapped(shape, chip, **settings)
    assert split in (None, design.phases[0].schedule.split)
    assert certify(design).rechecked
    arrays = inputs(design)
    ran = host(tmp_path, design, *saved(tmp_path, arrays), "--out", tmp_path / "C.npy")
    if design.target.core.avoid_direct_unpack and "unpack_to_dst=0 in_data_format=8" in ran.stdout:
        pytest.skip("ttsim cannot run this chip's unpack of int32 to DST")
    if "and this device has" in ran.stdout:
        pytest.skip("the device has fewer cores")
    assert ran.returncode == 0, ran.stdout[-3000:]
    outside, ours = np.load(tmp_path / "C.npy"), run(design, arrays).outputs["C"]
    found, predicted = error(design, arrays, outside), error(design, arrays, ours)
    print(
        f"\n{chip} {case}: error {found:.2e}, predicted {predicted:.2e}, {np.mean(outside == ours):.0%} equal", end=" "
    )
    assert found <= tolerance(design)
    assert found == pytest.approx(predicted, rel=0.1)


@pytest.mark.parametrize("chip", CHIPS)
def test_run_bare_it_checks_itself(chip, tmp_path):
    ran = host(tmp_path, mapped(RAGGED, chip, **ON_2X2))
    assert ran.returncode == 0 and "PASS" in ran.stdout, ran.stdout[-3000:]


@pytest.mark.parametrize("chip", CHIPS)
def test_minus_128_is_refused(chip, tmp_path):
    design = mapped((32, 32, 32), chip, dtype="int8")
    arrays = inputs(design)
    arrays["B"][3, 4] = -128
    ran = host(tmp_path, design, *saved(tmp_path, arrays))
    assert ran.returncode == 2 and "B holds -128" in ran.stdout


DIRTY = """
import numpy as np, ttnn, host

def dirty(name, array):
    form = host.FORMATS[host.TENSORS[name]["format"]]
    return ttnn.to_device(ttnn.Tensor(array, form, layout=ttnn.TILE_LAYOUT, pad_value=1.0), device)

device = ttnn.open_device(device_id=0)
a, b = (np.random.default_rng(0).integers(0, 2, host.TENSORS[name]["shape"]).astype(np.float32) for name in "AB")
for _ in range(2):
    c = host.from_device(host.matmul(dirty("A", a), dirty("B", b)))
    assert (c == a.T @ b).all()
ttnn.close_device(device)
"""


@pytest.mark.parametrize("chip", CHIPS)
def test_the_imported_function_ignores_dirty_padding_and_runs_twice(chip, tmp_path):
    (tmp_path / "dirty.py").write_text(DIRTY)
    design = mapped((120, 110, 141), chip, dtype_b="bfp4", transpose_a=True, **ON_2X2)
    ran = host(tmp_path, design, script="dirty.py")
    assert ran.returncode == 0, ran.stdout[-3000:]


DIRTY_COLUMNS = """
import numpy as np, ttnn, host

device = ttnn.open_device(device_id=0)
a, b = (np.random.default_rng(0).integers(0, 2, host.TENSORS[name]["shape"]).astype(np.float32) for name in "AB")
dirty = ttnn.to_device(ttnn.Tensor(b, ttnn.bfloat16, layout=ttnn.TILE_LAYOUT, pad_value=1e6), device)
inputs = {"A": host.to_device("A", a, device), "B": dirty}
assert (host.from_device(host.matmul(*inputs.values())) == a @ b).all()
assert (host.from_device(host.launch(inputs)) != a @ b).any()
ttnn.close_device(device)
"""


@pytest.mark.parametrize("chip", CHIPS)
def test_dirty_padding_of_b_does_not_set_an_exponent_of_c(chip, tmp_path):
    (tmp_path / "dirty.py").write_text(DIRTY_COLUMNS)
    ran = host(tmp_path, mapped((32, 40, 32), chip, (1, 1), out_dtype="bfp8"), script="dirty.py")
    assert ran.returncode == 0, ran.stdout[-3000:]


INTEGERS = """
import numpy as np, ttnn, host

device = ttnn.open_device(device_id=0)
a, b = (np.random.default_rng(0).integers(-127, 128, host.TENSORS[name]["shape"]) for name in "AB")
c = host.matmul(host.to_device("A", a, device), host.to_device("B", b, device))
assert (host.from_device(c) == a @ b).all()
ttnn.close_device(device)
"""


@pytest.mark.parametrize("chip", CHIPS)
def test_the_imported_function_takes_integers_that_fill_l1(chip, tmp_path):
    """A's shard is over half of L1, so its recoded copy cannot lie beside it."""
    (tmp_path / "integers.py").write_text(INTEGERS)
    design = mapped((768, 32, 1024), chip, (1, 1), dtype="int8", tier={"A": "sram"})
    ran = host(tmp_path, design, script="integers.py")
    assert ran.returncode == 0, ran.stdout[-3000:]
