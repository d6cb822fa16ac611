"""Prints a movement engine's gathers and scatters."""

from functools import cache
from importlib.resources import files
from string import Template

from meshloom.design.tensix_groups import CACHE_LINES, LINE_BYTES, Gather, Scatter
from meshloom.emit.metalium.printer import Printer, indented
from meshloom.ir.layout import Layout
from meshloom.ir.precision import Precision
from meshloom.target.tensix import TILE, tile_bytes


@cache
def _library() -> dict[str, str]:
    text = Template((files(__package__) / "windows.h.txt").read_text())
    sections = text.substitute(lines=CACHE_LINES, line_bytes=LINE_BYTES).split("//// ")[1:]
    return {name: code.strip() for name, code in (section.split("\n", 1) for section in sections)}


def transfer(op: Gather | Scatter, printer: Printer, tensors: dict[str, str], numbers: dict[str, int]) -> str:
    """The call that starts it. `tensors` are the accessors' names, and `numbers` the tensors' places in the design."""
    needed = ["page"] * (op.grain != "tiles") + ["runs"] * (op.grain == "runs")
    for name in needed + ["elements"] * (op.grain == "elements" or bool(op.lookup)):
        printer.helpers[name] = _library()[name]
    windows = [op.window, *([op.lookup.window] if op.lookup else [])]
    moving = [n for n in range(len(op.origin)) if any(d.stride or d.step for each in windows for d in each.axes[n])]
    moving = sorted({*moving, *(each for each in (op.rows, op.columns) if each is not None)})
    given = [
        (kind, tensors[each.tensor]) for kind, each in zip(("tensor", "table"), windows, strict=False) if each.tensor
    ]
    parameters = [f"const {kind.title()}& {kind}" for kind, _ in given] + ["const Cache& cache"] * op.cached
    template = f"template <{', '.join(f'typename {kind.title()}' for kind, _ in given)}>\n" if given else "inline "
    body = "\n".join(indented(_WindowLoops(op, printer, numbers).lines(moving)))
    verb = "gather" if isinstance(op, Gather) else "scatter"
    signature = ", ".join([*parameters, *(f"uint32_t at{n}" for n in moving)])
    name = printer.helper(f"{verb}_{op.buffer}", f"{template}void NAME({signature}) {{\n{body}\n}}")
    arguments = [name for _, name in given] + ["cache"] * op.cached
    return f"{name}({', '.join([*arguments, *(printer.address(op.origin[n]) for n in moving)])});"


