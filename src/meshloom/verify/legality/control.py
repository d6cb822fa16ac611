"""Stages keep to their own units, and every token and credit has a net between the right stages."""

from collections import Counter

from meshloom.design.blocks import Move, Product
from meshloom.design.design import Channel, Phase, Stage
from meshloom.design.program import Signal
from meshloom.verify.findings import Findings
from meshloom.verify.iteration_domain import Leaf, accesses


def check(phase: Phase, programs: list[list[Leaf]], findings: Findings) -> None:
    units = [units_of(stage, program) for stage, program in zip(phase.stages, programs, strict=True)]
    for number, stages in Counter(unit for own in units for unit in own).items():
        unit = phase.units[number]
        findings.check(stages == 1 or unit.kind == "pmu", f"unit '{unit.name}' is in {stages} stages")
    for net in phase.nets:
        findings.check(not net.join or net.network == "scalar", f"net '{net.name}' merges data")
    carried = Counter(net for channel in phase.channels for net in (channel.token, channel.credit) if net is not None)
    for number, channels in carried.items():
        findings.check(channels == 1, f"net '{phase.nets[number].name}' carries {channels} kinds of signal")
    fetching = [any(phase.units[unit].kind == "ag" for unit in own) for own in units]
    signalled = {(op.channel, op.side) for program in programs for op, _, _ in program if isinstance(op, Signal)}
    for number, channel in enumerate(phase.channels):
        for side in ("token", "credit"):
            if (number, side) in signalled:
                fault = _net_fault(phase, channel, side, units, fetching[channel.writer])
                findings.check(not fault, f"the {side}s of channel '{channel.name}' {fault}")


def units_of(stage: Stage, program: list[Leaf]) -> set[int]:
    """The units that a stage lists, and those that its operations use."""
    units = set(stage.units)
    for op, _, _ in program:
        for access, _ in accesses(op):
            units.add(access.pin.unit)
        if isinstance(op, Move) and op.through:
            units.update(op.through.units)
        elif isinstance(op, Product):
            units.update(unit.unit for unit in op.multipliers)
    return units


def _net_fault(phase: Phase, channel: Channel, side: str, units: list[set[int]], fetches: bool) -> str:
    """A memory unit that both ends use needs no net, unless an address generator has to hear of it."""
    number = channel.token if side == "token" else channel.credit
    writer, readers = units[channel.writer], [units[reader] for reader in channel.readers]
    if number is None:
        return "" if all(writer & reader for reader in readers) and not fetches else "have no net"
    net = phase.nets[number]
    if net.network != "scalar":
        return "are not on the scalar network"
    near, far = net.root.unit, {leaf.unit for leaf in net.leaves}
    if net.join != (side == "credit"):
        return "are on a net that runs the wrong way"
    if near not in writer:
        return "are on a net that does not reach the writer"
    if not all(near in reader or far & reader for reader in readers):
        return "are on a net that does not reach every reader"
    strays = far.difference(*(far & reader for reader in readers))
    return "are on a net that reaches a unit of no reader" if strays else ""
