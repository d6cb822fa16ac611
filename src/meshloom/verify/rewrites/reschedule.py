"""Statement instances run in another order, or keep their values in other places, and every value still flows the same.

The witness pairs each new instance with an old one. The pairing must be one to one, and the two must apply the same
operations. Then isl finds, on each side, the store that every load gets its value from, and the last store to each
element that is used later. If those agree, by induction on the order all values do. A new statement that only
copies a value needs no partner: it is looked through.

An index that data decide may be any of its axis. A store that data decide also counts as a load of what it may keep.
"""

from collections.abc import Iterator, Mapping
from itertools import zip_longest
from typing import NamedTuple

import islpy as isl

from meshloom.ir import walk
from meshloom.ir.function import Apply, ArrayVar, Assign, Check, Const, Expr, For, Function, Load, Stmt, Store, Var
from meshloom.ir.precision import Precision
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.workload import Options, Workload
from meshloom.verify import instances
from meshloom.verify.findings import Findings, Refuted, Undecided, require
from meshloom.verify.flow import TimedAccess, flow, union
from meshloom.verify.instances import (
    Coefficients,
    Occurrence,
    count,
    indexes,
    integer_text,
    scalar_uses,
    scaled,
    sum_of,
    text,
)
from meshloom.verify.steps import functions

Location = Var | Load
_END = 2**31
_WIDENED = [Precision.Int32, Precision.Int64]
MAX_COPIES = 16
"""How many copies in a row a value is followed through."""


class _AccessPair(NamedTuple):
    """An access on the old side and on the new."""

    places: tuple[Location, Location]
    writes: bool


def check(before: Workload, step: Rewrite, options: Options, findings: Findings) -> None:
    before, after = functions(before, step.result)
    require(not options.as_written, "a loop is rescheduled, against the options")
    old, new, rest = instances.changed(before, after)
    try:
        flows = _Flows((before, after), old, new, step.witness)
        flows.compare(instances.needed(before, rest))
    except isl.Error as error:
        raise Undecided(f"isl cannot read the rescheduled loops: {error}") from None
    findings.steps += len(flows.pairing)


