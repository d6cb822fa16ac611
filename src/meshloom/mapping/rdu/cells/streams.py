"""Gathers the boxes of a plan's storages into streams, and gives those their stages, nets and channels."""

from collections import defaultdict
from collections.abc import Iterator

from meshloom.design.cells import View
from meshloom.design.program import Signal, Wait
from meshloom.errors import Refused
from meshloom.mapping.builder import PhaseBuilder
from meshloom.mapping.rdu.cells.boxes import LOAD, STORE, SharedBox, Taker
from meshloom.mapping.rdu.cells.datapath import Datapath
from meshloom.mapping.rdu.cells.home_ends import places_of, read_ends
from meshloom.mapping.rdu.cells.instances import Handshakes, Instance
from meshloom.mapping.rdu.cells.plan import Plan
from meshloom.mapping.rdu.cells.storage import ArrayStorage, own_accesses
from meshloom.mapping.rdu.homes import Homes, MemoryEnd

OVERLAP = 1.6
"""The most times over that a kernel's instances may cover a home. More, and they would wait for each other's units."""
NEIGHBOURS, SPARE_BYTES = 14, 12 * 1024
"""A broadcast is repeated for each so many instances, while all its copies are under so many bytes."""
HomeEnds = dict[tuple[SharedBox, bool], MemoryEnd]
"""By a box, and whether it is stored."""


def attach_direct(storage: ArrayStorage, path: Datapath, builder: PhaseBuilder) -> None:
    if (name := storage.array.name) in builder.buffers:
        message = f"{name} cannot be in SRAM: what one tile needs of it does not fit a buffer"
        raise Refused(message, [f"Option(--tier {name}=sram)"])
    for access in own_accesses(storage):
        path.attach([access], View(storage.array.name), (path.unit(f"{storage.array.name}.ag{len(path.units)}", "ag"),))


def connect_storages(plan: Plan, homes: Homes, instances: list[Instance]) -> None:
    boxes = {id(storage): list[SharedBox]() for storage in plan.storages}
    for takers in _sharers(plan, instances):
        boxes[id(takers[0].storage)].append(SharedBox(plan, homes.phase, takers))
    streams = _streams([box for own in boxes.values() for box in own])
    ends = _share_homes(plan, homes, list(streams))
    for storage in plan.storages:
        for instance in instances if storage.box is None else ():
            attach_direct(storage, instance.path, homes.phase)
        for box in (box for box in boxes[id(storage)] if box in streams):
            Stream(homes, streams[box], ends).build()


def _broadcasts(plan: Plan) -> int:
    """How many streams bring each small operand of a layer between homes. Each reaches its own neighbourhood, sooner
    than one would cross the mesh."""
    fetched = [each for each in plan.storages if plan.rules.tiers[each.array.name] != "sram"]
    if not plan.choice.pools or any(each.stores for each in fetched):
        return 1
    size, streams = sum(each.array.bytes for each in fetched), 1 + sum(not each.pools for each in fetched)
    most = min(
        plan.choice.par // NEIGHBOURS, SPARE_BYTES // max(size, 1), plan.problem.target.ag.count // (4 * streams)
    )
    return max(1, most)


def _sharers(plan: Plan, instances: list[Instance]) -> Iterator[list[Taker]]:
    """Instances share a box that no tile moves. In a fused group they share any that they read alike."""
    found, groups = defaultdict[object, list[Taker]](list), _broadcasts(plan)
    for number, storage in enumerate(plan.storages):
        name = storage.array.name
        name += f".{number}" if sum(other.array is storage.array for other in plan.storages) > 1 else ""
        for at, instance in enumerate(instances if storage.box is not None else ()):
            group = at * groups // len(instances) if plan.rules.tiers[storage.array.name] != "sram" else 0
            taker = Taker(storage, instance, f"{name}[{at}]" if storage.per_tile and len(instances) > 1 else name)
            if storage.per_tile and plan.rules.is_fused and not storage.stores and not storage.halo:
                found[
                    group, storage.array.name, bool(storage.pools), taker.source(), taker.shape, *taker.counts
                ].append(taker)
            else:
                found[number, at if storage.per_tile else group].append(taker)
    return iter(found.values())


def _streams(boxes: list[SharedBox]) -> dict[SharedBox, list[list[SharedBox]]]:
    """By its first box, those of each channel of a stream. Pooled boxes have one channel. That shares the address
    generator of a tile's load, if the same instances take both."""

    def takers(box: SharedBox) -> tuple[object, ...]:
        return box.tensor.tier, box.storage.drains, *box.instances

    pools, streams = defaultdict[object, list[SharedBox]](list), {x: [[x]] for x in boxes if not x.storage.pools}
    for box in (box for box in boxes if box.storage.pools):
        pools[takers(box)].append(box)
    hosts = {takers(box): box for box in streams if not box.storage.stores}
    for key, pool in pools.items():
        if key in hosts:
            streams[hosts[key]].insert(0, pool)
        else:
            streams[pool[0]] = [pool]
    order = {box: at for at, box in enumerate(boxes)}
    return dict(sorted(streams.items(), key=lambda each: order[each[0]]))


