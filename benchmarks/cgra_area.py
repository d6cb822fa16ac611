"""The CGRA's area table against yosys, with Debian's qflow-tech-osu018.

    python benchmarks/cgra_area.py fit      prints the presets' [area] table
    python benchmarks/cgra_area.py check    synthesises variants that the fit did not see, with the emitted script

The fit synthesises each unit alone, and small fabrics that have no units. It sees no word of 32 bits.
"""

import re
import subprocess
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from msgspec.structs import replace

from meshloom.emit.verilog import fabric, synthesis_script
from meshloom.ir.ops import OPS
from meshloom.target.cgra_encoding import FLOAT_OPCODES, OPCODES, unit_of
from meshloom.target.cgra_inventory import SHARED, sized
from meshloom.target.inventory import areas_mm2, inventory
from meshloom.target.load import load_target

PARTS = {"alu": "compute", "fpu": "compute", "store": "sram", "pick": "links", "element": "registers", "port": "dram"}
KEYS = ("word_bits", "mesh.rows", "mesh.cols", "registers", "config_words", "scalars", "stages", "fusion", "packed")
FITTED = [
    (16, 1, 2, 2, 4, 4, 4, 1, "none"),
    (16, 3, 3, 16, 16, 16, 64, 2, "none"),
    (16, 2, 2, 8, 32, 32, 16, 1, "none"),
    (64, 1, 2, 2, 4, 4, 32, 1, "none"),
    (64, 2, 3, 8, 8, 16, 8, 1, "I16x4"),
    (64, 2, 2, 4, 2, 8, 128, 3, "I32x2"),
]
INTEGER = ["Add", "Sub", "And", "Or", "Xor", "Shl", "Shr", "Cmp"]
UNSEEN = [
    ((32, 4, 4, 8, 32, 16, 64, 1, "none"), None, None),
    ((32, 2, 2, 4, 8, 8, 8, 1, "none"), None, ["FAdd", "FMul", "FCmp"]),
    ((32, 3, 5, 16, 16, 8, 16, 2, "none"), INTEGER, []),
    ((32, 2, 3, 2, 4, 4, 8, 1, "none"), ["Add", "Mul"], ["FDiv", "Sqrt", "Convert", "Rem"]),
    ((16, 8, 8, 4, 12, 8, 32, 1, "none"), None, ["Div", "Rem", "Pow", "Popcount"]),
    ((16, 1, 4, 24, 64, 24, 16, 4, "none"), None, []),
    ((64, 3, 3, 6, 12, 12, 16, 1, "I8x8"), [*INTEGER, "Min", "Max"], []),
    ((64, 4, 4, 8, 32, 64, 64, 1, "none"), None, None),
]
"""Fields, then the ALU's operations and the function units, or None for all. The last is cgra-4x4."""


def variant(fields, alu=None, funcs=None):
    changes = dict(zip(KEYS, fields, strict=True)) | ({"precisions": ["int16"]} if fields[0] < 32 else {})
    target = load_target("cgra-4x4", changes)
    units = {name: unit for name, unit in target.funcs.items() if funcs is None or name in funcs}
    return replace(target, alu=target.alu if alu is None else tuple(alu), funcs=units)


def synthesised(text):
    """Each module's own area in square micrometres, and what it instantiates."""
    with TemporaryDirectory() as folder:
        Path(folder, "fabric.v").write_text(text)
        Path(folder, "synth.ys").write_text(synthesis_script())
        log = subprocess.run(["yosys", "-s", "synth.ys"], cwd=folder, capture_output=True, text=True, check=True).stdout
    modules = {}
    for name, body in re.findall(r"=== (\S+) ===\n(.*?)(?====)", log, re.DOTALL):
        own = re.search(r"Chip area for module .*: ([\d.]+)", body)
        modules[name] = float(own[1]) if own else 0, re.findall(r"(?m)^ +(\S*cgra_\S+) +(\d+)$", body)
    return modules


