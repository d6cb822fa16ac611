"""Loads the weights of a product that waits for the DRAM during earlier calls that leave it idle.

They go straight into the product's feed buffers, which lie in the spare room of memory units that the calls in between
use for other things. Those calls keep their designs, and a courier only gains streams on wires that it left free. The
product is mapped again, with its feeds on the units that have room for longest, unless all have.
"""

from collections import Counter
from collections.abc import Container, Sequence
from math import ceil, log2

import numpy as np
from msgspec.structs import replace

from meshloom.cost.graph_bound import lower_bound
from meshloom.design.gemm_schedule import GemmSchedule
from meshloom.design.preload import Preload
from meshloom.design.preloading import preloaded_buffers
from meshloom.design.seal import sealed
from meshloom.ir.formats import Array
from meshloom.ir.graph import Call, Graph
from meshloom.ir.workload import FeedRoom
from meshloom.mapping.rdu.matmul.build import with_preloaded_blocks
from meshloom.mapping.rdu.preloads import site_bytes
from meshloom.pipeline import families
from meshloom.pipeline.graphs.couriers import Courier, dealt
from meshloom.pipeline.graphs.parts import MappedPart, PartMapper, PartRequest
from meshloom.pipeline.graphs.tiers import lifetimes
from meshloom.target.rdu import Rdu

WORTH_SHARE, WORTH_CONFIGURATIONS = 0.012, 1
"""What a product must promise, to be mapped again: a share of the network's time, and so many configurations."""
PLANNED = 0.75
"""The share of that to count on, since not every courier has a way to every memory unit."""
ONE_SITE = 0.25
"""The share that one memory unit can count on, of what the couriers that reach it can bring, if a track has more."""
SLOWEST_GRID = 1.3
"""A product that waits for nothing takes about so many times as long as its multiply-adds on all compute units."""
PLANNED_SURPLUS = 1.3
"""No more is loaded than so many times what would just keep the product from waiting."""
SURPLUS = 2
"""Couriers are looked for until they can bring so many times what is wanted."""
MOST_FEEDS = 0.6
"""Of the memory units."""
ROOMY, MANY = 32, 6
"""The placer may put feeds anywhere if nearly every memory unit has so many times its share of the room, and there are
so many couriers that some will reach it."""
SIZES = 32
"""The steps in which a memory unit's room is tried."""


