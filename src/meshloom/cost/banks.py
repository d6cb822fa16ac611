"""The time of streams that take turns at memory units, each of which moves a vector a cycle each way."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from heapq import nlargest
from typing import NamedTuple

BUSIEST = 4
"""A stream is taken to be held up only at so many of its units."""


class BankUser(NamedTuple):
    """A stream that alone takes those cycles for its `first` block and in `total`, and may run so many blocks `ahead`.
    `shares` has the part of each cycle that it takes of each unit's banks."""

    shares: Mapping[Hashable, float]
    first: float
    total: float
    ahead: int = 1


def holdings(stretch: range, size: int, units: int) -> dict[int, float]:
    """The share of a stretch of addresses that lies in each place of a home, for a tensor of `size` elements."""
    places = range(stretch[0] * units // size, stretch[-1] * units // size + 1)
    each = size / units
    return {at: (min(stretch.stop, (at + 1) * each) - max(stretch.start, at * each)) / len(stretch) for at in places}


def passing(held: Sequence[float], end: int, stride: int) -> list[float]:
    """What each unit of a chain sends, given what it holds: its own, and all that passes it on its way to number `end`,
    in steps of `stride` units."""
    sent = list(held)
    for at in range(end):
        sent[min(at + stride, end)] += sent[at]
    for at in range(len(held) - 1, end, -1):
        sent[max(at - stride, end)] += sent[at]
    return sent


def in_turns(users: Sequence[BankUser]) -> list[tuple[float, float]]:
    """Each stream's cycles for its first block and for all, beside the others. They start together and share alike."""
    meeting = defaultdict[Hashable, list[tuple[float, BankUser]]](list)
    for user in users:
        for unit, share in user.shares.items():
            meeting[unit].append((share, user))

    def total(user: BankUser, unit: Hashable) -> float:
        own = user.shares[unit] * user.total
        return sum(min(own, share * x.total) for share, x in meeting[unit])

    def first(user: BankUser, unit: Hashable) -> float:
        own = user.shares[unit] * user.first
        return sum(min(own, share * min(user.first, x.first * x.ahead, x.total)) for share, x in meeting[unit])

    def times(user: BankUser) -> tuple[float, float]:
        busy = nlargest(BUSIEST, user.shares, lambda unit: user.shares[unit] * len(meeting[unit]))
        return max(user.first, *(first(user, x) for x in busy)), max(user.total, *(total(user, x) for x in busy))

    return list(map(times, users))
