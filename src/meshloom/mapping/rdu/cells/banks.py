"""How a buffer's words are dealt to the banks, and how long one vector of lanes keeps them busy."""

from itertools import product
from math import ceil, gcd

from meshloom.ir.precision import Precision
from meshloom.mapping.lowering.dependence import NestAccess
from meshloom.mapping.lowering.nest import around
from meshloom.mapping.rdu.cells.partition import Partition

_SKEWS = (1, 0, 2, 3)
_SKEWED_AXES = 3


def lane_strides(access: NestAccess, cut: Partition) -> list[int | None]:
    """How far each index moves from one lane to the next; None where data decide."""
    loop = cut.laned(access.item.scope)
    if loop is None:
        return [0] * len(access.index)
    gathers = (
        any(term.op != "index" and loop in around(term.scope) for term in form.unknowns) for form in access.index
    )
    return [
        None if data else form.coefficient(loop.index) * loop.step
        for form, data in zip(access.index, gathers, strict=True)
    ]


def bank_cycles(access: NestAccess, cut: Partition, skew: tuple[int, ...], precision: Precision) -> int:
    """`skew` is that of `design.cells.View`. Lanes whose banks come from data may all want the same one."""
    loop, strides = cut.laned(access.item.scope), lane_strides(access, cut)
    if loop is None or set(strides) <= {0}:
        return 1
    lanes, banks = cut.lanes[loop.number], min(cut.target.bank_words(precision), cut.target.pmu.banks)
    counted = [
        (stride, each) for stride, each in zip(reversed(strides), reversed(skew or (1, 1)), strict=False) if each
    ]
    if any(stride is None for stride, _ in counted):
        return lanes
    return ceil(lanes * gcd(sum((stride or 0) * each for stride, each in counted), banks) / banks)


def best_skew(accesses: list[NestAccess], cut: Partition, precision: Precision) -> tuple[int, ...]:
    """The last axis always counts once, as moves run along it."""
    rank = min(len(accesses[0].index), _SKEWED_AXES + 1) if accesses else 0

    def cycles(skew: tuple[int, ...]) -> int:
        return sum(bank_cycles(access, cut, skew, precision) for access in accesses)

    if rank < 2 or cycles(()) == len(accesses):
        return ()
    return min([(), *((*outer, 1) for outer in product(_SKEWS, repeat=rank - 1))], key=cycles)
