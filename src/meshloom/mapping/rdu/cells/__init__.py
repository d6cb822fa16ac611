"""Maps a function onto an RDU: cuts it into phases, then places and routes the best schedule of each."""

from collections.abc import Mapping
from contextlib import suppress
from math import inf
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from meshloom.cost.cells.phase import PhaseModel
from meshloom.design.design import FORMAT, Design
from meshloom.design.wiring import Wiring
from meshloom.errors import Refused
from meshloom.ir.function import Function
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.workload import Options
from meshloom.mapping.rdu.cells.phases import Phases, cost, streamed_again
from meshloom.mapping.rdu.cells.problem import CellsProblem
from meshloom.mapping.rdu.cells.search import SURE_GAIN, PlanSearch
from meshloom.mapping.rdu.cells.shared_phases import side_by_side
from meshloom.target.rdu import Rdu

if TYPE_CHECKING:
    from meshloom.mapping.rdu.cells.optimiser import Optimiser

MAX_ROUTED = 3


def map_function(function: Function, target: Rdu, options: Options, args: Mapping[str, Any]) -> Design:
    """`args` only count the iterations of loops that depend on data; without them the model guesses."""
    problem = CellsProblem(function, target, options, args)
    problem.refuse_idle_options()
    phases = Phases(problem, {})
    searches = phases.whole()
    is_pinned = options.as_written or options.pins_loops or function.is_hinted
    may_gain = any(search.is_slow for search in searches) or (len(searches) > 1 and streamed_again(searches))
    if is_pinned or function.is_fused or not function.arrays or not may_gain:
        return _routed(function, (), searches)
    return _optimised(phases, args)


def _routed(source: Function, steps: tuple[Rewrite, ...], searches: list[PlanSearch]) -> Design:
    problem = searches[0].problem
    searches = [each for each in searches if not each.empty] or searches[-1:]
    design = Design(FORMAT, source, problem.target, problem.options, tuple(problem.tensors.values()), (), steps)
    beside = (
        side_by_side(searches, design) if source.is_fused and len(searches) > 1 and problem.options.share == 1 else None
    )
    placed = dict(enumerate(beside.phases, beside.shared.first)) if beside else {}
    total = cost(searches)
    phases = tuple(
        placed.get(at) or search.routed(search.cost / total if total < inf else 0) for at, search in enumerate(searches)
    )
    return replace(design, phases=phases, shared=(beside.shared,) if beside else ())


def _optimised(phases: Phases, args: Mapping[str, Any]) -> Design:
    """Whether a shorter recurrence pays depends on its hops, so where it promises little, the routes decide."""
    from meshloom.mapping.rdu.cells.optimiser import Optimiser

    found = Optimiser(phases, args)
    design, earlier = _fastest(phases, found, found.variants), [*filter(None, found.variants[: found.unshortened])]
    if design.rewrites and design.rewrites in found.variants[found.unshortened :]:
        before = found.phases(earlier[-1][-1].function) if earlier else phases
        if cost(found.phases(design.rewrites[-1].function).whole()) > SURE_GAIN * cost(before.whole()):
            with suppress(Refused):
                design = min(_fastest(phases, found, earlier), design, key=_cycles)
    return replace(design, declined=tuple(found.declined))


def _cycles(design: Design) -> float:
    target, tensors = design.target, {tensor.name: tensor for tensor in design.tensors}
    assert isinstance(target, Rdu)
    models = (PhaseModel(phase, target, tensors, Wiring(phase, target.graph)) for phase in design.phases)
    return sum(model.cycles + target.timing.reconfigure_cycles for model in models)


def _fastest(phases: Phases, found: "Optimiser", variants: list[tuple[Rewrite, ...]]) -> Design:
    """The fastest variant, or a slower one if that has to be narrowed before it routes."""
    plain = phases.whole()
    designs: list[tuple[float, Design]] = []
    for steps in (*variants[::-1][:MAX_ROUTED], ()):
        program = steps[-1].result if steps else None
        searches = found.phases(program).whole() if isinstance(program, Function) else plain
        if steps and cost(searches) >= cost(plain):
            continue
        if designs and cost(searches) >= min(cycles for cycles, _ in designs):
            break
        try:
            design = _routed(found.source if steps else phases.problem.function, steps, searches)
        except Refused:
            if steps or designs:
                continue
            raise
        designs.append((cost(searches), design))
        if not any(phase.narrowed for phase in design.phases):
            break
    return min(designs, key=lambda each: each[0])[1]
