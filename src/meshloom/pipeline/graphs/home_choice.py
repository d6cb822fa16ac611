"""Rooflines choose the homes that are worth trying, with their units, and the joins that could beat them."""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from itertools import count
from math import ceil, sqrt
from typing import NamedTuple

from meshloom.cost.group_roofline import GroupRoofline
from meshloom.cost.matmul.homes import share_evenly
from meshloom.cost.objective import TRAFFIC_WEIGHT
from meshloom.ir.graph import Call, Graph
from meshloom.ir.tensor import Tensor
from meshloom.mapping.rdu.home_sites import WIDE
from meshloom.target.rdu import Rdu

SRAM_SHARE = 0.5
"""The most of the chip's memory units that hold activations at one time."""
STREAM_SHARE = 1 / 16
"""The most of them that a tensor takes just to have more streams; twice that if several can leave each."""
RENT = 0.05
"""A share of the memory units costs the calls that go without it at least so much of that share of their time."""
IDLE_RENT = 0.2
"""The same for a wide home in the calls that do not use it, since its units lie where they want their buffers."""
FEW_UNITS, SPARE_ROOM = 128, 1 / 32
"""With so few memory units, those of an idle home keep that share free, and take other calls' buffers too."""
HOPE = 2
"""A roofline counts the traffic that a home spares so many times over, since it sees none of its stalls."""
HOME_GAIN = 0.002
"""The share of its calls' cost that a home must promise to save, to be worth their schedules."""
JOIN_GAIN = 1.03
"""What joining groups must promise, over keeping their tensors in homes, to be worth a design."""
SURE_STREAMS = 4
"""Those homes are taken to have so many streams if each needs a unit to itself, since more may not route."""


class Home(NamedTuple):
    """A tensor in so many memory `units` during the calls of `span`. `operands` has its name in each that uses it,
    and `spared` is the DRAM's cycles for it in all of those. If it `occupies` so many bytes of each unit, the products
    in between may use the rest."""

    tensor: str
    operands: dict[int, str]
    span: range
    units: int
    sites: tuple[int, ...] = ()
    occupies: int = 0
    spared: float = 0


def joining_may_pay(together: Graph, apart: Sequence[Graph], target: Rdu) -> bool:
    """Whether the roofline of groups in one phase beats theirs one after another, with their activations in homes."""

    def best(group: Graph) -> float:
        room, kept = SRAM_SHARE * target.sram_bytes, list[str]()
        for tensor in sorted(group.tensors, key=lambda each: each.size):
            if tensor.role != "temporary" and not tensor.weight and tensor.bytes <= room:
                room, kept = room - tensor.bytes, [*kept, tensor.name]
        streams = most_streams(target) if target.has_ported_memories else min(SURE_STREAMS, most_streams(target))
        return min(map(GroupRoofline(group, target).cycles, ({}, dict.fromkeys(kept, streams))))

    handed = sum(tensor.bytes for tensor in apart[0].tensors if tensor.goes_out)
    if sum(bool(each.combiner) for each in together.operations) < 2 and handed <= SRAM_SHARE * target.sram_bytes:
        return False  # element-wise work before a lone product is not worth the product's better schedules
    alone = sum(map(best, apart)) + (len(apart) - 1) * target.reconfigure_cycles
    roofline = GroupRoofline(together, target)
    if not target.has_ported_memories:
        return JOIN_GAIN * roofline.cycles() <= alone
    factors = {name for each in together.operations if each.is_contraction for name in each.sources}
    waits = any(tensor.weight and tensor.name in factors for tensor in together.tensors)  # until those are loaded
    return JOIN_GAIN * (roofline.cycles() + roofline.weights if waits else best(together)) <= alone


def hands_over_well(together: Graph, target: Rdu) -> bool:
    """Whether a pipeline would gain nothing by its streams: it only multiplies, and what its products hand on fits
    homes that are wide enough to keep all the compute units busy."""
    products = [each for each in together.operations if each.combiner]
    handed = sum(together.tensors_by_name[each.result.tensor].bytes for each in products[:-1])
    fits = handed <= SRAM_SHARE / 2 * target.sram_bytes and most_streams(target) >= WIDE
    return fits and all(each.is_contraction for each in products)


def most_streams(target: Rdu) -> int:
    return 1 << max(0, int(STREAM_SHARE * target.pmus).bit_length() - 1 + target.has_ported_memories)