def _share_homes(plan: Plan, homes: Homes, boxes: list[SharedBox]) -> HomeEnds:
    """Gives each stream of a home the units that it needs. Those of a sketched plan take turns wherever they meet."""
    found: HomeEnds = {}
    for tensor in (each for each in plan.problem.tensors.values() if each.tier == "sram"):
        for writing in (False, True):
            own = [box for box in boxes if box.tensor is tensor and (box.storage.drains if writing else box.is_loaded)]
            stretches, units = [box.stretch for box in own], len(homes.buffer(tensor).units)
            if plan.choice.pools:
                ends = (
                    [None] * len(own)
                    if writing
                    else read_ends(stretches, units, tensor.size, homes.target.pmu.vector_out)
                )
                for box, stretch, end in zip(own, stretches, ends, strict=True):
                    found[box, writing] = homes.through(tensor, places_of(stretch, units, tensor.size), end)
            elif len(own) > 1:
                if sum(map(len, stretches)) > OVERLAP * (max(x.stop for x in stretches) - stretches[0].start):
                    raise Refused(f"{len(own)} instances would each need most of {tensor.name}'s memory units")
                homes.spread(tensor, writing, stretches)
    return found


class Stream:
    """A stage that loads boxes in turn over one net, or one that stores them; or both, for one box. Each of `channels`
    is boxes that are handed over together."""

    def __init__(self, homes: Homes, channels: list[list[SharedBox]], ends: HomeEnds) -> None:
        self.homes, self.builder, self.channels, self.ends = homes, homes.phase, channels, ends
        self.boxes = [box for own in channels for box in own]
        self.last = self.boxes[-1]

    def build(self) -> None:
        for box in self.boxes:
            box.allocate()
        storer, end = self._stage("store", STORE) if self.last.drained else (None, MemoryEnd((-1,)))
        storing = Handshakes()
        if self.last.filled:
            also = {storer: end.units[-1]} if storer is not None and self.last.storage.fills_drain else {}
            channel = self._load(also)
            if also:
                storing.add(channel, True, self.last.storage.depth)
        if storer is not None:
            self._store(storer, end, storing)

    def _stage(self, verb: str, level: int) -> tuple[int, MemoryEnd]:
        """A stage that loads or stores, and the units through which it reaches the array."""
        builder, name = self.builder, self.last.first.name
        writing = level == STORE
        end = self.ends.get((self.last, writing)) or self.homes.end(self.last.tensor, f"{name}.{verb}", writing)
        return builder.stage(f"{verb} {name}", builder.units[end.units[-1]].kind, level, end.units), end

    def _load(self, also: dict[int, int]) -> int:
        builder, loading, numbers = self.builder, Handshakes(), []
        stage, end = self._stage("load", LOAD)
        source = end.units[-1]
        for boxes in self.channels:
            filled = [each for box in boxes for each in box.filled]
            sinks = {instance.stage: buffer.units[0] for instance, buffer in reversed(filled)} | also
            name, buffers = f"{boxes[-1].first.name}.loaded", [buffer.name for _, buffer in filled]
            numbers.append(builder.channel(name, stage, list(sinks), buffers, source, list(sinks.values())))
        units = dict.fromkeys(unit for box in self.boxes for _, buffer in box.filled for unit in buffer.units)
        net = builder.net(f"{self.last.first.name}.fill", source, units)
        pins = {pin.unit: pin for pin in net.leaves}
        for channel, boxes in zip(numbers, self.channels, strict=True):
            moves, depth = [move for box in boxes for move in box.fills(end, net.root, pins)], boxes[0].storage.depth
            for instance in boxes[0].instances:
                instance.handshakes.add(channel, True, depth)
            for _ in range(boxes[0].halo_slots):
                loading.before[0] += [Wait(channel, "credit"), moves.pop(0), Signal(channel, "token")]
                boxes[0].instances[0].handshakes.add(channel, True, 0)
            loading.before[depth] += [Wait(channel, "credit"), *moves, Signal(channel, "token")]
        builder.program(stage, loading.program([], max((box.first.counts for box in self.boxes), key=len)))
        return numbers[-1]

    def _store(self, stage: int, end: MemoryEnd, storing: Handshakes) -> None:
        builder, (instance,), (storage, _, name) = self.builder, self.last.instances, self.last.first
        buffers = [box.drained for box in self.boxes if box.drained]
        names, units = [buffer.name for buffer in buffers], buffers[0].units
        channel = builder.channel(f"{name}.computed", instance.stage, [stage], names, units[0], end.units[-1:])
        instance.handshakes.add(channel, False, storage.depth)
        storing.add(channel, True, storage.depth)
        net = builder.net(f"{name}.drain", units[-1], end.units)
        moves = [box.drain(end, net.root, net.leaves[-1]) for box in self.boxes]
        builder.program(stage, storing.program([*moves], self.last.first.counts))
