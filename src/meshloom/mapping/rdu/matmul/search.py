"""Ranks schedules with the model."""

from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import dataclass, field
from functools import lru_cache
from math import ceil
from typing import NamedTuple

import numpy as np
from msgspec.msgpack import encode
from msgspec.structs import replace

from meshloom.cost.energy import dram_weight
from meshloom.cost.graph_bound import multiplying_stages
from meshloom.cost.matmul.flows import largest
from meshloom.cost.matmul.model import Model
from meshloom.cost.matmul.problem import MatmulProblem
from meshloom.cost.objective import TRAFFIC_WEIGHT
from meshloom.design.gemm_schedule import GemmSchedule
from meshloom.errors import Refused, exhausted
from meshloom.ir.formats import Array
from meshloom.ir.workload import Dataflow
from meshloom.mapping.rdu.capacity import free_sites
from meshloom.mapping.rdu.home_sites import ribbon_folds
from meshloom.mapping.rdu.matmul import blockings
from meshloom.mapping.rdu.matmul.blockings import Need, all_met, memory_needs, schedules, unit_needs
from meshloom.mapping.rdu.matmul.grids import WIRING, all_grids, strain, streams_in, wiring_numbers
from meshloom.mapping.rdu.matmul.shortlist import (
    GRIDS,
    grid_cycles,
    least_grid_cycles,
    promising_blocks,
    promising_grids,
)
from meshloom.mapping.rdu.matmul.table import CandidateTable

TIE = 0.005
"""Schedules within this share of the fastest count as equally fast."""

EASY_STRAIN, DETOUR_CYCLES = 1.5, 12
"""A grid whose strain, for the chip's PCUs and links, is beyond easy has longer routes and is slow to route."""

LARGE_MESH, EASY_SPLIT_STRAIN, RISK_CYCLES = 512, 0.5, 600
"""Among so many PCUs a crowded grid seldom routes, least of all if it splits K, and each try takes a second. It must
promise so many cycles for each unit of strain beyond easy. Beside tentative homes it is not tried."""

B_LINKS = 0.75
"""Nor is one whose streams of B would take over this share of the links that lead down the mesh."""

SLOW_GRID = 4
"""Nor one that takes so many times as long as all the units could, and longer than the DRAM would too."""

UNIT_CYCLES = 0.1
"""There, each unit must also gain so many cycles, since placing and proving take time in proportion to the units."""

FINALISTS = 700
"""Schedules of each dataflow that the whole model ranks."""

HOPE, NEAR = 0.7, 1.02
"""A schedule seldom costs under `HOPE` times its rough time, or promises over `NEAR` times its cost."""

ADMITTED = 1.1
"""Grids are fitted a little ahead of need, so that few rounds of it are needed."""

ALIKE = 3
"""Grids whose aspects are within this factor tend to route alike."""

_Choice = Callable[[MatmulProblem, CandidateTable], CandidateTable]


class Ranked(NamedTuple):
    cost: float
    dram_bytes: float
    units: int
    steps: int
    cycles: float
    schedule: GemmSchedule


