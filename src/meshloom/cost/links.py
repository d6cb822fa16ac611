"""The latency of a channel, and the credits that hide it."""

from math import ceil

from meshloom.design.design import Channel
from meshloom.design.wiring import Wiring


def net_latency(wiring: Wiring, net: int | None) -> int:
    return 0 if net is None else wiring.hops[net] or 0


def credit_depth(wiring: Wiring, channel: Channel, token_cycles: float) -> int:
    """The routed round trip over the time between tokens, rounded up."""
    round_trip = net_latency(wiring, channel.token) + net_latency(wiring, channel.credit)
    return max(1, ceil(round_trip / max(token_cycles, 1)))
