"""Packing: tensors are stored in another order or side by side, so that calls stream them better or become one.

A temporary is simply written so. The host stores a weight so, once, and nothing is copied at run time.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import accumulate, chain
from math import prod
from typing import NamedTuple

from msgspec.structs import replace

from meshloom.ir.graph import Graph, Operation
from meshloom.ir.layout import Digit, Layout, row_major
from meshloom.ir.packing import PLACE, Place
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.tensor import Tensor
from meshloom.transform.fusion.calls import Callees
from meshloom.transform.iterators import counted_axes, normalised
from meshloom.transform.scaling import scale_of

MAX_DISTANCE = 64
"""The most nodes that a product is moved past to join a sibling."""


class _Member(NamedTuple):
    """A node, and its iterator over the columns that are its own."""

    number: int
    axis: int


class _Merged(NamedTuple):
    """One `operation` in the place of the nodes with those `numbers`, once their tensors have the `places`."""

    operation: Operation
    numbers: tuple[int, ...]
    places: dict[str, Place]


def rows_first(graph: Graph, burst_bytes: int) -> Rewrite | None:
    """A temporary that a product sums over in runs, as it does the heads of attention's result, is stored a row at a
    time. Streams that share its rows out then each have a stretch of it."""
    callees, places = Callees(graph), dict[str, Place]()
    for product in (each for each in graph.operations if each.is_contraction):
        for layout in (read.layout for read in product.reads):
            tensor = callees.tensors[layout.tensor]
            place = _by_rows(product, layout, tensor, burst_bytes) if tensor.role == "temporary" else None
            if place and _all_follow(callees, {tensor.name: place}):
                places.setdefault(tensor.name, place)
    return _packed(graph, places, [], [f"{len(places)} tensors are stored by rows"]) if places else None


def _by_rows(product: Operation, layout: Layout, tensor: Tensor, burst_bytes: int) -> Place | None:
    moving = [axis for axis, (digit,) in enumerate(layout.axes) if digit.size > 1 and digit.stride]
    order = sorted(moving, key=lambda axis: -layout.axes[axis][0].stride)
    wanted, sizes = sorted(order, key=lambda axis: product.iterators[axis] == "reduce"), product.sizes
    is_dense = tuple(layout.axes[axis][0].stride for axis in order) == row_major([sizes[axis] for axis in order])
    if wanted == order or not is_dense or prod(sizes[axis] for axis in order) != tensor.size:
        return None
    strides = dict(zip(wanted, row_major([sizes[axis] for axis in wanted]), strict=True))
    in_runs = wanted[-1] == order[-1] and sizes[order[-1]] * tensor.precision.bytes >= burst_bytes
    return Place(tensor.name, 0, tuple(Digit(sizes[axis], strides[axis]) for axis in order)) if in_runs else None


def merged_siblings(graph: Graph, pays: Callable[[Graph, Sequence[Graph]], bool]) -> Rewrite | None:
    """Products of one operand, each with its own weights, become one product with all their columns. So does the
    element-wise work that follows them alike. `pays` compares that group with theirs."""
    callees, merges, notes, taken = Callees(graph), list[_Merged](), [], set[int]()
    for family in _families(callees):
        steps = list(_common_steps(callees, family))
        ends = zip(family, steps[-1].numbers, strict=True) if steps else ()
        if len(free := [member for member, end in ends if _is_stored(callees, end)]) < len(family):
            steps = list(_common_steps(callees, free)) if len(free) > 1 else []
        if not steps or not all(_is_stored(callees, end) for end in steps[-1].numbers):
            continue
        places = {name: place for step in steps for name, place in step.places.items()}
        if taken.isdisjoint(numbers := [at for step in steps for at in step.numbers]) and _all_follow(callees, places):
            apart = [[_operation(graph, at) for at in own] for own in zip(*(x.numbers for x in steps), strict=True)]
            tensors = callees.tensors | _new_tensors(callees.tensors, places)
            together = _group(graph, [step.operation for step in steps], tensors)
            if pays(together, [_group(graph, own, tensors) for own in apart]):
                merges, taken = merges + steps, taken.union(numbers)
                notes.append(f"{', '.join(repr(own[0].name) for own in apart)} are one product")
    places = {name: place for step in merges for name, place in step.places.items()}
    return _packed(graph, places, merges, notes) if merges else None


def _operation(graph: Graph, number: int) -> Operation:
    node = graph.nodes[number]
    assert isinstance(node, Operation)
    return node


def _families(callees: Callees) -> Iterator[list[_Member]]:
    """Neighbouring products of a weight and the same view of one tensor, which nothing writes in between."""
    graph, found = callees.graph, defaultdict[object, list[list[_Member]]](list)
    versions = defaultdict[str, int](int)
    for number, node in enumerate(graph.nodes):
        if isinstance(node, Operation) and node.is_contraction:
            for shared, own in (node.reads, node.reads[::-1]):
                axes = [at for at, (digit,) in enumerate(shared.layout.axes) if digit.size > 1 and not digit.stride]
                if (
                    len(axes) == 1
                    and node.iterators[axes[0]] == "parallel"
                    and callees.tensors[own.layout.tensor].weight
                ):
                    runs = found[_resized(shared.layout, axes[0], 1), versions[shared.layout.tensor]]
                    if not runs or number - runs[-1][0].number > MAX_DISTANCE:
                        runs.append([])
                    runs[-1].append(_Member(number, axes[0]))
        for name in node.destinations:
            versions[name] += 1
    return (run for runs in found.values() for run in runs if len(run) > 1)


def _common_steps(callees: Callees, members: list[_Member]) -> Iterator[_Merged]:
    """The products as one, and then each element-wise operation that follows all of them."""
    made: set[str] = set()
    while step := _merged(callees, members, made):
        yield step
        made = {_operation(callees.graph, at).result.tensor for at in step.numbers}
        members = [after for each in members if (after := _follower(callees, each))]
        if len(members) < len(step.numbers):
            return


def _follower(callees: Callees, member: _Member) -> _Member | None:
    """The only reader of a node's result, if it is element-wise and takes each element once."""
    operation = _operation(callees.graph, member.number)
    readers = [callees.graph.nodes[at] for at in callees.users[operation.result.tensor] - {member.number}]
    if len(readers) != 1 or not _is_epilogue(reader := readers[0], operation) or not isinstance(reader, Operation):
        return None
    layout = next(read.layout for read in reader.reads if read.layout.tensor == operation.result.tensor)
    columns, (number,) = operation.result.axes[member.axis], callees.users[layout.tensor] - {member.number}
    return _Member(number, layout.axes.index(columns)) if columns in layout.axes else None


