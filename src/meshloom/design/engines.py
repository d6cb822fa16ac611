"""A Tensix phase seen from its cores: programs with the channel numbers of one core taken out, or put in."""

from collections.abc import Callable
from typing import NamedTuple

from meshloom.design.design import Phase, Stage
from meshloom.design.program import Loop, Op, Signal, Wait, When
from meshloom.design.tensix import Movement


class Port(NamedTuple):
    """A channel as an engine knows it: a circular buffer, or the handshake of that buffer's multicast."""

    buffer: str
    remote: bool


def renumbered(program: tuple[Op, ...], number: Callable[[int], int]) -> tuple[Op, ...]:
    ops: list[Op] = []
    for op in program:
        if isinstance(op, Wait | Signal):
            op = type(op)(number(op.channel), op.side, op.count)
        elif isinstance(op, Loop):
            op = Loop(op.counter, op.count, renumbered(op.body, number))
        elif isinstance(op, When):
            op = When(op.range, renumbered(op.body, number))
        ops.append(op)
    return tuple(ops)


class Text(NamedTuple):
    """A program whose channels index `ports`, without a movement engine's opening. Engines that do the same on
    different cores have equal texts."""

    program: tuple[Op, ...]
    ports: tuple[Port, ...]


def text_of(stage: Stage, phase: Phase) -> Text:
    """Each channel that the stage uses must order one buffer."""
    places: dict[int, int] = {}
    body = stage.program[1:] if stage.program and isinstance(stage.program[0], Movement) else stage.program
    program = renumbered(body, lambda channel: places.setdefault(channel, len(places)))
    channels = [phase.channels[number] for number in places]
    return Text(program, tuple(Port(channel.buffers[0], channel.token is not None) for channel in channels))
