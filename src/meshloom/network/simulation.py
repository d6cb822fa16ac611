"""Runs a network's designs one after another, on the values that the earlier ones made."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace as replace_fields
from math import prod
from typing import Any

import numpy as np
from msgspec.structs import replace

from meshloom import progress
from meshloom.design.design import Design
from meshloom.errors import BadInput, in_layer
from meshloom.interp.comparison import Verdict
from meshloom.ir.formats import Array, carrier
from meshloom.ir.function import Function
from meshloom.ir.gemm import Gemm
from meshloom.ir.graph import Call, Graph
from meshloom.ir.network import Network, NetworkInput
from meshloom.ir.packing import packed_input
from meshloom.ir.tensor import Tensor
from meshloom.ir.workload import Options
from meshloom.network.chips import run_on_chips
from meshloom.network.inputs import checked_input, given_inputs, seeded_input
from meshloom.network.result import NetworkResult, NetworkSimulation, SimulatedTotal
from meshloom.pipeline import Result, Simulation
from meshloom.pipeline.result import simulate_call
from meshloom.pipeline.verdict import judge_network
from meshloom.report.document import Entry
from meshloom.sim.barriers import pauses
from meshloom.sim.preloads import Preloading
from meshloom.sim.run import check_size

MAX_KEPT_ELEMENTS = 2**29


def simulate(compiled: NetworkResult, given: Mapping[str, Any]) -> NetworkSimulation:
    network = compiled.network
    steps, inputs = _runnable(compiled), given_inputs(network, given)
    if network.reference:
        inputs |= {
            name: seeded_input(name, spec, compiled.seed) for name, spec in network.inputs.items() if name not in given
        }
        if compiled.design and compiled.design.options.chips > 1:
            runs, outputs = run_on_chips(network, compiled.design, compiled.rows, inputs)
        else:
            runs, outputs = _run_graph(network, compiled.design, steps, inputs)
        with progress.step(f"running the reference of {network.name}"):
            options = steps[0][1].design.options if steps else Options()
            whole = judge_network(network, compiled.target, options, inputs, outputs, compiled.design)
    else:
        runs = _run_list(compiled, steps, inputs)
        outputs = {name: run.outputs["C"] for name, run in zip(network.outputs, runs, strict=True)}
        whole = Verdict(True, max(run.max_error or 0.0 for run in runs))
    rows = [
        replace(row, provenance="simulated", simulation=run.row.simulation)
        for row, run in zip(compiled.rows, runs, strict=True)
    ]
    cycles = compiled.elapsed([run.cycles for run in runs], pauses(compiled.design) if compiled.design else ())
    matches = whole.matches and all(run.matches_reference is not False for run in runs)
    dram_bytes = sum(row.simulation.dram_bytes for row in rows if row.simulation)
    failures = (
        f"{row.name}: {run.reason}" for row in rows if (run := row.simulation) and run.matches_reference is False
    )
    simulated = SimulatedTotal(cycles, matches, whole.error, dram_bytes, next(failures, whole.reason or None))
    total = replace(compiled.total, simulation=simulated)
    entries = tuple(Entry(row, run.design, run.timeline) for row, run in zip(rows, runs, strict=True))
    return NetworkSimulation(
        network.name,
        compiled.target.name,
        entries,
        total,
        inputs,
        outputs,
        cycles,
        matches,
        whole.error,
        compiled.design,
    )


def _runnable(compiled: NetworkResult) -> list[tuple[Call, Result]]:
    """Refuses what cannot finish, before any of it runs."""
    network, steps = compiled.network, []
    for (call, *_), result in zip(compiled.layers, compiled.results, strict=True):
        with in_layer(call.name):
            check_size(result.design)

        steps.append((call, result))
    kept = sum(prod(each.shape) for each in network.inputs.values())
    kept += sum(prod(each.shape) for each in network.outputs.values())
    if kept > MAX_KEPT_ELEMENTS:
        raise BadInput(f"its inputs and outputs have {kept:,} elements; a simulation holds {MAX_KEPT_ELEMENTS:,}")
    return steps


def _run_list(compiled: NetworkResult, steps: list[tuple[Call, Result]], given: Mapping[str, Any]) -> list[Simulation]:
    """Equal layers on seeded operands are the same run."""
    tensors = compiled.network.graph.tensors_by_name
    runs, seeded = [], dict[int, Simulation]()
    for call, result in steps:
        args = {operand: given[tensor] for operand, tensor in call.reads.items() if tensor in given}
        with in_layer(call.name):
            if args or id(result.design) not in seeded:
                if not isinstance(call.callee, Gemm):
                    args = _arguments(
                        call, {name: _operand(tensors[name], given, compiled.seed) for name in call.sources}
                    )
                run = result.simulate(**args)
                (stored,), (name,) = run.outputs.values(), call.destinations
                run = replace_fields(run, outputs={"C": stored.reshape(tensors[name].shape)})

        runs.append(run if given.keys() & call.sources else seeded.setdefault(id(result.design), run))
    return runs


def _operand(tensor: Tensor, given: Mapping[str, Any], seed: int) -> Array:
    spec = NetworkInput(
        tensor.shape, not tensor.precision.is_float, *((-1, 1) if tensor.precision.is_float else (-8, 7))
    )
    if tensor.name in given:
        return checked_input(tensor.name, spec, given[tensor.name])
    return seeded_input(tensor.name, spec, seed)


def _run_graph(
    network: Network, design: Design | None, steps: list[tuple[Call, Result]], inputs: Mapping[str, Array]
) -> tuple[list[Simulation], dict[str, Array]]:
    """A tensor is dropped after its last reader."""
    waiting = Counter(tensor for call, _ in steps for tensor in call.sources)
    waiting.update(output.tensor for output in network.outputs.values())
    memory, rewrites = dict[str, Array](), design.rewrites if design else ()

    def held(tensor: str) -> Array:
        if tensor not in memory:
            memory[tensor] = packed_input(tensor, rewrites, lambda name: network.prepared[name](inputs))
        return memory[tensor]

    def take(tensor: str) -> Array:
        values, waiting[tensor] = held(tensor), waiting[tensor] - 1
        return values if waiting[tensor] else memory.pop(tensor)

    runs, preloading = [], Preloading(design, held) if design else None
    for number, (call, result) in enumerate(steps):
        with in_layer(call.name):
            args = _arguments(call, {tensor: take(tensor) for tensor in call.sources})
            runs.append(simulate_call(result, args, preloading.during(number) if preloading else None))

        memory |= {tensor: runs[-1].outputs.pop(operand) for operand, tensor in call.writes.items()}
    return runs, {name: take(output.tensor).reshape(output.shape) for name, output in network.outputs.items()}


def _arguments(call: Call, tensors: Mapping[str, Array]) -> dict[str, Array]:
    """Each tensor in the shape that the layer sees it in. A kernel is also given the arrays that it writes."""
    workload = call.callee
    if isinstance(workload, Function):
        shapes = {array.name: array.shape for array in workload.arrays}
        args = {a.name: np.zeros(a.shape, carrier(a.precision)) for a in workload.output_arrays}
    elif isinstance(workload, Graph):
        shapes, args = {tensor.name: tensor.shape for tensor in workload.tensors}, {}
    else:
        assert isinstance(workload, Gemm)
        shapes, args = {name: operand.shape for name, operand in workload.storage.items()}, {}
    return args | {operand: tensors[tensor].reshape(shapes[operand]) for operand, tensor in call.reads.items()}
