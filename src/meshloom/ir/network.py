"""A network: layers that run one after another over named tensors.

A tensor is a flat run of elements. Each layer sees it in the shape of its own operand, so a reshape needs no layer,
and two layers that do the same work on different tensors have equal workloads.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, Protocol

from meshloom.ir.formats import Array
from meshloom.ir.function import Function
from meshloom.ir.gemm import Gemm
from meshloom.ir.precision import Precision

MAX_LAYERS = 20_000

Values = Mapping[str, Array]


class Reference(Protocol):
    def __call__(self, inputs: Values, noise: float = 0.0) -> dict[str, Array]:
        """A graph's outputs, with each element of each product made wrong, at random, by up to the share `noise`."""


@dataclass(frozen=True)
class Layer:
    """One design. `reads` and `writes` give the tensor behind each of the workload's operands or arrays.

    `operators` names what was fused into it. `unfused` does the same work as a bare product and a kernel, for a
    target that has no room for the product's epilogue. `weights` is the operand of a product that holds its weights.
    `product` is the layer that a kernel runs in place of.
    """

    name: str
    workload: Gemm | Function
    reads: dict[str, str]
    writes: dict[str, str]
    operators: tuple[str, ...] = ()
    unfused: tuple["Layer", ...] = ()
    weights: Literal["A", "B"] | None = None
    product: "Layer | None" = None

    @property
    def macs(self) -> int:
        """Only a product's multiply-adds count."""
        workload = (self.product or self).workload
        return workload.macs if isinstance(workload, Gemm) else 0


@dataclass(frozen=True)
class Input:
    """A tensor that the user may give. Left out, it is drawn uniformly from `low` to `high`, both included."""

    shape: tuple[int, ...]
    integer: bool
    low: float
    high: float


@dataclass(frozen=True)
class Output:
    tensor: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Skipped:
    """`count` nodes of an operator that were left out at the user's wish."""

    operator: str
    count: int


@dataclass(frozen=True)
class Network:
    """`prepared` makes, from the values of `inputs`, each tensor that is in memory before the first layer runs.

    `reference` computes the outputs from the same values, straight from the user's file. A layer list has none: its
    layers are independent, and each is checked alone. `precision` is the float format that the file names.
    """

    name: str
    layers: tuple[Layer, ...]
    outputs: dict[str, Output]
    inputs: dict[str, Input] = field(default_factory=dict)
    prepared: dict[str, Callable[[Values], Array]] = field(default_factory=dict)
    reference: Reference | None = None
    precision: Precision | None = None
    skipped: tuple[Skipped, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def macs(self) -> int:
        return sum(layer.macs for layer in self.layers)
