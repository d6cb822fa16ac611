import ast
import json
import re
from itertools import product

import pytest
from support.faults import put
from support.tensix import mapped, rewritten

from meshloom.design.program import Loop
from meshloom.design.tensix import Multiply
from meshloom.emit.metalium import files, kernels
from meshloom.emit.metalium.launches import rectangles
from meshloom.errors import Refused
from meshloom.verify import certify

GOLDEN = {
    "multicast": ((150, 250, 200), {"mesh": (2, 3), "par": 6, "tile": (96,), "tile_k": 64, "subblock": (1, 3)}),
    "fused": (
        (100, 70, 90),
        {"chip": "blackhole", "mesh": (1, 1), "tile": (64,), "tile_k": 32, "subblock": (1, 2), "batch": 2}
        | {"dtype": "int8", "bias": True, "relu": True, "transpose_a": True, "transpose_b": True},
    ),
}


def covered(corners):
    return [core for (x0, y0), (x1, y1) in corners for core in product(range(x0, x1 + 1), range(y0, y1 + 1))]


@pytest.mark.parametrize("case", GOLDEN)
def test_golden_output(case, golden):
    shape, settings = GOLDEN[case]
    for name, text in files(mapped(shape, **settings)).items():
        if name != "host.py":
            golden(f"{case}/{name}", text)


@pytest.mark.parametrize(("chip", "mesh"), [("wormhole", (8, 8)), ("blackhole", (10, 13)), ("wormhole", (2, 2))])
def test_the_writer_of_a_2d_product_is_one_source_on_both_nocs(chip, mesh):
    found = {kernel.name: kernel for kernel in kernels(mapped((256 * mesh[0], 256 * mesh[1], 2048), chip, mesh))}
    assert [launch.noc for launch in found["writer"].launches] == [0, 1]
    assert all(len(launch.rectangles) <= 2 for launch in found["writer"].launches)
    for engine in (0, 1, None):
        launches = [launch for kernel in found.values() if kernel.role.engine == engine for launch in kernel.launches]
        cores = [core for launch in launches for core in covered(launch.rectangles)]
        assert sorted(cores) == sorted(product(range(mesh[1]), range(mesh[0])))


def test_rectangles_are_maximal():
    cores = set(product(range(4), range(3))) - {(0, 0)}
    assert rectangles(cores) == (((1, 0), (3, 2)), ((0, 1), (0, 2)))


def test_the_host_needs_only_ttnn_and_numpy():
    tree = ast.parse(files(mapped((32, 32, 32)))["host.py"])
    imported = {alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names}
    imported |= {node.module for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)}
    assert imported == {"argparse", "json", "sys", "pathlib", "numpy", "ttnn"}


def test_a_transposed_shard_stays_on_its_core():
    design = mapped((128, 192, 256), mesh=(2, 3), par=6, tile=(64,), transpose_b=True, tier={"B": "sram"})
    tensor = json.loads(files(design)["program.json"])["tensors"]["B"]
    assert tensor["shard_shape"] == [64, 128]
    assert tensor["shard_cores"] == [[x, y] for x in range(3) for y in range(2)]


def test_a_counter_never_hides_a_constant():
    design = mapped((32, 32, 128), tile_k=32)

    def renamed(op):
        return [Loop("a_cols", 1, (op,))] if isinstance(op, Multiply) else [op]

    edited = rewritten(design, renamed)
    assert certify(edited).rechecked
    with pytest.raises(Refused, match="'a_cols' cannot be written in C"):
        files(edited)


def test_a_condition_with_nothing_to_print_is_left_out():
    design = mapped((64, 64, 128), "blackhole", (1, 1), dtype="int8", tile=(64,), tile_k=32, subblock=(1, 2))
    assert not re.search(r"\{\n *\}", files(design)["kernels/compute.cpp"])


def test_a_name_in_an_edited_design_never_becomes_code():
    design = mapped((32, 32, 32), label="*/ system();")
    assert not any("system();" in text for text in files(design).values())
    arguments = ("phases", 0, "stages", 0, "program", 0, "arguments")
    with pytest.raises(Refused, match="cannot be written in C"):
        files(put(design, arguments, {"x = system(); int y": 0}))
