"""A network: a graph, and how a user's inputs and outputs stand to its tensors."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from meshloom.ir.formats import Array
from meshloom.ir.graph import Graph
from meshloom.ir.precision import Precision

MAX_LAYERS = 20_000

NamedArrays = Mapping[str, Array]
FileEvaluator = Callable[[NamedArrays], dict[str, Array]]


@dataclass(frozen=True)
class NetworkInput:
    """A tensor that the user may give. Left out, it is drawn uniformly from `low` to `high`, both included. A
    `double` keeps its digits for the reference."""

    shape: tuple[int, ...]
    integer: bool
    low: float
    high: float
    double: bool = False


@dataclass(frozen=True)
class NetworkOutput:
    tensor: str
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Skipped:
    """`count` nodes of an operator that were left out at the user's wish."""

    operator: str
    count: int


@dataclass(frozen=True)
class Network:
    """`prepared` makes, from the values of `inputs`, each input tensor of the graph. A tensor in fp32 is
    in whichever float format the network runs in.

    `reference` computes the outputs from the same values, straight from the user's file. A layer list has none: its
    layers are independent, and each is checked alone. `precision` is the float format that the file names.
    """

    graph: Graph
    outputs: dict[str, NetworkOutput]
    inputs: dict[str, NetworkInput] = field(default_factory=dict)
    prepared: dict[str, Callable[[NamedArrays], Array]] = field(default_factory=dict)
    reference: FileEvaluator | None = None
    precision: Precision | None = None
    skipped: tuple[Skipped, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        return self.graph.name

    @property
    def macs(self) -> int:
        return self.graph.macs


def output_values(outputs: Mapping[str, NetworkOutput], tensors: NamedArrays) -> dict[str, Array]:
    """Each output by the user's name and in the user's shape, from the values of the graph's tensors."""
    return {name: tensors[output.tensor].reshape(output.shape) for name, output in outputs.items()}
