"""The time of regions that hand tiles on to one another."""

from collections.abc import Iterable, Mapping, Sequence
from math import ceil, prod
from typing import NamedTuple

from meshloom.ir.rounding import ceil_div, tree_levels


class RegionTime(NamedTuple):
    """The cycles that a region at `level` of the pipeline takes for its `first` tile, for its `last` and for all.

    Its results reach the next level `latency` cycles later. It cannot start before its own operands are `ready`,
    nor end before it has been `fed` the last of them and has used that.
    """

    level: int
    first: float
    total: float
    last: float
    latency: float
    ready: float = 0
    fed: float = 0


def makespan(regions: Iterable[RegionTime]) -> float:
    """The longest way through: the first tile down to some level, every tile there, and the last one from there on."""
    levels: dict[int, list[RegionTime]] = {}
    for region in regions:
        levels.setdefault(region.level, []).append(region)
    arrives = ends = 0.0
    for _, own in sorted(levels.items()):
        starts = [max(arrives, each.ready) for each in own]
        arrives = max(start + each.first + each.latency for start, each in zip(starts, own, strict=True))
        ends = max(
            max(ends + each.last, start + each.total, each.fed) + each.latency
            for start, each in zip(starts, own, strict=True)
        )
    return ends


def through_buffer(
    writer: Sequence[float], reader: Sequence[float], tiles: Sequence[int], round_trip: float, depth: int
) -> float:
    """The least time for runs of so many `tiles` to pass a buffer, given each end's cycles for one tile of each run.
    A slot is held from the start of its write to the end of its read, and `round_trip` cycles more."""
    rounds = sum(count * (a + b + round_trip) for a, b, count in zip(writer, reader, tiles, strict=True))
    return rounds / depth * max(0, 1 - depth / sum(tiles))


def block_cycles(block: tuple[int, int, int], lanes: tuple[int, int, int], streams: int, vector: int) -> int:
    """A multiplier's cycles for an m x n x k block of each of its `streams`. Sums drain a `vector` a cycle."""
    row_passes, column_passes, steps = map(ceil_div, block, lanes)
    return row_passes * column_passes * (steps + streams * ceil_div(lanes[0] * lanes[1], vector) - 1)


def multiplier_stages(lanes: tuple[int, int, int], streams: int, vector: int) -> int:
    """The stages of a compute unit that m x n x k `lanes` take for their `streams`, with the tree that adds along k."""
    return streams * ceil_div(prod(lanes), vector) + tree_levels(lanes[2])


def sweep_cycles(rows: int, columns: int, lanes: int, interval: int, fold: int) -> int:
    """Cells take whole rows, a vector every `interval` cycles. `fold` is the latency of an accumulator, whose lanes
    are combined at the end of each row, or 0 if there is none."""
    return rows * (ceil(columns / lanes) * max(interval, fold) + tree_levels(lanes) * fold)


def fetched_by(amount: float, limit: float, streams: Mapping[tuple[float, float], int]) -> float:
    """When a stream has had that `amount` of the DRAM's cycles, at up to `limit` of each. `streams` counts all that
    start with it, itself too, by the same two figures. They share alike, and one that has ended leaves its share."""
    left, now = [[limit, amount, 0.0], *([most, own, count] for (own, most), count in streams.items())], 0.0
    mine = left[0]
    while mine[1] > 1e-6:
        spare, sharing, fair = 1.0, sum(each[2] for each in left), 1.0
        for most, _, count in sorted(each for each in left if each[2]):
            fair = spare / sharing
            if most > fair:
                break
            spare, sharing, fair = spare - most * count, sharing - count, 1.0
        step = min(own / min(most, fair) for most, own, _ in left)
        for each in left:
            each[1] -= step * min(each[0], fair)
        left, now = [each for each in left if each[1] > 1e-6], now + step
    return now


def crowding(cycles: float, steady: Sequence[float], bursts: Sequence[tuple[float, float]]) -> float:
    """What a run of so many `cycles` loses while operands that it keeps are fetched as fast as they can be.

    `steady` has the DRAM's cycles for each stream that keeps pace with the run. `bursts` has the same for each kept
    operand's stream, and that stream's own cycles. Streams share alike, and one that cannot use its share leaves it.
    """
    fetched, demands = sum(dram for dram, _ in bursts), [dram / cycles for dram in steady]
    if not fetched or not demands:
        return 0
    limits = [dram / own for dram, own in bursts if own]
    left, wanting = 1.0, sorted([*demands, *limits])
    while wanting and wanting[0] * len(wanting) <= left:
        left -= wanting.pop(0)
    if not wanting:
        return 0
    share = left / len(wanting)
    return fetched / sum(min(share, limit) for limit in limits) * max(0, 1 - share / max(demands))
