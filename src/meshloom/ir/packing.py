"""Tensors that a packing step stores in another order, or as part of a larger one."""

from collections.abc import Callable, Iterable
from math import prod
from typing import NamedTuple

import numpy as np

from meshloom.ir.addresses import addresses
from meshloom.ir.formats import Array
from meshloom.ir.layout import Digit, Layout
from meshloom.ir.rewrites import Rewrite

PLACE = "place of "
"""In the step's witness, before the name of each tensor that moves."""


class Place(NamedTuple):
    """An element's old address, written in `digits`, gives its address in `tensor`, from `offset` on."""

    tensor: str
    offset: int
    digits: tuple[Digit, ...]

    @property
    def witness(self) -> tuple[int | str, ...]:
        return self.tensor, self.offset, *(number for each in self.digits for number in (each.size, each.stride))


def places_of(step: Rewrite) -> dict[str, Place]:
    return {
        key.removeprefix(PLACE): Place(
            str(name), int(offset), tuple(Digit(int(n), int(by)) for n, by in zip(rest[::2], rest[1::2], strict=True))
        )
        for key, found in step.witness.items()
        if key.startswith(PLACE)
        for name, offset, *rest in [found]
    }


def packed_input(name: str, rewrites: Iterable[Rewrite], given: Callable[[str], Array]) -> Array:
    """What the host stores in an input of the rewritten graph, from the source's inputs."""
    for step in (each for each in rewrites if each.kind == "packing"):
        if parts := {old: place for old, place in places_of(step).items() if place.tensor == name}:
            sizes = {old: prod(digit.size for digit in place.digits) for old, place in parts.items()}
            values = {old: given(old).ravel() for old in parts}
            whole = np.zeros(sum(sizes.values()), np.result_type(*values.values()))
            for old, (_, offset, digits) in parts.items():
                whole[addresses(Layout(name, (digits,), offset), [range(sizes[old])])[0]] = values[old]
            return whole
    return given(name)
