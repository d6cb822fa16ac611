"""Keeps activations in memory units between the products that write and read them, where that is faster.

A buffer that keeps its units keeps its contents. So the readers are pinned to the units that the writer got, and
the layers in between are kept off them.
"""

from collections.abc import Collection, Mapping
from math import prod

from msgspec.structs import replace

from meshloom.design.design import Design
from meshloom.ir.gemm import Gemm
from meshloom.ir.workload import Options
from meshloom.network.mapper import Mapped, Mapper
from meshloom.pipeline import Result

SRAM_SHARE = 0.5
"""The most of the chip's memory that one activation may take."""
LEAST_GAIN = 0.02
"""A trial maps every layer that it touches again, so it must stand to save this share of their cycles."""


def home(design: Design, operand: str) -> tuple[int, ...]:
    """The sites that hold an operand, in order. It has none if it is in DRAM."""
    if design.options.tier.get(operand) != "sram":
        return ()
    phase = design.phases[0]
    return tuple(phase.units[unit].site for buffer in phase.buffers if buffer.name == operand for unit in buffer.units)


def keep_on_chip(mapped: list[Mapped], outputs: Collection[str], mapper: Mapper) -> list[Mapped]:
    """Tries each activation in the order that they are made, and keeps a trial that takes fewer cycles."""
    mapped = list(mapped)
    readers: dict[str, list[tuple[int, str]]] = {}
    for index, (layer, _) in enumerate(mapped):
        for operand, tensor in layer.reads.items():
            readers.setdefault(tensor, []).append((index, operand))
    for first, (layer, _) in enumerate(mapped):
        tensor = layer.writes.get("C")
        if tensor not in readers or tensor in outputs:
            continue
        operands = {index - first: operand for index, operand in readers[tensor]}
        span = mapped[first : first + max(operands) + 1]
        if len(operands) == len(readers[tensor]) and _promising(span, operands, mapper):
            trial = _trial(span, operands, mapper)
            if trial and _cycles(trial) < _cycles(span):
                mapped[first : first + len(span)] = trial
    return mapped


def _promising(span: list[Mapped], operands: Mapping[int, str], mapper: Mapper) -> bool:
    """Only a product's own operands can start on chip. What they could save is the time spent beyond computing."""
    gemm = span[0].layer.workload
    assert isinstance(gemm, Gemm)
    size = prod(gemm.storage["C"].shape) * gemm.precision("C").bytes
    if size > SRAM_SHARE * mapper.target.sram_bytes or not set(operands.values()) <= {"A", "B"}:
        return False
    rows = [_result(span[index]).row for index in (0, *operands)]
    spare = sum(min(row.modeled_cycles - (row.compute_cycles or 0), row.dram_cycles or 0) for row in rows)
    return spare > LEAST_GAIN * _cycles(span)


def _trial(span: list[Mapped], operands: Mapping[int, str], mapper: Mapper) -> list[Mapped] | None:
    """`operands` gives the activation's name in each of the span's layers that reads it."""
    trial: list[Mapped] = []
    sites: tuple[int, ...] = ()
    for index, step in enumerate(span):
        options = _options_with(_result(step).design.options, operands.get(index) if index else "C", sites)
        if not (result := mapper.fitting(step.layer, options)):
            return None
        sites = sites or home(result.design, "C")
        trial.append(Mapped(step.layer, result))
    return trial


def _options_with(options: Options, operand: str | None, sites: tuple[int, ...]) -> Options:
    if operand is None:
        return replace(options, reserved=tuple(sorted({*options.reserved, *sites})))
    pinned = options.sites | {operand: sites} if sites else options.sites
    return replace(options, tier=options.tier | {operand: "sram"}, sites=pinned)


def _result(step: Mapped) -> Result:
    assert step.result, "every layer has a design on an RDU"
    return step.result


def _cycles(span: list[Mapped]) -> int:
    return sum(_result(step).row.modeled_cycles for step in span)
