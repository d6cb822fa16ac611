"""One node of the graph, with its inputs read and its outputs' shapes inferred."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeGuard

from meshloom.errors import BadInput
from meshloom.frontend.graph_builder import GraphBuilder, GraphValue, Host
from meshloom.ir.formats import Array
from meshloom.ir.network import NetworkInput


class Quantised(NamedTuple):
    """A float tensor as (codes - zero) * scale. The last two have the codes' rank, or none."""

    codes: GraphValue
    scale: GraphValue
    zero: GraphValue


class Typed(NamedTuple):
    """A value and its ONNX element type. What DequantizeLinear made also says what from, for a product to read."""

    value: GraphValue
    element: int
    quantised: Quantised | None = None


@dataclass
class ModelState:
    """What the nodes of a model share.

    `seeds` are the network's inputs, whose ranges an operator narrows to what makes sense for it. `signed` gives, for
    a tensor of unsigned codes, the one that holds them shifted. `masks` holds what is known of each constant mask.
    `notes` are for the user, each once.
    """

    seeds: dict[str, NetworkInput] = field(default_factory=dict)
    signed: dict[str, str] = field(default_factory=dict)
    masks: dict[tuple[Host, bool], Any] = field(default_factory=dict)
    notes: dict[str, None] = field(default_factory=dict)


@dataclass(frozen=True)
class NodeCall:
    """`typed` has None for an input that is left out, and `shapes` for an output. `element` is the first output's."""

    op: str
    opset: int
    typed: Sequence[Typed | None]
    attributes: dict[str, Any]
    shapes: Sequence[tuple[int, ...] | None]
    element: int
    model: ModelState

    @property
    def inputs(self) -> list[GraphValue]:
        return [typed.value for typed in self.typed if typed]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shapes[0] or ()

    def optional(self, index: int) -> GraphValue | None:
        typed = self.typed[index] if index < len(self.typed) else None
        return typed.value if typed else None

    def required(self, index: int) -> Typed:
        if index >= len(self.typed) or not (typed := self.typed[index]):
            raise BadInput(f"its input {index + 1} is missing")
        return typed

    def wants(self, output: int) -> bool:
        return output < len(self.shapes) and self.shapes[output] is not None

    def constant(self, index: int, name: str) -> Array | None:
        """An input whose values must be known now."""
        value = self.optional(index)
        if value is None:
            return None
        if not is_known(value):
            raise BadInput(f"its {name} must be a constant, with its values in the file")
        return value.value({})

    def integers(self, index: int, name: str) -> list[int] | None:
        """What was an attribute in early operator sets, and is an input in later ones."""
        values = self.constant(index, name)
        return self.attributes.get(name) if values is None else [int(value) for value in values.reshape(-1)]

    def scalar(self, index: int, name: str) -> float:
        """Likewise for one number, which is 0 if it is left out."""
        values = self.constant(index, name)
        if values is not None and values.size != 1:
            raise BadInput(f"its {name} must be one number")
        return float(self.attributes.get(name, 0) if values is None else values.item())

    def axis(self, default: int, rank: int | None = None) -> int:
        rank = len(self.inputs[0].shape) if rank is None else rank
        return checked_axis(int(self.attributes.get("axis", default)), rank)

    def seed_within(self, value: GraphValue, builder: GraphBuilder, low: float, high: float) -> None:
        host = value if isinstance(value, Host) else builder.hosts.get(value.tensor)
        if host and (seed := self.model.seeds.get(host.origin)) and seed.integer == isinstance(high, int):
            self.model.seeds[host.origin] = replace(seed, low=low, high=high)


Operator = Callable[[GraphBuilder, NodeCall], GraphValue | list[GraphValue | None]]


class Unsupported(BadInput):
    """A valid use of an operator that the reader lacks."""

    def __init__(self, what: str) -> None:
        super().__init__(f"{what} is not supported")


def checked_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise BadInput(f"the axis {axis} is outside its input's {rank} axes")
    return axis % rank


def is_known(value: GraphValue) -> TypeGuard[Host]:
    """Whether it is a constant whose values are in the file."""
    return isinstance(value, Host) and value.known


def known_number(value: GraphValue) -> float | None:
    """The one value that all of a small constant's elements have."""
    if not is_known(value) or len(value.shape) > 4 or max(value.shape, default=1) > 2**18:
        return None
    if sum(size > 1 for size in value.shape) > 1:
        return None
    first, *rest = value.value({}).astype(float).reshape(-1).tolist()
    return float(first) if all(each == first for each in rest) else None
