"""Searches for another order of a nest's statement instances: interchange, distribution, fusion and wavefronts.

It works from the outermost level in, as Allen and Kennedy's vectoriser does. Pieces on a cycle of the dependences that
are left must share the next loop, for which each offers one of its own. Other pieces are distributed, and fused again
where that pays. A rough count of cycles ranks the orders; the mapper's model has the last word.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from itertools import islice, product
from math import ceil, inf
from typing import Literal, NamedTuple

import islpy as isl

from meshloom.analysis.polyhedra import Piece, common_loops, dependences, may_meet, pairs, users
from meshloom.ir import walk
from meshloom.ir.affine import Affine, single
from meshloom.ir.function import Apply, Assign, Expr, Store, Var
from meshloom.ir.ops import OPS
from meshloom.ir.precision import Precision

MAX_QUESTIONS = 4000
"""Questions put to isl in one search."""
_MAX_OPTIONS = 6
_MAX_SHIFT = 4
_UNROLLED = 3
"""About what unrolling gains a loop that only gathers."""
_SKEWS = range(1, 5)
_KEEP_ORDER = 1.02
"""A loop other than the source's must gain this much."""
_KEEP_TOGETHER = 1.15
"""So must distributing one of the source's loops, since what passes between the parts then needs more storage."""

Freedom = Literal["any", "in order", "one nest"]
"""Any order; or loops are only fused and distributed; or they are fused wherever that is legal."""


class Outline(NamedTuple):
    """What the search knows of the chip: its `lanes`, the `latency` from a store to a load that waits for it, and how
    many `instances` a parallel outer loop is likely to get. Its `integers` are of the design's width, a memory unit
    has `memory` bytes, and the `rounded` arrays keep less than a scalar."""

    lanes: int
    latency: int
    instances: int
    integers: Precision
    memory: int
    rounded: frozenset[str] = frozenset()


class Band(NamedTuple):
    """One loop, whose index in each piece is its row, round `children`. It may be `parallel`; or it `gathers` into one
    element of an array, which a scalar can stand in for."""

    rows: dict[Piece, Affine]
    children: tuple["Band | Piece", ...]
    parallel: bool
    gathers: bool = False


class _RankedOrder(NamedTuple):
    """Loops and pieces in a row, with their cycles on one lane, and with lanes on the best loop."""

    nodes: tuple[Band | Piece, ...]
    narrow: float
    cycles: float


class _OuterRows(NamedTuple):
    """For each piece of a group, the rows outside and the variables that those leave free. `sample` has a typical
    value of each row, and `company` all the pieces in the loop outside."""

    pieces: tuple[Piece, ...]
    rows: tuple[tuple[Affine, ...], ...]
    free: tuple[tuple[str, ...], ...]
    sample: tuple[int, ...]
    company: tuple[Piece, ...] = ()

    def only(self, places: Sequence[int]) -> "_OuterRows":
        pieces, rows, free = (tuple(each[at] for at in places) for each in self[:3])
        return _OuterRows(pieces, rows, free, self.sample, self.company)  # type: ignore[arg-type]


class _Option(NamedTuple):
    rows: tuple[Affine, ...]
    used: tuple[str, ...]


_IMPOSSIBLE = _RankedOrder((), inf, inf)


class _BudgetSpent(Exception):
    pass


def best_schedule(
    pieces: Sequence[Piece], outline: Outline, tied: bool, leading: Mapping[Piece, str] = {}, freedom: Freedom = "any"
) -> tuple[tuple[Band | Piece, ...], float]:
    """The loops and their rough cycles; none, if the search runs out of steps. If `tied`, the pieces that use a
    private scalar stay together in the loops that it is private to, so it needs no copies. A piece's
    `leading` variable, if it has one, is that of its outermost loop."""
    try:
        found = _Scheduler(pieces, outline, ties(pieces) if tied else {}, leading, freedom).sequence(_outermost(pieces))
    except _BudgetSpent:
        found = _IMPOSSIBLE
    return found.nodes, found.cycles


