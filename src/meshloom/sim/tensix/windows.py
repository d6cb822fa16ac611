"""A movement engine's gathers and scatters: the addresses of a block, and the time that moving them takes."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np

from meshloom.design.tensix_groups import CACHE_LINES, LINE_BYTES, STORED_EXACT, Gather, GroupSchedule, Scatter
from meshloom.design.tensix_rates import fill_cycles
from meshloom.design.tensix_storage import PAGE_ELEMENTS, element_bytes, pages, slot_tiles
from meshloom.errors import BadInput, CheckFailed
from meshloom.ir.formats import Array
from meshloom.ir.layout import Layout
from meshloom.ir.rounding import ceil_div
from meshloom.ir.tensor import Tensor
from meshloom.sim.engine import Process
from meshloom.sim.tensix.arithmetic import truncated
from meshloom.sim.tensix.chip import Chip, page_elements
from meshloom.sim.tensix.sweeps import as_tiles, from_planes
from meshloom.target.tensix import TILE, tile_bytes, tiles


class Started(NamedTuple):
    """What a transfer does once it is waited for, the cycles that the engine is `busy`, and when it is `done`."""

    effect: Callable[[], object]
    busy: float
    done: float


class Windows:
    """One engine's. `_tags` says which line each place of its cache holds, and `_free_at` when its transfers will have
    passed its link."""

    def __init__(self, chip: Chip, process: Process, noc: int) -> None:
        self.chip, self.process, self.noc, self.target = chip, process, noc, chip.target
        self.site = chip.machine.phase.units[process.stage.units[0]].site
        self._tags, self._free_at = np.full(CACHE_LINES, -1), 0.0

    def found(self, op: Gather) -> Callable[[], object]:
        """What a preloaded block's arrival does. A call that runs alone finds the block in place."""
        slot, tensor = self.chip.slot(self.process, op.buffer, writing=True), self.chip.declared[op.window.tensor]
        touched, _ = self._addresses(op, op.window, *slot_tiles(slot.shape))
        memory = self.chip.machine.state.tensors[tensor.name]
        if self.chip.machine.has_preloads or not touched.size:
            return lambda: None
        return partial(self._gather, op, slot, memory, *page_elements(touched, tensor))

    def start(self, op: Gather | Scatter) -> Started:
        slot = self.chip.slot(self.process, op.buffer, writing=isinstance(op, Gather))
        if op.in_place:
            return self._in_place(op, slot)
        unit = TILE if op.grain == "tiles" else 1
        addresses, real = self._addresses(op, op.window, *op.block((slot.shape[0] // unit, slot.shape[1] // unit)))
        if not addresses.size:
            return Started(lambda: None, 0.0, 0.0)
        if not op.window.tensor:
            assert isinstance(op, Gather)
            cycles = (
                addresses.size * (self.target.core.element_cycles)
                + self._runs(op, addresses) * self.target.core.address_cycles
            )
            return Started(partial(_fill, op, slot, _byte(addresses, op.byte)), cycles, 0.0)
        tensor, busy = self.chip.declared[op.window.tensor], 0.0
        if isinstance(op, Gather) and op.lookup:
            addresses, busy = self._looked_up(op, addresses, slot)
        if (op.grain == "tiles") != bool(tensor.paging):
            raise CheckFailed(f"{self.process.stage.name} takes {tensor.name} for paged otherwise than it is")
        if ((addresses[real] < 0) | (addresses[real] >= (pages(tensor) if tensor.paging else tensor.size))).any():
            raise CheckFailed(f"{self.process.stage.name} runs past the end of {tensor.name}")
        self._count(op, tensor, addresses.size * op.pitch // min(op.plane, op.run) if op.plane else addresses.size)
        more, done = self._timed(op, tensor, addresses, real)
        if tensor.paging:
            addresses, real = page_elements(addresses, tensor)
        memory = self.chip.machine.state.tensors[tensor.name]
        move = partial(self._gather, op) if isinstance(op, Gather) else partial(self._scatter, op)
        return Started(partial(move, slot, memory, addresses, real), busy + more, busy + done)

    def _in_place(self, op: Gather | Scatter, slot: Array) -> Started:
        """The slot is the part of this core's shard that the buffer's pointer has reached, whatever the window says."""
        tensor, buffer = self.chip.declared[op.window.tensor], self.chip.machine.buffers[op.buffer]
        rows, columns = len(slot) // TILE, slot.shape[1] // TILE
        pitch, step = op.spacing((rows, columns))
        first = self.chip.pointer(self.process, buffer, isinstance(op, Gather)) // len(slot) * step
        own = first + np.add.outer(np.arange(rows) * pitch, np.arange(columns))
        if own.max() >= tensor.shard or (op.grain == "tiles") != bool(tensor.paging):
            raise CheckFailed(f"{self.process.stage.name} lays {op.buffer} over what is no shard of {tensor.name}")
        if tensor.paging:
            addresses, real = page_elements(self.site * tensor.shard + own, tensor)
        else:
            start = self.site * tensor.shard * PAGE_ELEMENTS + first * (PAGE_ELEMENTS if pitch == columns else TILE)
            addresses = start + np.add.outer(np.arange(len(slot)) * pitch * TILE, np.arange(slot.shape[1]))
            real = np.ones(slot.shape, bool)
        memory, real = self.chip.machine.state.tensors[tensor.name], real & (addresses < tensor.size)
        if isinstance(op, Scatter):
            return Started(partial(self._scatter, op, slot, memory, addresses, real), 0.0, 0.0)
        return Started(lambda: _fill(op, slot, np.where(real, memory[addresses * real], np.nan)), 0.0, 0.0)

    def _count(self, op: Gather | Scatter, tensor: Tensor, count: int) -> None:
        """What comes from DRAM is counted as it passes, since a cache fetches whole lines."""
        size = count * (
            tile_bytes(self.chip.machine.buffers[op.buffer].precision) if tensor.paging else element_bytes(tensor)
        )
        self.chip.events.touched(size, isinstance(op, Gather))
        if tensor.shard:
            self.chip.crossed(self.process, self.noc, tensor.name, size, isinstance(op, Scatter))

    def _addresses(self, op: Gather | Scatter, window: Layout, height: int, width: int) -> tuple[Array, Array]:
        """Those of the block's part inside the window, and which of them are inside its borders."""
        places = [np.full((1, 1), border.start) for border in window.borders]
        addresses = np.full((1, 1), window.offset)
        for number, (axis, size, origin) in enumerate(zip(window.axes, op.window.shape, op.origin, strict=True)):
            side = height if number == op.rows else width if number == op.columns else 1
            first = origin.at(self.process.counters) * side
            if first >= size:
                return np.zeros((0, 0), np.int64), np.zeros((0, 0), bool)
            index = np.arange(first, min(first + side, size)).reshape((-1, 1) if number == op.rows else (1, -1))
            addresses = addresses + 0 * index
            for digit in reversed(axis):
                index, at = np.divmod(index, digit.size)
                addresses = addresses + at * digit.stride
                if digit.border >= 0:
                    places[digit.border] = places[digit.border] + at * digit.step
        real = np.ones(addresses.shape, bool)
        for place, border in zip(places, window.borders, strict=True):
            real &= (place >= 0) & (place < border.limit)
        return addresses, real

    def _looked_up(self, op: Gather, addresses: Array, slot: Array) -> tuple[Array, float]:
        assert op.lookup
        table, limit = self.chip.declared[op.lookup.window.tensor], op.lookup.limit
        places, _ = self._addresses(op, op.lookup.window, *slot.shape)
        indexes = self.chip.machine.state.tensors[table.name][places].astype(np.int64)
        if (outside := indexes[(indexes < -limit) | (indexes >= limit)]).size:
            raise BadInput(f"index {outside[0]} is outside an axis of {limit}", field=table.name)
        cycles = self._missed(table, places.ravel()) + self._runs(op, addresses) * self.target.core.address_cycles
        return addresses + indexes % limit * op.lookup.stride, cycles

    def _gather(self, op: Gather, slot: Array, memory: Array, addresses: Array, real: Array) -> None:
        values = memory[np.where(real, addresses, 0)]
        if op.byte is not None and (np.abs(values.astype(np.int64)) > STORED_EXACT).any():
            name = op.window.tensor
            raise BadInput(f"{name} holds an integer past {STORED_EXACT:,}, which Tensix cannot keep exact", field=name)
        _fill(op, slot, np.where(real, _byte(values, op.byte), np.nan if op.grain == "tiles" else _held(op)))

    def _scatter(self, op: Scatter, slot: Array, memory: Array, addresses: Array, real: Array) -> None:
        block = from_planes(slot, op.plane, slot.shape[1]) if op.grain == "runs" else slot
        values = block[: addresses.shape[0], : addresses.shape[1]][real]
        if memory.dtype.kind != "f" and not (np.abs(values) <= STORED_EXACT).all():
            name = op.window.tensor
            raise BadInput(f"{name} gets an integer past {STORED_EXACT:,}, which Tensix cannot keep exact", field=name)
        memory[addresses[real]] = values

    def _timed(self, op: Gather | Scatter, tensor: Tensor, addresses: Array, real: Array) -> tuple[float, float]:
        target, now, writes = self.target, self.process.clock.now, isinstance(op, Scatter)
        latency = 0.0 if writes else target.noc.l1_latency if tensor.shard else target.dram.latency
        moved = addresses[real]
        if op.grain == "tiles":
            precision = self.chip.machine.buffers[op.buffer].precision
            own = self._free_at = max(now, self._free_at) + moved.size * target.transfer_cycles(precision)
            return 0.0, max(own, self._passed(tensor, moved, tile_bytes(precision), writes)) + latency
        runs, width = self._runs(op, addresses), element_bytes(tensor)
        if op.grain == "runs":
            busy, moved = self._issued(op, addresses, real)
        else:
            busy = runs * target.core.address_cycles + addresses.size * target.core.element_cycles
            if not writes:
                return busy + self._missed(tensor, moved), 0.0
            busy += (runs + moved.size * width // LINE_BYTES) * target.noc.issue_cycles
        own = self._free_at = max(now + busy, max(now, self._free_at) + moved.size * width / target.noc.bytes_per_cycle)
        return busy, max(own, self._passed(tensor, moved // PAGE_ELEMENTS, width, writes)) + latency

    def _issued(self, op: Gather | Scatter, addresses: Array, real: Array) -> tuple[float, Array]:
        """The cycles that finding, filling and asking for a block's runs take, and the elements that move."""
        target, (height, pitch) = self.target, self.chip.machine.buffers[op.buffer].shape
        rows, columns = np.broadcast_arrays(*np.ix_(*map(np.arange, addresses.shape)))
        starts = columns % op.run == 0
        if op.plane:
            assert op.rows is not None
            firsts, inside, pitch = addresses[:, :: op.plane].T, real[:, :: op.plane].T, op.pitch
            planes, rows, columns = np.broadcast_arrays(*np.ix_(*map(np.arange, (*firsts.shape, pitch))))
            addresses, real = firsts[..., None] + columns, inside[planes, rows]
            stretch = op.window.axes[op.rows][-1].size
            fresh = (op.origin[op.rows].at(self.process.counters) * height + rows) % stretch == 0
            starts = (columns == 0) & (fresh | (rows == 0) | (real != np.roll(real, 1, axis=1)))
            rows = planes * height + rows
        found, moved, places = np.flatnonzero(starts), addresses[real], (rows * pitch + columns)[real]
        apart = (np.diff(moved) != 1) | (np.diff(places) != 1) | (moved[1:] % PAGE_ELEMENTS == 0)
        busy = found.size * target.core.address_cycles + (bool(moved.size) + int(apart.sum())) * target.noc.issue_cycles
        if isinstance(op, Gather):
            lengths = np.diff(found, append=starts.size)[~real.ravel()[found]]
            busy += sum(fill_cycles(op, 2 * length, target) for length in lengths.tolist())
        return busy, moved

    def _passed(self, tensor: Tensor, touched: Array, size: int, writes: bool) -> float:
        """When `size` bytes of each of the `touched` pages will have crossed the chip."""
        if tensor.shard:
            return self.chip.between_cores(int((touched // tensor.shard != self.site).sum()) * size, self.noc)
        schedule, bank = self.chip.machine.phase.schedule, None
        if isinstance(schedule, GroupSchedule) and (shard := schedule.banked.get(tensor.name)) and tensor.paging:
            rows, columns = np.divmod(touched, width := tiles(tensor.paging[1]))
            near = self.target.beside_banks
            first, *others = np.unique((rows // shard[0] * ceil_div(width, shard[1]) + columns // shard[1]) % len(near))
            bank = int(first) if not others and not self.noc and self.site in near[first] else None
        self.chip.crossed(self.process, self.noc, tensor.name, touched.size * size, writes)
        return self.chip.through_dram(touched.size * size, self.noc, writes, bank)

    def _missed(self, tensor: Tensor, addresses: Array) -> float:
        """Reads elements through the cache, in order, and gives the cycles that its misses take."""
        width, number = element_bytes(tensor), list(self.chip.declared).index(tensor.name)
        lines = addresses * width // LINE_BYTES
        lines = lines[np.diff(lines, prepend=-1) != 0]
        tags = lines * len(self.chip.declared) + number
        tags = tags[np.argsort(tags % CACHE_LINES, kind="stable")]
        places = tags % CACHE_LINES
        before = np.where(np.diff(places, prepend=-1) != 0, self._tags[places], np.roll(tags, 1))
        self._tags[places] = tags
        missed = tags[tags != before] // len(self.chip.declared)
        self._passed(tensor, missed * LINE_BYTES // width // PAGE_ELEMENTS, LINE_BYTES, False)
        latency = self.target.noc.l1_latency if tensor.shard else self.target.dram.latency
        return int(missed.size) * self.target.miss_cycles(latency)

    def _runs(self, op: Gather | Scatter, addresses: Array) -> int:
        """The runs that a block's rows fall into: each goes along the innermost digit of the columns."""
        rows, columns = addresses.shape
        return int(rows * ceil_div(columns, op.run))


def _byte(values: Array, byte: int | None) -> Array:
    if byte is None:
        return values
    whole = values.astype(np.int64)
    return np.asarray(np.sign(whole) * (np.abs(whole) & 255 << 8 * byte))


def _held(op: Gather) -> Array:
    """The fill, of which an engine stores the upper half of the bits."""
    return truncated(np.array([op.fill.value], np.float32), 8)


def _fill(op: Gather, slot: Array, values: Array) -> None:
    """What the block does not reach holds anything."""
    block = np.full(slot.shape, np.nan, np.float32)
    rows, columns = np.arange(values.shape[0])[:, None], np.arange(values.shape[1])
    if op.plane:
        block.reshape(-1, len(slot), op.pitch)[columns // op.plane, rows, columns % op.plane] = values
    else:
        block[: rows.size, : columns.size] = values
    slot[...] = as_tiles(block) if op.grain == "runs" else block
