"""What lets a loop's iterations run side by side, on lanes or on instances."""

from collections.abc import Iterator, Sequence

from meshloom.design.cells import Count
from meshloom.verify.equivalence.algebra import Terms
from meshloom.verify.equivalence.rdu.datapath import CellLoop, Touch
from meshloom.verify.equivalence.rdu.dependence import carried_by, conflicts
from meshloom.verify.equivalence.rdu.reductions import Split, keyed_groups
from meshloom.verify.equivalence.summary import BodySummary, LoopSummary, all_loops, is_scalar
from meshloom.verify.equivalence.terms import Term, symbols_of
from meshloom.verify.findings import Undecided, require


def steering(loop: LoopSummary) -> list[Term]:
    """What decides a loop's trips."""
    bounds = [loop.counter.start, loop.counter.stop] if loop.counter else []
    return [loop.entered, *bounds, *filter(None, [loop.again])]


def observed(block: BodySummary, touches: Sequence[Touch]) -> Iterator[Term]:
    """All that a body's accesses, checks and loops depend on."""
    yield from block.checks
    for touch in touches:
        yield from (*touch.index, touch.guard, *filter(None, [touch.value]))
    for loop in all_loops(block):
        yield from (*steering(loop), *loop.body.checks)
        yield from (term for register in loop.registers for term in (register.init, register.next))


def splits(
    terms: Terms,
    level: CellLoop,
    loop: LoopSummary,
    partials: dict[Term, list[str]],
    touches: Sequence[Touch],
    instances: int,
) -> list[Split]:
    """How each scalar register comes apart. `touches` are the loop's own, and `instances` those of the phase."""
    is_shared = isinstance(level.step, Count) and level.step.share is not None and level.is_outermost
    instances = instances if is_shared else 1
    scalars = [register for register in loop.registers if is_scalar(register.now)]
    if loop.counter is None or (level.lanes == 1 and instances == 1):
        return []
    carried = symbols_of(register.now for register in scalars)
    if symbols_of(observed(loop.body, touches)) & carried:
        raise Undecided(f"{level.name} runs side by side, but its body reads a carried value")
    groups = keyed_groups(terms, [each for each in scalars if each.now not in partials], loop.counter, carried)
    found = []
    for register in scalars:
        own = [group for group in groups if any(member is register for member in group.members)]
        gathers = register.element is not None and not register.element.symbols & carried
        if not (own or gathers):
            raise Undecided(f"{level.name} runs side by side, but '{register.now.data}' is no reduction")
        found.append(Split(register, level.lanes, instances, partials.get(register.now, []), own))
    return found


def check_lanes(terms: Terms, level: CellLoop, loop: LoopSummary, touches: Sequence[Touch]) -> None:
    """No lane's access meets another's, but for an earlier lane's in an earlier step of an innermost loop: all lanes
    take a step together. The loops inside run alike on all lanes."""
    if loop.counter is None or level.lanes == 1:
        return
    nested = any(other.lanes > 1 for other in level.around)
    require(not nested, f"{level.name} has lanes inside a loop that has them")
    for first, second in conflicts(touches):
        a, b = touches[first], touches[second]
        if carried_by(terms, b, a, level) or (loop.body.loops and carried_by(terms, a, b, level)):
            raise Undecided(f"{level.name} has lanes, but two of its iterations may meet in '{a.array}'")
    inner = list(all_loops(loop.body))
    uneven, before = loop.counter.index.symbols, 0
    while uneven != before:
        before = uneven
        for register in (register for each in (loop, *inner) for register in each.registers):
            if (register.init.symbols | register.next.symbols) & uneven:
                uneven |= register.now.symbols
    if symbols_of(term for each in inner for term in steering(each)) & uneven:
        raise Undecided(f"a loop inside {level.name} may run differently on two lanes")
