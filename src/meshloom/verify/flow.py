"""Which store each load of some loops gets its value from."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import islpy as isl

from meshloom.verify.findings import Undecided


class TimedAccess(NamedTuple):
    """In isl's notation: at each `point` of which the `facts` hold, statement number `place` touches a
    `cell` of a `memory`, at `time`. Within it, loads have the `order` 0, and stores follow."""

    point: str
    memory: str
    cell: str
    facts: str
    place: int
    time: tuple[str, ...]
    order: int

    @property
    def setting(self) -> tuple[object, ...]:
        """The same for two that touch one cell in each run of one block."""
        return self.point.partition("[")[2], self.cell, self.facts, self.time[:-1]


def flow(accesses: Sequence[TimedAccess]) -> tuple[isl.UnionMap, isl.UnionMap]:
    """From each load to the last store of its cell; and from each that has no such store, to its cell.

    Most loads follow a store of the same cell in their own block, with no store to that memory between the two in the
    text. isl is asked only about the others.
    """
    latest: dict[str, TimedAccess] = {}
    near, far = list[str](), list[TimedAccess]()
    for access in sorted(accesses, key=lambda each: (each.place, each.order)):
        if access.order:
            latest[access.memory] = access
        elif (store := latest.get(access.memory)) and store.setting == access.setting:
            near.append(f"{access.point} -> {store.point} : {access.facts}")
        else:
            far.append(access)
    asked = [load for load in far if load.memory in latest]
    stores = [each for each in accesses if each.order and any(load.memory == each.memory for load in asked)]
    sources = _last_stores(_cells(asked), _cells(stores), _times([*asked, *stores])) if asked else union([])
    return sources.union(union(near)), _cells(far).subtract_domain(sources.domain())


def union(parts: Iterable[str]) -> isl.UnionMap:
    return isl.UnionMap(f"{{ {'; '.join(parts)} }}")


def _cells(accesses: Iterable[TimedAccess]) -> isl.UnionMap:
    return union(f"{each.point} -> {each.memory}[{each.cell}] : {each.facts}" for each in accesses)


def _times(accesses: Sequence[TimedAccess]) -> isl.UnionMap:
    length = max(len(each.time) for each in accesses)
    times = ((each, [*each.time, *"0" * (length - len(each.time)), str(each.order)]) for each in accesses)
    return union(f"{each.point} -> [{', '.join(time)}]" for each, time in times)


def _last_stores(reads: isl.UnionMap, writes: isl.UnionMap, times: isl.UnionMap) -> isl.UnionMap:
    """From each load to the last store of its element before it, if there is one.

    isl's search for those can lose stores where strides nest, so plain operations on sets check what it finds.
    """
    accesses = isl.UnionAccessInfo.from_sink(reads).set_must_source(writes).set_schedule_map(times)
    last, clock = accesses.compute_flow().get_must_dependence().reverse(), isl.MultiUnionPwAff.from_union_map(times)
    earlier = reads.apply_range(writes.reverse()).lex_gt_at_multi_union_pw_aff(clock)
    rivals = last.range_product(earlier).range().unwrap()
    is_exact = last.is_subset(earlier) and earlier.domain().is_subset(last.domain())
    if not is_exact or not rivals.lex_lt_at_multi_union_pw_aff(clock).is_empty():
        raise Undecided("isl does not find the last store before each load of the rescheduled loops")
    return last
