"""Chooses the first blocks that a group has the call before it load, and adds their preloads to that courier."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from meshloom.cost.tensix.preloads import SlotLoad, SpareTime
from meshloom.design.design import Phase
from meshloom.design.program import Op, Signal, leaves
from meshloom.design.tensix import Movement, NocBarrier, Pair, TilePreload
from meshloom.design.tensix_groups import Gather
from meshloom.ir.precision import Precision
from meshloom.mapping.tensix.wiring import fanout_to
from meshloom.target.tensix import Tensix


class Courier(NamedTuple):
    """What the call before offers: its `spare` time, its cores' `sites`, and to load the group's `weights` into so
    many bytes of `room`."""

    spare: SpareTime
    sites: frozenset[int]
    weights: frozenset[str]
    room: int

    def can_load(self, op: Gather) -> bool:
        """Whether the block is whole tiles of a weight, in rows that are evenly spaced."""
        plain = all(len(op.window.axes[axis]) == 1 for axis in (op.rows, op.columns) if axis is not None)
        return op.window.tensor in self.weights and op.grain == "tiles" and plain

    def choices(self, loads: Mapping[str, tuple[SlotLoad, int]], target: Tensix) -> list[dict[str, int]]:
        """Each gives the courier's engine for some buffers: all that have room, and those that also cost it no time.
        `loads` has each buffer's load and its bytes."""
        found = []
        for patient in (True, False):
            chosen, left, room = dict[str, int](), list(self.spare.cycles), self.room
            for name, (load, size) in sorted(loads.items(), key=lambda each: -each[1][0].tiles):
                rest, engine = max((left[n] - load.cycles(noc, target), n) for n, noc in enumerate(self.spare.nocs))
                if size <= room and (patient or rest >= 0):
                    chosen[name], left[engine], room = engine, rest, room - size
            found.append(chosen)
        return found[: 1 + (found[0] != found[1])]


class FirstBlock(NamedTuple):
    """The courier's `engine` must give the cores on `sites` the first block of `gather`, which has the `origin`."""

    gather: Gather
    precision: Precision
    slot: Pair
    origin: tuple[int, ...]
    sites: tuple[int, ...]
    engine: int


def with_preloads(phase: Phase, blocks: Iterable[FirstBlock], target: Tensix) -> Phase:
    """Each block is loaded by the first of its cores that the phase has, once that engine has gathered its own."""
    openings: dict[Pair, Pair] = {
        (phase.units[stage.units[0]].site, op.processor): (number, op.noc)
        for number, stage in enumerate(phase.stages)
        if isinstance(op := stage.program[0], Movement)
    }
    added, stages = defaultdict[int, list[Op]](list), list(phase.stages)
    for block in blocks:
        sender = next(site for site in block.sites if (site, block.engine) in openings)
        number, noc = openings[sender, block.engine]
        if preload := _preload(block, noc, target):
            added[number].append(preload)
    for number, ops in added.items():
        program = tuple(op for op in stages[number].program if op != NocBarrier("all"))
        last = max((n for n, op in enumerate(program) if any(map(_is_push, leaves((op,))))), default=0)
        program = (*program[: last + 1], *ops, *program[last + 1 :], NocBarrier("all"))
        stages[number] = replace(stages[number], program=program)
    return replace(phase, stages=tuple(stages))


def _is_push(op: Op) -> bool:
    return isinstance(op, Signal) and op.side == "token"


def _preload(block: FirstBlock, noc: int, target: Tensix) -> TilePreload | None:
    """None for a block that lies past the tensor's end."""
    op, window = block.gather, block.gather.window
    sides, first, lengths = dict(zip((op.rows, op.columns), block.slot, strict=True)), window.offset, {}
    for number, (axis, at) in enumerate(zip(window.axes, block.origin, strict=True)):
        index = at * sides.get(number, 1)
        lengths[number] = min(sides.get(number, 1), window.shape[number] - index)
        for digit in reversed(axis):
            index, place = divmod(index, digit.size)
            first += place * digit.stride
    if min(lengths.values(), default=1) <= 0:
        return None
    rows, columns = (1 if axis is None else lengths[axis] for axis in (op.rows, op.columns))
    pitch = 0 if op.rows is None else window.axes[op.rows][0].stride
    places = [divmod(site, target.mesh.cols)[::-1] for site in block.sites]
    fanout = fanout_to(places, len(places) - 1, noc) if places[1:] else None
    return TilePreload(window.tensor, op.buffer, block.precision, block.slot, pitch, first, (rows, columns), fanout)
