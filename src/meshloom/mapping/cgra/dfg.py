"""A context before scheduling: instructions, and what each must wait for."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from meshloom.design.cgra import CgraCell, Fixed, LoopRange, timing_of
from meshloom.mapping.cgra.problem import Edge, ModuloProblem, Task
from meshloom.mapping.lowering.nest import Nest
from meshloom.mapping.lowering.order import Ordered
from meshloom.target.cgra import Cgra
from meshloom.target.cgra_encoding import unit_of


def in_order(nest: Nest) -> Ordered:
    """Each scope's items, every value before its first use. Indexes are cells like any other, and nothing is fused."""
    return Ordered(nest.body, nest.outputs.values(), forms=None, fuse=False)


class Wire(NamedTuple):
    """The result of `node`, `distance` iterations ago. A carried `variable` is `first` in the first iteration."""

    node: "DfgNode"
    distance: int = 0
    first: Fixed | None = None
    variable: str = ""


CellInput = Fixed | Wire


@dataclass(eq=False)
class DfgNode:
    """An instruction to be. Each cell's operands are still the `inputs` beside it."""

    cells: list[tuple[CgraCell, list[CellInput]]]
    capture: int | None = None
    stops: bool = False
    packed: bool = False
    number: int | None = None

    @property
    def op(self) -> str:
        return self.cells[-1][0].op

    @property
    def units(self) -> frozenset[str]:
        return frozenset(filter(None, (unit_of(cell.op) for cell, _ in self.cells)))

    @property
    def wires(self) -> Iterator[Wire]:
        return (each for _, inputs in self.cells for each in inputs if isinstance(each, Wire))


class Precedence(NamedTuple):
    """`later`, `distance` iterations on, starts at least `delay` cycles after `earlier`, because of `why`."""

    earlier: DfgNode
    later: DfgNode
    distance: int
    delay: int
    why: str = ""


@dataclass(eq=False)
class Dfg:
    """The dataflow graph (DFG) of one context. `loop` is its loop's number, or None for straight-line code."""

    name: str
    counter: LoopRange | None
    loop: int | None = None
    lanes: int = 1
    nodes: list[DfgNode] = field(default_factory=list)
    orders: list[Precedence] = field(default_factory=list)

    def add(self, cell: CgraCell, inputs: list[CellInput], packed: bool = False) -> DfgNode:
        self.nodes.append(DfgNode([(cell, inputs)], packed=packed))
        return self.nodes[-1]

    def problem(self, target: Cgra, tasks: list[Task] | None = None) -> ModuloProblem:
        """A graph brings its own `tasks`. An order over more iterations than can be in flight holds by itself."""
        tasks = tasks or [Task(node.units, *timing_of(node.op, target)) for node in self.nodes]
        number = {node: place for place, node in enumerate(self.nodes)}
        edges = [
            Edge(number[wire.node], number[node], wire.distance, tasks[number[wire.node]].latency)
            for node in self.nodes
            for wire in node.wires
        ]
        edges += [
            Edge(number[order.earlier], number[order.later], order.distance, order.delay, routed=False)
            for order in self.orders
            if order.distance < target.stages
        ]
        return ModuloProblem(tuple(tasks), tuple(dict.fromkeys(edges)))
