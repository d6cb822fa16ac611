"""The search for the least energy, or the least product of energy and time, round a family's own search."""

from collections.abc import Callable, Iterator
from contextlib import suppress

from msgspec.structs import replace

from meshloom.cost.activity import activity
from meshloom.cost.energy import energy
from meshloom.design.design import Design
from meshloom.errors import BadInput, Refused
from meshloom.ir.workload import Options
from meshloom.pipeline.families import estimate


def price(design: Design, minimize: str) -> float:
    """The design's energy, or for "edp" that times its cycles."""
    model = estimate(design)
    parts = energy(design.target, activity(design, model.dram_bytes), model.modeled_cycles, design.options.chips)
    if not parts:
        raise BadInput(f"{design.target.name} has no [energy] table, so only time can be minimised", field="minimize")
    return parts.total * (model.modeled_cycles if minimize == "edp" else 1)


def preferred(make: Callable[[Options], Design], options: Options) -> Design:
    """Starts from the fastest design that `make` finds, so it is never worse than that. It then tries the search with
    energy in its cost, each other dataflow, and half as many instances for as long as that pays."""
    best = make(replace(options, minimize="time"))
    if options.minimize == "time":
        return best
    least, chosen = price(best, options.minimize), options

    def improves(candidate: Options) -> bool:
        nonlocal best, least, chosen
        with suppress(Refused):
            design = make(candidate)
            if (cost := price(design, options.minimize)) < least:
                best, least, chosen = design, cost, candidate
                return True
        return False

    for candidate in _searches(best, options):
        improves(candidate)
    while not (options.par or best.parts) and (par := estimate(best).par // 2) and improves(replace(chosen, par=par)):
        pass
    asked = {"par": options.par, "dataflow": options.dataflow, "minimize": options.minimize}
    return replace(best, options=replace(best.options, **asked))


def _searches(fastest: Design, options: Options) -> Iterator[Options]:
    """Energy enters the search for each part of a graph, and the cost of a product on an RDU."""
    if fastest.parts:
        yield options
    elif fastest.target.family == "rdu" and (gemm := estimate(fastest).gemm):
        yield options
        others = () if options.dataflow else fastest.target.dataflows
        yield from (replace(options, dataflow=each) for each in others if each != gemm.dataflow)
