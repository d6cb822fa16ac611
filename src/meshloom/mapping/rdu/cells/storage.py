"""Where each access of a phase finds its array: in buffers, a tile at a time or whole, or in DRAM."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from math import ceil, prod

from meshloom.ir.function import ArrayVar
from meshloom.mapping.lowering.dependence import Hindrance, NestAccess, distance, may_alias, memory_hindrance
from meshloom.mapping.lowering.linear import Forms
from meshloom.mapping.lowering.nest import Item, NestLoop, Put, around
from meshloom.mapping.rdu.cells.partition import Partition
from meshloom.mapping.rdu.cells.tiling import (
    Extent,
    Level,
    TileFootprint,
    fills_its_box,
    footprint,
    hull,
    is_dense,
    motions,
    moves,
    words,
)
from meshloom.mapping.rdu.cells.windows import sliding_runs
from meshloom.target.rdu import Rdu

MAX_POOLED = 8


@dataclass
class ArrayStorage:
    """Some accesses to one array. With a `box` they use buffers, and without one each has an address generator.

    Each list of `copies` is the loads that share one buffer, so that others need not wait for its banks. `stores`
    go to a further buffer if it `drains` to `window` of the array, and to the copies too if those are `coherent`.
    `fills_copies` and `fills_drain` say which are loaded first. A line buffer keeps `halo` rows for the next tile.
    A buffer is filled or drained whenever one of the first `depth` levels steps. `pools` name the memory unit of each
    buffer, if it shares that with others.
    """

    array: ArrayVar
    box: TileFootprint | None
    copies: list[list[NestAccess]]
    stores: list[NestAccess] = field(default_factory=list)
    coherent: bool = False
    drains: bool = False
    fills_copies: bool = True
    fills_drain: bool = False
    window: TileFootprint = ()
    halo: int = 0
    depth: int = 0
    pools: list[str] = field(default_factory=list)
    runs: list[list[NestAccess]] = field(default_factory=list)
    """The loads of each window that slides."""

    @property
    def per_tile(self) -> bool:
        return moves(self.box or ())


@dataclass(frozen=True)
class Rules:
    """`direct` arrays stay in DRAM, and `dead` ones are not read after the phase. A line buffer's halo takes
    `halo_slots` at most. An instance takes up to so many `rounds` of each level. `tiers` are the arrays'.
    The rest are as in `plan.Choice`."""

    target: Rdu
    forms: Forms
    levels: list[Level]
    copies: int
    direct: Collection[str]
    dead: Collection[str]
    chained: Collection[str]
    copied_in_recurrences: bool
    halo_slots: int
    is_fused: bool
    rounds: list[int]
    tiers: Mapping[str, str]
    apart: Collection[str]
    pools: int
    partition: Partition

    def slots(self, array: ArrayVar, size: int) -> int:
        """How many blocks of `size` elements a memory unit holds."""
        return self.target.pmu.bytes // ceil(size * array.precision.bytes)

    def holds(self, array: ArrayVar, box: TileFootprint) -> bool:
        if array.name in self.direct or not all(array.shape):
            return False
        return self.slots(array, words(box)) > moves(box) or (array.name in self.chained and not moves(box))

    def units(self, array: ArrayVar, size: int) -> int:
        """The length of the chain of memory units for one block of `size` elements."""
        return ceil(size * array.precision.bytes / self.target.pmu.bytes)


def arrange(
    found: list[NestAccess], arrays: dict[str, ArrayVar], rules: Rules
) -> tuple[list[ArrayStorage], Hindrance | None]:
    """The storage of all accesses, and the store that keeps the tiles in order, if one does."""
    by_array: dict[str, list[NestAccess]] = defaultdict(list)
    for access in found:
        by_array[access.array].append(access)
    storages, hindrance = [], None
    for name, own in by_array.items():
        if stores := [access for access in own if access.writes]:
            box = _private_box(own, arrays[name], rules)
            if box is None and any(level.chunks > 1 for level in rules.levels):
                hindrance = Hindrance.of_store(stores[0])
            storages.append(_written(own, arrays[name], box, rules))
        else:
            storages += _read_only(own, arrays[name], rules)
    for each in (each for each in storages if each.box and each.per_tile):
        moved = _moved_by(each)
        each.depth = moved[-1] + 1 if rules.is_fused and not each.stores else len(rules.levels)
    if rules.pools:
        _pool(storages, rules)
    return storages, hindrance


def _moved_by(storage: ArrayStorage) -> list[int]:
    """The levels that move its box."""
    return [at for at, steps in enumerate(zip(*motions(storage.box or ()), strict=True)) if any(steps)]


def _pool(storages: list[ArrayStorage], rules: Rules) -> None:
    """Small boxes in DRAM that are seldom used, and move together, share memory units. Each unit serves the loads of a
    run of cells, so that their values can share a net too. Partial results wait in one for the instance's last tile,
    and then leave in whole bursts."""

    def alike(found: list[ArrayStorage]) -> list[ArrayStorage]:
        small = (each for each in found if each.box and rules.slots(each.array, words(each.box)) >= 2 * MAX_POOLED)
        kinds = defaultdict[object, list[ArrayStorage]](list)
        for each in (each for each in small if not each.halo and rules.tiers[each.array.name] != "sram"):
            kinds[rules.tiers[each.array.name], *_moved_by(each)].append(each)
        return max(kinds.values(), key=lambda kind: sum(len(own_accesses(each)) for each in kind), default=[])[
            :MAX_POOLED
        ]

    read = alike([each for each in storages if not each.stores and _are_seldom(own_accesses(each))])
    loads = {load.item for each in read for load in own_accesses(each)}
    order, places = rules.partition.order, dict[Item, int]()
    for group in rules.partition.groups:
        own = [value for work in group for value in order.reads(work) if value in loads and value not in places]
        together = any(value in rules.partition.nets for value in own)
        places |= {value: len(places) + (len(own) // 2 if together else at) for at, value in enumerate(own)}
    for each in read:
        shares = defaultdict[str, list[NestAccess]](list)
        for load in own_accesses(each):
            shares[f"pool{places.get(load.item, 0) * min(rules.pools, len(loads)) // len(loads)}"].append(load)
        each.pools, each.copies = list(shares), list(shares.values())
    only_written = (each for each in storages if each.drains and not each.copies and not each.fills_drain)
    small = (each for each in only_written if rules.slots(each.array, prod(each.array.shape)) >= 2 * MAX_POOLED)
    for each in alike(
        [x for x in small if x.array.role == "local" and min(map(min, motions(x.box or ())), default=0) >= 0]
    ):
        each.pools, each.depth = ["results"], 0


def own_accesses(storage: ArrayStorage) -> list[NestAccess]:
    return [*(load for loads in storage.copies for load in loads), *storage.stores]


def _read_only(loads: list[NestAccess], array: ArrayVar, rules: Rules) -> list[ArrayStorage]:
    """Loads share a box where that moves no more words than a box each."""
    clusters: list[tuple[TileFootprint, list[NestAccess]]] = []
    for load in loads:
        box = footprint(load, array.shape, rules.levels, rules.forms)
        if (
            rules.pools
            and array.role == "local"
            and len(box) > 1
            and array.shape[-1] <= rules.target.burst_words(rules.tiers[array.name], array.precision)
        ):
            box = *box[:-1], Extent(0, array.shape[-1], (0,) * len(rules.levels))  # instances then share its bursts
        for at, (other, members) in enumerate(clusters):
            both = hull([box, other])
            is_near = array.name not in rules.apart or box[0] == other[0]
            if is_near and motions(box) == motions(other) and words(both) <= 2 * (words(box) + words(other)):
                clusters[at] = both, [*members, load]
                break
        else:
            clusters.append((box, [load]))
    storages = []
    for box, members in clusters:
        runs = sliding_runs(members, rules.partition.lanes) if rules.pools else [[x] for x in members]
        copies, halo = (
            _copies(runs, _most_copies(members, rules)),
            _halo(array, box, rules) if rules.holds(array, box) else 0,
        )
        held = ArrayStorage(array, box, copies, halo=halo, runs=[run for run in runs if len(run) > 1])
        storages.append(held if rules.holds(array, box) else ArrayStorage(array, None, [members]))
    return storages


def _most_copies(loads: list[NestAccess], rules: Rules) -> int:
    """A fused group's loads that have a loop beside them have the time to wait for one another."""
    return 1 if rules.is_fused and _are_seldom(loads) else rules.copies