class HomeChooser:
    """The calls have `shares` of the units, in their `phases`. Homes may take `room` memory units at a time."""

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        groups: Sequence[Call],
        rooflines: Sequence[GroupRoofline | None],
        shares: Sequence[float],
        phases: Sequence[range],
        room: int,
        target: Rdu,
    ) -> None:
        self.tensors, self.groups, self.shares, self.room, self.target = tensors, groups, shares, room, target
        self.rooflines = {number: each for number, each in enumerate(rooflines) if each}
        self.parts = {at: len({id(groups[each].callee) for each in calls}) for calls in phases for at in calls}
        """How many lie side by side with each call."""
        self._taken, self._on_chip = [0] * len(groups), defaultdict[int, dict[str, int]](dict)

    def promising(self, candidates: Sequence[Home]) -> Iterator[Home]:
        """Those that fit, first those that are used most often for the time that they stay, and last those that take
        over half of the room. One is passed over if its calls are hardly better in time and traffic together."""
        target, activations = self.target, {home.tensor for home in candidates}
        for home in sorted(candidates, key=lambda x: (2 * x.units > self.room, -len(x.operands) / len(x.span))):
            size, users = self.tensors[home.tensor].bytes, self._users(home)
            lends = target.pmus <= FEW_UNITS and len(home.span) > len(home.operands)
            needed = (sum(roofline.least_units[each] for each in own) for _, roofline, own in users)
            least = max(home.units, target.pmus_for(size / (1 - SPARE_ROOM)) * lends, *needed)
            spare = self.room - max(self._taken[home.span.start : home.span.stop])
            wanted = self._streams(home, activations, spare)
            units = next(units for units in count(least) if share_evenly(wanted, units))
            if (units := units if units <= spare else least) > spare:
                continue
            streams = min(units, wanted)
            before, after = (self._cycles(home, also) for also in ({}, {home.tensor: streams}))
            spared = sum(roofline.dram_cycles[each] for _, roofline, own in users for each in own)
            idle = self._least(at for at in home.span if at not in home.operands)
            crowding = IDLE_RENT * idle * units / target.pmus * (units >= WIDE)
            if before - after + HOPE * TRAFFIC_WEIGHT * spared - crowding >= HOME_GAIN * before:
                for number in home.span:
                    self._taken[number] += units
                    self._on_chip[number][home.tensor] = streams
                yield home._replace(units=units, spared=spared, occupies=ceil(size / units) * lends)

    def _streams(self, home: Home, activations: Container[str], spare: int) -> int:
        """Those that its calls want, if they are worth their rent."""
        target, tensor, users = self.target, self.tensors[home.tensor], self._users(home)
        most = most_streams(target)
        if any(self.parts.get(at, 1) > 2 for at in home.operands):
            most = ceil(most / 2)
        wishes = [
            ceil(roofline.streams(self._operands(at, activations), own) * sqrt(self.shares[at]))
            for at, roofline, own in users
        ]
        wanted = min(2 ** (max([1, *wishes]) - 1).bit_length(), most)
        vectors = tensor.size / target.bank_words(tensor.precision) * sum(each > 1 for each in wishes)
        rent = RENT / target.pmus * self._least(home.span)
        while wanted > home.units and vectors / wanted < rent * (wanted - max(home.units, wanted // 2)):
            wanted //= 2
        while target.has_ported_memories and wanted > max(1, spare):
            wanted //= 2
        rows = next((roofline.rows for _, roofline, _ in users if roofline.rows > 1), 0)
        return _aligned(wanted, rows) if rows and target.has_ported_memories else wanted

    def _users(self, home: Home) -> list[tuple[int, GroupRoofline, list[str]]]:
        """Each call that uses it and has a roofline, with its names for it."""
        numbers = (at for at in home.operands if at in self.rooflines)
        return [(at, self.rooflines[at], self._operands(at, {home.tensor})) for at in numbers]

    def _operands(self, number: int, names: Container[str]) -> list[str]:
        return [operand for operand, name in self.groups[number].bindings.items() if name in names]

    def _least(self, numbers: Iterable[int]) -> float:
        return sum(self.rooflines[at].least for at in numbers if at in self.rooflines)

    def _cycles(self, home: Home, also: Mapping[str, int]) -> float:
        """Of its calls, with the homes so far and those `also`."""
        total = 0.0
        for at, roofline, _ in self._users(home):
            streams, bound = {**self._on_chip[at], **also}, self.groups[at].bindings
            total += roofline.cycles({operand: streams[name] for operand, name in bound.items() if name in streams})
        return total


def _aligned(units: int, rows: int) -> int:
    """Somewhat fewer units, so that each has whole rows, and if it can be, a power of two of them as multipliers do."""
    each = 2 ** (ceil(rows / units) - 1).bit_length()
    whole = [count for count in range(units, units // 3, -1) if rows % count == 0]
    return whole[0] if rows % each and whole else ceil(rows / each)
