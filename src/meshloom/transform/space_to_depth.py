"""A convolution over few channels makes several rows of results from one tall window, as so many times the filters.

The sum down a window and over its channels is padded to whole tiles in any case. More rows of the image take the place
of that padding, and each row of results gets the filters further down a copy that is otherwise zeros. So there are no
more products than before, and fewer windows to make. First each row of the image gets its channels beside it, so that
one iterator goes through both.
"""

from math import prod
from typing import NamedTuple

from msgspec.structs import replace

from meshloom.ir.graph import Call, Graph, Operation
from meshloom.ir.layout import Border, Digit, Layout
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.rounding import ceil_div
from meshloom.ir.tensor import Tensor
from meshloom.transform.iterators import IteratorPiece, reindexed, uncut
from meshloom.transform.unfolding import CopyAxis, copy_of, image_side, with_copies

MIN_PLACES = 2**14
"""Windows for so many results take longer to make than one more copy of the image."""


class _TallWindow(NamedTuple):
    """Read number `place` is the image, and `row`, `tap` and `channel` are iterators. The last is -1 if there is only
    one channel. A window of `terms` serves `rows` rows of results, once the image has the `axes` of its copy."""

    place: int
    row: int
    tap: int
    channel: int
    terms: int
    rows: int
    axes: list[CopyAxis]


def channels_beside_rows(graph: Graph, aligned: int, pitch: int) -> Rewrite | None:
    """An unfolding. The image's rows must be multiples of `aligned` elements, and tiles are `pitch` elements wide."""

    def plan(product: Operation, place: int) -> tuple[Operation, list[CopyAxis]] | None:
        found = _tall_window(product, place, aligned, pitch)
        return (product, found.axes) if found and not _has_one_stride(product, found) else None

    return with_copies(graph, plan)


def space_to_depth(graph: Graph, aligned: int, pitch: int) -> Rewrite | None:
    """For each copy of filters, the witness has the image's read, and the iterators of its row, tap and channel."""
    tensors, notes, witness = graph.tensors_by_name, [], dict[str, tuple[int | str, ...]]()
    nodes: list[Operation | Call] = []
    for node in graph.nodes:
        floats = all(tensors[name].precision.is_float for name in node.sources)
        if isinstance(node, Operation) and node.is_contraction and floats:
            windows = (_tall_window(node, place, aligned, pitch) for place in (0, 1))
            if (found := next(filter(None, windows), None)) and _has_one_stride(node, found):
                image, filters = (tensors[node.reads[each].layout.tensor] for each in (found.place, 1 - found.place))
                copy, node = _stacked(node, found, name := f"{filters.name} (shifted {len(tensors)})")
                size = node.reads[1 - found.place].layout.reach[1] + 1
                tensors[name], witness[name] = Tensor(name, filters.precision, (size,), "temporary"), found[:4]
                notes.append(f"'{node.name}' makes {found.rows} rows from each window")
                # Ahead of the image's copy, which then need not wait in memory while this one is made.
                made = nodes[-1].destinations if nodes else ()
                nodes.insert(len(nodes) - (image.name in made and filters.name not in made), copy)
        nodes.append(node)
    result = replace(graph, tensors=tuple(tensors.values()), nodes=tuple(nodes))
    return Rewrite("space_to_depth", result, tuple(notes), witness) if notes else None


