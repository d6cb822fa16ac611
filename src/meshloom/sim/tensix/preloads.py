"""Carries the slots that a Tensix call fills for the next. No call changes a weight, so a slot is noted as the pages
that were read into it. That it has room meanwhile is left to the checker."""

from dataclasses import dataclass, field
from typing import NamedTuple

from meshloom.design.design import Design
from meshloom.ir.formats import Array
from meshloom.sim.machine import Machine


class LoadedPages(NamedTuple):
    """Those of a tensor that were put in a slot, from its row of tiles number `top` on."""

    tensor: str
    top: int
    pages: Array


LoadedSlots = dict[tuple[int, str], list[LoadedPages]]
"""By site and buffer."""


@dataclass
class SlotHandover:
    """One call's part, the slots that it `finds`, and those that it `leaves`."""

    design: Design
    finds: LoadedSlots
    leaves: LoadedSlots
    arguments: dict[str, Array] = field(default_factory=dict)

    def start(self, machine: Machine) -> None:
        machine.has_preloads = True
        machine.shared(SlotHandover, lambda: self)

    def finish(self, machine: Machine) -> None:
        """The engines have noted what they left."""


def handover(machine: Machine) -> SlotHandover:
    return machine.shared(SlotHandover, lambda: SlotHandover(machine.design, {}, {}))