class _Flows:
    """Each access is a statement of its own to isl, with the same name on both sides."""

    def __init__(
        self, sides: tuple[Function, Function], old: range, new: range, witness: Mapping[str, tuple[int | str, ...]]
    ) -> None:
        self.sides, self.constants = sides, instances.sizes(sides[0])
        self.arrays = [{array.name: array for array in side.arrays} for side in sides]
        first = count(sides[0].body[: old.start])
        olds, news = (
            list(instances.occurrences(side.body[span.start : span.stop], first, self.constants))
            for side, span in zip(sides, (old, new), strict=True)
        )
        state = scalar_uses(sides[0].body)[0] | walk.writes(sides[0].body + sides[1].body)
        require(all(state.isdisjoint(each.loops) for each in news), "a new loop takes the name of a variable")
        self.names: dict[str, str] = {}
        self.accesses: tuple[list[TimedAccess], list[TimedAccess]] = [], []
        self.pairing: list[str] = []
        self.kept: dict[str, str] = {}
        """For a store that may not happen, the load of what it then keeps."""
        self._copies: list[str] = []
        self._tags: dict[tuple[int, int, bool], str] = {}
        by_place = {each.place: each for each in olds}
        images = {each.place: _points(each).subtract(_points(each)) for each in olds}
        for own in news:
            source = by_place.get(int(witness.get(str(own.place), (-1,))[0]))
            if source is None:
                self._copy(own)
                continue
            values = {var: _value(witness.get(f"{own.place} {var}", (0, var, 1)), own) for var in source.loops}
            onto = isl.Map(f"{{ [{_vector(own)}] -> [{', '.join(map(text, values.values()))}] : {_facts(own)} }}")
            once = onto.is_injective() and onto.range().is_disjoint(images[source.place])
            require(once, f"an instance of the statement at line {source.statement.span.line} runs twice")
            images[source.place] = images[source.place].union(onto.range())
            self._match(source, own, values)
        for each in olds:
            require(
                images[each.place].is_equal(_points(each)), f"line {each.statement.span.line} runs for other indexes"
            )

    def _copy(self, own: Occurrence) -> None:
        """A statement that stands for none of the source's may only move a value, whole, within its arrays."""
        copy, known = own.statement, {**self.constants, **indexes(own.loops)}
        fault = f"the statement at line {copy.span.line} stands for none of the source's"
        if not isinstance(copy, Assign | Store) or not isinstance(copy.value, Location):
            raise Refuted(fault)
        places = copy.value, _target(copy)
        formats = [_format(place, self.arrays[1]) for place in places]
        require(formats[0] is formats[1] or formats == _WIDENED, fault)
        load, store = (f"Copy{own.place}_{side}[{_vector(own)}]" for side in (0, 1))
        for writes, (place, point) in enumerate(zip(places, (load, store), strict=True)):
            axes = [_axis(each, known) or "" for each in _index(place)]
            require(all(axes) and _name(place) not in known, fault)
            shape = self.arrays[1][place.array].shape if isinstance(place, Load) else ()
            inside = _points(
                own._replace(facts=tuple(f"0 <= {axis} < {length}" for axis, length in zip(axes, shape, strict=True)))
            )
            require(_points(own).is_subset(inside), f"a copy at line {copy.span.line} leaves its array")
            memory = self._memory(_name(place))
            self.accesses[1].append(
                TimedAccess(point, memory, ", ".join(axes), _facts(own), own.place, own.time, writes)
            )
            self.pairing.append(f"{point} -> {point}")
        self._copies.append(f"{store} -> {load}")

    def _through_copies(self, sources: isl.UnionMap) -> isl.UnionMap:
        """Gives a load of what a copy stored the source of the copy's own load."""
        copies = union(self._copies)
        onward, sources = copies.apply_range(sources), sources.subtract_domain(copies.range())
        for _ in range(MAX_COPIES):
            if (further := sources.apply_range(onward)).is_empty():
                return sources
            sources = sources.subtract_range(copies.domain()).union(further)
        raise Undecided(f"a value goes through more than {MAX_COPIES} copies")

    def _match(self, old: Occurrence, new: Occurrence, values: dict[str, Coefficients]) -> None:
        known = {**self.constants, **values}, {**self.constants, **indexes(new.loops)}
        pairs = list(_Comparison(known, self.arrays).statements(old.statement, new.statement))
        if not old.simple:
            _check_renaming(pairs, known, old)
        exposed, assigned = scalar_uses([old.statement])
        for number, pair in enumerate(pairs):
            place = pair.places[0]
            is_scalar, is_sure = isinstance(place, Var), _name(place) in assigned
            if pair.writes:
                tag = self._access(old, new, values, pair, number, writes=True)
                if not (is_sure or (old.simple and all(_axis(each, known[0]) for each in _index(place)))):
                    self.kept[tag] = self._access(old, new, values, pair, number, writes=False)
            elif not is_scalar or _name(place) in exposed:
                self._access(old, new, values, pair, number, writes=False)

    def _access(
        self,
        old: Occurrence,
        new: Occurrence,
        values: dict[str, Coefficients],
        pair: _AccessPair,
        number: int,
        writes: bool,
    ) -> str:
        """Notes an access on both sides, with a further variable for each axis that data decide."""
        is_first = (old.place, number, writes) not in self._tags
        tag = self._tags.setdefault((old.place, number, writes), f"A{len(self._tags)}")
        copy = f"{tag}_at{new.place}"
        for side, (own, place, name) in enumerate(zip((old, new), pair.places, (tag, copy), strict=True)):
            known, axes, free = {**self.constants, **indexes(own.loops)}, [], dict[str, int]()
            shape = self.arrays[side][place.array].shape if isinstance(place, Load) else ()
            for each, length in zip(_index(place), shape, strict=True):
                if (axis := _axis(each, known)) is None:
                    free[f"x{len(free)}"] = length
                axes.append(axis or f"x{len(free) - 1}")
            point = f"{name}[{', '.join(filter(None, [_vector(own), *free]))}]"
            facts = " and ".join([_facts(own), *(f"0 <= {each} < {length}" for each, length in free.items())])
            if side or is_first:
                cell, order = (self._memory(_name(place)), ", ".join(axes)), (number + 1) * writes
                self.accesses[side].append(TimedAccess(point, *cell, facts, own.place, own.time, order))
        self.pairing.append(f"{point} -> {tag}[{', '.join([*map(text, values.values()), *free])}] : {facts}")
        return tag

    def _memory(self, name: str) -> str:
        return self.names.setdefault(name, f"M{len(self.names)}")

    def compare(self, needed: set[str]) -> None:
        """`needed` are the scalars and arrays that are used afterwards."""
        for name in sorted(needed & self.names.keys()):
            shape = self.arrays[0][name].shape if name in self.arrays[0] else ()
            axes = ", ".join(f"x{axis}" for axis in range(len(shape)))
            point = f"End{self.names[name]}[{axes}]"
            facts = [f"0 <= x{axis} < {each}" for axis, each in enumerate(shape)]
            self.pairing.append(f"{point} -> {point}")
            for own in self.accesses:
                own.append(
                    TimedAccess(point, self.names[name], axes, " and ".join(facts) or "true", _END, (str(_END),), 0)
                )
        pairing, found = union(self.pairing), []
        for side, own in enumerate(self.accesses):
            sources, untouched = flow(own)
            found.append((sources.apply_range(pairing) if side else sources).union(untouched))
        # Both go from the new loads to the old stores. That needs no inverse of the pairing, whose strides slow isl.
        found = [pairing.apply_range(found[0]), self._through_copies(found[1]) if self._copies else found[1]]
        used = self._used(found[0].union(found[1]))
        for one, other in (found, found[::-1]):
            if wrong := sorted(load for load, _ in _ends(one.subtract(other)) if load in used):
                raise Refuted(self._fault(wrong[0]))

    def _used(self, sources: isl.UnionMap) -> set[str]:
        """The loads, but for those of what a store keeps where nothing ever loads that."""
        ends = list(_ends(sources))
        used = {load for load, _ in ends} - set(self.kept.values())
        while more := {self.kept[store] for load, store in ends if load in used and store in self.kept} - used:
            used |= more
        return used

    def _fault(self, load: str) -> str:
        for name, memory in self.names.items():
            if load == f"End{memory}":
                return f"after rescheduling, '{name}' is left with the value of another store"
        place = next(key[0] for key, tag in self._tags.items() if tag == load)
        line = list(walk.statements(self.sides[0].body))[place].span.line
        return f"after rescheduling, a load at line {line} gets the value of another store"


