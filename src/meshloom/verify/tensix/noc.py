"""Multicasts reach exactly their receivers, and nets take the NOCs' fixed routes."""

from collections import Counter
from itertools import product

from meshloom.design.design import Channel
from meshloom.design.engines import EnginePort
from meshloom.design.netlist import Net
from meshloom.design.tensix import Movement, TilePreload
from meshloom.target.tensix import NETWORKS
from meshloom.verify.findings import Refuted, require
from meshloom.verify.tensix.cores import Subject, opening

PRELOAD_ARGUMENTS = 10
"""Two addresses, a first page, a shape and a rectangle."""

Joined = set[tuple[int, int, str, bool]]
"""For each leaf of each net: the root's unit, the leaf's, the network, and whether it leads to the root."""


def check_routes(subject: Subject) -> Joined:
    width, height = subject.target.noc.width, subject.target.noc.height
    for net in subject.phase.nets:
        assert net.route is not None
        first_y, first_x = divmod(net.route.entry, width)
        rightwards = (net.network == NETWORKS[0]) != net.join
        for start, end in net.route.links:
            y, x = divmod(start, width)
            if rightwards:
                fixed = end == (y + 1) % height * width + x or (y == first_y and end == y * width + (x + 1) % width)
            else:
                fixed = end == y * width + (x - 1) % width or (x == first_x and end == (y - 1) % height * width + x)
            if not fixed:
                raise Refuted(f"net '{net.name}' leaves the fixed route of {net.network} at switch {start}")
    return {(net.root.unit, leaf.unit, net.network, net.join) for net in subject.phase.nets for leaf in net.leaves}


def check_multicasts(subject: Subject, ports: list[dict[int, EnginePort]], joined: Joined) -> None:
    phase = subject.phase
    members: Counter[tuple[int, str]] = Counter()
    senders: dict[int, int] = {}
    for number, channel in enumerate(phase.channels):
        if channel.buffers:
            continue
        name, ends = f"multicast '{channel.name}'", (channel.writer, *channel.readers)
        require(channel.credits == 0, f"{name} may send before its receivers are ready")
        require(all(number in ports[stage] for stage in ends), f"{name} has an end with no handshake")
        buffers = {ports[stage][number].buffer for stage in ends}
        require(len(buffers) == 1, f"{name} fills another buffer than its receivers have reserved")
        for stage in ends:
            place = phase.stages[stage].units[0], ports[stage][number].buffer
            members[place] += 1
            require(members[place] == 1, f"{name} shares its semaphores with another")
            require(senders.setdefault(stage, channel.writer) == channel.writer, f"{name} gives an engine two senders")
        _rectangle(subject, channel, name)
        _nets(subject, channel, name, joined)
    needed, available = 2 * len({buffer for _, buffer in members}), subject.target.core.semaphores
    require(needed <= available, f"the design needs {needed} semaphores, and the target has {available}")
    _check_arguments(subject, senders)


def _check_arguments(subject: Subject, senders: dict[int, int]) -> None:
    """Besides its own, an engine takes its tensors' addresses, and its rectangle or its sender."""
    for number, stage in enumerate(subject.phase.stages):
        if isinstance(op := stage.program[0], Movement):
            require(bool(op.fanout) == (senders.get(number) == number), f"stage '{stage.name}' has an unused rectangle")
            arguments = (
                len(subject.design.tensors) - bool(subject.extents) + len(op.arguments) + (5 if op.fanout else 2)
            )
            arguments += PRELOAD_ARGUMENTS * sum(isinstance(each, TilePreload) for each in stage.program)
            require(arguments <= subject.target.core.runtime_args, f"stage '{stage.name}' has too many arguments")


def _rectangle(subject: Subject, channel: Channel, name: str) -> None:
    phase, mesh = subject.phase, subject.target.mesh
    sender = opening(phase.stages[channel.writer])
    if sender.fanout is None:
        raise Refuted(f"{name} has no rectangle")
    start, end = sender.fanout.start, sender.fanout.end
    (x0, y0), (x1, y1) = (end, start) if sender.noc else (start, end)
    require(x0 <= x1 and y0 <= y1, f"the corners of {name} are not in the order that NOC {sender.noc} needs")
    require(min(x0, y0) >= 0 and x1 < mesh.cols and y1 < mesh.rows, f"the corners of {name} are outside the mesh")
    own, *receivers = (phase.units[phase.stages[stage].units[0]].site for stage in (channel.writer, *channel.readers))
    inside = {y * mesh.cols + x for y, x in product(range(y0, y1 + 1), range(x0, x1 + 1))} - {own}
    require(inside == set(receivers), f"the corners of {name} do not enclose exactly its receivers")
    count = sender.fanout.num_dests
    require(count == len(receivers), f"{name} has num_dests {count} for {len(receivers)} receivers")


def _nets(subject: Subject, channel: Channel, name: str, joined: Joined) -> None:
    phase = subject.phase
    sender = phase.stages[channel.writer]
    receivers = [phase.stages[reader] for reader in channel.readers]
    if channel.token is None or channel.credit is None:
        raise Refuted(f"{name} has no net")
    out, back = phase.nets[channel.token], phase.nets[channel.credit]
    units = {stage.units[0] for stage in receivers}
    require(
        (out.root.unit, out.network, out.join) == (sender.units[0], NETWORKS[opening(sender).noc], False)
        and _leaves(out) == units,
        f"the net of {name} does not join its sender to its receivers",
    )
    require(
        (back.root.unit, back.join) == (sender.units[0], True)
        and _leaves(back) <= units
        and all((sender.units[0], each.units[0], NETWORKS[opening(each).noc], True) in joined for each in receivers),
        f"no net takes the answer of every receiver of {name} to its sender",
    )


def _leaves(net: Net) -> set[int]:
    return {leaf.unit for leaf in net.leaves}