def _tall_window(product: Operation, place: int, aligned: int, pitch: int) -> _TallWindow | None:
    """Only in a large, padded image with contiguous rows, under whole tiles of filters."""
    read, sizes, filters = product.reads[place], product.sizes, product.reads[1 - place].layout
    digits = {axis: digit for axis, (digit,) in enumerate(read.layout.axes) if digit.size > 1 and digit.stride}
    order = sorted(digits, key=lambda axis: -digits[axis].stride)
    places, terms = ([axis for axis in order if product.iterators[axis] == kind] for kind in ("parallel", "reduce"))
    count, plain = prod(sizes[axis] for axis in places), not any(each.lookup or each.fill for each in product.reads)
    if len(places) < 2 or count < MIN_PLACES or filters.borders or not plain:
        return None
    down, across = (next(filter(None, (image_side(read.layout, at, tap) for tap in terms)), None) for at in places[-2:])
    if not down or not across or down.weights.keys() & across.weights.keys() or len(read.layout.borders) != 2:
        return None
    (row, stride), (tap, dilation) = down.weights.items()
    channels = [axis for axis in terms if axis != tap and axis not in across.weights]
    in_runs = across.digit.stride == 1 and not across.digit.size % aligned and dilation == 1 and len(channels) < 2
    in_runs &= not any(digits[axis].stride % aligned for axis in digits if axis not in across.weights)
    bordered = {axis for axis, (digit,) in enumerate(read.layout.axes) if digit.border >= 0}
    alone = not any(filters.axes[axis][0].stride for axis in places) and bordered == {*down.weights, *across.weights}
    depth, others = prod(sizes[axis] for axis in channels), prod(sizes) // prod(sizes[axis] for axis in digits)
    if not (in_runs and alone) or others % pitch or not depth % (aligned // 2):
        return None
    padded = ceil_div(depth * sizes[tap], pitch) * pitch
    most = min((padded // depth - sizes[tap]) // stride + 1, count // MIN_PLACES * 2)
    rows = max(each for each in range(1, most + 1) if not sizes[row] % each)
    outer, within = ([CopyAxis(digits[axis], {axis: 1}) for axis in each] for each in (places[:-2], channels))
    found = _TallWindow(place, row, tap, (*channels, -1)[0], padded, rows, [*outer, down, *within, across])
    return found if rows > 1 else None


def _has_one_stride(product: Operation, found: _TallWindow) -> bool:
    """Whether the next row of the image starts where one more channel would."""
    image = product.reads[found.place].layout
    (tap,), (channel,) = image.axes[found.tap], image.axes[found.channel]
    return found.channel < 0 or tap.stride == channel.size * channel.stride


def _stacked(product: Operation, found: _TallWindow, name: str) -> tuple[Operation, Operation]:
    """The copy of the filters, and the product. That has a new iterator after the row's, for the rows of a window."""
    place, row, pieces = found.place, found.row, uncut(product)
    pieces[row : row + 1] = (
        IteratorPiece(product.sizes[row] // found.rows, row, found.rows),
        IteratorPiece(found.rows, row),
    )
    split, within = reindexed(product, pieces), row + 1
    tap, channel = (axis + (axis > row) for axis in (found.tap, found.channel))
    image, filters = split.reads[place].layout, split.reads[1 - place].layout
    depth, (down,) = split.sizes[channel] if channel >= 0 else 1, image.axes[within]
    sizes = [found.terms if axis == tap else 1 if axis == channel else size for axis, size in enumerate(split.sizes)]

    moving = [axis for axis, (digit,) in enumerate(filters.axes) if digit.stride and axis not in (tap, channel)]
    sums, columns = ([axis for axis in moving if split.iterators[axis] == kind] for kind in ("reduce", "parallel"))
    order = [within, *sums, tap, *columns]
    strides = {axis: prod(sizes[each] for each in order[at + 1 :]) for at, axis in enumerate(order)}
    stored = Layout(name, tuple((Digit(size, strides.get(axis, 0)),) for axis, size in enumerate(sizes)))
    steps = strides | {channel: strides[tap], tap: depth * strides[tap]}
    steps[within] += down.step * steps[tap]
    copied = [axis for axis in range(len(sizes)) if axis in steps]
    written = Layout(name, tuple((Digit(split.sizes[axis], steps[axis]),) for axis in copied))
    copy = copy_of(product, replace(filters, axes=tuple(filters.axes[axis] for axis in copied)), written)

    digits, borders = [digit for (digit,) in image.axes], list(image.borders)
    digits[row] = replace(digits[row], step=depth * digits[row].step)
    digits[within], digits[tap] = Digit(found.rows, 0), replace(digits[tap], stride=digits[tap].stride // depth)
    borders[down.border] = Border(depth * borders[down.border].start, depth * borders[down.border].limit)
    layouts = {place: replace(image, axes=tuple((each,) for each in digits), borders=tuple(borders)), 1 - place: stored}

    def resized(layout: Layout) -> Layout:
        return replace(layout, axes=tuple((replace(d, size=n),) for (d,), n in zip(layout.axes, sizes, strict=True)))

    reads = tuple(replace(read, layout=resized(layouts[number])) for number, read in enumerate(split.reads))
    return copy, replace(split, reads=reads, result=resized(split.result))
