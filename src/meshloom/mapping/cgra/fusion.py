"""Chains one-cycle operations into one instruction, as far as the target's window goes."""

from collections import defaultdict

from meshloom.design.cgra import Fixed
from meshloom.mapping.cgra.dfg import Dfg, DfgNode, Wire
from meshloom.target.cgra import Cgra
from meshloom.target.cgra_encoding import fuses


def fuse(dfg: Dfg, target: Cgra) -> None:
    """An instruction swallows a producer that nothing else reads. It prefers one that a carried value reaches, since
    that shortens a recurrence."""
    readers: dict[DfgNode, set[tuple[DfgNode, int]]] = defaultdict(set)
    for node in dfg.nodes:
        for wire in node.wires:
            readers[wire.node].add((node, wire.distance))
    carried: set[DfgNode] = set()
    for node in list(dfg.nodes):
        if any(wire.distance or wire.node in carried for wire in node.wires):
            carried.add(node)
        producers = [wire.node for wire in node.wires if readers[wire.node] == {(node, 0)}]
        if producers := [producer for producer in producers if _joins(producer, node, target)]:
            producer = max(producers, key=lambda producer: producer in carried)
            cell, inputs = node.cells[0]
            chained = [Fixed("chain") if isinstance(each, Wire) and each.node is producer else each for each in inputs]
            node.cells = [*producer.cells, (cell, chained)]
            dfg.nodes.remove(producer)


def _joins(producer: DfgNode, node: DfgNode, target: Cgra) -> bool:
    """The pair must not be confined to fewer elements than one of them was."""
    if len(producer.cells) >= target.fusion or producer.capture is not None or producer.stops:
        return False
    if not (fuses(producer.op) and fuses(node.op)) or producer.packed != node.packed:
        return False
    confined = (producer.units | node.units) & target.only.keys()
    return confined <= producer.units or confined <= node.units
