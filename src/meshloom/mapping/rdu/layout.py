"""Places and routes an RDU phase, then sizes its buffers for the routed distances."""

from collections.abc import Mapping, Sequence
from math import ceil

from msgspec.structs import replace

from meshloom.cost.links import credit_depth
from meshloom.design.design import Buffer, Phase
from meshloom.design.wiring import Wiring
from meshloom.errors import exhausted
from meshloom.ir.workload import Options
from meshloom.pnr import place_and_route
from meshloom.target.rdu import Rdu


def lay_out(
    phase: Phase,
    target: Rdu,
    options: Options,
    start: Mapping[int, tuple[float, float]] | None = None,
    patient: bool = True,
) -> Phase:
    """The phase with sites and routes. `start` gives wished positions for a structured placement."""
    placed = place_and_route(
        phase.units,
        phase.nets,
        target.graph,
        seed=options.seed,
        start=start,
        reserved=options.reserved,
        patient=patient,
    )
    return replace(phase, units=tuple(placed.units), nets=tuple(placed.nets), router=placed.router)


def deepen(phase: Phase, target: Rdu, token_cycles: Sequence[float]) -> Phase:
    """Gives each channel the credits, and its buffers the slots, that its round trip needs.

    `token_cycles` is the time between each channel's tokens. Slots must be addressed by a count of the blocks, so
    that any depth is right.
    """
    wiring = Wiring(phase, target.graph)
    buffers = {buffer.name: buffer for buffer in phase.buffers}
    channels = list(phase.channels)
    for index, (channel, cycles) in enumerate(zip(phase.channels, token_cycles, strict=True)):
        depth = credit_depth(wiring, channel, cycles)
        if channel.buffers and depth > channel.credits:
            channels[index] = replace(channel, credits=depth)
            for name in channel.buffers:
                buffers[name] = _fitted(replace(buffers[name], depth=max(depth, buffers[name].depth)), target)
    return replace(phase, buffers=tuple(buffers.values()), channels=tuple(channels))


def _fitted(buffer: Buffer, target: Rdu) -> Buffer:
    needed = ceil(buffer.words * buffer.depth * buffer.precision.bytes)
    available = len(buffer.units) * target.pmu.bytes
    if needed > available:
        raise exhausted(f"buffer {buffer.name} at depth {buffer.depth}", "PMU bytes", needed, available)
    return buffer
