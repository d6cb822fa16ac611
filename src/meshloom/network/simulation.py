"""Runs a network's designs one after another, on the values that the earlier ones made."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace as replace_fields
from math import prod
from typing import Any

import numpy as np
from msgspec.structs import replace

from meshloom import progress
from meshloom.errors import BadInput, MeshloomError, Refused
from meshloom.ir.formats import Array, carrier
from meshloom.ir.function import Function
from meshloom.ir.gemm import Gemm
from meshloom.ir.network import Layer, Network
from meshloom.ir.precision import Precision
from meshloom.network.comparison import Agreement, compare
from meshloom.network.inputs import given_inputs, seeded_input
from meshloom.network.mapper import in_layer
from meshloom.network.result import NetworkResult, NetworkSimulation, SimulatedTotal
from meshloom.pipeline import Result, Simulation, gemm_reference
from meshloom.report.document import Entry
from meshloom.sim.run import check_size
from meshloom.target.tensix import Tensix

MAX_KEPT_ELEMENTS = 2**29


def simulate(compiled: NetworkResult, given: Mapping[str, Any]) -> NetworkSimulation:
    network = compiled.network
    steps, inputs = _runnable(compiled), given_inputs(network, given)
    if network.reference:
        inputs |= {
            name: seeded_input(name, spec, compiled.seed) for name, spec in network.inputs.items() if name not in given
        }
        runs, outputs = _run_graph(network, steps, inputs)
        with progress.step(f"running the reference of {network.name}"):
            whole = compare(outputs, network.reference, inputs, network.precision or Precision.Fp32)
    else:
        runs = _run_list(steps, inputs)
        outputs = {name: run.outputs["C"] for name, run in zip(network.outputs, runs, strict=True)}
        whole = Agreement(True, max(run.max_error or 0.0 for run in runs))
    rows = [
        replace(row, provenance="simulated", simulation=run.row.simulation)
        for row, run in zip(compiled.rows, runs, strict=True)
    ]
    cycles = compiled.total.reconfigure_cycles + sum(run.cycles for run in runs)
    matches = whole.close and all(run.matches_reference for run in runs)
    dram_bytes = sum(row.simulation.dram_bytes for row in rows if row.simulation)
    simulated = SimulatedTotal(cycles, matches, whole.error, dram_bytes)
    total = replace(compiled.total, simulation=simulated, notes=compiled.total.notes + whole.notes)
    entries = tuple(Entry(row, run.design, run.timeline) for row, run in zip(rows, runs, strict=True))
    return NetworkSimulation(
        network.name, compiled.target.name, entries, total, inputs, outputs, cycles, matches, whole.error
    )


def _runnable(compiled: NetworkResult) -> list[tuple[Layer, Result]]:
    """Refuses what cannot finish, before any of it runs."""
    network, steps = compiled.network, []
    for (layer, _), result in zip(compiled.mapped, compiled.results, strict=True):
        workload = layer.workload
        plain = isinstance(workload, Gemm) and not (workload.operands or workload.steps)
        if not result or (isinstance(compiled.target, Tensix) and not plain):
            message = f"on {compiled.target.name} only a plain product can be simulated; `map` costs this layer"
            raise in_layer(layer, Refused(message, ["Simulate"]))
        try:
            check_size(result.design)
        except MeshloomError as error:
            raise in_layer(layer, error) from None
        steps.append((layer, result))
    kept = sum(prod(each.shape) for each in network.inputs.values())
    kept += sum(prod(each.shape) for each in network.outputs.values())
    if kept > MAX_KEPT_ELEMENTS:
        raise BadInput(f"its inputs and outputs have {kept:,} elements; a simulation holds {MAX_KEPT_ELEMENTS:,}")
    return steps


def _run_list(steps: list[tuple[Layer, Result]], given: Mapping[str, Any]) -> list[Simulation]:
    """Equal layers on seeded operands are the same run."""
    runs, seeded = [], dict[int, Simulation]()
    for layer, result in steps:
        reads = (layer.product or layer).reads
        args = {operand: given[tensor] for operand, tensor in reads.items() if tensor in given}
        try:
            run = (None if args else seeded.get(id(result.design))) or _run_product(layer, result, args)
        except MeshloomError as error:
            raise in_layer(layer, error) from None
        if not args:
            seeded[id(result.design)] = run
        runs.append(run)
    return runs


def _run_product(layer: Layer, result: Result, args: Mapping[str, Any]) -> Simulation:
    """A kernel that does a product's work is held to the product's reference, and not only to its own."""
    if not layer.product:
        return result.simulate(**args)
    design, gemm = result.design, layer.product.workload
    assert isinstance(gemm, Gemm)
    operands = gemm_reference.seeded_operands(gemm, gemm_reference.given_operands(gemm, args), design.options.seed)
    tensors = {layer.product.reads[operand]: values for operand, values in operands.items()}
    run = result.simulate(**_arguments(layer, tensors))
    (stored,) = (values.reshape(gemm.storage["C"].shape) for values in run.outputs.values())
    matches = gemm_reference.compare(design, gemm, operands, stored)[0] and run.matches_reference
    row = replace(run.row, simulation=run.row.simulation and replace(run.row.simulation, matches_reference=matches))
    return replace_fields(run, row=row, outputs={"C": stored}, matches_reference=matches)


def _run_graph(
    network: Network, steps: list[tuple[Layer, Result]], inputs: Mapping[str, Array]
) -> tuple[list[Simulation], dict[str, Array]]:
    """A tensor is dropped after its last reader."""
    waiting = Counter(tensor for layer, _ in steps for tensor in layer.reads.values())
    waiting.update(output.tensor for output in network.outputs.values())
    memory: dict[str, Array] = {}

    def take(tensor: str) -> Array:
        if tensor not in memory:
            memory[tensor] = network.prepared[tensor](inputs)
        waiting[tensor] -= 1
        return memory[tensor] if waiting[tensor] else memory.pop(tensor)

    runs = []
    for layer, result in steps:
        try:
            runs.append(result.simulate(**_arguments(layer, {tensor: take(tensor) for tensor in layer.reads.values()})))
        except MeshloomError as error:
            raise in_layer(layer, error) from None
        memory |= {tensor: runs[-1].outputs.pop(operand) for operand, tensor in layer.writes.items()}
    return runs, {name: take(output.tensor).reshape(output.shape) for name, output in network.outputs.items()}


def _arguments(layer: Layer, tensors: Mapping[str, Array]) -> dict[str, Array]:
    """Each tensor in the shape that the layer sees it in. A kernel is also given the arrays that it writes."""
    workload = layer.workload
    if isinstance(workload, Function):
        shapes = {array.name: array.shape for array in workload.arrays}
        args = {a.name: np.zeros(a.shape, carrier(a.precision)) for a in workload.arrays if a.writes_through}
    else:
        shapes, args = {name: operand.shape for name, operand in workload.storage.items()}, {}
    return args | {operand: tensors[tensor].reshape(shapes[operand]) for operand, tensor in layer.reads.items()}
