"""Store-to-load forwarding within one iteration of an innermost loop.

The loads of an array all go ahead of its stores, and each takes the value of the latest store before it in the source
whose address turns out to be its own. So none waits for another's way through the memory unit.
"""

from collections.abc import Container, Iterable, Iterator
from dataclasses import replace
from itertools import combinations

from meshloom.errors import Span
from meshloom.mapping.lowering.dependence import accesses, may_alias, memory_hindrance
from meshloom.mapping.lowering.linear import Forms
from meshloom.mapping.lowering.nest import Item, NestValue, Put, loops
from meshloom.mapping.lowering.values import NestValues

Forwarded = frozenset[tuple[int, str]]
"""Arrays, each with the number of a loop in which it is forwarded."""


def waiting_loads(body: Iterable[Item], forms: Forms, laned: Container[int]) -> Iterator[tuple[int, str]]:
    """The innermost loops, with each array of which a load may meet an earlier store of the same iteration. Lanes that
    see each other's stores need their statements in the source's order, so a `laned` loop must have no such."""
    for loop in (loop for loop in loops(body) if not loops(loop.body)):
        if loop.number in laned and memory_hindrance(loop, forms):
            continue
        for first, second in combinations(accesses(loop.body, forms), 2):
            if first.writes and not second.writes and may_alias(first, second, forms):
                yield loop.number, first.array


def after_stores(load: NestValue, stores: Iterable[Put], values: NestValues, span: Span) -> NestValue:
    """What the load would give after the stores."""
    found, never = load, values.const(0)
    for store in stores:
        meets = values.const(1)
        for stored, loaded in zip(store.index, load.args, strict=True):
            gap = values.forms.of(stored).plus(values.forms.of(loaded), -1)
            same = values.apply("eq", (stored, loaded), span) if gap.terms else values.const(int(not gap.const))
            meets = values.select(meets, same, never, span)
        found = values.select(values.select(store.guard, meets, never, span), store.value, found, span)
    return found


def stores_last(body: list[Item], arrays: Iterable[str], values: NestValues) -> list[Item]:
    """Two stores in a row to one element become one."""
    late: dict[str, list[Put]] = {name: [] for name in sorted(arrays)}
    for store in (item for item in body if isinstance(item, Put) and item.array in late):
        own, merged = late[store.array], store
        if own and own[-1].index == store.index:
            earlier, span = own.pop(), store.span
            value = values.select(store.guard, store.value, earlier.value, span)
            merged = replace(store, value=value, guard=values.select(store.guard, values.const(1), earlier.guard, span))
        own.append(merged)
    rest = (item for item in body if not (isinstance(item, Put) and item.array in late))
    return [*rest, *(store for own in late.values() for store in own)]