def in_one_pass(pieces: Sequence[Piece], outline: Outline, leading: Mapping[Piece, str]) -> tuple[Band | Piece, ...]:
    """An order in which some pieces share an outer loop: for each, that over its `leading` variable. So do those that
    were in such a loop or must run between two of these. The rest go before and after. Empty if there is none."""
    scheduler, at = _Scheduler(pieces, outline, {}, leading), _outermost(pieces)
    outer = {loop for piece, var in leading.items() for loop in piece.loops if loop.var == var}
    places = range(len(pieces))
    core = {place for place in places if pieces[place] in leading or outer.intersection(pieces[place].loops[:1])}
    with suppress(_BudgetSpent):
        reach = scheduler.reach(at)
        earlier = {place for place in places if reach[place] & core}
        core = earlier & set().union(*(reach[place] for place in core))
        before, inside, after = (at.only(sorted(each)) for each in (earlier - core, core, set(places) - earlier))
        orders = scheduler.sequence(before), scheduler.band(inside), scheduler.sequence(after)
        if all(each.cycles < inf for each in orders):
            return tuple(node for each in orders for node in each.nodes)
    return ()


def _outermost(pieces: Sequence[Piece]) -> _OuterRows:
    free = tuple(tuple(loop.var for loop in piece.loops) for piece in pieces)
    return _OuterRows(tuple(pieces), ((),) * len(pieces), free, ())


Ties = Mapping[tuple[Piece, Piece], set[str]]


def ties(pieces: Sequence[Piece]) -> Ties:
    """For two pieces that share private scalars, the variables of the loops that those are private to."""
    found: dict[tuple[Piece, Piece], set[str]] = defaultdict(set)
    for variable, uses in users(pieces).items():
        for (a, touch), (b, _) in product(uses, repeat=2):
            if a is not b and variable.private and not touch.axes:
                found[a, b] |= {loop.var for loop in variable.private}
    return dict(found)


