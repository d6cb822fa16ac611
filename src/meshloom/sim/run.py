"""Runs a design's phases in turn, with real values."""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import accumulate
from math import ceil
from typing import Any

import numpy as np

from meshloom.design import events
from meshloom.design.design import Design
from meshloom.design.overlap import call_starts, elapsed
from meshloom.errors import BadInput, MeshloomError, exhausted
from meshloom.ir.formats import Array, carrier
from meshloom.ir.function import Function
from meshloom.ir.gemm import Gemm
from meshloom.ir.graph import Graph
from meshloom.ir.tensor import Tensor
from meshloom.sim.barriers import pauses
from meshloom.sim.collectives import joined, run_collective
from meshloom.sim.counters import EVENTS
from meshloom.sim.engine import Clock
from meshloom.sim.formats import rounded
from meshloom.sim.machine import Machine, RunArguments, State
from meshloom.sim.preloads import Preloading, PreloadingCall
from meshloom.sim.timeline import StageTime
from meshloom.target.rdu import Rdu

MAX_BYTES = 2**32
"""The most that a simulation's tensors may hold together."""

Shards = dict[str, tuple[int | str, ...]]
"""As `Design.shards` has them."""


@dataclass(frozen=True)
class Run:
    """`outputs` are the tensors that the design writes, and `scalars` its variables as it leaves them. A design with
    parts has a run for each of its `calls`, timed from that call's start, and without its outputs."""

    cycles: int
    outputs: dict[str, Array]
    scalars: dict[str, int | float]
    dram_bytes: int
    stages: tuple[StageTime, ...]
    notes: dict[str, Any]
    calls: tuple["Run", ...] = ()


def check_size(design: Design) -> None:
    """Refuses a design whose tensors are too large to simulate."""
    for part in design.parts:
        check_size(part)
    held = [tensor for tensor in design.tensors if not design.parts or tensor.goes_out]
    size = sum(tensor.size * carrier(tensor.precision).itemsize for tensor in held)
    if size > MAX_BYTES:
        raise exhausted("the simulation", "simulated memory in bytes", size, MAX_BYTES)


def run(design: Design, arguments: RunArguments, preloading: PreloadingCall | None = None) -> Run:
    """`arguments` gives every input tensor, and any scalar that differs from the one the design was sized for. A
    part that runs within its network may be `preloading`."""
    if preloading:
        design, arguments = preloading.design, {**arguments, **preloading.arguments}
    check_size(design)
    source, shards, design = design.workload, design.shards, design.rewritten
    taken = design.workload.scalars if isinstance(design.workload, Function | Graph) else ()
    scalars = {scalar.name: np.asarray(arguments.get(scalar.name, scalar.value), object).item() for scalar in taken}
    if design.parts:
        done = _run_calls(design, arguments, scalars, shards)
    else:
        done = _run_phases(design, arguments, scalars, preloading)
    if isinstance(source, Function):  # a graph keeps a returned variable in a tensor of one element
        for name in done.outputs.keys() - {array.name for array in source.arrays}:
            done.scalars[name] = done.outputs.pop(name).item()
    for name in done.outputs.keys() & shards:
        whole = source.storage if isinstance(source, Gemm) else {t.name: t for t in source.tensors}  # type: ignore[union-attr]
        done.outputs[name] = done.outputs[name].reshape(whole[name].shape)
    return done


