"""A network's inputs: those that the user gives, checked, and seeded values for the others."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from meshloom.errors import BadInput
from meshloom.ir.arguments import argument, check_names
from meshloom.ir.array_shapes import generator_for
from meshloom.ir.formats import Array
from meshloom.ir.network import Network, NetworkInput


def given_inputs(network: Network, given: Mapping[str, Any]) -> dict[str, Any]:
    """A list's operands are only checked by name here: their formats are their own layers' to know."""
    if not network.reference:
        check_names(network.name, given, [each.name for each in network.graph.tensors if each.role == "input"])
        return dict(given)
    check_names(network.name, given, network.inputs)
    return {name: checked_input(name, network.inputs[name], value) for name, value in given.items()}


def seeded_input(name: str, spec: NetworkInput, seed: int) -> Array:
    random = generator_for(name, seed)
    if spec.integer:
        return random.integers(int(spec.low), int(spec.high), spec.shape, endpoint=True)
    return np.asarray(random.random(spec.shape, np.float32) * (spec.high - spec.low) + spec.low, np.float32)


def checked_input(name: str, spec: NetworkInput, given: Any) -> Array:
    values = np.asarray(argument(name, given))
    if values.shape != spec.shape:
        raise BadInput(f"argument '{name}' must have the shape {spec.shape}, not {values.shape}", field=name)
    with np.errstate(all="ignore"):
        stored = values.astype(np.int32 if spec.integer else np.float32)
    if not np.array_equal(*((stored, values) if spec.integer else map(np.isfinite, (stored, values)))):
        raise BadInput(f"argument '{name}' holds a value that does not fit {stored.dtype}", field=name)
    return values if spec.integer or spec.double else stored
