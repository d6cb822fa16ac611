"""Each symbolic argument agrees with counting everything out, on small random cases."""

import itertools
import random
from collections import Counter

import pytest

from meshloom.design.access import Affine, Range
from meshloom.design.design import Channel, Phase, Stage
from meshloom.design.program import Loop, Signal, Wait, When
from meshloom.verify import deadlock
from meshloom.verify.findings import Refuted, Undecided
from meshloom.verify.iteration_domain import LoopAxis, flatten, normal
from meshloom.verify.mixed_radix import solve
from meshloom.verify.slot_ownership import block_number, ends, gives_only_what_it_holds
from meshloom.verify.tiling import RepeatedBox, Stride, miscounted


def unrolled(program, counters=None):
    counters = counters or {}
    for op in program:
        if isinstance(op, Loop):
            for value in range(op.count):
                yield from unrolled(op.body, {**counters, op.counter: value})
        elif isinstance(op, When):
            yield from unrolled(op.body, counters) if op.range.holds(counters) else ()
        else:
            yield op, counters


def network(channels, programs):
    stages = tuple(Stage(f"s{number}", "", 0, (), tuple(program)) for number, program in enumerate(programs))
    return Phase("test", (), (), (), tuple(channels), stages, None)


def finishes_when_counted_out(phase):
    pending = [[op for op, _ in unrolled(stage.program)][::-1] for stage in phase.stages]
    counts, moving = Counter(), True
    while moving:
        moving = False
        for stage, ops in enumerate(pending):
            while ops:
                op, channel = ops[-1], phase.channels[ops[-1].channel]
                initial, givers = (0, [channel.writer]) if op.side == "token" else (channel.credits, channel.readers)
                there = initial + min(counts[Signal, giver, op.channel, op.side] for giver in givers)
                if isinstance(op, Wait) and counts[Wait, stage, op.channel, op.side] + op.count > there:
                    break
                counts[type(op), stage, op.channel, op.side] += op.count
                ops.pop()
                moving = True
    return not any(pending)


def finishes(phase):
    try:
        deadlock.check(phase, [flatten(stage.program) for stage in phase.stages])
    except Refuted:
        return False
    return True


def scattered(rng, handshakes, outer, inner):
    """A two-deep nest in which each handshake passes outer * inner in all, in one of several rhythms."""
    before, body, after, last = [], [], [], []
    for kind, channel, side in handshakes:
        at, roll = rng.choice([0, inner - 1, rng.randrange(inner)]), rng.random()
        if roll < 0.6:
            body.append(kind(channel, side))
        elif roll < 0.75:
            body.append(When(Range("j", at, at + 1), (kind(channel, side, inner),)))
        elif roll < 0.95:
            (before if kind is Wait else after).append(kind(channel, side, inner))
        else:
            late = rng.randrange(outer)
            body.append(When(Range("i", late, outer), (kind(channel, side),)))
            last.append(Loop("k", late * inner, (kind(channel, side),)))
    return [Loop("i", outer, (*before, Loop("j", inner, tuple(body)), *after)), *last]


