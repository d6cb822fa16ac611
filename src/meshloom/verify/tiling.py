"""Whether boxes, each repeated along its loops, cover an array exactly once.

A sum of boxes is kept as its signed corners: an element is covered as often as the weights of the corners at or
before it add up to. Corners cancel where boxes meet, so boxes that tile stay a handful of corners however many
times they repeat.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import pairwise, product
from math import prod
from typing import NamedTuple

from meshloom.design.access import Affine
from meshloom.verify.findings import Undecided
from meshloom.verify.iteration_domain import Domain, at_first

MAX_CORNERS = 50_000

TilePoint = tuple[int, ...]
Corners = dict[TilePoint, int]


class Stride(NamedTuple):
    stride: int
    axis: int
    times: int


class RepeatedBox(NamedTuple):
    """A box that is counted `weight` times, at each step of its repeats."""

    start: TilePoint
    extent: TilePoint
    repeats: tuple[Stride, ...]
    weight: int = 1


def swept(origin: Sequence[Affine], extent: TilePoint, domain: Domain, doubt: str) -> RepeatedBox:
    """A box at each point of a domain. It is undecided, with `doubt`, if one counter moves it along two axes."""
    repeats = []
    for axis in domain:
        steps = ((step, at) for at, each in enumerate(origin) for name, step in each.terms if name == axis.counter)
        moves = [Stride(step, at, axis.size) for step, at in steps]
        if len(moves) > 1:
            raise Undecided(doubt)
        if axis.size > 1:
            repeats += moves or [Stride(0, 0, axis.size)]
    return RepeatedBox(tuple(at_first(each, domain) for each in origin), extent, tuple(sorted(repeats)))


def miscounted(boxes: Iterable[RepeatedBox], shape: TilePoint) -> tuple[TilePoint, int] | None:
    """The first element of `shape` that is not covered exactly once, and how often it is. Overhang does not count."""
    groups: dict[tuple[Stride, ...], Corners] = defaultdict(lambda: defaultdict(int))
    for box in (*boxes, RepeatedBox((0,) * len(shape), shape, (), -1)):
        corners = groups[box.repeats]
        sides = [(start, start + extent) for start, extent in zip(box.start, box.extent, strict=True)]
        for corner, sign in zip(product(*sides), _signs(len(shape)), strict=True):
            corners[corner] += sign * box.weight
    excess: Corners = defaultdict(int)
    for repeats, corners in groups.items():
        for repeat in sorted(repeats, key=lambda repeat: abs(repeat.stride)):
            corners = _repeated(corners, repeat)
        for corner, weight in corners.items():
            if all(value < size for value, size in zip(corner, shape, strict=True)):
                excess[tuple(max(value, 0) for value in corner)] += weight
    first = min((corner for corner, weight in excess.items() if weight), default=None)
    return None if first is None else (first, excess[first] + 1)


@cache
def _signs(rank: int) -> list[int]:
    return [prod(signs) for signs in product((1, -1), repeat=rank)]


def _repeated(corners: Corners, repeat: Stride) -> Corners:
    """Along each line of corners a stride apart, the new weight is the sum of the last `times` old ones."""
    stride, axis, times = abs(repeat.stride), repeat.axis, repeat.times
    if stride == 0:
        return {corner: weight * times for corner, weight in corners.items()}
    changes: dict[TilePoint, dict[int, int]] = defaultdict(lambda: defaultdict(int))
    for corner, weight in corners.items():
        if weight:
            step, residue = divmod(corner[axis] + min(repeat.stride, 0) * (times - 1), stride)
            line = changes[(*corner[:axis], residue, *corner[axis + 1 :])]
            line[step] += weight
            line[step + times] -= weight
    repeated: Corners = {}
    for place, line in changes.items():
        weight = 0
        for step, following in pairwise(sorted(line)):
            if weight := weight + line[step]:
                if len(repeated) + following - step > MAX_CORNERS:
                    raise Undecided("the blocks do not meet edge to edge from one iteration to the next")
                for each in range(step, following):
                    repeated[(*place[:axis], place[axis] + each * stride, *place[axis + 1 :])] = weight
    return repeated
