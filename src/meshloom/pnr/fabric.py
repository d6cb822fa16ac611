"""A resource graph as the flat arrays that the kernels read."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import NamedTuple
from weakref import finalize

import numpy as np

from meshloom.native import Floats, Ints
from meshloom.target.graph import ResourceGraph


class Lists(NamedTuple):
    """List `i` is `items[start[i]:start[i + 1]]`."""

    start: Ints
    items: Ints


class Sites(NamedTuple):
    """Positions are in hops from the graph's corner. `far` has four numbers for each site: how far a tree must go
    to the right, bottom, left and top, to meet one of its switches. `near[(kind * height + y) * width + x]` is a site
    of that kind close to (x, y)."""

    x: Floats
    y: Floats
    far: Floats
    of_kind: Lists
    near: Ints
    width: int
    height: int


class SwitchLinks(NamedTuple):
    """`into` lists the links that end at each switch, and `reverse` is a link's opposite, or -1. `box` holds
    left, top, right and bottom of each site's switches."""

    x: Floats
    y: Floats
    source: Ints
    sink: Ints
    reverse: Ints
    into: Lists
    of_site: Lists
    box: Floats


@dataclass(frozen=True)
class Fabric:
    """A position (x, y) of the graph is `((x, y) - corner) / hop` here."""

    graph: ResourceGraph
    kinds: dict[str, int]
    corner: Floats
    hop: float
    sites: Sites
    wires: SwitchLinks


_fabrics: dict[int, tuple[dict[str, int], Floats, float, Sites, SwitchLinks]] = {}


def lists(rows: Sequence[Sequence[int]]) -> Lists:
    start = np.fromiter(accumulate(map(len, rows), initial=0), np.int32)
    return Lists(start, np.fromiter(chain.from_iterable(rows), np.int32))


def _grouped(keys: Ints, count: int) -> Lists:
    """For each key below `count`, the positions that hold it."""
    order = np.argsort(keys, kind="stable").astype(np.int32)
    return Lists(np.searchsorted(keys[order], np.arange(count + 1)).astype(np.int32), order)


def transposed(rows: Lists, count: int) -> Lists:
    """For each item below `count`, the lists that hold it, in order."""
    start, positions = _grouped(rows.items, count)
    return Lists(start, (np.searchsorted(rows.start, positions, side="right") - 1).astype(np.int32))


def fabric_of(graph: ResourceGraph) -> Fabric:
    """Flattened once for as long as `graph` lives, since a search places many designs on it."""
    if id(graph) not in _fabrics:
        _fabrics[id(graph)] = _flatten(graph)
        finalize(graph, _fabrics.pop, id(graph))
    return Fabric(graph, *_fabrics[id(graph)])


def _flatten(graph: ResourceGraph) -> tuple[dict[str, int], Floats, float, Sites, SwitchLinks]:
    kinds = {kind: index for index, kind in enumerate(dict.fromkeys(site.kind for site in graph.sites))}
    centres = np.array([(site.x, site.y) for site in graph.sites], np.float32)
    switches = np.array(graph.switches, np.float32)
    source, sink = np.array(graph.links, np.int32).reshape(-1, 2).T.copy()
    hop = float(np.abs(switches[source] - switches[sink]).sum(axis=1).max(initial=0)) or 1.0
    corner = centres.min(axis=0)
    centres, switches = (centres - corner) / hop, (switches - corner) / hop

    number = {link: index for index, link in enumerate(graph.links)}
    reverse = np.array([number.get((end, start), -1) for start, end in graph.links], np.int32)
    of_site = lists([site.switches for site in graph.sites])
    box = np.hstack([edge.reduceat(switches[of_site.items], of_site.start[:-1]) for edge in (np.minimum, np.maximum)])
    x, y = switches.T.copy()
    wires = SwitchLinks(x, y, source, sink, reverse, _grouped(sink, len(switches)), of_site, box.ravel())

    kind = np.array([kinds[site.kind] for site in graph.sites], np.int32)
    near = _near(centres, kind, len(kinds))
    x, y = centres.T.copy()
    far = box * np.array([1, 1, -1, -1], np.float32)
    sites = Sites(x, y, far.ravel(), _grouped(kind, len(kinds)), near.ravel(), near.shape[2], near.shape[1])
    return kinds, corner, hop, sites, wires


def _near(centres: Floats, kind: Ints, kinds: int) -> Ints:
    """Each site marks its cell of its kind's grid, and the marks spread until no cell is empty."""
    x, y = (centres + 0.5).astype(np.int32).T
    near = np.full((kinds, y.max() + 1, x.max() + 1), -1, np.int32)
    near[kind, y, x] = np.arange(len(kind))
    while (near < 0).any():
        for view in (near, near[:, :, ::-1], near.swapaxes(1, 2), near.swapaxes(1, 2)[:, :, ::-1]):
            view[:, :, 1:] = np.where(view[:, :, 1:] < 0, view[:, :, :-1], view[:, :, 1:])
    return near
