"""Running CGRA designs three ways, and seeded graphs and programs that reach the array's own features."""

import random
import shutil
import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pytest
from support.paths import SHARED

from meshloom.emit.verilog import files
from meshloom.frontend.functions import read_function
from meshloom.frontend.reference import run_function
from meshloom.ir.dataflow_graph import DataflowGraph, Dependence
from meshloom.ir.function import Source
from meshloom.ir.workload import Options
from meshloom.mapping.cgra import map_loop
from meshloom.sim.run import run
from meshloom.target.load import load_target
from meshloom.verify import certify

GRAPHS = SHARED / "dfg"
BOUNDS = {
    f"{name}_u1": 4 for name in ("bicg", "conv", "fft", "fir", "gemm", "histogram", "latnrm", "mvt", "relu", "spmv")
}
BOUNDS |= {"conv_u4": 5, "fir_u4": 5, "mvt_u4": 8, "gemm_u4": 13}
"""The counting bound of each of CGRA-Mapper's graphs on cgra-4x4."""

VARIANTS = (
    {},
    {"fusion": 3, "packed": "I16x4"},
    {"topology": "torus", "mesh.rows": 3, "mesh.cols": 3, "registers": 3, "dram.gbps": 5.5, "config_words": 40},
    {"word_bits": 32, "fusion": 2, "funcs.Rem.interval": 2, "only.Mul.cols": [1], "memory.at": [[3, 3]]},
)
"""Changes to cgra-4x4 that between them use every field of a target."""

YOSYS_CHECK = (
    "read_verilog fabric.v; hierarchy -check -top cgra_fabric; proc; select -assert-none t:$*latch* t:$sr; "
    "opt_clean; flatten; check -assert"
)

needs_icarus = pytest.mark.skipif(not shutil.which("iverilog"), reason="iverilog is not installed")
needs_yosys = pytest.mark.skipif(not shutil.which("yosys"), reason="yosys is not installed")


def mapped(program, args=None, changes=None, **options):
    """The design of a Python function's text, or of any workload, on cgra-4x4 with `changes`."""
    if isinstance(program, str):
        program = read_function(Source("python", "k.py", program), None, args or {})
    return map_loop(program, load_target("cgra-4x4", changes), Options(**options), args or {})


def configuration(design):
    return design.phases[0].stages[0].program[0]


def in_folder(texts, command):
    with TemporaryDirectory() as folder:
        for name, text in texts.items():
            Path(folder, name).write_text(text, encoding="utf-8")
        return subprocess.run(command, shell=True, cwd=folder, capture_output=True, text=True, timeout=600)


def icarus(texts):
    """What the testbench prints, as a dictionary, or None if it stops on a fault."""
    done = in_folder(texts, "iverilog -g2012 -o tb *.v && vvp tb")
    if "an overflow, a zero divisor" in done.stdout and done.returncode:
        return None
    assert (done.returncode, done.stderr) == (0, ""), done.stdout + done.stderr
    return dict(line.split(" = ") for line in done.stdout.splitlines())


def _labelled(function, returned, arrays):
    """A run's values by the names that the testbench prints them under."""
    results = {"result" if len(returned) == 1 else f"result[{n}]": value for n, value in enumerate(returned)}
    return results | {array.name: arrays[array.name] for array in function.output_arrays}


def printed(function, outcome):
    """What the testbench should print for a reference run."""
    returned = [np.asarray(value).astype(np.int64) for value in outcome.returned(function)]
    lines = _labelled(function, returned, outcome.arrays)
    return {name: str(value.ravel().tolist() if value.ndim else int(value)) for name, value in lines.items()}


def agree(design, args, outside=False):
    """Checks the certificate and the simulator against the reference, and with `outside` Icarus too."""
    function, certificate = design.workload, certify(design)
    assert certificate.verdict == "proved", certificate.failures
    expected, found = run_function(function, args), run(design, args)
    assert {name: found.scalars[name] for name in expected.scalars} == expected.scalars
    for name, values in expected.arrays.items():
        assert found.outputs[name][: len(values)].tolist() == values.tolist(), name
    if outside:
        assert icarus(files(design, args)) == printed(function, expected) | {"cycles": str(found.cycles)}
    return found


def prints_the_simulators_bits(design, args):
    """Whether Icarus gives the simulator's cycles, and its values to the last bit."""
    function, simulated = design.workload, run(design, args)
    values = [simulated.outputs.get(each.name, simulated.scalars.get(each.name)) for each in function.results]
    expected = _labelled(function, values, simulated.outputs)
    lines = {}
    for name, value in (expected | {"cycles": simulated.cycles}).items():
        numbers = ", ".join(f"{n:.9g}" if isinstance(n, float) else str(n) for n in np.ravel(value).tolist())
        lines[name] = f"[{numbers}]" if np.ndim(value) else numbers
    return icarus(files(design, args)) == lines


