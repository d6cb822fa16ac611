"""Fuzzes one of the project's readers with atheris: `python benchmarks/fuzz.py logos -max_total_time=120`.

A reader may raise a `MeshloomError`. Anything else is a fault, and its input is saved under out/fuzz. To add a
reader, give `READERS` a function of the bytes and some files to start from.
"""

import contextlib
import sys
from pathlib import Path

import atheris
import numpy as np

with atheris.instrument_imports(include=["meshloom"]):
    from meshloom.errors import MeshloomError
    from meshloom.frontend import functions
    from meshloom.frontend.logos import lower, parser
    from meshloom.frontend.logos.interpreter import Interpreter
    from meshloom.frontend.logos.stack import deep_stack
    from meshloom.frontend.python import lower as python_lower  # noqa: F401
    from meshloom.frontend.reference import run_function
    from meshloom.ir.evaluate import evaluate
    from meshloom.ir.function import Source

ROOT = Path(__file__).parents[1]
STEPS = 3000
VECTOR = np.array([3, 1, 2, 0, 2, 1, 3, 2])


def read_logos(data):
    """Also checks that the lowering and the interpreter agree on every integer result."""
    source = Source("logos", "fuzz.lg", data.decode(errors="replace"))
    program = parser.parse(source)
    with contextlib.suppress(MeshloomError), deep_stack():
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


READERS = {
    "logos": (read_logos, "examples/*.lg"),
    "python": (read_python, "examples/*.py"),
}


def main():
    if len(sys.argv) < 2 or sys.argv[1] not in READERS:
        sys.exit(f"usage: fuzz.py {'|'.join(READERS)} [libFuzzer options]")
    read, seeds = READERS[sys.argv[1]]
    corpus = ROOT / "out" / "fuzz" / sys.argv[1]
    corpus.mkdir(parents=True, exist_ok=True)
    for seed in ROOT.glob(seeds):
        (corpus / seed.name).write_bytes(seed.read_bytes())

    def one(data):
        with contextlib.suppress(MeshloomError):
            read(data)

    atheris.Setup([sys.argv[0], str(corpus), f"-artifact_prefix={corpus}-", "-timeout=20", *sys.argv[2:]], one)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
