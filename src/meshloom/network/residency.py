"""Keeps activations in memory units between the products that write and read them, where that is faster.

A buffer that keeps its units keeps its contents. So an activation is given sites, its writer and its readers are
pinned to them, and the layers in between are kept off them. A roofline chooses what to keep, so most layers are
mapped only once; where a gain is in doubt, they are also mapped with everything in DRAM, and compared.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from math import prod
from typing import NamedTuple

from msgspec.structs import replace

from meshloom.cost.matmul.bound import lower_bound
from meshloom.design.design import Design
from meshloom.errors import CheckFailed
from meshloom.ir.gemm import Gemm
from meshloom.ir.layout import Layout
from meshloom.ir.network import Layer
from meshloom.ir.workload import Options
from meshloom.mapping.rdu.group import group_of
from meshloom.mapping.rdu.matmul.task import task_of
from meshloom.network.mapper import Mapped, Mapper, Step, in_layer
from meshloom.target.rdu import Rdu

SRAM_SHARE = 0.5
"""The most of the chip's memory units that hold activations at one time."""


class Kept(NamedTuple):
    """An activation on `sites`. `operands` has its name in each layer that touches it, by the layer's number."""

    operands: dict[int, str]
    sites: tuple[int, ...]

    @property
    def span(self) -> range:
        return range(min(self.operands), max(self.operands) + 1)


def planned(steps: Sequence[Step], outputs: Collection[str], target: Rdu) -> list[Kept]:
    """The activations to try, in the order that they are made. Each takes the free sites nearest the middle."""
    reserved = {site for step in steps for site in step.options.reserved}
    busy_until = dict.fromkeys((site for site in _from_the_middle(target) if site not in reserved), -1)
    on_chip, found = defaultdict[int, set[str]](set), []
    for operands in _between_products([step.layer for step in steps], outputs):
        first, gemms = min(operands), {index: _gemm(steps[index]) for index in operands}
        needed = task_of(group_of(gemms[first]), target, Options(tier={"C": "sram"})).problem.home_pmus("C")
        free = [site for site, last in busy_until.items() if last < first]
        without = sum(_roofline(gemms[index], target, on_chip[index]) for index in operands)
        kept = sum(_roofline(gemms[index], target, {*on_chip[index], name}) for index, name in operands.items())
        if needed <= len(free) and kept < without:
            found.append(Kept(operands, tuple(free[:needed])))
            busy_until |= dict.fromkeys(free[:needed], max(operands))
            for index, name in operands.items():
                on_chip[index].add(name)
    return found


def keeping(steps: Sequence[Step], activations: Sequence[Kept]) -> list[Step]:
    """The steps with the options that keep those activations."""
    changed = list(steps)
    for activation in activations:
        for index in activation.span:
            layer, options = changed[index]
            if name := activation.operands.get(index):
                tier, sites = options.tier | {name: "sram"}, options.sites | {name: activation.sites}
                options = replace(options, tier=tier, sites=sites)
            else:
                options = replace(options, reserved=tuple(sorted({*options.reserved, *activation.sites})))
            changed[index] = Step(layer, options)
    return changed


def paying(steps: Sequence[Step], activations: list[Kept], target: Rdu, mapper: Mapper) -> list[Kept]:
    """Those whose layers, from the writer to the last reader, take fewer cycles than with everything in DRAM."""

    def cycles(tried: Sequence[Step], activation: Kept) -> float:
        return mapper.cycles(tried[index] for index in activation.span)

    def least(step: Step) -> float:
        workload = step.layer.workload
        return _roofline(workload, target, ()) if isinstance(workload, Gemm) else mapper.cycles([step])

    while True:
        tried = keeping(steps, activations)
        mapper.prepare(tried)
        doubtful = [each for each in activations if cycles(tried, each) >= sum(least(steps[at]) for at in each.span)]
        mapper.prepare(steps[index] for each in doubtful for index in each.span)
        losing = {each.span.start for each in doubtful if cycles(tried, each) >= cycles(steps, each)}
        if not losing:
            return activations
        activations = [each for each in activations if each.span.start not in losing]


