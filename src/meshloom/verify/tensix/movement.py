"""A movement engine uses no data before its barrier or semaphore, and overwrites none that is in flight.

All that an engine does to one buffer must stand in one loop body, under no condition. Each iteration of that loop then
takes one slot through the same steps, so following the program once covers every iteration.
"""

from dataclasses import dataclass

from meshloom.design.engines import EngineProgram
from meshloom.design.program import Op, Signal, Wait
from meshloom.design.tensix import Multicast, NocBarrier, SpreadRow, TilePreload, TileRead, TileWrite, ZeroPadding
from meshloom.design.tensix_groups import Gather, Scatter
from meshloom.verify.findings import Refuted, require
from meshloom.verify.iteration_domain import Domain, flatten

_STEPS = {
    ("new", "reserve"): "reserved",
    ("reserved", "read"): "being read",
    ("filled", "edit"): "filled",
    ("filled", "await receivers"): "wanted",
    ("wanted", "multicast"): "being multicast",
    ("sent", "flag"): "announced",
    ("reserved", "ask"): "asked for",
    ("asked for", "await flag"): "received",
    **dict.fromkeys([("filled", "push"), ("announced", "push"), ("received", "push")], "done"),
    ("new", "wait"): "held",
    ("held", "write"): "being written",
    ("written", "pop"): "done",
}
"""The state that an action takes a slot to."""

_AFTER_BARRIER = {
    "read": {"being read": "filled"},
    "flush": {"being multicast": "sent", "being written": "written"},
    "all": {"being multicast": "sent", "being written": "written"},
}

_LACKING = {
    "being read": "before the read barrier",
    "being multicast": "before the multicast is flushed",
    "being written": "before the write is flushed",
    "filled": "without the handshake that says its receivers are ready",
    "asked for": "before the semaphore that says it has arrived",
}

_LOCAL = {(Wait, "credit"): "reserve", (Signal, "token"): "push", (Wait, "token"): "wait", (Signal, "credit"): "pop"}
_REMOTE = {"reserve": "await receivers", "push": "flag", "wait": "await flag", "pop": "ask"}


@dataclass
class SlotStream:
    """The slots of one buffer, one for each iteration of `loops`. One with no `transfer` is received."""

    loops: Domain
    state: str = "new"
    transfer: TileRead | TileWrite | Gather | Scatter | None = None
    zeroed: tuple[ZeroPadding, Domain] | None = None
    spread: SpreadRow | None = None


def check_movement(program: EngineProgram) -> dict[str, SlotStream]:
    """The engine's streams, by buffer."""
    streams: dict[str, SlotStream] = {}
    unsettled = False
    for op, _, domain in flatten(program.ops):
        if isinstance(op, NocBarrier):
            unsettled &= op.kind != "all" or bool(domain)
            for stream in streams.values():
                if stream.loops == domain:
                    stream.state = _AFTER_BARRIER[op.kind].get(stream.state, stream.state)
            continue
        if isinstance(op, TilePreload):
            require(not domain, f"preloads buffer '{op.buffer}' in a loop")
            unsettled = True
            continue
        buffer, action = _action(op, program)
        stream = streams.setdefault(buffer, SlotStream(domain))
        if (stream.state, action) not in _STEPS:
            lacking = _LACKING.get(stream.state, f"while its slot is {stream.state}")
            raise Refuted(f"does '{action}' on buffer '{buffer}' {lacking}")
        stream.state = _STEPS[stream.state, action]
        unsettled |= action in ("write", "multicast", "flag", "ask")
        if isinstance(op, ZeroPadding):
            require(stream.zeroed is None, f"clears buffer '{buffer}' twice")
            stream.zeroed = op, domain
            continue
        require(domain == stream.loops, f"does not do '{action}' once for each slot of buffer '{buffer}'")
        if isinstance(op, SpreadRow):
            require(stream.spread is None, f"spreads buffer '{buffer}' twice")
            stream.spread = op
        if isinstance(op, TileRead | TileWrite | Gather | Scatter):
            stream.transfer = op
    for buffer, stream in streams.items():
        require(stream.state == "done", f"leaves a slot of buffer '{buffer}' {stream.state}")
    require(not unsettled, "ends without the barrier that waits for all that it has sent")
    return streams


def _action(op: Op, program: EngineProgram) -> tuple[str, str]:
    match op:
        case Wait() | Signal():
            port, action = program.ports[op.channel], _LOCAL[type(op), op.side]
            require(op.count == 1, f"passes {op.count} slots of buffer '{port.buffer}' at once")
            return port.buffer, _REMOTE[action] if port.remote else action
        case TileRead() | TileWrite() | Multicast():
            return op.buffer, type(op).__name__.lower().removeprefix("tile")
        case Gather() | Scatter():
            return op.buffer, "read" if isinstance(op, Gather) else "write"
        case ZeroPadding() | SpreadRow():
            return op.buffer, "edit"
    raise Refuted(f"has a {type(op).__name__}, which a movement engine cannot run")
