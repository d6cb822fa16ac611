"""Tensors, buffers, banks and address generators."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import cache, partial
from itertools import pairwise, takewhile
from math import ceil, prod

from meshloom.design.access import Access, Pin
from meshloom.design.blocks import Move, Product
from meshloom.design.design import Buffer, Design, Phase
from meshloom.design.program import Signal, Wait
from meshloom.ir.tensor import Tensor
from meshloom.ir.workload import Dataflow
from meshloom.target.rdu import Rdu
from meshloom.verify.findings import Findings
from meshloom.verify.iteration_domain import Leaf, accesses
from meshloom.verify.legality import shared_homes

Memories = dict[str, Buffer | Tensor]
"""Where the words of each memory are: in a buffer, or in a tensor in DRAM."""


def homes(design: Design, phase: Phase) -> Memories:
    found: Memories = {**design.tensors_by_name}
    found |= {buffer.name: buffer for buffer in phase.buffers}
    return found | {name: found[layout.tensor] for name, layout in phase.windows.items()}


def check_tensors(design: Design, target: Rdu, findings: Findings) -> None:
    held: Counter[str] = Counter()
    for tensor in design.tensors:
        name = f"tensor '{tensor.name}'"
        findings.check(tensor.tier in target.tiers, f"{name} is in '{tensor.tier}', which the target lacks")
        asked = design.options.tier.get(tensor.name, tensor.tier)
        findings.check(tensor.tier == asked, f"{name} is in {tensor.tier}, and the options ask for {asked}")
        held[tensor.tier] += tensor.bytes
        _check_home(design, tensor, findings)
    for tier, dram in target.drams.items():
        fits = dram.bytes is None or held[tier] <= dram.bytes
        findings.check(fits, f"the tensors in {tier} take {held[tier]} bytes, over its {dram.gib} GiB")


def _check_home(design: Design, tensor: Tensor, findings: Findings) -> None:
    """A tensor on the chip stays in the same memory units from when it has a value until it is last needed."""
    name = f"tensor '{tensor.name}'"
    buffers = [next((b for b in phase.buffers if b.name == tensor.name), None) for phase in design.phases]
    kept = [number for number, buffer in enumerate(buffers) if buffer]
    if tensor.tier != "sram" or not kept:
        findings.check(tensor.tier != "sram" and not kept, f"{name} is in {tensor.tier}, which its buffers contradict")
        return
    first = 0 if tensor.comes_in else kept[0]
    last = len(buffers) - 1 if tensor.goes_out else kept[-1]
    places = set()
    for phase, buffer in zip(design.phases[first : last + 1], buffers[first : last + 1], strict=True):
        places.add(buffer and tuple(phase.units[unit].site for unit in buffer.units))
        if buffer:
            holds = buffer.precision is tensor.precision and buffer.words * buffer.depth >= prod(tensor.shape)
            findings.check(holds, f"{name} does not fit the buffer that is its home")
    findings.check(len(places) == 1, f"{name} does not keep its memory units from phase to phase")
    if asked := design.options.sites.get(tensor.name):
        findings.check(places == {asked}, f"{name} is not on the sites that the options ask for")


def _links(phase: Phase) -> set[tuple[int, int]]:
    return {(net.root.unit, leaf.unit) for net in phase.nets if net.network == "vector" for leaf in net.leaves}


def check_buffers(design: Design, phase: Phase, target: Rdu, findings: Findings) -> None:
    """A home needs only the nets that its reads take, which are checked with those."""
    links, tensors = _links(phase), {tensor.name for tensor in design.tensors}
    held: dict[int, float] = defaultdict(float)
    for buffer in phase.buffers:
        name = f"buffer '{buffer.name}'"
        findings.check(all(phase.units[unit].kind == "pmu" for unit in buffer.units), f"{name} is not in memory units")
        chained = buffer.name in tensors or links.issuperset(pairwise(buffer.units))
        findings.check(chained, f"{name} has no net from each of its units to the next")
        for unit in buffer.units:
            held[unit] += buffer.bytes / len(buffer.units)
    for unit, own in held.items():
        size = own + sum(size for site, size in design.options.occupied if site == phase.units[unit].site)
        findings.check(
            size <= target.pmu.bytes,
            f"unit '{phase.units[unit].name}' holds {ceil(size)} bytes, over its {target.pmu.kib} KiB",
        )


def check_accesses(
    design: Design, phase: Phase, programs: list[list[Leaf]], memories: Memories, target: Rdu, findings: Findings
) -> None:
    """Stages run at once, so their demands on a unit's banks add up. One stage's operations take turns, and so do
    the streams that share a home. A fill that every other writer of a unit waits for has its banks to itself."""
    links, tensors = _links(phase), design.tensors_by_name
    reached = {
        leaf: units
        for net in phase.nets
        if net.network == "vector"
        for units in [{leaf.unit for leaf in net.leaves}]
        for leaf in net.leaves
    }
    room = target.sram_bytes
    users: dict[tuple[Pin, bool], int] = {}
    demands, writers = defaultdict[tuple[int, bool], dict[int, int]](dict), defaultdict[int, set[int]](set)
    shared: dict[tuple[int, bool], int] = {}
    for stage, program in enumerate(programs):
        busiest: dict[tuple[int, bool], int] = {}
        for op, _, domain in program:
            for access, writing in accesses(op):
                findings.steps += 1
                fault = _access_fault(access, writing, phase, memories, reached, links)
                for unit in (access.units or getattr(memories[access.box.memory], "units", ())) if writing else ():
                    writers[unit].add(stage)
                if access.units and not fault:
                    memory = memories[access.box.memory]
                    home = memory.units if isinstance(memory, Buffer) else ()
                    fault = shared_homes.fault(access, op, domain, phase, tensors.get(memory.name), home)
                    shared |= {(unit, writing): target.pmu.banks * 32 for unit in access.units}
                if (words := prod(access.box.extent)) > room and words > room + prod(memories[access.box.memory].shape):
                    fault = "with a box larger than its tensor and the whole chip"
                if users.setdefault((access.pin, writing), stage) != stage:
                    fault = "through a port that another stage uses"
                if phase.units[access.pin.unit].kind == "ag" and (access.pin, not writing) in users:
                    fault = "through an address generator that also streams the other way"
                if fault:
                    verb = "writes" if writing else "reads"
                    findings.refute(f"stage '{phase.stages[stage].name}' {verb} '{access.box.memory}' {fault}")
            if isinstance(op, Move | Product):
                once = len({read.pin for read in op.reads}) == len(op.reads)
                findings.check(once, f"stage '{phase.stages[stage].name}' drives one output with two reads")
                for key, bits in _bank_demand(op, phase, memories, target, findings).items():
                    busiest[key] = max(busiest.get(key, 0), bits)
        for key, bits in busiest.items():
            demands[key][stage] = bits
    banks, held_back = Counter(shared), cache(partial(_held_back, phase))
    for (unit, writing), own in demands.items():
        others = writers[unit] if writing else set()
        alone = [stage for stage in own if len(others) > 1 and others - {stage} <= held_back(stage)]
        together = banks[unit, writing] + sum(bits for stage, bits in own.items() if stage not in alone)
        banks[unit, writing] = max(together, *own.values())
    for (unit, writing), demand in banks.items():
        findings.check(
            demand <= target.pmu.banks * 32,
            f"unit '{phase.units[unit].name}' is {'written' if writing else 'read'} {ceil(demand / 32)} words a cycle, "
            f"over its {target.pmu.banks} banks",
        )


def _held_back(phase: Phase, stage: int) -> set[int]:
    """The stages that do nothing until this one's only move has landed."""
    match phase.stages[stage].program:
        case [Wait(), Move(), Signal(channel, "token")] if phase.channels[channel].writer == stage:
            firsts = (takewhile(lambda op: isinstance(op, Wait), each.program) for each in phase.stages)
            return {number for number, waits in enumerate(firsts) if Wait(channel, "token") in waits}
    return set()


