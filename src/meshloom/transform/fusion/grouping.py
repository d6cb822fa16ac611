"""Groups of operations that share a nest of loops.

An operation joins the latest group that it depends on, if that group's loops can follow it. A group is a contraction
with its element-wise epilogue; or element-wise work and reductions over the same rows; or the parts of a concatenation.
A product of one row counts as such a reduction after the decoding of its quantised weights.
"""

from collections.abc import Callable, Container, Mapping, Sequence
from math import prod
from typing import NamedTuple

from msgspec.structs import replace

from meshloom.ir.graph import Call, Graph, Operation
from meshloom.ir.tensor import Tensor
from meshloom.transform.fusion.calls import Callees, FusedGroup, Members, declined
from meshloom.transform.iterators import normalised, rank
from meshloom.transform.nests import aligned, narrows, shares_nest, side_by_side

MAX_FUSED = 64
"""Operations in one group."""

NestOrReason = list[Operation] | str
"""A group's operations on their common iterators, or why the last cannot join the others."""


class Apart(NamedTuple):
    """The nodes whose numbers are `second` are the second pass of a reduction, and stay out of its group. Those that
    write a tensor of `deferred` stay out of a product's."""

    second: Container[int] = ()
    deferred: Container[str] = ()


class Grouping:
    def __init__(
        self,
        graph: Graph,
        callees: Callees,
        declines: Callable[[Graph], str],
        ordered: bool,
        by_operator: bool,
        apart: Apart,
    ) -> None:
        self.second, self.deferred = apart
        self.callees, self.declines, self.ordered, self.by_operator = callees, declines, ordered, by_operator
        self.nodes = [normalised(each, ordered) if isinstance(each, Operation) else each for each in graph.nodes]
        self._barred: dict[tuple[int, int], str] = {}
        """For a group's first node and a node that may not join it, the reason."""
        self._apart: dict[int, str] = {}
        self._names: dict[int, str] = {}
        self._nests: dict[Members, NestOrReason] = {}
        self._calls: dict[Members, Call] = {}
        self._reasons: dict[int, str] = {}

    def groups(self) -> list[FusedGroup]:
        """What is cut off one group starts another, which later operations may then join."""
        groups = self._greedy()
        while sum(map(self._trim, groups)):
            groups = self._greedy()
        found = []
        for group in groups if self.by_operator else self._with_feeders(groups):
            call, nest = self._call(group), self._nest(group)
            call = replace(call, name=self._names.get(group[0], call.name))
            found.append(FusedGroup(group, [] if isinstance(nest, str) else nest, call, self._apart.get(group[0], "")))
        return found

    def _greedy(self) -> list[Members]:
        """A node that joins a group runs before the later groups, on none of which it depends."""
        groups: list[Members] = []
        written: dict[str, int] = {}
        touched: dict[str, int] = {}
        for number, node in enumerate(self.nodes):
            feeding = [written.get(name, -1) for name in node.sources]
            place = max([-1, *feeding, *(touched.get(name, -1) for name in node.destinations)])
            nest = (
                ""
                if place < 0
                else self._barred.get((groups[place][0], number)) or self._nest((*groups[place], number))
            )
            if isinstance(nest, str):
                if nest and place in feeding:
                    self._apart[number] = declined(node, self.nodes[groups[place][0]], nest)
                place = len(groups)
                groups.append(())
            groups[place] += (number,)
            written |= dict.fromkeys(node.destinations, place)
            for name in (*node.sources, *node.destinations):
                touched[name] = max(place, touched.get(name, -1))
        return groups

    def _trim(self, group: Members) -> bool:
        """Bars the last members of a group until the target takes the others, and says whether it barred any."""
        kept, reason = len(group), ""
        while kept > 1:
            if self._has_one_result(group[:kept]):
                if not (why := self._declined(group[:kept])):
                    break
                reason = reason or why
            kept -= 1
        for number in group[kept:]:
            self._barred[group[0], number] = reason or "the product would have two results to store"
        if reason:
            self._names[group[kept]] = f"{self.nodes[group[0]].name} (epilogue)"
        return kept < len(group)

    def _with_feeders(self, groups: list[Members]) -> list[Members]:
        """Element-wise work runs in the kernel that first reads it, as a recurrent cell's gates do in its state's."""
        merged = dict(enumerate(groups))
        places = {number: place for place, group in merged.items() for number in group}
        for place, group in enumerate(groups):
            if any(self.nodes[number].macs for number in group):
                continue
            writers = (self.callees.first_writer.get(name) for number in group for name in self.nodes[number].sources)
            for feeder in sorted({places[each] for each in writers if each is not None}, reverse=True):
                if feeder < place and all(self._can_wait(number, feeder, place, places) for number in merged[feeder]):
                    both = tuple(sorted(merged[feeder] + merged[place]))
                    if not isinstance(self._nest(both), str) and not self._declined(both):
                        self._apart.pop(merged[place][0], None)
                        places |= dict.fromkeys(merged.pop(feeder), place)
                        merged[place] = both
        return list(merged.values())

    def _can_wait(self, number: int, start: int, end: int, places: Mapping[int, int]) -> bool:
        """Whether an element-wise node may move from one group to a later one: no group between them uses its result,
        or writes what it reads."""
        node, users = self.nodes[number], self.callees.users
        return not (isinstance(node, Call) or node.combiner) and not any(
            start < places[other] < end and name in (*node.destinations, *self.nodes[other].destinations)
            for name in (*node.sources, *node.destinations)
            for other in users[name]
        )

    def _call(self, group: Members) -> Call:
        if isinstance(first := self.nodes[group[0]], Call):
            return first
        if group not in self._calls:
            nest = self._nest(group)
            assert isinstance(nest, list)
            self._calls[group] = self.callees.call(group, nest)
        return self._calls[group]

    def _nest(self, group: Members) -> NestOrReason:
        if group not in self._nests:
            last, nest = self.nodes[group[-1]], self._nest(group[:-1]) if len(group) > 1 else []
            if isinstance(last, Call) or isinstance(nest, str):
                self._nests[group] = "a loop that is no regular operation runs alone"
            elif group[-1] in self.second and group[0] not in self.second:
                self._nests[group] = "its rows do not fit the chip, so they are read twice"
            else:
                is_free = group[0] in self.second or self.nodes[group[0]].destinations[0] in self.deferred
                self._nests[group] = self._joined(nest, last, is_free) if nest else [last]
        return self._nests[group]

    def _joined(self, nest: list[Operation], operation: Operation, may_permute: bool) -> NestOrReason:
        first, tensors = nest[0], self.callees.tensors
        if operation.is_contraction and not _decodes(nest, operation, tensors):
            return "a product reads stored operands"
        if first.is_contraction and operation.result.tensor in self.deferred:
            return "the reduction after it has compute units to spare"
        if len(nest) >= MAX_FUSED:
            return f"a group holds {MAX_FUSED} operations"
        if all(each.result.tensor == operation.result.tensor not in each.sources for each in (*nest, operation)):
            return [*nest, operation] if operation.name == first.name and not first.is_contraction else ""
        if self.by_operator and operation.combiner and operation.name != first.name:
            return "--no-fuse"
        if first.is_contraction and operation.combiner:
            return "a product's epilogue is element-wise"
        if any(each.result.tensor in operation.sources and narrows(each, tensors) for each in nest):
            return "a cast is done by storing its result"
        joined = aligned(nest, operation, self.ordered, may_permute) or side_by_side(nest, operation)
        if not joined or not shares_nest(joined[:-1], joined[-1], tensors):
            return "it does not read each value just where that is made"
        return joined if _repeats_nothing(joined[:-1], joined[-1]) else "its loops are not those of the group"

    def _has_one_result(self, group: Members) -> bool:
        """A contraction's group stores only its last value. Others may store any."""
        if not self.nodes[group[0]].macs:
            return True
        return set(self.callees.escaping(group)) <= set(self.nodes[group[-1]].destinations)

    def _declined(self, group: Members) -> str:
        callee = self._call(group).callee
        assert isinstance(callee, Graph)
        if id(callee) not in self._reasons:
            self._reasons[id(callee)] = self.declines(callee)
        return self._reasons[id(callee)]


