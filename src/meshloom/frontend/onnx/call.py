"""One node of the graph, with its inputs read and its outputs' shapes inferred."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from meshloom.errors import BadInput
from meshloom.frontend.graph_builder import GraphBuilder, Host, Value
from meshloom.ir.formats import Array
from meshloom.ir.network import Input


@dataclass(frozen=True)
class NodeCall:
    """`given` has None for an input that is left out. `seeds` are the network's inputs, whose ranges an operator
    narrows to what makes sense for it. `channels_last` says how convolutions store their results."""

    op: str
    opset: int
    given: Sequence[Value | None]
    attributes: dict[str, Any]
    shapes: list[tuple[int, ...]]
    seeds: dict[str, Input]
    channels_last: bool

    @property
    def inputs(self) -> list[Value]:
        return [value for value in self.given if value is not None]

    @property
    def shape(self) -> tuple[int, ...]:
        return self.shapes[0]

    def optional(self, index: int) -> Value | None:
        return self.given[index] if index < len(self.given) else None

    def constant(self, index: int, name: str) -> Array | None:
        """An input whose values must be known now."""
        value = self.optional(index)
        if value is None:
            return None
        if not isinstance(value, Host) or not value.known:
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

    def axis(self, default: int) -> int:
        rank, axis = len(self.inputs[0].shape), int(self.attributes.get("axis", default))
        if not -rank <= axis < rank:
            raise BadInput(f"the axis {axis} is outside its input's {rank} axes")
        return axis % rank

    def seed_within(self, value: Value, builder: GraphBuilder, low: float, high: float) -> None:
        host = value if isinstance(value, Host) else builder.hosts.get(value.tensor)
        if host and (seed := self.seeds.get(host.origin)):
            self.seeds[host.origin] = Input(seed.shape, seed.integer, low, high)


Operator = Callable[[GraphBuilder, NodeCall], Value | Sequence[Value]]


def unsupported(what: str) -> BadInput:
    return BadInput(f"{what} is not supported")
