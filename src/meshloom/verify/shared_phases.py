"""Parts that share a phase fit the chip together, and each starts only once the one before it has finished."""

from collections.abc import Sequence
from itertools import groupby, pairwise

from msgspec.structs import replace

from meshloom.design.access import Pin
from meshloom.design.design import Design, Phase
from meshloom.design.netlist import Net, Unit
from meshloom.design.shared_phase import Barrier, SharedPhase
from meshloom.target.rdu import Rdu
from meshloom.verify import netlist
from meshloom.verify.findings import Findings, blaming, require


def check(design: Design, findings: Findings) -> None:
    """A part here reaches tensors through its address generators alone, so it is enough that those keep the order."""
    require(isinstance(design.target, Rdu) and design.options.chips == 1, "only one RDU's calls can share a phase")
    ends = [0, *(end for each in design.shared for end in (each.first, each.first + each.calls)), len(design.order)]
    require(all(a <= b for a, b in pairwise(ends)), "a call is in two shared phases, or is not one of the design's")
    for shared in design.shared:
        with blaming(f"in the phase that call {shared.first} starts,"):
            _check_phase(design, shared, findings)
    findings.prove("shared phases: their parts fit the chip together, and a barrier holds each back until its turn")


def _check_phase(design: Design, shared: SharedPhase, findings: Findings) -> None:
    order = design.order[shared.first : shared.first + shared.calls]
    turns = [(part, len(list(calls))) for part, calls in groupby(order)]
    parts = [design.parts[number] for number in dict.fromkeys(order)]
    period = [part for part, repeats in turns[: len(parts)] for _ in range(repeats)]
    require(all(part == period[at % len(period)] for at, part in enumerate(order)), "the parts run in no fixed cycle")
    require(len(shared.barriers) == min(len(turns) - 1, len(parts)), "there is not one barrier between each two parts")
    for part in parts:
        require(len(part.phases) == 1 and not part.parts, f"{part.workload.name} is not of one phase")
        require(all(each.tier != "sram" for each in part.tensors), f"{part.workload.name} has a tensor on the chip")
    phases = [part.phases[0] for part in parts]
    for number, barrier in enumerate(shared.barriers):
        _check_barrier(barrier, shared.units, phases[number], phases[(number + 1) % len(phases)])
    netlist.check(replace(design, phases=(_together(phases, shared),)), findings)


def _check_barrier(barrier: Barrier, units: Sequence[Unit], before: Phase, after: Phase) -> None:
    arrive, release = barrier.arrive, barrier.release
    require(arrive.join and not release.join, f"'{arrive.name}' is no join, or '{release.name}' is one")
    require(arrive.root.unit == release.root.unit, f"'{arrive.name}' and '{release.name}' do not meet")
    require(units[arrive.root.unit].kind == "pcu", f"'{arrive.name}' does not end at a compute unit")
    for net, phase in ((arrive, before), (release, after)):
        generators = {unit for unit in phase.units if unit.kind == "ag"}
        reached = {units[leaf.unit] for leaf in net.leaves}
        exact = reached == generators and net.network == "scalar"
        require(exact, f"'{net.name}' is not a scalar net to just the address generators of {phase.name}")


def _together(phases: Sequence[Phase], shared: SharedPhase) -> Phase:
    """All the units and nets of the configuration. The barriers' address generators are the parts' own."""
    units, nets = list[Unit](), list[Net]()

    def add(own: Sequence[Net], numbers: Sequence[int]) -> None:
        for net in own:
            root, *leaves = (Pin(numbers[pin.unit], pin.port) for pin in (net.root, *net.leaves))
            nets.append(replace(net, root=root, leaves=tuple(leaves)))

    for phase in phases:
        add(phase.nets, range(len(units), len(units) + len(phase.units)))
        units += phase.units
    generators = {unit: number for number, unit in enumerate(units) if unit.kind == "ag"}
    numbers = []
    for unit in shared.units:
        numbers.append(generators.get(unit, len(units)))
        if unit not in generators:
            units.append(unit)
    add([net for barrier in shared.barriers for net in (barrier.arrive, barrier.release)], numbers)
    return Phase("the shared phase", tuple(units), tuple(nets), (), (), (), ())
