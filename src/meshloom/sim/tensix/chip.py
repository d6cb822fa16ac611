"""What a Tensix run holds: each core's circular buffers, the tensors in tiles, and the ways to DRAM."""

from collections import defaultdict
from itertools import product

import numpy as np

from meshloom.design import events
from meshloom.design.design import Buffer
from meshloom.design.engines import ports_of
from meshloom.design.tensix import Triple
from meshloom.design.tensix_storage import slot_tiles
from meshloom.design.wiring import leaf_hops
from meshloom.errors import BadInput, CheckFailed
from meshloom.ir.formats import Array, carrier
from meshloom.ir.gemm import Gemm
from meshloom.ir.rounding import ceil_div
from meshloom.ir.tensor import Tensor
from meshloom.sim.engine import Process
from meshloom.sim.machine import Machine
from meshloom.sim.memory import rubbish
from meshloom.sim.tensix.noc import Nocs
from meshloom.sim.tensix.preloads import handover
from meshloom.target.tensix import NETWORKS, TILE, Tensix, tile_bytes, tiles


def tiles_transposed(block: Array) -> Array:
    """Each tile transposed in its place."""
    rows, columns = block.shape
    return block.reshape(rows // TILE, TILE, columns // TILE, TILE).transpose(0, 3, 2, 1).reshape(rows, columns)


def page_elements(touched: Array, tensor: Tensor) -> tuple[Array, Array]:
    """The addresses of the elements of a block of pages, and which are not padding."""
    assert tensor.paging
    height, width = tensor.paging
    pages = touched.repeat(TILE, axis=0).repeat(TILE, axis=1)
    down, across = np.divmod(pages, tiles(width))
    matrices, down = np.divmod(down, tiles(height))
    rows = down * TILE + np.arange(pages.shape[0])[:, None] % TILE
    columns = across * TILE + np.arange(pages.shape[1]) % TILE
    return (matrices * height + rows) * width + columns, (rows < height) & (columns < width)


def _operands(machine: Machine) -> dict[str, Array]:
    """A product's tensors as batches of matrices."""
    tensors = {
        tensor.name: machine.state.tensors[tensor.name].reshape((1, 1, *tensor.shape)[-3:])
        for tensor in machine.design.tensors
    }
    for name, values in tensors.items():
        if values.dtype.kind == "i" and (values == (least := np.iinfo(values.dtype).min)).any():
            raise BadInput(f"{name} holds {least}, which Tensix's sign-and-magnitude integers cannot", field=name)
        if not np.isfinite(values).all():
            raise BadInput(f"{name} holds an infinity or a NaN, which Tensix's matrix unit lacks", field=name)
    return tensors


class Chip:
    def __init__(self, machine: Machine) -> None:
        design, phase = machine.design, machine.phase
        target = design.target
        assert isinstance(target, Tensix)
        self.machine, self.target = machine, target
        self.declared = design.tensors_by_name
        self.tensors = _operands(machine) if isinstance(design.workload, Gemm) else {}
        self.banks = [number for number, unit in enumerate(phase.units) if unit.kind == "bank"]
        self.routed = {
            (net.root.unit, leaf.unit, net.network, net.join)
            for net in phase.nets
            for leaf, hops in zip(net.leaves, leaf_hops(net, phase.units, target.graph), strict=True)
            if hops
        }
        self._channels = [
            {port.buffer: channel for channel, port in ports_of(stage, phase).items() if not port.remote}
            for stage in phase.stages
        ]
        self.events, self.nocs, self.sites = machine.events, Nocs(target), [unit.site for unit in phase.units]
        self.events.counts[events.CONFIGURED] += len({process.stage.units[0] for process in machine.processes})
        self._circular: dict[tuple[int, str], Array] = {}
        self._free_at: dict[object, float] = defaultdict(float)

    def circular_buffer(self, unit: int, buffer: Buffer) -> Array:
        """One core's copy of a circular buffer, with its slots one below the other."""
        if (unit, buffer.name) not in self._circular:
            data = self._circular[unit, buffer.name] = np.empty(
                (buffer.depth * buffer.shape[0], buffer.shape[1]), carrier(buffer.precision)
            )
            data[...] = rubbish(data)
            for loaded in handover(self.machine).finds.get((self.sites[unit], buffer.name), ()):
                addresses, real = page_elements(loaded.pages, self.declared[loaded.tensor])
                values = self.machine.state.tensors[loaded.tensor].take(addresses, mode="clip")
                np.copyto(data[loaded.top * TILE :][: len(real), : real.shape[1]], values, where=real)
        return self._circular[unit, buffer.name]

    def pointer(self, process: Process, buffer: Buffer, writing: bool) -> int:
        """The row that an engine's pushes, or its pops, have brought it to."""
        channel = self._channels[process.index].get(buffer.name, -1)
        return process.given[channel, "token" if writing else "credit"] % buffer.depth * buffer.shape[0]

    def block(self, process: Process, name: str, writing: bool, at: tuple[int, int], shape: tuple[int, int]) -> Array:
        """A view of `shape` tiles, `at` tiles past the engine's pointer."""
        buffer = self.machine.buffers[name]
        top, left = self.pointer(process, buffer, writing) + at[0] * TILE, at[1] * TILE
        view = self.circular_buffer(process.stage.units[0], buffer)[
            top : top + shape[0] * TILE, left : left + shape[1] * TILE
        ]
        if min(at) < 0 or view.shape != (shape[0] * TILE, shape[1] * TILE):
            raise CheckFailed(f"{process.stage.name} runs outside buffer {name}")
        return view

    def slot(self, process: Process, name: str, writing: bool) -> Array:
        return self.block(process, name, writing, (0, 0), slot_tiles(self.machine.buffers[name].shape))

    def reach(self, process: Process, noc: int, tensor: str, spans: list[range], limit: Triple, writing: bool) -> None:
        """Fails unless routes join the engine to the homes of these tiles."""
        unit, homes = process.stage.units[0], self.banks or [-1]
        if home := self.machine.buffers.get(tensor):
            shard = home.shape[0], tiles(home.shape[1]), tiles(home.shape[2])
            down, across = ceil_div(limit[1], shard[1]), ceil_div(limit[2], shard[2])
            touched = [range(span[0] // size, span[-1] // size + 1) for span, size in zip(spans, shard, strict=True)]
            places = [(batch * down + row) * across + column for batch, row, column in product(*touched)]
            homes = [home.units[place] if place < len(home.units) else -1 for place in places]
        if any(other != unit and (other, unit, NETWORKS[noc], writing) not in self.routed for other in homes):
            raise CheckFailed(f"deadlock: {process.stage.name} waits for {tensor}, but no route joins them")

    def used(self, buffer: str, elements: float, writes: bool = False) -> None:
        """Counts an engine's access to its own L1."""
        self.events.touched(elements / TILE**2 * tile_bytes(self.machine.buffers[buffer].precision), writes)

    def multiplied(self, a: str, macs: float, passes: int) -> None:
        self.events.counts[f"{events.PASS} {self.machine.buffers[a].precision}"] += macs * passes

    def crossed(self, process: Process, noc: int, tensor: str, size: float, writes: bool) -> None:
        """Counts bytes between an engine and a tensor's home."""
        spread, buffer = self.declared[tensor].shard, self.machine.buffers.get(tensor)
        site, shards = self.sites[process.stage.units[0]], [self.sites[unit] for unit in buffer.units] if buffer else []
        if site not in shards:
            homes = self.nocs.cores if spread else tuple(shards) or self.nocs.banks
            self.events.counts[events.HOPS] += size * self.nocs.mean(site, homes, noc, writes)
        if spread or buffer:
            self.events.touched(size, writes)
        else:
            self.events.counts[events.dram_bytes(self.target.dram.tier)] += size

    def through_dram(self, size: int, noc: int, writing: bool, beside: int | None = None) -> float:
        """When `size` bytes will have passed. The banks, and the links around them, serve engines in turn. A core
        that reads the bank `beside` it shares no link."""
        dram = self.target.dram
        self.machine.state.dram_bytes += size
        if beside is not None:
            own = self._served(("bank", beside), size / self.target.bank_bytes_per_cycle)
        else:
            rates = dram.write_bytes_per_cycle if writing else dram.read_bytes_per_cycle
            own = self._served((noc, writing), size / rates[noc])
        return max(own, self._served("banks", size / self.target.dram_bytes_per_cycle))

    def between_cores(self, size: int, noc: int) -> float:
        """When `size` bytes will have passed to or from other cores' shards."""
        return self._served(("cores", noc), size / self.target.noc.all_to_all) if size else 0.0

    def _served(self, server: object, cycles: float) -> float:
        self._free_at[server] = max(self.machine.clock.now, self._free_at[server]) + cycles
        return self._free_at[server]
