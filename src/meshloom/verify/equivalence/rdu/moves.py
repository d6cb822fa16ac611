"""A phase's moves, read along their routes as fills of buffers from arrays and drains of buffers to arrays."""

from collections import defaultdict
from math import prod
from typing import NamedTuple

from meshloom.design.access import Access, Affine
from meshloom.design.blocks import Move
from meshloom.design.cells import Compute
from meshloom.design.program import Signal, Wait
from meshloom.ir.function import ArrayVar
from meshloom.verify.equivalence.rdu.footprints import weighted
from meshloom.verify.equivalence.rdu.wires import WireReader
from meshloom.verify.findings import Refuted, Undecided, require
from meshloom.verify.iteration_domain import Domain, Leaf, normal
from meshloom.verify.slots import Use


class BufferTransfer(NamedTuple):
    """`use` is the buffer's end of a move. Word p of the slot is element `origin` + p of `array`, and only elements in
    `window`, a first and a last index for each axis, really move."""

    use: Use
    array: str
    origin: tuple[Affine, ...]
    window: tuple[tuple[int, int], ...]

    @property
    def domain(self) -> Domain:
        return self.use.domain

    @property
    def words(self) -> list[tuple[int, int]]:
        """The first and the last word that moves, on each axis of the slot."""
        box = self.use.access.box
        corner = [normal(axis, self.domain).const for axis in box.origin]
        return [(first, first + size - 1) for first, size in zip(corner, box.extent, strict=True)]


class Moves:
    """`fills` and `drains` are by buffer. A move of any other kind is not understood."""

    def __init__(self, wires: WireReader, arrays: dict[str, ArrayVar]) -> None:
        self._wires, self._arrays = wires, arrays
        self.fills: dict[str, list[BufferTransfer]] = defaultdict(list)
        self.drains: dict[str, list[BufferTransfer]] = defaultdict(list)
        for stage, program in enumerate(wires.slots.programs):
            for leaf in program:
                if isinstance(leaf.op, Move):
                    self._note(stage, leaf, leaf.op)
                elif not isinstance(leaf.op, Wait | Signal | Compute):
                    raise Undecided(f"stage '{wires.phase.stages[stage].name}' does more than move and run cells")

    def _note(self, stage: int, leaf: Leaf, move: Move) -> None:
        name, buffers = f"stage '{self._wires.phase.stages[stage].name}'", self._wires.slots.buffers
        if move.through or any(each.when or any(each.offset) for each in (*move.reads, *move.writes)):
            raise Undecided(f"{name} does more to a block than move it")
        reads = {read.pin: read for read in move.reads}
        for write in move.writes:
            driver = self._wires.wiring.drivers["vector"].get(write.pin)
            if driver is None or driver.pin not in reads:
                raise Refuted(f"{name} sends nothing to '{write.box.memory}'")
            read = reads[driver.pin]
            require(read.box.extent == write.box.extent, f"{name} sends '{write.box.memory}' a block of another size")
            if (read.box.memory in buffers) == (write.box.memory in buffers):
                raise Undecided(f"{name} has a move that is not between a buffer and an array")
            near, far, table = (write, read, self.fills) if write.box.memory in buffers else (read, write, self.drains)
            table[near.box.memory].append(self._transfer(self._wires.slots.use(stage, leaf, near), far))

    def _transfer(self, use: Use, far: Access) -> BufferTransfer:
        if any(normal(axis, use.domain).terms for axis in use.access.box.origin):
            raise Undecided(f"a box moves about in buffer '{use.access.box.memory}'")
        if len({normal(block, use.domain) for block in use.blocks.values()}) > 1:
            raise Undecided(f"two channels number the blocks of buffer '{use.access.box.memory}' differently")
        array, window = self._window(far.box.memory)
        sides = zip(far.box.origin, use.access.box.origin, window, strict=True)
        origin = (weighted([(outer, 1), (inner, -1), (Affine(first), 1)]) for outer, inner, (first, _) in sides)
        return BufferTransfer(use, array, tuple(normal(axis, use.domain) for axis in origin), window)

    def _window(self, memory: str) -> tuple[str, tuple[tuple[int, int], ...]]:
        """The array behind a memory's name, and the box of it that the name stands for."""
        layout = self._wires.phase.windows.get(memory)
        name = layout.tensor if layout else memory
        require(name in self._arrays, f"a move uses '{name}', which is no array of the source")
        shape = self._arrays[name].shape
        if layout is None:
            return name, tuple((0, size - 1) for size in shape)
        strides = [[prod(shape[axis + 1 :])] for axis in range(len(shape))]
        if layout.borders or [[digit.stride for digit in axis] for axis in layout.axes] != strides or 0 in shape:
            raise Undecided(f"window '{memory}' is not a box of '{name}'")
        corner = [layout.offset // stride % size for (stride,), size in zip(strides, shape, strict=True)]
        box = tuple((first, first + size - 1) for first, size in zip(corner, layout.shape, strict=True))
        inside = 0 <= layout.offset < prod(shape) and all(
            last < size for (_, last), size in zip(box, shape, strict=True)
        )
        require(inside, f"window '{memory}' runs over the edge of '{name}'")
        return name, box
