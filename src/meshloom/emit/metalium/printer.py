"""What the printers of both kinds of kernel share: names, loops, conditions and circular buffers."""

import re
from collections.abc import Collection, Iterable, Mapping
from textwrap import dedent

from meshloom.design.access import Affine, Range
from meshloom.design.design import Buffer, Design
from meshloom.design.engines import EngineProgram, laid_over_shards
from meshloom.design.program import Loop, Op, Signal, Wait, When, as_unknowns
from meshloom.design.tensix import PRODUCT_BUFFERS, PRODUCT_COUNTERS
from meshloom.design.tensix_storage import slot_tiles
from meshloom.errors import Refused

_NUMBERED = re.compile("(i|first|in|out|value|total|cache)[0-9]{1,4}")
"""The names of a group's counters, arguments and buffers."""
_CALLS = {
    (Wait, "credit"): "cb_reserve_back",
    (Signal, "token"): "cb_push_back",
    (Wait, "token"): "cb_wait_front",
    (Signal, "credit"): "cb_pop_front",
}


def check_names(names: Iterable[str], known: Collection[str]) -> None:
    """A design may have been edited. A name of its own could be code, or could hide a constant of the kernel."""
    if unknown := sorted(name for name in set(names).difference(known) if not _NUMBERED.fullmatch(name)):
        raise Refused(f"the name {unknown[0]!r} cannot be written in C++: use one of {', '.join(known)}", ["Emit"])


def _names(counter: str) -> tuple[str, str]:
    """Of its trip count and its step."""
    return PRODUCT_COUNTERS.get(counter, (f"{counter}_count", ""))


def circular_buffers(design: Design) -> list[Buffer]:
    """The circular buffers, each at its index. A product's other buffers are the homes of its tensors."""
    return [buffer for buffer in design.phases[0].buffers if len(buffer.shape) == 2]


def spacings(design: Design) -> dict[str, tuple[int, int]]:
    """For each circular buffer, the tiles from one row of a slot to the next, and from one slot to the next. A
    pointer moves by whole tiles, so for slots that lie side by side in a flat shard it stays where it is."""
    laid, found = laid_over_shards(design.phases[0]), {}
    for buffer in circular_buffers(design):
        rows, columns = slot_tiles(buffer.shape)
        op = laid.get(buffer.name)
        found[buffer.name] = op.spacing((rows, columns)) if op else (columns, rows * columns)
        if op and op.is_narrow((rows, columns)):
            found[buffer.name] = found[buffer.name][0], 0
    return found


def indented(lines: Iterable[str]) -> list[str]:
    return [f"    {line}" if line else line for line in lines]


def for_loop(counter: str, stop: int | str, body: list[str], step: int = 1, start: int = 0) -> list[str]:
    advance = f"++{counter}" if step == 1 else f"{counter} += {step}"
    return [f"for (uint32_t {counter} = {start}; {counter} < {stop}; {advance}) {{", *indented(body), "}"]