def _run_calls(design: Design, arguments: RunArguments, scalars: dict[str, int | float], shards: Shards) -> Run:
    """Each part runs on what the earlier ones made, on every chip of a stage. A tensor is held only from its first
    call to its last."""
    tensors, calls = design.tensors_by_name, design.calls
    last = {name: number for number, (call, _) in enumerate(calls) for name in (*call.sources, *call.destinations)}
    kept = [name for name, tensor in tensors.items() if tensor.goes_out]
    chips = design.options.stage_chips
    memory: dict[str, list[Array]] = {}

    def held(name: str) -> list[Array]:
        if name in memory or name not in shards or tensors[name].role != "input":
            return memory.get(name) or [_initial(tensors[name], arguments)] * chips
        source, length = shards[name]
        dealt = np.reshape(arguments[str(source)], (-1, chips, int(length)))
        return [_initial(tensors[name], {name: dealt[:, chip]}) for chip in range(chips)]

    waits, preloading = pauses(design), Preloading(design, lambda name: held(name)[0])
    runs, returned = list[Run](), dict(scalars)
    for number, (call, part) in enumerate(calls):
        operands = {name: held(tensor) for name, tensor in (call.writes | call.reads).items()}
        try:
            each = _run_on_chips(part, operands, scalars, chips, preloading.during(number))
        except MeshloomError as error:
            raise error.located(call.name) from None
        memory |= {tensor: [done.outputs[name] for done in each] for name, tensor in call.writes.items()}
        memory = {name: values for name, values in memory.items() if name in kept or last[name] > number}
        done = max(each, key=lambda done: done.cycles)
        if isinstance(call.callee, Function):
            returned |= {at.name: done.scalars[at.name] for at in call.callee.results if at.name in done.scalars}
        notes = done.notes | {EVENTS: sum((Counter(one.notes.get(EVENTS, {})) for one in each), Counter[str]())}
        runs.append(replace(done, outputs={}, dram_bytes=sum(one.dram_bytes for one in each), notes=notes))
    outputs = {
        name: joined(held(name), int(shards[name][1])) if name in shards else held(name)[0].reshape(tensors[name].shape)
        for name in kept
    }
    cycles = [done.cycles for done in runs]
    phases = accumulate((len(part.running_phases) for _, part in calls), initial=0)
    timed = zip(runs, call_starts(design, cycles, waits), phases, strict=False)
    stages = tuple(stage.later(start, before) for done, start, before in timed for stage in done.stages)
    return Run(
        elapsed(design, cycles, waits),
        outputs,
        returned,
        sum(done.dram_bytes for done in runs),
        stages,
        {},
        tuple(runs),
    )


def _run_on_chips(
    part: Design, operands: dict[str, list[Array]], scalars: RunArguments, chips: int, preloading: PreloadingCall | None
) -> list[Run]:
    """Chips that hold the very same operands make the same run."""
    if part.transfers:
        results, cycles, counts = run_collective(part, operands["x"])
        own = {name: count / chips for name, count in counts.items()}
        dram_bytes = round(own[events.dram_bytes(part.target.tiers[0])])
        return [Run(cycles, {"y": result}, {}, dram_bytes, (), {EVENTS: own}) for result in results]
    if all(values is each[0] for each in operands.values() for values in each):
        return [run(part, {**scalars, **{name: each[0] for name, each in operands.items()}}, preloading)] * chips
    return [run(part, {**scalars, **{name: each[chip] for name, each in operands.items()}}) for chip in range(chips)]


def _run_phases(
    design: Design, arguments: RunArguments, scalars: dict[str, int | float], preloading: PreloadingCall | None
) -> Run:
    state = State({tensor.name: _initial(tensor, arguments) for tensor in design.tensors}, scalars)
    timing = design.target.timing if isinstance(design.target, Rdu) else None
    now, stages = 0.0, []
    for number, (phase, pause) in enumerate(zip(design.phases, pauses(design.by_phases), strict=True)):
        if timing:
            now += timing.startup_cycles + pause
        machine = Machine(design, phase, state, Clock(now))
        if preloading:
            preloading.start(machine)
        with np.errstate(all="ignore"):
            now = machine.run()
        if preloading:
            preloading.finish(machine)
        stages += [process.times(number, phase.stages) for process in machine.processes]
    written = [tensor for tensor in design.tensors if tensor.goes_out]
    outputs = {tensor.name: state.tensors[tensor.name].reshape(tensor.shape) for tensor in written}
    return Run(ceil(now - 1e-6), outputs, state.scalars, state.dram_bytes, tuple(stages), state.notes)


def _initial(tensor: Tensor, arguments: RunArguments) -> Array:
    if not tensor.comes_in:
        return np.zeros(tensor.size, carrier(tensor.precision))
    if tensor.name not in arguments or np.size(arguments[tensor.name]) != tensor.size:
        raise BadInput(f"the design needs an array {tensor.name} of shape {tensor.shape}", field=tensor.name)
    # Always a copy: even a faulty design must not write to the caller's array.
    return rounded(np.reshape(arguments[tensor.name], tensor.shape), tensor.precision).flatten()
