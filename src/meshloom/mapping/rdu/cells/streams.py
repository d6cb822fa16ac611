"""Gives a storage its buffers, and the stages and channels that fill and drain them."""

from math import ceil, prod

from meshloom.design.access import Access, Affine, Box
from meshloom.design.blocks import Move
from meshloom.design.cells import View
from meshloom.design.design import Buffer
from meshloom.design.program import Signal, Wait
from meshloom.errors import Refused
from meshloom.ir.layout import Layout, dense, row_major, strided
from meshloom.mapping.builder import PhaseBuilder
from meshloom.mapping.lowering import dependence
from meshloom.mapping.rdu.cells import tiling
from meshloom.mapping.rdu.cells.banks import best_skew
from meshloom.mapping.rdu.cells.datapath import Datapath
from meshloom.mapping.rdu.cells.instances import Handshakes, Instance
from meshloom.mapping.rdu.cells.plan import Plan, own_accesses
from meshloom.mapping.rdu.cells.storage import ArrayStorage
from meshloom.mapping.rdu.homes import Homes, MemoryEnd, stretch_of

LOAD, COMPUTE, STORE = range(3)
"""The levels of the metapipeline."""
OVERLAP = 1.6
"""The most times over that instances' stretches may cover a home. More, and they would wait for each other's units."""


def attach_direct(storage: ArrayStorage, path: Datapath, builder: PhaseBuilder) -> None:
    if (name := storage.array.name) in builder.buffers:
        message = f"{name} cannot be in SRAM: what one tile needs of it does not fit a buffer"
        raise Refused(message, [f"Option(--tier {name}=sram)"])
    for access in own_accesses(storage):
        path.attach([access], View(storage.array.name), (path.unit(f"{storage.array.name}.ag{len(path.units)}", "ag"),))


def share_home(streams: list["Stream"]) -> None:
    """Gives each instance's stream its own units of an array's home."""
    first, stretches = streams[0], [stream.stretch for stream in streams]
    tensor = first.plan.problem.tensors[first.array.name]
    if sum(map(len, stretches)) > OVERLAP * len(range(stretches[0].start, stretches[-1].stop)):
        raise Refused(f"{len(streams)} instances would each need most of {tensor.name}'s memory units")
    if (first.storage.fills_copies and first.storage.copies) or first.storage.fills_drain:
        first.homes.spread(tensor, False, stretches)
    if first.storage.drains:
        first.homes.spread(tensor, True, stretches)


