"""Which way a workload takes to its design: straight to the family's mapper, or through a graph."""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from meshloom.design.design import Design
from meshloom.errors import Refused
from meshloom.ir import walk
from meshloom.ir.function import For, Function
from meshloom.ir.gemm import Gemm
from meshloom.ir.graph import Graph, Operation
from meshloom.ir.workload import Options, Workload
from meshloom.pipeline import families
from meshloom.pipeline.objective import objective_cost
from meshloom.target.families import AnyTarget
from meshloom.target.rdu import Rdu

MAX_UNROLLED, MAX_UNROLLED_PRODUCTS = 8192, 256
"""The most loops that unrolling may make: on a chip that runs no loops, and where it only lays products bare."""


def designed(workload: Workload, target: AnyTarget, options: Options, args: Mapping[str, Any]) -> Design:
    chip = families.family(target)
    if options.chips > 1 or options.pipeline > 1:
        return _on_several_chips(workload, target, options, args)
    if isinstance(workload, Function) and Function not in chip.takes:
        return _as_operations(workload, target, options, args)
    if isinstance(workload, Function) and Graph in chip.takes and not options.as_written and _may_multiply(workload):
        return _with_products(workload, target, options, args)
    if isinstance(workload, Graph) and not _is_one_group(workload, chip):
        from meshloom.pipeline.graphs import map_graph

        return map_graph(workload, (), target, options, args)
    design = chip.map(workload, options, args)
    if isinstance(workload, Gemm) and (step := chip.expansion(workload, options)):
        from meshloom.pipeline.graphs import map_graph

        with suppress(Refused):
            rival = map_graph(workload, [step], target, options, args)
            design = min(design, rival, key=lambda each: objective_cost(each, options))
    return design


def _on_several_chips(workload: Workload, target: AnyTarget, options: Options, args: Mapping[str, Any]) -> Design:
    from meshloom.pipeline.graphs import map_graph
    from meshloom.pipeline.graphs.chips import check_chips

    check_chips(target, options)
    if not isinstance(workload, Gemm | Graph):
        raise Refused("only a product, a network or a language model is split over chips", ["Option(--chips)"])
    return map_graph(workload, (), target, options, args)


def _is_one_group(graph: Graph, chip: families.Family[Any]) -> bool:
    operations = all(isinstance(node, Operation) for node in graph.nodes) and not graph.independent
    return operations and Graph in chip.takes and not chip.declines(graph) and "group" in chip.forms(graph)


def _may_multiply(function: Function) -> bool:
    """A product of matrices is three loops deep. Looking first saves loading the graph's modules."""
    return len(function.arrays) > 1 and _depth(function.body) > 2 and not function.is_hinted


def _depth(body: walk.Body) -> int:
    return max((1 + _depth(loop.body) for loop in body if isinstance(loop, For)), default=0)


def _as_operations(function: Function, target: AnyTarget, options: Options, args: Mapping[str, Any]) -> Design:
    """For a chip that runs no loops of its own."""
    from meshloom.pipeline.graphs import map_graph
    from meshloom.transform.raising import raise_function

    formats = [target.usual_precision, *(array.precision for array in function.arrays if array.is_pinned)]
    widest = max(formats, key=lambda precision: precision.bits)
    source, steps, declined = raise_function(function, options.ordered_floats, widest, MAX_UNROLLED)
    for span, reason in declined:
        message = f"{span}: {target.name} runs only operations on whole arrays, and here {reason}"
        raise Refused(message, ["Workload(Loop)"]).at(span)
    return map_graph(source, steps, target, options, args)


def _with_products(function: Function, target: AnyTarget, options: Options, args: Mapping[str, Any]) -> Design:
    """The function's products on the chip's multipliers, unless its loops as they stand cost less."""
    from meshloom.transform.raising import raise_function

    chip, raised = families.family(target), raise_function(function, options.ordered_floats)
    kept = (node.callee for node in raised.graph.calls)
    if any(_depth(callee.body) > 3 for callee in kept if isinstance(callee, Function)):
        raised = raise_function(function, options.ordered_floats, loops=MAX_UNROLLED_PRODUCTS)
    declined = [f"raising line {span.line}: {reason}" for span, reason in raised.declined]
    found = []
    if any(node.macs and len(node.iterators) > 2 for node in raised.graph.operations):
        from meshloom.pipeline.graphs import map_graph

        try:
            found.append(map_graph(raised.source, raised.steps, target, options, args))
        except Refused as refusal:
            if options.dataflow:
                raise
            declined.append(f"raising {function.name}: {refusal.message}")
    if not found:
        found.append(chip.map(function, options, args))
    elif len(found[0].order) > 1 and not options.dataflow and _loops_may_win(found[0], raised.graph):
        with suppress(Refused):
            found.append(chip.map(function, options, args))
    if len(found) > 1:
        as_graph, as_loops = (round(objective_cost(design, options)) for design in found)
        if as_loops < as_graph or _misses_a_pin(found[0]):
            unit = "cycles" if options.minimize == "time" else f"cycles' worth of {options.minimize}"
            declined.append(f"raising {function.name}: {as_graph:,} {unit}, against {as_loops:,} as loops")
            del found[0]
    return replace(found[0], declined=(*declined, *found[0].declined))


def _loops_may_win(design: Design, graph: Graph) -> bool:
    """In a loop, a multiply-add takes its operands from two memory units, each a vector a cycle."""
    target, options = design.target, design.options
    if not isinstance(target, Rdu) or options.minimize != "time" or _misses_a_pin(design):
        return True
    return objective_cost(design, options) > 2 * graph.macs / (target.pmus * target.pcu.lanes)


def _misses_a_pin(design: Design) -> bool:
    """A pinned schedule holds for every loop of a function, but in a graph only for its products."""
    options, graph = design.options, design.program
    assert isinstance(graph, Graph)
    return options.pins_loops and any(not node.macs for node in graph.calls)
