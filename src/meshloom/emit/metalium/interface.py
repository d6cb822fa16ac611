"""What a user gives an emitted host program, and gets from it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from meshloom.design.design import Design
from meshloom.design.engines import first_core_ops
from meshloom.design.tensix_groups import STORED_EXACT, Gather
from meshloom.ir.formats import Array
from meshloom.ir.function import Function
from meshloom.ir.network import NetworkOutput


class Interface(NamedTuple):
    """`inputs` has each input's shape and the tensors that it fills. `weights` are the values of the other tensors
    that come in, and `fixed` the user's arrays that went into them. A tensor with `places` is filled with the
    input's elements of those numbers, which count from 1."""

    inputs: dict[str, tuple[tuple[int, ...], tuple[str, ...]]]
    outputs: dict[str, NetworkOutput]
    weights: dict[str, Array]
    places: dict[str, Array]
    fixed: list[str]


def own_interface(design: Design) -> Interface:
    """Each tensor under its own name. A function's returned arrays are "result", numbered if there are several."""
    given = (each for each in design.tensors if each.comes_in)
    inputs: dict[str, tuple[tuple[int, ...], tuple[str, ...]]] = {
        each.name: (each.shape, (each.name,)) for each in given
    }
    written = {each.name: NetworkOutput(each.name, each.shape) for each in design.tensors if each.goes_out}
    if not isinstance(function := design.workload, Function):
        return Interface(inputs, written, {}, {}, [])
    arrays = {each.name: each for each in function.arrays}
    outputs = {name: each for name, each in written.items() if name in arrays and arrays[name].role == "parameter"}
    for number, result in enumerate(function.results):
        shape = arrays[result.name].shape if result.name in arrays else ()
        outputs["result" + str(number) * (len(function.results) > 1)] = NetworkOutput(result.name, shape)
    return Interface(inputs, outputs, {}, {}, [])


def described(interface: Interface, design: Design) -> dict[str, Any]:
    tensors, limits, inputs = design.tensors_by_name, dict[str, int](), {}
    for name, limit in _tables(design):
        limits[name] = min(limit, limits.get(name, limit))
    for name, (shape, filled) in interface.inputs.items():
        inputs[name] = entry = dict[str, Any](shape=shape, tensors=filled)
        if whole := [tensors[each] for each in filled if not tensors[each].precision.is_float]:
            most = min(min(2 ** (each.precision.bits - 1) - 1, STORED_EXACT) for each in whole)
            limit = min((limits[each.name] for each in whole if each.name in limits), default=0)
            entry["range"] = (-limit, limit - 1) if limit else (-most, most)
    outputs = {name: {"tensor": each.tensor, "shape": each.shape} for name, each in interface.outputs.items()}
    return {
        "inputs": inputs,
        "outputs": outputs,
        "weights": list(interface.weights),
        "placed": list(interface.places),
        "fixed": interface.fixed,
    }


def _tables(design: Design) -> Iterator[tuple[str, int]]:
    """Each tensor that is used as indexes, and the length of the axis that it indexes."""
    for bound, part in bindings(design):
        for op in first_core_ops(part.phases[0]):
            if isinstance(op, Gather) and op.lookup:
                yield bound[op.lookup.window.tensor], op.lookup.limit


def bindings(design: Design) -> list[tuple[dict[str, str], Design]]:
    """For each program that runs, the design's tensor behind each of its own, and its design."""
    if not design.parts:
        return [({each.name: each.name for each in design.tensors}, design)]
    calls = ((call.bindings, part) for call, part in design.calls)
    return [
        ({own: outer[name] for own, name in bound.items()}, each)
        for outer, part in calls
        for bound, each in bindings(part)
    ]
