"""One way to share the chip out among a group's steps, and the buffers and streams that follow from it."""

from dataclasses import dataclass
from functools import cached_property
from math import ceil
from typing import NamedTuple

from meshloom.cost.matmul.lines import reach
from meshloom.cost.regions import block_cycles, sweep_cycles
from meshloom.ir.addresses import matrix_inner_axis, stretch_of
from meshloom.ir.layout import Layout
from meshloom.ir.precision import Precision
from meshloom.ir.rounding import ceil_div, even_cut
from meshloom.mapping.rdu.rowwise.masks import MaskedAxis
from meshloom.mapping.rdu.rowwise.steps import RowProduct, RowStep, RowSweep, StepLink, Steps

SLIVERS, SHORT_RUN, SHORT_SLIVER = 4, 32, 16
"""A block is cut into so many slivers, in a run of up to so many blocks, if each then takes at least so many cycles."""
LONG_LOAD = 6
"""In latencies of the DRAM: a load that takes less is not worth nets to every feed."""

Streamed = StepLink | RowProduct
"""An operand that is loaded: the rows of a link, or a product's second factor."""


class Multipliers(NamedTuple):
    """A team's share of one product: `pcus` compute units, each with `streams` accumulators of m x n x k `lanes`."""

    lanes: tuple[int, int, int]
    streams: int
    pcus: int

    @property
    def feeds(self) -> int:
        """The streams of the second factor, over all the units."""
        return self.pcus * self.streams

    def block(self, width: int) -> int:
        """The columns of each stream."""
        return ceil_div(width, self.feeds)

    def columns(self, width: int) -> int:
        """Those of each unit."""
        return self.streams * self.block(width)

    def cycles(self, height: int, width: int, depth: int, vector: int) -> int:
        return block_cycles((height, self.block(width), depth), self.lanes, self.streams, vector)


class Segment(NamedTuple):
    """So many `tiles` of rows from number `first` on, which need `columns` of the masked axis."""

    first: int
    tiles: int
    columns: int