def check_handovers(mapped: Sequence[Mapped]) -> None:
    """A certificate covers one design. This follows which part of which tensor each site holds from one design to
    the next: an operand that starts on chip must still be there, and one that starts in DRAM must not be on chip."""
    holders: dict[int, tuple[str, int]] = {}
    only_on_chip = set()
    for layer, design in ((layer, result.design) for layer, result in mapped if result):
        intact = set[int]()
        for operand, tensor in layer.reads.items():
            sites = home(design, operand)
            if tensor in only_on_chip and not sites:
                raise in_layer(layer, CheckFailed(f"it reads {operand} from DRAM, but that was left on chip"))
            for part, site in enumerate(sites):
                if holders.get(site) != (tensor, part):
                    raise in_layer(layer, CheckFailed(f"it reads {operand} from site {site}, which does not hold it"))
            intact.update(sites)
        for site in {unit.site for phase in design.phases for unit in phase.units} - intact:
            holders.pop(site, None)
        for operand, tensor in layer.writes.items():
            for part, site in enumerate(home(design, operand)):
                holders[site] = tensor, part
                only_on_chip.add(tensor)


def home(design: Design, operand: str) -> tuple[int, ...]:
    """The sites that hold an operand, in order. It has none if it is in DRAM."""
    if design.options.tier.get(operand) != "sram":
        return ()
    phase = design.phases[0]
    return tuple(phase.units[unit].site for buffer in phase.buffers if buffer.name == operand for unit in buffer.units)


def _between_products(layers: Sequence[Layer], outputs: Collection[str]) -> Iterator[dict[int, str]]:
    """The `operands` of each tensor that a product writes and only products read, each as one of its factors."""
    readers = defaultdict[str, list[tuple[int, str]]](list)
    for index, layer in enumerate(layers):
        for operand, tensor in layer.reads.items():
            readers[tensor].append((index, operand))
    for index, layer in enumerate(layers):
        tensor = layer.writes.get("C", "")
        if readers[tensor] and tensor not in outputs:
            operands = dict(readers[tensor])
            if len(operands) == len(readers[tensor]) and set(operands.values()) <= {"A", "B"}:
                yield {index: "C"} | operands


def _from_the_middle(target: Rdu) -> list[int]:
    sites, (x, y) = target.graph.sites, (target.mesh.cols / 2, target.mesh.rows / 2)
    memories = [number for number, site in enumerate(sites) if site.kind == target.memory_kind]
    memories.sort(key=lambda number: abs(sites[number].x - x) + abs(sites[number].y - y))
    return memories[: int(SRAM_SHARE * len(memories))]


def _roofline(gemm: Gemm, target: Rdu, on_chip: Collection[str]) -> float:
    """The cycles of a product that streams each operand once: from DRAM, or through one port of a memory unit."""
    problem = task_of(group_of(gemm), target, Options(tier=dict.fromkeys(on_chip, "sram"))).problem
    ports, dram = [], 0.0
    for name, operand in gemm.storage.items():
        words, precision = _streamed(operand.layout), gemm.precision(name)
        if name in on_chip:
            ports.append(words / target.bank_words(precision))
        else:
            dram += words * precision.bytes / target.bytes_per_cycle(target.dram.tier, write=name == "C")
    return max(lower_bound(problem), dram, *ports) + (0 if "C" in on_chip else target.dram.write_latency)


def _streamed(layout: Layout) -> int:
    """A convolution's image counts once for each tap, and what is broadcast counts once."""
    return prod(digit.size for axis in layout.axes for digit in axis if digit.stride)


def _gemm(step: Step) -> Gemm:
    assert isinstance(step.layer.workload, Gemm)
    return step.layer.workload
