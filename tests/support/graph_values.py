"""What a graph computes, read straight from its operations with no design."""

import numpy as np

from meshloom.interp.evaluate import evaluate
from meshloom.ir.function import Apply, Const
from meshloom.ir.graph import Operation
from meshloom.ir.ops import OPS


def addresses(layout):
    """Each element's address, and whether it is inside the borders."""
    digits = [digit for (digit,) in layout.axes]
    places = list(zip(np.indices(layout.shape, sparse=True), digits, strict=True))
    address = np.full(layout.shape, layout.offset) + sum(place * digit.stride for place, digit in places)
    real = np.ones(layout.shape, bool)
    for number, border in enumerate(layout.borders):
        along = border.start + sum(place * digit.step for place, digit in places if digit.border == number)
        real &= (along >= 0) & (along < border.limit)
    return address, real


def meaning(op):
    """Where the table has no value, as in the arm of a select that is not taken, it is a NaN."""
    if op in ("fmul", "fadd"):
        return np.frompyfunc(OPS[op].meaning, 2, 1)

    def total(*args):
        try:
            return OPS[op].meaning(*args)
        except (ArithmeticError, ValueError, TypeError):
            return np.nan

    return np.frompyfunc(total, len(OPS[op].takes), 1)


def run_operation(operation, memory):
    values = {f"#{axis}": place.astype(object) for axis, place in enumerate(np.indices(operation.sizes, sparse=True))}
    for read in operation.reads:
        address, real = addresses(read.layout)
        if lookup := read.lookup:
            chosen = np.asarray(values[lookup.index], int)
            assert np.all((-lookup.limit <= chosen) & (chosen < lookup.limit))
            address = address + chosen % lookup.limit * lookup.stride
        assert np.min(address * real) >= 0
        values[read.name] = np.where(real, memory[read.layout.tensor][address * real], read.fill).astype(object)

    def value(expression):
        if isinstance(expression, Apply):
            return meaning(expression.op)(*map(value, expression.args))
        return expression.value if isinstance(expression, Const) else values[expression.name]

    for assign in operation.body:
        last = values[assign.target.name] = value(assign.value)
    last = np.broadcast_to(np.asarray(last, object), operation.sizes)
    for axis, kind in enumerate(operation.iterators):
        if kind != "parallel":
            last = meaning(operation.combiner).accumulate(last, axis)
            last = last if kind == "scan" else np.take(last, [-1], axis)
    memory[operation.result.tensor][addresses(operation.result)[0]] = last


def run_function(call, memory):
    tensors = call.reads | call.writes
    args = {a.name: memory[tensors[a.name]].reshape(a.shape) for a in call.callee.arrays if a.role == "parameter"}
    made = evaluate(call.callee, args).arrays
    memory |= {tensor: np.ravel(made[name]) for name, tensor in call.writes.items()}


def graph_values(network, inputs):
    memory = {}
    for tensor in network.graph.tensors:
        values = network.prepared[tensor.name](inputs) if tensor.role == "input" else np.zeros(tensor.size)
        memory[tensor.name] = values.astype(float if tensor.precision.is_float else int).reshape(tensor.size)
    for node in network.graph.nodes:
        (run_operation if isinstance(node, Operation) else run_function)(node, memory)
    return {name: memory[output.tensor].reshape(output.shape) for name, output in network.outputs.items()}
