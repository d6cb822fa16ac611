"""A design as the data that the fabric reads: configuration words, the sequencer's program, scalars and the heap."""

from collections.abc import Iterable, Mapping

import numpy as np

from meshloom.design.cgra import CgraCell, Context, Control, Fixed, LoopRange, Modulo, OuterLoop, Place, Word
from meshloom.ir.formats import Array, carrier
from meshloom.ir.ops import OPS
from meshloom.ir.rounding import ceil_div
from meshloom.target.cgra import DIRECTIONS, Cgra
from meshloom.target.cgra_encoding import COMMANDS, FIXED_KINDS, OPCODES, Formats, opcode_of

Fields = dict[str, int]


def hex_lines(numbers: Iterable[int], bits: int) -> str:
    return "".join(f"{number % 2**bits:0{ceil_div(bits, 4)}x}\n" for number in numbers)


def pattern(number: float, is_float: bool) -> int:
    """What a word holds for a number."""
    with np.errstate(over="ignore"):
        return int(np.float32(number).view(np.int32)) if is_float else int(number)


def _joined(numbers: Iterable[int], bits: int) -> int:
    return sum(number << place * bits for place, number in enumerate(numbers))


def configuration(op: Modulo, target: Cgra, formats: Formats) -> list[int]:
    """The word of each element, for each slot of each context in turn."""
    image = []
    for context in op.contexts:
        words = {(word.slot, word.site): _word(word, context, op, target, formats) for word in context.words}
        image += [words.get((slot, site), 0) for slot in range(context.ii) for site in range(target.elements)]
    return image


def _word(word: Word, context: Context, op: Modulo, target: Cgra, formats: Formats) -> int:
    def select(place: Place) -> int:
        if place.kind == "link":
            return 1 + target.neighbours(word.site).index(place.number)
        if place.kind == "register":
            return 1 + len(DIRECTIONS) + place.number
        return 1 + len(DIRECTIONS) + target.registers + formats.latencies.index(place.number)

    def operand(cell: CgraCell, place: int) -> int:
        each = cell.operands[place]
        fields = {"route": select(each.routed), "carried": each.fixed is not None} if each.routed else {}
        if each.fixed:
            is_float = each.fixed.kind == "const" and _is_float(cell, place, each.fixed.value, op)
            fields |= {"kind": FIXED_KINDS.index(each.fixed.kind), "value": pattern(each.fixed.value, is_float)}
        return formats.operand.pack(fields)

    fields = {"moves": sum(select(source) << (select(to) - 1) * formats.select_bits for to, source in word.moves)}
    if instruction := word.instruction:
        cells, step = instruction.cells, context.counter.step * context.lanes if context.counter else 0
        fields |= {
            "stage": instruction.stage,
            "index_offset": -instruction.stage * step,
            "on_lanes": instruction.packed,
            "stops": instruction.stops,
            "captures": instruction.capture is not None,
            "capture": instruction.capture or 0,
            "ops": _joined((OPCODES.index(opcode_of(cell.op)) for cell in cells), len(OPCODES).bit_length()),
            "operands": sum(
                operand(cell, place) << (3 * number + place) * formats.operand.bits
                for number, cell in enumerate(cells)
                for place in range(len(cell.operands))
            ),
        }
        if array := op.heap.get(cells[0].array):
            scale = (array.precision.bits // 8).bit_length() - 1
            fields |= {"base": array.base, "size": array.size, "offset": cells[0].offset, "scale": scale}
    return formats.word.pack(fields)


def _is_float(cell: CgraCell, place: int, constant: float, op: Modulo) -> bool:
    """What takes a constant says which kind it is, since a float may have been written as 1."""
    if cell.op in OPS:
        return OPS[cell.op].takes[place] == "f"
    return op.heap[cell.array].precision.is_float if (cell.op, place) == ("store", 2) else isinstance(constant, float)


def program(op: Modulo, formats: Formats) -> list[int]:
    """The resident words are fetched first, before the clock is counted. A fetch's `jump` is its first row of words."""
    commands: list[Fields] = []

    def command(action: str, **fields: int) -> Fields:
        commands.append({"action": COMMANDS.index(action), **fields})
        return commands[-1]

    def fetch(action: str, number: int) -> None:
        context, row = op.contexts[number], sum(context.ii for context in op.contexts[:number])
        command(action, base=context.base, last_word=context.ii - 1, jump=row)

    def write(steps: tuple[Control, ...]) -> None:
        for step in steps:
            guard = _fixed("guard", step.guard)
            if isinstance(step, OuterLoop):
                counter = _counter(step.counter, 1)
                enter, top = command("enter", scalar=step.scalar, **guard, **counter), len(commands)
                write(step.body)
                command("next", scalar=step.scalar, jump=top, **counter)
                enter["jump"] = len(commands)
                continue
            context = op.contexts[step.context]
            if not context.resident:
                fetch("fetch", step.context)
            last_stage, last_slot = divmod(context.length - 1, context.ii)
            words = {
                "base": context.base,
                "last_word": context.ii - 1,
                "last_stage": last_stage,
                "last_slot": last_slot,
            }
            command("run", **words, **guard, **_counter(context.counter, context.lanes))

    for number, context in enumerate(op.contexts):
        if context.resident:
            fetch("boot", number)
    write(op.program)
    command("halt")
    return [formats.command.pack(fields) for fields in commands]


def _fixed(name: str, fixed: Fixed) -> Fields:
    return {f"{name}_is_scalar": fixed.kind == "scalar", f"{name}_value": int(fixed.value)}


def _counter(counter: LoopRange | None, lanes: int) -> Fields:
    if counter is None:
        return {}
    return {
        "counted": 1,
        "step": counter.step * lanes,
        **_fixed("start", counter.start),
        **_fixed("stop", counter.stop),
    }


def heap(op: Modulo, arrays: Mapping[str, Array]) -> list[int]:
    """Words of eight bytes, the lowest byte first, with one to spare for a port that reads past the last element."""
    image = np.zeros(max((array.end for array in op.heap.values()), default=0) // 8 + 2, "<u8")
    for name, values in arrays.items():
        array = op.heap[name]
        stored = np.ravel(values).astype(carrier(array.precision).newbyteorder("<"))
        image.view(np.uint8)[array.base : array.end] = stored.view(np.uint8)
    words: list[int] = image.tolist()
    return words
