"""Decides whether an innermost loop can run on packed lanes."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from meshloom.analysis.intervals import ANY, Interval, of_operation
from meshloom.analysis.variables import stored
from meshloom.errors import Refused
from meshloom.ir.arguments import ArgumentValue
from meshloom.ir.function import Function
from meshloom.ir.ops import signed_range
from meshloom.mapping.cgra.addresses import Address, HeapAccess, conflicts
from meshloom.mapping.lowering.nest import Item, NestLoop, NestValue, Put, inputs, is_access, upstream
from meshloom.target.cgra import Cgra
from meshloom.target.cgra_encoding import PACKED_OPS


class _NotPacked(Exception):
    """Why a loop stays on one lane."""


class Packing:
    """A loop packs if it walks narrow arrays an element at a time, carries nothing but sums, and the ranges of its
    arguments keep every value within a lane. `lanes` is the user's choice, if any."""

    def __init__(
        self,
        function: Function,
        addresses: dict[HeapAccess, Address],
        target: Cgra,
        args: Mapping[str, ArgumentValue],
        lanes: int | None,
    ) -> None:
        self._addresses, self._target, self._lanes = addresses, target, lanes
        self._precisions = {array.name: array.precision for array in function.arrays}
        self._bits = target.word_bits // target.lanes
        written = stored(function.body)
        self._known = {name: value for name, value in args.items() if name not in written}
        self._known |= {scalar.name: args.get(scalar.name, scalar.value) for scalar in function.scalars}

    def __call__(self, loop: NestLoop, items: list[Item]) -> set[Item]:
        """The items that work on lanes: none, or all but the sums and what makes addresses."""
        if self._target.lanes == 1 or self._lanes == 1:
            return set()
        try:
            return self._packed(loop, items)
        except _NotPacked as reason:
            if self._lanes is None:
                return set()
            missing = f"lanes: needs {self._lanes}, has 1"
            raise Refused(f"{loop.span}: this loop cannot take {self._lanes} lanes: {reason}", [missing]) from None

    def _packed(self, loop: NestLoop, items: list[Item]) -> set[Item]:
        accesses = list(filter(is_access, items))
        if not loop.bounds or not accesses:
            raise _NotPacked("it is no counted loop over arrays")
        for access in accesses:
            address, (outer, inner) = self._addresses[access], inputs(access)[:2]
            precision = self._precisions[address.array]
            if loop.step != 1 or inner is not loop.index or outer.scope is loop:
                raise _NotPacked(f"it does not walk {address.array} one element at a time, within a known range")
            if precision.is_float or precision.bits > self._bits:
                raise _NotPacked(f"{address.array} is {precision}, and a lane holds an integer of {self._bits} bits")
        for _, later, distance in conflicts(accesses, self._addresses, loop):
            if 0 < distance < self._target.lanes:
                raise _NotPacked(f"its iterations depend on each other through {self._addresses[later].array}")
        reads = {item: inputs(item)[2 * (item in accesses) :] for item in items}
        uses = Counter(value for values in reads.values() for value in values)
        sums: set[Item] = set()
        for carry in loop.carries:
            terms = [term for term in carry.next.args if term is not carry.value]
            alone = uses[carry.value] == 1 and not uses[carry.next] and len(terms) == 1
            if carry.next.op != "add" or not alone or terms[0] not in reads or carry.next in sums:
                raise _NotPacked(f"{carry.variable} is carried, and is no plain sum")
            sums.add(carry.next)
        packed = set(items) - sums
        stored_as_is = Counter(item.value for item in packed if isinstance(item, Put))
        for item in (item for item in items if item in packed):
            if item not in accesses and not (isinstance(item, NestValue) and item.op in PACKED_OPS):
                raise _NotPacked(f"line {item.span.line} has an operation with no packed form")
            for value in reads[item]:
                if value.scope is loop and value not in packed:
                    raise _NotPacked(f"line {item.span.line} uses the loop's index as a value")
        for value in uses:
            if value.op != "carry" and uses[value] > stored_as_is[value] * (value in packed) and not self._fits(value):
                raise _NotPacked(f"a value on line {value.span.line or loop.span.line} may need over {self._bits} bits")
        return packed

    def _fits(self, root: NestValue) -> bool:
        ranges: dict[NestValue, Interval] = {}
        for value in upstream([root]):
            ranges[value] = self._range(value, [ranges.get(arg, ANY) for arg in value.args])
        least, most = signed_range(self._bits)
        return least <= ranges[root][0] and ranges[root][1] <= most

    def _range(self, value: NestValue, args: list[Interval]) -> Interval:
        if value.kind != "int":
            return ANY
        if value.op == "const":
            return value.detail, value.detail
        if value.op in ("argument", "load") and np.size(self._known.get(value.detail, ())):
            return int(np.min(self._known[value.detail])), int(np.max(self._known[value.detail]))
        if value.op == "load":
            return signed_range(self._precisions[value.detail].bits)
        narrow = all(low >= -(2**31) and high < 2**31 for low, high in args)
        return of_operation(value.op, args) if value.op in PACKED_OPS and narrow else ANY