@dataclass(frozen=True)
class RowPlan:
    """A team has every step, and takes `height` rows of each tile. A squad is so many `teams`, which share the
    products' second factors. The `squads` each take a stretch of the batches. The tiles are cut into `cuts`
    segments at most, each of which fetches as much of the second factors as it needs."""

    steps: Steps
    mask: MaskedAxis
    height: int
    teams: int
    squads: int
    multipliers: dict[RowProduct, Multipliers]
    cuts: int = 1

    @property
    def batches(self) -> int:
        return ceil_div(self.steps.batch, self.squads)

    @cached_property
    def segments(self) -> list[Segment]:
        tile, rows = self.height * self.teams, self.steps.rows
        tiles = ceil_div(rows, tile)
        length = ceil_div(tiles, self.cuts)
        found: list[Segment] = []
        for first in range(0, tiles, length):
            count, columns = min(length, tiles - first), self.mask.needed(first * tile, (first + length) * tile)
            if found and found[-1].columns == columns:
                found[-1] = found[-1]._replace(tiles=found[-1].tiles + count)
            else:
                found.append(Segment(first, count, columns))
        return found

    @cached_property
    def has_stretches(self) -> bool:
        """Whether each team has its own stretch of the rows, and so of a home. Else the blocks are dealt out in
        rotation, and a tile's rows lie together."""
        return len(self.segments) == 1 and bool(self.steps.rows_at_home or self.kept)

    @cached_property
    def abreast(self) -> int:
        """So many squads work on the same stretch of a home, and lie side by side."""
        for layout in self.steps.rows_at_home[:1] if self.has_stretches else ():
            size, (batches, *others) = self.steps.tensors[layout.tensor].size, map(range, layout.shape)
            own, whole = (len(stretch_of(layout, size, [each, *others])) for each in (range(self.batches), batches))
            return max(1, round(self.squads * own / whole))
        return 1

    @property
    def pitch(self) -> int:
        """The rows from a team's block to the next team's."""
        return self.height * (self.segments[0].tiles if self.has_stretches else 1)

    @cached_property
    def kept(self) -> set[StepLink]:
        """The operands that are the same in every batch, and of which a team keeps all its rows."""
        steps, (segment, *others) = self.steps, self.segments
        room = steps.target.pmu.bytes / (self.height * max(2, segment.tiles))
        shared = (link for link in steps.links if self.batches > 1 and not others and self.is_shared(link))
        loaded = (link for link in shared if not link.maker and link not in steps.held)
        return {link for link in loaded if self.columns(link) * link.precision.bytes <= room}

    @cached_property
    def slivers(self) -> int:
        """Sweeps hand a block on to one another in so many parts, if the run is so short that its way through them
        counts. With no product, the block itself can be that small."""
        (segment, *others), count = self.segments, min(self.height, SLIVERS)
        is_short = not others and self.batches * segment.tiles <= SHORT_RUN and self.period >= SHORT_SLIVER * count
        return count if is_short and self.multipliers else 1

    def slivers_of(self, step: RowStep) -> tuple[int, int]:
        """The parts in which a step takes a block, and those in which it gives one."""
        sides = self.steps.inputs(step), self.steps.outputs(step)
        taken, given = (self.slivers if any(link.joins_sweeps for link in side) else 1 for side in sides)
        return taken, given

    def covered(self, operand: Streamed | Layout, squad: int, parts: range) -> list[range]:
        """The indexes that some `parts` of an operand, or some teams of a result, take in the whole run."""
        layout = operand if isinstance(operand, Layout) else self.steps.layout_of(operand)
        indexes = [range(squad * self.batches, (squad + 1) * self.batches), *map(range, layout.shape[1:])]
        if not isinstance(operand, RowProduct):
            axis, size = 1, self.pitch * self.has_stretches
        elif self.is_cut_in_depth(operand):
            axis, size = 1, 1
        else:
            axis, size = 2, self.multipliers[operand].block(operand.width)
        if size and len(self.segments) == 1:
            indexes[axis] = range(parts.start * size, parts.stop * size)
        return indexes

    def width(self, step: RowStep, segment: Segment | None = None) -> int:
        return segment.columns if segment and step in self.mask.shortened else step.width

    def depth(self, step: RowProduct, segment: Segment | None = None) -> int:
        return segment.columns if segment and step in self.mask.summing else step.depth

    def columns(self, link: StepLink, segment: Segment | None = None) -> int:
        """What the user reads of each row."""
        if link.term.op == "fold":
            return 1
        return self.depth(link.user, segment) if isinstance(link.user, RowProduct) else self.width(link.user, segment)

    def stored_columns(self, link: StepLink) -> int:
        """A product writes whole blocks."""
        if not isinstance(link.maker, RowProduct):
            return self.columns(link)
        own = self.multipliers[link.maker]
        return own.block(link.maker.width) * own.feeds

    def slots(self, link: StepLink) -> tuple[int, int]:
        """A buffer's depth and its memory units. It has a slot for each level that it spans, and as many more as
        are free and hide the latency on the way."""
        if link in self.steps.held or link in self.kept:
            return 1, 1
        least = link.user.level - link.maker.level + 1 if link.maker else 2
        round_trip = self._round_trip(least) + 2 * self.steps.target.dram.read_latency * (not link.maker)
        round_trip += self._across * any(isinstance(step, RowProduct) for step in (link.maker, link.user))
        size = self.height * self.stored_columns(link) * link.precision.bytes
        return self._fitted(size, least, least + 2 + round_trip // self.period)

    @cached_property
    def sharing(self) -> list[list[StepLink]]:
        """The links whose buffers share a memory unit: totals of rows, and held operands, as far as its banks serve
        them all at once."""
        steps, groups = self.steps, []
        words = {link: self.height for link in steps.links if link.term.op == "fold"}
        held = {link: steps.sweep_lanes[link.user] for link in steps.held if isinstance(link.user, RowSweep)}
        for own in (words, held):
            bits = max((count * link.precision.bits for link, count in own.items()), default=1)
            room = steps.target.pmu.bytes // max((self._bytes(link) for link in own), default=1)
            most = max(
                1, min(steps.target.pmu.banks * 32 // bits, steps.home_outputs, steps.target.pmu.vector_in, room)
            )
            groups += [[*own][at : at + most] for at in range(0, len(own), most)]
        return [group for group in groups if len(group) > 1]

    def fill_lanes(self, link: StepLink) -> int:
        """The elements of a held operand that are written in a cycle, beside those that share its unit."""
        sharers = next((group for group in self.sharing if link in group), [link])
        return self.steps.target.move_lanes(link.precision) // len(sharers)

    def _bytes(self, link: StepLink) -> int:
        return ceil(self.steps.held.get(link, self.height) * self.slots(link)[0] * link.precision.bytes)

    def feed_slots(self, step: RowProduct) -> tuple[int, int]:
        """The same for one stream of a second factor."""
        size = step.depth * self.multipliers[step].block(step.width) * self.precision(step.b).bytes
        wanted = 3 + (self._round_trip(2) + self._across) // (self.period * self.segments[0].tiles)
        return self._fitted(size, 1, min(wanted, self.batches * len(self.segments)))

    def sums(self, step: RowProduct) -> Precision:
        """The format that a product's results are kept in."""
        return self.steps.outputs(step)[0].precision

    def collectors(self, step: RowProduct) -> int:
        """None where the buffers that take the results have an input for each multiplier."""
        count, ports = self.multipliers[step].pcus, self.steps.target.pmu.vector_in
        chained = self._is_chained(step)
        return 0 if count + chained <= ports else ceil_div(count, ports - chained)

    def _is_chained(self, step: RowProduct) -> bool:
        """Whether a buffer that takes its results has several units, and so one input less."""
        return any(self.slots(link)[1] > 1 for link in self.steps.outputs(step))

    def collector_slots(self, step: RowProduct) -> tuple[int, int]:
        own = self.multipliers[step]
        columns = ceil_div(own.pcus, self.collectors(step)) * own.columns(step.width)
        return self._fitted(
            self.height * columns * self.sums(step).bytes, 2, 3 + (self._round_trip(2) + self._across) // self.period
        )

    @property
    def _across(self) -> int:
        """What a round trip gains if it passes a product, whose streams and signals reach all the teams of a squad."""
        mesh = self.steps.target.mesh
        return 3 * (mesh.rows + mesh.cols)

    def _round_trip(self, slots: int) -> int:
        """About that of a credit, for a buffer that needs so many slots."""
        return 3 * (self.steps.target.pmu.stages + self.steps.target.pcu.stages) * slots

    def _fitted(self, size: float, least: int, most: int) -> tuple[int, int]:
        target = self.steps.target
        units = target.pmus_for(least * size)
        return min(most, int(units * target.pmu.bytes // size)), units

    def precision(self, layout: Layout) -> Precision:
        return self.steps.tensors[layout.tensor].precision

    @cached_property
    def team_pcus(self) -> int:
        return sum(each.pcus for each in self.multipliers.values()) + sum(
            len(c.runs) for c in self.steps.chains.values()
        )

    @cached_property
    def team_pmus(self) -> int:
        collecting = (n * self.collector_slots(step)[1] for step in self.multipliers if (n := self.collectors(step)))
        spared = sum(len(group) - 1 for group in self.sharing)
        return sum(self.slots(link)[1] for link in self.steps.links) + sum(collecting) - spared

    @cached_property
    def squad_pmus(self) -> int:
        return sum(own.feeds * self.feed_slots(step)[1] for step, own in self.multipliers.items())

    @property
    def has_ports(self) -> bool:
        """Whether each buffer has an input for every unit that fills it."""
        ports = self.steps.target.pmu.vector_in
        for step, own in self.multipliers.items():
            if collectors := self.collectors(step):
                each = ceil_div(own.pcus, collectors) + (self.collector_slots(step)[1] > 1)
                if max(collectors + self._is_chained(step), each) > ports:
                    return False
        return True

    @cached_property
    def tile_cycles(self) -> dict[RowStep, list[int]]:
        """Each step's time for one tile of each segment."""
        return {step: [self._cycles(step, segment) for segment in self.segments] for step in self.steps.steps}

    @cached_property
    def period(self) -> int:
        """The slowest step's time for the first tile."""
        return max(cycles[0] for cycles in self.tile_cycles.values())

    def _cycles(self, step: RowStep, segment: Segment) -> int:
        target, width = self.steps.target, self.width(step, segment)
        if isinstance(step, RowSweep):
            chain = self.steps.chains[step]
            return sweep_cycles(self.height, width, self.steps.sweep_lanes[step], chain.interval, chain.fold_latency)
        own = self.multipliers[step]
        busy = own.cycles(self.height, width, self.depth(step, segment), target.lanes(step.accumulator))
        return max(busy, ceil_div(self.height * width, target.move_lanes(self.sums(step))))

    def total(self, cycles: list[int]) -> int:
        return self.batches * sum(each * segment.tiles for each, segment in zip(cycles, self.segments, strict=True))

    @cached_property
    def loads(self) -> dict[Streamed, tuple[float, float]]:
        """For each loaded operand, one stream's cycles for what a squad needs first, and for all that it needs."""
        found: dict[Streamed, tuple[float, float]] = {}
        rows = min(self.steps.rows, self.height * self.teams)
        for link in self.steps.links:
            if not link.maker and link not in self.steps.held:
                lanes = self.steps.target.move_lanes(link.precision)
                each = [rows * ceil_div(self.columns(link, segment), lanes) for segment in self.segments]
                whole = self.total(each) / self.batches
                found[link] = (whole, whole) if link in self.kept else (each[0], self.total(each))
        for step in self.multipliers:
            lanes = self.steps.target.move_lanes(self.precision(step.b))
            each = [ceil_div(self.width(step, x) * self.depth(step, x), lanes) for x in self.segments]
            found[step] = each[0], self.batches * sum(each)
        return found

    @cached_property
    def loaders(self) -> dict[Streamed, int]:
        """A squad's streams for each operand."""
        counts = self._dram_loaders() | self._home_loaders()
        return {key: even_cut(self.parts(key), counts[key]) for key in self.loads}

    def _dram_loaders(self) -> dict[Streamed, int]:
        """Each further address generator goes to the operand that takes longest, until they fill the DRAM or keep
        well ahead of the steps."""
        steps, target = self.steps, self.steps.target
        loads = {key: each for key, each in self.loads.items() if steps.tensor_of(key) not in steps.homes}
        free = (target.ag.count - len(steps.held)) // self.squads - self.teams * steps.dram_results
        busiest = max(map(self.total, self.tile_cycles.values()))
        filling = 1.5 * target.filling_streams()
        most = {key: self._most_loaders(key) for key in loads}
        counts = dict.fromkeys(loads, 1)
        while sum(counts.values()) < min(free, len(loads) + filling / self.squads):
            slow = {
                key: max(50 * first, 2 * total) / counts[key]
                for key, (first, total) in loads.items()
                if counts[key] < most[key]
            }
            if not slow or max(slow.values()) < busiest:
                break
            counts[max(slow, key=slow.__getitem__)] += 1
        return counts

    def _most_loaders(self, key: Streamed) -> int:
        if isinstance(key, StepLink) or matrix_inner_axis(key.b) == 1:
            return self.parts(key)
        return min(self.parts(key), self._feed_inputs(key) if self.is_cut_in_depth(key) else self._bursts_across(key))

    def _bursts_across(self, step: RowProduct) -> int:
        """A loader's box is at least one wide."""
        return max(1, int(step.width * self.precision(step.b).bytes // self.steps.target.dram.burst_bytes))

    def _feed_inputs(self, step: RowProduct) -> int:
        pmu = self.steps.target.pmu
        return max(1, min(pmu.vector_in - (self.feed_slots(step)[1] > 1), pmu.scalar_in, pmu.scalar_out))

    def _home_loaders(self) -> dict[Streamed, int]:
        """As many as have units to themselves, and as the home has outputs for."""
        steps = self.steps
        counts = {key: self._apart(key) for key in self.loads if steps.tensor_of(key) in steps.homes}
        for name, units in steps.homes.items():
            own = {key: 1 if self.is_shared(key) else self.squads for key in counts if steps.tensor_of(key) == name}
            outputs = units * steps.home_outputs - sum(steps.tensor_of(link) == name for link in steps.held)
            while sum(counts[key] * squads for key, squads in own.items()) > outputs:
                if counts[most := max(own, key=counts.__getitem__)] == 1:
                    break
                counts[most] = counts[most] * 3 // 4
        return counts

    def _apart(self, key: Streamed) -> int:
        """How many of a squad's streams can each have their own stretch of an operand's home."""
        steps, parts = self.steps, self.parts(key)
        layout = steps.layout_of(key)
        size = steps.tensors[layout.tensor].size
        whole, one = (len(stretch_of(layout, size, self.covered(key, 0, range(n)))) for n in (parts, 1))
        most = min(parts, round(whole / max(1, one)))
        if isinstance(key, RowProduct) or steps.home_outputs == 1:
            most = min(most, ceil(whole / size * steps.homes[layout.tensor]))
        if isinstance(key, RowProduct) and self.is_cut_in_depth(key):
            most = min(most, self._feed_inputs(key))
        return max(1, most)

    def is_cut_in_depth(self, step: RowProduct) -> bool:
        """Whether each stream of a second factor brings some steps of the sum to all the feeds, where it would bring
        some feeds all theirs. That is so where those steps lie in different units of a home, or where it has many
        rows of too few bursts for as many streams."""
        _, depth, width = (reach(axis) for axis in step.b.axes)
        if len(self.segments) > 1 or depth <= width:
            return False
        feeds = min(self.multipliers[step].feeds, self._feed_inputs(step))
        is_long = step.depth > LONG_LOAD * self.steps.target.dram.read_latency
        return step.b.tensor in self.steps.homes or (is_long and self._bursts_across(step) < feeds)

    def parts(self, key: Streamed) -> int:
        """What an operand's loaders share out: teams, feeds, or steps of a sum."""
        if not isinstance(key, RowProduct):
            return self.teams
        return self.depth(key, self.segments[0]) if self.is_cut_in_depth(key) else self.multipliers[key].feeds

    def share(self, key: Streamed) -> int:
        """Each loader's parts."""
        return ceil_div(self.parts(key), self.loaders[key])

    def is_shared(self, key: Streamed) -> bool:
        """Whether one loader serves all the squads: the operand is the same in every batch, and its sweep has another
        that tells the batches apart."""
        if isinstance(key, RowProduct) or not isinstance(key.user, RowSweep) or not _is_same_in_batches(key):
            return False
        return not all(map(_is_same_in_batches, self.steps.inputs(key.user)))


def _is_same_in_batches(link: StepLink) -> bool:
    return bool(link.term.layout and not any(digit.stride or digit.step for digit in link.term.layout.axes[0]))
