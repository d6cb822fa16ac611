"""A Tensix phase seen from its cores: programs with the channel numbers of one core taken out, or put in."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from meshloom.design.design import Buffer, Phase, Stage
from meshloom.design.program import Loop, Op, Signal, Wait, When, leaves
from meshloom.design.tensix import Fanout, Math, Movement, TilePreload
from meshloom.design.tensix_groups import Gather, Scatter
from meshloom.target.tensix import TILE, tile_bytes


class EnginePort(NamedTuple):
    """A channel as an engine knows it: a circular buffer, or the handshake of that buffer's multicast."""

    buffer: str
    remote: bool


def renumbered(program: tuple[Op, ...], number: Callable[[int], int]) -> tuple[Op, ...]:
    ops: list[Op] = []
    for op in program:
        if isinstance(op, Wait | Signal):
            op = type(op)(number(op.channel), op.side, op.count)
        elif isinstance(op, Loop):
            op = Loop(op.counter, op.count, renumbered(op.body, number), op.guards)
        elif isinstance(op, When):
            op = When(op.range, renumbered(op.body, number))
        ops.append(op)
    return tuple(ops)


class EngineProgram(NamedTuple):
    """A program whose channels index `ports`, without a movement engine's opening or any arguments. Engines that
    do the same on different cores have equal programs."""

    ops: tuple[Op, ...]
    ports: tuple[EnginePort, ...]


def ports_of(stage: Stage, phase: Phase) -> dict[int, EnginePort]:
    """By channel, in the order of first use. A handshake is about the buffer that was last reserved before it."""
    ports: dict[int, EnginePort] = {}
    reserved = ""
    for op in leaves(stage.program):
        if isinstance(op, Wait | Signal):
            buffers = phase.channels[op.channel].buffers
            if buffers and isinstance(op, Wait) and op.side == "credit":
                reserved = buffers[0]
            if op.channel not in ports:
                ports[op.channel] = (
                    EnginePort(buffers[0], remote=False) if buffers else EnginePort(reserved, remote=True)
                )
    return ports


def first_core_ops(phase: Phase) -> Iterator[Op]:
    """The operations of the first core's engines. It sends all that is multicast, so it has every transfer."""
    return (op for stage in phase.stages if stage.units == phase.stages[0].units for op in leaves(stage.program))


def laid_over_shards(phase: Phase) -> dict[str, Gather | Scatter]:
    """The transfers that move nothing, by buffer, as the first core has them."""
    return {op.buffer: op for op in first_core_ops(phase) if isinstance(op, Gather | Scatter) and op.in_place}


def preloaded(phase: Phase) -> dict[str, Gather]:
    """The gathers whose first block the call before has brought, by buffer, as the first core has them."""
    return {op.buffer: op for op in first_core_ops(phase) if isinstance(op, Gather) and op.preloaded}


def preloads(phase: Phase) -> list[tuple[Stage, TilePreload]]:
    """What its engines load for the next call."""
    return [(stage, op) for stage in phase.stages for op in stage.program if isinstance(op, TilePreload)]


def slots_bytes(buffer: Buffer) -> int:
    return buffer.depth * buffer.words // TILE**2 * tile_bytes(buffer.precision)


def buffer_bytes(phase: Phase) -> int:
    """What its buffers take of a core's L1 outside the arena."""
    laid = laid_over_shards(phase).keys() | preloaded(phase).keys()
    return sum(slots_bytes(each) for each in phase.buffers if each.name not in laid)


def _on_any_core(op: TilePreload) -> TilePreload:
    """Without what a kernel takes as run-time arguments."""
    return replace(op, first=0, shape=op.slot, fanout=op.fanout and Fanout((0, 0), (0, 0), 0))


def program_of(stage: Stage, phase: Phase) -> EngineProgram:
    ports = ports_of(stage, phase)
    body = stage.program[1:] if stage.program and isinstance(stage.program[0], Movement) else stage.program
    if body and isinstance(math := body[0], Math) and math.arguments:
        body = (Math(math.fidelity, math.accumulator), *body[1:])
    body = tuple(_on_any_core(op) if isinstance(op, TilePreload) else op for op in body)
    return EngineProgram(renumbered(body, list(ports).index), tuple(ports.values()))
