"""A stream that reaches only some units of a tensor's home touches no word of the others."""

from math import prod

from meshloom.design.access import Access
from meshloom.design.blocks import Move
from meshloom.design.design import Phase
from meshloom.design.program import Op
from meshloom.ir.layout import Digit, dense
from meshloom.ir.tensor import Tensor
from meshloom.verify.iteration_domain import Domain, span


def fault(access: Access, op: Op, domain: Domain, phase: Phase, tensor: Tensor | None, home: tuple[int, ...]) -> str:
    """What is wrong with an access that lists its units, if anything. Its memory is the `tensor`, on the `home`.
    Of any other buffer, only a write lists the units, and then all of them."""
    box, window = access.box, phase.windows.get(access.box.memory)
    if not tensor and isinstance(op, Move) and access in op.writes and access.units == home:
        return ""
    if not tensor or not isinstance(op, Move) or not set(access.units) <= set(home):
        return "through units that are not those of a tensor's home"
    layout, size = window or dense(tensor.name, tensor.shape), tensor.size
    low = high = layout.offset
    for axis, length, origin, extent in zip(layout.axes, layout.shape, box.origin, box.extent, strict=True):
        first, last = span(origin, domain)
        first, last = max(first, 0), min(last + extent, length) - 1
        if first > last:
            return ""
        low, high = low - _greatest(axis, first, last, -1), high + _greatest(axis, first, last, 1)
    low, high = max(low, 0), min(high, size - 1)
    needed = home[low * len(home) // size : high * len(home) // size + 1] if low <= high else ()
    missing = [unit for unit in needed if unit not in access.units]
    return f"without reaching unit '{phase.units[missing[0]].name}', which holds some of its words" if missing else ""


def _greatest(digits: tuple[Digit, ...], first: int, last: int, sign: int) -> int:
    """Of `sign` times the address that each index from `first` to `last` gives."""
    if not digits:
        return 0
    step, rest = sign * digits[0].stride, digits[1:]
    inner = prod(digit.size for digit in rest)
    (top, start), (end, stop) = divmod(first, inner), divmod(last, inner)
    if top == end:
        return top * step + _greatest(rest, start, stop, sign)
    whole = sum(max(0, sign * digit.stride) * (digit.size - 1) for digit in rest)
    between = [value * step + whole for value in (top + 1, end - 1) if top < value < end]
    ends = top * step + _greatest(rest, start, inner - 1, sign), end * step + _greatest(rest, 0, stop, sign)
    return max(*ends, *between)
