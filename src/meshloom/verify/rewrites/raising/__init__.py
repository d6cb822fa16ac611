"""A graph does what the function that it was raised from does.

Both are run on terms, and must leave the same closed form in every array that the caller sees. Statements that were
not raised are a call, whose body must be those very statements.
"""

from meshloom.ir import walk
from meshloom.ir.function import Function
from meshloom.ir.graph import Call, Graph
from meshloom.ir.ops import ORDER_DEPENDENT
from meshloom.ir.precision import Precision
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.workload import Options, Workload
from meshloom.verify.findings import Findings, Refuted, Undecided, require
from meshloom.verify.instances import scalar_uses
from meshloom.verify.operations import check_form, tensors_of
from meshloom.verify.rewrites.raising.array_terms import ArrayTerm, ArrayTerms
from meshloom.verify.rewrites.raising.contents import Contents
from meshloom.verify.rewrites.raising.graph_side import GraphSide
from meshloom.verify.rewrites.raising.loop_side import LoopSide


def check(before: Workload, step: Rewrite, options: Options, findings: Findings) -> None:
    graph = step.result
    if not isinstance(before, Function) or not isinstance(graph, Graph):
        raise Refuted("raising leads from a function to a graph")
    terms = ArrayTerms(options.ordered_floats)
    try:
        _compare(before, graph, terms)
    except RecursionError:
        raise Undecided("a value of the raised function is nested too deeply") from None
    findings.steps += len(terms)
    findings.assume("the front end read the source rightly")
    findings.assume("the source ends without an error")
    sums = {node.combiner for node in graph.operations}
    if sums & ORDER_DEPENDENT and not options.ordered_floats:
        findings.assume("float sums and products may be reordered, and a common factor taken out of a sum")
    for scalar in before.scalars:
        if scalar.name in before.sizes:
            findings.assume(f"'{scalar.name}' is {scalar.value}, which the design's sizes have built in")


def _compare(function: Function, graph: Graph, terms: ArrayTerms) -> None:
    require(set(graph.scalars) <= set(function.scalars), "the graph has a scalar that the function lacks")
    scalars = {
        each.name: terms.literal(each.value) if each.name in function.sizes else terms.make("scalar", data=each.name)
        for each in function.scalars
    }
    source, raised = _first_contents(function, graph, terms)
    loops = LoopSide(function, source, dict(scalars))
    returned = _run_source(function, graph.calls, loops, scalars)
    operations = GraphSide(raised, {each.name: scalars[each.name] for each in graph.scalars}, {*source.states})
    for node in graph.nodes:
        if isinstance(node, Call):
            _run_call(node, raised, graph_side=True)
        else:
            check_form(node, tensors_of(graph))
            operations.run(node)
    seen = [*(array.name for array in function.output_arrays), *function.result_names]
    outputs = {tensor.name for tensor in graph.tensors if tensor.goes_out}
    for name in seen:
        if name in source.states:
            require(name in outputs, f"the graph does not give back '{name}'")
            require(source.states[name] is raised.states[name], f"the graph leaves other values in '{name}'")
        elif name in outputs:
            same = loops.variables.get(name) is raised.written_value(name, terms.linear(0), {})
            require(same, f"the graph returns another value for '{name}'")
        elif returned.get(name, name not in scalars or loops.variables.get(name) is not scalars[name]):
            raise Refuted(f"the graph does not return '{name}'")


def _first_contents(function: Function, graph: Graph, terms: ArrayTerms) -> tuple[Contents, Contents]:
    arrays, tensors = {array.name: array for array in function.arrays}, tensors_of(graph)
    for name, tensor in tensors.items():
        given = name in arrays and arrays[name].role == "parameter"
        require(given == tensor.comes_in, f"tensor '{name}' has the wrong role")
        if array := arrays.get(name):
            require((array.precision, array.shape) == (tensor.precision, tensor.shape), f"'{name}' is not the array")
    least = min((array.precision.bits for array in arrays.values() if array.precision.is_float), default=32)
    for name in tensors.keys() - arrays.keys():
        precision = tensors[name].precision
        narrow = precision.bits < least if precision.is_float else precision not in (Precision.Int32, Precision.Int64)
        require(not narrow, f"the temporary '{name}' is narrower than any of the source's arrays")
    sides = []
    for side in (arrays, tensors):
        floats = {name: each.precision.is_float for name, each in side.items()}
        states = {name: terms.make("zeros", data=is_float) for name, is_float in floats.items()}
        given_names = [name for name in side if name in arrays and arrays[name].role == "parameter"]
        sides.append(Contents(terms, states | {name: terms.make("given", data=name) for name in given_names}, floats))
    return sides[0], sides[1]


def _run_source(function: Function, calls: list[Call], loops: LoopSide, given: dict[str, ArrayTerm]) -> dict[str, bool]:
    """Gives, for each variable that a call assigned last, whether its value is lost with that call."""
    arrays, lost, at = {array.name: array for array in function.arrays}, dict[str, bool](), 0
    while at < len(function.body):
        callee = calls[0].callee if calls else None
        if not (isinstance(callee, Function) and callee.body and callee.body == function.body[at:][: len(callee.body)]):
            loops.run(function.body[at])
            lost = {name: value for name, value in lost.items() if name not in walk.writes([function.body[at]])}
            at += 1
            continue
        call, at = calls.pop(0), at + len(callee.body)
        for name in scalar_uses(callee.body)[0] - arrays.keys():
            fresh = name in given and loops.variables.get(name) is given[name]
            require(fresh and name in (each.name for each in callee.scalars), f"'{call.name}' is not given '{name}'")
        require(set(callee.scalars) <= set(function.scalars), f"'{call.name}' has a scalar that the function lacks")
        require(set(callee.sizes) <= set(function.sizes), f"'{call.name}' has a size that the function lacks")
        for own in callee.arrays:
            array = arrays[own.name]
            require((own.precision, own.shape) == (array.precision, array.shape), f"'{own.name}' is not the array")
            require(own.nonnegative <= array.nonnegative, f"'{own.name}' may hold negative indexes")
        _run_call(call, loops.contents, graph_side=False)
        for name in walk.writes(callee.body) - arrays.keys():
            loops.variables.pop(name, None)
            lost[name] = all(result.name != name for result in callee.results)
    require(not calls, "a call of the graph is no part of the function")
    return lost


def _run_call(call: Call, contents: Contents, graph_side: bool) -> None:
    """In the graph a call's local arrays start as zeros, and only what it writes through is kept."""
    callee, terms = call.callee, contents.terms
    assert isinstance(callee, Function)
    require(all(own == tensor for own, tensor in (*call.reads.items(), *call.writes.items())), "a call renames arrays")
    shared = {array.name for array in callee.arrays if not graph_side or array.role == "parameter"}
    kept = {array.name for array in callee.arrays if array.writes_through and array.name in call.writes}
    require(not graph_side or shared <= call.reads.keys(), f"'{call.name}' is not given its arrays")
    first = tuple(
        contents.states[array.name] if array.name in shared else terms.make("zeros", data=array.precision.is_float)
        for array in callee.arrays
    )
    for name in walk.writes(callee.body) & shared:
        left = terms.make("call", data=(id(call), name, first))
        contents.states[name] = left if not graph_side or name in kept else terms.make("lost")
