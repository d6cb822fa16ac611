"""One box of an array, its buffers in the instances that take it, and the moves that fill and drain those."""

from collections.abc import Iterator, Mapping
from math import ceil, prod
from operator import mul
from typing import NamedTuple

from meshloom.design.access import Access, Affine, Box, Pin
from meshloom.design.blocks import Move
from meshloom.design.cells import View
from meshloom.design.design import Buffer
from meshloom.ir.addresses import stretch_of
from meshloom.ir.layout import Layout, dense, row_major, strided
from meshloom.mapping.builder import PhaseBuilder
from meshloom.mapping.lowering.dependence import NestAccess
from meshloom.mapping.rdu.cells import tiling
from meshloom.mapping.rdu.cells.banks import best_skew
from meshloom.mapping.rdu.cells.instances import Instance
from meshloom.mapping.rdu.cells.plan import Plan
from meshloom.mapping.rdu.cells.storage import MAX_POOLED, ArrayStorage
from meshloom.mapping.rdu.homes import MemoryEnd

LOAD, COMPUTE, STORE = range(3)
"""The levels of the metapipeline."""


class Taker(NamedTuple):
    storage: ArrayStorage
    instance: Instance
    name: str

    @property
    def counts(self) -> list[int]:
        return self.instance.tiles.counts[: self.storage.depth]

    @property
    def shape(self) -> tuple[int, ...]:
        """It covers all the tiles of the levels that its stream does not follow."""
        steps = [(count - 1) * (at >= self.storage.depth) for at, count in enumerate(self.instance.tiles.counts)]
        sizes = [axis.size + sum(map(mul, axis.motion, steps)) for axis in self.storage.box or ()]
        return tuple(size - self.storage.halo * (at == 0) for at, size in enumerate(sizes))

    @property
    def chunks(self) -> list[Affine]:
        own = enumerate(self.instance.tiles.chunks)
        return [chunk if at < self.storage.depth else Affine(chunk.const) for at, chunk in own]

    def origin(self, rows: int = 0) -> tuple[Affine, ...]:
        chunks = self.chunks
        return tuple(axis.origin(chunks, rows * (at == 0)) for at, axis in enumerate(self.storage.box or ()))

    def source(self) -> tuple[Affine, ...]:
        """Where its words come from. A line that is outside the array is never read, so the nearest will do."""
        line, *rest = self.origin()
        stepping = {tiling.counter(level) for level, count in enumerate(self.counts) if count > 1}
        if self.shape[0] == 1 and stepping.isdisjoint(line.unknowns):
            line = Affine(min(max(line.const, 0), self.storage.array.shape[0] - 1))
        return line, *rest


