"""Checks a Tensix design for the faults that a run without timing does not show.

Engines that differ only in their channels and run-time arguments are checked once.
"""

from meshloom.design.design import Design
from meshloom.design.engines import EnginePort, EngineProgram, ports_of, program_of
from meshloom.design.tensix import Movement
from meshloom.verify.findings import Findings, blaming, require
from meshloom.verify.tensix.blocks import BlockStream, nest
from meshloom.verify.tensix.cores import (
    Subject,
    check_circular_buffers,
    check_engines,
    check_memory,
    subject_of,
)
from meshloom.verify.tensix.movement import SlotStream, check_movement
from meshloom.verify.tensix.noc import check_multicasts, check_routes

StageStreams = dict[int, dict[str, SlotStream]]
"""By movement stage and buffer."""


def check(design: Design, findings: Findings) -> None:
    subject = subject_of(design)
    phase = subject.phase
    cores = check_engines(subject)
    check_memory(subject, cores)
    check_circular_buffers(subject)
    ports = [ports_of(stage, phase) for stage in phase.stages]
    programs = [program_of(stage, phase) for stage in phase.stages]
    streams = _check_movements(subject, programs)
    joined = check_routes(subject)
    check_multicasts(subject, ports, joined)
    flows, computing = {}, {}
    for unit, stages in cores.items():
        with blaming(f"core '{phase.units[unit].name}'"):
            flows[unit] = _flows(subject, stages, streams, ports)
        (compute,) = (stage for stage in stages if stage not in streams)
        computing[unit] = phase.stages[compute].name, programs[compute]
    findings.steps += len(phase.stages) + len(phase.channels)
    found = Findings()
    if subject.extents:
        from meshloom.verify.tensix.product import check_product

        check_product(subject, flows, computing, joined, found)
    else:
        from meshloom.verify.tensix.groups import check_group

        check_group(subject, flows, computing, found)
    findings.prove("capacity: buffers, shards, semaphores and arguments fit each core, and every subblock fits DST")
    findings.prove("ordering: no data is used before its barrier or semaphore, and none in flight is overwritten")
    findings.prove("multicast: each has its handshake, its corners in its NOC's order, and the right num_dests")
    findings.assume("the kernels are printed faithfully, and the Metalium calls do what their headers say")
    findings.proves += found.proves
    findings.assumes += found.assumes
    findings.steps += found.steps


def _check_movements(subject: Subject, programs: list[EngineProgram]) -> StageStreams:
    by_program: dict[EngineProgram, dict[str, SlotStream]] = {}
    streams = {}
    for number, (stage, program) in enumerate(zip(subject.phase.stages, programs, strict=True)):
        if isinstance(stage.program[0], Movement):
            if program not in by_program:
                with blaming(f"stage '{stage.name}'"):
                    by_program[program] = check_movement(program)
            streams[number] = by_program[program]
    return streams


def _flows(
    subject: Subject, stages: list[int], streams: StageStreams, ports: list[dict[int, EnginePort]]
) -> dict[str, BlockStream]:
    """A core's streams by buffer. For one that it receives, the stream is its sender's."""
    phase = subject.phase
    flows: dict[str, BlockStream] = {}
    for stage in stages:
        for number, port in ports[stage].items() if stage in streams else ():
            channel = phase.channels[number]
            if not port.remote:
                other = channel.readers[0] if channel.writer == stage else channel.writer
                require(other not in streams, f"passes buffer '{port.buffer}' by its compute engine")
            owner = channel.writer if port.remote else stage
            own, stream = streams[stage][port.buffer], streams[owner][port.buffer]
            require(nest(own.loops) == nest(stream.loops), f"receives '{port.buffer}' at another pace than it is sent")
            if stream.transfer:
                flows[port.buffer] = BlockStream(port.buffer, stream, phase.stages[owner])
    return flows
