"""What a CGRA's Verilog fabric is made of. The heap lies outside it.

A unit such as the multiplier has three items, for an area that is quadratic in a word's width: `mul` once, `mul_bit`
for each bit, and `mul_cell` for each pair of bits.
"""

from collections import Counter
from collections.abc import Iterable

from meshloom.ir.ops import OPS
from meshloom.target.cgra import DIRECTIONS, MEMORY, Cgra
from meshloom.target.cgra_encoding import OPCODES, PACKED_OPS, built_opcodes, formats_of, fuses, unit_of

SHARED = {"Sub": {"Add"}, "Rem": {"Div"}, "FMul": {"FMul", "FAdd"}}
"""The hardware behind a unit, where it is not just its own. A multiply-add needs the float adder."""


def fabric_inventory(target: Cgra) -> dict[str, dict[str, float]]:
    formats, width, elements = formats_of(target), target.word_bits, target.elements
    tagged, places, operands = width + target.lanes, len(DIRECTIONS) + target.registers, 3 * target.fusion + 1
    ports, packs = len(target.sites_with(MEMORY)), target.lanes > 1
    crossbar = places * (places + len(formats.latencies)) + operands * (places + target.scalars - 1)
    word_bits = elements * formats.word.bits - (elements - ports) * formats.port_bits
    return {
        "compute": _units(target),
        "sram": {"config_bit": word_bits * target.config_words},
        "registers": {
            **sized("element", width, elements),
            "register_bit": elements * tagged * (places + formats.latencies[-1] - 1),
            "operand_bit": elements * tagged * operands * (1 + packs),
        },
        "links": {"mux_bit": elements * tagged * crossbar},
        "dram": {**sized("port", width, ports), "port_lane": ports * (target.lanes - 1)},
        "control": {
            **sized("sequencer", width, 1),
            "stage": target.stages,
            "scalar_bit": target.scalars * tagged,
            "capture_bit": target.scalars * tagged * elements,
        },
    }


def sized(unit: str, width: int, count: int) -> dict[str, float]:
    return {unit.lower() + suffix: count * width**power for power, suffix in enumerate(("", "_bit", "_cell"))}


def _units(target: Cgra) -> dict[str, float]:
    """An element has an ALU for each fused cell, and another for each lane of each."""
    width, items = target.word_bits, Counter[str]()

    def add(ops: Iterable[str], bits: int, count: int) -> None:
        listed = {unit for op in ops if op in OPS and (unit := unit_of(op))}
        for unit in sorted({"alu"}.union(*(SHARED.get(unit, {unit}) for unit in listed))):
            items.update(sized(unit, bits, count))

    add(OPCODES, width, 0)  # a table may price a unit that this target lacks
    kinds = [tuple(target.has(site, unit) for unit in target.only) for site in range(target.elements)]
    for kind, count in Counter(kinds).items():
        ops = built_opcodes(target, kinds.index(kind))
        add(ops, width, count)
        add((op for op in ops if op in OPS and fuses(op)), width, count * (target.fusion - 1))
        if target.lanes > 1:
            add((op for op in ops if op in PACKED_OPS), width // target.lanes, count * target.fusion * target.lanes)
    return dict(items)
