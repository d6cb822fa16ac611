"""A design's simulated results beside its source's. `interp.comparison` has the rule."""

import dataclasses
from collections.abc import Mapping
from functools import partial
from math import sqrt
from typing import Any

import numpy as np
from msgspec.structs import replace

from meshloom.design.design import Design
from meshloom.errors import BadInput
from meshloom.interp.arithmetic import Arithmetic
from meshloom.interp.comparison import BEYOND_ROUNDING, LOST_DIGITS, Results, Verdict, compare
from meshloom.interp.function_reference import FunctionReference, results_of
from meshloom.interp.graph_reference import GraphReference, NetworkReference
from meshloom.interp.outcome import Outcome
from meshloom.interp.rounding import FORMATS
from meshloom.ir.collective import Collective
from meshloom.ir.function import Function
from meshloom.ir.gemm import Gemm
from meshloom.ir.gemm_graph import product_graph
from meshloom.ir.graph import Graph
from meshloom.ir.network import Network
from meshloom.ir.precision import Precision
from meshloom.ir.workload import Options
from meshloom.pipeline.families import family
from meshloom.target.families import AnyTarget


def _arithmetic(design: Design) -> Arithmetic:
    return _on_all_chips(family(design.target).arithmetic(design.workload, design.options), design)


def _on_all_chips(one_chip: Arithmetic, design: Design | None) -> Arithmetic:
    """An all-reduce rounds each chip's part, and each sum on its way, to the format that the links carry."""
    errors = [
        2.0 ** -FORMATS[work.carried].bits * sqrt(work.chips)
        for part in (design.parts if design else ())
        if isinstance(work := part.workload, Collective) and work.combiner == "fadd"
    ]
    return dataclasses.replace(one_chip, shared_error=max(errors, default=0.0))


def judge_function(design: Design, args: Mapping[str, Any], found: Outcome, expected: Outcome) -> Verdict:
    """`expected` is the source's outcome on `args`, which are `stored_arguments`."""
    function = design.workload
    assert isinstance(function, Function)
    return compare(results_of(function, found), FunctionReference(function, args, expected, _arithmetic(design)))


def judge_tensors(design: Design, inputs: Mapping[str, Any], found: Results) -> Verdict:
    """Of a product or a graph."""
    workload = design.workload
    if isinstance(workload, Graph):
        return _judge_graph(workload if design.parts else _in_one_program(workload), _arithmetic(design), inputs, found)
    assert isinstance(workload, Gemm)
    try:
        return _judge_graph(product_graph(workload), _arithmetic(design), inputs, found)
    except BadInput as error:
        raise BadInput(f"{error.message}; give a wider --out-dtype", field="out_dtype") from None


def _in_one_program(group: Graph) -> Graph:
    """What a fused group passes from one operation to the next is never stored, so it keeps at least 8 bits. Trials
    that rounded it to bfp4 would excuse a result of zeros."""
    passed = {each.name for each in group.tensors if each.role == "temporary" and each.precision is Precision.Bfp4}
    tensors = (replace(each, precision=Precision.Bfp8) if each.name in passed else each for each in group.tensors)
    return replace(group, tensors=tuple(tensors))


def _judge_graph(graph: Graph, arithmetic: Arithmetic, inputs: Mapping[str, Any], found: Results) -> Verdict:
    reference = GraphReference(graph, inputs, arithmetic)
    return compare(
        {name: np.reshape(values, reference.answer[name].shape) for name, values in found.items()}, reference
    )


def judge_network(
    network: Network, target: AnyTarget, options: Options, inputs: Results, found: Results, design: Design | None
) -> Verdict:
    """The answer comes straight from the user's file, so this also checks how that was read, fused and wired."""
    assert network.reference
    answers, graph = network.reference(inputs), network.graph
    given = {each.name: network.prepared[each.name](inputs) for each in graph.tensors if each.name in network.prepared}
    arithmetic = _on_all_chips(family(target).arithmetic(graph, options), design)
    reference = partial(NetworkReference, graph, given, arithmetic, network.outputs)
    verdict = compare(found, reference(answers))
    doubles = [name for name, values in inputs.items() if values.dtype == np.float64]
    if doubles and not verdict.matches and LOST_DIGITS not in verdict.reason:
        held = {**inputs, **{name: inputs[name].astype(np.float32).astype(float) for name in doubles}}
        if compare(found, reference(network.reference(held))).matches:
            cause = f"They go when fp32 stores the doubles of {', '.join(doubles)}; subtract a common offset first"
            return verdict._replace(reason=f"{verdict.reason.replace(BEYOND_ROUNDING, LOST_DIGITS)}. {cause}")
    if verdict.matches and not verdict.reason:
        for name, values in answers.items():
            if values.dtype.kind == "f" and not np.any(np.isfinite(values) & (values != 0)):
                return verdict._replace(reason=f"{name} has no finite value but zero, so comparing it shows little")
    return verdict
