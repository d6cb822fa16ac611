"""A block of data, described by which elements of which value it holds."""

from collections.abc import Iterable, Iterator, Sequence
from math import prod
from typing import NamedTuple

from meshloom.ir.affine import Affine
from meshloom.verify.iteration_domain import CounterTerms
from meshloom.verify.tiling import RepeatedBox

Triple = tuple[int, int, int]


class Sum(NamedTuple):
    """Products A[i, k] * B[k, j] added up over the `k` in some tiles. `factors` are the values A and B.

    While a sum is spilled, `carried` names the buffers whose words stand for its earlier iterations.
    """

    tiles: tuple[RepeatedBox, ...]
    carried: tuple[str, ...] = ()
    factors: tuple[int, int] = (-1, -1)


PieceValue = int | Sum
"""The number that `verify.matrices` gives an expression, or a sum that may be partial."""


class Patch(NamedTuple):
    """The positions `low` <= p < `high` of a block hold `value`, from its element `at` plus `terms` of the counters."""

    low: Triple
    high: Triple
    at: Triple
    terms: tuple[CounterTerms, ...]
    value: PieceValue


class Block(NamedTuple):
    """The pieces cover the extent exactly once."""

    extent: Triple
    pieces: list[Patch]


def triple(values: Iterable[int]) -> Triple:
    batch, row, column = values
    return batch, row, column


def constants_and_terms(coordinates: Sequence[Affine]) -> tuple[Triple, tuple[CounterTerms, ...]]:
    return triple(each.const for each in coordinates), tuple(each.terms for each in coordinates)


def plus(a: Triple, b: Triple) -> Triple:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2]


def minus(a: Triple, b: Triple) -> Triple:
    return a[0] - b[0], a[1] - b[1], a[2] - b[2]


def volume(piece: Patch) -> int:
    return prod(minus(piece.high, piece.low))


def moved(pieces: Iterable[Patch], by: Triple) -> list[Patch]:
    if by == (0, 0, 0):
        return list(pieces)
    return [Patch(plus(low, by), plus(high, by), at, terms, value) for low, high, at, terms, value in pieces]


def within(pieces: Iterable[Patch], low: Triple, high: Triple) -> Iterator[Patch]:
    """The parts of the pieces that lie in a box."""
    for piece in pieces:
        (a, b, c), (x, y, z) = piece.low, piece.high
        if a >= low[0] and b >= low[1] and c >= low[2] and x <= high[0] and y <= high[1] and z <= high[2]:
            yield piece
            continue
        start, stop = triple(map(max, piece.low, low)), triple(map(min, piece.high, high))
        if start[0] < stop[0] and start[1] < stop[1] and start[2] < stop[2]:
            yield Patch(start, stop, plus(piece.at, minus(start, piece.low)), piece.terms, piece.value)


def overlaid(blocks: list[Block]) -> list[list[Patch]]:
    """Blocks of one extent, cut into boxes within which each of them is one piece."""
    cells = [[piece] for piece in blocks[0].pieces]
    for block in blocks[1:]:
        cells = [
            [*within(cell, part.low, part.high), part]
            for cell in cells
            for part in within(block.pieces, cell[0].low, cell[0].high)
        ]
    return cells


def merged(pieces: list[Patch]) -> list[Patch]:
    """Joins neighbours that continue one another, first side by side and then one above the other."""
    for axis, other in ((2, 1), (1, 2)) if len(pieces) > 1 else ():
        joined: list[Patch] = []
        for piece in sorted(pieces, key=lambda piece: (piece.low[0], piece.low[other], piece.low[axis])):
            if joined and _continues(joined[-1], piece, axis, other):
                joined[-1] = Patch(joined[-1].low, piece.high, *joined[-1][2:])
            else:
                joined.append(piece)
        pieces = joined
    return pieces


def _continues(first: Patch, second: Patch, axis: int, other: int) -> bool:
    return (
        first.high[axis] == second.low[axis]
        and (first.low[0], first.high[0]) == (second.low[0], second.high[0])
        and (first.low[other], first.high[other]) == (second.low[other], second.high[other])
        and minus(first.at, first.low) == minus(second.at, second.low)
        and first[3:] == second[3:]
    )
