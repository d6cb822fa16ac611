"""Operator fusion: a graph's operations in groups, each of which is one call and stores only what others read.

An operation joins the latest group that it depends on, if that group's loops can follow it. A group is a contraction
with its element-wise epilogue; or element-wise work and reductions over the same rows; or the parts of a concatenation.
Its tensors are named by position, so equal layers are equal callees.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from meshloom.ir import walk
from meshloom.ir.graph import Call, Graph, Operation
from meshloom.ir.layout import Layout
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.tensor import Tensor
from meshloom.transform.iterators import normalised, rank
from meshloom.transform.nests import aligned, rows_and_columns, shares_nest

MAX_FUSED = 64
"""Operations in one group."""

Members = tuple[int, ...]
"""A group, as the numbers of its nodes."""


class Fused(NamedTuple):
    """`declined` says which operators could have joined a group and did not, and why."""

    rewrite: Rewrite
    declined: tuple[str, ...]


def fuse(
    graph: Graph, declines: Callable[[Graph], str] = lambda _: "", ordered: bool = False, by_operator: bool = False
) -> Fused:
    """`declines` gives the reason why the target cannot take a group of several operations, or nothing if it can.
    With `ordered`, no sum is reordered. With `by_operator`, a group is one operator and its element-wise epilogue."""
    fuser = _Fuser(graph, declines, ordered, by_operator)
    groups = fuser.groups()
    while any([fuser.trim(group) for group in groups]):  # noqa: C419, since every group must be trimmed
        groups = fuser.groups()
    calls = tuple(map(fuser.call, groups))
    used = {name for call in calls for name in (*call.sources, *call.destinations)}
    tensors = tuple(each for each in graph.tensors if each.name in used or each.role != "temporary")
    witness: dict[str, tuple[int | str, ...]] = {"order": tuple(number for group in groups for number in group)}
    notes = (f"{len(graph.nodes)} operations became {len(calls)} groups",)
    declined = tuple(reason for group in groups if (reason := fuser.declined.get(group[0])))
    return Fused(Rewrite("fusion", replace(graph, tensors=tensors, nodes=calls), notes, witness), declined)


class _Fuser:
    def __init__(self, graph: Graph, declines: Callable[[Graph], str], ordered: bool, by_operator: bool) -> None:
        self.graph, self.declines, self.ordered, self.by_operator = graph, declines, ordered, by_operator
        self.nodes = [normalised(each, ordered) if isinstance(each, Operation) else each for each in graph.nodes]
        self.tensors = {tensor.name: tensor for tensor in graph.tensors}
        self.users, self.first_writer = defaultdict[str, set[int]](set), dict[str, int]()
        for number, node in enumerate(self.nodes):
            for name in (*node.sources, *node.destinations):
                self.users[name].add(number)
            for name in node.destinations:
                self.first_writer.setdefault(name, number)
        self.barred: set[tuple[int, int]] = set()
        """Pairs of a group's first node, and a node that may not join it."""
        self.declined: dict[int, str] = {}
        self._names: dict[int, str] = {}
        self._nests: dict[Members, list[Operation] | None] = {}
        self._calls: dict[Members, Call] = {}
        self._callees: dict[bytes, Graph] = {}
        self._reasons: dict[int, str] = {}

    def groups(self) -> list[Members]:
        """A node that joins a group runs before the later groups, on none of which it depends."""
        groups: list[Members] = []
        written: dict[str, int] = {}
        touched: dict[str, int] = {}
        for number, node in enumerate(self.nodes):
            after = [written.get(name, -1) for name in node.sources] + [
                touched.get(name, -1) for name in node.destinations
            ]
            place = max(after, default=-1)
            if place < 0 or (groups[place][0], number) in self.barred or not self._nest((*groups[place], number)):
                place = len(groups)
                groups.append(())
            groups[place] += (number,)
            written |= dict.fromkeys(node.destinations, place)
            for name in (*node.sources, *node.destinations):
                touched[name] = max(place, touched.get(name, -1))
        return groups

    def trim(self, group: Members) -> bool:
        """Bars the last members of a group until the target takes the others, and says whether it barred any."""
        kept, reason = len(group), ""
        while kept > 1:
            if self._has_one_result(group[:kept]):
                if not (why := self._declined(group[:kept])):
                    break
                reason = reason or why
            kept -= 1
        self.barred.update((group[0], number) for number in group[kept:])
        if reason:
            name = self.nodes[group[0]].name
            self.declined[group[0]] = f"{', '.join(self._operators(group[kept:])) or 'work'} into '{name}': {reason}"
            self._names[group[kept]] = f"{name} (epilogue)"
        return kept < len(group)

    def call(self, group: Members) -> Call:
        if isinstance(first := self.nodes[group[0]], Call):
            return first
        if group not in self._calls:
            self._calls[group] = self._call(group)
        return replace(self._calls[group], name=self._names.get(group[0], first.name))

    def _nest(self, group: Members) -> list[Operation] | None:
        """The members on their common iterators. None if the last cannot join the others."""
        if group not in self._nests:
            last = self.nodes[group[-1]]
            if not isinstance(last, Operation) or len(group) == 1:
                self._nests[group] = [last] if isinstance(last, Operation) else None
            else:
                nest = self._nest(group[:-1])
                self._nests[group] = nest and self._joined(nest, last)
        return self._nests[group]

    def _joined(self, nest: list[Operation], operation: Operation) -> list[Operation] | None:
        first = nest[0]
        if len(nest) >= MAX_FUSED or operation.is_contraction:
            return None
        if all(each.result.tensor == operation.result.tensor not in each.sources for each in (*nest, operation)):
            return [*nest, operation] if operation.name == first.name and not first.is_contraction else None
        if self.by_operator and operation.combiner and operation.name != first.name:
            return None
        if not (joined := aligned(nest, operation, self.ordered)):
            return None
        *others, last = joined
        return joined if self._pays(others, last) and shares_nest(others, last, self.tensors) else None

    def _pays(self, nest: Sequence[Operation], operation: Operation) -> bool:
        """A group has one set of rows and columns, so nothing in it is computed more often than once for each pass.
        Each pass over a row reads its inputs again, which a gather should not."""
        if nest[0].is_contraction:
            return operation.iterators == ("parallel",) * rank(nest[0])
        reductions = [each for each in (*nest, operation) if rank(each) < len(each.iterators)]
        if not reductions:
            return operation.sizes == nest[0].sizes
        if len(reductions) > (operation is reductions[0]) or not any(r.lookup for each in nest for r in each.reads):
            rows, columns = rows_and_columns(reductions[0])
            shapes = {(rows, columns), (rows, 1), (rows * columns, 1)}
            return rows_and_columns(operation) in shapes and prod(nest[0].sizes) == rows * columns
        return False

    def _has_one_result(self, group: Members) -> bool:
        """A contraction's group stores only its last value. Others may store any."""
        nest = self._nest(group)
        assert nest
        last = nest[-1].result.tensor
        return not nest[0].is_contraction or not any(name != last for name in self._escaping(group))

    def _escaping(self, group: Members) -> Iterator[str]:
        for name in dict.fromkeys(name for number in group for name in self.nodes[number].destinations):
            if self.tensors[name].role != "temporary" or not self.users[name] <= set(group):
                yield name

    def _declined(self, group: Members) -> str:
        callee = self.call(group).callee
        assert isinstance(callee, Graph)
        if id(callee) not in self._reasons:
            self._reasons[id(callee)] = self.declines(callee)
        return self._reasons[id(callee)]

    def _operators(self, group: Members) -> tuple[str, ...]:
        nodes = (node for number in group if isinstance(node := self.nodes[number], Operation))
        return tuple(
            operator for _, operator in dict.fromkeys((node.name, node.operator) for node in nodes) if operator
        )

    def _call(self, group: Members) -> Call:
        nest = self._nest(group)
        assert nest
        roles = self._roles(group, nest)
        letters = {"input": "x", "temporary": "t", "output": "y", "inout": "y"}
        names: dict[str, str] = {}
        for name, role in roles.items():
            names[name] = f"{letters[role]}{sum(each[0] == letters[role] for each in names.values())}"

        def renamed(layout: Layout) -> Layout:
            return replace(layout, tensor=names[layout.tensor])

        tensors = tuple(
            replace(self.tensors[name], name=names[name], shape=(self.tensors[name].size,), role=role)
            for name, role in roles.items()
        )
        operations = tuple(
            replace(
                each,
                name="",
                reads=tuple(replace(read, layout=renamed(read.layout)) for read in each.reads),
                result=renamed(each.result),
            )
            for each in nest
        )
        used = walk.reads(*(step.value for each in nest for step in each.body)) if self.graph.scalars else ()
        callee = Graph("kernel", tensors, operations, tuple(each for each in self.graph.scalars if each.name in used))
        reads = {names[name]: name for name, role in roles.items() if role in ("input", "inout")}
        writes = {names[name]: name for name, role in roles.items() if role in ("output", "inout")}
        callee = self._callees.setdefault(msgspec.msgpack.encode(callee), callee)
        return Call(nest[0].name, callee, reads, writes, self._operators(group))

    def _roles(self, group: Members, nest: Sequence[Operation]) -> dict[str, str]:
        """A stored tensor also comes in if the group reads what was there, or leaves a part of that alone."""
        stored = set(self._escaping(group)) or {nest[-1].result.tensor}
        roles: dict[str, str] = {}
        for operation in nest:
            for name in operation.sources:
                roles.setdefault(name, "input")
            tensor: Tensor = self.tensors[operation.result.tensor]
            if tensor.name in roles:
                roles[tensor.name] = "inout" if roles[tensor.name] == "input" else roles[tensor.name]
            elif tensor.name in stored:
                filled = tensor.role in ("input", "inout") or self.first_writer[tensor.name] not in group
                roles[tensor.name] = "inout" if filled and rows_and_columns(operation)[0] < tensor.size else "output"
            else:
                roles[tensor.name] = "temporary"
        return roles
