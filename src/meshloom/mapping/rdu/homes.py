"""Where a stream meets a tensor: at an address generator, or at the memory units that are its home."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from meshloom.cost.links import home_stride
from meshloom.design.access import Access, Box, Pin
from meshloom.design.design import Buffer
from meshloom.errors import exhausted
from meshloom.ir.tensor import Tensor
from meshloom.ir.workload import Options
from meshloom.mapping.builder import PhaseBuilder
from meshloom.target.rdu import Rdu


class MemoryEnd(NamedTuple):
    """The units through which a stream reaches a tensor. It is `shared` if other streams reach the same home."""

    units: tuple[int, ...]
    shared: bool = False

    def access(self, box: Box, pin: Pin) -> Access:
        return Access(box, pin, units=self.units if self.shared else ())


class Homes:
    """Hands out the memory ends of one phase. A home has one stream each way, unless it has been `spread`."""

    def __init__(self, phase: PhaseBuilder, target: Rdu, options: Options, stride: int = 0) -> None:
        """A read passes from a unit to one `stride` further on; by default, as far as the options leave inputs for."""
        self.phase, self.target, self.options = phase, target, options
        self._stride = stride or home_stride(target, options)
        self._waiting: dict[tuple[str, bool], list[tuple[list[int], list[int], list[int]]]] = {}
        """For each stream that is yet to come, the units before its own, its own, and those after them."""
        self._links: dict[tuple[int, int], str] = {}
        self._crowded: set[tuple[str, bool]] = set()

    def buffer(self, tensor: Tensor) -> Buffer:
        """That of a tensor whose tier is sram, on the sites that the options give it."""
        phase, name = self.phase, tensor.name
        if name not in phase.buffers:
            sites = self.options.sites.get(name) or (-1,) * self.target.pmus_for(tensor.bytes)
            if len(sites) < (needed := self.target.pmus_for(tensor.bytes)):
                raise exhausted(f"{name} on the sites given", "PMUs", needed, len(sites))
            units = tuple(phase.unit(f"{name}.home{index}", "pmu", site) for index, site in enumerate(sites))
            phase.buffers[name] = Buffer(name, tensor.precision, tensor.shape, 1, units)
        return phase.buffers[name]

    def spread(self, tensor: Tensor, writing: bool, stretches: Sequence[range]) -> None:
        """Shares a home among the streams that come next, which touch these stretches of its addresses. While there
        are enough units, each stream ends at one of its own. Beyond that they share the units' ports."""
        units, count, pmu = list(self.buffer(tensor).units), len(stretches), self.target.pmu
        ports = pmu.vector_in if writing else pmu.vector_out
        most = len(units) * ports
        if count > most or (tensor.name, writing) in self._waiting:
            raise self._exhausted(tensor, writing, max(count, 2), most)
        touched = [_holders(each, tensor.size, len(units)) for each in stretches]
        owned = _owned(touched, len(units)) if count <= len(units) else _least_taken(touched, len(units), ports)
        self._waiting[tensor.name, writing] = [
            (units[each.start : min(own.start, each.stop)], units[own.start : own.stop], units[own.stop : each.stop])
            for each, own in zip(touched, owned, strict=True)
        ]
        if count > len(units):
            self._crowded.add((tensor.name, writing))

    def through(self, tensor: Tensor, places: range, end: int | None = None) -> MemoryEnd:
        """For a stream that takes turns with any others at those units of a home. A read leaves from the one at `end`,
        and a write has none."""
        units = self.buffer(tensor).units
        if end is None:
            return MemoryEnd(units[places.start : places.stop], True)
        before, after = units[places.start : end], units[end + 1 : places.stop]
        return self._chained(tensor, before, units[end : end + 1], after, True)

    def end(self, tensor: Tensor, name: str, writing: bool) -> MemoryEnd:
        """A new address generator called `name`, or the next stream's part of the tensor's home."""
        if tensor.tier != "sram":
            return MemoryEnd((self.phase.unit(name, "ag"),))
        home = self.buffer(tensor).units
        if not (waiting := self._waiting.setdefault((tensor.name, writing), [([], list(home), [])])):
            raise self._exhausted(tensor, writing, 2, 1)
        before, own, after = waiting.pop(0)
        shared = tuple(own) != home or (tensor.name, writing) in self._crowded
        if writing:
            return MemoryEnd((*before, *reversed(after), *own), shared)
        return self._chained(tensor, before, own, after, shared)

    def _chained(
        self, tensor: Tensor, before: Sequence[int], own: Sequence[int], after: Sequence[int], shared: bool
    ) -> MemoryEnd:
        stride = self._stride if shared else 1
        for way in ([*before, *own], [*reversed(after), own[-1]]):
            self._links |= {(way[at], way[min(at + stride, len(way) - 1)]): tensor.name for at in range(len(way) - 1)}
        return MemoryEnd((*before, *reversed(after), *own), shared)

    def link(self) -> None:
        """Adds the nets from unit to unit, once every stream has its own."""
        for number, ((unit, following), name) in enumerate(self._links.items()):
            self.phase.branch(f"{name}.chain{number}", unit, following)

    def _exhausted(self, tensor: Tensor, writing: bool, streams: int, most: int) -> Exception:
        what = f"streams that {'store' if writing else 'load'} {tensor.name} in SRAM"
        return exhausted(self.phase.name, what, streams, min(streams - 1, most))


def _holders(stretch: range, size: int, units: int) -> range:
    return range(stretch[0] * units // size, stretch[-1] * units // size + 1) if stretch else range(0)


def _owned(touched: Sequence[range], units: int) -> list[range]:
    """For each of no more streams than there are units, some that are its alone. A unit on the seam of two belongs to
    the later, which has left it by the time that the earlier gets there. A wider overlap is cut in the middle."""
    middles = [(each.start + each.stop) / 2 if each else units for each in touched]
    order = sorted(range(len(touched)), key=middles.__getitem__)
    firsts: list[int] = []
    for number, (earlier, each) in enumerate(pairwise([range(0), *(touched[at] for at in order)])):
        low = max(each.start, (each.start + earlier.stop - 1) // 2) if each else units
        firsts.append(min(max(low, firsts[-1] + 1 if firsts else 0), units - len(touched) + number))
    owned = {
        at: range(first, max(first + 1, min(following, touched[at].stop)))
        for at, (first, following) in zip(order, pairwise([*firsts, units]), strict=True)
    }
    return [owned[at] for at in range(len(touched))]


def _least_taken(touched: Sequence[range], units: int, ports: int) -> list[range]:
    """For each stream, a unit near the middle of those that it touches, at which few others end; or if those have no
    `ports` left, the nearest that has."""
    ends, found = [0] * units, []
    for each in touched:
        middle = (each.start + each.stop - 1) / 2
        near = [unit for unit in each if abs(unit - middle) <= max(1, len(each) / 4)] or range(units)
        _, _, unit = min((ends[unit], abs(unit - middle), unit) for unit in near)
        if ends[unit] >= ports:
            unit = min((unit for unit in range(units) if ends[unit] < ports), key=lambda unit: abs(unit - middle))
        ends[unit] += 1
        found.append(range(unit, unit + 1))
    return found
