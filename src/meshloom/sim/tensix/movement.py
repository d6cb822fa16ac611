"""A movement engine. A transfer takes effect only at the barrier that waits for it, so a missing one shows."""

from collections.abc import Callable
from functools import partial
from math import prod

import numpy as np

from meshloom.design.events import HOPS, dram_bytes
from meshloom.design.tensix import (
    Movement,
    Multicast,
    NocBarrier,
    SpreadRow,
    TensixOp,
    TilePreload,
    TileRead,
    TileWrite,
    ZeroPadding,
)
from meshloom.design.tensix_groups import Gather, GroupOp, Scatter
from meshloom.design.tensix_storage import slot_tiles
from meshloom.errors import CheckFailed
from meshloom.ir.formats import Array
from meshloom.sim.engine import Coroutine, Process
from meshloom.sim.memory import rubbish
from meshloom.sim.tensix.arithmetic import TF32_BITS, truncated
from meshloom.sim.tensix.chip import Chip, tiles_transposed
from meshloom.sim.tensix.preloads import LoadedPages, handover
from meshloom.sim.tensix.windows import Windows
from meshloom.target.tensix import NETWORKS, TILE, tile_bytes, tiles

_K_AXIS = {"A": 1, "B": 0}


class Transfers:
    """Those of one direction that are under way: what they will do, and when they are `done`."""

    def __init__(self) -> None:
        self.effects: list[Callable[[], object]] = []
        self.done = 0.0

    def add(self, effect: Callable[[], object], done: float) -> None:
        self.effects.append(effect)
        self.done = max(self.done, done)

    def finish(self, process: Process) -> Coroutine:
        yield from process.work(max(0.0, self.done - process.clock.now))
        for effect in self.effects:
            effect()
        self.effects.clear()


