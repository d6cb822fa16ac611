"""Where a sharded tensor lies, against the banks and the cores that move it."""

from functools import cache
from math import ceil
from typing import NamedTuple

from meshloom.design.tensix import Pair
from meshloom.design.tensix_groups import Gather, Scatter
from meshloom.design.tensix_storage import PAGE_ELEMENTS, pages
from meshloom.ir.layout import Digit
from meshloom.ir.tensor import Tensor
from meshloom.target.tensix import TILE, Tensix


class Locality(NamedTuple):
    """Of what the cores move, the share `local` is in their own shards. Parts that are shorter than the shards start
    further before them on each core, and so the share `drift` lies on earlier cores."""

    local: float = 0.0
    drift: float = 0.0


def busiest_bank(tensor: Tensor, shard: Pair, target: Tensix) -> float:
    """The share of a tensor that the first bank holds, when its shards are dealt out to the banks in turn."""
    size, total = shard[0] * shard[1], pages(tensor)
    return sum(min(size, total - start) for start in range(0, total, size * len(target.dram.banks))) / total


def locality(op: Gather | Scatter, tensor: Tensor, parts: tuple[tuple[int, int, int], ...]) -> Locality:
    """`parts` has each shared dimension, the number of its parts and their length. Only parts that the cores take in
    order can lie as the shards do: those of one dimension, or of one within each index of others.

    A window's taps shift a part, so that its halo is on the cores beside. The first, middle and last stand for all."""
    split = {dimension: (count, span) for dimension, count, span in sorted(parts) if count > 1}
    unit = 1 if op.grain == "tiles" else PAGE_ELEMENTS
    busy, extent, axis = 1.0, float(pages(tensor)), tuple[Digit, ...]()
    for dimension, (count, span) in split.items():
        axis, tiled = op.window.axes[dimension], dimension in (op.rows, op.columns)
        share = op.window.shape[dimension] / span / (TILE if unit > 1 and tiled else 1)
        nested = len(split) == 1 or (not tiled and share == count and (span == 1 or dimension == max(split)))
        if not (axis and nested) or any(by > 1 for _, by in op.origin[dimension].terms):
            return Locality()
        if abs(axis[0].size * axis[0].stride / unit - extent) > 1:
            return Locality()
        busy, extent = busy * share, axis[-1].stride / unit
    if not axis:
        return Locality()
    taps = (digit for n, each in enumerate(op.window.axes) for digit in each if n not in split)
    reach = sum((digit.size - 1) * digit.stride for digit in taps if digit.stride > axis[-1].stride / 2)
    shifts = tuple((op.window.offset + reach * each) / unit for each in (0, 0.5, 1))
    cores, part = ceil(busy), pages(tensor) / busy
    drift = 1 - _overlap(cores, part, tensor.shard, (0.0,)) if part < tensor.shard else 0.0
    return Locality(_overlap(cores, part, tensor.shard, shifts), drift)


@cache
def _overlap(cores: int, part: float, shard: int, shifts: tuple[float, ...]) -> float:
    """The mean share of a core's `part`, moved by each of the `shifts`, that lies in its `shard`."""
    starts = [core * (part - shard) + shift for core in range(cores) for shift in shifts]
    return sum(max(0.0, min(start + part, shard) - max(start, 0)) for start in starts) / len(starts) / part
