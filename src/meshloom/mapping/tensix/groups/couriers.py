"""Chooses the first blocks that a group has the call before it load, and adds their preloads to that courier."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Mapping
from operator import le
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

    def choices(self, loads: Mapping[str, tuple[SlotLoad, int]], target: Tensix) -> list["PreloadChoice"]:
        """All the buffers that have room, and if that delays the courier, those that do not. `loads` has each buffer's
        load and its bytes."""
        found: list[PreloadChoice] = []
        for patient in (True, False):
            chosen, left, room, size = dict[str, Pair](), self.spare.cycles, self.room, 0
            for name, (load, taken) in sorted(loads.items(), key=lambda each: -each[1][0].dram_bytes):
                if taken <= room:
                    rows, after = _shared_out(load, self.spare._replace(cycles=left), target)
                    if patient or min(after) >= 0:
                        chosen[name], left, room, size = rows, after, room - taken, size + load.dram_bytes
            found.append(PreloadChoice(chosen, max(0.0, -min(left)), size, room))
            if not found[0].overrun:
                break
        return found


class PreloadChoice(NamedTuple):
    """For each buffer that is preloaded, the `rows` of its slot that the courier's writer and reader load. They delay
    it by `overrun`, read so many `dram_bytes`, and leave so much `room`."""

    rows: dict[str, Pair] = {}
    overrun: float = 0.0
    dram_bytes: int = 0
    room: int = 0


def _shared_out(load: SlotLoad, spare: SpareTime, target: Tensix) -> tuple[Pair, tuple[float, float]]:
    """The rows that each engine takes, and the time that it has left. One takes all, if it has the time."""

    def taking(rows: int) -> tuple[Pair, tuple[float, float]]:
        shares = rows, load.rows - rows
        writer, reader = (
            left - load._replace(rows=n).cycles(noc, target) for left, noc, n in zip(*spare, shares, strict=True)
        )
        return shares, (writer, reader)

    best = max(taking(0), taking(load.rows), key=lambda each: min(each[1]))
    if min(best[1]) >= 0:
        return best
    even = bisect_left(range(load.rows), True, key=lambda rows: le(*taking(rows)[1]))
    return max(best, taking(even), taking(max(0, even - 1)), key=lambda each: min(each[1]))


class FirstBlock(NamedTuple):
    """The courier's `engine` must give the cores on `sites` these `rows` of the block of `gather` at `origin`."""

    gather: Gather
    precision: Precision
    slot: Pair
    origin: tuple[int, ...]
    sites: tuple[int, ...]
    engine: int
    rows: range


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
    """None for rows that lie past the tensor's end."""
    op, window = block.gather, block.gather.window
    sides, first, lengths = dict(zip((op.rows, op.columns), block.slot, strict=True)), window.offset, {}
    for number, (axis, at) in enumerate(zip(window.axes, block.origin, strict=True)):
        part = block.rows if number == op.rows else range(sides.get(number, 1))
        index = at * sides.get(number, 1) + part.start
        lengths[number] = min(len(part), window.shape[number] - index)
        for digit in reversed(axis):
            index, place = divmod(index, digit.size)
            first += place * digit.stride
    if min(lengths.values(), default=1) <= 0:
        return None
    rows, columns = (1 if axis is None else lengths[axis] for axis in (op.rows, op.columns))
    pitch = 0 if op.rows is None else window.axes[op.rows][0].stride
    places = [divmod(site, target.mesh.cols)[::-1] for site in block.sites]
    fanout = fanout_to(places, len(places) - 1, noc) if places[1:] else None
    return TilePreload(
        window.tensor, op.buffer, block.precision, block.slot, pitch, block.rows.start, first, (rows, columns), fanout
    )
