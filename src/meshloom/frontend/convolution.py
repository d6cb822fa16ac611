"""A convolution as a matrix product whose operand is a strided view of the image. Nothing is expanded in memory."""

from collections.abc import Sequence
from typing import NamedTuple

from meshloom.ir import views
from meshloom.ir.layout import Layout, dense
from meshloom.ir.views import Window


class Convolution(NamedTuple):
    """`a` and `b` are read as [batch, rows, columns]. `result` views the product as [image, filter, places...]."""

    a: Layout
    b: Layout
    result: Layout


def convolution(
    image: Layout, filters: Layout, windows: Sequence[Window], groups: int, *, channels_last: bool
) -> Convolution | None:
    """The product for an image [images, channels, sides...] and filters [filters, channels of a group, taps...].

    Groups are the product's batch. Images join the places, so that they share one load of the filters. With
    `channels_last` the result's rows are places, which gives the next convolution whole bursts of channels to read.
    """
    images, channels, *sides = image.shape
    count, depth, *taps = filters.shape
    by_group = views.reshaped(image, (images, groups, channels // groups, *sides))
    patches = by_group and views.windowed(by_group, windows)
    weights = views.reshaped(filters, (groups, count // groups, depth, *taps))
    if not patches or not weights:
        return None
    rank = len(windows)
    places = [window.places for window in windows]
    patches = views.grouped(patches, [1], [0, *range(3, 3 + rank)], [2, *range(3 + rank, 3 + 2 * rank)])
    weights = views.grouped(weights, [0], range(2, 3 + rank), [1])
    if channels_last:
        product = dense("", (groups, images, *places, count // groups))
        result = views.grouped(product, [1], [0, 2 + rank], *([axis] for axis in range(2, 2 + rank)))
        return Convolution(patches, weights, result)
    product = dense("", (count, images, *places))
    result = views.transposed(product, (1, 0, *range(2, 2 + rank)))
    return Convolution(views.transposed(weights, (0, 2, 1)), views.transposed(patches, (0, 2, 1)), result)
