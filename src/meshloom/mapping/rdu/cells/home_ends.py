"""Chooses the unit of a home from which each of its streams leaves, where their stretches may overlap."""

from collections.abc import Sequence
from itertools import accumulate

from meshloom.cost.cells.homes import held_shares

CHOICES, PASSES = 6, 2


def places_of(stretch: range, units: int, size: int) -> range:
    """The units that hold it, by their place in the home. Any will do for no words."""
    return range(stretch.start * units // size, stretch[-1] * units // size + 1) if stretch else range(1)


def read_ends(stretches: Sequence[range], units: int, size: int, ports: int) -> list[int]:
    """A unit sends all the words of a stream that ends at it, and passes on some of those of the others. So each
    stream ends where that loads the units most evenly, and otherwise near its middle."""
    loads, taken, ends = [0.0] * units, [0] * units, dict[int, int]()
    places = [places_of(each, units, size) for each in stretches]
    shares = [held_shares(each, range(units), size) for each in stretches]

    def passing(stream: int, end: int) -> list[float]:
        held, at = [shares[stream].get(place, 0.0) for place in places[stream]], end - places[stream].start
        return [*accumulate(held[:at]), 1.0, *reversed([*accumulate(held[:at:-1])])]

    def charge(stream: int, sign: int) -> None:
        taken[ends[stream]] += sign
        for place, share in zip(places[stream], passing(stream, ends[stream]), strict=True):
            loads[place] += sign * share

    def strain(stream: int, end: int) -> tuple[bool, float]:
        added = zip(places[stream], passing(stream, end), strict=True)
        return taken[end] >= ports, round(sum((loads[place] + share) ** 4 for place, share in added), 6)

    for stream, own in [*enumerate(places)] * PASSES:
        if stream in ends:
            charge(stream, -1)
        nearest = sorted(own, key=lambda place: abs(2 * place - own.start - own[-1]))[:CHOICES]
        ends[stream] = min(nearest, key=lambda end: strain(stream, end))
        charge(stream, 1)
    return list(ends.values())
