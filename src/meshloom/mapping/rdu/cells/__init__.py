"""Maps a function onto an RDU: cuts it into phases, then places and routes the best schedule of each."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from meshloom.design.design import FORMAT, Design
from meshloom.design.loop_product import by_operand, product_over
from meshloom.ir import walk
from meshloom.ir.function import Function
from meshloom.ir.workload import Options
from meshloom.mapping.lowering.product import product_windows
from meshloom.mapping.lowering.reductions import Spread
from meshloom.mapping.rdu.cells.optimiser import Optimiser
from meshloom.mapping.rdu.cells.problem import CellsProblem
from meshloom.target.capability import lacking
from meshloom.target.rdu import Rdu


def map_function(function: Function, target: Rdu, options: Options, args: Mapping[str, Any]) -> Design:
    """`args` only count the trips of loops that depend on data; without them the model guesses."""
    problem = CellsProblem(function, target, options, args)
    if product := _product(problem):
        return product
    problem.refuse_idle_options()
    found = Optimiser(problem, args)
    searches = [each for each in found.searches if not each.empty] or found.searches[-1:]
    phases, tensors = tuple(search.routed() for search in searches), tuple(found.problem.tensors.values())
    return Design(
        FORMAT, found.source, target, options, tensors, phases, tuple(found.steps), declined=tuple(found.declined)
    )


def _product(problem: CellsProblem) -> Design | None:
    """The product mapper's design, if the function is a matrix product in formats that the target multiplies."""
    function, tensors, ordered = problem.function, problem.tensors, problem.options.ordered_floats
    if problem.options.as_written or len(tensors) < 2 or len(walk.loops(function.body)) < 3:
        return None
    whole = problem.lowering.part(0, len(function.body), problem.lowering.parameters, Spread(problem.width))[0]
    windows = product_windows(function, whole, problem.forms)
    # The product mapper adds C's former value last, which is not the source's order.
    if windows is None or ("addend" in windows and ordered and tensors[windows["C"].tensor].precision.is_float):
        return None
    gemm, options = product_over(windows, tensors, function.name), by_operand(problem.options, windows)
    if lacking(gemm, options, problem.target):
        return None
    from meshloom.mapping.rdu.matmul import map_gemm

    phases = (replace(phase, windows=windows) for phase in map_gemm(gemm, problem.target, options).phases)
    # The windows have the bounds built in, so the arguments that set those cannot change.
    sized = replace(function, sizes=tuple(dict.fromkeys([*function.sizes, *problem.lowering.fixed])))
    return Design(FORMAT, sized, problem.target, problem.options, tuple(tensors.values()), tuple(phases))
