"""Maps a model's layers in turn, each with its first blocks of weights loaded by the layer before it."""

from collections import defaultdict
from collections.abc import Sequence
from math import log2
from typing import NamedTuple

from msgspec.structs import replace

from meshloom.cost.tensix.group_report import estimate_group, spare_time
from meshloom.design.design import Design
from meshloom.design.seal import sealed
from meshloom.design.tensix_arena import Arena, preloaded_bytes
from meshloom.design.tensix_storage import stored_bytes
from meshloom.errors import MeshloomError
from meshloom.ir.graph import Call, Graph
from meshloom.ir.precision import Precision
from meshloom.mapping.tensix.groups import map_after
from meshloom.mapping.tensix.groups.couriers import Courier, FirstBlock, with_preloads
from meshloom.pipeline.graphs.parts import MappedPart, PartMapper, PartRequest
from meshloom.pipeline.request import checked
from meshloom.target.tensix import Tensix, tile_bytes

OFFER_BITS = 4
"""Time is offered to so many significant bits, so that equal layers get equal offers."""


def preloading(graph: Graph, requests: Sequence[PartRequest], mapper: PartMapper, target: Tensix) -> list[MappedPart]:
    """A part for each call, or none if one fails, which is then for the `mapper` to deal with."""
    mapper.prepare(request for request in requests if not _arena_bytes(request.call))
    chain = _LayerChain(graph, target)
    try:
        for request in requests:
            if _arena_bytes(request.call):
                chain.add(request)
            else:
                chain.parts.append(mapper.required(request))
    except MeshloomError:
        return []
    firsts = dict[str, MappedPart]()  # different offers often lead to the same design
    return [firsts.setdefault(part.design.seal, part) for part in chain.parts]


class _User(NamedTuple):
    """A layer's `part`, the `blocks` that its courier must load, and the bytes of room with which it would do."""

    part: MappedPart
    blocks: list[FirstBlock]
    rooms: range


class _LayerChain:
    """The `parts` so far. They leave the arena a sixth of L1 more than its tensors take, but two thirds at most."""

    def __init__(self, graph: Graph, target: Tensix) -> None:
        self.target, self.calls, self.tensors, self.arena = target, graph.calls, graph.tensors_by_name, Arena(graph)
        self.parts: list[MappedPart] = []
        sixth = target.core.l1_bytes // 6 // (page := tile_bytes(Precision.Bf16)) * page
        self.end = min(max(map(_arena_bytes, self.calls), default=0) + sixth, 4 * sixth)
        self._users: dict[tuple[bytes, Courier | None], list[_User]] = defaultdict(list)
        self._couriers: dict[tuple[int, int], MappedPart] = {}

    def add(self, request: PartRequest) -> None:
        user, blocks, _ = self._mapped(request, self._offer(request.call))
        if blocks:
            before = self.parts[-1].design
            if (pair := (id(before), id(user))) not in self._couriers:
                phase = with_preloads(before.phases[0], blocks, self.target)
                self._couriers[pair] = _part(replace(before, phases=(phase,)))
            self.parts[-1] = self._couriers[pair]
            self.arena.place(len(self.parts), user.design)
        self.parts.append(user)

    def _mapped(self, request: PartRequest, offer: Courier | None) -> _User:
        """An equal layer's design serves if it had the same time, and about as much room."""
        room, earlier = offer.room if offer else 0, self._users[request.key, offer and offer._replace(room=0)]
        if found := next((each for each in earlier if room in each.rooms), None):
            return found
        group = checked(request.call.callee, self.target, request.options)
        assert isinstance(group, Graph)
        design, blocks = map_after(offer, group, self.target, request.options, self.end)
        earlier.append(_User(_part(design), blocks, range(sum(preloaded_bytes(design).values()), 2 * room + 1)))
        return earlier[-1]

    def _offer(self, call: Call) -> Courier | None:
        """More room or time than all the weights could use would only make equal layers differ."""
        at, weights = len(self.parts), {own for own, name in call.reads.items() if self.tensors[name].role == "input"}
        if not (at and weights and _arena_bytes(self.calls[at - 1])):
            return None
        before, size = self.parts[-1].design, sum(stored_bytes(self.tensors[call.reads[own]]) for own in weights)
        spare, sites = spare_time(before), frozenset(unit.site for unit in before.phases[0].units)
        longest = 4 * size / self.target.noc.bytes_per_cycle + 2 * len(weights) * self.target.dram.latency
        writer, reader = (_coarse(min(each, longest)) for each in spare.cycles)
        room = min(self.arena.room(at, self.end), 2 * size)
        return Courier(spare._replace(cycles=(writer, reader)), sites, frozenset(weights), room)


def _coarse(amount: float) -> int:
    step = 2 ** max(0, int(log2(max(amount, 1))) + 1 - OFFER_BITS)
    return int(amount // step * step)


def _arena_bytes(call: Call) -> int:
    """0 unless it is a group with a tensor there."""
    return max((each.arena for each in call.callee.tensors), default=0) if isinstance(call.callee, Graph) else 0


def _part(design: Design) -> MappedPart:
    return MappedPart(sealed(design), estimate_group(design))