def random_network(rng):
    stages, total = rng.randint(2, 4), rng.choice([24, 60, 144])
    channels = []
    for number in range(rng.randint(1, 4)):
        writer = rng.randrange(stages - 1)
        readers = rng.sample(range(writer + (rng.random() < 0.9), stages), k=1)
        readers += [stages - 1] * (stages - 1 not in readers and rng.random() < 0.3)
        channels.append(Channel(f"c{number}", writer, tuple(readers), (), rng.choice([1, 2, 5, 12, 30, total])))
    programs = []
    for stage in range(stages):
        waits = [(Wait, n, "credit") for n, channel in enumerate(channels) if channel.writer == stage]
        waits += [(Wait, n, "token") for n, channel in enumerate(channels) if stage in channel.readers]
        handshakes = waits + [(Signal, n, "token" if side == "credit" else "credit") for _, n, side in waits]
        if rng.random() < 0.2:
            rng.shuffle(handshakes)
        inner = rng.choice([1, 2, 3, 4, 6, 12])
        programs.append(scattered(rng, handshakes, total // inner, inner))
    return network(channels, programs)


def test_deadlock_is_found_exactly_where_counting_out_finds_it():
    verdicts = Counter()
    for seed in range(700):
        phase = random_network(random.Random(seed))
        verdicts[expected := finishes_when_counted_out(phase)] += 1
        assert finishes(phase) == expected, seed
    assert min(verdicts[True], verdicts[False]) > 150


def producer(channel, trips):
    return Loop("i", trips, (Wait(channel, "credit"), Signal(channel, "token")))


@pytest.mark.parametrize("credits", [10**9 - 1, 10**9])
def test_a_deadlock_after_a_billion_trips_is_found(credits):
    """The reader gives nothing back until the writer has finished."""
    trips = 10**9
    channels = [Channel("data", 0, (1,), (), credits), Channel("done", 0, (1,), (), 1)]
    writer = [producer(0, trips), Signal(1, "token")]
    reader = [Wait(1, "token"), Loop("i", trips, (Wait(0, "token"), Signal(0, "credit")))]
    assert finishes(network(channels, [writer, reader])) == (credits == trips)


def test_a_deadlock_names_its_cycle_of_waits():
    channels = [Channel("there", 0, (1,), (), 1), Channel("back", 1, (0,), (), 1)]
    phase = network(channels, [[Wait(1, "token"), Signal(0, "token")], [Wait(0, "token"), Signal(1, "token")]])
    with pytest.raises(Refuted) as fault:
        deadlock.check(phase, [flatten(stage.program) for stage in phase.stages])
    assert str(fault.value) == "deadlock: 's0' waits for a token of 'back'; 's1' waits for a token of 'there' from 's0'"


def test_a_chain_of_like_stages_is_not_mistaken_for_a_cycle():
    channels = [Channel(f"c{number}", number, (number + 1,), (), 1) for number in range(5)]
    relays = [
        [Loop("i", 99, (Wait(n, "token"), Wait(n + 1, "credit"), Signal(n + 1, "token"), Signal(n, "credit")))]
        for n in range(4)
    ]
    sink = [Loop("i", 99, (Wait(4, "token"), Signal(4, "credit")))]
    assert finishes(network(channels, [[producer(0, 99)], *relays, sink]))


def test_held_blocks_are_those_that_counting_out_finds():
    seen = Counter()
    for seed in range(1500):
        rng = random.Random(seed)
        outer, inner, depth, marker = rng.randint(1, 4), rng.randint(1, 4), rng.randint(1, 9), Wait(9, "token")
        handshakes = [(Wait, 0, "token"), (Wait, 9, "token"), (Signal, 0, "credit")]
        program = scattered(rng, rng.sample(handshakes, 3) if seed % 5 == 0 else handshakes, outer, inner)
        leaves = flatten(program)
        leaf = next((leaf for leaf in leaves if leaf.op == marker and len(leaf.domain) == 2), None)
        slot = Affine(
            rng.choice([0, 0, depth, 1]), (("i", rng.choice([inner, inner, 0])), ("j", rng.choice([1, 1, 0])))
        )
        taken, given, overdrawn, held = 0, 0, False, []
        for op, counters in unrolled(program):
            taken += op.count * (op.channel == 0 and isinstance(op, Wait))
            given += op.count * isinstance(op, Signal)
            overdrawn |= given > taken
            if leaf and op is leaf.op:
                held.append((counters, [n for n in range(given, taken) if (n - slot.at(counters)) % depth == 0]))
        end = ends(leaves)[0, False]
        assert gives_only_what_it_holds(end) != overdrawn, seed
        if leaf:
            try:
                number = block_number(end, leaf.order, leaf.domain, slot, depth)
            except Undecided:
                continue
            seen[number is None] += 1
            if number is None:
                assert not all(blocks for _, blocks in held), seed
            else:
                assert all(number.at(counters) in blocks for counters, blocks in held), seed
    assert min(seen.values()) > 100


def points(domain):
    names = [axis.counter for axis in domain]
    ranges = (range(axis.start, axis.stop) for axis in domain)
    return [dict(zip(names, values, strict=True)) for values in itertools.product(*ranges)]


def test_a_solved_iteration_is_the_only_one_that_wrote_the_block():
    solved = 0
    for seed in range(1500):
        rng = random.Random(seed)
        writer, reader = (
            tuple(
                LoopAxis(n, name, start, start + rng.randint(1, most))
                for n, name in enumerate(names)
                for start in [rng.randint(0, 1)]
            )
            for names, most in (("ab", 5), ("xyz", 2))
        )
        written, read = (
            normal(Affine(rng.randint(0, 2), tuple((a.counter, rng.choice([0, 1, 1, 4, 5])) for a in domain)), domain)
            for domain in (writer, reader)
        )
        if solution := solve(written, writer, read, reader):
            solved += 1
            for point in points(reader):
                matches = {
                    tuple(each[name] for name, _ in solution)
                    for each in points(writer)
                    if written.at(each) == read.at(point)
                }
                assert matches == {tuple(value.at(point) for _, value in solution)}, seed
    assert solved > 100


def test_a_miscounted_element_is_the_first_that_counting_out_finds():
    exact = 0
    for seed in range(600):
        rng = random.Random(seed)
        rows, columns, wrong = rng.randint(1, 3), rng.randint(1, 3), lambda rng=rng: rng.choice([0] * 20 + [-1, 1])
        repeats = (Stride(rows + wrong(), 0, 3 + wrong()), Stride(-2 * columns + wrong(), 1, 2 + wrong()))
        tiles = [RepeatedBox((wrong(), (2 + half) * columns - 1), (rows, columns), repeats) for half in range(2)]
        shape = (3 * rows - rng.randint(0, 1), 4 * columns - 1)
        counts = Counter(
            (tile.start[0] + i * repeats[0].stride + r, tile.start[1] + j * repeats[1].stride + c)
            for tile in tiles
            for i, j, r, c in itertools.product(*map(range, (repeats[0].times, repeats[1].times, rows, columns)))
        )
        first = next((point for point in itertools.product(*map(range, shape)) if counts[point] != 1), None)
        assert miscounted(tiles, shape) == (first and (first, counts[first])), seed
        exact += first is None
    assert 200 < exact < 550
