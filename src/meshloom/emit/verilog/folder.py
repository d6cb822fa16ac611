"""The files that `emit` writes for a CGRA."""

from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from meshloom.design.cgra import PACKED_OPS, HeapArray, Modulo, fuses, unit_of
from meshloom.design.design import Design
from meshloom.emit.verilog import images
from meshloom.emit.verilog.formats import ADDRESS_BITS, COMMANDS, FIXED_KINDS, OPCODES, formats_of
from meshloom.errors import Refused
from meshloom.ir.arguments import bind
from meshloom.ir.function import Function
from meshloom.ir.gemm import Gemm
from meshloom.ir.gemm_nest import as_function
from meshloom.target.cgra import MEMORY, Cgra


class _Shown(NamedTuple):
    """A line of the testbench's output: a scalar; or an array, cut short by the value of `scalar` if it has one."""

    label: str
    scalar: int | None
    array: HeapArray | None


def fabric(target: Cgra) -> str:
    """The synthesisable array and its sequencer."""
    return _render("fabric.v", target)


def files(design: Design, args: Mapping[str, Any]) -> dict[str, str]:
    """The text of each file by name. `args` become the images of the scalars and the heap."""
    target, workload, op = design.target, design.workload, design.phases[0].stages[0].program[0]
    assert isinstance(target, Cgra) and isinstance(op, Modulo)
    if not isinstance(workload, Gemm | Function):
        raise Refused("a dataflow graph has no values, so there is no configuration to run", ["values"])
    function = as_function(workload, design.options)
    _check_integer(function, op)
    shapes = {tensor.name: tensor.shape for tensor in design.tensors if tensor.role in ("input", "inout")}
    inputs = tuple(replace(array, shape=shapes[array.name]) for array in function.arrays if array.name in shapes)
    bound: dict[str, Any] = bind(replace(function, arrays=inputs), args)
    scalars = [0] * target.scalars
    for name, scalar in op.arguments.items():
        if op.scalars[scalar].kind == "int":
            target.check_argument(name, bound[name])
            scalars[scalar] = bound[name]
    formats = formats_of(target)
    words, commands = images.configuration(op, target, formats) or [0], images.program(op, formats)
    heap = images.heap(op, {name: bound[name] for name in shapes})
    sizes = {"words": len(words), "commands": len(commands), "heap_words": len(heap)}
    return {
        "fabric.v": fabric(target),
        "tb.v": _render("tb.v", target, shown=_shown(function, op), **sizes),
        "config.hex": images.hex_lines(words, formats.word.bits),
        "program.hex": images.hex_lines(commands, formats.command.bits),
        "scalars.hex": images.hex_lines(scalars, target.word_bits),
        "heap.hex": images.hex_lines(heap, 64),
        "README.md": _render("README.md", target),
    }


def _check_integer(function: Function, op: Modulo) -> None:
    instructions = [word.instruction for context in op.contexts for word in context.words if word.instruction]
    cells = [cell for instruction in instructions for cell in instruction.cells]
    floats = [cell for cell in cells if cell.op not in OPCODES]
    arrays = any(array.precision.is_float for array in op.heap.values())
    if floats or arrays or any(op.scalars[scalar].kind == "float" for scalar in op.results.values()):
        place = f"{floats[0].span}: " if floats else ""
        message = f"{place}{function.name} uses floats, and the Verilog fabric has integer units only"
        raise Refused(f"{message}; it still maps and simulates", ["Precision(Fp32)"])


def _shown(function: Function, op: Modulo) -> list[_Shown]:
    shown = []
    for place, result in enumerate(function.results):
        label = "result" if len(function.results) == 1 else f"result[{place}]"
        shown.append(_Shown(label, op.results.get(result.length or result.name), op.heap.get(result.name)))
    return shown + [_Shown(array.name, None, op.heap[array.name]) for array in function.arrays if array.writes_through]


def _literal(text: str) -> str:
    """A user's words as the inside of a format string, where they stay words."""
    return "".join(
        chr(byte) if chr(byte).isascii() and (chr(byte).isalnum() or chr(byte) in "_[]") else f"\\{byte:03o}"
        for byte in text.replace("%", "%%").encode()
    )


def _mask(bits: Iterable[bool]) -> int:
    return sum(bit << place for place, bit in enumerate(bits))


def _render(template: str, target: Cgra, **values: Any) -> str:
    abilities = [_mask(target.has(site, unit_of(op)) for op in OPCODES) for site in range(target.elements)]
    masks = {
        "FUSING": _mask(op != "nop" and fuses(op) for op in OPCODES),
        "PACKING": _mask(op in PACKED_OPS for op in OPCODES),
    }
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