class Stream:
    """One storage for some instances. Several share a stream only where they read the same words once."""

    def __init__(self, plan: Plan, homes: Homes, storage: ArrayStorage, name: str, instances: list[Instance]) -> None:
        assert storage.box is not None
        self.plan, self.builder, self.storage, self.name, self.instances = plan, homes.phase, storage, name, instances
        self.homes = homes
        self.array, self.box, self.tiles = storage.array, storage.box, instances[0].tiles
        self.counts = self.tiles.counts if storage.per_tile else []
        self.slot = self.tiles.slot if storage.per_tile else Affine()
        self.shape = tuple(axis.size - storage.halo * (at == 0) for at, axis in enumerate(self.box))
        self.halo_slots = ceil(storage.halo / self.shape[0]) if storage.halo else 0
        target = plan.problem.target
        self.lanes = min(plan.problem.options.lanes or target.pcu.lanes * 32, target.move_lanes(self.array.precision))

    @property
    def stretch(self) -> range:
        """The addresses of the array that its tiles lie in."""
        lasts = {tiling.counter(level): count - 1 for level, count in enumerate(self.tiles.counts)}
        indexes = []
        for origin, axis in zip(self._origin(), self.box, strict=True):
            moves = [step * lasts[counter] for counter, step in origin.terms]
            low, high = (origin.const + sum(side(0, each) for each in moves) for side in (min, max))
            indexes.append(range(low, high + axis.size))
        return stretch_of(dense(self.array.name, self.array.shape), prod(self.array.shape), indexes)

    def build(self) -> None:
        storage, filled, drained = self.storage, [], []
        for instance in self.instances:
            for number, loads in enumerate(storage.copies):
                buffer = self._buffer(instance, f"copy{number}")
                self._attach(instance, [*loads, *storage.stores] if storage.coherent else loads, buffer)
                if storage.fills_copies:
                    filled.append((instance, buffer))
            if storage.drains:
                drained.append(self._buffer(instance, "out"))
                self._attach(instance, storage.stores, drained[0])
                if storage.fills_drain:
                    filled.append((instance, drained[0]))
        for instance, buffer in filled if storage.per_tile else ():
            instance.path.refilled.add(buffer.units[0])
        storer, end = self._stage("store", STORE) if drained else (None, MemoryEnd((-1,)))
        storing = Handshakes()
        if filled:
            also = {storer: end.units[-1]} if storer is not None and storage.fills_drain else {}
            channel = self._load(filled, also)
            if also:
                storing.add(channel, True, storage.per_tile)
        if storer is not None:
            self._store(drained[0], storer, end, storing)

    def _stage(self, verb: str, level: int) -> tuple[int, MemoryEnd]:
        """A stage that loads or stores, and the units through which it reaches the array."""
        builder = self.builder
        end = self.homes.end(self.plan.problem.tensors[self.array.name], f"{self.name}.{verb}", level == STORE)
        return builder.stage(f"{verb} {self.name}", builder.units[end.units[-1]].kind, level, end.units), end

    def _buffer(self, instance: Instance, role: str) -> Buffer:
        """Deep enough that the loads in flight cover the way from DRAM, through the cells and back, and with a slot for
        each stage from its writer to its last reader where there is room."""
        plan, size = self.plan, prod(self.shape)
        dram = plan.problem.target.drams.get(plan.problem.tensors[self.array.name].tier, plan.problem.target.dram)
        journey = (
            dram.read_latency
            + dram.write_latency
            + 2 * plan.problem.target.pcu.stages * (len(plan.partition.groups) + 4)
        )
        depth = min(2 + ceil(journey * self.lanes / size), prod(self.counts)) + self.halo_slots
        depth = max(depth, (STORE if self.storage.fills_drain else COMPUTE) - LOAD + 1)
        depth = max(min(depth, plan.rules.slots(self.array, size)), 1 + self.storage.per_tile)
        names = (
            f"{self.name}.{role}" + (f".{link}" if link else "") for link in range(plan.rules.units(self.array, size))
        )
        chain = tuple(instance.path.unit(name, "pmu") for name in names)
        return self.builder.buffer(
            Buffer(self.builder.units[chain[0]].name, self.array.precision, self.shape, depth, chain)
        )

    def _attach(self, instance: Instance, accesses: list[dependence.NestAccess], buffer: Buffer) -> None:
        """A line buffer's first slots hold just the halo, at their end."""
        lead = -self.storage.halo % self.shape[0] if self.storage.halo else 0
        skew = best_skew(accesses, self.plan.partition, self.array.precision)
        view = View(self.array.name, buffer.name, self._origin(-lead), self.slot, 1 + self.halo_slots, skew)
        instance.path.attach(accesses, view, buffer.units)

    def _origin(self, rows: int = 0) -> tuple[Affine, ...]:
        return tuple(axis.origin(self.tiles.chunks, rows * (at == 0)) for at, axis in enumerate(self.box))

    def _window(self, suffix: str, layout: Layout) -> str:
        self.builder.windows[f"{self.array.name}.{suffix}"] = layout
        return f"{self.array.name}.{suffix}"

    def _load(self, filled: list[tuple[Instance, Buffer]], also: dict[int, int]) -> int:
        builder, halo, per_tile = self.builder, self.storage.halo, self.storage.per_tile
        stage, end = self._stage("load", LOAD)
        source = end.units[-1]
        sinks = {instance.stage: buffer.units[0] for instance, buffer in reversed(filled)} | also
        names = [buffer.name for _, buffer in filled]
        channel = builder.channel(f"{self.name}.loaded", stage, list(sinks), names, source, list(sinks.values()))
        net = builder.net(f"{self.name}.fill", source, [unit for _, buffer in filled for unit in buffer.units])
        pins = [pin for pin in net.leaves if any(pin.unit == buffer.units[0] for _, buffer in filled)]
        window = self._window("in", dense(self.array.name, self.array.shape))

        def move(origin: tuple[Affine, ...], extent: tuple[int, ...], slot: Affine) -> Move:
            corner = tuple(Affine(whole - part) for whole, part in zip(self.shape, extent, strict=True))
            writes = (Access(Box(name, corner, extent, slot), pin) for name, pin in zip(names, pins, strict=True))
            return Move((end.access(Box(window, origin, extent), net.root),), tuple(writes), self.lanes)

        loading = Handshakes()
        loading.add(channel, False, per_tile)
        for instance in self.instances:
            instance.handshakes.add(channel, True, per_tile)
        for number in range(self.halo_slots):
            stop = halo - (self.halo_slots - 1 - number) * self.shape[0]
            rows = min(stop, self.shape[0])
            start = tuple(Affine(origin.const) for origin in self._origin(stop - rows))
            loading.first += [
                Wait(channel, "credit"),
                move(start, (rows, *self.shape[1:]), Affine(number)),
                Signal(channel, "token"),
            ]
            self.instances[0].handshakes.add(channel, True, False)
        slot = Affine(self.halo_slots, self.slot.terms)
        builder.program(stage, loading.program(move(self._origin(halo), self.shape, slot), self.counts))
        return channel

    def _store(self, buffer: Buffer, stage: int, end: MemoryEnd, storing: Handshakes) -> None:
        """The window ends where the stores do, so a ragged tile leaves the rest of the array alone."""
        builder, (instance,), written = self.builder, self.instances, self.storage.window
        channel = builder.channel(
            f"{self.name}.computed", instance.stage, [stage], [buffer.name], buffer.units[0], end.units[-1:]
        )
        instance.handshakes.add(channel, False, self.storage.per_tile)
        storing.add(channel, True, self.storage.per_tile)
        strides = row_major(self.array.shape)
        layout = strided(self.array.name, tuple(axis.size for axis in written), strides)
        offset = sum(axis.low * stride for axis, stride in zip(written, strides, strict=True))
        window = self._window("out", Layout(layout.tensor, layout.axes, offset))
        origin = tuple(axis.origin(self.tiles.chunks, -edge.low) for axis, edge in zip(self.box, written, strict=True))
        net = builder.net(f"{self.name}.drain", buffer.units[-1], end.units)
        read = Access(Box(buffer.name, (Affine(),) * len(origin), self.shape, self.slot), net.root)
        move = Move((read,), (end.access(Box(window, origin, self.shape), net.leaves[-1]),), self.lanes)
        builder.program(stage, storing.program(move, self.counts))
