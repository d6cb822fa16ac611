"""What a design takes of its chip, in one form for every family."""

from collections import Counter, defaultdict
from typing import NamedTuple

from meshloom.design.cgra import CgraSchedule
from meshloom.design.design import Design, Phase
from meshloom.design.gemm_schedule import GemmSchedule
from meshloom.report.describe import link_loads
from meshloom.report.words import counted, size
from meshloom.target.graph import Link, ResourceGraph


class DrawnNet(NamedTuple):
    """A net's `links` between switches, and its `pins`: each a site, and the switch that it meets."""

    name: str
    links: tuple[Link, ...]
    pins: tuple[tuple[int, int], ...]


class Usage(NamedTuple):
    """`units` describes each site in use, and `labels` has a few words to print on some of them.

    `loads` counts what a link carries, in `noun`s, of which it has room for `budget`. Shared links have no budget.
    `regions` has the number of each site's region, where there are several, and `region_names` says what they are.
    """

    units: dict[int, str]
    labels: dict[int, list[str]]
    loads: Counter[Link]
    noun: str
    budget: int | None
    wires: list[DrawnNet]
    note: str
    regions: dict[int, int] = {}
    region_names: tuple[str, ...] = ()


def usage(design: Design) -> Usage:
    """Of several phases, that with the most units."""
    phase = max(design.running_phases, key=lambda phase: len(phase.units))
    if isinstance(phase.schedule, CgraSchedule):
        return _configuration(phase, phase.schedule)
    several = len(design.running_phases) > 1
    note = f"This is the largest of {len(design.running_phases)} phases, {phase.name}. " if several else ""
    return _netlist(phase, design.target.graph, note)


def _netlist(phase: Phase, graph: ResourceGraph, note: str) -> Usage:
    """The scalar network, which carries control, is drawn only where there is no other."""
    networks = {net.network for net in phase.nets}
    drawn = networks - {"scalar"} or networks
    loads, control = Counter[Link](), 0
    for (network, start, end), count in link_loads(phase).items():
        if network in drawn:
            loads[start, end] += count
        else:
            control = max(control, count)
    if control:
        note += f"Scalar nets are not drawn; their busiest link has {control} of {graph.capacity['scalar']}. "
    wires = [
        DrawnNet(
            net.name,
            net.directed_links,
            tuple(
                (phase.units[pin.unit].site, switch)
                for pin, switch in zip((net.root, *net.leaves), (net.route.entry, *net.route.exits), strict=True)
            ),
        )
        for net in phase.nets
        if net.route and net.network in drawn
    ]
    exclusive = next((network for network in ("vector", "scalar") if network in drawn), None)
    noun, budget = (f"{exclusive} net", graph.capacity[exclusive]) if exclusive else ("route", None)
    if len(phase.regions) == 1:
        return Usage(_contents(phase), {}, loads, noun, budget, wires, note)
    regions = {phase.units[unit].site: stage.region for stage in phase.stages for unit in stage.units}
    names = tuple("a product" if isinstance(each.schedule, GemmSchedule) else "cells" for each in phase.regions)
    return Usage(_contents(phase), {}, loads, noun, budget, wires, note, regions, names)


def _contents(phase: Phase) -> dict[int, str]:
    """Each site's unit, with the buffers that it holds."""
    parts = defaultdict[int, list[str]](list)
    for unit in phase.units:
        parts[unit.site].append(unit.name)
    for buffer in phase.buffers:
        slot = f"{'x'.join(map(str, buffer.shape))} {buffer.precision}"
        total = size(buffer.bytes)
        chain = len(buffer.units) > 1 and phase.units[buffer.units[0]].kind == "pmu"
        text = (
            f"buffer {buffer.name}: {slot}, depth {buffer.depth}, {total}" + f" over {len(buffer.units)} PMUs" * chain
        )
        for number in buffer.units:
            parts[phase.units[number].site].append(text)
    return {site: "; ".join(texts) for site, texts in parts.items()}


def _configuration(phase: Phase, schedule: CgraSchedule) -> Usage:
    """A CGRA's routes are the moves in its words. The context that runs longest is shown."""
    op = phase.configuration
    if not op.contexts:
        return Usage({}, {}, Counter(), "word", 1, [], "")
    context, _ = max(zip(op.contexts, schedule.trips, strict=True), key=lambda each: each[0].ii * each[1].total)
    labels, loads, steps = defaultdict[int, list[str]](list), Counter[Link](), defaultdict[int, list[str]](list)
    for word in sorted(context.words, key=lambda word: word.slot):
        targets = [to.number for to, _ in word.moves if to.kind == "link"]
        loads.update((word.site, to) for to in targets)
        ops = ["+".join(cell.op for cell in word.instruction.cells)] if word.instruction else []
        labels[word.site] += ops
        steps[word.site].append(f"slot {word.slot}: {', '.join(ops + [f'to {to}' for to in targets]) or 'hold'}")
    units = {site: f"element {site}; {'; '.join(each)}" for site, each in steps.items()}
    note = f"Each element lists its operations; at II {context.ii} a link has room for {counted(context.ii, 'word')}. "
    if len(op.contexts) > 1:
        note += f"This is the longest running of {len(op.contexts)} contexts, the {context.name}. "
    return Usage(units, labels, loads, "word", context.ii, [], note)
