"""Where a plan's streams meet the homes of its tensors. Each reaches only the units that hold its stretch."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from functools import cached_property
from itertools import accumulate, product
from math import prod
from typing import NamedTuple

from meshloom.cost.banks import BankUser, holdings, in_turns, passing
from meshloom.cost.links import chain_latency
from meshloom.ir.addresses import stretch_of
from meshloom.ir.layout import Layout
from meshloom.ir.record import by_identity
from meshloom.ir.rounding import ceil_div
from meshloom.mapping.rdu.rowwise.plan import RowPlan, Streamed
from meshloom.mapping.rdu.rowwise.steps import RowProduct, StepLink, Steps

HomeCycles = dict[Streamed | Layout, tuple[float, float]]
"""For each operand and result, when the first block of its slowest stream has come, and that stream's total."""


class StreamName(NamedTuple):
    """What it loads or stores, for which `squad`, and its first team, feed or step of the sum."""

    of: Streamed | Layout
    squad: int = 0
    start: int = 0


class HomeStream(NamedTuple):
    """It takes those cycles for its `first` block and in `total`. `held` has the share of its words at each place
    in the home of `tensor`."""

    tensor: str
    held: dict[int, float]
    first: float
    total: float

    @property
    def units(self) -> range:
        return range(first := next(iter(self.held)), first + len(self.held))


class HomeStreams:
    """`ends` has the place at which each of the `reads` leaves its home, unless that has too few outputs."""

    def __init__(self, plan: RowPlan) -> None:
        self.plan, self.steps = plan, plan.steps
        self.reads, self.writes = dict(self._reads()), dict(_writes(plan))
        self.ends: dict[StreamName, int] = {}
        self._sent = {name: [0.0] * units for name, units in self.steps.homes.items()}
        self._outputs = {name: [self.steps.home_outputs] * units for name, units in self.steps.homes.items()}
        inputs = Counter((each.tensor, unit) for each in self.writes.values() for unit in each.held)
        counts = Counter(each.tensor for each in self.reads.values())
        self.has_ports = max(inputs.values(), default=0) <= self.steps.target.pmu.vector_in and all(
            count <= sum(self._outputs[name]) for name, count in counts.items()
        )
        if self.has_ports:
            order = sorted(self.reads, key=lambda name: len(self.reads[name].units))
            for name in (*order, *(name for name in order if len(self.reads[name].units) > 2)):
                self._choose_end(name)

    def _reads(self) -> Iterator[tuple[StreamName, HomeStream]]:
        plan, steps = self.plan, self.steps
        for link, words in steps.held.items():
            if (layout := steps.layout_of(link)).tensor in steps.homes:
                cycles = words / plan.fill_lanes(link)
                yield StreamName(link), _stream(steps, layout, [range(n) for n in layout.shape], cycles, cycles)
        for key in (key for key in plan.loads if steps.tensor_of(key) in steps.homes):
            layout, parts, share = steps.layout_of(key), plan.parts(key), plan.share(key)
            first, total = (cycles * share / parts for cycles in plan.loads[key])
            for squad in range(1 if plan.is_shared(key) else plan.squads):
                for start in range(0, parts, share):
                    indexes = plan.covered(key, squad, range(start, start + share))
                    yield StreamName(key, squad, start), _stream(steps, layout, indexes, first, total)

    def _choose_end(self, name: StreamName) -> None:
        """The unit with a free output that leaves the busiest of the chain least to send, and the chain shortest."""
        stream = self.reads[name]
        sent, outputs, units = self._sent[stream.tensor], self._outputs[stream.tensor], stream.units
        if name in self.ends:
            self._book(name, -1)
        stride = self.steps.target.chain_stride

        def busiest(way: range) -> list[float]:
            """Of the first so many units on the way to the end."""
            passed = accumulate(stream.total / stride * stream.held[at] for at in way)
            return [0, *accumulate((sent[at] + each for at, each in zip(way, passed, strict=True)), max)]

        down, up, hop = busiest(units), busiest(units[::-1]), chain_latency(self.steps.target, 1) / stride

        def cost(end: int) -> float:
            before, after = end - units.start, units[-1] - end
            return max(down[before], up[after], sent[end] + stream.total) + hop * max(before, after)

        if free := [unit for unit in units if outputs[unit]]:
            self.ends[name] = min(free, key=cost)
        else:
            spare = (unit for unit, left in enumerate(outputs) if left)
            self.ends[name] = min(spare, key=lambda unit: abs(2 * unit - units[0] - units[-1]))
        self._book(name, 1)

    def _book(self, name: StreamName, sign: int) -> None:
        stream = self.reads[name]
        self._outputs[stream.tensor][self.ends[name]] -= sign
        for unit, share in self._shares(name).items():
            self._sent[stream.tensor][unit] += sign * share * stream.total

    def chain(self, name: StreamName) -> range:
        """The places of the units that a read passes."""
        units, end = self.reads[name].units, self.ends[name]
        return range(min(units.start, end), max(units.stop, end + 1))

    def _shares(self, name: StreamName) -> dict[int, float]:
        chain, held, stride = self.chain(name), self.reads[name].held, self.steps.target.chain_stride
        sent = passing([held.get(unit, 0) for unit in chain], self.ends[name] - chain.start, stride)
        return dict(zip(chain, sent, strict=True))

    @cached_property
    def cycles(self) -> HomeCycles:
        users, latencies = dict[StreamName, BankUser](), defaultdict[StreamName, int](int)
        for name, stream in self.reads.items():
            shares: dict[Hashable, float] = {(stream.tensor, unit): x for unit, x in self._shares(name).items()}
            if isinstance(name.of, RowProduct) and self.plan.is_cut_in_depth(name.of):
                shares[name.of, name.squad] = 1 / self.plan.multipliers[name.of].feeds
            ahead = self.plan.slots(name.of) if isinstance(name.of, StepLink) else self._feed_slots(name)
            users[name], chain = BankUser(shares, stream.first, stream.total, ahead[0]), self.chain(name)
            longest = max(self.ends[name] - chain[0], chain[-1] - self.ends[name])
            latencies[name] = chain_latency(self.steps.target, 1 + ceil_div(longest, self.steps.target.chain_stride))
        for name, stream in self.writes.items():
            shares = {(stream.tensor, unit): share for unit, share in stream.held.items()}
            users[name] = BankUser(shares, 0, stream.total)
        found: HomeCycles = {}
        for name, (first, total) in zip(users, in_turns(list(users.values())), strict=True):
            before = found.get(name.of, (0, 0))
            found[name.of] = max(before[0], first + latencies[name]), max(before[1], total + latencies[name])
        return found

    def _feed_slots(self, name: StreamName) -> tuple[int, int]:
        assert isinstance(name.of, RowProduct)
        return self.plan.feed_slots(name.of)


