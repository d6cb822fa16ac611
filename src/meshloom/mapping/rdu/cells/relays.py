"""Relays: compute units that only pass values on, so that values from many units reach a memory unit on one net."""

from collections.abc import Mapping

from meshloom.ir.rounding import ceil_div
from meshloom.mapping.lowering.nest import Item, NestValue, Put, depth, upstream
from meshloom.mapping.lowering.order import Relayed
from meshloom.mapping.rdu.cells.partition import Partition, copied

Relays = Mapping[tuple[str, str], int]
"""For an array and a network, how many of the values that its loads and stores take go through relays."""


def operands(partition: Partition, array: str, network: str) -> list[NestValue]:
    """What the array's accesses take on a network: the stores' first, which every copy gets, and the least frequent
    of those first, then those that no store leads to, since a relay lengthens the way round a recurrence."""
    wanted = [
        (isinstance(item, NestValue), depth(value.scope), any(map(partition.order.is_effect, upstream([value]))), value)
        for item in partition.scopes
        if _array_of(item) == array
        for value in partition.reads(item)
        if partition.network(value, item) == network
    ]
    return list(dict.fromkeys(value for *_, value in sorted(wanted, key=lambda each: each[:3])))


def relayed(partition: Partition, relays: Relays) -> Relayed:
    """The copies that stand in for the operands of accesses. A copy's `detail` names its relay."""
    found: dict[tuple[Item, NestValue], NestValue] = {}
    pcu = partition.target.pcu
    most = min(pcu.stages, pcu.registers, pcu.vector_in**2)
    for (array, network), count in relays.items():
        values, copies = operands(partition, array, network)[:count], {}
        for first in range(0, len(values), most):
            name, group = f"{array}.{network}{first}", values[first : first + most]
            # A relay that has too few inputs takes the first values from others, each on one net.
            feeders = ceil_div(max(0, len(group) - pcu.vector_in), max(1, pcu.vector_in - 1))
            for place, value in enumerate(group):
                feeder = place // pcu.vector_in
                fed = copied(value, value.scope, f"{name}.{feeder}") if feeder < feeders else value
                copies[value] = copied(fed, value.scope, name)
        for item in (item for item in partition.scopes if _array_of(item) == array):
            taken = (
                value
                for value in partition.reads(item)
                if value in copies and partition.network(value, item) == network
            )
            found |= {(item, value): copies[value] for value in taken}
    return found


def _array_of(item: Item) -> str | None:
    return (
        item.array
        if isinstance(item, Put)
        else item.detail
        if isinstance(item, NestValue) and item.op == "load"
        else None
    )
