"""Runs a network's designs one after another, on the values that the earlier ones made."""

from collections import Counter
from collections.abc import Mapping
from math import prod
from typing import Any
from zlib import crc32

import numpy as np
from msgspec.structs import replace

from meshloom import progress
from meshloom.design.design import Design
from meshloom.errors import BadInput, CheckFailed, MeshloomError, Refused
from meshloom.ir.arguments import argument, check_names
from meshloom.ir.formats import Array, carrier, rounded
from meshloom.ir.function import Function
from meshloom.ir.network import Input, Layer, Network
from meshloom.ir.precision import Precision
from meshloom.network.mapper import in_layer
from meshloom.network.residency import home
from meshloom.network.result import NetworkResult, NetworkSimulation, SimulatedTotal
from meshloom.pipeline import Result, Simulation
from meshloom.pipeline.products import largest_error
from meshloom.report.document import Entry
from meshloom.sim.run import check_size

MAX_KEPT_ELEMENTS = 2**29
FP32_TOLERANCE = 1e-4
"""A graph's outputs may differ from the reference's by this share of the largest, and by the roundings below."""
ROUNDINGS = 8


def simulate(compiled: NetworkResult, given: Mapping[str, Any]) -> NetworkSimulation:
    network = compiled.network
    steps = _runnable(compiled)
    if network.reference:
        check_names(network.name, given, network.inputs)
        inputs = {name: _input(name, spec, given, compiled.seed) for name, spec in network.inputs.items()}
        runs, outputs = _run_graph(network, steps, inputs)
        with progress.step(f"running the reference of {network.name}"):
            expected = network.reference(inputs)
        error = max(_relative_error(outputs[name], expected[name]) for name in outputs)
        close = error <= FP32_TOLERANCE + ROUNDINGS * _rounding(network.precision or Precision.Fp32)
    else:
        check_names(network.name, given, [tensor for layer, _ in steps for tensor in layer.reads.values()])
        inputs, runs = dict(given), _run_list(steps, given)
        outputs = {layer.writes["C"]: run.outputs["C"] for (layer, _), run in zip(steps, runs, strict=True)}
        error, close = max(run.max_error or 0.0 for run in runs), True
    rows = [
        replace(row, provenance="simulated", simulation=run.row.simulation)
        for row, run in zip(compiled.rows, runs, strict=True)
    ]
    cycles = compiled.total.reconfigure_cycles + sum(run.cycles for run in runs)
    matches = close and all(run.matches_reference for run in runs)
    dram_bytes = sum(row.simulation.dram_bytes for row in rows if row.simulation)
    total = replace(compiled.total, simulation=SimulatedTotal(cycles, matches, error, dram_bytes))
    entries = tuple(Entry(row, run.design, run.timeline) for row, run in zip(rows, runs, strict=True))
    return NetworkSimulation(
        network.name, compiled.target.name, entries, total, inputs, outputs, cycles, matches, error
    )


def _runnable(compiled: NetworkResult) -> list[tuple[Layer, Result]]:
    """Refuses what cannot finish, before any of it runs."""
    network, steps = compiled.network, []
    for (layer, _), result in zip(compiled.mapped, compiled.results, strict=True):
        if not result:
            message = f"{compiled.target.name} has no design for a layer that is not a product; `map` costs it"
            raise in_layer(layer, Refused(message, ["Workload(Loop)"]))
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
        if args := {operand: given[tensor] for operand, tensor in layer.reads.items() if tensor in given}:
            runs.append(_run(layer, result, args))
        else:
            runs.append(seeded.get(id(result.design)) or _run(layer, result, {}))
            seeded[id(result.design)] = runs[-1]
    return runs


def _run_graph(
    network: Network, steps: list[tuple[Layer, Result]], inputs: Mapping[str, Array]
) -> tuple[list[Simulation], dict[str, Array]]:
    """A tensor is dropped after its last reader."""
    waiting = Counter(tensor for layer, _ in steps for tensor in layer.reads.values())
    waiting.update(output.tensor for output in network.outputs.values())
    memory: dict[str, Array] = {}
    holders: dict[int, tuple[str, int]] = {}

    def take(tensor: str) -> Array:
        if tensor not in memory:
            memory[tensor] = network.prepared[tensor](inputs)
        waiting[tensor] -= 1
        return memory[tensor] if waiting[tensor] else memory.pop(tensor)

    runs = []
    for layer, result in steps:
        _occupy(layer, result.design, holders)
        workload = layer.workload
        if isinstance(workload, Function):
            shapes = {array.name: array.shape for array in workload.arrays}
            args = {a.name: np.zeros(a.shape, carrier(a.precision)) for a in workload.arrays if a.writes_through}
        else:
            shapes, args = {name: operand.shape for name, operand in workload.storage.items()}, {}
        args |= {operand: take(tensor).reshape(shapes[operand]) for operand, tensor in layer.reads.items()}
        runs.append(_run(layer, result, args))
        memory |= {tensor: runs[-1].outputs.pop(operand) for operand, tensor in layer.writes.items()}
    return runs, {name: take(output.tensor).reshape(output.shape) for name, output in network.outputs.items()}


def _occupy(layer: Layer, design: Design, holders: dict[int, tuple[str, int]]) -> None:
    """Follows which part of which tensor each site holds: an operand that starts on chip must still be there."""
    intact = set()
    for operand, tensor in layer.reads.items():
        for part, site in enumerate(home(design, operand)):
            if holders.get(site) != (tensor, part):
                raise in_layer(layer, CheckFailed(f"it reads {operand} from site {site}, which does not hold it"))
            intact.add(site)
    for site in {unit.site for phase in design.phases for unit in phase.units} - intact:
        holders.pop(site, None)
    for operand, tensor in layer.writes.items():
        holders |= {site: (tensor, part) for part, site in enumerate(home(design, operand))}


def _run(layer: Layer, result: Result, args: Mapping[str, Any]) -> Simulation:
    try:
        return result.simulate(**args)
    except MeshloomError as error:
        raise in_layer(layer, error) from None


def _input(name: str, spec: Input, given: Mapping[str, Any], seed: int) -> Array:
    if name not in given:
        random = np.random.default_rng([seed, crc32(name.encode())])
        if spec.integer:
            return random.integers(int(spec.low), int(spec.high), spec.shape, endpoint=True)
        return np.asarray(random.random(spec.shape, np.float32) * (spec.high - spec.low) + spec.low, np.float32)
    values = np.asarray(argument(name, given[name]))
    if values.shape != spec.shape:
        raise BadInput(f"argument '{name}' must have the shape {spec.shape}, not {values.shape}", field=name)
    with np.errstate(all="ignore"):
        stored = values.astype(np.int32 if spec.integer else np.float32)
    if not np.array_equal(*((stored, values) if spec.integer else map(np.isfinite, (stored, values)))):
        raise BadInput(f"argument '{name}' holds a value that does not fit {stored.dtype}", field=name)
    return values if spec.integer else stored


def _relative_error(found: Array, expected: Array) -> float:
    """The largest error over the largest value. Integers must be equal."""
    if found.shape != expected.shape:
        return np.inf
    error = largest_error(np.atleast_1d(found), np.atleast_1d(expected))
    if expected.dtype.kind != "f":
        return np.inf if error else 0.0
    return error / (float(np.abs(expected[np.isfinite(expected)]).max(initial=0)) or 1.0)


def _rounding(precision: Precision) -> float:
    """The most that a format moves a value between 1 and 2."""
    values = np.linspace(1, 2, 1000, endpoint=False, dtype=np.float32)
    return float(np.abs(rounded(values, precision) - values).max())
