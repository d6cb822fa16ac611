"""A phase's regions keep to their budgets, and trade tiles only through ports that meet."""

from collections import Counter, defaultdict

from meshloom.design.design import Buffer, Design, Phase
from meshloom.design.program import Signal, Wait
from meshloom.design.region import TilePort
from meshloom.verify.findings import Findings, require
from meshloom.verify.iteration_domain import Domain, Leaf, programs_of
from meshloom.verify.legality.control import units_of


def check(design: Design, findings: Findings) -> None:
    for phase in design.phases:
        used = {stage.region for stage in phase.stages}
        require(used == set(range(len(phase.regions))), "a stage is in no region, or a region has no stage")
        is_shared = len(used) > 1 or any(region.budget for region in phase.regions)
        programs = programs_of(phase) if is_shared else []
        _budgets(phase, programs, findings)
        buffers, tokens = {buffer.name: buffer for buffer in phase.buffers}, list(map(_token_passes, programs))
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
                    held = [buffers[each] for each in channel.buffers]
                    for port, stage in ((out, channel.writer), (into, reader)):
                        _is_true(port, channel.name, held, phase.stages[stage].name, tokens[stage][number], findings)
                    crossing |= {(here, number, True), (there, number, False)}
        findings.check(declared == len(crossing), "a region has a port that meets no other")
        if crossing and not findings.failed:
            findings.prove("ports: what one region gives is what the next takes, tile for tile and in the same order")


def _budgets(phase: Phase, programs: list[list[Leaf]], findings: Findings) -> None:
    if any(region.budget for region in phase.regions):
        units: dict[int, set[int]] = defaultdict(set)
        for stage, program in zip(phase.stages, programs, strict=True):
            units[stage.region] |= units_of(stage, program)
        for number, region in enumerate(phase.regions):
            kinds = Counter(phase.units[unit].kind for unit in units[number])
            for kind, most in region.budget.items():
                findings.check(kinds[kind] <= most, f"region {number} has {kinds[kind]} {kind}s, over its budget")


def _token_passes(program: list[Leaf]) -> dict[int, list[tuple[int, Domain]]]:
    """By channel, how many tokens each operation passes, and where."""
    passes = defaultdict(list)
    for op, _, domain in program:
        if isinstance(op, Wait | Signal) and op.side == "token":
            passes[op.channel].append((op.count, domain))
    return passes


def _is_true(
    port: TilePort, channel: str, held: list[Buffer], stage: str, passes: list[tuple[int, Domain]], findings: Findings
) -> None:
    """The port says what the channel's buffers hold, and in what order the stage passes their tokens."""
    name, tiles = f"a port of channel '{channel}'", {(tile.buffer, tile.precision, tile.shape) for tile in port.tiles}
    same = tiles == {(each.name, each.precision, each.shape) for each in held}
    findings.check(same, f"{name} has other tiles than its buffers hold")
    order = tuple((axis.counter, axis.size) for _, domain in passes for axis in domain if axis.size > 1)
    same = all(count == 1 for count, _ in passes) and order == port.order
    findings.check(same, f"{name} has another order than stage '{stage}'")