class Search:
    """Holds the grids that fit the target, so that asking again for a narrower one is cheap."""

    def __init__(self, problem: MatmulProblem) -> None:
        self.problem = problem
        minimize = problem.options.minimize
        self._dram_weight = TRAFFIC_WEIGHT if minimize == "time" else dram_weight(problem.target, minimize)
        self.refusal = Refused(
            f"no compute unit of {problem.target.name} can multiply with this tile, these lanes and this dataflow",
            ["PCU stages, registers and vector inputs"],
        )
        """What to say if nothing fits."""
        self._grids: dict[Dataflow, CandidateTable] = {}
        self._waiting: dict[Dataflow, CandidateTable] = {}
        """Grids that are too slow to be worth fitting yet. Until one is `rated`, its rough time is only a bound.
        Once it is admitted, that is infinite."""
        chosen, is_choosy = problem.options.dataflow, problem.options.tentative and problem.target.pcus > LARGE_MESH
        for dataflow in [chosen] if chosen else dict.fromkeys([Dataflow.Reduction, *problem.target.dataflows]):
            if grids := all_grids(problem, dataflow, is_choosy * problem.gemm.macs / _slowest(problem)):
                if is_choosy:
                    is_free = not problem.options.sites and not problem.options.feed_room
                    crossing = _b_nets(grids) <= B_LINKS * problem.target.links.vector * problem.target.mesh.cols
                    grids = grids[(_load(problem, grids) <= EASY_STRAIN) & (crossing | is_free)]
                least = least_grid_cycles(problem, grids)
                self._waiting[dataflow] = grids.having(rough=least, rated=0, number=np.arange(len(grids)))
        self._misses: list[tuple[GemmSchedule, float, bool]] = []

    def rule_out(self, failed: GemmSchedule, share: float, any_shape: bool) -> None:
        """Drops a grid that did not route, and those with over `share` of its strain that split K as much. A grid of
        a very different aspect stays, unless `any_shape` and its multipliers have the same number of streams."""
        self._misses.append((failed, share, any_shape))
        self._grids = {dataflow: _without(grids, *self._misses[-1]) for dataflow, grids in self._grids.items()}

    def _admit(self, limit: float) -> None:
        """Fits the waiting grids whose rough time is under `limit`."""
        problem = self.problem
        for dataflow, waiting in self._waiting.items():
            if len(rows := np.flatnonzero((waiting.rated == 0) & (waiting.rough < 2 * limit))):
                waiting.rough[rows], waiting.rated[rows] = grid_cycles(problem, waiting[rows]), 1
            if grids := waiting[near := waiting.rough < limit]:
                waiting.rough[near] = np.inf
                grids = self._drained(dataflow, grids)
                grids = grids.joined(self._grids[dataflow]) if dataflow in self._grids else grids
                self._grids[dataflow] = grids[np.argsort(grids.number)]

    def _drained(self, dataflow: Dataflow, grids: CandidateTable) -> CandidateTable:
        """Those that fit, with their drains. Neither depends on the lanes, so each wiring is worked out once."""
        _, firsts, wiring = np.unique(wiring_numbers(grids), return_index=True, return_inverse=True)
        distinct = CandidateTable(**{name: grids.columns[name][firsts] for name in WIRING}, wiring=wiring[firsts])
        distinct = blockings.with_drains(self.problem, dataflow, distinct)
        distinct = self._fitting(distinct, unit_needs(self.problem, schedules(dataflow, distinct)))
        for miss in self._misses:
            distinct = _without(distinct, *miss)
        places = np.full(len(firsts), -1)
        places[distinct.wiring] = np.arange(len(distinct))
        fits = (rows := places[wiring]) >= 0
        return grids[fits].having(**distinct[rows[fits]].columns)

    def _left(self) -> dict[Dataflow, CandidateTable]:
        """The grids that fit, among them all those that the shortlist could take."""
        while waiting := [table.rough.min() for table in self._waiting.values() if table]:
            best = min((table.rough.min() for table in self._grids.values() if table), default=np.inf)
            if min(waiting) >= GRIDS.limit(best):
                break
            self._admit(ADMITTED * GRIDS.limit(min(waiting) if best == np.inf else best))
        return {dataflow: self._grids[dataflow] for dataflow in self._waiting if self._grids.get(dataflow)}

    def best(self, bar: float = np.inf) -> Ranked | None:
        """The fastest schedule; among equals, the one with the fewest DRAM bytes, then units, then steps. Those that
        clearly cost more than `bar` are not worked out. None if that leaves nothing, or if nothing fits."""
        problem, blocks = self.problem, {}
        for dataflow, grids in promising_grids(self._left()).items():
            hopeful = HOPE * grids.rough.min() < bar
            if hopeful and (table := blockings.may_fit(problem, dataflow, blockings.with_blocks(problem, grids))):
                blocks[dataflow] = table
        ranked: list[Ranked] = []
        for dataflow, table in sorted(promising_blocks(problem, blocks).items(), key=lambda each: each[1].rough.min()):
            if HOPE * table.rough.min() < bar:
                ranked += self._rank(dataflow, table, bar)
                bar = min([bar, *(each.cost for each in ranked)])
        if bar == np.inf and self._left():
            self._admit(np.inf)
            for dataflow, table in self._left().items():
                ranked += self._rank(dataflow, blockings.with_blocks(problem, _smallest(table)), bar)
        if not ranked:
            return None
        fastest = min(each.cost for each in ranked)
        equals = [each for each in ranked if each.cost <= fastest * (1 + TIE)]
        return min(equals, key=lambda each: (each.dram_bytes, each.units, each.steps, each.cost))

    def _rank(self, dataflow: Dataflow, table: CandidateTable, bar: float) -> list[Ranked]:
        problem = self.problem
        if not (table := blockings.with_chunks(problem, dataflow, table)):
            return []
        table = blockings.with_panels(problem, dataflow, table)
        if not (table := self._fitting(table, memory_needs(problem, schedules(dataflow, table)))):
            return []
        table = self._cut_down(dataflow, table, blockings.with_many_streams, 2 * FINALISTS)
        table = blockings.with_streams(problem, dataflow, blockings.with_funnels(problem, dataflow, table))
        if problem.lines:
            table = blockings.with_bands(problem, self._cut_down(dataflow, table, blockings.with_many_bands, FINALISTS))
        if problem.held:
            table = blockings.with_room(problem, dataflow, table)
        s = schedules(dataflow, table)
        if not (table := self._fitting(table, [*unit_needs(problem, s), *memory_needs(problem, s)])):
            return []
        table = blockings.with_depths(problem, dataflow, table)
        if len(table) > FINALISTS and not (table := table[self._promising(dataflow, table, bar, FINALISTS)]):
            return []
        model = Model(problem, schedules(dataflow, table))
        units, tiling = model.units, model.tiling
        load = _load(problem, table)
        detours = DETOUR_CYCLES * np.clip(load - EASY_STRAIN, 0, 2)
        if problem.target.pcus > LARGE_MESH:
            easy = np.where(table.groups > 1, EASY_SPLIT_STRAIN, EASY_STRAIN)
            detours = detours + RISK_CYCLES * np.clip(load - easy, 0, 0.5) + UNIT_CYCLES * (units.pcus + units.pmus)
        if problem.options.share < 1 or (problem.options.feed_room and problem.target.pcus > LARGE_MESH):
            detours = detours + _link_rent(problem, table)
        cost = model.cycles + self._dram_weight * model.dram_cycles + detours
        keys = (cost, np.rint(model.dram_bytes), units.pcus + units.pmus + units.ags, tiling.tiles * tiling.chunks)
        near = np.flatnonzero(cost <= cost.min() * (1 + TIE))
        frugal = near[np.lexsort([np.broadcast_to(key, len(table))[near] for key in (keys[0], *keys[:0:-1])])[0]]
        fields = [np.broadcast_to(each, len(table)) for each in (*keys, model.cycles)]
        return [
            Ranked._make([*(each[row].item() for each in fields), _one(model.s, row)])
            for row in (cost.argmin(), frugal)
        ]

    def _cut_down(self, dataflow: Dataflow, table: CandidateTable, generous: _Choice, count: int) -> CandidateTable:
        """Before a choice multiplies a long table, the rows that are best with one `generous` value for it."""
        if len(table) <= 2 * count:
            return table
        hopes = blockings.with_depths(self.problem, dataflow, generous(self.problem, table))
        return table[self._promising(dataflow, hopes, np.inf, count)]

    def _promising(self, dataflow: Dataflow, table: CandidateTable, bar: float, count: int) -> Array:
        """The `count` best rows by the model's two plainest paths, of those that could come near `bar`."""
        model = Model(self.problem, schedules(dataflow, table))
        promise = model.least_cycles + self._dram_weight * model.dram_cycles
        order = np.argsort(promise * (1 + TIE * model.units.pcus / self.problem.target.pcus), kind="stable")[:count]
        return np.compress(promise[order] < NEAR * bar, order)

    def _fitting(self, table: CandidateTable, needs: Iterable[Need]) -> CandidateTable:
        """The rows that have all they need. If none does, the nearest miss becomes the refusal."""
        needs = list(needs)
        shares = [np.broadcast_to(need.needed / max(need.available, 1e-9), len(table)) for need in needs]
        worst = largest(*shares)
        if worst.min() > 1:
            row = worst.argmin()
            resource, needed, available = needs[int(np.argmax([share[row] for share in shares]))]
            count = ceil(np.broadcast_to(needed, len(table))[row])
            self.refusal = exhausted(f"{self.problem.gemm.name} with these options", resource, count, available)
        return table[worst <= 1]