class SharedBox:
    """Several `takers` share a box only where they read the same words at the same steps."""

    def __init__(self, plan: Plan, builder: PhaseBuilder, takers: list[Taker]) -> None:
        self.plan, self.builder, self.takers, self.first = plan, builder, takers, takers[0]
        self.storage, self.array, self.shape = self.first.storage, self.first.storage.array, self.first.shape
        self.tensor = plan.problem.tensors[self.array.name]
        self.instances = list(dict.fromkeys(each.instance for each in takers))
        self.origin = self.first.source() if len(takers) > 1 and self.storage.per_tile else self.first.origin()
        self.slot = self.first.instance.tiles.slot(self.storage.depth)
        self.halo_slots = ceil(self.storage.halo / self.shape[0]) if self.storage.halo else 0
        target = plan.problem.target
        self.lanes = min(plan.problem.options.lanes or target.pcu.lanes * 32, target.move_lanes(self.array.precision))
        self.filled: list[tuple[Instance, Buffer]] = []
        self.drained: Buffer | None = None

    @property
    def is_loaded(self) -> bool:
        return bool(self.storage.fills_copies and self.storage.copies) or self.storage.fills_drain

    @property
    def stretch(self) -> range:
        """The addresses of the array that its tiles lie in."""
        lasts = {tiling.counter(level): count - 1 for level, count in enumerate(self.first.counts)}
        indexes = []
        for at, (origin, size) in enumerate(zip(self.origin, self.shape, strict=True)):
            moves = [step * lasts[counter] for counter, step in origin.terms]
            low, high = (origin.const + sum(side(0, each) for each in moves) for side in (min, max))
            indexes.append(range(low, high + size + self.storage.halo * (at == 0)))
        return stretch_of(dense(self.array.name, self.array.shape), prod(self.array.shape), indexes)

    def allocate(self) -> None:
        depth = self._depth()
        for taker in self.takers:
            storage, instance, _ = taker
            for number, loads in enumerate(storage.copies):
                buffer = self._buffer(taker, f"copy{number}", number, depth)
                self._attach(taker, [*loads, *storage.stores] if storage.coherent else loads, buffer)
                if storage.fills_copies:
                    self.filled.append((instance, buffer))
            if storage.drains:
                self.drained = self._buffer(taker, "out", 0, depth)
                self._attach(taker, storage.stores, self.drained)
                if storage.fills_drain:
                    self.filled.append((instance, self.drained))
        for instance, buffer in self.filled if self.storage.per_tile else ():
            instance.path.refilled.add(buffer.units[0])

    def _depth(self) -> int:
        """Enough that the loads in flight cover the way from DRAM, through the cells and back, and a slot for each
        stage from its writer to its last reader where there is room. A box that instances share crosses the mesh."""
        plan, target, size = self.plan, self.plan.problem.target, prod(self.shape)
        dram = target.drams.get(self.tensor.tier, target.dram)
        journey = dram.read_latency + dram.write_latency + 2 * target.pcu.stages * (len(plan.partition.groups) + 4)
        journey += 4 * (target.mesh.rows + target.mesh.cols) * (len(self.instances) > 1)
        depth = min(2 + ceil(journey * self.lanes / size), prod(self.first.counts)) + self.halo_slots
        depth = max(depth, (STORE if self.storage.fills_drain else COMPUTE) - LOAD + 1)
        room = plan.rules.slots(self.array, size) // (MAX_POOLED if self.storage.pools else 1)
        return max(min(depth, room), 1 + bool(self.storage.depth))

    def _buffer(self, taker: Taker, role: str, number: int, depth: int) -> Buffer:
        storage, instance, name = taker
        if storage.pools:
            if (pool := storage.pools[number]) not in instance.pools:
                instance.pools[pool] = instance.path.unit(pool, "pmu")
            chain: tuple[int, ...] = (instance.pools[pool],)
        else:
            links = range(self.plan.rules.units(self.array, prod(self.shape)))
            chain = tuple(instance.path.unit(f"{name}.{role}" + (f".{at}" if at else ""), "pmu") for at in links)
        name = f"{instance.path.name}.{name}.{role}"
        return self.builder.buffer(Buffer(name, self.array.precision, self.shape, depth, chain))

    def _attach(self, taker: Taker, accesses: list[NestAccess], buffer: Buffer) -> None:
        """A line buffer's first slots hold just the halo, at their end."""
        lead = -self.storage.halo % self.shape[0] if self.storage.halo else 0
        skew = best_skew(accesses, self.plan.partition, self.array.precision)
        view = View(self.array.name, buffer.name, taker.origin(-lead), self.slot, 1 + self.halo_slots, skew)
        taker.instance.path.attach(accesses, view, buffer.units)

    def _window(self, suffix: str, layout: Layout) -> str:
        self.builder.windows[f"{self.array.name}.{suffix}"] = layout
        return f"{self.array.name}.{suffix}"

    def fills(self, end: MemoryEnd, root: Pin, pins: Mapping[int, Pin]) -> Iterator[Move]:
        """Those of a line buffer's first rows, and then that of each tile. `pins` are the net's, by unit."""
        window, halo = self._window("in", dense(self.array.name, self.array.shape)), self.storage.halo

        def move(origin: tuple[Affine, ...], extent: tuple[int, ...], slot: Affine) -> Move:
            corner = tuple(Affine(whole - part) for whole, part in zip(self.shape, extent, strict=True))
            writes = (Access(Box(each.name, corner, extent, slot), pins[each.units[0]]) for _, each in self.filled)
            return Move((end.access(Box(window, origin, extent), root),), tuple(writes), self.lanes)

        for number in range(self.halo_slots):
            stop = halo - (self.halo_slots - 1 - number) * self.shape[0]
            rows = min(stop, self.shape[0])
            start = tuple(Affine(origin.const) for origin in self.first.origin(stop - rows))
            yield move(start, (rows, *self.shape[1:]), Affine(number))
        yield move(
            self.first.origin(halo) if halo else self.origin, self.shape, Affine(self.halo_slots, self.slot.terms)
        )

    def drain(self, end: MemoryEnd, root: Pin, pin: Pin) -> Move:
        """The window ends where the stores do, so a ragged tile leaves the rest of the array alone."""
        assert self.drained and self.storage.box is not None
        written, strides, chunks = self.storage.window, row_major(self.array.shape), self.first.chunks
        layout = strided(self.array.name, tuple(axis.size for axis in written), strides)
        offset = sum(axis.low * stride for axis, stride in zip(written, strides, strict=True))
        window = self._window("out", Layout(layout.tensor, layout.axes, offset))
        origin = tuple(axis.origin(chunks, -edge.low) for axis, edge in zip(self.storage.box, written, strict=True))
        read = Access(Box(self.drained.name, (Affine(),) * len(origin), self.shape, self.slot), root)
        return Move((read,), (end.access(Box(window, origin, self.shape), pin),), self.lanes)
