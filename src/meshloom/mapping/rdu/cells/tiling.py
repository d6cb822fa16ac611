"""Tiles: which loops are cut into chunks, which chunks an instance takes, and what a tile touches."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod
from typing import NamedTuple

from meshloom.design.access import Affine
from meshloom.ir.rounding import ceil_div
from meshloom.mapping.lowering.dependence import NestAccess
from meshloom.mapping.lowering.linear import Form, Forms
from meshloom.mapping.lowering.nest import Assertion, NestLoop, NestValue, Put, around


class Level(NamedTuple):
    """Loops, one of each fused nest, that run over `values` in chunks of `size`."""

    loops: tuple[NestLoop, ...]
    values: range
    size: int

    @property
    def chunks(self) -> int:
        return ceil_div(len(self.values), self.size)


class Extent(NamedTuple):
    """The indexes of one axis that a tile touches: `size` of them from `low`, which each level's chunk number moves
    by its `motion`."""

    low: int
    size: int
    motion: tuple[int, ...]

    def hull(self, other: "Extent") -> "Extent":
        low = min(self.low, other.low)
        return Extent(low, max(self.low + self.size, other.low + other.size) - low, self.motion)

    def origin(self, chunks: list[Affine], shift: int = 0) -> Affine:
        steps = list(zip(self.motion, chunks, strict=True))
        terms = [(counter, motion * each) for motion, chunk in steps for counter, each in chunk.terms if motion]
        return Affine(self.low + shift + sum(motion * chunk.const for motion, chunk in steps), tuple(terms))


TileFootprint = tuple[Extent, ...]


@dataclass(frozen=True)
class InstanceTiles:
    """One instance's tiles: for each level, how many, and the chunk number in terms of that level's counter."""

    counts: list[int]
    chunks: list[Affine]

    def slot(self, depth: int) -> Affine:
        """The number of the tile within the instance, if only so many levels are counted."""
        return Affine(0, tuple((counter(at), prod(self.counts[at + 1 : depth])) for at in range(depth)))


def counter(level: int) -> str:
    return f"tile{level}"


def words(footprint: TileFootprint) -> int:
    return prod(extent.size for extent in footprint)


def hull(footprints: list[TileFootprint]) -> TileFootprint:
    found = footprints[0]
    for other in footprints[1:]:
        found = tuple(a.hull(b) for a, b in zip(found, other, strict=True))
    return found


def motions(footprint: TileFootprint) -> tuple[tuple[int, ...], ...]:
    return tuple(extent.motion for extent in footprint)


def moves(footprint: TileFootprint) -> bool:
    """Whether it differs from tile to tile."""
    return any(map(any, motions(footprint)))


def footprint(access: NestAccess, shape: tuple[int, ...], levels: list[Level], forms: Forms) -> TileFootprint:
    """A box round what an access touches in one tile. With no levels, in the whole phase."""
    return tuple(_extent(form, size, levels, forms) for form, size in zip(access.index, shape, strict=True))


def _extent(form: Form, size: int, levels: list[Level], forms: Forms) -> Extent:
    cut = [level for level in levels if level.chunks > 1]
    low, high = forms.interval(form.without([loop.index for level in cut for loop in level.loops]))
    motion = [0] * len(levels)
    for at, level in enumerate(levels):
        coefficient = sum(form.coefficient(loop.index) for loop in level.loops) if level.chunks > 1 else 0
        ends = coefficient * level.values[0], coefficient * level.values[min(level.size, len(level.values)) - 1]
        low, high = low + min(ends), high + max(ends)
        motion[at] = coefficient * level.values.step * level.size
    if any(motion) and high - low + 1 < size:
        return Extent(int(low), int(high - low) + 1, tuple(motion))
    low, high = (min(max(end, 0), max(size - 1, 0)) for end in forms.interval(form))
    return Extent(int(low), int(high - low) + 1, (0,) * len(levels))


def is_dense(form: Form, forms: Forms, sizes: dict[NestValue, int], run: int = 1) -> bool:
    """Whether the form takes every value of its range, as its loops run `sizes` iterations or else all. Each value
    stands for a `run` of them."""
    digits = []
    for term, coefficient in form.terms:
        if term.op != "index" or not (values := forms.values(term.detail)):
            return False
        digits.append((abs(coefficient * values.step), min(sizes.get(term, len(values)), len(values))))
    reach = run
    for stride, count in sorted(digit for digit in digits if digit[1] > 1):
        if stride > reach:
            return False
        reach += stride * (count - 1)
    return True


def is_reached(scope: NestLoop | None, forms: Forms) -> bool:
    """Whether a loop, and each one outside it, runs over a fixed range whatever the data."""
    return all(loop.guard.constant and forms.values(loop) for loop in around(scope))


def fills_its_box(access: NestAccess, forms: Forms, levels: list[Level], runs: list[int]) -> bool:
    """Whether an access that is not guarded is sure to touch every element of its footprint, if each time it touches
    a block with `runs` elements along each axis."""
    terms = [term for form in access.index for term in form.unknowns]
    if not is_reached(access.item.scope, forms) or len(terms) > len(set(terms)):
        return False
    # A ragged last chunk may be any length, and 1 is the hardest.
    cut = {loop.index: level for level in levels for loop in level.loops}
    trials = [{}, dict.fromkeys(cut, 1), {index: level.size for index, level in cut.items()}]
    return all(
        is_dense(form, forms, sizes, run) for form, run in zip(access.index, runs, strict=True) for sizes in trials
    )


def chain(tops: list[NestLoop], forms: Forms) -> list[Level]:
    """The levels that may be cut, outermost first, each whole. Several `tops` are fused."""
    levels: list[Level] = []
    while True:
        ranges = [forms.values(loop) for loop in tops]
        same = all(each and (each.start, each.step, len(each)) == _shape(ranges[0]) for each in ranges)
        if not tops or not same or not ranges[0] or not all(loop.guard.constant for loop in tops):
            return levels
        levels.append(Level(tuple(tops), ranges[0], len(ranges[0])))
        inner = [_only_inner(loop) for loop in tops]
        tops = [loop for loop in inner if loop] if all(inner) else []


def _shape(values: range | None) -> tuple[int, int, int] | None:
    return (values.start, values.step, len(values)) if values else None


def _only_inner(loop: NestLoop) -> NestLoop | None:
    """The loop's one inner loop, if that can be run a chunk at a time: its sums must go straight to the outer's."""
    inner = [item for item in loop.body if isinstance(item, NestLoop)]
    if len(inner) != 1 or any(isinstance(item, Put | Assertion | NestValue) for item in loop.body):
        return None
    fed = set()
    for carry in loop.carries:
        operand = next((arg for arg in carry.next.args if arg is not carry.value), carry.value)
        operand = operand.args[0] if operand.op == "fold" else operand
        if carry.role != "partial" or operand.op != "final" or operand.detail.role != "partial":
            return None
        if operand.detail.next.op != carry.next.op:
            return None
        fed.add(operand.detail)
    return inner[0] if fed == set(inner[0].carries) else None


def splits(levels: list[Level], par: int) -> Iterator[list[int]]:
    """The ways to have `par` instances, as factors along each level. Those with most on the outer levels come first."""
    if not levels and par == 1:
        yield []
    for ways in range(min(par, levels[0].chunks), 0, -1) if levels else ():
        if par % ways == 0:
            yield from ([ways, *rest] for rest in splits(levels[1:], par // ways))


def pinned_splits(levels: list[Level], par: int, ways: tuple[int, ...]) -> list[list[int]]:
    """Those that start with `ways`."""
    return [each for each in splits(levels, par) if tuple(each[: len(ways)]) == ways]


def rounds(levels: list[Level], ways: list[int]) -> int:
    """The tiles of the busiest instance."""
    return prod(ceil_div(level.chunks, count) for level, count in zip(levels, ways, strict=True))


def tiles_of(levels: list[Level], ways: list[int], instance: int, contiguous: bool) -> InstanceTiles:
    """Instances take chunks in rotation, which evens out uneven work, unless they must be `contiguous`."""
    counts, chunks = [], []
    for at, level in enumerate(levels):
        place = instance // prod(ways[at + 1 :]) % ways[at]
        each, extra = divmod(level.chunks, ways[at])
        counts.append(each + (place < extra))
        first, stride = (place * each + min(place, extra), 1) if contiguous else (place, ways[at])
        chunks.append(Affine(first, ((counter(at), stride),)))
    return InstanceTiles(counts, chunks)
