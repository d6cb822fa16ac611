"""What a design is run on: the values that the user gives, checked, and seeded values for the others."""

from collections.abc import Mapping
from math import prod, sqrt
from typing import Any

import numpy as np

from meshloom.design.design import Design
from meshloom.errors import BadInput
from meshloom.ir import array_shapes
from meshloom.ir.arguments import argument, bind, check_names, within_fp32
from meshloom.ir.complex_parts import parted
from meshloom.ir.formats import Array, carrier
from meshloom.ir.function import Function
from meshloom.ir.gemm import Gemm
from meshloom.ir.gemm_graph import product_graph
from meshloom.ir.graph import Graph
from meshloom.ir.precision import Precision
from meshloom.ir.tensor import Tensor
from meshloom.ir.workload import Workload
from meshloom.sim.formats import rounded


def given_operands(gemm: Gemm, given: Mapping[str, Any]) -> dict[str, Array]:
    """The user's operands, each in its format."""
    storage = gemm.storage
    check_names(gemm.name, given, [name for name in storage if name != "C"])
    return {name: _checked(name, value, storage[name].shape, gemm.precision(name)) for name, value in given.items()}


def seeded_operands(workload: Gemm | Graph, given: Mapping[str, Array], seed: int) -> dict[str, Array]:
    """Every input: the one that is given, or else a random one."""
    graph = product_graph(workload) if isinstance(workload, Gemm) else workload
    products = [node for node in graph.operations if node.is_contraction]
    depth = max((each.fold_size for each in products), default=1)
    bits = min((each.precision.bits for each in graph.tensors if each.goes_out), default=32)
    missing = (each for each in graph.tensors if each.comes_in and each.name not in given)
    return {**given, **{each.name: _seeded(each, depth, bits, seed) for each in missing}}


def _checked(name: str, value: Any, shape: tuple[int, ...], precision: Precision) -> Array:
    array = np.asarray(argument(name, value))
    if array.shape != shape and (
        array.size != prod(shape) or array.squeeze().shape != tuple(n for n in shape if n > 1)
    ):
        raise BadInput(f"argument '{name}' must have the shape {shape}, not {array.shape}", field=name)
    with np.errstate(all="ignore"):
        stored = rounded(array.reshape(shape), precision)
    finite = np.isfinite(array.reshape(shape))
    if not (
        np.array_equal(np.isfinite(stored), finite)
        if precision.is_float
        else np.array_equal(stored, array.reshape(shape))
    ):
        raise BadInput(f"argument '{name}' holds a value that does not fit {precision}", field=name)
    # The reference starts from doubles as they were given: only a narrower format counts as an argument's own.
    return array.reshape(shape) if precision is Precision.Fp32 and array.dtype == np.float64 else stored


def _seeded(tensor: Tensor, depth: int, bits: int, seed: int) -> Array:
    """Values are small enough that a sum of `depth` products stays well inside a result of so many `bits`."""
    random, precision = array_shapes.generator_for(tensor.name, seed), tensor.precision
    if precision.is_float:
        values = random.random(tensor.shape, np.float32)
        values -= 0.5
        values *= min(2, 20 / depth**0.25)
        return rounded(values, precision)
    largest = int(min(127, max(1, sqrt(2 ** (bits - 1) / 3 / sqrt(depth)))))
    return random.integers(-largest, largest, tensor.shape, carrier(precision), endpoint=True)


def known_values(workload: Workload, args: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that are more than a shape, by the names that a design gives them."""
    return parted(array_shapes.with_values(args), workload.parameter_names if isinstance(workload, Function) else ())


def inputs(design: Design, args: Mapping[str, Any], seeded: bool = True) -> Mapping[str, Any]:
    """The arguments, checked. With `seeded`, a product's missing operands are made up, as are bare shapes."""
    workload = design.workload
    if isinstance(workload, Function):
        return within_fp32(bind(workload, array_shapes.seeded(args, design.options.seed) if seeded else args))
    if isinstance(workload, Gemm):
        given = given_operands(workload, args)
        return seeded_operands(workload, given, design.options.seed) if seeded else given
    tensors = workload.tensors if isinstance(workload, Graph) else ()
    names = [tensor.name for tensor in tensors if tensor.comes_in]
    check_names(workload.name, args, names)
    if seeded and isinstance(workload, Graph) and workload.macs and len(design.parts) < 2:
        return seeded_operands(workload, args, design.options.seed)
    if seeded and design.parts and (missing := [name for name in names if name not in args]):
        advice = "a saved network holds no weights, so simulate the model's own file"
        raise BadInput(f"the design needs the array {missing[0]}: {advice}", field=missing[0])
    return args
