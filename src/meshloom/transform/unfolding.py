"""A convolution whose windows slide along the rows of its image reads a copy, in which they move whole runs.

With enough channels, the copy has those last. Otherwise it is half an im2col: the taps that go down the image are
written out, and each column of the image is laid along a row.
"""

from math import gcd, prod
from typing import NamedTuple

from msgspec.structs import replace

from meshloom.ir.function import Assign, Var
from meshloom.ir.graph import Call, Graph, Operation, TensorRead
from meshloom.ir.layout import Border, Digit, Layout, dense
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.rounding import ceil_div
from meshloom.ir.tensor import Tensor

MIN_GATHERED = 2**13
"""Fewer elements than this are gathered one by one in about the time that a copy takes to start."""


class CopyAxis(NamedTuple):
    """An iterator of the copy, with its `digit` in the image. Its value is `start`, plus each of the convolution's
    iterators in `weights` times its weight."""

    digit: Digit
    weights: dict[int, int]
    start: int = 0


def unfolding(graph: Graph, aligned: int, pitch: int) -> Rewrite | None:
    """Runs must be multiples of `aligned` elements, and move fastest in rows that are multiples of `pitch`. For each
    copy, the witness has the starts of its iterators, and then the one that each of the convolution's moves."""
    tensors, notes, witness = {each.name: each for each in graph.tensors}, [], dict[str, tuple[int | str, ...]]()
    nodes: list[Operation | Call] = []
    for node in graph.nodes:
        for place, read in enumerate(node.reads) if isinstance(node, Operation) and node.is_contraction else ():
            assert isinstance(node, Operation)
            source = tensors[read.layout.tensor]
            if source.precision.is_float and (axes := _copy_axes(node, place, aligned, pitch)):
                name, shape = f"{source.name} (unfolded {len(tensors)})", tuple(each.digit.size for each in axes)
                tensors[name] = Tensor(name, source.precision, (prod(shape),), "temporary")
                copy, node = _through(node, place, axes, dense(name, shape))
                moved = {axis: n for n, each in enumerate(axes) for axis in each.weights}
                witness[name] = (*(each.start for each in axes), *(moved.get(n, -1) for n in range(len(node.sizes))))
                notes.append(f"'{node.name}' reads an unfolded copy of {source.name}")
                nodes.append(copy)
                break
        nodes.append(node)
    result = replace(graph, tensors=tuple(tensors.values()), nodes=tuple(nodes))
    return Rewrite("unfolding", result, tuple(notes), witness) if notes else None


def _copy_axes(product: Operation, place: int, aligned: int, pitch: int) -> list[CopyAxis]:
    """In the order that they are stored. There are none unless the read is an image that needs a copy."""
    image, filters = product.reads[place].layout, product.reads[1 - place].layout
    digits = {axis: digit for axis, (digit,) in enumerate(image.axes) if digit.size > 1 and digit.stride}
    order = sorted(digits, key=lambda axis: -digits[axis].stride)
    places = [axis for axis in order if product.iterators[axis] == "parallel"]
    taps = [axis for axis in order[::-1] if axis not in places]
    bordered = {axis for axis, (digit,) in enumerate(image.axes) if digit.border >= 0 and digit.size > 1}
    plain = bordered <= digits.keys() and len({digits[axis].border for axis in bordered}) == len(image.borders)
    if not (plain and places and MIN_GATHERED <= prod(digit.size for digit in digits.values()) < prod(product.sizes)):
        return []
    if digits[order[-1]].stride < 0 or any(filters.axes[axis][0].stride for axis in places):
        return []
    across = next(filter(None, (_side(image, places[-1], tap) for tap in taps)), None)
    if not across or not across.digit.stride % aligned:
        return []
    rest = {axis: CopyAxis(digits[axis], {axis: 1}) for axis in order if axis not in across.weights}
    if channels := [axis for axis in rest if axis in taps and axis not in bordered and not digits[axis].size % aligned]:
        inner = rest.pop(channels[0])
        for row, tap in ((row, tap) for row in places for tap in taps):
            if rest.keys() >= {row, tap} and len(rest[row].weights) == 1 and (down := _side(image, row, tap)):
                rest[row] = down
                del rest[tap]
        return [*rest.values(), across, inner]
    longest = max(places[-2::-1], key=lambda axis: digits[axis].size, default=None)
    if longest is None or digits[longest].size < aligned:
        return []
    last = replace(rest.pop(longest).digit, size=ceil_div(digits[longest].size, pitch) * pitch)
    outer, within = ([rest[axis] for axis in each if axis in rest] for each in (places, taps))
    return [*outer, across, *within, CopyAxis(last, {longest: 1})]


def _side(image: Layout, place: int, tap: int) -> CopyAxis | None:
    """The side of the image that both iterators move along, if its windows overlap or are padded."""
    (first,), (second,) = image.axes[place], image.axes[tap]
    if first.border < 0 and second.border < 0:
        unit, reach = gcd(first.stride, second.stride), sum((each.size - 1) * each.stride for each in (first, second))
        side = CopyAxis(Digit(reach // unit + 1, unit), {place: first.stride // unit, tap: second.stride // unit})
        return side if side.digit.size < first.size * second.size else None
    along = {axis for axis, (digit,) in enumerate(image.axes) if digit.border == first.border and digit.size > 1}
    if along != {place, tap} or min(first.step, second.step) < 1:
        return None
    unit, border = first.stride // first.step, image.borders[first.border]
    if (first.stride, second.stride) != (unit * first.step, unit * second.step):
        return None
    return CopyAxis(Digit(border.limit, unit), {place: first.step, tap: second.step}, border.start)


def _through(product: Operation, place: int, axes: list[CopyAxis], stored: Layout) -> tuple[Operation, Operation]:
    """The copy, and the product that reads it. The product keeps the borders of the sides that the copy has whole."""
    read, image = product.reads[place], product.reads[place].layout
    kept, filled = list[Border](), list[Border]()
    digits, sources = [Digit(size, 0) for size in product.sizes], []
    offset, start, moved = 0, image.offset, dict[int, int]()
    for (digit, weights, first), (unit,) in zip(axes, stored.axes, strict=True):
        offset, start = offset + first * unit.stride, start - first * digit.stride
        (own,) = image.axes[next(iter(weights))]
        keeps = len(weights) > 1 and own.border >= 0
        for axis, weight in weights.items():
            digits[axis] = Digit(product.sizes[axis], weight * unit.stride, len(kept) if keeps else -1, weight * keeps)
        kept += [image.borders[own.border]] if keeps else []
        if digit.border >= 0:
            digit = replace(digit, border=moved.setdefault(digit.border, len(filled)))
            filled += [image.borders[own.border]] * (digit.border == len(filled))
        elif len(weights) == 1 and digit.size > own.size:
            digit = replace(digit, border=len(filled), step=1)
            filled.append(Border(0, own.size))
        sources.append((digit,))
    copy = replace(
        product,
        iterators=("parallel",) * len(axes),
        reads=(TensorRead("a", Layout(image.tensor, tuple(sources), start, tuple(filled))),),
        body=(Assign(Var("v", "float"), Var("a", "float"), product.span),),
        result=stored,
        combiner="",
    )
    layout = Layout(stored.tensor, tuple((digit,) for digit in digits), offset, tuple(kept))
    reads = tuple(replace(each, layout=layout) if each is read else each for each in product.reads)
    return copy, replace(product, reads=reads)
