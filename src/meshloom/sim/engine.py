"""Simulated time: processes, the channels that they wait on, and the bandwidth that they share."""

from bisect import insort
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Sequence
from heapq import heappop, heappush
from itertools import count
from math import inf
from operator import attrgetter

from meshloom.design.design import Stage
from meshloom.sim.timeline import StageTime, Stall

MAX_SPANS = 2000
"""Busy intervals that are kept for each stage's timeline."""

Coroutine = Generator[float | None, None, None]
"""What a process does. It yields cycles to pass, or None to sleep until it is woken."""


class Clock:
    def __init__(self, now: float = 0.0) -> None:
        self.now = now
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._order = count()

    def at(self, time: float, action: Callable[[], object]) -> None:
        """Actions at one time run in the order that they were asked for."""
        heappush(self._events, (time, next(self._order), action))

    def run(self) -> None:
        events = self._events
        while events:
            self.now, _, action = heappop(events)
            action()


class Bandwidth:
    """A rate that streams share fairly: one that cannot use its share leaves the rest to the others."""

    def __init__(self, clock: Clock, capacity: float) -> None:
        self._clock, self._capacity = clock, capacity
        self._streams: list[_Streaming] = []
        self._settled = clock.now
        self._epoch, self._is_changing = 0, False

    def start(self, amount: float, limit: float, done: Callable[[], object]) -> None:
        """Calls `done` once `amount` has passed, at no more than `limit` a cycle."""
        self._advance()
        insort(self._streams, _Streaming(amount, limit, done), key=_LIMIT)

    def _advance(self) -> None:
        """Brings the streams up to now. The rate is shared out again once, after all that changes at this time."""
        if self._is_changing:
            return
        elapsed, self._settled = self._clock.now - self._settled, self._clock.now
        for stream in self._streams:
            stream.left -= stream.rate * elapsed
        self._is_changing = True
        self._epoch += 1
        self._clock.at(self._clock.now, self._share)

    def _share(self) -> None:
        self._is_changing = False
        spare, sharing, epoch = self._capacity, len(self._streams), self._epoch
        first, soonest = None, inf
        for stream in self._streams:
            fair = spare / sharing
            stream.rate = rate = fair if fair < stream.limit else stream.limit
            spare, sharing = spare - rate, sharing - 1
            if (time := stream.left / rate) < soonest or first is None:
                first, soonest = stream, time
        if first:
            self._clock.at(self._clock.now + max(0.0, soonest), lambda: self._finish(first, epoch))

    def _finish(self, first: "_Streaming", epoch: int) -> None:
        if epoch != self._epoch:
            return
        self._advance()
        first.left = 0.0
        finished = [stream for stream in self._streams if stream.left < 1e-6]
        self._streams = [stream for stream in self._streams if stream.left >= 1e-6]
        for stream in finished:
            stream.done()


_LIMIT = attrgetter("limit")


class _Streaming:
    __slots__ = ("done", "left", "limit", "rate")

    def __init__(self, left: float, limit: float, done: Callable[[], object]) -> None:
        self.left, self.limit, self.done, self.rate = left, limit, done, 0.0


class Process:
    """A running stage. `settled` is when all that it has issued will have landed, and `given` counts its
    signals by channel and side. It starts after a `delay`, and has issued so many `moves`."""

    def __init__(self, clock: Clock, index: int, stage: Stage) -> None:
        self.clock, self.index, self.stage = clock, index, stage
        self.counters: dict[str, int] = {}
        self.started = self.settled = clock.now
        self.finished: float | None = None
        self.busy = 0.0
        self.delay = self.moves = 0
        self.given: Counter[tuple[int, str]] = Counter()
        self.spans: list[tuple[float, float]] = []
        self.waits_for: tuple[str, tuple[int, ...]] = ("", ())
        self._stalls: dict[tuple[str, int | None], list[float]] = {}
        self._coroutine: Coroutine

    def start(self, coroutine: Coroutine) -> None:
        self._coroutine = coroutine
        self.clock.at(self.clock.now + self.delay, self.wake)

    def wake(self) -> None:
        try:
            delay = next(self._coroutine)
        except StopIteration:
            self.finished = self.clock.now
            return
        if delay is not None:
            self.clock.at(self.clock.now + delay, self.wake)

    def sleep(self, what: str, stages: tuple[int, ...] = ()) -> Coroutine:
        """Stalls until `wake`. A deadlock's report says `what` it waited for, and which `stages` could give it."""
        self.waits_for, since = (what, stages), self.clock.now
        yield None
        now = self.clock.now
        stall = self._stalls.setdefault((what, stages[0] if len(stages) == 1 else None), [0.0, 0.0, 0.0])
        stall[0] += now - since
        if now - since > stall[2] - stall[1]:
            stall[1:] = since, now

    def times(self, phase: int, stages: Sequence[Stage]) -> StageTime:
        """What it did, as one of the `stages` of phase number `phase`."""
        stalls = (
            Stall(what if giver is None else f"{what} from {stages[giver].name}", *figures)
            for (what, giver), figures in self._stalls.items()
        )
        stall, end = max(stalls, key=lambda each: each.cycles, default=None), self.finished or self.started
        return StageTime(
            self.stage.name, phase, self.stage.level, self.started, end, self.busy, tuple(self.spans), stall
        )

    def work(self, cycles: float, transfers: Iterable[tuple[Bandwidth, float]] = ()) -> Coroutine:
        """Is busy for `cycles`, or until each amount has passed its shared bandwidth, if that takes longer."""
        begin = self.clock.now
        pending = [(bandwidth, amount) for bandwidth, amount in transfers if amount > 0]
        for bandwidth, amount in pending:
            bandwidth.start(amount, amount / max(cycles, 1e-9), self.wake)
        for _ in pending:
            yield None
        if not pending:
            yield cycles
        self.busy += self.clock.now - begin
        if self.spans and self.spans[-1][1] == begin:
            self.spans[-1] = (self.spans[-1][0], self.clock.now)
        elif len(self.spans) < MAX_SPANS:
            self.spans.append((begin, self.clock.now))

    def land(self, latency: float, effect: Callable[[], object] = lambda: None) -> None:
        """Lets `effect` happen `latency` from now, and after all that was issued before it."""
        self.settled = max(self.settled, self.clock.now + latency)
        self.clock.at(self.settled, effect)


class Tally:
    """Tokens or credits that one process waits on. With several givers, one counts once each of them has given it."""

    def __init__(self, givers: Iterable[int], initial: int = 0) -> None:
        self._given = dict.fromkeys(givers, initial)
        self._taken = 0
        self._waiting: Process | None = None
        self._behind: set[int] = set()

    def give(self, giver: int, amount: int) -> None:
        self._given[giver] += amount
        if self._given[giver] >= self._taken:
            self._behind.discard(giver)
        if self._waiting and not self._behind:
            waiting, self._waiting = self._waiting, None
            waiting.wake()

    def take(self, process: Process, amount: int, what: str) -> Coroutine:
        self._taken += amount
        if behind := [giver for giver, given in self._given.items() if given < self._taken]:
            self._waiting, self._behind = process, set(behind)
            yield from process.sleep(what, tuple(behind))
