"""A group of a graph's operations as a call of a small graph."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from meshloom.ir import walk
from meshloom.ir.graph import Call, Graph, Operation

Members = tuple[int, ...]
"""A group, as the numbers of its nodes."""

_LETTERS = {"input": "x", "temporary": "t", "output": "y", "inout": "y"}


class FusedGroup(NamedTuple):
    """`operations` are the members on the group's iterators, or none if it is a call that the graph had already.
    `apart` says why it is not fused with the group that feeds it."""

    members: Members
    operations: Sequence[Operation]
    call: Call
    apart: str = ""


class Callees:
    """Makes calls, with one object for each distinct callee."""

    def __init__(self, graph: Graph) -> None:
        self.graph, self.tensors = graph, graph.tensors_by_name
        self.users, self.first_writer = defaultdict[str, set[int]](set), dict[str, int]()
        for number, node in enumerate(graph.nodes):
            for name in (*node.sources, *node.destinations):
                self.users[name].add(number)
            for name in node.destinations:
                self.first_writer.setdefault(name, number)
        self._made: dict[bytes, Graph] = {}

    def escaping(self, members: Members) -> Iterator[str]:
        """The tensors that the members write and must store."""
        inside = set(members)
        for name in dict.fromkeys(name for number in members for name in self.graph.nodes[number].destinations):
            if self.tensors[name].role != "temporary" or not self.users[name] <= inside:
                yield name

    def call(self, members: Members, operations: Sequence[Operation]) -> Call:
        roles, names, counts = self._roles(members, operations), {}, dict.fromkeys("xty", 0)
        for name, role in roles.items():
            names[name] = f"{_LETTERS[role]}{counts[_LETTERS[role]]}"
            counts[_LETTERS[role]] += 1

        tensors = tuple(
            replace(self.tensors[name], name=names[name], shape=(self.tensors[name].size,), role=role)
            for name, role in roles.items()
        )
        nodes = tuple(replace(each.on_tensors(names), name="") for each in operations)
        used = walk.reads(*(step.value for each in operations for step in each.body)) if self.graph.scalars else ()
        callee = Graph("kernel", tensors, nodes, tuple(each for each in self.graph.scalars if each.name in used))
        reads = {names[name]: name for name, role in roles.items() if role in ("input", "inout")}
        writes = {names[name]: name for name, role in roles.items() if role in ("output", "inout")}
        operators = (operator for _, operator in dict.fromkeys((each.name, each.operator) for each in operations))
        callee = self._made.setdefault(msgspec.msgpack.encode(callee), callee)
        return Call(operations[0].name, callee, reads, writes, tuple(filter(None, operators)))

    def _roles(self, members: Members, operations: Sequence[Operation]) -> dict[str, str]:
        """A stored tensor also comes in if the group reads what was there, or leaves a part of that alone."""
        stored = set(self.escaping(members)) or {operations[-1].result.tensor}
        roles: dict[str, str] = {}
        for operation in operations:
            for name in operation.sources:
                roles.setdefault(name, "input")
            tensor = self.tensors[operation.result.tensor]
            if tensor.name in roles:
                roles[tensor.name] = "inout" if roles[tensor.name] == "input" else roles[tensor.name]
            elif tensor.name in stored:
                filled = tensor.comes_in or self.first_writer[tensor.name] not in members
                roles[tensor.name] = "inout" if filled and operation.result_size < tensor.size else "output"
            else:
                roles[tensor.name] = "temporary"
        return roles


def declined(what: Operation | Call, into: Operation | Call, reason: str) -> str:
    first, second = (
        (node.operator if isinstance(node, Operation) else "") or "a product" * bool(node.macs) or "a loop"
        for node in (what, into)
    )
    return f"{first} into {second}: {reason}"