def by_part(modules, name="cgra_fabric"):
    own, inner = modules[name]
    parts = Counter({PARTS.get(re.search("cgra_([a-z]+)", name)[1], "control"): own})
    for module, count in inner:
        parts += {part: size * int(count) for part, size in by_part(modules, module).items()}
    return parts


def unit_area(units, width):
    """Of an ALU, or of a float unit, that has only these."""
    ops = [op for op in OPCODES if op in OPS and unit_of(op) in units]
    is_float = bool(ops) and set(ops) <= set(FLOAT_OPCODES)
    ops = [op for op in ops if (op in FLOAT_OPCODES) == is_float]
    mask, faults = sum(1 << OPCODES.index(op) for op in ops), "" if is_float else "tags[0], tags[1], tags[2], "
    top = f"""module cgra_fabric (input [5:0] op, input [{width - 1}:0] a, b, c, input [2:0] tags,
        output [{width - 1}:0] result, output bad);
      cgra_{"fpu" if is_float else "alu"} #({width}, 64'd{mask}) unit (op, a, b, c, {faults}result, bad);
    endmodule"""
    text = fabric(load_target("cgra-4x4"))
    module = re.search(rf"(?s)module cgra_{'fpu' if is_float else 'alu'}.*?endmodule", text)[0]
    return by_part(synthesised(f"{module}\n{top}"))["compute"]


def least_squares(samples):
    """Areas for the terms, none negative, with the least relative error over (terms, area) pairs."""
    names = list(dict.fromkeys(term for counts, _ in samples for term, count in counts.items() if count))
    while True:
        matrix = np.array([[counts.get(name, 0) / size for name in names] for counts, size in samples])
        scale = matrix.max(axis=0)
        found = np.linalg.lstsq(matrix / scale, np.ones(len(samples)))[0]
        if found.min() >= 0:
            return dict(zip(names, found / scale, strict=True))
        del names[found.argmin()]


def fit():
    widths, table = (8, 16, 64), {}
    empty = {width: unit_area((), width) for width in widths}
    table |= least_squares([(sized("alu", width, 1), size) for width, size in empty.items()])
    floats = {unit_of(op) for op in FLOAT_OPCODES}
    for unit in dict.fromkeys(unit_of(op) for op in OPCODES if op in OPS and unit_of(op)):
        sharing = {unit, *(other for other, parts in SHARED.items() if parts == {unit})}
        if unit in floats:
            table[unit.lower()] = unit_area({unit}, 64) - (table["fadd"] if unit == "FMul" else 0)
        elif unit not in SHARED:
            table |= least_squares([(sized(unit, w, 1), unit_area(sharing, w) - empty[w]) for w in widths])
    targets = [variant(fields, [], []) for fields in FITTED]
    measured = [(inventory(target), by_part(synthesised(fabric(target)))) for target in targets]
    for part in sorted(measured[0][0].keys() - {"compute"}):
        linear = [({k: n for k, n in made[part].items() if "_cell" not in k}, sizes[part]) for made, sizes in measured]
        table |= least_squares(linear)
    print("[area]", *(f"{item} = {float(f'{size:.4g}')}" for item, size in table.items()), sep="\n")


def check():
    print("| bits, mesh, registers, words, scalars, stages, fusion, lanes | yosys, mm2 | model | error | worst part |")
    for fields, alu, funcs in UNSEEN:
        target = variant(fields, alu, funcs)
        sizes, model = by_part(synthesised(fabric(target))), areas_mm2(target)
        total, modelled = sizes.total() / 1e6, sum(model.values())
        errors = {part: model[part] * 1e6 / size - 1 for part, size in sizes.items()}
        worst = max(errors, key=lambda part: abs(errors[part]))
        print(
            f"| {fields} | {total:.1f} | {modelled:.1f} | {modelled / total - 1:+.1%} | {worst} {errors[worst]:+.0%} |"
        )
        sys.stdout.flush()
        assert abs(modelled / total - 1) < 0.15


if __name__ == "__main__":
    {"fit": fit, "check": check}[sys.argv[1]]()
