"""How long a growing sequence can get, which sizes the array that holds it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial

from meshloom.analysis.ranges import Facts
from meshloom.frontend.core.terms import fold, trip_count
from meshloom.ir import walk
from meshloom.ir.function import Assign, For, If, Stmt, Var
from meshloom.ir.walk import Body

Growth = defaultdict[str, float]


def bounds(body: Body, lengths: Iterable[str], facts: Facts) -> dict[str, float]:
    """A bound on each length variable, which is infinite if it rests on a loop of unknown length.

    It is the most that the variable is ever set to, plus all that can be added after that. One sequence may be
    built from another, so the bounds of each round feed the next.
    """
    known = dict.fromkeys(lengths, math.inf)
    for _ in range(len(known)):
        starts: Growth = defaultdict(int)
        growth = _growth(body, facts.branch(), known, starts)
        found = {name: starts[name] + growth[name] for name in known}
        if found == known:
            break
        known = found
    return known


def _steps(statement: Assign) -> bool:
    return statement.target.name in walk.reads(statement.value)


def _growth(body: Body, facts: Facts, known: Mapping[str, float], starts: Growth) -> Growth:
    total: Growth = defaultdict(int)
    for statement in body:
        facts.ranges.update({name: (0, most) for name, most in known.items()})
        if isinstance(statement, Assign) and (name := statement.target.name) in known:
            facts.ranges[name] = 0, 0
            most = max(facts.range(statement.value)[1], 0)
            if _steps(statement):
                total[name] += most
            else:
                starts[name] = max(starts[name], most)
            facts.forget([name])
        elif isinstance(statement, Assign):
            facts.assign(statement.target.name, statement.value)
        elif walk.blocks(statement):
            for name, more in _inner_growth(statement, facts, known, starts).items():
                total[name] += more
    return total


def _inner_growth(statement: Stmt, facts: Facts, known: Mapping[str, float], starts: Growth) -> dict[str, float]:
    written = walk.writes([statement])
    if isinstance(statement, If):
        one, other = (_growth(block, facts.branch(), known, starts) for block in walk.blocks(statement))
        facts.forget(written)
        return {name: max(one[name], other[name]) for name in known}
    iterations = math.inf
    if isinstance(statement, For):
        iterations = facts.range(trip_count(statement.start, statement.stop, statement.step, statement.span))[1]
        (a, b), (c, d) = facts.range(statement.start), facts.range(statement.stop)
        facts.ranges[statement.var] = (a, d - 1) if statement.step > 0 else (c + 1, b)
    facts.forget(written)
    (body,) = walk.blocks(statement)
    restarted = {inner.target.name for inner in body if isinstance(inner, Assign) and not _steps(inner)}
    growth = _growth(body, facts.branch(), known, starts)
    return {
        name: more if name in restarted else more * iterations for name, more in growth.items() if more and iterations
    }


def with_peaks(body: Body, peaks: Mapping[str, str]) -> Body:
    """The body, keeping the largest value of each length variable in the variable that `peaks` names."""
    made: list[Stmt] = []
    for statement in body:
        made.append(walk.with_blocks(statement, partial(with_peaks, peaks=peaks)))
        if isinstance(statement, Assign) and statement.target.name in peaks:
            peak = Var(peaks[statement.target.name], "int")
            made.append(Assign(peak, fold("max", statement.span, peak, statement.target), statement.span))
    return tuple(made)
