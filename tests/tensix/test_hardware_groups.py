"""Emitted groups, kernels and networks through Tenstorrent's compiler. test_hardware.py says how to give it a host."""

import re
import shlex
import subprocess
from functools import partial

import numpy as np
import onnxruntime
import pytest
from support import models
from support.array_programs import random_array_program
from support.paths import SHARED
from support.tensix import CHIPS, HOST, needs_host
from support.tensix_groups import HALVED, KINDS, Arrays, bottlenecks, error, first_layer, graph_of, layers, seeded

import meshloom
from meshloom.emit import metalium
from meshloom.ir.precision import Precision
from meshloom.ir.workload import Options
from meshloom.pipeline import compile_workload
from meshloom.pipeline.graphs import map_graph
from meshloom.sim.formats import rounded
from meshloom.sim.run import run
from meshloom.target.load import load_target

MODELS = SHARED / "models"
pytestmark = needs_host

CASES = {kind: (kind, {}, {}) for kind in KINDS} | {
    "online": ("attention", {}, {"tile_k": 32}),
    "skipping": ("causal_attention", {"heads": 1, "queries": 400, "keys": 400}, {"tile": (32,), "tile_k": 32}),
    "decode": ("attention", {"heads": 8, "queries": 1, "keys": 300, "depth": 64}, {"tile_k": 64}),
    "bfp8": ("convolution", {"precision": Precision.Bfp8}, {}),
    "bfp8-depthwise": ("depthwise", {"precision": Precision.Bfp8, "channels": 64}, {}),
    "teams": ("convolution", {"side": 14, "channels": 128, "filters": 256}, {}),
    "banks": ("linear", {"m": 20, "n": 1500, "k": 1024}, {}),
    "grid-linear": ("linear", {"m": 500, "n": 490, "k": 330}, {"par": 64}),
    "grid-softmax": ("softmax", {"m": 2030, "n": 100}, {}),
    "grid-attention": ("causal_attention", {"heads": 4, "queries": 500, "keys": 500, "depth": 64}, {"tile_k": 64}),
}


def on_host(chip, script, *arguments):
    command = [*shlex.split(HOST.replace("{chip}", chip)), *map(str, (script, *arguments))]
    ran = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    if re.search("UnimplementedFunctionality|UnsupportedFunctionality: tensix_sfp(gt|le)", ran.stdout):
        pytest.skip(f"it compiles, and ttsim stops: {ran.stdout.splitlines()[-1]}")
    assert ran.returncode == 0, ran.stdout[-3000:]


def outputs(result, arrays, folder):
    result.emit(folder / "code")
    return emitted_outputs(result.design.target.name, arrays, folder)


def emitted_outputs(chip, arrays, folder):
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)
    on_host(chip, folder / "code/host.py", "--inputs", folder, "--outputs", folder / "out")
    return {path.stem: np.load(path) for path in (folder / "out").iterdir()}


def relative(found, exact):
    return np.linalg.norm(np.ravel(found) - np.ravel(exact)) / max(np.linalg.norm(exact), 1e-30)


def assert_predicted(found, predicted, limit):
    print(f"\nerror {found:.2e}, predicted {predicted:.2e}", end=" ")
    assert found <= limit and predicted / 2 - 1e-6 <= found <= 2 * predicted + 1e-6


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("chip", CHIPS)
def test_each_kind_has_the_error_that_we_predict(chip, case, tmp_path):
    kind, sizes, options = CASES[case]
    graph = graph_of(kind, **sizes)
    result, arrays = compile_workload(graph, load_target(chip), Options(**options)), seeded(graph.tensors)
    found, ours = outputs(result, arrays, tmp_path), result.simulate(**arrays).outputs
    assert_predicted(error(graph, arrays, found), error(graph, arrays, ours), 2e-2 if "bfp8" in case else 3e-3)


