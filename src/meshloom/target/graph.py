"""The resource graph: sites, switches and links as integers with capacities."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property

Link = tuple[int, int]
"""From one switch to another."""


@dataclass(frozen=True, slots=True)
class Site:
    """A place for one unit of `kind`, centred at (x, y). Its ports reach any of `switches`."""

    kind: str
    x: float
    y: float
    switches: tuple[int, ...]


@dataclass(frozen=True)
class ResourceGraph:
    """`switches` are positions and `links` directed pairs of switches.

    Every link carries up to `capacity[network]` nets of each network, and `ports[kind][network]` is a unit's budget
    of inputs and of outputs.
    """

    sites: tuple[Site, ...]
    switches: tuple[tuple[float, float], ...]
    links: tuple[Link, ...]
    capacity: dict[str, int]
    ports: dict[str, dict[str, tuple[int, int]]]

    def count(self, kind: str) -> int:
        return self._counts[kind]

    @cached_property
    def _counts(self) -> Counter[str]:
        return Counter(site.kind for site in self.sites)
