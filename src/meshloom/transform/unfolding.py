"""A convolution whose windows slide along the rows of its image reads a copy, in which they move whole runs.

With enough channels, the copy has those last. Otherwise it is half an im2col: the taps that go down the image are
written out. In a large image with contiguous rows they go beside the channels, padded so that each place has a whole
run, and the filters get a copy with zeros to match. In any other, each column of the image is laid along a row.
"""

from collections.abc import Callable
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
MIN_PLACES = 2**12
"""So many results, each written in a transfer of its own, take longer than a copy of the filters."""


class CopyAxis(NamedTuple):
    """An iterator of the copy, with its `digit` in the image. Its value is `start`, plus each of the convolution's
    iterators in `weights` times its weight."""

    digit: Digit
    weights: dict[int, int]
    start: int = 0


CopyPlanner = Callable[[Operation, int], tuple[Operation, list[CopyAxis]] | None]
"""If a product's read of that number is an image that needs a copy: the product, padded where it must be, and the
copy's axes in the order that they are stored."""


def unfolding(graph: Graph, aligned: int, pitch: int) -> Rewrite | None:
    """Runs must be multiples of `aligned` elements, and move fastest in rows that are multiples of `pitch`."""
    return with_copies(graph, lambda product, place: _plan(product, place, aligned, pitch))


def with_copies(graph: Graph, plan: CopyPlanner) -> Rewrite | None:
    """For each copy, the witness has the starts of its iterators, and then the one that each of the convolution's
    moves."""
    tensors, notes, witness = graph.tensors_by_name, [], dict[str, tuple[int | str, ...]]()
    nodes: list[Operation | Call] = []

    def copied(product: Operation, place: int, axes: list[CopyAxis]) -> Operation:
        source, shape = tensors[product.reads[place].layout.tensor], tuple(each.digit.size for each in axes)
        name = f"{source.name} (unfolded {len(tensors)})"
        tensors[name] = Tensor(name, source.precision, (prod(shape),), "temporary")
        copy, product = _through(product, place, axes, dense(name, shape))
        moved = {axis: n for n, each in enumerate(axes) for axis in each.weights}
        witness[name] = (*(each.start for each in axes), *(moved.get(n, -1) for n in range(len(product.sizes))))
        notes.append(f"'{product.name}' reads an unfolded copy of {source.name}")
        nodes.append(copy)
        return product

    for node in graph.nodes:
        for place, read in enumerate(node.reads) if isinstance(node, Operation) and node.is_contraction else ():
            assert isinstance(node, Operation)
            if tensors[read.layout.tensor].precision.is_float and (found := plan(node, place)):
                padded, axes = found
                is_padded, node = padded is not node, copied(padded, place, axes)
                if is_padded:
                    node = copied(node, 1 - place, _filter_axes(node, place))
                break
        nodes.append(node)
    result = replace(graph, tensors=tuple(tensors.values()), nodes=tuple(nodes))
    return Rewrite("unfolding", result, tuple(notes), witness) if notes else None


def _plan(product: Operation, place: int, aligned: int, pitch: int) -> tuple[Operation, list[CopyAxis]] | None:
    image, filters = product.reads[place].layout, product.reads[1 - place].layout
    digits = {axis: digit for axis, (digit,) in enumerate(image.axes) if digit.size > 1 and digit.stride}
    order = sorted(digits, key=lambda axis: -digits[axis].stride)
    places = [axis for axis in order if product.iterators[axis] == "parallel"]
    taps = [axis for axis in order[::-1] if axis not in places]
    bordered = {axis for axis, (digit,) in enumerate(image.axes) if digit.border >= 0 and digit.size > 1}
    plain = bordered <= digits.keys() and len({digits[axis].border for axis in bordered}) == len(image.borders)
    if not (plain and places and MIN_GATHERED <= prod(digit.size for digit in digits.values()) < prod(product.sizes)):
        return None
    if digits[order[-1]].stride < 0 or any(filters.axes[axis][0].stride for axis in places):
        return None
    across = next(filter(None, (image_side(image, places[-1], tap) for tap in taps)), None)
    if not across or not across.digit.stride % aligned:
        return None
    rest = {axis: CopyAxis(digits[axis], {axis: 1}) for axis in order if axis not in across.weights}
    if channels := [axis for axis in rest if axis in taps and axis not in bordered and not digits[axis].size % aligned]:
        inner = rest.pop(channels[0])
        for row, tap in ((row, tap) for row in places for tap in taps):
            if rest.keys() >= {row, tap} and len(rest[row].weights) == 1 and (down := image_side(image, row, tap)):
                rest[row] = down
                del rest[tap]
        return product, [*rest.values(), across, inner]
    outer, within = ([axis for axis in each if axis in rest] for each in (places, taps[::-1]))
    in_runs = across.digit.stride == 1 and not any(digits[axis].stride % (2 * aligned) for axis in rest)
    if in_runs and outer and within and not filters.borders and prod(digits[n].size for n in places) >= MIN_PLACES:
        return _beside_channels(product, place, outer, across, within, pitch)
    longest = max(places[-2::-1], key=lambda axis: digits[axis].size, default=None)
    if longest is None or digits[longest].size < aligned:
        return None
    last = replace(rest.pop(longest).digit, size=ceil_div(digits[longest].size, pitch) * pitch)
    before, after = ([rest[axis] for axis in each if axis in rest] for each in (places, taps))
    return product, [*before, across, *after, CopyAxis(last, {longest: 1})]