class _Comparison:
    """Walks two statements side by side, and gives their accesses. `known` has the affine variables of each."""

    def __init__(
        self, known: tuple[Mapping[str, Coefficients], Mapping[str, Coefficients]], arrays: list[dict[str, ArrayVar]]
    ) -> None:
        self.known, self.arrays = known, arrays
        self.inner: set[str] = set()

    def statements(self, old: Stmt, new: Stmt) -> Iterator[_AccessPair]:
        self.fault = f"the statement at line {old.span.line} is changed"
        if isinstance(old, Assign | Store) and isinstance(new, Assign | Store):
            yield from self._expressions(old.value, new.value)
            yield from self._places(_target(old), _target(new), writes=True)
            return
        require(type(old) is type(new), self.fault)
        for pair in zip(walk.operands(old), walk.operands(new), strict=True):
            yield from self._expressions(*pair)
        require(not isinstance(old, Check) or (isinstance(new, Check) and old.message == new.message), self.fault)
        outside = self.inner
        if isinstance(old, For) and isinstance(new, For):
            require(
                (old.var, old.step) == (new.var, new.step) and all(old.var not in each for each in self.known),
                self.fault,
            )
            self.inner = outside | {old.var}
        for blocks in zip(walk.blocks(old), walk.blocks(new), strict=True):
            require(len(blocks[0]) == len(blocks[1]), self.fault)
            for first, second in zip(*blocks, strict=True):
                yield from self.statements(first, second)
        self.inner = outside

    def _expressions(self, old: Expr, new: Expr) -> Iterator[_AccessPair]:
        sums = sum_of(old, self.known[0]), sum_of(new, self.known[1])
        if sums != (None, None):
            require(sums[0] == sums[1], self.fault)
        elif isinstance(old, Apply) and isinstance(new, Apply):
            require((old.op, len(old.args)) == (new.op, len(new.args)), self.fault)
            for pair in zip(old.args, new.args, strict=True):
                yield from self._expressions(*pair)
        elif isinstance(old, Location) and isinstance(new, Location) and self.inner.isdisjoint(map(_name, (old, new))):
            yield from self._places(old, new, writes=False)
        else:
            require(isinstance(old, Const | Var) and repr(old) == repr(new), self.fault)

    def _places(self, old: Location, new: Location, writes: bool) -> Iterator[_AccessPair]:
        """Affine indexes may differ, as the flow of values settles those. The others must be the same."""
        formats, decided = [_format(old, self.arrays[0]), _format(new, self.arrays[1])], list[list[tuple[Expr, int]]]()
        for place, known, arrays in zip((old, new), self.known, self.arrays, strict=True):
            if isinstance(place, Var):
                require(place.name not in arrays and place.name not in known, self.fault)
                decided.append([])
            else:
                axes = zip(place.index, arrays[place.array].shape, strict=True)
                decided.append([(each, length) for each, length in axes if not _axis(each, known)])
        # A store that does not fit its array stops the run, as an integer that does not fit the design does.
        narrows = isinstance(old, Var) and formats == [Precision.Int64, Precision.Int32]
        widens = formats == _WIDENED and not writes
        require(formats[0] is formats[1] or narrows or widens, f"{self.fault}: it keeps a value in another format")
        for first, second in zip_longest(*decided):
            require(first and second and first[1] == second[1], self.fault)
            yield from self._expressions(first[0], second[0])
        yield _AccessPair((old, new), writes)