class _WindowLoops:
    """In the loops, (i, j) is a place in the slot, and (row, col) the same place in the window."""

    def __init__(self, op: Gather | Scatter, printer: Printer, numbers: dict[str, int]) -> None:
        self.op, self.printer, self.numbers, self.buffer = op, printer, numbers, printer.buffers[op.buffer]
        rows, columns = (side // (TILE if op.grain == "tiles" else 1) for side in self.buffer.shape)
        self.height, self.width = op.block((rows, columns))

    def lines(self, moving: list[int]) -> list[str]:
        op, sizes, reads = self.op, self.op.window.shape, isinstance(self.op, Gather)
        lines = [f"if (at{n} >= {sizes[n]}) {{ return; }}" for n in moving if n not in (op.rows, op.columns)]
        lines.append(f"const uint32_t slot = get_{'write' if reads else 'read'}_ptr({self.printer.cb(op.buffer)});")
        if op.grain == "runs":
            lines.append(f"Runs<Tensor, /*Writes=*/{'false' if reads else 'true'}> runs{{tensor}};")
        if op.plane:
            return [*lines, *self._stretches(), "runs.send();"]
        inner = [*self._cut(op.columns if op.run > 1 else None, "count"), *self._address(), *self._action()]
        if op.columns is None:
            inner = [f"constexpr uint32_t j = 0{', count = 1' * (op.grain != 'tiles')};", *inner]
        else:
            start, test = self._across(op.columns)
            if op.grain == "tiles":
                inner = [f"for (uint32_t {start}; {test}; ++j, ++col) {{", *indented(inner), "}"]
            else:
                length = f"count = std::min<uint32_t>({op.run} - col % {op.run}, {self.width} - j);"
                inner = [
                    f"for (uint32_t {start}, count; {test}; j += count, col += count) {{",
                    *indented([length, *inner]),
                    "}",
                ]
        if op.rows is None:
            lines += ["constexpr uint32_t i = 0;", *inner]
        else:
            start, test = self._down(op.rows)
            lines += [f"for (uint32_t {start}; {test}; ++i, ++row) {{", *indented(inner), "}"]
        return lines + ["runs.send();"] * (op.grain == "runs")

    def _down(self, axis: int) -> tuple[str, str]:
        """The start and the test of the loop over rows."""
        return f"i = 0, row = at{axis} * {self.height}", f"i < {self.height} && row < {self.op.window.shape[axis]}"

    def _across(self, axis: int) -> tuple[str, str]:
        """The start and the test of the loop over columns."""
        return f"j = 0, col = at{axis} * {self.width}", f"j < {self.width} && col < {self.op.window.shape[axis]}"

    def _stretches(self) -> list[str]:
        """Each plane's rows, of which `taken` move at a time."""
        op, sizes = self.op, self.op.window.shape
        assert op.rows is not None and op.columns is not None
        stretch, length = op.window.axes[op.rows][-1].size, f"std::min<uint32_t>({op.plane}, {sizes[op.columns]} - col)"
        inner = [
            f"taken = std::min<uint32_t>({stretch} - row % {stretch}, {self.height} - i);",
            *self._cut(op.rows, "taken"),
            f"const uint32_t count = (taken - 1) * {op.pitch} + {length};",
            *self._address(),
            *self._action(),
        ]
        start, test = self._down(op.rows)
        rows = [f"for (uint32_t {start}, taken; {test}; i += taken, row += taken) {{", *indented(inner), "}"]
        start, test = self._across(op.columns)
        return [f"for (uint32_t {start}; {test}; j += {op.plane}, col += {op.plane}) {{", *indented(rows), "}"]

    def _sum(self, window: Layout, border: int | None = None) -> str:
        """The address in a window, or the place along one of its borders. Both wrap as unsigned numbers do."""
        terms = [(window.offset if border is None else window.borders[border].start, "")]
        for number, axis in enumerate(window.axes):
            name, weight = "row" if number == self.op.rows else "col" if number == self.op.columns else f"at{number}", 1
            for place, digit in reversed(list(enumerate(axis))):
                value = name + f" / {weight}" * (weight > 1) + f" % {digit.size}" * (place > 0)
                terms.append((digit.stride if border is None else digit.step * (digit.border == border), value))
                weight *= digit.size
        text = "".join(
            f" {'-' if factor < 0 else '+'} {f'{value} * ' * bool(value)}{abs(factor)}".removesuffix(" * 1")
            for factor, value in terms[::-1]
            if factor
        )
        return text.removeprefix(" + ") if text.startswith(" +") else f"0u{text}"

    def _cut(self, axis: int | None, name: str) -> list[str]:
        """Steps along a border, which `name` counts, end where they cross that."""
        op = self.op
        if axis is None or (border := op.window.axes[axis][-1].border) < 0 or not op.window.axes[axis][-1].step:
            return []
        limit, step = op.window.borders[border].limit, op.window.axes[axis][-1].step
        steps = f"(ahead + {step - 1}) / {step}" if step > 1 else "ahead"
        return [
            f"const int32_t place = {self._sum(op.window, border)};",
            f"const uint32_t ahead = place < 0 ? -place : {limit} - place;",
            f"{name} = place >= {limit} ? {name} : std::min<uint32_t>({name}, {steps});",
        ]

    def _address(self) -> list[str]:
        window, lookup = self.op.window, self.op.lookup
        lines, address = [], self._sum(window)
        if lookup:
            found = f"cache.find<int32_t>(table, {self.numbers[lookup.window.tensor]}, {self._sum(lookup.window)})"
            lines.append(f"const int32_t given = *{found};")
            wrapped = f"given + (given < 0) * {lookup.limit}"
            lines.append(f"const uint32_t index = std::min<uint32_t>({wrapped}, {lookup.limit - 1});")
            address += f" + index * {lookup.stride}"
        return [*lines, f"const uint32_t address = {address};"]

    def _action(self) -> list[str]:
        op, wide = self.op, self.buffer.precision is Precision.Fp32
        if op.grain == "tiles":
            local = f"slot + (i * {self.width} + j) * {tile_bytes(self.buffer.precision)}"
            return [f"noc_async_{'read' if isinstance(op, Gather) else 'write'}_page(address, tensor, {local});"]
        word, local = "uint32_t" if wide else "uint16_t", f"slot + 2 * (i * {self.width} + j)"
        local = f"slot + 2 * (j / {op.plane} * {self.height} + i) * {op.pitch}" if op.plane else local
        element, each = (
            f"*element_at<{word}>(slot, {self.width // TILE}, i, j + k)",
            "for (uint32_t k = 0; k < count; ++k)",
        )
        if op.grain == "runs":
            moving = [f"runs.add(address, {local}, count);"]
        elif isinstance(op, Scatter):
            value = element if self.printer.tensors[op.window.tensor].precision.is_float else f"whole({element})"
            moving = [f"cache.write<{word}>(tensor, address, count, [=](uint32_t k) {{ return {value}; }});"]
        elif not op.window.tensor:
            moving = [f"{each} {{", f"    {element} = byte_of<{op.byte}>(address + k);", "}"]
        else:
            stored, value = (word, "*line++") if op.byte is None else ("int32_t", f"byte_of<{op.byte}>(*line++)")
            found = f"cache.find<{stored}>(tensor, {self.numbers[op.window.tensor]}, address + k)"
            refill = f"if (k == 0 || (address + k) % (Cache::line_bytes / sizeof({stored})) == 0) {{ line = {found}; }}"
            moving = [
                f"volatile tt_l1_ptr {stored}* line = nullptr;",
                f"{each} {{",
                *indented([refill, f"{element} = {value};"]),
                "}",
            ]
        if not isinstance(op, Gather) or not op.window.borders:
            return moving
        fill = f"{op.fill.bits >> 16 << 16 * wide:#x}"
        filling = f"fill_run({local}, count, {fill});" if op.grain == "runs" else f"{each} {{ {element} = {fill}; }}"
        inside = " && ".join(f"{self._sum(op.window, n)} < {each.limit}u" for n, each in enumerate(op.window.borders))
        return [f"if ({inside}) {{", *indented(moving), "} else {", f"    {filling}", "}"]
