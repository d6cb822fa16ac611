"""Checks a Tensix design for the faults that a run without timing does not show.

Engines that differ only in their channels and run-time arguments are checked once.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from math import prod

from meshloom.design.design import Design
from meshloom.design.engines import Port, Text, ports_of, text_of
from meshloom.design.program import leaves
from meshloom.design.tensix import Load, Math, Movement, Multiply, Packer, TensixSchedule
from meshloom.ir.precision import Precision
from meshloom.target.tensix import PASSES, full_fidelity
from meshloom.verify.findings import Findings, Refuted, require
from meshloom.verify.tensix.blocks import Duty, Flow, check_block, nest
from meshloom.verify.tensix.compute import check_compute
from meshloom.verify.tensix.cores import (
    Subject,
    check_circular_buffers,
    check_engines,
    check_memory,
    opening,
    subject_of,
)
from meshloom.verify.tensix.movement import Stream, check_movement
from meshloom.verify.tensix.noc import check_multicasts, check_routes
from meshloom.verify.tiling import miscounted

Streams = dict[int, dict[str, Stream]]
"""By movement stage and buffer."""


def check(design: Design, findings: Findings) -> None:
    subject = subject_of(design)
    phase, gemm = subject.phase, subject.gemm
    cores = check_engines(subject)
    check_memory(subject, cores)
    check_circular_buffers(subject)
    ports = [ports_of(stage, phase) for stage in phase.stages]
    texts = [text_of(stage, phase) for stage in phase.stages]
    streams = _check_movements(subject, texts)
    joined = check_routes(subject)
    check_multicasts(subject, ports, joined)

    parts = []
    proved: set[tuple[Text, Duty]] = set()
    for unit, stages in cores.items():
        with _blaming(f"core '{phase.units[unit].name}'"):
            flows = _flows(subject, stages, streams, ports)
            duty, part = check_block(subject, flows, joined)
        parts.append(part)
        (compute,) = (stage for stage in stages if stage not in streams)
        if (texts[compute], duty) not in proved:
            proved.add((texts[compute], duty))
            with _blaming(f"stage '{phase.stages[compute].name}'"):
                _check_math(subject, texts[compute], findings)
                findings.steps += check_compute(subject, texts[compute], duty)
                _check_schedule(subject, texts[compute], duty, len(cores))
        with _blaming(f"core '{phase.units[unit].name}'"):
            _check_sharing(subject, flows, unit)
    if wrong := miscounted(parts, subject.extents["C"]):
        raise Refuted(f"tile {wrong[0]} of C is written {wrong[1]} times")
    findings.steps += len(phase.stages) + len(phase.channels)

    findings.prove("capacity: buffers, shards, semaphores and arguments fit each core, and every subblock fits DST")
    findings.prove("ordering: no data is used before its barrier or semaphore, and none in flight is overwritten")
    findings.prove("multicast: each has its handshake, its corners in its NOC's order, and the right num_dests")
    findings.prove(
        "coverage: each tile of C is written once, in bounds, as the sum of each tile of K with zero padding"
    )
    findings.assume("the kernels are printed faithfully, and the Metalium calls do what their headers say")
    if gemm.precision("A").is_float:
        findings.assume("float sums are reassociated, and rounded as the fidelity and the accumulator round them")
    else:
        findings.assume("no int8 operand is -128, and no sum overflows int32: the simulator and host.py check both")
    if gemm.operands or gemm.steps:
        findings.assume("the design is that of the plain product: the workload's layouts and steps are only costed")


@contextmanager
def _blaming(who: str) -> Iterator[None]:
    try:
        yield
    except Refuted as fault:
        raise Refuted(f"{who} {fault}") from None


def _check_movements(subject: Subject, texts: list[Text]) -> Streams:
    by_text: dict[Text, dict[str, Stream]] = {}
    streams = {}
    for number, (stage, text) in enumerate(zip(subject.phase.stages, texts, strict=True)):
        if isinstance(stage.program[0], Movement):
            if text not in by_text:
                with _blaming(f"stage '{stage.name}'"):
                    by_text[text] = check_movement(text)
            streams[number] = by_text[text]
    return streams


def _flows(subject: Subject, stages: list[int], streams: Streams, ports: list[dict[int, Port]]) -> dict[str, Flow]:
    """A core's streams by tensor. For one that it receives, the stream is its sender's."""
    phase = subject.phase
    flows: dict[str, Flow] = {}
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
                flow = Flow(port.buffer, stream, phase.stages[owner])
                require(flows.setdefault(stream.transfer.tensor, flow) == flow, "moves a tensor twice")
    require(flows.keys() == subject.extents.keys(), "does not move every tensor of the product, and no other")
    return flows


def _check_schedule(subject: Subject, text: Text, duty: Duty, cores: int) -> None:
    """The model and the stated error read the schedule, so it must describe these programs."""
    schedule, math = subject.phase.schedule, text.program[0]
    assert isinstance(math, Math)
    (height, depth), width = subject.tiles(duty.a), subject.tiles(duty.b)[1]
    ops = list(leaves(text.program))
    subblock = next(op.shape for op in ops if isinstance(op, Multiply))
    reloads = any(isinstance(op, Load) and op.buffer not in (duty.a, duty.bias) for op in ops)
    carry = "packer" if any(isinstance(op, Packer) and op.accumulate for op in ops) else "reload" if reloads else "dst"
    out = next(buffer for buffer in subject.phase.buffers if buffer.name == duty.out)
    in_place = Packer(duty.out, accumulate=True) in ops
    require(
        isinstance(schedule, TensixSchedule)
        and (schedule.block, schedule.chunk, schedule.subblock) == ((height, width), depth, subblock)
        and (schedule.fidelity, schedule.accumulator, schedule.carry) == (math.fidelity, math.accumulator, carry)
        and schedule.bias_terms == (subject.tiles(duty.bias)[0] if duty.bias else 1)
        and out.depth == (duty.strips if in_place else min(schedule.out_strips, duty.strips))
        and cores == schedule.teams * prod(schedule.team) == schedule.teams * prod(schedule.split),
        "does not do what the schedule says",
    )


def _check_sharing(subject: Subject, flows: dict[str, Flow], unit: int) -> None:
    """The model also takes the schedule's word for the NOC that carries each tensor, and for who shares an operand."""
    schedule, phase = subject.phase.schedule, subject.phase
    assert isinstance(schedule, TensixSchedule)
    a, b, c = (opening(flows[tensor].stage) for tensor in "ABC")
    y, x = divmod(phase.units[unit].site, subject.target.mesh.cols)
    swapped = y % schedule.team[0] > 0 and x % schedule.team[1] >= schedule.swap_from
    sharers = tuple(1 + (each.fanout.num_dests if each.fanout else 0) for each in (b, a))
    require(
        (a.noc, b.noc, c.noc ^ swapped, sharers)
        == (schedule.a_noc, 1 - schedule.a_noc, schedule.c_noc, schedule.split),
        "does not use the NOCs as the schedule says",
    )