def _check_renaming(pairs: list[_AccessPair], known: tuple[Mapping[str, Coefficients], ...], own: Occurrence) -> None:
    """Inside a statement that data steer, the same accesses must meet as before: what it writes may only take another
    name, and further indexes in front that are the same throughout."""
    written = [{_name(pair.places[side]) for pair in pairs if pair.writes} for side in (0, 1)]
    moves = set()
    for old, new in (pair.places for pair in pairs):
        if _name(old) in written[0] or _name(new) in written[1]:
            sums = [[sum_of(each, own) for each in _index(place)] for place, own in zip((old, new), known, strict=True)]
            extra = len(sums[1]) - len(sums[0])
            alike = extra >= 0 and sums[1][extra:] == sums[0]
            moves.add((_name(old), _name(new), repr([sorted((each or {}).items()) for each in sums[1][:extra]]), alike))
    one_to_one = len({old for old, *_ in moves}) == len({new for _, new, *_ in moves}) == len(moves)
    require(
        one_to_one and all(alike for *_, alike in moves),
        f"the accesses in line {own.statement.span.line} meet in other ways",
    )


def _axis(index: Expr, known: Mapping[str, Coefficients]) -> str | None:
    """An index that is affine, or the remainder of such by a constant, as a line buffer's is."""
    is_ring = isinstance(index, Apply) and index.op == "mod" and sum_of(index.args[0], known) is not None
    return integer_text(index, known) if is_ring or sum_of(index, known) is not None else None


def _value(hint: tuple[int | str, ...], own: Occurrence) -> Coefficients:
    known = indexes(own.loops)
    return scaled(
        [
            ({"": 1}, int(hint[0])),
            *((known[str(var)], int(each)) for var, each in zip(hint[1::2], hint[2::2], strict=True)),
        ]
    )


def _format(place: Location, arrays: Mapping[str, ArrayVar]) -> Precision:
    if isinstance(place, Load):
        return arrays[place.array].precision
    require(place.name not in arrays, f"'{place.name}' is an array and a scalar")
    return Precision.Fp32 if place.kind == "float" else Precision.Int64


def _target(statement: Assign | Store) -> Location:
    return statement.target if isinstance(statement, Assign) else Load(statement.array, statement.index, statement.span)


def _name(place: Location) -> str:
    return place.name if isinstance(place, Var) else place.array


def _index(place: Location) -> tuple[Expr, ...]:
    return () if isinstance(place, Var) else place.index


def _vector(own: Occurrence) -> str:
    return ", ".join(f"i{level}" for level in range(len(own.loops)))


def _facts(own: Occurrence) -> str:
    return " and ".join(own.facts) or "true"


def _points(own: Occurrence) -> isl.Set:
    return isl.Set(f"{{ [{_vector(own)}] : {_facts(own)} }}")


def _ends(relation: isl.UnionMap) -> Iterator[tuple[str, str]]:
    """The names on the two sides of each part that is not empty. A new access goes by its partner's."""
    parts = relation.get_map_list()
    for part in (parts.get_at(at) for at in range(parts.n_map())):
        if not part.is_empty():
            load, store = (str(part.get_tuple_name(end)) for end in (isl.dim_type.in_, isl.dim_type.out))
            yield load.partition("_at")[0], store
