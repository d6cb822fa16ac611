"""Packing: each element of some tensors gets another address of its own, in every operation alike. Operations that
then differ only in their stretch of one parallel iterator run as one."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from itertools import islice
from math import prod

from msgspec.structs import replace

from meshloom.ir import walk
from meshloom.ir.graph import Graph, Operation, index
from meshloom.ir.layout import Digit, Layout
from meshloom.ir.packing import Place, places_of
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.tensor import Tensor
from meshloom.ir.workload import Options, Workload
from meshloom.verify.findings import Findings, Refuted, expect, require
from meshloom.verify.operations import check_form, tensors_of
from meshloom.verify.rewrites.fusion import versions
from meshloom.verify.steps import graphs, identical
from meshloom.verify.strides import is_one_to_one

HOST_PACKS = "the host stores weights side by side, at the places that the packing step lists"


def check(before: Workload, step: Rewrite, options: Options, findings: Findings) -> None:
    source, result = graphs(before, step.result)
    places, theirs, ours = places_of(step), tensors_of(source), tensors_of(result)
    require(_bare(source) == _bare(result), "packing changes a scalar")
    _check_places(places, theirs, ours)
    order, counts = ([int(each) for each in step.witness[key]] for key in ("order", "counts"))
    everything = list(range(len(source.nodes)))
    require(sorted(order) == everything and sum(counts) == len(order), "packing drops or repeats an operation")
    require(versions(source, order) == versions(source, everything), "packing reorders a read and a write")
    pending = (source.nodes[number] for number in order)
    for node, count in zip(result.nodes, counts, strict=True):
        findings.steps += 1
        olds = list(islice(pending, count))
        if count > 1 or not places.keys().isdisjoint((*olds[0].sources, *olds[0].destinations)):
            what = f"packing changes what '{olds[0].name}' gives"
            check_form(new := expect(node, Operation, what), ours)
            _check_merged([expect(each, Operation, what) for each in olds], new, places, what)
        else:
            require(identical(olds[0], node), f"packing changes '{node.name}'")
    if any(theirs[name].weight for name in places):
        findings.assume(HOST_PACKS)


def _bare(graph: Graph) -> Graph:
    return replace(graph, tensors=(), nodes=())


def _check_places(places: Mapping[str, Place], theirs: Mapping[str, Tensor], ours: Mapping[str, Tensor]) -> None:
    """The tensors that share a new one are all alike, and fill it without meeting."""
    shared = defaultdict[str, list[Place]](list)
    for name, place in places.items():
        old, new = theirs[name], ours[place.tensor]
        alike = replace(old, name="", shape=()) == replace(new, name="", shape=())
        movable = old.role == "temporary" or (old.weight and old.role == "input" and place.tensor not in theirs)
        whole = min(digit.size for digit in place.digits) > 0 and prod(x.size for x in place.digits) == old.size
        require(alike and movable and whole, f"'{name}' cannot be stored in '{place.tensor}'")
        shared[place.tensor].append(place)
    staying = {name: each for name, each in theirs.items() if name not in places}
    same = staying == {name: each for name, each in ours.items() if name not in shared}
    require(same and staying.keys().isdisjoint(shared), "packing changes a tensor that has no place")
    for name, own in shared.items():
        # They lie side by side in their last digit, and agree in all the others.
        end, outer = 0, own[0].digits[:-1]
        for _, offset, digits in sorted(own, key=lambda place: place.offset):
            require((offset, digits[:-1], digits[-1].stride) == (end, outer, 1), f"the parts of '{name}' do not abut")
            end += digits[-1].size
        steps = [(end, 1), *((digit.size, digit.stride) for digit in outer)]
        filled = 1 + sum((size - 1) * stride for size, stride in steps) == prod(x for x, _ in steps) == ours[name].size
        rising = all(stride > 0 for _, stride in steps)
        require(filled and rising and is_one_to_one(steps), f"two elements have one address in '{name}'")


def _check_merged(olds: Sequence[Operation], new: Operation, places: Mapping[str, Place], what: str) -> None:
    """Each old operation, on the new addresses, is the next stretch of the new one."""
    longer = [axis for axis, (a, b) in enumerate(zip(olds[0].sizes, new.sizes, strict=True)) if a != b]
    axis, start = longer[0] if longer else -1, 0
    if len(olds) > 1:
        counted = index(axis).name in walk.reads(*(step.value for step in new.body))
        require(longer and new.iterators[axis] == "parallel" and not counted, what)
        require({each.result.tensor for each in olds}.isdisjoint(name for x in olds for name in x.sources), what)
    for old in olds:
        require(not any(read.lookup and read.layout.tensor in places for read in old.reads), what)
        size = old.sizes[axis] if old.sizes else 1
        moved = old.with_layouts(lambda each: _placed(each, places.get(each.tensor), what))
        part = new.with_layouts(partial(_part, axis, start, size))
        require(identical(moved.with_layouts(_plain), replace(part, name=old.name).with_layouts(_plain)), what)
        start += size
    require(start == (new.sizes[axis] if new.sizes else 1), what)


def _part(axis: int, start: int, size: int, layout: Layout) -> Layout:
    if not layout.axes:
        return layout
    digits = [digit for (digit,) in layout.axes]
    if start and digits[axis].step:
        raise Refuted("packing merges operations along their padding")
    digits[axis] = replace(digits[axis], size=size)
    return replace(layout, axes=tuple((each,) for each in digits), offset=layout.offset + start * digits[axis].stride)


def _plain(layout: Layout) -> Layout:
    """An iterator with one value moves nothing."""
    return replace(layout, axes=tuple((replace(x, stride=0) if x.size == 1 else x,) for (x,) in layout.axes))


def _placed(layout: Layout, place: Place | None, what: str) -> Layout:
    """The new address is linear in the digits of the old one. So it is affine in the iterators if adding their
    strides to the offset never carries from one digit to the next."""
    if not place:
        return layout
    if len(place.digits) == 1:
        return replace(layout, tensor=place.tensor, offset=layout.offset + place.offset)

    def digits(address: int) -> list[int]:
        found = []
        for digit in reversed(place.digits):
            address, value = divmod(address, digit.size)
            found.append(value)
        require(not address and not layout.borders, what)
        return found[::-1]

    def new(address: int) -> int:
        return sum(value * digit.stride for value, digit in zip(digits(address), place.digits, strict=True))

    walks = [(digit.size, digit.stride * (digit.size > 1)) for (digit,) in layout.axes]
    highest = digits(layout.offset)
    for size, stride in walks:
        highest = [high + (size - 1) * value for high, value in zip(highest, digits(stride), strict=True)]
    require(all(high < digit.size for high, digit in zip(highest, place.digits, strict=True)), what)
    axes = tuple((Digit(size, new(stride)),) for size, stride in walks)
    return Layout(place.tensor, axes, place.offset + new(layout.offset))
