"""Unfolding: copies fill new tensors of the same format, and the next operation finds there what it read before.

A product's sums may first get more terms, in each of which one factor is outside a border, and so is zero.
"""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from meshloom.ir.graph import Operation
from meshloom.ir.layout import Border, Digit, Layout
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.tensor import Tensor
from meshloom.ir.workload import Options, Workload
from meshloom.verify.findings import Findings, Refuted, require
from meshloom.verify.operations import check_form, copied, tensors_of
from meshloom.verify.steps import identical, with_temporaries
from meshloom.verify.strides import extremes

FINITE = "an image is finite, so that its product with a filter's padding is zero"

IteratorForm = tuple[int, ...]
"""A constant, and then a factor for each iterator."""


def check(before: Workload, step: Rewrite, options: Options, findings: Findings) -> None:
    for node, user, copies, tensors in with_their_copies(before, step, findings):
        what = f"unfolding changes what '{node.name}' reads"
        if user.sizes != node.sizes:
            node = _with_zeros(node, user.sizes, what)
            findings.assume(FINITE)
        reads = list(user.reads)
        for place, (ours, theirs) in enumerate(zip(user.reads, node.reads, strict=True)):
            if (copy := copies.get(ours.layout.tensor)) and not ours.lookup and not ours.fill:
                image, hints = copied_from(copy, what), [int(each) for each in step.witness[ours.layout.tensor]]
                require(tensors[copy.result.tensor].precision == tensors[image.tensor].precision, what)
                require(_finds(theirs.layout, ours.layout, image, copy.result, hints), what)
                reads[place] = replace(ours, layout=theirs.layout)
        require(identical(replace(user, reads=tuple(reads)), node), what)


def with_their_copies(
    before: Workload, step: Rewrite, findings: Findings
) -> Iterator[tuple[Operation, Operation, dict[str, Operation], Mapping[str, Tensor]]]:
    """Each operation that changes, as it was and is; the copies into new tensors since the last; and all tensors."""
    source, result = with_temporaries(before, step)
    old, new, name = tensors_of(source), tensors_of(result), step.kind.replace("_", " ")
    nodes, made, copies = iter(result.nodes), set[str](), dict[str, Operation]()
    for node in source.nodes:
        findings.steps += 1
        while isinstance(user := next(nodes, None), Operation) and user.result.tensor not in old:
            require(user.result.tensor not in made, f"{name} writes '{user.result.tensor}' twice")
            copies[user.result.tensor] = user
            made.add(user.result.tensor)
        if identical(user, node):
            stale = any(each in node.destinations for copy in copies.values() for each in copy.sources)
            require(not stale, f"{name} copies what '{node.name}' then changes")
            continue
        if not (isinstance(node, Operation) and isinstance(user, Operation)):
            raise Refuted(f"{name} changes what '{node.name}' reads")
        for each in (*copies.values(), user):
            check_form(each, new)
        yield node, user, copies, new
        copies = {}
    require(next(nodes, None) is None and not copies, f"{name} adds an operation")


def copied_from(copy: Operation, what: str) -> Layout:
    read = copied(copy)
    if not read or read.fill or set(copy.iterators) != {"parallel"} or copy.combiner:
        raise Refuted(what)
    return read.layout


def _with_zeros(product: Operation, sizes: tuple[int, ...], what: str) -> Operation:
    """The same sums over iterators of these sizes. A read with no border along one that grows gets one at its end."""
    added = len(sizes) - len(product.sizes)
    require(product.is_contraction and added >= 0, what)
    product = product.with_layouts(lambda each: replace(each, axes=(*each.axes, *[(Digit(1, 0),)] * added)))
    product = replace(product, iterators=(*product.iterators, *("reduce",) * added))
    for axis, (size, before) in enumerate(zip(sizes, product.sizes, strict=True)):
        if size != before:
            free = any(read.layout.axes[axis][0].border < 0 for read in product.reads)
            require(size > before and product.iterators[axis] == "reduce" and free, what)
            reads = tuple(replace(read, layout=_longer(read.layout, axis, size, ends=True)) for read in product.reads)
            product = replace(product, reads=reads, result=_longer(product.result, axis, size, ends=False))
    return product


def _longer(layout: Layout, axis: int, size: int, ends: bool) -> Layout:
    (digit,), borders = layout.axes[axis], layout.borders
    if ends and digit.border < 0:
        digit, borders = Digit(size, digit.stride, len(borders), 1), (*borders, Border(0, digit.size))
    axes = (*layout.axes[:axis], (replace(digit, size=size),), *layout.axes[axis + 1 :])
    return replace(layout, axes=axes, borders=borders)


def _finds(old: Layout, new: Layout, image: Layout, made: Layout, hints: list[int]) -> bool:
    """Each point of the operation stands for a point of the copy. That must be inside the copy, have been written
    where `new` reads, and have been read where `old` did, within the same borders."""
    sizes, count = old.shape, len(made.axes)
    starts, moved = hints[:count], hints[count:]
    if (old.tensor, sizes, len(moved)) != (image.tensor, new.shape, len(sizes)):
        return False
    point = [
        (start, *(digit.stride // unit.stride * (at == axis) for (digit,), at in zip(new.axes, moved, strict=True)))
        for axis, (start, (unit,)) in enumerate(zip(starts, made.axes, strict=True))
    ]
    own = [(0, *(int(axis == n) for n in range(len(sizes)))) for axis in range(len(sizes))]
    kept = bounds(new, own, sizes)
    inside = all(
        _always(form, size, sizes) or (form, size) in kept for form, size in zip(point, made.shape, strict=True)
    )
    written = address(made, point, sizes) == address(new, own, sizes)
    same = address(image, point, sizes) == address(old, own, sizes)
    return inside and written and same and kept | bounds(image, point, sizes) == bounds(old, own, sizes)


def _sum(constant: int, factors: list[int], point: list[IteratorForm], sizes: tuple[int, ...]) -> IteratorForm:
    """An iterator with one value adds nothing."""
    first, *rest = (sum(map(int.__mul__, factors, column)) for column in zip(*point, strict=True))
    return constant + first, *(factor * (size > 1) for factor, size in zip(rest, sizes, strict=True))


def address(layout: Layout, point: list[IteratorForm], sizes: tuple[int, ...]) -> IteratorForm:
    return _sum(layout.offset, [digit.stride for (digit,) in layout.axes], point, sizes)


def bounds(layout: Layout, point: list[IteratorForm], sizes: tuple[int, ...]) -> set[tuple[IteratorForm, int]]:
    """Each place along a border, with its limit, unless it never leaves that."""
    places = (
        (_sum(border.start, [digit.step * (digit.border == n) for (digit,) in layout.axes], point, sizes), border.limit)
        for n, border in enumerate(layout.borders)
    )
    return {(form, limit) for form, limit in places if not _always(form, limit, sizes)}


def _always(form: IteratorForm, limit: int, sizes: tuple[int, ...]) -> bool:
    least, most = extremes(form[0], zip(sizes, form[1:], strict=True))
    return least >= 0 and most < limit
