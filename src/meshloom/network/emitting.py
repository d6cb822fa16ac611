"""A network as one program for a Tensix chip, which takes the model's inputs and has its weights beside it."""

from collections.abc import Iterator, Mapping
from math import prod
from typing import Any

import numpy as np

from meshloom.design.design import Design
from meshloom.emit import metalium
from meshloom.errors import Refused, exhausted
from meshloom.ir.formats import Array
from meshloom.ir.network import Network
from meshloom.network.inputs import given_inputs, seeded_input

MAX_WEIGHT_BYTES = 2**32
MAX_CACHE_ELEMENTS = 2**24
"""fp32 counts exactly this far, which is how the places of an input in its cache are found."""


class _Asked(Mapping[str, Array]):
    """A network's inputs, as given or seeded, which notes the `names` that are asked for."""

    def __init__(self, network: Network, given: Mapping[str, Array], seed: int) -> None:
        self.specs, self.given, self.seed, self.names = network.inputs, given, seed, dict[str, None]()

    def __getitem__(self, name: str) -> Array:
        self.names[name] = None
        return self.given[name] if name in self.given else seeded_input(name, self.specs[name], self.seed)

    def __iter__(self) -> Iterator[str]:
        return iter(self.specs)

    def __len__(self) -> int:
        return len(self.specs)


def network_code(network: Network, design: Design, args: Mapping[str, Any], seed: int) -> dict[str, str | bytes]:
    """Each file's contents, by its path. A weight that the model's file lacks is as `args` give it, or seeded."""
    if design.target.family != "tensix" or design.options.chips > 1:
        raise Refused("a whole network is emitted only for one Tenstorrent chip", ["Emit(network)"])
    if not network.reference:
        return {**metalium.files(design)}
    if (size := sum(4 * each.size for each in design.tensors if each.weight)) > MAX_WEIGHT_BYTES:
        raise exhausted("weights.npz", "bytes of weights", size, MAX_WEIGHT_BYTES)
    given, interface = given_inputs(network, args), metalium.Interface({}, network.outputs, {}, {}, [])
    for tensor in (each for each in design.tensors if each.comes_in):
        asked = _Asked(network, given, seed)
        values = np.asarray(network.prepared[tensor.name](asked))
        if tensor.weight or len(asked.names) != 1:
            interface.weights[tensor.name] = values.astype(np.float32 if tensor.precision.is_float else np.int32)
            interface.fixed.extend(name for name in asked.names if name not in interface.fixed)
            continue
        (name,) = asked.names
        shape = network.inputs[name].shape
        interface.inputs[name] = shape, (*interface.inputs.get(name, (shape, ()))[1], tensor.name)
        if tensor.role == "inout":
            interface.places[tensor.name] = _places(network, tensor.name, name, seed)
    interface.fixed[:] = [name for name in interface.fixed if name not in interface.inputs]
    return {**metalium.files(design, interface=interface), **metalium.weights_file(interface)}


def _places(network: Network, cache: str, name: str, seed: int) -> Array:
    """For each element of a cache, the number of the input's element that it starts as, from 1; or 0."""
    shape = network.inputs[name].shape
    if prod(shape) > MAX_CACHE_ELEMENTS:
        raise exhausted(f"the cache {name}", "elements", prod(shape), MAX_CACHE_ELEMENTS)
    if network.inputs[name].integer:
        raise Refused(f"the cache {name} holds integers, and only one of floats is emitted", ["Emit(network)"])
    numbers = np.arange(1, prod(shape) + 1, dtype=np.float32).reshape(shape)
    return np.asarray(network.prepared[cache](_Asked(network, {name: numbers}, seed)), np.int32)
