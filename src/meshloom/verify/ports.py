"""A phase's regions keep to their budgets, and trade tiles only through ports that meet."""

from collections import Counter, defaultdict

from meshloom.design.design import Channel, Design, Phase
from meshloom.design.program import Signal, Wait
from meshloom.design.region import TilePort
from meshloom.verify.findings import Findings, require
from meshloom.verify.iteration_domain import flatten
from meshloom.verify.legality.control import units_of


def check(design: Design, findings: Findings) -> None:
    for phase in design.phases:
        used = {stage.region for stage in phase.stages}
        require(used == set(range(len(phase.regions))), "a stage is in no region, or a region has no stage")
        _budgets(phase, findings)
        inputs = {(at, port.channel): port for at, region in enumerate(phase.regions) for port in region.inputs}
        outputs = {(at, port.channel): port for at, region in enumerate(phase.regions) for port in region.outputs}
        declared = sum(len(region.inputs) + len(region.outputs) for region in phase.regions)
        crossing = set[tuple[int, int, bool]]()
        for number, channel in enumerate(phase.channels):
            name, here = f"channel '{channel.name}'", phase.stages[channel.writer].region
            for reader in channel.readers:
                if (there := phase.stages[reader].region) != here:
                    out, into = outputs.get((here, number)), inputs.get((there, number))
                    require(out and into, f"{name} runs from region {here} to region {there}, and lacks a port")
                    assert out and into
                    findings.check(out.tiles == into.tiles, f"the ports of {name} differ in their tiles")
                    findings.check(out.order == into.order, f"the ports of {name} differ in the order of their tiles")
                    _is_true(out, phase, channel, channel.writer, findings)
                    _is_true(into, phase, channel, reader, findings)
                    crossing |= {(here, number, True), (there, number, False)}
        findings.check(declared == len(crossing), "a region has a port that meets no other")
        if crossing and not findings.failed:
            findings.prove("ports: what one region gives is what the next takes, tile for tile and in the same order")


def _budgets(phase: Phase, findings: Findings) -> None:
    if any(region.budget for region in phase.regions):
        units: dict[int, set[int]] = defaultdict(set)
        for stage in phase.stages:
            units[stage.region] |= units_of(stage, flatten(stage.program))
        for number, region in enumerate(phase.regions):
            kinds = Counter(phase.units[unit].kind for unit in units[number])
            for kind, most in region.budget.items():
                findings.check(kinds[kind] <= most, f"region {number} has {kinds[kind]} {kind}s, over its budget")


def _is_true(port: TilePort, phase: Phase, channel: Channel, stage: int, findings: Findings) -> None:
    """The port says what the channel's buffers hold, and in what order the stage passes their tokens."""
    name = f"a port of channel '{channel.name}'"
    held = {(each.name, each.precision, each.shape) for each in phase.buffers if each.name in channel.buffers}
    tiles = {(tile.buffer, tile.precision, tile.shape) for tile in port.tiles}
    findings.check(tiles == held, f"{name} has other tiles than its buffers hold")
    orders = [
        (op.count, tuple((axis.counter, axis.size) for axis in domain if axis.size > 1))
        for op, _, domain in flatten(phase.stages[stage].program)
        if isinstance(op, Wait | Signal) and (op.channel, op.side) == (port.channel, "token")
    ]
    same = all(count == 1 for count, _ in orders) and sum((order for _, order in orders), ()) == port.order
    findings.check(same, f"{name} has another order than stage '{phase.stages[stage].name}'")
