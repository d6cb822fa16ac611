"""What a part expects to find in its buffers was loaded by earlier calls, and has had room there ever since."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

from msgspec.structs import replace

from meshloom.design.blocks import Move
from meshloom.design.design import Design, Phase, Stage
from meshloom.design.preload import Preload
from meshloom.design.preloading import destination, preloaded_buffers, with_preloads
from meshloom.design.program import Loop, Signal, Wait, leaves
from meshloom.ir.graph import Graph
from meshloom.ir.workload import Options
from meshloom.target.rdu import Rdu
from meshloom.verify import netlist
from meshloom.verify.findings import Findings, Refuted, blaming, require
from meshloom.verify.handovers import home

PRELOADED = "the first blocks of an operand are loaded by earlier calls, in room that is taken to be in one piece"


def check(design: Design, findings: Findings) -> None:
    """Of a part alone, only that a courier could do its preloaded stages' first moves."""
    target = design.target
    if not isinstance(target, Rdu) or design.options.chips > 1:
        raise Refuted("only one RDU's calls can load for one another")
    for phase in design.phases:
        for stage in (each for each in phase.stages if each.preloaded):
            with blaming(f"stage '{stage.name}'"):
                _check_loader(design, phase, stage)
            findings.assume(PRELOADED)
    require(design.parts or not design.preloads, "a design without calls has preloads")
    if design.parts:
        _check_rows(design)
        _check_room(design, target)
        for courier, preloads in design.preloads_by_courier.items():
            with blaming(f"with its preloads, call {courier}"):
                _check_courier(design, courier, preloads, target, findings)
        findings.prove("preloads: each row is loaded once before its call, over free wires, and has room until then")


def _check_loader(design: Design, phase: Phase, stage: Stage) -> None:
    """Its first blocks wait for nothing, and each has a slot of its own."""
    body = stage.program
    while len(body) == 1 and isinstance(body[0], Loop) and not body[0].guards:
        body = body[0].body
    match body:
        case [Wait(channel, "credit", 1), Move([read], writes, _, None), Signal(same, "token", 1)] if channel == same:
            plain = not any(each.when or each.gather or each.units for each in (read, *writes))
            require(plain and len(design.phases) == 1, "is preloaded, but is not a plain loader of a single phase")
            require(0 < stage.preloaded <= phase.channels[channel].credits, "is preloaded beyond its credits")
        case _:
            raise Refuted("is preloaded, but does more than load one block after another")
    for to in (preloaded_buffers(design)[write.box.memory] for write in writes):
        require(to.tensor.role == "input" and to.tensor.tier != "sram", "is preloaded with other than an input in DRAM")
        origins = {to.write.box.origin[axis] for axis in range(3)}
        whole = to.write.box.extent == to.buffer.shape and not any(each.const or each.terms for each in origins)
        slots = [to.write.box.slot.at(to.counters(block)) for block in range(to.slots)]
        in_order = slots == list(range(to.slots)) and to.slots <= to.buffer.depth
        require(whole and in_order and len(to.buffer.units) == 1, f"does not fill whole slots of '{to.buffer.name}'")


def _check_rows(design: Design) -> None:
    """The preloads of each buffer follow one another without a gap, from a tensor that no call changes."""
    loads, calls = defaultdict[tuple[int, str], list[Preload]](list), design.calls
    for each in design.preloads:
        require(
            0 <= each.courier < each.user < len(calls), f"a preload of '{each.buffer}' does not come before its call"
        )
        loads[each.user, each.buffer].append(each)
    for user, (call, part) in enumerate(calls):
        for name, to in preloaded_buffers(part).items():
            spans = sorted((each.first, each.stop) for each in loads.pop((user, name), ()))
            edges = [(0, 0), *spans, (to.rows, to.rows + 1)]
            tiled = all(stop == first < end for (_, stop), (first, end) in pairwise(edges))
            require(tiled, f"not each row that '{call.name}' expects in '{name}' is loaded once")
            tensor = design.tensors_by_name[call.reads[to.tensor.name]]
            require(tensor.role == "input", f"'{tensor.name}' is loaded before it is sure to have its value")
    require(not loads, "a preload fills a buffer that does not expect it")


def _check_room(design: Design, target: Rdu) -> None:
    """Beside each call's buffers, and the homes of all the tensors that are live."""
    graph, calls, tensors = design.workload, design.calls, design.tensors_by_name
    assert isinstance(graph, Graph)
    homes: dict[str, tuple[int, ...]] = {}
    for call, part in calls:
        require(not part.parts, f"'{call.name}' has calls of its own, whose room is not followed")
        for own, name in call.bindings.items():
            if sites := home(part, own):
                require(homes.setdefault(name, sites) == sites, f"'{name}' has two homes, whose room is not followed")
    spans, changes = graph.spans_of_use(), defaultdict[int, list[tuple[int, float]]](list)
    for name, sites in homes.items():
        tensor = tensors[name]
        first = 0 if tensor.comes_in else spans[name].start
        stop = len(calls) if tensor.goes_out or tensor.weight else spans[name].stop
        changes[first] += [(site, tensor.bytes / len(sites)) for site in sites]
        changes[stop] += [(site, -tensor.bytes / len(sites)) for site in sites]
    for each in design.preloads:
        to = destination(design, each)
        changes[each.courier].append((to.site, (each.stop - each.first) * to.row_bytes))
        changes[each.user].append((to.site, (each.first - each.stop) * to.row_bytes))
    kept = defaultdict[int, float](float)
    for number, (call, part) in enumerate(calls):
        for site, size in changes[number]:
            kept[site] += size
        for phase in part.running_phases:
            held = kept.copy()
            for buffer in (each for each in phase.buffers if each.name not in call.bindings):
                size = buffer.bytes / len(buffer.units)
                for unit in buffer.units:
                    held[phase.units[unit].site] += size
            for site, size in held.items():
                require(size < target.pmu.bytes + 1, f"during '{call.name}', site {site} holds {size:.0f} bytes")


def _check_courier(design: Design, courier: int, preloads: Sequence[Preload], target: Rdu, findings: Findings) -> None:
    """Its configuration is its own, and has the units, ports and links. Only moves into buffers can take turns with a
    preload at a unit's banks."""
    part, shares = design.part_of(courier), (range(x.first, x.first + x.calls) for x in design.shared)
    require(len(part.phases) == 1 and not any(courier in each for each in shares), "is not of one phase of its own")
    for each in preloads:
        lanes = target.move_lanes(destination(design, each).buffer.precision)
        require(each.delay >= 0 and 0 < each.lanes <= lanes, f"cannot load '{each.buffer}' at that time or rate")
    whole = with_preloads(design, courier, preloads)
    (phase,), sites = whole.phases, {destination(design, each).site for each in preloads}
    streams = [net for net in phase.nets if net.network == "vector"]
    netlist.check(replace(whole, options=Options(), phases=(replace(phase, nets=tuple(streams)),)), findings)
    buffers = {each.name for each in phase.buffers if len(each.units) == 1} - whole.tensors_by_name.keys()
    moves = (op for stage in phase.stages for op in leaves(stage.program) if isinstance(op, Move))
    turns = {write.pin for move in moves for write in move.writes if write.box.memory in buffers}
    for leaf in (leaf for net in streams for leaf in net.leaves):
        unit = phase.units[leaf.unit]
        require(leaf in turns or unit.site not in sites, f"writes unit '{unit.name}' in a way that cannot wait")
