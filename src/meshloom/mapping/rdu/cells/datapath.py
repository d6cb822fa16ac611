"""One stage's cells on units of their own: who makes each value, and who reads it."""

from collections.abc import Iterator
from typing import NamedTuple

from meshloom.design.cells import Sequencer, View
from meshloom.mapping.builder import PhaseBuilder
from meshloom.mapping.lowering.dependence import NestAccess
from meshloom.mapping.lowering.nest import Item, NestLoop, NestValue
from meshloom.mapping.rdu.cells.partition import Partition
from meshloom.mapping.rdu.cells.wires import Producer, Wires


class PlacedAccess(NamedTuple):
    """An access on a chain of units, mostly of one. A store has a place for each view that it writes."""

    access: NestAccess
    view: int
    chain: tuple[int, ...]

    @property
    def unit(self) -> int:
        """Where a load's value leaves."""
        return self.chain[-1]


class Datapath:
    """`instances` are the stages whose results this one merges."""

    def __init__(
        self, name: str, partition: Partition, builder: PhaseBuilder, ids: Iterator[int], instances: list["Datapath"]
    ) -> None:
        self.name, self.partition, self.instances, self._builder = name, partition, instances, builder
        self.units: list[int] = []
        self.views: list[View] = []
        self.places: dict[Item, list[PlacedAccess]] = {}
        self.refilled: set[int] = set()
        """Memory units whose write port the cells share with a move."""
        self.sequencers: dict[NestLoop, Sequencer] = {}
        self.pcu: dict[Item, int] = {}
        self.partners: dict[int, int] = {}
        for number, group in enumerate(partition.groups):
            self.pcu |= dict.fromkeys(group, unit := self.unit(f"pcu{number}", "pcu"))
            if partition.is_paired(group):
                self.partners[unit] = self.unit(f"pcu{number}.upper", "pcu")
        made = [item for item in walk_steps(partition) if isinstance(item, NestValue)]
        held = [value for carry in partition.carries.values() for value in (carry.value, carry.final)]
        self.ids = {value: next(ids) for value in (*made, *held)}

    def unit(self, name: str, kind: str) -> int:
        self.units.append(self._builder.unit(f"{self.name}.{name}", kind))
        return self.units[-1]

    def attach(self, accesses: list[NestAccess], view: View, chain: tuple[int, ...]) -> None:
        if view not in self.views:
            self.views.append(view)
        for access in accesses:
            self.places.setdefault(access.item, []).append(PlacedAccess(access, self.views.index(view), chain))

    def source(self, value: NestValue) -> Producer:
        if value.op == "instance":
            instance: Datapath = self.instances[value.detail]
            return instance.source(value.args[0])
        maker = value.detail.next if value.op in ("carry", "final") else value
        return Producer(self.ids[value], self.readers(maker)[0], value.scope)

    def readers(self, item: Item) -> list[int]:
        """The units that take an item's operands."""
        if isinstance(item, NestLoop):
            return [self.sequencers[item].unit] if item in self.sequencers else []
        return [self.pcu[item]] if item in self.pcu else [place.unit for place in self.places[item]]

    def listeners(self, item: Item) -> list[int]:
        """Its readers, and the rest of their chains."""
        return (
            [unit for place in self.places[item] for unit in place.chain] if item in self.places else self.readers(item)
        )

    def connect(self, wires: Wires) -> None:
        """Adds the sequencers, inner ones first, and asks for every value that crosses units."""
        wires.partners |= self.partners
        for number, group in reversed(list(enumerate(self.partition.steered))):
            inside = (item for loop in group for item in walk_steps(self.partition, loop))
            followers = dict.fromkeys(unit for item in inside for unit in self.listeners(item))
            unit, net = self.unit(f"sequencer{number}", "pcu"), len(self._builder.nets) if followers else None
            if followers:
                self._builder.net(f"{self.name}.control{number}", unit, followers, "scalar")
            self.sequencers |= dict.fromkeys(group, Sequencer(unit, net))
        for item in walk_steps(self.partition):
            for value in self.partition.reads(item):
                for reader in self.listeners(item):
                    wires.want(self.source(value), self.partition.network(value, item), reader)


def walk_steps(partition: Partition, scope: NestLoop | None = None) -> Iterator[Item]:
    """The cells and effects inside `scope`, in the order of the text."""
    for item in partition.steps[scope]:
        yield item
        if isinstance(item, NestLoop):
            yield from walk_steps(partition, item)
