"""Fuzzes one of the project's readers with atheris: `python benchmarks/fuzz.py logos -max_total_time=120`.

A reader may raise a `MeshloomError`. Anything else is a fault, as is a long silence. The first input that shows each
fault is saved under out/fuzz, and the run goes on. To add a reader, give `READERS` a function of the bytes and some
inputs to start from.
"""

import contextlib
import json
import os
import resource
import signal
import sys
import traceback
from functools import cache

import atheris
import msgspec
import numpy as np
from google.protobuf import json_format
from inputs import ROOT
from onnx import ModelProto

# Only readers and checkers guide the search. Instrumenting the rest takes long, and numba cannot compile the result.
UNWATCHED = [
    ".".join(path.relative_to(ROOT / "src").with_suffix("").parts).removesuffix(".__init__")
    for part in ("mapping", "pnr", "cost", "transform", "sim", "report", "emit")
    for path in (ROOT / "src/meshloom" / part).rglob("*.py")
] + ["meshloom.native"]
with atheris.instrument_imports(include=["meshloom"], exclude=UNWATCHED):
    from support import array_programs, checkpoints, edits

    import meshloom
    from meshloom.design import storage
    from meshloom.frontend import functions
    from meshloom.frontend.dot import read_dot
    from meshloom.frontend.layers import read_layers
    from meshloom.frontend.llm import config, gguf, read_architecture, rotary  # noqa: F401
    from meshloom.frontend.logos import lower, parser
    from meshloom.frontend.logos.interpreter import Interpreter
    from meshloom.frontend.logos.stack import deep_stack
    from meshloom.frontend.onnx import read_onnx
    from meshloom.frontend.python import lower as python_lower  # noqa: F401
    from meshloom.frontend.reference import run_function
    from meshloom.interp.evaluate import evaluate
    from meshloom.ir.function import Source
    from meshloom.language_models.request import ModelRequest, model_formats
    from meshloom.target.load import preset_names, to_toml

OUT = ROOT / "out" / "fuzz"
SCRATCH = OUT / f"scratch-{os.getpid()}"
STEPS = 3000
CPU_SECONDS = 8
ADDRESS_SPACE = 3 * 2**30
VECTOR = np.array([3, 1, 2, 0, 2, 1, 3, 2])
VECTORS = ("gain", "s", "p", "r", "u1", "u2", "v1", "v2", "w", "y", "z")


def read_logos(data):
    """Also checks that the lowering and the interpreter agree on every integer result."""
    source = Source("logos", "fuzz.lg", data.decode(errors="replace"))
    program = parser.parse(source)
    with contextlib.suppress(meshloom.MeshloomError), deep_stack():
        Interpreter(program, lambda _: None, STEPS).run_main(program.main or ())
    for definition in list(program.functions.values())[:2]:
        args = {
            p.name: np.resize(VECTOR, (8,) * min(p.type.rank, 2)) if p.type.rank else 5 for p in definition.parameters
        }
        function = lower.lower(program, definition, source, args)
        lowered, interpreted = evaluate(function, args, steps=STEPS), run_function(function, args, steps=STEPS)
        for ours, theirs in zip(lowered.returned(function), interpreted.returned(function), strict=True):
            assert np.asarray(ours).dtype.kind == "f" or np.array_equal(ours, theirs), (ours, theirs)


def read_python(data):
    source = Source("python", "fuzz.py", data.decode(errors="replace"))
    shapes = {"m": (3, 4), "grid": (4, 4), "points": (4, 2), "centres": (2, 2)}
    scalars = {"n", "k", "bins", "rate", "volatility", "epsilon"}
    names = functions.parameter_names(source, None)
    args = {name: 5 if name in scalars else np.resize(VECTOR, shapes.get(name, 8)) for name in names}
    evaluate(functions.read_function(source, None, args), args, steps=STEPS, observe=True)


def read_numpy(data):
    """Whole-array programs. A parameter is a square matrix unless it has one of the usual names."""
    source = Source("python", "fuzz.py", data.decode(errors="replace"))
    names = functions.parameter_names(source, None)
    shapes = {name: (4,) if name in VECTORS else (4, 4) for name in names}
    args = array_programs.seeded(shapes) | {name: 2 for name in names if name in ("alpha", "beta", "n", "steps")}
    evaluate(functions.read_function(source, None, args), args, steps=STEPS, observe=True)


def numpy_programs():
    kernels = (ROOT / "benchmarks/loop_kernels/polybench_numpy.py").read_bytes().split(b"\ndef ")[1:]
    examples = [(ROOT / f"examples/{name}.py").read_bytes() for name in array_programs.SHAPES]
    return examples + [b"import numpy as np\ndef " + kernel for kernel in kernels]


@contextlib.contextmanager
def scratch(suffix, content):
    path = SCRATCH.with_suffix(suffix)
    path.write_bytes(content)
    try:
        yield path
    finally:
        path.unlink()


@contextlib.contextmanager
def noting(*words):
    try:
        yield
    except Exception as error:
        error.add_note(" ".join(words))
        raise


def read_layer_list(data):
    with scratch(".csv", data) as path:
        read_layers(path)


def read_graph(data):
    with scratch(".dot", data) as path:
        read_dot(path)


def read_language_model(suffix, content):
    """Also sizes its weights and its cache, which is the first thing that `llm` does with it, and works out the
    angles that a simulation needs."""
    with scratch(suffix, content) as path:
        model, target = read_architecture(path), meshloom.load_target("plasticine")
    request = ModelRequest(model, target, model_formats(None, target), 1, 1, 1, 4, 4)
    assert request.weight_bytes() > 0 and request.kv_bytes() > 0
    if model.rotary:
        rotary.tables(model, np.arange(2), request.context)


