"""The events that take energy. The model and the simulator each count them, by their own means."""

from collections import Counter

from meshloom.ir.ops import OPS

Events = Counter[str]
"""How many of each: these below, `dram_bytes(tier)`, and operations as "unit format", such as "FMul bf16"."""

SRAM_READ, SRAM_WRITE = "sram_read_bytes", "sram_write_bytes"
HOPS = "hop_bytes"
"""Each byte, once for each switch that it passes."""
CHIP_LINKS = "chip_link_bytes"
"""Each byte, once for each link between chips that it passes."""
CONFIGURED = "configured_units"
"""Units that load a configuration; on a CGRA, the words that are loaded."""
PASS = "Pass"
"""The unit of a Tensix multiplier, which takes several passes over a multiply-add."""


def dram_bytes(tier: str) -> str:
    return f"{tier}_bytes" if tier != "sram" else "heap_bytes"


def operations(op: str, floats: str, integers: str) -> tuple[str, ...]:
    """The events of one operation, given the formats of floats and of integers. A multiply-add is two."""
    if op.endswith("mac"):
        return tuple(operations(op.replace("mac", part), floats, integers)[0] for part in ("mul", "add"))
    if op not in OPS:
        return ()
    table = OPS[op]
    return (f"{table.unit or 'Select'} {floats if 'f' in table.takes + table.gives[0] else integers}",)
