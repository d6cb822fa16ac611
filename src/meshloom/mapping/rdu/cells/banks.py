"""How a buffer's words are dealt to the banks, and how long one vector of lanes keeps them busy."""

from functools import lru_cache
from itertools import product
from math import ceil, gcd

from meshloom.ir.precision import Precision
from meshloom.ir.record import by_identity
from meshloom.mapping.lowering.dependence import NestAccess
from meshloom.mapping.lowering.linear import is_data_in
from meshloom.mapping.rdu.cells.partition import Partition

_SKEWS = (1, 0, 2, 3)
_SKEWED_AXES = 3

_LaneWalk = tuple[tuple[int | None, ...], int, int, int]
"""An access's lane strides, its lanes, the banks, and the words of a vector."""


def lane_strides(access: NestAccess, partition: Partition) -> list[int | None]:
    """How far each index moves from one lane to the next; None where data decide."""
    loop = partition.laned(access.item.scope)
    if loop is None:
        return [0] * len(access.index)
    gathers = (any(is_data_in(term, loop) for term in form.unknowns) for form in access.index)
    return [
        None if data else form.coefficient(loop.index) * loop.step
        for form, data in zip(access.index, gathers, strict=True)
    ]


def bank_cycles(access: NestAccess, partition: Partition, skew: tuple[int, ...], precision: Precision) -> int:
    """`skew` is that of `design.cells.View`. Lanes whose banks come from data may all want the same one."""
    return _cycles(_walk(access, partition, precision), skew)


def _walk(access: NestAccess, partition: Partition, precision: Precision) -> _LaneWalk:
    loop = partition.laned(access.item.scope)
    banks = min(partition.target.bank_words(precision), partition.target.pmu.banks)
    lanes = 1 if loop is None else partition.lanes[loop.number]
    return tuple(lane_strides(access, partition)), lanes, banks, partition.target.move_lanes(precision)


def _cycles(walk: _LaneWalk, skew: tuple[int, ...]) -> int:
    strides, lanes, banks, vector = walk
    if set(strides) <= {0}:
        return 1
    if strides[-1] == 1 and set(strides[:-1]) <= {0}:
        return ceil(lanes / vector)
    counted = [
        (stride, each) for stride, each in zip(reversed(strides), reversed(skew or (1, 1)), strict=False) if each
    ]
    if any(stride is None for stride, _ in counted):
        return lanes
    meeting = gcd(sum((stride or 0) * each for stride, each in counted), banks)
    return ceil(max(lanes / vector, lanes * meeting / banks))


@by_identity(16)
def best_skew(accesses: list[NestAccess], partition: Partition, precision: Precision) -> tuple[int, ...]:
    """The last axis always counts once, as moves run along it."""
    return _best_skew(tuple(_walk(access, partition, precision) for access in accesses))


@lru_cache(maxsize=1024)
def _best_skew(walks: tuple[_LaneWalk, ...]) -> tuple[int, ...]:
    rank = min(len(walks[0][0]), _SKEWED_AXES + 1) if walks else 0

    def cycles(skew: tuple[int, ...]) -> int:
        return sum(_cycles(walk, skew) for walk in walks)

    if rank < 2 or cycles(()) == len(walks):
        return ()
    return min([(), *((*outer, 1) for outer in product(_SKEWS, repeat=rank - 1))], key=cycles)
