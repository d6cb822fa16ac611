"""Drops what no result needs, and puts the cells between the effects."""

from collections import Counter
from collections.abc import Iterable, Mapping

from meshloom.mapping.lowering.linear import Forms
from meshloom.mapping.lowering.nest import (
    Assertion,
    Item,
    Nest,
    NestCarry,
    NestLoop,
    NestValue,
    Put,
    around,
    inputs,
    walk,
)

CELL_FREE = frozenset({"const", "argument", "index", "carry", "final", "instance"})
"""Values that take no cell."""
Relayed = Mapping[tuple[Item, NestValue], NestValue]
"""The copy that an access reads in place of an operand."""

_FUSED = {"add": ("mul", "mac"), "fadd": ("fmul", "fmac")}


def pruned(nest: Nest) -> Nest:
    """The nest without dead loads, carries and counted loops. A While stays, as it may never end."""
    live: set[Item | NestCarry] = set()
    pending: list[Item] = list(nest.outputs.values())

    def seed(body: list[Item], scope: NestLoop | None) -> None:
        for item in body:
            if isinstance(item, Put | Assertion) or (isinstance(item, NestLoop) and item.again):
                pending.extend([item, *around(scope)])
            if isinstance(item, NestLoop):
                seed(item.body, item)

    seed(nest.body, None)
    while pending:
        if (item := pending.pop()) in live:
            continue
        live.add(item)
        pending += inputs(item)
        if isinstance(item, NestLoop):
            pending += [*around(item.scope), *([item.again] if item.again else [])]
        elif isinstance(item, NestValue) and item.op in ("carry", "final"):
            live.add(item.detail)
            pending += [item.detail.loop, item.detail.init, item.detail.next]

    def kept(body: list[Item]) -> list[Item]:
        for item in body:
            if isinstance(item, NestLoop):
                item.body, item.carries = kept(item.body), [carry for carry in item.carries if carry in live]
        return [item for item in body if item in live]

    return Nest(kept(nest.body), nest.outputs, nest.fixed)


class Ordered:
    """Each scope's items with their cells, every value before its first use: `steps[None]` is the top.

    With `forms`, indexes and bounds are linear forms whose terms alone need cells. With `fuse`, a product that only
    one sum reads joins it: `operation` gives what a cell does after that.
    """

    def __init__(
        self,
        body: list[Item],
        outputs: Iterable[NestValue],
        forms: Forms | None,
        fuse: bool,
        relayed: Relayed | None = None,
    ) -> None:
        self._forms, self._relayed = forms, relayed or {}
        self._fused: dict[NestValue, tuple[str, tuple[NestValue, ...]]] = {}
        self._effects = set(walk(body))
        self._reads: dict[Item, list[NestValue]] = {}
        self._order(body, roots := list(outputs))
        if fuse:
            self._fuse()
            self._reads = {item: read for item, read in self._reads.items() if item not in self._fused}
            self._order(body, roots)

    def is_effect(self, item: Item) -> bool:
        """Whether the item keeps its place in the source's order."""
        return item in self._effects

    def operation(self, value: NestValue) -> tuple[str, tuple[NestValue, ...]]:
        return self._fused.get(value, (value.op, value.args))

    def delivered(self, item: Item, value: NestValue) -> NestValue:
        return self._relayed.get((item, value), value)

    def reads(self, item: Item) -> list[NestValue]:
        """The values that an item takes as operands."""
        if item not in self._reads:
            self._reads[item] = [self.delivered(item, value) for value in self._operands(item)]
        return self._reads[item]

    def _operands(self, item: Item) -> list[NestValue]:
        match item:
            case NestValue(op="load"):
                return self._terms(item.args)
            case NestValue():
                return list(self.operation(item)[1])
            case Put():
                return [*self._terms(item.index), item.value, item.guard]
            case NestLoop():
                return [*self._terms(item.bounds), item.guard]
        return [item.condition]

    def _terms(self, values: tuple[NestValue, ...]) -> list[NestValue]:
        return [term for value in values for term in (self._forms.of(value).unknowns if self._forms else [value])]

    def _order(self, body: list[Item], outputs: list[NestValue]) -> None:
        self.steps: dict[NestLoop | None, list[Item]] = {None: []}
        self.uses: Counter[NestValue] = Counter()
        self._block(body, None)
        self._need(outputs)

    def _block(self, body: list[Item], scope: NestLoop | None) -> None:
        for item in body:
            self._need(self.reads(item))
            if isinstance(item, NestLoop):
                self.steps[item] = []
                self._need([carry.init for carry in item.carries])
                self._block(item.body, item)
                self._need([*(carry.next for carry in item.carries), *([item.again] if item.again else [])])
            self.steps[scope].append(item)

    def _need(self, roots: list[NestValue]) -> None:
        """Depth first, so that a value is used soon after it is made."""
        pending = [(root, False) for root in reversed(roots)]
        while pending:
            value, ready = pending.pop()
            if ready:
                self.steps[value.scope].append(value)
                continue
            self.uses[value] += 1
            if self.uses[value] == 1 and value.op not in CELL_FREE and value not in self._effects:
                pending += [(value, True), *((arg, False) for arg in reversed(self.reads(value)))]

    def _fuse(self) -> None:
        for value in self.uses:
            product, fused = _FUSED.get(value.op, ("", ""))
            for factor, addend in (value.args, value.args[::-1]) if fused else ():
                if factor.op == product and self.uses[factor] == 1 and factor.scope is value.scope:
                    self._fused[value] = fused, (*factor.args, addend)