def _are_seldom(found: list[NestAccess]) -> bool:
    scopes = (access.item.scope for access in found)
    return all(scope and any(isinstance(item, NestLoop) for item in scope.body) for scope in scopes)


def _copies(runs: list[list[NestAccess]], most: int) -> list[list[NestAccess]]:
    """Runs of loads of one loop body go to different copies."""
    copies: dict[int, list[NestAccess]] = defaultdict(list)
    seen: Counter[object] = Counter()
    for run in runs:
        copies[seen[scope] % most if (scope := run[0].item.scope) else 0] += run
        seen[scope] += 1
    return list(copies.values())


def _halo(array: ArrayVar, box: TileFootprint, rules: Rules) -> int:
    """The rows that one tile shares with the next, if a line buffer can keep them."""
    stepping = [at for at, count in enumerate(rules.rounds) if (count > 1 and rules.is_fused) or len(rules.levels) == 1]
    if len(stepping) != 1 or len(box) < 2 or any(axis.motion[stepping[0]] for axis in box[1:]):
        return 0
    if not 0 < (rows := box[0].motion[stepping[0]]) < box[0].size <= (1 + rules.halo_slots) * rows:
        return 0
    return (box[0].size - rows) * (rules.slots(array, rows * words(box[1:])) > ceil(box[0].size / rows))


