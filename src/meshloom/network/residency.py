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
from meshloom.target.rdu import Rdu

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


def keep_on_chip(mapped: list[Mapped], outputs: Collection[str], target: Rdu, mapper: Mapper) -> list[Mapped]:
    """Tries each activation in the order that they are made, and keeps a trial that takes fewer cycles."""
    mapped = list(mapped)
    readers: dict[str, list[tuple[int, str]]] = {}
    for index, (layer, _) in enumerate(mapped):
        for operand, tensor in layer.reads.items():
            readers.setdefault(tensor, []).append((index, operand))
    for first, (layer, _) in enumerate(mapped):
        tensor = layer.writes.get("C", "")
        if tensor not in readers or tensor in outputs:
            continue
        operands = {0: "C"} | {index - first: operand for index, operand in readers[tensor]}
        span = mapped[first : first + max(operands) + 1]
        streamable = len(operands) > len(readers[tensor]) and set(operands.values()) <= {"A", "B", "C"}
        if streamable and _promising(span, operands, target) and (trial := _trial(span, operands, mapper)):
            mapped[first : first + len(span)] = trial
    return mapped


def _promising(span: list[Mapped], operands: Mapping[int, str], target: Rdu) -> bool:
    """`operands` gives the activation's name in each of the span's layers that touches it. Such a layer will still
    take its time to compute, and the time to pass the operand through one port of a memory unit."""
    saving = 0.0
    for index, operand in operands.items():
        gemm, row = span[index].layer.workload, _result(span[index]).row
        assert isinstance(gemm, Gemm)
        stored, precision = gemm.storage[operand], gemm.precision(operand)
        if prod(stored.shape) * precision.bytes > SRAM_SHARE * target.sram_bytes:
            return False
        streaming = prod(stored.layout.shape) / target.bank_words(precision)
        saving += row.modeled_cycles - max(streaming, row.compute_cycles or 0)
    return saving > LEAST_GAIN * _cycles(span)


def _trial(span: list[Mapped], operands: Mapping[int, str], mapper: Mapper) -> list[Mapped] | None:
    """The span with the activation on chip, if that is faster. The layers in between can only lose by it, so they
    are mapped again last, and only while there is a gain to lose."""
    trial = list(span)
    sites: tuple[int, ...] = ()
    for index in (*operands, *(index for index in range(len(span)) if index not in operands)):
        layer, options = span[index].layer, _result(span[index]).design.options
        if index not in operands and _cycles(trial) >= _cycles(span):
            return None
        if not (result := mapper.fitting(layer, _options_with(options, operands.get(index), sites))):
            return None
        sites = sites or home(result.design, "C")
        trial[index] = Mapped(layer, result)
    return trial if _cycles(trial) < _cycles(span) else None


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
