"""From a workload to a Design: lower it, cut it into contexts, schedule each, and lay out words and heap."""

from collections.abc import Mapping
from math import prod
from typing import Any

from msgspec.structs import asdict, replace

from meshloom import progress
from meshloom.design.cgra import (
    ONCE,
    Bounds,
    Cell,
    CgraSchedule,
    Context,
    HeapArray,
    Modulo,
    RunContext,
    Turns,
    unit_of,
)
from meshloom.design.design import FORMAT, Design, Phase, Stage
from meshloom.design.netlist import Unit
from meshloom.errors import BadInput, Refused, exhausted
from meshloom.ir.arguments import argument
from meshloom.ir.dataflow_graph import UNITS, DataflowGraph
from meshloom.ir.function import Function
from meshloom.ir.gemm import Gemm, Tensor
from meshloom.ir.gemm_nest import as_function
from meshloom.ir.workload import Dataflow, Options, Workload
from meshloom.mapping.cgra.addresses import flatten
from meshloom.mapping.cgra.contexts import Cutter
from meshloom.mapping.cgra.draft import Draft, Wire
from meshloom.mapping.cgra.fusion import fuse
from meshloom.mapping.cgra.packing import Packing
from meshloom.mapping.cgra.problem import Problem, Task
from meshloom.mapping.cgra.scheduler import schedule
from meshloom.mapping.cgra.turns import TOP, count_turns
from meshloom.mapping.cgra.words import configure
from meshloom.mapping.lowering.lower import Lowering
from meshloom.mapping.lowering.nest import Nest, loops
from meshloom.mapping.lowering.reductions import update_of
from meshloom.mapping.lowering.values import Values
from meshloom.target.cgra import Cgra


def map_loop(workload: Workload, target: Cgra, options: Options, args: Mapping[str, Any]) -> Design:
    """`args` size the model's trip counts and the packed lanes. The configuration holds none of them."""
    _check_options(workload, target, options)
    with progress.step(f"scheduling {workload.name} on {target.name}"):
        if isinstance(workload, DataflowGraph):
            op, plan = _map_graph(workload, target, options)
        else:
            function = as_function(workload)
            op, plan = _map_function(function, target, options, args)
    sites = sorted({word.site for context in op.contexts for word in context.words})
    units = tuple(Unit("element {},{}".format(*divmod(site, target.mesh.cols)), "element", site) for site in sites)
    stage = Stage(workload.name, "element", 0, tuple(range(len(units))), (op,))
    router = "pnr-exact" if any(bounds.method == "sat" for bounds in plan.bounds) else "pnr-negotiated"
    phase = Phase(workload.name, units, (), (), (), (stage,), plan, router=router)
    return Design(FORMAT, workload, target, options, _tensors(workload), (phase,))


def _check_options(workload: Workload, target: Cgra, options: Options) -> None:
    """A CGRA runs one copy of each loop, an iteration at a time, from its one heap."""
    obeyed: dict[str, tuple[object, ...]] = {
        "tile": ((1,), (1, 1)),
        "par": (1,),
        "lanes": (1,) if isinstance(workload, DataflowGraph) else (1, target.lanes),
        "dataflow": (Dataflow.Reduction,),
        "tier": (dict.fromkeys(options.tier, "sram"),),
        "ordered_floats": (True,),
        "seed": (options.seed,),
    }
    names = [tensor.name for tensor in _tensors(workload)]
    for name in options.tier.keys() - names:
        raise BadInput(f"--tier names '{name}', which is no array of {workload.name}", field="tier")
    for name, given in asdict(options).items():
        whole = name == "tile_k" and isinstance(workload, Gemm) and (given or 0) >= workload.k
        if given and not whole and given not in obeyed.get(name, ()):
            flag, lanes = f"--{name.replace('_', '-')}", f"has {target.lanes} to a word and " * (name == "lanes")
            why = f"{target.name} {lanes}runs one copy of each loop from its heap, an iteration at a time"
            raise Refused(f"{flag} cannot be obeyed: {why}", [flag])


def _tensors(workload: Workload) -> tuple[Tensor, ...]:
    if isinstance(workload, DataflowGraph):
        return ()
    if isinstance(workload, Gemm):
        return tuple(
            Tensor(name, workload.precision(name), operand.shape, "output" if name == "C" else "input", "sram")
            for name, operand in workload.storage.items()
        )
    returned = {result.name for result in workload.results}
    tensors = []
    for array in workload.arrays:
        shown = array.writes_through or array.name in returned
        if array.role == "parameter":
            tensors.append(Tensor(array.name, array.precision, array.shape, "inout" if shown else "input", "sram"))
        else:
            tensors.append(Tensor(array.name, array.precision, array.shape, "output" if shown else "temporary", "sram"))
    return tuple(tensors)


def _map_graph(graph: DataflowGraph, target: Cgra, options: Options) -> tuple[Modulo, CgraSchedule]:
    draft = Draft(graph.name, ONCE)
    for number, operation in enumerate(graph.operations):
        draft.add(Cell(operation, ()), []).number = number
    for edge in graph.edges:
        wire = Wire(
            draft.nodes[edge.producer], edge.distance, variable=graph.label(edge.consumer) if edge.distance else ""
        )
        draft.nodes[edge.consumer].cells[0][1].append(wire)
    tasks = [Task(frozenset(filter(None, [UNITS.get(operation)]))) for operation in graph.operations]
    context, bounds = _scheduled(draft, draft.problem(target, tasks), target, options)
    assumed = ["a graph has no values: it is mapped and checked for legality, and timed for one iteration"]
    if strange := sorted(set(graph.operations) - UNITS.keys()):
        assumed.append(f"every element can run these unknown operations: {', '.join(strange)}")
    return Modulo((context,), (RunContext(0),)), CgraSchedule((bounds,), (TOP,), assumed=tuple(assumed))


