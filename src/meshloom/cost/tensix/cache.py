"""The lines that a group's gathers fetch from DRAM through their engines' caches.

Which lines evict each other depends on the addresses themselves, so these are followed through the cache's places: all
of them in a small design, and in a large one a stretch on each of a few cores.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import NamedTuple

import numpy as np

from meshloom.design.design import Design
from meshloom.design.program import Loop, Op
from meshloom.design.tensix import Movement
from meshloom.design.tensix_groups import CACHE_LINES, LINE_BYTES, Gather
from meshloom.design.tensix_storage import element_bytes
from meshloom.ir.formats import Array
from meshloom.ir.layout import Layout
from meshloom.target.tensix import TILE

FOLLOWED = 250_000
"""About how many of an engine's addresses are followed, over all cores."""
FEWEST_CORES = 4
_GOLDEN = (5**0.5 - 1) / 2
"""Its multiples spread evenly, and fall in step with no row of cores."""


class _CachePass(NamedTuple):
    """One pass of a gather through the cache: over its own window, or over its table of indexes."""

    op: Gather
    window: Layout
    loops: tuple[tuple[str, int, int], ...]
    """Each counter round it, with its count, and the passes of one iteration."""
    first: int
    """The passes that the engine makes before its first."""


def fetched_bytes(design: Design) -> dict[str, float]:
    """For each buffer that is gathered through a cache. One that the sample does not meet is left out."""
    programs: dict[tuple[int, ...], list[_CachePass]] = {}
    alike: dict[object, tuple[list[_CachePass], list[dict[str, int]]]] = {}
    for opening, *ops in (stage.program for stage in design.phases[0].stages):
        if isinstance(opening, Movement):
            if (key := tuple(map(id, ops))) not in programs:
                programs[key] = list(_readers(ops, (), 0))
            if readers := programs[key]:
                kind = *(reader.op.buffer for reader in readers), *opening.arguments
                alike.setdefault(kind, (readers, []))[1].append(opening.arguments)
    total = defaultdict[str, float](float)
    for readers, cores in alike.values():
        arguments = {name: np.array([each[name] for each in cores]) for name in cores[0]}
        for name, size in _AlikeEngines(design, readers, arguments, len(cores)).fetched(FOLLOWED / len(alike)).items():
            total[name] += size
    return total


def _readers(program: Sequence[Op], loops: tuple[tuple[str, int, int], ...], first: int) -> Iterator[_CachePass]:
    for op in program:
        if isinstance(op, Loop):
            yield from _readers(op.body, (*loops, (op.counter, op.count, _passes(op.body))), first)
        else:
            yield from (
                _CachePass(op, each, loops, first + n) for n, each in enumerate(_windows(op)) if isinstance(op, Gather)
            )
        first += _passes([op])


def _windows(op: Op) -> list[Layout]:
    if not isinstance(op, Gather):
        return []
    tables = [op.lookup.window] if op.lookup else []
    return tables + [op.window] * bool(op.grain == "elements" and op.window.tensor)


def _passes(program: Sequence[Op]) -> int:
    return sum(op.count * _passes(op.body) if isinstance(op, Loop) else len(_windows(op)) for op in program)


