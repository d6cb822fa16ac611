"""Keeps tensors in memory units between the calls that write and read them, where that is faster.

A buffer that keeps its units keeps its contents. So a tensor is given sites, its writer and its readers are pinned to
them, and the calls in between are kept off them. A roofline chooses what to keep, so most calls are mapped only once;
where a gain is in doubt, they are also mapped with everything in DRAM, and compared.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
from math import ceil, prod
from typing import NamedTuple

from msgspec.structs import replace

from meshloom.cost.graph_bound import multiplying_stages
from meshloom.errors import exhausted
from meshloom.ir.collective import Collective
from meshloom.ir.function import Function
from meshloom.ir.graph import Call, Graph, Operation
from meshloom.ir.layout import Layout
from meshloom.pipeline.graphs.parts import PartMapper, PartRequest
from meshloom.pipeline.graphs.tiers import lifetimes
from meshloom.target.rdu import Rdu

SRAM_SHARE = 0.5
"""The most of the chip's memory units that hold activations at one time."""


class Home(NamedTuple):
    """A tensor on `sites` during the calls of `span`. `operands` has its names in each call that touches it."""

    operands: dict[int, list[str]]
    span: range
    sites: tuple[int, ...]


def resident(
    graph: Graph, groups: Sequence[Call], plain: Sequence[PartRequest], target: Rdu, mapper: PartMapper, choose: bool
) -> list[PartRequest]:
    """The requests with sites for each tensor that they want on chip and, with `choose`, for each other that pays."""
    asked, chosen = _planned(graph, groups, plain, target, choose)
    plain = _keeping(plain, asked)
    return _keeping(plain, _paying(groups, plain, chosen, target, mapper))


def _planned(
    graph: Graph, groups: Sequence[Call], plain: Sequence[PartRequest], target: Rdu, choose: bool
) -> tuple[list[Home], list[Home]]:
    """Each tensor takes the free sites nearest the middle."""
    users = defaultdict[str, dict[int, list[str]]](dict)
    for number, (call, _) in enumerate(plain):
        for operand, name in (call.reads | call.writes).items():
            users[name].setdefault(number, []).append(operand)
    tensors, lives = {tensor.name: tensor for tensor in graph.tensors}, lifetimes(graph)
    reserved = {site for each in plain for site in each.options.reserved}
    memories = [site for site in _from_the_middle(target) if site not in reserved]
    needs = {name: ceil(tensors[name].size * tensors[name].precision.bytes / (target.pmu.kib * 1024)) for name in users}
    asked, chosen = list[Home](), list[Home]()
    for name, operands in users.items():
        first, (operand, *_) = next(iter(operands.items()))
        if plain[first].options.tier.get(operand) == "sram" and len(plain) > 1:
            sites = plain[first].options.sites.get(operand) or tuple(memories[: needs[name]])
            if len(sites) < needs[name]:
                raise exhausted(f"{name} in SRAM", "PMUs", needs[name], len(sites))
            asked.append(Home(operands, lives[name], sites))
            memories = [site for site in memories if site not in sites]
    busy_until = dict.fromkeys(memories[: max(0, len(memories) - int((1 - SRAM_SHARE) * target.pmus))], -1)
    on_chip = defaultdict[int, set[str]](set)
    for name, operands in users.items():
        if choose and tensors[name].role == "temporary" and _between_products(operands, plain):
            free = [site for site, last in busy_until.items() if last < lives[name].start]
            without = sum(_roofline(groups[at], target, on_chip[at]) for at in operands)
            kept = sum(_roofline(groups[at], target, {*on_chip[at], name}) for at in operands)
            if needs[name] <= len(free) and kept < without:
                chosen.append(Home(operands, lives[name], tuple(free[: needs[name]])))
                busy_until |= dict.fromkeys(free[: needs[name]], lives[name][-1])
                for number in operands:
                    on_chip[number].add(name)
    return asked, chosen


def _keeping(requests: Sequence[PartRequest], homes: Sequence[Home]) -> list[PartRequest]:
    changed = list(requests)
    for home in homes:
        for number in home.span:
            call, options = changed[number]
            if names := home.operands.get(number):
                tier, sites = options.tier | dict.fromkeys(names, "sram"), dict.fromkeys(names, home.sites)
                options = replace(options, tier=tier, sites=options.sites | sites)
            else:
                options = replace(options, reserved=tuple(sorted({*options.reserved, *home.sites})))
            changed[number] = PartRequest(call, options)
    return changed


def _paying(
    groups: Sequence[Call], plain: Sequence[PartRequest], homes: list[Home], target: Rdu, mapper: PartMapper
) -> list[Home]:
    """Those whose calls, from the writer to the last reader, take fewer cycles than with everything in DRAM."""

    def cycles(requests: Sequence[PartRequest], home: Home) -> float:
        return mapper.cycles(requests[number] for number in home.span)

    def least(number: int) -> float:
        is_loops = isinstance(plain[number].call.callee, Function | Collective)
        return mapper.cycles([plain[number]]) if is_loops else _roofline(groups[number], target, ())

    while homes:
        tried = _keeping(plain, homes)
        mapper.prepare(tried)
        doubtful = [each for each in homes if cycles(tried, each) >= sum(least(at) for at in each.span)]
        mapper.prepare(plain[number] for each in doubtful for number in each.span)
        losing = {each.span.start for each in doubtful if cycles(tried, each) >= cycles(plain, each)}
        if not losing:
            break
        homes = [each for each in homes if each.span.start not in losing]
    return homes


def _between_products(operands: dict[int, list[str]], plain: Sequence[PartRequest]) -> bool:
    """Whether only products touch it, each under one name, and it has no tier yet."""
    return len(operands) > 1 and all(
        not isinstance(plain[at].call.callee, Function | Collective)
        and len(own) == 1
        and own[0] not in plain[at].options.tier
        for at, own in operands.items()
    )


def _from_the_middle(target: Rdu) -> list[int]:
    sites, (x, y) = target.graph.sites, (target.mesh.cols / 2, target.mesh.rows / 2)
    memories = [number for number, site in enumerate(sites) if site.kind == target.memory_kind]
    return sorted(memories, key=lambda number: abs(sites[number].x - x) + abs(sites[number].y - y))


def _roofline(call: Call, target: Rdu, on_chip: Collection[str]) -> float:
    """The cycles of a group that streams each operand once: from DRAM, or through one port of a memory unit."""
    group, bound = call.callee, call.reads | call.writes
    assert isinstance(group, Graph)
    formats = {tensor.name: tensor.precision for tensor in group.tensors}
    operations = [node for node in group.nodes if isinstance(node, Operation)]
    streams = {(read.layout, False) for each in operations for read in each.reads if read.layout.tensor in call.reads}
    streams |= {(each.result, True) for each in operations if each.result.tensor in call.writes}
    ports, dram, latency = [], 0.0, 0
    for layout, write in streams:
        words, precision = _streamed(layout), formats[layout.tensor]
        if bound[layout.tensor] in on_chip:
            ports.append(words / target.bank_words(precision))
        else:
            dram += words * precision.bytes / target.bytes_per_cycle(target.dram.tier, write)
            latency = max(latency, write * target.dram.write_latency)
    lanes, stages = target.lanes(formats[operations[0].result.tensor]), multiplying_stages(target)
    return max(group.macs / (target.pcus * lanes * stages), dram, *ports) + latency


def _streamed(layout: Layout) -> int:
    """A convolution's image counts once for each tap, and what is broadcast counts once."""
    return prod(digit.size for axis in layout.axes for digit in axis if digit.stride)