def _check_math(subject: Subject, text: Text, findings: Findings) -> None:
    math, gemm, options = text.program[0], subject.gemm, subject.design.options
    assert isinstance(math, Math)
    floats = gemm.precision("A").is_float
    same_kind = all(gemm.precision(name).is_float == floats for name in "BC")
    require(same_kind and (floats or gemm.precision("C") is Precision.Int32), "mixes formats that the chip cannot")
    wanted = Precision.Bf16 if options.acc and floats else gemm.accumulator.interm_precision
    require(math.accumulator is wanted, f"accumulates in {math.accumulator}, and the accumulator policy is {wanted}")
    faulty = subject.target.core.hifi4_fp32_fault and math.accumulator is Precision.Fp32
    if options.fidelity and floats:
        require(
            math.fidelity == options.fidelity, f"multiplies at {math.fidelity}, not the {options.fidelity} asked for"
        )
        if faulty and math.fidelity == "hifi4":
            findings.assume("the chip's rare wrong floats at HiFi4 with an fp32 accumulator do not strike")
        return
    passes = PASSES[full_fidelity(gemm.precision("A"), gemm.precision("B"))]
    require(PASSES[math.fidelity] >= min(passes, 3 if faulty else 4), f"drops bits of its operands at {math.fidelity}")
    require(
        not (faulty and math.fidelity == "hifi4"), "uses HiFi4 with an fp32 DST, which gives rare wrong floats here"
    )
