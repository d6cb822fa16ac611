"""What a context's moves really connect: each routed operand, followed back to the instruction that made it."""

from typing import NamedTuple

from meshloom.design.cgra import Context, Instruction, Place, timing_of
from meshloom.errors import CheckFailed
from meshloom.target.cgra import Cgra


class Origin(NamedTuple):
    """The result of instruction number `producer`, `distance` iterations ago, after `hops` links."""

    producer: int
    distance: int
    hops: int


class Issue(NamedTuple):
    """An instruction with its cycle in the first iteration, and the origin of each place that it reads."""

    time: int
    site: int
    latency: int
    instruction: Instruction
    origins: dict[Place, Origin]


def latency_of(instruction: Instruction, target: Cgra) -> int:
    """Every operation of a dataflow graph takes one cycle."""
    return timing_of(instruction.cells[-1].op, target)[0] if instruction.node is None else 1


def trace(context: Context, target: Cgra) -> list[Issue]:
    """The instructions in order of time. Raises `CheckFailed` where a route leads to no instruction."""
    ii = context.ii
    issues = [
        Issue(
            word.instruction.stage * ii + word.slot,
            word.site,
            latency_of(word.instruction, target),
            word.instruction,
            {},
        )
        for word in context.words
        if word.instruction
    ]
    issues.sort(key=lambda issue: issue[:2])
    results = {(each.site, (each.time + each.latency - 1) % ii, each.latency): n for n, each in enumerate(issues)}
    moves = {(word.site, word.slot, to): source for word in context.words for to, source in word.moves}

    def follow(site: int, time: int, place: Place) -> Origin | None:
        hops, seen = 0, set()
        while place.kind != "result":
            if (site, time % ii, place) in seen:
                return None
            seen.add((site, time % ii, place))
            time -= 1
            if place.kind == "register":
                place = moves.get((site, time % ii, place), place)
            elif source := moves.get((place.number, time % ii, Place("link", site))):
                site, place, hops = place.number, source, hops + 1
            else:
                return None
        if (producer := results.get((site, time % ii, place.number))) is None:
            return None
        return Origin(producer, (issues[producer].time + place.number - 1 - time) // ii, hops)

    for issue in issues:
        for place in (each.routed for each in issue.instruction.operands if each.routed):
            if (origin := follow(issue.site, issue.time, place)) is None:
                where = f"element {issue.site} reads {place.kind} {place.number} in cycle {issue.time}"
                raise CheckFailed(f"in the {context.name}, {where}, and no route brings a value there")
            issue.origins[place] = origin
    return issues
