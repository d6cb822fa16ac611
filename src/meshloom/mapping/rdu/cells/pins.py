"""What the user has fixed for one run of statements: by options, and by hints in the source."""

from math import prod

from meshloom.errors import Refused, exhausted
from meshloom.mapping.lowering.dependence import hindrance
from meshloom.mapping.lowering.linear import Forms, is_data_in
from meshloom.mapping.lowering.nest import Nest, NestLoop, around, depth, loops
from meshloom.mapping.rdu.cells.problem import CellsProblem


class Pins:
    """`par` is the instances, if they are fixed, and `ways` how many share each of the outermost loops, if that is too.
    `lanes` are those of the hinted loops. A hint takes the place of an option."""

    def __init__(self, problem: CellsProblem, nest: Nest) -> None:
        by_span = {hint.span: hint for hint in problem.function.hints}
        self._hints = {loop: by_span[loop.span] for loop in loops(nest.body) if loop.span in by_span}
        self._problem, self._tops = problem, nest.tops
        self.lanes = {loop: hint.lanes for loop, hint in self._hints.items() if hint.lanes}
        self._shared = [loop for loop, hint in self._hints.items() if hint.instances]
        counts = {depth(loop): self._hints[loop].instances for loop in self._shared}
        self.ways = tuple(counts.get(level, 1) for level in range(1, max(counts, default=0) + 1))
        self.par = prod(self.ways) if self.ways else problem.options.par

    def check(self) -> None:
        """Refuses hints that cannot be obeyed, whatever else is chosen."""
        problem = self._problem
        for loop, count in self.lanes.items():
            if count > problem.lanes:
                raise exhausted(f"the loop at {loop.span}", f"{problem.width}-bit lanes", count, problem.lanes)
            if count > 1 and (why := lane_obstacle(loop, problem.forms)):
                raise Refused(f"the loop at {loop.span} cannot take {count} lanes: {why}")
            if count > 1 and any(self.lanes.get(outer, 1) > 1 for outer in around(loop.scope)):
                raise Refused(f"the loop at {loop.span} cannot take lanes inside a loop that has them")
        for loop in self._shared:
            if len(self._tops) > 1:
                raise Refused(f"the loop at {loop.span} has instances of its own, so it shares no phase with another")
            if self._hints[loop].instances > 1 and (order := hindrance(loop, problem.forms, in_step=False)):
                raise Refused(f"the loop at {loop.span} cannot be shared among instances: {order} keeps it in order")
            if sum(depth(other) == depth(loop) for other in loops(self._tops)) > 1:
                raise Refused(f"the loop at {loop.span} cannot be shared among instances: it has another beside it")


def lane_obstacle(loop: NestLoop, forms: Forms) -> str:
    """Why a loop cannot have lanes, if it cannot. Loops inside it must run alike on every lane."""
    if why := hindrance(loop, forms):
        return f"{why} keeps its iterations in order"
    for inner in loops(loop.body):
        terms = [term for bound in inner.bounds for term in forms.of(bound).unknowns]
        uneven = any(term is loop.index or is_data_in(term, loop) for term in terms)
        if uneven or not inner.bounds or loop in around(inner.guard.scope):
            return f"the loop on line {inner.span.line} would run differently on each lane"
    return ""
