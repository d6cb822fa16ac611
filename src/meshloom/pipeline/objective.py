"""The search for the least energy, or the least product of energy and time, round a family's own search."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from meshloom.cost.objective import Objective
from meshloom.design.design import Design
from meshloom.errors import Refused
from meshloom.ir.gemm import Gemm
from meshloom.ir.workload import Options
from meshloom.pipeline.families import estimate


class Spending(NamedTuple):
    """A run's energy and its time, in any units."""

    energy: float
    time: float

    @classmethod
    def of(cls, design: Design) -> "Spending":
        model = estimate(design)
        return cls(Objective(design.target, "energy").of(design, model), model.modeled_cycles)

    def improves(self, other: "Spending", minimize: str) -> bool:
        """A smaller product is never bought with more energy."""
        return self.energy < other.energy and (minimize != "edp" or self.energy * self.time < other.energy * other.time)


def objective_cost(design: Design, options: Options) -> float:
    """What the `options` minimise."""
    return Objective(design.target, options.minimize).of(design, estimate(design))


def preferred(make: Callable[[Options], Design], options: Options) -> Design:
    """Starts from the fastest design that `make` finds, so it is never worse than that. It then tries the search with
    energy in its cost, a product's other forms, and half as many instances for as long as that pays."""
    best = make(replace(options, minimize="time"))
    if options.minimize == "time":
        return best
    least, chosen = Spending.of(best), options

    def improves(candidate: Options) -> bool:
        nonlocal best, least, chosen
        with suppress(Refused):
            design = make(candidate)
            if (spent := Spending.of(design)).improves(least, options.minimize):
                best, least, chosen = design, spent, candidate
                return True
        return False

    for candidate in (options, *_other_forms(best, options)):
        improves(candidate)
    while not (options.par or best.parts) and (par := estimate(best).par // 2) and improves(replace(chosen, par=par)):
        pass
    asked = {"par": options.par, "dataflow": options.dataflow, "minimize": options.minimize}
    return replace(best, options=replace(best.options, **asked))


def _other_forms(fastest: Design, options: Options) -> Iterator[Options]:
    """Those that the search for a product passes over: an RDU's slower dataflows, and a CGRA's larger blocks."""
    target, workload = fastest.target, fastest.workload
    if fastest.parts or not (gemm := estimate(fastest).gemm):
        return
    if target.family == "rdu" and not options.dataflow:
        yield from (replace(options, dataflow=each) for each in target.dataflows if each != gemm.dataflow)
    elif target.family == "cgra" and isinstance(workload, Gemm) and not options.tile:
        from meshloom.ir.gemm_nest import larger_blocks

        yield from (replace(options, tile=block) for block in larger_blocks(workload))