def _decodes(nest: Sequence[Operation], product: Operation, tensors: Mapping[str, Tensor]) -> bool:
    """Whether the nest only turns a weight of integers into floats, each of which the product uses once."""
    (decoding, *others), weights = nest, [tensors[name] for name in nest[0].sources]
    from_codes = any(each.weight and not each.precision.is_float and each.size == product.macs for each in weights)
    return from_codes and not others and not decoding.combiner and product.combiner == "fadd"


def _repeats_nothing(nest: Sequence[Operation], operation: Operation) -> bool:
    """A group has one set of rows and columns, so nothing in it is computed more often than once for each pass.
    Each pass over a row reads its inputs again, which a gather should not."""
    if nest[0].is_contraction:
        return operation.iterators == ("parallel",) * rank(nest[0])
    reductions = [each for each in (*nest, operation) if rank(each) < len(each.iterators)]
    if not reductions:
        return operation.sizes == nest[0].sizes
    if operation is reductions[0] and any(read.lookup for each in nest for read in each.reads):
        return False
    rows, columns = reductions[0].result_size, reductions[0].fold_size
    shapes = {(rows, columns), (rows, 1), (rows * columns, 1)}
    return (operation.result_size, operation.fold_size) in shapes and prod(nest[0].sizes) == rows * columns
