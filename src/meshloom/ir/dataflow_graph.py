"""A loop body as a bare graph: operations and dependences, with no values."""

from meshloom.ir.record import Node, Record


class Dependence(Record, frozen=True):
    """`distance` is the number of iterations between the producer and the consumer."""

    producer: int
    consumer: int
    distance: int = 0


class DataflowGraph(Node, frozen=True):
    name: str
    operations: tuple[str, ...]
    edges: tuple[Dependence, ...]
