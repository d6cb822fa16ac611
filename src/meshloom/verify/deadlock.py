"""Freedom from deadlock, shown by running the handshakes with every stretch that repeats jumped over.

A wait takes from a count that no other stage takes from, so all orders of running the stages end in the same state,
and one order decides for all. Stages that cannot be told apart run as one. When a stretch of the run brings every
stage back to the same instruction, further along one loop, it is repeated by arithmetic as often as the loops,
their conditions and the counts allow. So the work follows the shape of the programs, and not their trip counts.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

from meshloom.design.design import Phase
from meshloom.design.program import Signal, Wait
from meshloom.verify.findings import Refuted, Undecided
from meshloom.verify.iteration_domain import Leaf

MAX_STEPS = 400_000
REMEMBERED = 6
"""A stretch may span this many iterations of the loop that finds it."""

LoopBounds = tuple[tuple[int, int, int], ...]
"""The number, start and stop of each loop around a handshake."""
CountUses = tuple[tuple[int, LoopBounds, bool, int], ...]
"""Where a stage adds to one count: the run of handshakes, its bounds, whether it waits, and the amount."""
ChannelEnd = tuple[int, str, bool]
"""A channel, a side, and whether the end waits."""


class _Handshake(NamedTuple):
    """Adds `amount` to a count, where each (depth, start, stop) of `guards` holds."""

    guards: tuple[tuple[int, int, int], ...]
    waits: bool
    tally: int
    amount: int


class _Enter(NamedTuple):
    depth: int
    start: int


class _Repetition(NamedTuple):
    depth: int
    stop: int
    body: int


class _Guard(NamedTuple):
    """Count `own` may not pass `initial` plus count `tally` of `process`."""

    own: int
    initial: int
    process: int
    tally: int


class _Stuck(Exception):
    """`lacks` is what each process on a cycle of waits, or on the way to one that has finished, is waiting for."""

    def __init__(self, lacks: dict[int, _Guard]) -> None:
        self.lacks = lacks


@dataclass
class _CountingProcess:
    """`edges[pc][depth]` are the counter values at which the loop at that depth changes what it does."""

    code: list[_Handshake | _Enter | _Repetition] = field(default_factory=list)
    edges: list[tuple[list[int], ...]] = field(default_factory=list)
    needs: list[list[_Guard]] = field(default_factory=list)
    pc: int = 0
    counters: list[int] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)


StagePositions = list[tuple[int, tuple[int, ...], tuple[int, ...]]]


def check(phase: Phase, programs: list[list[Leaf]]) -> int:
    """The steps that the proof took."""
    ends = [_ends(program) for program in programs]
    skeletons = [tuple(sorted(set(found.values()))) for found in ends]
    tallies = [_tallies(found, skeleton) for found, skeleton in zip(ends, skeletons, strict=True)]
    needs = [_needs(phase, stage, tallies) for stage in range(len(programs))]
    classes = _classes(skeletons, needs)
    processes: list[_CountingProcess] = []
    for stage, number in enumerate(classes):
        if number == len(processes):
            processes.append(_compile(skeletons[stage], {_between(classes, need) for need in needs[stage]}))
    try:
        return _finish(processes)
    except _Stuck as stuck:
        raise Refuted(f"deadlock: {_cycle(phase, stuck.lacks, classes, needs)}") from None


def _cycle(phase: Phase, lacks: dict[int, _Guard], classes: list[int], needs: list[dict[_Guard, str]]) -> str:
    """The waits of the processes, told of stages."""
    stage = classes.index(next(iter(lacks)))
    waits: dict[int, str] = {}
    while stage not in waits and classes[stage] in lacks:
        need = next(need for need in needs[stage] if _between(classes, need) == lacks[classes[stage]])
        waits[stage] = f"'{phase.stages[stage].name}' waits for {needs[stage][need]}"
        stage = need.process
    ending = "" if stage in waits else ", which has finished"
    return f"{'; '.join(waits.values())} from '{phase.stages[stage].name}'{ending}"


def _finish(processes: list[_CountingProcess]) -> int:
    seen: dict[tuple[int, int], list[StagePositions]] = defaultdict(list)
    steps = 0
    for root in reversed(range(len(processes))):
        while processes[root].pc < len(processes[root].code):
            number = _advance(processes, root)
            steps += len(processes)
            if steps > MAX_STEPS:
                raise Undecided("the waits and signals do not settle into a pattern")
            earlier = seen[number, processes[number].pc]
            now = _state(processes)
            if any(_jump(processes, before, now) for before in reversed(earlier)):
                earlier.clear()
            else:
                earlier[:] = [*earlier[1 - REMEMBERED :], now]
    return steps


def _ends(program: list[Leaf]) -> dict[ChannelEnd, CountUses]:
    """The order within a run of waits, or of signals, cannot matter, so it is forgotten."""
    uses: dict[ChannelEnd, list[tuple[int, LoopBounds, bool, int]]] = defaultdict(list)
    run, previous = 0, None
    for op, _, domain in program:
        if isinstance(op, Wait | Signal):
            waits = isinstance(op, Wait)
            place = (waits, [axis.loop for axis in domain])
            run, previous = run + (place != previous), place
            bounds = tuple((axis.loop, axis.start, axis.stop) for axis in domain)
            uses[op.channel, op.side, waits].append((run, bounds, waits, op.count))
    return {end: tuple(sorted(found)) for end, found in uses.items()}


def _tallies(ends: dict[ChannelEnd, CountUses], skeleton: tuple[CountUses, ...]) -> dict[ChannelEnd, int]:
    """Ends that are used alike share a count."""
    numbers = {uses: number for number, uses in enumerate(skeleton)}
    return {end: numbers[uses] for end, uses in ends.items()}


def _needs(phase: Phase, stage: int, tallies: list[dict[ChannelEnd, int]]) -> dict[_Guard, str]:
    """What a stage needs of other stages, in words too. One that never signals has count -1, which stays at zero."""
    needs = {}
    for (number, side, waits), own in tallies[stage].items():
        if waits:
            channel = phase.channels[number]
            initial, givers = (0, (channel.writer,)) if side == "token" else (channel.credits, channel.readers)
            for giver in givers:
                tally = tallies[giver].get((number, side, False), -1)
                needs[_Guard(own, initial, giver, tally)] = f"a {side} of '{channel.name}'"
    return needs


def _between(classes: list[int], need: _Guard) -> _Guard:
    return _Guard(need.own, need.initial, classes[need.process], need.tally)


def _classes(skeletons: list[tuple[CountUses, ...]], needs: list[dict[_Guard, str]]) -> list[int]:
    """Stages are in one class if they do the same, and wait in the same way for stages of the same classes."""
    classes = _numbered(skeletons)
    while True:
        waits = [frozenset(_between(classes, need) for need in found) for found in needs]
        refined = _numbered(zip(classes, waits, strict=True))
        if refined == classes:
            return classes
        classes = refined


def _numbered(keys: Iterable[Hashable]) -> list[int]:
    numbers: dict[Hashable, int] = {}
    return [numbers.setdefault(key, len(numbers)) for key in keys]


def _compile(skeleton: tuple[CountUses, ...], needs: set[_Guard]) -> _CountingProcess:
    uses = sorted((*use, tally) for tally, found in enumerate(skeleton) for use in found)
    process = _CountingProcess(needs=[[] for _ in skeleton], counts=[0] * (len(skeleton) + 1))
    for need in sorted(needs):
        process.needs[need.own].append(need)
    process.counters = [0] * max((len(use[1]) for use in uses), default=0)

    def emit(body: list[tuple[int, LoopBounds, bool, int, int]], edges: tuple[list[int], ...]) -> None:
        depth = len(edges)
        for loop, group in groupby(body, lambda use: use[1][depth][0] if len(use[1]) > depth else None):
            inner = list(group)
            if loop is not None:
                own = sorted({edge for use in inner for edge in use[1][depth][1:]})
                add(_Enter(depth, own[0]), edges)
                first = len(process.code)
                emit(inner, (*edges, own))
                add(_Repetition(depth, own[-1], first), (*edges, own))
                continue
            for _, bounds, waits, amount, tally in inner:
                guards = [(at, start, stop) for at, (_, start, stop) in enumerate(bounds) if len(edges[at]) > 2]
                add(_Handshake(tuple(guards), waits, tally, amount), edges)

    def add(instruction: _Handshake | _Enter | _Repetition, edges: tuple[list[int], ...]) -> None:
        process.code.append(instruction)
        process.edges.append(edges)

    emit(uses, ())
    return process


def _advance(processes: list[_CountingProcess], root: int) -> int:
    """Runs `root`, or whatever it waits for, until some process goes round a loop or ends. Returns that process.

    A process runs only while another needs it, which keeps the run regular however deep the buffers are.
    """
    chain: dict[int, _Guard] = {}
    number = root
    while True:
        process = processes[number]
        pc = process.pc
        need = _run(process, processes)
        if need is None:
            return number
        if process.pc != pc and chain:
            number, chain = root, {}
            continue
        chain[number], number = need, need.process
        if number in chain or processes[number].pc == len(processes[number].code):
            raise _Stuck(chain)


def _run(process: _CountingProcess, processes: list[_CountingProcess]) -> _Guard | None:
    """Runs until the process goes round a loop, ends, or lacks something, which is returned."""
    code, counters, counts = process.code, process.counters, process.counts
    while process.pc < len(code):
        instruction = code[process.pc]
        if isinstance(instruction, _Handshake):
            guards, waits, tally, amount = instruction
            if not guards or all(start <= counters[depth] < stop for depth, start, stop in guards):
                for need in process.needs[tally] if waits else ():
                    if counts[tally] + amount > need.initial + processes[need.process].counts[need.tally]:
                        return need
                counts[tally] += amount
        elif isinstance(instruction, _Enter):
            counters[instruction.depth] = instruction.start
        elif counters[instruction.depth] + 1 < instruction.stop:
            counters[instruction.depth] += 1
            process.pc = instruction.body
            return None
        else:
            counters[instruction.depth] = 0
        process.pc += 1
    return None


def _state(processes: list[_CountingProcess]) -> StagePositions:
    return [(process.pc, tuple(process.counters), tuple(process.counts)) for process in processes]


def _jump(processes: list[_CountingProcess], before: StagePositions, now: StagePositions) -> bool:
    """Repeats the stretch from `before` to `now` as often as it is sure to run the same way."""
    repeats = None
    moved = []
    for process, (old_pc, old, old_counts), (pc, new, _) in zip(processes, before, now, strict=True):
        if pc != old_pc:
            return False
        if old != new:
            depth, *others = (depth for depth in range(len(new)) if old[depth] != new[depth])
            if others:
                return False
            edges = process.edges[pc][depth]
            stride = new[depth] - old[depth]
            room = (edges[bisect_right(edges, old[depth])] - 1 - new[depth]) // stride
            if room < 1:
                return False
            repeats = room if repeats is None else min(repeats, room)
            moved.append((process, depth, stride, old_counts))
    if repeats is None:
        return False
    for process, _, _, old_counts in moved:
        for taken, old_taken, needs in zip(process.counts, old_counts, process.needs, strict=False):
            for _, initial, giver, tally in needs:
                given, old_given = now[giver][2][tally], before[giver][2][tally]
                # A count that does not shrink repeats for ever. One that does must last with every wait taken first.
                if (shrink := (taken - old_taken) - (given - old_given)) > 0:
                    repeats = min(repeats, (initial + old_given - taken) // shrink)
    if repeats < 1:
        return False
    for process, depth, stride, old_counts in moved:
        process.counters[depth] += repeats * stride
        process.counts[:] = [new + repeats * (new - old) for new, old in zip(process.counts, old_counts, strict=True)]
    return True