def _map_function(
    function: Function, target: Cgra, options: Options, given: Mapping[str, Any]
) -> tuple[Modulo, CgraSchedule]:
    args = {name: argument(name, value) for name, value in given.items()}
    heap = _heap(function, target)
    lowering = Lowering(
        function, {each.name: int(each.value) for each in function.scalars if each.name in function.sizes}
    )
    nest = lowering.part(0, len(function.body), lowering.parameters, None)[0]
    _shorten_sums(nest, lowering.values, target)
    turns, assumed = count_turns(function, nest, args)
    addresses = flatten(function, nest, lowering.values)
    cut = Cutter(function, nest, addresses, target, Packing(function, addresses, target, args, options.lanes))
    if len(cut.scalars) > target.scalars:
        raise exhausted(function.name, "the sequencer's scalars", len(cut.scalars), target.scalars)
    contexts, bounds, expected = [], [], []
    for draft, scope in cut.drafts.items():
        fuse(draft, target)
        context, limits = _scheduled(draft, draft.problem(target), target, options)
        contexts.append(context)
        bounds.append(limits)
        expected.append(_context_turns(draft, turns[scope]))
    if any(context.lanes > 1 for context in contexts):
        assumed.append(f"values stay in the ranges that these arguments give them, which fit {target.packed}'s lanes")
    elif (options.lanes or 1) > 1:
        raise Refused(f"--lanes cannot be obeyed: {function.name} has no loop", ["--lanes"])
    placed = _lay_out_words(contexts, expected, target)
    op = Modulo(placed, cut.program, tuple(cut.scalars), cut.arguments, cut.results, heap)
    return op, CgraSchedule(tuple(bounds), tuple(expected), tuple(turns[loop] for loop in cut.outer), tuple(assumed))


def _shorten_sums(nest: Nest, values: Values, target: Cgra) -> None:
    """Moves the guards and further terms of an integer sum or extreme off its recurrence, which leaves one operation."""
    for loop in loops(nest.body):
        for carry in loop.carries:
            if carry.next.op == "select" or carry.value not in carry.next.args:
                op, operand = update_of(carry, values, target.word_bits) or ("", carry.value)
                if op in ("add", "min", "max", "and", "or", "xor") and target.sites_with(unit_of(op)):
                    carry.next = values.apply(op, (carry.value, operand), carry.next.span)


def _scheduled(draft: Draft, problem: Problem, target: Cgra, options: Options) -> tuple[Context, Bounds]:
    mapping, bounds = schedule(problem, target, options.seed, f"the {draft.name}")
    cycle = {draft.nodes[task] for task in problem.recurrence[1]}
    causes = [wire.variable for node in draft.nodes if node in cycle for wire in node.wires if wire.node in cycle]
    causes += [order.why for order in draft.orders if order.distance and {order.earlier, order.later} <= cycle]
    line = max((cell.span.line for node in cycle for cell, _ in node.cells), default=0)
    carried = " and ".join(dict.fromkeys(filter(None, causes))) + (f" on line {line}" if line else "")
    return configure(draft, problem, mapping), replace(bounds, carried=carried)


def _context_turns(draft: Draft, scope: Turns) -> Turns:
    """Straight-line code runs once for each turn of its scope. A packed loop's last iteration may be part full."""
    if draft.loop is None:
        return Turns(scope.total, scope.total, scope.total)
    if draft.lanes == 1 or not scope.entered:
        return scope
    return replace(scope, total=scope.entered * -(-scope.total // (scope.entered * draft.lanes)))


def _heap(function: Function, target: Cgra) -> dict[str, HeapArray]:
    """Each array starts on a multiple of eight bytes."""
    heap, base = {}, 0
    for array in function.arrays:
        if array.precision.is_float and array.precision not in target.precisions:
            missing = f"Precision({array.precision.name})"
            raise Refused(f"{target.name} lacks {missing}, the format of {array.name}", [missing])
        if not target.holds(prod(array.shape)):
            raise exhausted(f"the array {array.name}", "addresses", prod(array.shape), 2 ** (target.word_bits - 1) - 1)
        heap[array.name] = HeapArray(array.precision, base, prod(array.shape))
        base = -(-heap[array.name].end // 8) * 8
    if base > target.sram_bytes:
        raise exhausted(function.name, "bytes of heap", base, target.sram_bytes)
    return heap


def _lay_out_words(contexts: list[Context], turns: list[Turns], target: Cgra) -> tuple[Context, ...]:
    """The contexts that start most often stay resident. The others take turns in the words that are left."""
    order = sorted(range(len(contexts)), key=lambda number: -turns[number].reached)
    bases, used = {}, 0
    for number in order:
        others = [contexts[other].ii for other in order if other != number and other not in bases]
        if used + contexts[number].ii + max(others, default=0) <= target.config_words:
            bases[number], used = used, used + contexts[number].ii
    return tuple(
        replace(context, base=bases.get(number, used), resident=number in bases)
        for number, context in enumerate(contexts)
    )
