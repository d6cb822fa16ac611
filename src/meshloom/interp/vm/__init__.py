"""Runs a function as machine code: for a long reference run, and for the trials that show what rounding can do."""

from collections.abc import Mapping
from math import prod, sqrt
from typing import Any

import numpy as np

from meshloom.interp.arithmetic import Arithmetic
from meshloom.interp.outcome import Outcome
from meshloom.interp.rounding import FORMATS
from meshloom.interp.vm.assembler import Listing
from meshloom.interp.vm.machine import BLAMES, WORDS, Mode, Roundings, VmState, run_reference
from meshloom.ir.arguments import bind
from meshloom.ir.formats import Array, carrier
from meshloom.ir.function import Apply, Function
from meshloom.ir.limits import MAX_STEPS

__all__ = ["Mode", "VirtualMachine"]


class VirtualMachine:
    """`narrowest` is the coarsest float format that a value may pass through."""

    def __init__(self, function: Function, arithmetic: Arithmetic) -> None:
        self.function, self.arithmetic, self.listing = function, arithmetic, Listing(function)
        formats = [arithmetic.working, *(array.precision for array in function.arrays if array.precision.is_float)]
        self.narrowest = min(formats, key=lambda precision: FORMATS[precision].bits)
        self.arrays = {array.name: array for array in function.arrays}

    def run(self, args: Mapping[str, Any], mode: Mode, seed: int = 0, steps: int = MAX_STEPS) -> Outcome | None:
        """Nothing after a fault, past `steps`, or where an integer needs over 64 bits."""
        chip, function = self.arithmetic, self.function
        try:
            state = self.state = self._loaded(bind(function, args), mode)
        except OverflowError:
            return None
        sum_error = 2.0 ** (1 - FORMATS[chip.accumulator].bits) * sqrt(chip.roundings)
        errors = float(chip.function_error), 4.0 * chip.product_error, sum_error
        left = run_reference(state, Roundings(int(mode), seed, FORMATS[self.narrowest].bits, *errors), steps)
        return None if left < 0 else Outcome.of(function, self._array, self._scalar, steps - left)

    def written(self, name: str) -> Array:
        """Which of an array's elements the last run stored to."""
        plane = self.state.written[int(not self.arrays[name].precision.is_float) :: 2]
        return plane[self._span(name)].astype(bool)

    def culprit(self, name: str, at: int) -> tuple[Apply, str] | None:
        """After a traced run: where an element of a result went wrong, or else the first test that did, and how."""
        is_array = name in self.arrays
        is_float = self.arrays[name].precision.is_float if is_array else name in self.listing.float_variables
        entry = self._span(name).start + at if is_array else self.listing.variable(name)
        found = int(is_float and self.state.culprits[entry]) or int(self.state.flipped[0])
        return (self.listing.sites[found // 4 - WORDS], BLAMES[found % 4]) if found else None

    def _span(self, name: str) -> slice:
        start = self.listing.bases[name]
        return slice(start, start + prod(self.arrays[name].shape))

    def _scalar(self, name: str) -> Any:
        pool = self.state.reals if name in self.listing.float_variables else self.state.ints
        return pool[self.listing.variable(name)].item()

    def _array(self, name: str) -> Array:
        array = self.arrays[name]
        if array.precision.is_float:
            return self.state.reals[self._span(name)].reshape(array.shape)
        return self.state.ints[self._span(name)].astype(carrier(array.precision)).reshape(array.shape)

    def _loaded(self, bound: Mapping[str, Any], mode: Mode) -> VmState:
        """Memory that is never touched costs nothing, so each plane has room for every register and element."""
        listing, size = self.listing, self.listing.size
        ints, reals, scratch = np.zeros(size, np.int64), np.zeros(size), np.zeros(1)
        shadows = np.zeros(size)
        given: list[tuple[Any, Any, bool]] = [(at, value, isinstance(value, float)) for at, value in listing.constants]
        given += [
            (listing.variable(each.name), bound[each.name], each.kind == "float") for each in self.function.scalars
        ]
        given += [
            (self._span(name), bound[name].reshape(-1), self.arrays[name].precision.is_float)
            for name in bound
            if name in self.arrays
        ]
        with np.errstate(all="ignore"):
            for at, value, is_float in given:
                if is_float:
                    reals[at] = value if mode is Mode.EXACT else np.asarray(value, np.float32)
                    if mode is Mode.TRACED:
                        shadows[at] = value
                else:
                    ints[at] = value
        marks = np.zeros(size, np.int32), np.zeros(2 * size, np.uint8), np.zeros(1, np.int64)
        return VmState(np.array(listing.code, np.int64), ints, reals, shadows, *marks, scratch, scratch.view(np.int64))