class MovementEngine:
    def __init__(self, chip: Chip, process: Process, opening: Movement) -> None:
        self.chip, self.process, self.opening, self.target = chip, process, opening, chip.target
        self.reads, self.writes = Transfers(), Transfers()
        self.acknowledged = 0.0
        self._begun, self._found = set[str](), set[str]()
        """The preloaded buffers that have had their first block, and those whose present block that is."""
        self.windows = Windows(chip, process, opening.noc)
        process.counters.update(opening.arguments)

    def run(self, op: TensixOp | GroupOp) -> Coroutine:
        process = self.process
        match op:
            case TileRead() | TileWrite():
                self._transfer(op)
            case TilePreload():
                yield from self._preload(op)
            case Gather(preloaded=True) if op.buffer not in self._begun:
                self._begun.add(op.buffer)
                self._found.add(op.buffer)
                self.reads.add(self.windows.found(op), 0.0)
            case Gather() | Scatter():
                self._found.discard(op.buffer)
                effect, busy, done = self.windows.start(op)
                yield from process.work(busy)
                (self.reads if isinstance(op, Gather) else self.writes).add(effect, done)
                if isinstance(op, Scatter):
                    self.acknowledged = done + self.target.dram.latency * (
                        not self.chip.declared[op.window.tensor].shard
                    )
            case Multicast():
                self._multicast(op)
            case ZeroPadding() | SpreadRow():
                slot = self.chip.slot(process, op.buffer, writing=True)
                edited = _zero(op, slot) if isinstance(op, ZeroPadding) else _spread(op, slot)
                yield from process.work(
                    edited * self.target.edit_cycles(self.chip.machine.buffers[op.buffer].precision)
                )
            case NocBarrier(kind):
                yield from (self.reads if kind == "read" else self.writes).finish(process)
                if kind == "all":
                    yield max(0.0, self.acknowledged - process.clock.now)
            case _:
                raise CheckFailed(f"{process.stage.name} has a {type(op).__name__}, which only a compute engine runs")

    def _transfer(self, op: TileRead | TileWrite) -> None:
        chip, process, writing = self.chip, self.process, isinstance(op, TileWrite)
        slot = chip.slot(process, op.buffer, writing=not writing)
        extent = 1, *slot_tiles(slot.shape)
        origin = [address.at(process.counters) for address in op.origin]
        spans = [range(at, min(at + size, limit)) for at, size, limit in zip(origin, extent, op.limit, strict=True)]
        if not all(spans):
            return
        tensor = chip.tensors[op.tensor]
        if isinstance(op, TileRead) and op.transposed:
            tensor = tensor.swapaxes(1, 2)
        sizes = tensor.shape[0], tiles(tensor.shape[1]), tiles(tensor.shape[2])
        if any(span.start < 0 or span.stop > size for span, size in zip(spans, sizes, strict=True)):
            raise CheckFailed(f"{process.stage.name} {'writes' if writing else 'reads'} past the end of {op.tensor}")
        chip.reach(process, self.opening.noc, op.tensor, spans, sizes, writing)

        count, precision = prod(map(len, spans)), chip.machine.buffers[op.buffer].precision
        done = process.clock.now + count * self.target.transfer_cycles(precision)
        chip.used(op.buffer, count * TILE**2, not writing)
        chip.crossed(process, self.opening.noc, op.tensor, count * tile_bytes(precision), writing)
        in_dram = op.tensor not in chip.machine.buffers
        if in_dram:
            done = max(done, chip.through_dram(count * tile_bytes(precision), self.opening.noc, writing))
        rows, columns = (slice(span.start * TILE, span.stop * TILE) for span in spans[1:])
        part, slot = tensor[origin[0], rows, columns], slot[: len(spans[1]) * TILE, : len(spans[2]) * TILE]
        if isinstance(op, TileRead):
            latency = self.target.dram.latency if in_dram else self.target.noc.l1_latency
            self.reads.add(partial(_fill, op, slot, part), done + latency)
        else:
            self.writes.add(partial(np.copyto, part, slot[: part.shape[0], : part.shape[1]], "unsafe"), done)
            self.acknowledged = done + self.target.dram.latency * in_dram

    def _multicast(self, op: Multicast) -> None:
        chip, process = self.chip, self.process
        buffer, source = chip.machine.buffers[op.buffer], chip.slot(process, op.buffer, writing=True)
        top = chip.pointer(process, buffer, writing=True)
        receivers = chip.machine.shared((process.index, "receivers"), self._receivers)
        size = source.size // TILE**2 * tile_bytes(buffer.precision) * (op.buffer not in self._found)
        done = process.clock.now + self._sent(size, [chip.sites[unit] for unit in receivers])
        self.writes.add(lambda: None, done)
        for unit in receivers if size or not chip.machine.has_preloads else ():
            self.writes.add(
                partial(np.copyto, chip.circular_buffer(unit, buffer)[top : top + len(source)], source), done
            )

    def _sent(self, size: int, sites: list[int]) -> float:
        """Counts a multicast, and gives its cycles."""
        chip = self.chip
        chip.events.touched(size, False)
        chip.events.touched(size * len(sites), True)
        chip.events.counts[HOPS] += size * chip.nocs.switches(self.windows.site, sites, self.opening.noc)
        return self.target.multicast_cycles(size)

    def _preload(self, op: TilePreload) -> Coroutine:
        chip, target, process, noc, site = self.chip, self.target, self.process, self.opening.noc, self.windows.site
        pages = op.first + np.add.outer(np.arange(op.shape[0]) * op.pitch, np.arange(op.shape[1]))
        size, now = pages.size * tile_bytes(op.precision), process.clock.now
        chip.events.touched(size, True)
        chip.events.counts[HOPS] += size * chip.nocs.mean(site, chip.nocs.banks, noc, False)
        chip.events.counts[dram_bytes(target.dram.tier)] += size
        reading = max(pages.size * target.transfer_cycles(op.precision), chip.through_dram(size, noc, False) - now)
        others = [each for each in op.fanout.sites(target.mesh.cols, noc) if each != site] if op.fanout else []
        if op.fanout and len(others) != op.fanout.num_dests:
            raise CheckFailed(f"deadlock: {process.stage.name} waits for {op.fanout.num_dests} answers to a preload")
        yield from process.work(reading + target.dram.latency + (self._sent(size, others) if others else 0))
        for each in (site, *others):
            handover(chip.machine).leaves.setdefault((each, op.buffer), []).append(
                LoadedPages(op.tensor, op.top, pages)
            )

    def _receivers(self) -> list[int]:
        """The cores in the fanout's rectangle, which runs the way of the NOC and wraps round the chip."""
        fanout, noc, mesh = self.opening.fanout, self.opening.noc, self.target.mesh
        name, sender = self.process.stage.name, self.process.stage.units[0]
        if fanout is None:
            raise CheckFailed(f"{name} multicasts to no rectangle")
        (x0, y0), (x1, y1) = (fanout.end, fanout.start) if noc else (fanout.start, fanout.end)
        if x0 > x1 or y0 > y1:
            raise CheckFailed(f"the multicast of {name} wraps round the chip, over cores that do not expect it")
        units = {unit.site: number for number, unit in enumerate(self.chip.machine.phase.units)}
        inside = [units.get(y * mesh.cols + x, -1) for y in range(y0, y1 + 1) for x in range(x0, x1 + 1)]
        reached = [
            unit for unit in inside if (sender, unit, NETWORKS[noc], False) in self.chip.routed and unit != sender
        ]
        if len(reached) != fanout.num_dests:
            raise CheckFailed(
                f"deadlock: {name} waits for {fanout.num_dests} answers to a multicast, and gets {len(reached)}"
            )
        return reached


def _fill(op: TileRead, slot: Array, part: Array) -> None:
    """A tensor may hold anything in the padding of its last tiles along K."""
    slot[...] = 0
    slot[: part.shape[0], : part.shape[1]] = part
    if (axis := _K_AXIS.get(op.tensor)) is not None:
        slot.swapaxes(0, axis)[part.shape[axis] :] = rubbish(slot)
    if op.transposed:
        slot[...] = tiles_transposed(slot)


def _zero(op: ZeroPadding, slot: Array) -> int:
    """Gives the number of tiles that it touched."""
    upright = tiles_transposed(slot) if op.transposed else slot
    upright.swapaxes(0, op.axis)[op.length : (op.length // TILE + 1) * TILE] = 0
    if op.transposed:
        slot[...] = tiles_transposed(upright)
    return int(slot.shape[1 - op.axis]) // TILE


def _spread(op: SpreadRow, slot: Array) -> int:
    if op.split:
        rest = (slot[0] / 2).astype(np.float32)
        for row in slot[::TILE]:
            row[...] = term = truncated(rest, TF32_BITS)
            rest = rest - term
    slot[...] = slot[::TILE].repeat(TILE, axis=0)
    return slot.size // TILE**2
