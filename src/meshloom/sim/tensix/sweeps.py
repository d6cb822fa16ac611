"""A compute engine's sweeps. Every tile of a slot takes the same steps, so a register holds them all at once here."""

import math
from collections import defaultdict
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from meshloom.design.program import as_unknowns
from meshloom.design.tensix import Math
from meshloom.design.tensix_groups import (
    ByRow,
    Contract,
    DstSweep,
    Fill,
    FloatImmediate,
    Hide,
    Mask,
    Reduce,
    Subblocks,
    TileStep,
    Unpack,
    Vector,
    subblocks,
)
from meshloom.design.tensix_rates import making_cycles
from meshloom.design.tensix_storage import slot_tiles
from meshloom.errors import CheckFailed
from meshloom.ir.formats import Array
from meshloom.sim.elementwise import MEANINGS
from meshloom.sim.engine import Process
from meshloom.sim.formats import rounded
from meshloom.sim.tensix.arithmetic import TF32_BITS, multiply, nearest, packed, scaled, truncated
from meshloom.sim.tensix.chip import Chip
from meshloom.target.tensix import PASSES, TILE


def _on_integers(op: str, a: Array, b: Array) -> Any:
    return MEANINGS[op](a.astype(np.int32), b.astype(np.int32))


_VECTOR: dict[str, Callable[..., Any]] = {
    **MEANINGS,
    **{op: partial(_on_integers, op) for op in ("and", "or", "xor")},
    "ftoi": np.trunc,
    "round_tf32": lambda values: nearest(values, TF32_BITS),
}
"""Integers stay floats in DST."""