class _Scheduler:
    def __init__(
        self,
        pieces: Sequence[Piece],
        outline: Outline,
        tied: Ties,
        leading: Mapping[Piece, str],
        freedom: Freedom = "any",
    ) -> None:
        self._ties, self._leading, self._freedom = tied, leading, freedom
        self.outline, self.steps, self._users = outline, 0, users(pieces)
        self._all = {(a, b): dependences(a, b) for a, b in product(pieces, repeat=2)}
        self.left, self.some, self.extent = cache(self._left), cache(self._some), cache(self._extent)
        self.sequence, self.band = cache(self._sequence), cache(self._band)

    def _spend(self) -> None:
        self.steps += 1
        if self.steps > MAX_QUESTIONS:
            raise _BudgetSpent

    def _left(self, a: Piece, b: Piece, first: tuple[Affine, ...], second: tuple[Affine, ...]) -> isl.Set | None:
        """The dependences from `a` to `b` that the outer rows do not carry."""
        if not first:
            return self._all[a, b]
        if (outer := self.left(a, b, first[:-1], second[:-1])) is None:
            return None
        self._spend()
        found = outer.intersect(pairs(a, b, f"{a.text(first[-1], 'a')} = {b.text(second[-1], 'b')}"))
        return None if found.is_empty() else found

    def _some(self, a: Piece, b: Piece, first: tuple[Affine, ...], second: tuple[Affine, ...], sign: str) -> bool:
        """Whether a dependence that is left has its last rows in that order."""
        if (left := self.left(a, b, first[:-1], second[:-1])) is None:
            return False
        self._spend()
        return not left.is_disjoint(pairs(a, b, f"{a.text(first[-1], 'a')} {sign} {b.text(second[-1], 'b')}"))

    def _extent(self, piece: Piece, rows: tuple[Affine, ...], sample: tuple[int, ...]) -> range:
        """The values of the last row, where those outside it have the sample's."""
        self._spend()
        points = piece.points(*(f"{piece.text(row, 'a')} = {value}" for row, value in zip(rows, sample, strict=False)))
        if points.is_empty():
            return range(0)
        row = isl.Aff(f"{{ [{', '.join(piece.names('a'))}] -> [{piece.text(rows[-1], 'a')}] }}")
        steps = [abs(loop.step) for loop in piece.loops if rows[-1].unknowns == [loop.var]]
        return range(points.min_val(row).to_python(), points.max_val(row).to_python() + 1, *steps)

    def _depends(self, at: _OuterRows, a: int, b: int) -> bool:
        return bool(self._tied(at, a, b)) or self.left(at.pieces[a], at.pieces[b], at.rows[a], at.rows[b]) is not None

    def _tied(self, at: _OuterRows, a: int, b: int) -> set[str]:
        return self._ties.get((at.pieces[a], at.pieces[b]), set()).intersection(at.free[a])

    def reach(self, at: _OuterRows) -> list[set[int]]:
        """For each piece, itself and those that must follow it."""
        places = range(len(at.pieces))
        reach = [{b for b in places if a == b or self._depends(at, a, b)} for a in places]
        for via, a in product(places, repeat=2):
            reach[a] |= reach[via] if via in reach[a] else set()
        return reach

    def _components(self, at: _OuterRows) -> list[list[int]]:
        """The pieces that lie on a cycle together, in an order that keeps the dependences. One as deep as the last
        comes next, or else the shallowest, so that nothing stands between nests that could be fused."""
        places, reach = range(len(at.pieces)), self.reach(at)
        pending = list(dict.fromkeys(tuple(b for b in places if b in reach[a] and a in reach[b]) for a in places))
        found, depths, last = [], {one: max(len(at.free[place]) for place in one) for one in pending}, 0
        while pending:
            free = (one for one in pending if not any(one[0] in reach[other[0]] for other in pending if other != one))
            ready = min(free, key=lambda one: (depths[one] != last, depths[one]))
            last = depths[ready]
            pending.remove(ready)
            found.append(list(ready))
        return found

    def _sequence(self, at: _OuterRows) -> _RankedOrder:
        groups: list[tuple[list[int], _RankedOrder]] = []
        for component in self._components(at):
            if len(component) == 1 and not at.free[component[0]]:
                own = _RankedOrder((at.pieces[component[0]],), 0, 0)
            elif (own := self.band(at.only(component))).cycles == inf:
                return _IMPOSSIBLE
            if groups:
                before, apart = groups[-1]
                fused = self.band(at.only(both := sorted(before + component)))
                pays = fused.cycles <= apart.cycles + own.cycles
                if (self._freedom == "one nest" and fused.cycles < inf) or (
                    pays and self._is_even(at.only(both), fused)
                ):
                    groups[-1] = both, fused
                    continue
            groups.append((component, own))
        if len(groups) > 1 and all(common_loops(at.pieces[0], piece) > len(at.sample) for piece in at.pieces):
            whole = self.band(at)
            is_near = whole.cycles <= _KEEP_TOGETHER * sum(ranked.cycles for _, ranked in groups)
            if is_near and (not _has_a_sum(whole) or self._is_even(at, whole)):
                return whole
        nodes = tuple(node for _, ranked in groups for node in ranked.nodes)
        return _RankedOrder(nodes, *(max(1, sum(ranked[field] for _, ranked in groups)) for field in (1, 2)))  # type: ignore[misc]

    def _is_even(self, at: _OuterRows, fused: _RankedOrder) -> bool:
        """Whether a loop has about the same range for all its pieces, so that its guards seldom fail. A guard
        round a loop would cost the lanes outside it, so sums and pieces of different depths must have the very same."""
        (band,) = fused.nodes
        assert isinstance(band, Band)
        ranges = {
            self.extent(piece, (*rows, band.rows[piece]), at.sample)
            for piece, rows in zip(at.pieces, at.rows, strict=True)
        }
        may_differ = len(set(map(len, at.free))) == 1 and not _has_a_sum(fused)
        return all(ranges) and all(
            max(ends) - min(ends) <= _MAX_SHIFT * len(ranges) * may_differ
            for ends in ([each.start for each in ranges], [each.stop for each in ranges])
        )

    def _band(self, at: _OuterRows) -> _RankedOrder:
        """The best loop that all of a group can share."""
        best = _IMPOSSIBLE
        for option in self._first_options(at) if all(at.free) else ():
            if (ranked := self._ranked(at, option)).cycles * _KEEP_ORDER < best.cycles:
                best = ranked
        first = best.nodes[0] if best.nodes and self._freedom == "any" else None
        for option in self._wavefronts(at) if isinstance(first, Band) and not first.parallel else ():
            if (ranked := self._ranked(at, option)).cycles * _KEEP_ORDER < best.cycles:
                best = ranked
        return best

    def _first_options(self, at: _OuterRows) -> Iterator[_Option]:
        """A few; and if there are more, also those in which all the pieces take their second loop, or their third."""
        found = list(islice(self._options(at, _Option((), ())), _MAX_OPTIONS))
        yield from found
        for level in range(1, min(map(len, at.free))) if len(found) == _MAX_OPTIONS else ():
            alike = at._replace(free=tuple(free[level : level + 1] for free in at.free))
            yield from (option for option in self._options(alike, _Option((), ())) if option not in found)

    def _options(self, at: _OuterRows, chosen: _Option) -> Iterator[_Option]:
        """A loop of each piece, such that no dependence runs backwards."""
        new = len(chosen.rows)
        if new == len(at.pieces):
            yield chosen
            return
        piece = at.pieces[new]
        offered = [self._leading[piece]] if piece in self._leading and not at.sample else at.free[new]
        offered = offered if self._freedom == "any" else offered[:1]
        for loop in (loop for loop in piece.loops if loop.var in offered):
            row = single(loop.var).times(1 if loop.step > 0 else -1)
            tied = ((self._tied(at, old, new), used) for old, used in enumerate(chosen.used))
            if any(names and (used != loop.var or used not in names) for names, used in tied):
                continue
            shifts = [self._shift(at, old, chosen.rows[old], new, row) for old in range(new)]
            rows = (*chosen.rows, row.shifted(max([0, *shifts])))
            ends = [(a, b) for old in range(new + 1) for a, b in {(old, new), (new, old)}]
            if not any(self._ordered(at, rows, a, b, ">") for a, b in ends):
                yield from self._options(at, _Option(rows, (*chosen.used, loop.var)))

    def _shift(self, at: _OuterRows, old: int, first: Affine, new: int, second: Affine) -> int:
        """How late a piece must run to share a loop with an earlier one, if a few iterations do."""
        a, b = at.pieces[old], at.pieces[new]
        left = self.left(a, b, at.rows[old], at.rows[new])
        if self._tied(at, old, new) or left is None:
            return first.const if self._tied(at, old, new) else 0
        self._spend()
        gap = f"{a.text(first, 'a')} - {b.text(second, 'b')}"
        shift: int = left.max_val(isl.Aff(f"{{ [{', '.join(a.names('a') + b.names('b'))}] -> [{gap}] }}")).to_python()
        return shift if shift - first.const <= _MAX_SHIFT else 0

    def _ordered(self, at: _OuterRows, rows: tuple[Affine, ...], a: int, b: int, sign: str) -> bool:
        return self.some(at.pieces[a], at.pieces[b], (*at.rows[a], rows[a]), (*at.rows[b], rows[b]), sign)

    def _wavefronts(self, at: _OuterRows) -> Iterator[_Option]:
        """Sums of two or three common loops that carry all which those loops did, and so leave them parallel."""
        first, ends = at.pieces[0], list(product(range(len(at.pieces)), repeat=2))
        shared = first.loops[: min(common_loops(first, piece) for piece in at.pieces)]
        loops = [loop for loop in shared if all(loop.var in free for free in at.free) and abs(loop.step) == 1]
        for count in range(2, min(3, len(loops)) + 1):
            for factors in sorted(product(_SKEWS, repeat=count - 1), key=sum):
                row = Affine(
                    0, tuple((loop.var, each * loop.step) for loop, each in zip(loops, (*factors, 1), strict=False))
                )
                rows = (row,) * len(at.pieces)
                if any(self._ordered(at, rows, a, b, ">") for a, b in ends):
                    continue
                inner = at._replace(rows=tuple((*own, row) for own in at.rows))
                others = [(single(loop.var),) * len(rows) for loop in loops[: count - 1]]
                if not any(self._ordered(inner, each, a, b, "!=") for each in others for a, b in ends):
                    yield _Option(rows, (loops[count - 1].var,) * len(rows))
                    break

    def _ranked(self, at: _OuterRows, option: _Option) -> _RankedOrder:
        rows = tuple((*own, row) for own, row in zip(at.rows, option.rows, strict=True))
        found = [
            (len(piece.loops), self.extent(piece, own, at.sample)) for piece, own in zip(at.pieces, rows, strict=True)
        ]
        extents = [each for _, each in found if each]
        # The deepest piece has most of the work, so the sample must fall where it runs.
        longest = max(found, key=lambda each: (bool(each[1]), each[0], len(each[1])))[1] or range(1)
        count = len(
            range(
                min((each.start for each in extents), default=0),
                max((each.stop for each in extents), default=1),
                longest.step,
            )
        )
        free = tuple(
            tuple(name for name in own if name != used) for own, used in zip(at.free, option.used, strict=True)
        )
        inner = self.sequence(_OuterRows(at.pieces, rows, free, (*at.sample, longest[len(longest) // 2]), at.pieces))
        if inner.cycles == inf:
            return _IMPOSSIBLE
        carried = [(a, b) for a, b in product(range(len(rows)), repeat=2) if self._ordered(at, option.rows, a, b, "<")]
        order = {piece: place for place, piece in enumerate(_leaves(inner.nodes))}
        recurs = any(order[at.pieces[a]] >= order[at.pieces[b]] for a, b in carried)
        sums = {a for a, b in carried if a == b and self._gathers_in_scalars(at.pieces[a], at.company)}
        in_scalars = recurs and all(a == b and a in sums for a, b in carried)
        gathers = recurs and len(rows) == 1 and not free[0] and self._gathers_in_an_element(at, option.used[0])
        narrow, cycles = count * inner.narrow, count * inner.cycles
        if in_scalars or gathers:
            gain = _UNROLLED if gathers or len(sums) == len(rows) else 1
            narrow, cycles = narrow / gain, ceil(count / self.outline.lanes) * inner.narrow / gain
        elif recurs:
            wait = self.outline.latency * max(1, sum(isinstance(node, Band) for node in inner.nodes))
            narrow, cycles = narrow + count * wait, cycles + count * wait
        elif not (carried and any(free)):
            # Lanes are worth a little more on an inner loop, where they are sure to be allowed.
            cycles = min(cycles, ceil(count / self.outline.lanes) * inner.narrow * (1.2 if any(free) else 1))
        if not at.sample and (in_scalars or not carried) and _has_tiles(at.pieces, option.rows):
            cycles /= min(self.outline.instances, count)
        band = Band(dict(zip(at.pieces, option.rows, strict=True)), inner.nodes, not carried, gathers)
        return _RankedOrder((band,), narrow, cycles)

    def _gathers_in_an_element(self, at: _OuterRows, var: str) -> bool:
        """Whether a piece adds to one fp32 element in a loop, and touches it in no other way. A loop that may be empty
        must have an element of its own each time."""
        piece, (store, *rest) = at.pieces[0], at.pieces[0].body
        loop = next(loop for loop in piece.loops if loop.var == var)
        if rest or not isinstance(store, Store):
            return False
        stored = next(touch for touch in piece.touches if touch.writes)
        is_own = all(single(each.var) in stored.axes for each in piece.loops if each is not loop)
        if (loop.start.terms or loop.stop.terms or piece.guards) and not is_own:
            return False
        others = [each for each in piece.touches if each.variable == stored.variable and each.axes != stored.axes]
        same = [f"{piece.text(row, 'a')} = {piece.text(row, 'b')}" for row in at.rows[0]]
        is_still = stored.certain and not any(axis and axis.coefficient(var) for axis in stored.axes)
        is_float = (
            isinstance(store.value, Apply)
            and store.value.op in ("fadd", "fsub")
            and store.array not in self.outline.rounded
        )
        return is_still and is_float and not any(may_meet(piece, stored, each, *same) for each in others)

    def _gathers_in_scalars(self, own: Piece, company: Sequence[Piece]) -> bool:
        """A sum stays in a scalar only while what starts it and what uses it are in the loop just outside."""
        private = (touch.variable for touch in own.touches if touch.writes and touch.variable.private)
        others = {piece for variable in private for piece, _ in self._users[variable]}
        return _is_reduction(own) and others.issubset(company)


def _has_a_sum(order: _RankedOrder) -> bool:
    """Whether a loop that gathers into an element lies just inside the outer ones."""
    inner = (child for node in order.nodes if isinstance(node, Band) for child in node.children)
    return any(isinstance(child, Band) and child.gathers for child in inner)


def _leaves(nodes: Sequence[Band | Piece]) -> Iterator[Piece]:
    for node in nodes:
        yield from _leaves(node.children) if isinstance(node, Band) else (node,)


def _has_tiles(pieces: Sequence[Piece], rows: Sequence[Affine]) -> bool:
    """Whether each array that is written has an axis that only the loop moves, so that its tiles are boxes apart."""
    row_of = dict(zip(pieces, rows, strict=True))
    for variable, uses in users(pieces).items():
        if uses[0][1].axes and not variable.private and any(touch.writes for _, touch in uses):
            axes = zip(
                *([axis and axis.unknowns == row_of[piece].unknowns for axis in touch.axes] for piece, touch in uses),
                strict=True,
            )
            if not any(map(all, axes)):
                return False
    return True


def _is_reduction(piece: Piece) -> bool:
    """Whether all that a piece does is to gather into scalars, each by operations that associate."""
    targets = [each.target for each in piece.body if isinstance(each, Assign)]

    def gathers(value: Expr, target: Var) -> bool:
        if not isinstance(value, Apply) or not (OPS[value.op].associates or value.op.endswith("sub")):
            return value == target
        holding = [arg for arg in value.args if target.name in walk.reads(arg)]
        return len(holding) == 1 and gathers(holding[0], target)

    carried = [each for each in piece.body if isinstance(each, Assign) and each.target.name in walk.reads(each.value)]
    return (
        len(targets) == len(piece.body) and bool(carried) and all(gathers(each.value, each.target) for each in carried)
    )