def _access_fault(
    access: Access,
    writing: bool,
    phase: Phase,
    memories: Memories,
    reached: dict[Pin, set[int]],
    links: set[tuple[int, int]],
) -> str:
    home, pin = memories[access.box.memory], access.pin
    if isinstance(home, Tensor):
        if home.tier == "sram":
            return "in a phase in which it has no home"
        return "" if phase.units[pin.unit].kind == "ag" and pin.port == 0 else "without an address generator"
    units = access.units or home.units
    if not writing:
        if pin.unit != units[-1]:
            return "from other than the last of its units"
        later = (units[at + 1 :] if access.units else units[at + 1 : at + 2] for at in range(len(units) - 1))
        joined = all(any((unit, other) in links for other in own) for unit, own in zip(units, later, strict=False))
        return "" if joined else "with no net from each of its units to the next"
    if pin.unit not in units or not reached.get(pin, set()).issuperset(units):
        return "by a net that does not reach all of its units"
    return ""


def _bank_demand(
    op: Move | Product, phase: Phase, memories: Memories, target: Rdu, findings: Findings
) -> dict[tuple[int, bool], int]:
    """The bits a cycle that one operation reads from, and writes to, each memory unit.

    Writes wait their turn for the banks, and so do reads that are not a multiplier's operands.
    """
    demand = defaultdict[tuple[int, bool], int](int)
    streams = dict(_operand_streams(op, phase)) if isinstance(op, Product) else {}
    for access, writing in accesses(op):
        home = memories[access.box.memory]
        if not isinstance(home, Buffer) or access.units:
            continue
        if isinstance(op, Move):
            words = min(op.lanes, prod(access.box.extent))
        elif not writing and access.pin in streams:
            rows, columns = map(min, streams[access.pin], access.box.extent[1:])
            words = rows * columns
            sides = zip(home.banking, streams[access.pin], access.box.extent[1:], strict=True)
            aligned = all(banks % lanes == 0 or extent <= banks for banks, lanes, extent in sides)
            findings.check(
                min(rows, columns) == 1 or (aligned and prod(home.banking) <= target.bank_words(home.precision)),
                f"buffer '{home.name}' is not banked for reads of {rows} x {columns} words a cycle",
            )
        else:
            words = op.lanes[0] * op.lanes[1]
        bits = words * home.precision.bits
        for unit in home.units:
            if not writing and (isinstance(op, Move) or access.pin in streams):
                demand[unit, writing] += bits
            else:
                demand[unit, writing] = max(demand[unit, writing], min(bits, target.pmu.banks * 32))
    return demand


def _operand_streams(product: Product, phase: Phase) -> Iterator[tuple[Pin, tuple[int, int]]]:
    """The output behind each operand stream, and the rows and columns that it carries in a cycle."""
    a, b = stream_shapes(product)
    shapes = {
        (unit.unit, port): shape
        for unit in product.multipliers
        for ports, shape in ((unit.a, a), (unit.b, b))
        for port in ports
    }
    for net in phase.nets:
        if net.network == "vector":
            yield from ((net.root, shapes[key]) for leaf in net.leaves if (key := (leaf.unit, leaf.port)) in shapes)


def stream_shapes(product: Product) -> tuple[tuple[int, int], tuple[int, int]]:
    """What an A and a B stream carry in a cycle. Stationary weights are shifted in a row at a time."""
    m, n, k = product.lanes
    return (m, k), (1 if product.dataflow is Dataflow.WeightStationary else k, n)
