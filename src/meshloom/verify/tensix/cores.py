"""A Tensix design's engines, buffers and tensors are ones that the chip can hold."""

from collections import Counter, defaultdict
from math import prod
from typing import NamedTuple

from meshloom.design.design import Design, Phase, Stage
from meshloom.design.engines import buffer_bytes
from meshloom.design.program import leaves
from meshloom.design.tensix import Math, Movement, Triple, is_transposed
from meshloom.design.tensix_storage import shard_bytes, slot_tiles, stored_bytes
from meshloom.ir.gemm import Gemm
from meshloom.ir.graph import Graph
from meshloom.target.tensix import TILE, Tensix, tile_bytes, tiles
from meshloom.verify.findings import expect, require
from meshloom.verify.iteration_domain import flatten


class Subject(NamedTuple):
    """Of a product, `extents` are each tensor's logical batch, rows and columns, in tiles."""

    design: Design
    target: Tensix
    phase: Phase
    extents: dict[str, Triple]

    @property
    def gemm(self) -> Gemm:
        assert isinstance(self.design.workload, Gemm)
        return self.design.workload

    def tiles(self, buffer: str) -> tuple[int, int]:
        """The rows and columns of a circular buffer's slot."""
        return slot_tiles(next(each.shape for each in self.phase.buffers if each.name == buffer))


def subject_of(design: Design) -> Subject:
    gemm, target = design.workload, design.target
    require(isinstance(gemm, Gemm | Graph) and len(design.phases) == 1, "a Tensix design is one product or one group")
    assert isinstance(target, Tensix)
    if not isinstance(gemm, Gemm):
        return Subject(design, target, design.phases[0], {})
    batch, m, n, k = gemm.batch, gemm.m, gemm.n, gemm.k
    logical = {"A": (batch, m, k), "B": (batch, k, n), "C": (batch, m, n)} | ({"bias": (1, 1, n)} if gemm.bias else {})
    require({tensor.name for tensor in design.tensors} == set(logical), "the tensors are not those of the product")
    homes = {buffer.name for buffer in design.phases[0].buffers}
    for tensor in design.tensors:
        name, (count, rows, columns) = tensor.name, logical[tensor.name]
        stored = (columns, rows) if is_transposed(gemm, name) else (rows, columns)
        require(
            (1, 1, *tensor.shape)[-3:] == (count, *stored)
            and tensor.precision is gemm.precision(name)
            and tensor.role == ("output" if name == "C" else "input"),
            f"tensor '{name}' is not as the product has it",
        )
        require(
            tensor.tier == design.options.tier.get(name, target.dram.tier)
            and (tensor.tier == "sram") == (name in homes),
            f"tensor '{name}' is not in the memory that was asked for",
        )
    for name in "AB":
        require(gemm.precision(name) in target.precisions, f"the target does not multiply {gemm.precision(name)}")
    extents = {name: (count, tiles(rows), tiles(columns)) for name, (count, rows, columns) in logical.items()}
    return Subject(design, target, design.phases[0], extents)


def check_engines(subject: Subject) -> dict[int, list[int]]:
    """The stages of each core."""
    phase = subject.phase
    cores = defaultdict(list)
    for number, stage in enumerate(phase.stages):
        on_core = len(stage.units) == 1 and phase.units[stage.units[0]].kind == "core"
        require(on_core, f"stage '{stage.name}' is not on one core")
        openings = tuple(op for op in leaves(stage.program) if isinstance(op, Movement | Math))
        opened = openings and openings == stage.program[:1]
        require(opened, f"stage '{stage.name}' does not say, first and once, which engine it runs on")
        # A kernel's set-up is printed from all its operations, and the proof sees only those that run.
        written = sum(1 for _ in leaves(stage.program))
        require(len(flatten(stage.program)) == written, f"stage '{stage.name}' has an operation that never runs")
        cores[stage.units[0]].append(number)
    for unit, stages in cores.items():
        core = f"core '{phase.units[unit].name}'"
        movers = [op for stage in stages if isinstance(op := phase.stages[stage].program[0], Movement)]
        require(len(stages) - len(movers) == 1, f"{core} has not one compute engine")
        require(len({op.processor for op in movers}) == len(movers), f"two stages share a movement engine of {core}")
        require(len({op.noc for op in movers}) == len(movers), f"both movement engines of {core} are on one NOC")
    return cores


def check_memory(subject: Subject, cores: dict[int, list[int]]) -> None:
    """Circular buffers and shards are laid out alike on all cores, so each costs its bytes on every one."""
    phase, target = subject.phase, subject.target
    needed, circular = sum(map(shard_bytes, subject.design.tensors)) + buffer_bytes(phase), 0
    for buffer in phase.buffers:
        name, extent = f"buffer '{buffer.name}'", subject.extents.get(buffer.name)
        whole = len(buffer.shape) == (3 if extent else 2) and not any(size % TILE for size in buffer.shape[-2:])
        require(whole, f"{name} is not a block of whole tiles")
        if extent is None:
            circular += 1
            require(set(buffer.units) == set(cores), f"{name} is not on every core, so a multicast may miss it")
            continue
        shard = buffer.shape[0], buffer.shape[1] // TILE, buffer.shape[2] // TILE
        shards = prod(-(-size // part) for size, part in zip(extent, shard, strict=True))
        require(
            len(buffer.units) == shards and buffer.depth == 1 and set(buffer.units) <= set(cores),
            f"{name} has not one core for each of its {shards} shards",
        )
        require(buffer.precision is subject.gemm.precision(buffer.name), f"{name} is not in its tensor's format")
    in_dram = sum(
        prod(subject.extents[tensor.name]) * tile_bytes(tensor.precision) if subject.extents else stored_bytes(tensor)
        for tensor in subject.design.tensors
        if tensor.tier != "sram"
    )
    for what, count, available in (
        ("bytes of L1 on a core", needed, target.core.l1_bytes),
        ("circular buffers", circular, target.core.circular_buffers),
        ("bytes of DRAM", in_dram, target.dram.bytes),
    ):
        require(count <= available, f"the design needs {count:,} {what}, and the target has {available:,}")


def check_circular_buffers(subject: Subject) -> None:
    """Each copy of a buffer has one channel, between two engines of its core, which starts with all its slots free."""
    phase = subject.phase
    depths = {buffer.name: buffer.depth for buffer in phase.buffers if buffer.name not in subject.extents}
    uses: Counter[tuple[int, str]] = Counter()
    for channel in phase.channels:
        if not channel.buffers:
            continue
        name, writer = f"channel '{channel.name}'", phase.stages[channel.writer]
        require(len(channel.buffers) == 1 and channel.buffers[0] in depths, f"{name} has not one circular buffer")
        local = len(channel.readers) == 1 and phase.stages[channel.readers[0]].units == writer.units
        require(local and channel.token is None and channel.credit is None, f"{name} leaves its core")
        require(channel.credits == depths[channel.buffers[0]], f"{name} has not a credit for each slot")
        uses[writer.units[0], channel.buffers[0]] += 1
        require(uses[writer.units[0], channel.buffers[0]] == 1, f"{name} shares its buffer with another channel")


def opening(stage: Stage) -> Movement:
    return expect(stage.program[0], Movement, f"stage '{stage.name}' uses the NOC, but is not a movement engine")
