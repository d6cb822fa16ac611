"""Chooses the instances and tiles of a fused group together, by a rough model of thousands of ways at once.

A layer is short, so the wait for its first tile and its last, and the streams that its homes can feed, count for as
much as its loops do. The full model then ranks the few that are left.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product
from math import ceil, inf, prod
from typing import NamedTuple, TypeVar

import numpy as np

from meshloom.cost.links import home_inputs
from meshloom.errors import Refused
from meshloom.ir.formats import Array
from meshloom.ir.layout import row_major
from meshloom.mapping.lowering.dependence import NestAccess
from meshloom.mapping.lowering.nest import Nest, NestLoop, around, depth, loops
from meshloom.mapping.rdu.cells import tiling
from meshloom.mapping.rdu.cells.banks import bank_cycles, best_skew
from meshloom.mapping.rdu.cells.passages import Passage
from meshloom.mapping.rdu.cells.plan import MAX_COPIES, Choice, Plan
from meshloom.mapping.rdu.cells.problem import CellsProblem
from meshloom.mapping.rdu.cells.storage import ArrayStorage, own_accesses
from meshloom.target.rdu import Rdu

Cycles = TypeVar("Cycles", float, Array)
MAX_LEVELS = 3
ROUNDS = 1, 2, 3, 4, 6, 8, 12, 20, 32
"""The tiles that an instance may take along one level. It takes more only to make them fit."""
FEWER, SPARE = 0.75, 2
"""In case a cut does not fit, there are spares with that share of its instances, at up to so many times its cost."""
SITES_COST = 0.2
"""What the ranking adds for all of a chip's sites."""
SEAMS = 0.3
"""The share of a home's words that pass one more unit, where the streams do not divide the units."""
SPREAD = 12
"""A stream that n instances share takes about so many cycles, times the root of n, to reach them all."""
MOST_OVERLAP = 5.5
WASTE_COST = 2
"""What it adds for each cycle of the DRAM's that another cut would spare."""
TILE_CYCLES = 0.25
"""What the ranking adds for each tile, so that none is cut without a gain."""


def weighed(cycles: Cycles, units: Cycles, target: Rdu) -> Cycles:
    """What ranks a design."""
    return cycles * (1 + SITES_COST * units / target.mesh.size)


class Sketch(NamedTuple):
    cost: float
    choice: Choice


@dataclass
class _Cuts:
    """For each level, and each way to cut them all: the instances along it, the tiles of each, their size, and the
    iterations of the busiest instance."""

    ways: Array
    rounds: Array
    sizes: Array
    shares: Array


class _Flow(NamedTuple):
    """The streams of an array: how many, the cycles of one, its first tile's and its last's, the DRAM's cycles for
    all, whether they fit, and the cycles of their way."""

    streams: Array
    cycles: Array
    first: Array
    dram: Array
    fits: Array
    way: Array