def _beside_channels(
    product: Operation, place: int, outer: list[int], across: CopyAxis, within: list[int], pitch: int
) -> tuple[Operation, list[CopyAxis]]:
    padded = _padded(product, within, pitch)
    inner = *within, *range(len(product.sizes), len(padded.sizes))
    own = {axis: CopyAxis(digit, {axis: 1}) for axis, (digit,) in enumerate(padded.reads[place].layout.axes)}
    return padded, [*(own[axis] for axis in outer), across, *(own[axis] for axis in inner)]


def _padded(product: Operation, within: list[int], pitch: int) -> Operation:
    """The sums along the iterators `within` get a multiple of `pitch` terms in all, of which the new ones are zeros.
    Where one iterator alone would then go far down the image, a new one stands for channels that it lacks."""
    sizes, inner = dict(enumerate(product.sizes)), within[-1]
    outer = within[0] if len(within) > 1 else len(sizes)
    lengths, between = range(sizes[inner], 2 * sizes[inner]), prod(sizes[axis] for axis in within[1:-1])
    units = {each: pitch // gcd(pitch, each * between) for each in lengths}
    counts = {each: ceil_div(sizes.get(outer, 1), unit) * unit for each, unit in units.items()}
    length = min(lengths, key=lambda each: each * counts[each])
    grown = {axis: size for axis, size in ((outer, counts[length]), (inner, length)) if size > sizes.get(axis, 1)}

    def longer(layout: Layout, cut: bool) -> Layout:
        axes, borders = dict(enumerate(layout.axes)), list(layout.borders)
        for axis, size in grown.items():
            (digit,) = axes.get(axis, (Digit(1, 0),))
            if cut and digit.border < 0:
                borders.append(Border(0, digit.size))
                digit = replace(digit, border=len(borders) - 1, step=1)
            axes[axis] = (replace(digit, size=size),)
        return replace(layout, axes=tuple(axes.values()), borders=tuple(borders))

    if not grown:
        return product
    reads = tuple(replace(read, layout=longer(read.layout, cut=True)) for read in product.reads)
    iterators = (*product.iterators, *(("reduce",) if len(sizes) in grown else ()))
    return replace(product, iterators=iterators, reads=reads, result=longer(product.result, cut=False))


def _filter_axes(product: Operation, place: int) -> list[CopyAxis]:
    """Those of a copy of the filters, whose rows are in the order of the image's copy."""
    image, filters = (product.reads[each].layout.axes for each in (place, 1 - place))
    moving = [axis for axis, (digit,) in enumerate(filters) if digit.size > 1 and (digit.stride or digit.step)]
    moving.sort(key=lambda axis: (-image[axis][0].stride, -filters[axis][0].stride))
    return [CopyAxis(filters[axis][0], {axis: 1}) for axis in moving]


def image_side(image: Layout, place: int, tap: int) -> CopyAxis | None:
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


def copy_of(product: Operation, source: Layout, result: Layout) -> Operation:
    """It has the product's name and place in the source."""
    reads, body = (TensorRead("a", source),), (Assign(Var("v", "float"), Var("a", "float"), product.span),)
    return replace(
        product, iterators=("parallel",) * len(result.axes), reads=reads, body=body, result=result, combiner=""
    )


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
            if digit.border == len(filled):
                filled.append(image.borders[own.border])
        elif len(weights) == 1 and digit.size > own.size:
            digit = replace(digit, border=len(filled), step=1)
            filled.append(Border(0, own.size))
        sources.append((digit,))
    copy = copy_of(product, Layout(image.tensor, tuple(sources), start, tuple(filled)), stored)
    layout = Layout(stored.tensor, tuple((digit,) for digit in digits), offset, tuple(kept))
    reads = tuple(replace(each, layout=layout) if each is read else each for each in product.reads)
    return copy, replace(product, reads=reads)