def _stream(steps: Steps, layout: Layout, indexes: list[range], first: float, total: float) -> HomeStream:
    size, units = steps.tensors[layout.tensor].size, steps.homes[layout.tensor]
    own = stretch_of(layout, size, indexes) or range(size - 1, size)
    return HomeStream(layout.tensor, holdings(own, size, units), first, total)


def _writes(plan: RowPlan) -> Iterator[tuple[StreamName, HomeStream]]:
    steps = plan.steps
    for layout in (each for each in steps.group.results if each.tensor in steps.homes):
        total = prod(layout.shape) / steps.target.move_lanes(plan.precision(layout)) / plan.squads / plan.teams
        for squad, team in product(range(plan.squads), range(plan.teams)):
            indexes = plan.covered(layout, squad, range(team, team + 1))
            yield StreamName(layout, squad, team), _stream(steps, layout, indexes, 0, total)


def may_have_inputs(plan: RowPlan) -> bool:
    """Whether the homes of the results have about enough inputs, if each team's stretch is like the first one's."""
    steps = plan.steps
    for layout in (each for each in steps.group.results if each.tensor in steps.homes):
        reached = len(_stream(steps, layout, plan.covered(layout, 0, range(1)), 0, 0).held)
        if plan.teams * plan.squads * reached > steps.target.pmu.vector_in * steps.homes[layout.tensor]:
            return False
    return True


home_streams = by_identity(256)(HomeStreams)
