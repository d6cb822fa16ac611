"""From views of one logical shape to an operation's iterators, along each of which every view has one stride."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from meshloom.ir import views
from meshloom.ir.layout import Digit, Layout


class SplitAxis(NamedTuple):
    """One iterator: a part of the logical `axis`, and the digit of each view along it."""

    axis: int
    digits: tuple[Digit, ...]

    @property
    def size(self) -> int:
        return self.digits[0].size


def split_axes(operands: Sequence[Layout]) -> list[SplitAxis] | None:
    """In logical order. None if two views cut an axis at places that do not nest, such as 2 x 3 and 3 x 2."""
    iterators = []
    for axis, walks in enumerate(zip(*(view.axes for view in operands), strict=True)):
        places = views.aligned(*walks)
        if places is None:
            return None
        iterators += [SplitAxis(axis, digits) for digits in places]
    return iterators


def storage_order(iterators: Sequence[SplitAxis], model: int, among: Sequence[int]) -> list[int]:
    """The iterators numbered `among`, outermost first as view number `model` stores them."""
    return outermost_first({number: iterators[number].digits[model].stride for number in among})


def outermost_first(strides: Mapping[int, int]) -> list[int]:
    """The keys, by the falling size of their strides. Those with a stride of 0 keep their places."""
    moving = iter(sorted((key for key in strides if strides[key]), key=lambda key: -abs(strides[key])))
    return [next(moving) if strides[key] else key for key in strides]


def packed_digits(iterators: Sequence[SplitAxis], order: Sequence[int]) -> list[Digit]:
    """Each iterator's digit in a new tensor that holds the iterators of `order` densely, and ignores the others."""
    digits, stride = [Digit(iterator.size, 0) for iterator in iterators], 1
    for number in reversed(order):
        digits[number] = Digit(iterators[number].size, stride)
        stride *= iterators[number].size
    return digits


def logical_view(
    tensor: str, iterators: Sequence[SplitAxis], digits: Sequence[Digit], rank: int, without: Collection[int]
) -> Layout:
    """The view that has those `digits` along the iterators. The axes in `without` have one element."""
    axes: list[list[Digit]] = [[] for _ in range(rank)]
    for iterator, digit in zip(iterators, digits, strict=True):
        if iterator.axis not in without:
            axes[iterator.axis].append(digit)
    return views.with_axes(Layout(tensor, ()), axes)