class Sketcher:
    """From `plans` with tiles of one iteration, which differ only in the arrays that are apart. Up to `most` instances
    may take the `free` sites of each kind, as far as the share `room` of them."""

    def __init__(self, plans: list[Plan], free: dict[str, int], room: float, most: int) -> None:
        self.plans, self.free, self.room, self.most = plans, free, room, most
        self.problem, self.target, self.levels = plans[0].problem, plans[0].problem.target, plans[0].levels
        self.partition, self.lanes = plans[0].partition, plans[0].choice.lanes
        self.pcus = sum(1 + self.partition.is_paired(group) for group in self.partition.groups)
        self._least_dram = inf

    def sketches(self) -> list[Sketch]:
        cuts = self._cuts(min(self.most, self._room("pcu", self.pcus), self._room("pmu", 2)))
        return [each for plan in self.plans for each in self._sketches(plan, cuts)]

    def _room(self, kind: str, units: int) -> int:
        """For instances of so many units."""
        fitting = self.free[kind] / max(units, 1)
        return max(1, min(int(fitting), ceil(self.room * fitting)))

    def _cuts(self, most: int) -> _Cuts:
        found = np.zeros((4, 0, 1), np.int64)
        for level in self.levels:
            own = np.array(sorted(self._level_cuts(level, most))).T
            ways, stepping = np.outer(found[0].prod(0), own[0]), np.add.outer((found[1] > 1).sum(0), own[1] > 1)
            shared = np.add.outer((found[0] > 1).sum(0), own[0] > 1)
            earlier, later = np.nonzero((ways <= most) & (stepping <= 2) & (shared <= 2))
            found = np.concatenate([found[:, :, earlier], own[:, None, later]], 1)
        return _Cuts(*found.astype(float))

    def _level_cuts(self, level: tiling.Level, most: int) -> set[tuple[int, int, int, int]]:
        length, grain, found = len(level.values), self._grain(level), set()
        steps = ceil(length / grain)
        counts = {round(1.25**power) for power in range(40)} | {most, *map(len, self.problem.homes.sites.values())}
        counts |= {2**power for power in range(10)} | {ceil(steps / each) for each in range(1, 9)}
        for share in {ceil(steps / count) for count in counts if count <= most}:
            for size in {1, *(ceil(share / each) for each in ROUNDS), ceil(share / 256)}:
                chunks = ceil(steps / size)
                ways = ceil(chunks / ceil(share / size))
                rounds = ceil(chunks / ways)
                found.add((ways, rounds, min(size * grain, length), min(rounds * size * grain, length)))
        return found

    def _grain(self, level: tiling.Level) -> int:
        """The least chunk that wastes neither lanes nor the bursts of a result."""
        grain, at = self.lanes.get(level.loops[0].number, 1), self.levels.index(level)
        for each in self.plans[0].storages:
            if (
                each.drains
                and not each.pools
                and each.box
                and each.box[-1].motion[at] == 1
                and self._tier(each) != "sram"
            ):
                grain = max(grain, self.target.burst_words(self._tier(each), each.array.precision))
        return grain

    def _sketches(self, plan: Plan, cuts: _Cuts) -> Iterator[Sketch]:
        alike = defaultdict[object, list[ArrayStorage]](list)
        for each in plan.storages:
            alike[each.array.name if each.array.name in plan.choice.apart else id(each)].append(each)
        flows = [(own[0], self._flow(own, cuts)) for own in alike.values()]
        fits, streams = reduce(np.logical_and, (flow.fits for _, flow in flows)), self._merged(flows)
        fits &= sum(flow.streams for each, flow in streams if self._tier(each) != "sram") <= self.free["ag"]
        if not fits.any():
            return
        zero = np.zeros(len(fits))
        dram = sum((flow.dram for _, flow in flows), zero)
        sides = [[flow for each, flow in streams if each.drains == side] for side in (False, True)]
        loading, storing = (reduce(np.maximum, (flow.cycles + flow.way for flow in side), zero) for side in sides)
        first, last = (
            reduce(
                np.maximum,
                (flow.first + flow.way for flow in side),
                zero + sum(x.dram * x.first / x.cycles for x in side),
            )
            for side in sides
        )
        tiles, used = cuts.rounds.prod(0), (cuts.shares / cuts.sizes).prod(0)
        fixed = self.target.dram.read_latency + self.target.dram.write_latency + self.target.pcu.stages * self.pcus
        waits = reduce(np.maximum, (loading + last, first + storing, dram + np.minimum(first, last) / 2))
        self._least_dram = min(self._least_dram, dram.min())
        par, waste, least = cuts.ways.prod(0), WASTE_COST * (dram - self._least_dram), inf
        for copies, pools in product(*self._sharings(plan)):
            iis, pmus = self._paces(plan, copies, pools)
            tile = self._busy(None, cuts, iis) + iis[None]
            cycles = np.maximum(first + used * tile + last, waits + tile * (dram < 2 * used * tile)) + fixed
            cost = weighed(cycles + TILE_CYCLES * tiles + waste, par * (pmus + self.pcus), self.target)
            cost[~fits | (par > self._room("pmu", pmus))] = np.inf
            while np.isfinite(cost[at := int(cost.argmin())]) and cost[at] < SPARE * (least := min(least, cost[at])):
                ways, sizes = (tuple(map(int, each[:, at])) for each in (cuts.ways, cuts.sizes))
                choice = replace(plan.choice, tile=sizes, ways=ways, par=prod(ways), copies=copies, pools=pools)
                yield Sketch(float(cost[at]), choice)
                cost[par > FEWER * par[at]] = np.inf

    def _tier(self, storage: ArrayStorage) -> str:
        return self.problem.tensors[storage.array.name].tier

    def _merged(self, flows: list[tuple[ArrayStorage, _Flow]]) -> list[tuple[ArrayStorage, _Flow]]:
        """Pooled boxes take turns on one stream, which may be that of another load."""
        found = [(each, flow) for each, flow in flows if not each.pools]
        for side in (False, True):
            if pool := [(each, flow) for each, flow in flows if each.pools and each.drains == side]:
                (storage, flow), others = pool[0], (flow for _, flow in pool)
                cycles, first, dram = (np.sum(each, 0) for each in list(zip(*others, strict=True))[1:4])
                hosts = (x for each, x in found if not (side or each.drains) and self._tier(each) != "sram")
                rides = reduce(np.logical_or, (host.streams == flow.streams for host in hosts), flow.streams < 0)
                found.append((storage, _Flow(flow.streams * ~rides, cycles, first, dram, flow.fits, flow.way)))
        return found

    def _flow(self, storages: list[ArrayStorage], cuts: _Cuts) -> _Flow:
        """Several `storages` are the lines of one window."""
        storage, target = storages[0], self.target
        array, box, tier = storage.array, storage.box or (), self._tier(storage)
        steps = np.abs(np.array(tiling.motions(box), float))
        spans, shape = (np.array(each, float)[:, None] for each in ([axis.size for axis in box], array.shape))
        extents, reach = (np.minimum(shape, spans + steps @ (each - 1)) for each in (cuts.sizes, cuts.shares))
        moved = steps.any(0) | storage.drains
        if is_held := storage.drains and bool(storage.pools):
            extents = reach
        streams = cuts.ways[moved].prod(0) * len(storages)
        if len(storages) > 1 and steps[0].any():
            lines = steps[0] @ (cuts.ways - 1) + len(storages)
            once = streams / len(storages) / cuts.ways[steps[0] > 0].prod(0) * np.minimum(lines, array.shape[0])
            streams = np.where(reach[0] == 1, np.minimum(streams, once), streams)
        is_cut = (cuts.ways * cuts.rounds > 1) & moved[:, None]
        blocks = np.where(np.logical_or.accumulate(is_cut[::-1])[::-1], cuts.shares / cuts.sizes, 1).prod(0)
        first = self._bursts(storage, extents, steps[-1] @ np.where(is_cut, cuts.sizes, 0))
        cycles = first if is_held else first * blocks
        if len(box) > 1 and not storage.drains and len(storages) == 1:
            stepping = cuts.rounds > 1
            rows, aside = steps[0] @ (stepping * cuts.sizes), steps[1:].sum(0) @ stepping
            is_lined = (stepping.sum(0) == 1) & (aside == 0) & (extents[0] <= (1 + self.problem.halo_slots) * rows)
            cycles = np.where(is_lined, np.minimum(cycles, first * reach[0] / extents[0]), cycles)
        room = target.pmu.bytes / (16 if storage.pools else 3)
        fits = extents.prod(0) * array.precision.bytes <= room
        if tier != "sram":
            size = target.drams[tier].burst_bytes
            dram = streams * cycles * size / target.bytes_per_cycle(tier, storage.drains)
            pace = max(1, size / target.ag.bytes_per_cycle)
            way = np.minimum(SPREAD * np.sqrt(cuts.ways.prod(0) / streams), target.mesh.rows + target.mesh.cols)
            return _Flow(streams, cycles * pace, first * pace, dram, fits, way)
        units = len(self.problem.homes.sites[array.name])
        stretch = (1 + np.array(row_major(array.shape)) @ (reach - 1)) / prod(array.shape)
        overlap, crowd, spanned = np.maximum(1, streams * stretch), streams / units, stretch * units
        lengths = np.array([[len(level.values)] for level in self.levels])
        is_ragged = np.maximum(streams, units) % np.minimum(streams, units) > 0
        is_ragged |= steps[0] @ (cuts.ways * cuts.shares - lengths) * units > shape[0] / 8
        fits &= (overlap <= MOST_OVERLAP) & (crowd <= target.pmu.vector_out / 2 + 0.5) | (streams == 1)
        if storage.drains:
            fits &= (overlap + crowd < home_inputs(target, self.problem.options) + 1 - is_ragged) | (streams == 1)
            at_once = np.array(row_major(array.shape)) @ (extents - 1) * units / prod(array.shape)
            slower = np.maximum(1, np.maximum(crowd, overlap / np.maximum(1, at_once)))
            return _Flow(streams, cycles * slower, first * slower, 0 * cycles, fits, 0 * cycles)
        mean = crowd * (1 + np.maximum(0, spanned - 1) / 4 + SEAMS * is_ragged * np.minimum(1, spanned))
        slower = np.maximum(np.minimum(mean, streams), 1 + mean * (overlap - 1) / overlap)
        slower = np.maximum(slower, 1 + 2 * SEAMS * is_ragged * np.minimum(1, crowd) ** 3)
        way = (target.pmu.stages + 2) * spanned / 2
        return _Flow(streams, cycles * slower, first * slower, 0 * cycles, fits, way)

    def _bursts(self, storage: ArrayStorage, extents: Array, step: Array) -> Array:
        """Of a box, on average. Its runs of addresses start at multiples of `step`, and of the pitch of its rows."""
        shape = storage.array.shape
        burst = self.target.burst_words(self._tier(storage), storage.array.precision)
        run, pitch, is_open = extents[-1], np.gcd(step.astype(np.int64), shape[-1]), extents[-1] == shape[-1]
        for axis in reversed(range(len(shape) - 1)):
            run = np.where(is_open, run * extents[axis], run)
            is_open = is_open & (extents[axis] == shape[axis])
        start = np.gcd(pitch, burst)
        found: Array = extents.prod(0) / run * (np.ceil(run / start) * start + burst - start) / burst
        return found

    def _sharings(self, plan: Plan) -> tuple[list[int], list[int]]:
        """The copies of a buffer, and the memory units of a pool, that are worth a try."""
        most = max((len(each.copies) for each in plan.storages if not each.pools), default=1)
        pooled = sum(len(loads) for each in plan.storages if each.pools for loads in each.copies)
        copies = {MAX_COPIES, *(ceil(most / each) for each in (2, 3) if most > 1)}
        return sorted(copies, reverse=True), sorted({ceil(pooled / each) for each in (2, 3, 5, 16)} - {0}) or [1]

    def _paces(self, plan: Plan, copies: int, pools: int) -> tuple[dict[NestLoop | None, int], int]:
        """Each loop's II, and the memory units of an instance."""
        busy, sizes = defaultdict[object, Counter[NestLoop | None]](Counter), dict[object, int]()
        for number, each in enumerate(plan.storages):
            key = each.drains if each.pools else f"{number}"
            sizes[key] = 1 if each.drains else pools if each.pools else min(copies, len(each.copies))
            runs = each.runs if len(each.copies) <= sizes[key] * self.target.pmu.vector_out else []
            for found in each.copies or [each.stores]:
                skew = best_skew(found, self.partition, each.array.precision)
                for access in found:
                    cycles = bank_cycles(access, self.partition, skew, each.array.precision)
                    scopes = around(access.item.scope)[: -1 if any(access in run[:-1] for run in runs) else None]
                    busy[key].update(dict.fromkeys((None, *scopes), cycles))
        every = None, *loops(self.partition.body)
        return {x: max(1, *(ceil(own[x] / sizes[key]) for key, own in busy.items())) for x in every}, sum(
            sizes.values()
        )

    def _busy(self, scope: NestLoop | None, cuts: _Cuts, iis: dict[NestLoop | None, int]) -> Array:
        """How far the loops inside a scope advance the clock."""
        total, cut = np.zeros(cuts.sizes.shape[1]), {level.loops[0]: at for at, level in enumerate(self.levels)}
        for loop in (each for each in self.partition.steps[scope] if isinstance(each, NestLoop)):
            length = cuts.sizes[cut[loop]] if loop in cut else len(self.problem.forms.values(loop) or ())
            trips = np.ceil(length / self.lanes.get(loop.number, 1))
            total += trips * self._busy(loop, cuts, iis) + (trips - 1) * iis[loop]
        return total