def as_tiles(rows: Array) -> Array:
    """How a block that lies in row-major order looks to whatever takes it for tiles."""
    height, width = rows.shape
    return rows.reshape(height // TILE, width // TILE, TILE, TILE).swapaxes(1, 2).reshape(height, width)


def as_rows(tiles: Array) -> Array:
    height, width = tiles.shape
    return tiles.reshape(height // TILE, TILE, width // TILE, TILE).swapaxes(1, 2).reshape(height, width)


def from_planes(slot: Array, plane: int, width: int) -> Array:
    """The block so wide that a slot has in row-major order, in planes if `plane` is not 0."""
    block = as_rows(slot)
    if not plane or width % plane or block.shape[1] % (width // plane):
        return block
    return np.hstack(list(block.reshape(width // plane, len(block), -1)[..., :plane]))


def sweep(op: DstSweep, chip: Chip, process: Process, settings: Math) -> list[tuple[int, float, float, float]]:
    """Gives, for each shape of subblock, their number and the cycles to prepare, to make one and to pack it."""
    target, buffers = chip.target, chip.machine.buffers
    slot, precision = chip.slot(process, op.buffer, writing=True), buffers[op.buffer].precision
    slot = np.hsplit(slot, op.pieces)[op.piece]
    dst = _DstRegisters(chip, process, settings, slot.shape)
    for step in op.steps:
        if step.register + isinstance(step, Reduce) >= target.dst_tiles(settings.accumulator):
            raise CheckFailed(f"{process.stage.name} overruns DST with register {step.register}")
        dst.registers[step.register] = np.ascontiguousarray(dst.run(step), np.float32)
    ceiling = np.float32(op.ceiling.value if op.ceiling else np.inf)
    values = packed(np.clip(dst.registers[0], 0, ceiling) if op.relu else dst.registers[0], precision)
    if op.flatten:
        planes = np.hsplit(values, range(op.plane, values.shape[1], op.plane) if op.plane else 1)
        values = as_tiles(np.concatenate([each.ravel() for each in planes]).reshape(slot.shape))
    slot[...] = rounded(slot + values, precision) if op.accumulate else values

    shapes = {name: slot_tiles(each.shape) for name, each in buffers.items()}
    formats = {name: each.precision for name, each in buffers.items()}
    parts = subblocks(op, shapes[op.buffer], target.dst_tiles(settings.accumulator))
    _count(op, chip, slot.shape, parts, settings)
    packing = target.pack_cycles(precision, op.accumulate)
    return [
        (
            each.number,
            *making_cycles(op, each.shape, shapes, formats, target, settings.fidelity),
            math.prod(each.shape) * packing,
        )
        for each in parts
    ]


def _count(op: DstSweep, chip: Chip, shape: tuple[int, ...], parts: tuple[Subblocks, ...], settings: Math) -> None:
    """Each subblock unpacks its own rows of one factor, and columns of the other."""
    (rows, columns), buffers = shape, chip.machine.buffers
    for step in op.steps:
        match step:
            case Contract(_, a, b):
                depth = max(buffers[a].shape[1], buffers[b].shape[0])
                chip.multiplied(a, rows * columns * depth, PASSES[settings.fidelity])
                for side, name in enumerate((a, b)):
                    chip.used(name, depth * TILE * sum(each.number * each.shape[side] for each in parts))
            case ByRow(name, _, a, b):
                chip.used(a, rows * columns)
                chip.used(b, rows * columns)
                chip.events.worked(name, rows * columns)
            case Unpack(_, buffer, mode, _, minus):
                chip.used(buffer, rows * columns if mode in ("copy", "tilize") else buffers[buffer].words)
                if minus:
                    chip.used(minus, buffers[minus].words)
            case Reduce(name, _, buffer):
                chip.used(buffer, buffers[buffer].words)
                chip.events.worked(name, buffers[buffer].words)
            case Vector(name):
                chip.events.worked(name, rows * columns * step.operations)
    chip.used(op.buffer, rows * columns, writes=True)
    chip.used(op.buffer, rows * columns * op.accumulate)


class _DstRegisters:
    def __init__(self, chip: Chip, process: Process, settings: Math, shape: tuple[int, ...]) -> None:
        self.chip, self.process, self.settings, self.shape = chip, process, settings, shape
        self.registers: dict[int, Array] = defaultdict(lambda: np.zeros(shape, np.float32))

    def run(self, step: TileStep) -> Array:
        """The register's new contents."""
        own = self.registers[step.register]
        match step:
            case Unpack(_, buffer, mode, add):
                block = self._unpacked(buffer)
                block = block.T if mode == "transpose" else block
                block = from_planes(block, step.plane, self.shape[1]) if mode == "tilize" else block
                block = np.tile(block, (self.shape[0] // TILE, 1)) if mode == "copy" and len(block) == TILE else block
                block = block[:1] if mode == "element" else block
                block = self._filling(block[:, :1] if mode in ("column", "element") else block, buffer)
                block = block - self._filling(self._unpacked(step.minus)[:, :1], step.minus) if step.minus else block
                return truncated(own, TF32_BITS) + block if add else block
            case Fill(_, value):
                return np.full(self.shape, self._number(value))
            case Vector("fdiv", _, (int(dividend), FloatImmediate() as divisor)):
                return self.registers[dividend] * (np.float32(1) / self._number(divisor))
            case Vector(op, _, operands):
                values = (self.registers[each] if isinstance(each, int) else self._number(each) for each in operands)
                return np.asarray(reduce(_VECTOR[op], values) if step.is_extreme else _VECTOR[op](*values))
            case Mask():
                return self._masked(own, step)
            case Hide():
                known = self.process.counters | as_unknowns(self.chip.machine.state.scalars)
                row, column = np.indices(self.shape, sparse=True)
                for corner, down, across in step.planes(*self.shape):
                    own[corner.at(known) + down * row + across * column < 0] = self._number(step.value)
                return own
            case Contract(_, a, b, rest):
                left, right = self._unpacked(a), self._unpacked(b)
                if rest and (second := self._unpacked(rest)).shape == left.shape and left.shape[1] < len(right):
                    left = np.hstack([left, second])
                elif rest and second.shape == right.shape:
                    right = np.vstack([right, second])
                if (left.shape[0], left.shape[1], right.shape[1]) != (self.shape[0], right.shape[0], self.shape[1]):
                    raise CheckFailed(f"{self.process.stage.name} multiplies slots whose sizes do not match")
                multiply(own, left, right, PASSES[self.settings.fidelity], self.settings.accumulator)
                return own
            case ByRow(op, _, a, b):
                block, row = self._unpacked(a), self._filling(self._unpacked(b)[:1], b)
                repeats = [side // TILE if block.shape == (TILE, TILE) else 1 for side in self.shape]
                block = self._filling(np.tile(block, repeats), a)
                return block + row if op == "fadd" else own + scaled(row, block, PASSES[self.settings.fidelity])
            case Reduce(op, register, buffer, axis, mask):
                block = self._masked(self._unpacked(buffer), mask) if mask else self._unpacked(buffer)
                own[...] = self.registers[register + 1][...] = np.nan
                line = self._filling(_VECTOR[op].reduce(block, axis, keepdims=True), buffer)  # type: ignore[attr-defined]
                own.swapaxes(0, axis)[0] = line.swapaxes(0, axis)[0]
                return own

    def _unpacked(self, buffer: str) -> Array:
        return truncated(np.ascontiguousarray(self.chip.slot(self.process, buffer, writing=False)), TF32_BITS)

    def _filling(self, block: Array, buffer: str) -> Array:
        if any(size not in (1, wanted) for size, wanted in zip(block.shape, self.shape, strict=True)):
            raise CheckFailed(f"{self.process.stage.name} runs outside buffer {buffer}")
        return np.broadcast_to(block, self.shape).copy()

    def _masked(self, block: Array, mask: Mask) -> Array:
        start = mask.block.at(self.process.counters) * block.shape[mask.axis]
        block.swapaxes(0, mask.axis)[max(0, mask.length - start) :] = self._number(mask.value)
        return block

    def _number(self, value: FloatImmediate) -> np.float32:
        return np.float32(self.chip.machine.state.scalars[value.scalar] if value.scalar else value.value)
