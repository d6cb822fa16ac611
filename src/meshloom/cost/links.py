"""The latency of a move and of a channel, and the credits that hide it."""

from collections.abc import Mapping
from math import ceil

from meshloom.design.access import Pin
from meshloom.design.blocks import Move
from meshloom.design.cells import Input
from meshloom.design.design import Channel
from meshloom.design.wiring import Wiring
from meshloom.ir.workload import Options
from meshloom.target.rdu import Rdu


def net_latency(wiring: Wiring, net: int | None) -> int:
    return 0 if net is None else wiring.hops[net] or 0


def move_latency(move: Move, wiring: Wiring, target: Rdu, windows: Mapping[str, int]) -> int:
    """The longest way from a read, through any cells, to a write. `windows` has the latency of reaching each."""
    drivers = wiring.drivers["vector"]
    leaves_at = {read.pin.unit: windows.get(read.box.memory, target.pmu.stages) for read in move.reads}

    def arrival(pin: Pin) -> int:
        return leaves_at.get(drivers[pin].pin.unit, 0) + drivers[pin].hops if pin in drivers else 0

    for cell in move.through.cells if move.through else ():
        due = [arrival(Pin(cell.unit, arg.port)) for arg in cell.args if isinstance(arg, Input)]
        leaves_at[cell.unit] = max(leaves_at.get(cell.unit, 0), max(due, default=0) + target.pcu.stages)
    return max(arrival(write.pin) + windows.get(write.box.memory, 1) for write in move.writes)


def credit_depth(wiring: Wiring, channel: Channel, token_cycles: float) -> int:
    """The routed round trip over the time between tokens, rounded up."""
    round_trip = net_latency(wiring, channel.token) + net_latency(wiring, channel.credit)
    return max(1, ceil(round_trip / max(token_cycles, 1)))


def home_stride(target: Rdu, options: Options) -> int:
    """A read's steps through a home. In a shared phase it takes only two inputs, since another part writes there."""
    return target.chain_stride if options.share == 1 else 1


def home_inputs(target: Rdu, options: Options) -> int:
    """Those of a home's unit that are left for stores."""
    return target.pmu.vector_in - 2 * (options.share < 1 and target.has_ported_memories)


def chain_latency(target: Rdu, units: int) -> int:
    """Of a read through a chain of memory units, each of which is taken to be two hops from the next."""
    return (target.pmu.stages + 2) * units - 2