def likely_lanes(
    problem: CellsProblem, nest: Nest, found: list[NestAccess], choices: list[dict[int, int]]
) -> list[dict[int, int]]:
    """Lanes along the last axis of the largest array, if any fill a unit: on pairs of units, if a vector has the words
    for both. Otherwise the widest of the `choices`."""
    largest = max(found, key=lambda access: problem.tensors[access.array].size)
    along = {term.detail.number for form in largest.index[-1:] for term, step in form.terms if step == 1}
    deepest = max(depth(access.item.scope) for access in found)
    streamed = (problem.arrays[access.array] for access in found if depth(access.item.scope) == deepest)
    most = min(2 * problem.lanes, *(problem.target.move_lanes(array.precision) for array in streamed))
    lengths = {loop.number: problem.trip_counts.of(loop.number).longest for loop in loops(nest.body)}
    for lanes in choices:
        if along & lanes.keys() and min(lanes.values()) == problem.lanes:
            may_pair = problem.lanes == problem.target.pcu.lanes < most and 2**problem.target.pcu.stages >= most
            return [{loop: min(most, lengths[loop]) for loop in lanes} if may_pair else lanes]
    widest = max(min(lanes.values(), default=1) for lanes in choices)
    return [lanes for lanes in choices if 2 * min(lanes.values(), default=1) > widest]


def probes(problem: CellsProblem, passage: Passage, choice: Choice) -> list[Plan]:
    """The plan, and one with each line of its windows apart. None unless each array is only read or only written,
    through buffers."""
    try:
        plan = Plan(problem, passage, choice)
    except Refused:
        return []
    if not plan.partition.groups and max(choice.lanes.values(), default=1) > problem.lanes:  # a copy has none to pair
        lanes = {loop: min(count, problem.lanes) for loop, count in choice.lanes.items()}
        return probes(problem, passage, replace(choice, lanes=lanes))
    one_way = all(each.box and not each.fills_drain and bool(each.copies) != each.drains for each in plan.storages)
    if not one_way or plan.hindrance or plan.cells.join:
        return []
    lines = defaultdict[str, set[int]](set)
    for each in (each for each in plan.storages if not each.pools and not each.drains and len(each.array.shape) > 1):
        lines[each.array.name].update(load.index[0].const for load in own_accesses(each))
    windows = frozenset(name for name, own in lines.items() if len(own) > 1)
    return [plan, Plan(problem, passage, replace(choice, apart=windows))] if windows else [plan]
