"""What no design for a nest can do without: the elements that it must move, and the cycles of its loops."""

from math import ceil

from meshloom.mapping.lowering.dependence import NestAccess
from meshloom.mapping.lowering.nest import Item, Nest, NestCarry, NestLoop, NestValue, Put, loops, upstream, walk
from meshloom.mapping.lowering.reductions import update_of
from meshloom.mapping.rdu.cells import tiling
from meshloom.mapping.rdu.cells.problem import CellsProblem


def needed_items(problem: CellsProblem, nest: Nest) -> set[Item]:
    """The stores that always happen, and the values that the results need whatever the data."""
    forms = problem.forms
    reached = [item for item in walk(nest.body) if isinstance(item, Put) and tiling.is_reached(item.scope, forms)]
    found: set[Item] = {put for put in reached if put.guard.constant}
    pending = [put.value if put in found else put.guard for put in reached if problem.seen(put.array)]
    pending += nest.outputs.values()
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += value.args[:1] if value.op.endswith("select") else value.args
            carry = value.detail
            if value.op in ("carry", "final") and carry in carry.next.carries and tiling.is_reached(carry.loop, forms):
                pending.append(carry.next)
    return found


def moved_elements(problem: CellsProblem, access: NestAccess) -> int:
    """Elements that cross the DRAM's pins for an access that always happens. Those that it skips count where they
    share a burst with one that it touches."""
    tensor = problem.tensors[access.array]
    if tensor.tier == "sram":
        return 0
    burst = problem.target.burst_words(tensor.tier, tensor.precision)
    runs = [burst if axis == len(tensor.shape) - 1 else 1 for axis in range(len(tensor.shape))]
    if not tiling.fills_its_box(access, problem.forms, [], runs):
        return 0
    return tiling.words(tiling.footprint(access, tensor.shape, [], problem.forms))


def least_cycles(problem: CellsProblem, nest: Nest) -> int:
    """For a design that runs every iteration of the source. Each takes a lane for a cycle, and where one must wait
    for the arithmetic of the one before, a cycle of its own."""
    cycles = [0]
    for loop in loops(nest.body):
        if (counts := problem.trip_counts.of(loop.number)).counted != "guess":
            cycles.append(ceil(counts.total() / (problem.target.pcus * problem.target.pcu.lanes)))
            cycles.append(counts.longest if _is_chain(problem, loop) else 0)
    return max(cycles)


def _is_chain(problem: CellsProblem, loop: NestLoop) -> bool:
    """Sums and selections do not count even where they are mapped serially, as a scan could spread them."""
    plain = (carry for carry in loop.carries if update_of(carry, problem.lowering.values, problem.width) is None)
    return any(map(_is_computed_from_itself, plain))


def _is_computed_from_itself(carry: NestCarry) -> bool:
    holds, computed = {carry.value}, set[NestValue]()
    for value in upstream([carry.next], lambda each: carry in each.carries):
        chooses = value.op.endswith("select")
        data = value.args[1:] if chooses else value.args
        if value.op != "load" and holds.intersection(data):
            holds.add(value)
            if not chooses or computed.intersection(data):
                computed.add(value)
    return carry.next in computed
