"""A CGRA's instruction set: its operations, the units that they need, and the bit layouts of its words."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import accumulate

from meshloom.ir.ops import OPS
from meshloom.ir.precision import Precision
from meshloom.target.cgra import DIRECTIONS, MEMORY, Cgra

ARITY = {"copy": 1, "bound": 2, "check": 1, "load": 2, "store": 4, "lanesum": 1}
"""The operations that an element has beside those of `ir.ops.OPS`:

- copy(a) is a; bound(a, n) is a if 0 <= a < n; lanesum(a) adds up the live lanes of a packed word.
- check(c) stops the run if c is 0.
- load(a, b) reads element a + b + `offset` of the cell's array; store(a, b, value, guard) writes it unless the guard
  is 0. Within a cycle loads come before stores.
"""

PACKED_OPS = ("add", "sub", "mul", "and", "or", "xor", "min", "max", "shr", "eq", "ne", "lt", "le", "select", "copy")
"""The operations that work lane by lane on a packed word. A fixed operand goes to every lane."""

INTEGER_OPCODES = ("nop", *ARITY, *(name for name, op in OPS.items() if op.gives == "int" and "f" not in op.takes))
FLOAT_OPCODES = (
    *("fadd", "fsub", "fneg", "fabs", "fmul", "fmac", "fdiv", "sqrt"),
    *("fmin", "fmax", "pymin", "pymax", "feq", "fne", "flt", "fle"),
    *("itof", "ftoi", "ffloor", "frint", "round_fp32", "round_fp16", "round_bf16"),
)
OPCODES = (*INTEGER_OPCODES, *FLOAT_OPCODES)
COMMANDS = ("halt", "boot", "fetch", "run", "enter", "next")
FIXED_KINDS = ("const", "scalar", "index", "chain")
ADDRESS_BITS = 32


@dataclass(frozen=True)
class Format:
    """Fields by name with their widths, the least significant first."""

    widths: dict[str, int]

    @property
    def bits(self) -> int:
        return sum(self.widths.values())

    @property
    def fields(self) -> list[tuple[str, int, int]]:
        """Each field's name, lowest bit and width."""
        return list(zip(self.widths, accumulate(self.widths.values(), initial=0), self.widths.values(), strict=False))

    def pack(self, values: Mapping[str, int]) -> int:
        """A field that is left out is 0, and a negative one is in two's complement."""
        assert values.keys() <= self.widths.keys()
        return sum(values.get(name, 0) % 2**width << low for name, low, width in self.fields)


@dataclass(frozen=True)
class Formats:
    """A crossbar's sources are numbered: 0 for none, the links from north, east, south and west, the registers, and
    the result of each of `latencies`. The top `port_bits` of a word are kept only by an element with a memory port."""

    latencies: tuple[int, ...]
    select_bits: int
    scalar_bits: int
    stage_bits: int
    slot_bits: int
    port_bits: int
    operand: Format
    word: Format
    command: Format


def unit_of(op: str) -> str | None:
    """What an element needs in order to run `op`; None where every element can."""
    if op in OPS:
        return OPS[op].unit
    return {"load": MEMORY, "store": MEMORY, "lanesum": "Add"}.get(op)


def fuses(op: str) -> bool:
    """Whether an operation is quick enough to share a cycle with others."""
    return OPS[op].func is None if op in OPS else op in ("copy", "bound")


def opcode_of(op: str) -> str:
    """A word does not know its kind, so one select serves both."""
    return "select" if op == "fselect" else op


def built_opcodes(target: Cgra, site: int) -> list[str]:
    """Those that an element's hardware has. A float unit needs fp32 among the target's precisions."""
    listed = OPCODES if Precision.Fp32 in target.precisions else INTEGER_OPCODES
    return [op for op in listed if target.has(site, unit_of(op))]


def formats_of(target: Cgra) -> Formats:
    units = {OPS[name].func for name in OPCODES if name in OPS}
    latencies = tuple(sorted({1, *(unit.latency for name, unit in target.funcs.items() if name in units)}))
    places, width = len(DIRECTIONS) + target.registers, target.word_bits
    select = (places + len(latencies)).bit_length()
    scalar, stage, slot = (max(1, (n - 1).bit_length()) for n in (target.scalars, target.stages, target.config_words))
    operand = Format({"route": select, "carried": 1, "kind": 2, "value": width})
    word = {"stage": stage, "index_offset": width, "on_lanes": 1, "stops": 1, "captures": 1, "capture": scalar}
    word |= {"moves": places * select}
    port = {"base": ADDRESS_BITS, "size": width, "offset": width, "scale": 2}
    word |= {"ops": target.fusion * len(OPCODES).bit_length(), "operands": (3 * target.fusion + 1) * operand.bits}
    command = {"action": 3, "counted": 1, "step": width, "scalar": scalar, "jump": ADDRESS_BITS}
    for name in ("guard", "start", "stop"):
        command |= {f"{name}_is_scalar": 1, f"{name}_value": width}
    command |= {"base": slot, "last_word": slot, "last_stage": stage, "last_slot": slot}
    return Formats(
        latencies, select, scalar, stage, slot, sum(port.values()), operand, Format(word | port), Format(command)
    )
