"""From a workload and its options to a Design."""

from collections.abc import Mapping
from math import prod
from typing import Any

from msgspec.structs import asdict, replace

from meshloom import progress
from meshloom.analysis.variables import is_seen
from meshloom.design.cgra import ONCE, CgraCell, CgraSchedule, Modulo, RunContext
from meshloom.design.design import FORMAT, Design, Phase, Stage
from meshloom.design.netlist import Unit
from meshloom.design.region import Region
from meshloom.errors import BadInput, Refused, exhausted, flag_of
from meshloom.ir.dataflow_graph import UNITS, DataflowGraph, units_of
from meshloom.ir.function import Function
from meshloom.ir.gemm import Gemm
from meshloom.ir.gemm_graph import operand_tensors
from meshloom.ir.gemm_nest import as_function, block_of
from meshloom.ir.tensor import Tensor
from meshloom.ir.workload import Dataflow, Options
from meshloom.mapping.cgra.dfg import Dfg, Wire
from meshloom.mapping.cgra.functions import map_function
from meshloom.mapping.cgra.problem import Task
from meshloom.mapping.cgra.trip_counts import RUN_ONCE
from meshloom.mapping.cgra.words import configure
from meshloom.target.cgra import Cgra


def map_loop(
    workload: Gemm | Function | DataflowGraph, target: Cgra, options: Options, args: Mapping[str, Any]
) -> Design:
    """`args` size the model's trip counts and the packed lanes. The configuration holds none of them."""
    _check_options(workload, target, options)
    with progress.step(f"scheduling {workload.name} on {target.name}"):
        if isinstance(workload, DataflowGraph):
            op, schedule = _map_graph(workload, target, options)
        else:
            function = as_function(workload, options)
            op, schedule = map_function(function, target, options, args)
    sites = sorted({word.site for context in op.contexts for word in context.words})
    units = tuple(Unit("element {},{}".format(*divmod(site, target.mesh.cols)), "element", site) for site in sites)
    stage = Stage(workload.name, "element", 0, tuple(range(len(units))), (op,))
    router = "pnr-exact" if any(bounds.method == "sat" for bounds in schedule.bounds) else "pnr-negotiated"
    phase = Phase(workload.name, units, (), (), (), (stage,), (Region(schedule),), router=router)
    return Design(FORMAT, workload, target, options, _tensors(workload), (phase,))


def _check_options(workload: Gemm | Function | DataflowGraph, target: Cgra, options: Options) -> None:
    """A CGRA runs one copy of each loop, an iteration at a time, from its one heap."""
    obeyed: dict[str, tuple[object, ...]] = {
        "tile": (options.tile,) if isinstance(workload, Gemm) else ((1,), (1, 1)),
        "par": (1,),
        "lanes": (1,) if isinstance(workload, DataflowGraph) else (1, target.lanes),
        "dataflow": (Dataflow.Reduction,),
        "tier": (dict.fromkeys(options.tier, "sram"),),
        "ordered_floats": (True,),
        "as_written": (True,),
        "seed": (options.seed,),
        "minimize": (options.minimize,),
    }
    if isinstance(workload, Gemm) and (sums := prod(block_of(workload, options))) > target.scalars:
        raise exhausted(f"a tile of {sums} sums", "the sequencer's scalars", sums, target.scalars)
    for name, given in asdict(options).items():
        whole = name == "tile_k" and isinstance(workload, Gemm) and (given or 0) >= workload.k
        if given != getattr(Options(), name) and not whole and given not in obeyed.get(name, ()):
            flag, lanes = flag_of(name), f"has {target.lanes} to a word and " if name == "lanes" else ""
            why = f"{target.name} {lanes}runs one copy of each loop from its heap, an iteration at a time"
            raise Refused(f"{flag} cannot be obeyed: {why}", [flag])


def _tensors(workload: Gemm | Function | DataflowGraph) -> tuple[Tensor, ...]:
    if isinstance(workload, DataflowGraph):
        return ()
    if isinstance(workload, Gemm):
        return tuple(replace(tensor, tier="sram") for tensor in operand_tensors(workload))
    tensors = []
    for array in workload.arrays:
        shown = is_seen(workload, array)
        if array.role == "parameter":
            tensors.append(Tensor(array.name, array.precision, array.shape, "inout" if shown else "input", "sram"))
        else:
            tensors.append(Tensor(array.name, array.precision, array.shape, "output" if shown else "temporary", "sram"))
    return tuple(tensors)


def _unknown_operations(graph: DataflowGraph, target: Cgra) -> list[str]:
    """A note of them, where every element is alike. Otherwise one might be put on an element that cannot run it."""
    unknown = {op: node for node, op in enumerate(graph.operations) if not set(op.split("+")) <= UNITS.keys()}
    if unknown and target.only:
        op, node = next(iter(unknown.items()))
        why = f"{target.name} runs some operations on some elements only"
        raise BadInput(f"{graph.label(node)}: '{op}' is no known operation, and {why}; give it an opcode such as mul")
    return [f"every element can run these unknown operations: {', '.join(sorted(unknown))}"] if unknown else []


def _map_graph(graph: DataflowGraph, target: Cgra, options: Options) -> tuple[Modulo, CgraSchedule]:
    assumed = ["a graph has no values: it is mapped and checked for legality, and timed for one iteration"]
    assumed += [*_unknown_operations(graph, target), *graph.notes]
    dfg = Dfg(graph.name, ONCE)
    for number, operation in enumerate(graph.operations):
        dfg.add(CgraCell(operation, ()), []).number = number
    for edge in graph.edges:
        wire = Wire(
            dfg.nodes[edge.producer], edge.distance, variable=graph.label(edge.consumer) if edge.distance else ""
        )
        dfg.nodes[edge.consumer].cells[0][1].append(wire)
    tasks = [Task(frozenset(units_of(operation))) for operation in graph.operations]
    context, bounds = configure(dfg, dfg.problem(target, tasks), RUN_ONCE, target, options)
    return Modulo((context,), (RunContext(0),)), CgraSchedule((bounds,), (RUN_ONCE,), assumed=tuple(assumed))