def random_graph(nodes, seed, reach=30):
    """Four recurrences, then operations that each read among the `reach` before them; a fifth touch memory."""
    rng, operations, edges = random.Random(seed), ["phi"] * 4, []
    for node in range(4, nodes):
        operations.append(rng.choices(["add", "mul", "load", "store"], [10, 6, 3, 1])[0])
        earlier = [other for other in range(node) if operations[other] != "store"][-reach:]
        edges += [Dependence(other, node) for other in rng.sample(earlier, 1 if operations[node] == "load" else 2)]
    for phi in range(4):
        edges.append(Dependence(next((edge.consumer for edge in edges if edge.producer == phi), phi), phi, 1))
    return DataflowGraph(f"random{nodes}", tuple(operations), tuple(edges))


def random_control(seed):
    """A function and its arguments: nested, guarded and open loops over narrow arrays, with values that stay small."""
    rng, lines = random.Random(seed), ["def f(a, b, m, n, x, y):", "    z = 1"]

    def value(names, depth=2):
        if depth == 0 or rng.random() < 0.2:
            return rng.choice([*names, *names, str(rng.randint(-4, 9))])
        p, q, r = (value(names, depth - 1) for _ in range(3))
        loads = [f"int({each})" for each in (f"a[{p} % 13]", f"m[{p} % 4, {q} % 5]")]
        simple = [f"({p} {op} {q})" for op in "++-*&^"]
        return rng.choice([*simple, *loads, f"min({p}, {q})", f"({p} // {q} if {q} != 0 else {r})"])

    def packable(pad):
        p, q, r = (rng.choice(["int(b[v])", "int(b[v + 1])", "int(a[v])", "3", "n"]) for _ in range(3))
        term = rng.choice([f"{p} + {q}", f"max({p}, {q}) - {r}", f"({p} if {q} < {r} else 1)", f"{p} * {q} >> 2"])
        effect = rng.choice([f"z += int(b[v]) * ({term})", f"a[v] = ({term}) & 63", f"if {p} < {q}: a[v] = b[v]"])
        lines.extend(
            [f"{pad}for v in range({rng.randint(0, 2)}, {rng.choice(['12', 'n + 4'])}):", f"{pad}    {effect}"]
        )
        lines.append(f"{pad}z %= 23")

    def block(names, depth, pad):
        for _ in range(rng.randint(1, 3)):
            roll, target, index = rng.randrange(11 if depth < 3 else 5), rng.choice("xyz"), f"i{depth}"
            if roll < 2:
                lines.append(f"{pad}{target} = {value(names)} % 17")
            elif roll == 2:
                lines.append(f"{pad}x, y, z = {', '.join(rng.sample(names, 3))}")
            elif roll < 5:
                at = [rng.choice([name for name in names if name[0] == "i"] or ["1"]) for _ in range(3)]
                row = f"a[{at[0]} + {rng.randint(0, 4)}]", f"a[{at[1]} + {rng.randint(0, 4)}]"
                store, load = row if roll == 3 else (f"m[2, {at[0]}]", f"m[{rng.randint(1, 2)}, {at[1]}]")
                lines.append(f"{pad}{store} = (int({load}) + {value(names, 1)}) & 63")
            elif roll == 5:
                packable(pad)
            elif roll == 6:
                lines.append(f"{pad}if {value(names, 1)} < {value(names, 1)}:")
                block(names, depth + 1, pad + "    ")
            elif roll == 7:
                lines.extend([f"{pad}w{depth} = {value(names, 1)} % 9", f"{pad}while w{depth} > {rng.randint(0, 2)}:"])
                block([*names, f"w{depth}"], depth + 1, pad + "    ")
                lines.append(f"{pad}    w{depth} {rng.choice(['//= 2', '>>= 1', '-= 1 + (x & 1)'])}")
            else:
                bounds = rng.choice(["4", "n", "4, 0, -1", "0, n, 2", "x % 4", "1, 5, 3"])
                lines.append(f"{pad}for {index} in range({bounds}):")
                block([*names, index], depth + 1, pad + "    ")
                if rng.random() < 0.15:
                    lines.append(f"{pad}    if {value(names, 1)} > 5: break")

    block(["x", "y", "z", "n"], 0, "    ")
    lines.append("    return x, y, z")
    data = np.random.default_rng(seed)
    arrays = {"a": data.integers(-9, 9, 13, np.int16), "b": data.integers(-9, 9, 13, np.int8)}
    scalars = {"n": rng.randint(0, 5), "x": rng.randint(-5, 9), "y": rng.randint(-5, 9)}
    return "\n".join(lines) + "\n", arrays | {"m": data.integers(-9, 9, (4, 5), np.int32)} | scalars
