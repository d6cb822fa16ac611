"""How many switches a Tensix engine's transfers pass, by the phase's nets."""

from meshloom.design.design import Phase
from meshloom.design.tensix import Fanout
from meshloom.target.tensix import NETWORKS, Tensix


class Distances:
    def __init__(self, phase: Phase, target: Tensix) -> None:
        self._width, self._height = target.noc.width, target.noc.height
        self._target, sites = target, target.graph.sites
        self._places = [divmod(sites[unit.site].switches[0], self._width) for unit in phase.units]
        self._banks, self._cores = (
            [divmod(site.switches[0], self._width) for site in sites if site.kind == kind] for kind in ("bank", "core")
        )
        self._homes = {buffer.name: buffer.units for buffer in phase.buffers}
        self._means: dict[object, float] = {}
        self._trees: dict[tuple[int, str], int] = {}
        for net in phase.nets:
            if net.route and not net.join:
                key = net.root.unit, net.network
                self._trees[key] = max(self._trees.get(key, 0), 1 + len(net.route.links))

    def mean(self, core: int, tensor: str, noc: int, writes: bool, spread: bool = False) -> float:
        """To or from a tensor's homes: all the banks, all the cores if it is `spread` over them, or those of its
        buffer. One of those reads its own shard."""
        homes = self._homes.get(tensor, ())
        key = core, tensor in self._homes and tensor, noc, writes, spread
        if key not in self._means:
            (y, x), way = self._places[core], 1 if writes != bool(noc) else -1
            others = self._cores if spread else [self._places[home] for home in homes] or self._banks
            hops = [1 + way * (row - y) % self._height + way * (column - x) % self._width for row, column in others]
            self._means[key] = 0 if core in homes else sum(hops) / len(hops)
        return self._means[key]

    def multicast(self, core: int, noc: int) -> int:
        return self._trees.get((core, NETWORKS[noc]), 0)

    def to_rectangle(self, core: int, fanout: Fanout, noc: int) -> int:
        """Of a multicast that has no net."""
        (y, x), sites = self._places[core], self._target.graph.sites
        ends = (sites[site].switches[0] for site in fanout.sites(self._target.mesh.cols, noc))
        return len({switch for end in ends for switch in self._target.route(noc, y * self._width + x, end)})