@pytest.mark.parametrize("tile", [(64, 128), (256, 64)])
@pytest.mark.parametrize("chip", CHIPS)
def test_buffers_laid_over_shards(chip, tile, tmp_path):
    builder, target = Arrays(), load_target(chip, {"mesh.rows": 1, "mesh.cols": 4})
    graph = builder.graph(layers(builder))
    result, arrays = compile_workload(graph, target, Options(tile=tile, tile_k=tile[1])), seeded(graph.tensors)
    assert '"over"' in result.code()["program.json"]
    found, ours = outputs(result, arrays, tmp_path), result.simulate(**arrays).outputs
    assert_predicted(error(graph, arrays, found), error(graph, arrays, ours), 4e-3)


@pytest.mark.parametrize("shared", HALVED)
def test_an_operand_in_halves_on_wormhole(shared, tmp_path):
    graph, target = graph_of("biased", **HALVED[shared]), load_target("wormhole", {"mesh.rows": 1, "mesh.cols": 4})
    result, arrays = compile_workload(graph, target, Options()), seeded(graph.tensors)
    found, ours = outputs(result, arrays, tmp_path), result.simulate(**arrays).outputs
    assert_predicted(error(graph, arrays, found), error(graph, arrays, ours), 3e-3)


@pytest.mark.parametrize("kind", ["layer_norm", "softmax"])
def test_a_few_long_rows_that_are_split_over_cores_on_wormhole(kind, tmp_path):
    graph = graph_of(kind, m=4, n=1024)
    design, arrays = map_graph(graph, (), load_target("wormhole"), Options(), {}), seeded(graph.tensors)
    assert "partial_folds" in [step.kind for step in design.rewrites]
    (tmp_path / "code/kernels").mkdir(parents=True)
    for name, text in metalium.files(design, {}).items():
        (tmp_path / "code" / name).write_text(text)
    found, ours = emitted_outputs("wormhole", arrays, tmp_path), run(design, arrays).outputs
    assert_predicted(error(graph, arrays, found), error(graph, arrays, ours), 5e-3)


@pytest.mark.parametrize("seed", range(30))
def test_random_numpy_kernels_on_wormhole(seed, tmp_path):
    source, arrays = random_array_program(seed, (1, 3, 33, 40, 64, 70), views=False)
    arrays, scope = {name: rounded(each, Precision.Bf16) for name, each in arrays.items()}, {}
    (tmp_path / "k.py").write_text(source.text)
    exec(source.text, scope)
    exact = scope["f"](**{name: each.astype(np.float64) for name, each in arrays.items()})
    result = meshloom.compile(meshloom.load(tmp_path / "k.py", args=arrays), "wormhole")
    found, ours = outputs(result, arrays, tmp_path)["result"], result.simulate().outputs["result"]
    assert_predicted(relative(found, exact), relative(ours, exact), 2e-2)


@pytest.mark.parametrize("name", ["cnn", "first_layer", "tall_windows", "resnet", "tiny_bert", "tiny_llama"])
@pytest.mark.parametrize("chip", CHIPS)
def test_a_whole_network_matches_onnxruntime(chip, name, tmp_path):
    resnet = partial(models.resnet18, side=64, width=32)
    makers = {"cnn": models.small_cnn, "first_layer": first_layer, "resnet": resnet}
    makers["tall_windows"] = partial(first_layer, places=128)
    path = makers[name](tmp_path / "m.onnx") if name in makers else MODELS / f"{name}.onnx"
    if not path.exists():
        pytest.skip("../shared is absent")
    result, session = meshloom.compile(path, chip), onnxruntime.InferenceSession(path)
    ours, kinds = result.simulate(), {"tensor(int64)": np.int64, "tensor(float)": np.float32}
    arrays = {each.name: ours.inputs[each.name].astype(kinds[each.type]) for each in session.get_inputs()}
    output, exact = session.get_outputs()[0].name, session.run(None, arrays)[0]
    found = outputs(result, arrays, tmp_path)[output]
    assert_predicted(relative(found, exact), relative(ours.outputs[output], exact), 5e-2)


