"""The files that `emit` writes for a CGRA."""

from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from meshloom.design.cgra import HeapArray, Modulo
from meshloom.design.design import Design
from meshloom.emit.verilog import images
from meshloom.errors import Refused
from meshloom.ir.arguments import bind
from meshloom.ir.function import Function
from meshloom.ir.gemm import Gemm
from meshloom.ir.gemm_nest import as_function
from meshloom.ir.ops import OPS
from meshloom.target.cgra import MEMORY, Cgra
from meshloom.target.cgra_encoding import (
    ADDRESS_BITS,
    COMMANDS,
    FIXED_KINDS,
    FLOAT_OPCODES,
    INTEGER_OPCODES,
    OPCODES,
    PACKED_OPS,
    built_opcodes,
    formats_of,
    fuses,
    opcode_of,
)

CELL_LIBRARY = "/usr/share/qflow/tech/osu018/osu018_stdcells.lib"


class _Shown(NamedTuple):
    """A line of the testbench's output: a scalar; or an array, cut short by the value of `scalar` if it has one."""

    label: str
    scalar: int | None
    array: HeapArray | None
    is_float: bool


def fabric(target: Cgra) -> str:
    """The synthesisable array and its sequencer."""
    return _render("fabric.v", target)


def synthesis_script() -> str:
    """For yosys, beside fabric.v."""
    return str(_templates().get_template("synth.ys.j2").render(LIBRARY=CELL_LIBRARY))


def files(design: Design, args: Mapping[str, Any]) -> dict[str, str]:
    """The text of each file by name. `args` become the images of the scalars and the heap."""
    target, workload, op = design.target, design.workload, design.phases[0].configuration
    assert isinstance(target, Cgra)
    if not isinstance(workload, Gemm | Function):
        raise Refused("a dataflow graph has no values, so there is no configuration to run", ["values"])
    function = as_function(workload, design.options)
    _check_units(op, target)
    shapes = {tensor.name: tensor.shape for tensor in design.tensors if tensor.comes_in}
    inputs = tuple(replace(array, shape=shapes[array.name]) for array in function.arrays if array.name in shapes)
    bound: dict[str, Any] = bind(replace(function, arrays=inputs), args)
    scalars = [0] * target.scalars
    for name, scalar in op.arguments.items():
        scalars[scalar] = images.pattern(bound[name], op.scalars[scalar].kind == "float")
        target.check_argument(name, scalars[scalar])
    formats = formats_of(target)
    words, commands = images.configuration(op, target, formats) or [0], images.program(op, formats)
    heap = images.heap(op, {name: bound[name] for name in shapes})
    sizes = {"words": len(words), "commands": len(commands), "heap_words": len(heap)}
    return {
        "fabric.v": fabric(target),
        "tb.v": _render("tb.v", target, shown=_shown(function, op), **sizes),
        "synth.ys": synthesis_script(),
        "config.hex": images.hex_lines(words, formats.word.bits),
        "program.hex": images.hex_lines(commands, formats.command.bits),
        "scalars.hex": images.hex_lines(scalars, target.word_bits),
        "heap.hex": images.hex_lines(heap, 64),
        "README.md": _render("README.md", target),
    }


def _built(target: Cgra) -> list[set[str]]:
    """The opcodes that each element has hardware for."""
    return [set(built_opcodes(target, site)) for site in range(target.elements)]


def _check_units(op: Modulo, target: Cgra) -> None:
    built = _built(target)
    for word in (word for context in op.contexts for word in context.words):
        for cell in word.instruction.cells if word.instruction else ():
            if opcode_of(cell.op) not in built[word.site]:
                message = f"{cell.span}: the Verilog fabric has no unit for '{cell.op}'; it still maps and simulates"
                raise Refused(message, [f"Emit({cell.op})"])
    floats = [array.precision.is_float for array in op.heap.values()] + [each.kind == "float" for each in op.scalars]
    if any(floats) and target.word_bits < 32:
        raise Refused(f"a float does not fit the {target.word_bits} bits of a word", ["Precision(Fp32)"])


def _shown(function: Function, op: Modulo) -> list[_Shown]:
    def line(label: str, name: str, scalar: int | None) -> _Shown:
        if array := op.heap.get(name):
            return _Shown(label, scalar, array, array.precision.is_float)
        return _Shown(label, scalar, None, op.scalars[op.results[name]].kind == "float")

    shown = []
    for place, result in enumerate(function.results):
        label = "result" if len(function.results) == 1 else f"result[{place}]"
        shown.append(line(label, result.name, op.results.get(result.length or result.name)))
    return shown + [line(array.name, array.name, None) for array in function.output_arrays]


def _literal(text: str) -> str:
    """A user's words as the inside of a format string, where they stay words."""
    return "".join(
        chr(byte) if chr(byte).isascii() and (chr(byte).isalnum() or chr(byte) in "_[]") else f"\\{byte:03o}"
        for byte in text.replace("%", "%%").encode()
    )


def _mask(bits: Iterable[bool]) -> int:
    return sum(bit << place for place, bit in enumerate(bits))


def _render(template: str, target: Cgra, **values: Any) -> str:
    built = _built(target)
    abilities = [_mask(op in each for op in OPCODES) for each in built]
    masks = {
        "ON_ALU": _mask(op in INTEGER_OPCODES and op in OPS for op in OPCODES),
        "ON_FPU": _mask(op in FLOAT_OPCODES for op in OPCODES),
        "FUSING": _mask(op in OPS and fuses(op) for op in OPCODES),
        "PACKING": _mask(op in OPS and op in PACKED_OPS for op in OPCODES),
    }
    values["has_floats"] = any(ability & masks["ON_FPU"] for ability in abilities)
    names = {"OPCODES": OPCODES, "COMMANDS": COMMANDS, "FIXED_KINDS": FIXED_KINDS, "ADDRESS_BITS": ADDRESS_BITS}
    chip = {"target": target, "formats": formats_of(target), "abilities": abilities, "ports": target.sites_with(MEMORY)}
    return str(_templates().get_template(f"{template}.j2").render(**names, **masks, **chip, **values))


@cache
def _templates() -> Any:
    import jinja2

    loader = jinja2.FileSystemLoader(Path(__file__).with_name("templates"))
    environment = jinja2.Environment(
        loader=loader,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["literal"] = _literal
    return environment
