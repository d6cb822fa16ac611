"""Maps products and reductions that share their rows, such as attention or a norm, as the regions of one phase.

A block of whole rows goes from region to region through on-chip buffers, so nothing between them reaches DRAM.
"""

from collections.abc import Callable
from functools import cache, lru_cache

from msgspec.structs import replace

from meshloom.cost.objective import Objective
from meshloom.design.design import FORMAT, Design, Phase
from meshloom.errors import Refused, flag_of
from meshloom.ir.graph import Graph
from meshloom.ir.layout import Digit, dense
from meshloom.ir.record import by_identity
from meshloom.ir.tensor import Tensor
from meshloom.ir.workload import Options
from meshloom.mapping.rdu.capacity import check_dram, free_sites
from meshloom.mapping.rdu.group import group_of
from meshloom.mapping.rdu.home_sites import in_its_tier, with_sites
from meshloom.mapping.rdu.layout import lay_out, start_of
from meshloom.mapping.rdu.rowwise.build import RowBuilder
from meshloom.mapping.rdu.rowwise.masks import MaskedAxis
from meshloom.mapping.rdu.rowwise.plan import RowPlan
from meshloom.mapping.rdu.rowwise.search import best_plan, plan_cost
from meshloom.mapping.rdu.rowwise.steps import Steps
from meshloom.mapping.rdu.rowwise.timing import rough_cycles
from meshloom.pnr import Unroutable
from meshloom.target.rdu import Rdu

MAX_TRIES = 8
NEAR_MISS = 60
NARROWER = 0.9
LONG_ROW = 2 * 16 * 4
"""The bytes for each column of two fp32 blocks. Where those overflow a memory unit, narrow formats are tried."""
_PINS = ("tile", "tile_k", "par", "lanes", "dataflow", "ordered_floats")


def map_rowwise(graph: Graph, target: Rdu, options: Options) -> Design:
    tensors, variants = _variants(graph, target, options)
    phase = _routed(variants, target, with_sites(options, tensors, target))
    return Design(FORMAT, graph, target, options, tensors, (phase,))


def unplaced_cycles(graph: Graph, target: Rdu, options: Options) -> float | None:
    variants = _variants(graph, target, options)[1]
    plan = _best_plan(variants, *_free_units(variants[0], options), options)
    return rough_cycles(plan) if plan else None


def _variants(graph: Graph, target: Rdu, options: Options) -> tuple[tuple[Tensor, ...], list[Steps]]:
    """The tensors in their tiers, and the ways to cut the group into steps."""
    steps = steps_of(graph, target)
    if pinned := [name for name in _PINS if getattr(options, name)]:
        raise steps.refusal(f"{flag_of(pinned[0])} is for one product or one loop")
    tensors = tuple(in_its_tier(each, target, options) for each in steps.group.tensors)
    check_dram(graph.name, tensors, target)
    sites = with_sites(options, tensors, target).sites
    homes = tuple((each.name, len(sites[each.name])) for each in tensors if each.tier == "sram")
    return tensors, _cuts(graph, target)(homes)


@by_identity(32)
def _cuts(graph: Graph, target: Rdu) -> Callable[[tuple[tuple[str, int], ...]], list[Steps]]:
    """By the units of each home. Calls that differ only in their sites then share their search."""
    steps = steps_of(graph, target)

    @cache
    def cuts(units: tuple[tuple[str, int], ...]) -> list[Steps]:
        homes = dict(units)
        variants = [Steps(steps.group, target, homes) if homes else steps]
        if len((holding := Steps(steps.group, target, homes, target.sram_bytes)).held) > len(steps.held):
            variants.append(holding)
        if MaskedAxis(steps).shortened and (order := _rising_order(steps)):
            variants.append(Steps(group_of(graph, order), target, homes))
        if any(link.maker and LONG_ROW * link.user.width > target.pmu.bytes for link in steps.links):
            variants += [Steps(each.group, target, homes, narrow=True) for each in variants if each is not holding]
        return variants

    return cuts


@by_identity(32)
def steps_of(graph: Graph, target: Rdu) -> Steps:
    """Refuses a group that is not of this form. It makes no search."""
    steps = Steps(group_of(graph), target)
    if len(steps.steps) - bool(steps.multiplies) < 2:
        raise steps.refusal("there is one product at most")
    return steps


def _rising_order(steps: Steps) -> tuple[Digit, ...]:
    """An order of the rows in which a mask's index only rises, if it repeats in the usual one. A query's does where
    heads share their keys."""
    for layout in (term.layout for chain in steps.chains.values() for term in chain.positions if term.layout):
        if len(digits := layout.axes[1]) > 1:
            usual = dense("", tuple(digit.size for digit in digits)).axes
            return tuple(usual[at][0] for at in sorted(range(len(digits)), key=lambda at: -digits[at].stride))
    return ()


def _free_units(steps: Steps, options: Options) -> tuple[int, int]:
    pcus, pmus = (free_sites(steps.target, options, kind) for kind in ("pcu", "pmu"))
    return pcus, pmus - sum(steps.homes.values())


def _best_plan(variants: list[Steps], pcus: int, pmus: int, options: Options) -> RowPlan | None:
    objective = Objective(variants[0].target, options.minimize)
    plans = filter(None, (_first_choice(steps, pcus, pmus, options.minimize) for steps in variants))
    return min(plans, key=lambda plan: plan_cost(plan, objective), default=None)


@lru_cache(maxsize=64)
def _first_choice(steps: Steps, pcus: int, pmus: int, minimize: str) -> RowPlan | None:
    """A group is asked for its cycles before it is asked for its design."""
    return best_plan(steps, pcus, pmus, Objective(steps.target, minimize))


def _routed(variants: list[Steps], target: Rdu, options: Options) -> Phase:
    """After each miss, the next plan has fewer compute units."""
    pcus, pmus = _free_units(variants[0], options)
    failure: Refused = variants[0].refusal("a block of them and the second factors do not fit the chip's units")
    narrowed = ""
    for _ in range(MAX_TRIES):
        if not (plan := _best_plan(variants, pcus, pmus, options)):
            break
        try:
            return replace(_laid_out(plan, target, options), narrowed=narrowed)
        except Unroutable as miss:
            used, failure = plan.team_pcus * plan.teams * plan.squads, miss
            narrowed = narrowed or f"a faster plan, of {used} PCUs, did not route ({'; '.join(miss.missing)})"
            pcus = int(used * NARROWER ** min(4, 1 + miss.overuse // (3 * NEAR_MISS)))
    raise failure


def _laid_out(plan: RowPlan, target: Rdu, options: Options) -> Phase:
    builder = RowBuilder(plan, options)
    phase = builder.build()
    start = start_of(phase, builder.grid, target, options)
    try:
        return lay_out(phase, target, options, start, patient=False)
    except Unroutable as miss:
        if miss.overuse > NEAR_MISS or not miss.network:
            raise
    return lay_out(phase, target, options, start)