def _whole_box(own: list[NestAccess], array: ArrayVar, rules: Rules) -> TileFootprint:
    """A box that holds the accesses of all tiles, and that no level moves."""
    whole = hull([footprint(access, array.shape, [], rules.forms) for access in own])
    return tuple(axis._replace(motion=(0,) * len(rules.levels)) for axis in whole)


def _private_box(own: list[NestAccess], array: ArrayVar, rules: Rules) -> TileFootprint | None:
    """A box that holds a tile's accesses and meets no other tile's."""
    boxes = [footprint(access, array.shape, rules.levels, rules.forms) for access in own]
    alike = (len({axis.motion for axis in axes}) == 1 for axes in zip(*boxes, strict=True))
    axes = zip(hull(boxes), _whole_box(own, array, rules), alike, strict=True)
    box = tuple(tile if same else whole for tile, whole, same in axes)
    for at, level in enumerate(rules.levels):
        apart = any(abs(axis.motion[at]) >= axis.size and sum(map(bool, axis.motion)) == 1 for axis in box)
        if level.chunks > 1 and not apart:
            return None
    return box


def _written(own: list[NestAccess], array: ArrayVar, box: TileFootprint | None, rules: Rules) -> ArrayStorage:
    forms, levels = rules.forms, rules.levels if box else []
    loads, stores = ([access for access in own if access.writes == side] for side in (False, True))
    window = hull([footprint(access, array.shape, [], forms) for access in stores])
    if box is None:
        box = _whole_box(own, array, rules)
    if not rules.holds(array, box):
        return ArrayStorage(array, None, [loads], stores)

    def covers(block: list[NestAccess], runs: list[int]) -> bool:
        tile, whole = (hull([footprint(each, array.shape, cut, forms) for each in block]) for cut in (levels, []))
        same = [axis[:2] for axis in tile] == [axis[:2] for axis in box]
        return same and whole == window and fills_its_box(block[0], forms, levels, runs)

    covering = next((block for block, runs in _blocks(stores) if covers(block, runs)), [])
    coherent = any(_may_see(load, store, own, forms) for load in loads for store in stores)
    fresh = bool(covering) and all(
        any(_only_sees(load, store, own, forms, array.shape) for store in covering) for load in loads
    )
    # Every copy must see the stores, and more copies would lengthen the way round a recurrence.
    recurs = any(load.item.scope and memory_hindrance(load.item.scope, forms) for load in loads)
    copies = _copies(
        [[load] for load in loads], 1 if coherent and recurs and not rules.copied_in_recurrences else rules.copies
    )
    drains = array.name not in rules.dead or not coherent
    return ArrayStorage(array, box, copies, stores, coherent, drains, not fresh, drains and not covering, window)


def _blocks(stores: list[NestAccess]) -> Iterator[tuple[list[NestAccess], list[int]]]:
    """Unguarded stores of one loop body that together write a block with no hole, and its length on each axis."""
    alike: dict[object, list[NestAccess]] = defaultdict(list)
    for store in stores:
        if isinstance(store.item, Put) and store.item.guard.constant:
            alike[store.item.scope, *(frozenset(form.terms) for form in store.index)].append(store)
    for block in alike.values():
        offsets = {tuple(form.const for form in store.index) for store in block}
        runs = [max(axis) - min(axis) + 1 for axis in zip(*offsets, strict=True)]
        if prod(runs) == len(offsets):
            yield block, runs


def _may_see(load: NestAccess, store: NestAccess, order: list[NestAccess], forms: Forms) -> bool:
    if order.index(store) < order.index(load) and may_alias(load, store, forms):
        return True
    common = [loop for loop in around(load.item.scope) if loop in around(store.item.scope)]
    return any(distance(store, load, loop, forms) for loop in common)


def _only_sees(
    load: NestAccess, store: NestAccess, order: list[NestAccess], forms: Forms, shape: tuple[int, ...]
) -> bool:
    """Whether the store has written whatever the load reads, in the same iteration of the loops round both."""
    common = [loop.index for loop in around(store.item.scope) if loop in around(load.item.scope)]
    for read, written, size in zip(load.index, store.index, shape, strict=True):
        rests = read.without(common), written.without(common)
        (low, high), (least, most) = map(forms.interval, rests)
        if rests[0] == read:
            low, high = max(low, 0), min(high, size - 1)
        alike = all(read.coefficient(index) == written.coefficient(index) for index in common)
        if not (alike and least <= low and high <= most and is_dense(rests[1], forms, {})):
            return False
    return order.index(store) < order.index(load)