@dataclass(frozen=True)
class _Question:
    """A problem, equal to any that differs only in its name and in which of the chip's like sites it names."""

    problem: MatmulProblem = field(compare=False)
    key: bytes


def first_choice(problem: MatmulProblem) -> Ranked:
    """The best schedule while no grid is ruled out. A network asks for many of them several times, and where units
    are many it seldom misses those that are reserved."""
    options = problem.options
    if options.reserved and (problem.target.pcus > LARGE_MESH or options.share < 1):
        unhindered = copy(problem)
        unhindered.options = replace(options, reserved=())
        s = (ranked := first_choice(unhindered)).schedule
        if all_met(unit_needs(problem.with_lines() if s.lines else problem, s)):
            return ranked
    counts = {name: len(sites) for name, sites in options.sites.items()}
    kinds = [free_sites(problem.target, options, kind) for kind in ("pcu", "pmu", "ag")]
    work = problem.windows, problem.tensors, problem.accumulator, problem.epilogue, problem.target
    unsited = replace(options, sites={}, reserved=(), occupied=(), link_loads={})
    return _answer(_Question(problem, encode((work, unsited, counts, kinds))))


@lru_cache(maxsize=1024)
def _answer(question: _Question) -> Ranked:
    searches = searches_of(question.problem)
    if not (ranked := best_of(searches)):
        raise searches[-1].refusal
    return ranked


