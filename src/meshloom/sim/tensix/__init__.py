"""Runs the operations of a Tensix core's engines."""

from meshloom.design.tensix import Math, Movement, TensixOp
from meshloom.design.tensix_groups import GroupOp
from meshloom.errors import CheckFailed
from meshloom.sim.engine import Coroutine, Process
from meshloom.sim.machine import Machine
from meshloom.sim.tensix.chip import Chip
from meshloom.sim.tensix.compute import ComputeEngine
from meshloom.sim.tensix.movement import MovementEngine


def run_op(op: TensixOp | GroupOp, machine: Machine, process: Process) -> Coroutine:
    engine = machine.shared(process, lambda: _engine(machine, process))
    if isinstance(op, Movement | Math):
        yield engine.target.timing.launch_cycles
    else:
        yield from engine.run(op)


def _engine(machine: Machine, process: Process) -> MovementEngine | ComputeEngine:
    chip, opening = machine.shared(Chip, lambda: Chip(machine)), process.stage.program[0]
    if isinstance(opening, Movement):
        return MovementEngine(chip, process, opening)
    if isinstance(opening, Math):
        return ComputeEngine(chip, process, opening)
    raise CheckFailed(f"{process.stage.name} does not say which engine it runs on")