@pytest.mark.parametrize(("dtype", "limit"), [("bf16", 1e-2), ("bfp8", 5e-2)])
@pytest.mark.parametrize("chip", CHIPS)
def test_layers_that_preload_for_one_another(chip, dtype, limit, tmp_path):
    path = bottlenecks(tmp_path / "m.onnx")
    result = meshloom.compile(meshloom.load(path, dtype=dtype), chip, set={"mesh.rows": 2, "mesh.cols": 4})
    ours = result.simulate()
    arrays, ((name, predicted),) = {"x": ours.inputs["x"].astype(np.float32)}, ours.outputs.items()
    assert '"offsets"' in result.code()["program.json"]
    exact, found = onnxruntime.InferenceSession(path).run(None, arrays)[0], outputs(result, arrays, tmp_path)[name]
    assert_predicted(relative(found, exact), relative(predicted, exact), limit)


PEER = """
import pathlib, sys, numpy as np, ttnn

folder, device = pathlib.Path(sys.argv[1]), ttnn.open_device(device_id=0)
x, q, k, v = (
    ttnn.to_device(ttnn.Tensor(np.load(folder / f"{name}.npy"), ttnn.bfloat16, layout=ttnn.TILE_LAYOUT), device)
    for name in "xqkv"
)
found = ttnn.from_device(CALL)
np.save(folder / "peer.npy", ttnn.to_dtype(found, ttnn.float32).to_numpy())
ttnn.close_device(device)
"""
PEERS = {
    "exp": ("x", "np.exp(x)", "ttnn.exp(x)", 1.5),
    "silu": ("x", "x / (1 + np.exp(-x))", "ttnn.silu(x)", 1.5),
    "tanh": ("x", "np.tanh(x)", "ttnn.tanh(x)", 1.5),
    "rms_norm": ("x", "x / np.sqrt((x * x).mean(1, keepdims=True) + 1e-12)", "ttnn.rms_norm(x)", 1.5),
    "softmax": (
        "x",
        "e = np.exp(x - x.max(1, keepdims=True)); e / e.sum(1, keepdims=True)",
        "ttnn.softmax(x, -1)",
        0.5,
    ),
    "attention": (
        "qkv",
        "s = q @ k.swapaxes(2, 3) / 8; e = np.exp(s - s.max(3, keepdims=True)); e / e.sum(3, keepdims=True) @ v",
        "ttnn.transformer.scaled_dot_product_attention(q, k, v, is_causal=False)",
        0.5,
    ),
}


@pytest.mark.parametrize("name", PEERS)
def test_the_error_beside_ttnns_own_operator_on_wormhole(name, tmp_path):
    names, body, call, ratio = PEERS[name]
    rng, scope, (*steps, last) = np.random.default_rng(0), {}, body.split("; ")
    shapes = {"x": (64, 96)} | dict.fromkeys("qkv", (1, 2, 64, 64))
    arrays = {each: rounded(rng.normal(size=shape), Precision.Bf16) for each, shape in shapes.items()}
    text = f"import numpy as np\ndef f({', '.join(names)}):\n    " + "\n    ".join([*steps, f"return {last}\n"])
    (tmp_path / "k.py").write_text(text)
    (tmp_path / "peer.py").write_text(PEER.replace("CALL", call))
    exec(text, scope)
    exact = scope["f"](*(arrays[each].astype(np.float64) for each in names))
    result = meshloom.compile(meshloom.load(tmp_path / "k.py", args={each: arrays[each] for each in names}), "wormhole")
    ours = relative(outputs(result, arrays, tmp_path)["result"], exact)
    on_host("wormhole", tmp_path / "peer.py", tmp_path)
    theirs = relative(np.load(tmp_path / "peer.npy"), exact)
    print(f"\n{name}: error {ours:.2e}, ttnn's {theirs:.2e}", end=" ")
    assert ours <= ratio * theirs