def searches_of(problem: MatmulProblem) -> list[Search]:
    """For a convolution, one with line buffers and one without."""
    lined = problem.with_lines()
    return [Search(lined), Search(problem)] if lined.lines else [Search(problem)]


def best_of(searches: list[Search]) -> Ranked | None:
    best = None
    for search in searches:
        bar = best.cost if best else np.inf
        if (ranked := search.best(bar)) and ranked.cost < bar:
            best = ranked
    return best


def _load(problem: MatmulProblem, grids: CandidateTable) -> Array:
    """Their strain, for the chip's PCUs and links."""
    load: Array = strain(grids) / (problem.target.pcus * problem.target.links.vector**2)
    return load


def _slowest(problem: MatmulProblem) -> float:
    """Tentative homes are no use to a grid that computes for longer than this."""
    target, gemm = problem.target, problem.gemm
    moving = sum(tensor.bytes for tensor in problem.tensors.values()) / target.read_rate + target.reconfigure_cycles
    lanes = free_sites(target, problem.options, "pcu") * problem.lanes * multiplying_stages(target)
    return moving + SLOW_GRID * gemm.macs / lanes


def _b_nets(grids: CandidateTable) -> Array:
    """Those that must cross the mesh, to reach all of a grid's rows."""
    nets: Array = grids.groups * grids.cols * grids.b_streams * (1 - 1 / grids.rows)
    return nets


def _link_rent(problem: MatmulProblem, grids: CandidateTable) -> Array:
    """The share of a configuration that B's nets take of the links, each of which passes all of a home. It counts in
    a shared phase, and where B's streams are not kept few by the DRAM."""
    target, sites = problem.target, problem.options.sites
    length = target.mesh.rows * ribbon_folds(target, max(map(len, sites.values()), default=0))
    links = len(target.graph.links) * target.links.vector / 2
    rent: Array = _b_nets(grids) * length / links * target.reconfigure_cycles
    return rent


def _without(grids: CandidateTable, failed: GemmSchedule, share: float, any_shape: bool) -> CandidateTable:
    same = np.logical_and.reduce([getattr(grids, name) == getattr(failed, name) for name in WIRING])
    harder = (strain(grids) > share * strain(failed)) & (grids.groups >= failed.groups)
    aspect = grids.rows * failed.cols / (grids.cols * failed.rows)
    as_many = grids.a_streams + grids.b_streams == failed.a_streams + failed.b_streams
    alike = (any_shape & as_many) | ((aspect > 1 / ALIKE) & (aspect < ALIKE))
    return grids[~(same | (harder & alike))]


def _smallest(grids: CandidateTable) -> CandidateTable:
    """The grids to fall back on where none of the promising ones has room for its buffers."""
    return grids[np.lexsort((-grids.chains, streams_in(grids)))[:200]]


def _one(many: GemmSchedule, row: int) -> GemmSchedule:
    return GemmSchedule(many.dataflow, *(getattr(many, name)[row].item() for name in many.__struct_fields__[1:]))