class Preloader:
    """`parts` and `preloads` are its answer. The calls of `fixed`, as in a shared phase, are left as they are."""

    def __init__(
        self, graph: Graph, groups: Sequence[Call], parts: Sequence[MappedPart], fixed: Container[int], target: Rdu
    ) -> None:
        self.graph, self.groups, self.parts, self.fixed, self.target = graph, groups, list(parts), fixed, target
        self.preloads: list[Preload] = []
        self._couriers: dict[int, Courier] = {}
        self._shorter: dict[tuple[int, int], MappedPart] = {}
        self._waiting: set[int] = set()
        """The calls that may yet get a new design."""

    def run(self, requests: Sequence[PartRequest], mapper: PartMapper) -> None:
        """Those that promise most come first, so that few products use up what the couriers can bring. Equal calls are
        likely to share their new design, so each need promise less."""
        total, equals = sum(part.estimate.modeled_cycles for part in self.parts), Counter(map(id, self.parts))
        least = WORTH_CONFIGURATIONS * self.target.reconfigure_cycles
        worths = [max(WORTH_SHARE * total / equals[id(part)], least) for part in self.parts]
        promises = {user: gain for user, worth in enumerate(worths) if (gain := self._promise(user)) >= worth}
        most, self._waiting = max(promises.values(), default=0), set(promises)
        for user in sorted(promises, key=lambda user: int(log2(most / promises[user]))):
            if user in self._waiting:
                self._try(user, requests[user], mapper, promises[user], worths[user])
                self._waiting.discard(user)

    def _try(self, user: int, request: PartRequest, mapper: PartMapper, promise: float, worth: float) -> None:
        target, (taken, homes) = self.target, self._taken(user)
        rooms = np.minimum.accumulate(target.pmu.bytes - taken[user::-1])[::-1]
        room = self._feed_room(user, rooms, homes, PLANNED_SURPLUS * promise * target.read_rate)
        if max((count * size for count, size in enumerate(room.sizes, 1)), default=0) < worth * target.read_rate:
            return
        request = request._replace(options=replace(request.options, feed_room=room, tentative=True))
        enough = self.parts[user].estimate.modeled_cycles - worth / 2
        if mapper.hoped_cycles(request) < enough and mapper.cost([request]) < enough:
            part = mapper.required(request)
            if all(size + taken[user, site] <= target.pmu.bytes for site, size in site_bytes(part.design).items()):
                self._preload(user, part, rooms, enough)

    def _promise(self, user: int) -> float:
        """The cycles that a call could gain, if it is a product by weights in DRAM."""
        (design, estimate), call, group = self.parts[user], self.graph.calls[user], self.groups[user].callee
        if user in self.fixed or len(design.phases) != 1 or not isinstance(group, Graph):
            return 0
        (phase,) = design.phases
        if not isinstance(phase.schedule, GemmSchedule) or len(phase.regions) > 2 or phase.windows["B"].shape[0] > 1:
            return 0
        name = phase.windows["B"].tensor
        weights, tier = self.graph.tensors_by_name[call.reads[name]], design.tensors_by_name[name].tier
        if not weights.weight or weights.role != "input" or tier != self.target.dram.tier:
            return 0
        computing = SLOWEST_GRID * lower_bound(group, self.target, [tensor.name for tensor in group.tensors])
        waiting = estimate.dram_cycles - min(computing, estimate.compute_cycles)
        return min(waiting, weights.bytes / self.target.read_rate)

    def _courier(self, number: int) -> Courier | None:
        """None of a call that shares its configuration."""
        design, near = self.parts[number].design, self.parts[max(0, number - 1) : number + 2]
        if number in self.fixed or number in self._waiting or len(design.phases) != 1:
            return None
        if sum(part.design is design for part in near) > 1:
            return None
        if number not in self._couriers:
            self._couriers[number] = Courier(self.parts[number], self.target)
        return self._couriers[number]

    def _taken(self, user: int) -> tuple[Array, set[int]]:
        """The bytes on each site during each call, but for the user's own; and the sites of homes during that."""
        taken, lives = np.zeros((len(self.parts), len(self.target.graph.sites))), lifetimes(self.graph)
        tensors, homes = self.graph.tensors_by_name, dict[str, tuple[int, ...]]()
        for number, (call, (design, _)) in enumerate(zip(self.graph.calls, self.parts, strict=True)):
            homes |= {call.bindings[operand]: sites for operand, sites in design.options.sites.items()}
            if number < user:
                taken[number, list(site_bytes(design))] = list(site_bytes(design).values())
        for name, sites in homes.items():
            taken[lives[name].start : lives[name].stop, list(sites)] += tensors[name].bytes / len(sites)
        for each in self.preloads:
            to = preloaded_buffers(self.parts[each.user].design)[each.buffer]
            taken[each.courier : each.user, to.site] += (each.stop - each.first) * to.row_bytes
        return taken, {site for name, sites in homes.items() if user in lives[name] for site in sites}

    def _feed_room(self, user: int, rooms: Array, homes: Container[int], wanted: float) -> FeedRoom:
        """For up to the bytes `wanted`. `rooms` is what each site has free from each call on. Buffers fit if what
        has no room before any one call is no more than the couriers from there on can bring."""
        target, supply, reach = self.target, np.zeros(user + 1), np.zeros(rooms.shape)
        for number in reversed(range(user)):
            if supply.sum() < min(target.sram_bytes, SURPLUS * wanted) and (courier := self._courier(number)):
                supply[number] = courier.bytes
        free = [number for number, site in enumerate(target.graph.sites) if site.kind == "pmu" and number not in homes]
        brought = min(wanted, PLANNED * supply.sum())
        couriers = supply.nonzero()[0].tolist()
        if len(couriers) >= MANY and ROOMY * brought < np.quantile(rooms[couriers[0], free], 0.02) * target.pmus:
            feeds = range(1, target.ag.count + 1)
            return FeedRoom((-1,) * len(feeds), tuple(min(ceil(brought / n), target.pmu.bytes // 4) for n in feeds))
        for number in couriers:
            reach[number, self._couriers[number].wires.open_sites()] = 1
        streams = sum(self._couriers[at].wires.generators for at in couriers if MANY * supply[at] > supply.max())
        merit = supply @ (rooms * reach)
        inward = [-abs(site.x - target.mesh.cols / 2) for site in target.graph.sites]
        most_feeds = int(min(MOST_FEEDS * target.pmus, PLANNED * streams))
        sites = sorted(free, key=lambda site: (-merit[site], inward[site]))[:most_feeds]
        later, sizes = PLANNED * supply[::-1].cumsum()[::-1], np.zeros(len(sites), np.int64)
        for at in couriers:
            reach[at] *= min(ONE_SITE, 1 / len(self._couriers[at].starts))
        own = (supply[:, None] * reach[:, sites])[::-1].cumsum(axis=0)[::-1]
        for size in range(target.pmu.bytes // SIZES, target.pmu.bytes + 1, target.pmu.bytes // SIZES):
            waiting = np.maximum(0, size - np.vstack([np.zeros(len(sites)), rooms[:user, sites]]))
            alone = (waiting <= own).all(axis=0) & (rooms[user, sites] >= size)
            sizes[np.logical_and.accumulate(alone) & (waiting.cumsum(axis=1) <= later[:, None]).all(axis=0)] = size
        most = np.ceil(wanted / np.arange(1, len(sites) + 1)).astype(np.int64)
        return FeedRoom(tuple(sites), tuple(np.minimum(sizes, most).tolist()))

    def _preload(self, user: int, part: MappedPart, rooms: Array, enough: float) -> None:
        """Takes the part with as many of its blocks as couriers can load, if it then has few `enough` cycles. If that
        is not all, they have nothing left for the calls in between."""
        (phase,), buffers = part.design.phases, preloaded_buffers(part.design)
        planned = max(stage.preloaded for stage in phase.stages)
        least, most, found = 0, planned, None
        while least < most:
            blocks = (least + most + 1) // 2 if found or most < planned else planned
            couriers = {at: courier for at in range(user) if (courier := self._courier(at))}
            shorter = {name: to._replace(slots=blocks) for name, to in buffers.items()}
            if preloads := dealt(user, shorter, couriers, rooms, self.target):
                least, found = blocks, (preloads, couriers)
            else:
                most = blocks - 1
        if found and (part := self._shortened(part, least)).estimate.modeled_cycles < enough:
            self.parts[user] = part
            self.preloads += found[0]
            self._couriers |= found[1]
            self._waiting -= set(range(found[0][-1].courier, user)) if least < planned else set()

    def _shortened(self, part: MappedPart, blocks: int) -> MappedPart:
        if (key := (id(part), blocks)) not in self._shorter:
            design = sealed(replace(part.design, phases=(with_preloaded_blocks(part.design.phases[0], blocks),)))
            self._shorter[key] = MappedPart(design, families.estimate(design))
        return self._shorter[key]