def _is_epilogue(reader: object, maker: Operation) -> bool:
    return isinstance(reader, Operation) and not reader.combiner and reader.result_size == maker.result_size


def _is_stored(callees: Callees, number: int) -> bool:
    """Whether a node's result would be stored in any case, so that no work after it loses its place in an epilogue.
    A scale may follow the product that it feeds."""
    operation, nodes = _operation(callees.graph, number), callees.graph.nodes
    readers = [at for at in callees.users[operation.result.tensor] if at != number]
    if len(readers) == 1 and isinstance(scale := nodes[readers[0]], Operation) and scale_of(scale):
        return [bool(nodes[at].macs) for at in callees.users[scale.result.tensor] - {*readers}] == [True]
    return not all(_is_epilogue(nodes[at], operation) for at in readers)


def _merged(callees: Callees, members: Sequence[_Member], made: set[str]) -> _Merged | None:
    """None unless the nodes differ only in their columns, and in tensors that they have to themselves: weights, their
    results, and those that their predecessors have `made`. It is the first node, over all the columns."""
    operations, axis = [_operation(callees.graph, each.number) for each in members], members[0].axis
    first = operations[0]
    if any(each.axis != axis for each in members) or axis in counted_axes(first):
        return None
    *starts, width = accumulate((each.sizes[axis] for each in operations), initial=0)
    names = [f"{each.tensor} and its siblings" for each in first.layouts]
    places, forms = dict[str, Place](), []
    for (number, _), operation, start in zip(members, operations, starts, strict=True):
        if len(operation.reads) != len(first.reads) or any(read.lookup for read in operation.reads):
            return None
        layouts = []
        for name, layout in zip(names, operation.layouts, strict=True):
            tensor, (columns,) = callees.tensors[layout.tensor], layout.axes[axis]
            is_new = layout is operation.result and tensor.role == "temporary" and operation.result_size == tensor.size
            is_own = is_new or tensor.name in made or (tensor.weight and callees.users[tensor.name] == {number})
            if is_own and (place := _beside(tensor, columns, name, start, width)) and (now := _moved(layout, place)):
                places[tensor.name] = place
                layout = replace(now, tensor=f"{name}: {tensor.precision}", offset=now.offset - place.offset)
            elif columns.stride or columns.step or (made and not tensor.weight):
                return None
            layouts.append(_resized(layout, axis, width))
        reads = tuple(replace(read, layout=layout) for read, layout in zip(operation.reads, layouts[1:], strict=True))
        forms.append(replace(operation, name=f"{first.name} and its siblings", reads=reads, result=layouts[0]))
    if any(each != forms[0] for each in forms) or first.result.tensor not in places:
        return None
    pairs = zip(forms[0].layouts, first.layouts, strict=True)
    renamed = {new.tensor: places[old.tensor].tensor for new, old in pairs if old.tensor in places}
    return _Merged(forms[0].on_tensors(renamed), tuple(each.number for each in members), places)


