"""What a design's preloads mean: the boxes that they move, and a courier's phase with their streams in it."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from meshloom.design.access import Access, Affine, Box, Pin
from meshloom.design.blocks import Move
from meshloom.design.design import Buffer, Design, Stage
from meshloom.design.netlist import Net, Unit
from meshloom.design.preload import Preload
from meshloom.design.program import counted
from meshloom.ir.layout import Layout
from meshloom.ir.record import by_identity
from meshloom.ir.tensor import Tensor


class PreloadedBuffer(NamedTuple):
    """A buffer on `site` whose first so many `slots` are full when its phase starts. Its loader would have moved the
    box `source` of `window` for each value of the counters, and `write` would have kept the buffer's share."""

    buffer: Buffer
    site: int
    slots: int
    tensor: Tensor
    window: Layout
    source: Box
    write: Access
    counts: dict[str, int]

    @property
    def rows(self) -> int:
        return self.slots * self.buffer.shape[1]

    @property
    def row_bytes(self) -> float:
        return self.buffer.shape[2] * self.buffer.precision.bytes

    def counters(self, block: int) -> dict[str, int]:
        values = {}
        for counter, count in reversed(self.counts.items()):
            block, values[counter] = divmod(block, count)
        return values

    def boxes(self, first: int, stop: int) -> Iterator[tuple[Box, Box]]:
        """For these rows, a box of the window and the one of the buffer that it goes to, a slot at a time."""
        _, height, width = self.buffer.shape
        for slot in range(first // height, -(-stop // height)):
            top, bottom, counters = (
                max(0, first - slot * height),
                min(height, stop - slot * height),
                self.counters(slot),
            )
            corner = zip(self.source.origin, self.write.offset, (0, top, 0), strict=True)
            origin, extent = tuple(Affine(at.at(counters) + share + down) for at, share, down in corner), bottom - top
            yield (
                Box(self.source.memory, origin, (1, extent, width)),
                Box(self.buffer.name, (Affine(), Affine(top), Affine()), (1, extent, width), Affine(slot)),
            )


@by_identity(64)
def preloaded_buffers(part: Design) -> dict[str, PreloadedBuffer]:
    found = {}
    for phase in part.phases:
        buffers = {buffer.name: buffer for buffer in phase.buffers}
        for stage in (each for each in phase.stages if each.preloaded):
            move, counts = next((op, counts) for op, counts in counted(stage.program, {}) if isinstance(op, Move))
            window = phase.windows[(source := move.reads[0].box).memory]
            for write in move.writes:
                buffer, tensor = buffers[write.box.memory], part.tensors_by_name[window.tensor]
                site = phase.units[buffer.units[0]].site
                found[buffer.name] = PreloadedBuffer(
                    buffer, site, stage.preloaded, tensor, window, source, write, counts
                )
    return found


def destination(design: Design, preload: Preload) -> PreloadedBuffer:
    return preloaded_buffers(design.part_of(preload.user))[preload.buffer]


def name_in_courier(preload: Preload, name: str) -> str:
    """What a buffer or a tensor of the user is called in the courier's phase."""
    return f"{name} of call {preload.user}"


def with_preloads(design: Design, courier: int, preloads: Sequence[Preload]) -> Design:
    """A call's part with a further stage, after its own, for each of these preloads."""
    part = design.part_of(courier)
    (phase,) = part.phases
    units, nets, stages = list(phase.units), list(phase.nets), list(phase.stages)
    buffers, tensors, windows = {each.name: each for each in phase.buffers}, part.tensors_by_name, dict(phase.windows)
    numbers, level = {unit.site: number for number, unit in enumerate(units)}, min(each.level for each in stages)
    for preload in preloads:
        to = destination(design, preload)
        name, tensor, window = (name_in_courier(preload, each) for each in (preload.buffer, to.tensor.name, "window"))
        if numbers.setdefault(to.site, len(units)) == len(units):
            units.append(Unit(name, "pmu", to.site))
        units.append(Unit(f"preload {name}", "ag", preload.generator))
        root, leaf = Pin(len(units) - 1, 0), Pin(numbers[to.site], preload.port)
        nets.append(Net(units[-1].name, "vector", root, (leaf,), route=preload.route))
        buffers[name] = replace(to.buffer, name=name, depth=to.slots, units=(leaf.unit,))
        tensors[tensor], windows[window] = replace(to.tensor, name=tensor), replace(to.window, tensor=tensor)
        moves = (
            Move((Access(replace(a, memory=window), root),), (Access(replace(b, memory=name), leaf),), preload.lanes)
            for a, b in to.boxes(preload.first, preload.stop)
        )
        stages.append(Stage(units[-1].name, "ag", level, (root.unit, leaf.unit), (*moves,)))
    phase = replace(
        phase, units=(*units,), nets=(*nets,), buffers=(*buffers.values(),), stages=(*stages,), windows=windows
    )
    return replace(part, tensors=(*tensors.values(),), phases=(phase,))
