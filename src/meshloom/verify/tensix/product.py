"""A product's cores are each fed a block of it, and together write all of C."""

from math import prod

from meshloom.design.engines import EngineProgram
from meshloom.design.program import leaves
from meshloom.design.tensix import Math, Multiply, Packer, TensixSchedule, TileLoad, TileRead, TileWrite
from meshloom.ir.precision import Precision
from meshloom.verify.findings import Findings, Refuted, blaming, require
from meshloom.verify.tensix.blocks import BlockStream, Duty, check_block
from meshloom.verify.tensix.compute import check_compute
from meshloom.verify.tensix.cores import (
    Subject,
    opening,
)
from meshloom.verify.tensix.fidelity import check_fidelity, has_hifi4_fault
from meshloom.verify.tensix.noc import Joined
from meshloom.verify.tiling import miscounted


def check_product(
    subject: Subject,
    cores: dict[int, dict[str, BlockStream]],
    programs: dict[int, tuple[str, EngineProgram]],
    joined: Joined,
    findings: Findings,
) -> None:
    """By unit, `cores` has each buffer's flow, and `programs` the compute stage's name and program."""
    phase, gemm = subject.phase, subject.gemm
    require(not gemm.operands, "the product has layouts of its own, which only a graph's design follows")
    parts = []
    proved: set[tuple[EngineProgram, Duty]] = set()
    for unit, own in cores.items():
        with blaming(f"core '{phase.units[unit].name}'"):
            moves = [each.stream.transfer for each in own.values()]
            flows = {op.tensor: own[op.buffer] for op in moves if isinstance(op, TileRead | TileWrite)}
            whole = len(flows) == len(own) and flows.keys() == subject.extents.keys()
            require(whole, "does not move every tensor of the product once, and no other")
            duty, part = check_block(subject, flows, joined)
        parts.append(part)
        name, program = programs[unit]
        if (program, duty) not in proved:
            proved.add((program, duty))
            with blaming(f"stage '{name}'"):
                _check_math(subject, program, findings)
                findings.steps += check_compute(subject, program, duty)
                _check_schedule(subject, program, duty, len(cores))
        with blaming(f"core '{phase.units[unit].name}'"):
            _check_sharing(subject, flows, unit)
    if wrong := miscounted(parts, subject.extents["C"]):
        raise Refuted(f"tile {wrong[0]} of C is written {wrong[1]} times")
    findings.prove(
        "coverage: each tile of C is written once, in bounds, as the sum of each tile of K with zero padding"
    )
    if gemm.precision("A").is_float:
        findings.assume("float sums are reassociated, and rounded as the fidelity and the accumulator round them")
    else:
        findings.assume("no int8 operand is -128, and no sum overflows int32: the simulator and host.py check both")


def _check_schedule(subject: Subject, program: EngineProgram, duty: Duty, cores: int) -> None:
    """The model and the stated error read the schedule, so it must describe these programs."""
    schedule, math = subject.phase.schedule, program.ops[0]
    assert isinstance(math, Math)
    (height, depth), width = subject.tiles(duty.a), subject.tiles(duty.b)[1]
    ops = list(leaves(program.ops))
    subblock = next(op.shape for op in ops if isinstance(op, Multiply))
    reloads = any(isinstance(op, TileLoad) and op.buffer not in (duty.a, duty.bias) for op in ops)
    carry = "packer" if any(isinstance(op, Packer) and op.accumulate for op in ops) else "reload" if reloads else "dst"
    out = next(buffer for buffer in subject.phase.buffers if buffer.name == duty.out)
    in_place = Packer(duty.out, accumulate=True) in ops
    require(
        isinstance(schedule, TensixSchedule)
        and (schedule.block, schedule.chunk, schedule.subblock) == ((height, width), depth, subblock)
        and (schedule.fidelity, schedule.accumulator, schedule.carry) == (math.fidelity, math.accumulator, carry)
        and schedule.bias_terms == (subject.tiles(duty.bias)[0] if duty.bias else 1)
        and out.depth == (duty.strips if in_place else min(schedule.out_strips, duty.strips))
        and cores == schedule.cores == schedule.teams * prod(schedule.split),
        "does not do what the schedule says",
    )


def _check_sharing(subject: Subject, flows: dict[str, BlockStream], unit: int) -> None:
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


def _check_math(subject: Subject, program: EngineProgram, findings: Findings) -> None:
    math, gemm, options = program.ops[0], subject.gemm, subject.design.options
    assert isinstance(math, Math)
    floats = gemm.precision("A").is_float
    same_kind = all(gemm.precision(name).is_float == floats for name in "BC")
    require(same_kind and (floats or gemm.precision("C") is Precision.Int32), "mixes formats that the chip cannot")
    wanted = Precision.Bf16 if options.acc and floats else gemm.accumulator.interm_precision
    require(math.accumulator is wanted, f"accumulates in {math.accumulator}, and the accumulator policy is {wanted}")
    if options.fidelity and floats:
        require(
            math.fidelity == options.fidelity, f"multiplies at {math.fidelity}, not the {options.fidelity} asked for"
        )
        if has_hifi4_fault(math, subject.target) and math.fidelity == "hifi4":
            findings.assume("the chip's rare wrong floats at HiFi4 with an fp32 accumulator do not strike")
    else:
        check_fidelity(math, gemm.precision("A"), gemm.precision("B"), subject.target)
