"""The elements that an access may touch in one tile, and those that a store is sure to write."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import prod
from typing import NamedTuple

from meshloom.design.access import Affine
from meshloom.verify.equivalence.algebra import Terms
from meshloom.verify.equivalence.rdu.datapath import CellLoop, Touch
from meshloom.verify.equivalence.rdu.dependence import common_levels, parted
from meshloom.verify.equivalence.rdu.tiles import ChunkedLoop, iterations, share_of
from meshloom.verify.equivalence.terms import Monomial, Polynomial, Term, combined
from meshloom.verify.iteration_domain import Domain, span


class Reach(NamedTuple):
    """Indexes on one axis. All that are inside the array lie from `first` to `last`. In a tile they also lie from
    `low` to `high`, plus each cut's chunk number times its `motion`."""

    first: int
    last: int
    low: int
    high: int
    motion: tuple[int, ...]

    def within(self, origin: Affine, chunks: Sequence[Affine], domain: Domain) -> tuple[int, int]:
        """The least and the greatest distance from a moving origin."""
        least, most = span(self.offset(origin, chunks), domain)
        lowest, highest = span(origin, domain)
        return max(self.low - most, self.first - highest), min(self.high - least, self.last - lowest)

    def offset(self, origin: Affine, chunks: Sequence[Affine]) -> Affine:
        """An origin, less what the chunks move the indexes by."""
        return weighted([(origin, 1), *((chunk, -motion) for chunk, motion in zip(chunks, self.motion, strict=True))])


def weighted(addresses: Sequence[tuple[Affine, int]]) -> Affine:
    terms = tuple((counter, each * weight) for address, weight in addresses for counter, each in address.terms)
    return Affine(sum(address.const * weight for address, weight in addresses), terms)


def footprint(terms: Terms, touch: Touch, shape: tuple[int, ...], cuts: Sequence[ChunkedLoop]) -> list[Reach]:
    return [_reach(terms, touch, index, size, cuts) for index, size in zip(touch.index, shape, strict=True)]


def _reach(terms: Terms, touch: Touch, index: Term, size: int, cuts: Sequence[ChunkedLoop]) -> Reach:
    first, last = max(index.low, 0), min(index.high, size - 1)
    if not terms.is_exact(index):
        return Reach(first, last, first, last, (0,) * len(cuts))
    rest, low, high, motion = dict(terms.polynomial(index)), 0, 0, []
    for cut in cuts:
        level = touch.levels[cut.depth] if cut.depth < len(touch.levels) else None
        factor = rest.pop((level.counter.index.number,), 0) if level and level.counter and share_of(level) else 0
        ends = factor * cut.start, factor * (cut.start + cut.step * (cut.size - 1))
        low, high = low + min(ends), high + max(ends)
        motion.append(factor * cut.step * cut.size)
    least, most = terms.bounds(rest)
    return Reach(first, last, low + least, high + most, tuple(motion))


def _filled(
    terms: Terms, store: Touch, levels: Sequence[CellLoop], runs: Sequence[int]
) -> list[tuple[Polynomial, int, int]] | None:
    """A box that a store writes all of as `levels` run: on each axis, a polynomial plus a range. None if unsure.

    Each time, it is the first corner of a block that is written, with `runs` elements along each axis.
    """
    counts = {level: iterations(level.counter) for level in levels}
    if store.guard is not terms.one or not all(level.entered is terms.one and counts[level] for level in levels):
        return None
    free: dict[Monomial, CellLoop] = {(level.counter.index.number,): level for level in levels if level.counter}
    varying = levels[0].inside if levels else 0
    box = []
    for index, run in zip(store.index, runs, strict=True):
        stays, varies = parted(terms, terms.polynomial(index), varying)
        if not terms.is_exact(index) or not varies.keys() <= free.keys():
            return None
        digits, low = [], 0
        for monomial, factor in varies.items():
            level = free.pop(monomial)
            assert level.counter
            stride, steps = factor * level.counter.step, (counts[level] or 1) - 1
            low += factor * level.counter.start.data + min(0, stride * steps)
            digits += [(abs(stride), steps)] if steps else []
        size = run
        for stride, steps in sorted(digits):
            if stride > size:
                return None
            size += stride * steps
        box.append((stays, low, low + size - 1))
    return box


def fills(terms: Terms, stores: Sequence[Touch], box: Sequence[tuple[int, int]]) -> bool:
    """Whether stores write every element of a box, given by its first and last index on each axis."""
    boxes = (_filled(terms, store, store.levels, runs) for store, runs in _blocks(terms, stores))
    return any(
        filled is not None
        and all(
            stays.keys() <= {()} and low + stays.get((), 0) <= first and last <= high + stays.get((), 0)
            for (stays, low, high), (first, last) in zip(filled, box, strict=True)
        )
        for filled in boxes
    )


def _blocks(terms: Terms, stores: Sequence[Touch]) -> Iterator[tuple[Touch, list[int]]]:
    """Unguarded stores of one loop body whose indexes differ by constants, and leave no hole between them. Gives the
    one at the first corner, and the block's length on each axis."""
    alike: dict[object, dict[tuple[int, ...], Touch]] = defaultdict(dict)
    for store in stores:
        if store.guard is terms.one and all(map(terms.is_exact, store.index)):
            forms = [dict(terms.polynomial(index)) for index in store.index]
            offset = tuple(form.pop((), 0) for form in forms)
            alike[store.levels, *(frozenset(form.items()) for form in forms)][offset] = store
    for block in alike.values():
        runs = [max(axis) - min(axis) + 1 for axis in zip(*block, strict=True)]
        if prod(runs) == len(block):
            yield block[min(block)], runs


def precedes(terms: Terms, store: Touch, load: Touch, shape: tuple[int, ...]) -> bool:
    """Whether a store, which is earlier in the text, has written whatever a load reads inside its array."""
    filled = _filled(terms, store, store.levels[len(common_levels(store, load)) :], [1] * len(store.index))
    if filled is None:
        return False
    for (stays, low, high), index, size in zip(filled, load.index, shape, strict=True):
        if stays.keys() <= {()} and low + stays.get((), 0) <= 0 and size - 1 <= high + stays.get((), 0):
            continue  # the whole axis is written, so the index may be anything
        if not terms.is_exact(index):
            return False
        least, most = terms.bounds(combined(terms.polynomial(index), stays, -1))
        if stays.keys() <= {()}:
            least, most = max(least, -stays.get((), 0)), min(most, size - 1 - stays.get((), 0))
        if least < low or most > high:
            return False
    return True