def read_config(data):
    """The config.json of one of the families, with changed fields."""
    models = list(json.loads((ROOT / "tests/language_models/transformers.json").read_text()).values())
    document, changes = edits.edited(json.dumps(models[sum(data[:1]) % len(models)]["config"]), data[1:])
    with noting(*changes):
        read_language_model(".json", json.dumps(document).encode())


def read_gguf(data):
    read_language_model(".gguf", data)


def read_network(data):
    with scratch(".onnx", data) as path:
        read_onnx(path, None, ())


@cache
def operator_tests():
    """ONNX's own small tests of single operators, as JSON."""
    import onnx_backend

    by_name = {case.name: case for case in onnx_backend.cases() if "_expanded" not in case.name}
    models = [onnx_backend.prepared(case, by_name)[0] for case in by_name.values()]
    return [(model.graph.name, json_format.MessageToJson(model)) for model in models if model.ByteSize() < 4000]


def read_operator(data):
    """One of those with changed fields. Changed bytes seldom get past the parser to an operator."""
    name, text = operator_tests()[int.from_bytes(data[:2]) % len(operator_tests())]
    document, changes = edits.edited(text, data[2:])
    try:
        model = json_format.ParseDict(document, ModelProto())
    except json_format.ParseError:
        return
    with noting(name, *changes):
        read_network(model.SerializeToString())


def read_target(data):
    """A preset with changed fields. On any that loads, each workload is refused, or is proved and simulates rightly."""
    name = preset_names()[sum(data[:1]) % len(preset_names())]
    preset = msgspec.json.encode(msgspec.toml.decode(to_toml(meshloom.load_target(name))))
    table, changes = edits.edited(preset, data[2:])
    source, _, given, _ = edits.SAVED[sum(data[1:2]) % len(edits.SAVED)]
    with noting(source, "on", name, *changes), scratch(".toml", msgspec.toml.encode(table)) as path:
        try:
            simulation = meshloom.compile(edits.workload(source, **given), path).simulate()
        except meshloom.CheckFailed as error:
            raise AssertionError(error.message) from None
        assert simulation.matches_reference and simulation.row.certificate and str(simulation)


@cache
def graph_designs():
    """Designs of graphs, which hold rewrites and parts where the others hold phases."""
    args = array_programs.seeded({"q": (8, 16), "k": (12, 16), "v": (12, 16)})
    network = ROOT / "tests/cases/skip_layer_norm.onnx"
    jobs = [meshloom.load(ROOT / "examples/attention.py", args=args), meshloom.load(network)]
    targets = ("plasticine", "wormhole")
    return [(storage.dumps(meshloom.compile(job, target).design), job.args) for job in jobs for target in targets]


def read_design(data):
    """A saved design with changed fields, through what `verify`, `map` and `simulate` do."""
    designs = edits.saved_designs() + graph_designs()
    text, args = designs[number := sum(data[:1]) % len(designs)]
    document, changes = edits.edited(text, data[1:])
    with noting(f"design {number}", *changes):
        str(meshloom.compile(storage.loads(json.dumps(document)), args=args).simulate())


def files(pattern):
    return [path.read_bytes() for path in sorted(ROOT.glob(pattern)) if path.stat().st_size < 8000]


CHOICES = [np.random.default_rng(number).bytes(6 + number % 3 * 4) for number in range(400)]
READERS = {
    "logos": (read_logos, files("examples/*.lg")),
    "python": (read_python, files("examples/*.py")),
    "numpy": (read_numpy, numpy_programs()),
    "layers": (read_layer_list, files("tests/cases/*.csv")),
    "dot": (read_graph, files("tests/cases/*.dot")),
    "onnx": (read_network, files("tests/cases/*.onnx")),
    "operators": (read_operator, CHOICES),
    "config": (read_config, CHOICES),
    "gguf": (read_gguf, [checkpoints.gguf_header()]),
    "target": (read_target, CHOICES),
    "design": (read_design, CHOICES),
}


def too_slow(*_):
    raise RuntimeError(f"no answer within {CPU_SECONDS} CPU seconds")


def main():
    if len(sys.argv) < 2 or sys.argv[1] not in READERS:
        sys.exit(f"usage: fuzz.py {'|'.join(READERS)} [libFuzzer options]")
    read, seeds = READERS[sys.argv[1]]
    corpus, seen = OUT / sys.argv[1], set()
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    if read is read_operator:
        operator_tests()
    if read in (read_target, read_design):
        with atheris.instrument_imports(include=["meshloom"], exclude=UNWATCHED):
            edits.saved_designs()  # loads the checkers, which are imported late
            graph_designs()

    def one(data):
        signal.setitimer(signal.ITIMER_VIRTUAL, CPU_SECONDS)
        try:
            read(data)
        except meshloom.MeshloomError:
            pass
        except Exception as error:
            last = traceback.extract_tb(error.__traceback__)[-1]
            if (kind := (last.filename, last.lineno, str(error)[:30])) not in seen:
                seen.add(kind)
                (saved := OUT / f"{corpus.name}-fault-{len(seen)}").write_bytes(data)
                print(f"FAULT {saved}\n{traceback.format_exc(-3)}", flush=True)

    signal.signal(signal.SIGVTALRM, too_slow)
    resource.setrlimit(resource.RLIMIT_AS, (ADDRESS_SPACE, ADDRESS_SPACE))
    atheris.Setup([sys.argv[0], str(corpus), f"-artifact_prefix={corpus}-", "-rss_limit_mb=0", *sys.argv[2:]], one)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