class Printer:
    """Prints one program. On the way it collects the compile-time `constants` and the `helpers` that the lines use."""

    def __init__(self, program: EngineProgram, design: Design, scalars: Mapping[str, float] | None = None) -> None:
        self.scalars = scalars or {}
        self.program, self.tensors = program, design.tensors_by_name
        self.buffers = {buffer.name: buffer for buffer in circular_buffers(design)}
        self.spacings = spacings(design)
        check_names(self.buffers, PRODUCT_BUFFERS)
        self.constants: dict[str, int] = {}
        self.helpers: dict[str, str] = {}
        self.includes: dict[str, None] = {}
        self._counts: dict[str, tuple[int, str]] = {}

    def operation(self, op: Op) -> list[str]:
        raise NotImplementedError

    def source(self, comment: str, main: list[str]) -> str:
        names = sorted(self.constants, key=lambda name: (not name.startswith("cb_"), name))
        parts = [
            "\n".join(f"// {line}" for line in (comment, "Written by meshloom. Sizes count 32x32 tiles.")),
            "\n".join(
                [
                    *["#include <algorithm>"] * ("page" in self.helpers),
                    "#include <cstdint>",
                    *(f'#include "api/{header}"' for header in self.includes),
                ]
            ),
            "\n".join(f'constexpr uint32_t {name} = get_named_compile_time_arg_val("{name}");' for name in names),
            *self.helpers.values(),
            "\n".join(["void kernel_main() {", *indented(main), "}"]),
        ]
        return "\n\n".join(parts) + "\n"

    def include_compute(self, *headers: str) -> None:
        self.includes.update(dict.fromkeys(f"compute/{header}.h" for header in headers))

    def arguments(self, names: Iterable[str]) -> list[str]:
        return [f"const uint32_t {name} = get_arg_val<uint32_t>({n});" for n, name in enumerate(names)]

    def constant(self, name: str, value: int) -> str:
        """The name, or the number where the name already stands for another."""
        return name if self.constants.setdefault(name, value) == value else str(value)

    def helper(self, name: str, code: str) -> str:
        """Defines a function, whose name `code` gives as NAME, and returns the name to call."""
        while self.helpers.setdefault(name, text := dedent(code).strip().replace("NAME", name)) != text:
            name += "_"
        return name

    def cb(self, buffer: str) -> str:
        return self.constant(f"cb_{buffer}", list(self.buffers).index(buffer))

    def rows(self, buffer: str) -> str:
        return self.constant(f"{buffer}_rows", slot_tiles(self.buffers[buffer].shape)[0])

    def cols(self, buffer: str) -> str:
        return self.constant(f"{buffer}_cols", slot_tiles(self.buffers[buffer].shape)[1])

    def tiles(self, buffer: str) -> str:
        return self.constant(f"{buffer}_tiles", self.spacings[buffer][1])

    def address(self, address: Affine) -> str:
        terms = [
            name if step == 1 else f"{name} * {self.constant(_names(name)[1] or 'step', step)}"
            for name, step in address.terms
        ]
        return " + ".join([*terms, str(address.const)] if address.const or not terms else terms)

    def signed(self, form: Affine) -> str:
        """A guard's or a mask's form, with the scalars' values put in."""
        form = form.substituted({name: Affine(value) for name, value in as_unknowns(self.scalars).items()})
        check_names(form.unknowns, ())
        terms = (f" {'-' if step < 0 else '+'} {abs(step)} * int32_t({name})" for name, step in form.terms)
        return f"{form.const}{''.join(terms)}"

    def lines(self, program: tuple[Op, ...]) -> list[str]:
        lines: list[str] = []
        previous: Op | None = None
        for op in program:
            if isinstance(op, Loop):
                name = op.counter
                check_names([name], PRODUCT_COUNTERS)
                count = self.constant(_names(name)[0], op.count)
                self._counts[op.counter] = op.count, count
                skips = [f"if ({self.signed(guard)} < 0) continue;" for guard in op.guards]
                lines += for_loop(name, count, [*skips, *self.lines(op.body)])
            elif isinstance(op, When):
                if not (body := indented(self.lines(op.body))):
                    continue
                if isinstance(previous, When) and self._opposite(previous.range, op.range):
                    lines[-1:] = ["} else {", *body, "}"]
                    previous = None
                    continue
                lines += [f"if ({self._condition(op.range)}) {{", *body, "}"]
            elif isinstance(op, Wait | Signal) and not self.program.ports[op.channel].remote:
                buffer = self.program.ports[op.channel].buffer
                count = (
                    self.tiles(buffer)
                    if op.count == 1
                    else f"{self.constant('strips', op.count)} * {self.tiles(buffer)}"
                )
                lines.append(f"{_CALLS[type(op), op.side]}({self.cb(buffer)}, {count});")
            else:
                lines += self.operation(op)
            previous = op
        return lines

    def _opposite(self, first: Range, second: Range) -> bool:
        count, _ = self._counts[first.counter]
        return first.counter == second.counter and (first.start, first.stop, second.stop) == (0, second.start, count)

    def _condition(self, condition: Range) -> str:
        name, start, stop = condition.counter, condition.start, condition.stop
        count, named = self._counts[condition.counter]
        if (start, stop) == (0, 1):
            return f"{name} == 0"
        if (start, stop) == (count - 1, count):
            return f"{name} == {named} - 1"
        tests = [f"{name} > {start - 1}"] if start > 0 else []
        if stop < count:
            tests.append(f"{name} < {named} - 1" if stop == count - 1 else f"{name} < {max(stop, 0)}")
        return " && ".join(tests) or "true"