def _beside(tensor: Tensor, columns: Digit, name: str, start: int, width: int) -> Place | None:
    """The place in `name`, which is `width` columns wide, of a tensor whose own `columns` begin at `start`."""
    if columns.stride <= 0 or tensor.size % (run := columns.size * columns.stride):
        return None
    rows = (Digit(tensor.size // run, width * columns.stride),) * (tensor.size > run)
    return Place(name, start * columns.stride, (*rows, Digit(run, 1)))


def _resized(layout: Layout, axis: int, size: int) -> Layout:
    return replace(
        layout, axes=(*layout.axes[:axis], (replace(layout.axes[axis][0], size=size),), *layout.axes[axis + 1 :])
    )


def _moved(layout: Layout, place: Place) -> Layout | None:
    """None unless each iterator stays within one digit of the place."""
    if len(place.digits) == 1:
        return replace(layout, tensor=place.tensor, offset=layout.offset + place.offset)
    units = row_major([digit.size for digit in place.digits])
    reached = [layout.offset // unit % digit.size for unit, digit in zip(units, place.digits, strict=True)]
    offset, axes = place.offset + sum(at * x.stride for at, x in zip(reached, place.digits, strict=True)), []
    for (digit,) in layout.axes:
        stride = digit.stride * (digit.size > 1)
        at = next((at for at, unit in enumerate(units) if unit <= stride), -1)
        reached[at] += stride // units[at] * (digit.size - 1)
        if layout.borders or stride < 0 or stride % units[at] or reached[at] >= place.digits[at].size:
            return None
        axes.append((Digit(digit.size, stride // units[at] * place.digits[at].stride),))
    return Layout(place.tensor, tuple(axes), offset)


def _all_follow(callees: Callees, places: Mapping[str, Place]) -> bool:
    """Whether every node that uses those tensors can find them at their places, and each has one writer at most."""
    for name, place in places.items():
        users = [callees.graph.nodes[at] for at in callees.users[name]]
        if sum(name in each.destinations for each in users) > 1:
            return False
        for node in users:
            if not isinstance(node, Operation) or any(x.lookup and x.layout.tensor == name for x in node.reads):
                return False
            if not all(_moved(layout, place) for layout in node.layouts if layout.tensor == name):
                return False
    return True


def _new_tensors(tensors: Mapping[str, Tensor], places: Mapping[str, Place]) -> dict[str, Tensor]:
    sizes = defaultdict[str, int](int)
    for name, place in places.items():
        sizes[place.tensor] += tensors[name].size
    return {x.tensor: replace(tensors[name], name=x.tensor, shape=(sizes[x.tensor],)) for name, x in places.items()}


def _group(graph: Graph, operations: Sequence[Operation], tensors: Mapping[str, Tensor]) -> Graph:
    """The callee that fusion would make of a product and its epilogue."""
    names = dict.fromkeys(layout.tensor for each in operations for layout in each.layouts)
    alone = replace(graph, tensors=tuple(tensors[name] for name in names), nodes=tuple(operations))
    callee = Callees(alone).call(tuple(range(len(operations))), [normalised(each, False) for each in operations]).callee
    assert isinstance(callee, Graph)
    return callee


def _packed(graph: Graph, places: Mapping[str, Place], merges: Sequence[_Merged], notes: Sequence[str]) -> Rewrite:
    """The witness has each tensor's place, the source's nodes in their new `order`, and the `counts` of those that
    each new node stands for."""

    def stored(layout: Layout) -> Layout:
        return (layout.tensor in places and _moved(layout, places[layout.tensor])) or layout

    merged, first = defaultdict[int, list[_Merged]](list), 0
    for step in merges:  # an epilogue follows its product at once
        first = min(step.numbers) if step.operation.is_contraction else first
        merged[first].append(step)
    gone, nodes, sources = {at for step in merges for at in step.numbers}, [], list[tuple[int, ...]]()
    for number, node in enumerate(graph.nodes):
        if number not in gone:
            moves = isinstance(node, Operation) and any(each.tensor in places for each in node.layouts)
            nodes.append(node.with_layouts(stored) if moves and isinstance(node, Operation) else node)
            sources.append((number,))
        nodes += [step.operation.with_layouts(stored) for step in merged[number]]
        sources += [step.numbers for step in merged[number]]
    tensors = {each.name: each for each in graph.tensors if each.name not in places}
    tensors |= _new_tensors(graph.tensors_by_name, places)
    witness = {PLACE + name: place.witness for name, place in places.items()}
    witness |= {"order": tuple(chain(*sources)), "counts": tuple(map(len, sources))}
    return Rewrite(
        "packing", replace(graph, tensors=tuple(tensors.values()), nodes=tuple(nodes)), tuple(notes), witness
    )
