"""Runs a design's phases in turn, with real values."""

from dataclasses import dataclass
from math import ceil, prod
from typing import Any

import numpy as np

from meshloom.design.design import Design
from meshloom.errors import BadInput, exhausted
from meshloom.ir.formats import Array, carrier, rounded
from meshloom.ir.function import Function
from meshloom.ir.tensor import Tensor
from meshloom.sim.engine import Clock
from meshloom.sim.machine import Arguments, Machine, State
from meshloom.sim.timeline import StageTime
from meshloom.target.rdu import Rdu

MAX_BYTES = 2**32
"""The most that a simulation's tensors may hold together."""


@dataclass(frozen=True)
class Run:
    """`outputs` are the tensors that the design writes, and `scalars` its variables as it leaves them."""

    cycles: int
    outputs: dict[str, Array]
    scalars: dict[str, int | float]
    dram_bytes: int
    stages: tuple[StageTime, ...]
    notes: dict[str, Any]


def check_size(design: Design) -> None:
    """Refuses a design whose tensors are too large to simulate."""
    size = sum(prod(tensor.shape) * carrier(tensor.precision).itemsize for tensor in design.tensors)
    if size > MAX_BYTES:
        raise exhausted("the simulation", "simulated memory in bytes", size, MAX_BYTES)


def run(design: Design, arguments: Arguments) -> Run:
    """`arguments` gives every input tensor, and any scalar that differs from the one the design was sized for."""
    check_size(design)
    scalars = design.workload.scalars if isinstance(design.workload, Function) else ()
    state = State(
        {tensor.name: _initial(tensor, arguments) for tensor in design.tensors},
        {scalar.name: np.asarray(arguments.get(scalar.name, scalar.value), object).item() for scalar in scalars},
    )
    timing = design.target.timing if isinstance(design.target, Rdu) else None
    now, stages = 0.0, []
    for number, phase in enumerate(design.phases):
        if timing:
            now += timing.startup_cycles + (timing.reconfigure_cycles if number else 0)
        machine = Machine(design, phase, state, Clock(now))
        with np.errstate(all="ignore"):
            now = machine.run()
        stages += [
            StageTime(p.stage.name, number, p.stage.level, p.started, p.finished or p.started, p.busy, tuple(p.spans))
            for p in machine.processes
        ]
    written = [tensor for tensor in design.tensors if tensor.role in ("output", "inout")]
    outputs = {tensor.name: state.tensors[tensor.name].reshape(tensor.shape) for tensor in written}
    return Run(ceil(now - 1e-6), outputs, state.scalars, state.dram_bytes, tuple(stages), state.notes)


def _initial(tensor: Tensor, arguments: Arguments) -> Array:
    if tensor.role in ("output", "temporary"):
        return np.zeros(prod(tensor.shape), carrier(tensor.precision))
    if tensor.name not in arguments or np.size(arguments[tensor.name]) != prod(tensor.shape):
        raise BadInput(f"the design needs an array {tensor.name} of shape {tensor.shape}", field=tensor.name)
    # Always a copy: even a faulty design must not write to the caller's array.
    return rounded(np.reshape(arguments[tensor.name], tensor.shape), tensor.precision).flatten()
