"""The CGRA's figures. Times are CPU seconds of a whole `meshloom map` process.

    python benchmarks/cgra.py [graphs] [large] [icarus] [floats] [polybench] [products] [yosys]

graphs: CGRA-Mapper's 14 graphs on both presets. large: random graphs of 200 nodes on cgra-8x8. icarus: the seven
loops, the integer examples, 200 random loops and 100 random nests, each against the interpreter and the simulator.
floats: each float unit against NumPy on 100,000 operands. polybench: Icarus against the simulator, at the small size.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from inputs import KERNELS
from loop_kernels.cases import CASES
from processes import reported
from support import programs
from support.cgra import BOUNDS, GRAPHS, YOSYS_CHECK, agree, in_folder, mapped, prints_the_simulators_bits, random_graph
from support.float_units import differences

import meshloom
from meshloom.emit.verilog import fabric, files
from meshloom.frontend.functions import read_function
from meshloom.target.cgra_encoding import FLOAT_OPCODES
from meshloom.target.load import load_target


def measured(path, target):
    """The row's details, with the process's CPU seconds and megabytes."""
    report, seconds, megabytes = reported("map", path, "-t", target)
    (row,) = report["rows"]
    assert row["certificate"]["rechecked"]
    return row["details"], seconds, megabytes


def graphs():
    if not GRAPHS.exists():
        print("CGRA-Mapper's graphs are absent")
        return
    print("graph          bound  II 4x4  seconds  II 8x8  seconds")
    excess = 0
    for name, bound in BOUNDS.items():
        (small, time, _), (big, big_time, _) = (measured(GRAPHS / f"{name}.dot", t) for t in ("cgra-4x4", "cgra-8x8"))
        print(f"{name:14} {bound:5} {small['ii']:7} {time:8.2f} {big['ii']:7} {big_time:8.2f}")
        assert big["ii"] <= small["ii"]
        excess += small["ii"] - bound
    print(f"cycles of excess in all: {excess}")


def as_dot(graph):
    nodes = [f"n{node} [opcode={operation}]" for node, operation in enumerate(graph.operations)]
    return "\n".join(["digraph {", *nodes, *(f"n{edge.producer} -> n{edge.consumer}" for edge in graph.edges), "}"])


def large():
    print("reach  seed  bound  II 8x8  seconds    MB  II 4x4")
    for reach, seed in ((reach, seed) for reach in (10, 30, 200) for seed in (10, 11, 12)):
        with TemporaryDirectory() as folder:
            path = Path(folder, "random.dot")
            path.write_text(as_dot(random_graph(200, seed, reach)))
            (big, time, memory), (small, _, _) = measured(path, "cgra-8x8"), measured(path, "cgra-4x4")
        print(f"{reach:5} {seed:5} {big['ii_bound']:6} {big['ii']:7} {time:8.1f} {memory:5.0f} {small['ii']:7}")
        assert big["ii"] <= small["ii"]


def seeded(generator, count):
    for seed in range(count):
        source, args = generator(seed, exits=seed % 3 == 0)
        yield read_function(source, "f", args), args


def icarus():
    text = fabric(load_target("cgra-4x4"))
    for name, cases in {
        "the seven loops": (programs.seven_loop(name)[:2] for name in programs.SEVEN_LOOPS),
        "integer examples": map(programs.example, programs.INTEGER_EXAMPLES),
        "random loops": seeded(programs.random_loop, 200),
        "random nests": seeded(programs.random_nest, 100),
    }.items():
        cycles, contexts, least = [], 0, 0
        for function, args in cases:
            design = mapped(function, args)
            assert files(design, args)["fabric.v"] == text
            cycles.append(agree(design, args, outside=True).cycles)
            (phase,) = design.phases
            pairs = list(zip(phase.stages[0].program[0].contexts, phase.schedule.bounds, strict=True))
            contexts, least = contexts + len(pairs), least + sum(each.ii == bounds.least for each, bounds in pairs)
        print(f"{name}: {len(cycles)} agree, over {sum(cycles):,} cycles; {least} of {contexts} IIs are proved least")


def floats():
    for op in FLOAT_OPCODES:
        wrong = differences([op], 100_000).get(op, [])
        print(f"{op}: {len(wrong)} of 100,000 differ from NumPy", flush=True)
        assert not wrong, wrong[:5]


def polybench():
    for name, (file, arguments, _) in CASES.items():
        if file.startswith("polybench"):
            args = arguments("small")
            result = meshloom.compile(KERNELS / file, "cgra-4x4", args=args)
            try:
                assert prints_the_simulators_bits(result.design, args), name
                print(f"{name}: the same bits and cycles, about {result.row.modeled_cycles:,}", flush=True)
            except meshloom.Refused as refusal:
                print(f"{name}: refused, for {', '.join(refusal.missing)}")


def products():
    print("target    modelled cycles  II  % of peak   for gemm:256x256x256")
    for name in ("cgra-4x4", "cgra-8x8"):
        row = meshloom.compile(meshloom.Gemm(256, 256, 256), name).row
        print(f"{name} {row.modeled_cycles:16,} {row.pipeline_ii:3} {row.pct_of_peak:10.0f}")


def yosys():
    for name in ("cgra-4x4", "cgra-8x8"):
        done = in_folder({"fabric.v": fabric(load_target(name))}, f"yosys -q -p '{YOSYS_CHECK}'")
        assert done.returncode == 0, done.stderr
        print(f"{name}: no latch and no combinational loop")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (graphs, large, icarus, floats, polybench, products, yosys)}
    mapped(random_graph(8, 0))  # compiles the kernels, if this is the first run
    for part in sys.argv[1:] or parts:
        parts[part]()