class _AlikeEngines:
    """Those of so many `cores` that run one program, each with its own `arguments`."""

    def __init__(self, design: Design, readers: list[_CachePass], arguments: Mapping[str, Array], cores: int) -> None:
        self.readers, self.arguments, self.cores = readers, arguments, cores
        self.shapes = {buffer.name: buffer.shape for buffer in design.phases[0].buffers}
        self.tensors = design.tensors_by_name

    def fetched(self, budget: float) -> dict[str, float]:
        """About `budget` addresses are followed. The first half of a stretch only fills the cache."""
        if all(self.tensors[reader.window.tensor].tier == "sram" for reader in self.readers):
            return {}
        repeats = [prod(count for _, count, _ in reader.loops) for reader in self.readers]
        passes = sum(repeats)
        each = sum(times * self._followed(reader) for reader, times in zip(self.readers, repeats, strict=True))
        number = min(self.cores, max(FEWEST_CORES, int(budget // each)))
        length = min(passes, max(2 * len(self.readers), int(passes * budget / (number * each))))
        order = np.argsort((np.arange(self.cores) + 0.5) * _GOLDEN % 1)
        starts = (passes - length) * (2 * np.arange(number) + 1) // (2 * number)
        cores, steps = np.repeat(order[:number], length), np.add.outer(starts, np.arange(length)).ravel()
        counts = np.tile(np.arange(length) >= length // 2 * (length < passes), number)
        walks = [self._walk(reader, cores, steps) for reader in self.readers]
        tags, places = (np.concatenate([walk[part] for walk in walks]) for part in (0, 1))
        misses = _misses(tags, places, length, steps.size)
        total = defaultdict[str, float](float)
        for reader, (_, _, elements) in zip(self.readers, walks, strict=True):
            if met := elements[counts].sum():
                lines = misses[counts & (elements > 0)].sum() * self._elements(reader) / met
                total[reader.op.buffer] += lines * LINE_BYTES * (self.tensors[reader.window.tensor].tier != "sram")
        return total

    def _sides(self, op: Gather) -> list[int]:
        """A block's, along each axis of the window."""
        sides = dict(zip((op.rows, op.columns), self.shapes[op.buffer], strict=True))
        return [
            sides.get(axis, 1) // (TILE if op.grain == "tiles" and axis in sides else 1)
            for axis in range(len(op.origin))
        ]

    def _gap(self, reader: _CachePass) -> int:
        """How many columns of a run may be passed over, and no line missed."""
        if reader.op.columns is None or (reader.op.lookup and reader.window is reader.op.window and reader.op.run == 1):
            return 1
        stride = abs(reader.window.axes[reader.op.columns][-1].stride) * element_bytes(
            self.tensors[reader.window.tensor]
        )
        return max(1, LINE_BYTES // max(1, stride))

    def _followed(self, reader: _CachePass) -> float:
        """About how many addresses one pass has."""
        op, shape = reader.op, reader.window.shape
        size = prod(map(min, self._sides(op), shape))
        run = 1 if op.columns is None else reader.window.axes[op.columns][-1].size
        return size * min(1, 1 / self._gap(reader) + 2 / run + 1 / TILE) + sum(self._sides(op))

    def _elements(self, reader: _CachePass) -> float:
        """Those of the window that all its passes cover, on all cores."""
        counts, total = {name: count for name, count, _ in reader.loops}, np.ones(self.cores)
        for origin, side, size in zip(reader.op.origin, self._sides(reader.op), reader.window.shape, strict=True):
            starts = np.full((self.cores, 1), origin.const)
            for name, step in origin.terms:
                if name in self.arguments:
                    starts = starts + step * self.arguments[name][:, None]
                else:
                    starts = np.add.outer(starts, step * np.arange(counts.pop(name))).reshape(self.cores, -1)
            total *= np.clip(size - starts * side, 0, side).sum(axis=1)
        return float(total.sum() * prod(counts.values()))

    def _walk(self, reader: _CachePass, cores: Array, steps: Array) -> tuple[Array, Array, Array]:
        """The sample has pass number `steps` of each of `cores`. Gives the tags that this reader looks up, in order,
        and the place in the sample of each; and the elements that it covers at each place."""
        op, window, left, values = reader.op, reader.window, steps - reader.first, dict[str, Array]()
        is_own = left >= 0
        for name, count, passes in reader.loops:
            values[name], left = np.divmod(left, passes)
            is_own &= values[name] < count
        own = np.flatnonzero(is_own & (left == 0))
        values = {name: each[own] for name, each in values.items()}
        values |= {name: each[cores[own]] for name, each in self.arguments.items()}
        indexes = []
        for axis, (origin, side) in enumerate(zip(op.origin, self._sides(op), strict=True)):
            first = sum((step * values[name] for name, step in origin.terms), np.full(own.size, origin.const))
            within = np.arange(min(side, window.shape[axis])).reshape((-1, 1) if axis == op.rows else -1)
            indexes.append(first[:, None, None] * side + within)
        is_inside = [index < size for index, size in zip(indexes, window.shape, strict=True)]
        elements = np.zeros(steps.size)
        elements[own] = prod(each.sum(axis=(1, 2)) for each in is_inside)
        if op.columns is not None and own.size:
            indexes[op.columns] = self._thinned(reader, indexes)
        addresses, is_real = np.add(*_summed(window, indexes)), np.ones((own.size, 1, 1), bool)
        for index, size in sorted(zip(indexes, window.shape, strict=True), key=lambda each: each[0].size):
            is_real = is_real & (index < size)
        for number, border in enumerate(window.borders if window is op.window else ()):
            down, across = _summed(window, indexes, number)
            is_real = is_real & (down >= -across) & (down < border.limit - across)
        if op.lookup and window is op.window:  # the indexes are taken to be random
            drawn = np.add(*_summed(op.lookup.window, indexes)) ** 2 * _GOLDEN % 1
            addresses = addresses + (drawn * op.lookup.limit).astype(np.int64) * op.lookup.stride
        lines, is_real = np.broadcast_arrays(
            addresses // (LINE_BYTES // element_bytes(self.tensors[window.tensor])), is_real
        )
        lines, places = lines[is_real], np.repeat(own, is_real.sum(axis=(1, 2)))
        moves = (np.diff(lines, prepend=-1) != 0) | (np.diff(places, prepend=-1) != 0)
        return lines[moves] * len(self.tensors) + list(self.tensors).index(window.tensor), places[moves], elements

    def _thinned(self, reader: _CachePass, indexes: list[Array]) -> Array:
        """Enough of each pass's columns to meet all its lines: the ends of runs, one in each line's length, and those
        that may be next to a border."""
        window, axis = reader.window, reader.op.columns
        assert axis is not None
        columns, last = indexes[axis], window.axes[axis][-1]
        kept = ((columns + 1) % last.size < 2) | (columns % self._gap(reader) == 0)
        kept[..., [0, -1]] = True
        if last.border >= 0:
            down, across = _summed(window, indexes, last.border)
            kept |= across + down.min(axis=1, keepdims=True) < abs(last.step)
            kept |= across + down.max(axis=1, keepdims=True) >= window.borders[last.border].limit - abs(last.step)
        order = np.argsort(~kept, axis=2, kind="stable")[..., : kept.sum(axis=2).max()]
        return np.maximum.accumulate(np.take_along_axis(columns, order, axis=2), axis=2)


def _summed(window: Layout, indexes: list[Array], border: int | None = None) -> tuple[Array, Array]:
    """Addresses, or places along a border, as two terms: one that follows the rows, and the rest."""
    terms = [
        np.zeros((1, 1, 1), np.int64),
        np.full((1, 1, 1), window.offset if border is None else window.borders[border].start),
    ]
    for axis, index in zip(window.axes, indexes, strict=True):
        term, weight = int(index.shape[1] == 1), 1
        for digit in reversed(axis):
            if factor := digit.stride if border is None else digit.step * (digit.border == border):
                terms[term] = terms[term] + index // weight % digit.size * factor
            weight *= digit.size
    return terms[0], terms[1]


def _misses(tags: Array, places: Array, length: int, size: int) -> Array:
    """At each of a sample's `size` places, of which each core has `length`. A lookup misses unless the one before it
    in its place of its core's cache had the same tag."""
    order = np.argsort(places, kind="stable")
    order = order[np.argsort((tags[order] % CACHE_LINES).astype(np.uint8), kind="stable")]
    tags, places = tags[order], places[order]
    missed = (np.diff(tags, prepend=-1) != 0) | (np.diff(places // length, prepend=-1) != 0)
    return np.bincount(places[missed], minlength=size)


def lines_touched(digits: list[tuple[float, int]], width: int) -> float:
    """The cache lines that a walk touches."""
    span, pieces = float(width), 1.0
    for size, stride in sorted(digits, key=lambda digit: digit[1]):
        if stride * width <= span + LINE_BYTES:
            span += (size - 1) * stride * width
        else:
            pieces *= size
    return pieces * ((span - width) / LINE_BYTES + 1 if span % LINE_BYTES else span / LINE_BYTES)


def uncached_share(digits: list[tuple[float, int]], shift: int, width: int) -> float:
    """The share of a walk's cache lines that the same walk, `shift` elements away, has not fetched."""
    shared, line = 1.0, LINE_BYTES // width
    for size, stride in sorted((digit for digit in digits if digit[1]), key=lambda digit: -digit[1]):
        steps = round(shift / stride)
        shift -= steps * stride
        shared *= max(0.0, 1 - abs(steps) / (size + line // stride))
    return 1 - shared * max(0.0, 1 - abs(shift) / line)
