"""Whether a design's results match their reference. This is the one rule, for every workload and family.

Two things must hold. Each element is as near the answer as the roundings of its own computation allow, which trials of
the source program with randomly disturbed roundings show. And those roundings have left each result its digits.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import NamedTuple

import numpy as np

from meshloom.interp.arithmetic import Arithmetic
from meshloom.interp.rounding import last_place, nearest
from meshloom.ir.formats import Array
from meshloom.ir.precision import Precision

Results = Mapping[str, Array]

LOST = 0.01
"""A result has lost its digits when its median element is off by more than this share."""
TRIALS = 24
"""The most that are run. A right result needs few, and the chance that it needs more is about 1e-9 an element."""
STRONG_TRIALS = 16
"""The most that are then run for elements that a clamp, such as a ReLU, kept still."""
_OWN_RUNS, _AS_FAR = 8, 1.5
"""A result is as far from the exact one as NumPy's own if it is within this factor of any of so many."""
_NO_DIGITS = 0.5
"""Where NumPy's own median element is off by this share, rounding decides the result, and trials cannot cover it."""
_NOTABLE = 0.05
"""The share of a result's elements that may be over 1% off without a warning."""
_SLICE = 2**15
"""So many elements are compared at a time, which keeps them in the processor's cache."""
LOST_DIGITS, BEYOND_ROUNDING = "has lost its digits", "differs by more than rounding"
REORDERED = "They go in a sum that the chip takes in another order"


class Verdict(NamedTuple):
    """`error` is the largest error over the largest value, or else that of the element which `reason` names. A match
    has a `reason` only if it comes with a warning."""

    matches: bool
    error: float
    reason: str = ""


class Reference(ABC):
    """A program with its arguments. `answer` is what NumPy gives, and `formats` what holds each result on the chip.

    A run that faults is left out of any series.
    """

    formats: Mapping[str, Precision]
    arithmetic: Arithmetic
    exact_integers = False
    """Whether no rounding excuses an integer."""
    stays_finite = False
    """Whether none excuses an infinity or a NaN."""
    slack = 0.0
    """The share of the median size that any element may be off, where the answer's formulas round in their own way."""
    gain: float
    """How many times the trials' largest departure an element may be off."""

    @property
    @abstractmethod
    def answer(self) -> Results: ...

    @property
    @abstractmethod
    def exact(self) -> Results:
        """With every float a double."""

    @abstractmethod
    def trials(self) -> Iterator[tuple[Results, bool]]:
        """Runs in the chip's formats, each with whether it is disturbed. One that is not rounds to the nearest."""

    def strong_trials(self) -> Iterator[Results]:
        """Runs whose disturbances are `gain` times as large. A clamp hides small ones, whatever they are multiplied by
        afterwards."""
        return iter(())

    @abstractmethod
    def own_answers(self) -> Iterator[Results]:
        """What NumPy may give in the arguments' types."""

    @abstractmethod
    def cause(self, name: str, at: int) -> str:
        """The operation where a result's element lost its digits, and the way out; or nothing, if there is none."""

    def other_part(self, name: str) -> Array | None:
        """If a result is one part of a complex value, the answer for the other. Digits are those of the whole."""
        return None

    def written(self, name: str) -> Array | bool:
        """Which elements of a result the program sets."""
        return True


def compare(found: Results, reference: Reference) -> Verdict:
    answer = reference.answer
    for name, values in found.items():
        if values.shape != answer[name].shape:
            return Verdict(False, np.inf, f"{name} has the shape {values.shape}, not {answer[name].shape}")
    with np.errstate(all="ignore"):
        results = [_Compared(name, values, answer[name], reference) for name, values in found.items()]
        _explain(results, reference)
        for result in results:
            if failure := result.failure():
                return failure
        warning = next(filter(None, (result.warning for result in results)), "")
        return Verdict(True, max((result.error for result in results), default=0.0), warning)


def _explain(results: list["_Compared"], reference: Reference) -> None:
    trials = islice(reference.trials(), TRIALS)
    while any(result.open.any() for result in results) and (trial := next(trials, None)):
        for result in results:
            result.explain(trial[0][result.name], trial[1])
    strong = islice(reference.strong_trials(), STRONG_TRIALS)
    while any((result.open & result.was_still).any() for result in results) and (values := next(strong, None)):
        for result in results:
            result.explain_clamped(values[result.name])


class _Compared:
    """One scalar or array. `gaps` are its errors beyond its own format's rounding, and `open` marks the elements whose
    gap nothing has explained yet. An element `was_still` if some trial did not move it."""

    def __init__(self, name: str, found: Array, answer: Array, reference: Reference) -> None:
        self.name, self.reference, self.shape, self.warning = name, reference, found.shape, ""
        self.is_float = found.dtype.kind == "f"
        self.format = reference.formats[name] if self.is_float else Precision.Fp32
        self.found, self.answer = found.reshape(-1), answer.reshape(-1)
        self.slack = reference.slack and found.size and reference.slack * float(np.median(_sizes(self.answer)))
        # A block format's runs lie along the last axis, so a slice is made of whole rows.
        row = found.shape[-1] if self.format.is_block and found.ndim and found.size else 1
        step = max(1, _SLICE // row) * row
        self.slices = [slice(first, first + step) for first in range(0, found.size, step)]
        self.gaps = np.empty(found.size, np.float32)
        self.open, self.is_off = np.empty((2, found.size), bool)
        self.was_still = np.zeros(found.size, bool)
        worst, largest, other = 0.0, 0.0, reference.other_part(name)
        for at in self.slices:
            errors, sizes, place = self._errors(at), _sizes(self.answer[at]), self._place(at)
            if other is not None:
                sizes = np.hypot(sizes, _sizes(other.reshape(-1)[at]))
            worst, largest = max(worst, errors.max()), max(largest, sizes.max())
            self.gaps[at] = gaps = errors - place
            self.open[at] = gaps > (2 * place if self.format is Precision.Fp32 else 0)
            self.is_off[at] = gaps > LOST * sizes
        self.error = float(worst / (largest or 1))

    def _errors(self, at: slice) -> Array:
        """A narrow format's own rounding of a huge answer is an infinity."""
        found, answer = self.found[at], self.answer[at]
        errors = _distance(found, answer)
        if self.format is not Precision.Fp32 and (beyond := np.flatnonzero(errors == np.inf)).size:
            huge = answer[beyond].astype(float)
            # A value is rounded to 7 bits on its way into a block, which alone would saturate.
            held = nearest(huge * (1 + 2.0**-8), Precision.Bf16) if self.format.is_block else nearest(huge, self.format)
            errors[beyond[_distance(found[beyond], held) == 0]] = 0
        return errors

    def _place(self, at: slice) -> Array | float:
        """A block's largest value sets its last place, and the chip's may be just over a power of two."""
        if not self.is_float:
            return 0.0
        if not self.format.is_block:
            return last_place(_sizes(self.answer[at]), self.format) + self.slack
        held = np.maximum(_sizes(self.answer[at]), _sizes(self.found[at])).reshape(-1, *self.shape[-1:])
        return 1.1 * last_place(held, self.format).reshape(-1) + self.slack

    def explain(self, trial: Array, is_disturbed: bool) -> None:
        exact = self.reference.exact[self.name]
        if trial.shape != self.shape or exact.shape != self.shape:
            return
        trial, exact = trial.reshape(-1), exact.reshape(-1)
        for at in (at for at in self.slices if self.open[at].any()):
            if is_disturbed:
                departure = _distance(trial[at], exact[at])
                self.was_still[at] |= departure == 0
                self.open[at] &= (self.gaps[at] > self.reference.gain * departure) | (departure == np.inf)
            else:
                self.open[at] &= _distance(self.found[at], trial[at]) > self._place(at)

    def explain_clamped(self, trial: Array) -> None:
        at = np.flatnonzero(self.open & self.was_still)
        departure = _distance(trial.reshape(-1)[at], self.reference.exact[self.name].reshape(-1)[at])
        self.open[at] = (self.gaps[at] > departure) | (departure == np.inf)

    def failure(self) -> Verdict | None:
        """Lost digits come first, since they have a way out. Where no operation is to blame, the order of a sum is."""
        unexplained = np.flatnonzero(self.open)
        if (lost := self._lost()) is not None:
            overflows = self.is_float and self.gaps[lost] == np.inf
            reordered = f"{REORDERED}; {self.reference.arithmetic.ordering}"
            cause = self.reference.cause(self.name, lost) or reordered * bool(overflows or not unexplained.size)
            if cause:
                return self._verdict(lost, f"{LOST_DIGITS}: {self._element(lost)}. {cause}")
        if not unexplained.size:
            return None
        if self._is_as_far(np.arange(self.found.size), least=_NO_DIGITS):
            self.warning = f"rounding leaves {self.name} no digits in NumPy either, so comparing it shows little"
            return None
        at = int(unexplained[np.argmax(self.gaps[unexplained])])
        others = f", and so do {unexplained.size - 1:,} more" if unexplained.size > 1 else ""
        return self._verdict(at, f"{BEYOND_ROUNDING}: {self._element(at)}{others}")

    def _lost(self) -> int | None:
        """An element that shows it, if the result has lost its digits."""
        reference, is_off = self.reference, self.is_off
        if self.is_float and reference.stays_finite:
            broken = self.gaps == np.inf
        else:
            broken = (self.gaps > 0) & (reference.exact_integers and not self.is_float)
        if broken.any():
            return int(np.argmax(broken))
        if not (count := int(np.count_nonzero(is_off))):
            return None
        is_counted = reference.written(self.name) | is_off
        if count <= _NOTABLE * np.count_nonzero(is_counted):
            return None
        counted = np.flatnonzero(is_counted)
        if 2 * count < counted.size or self._is_as_far(counted):
            if self.format is Precision.Fp32:
                self.warning = f"rounding leaves {count:,} of the {counted.size:,} elements of {self.name} over 1% off"
            return None
        off = np.flatnonzero(is_off)
        return int(off[np.argpartition(self.gaps[off] / _sizes(self.answer[off]), count // 2)[count // 2]])

    def _is_as_far(self, at: Array, least: float = 0) -> bool:
        """Whether at these elements NumPy's own answer is as far from the exact one, and by more than `least`."""
        exact = self.reference.exact[self.name]
        if exact.shape != self.shape:
            return False
        wanted = exact.reshape(-1)[at]
        scale = np.maximum(np.abs(wanted.astype(float)), np.finfo(np.float32).tiny)

        def median_error(values: Array) -> float:
            return float(np.median(np.nan_to_num(_distance(values.reshape(-1)[at], wanted) / scale)))

        ours = median_error(self.found)
        if ours < least:
            return False
        owns = (own[self.name] for own in islice(self.reference.own_answers(), _OWN_RUNS))
        stored = (
            nearest(own, self.format) if own.dtype.kind == "f" else own for own in owns if own.shape == self.shape
        )
        errors = map(median_error, stored)
        if not least and self.reference.exact_integers and np.isfinite(self.found[at]).all():
            ours = min(ours, _AS_FAR * _NO_DIGITS)  # of two fp32 results with no digits, neither is the worse
        return any(ours <= _AS_FAR * theirs and theirs > least for theirs in errors)

    def _element(self, at: int) -> str:
        index = ", ".join(map(str, np.unravel_index(at, self.shape))) if self.shape else ""
        found, answer = (
            f"{each[at]:.9g}" if each.dtype.kind == "f" else each[at] for each in (self.found, self.answer)
        )
        return f"{f'element [{index}]' if index else 'it'} is {found} where the reference has {answer}"

    def _verdict(self, at: int, what: str) -> Verdict:
        error = float(_distance(self.found[at : at + 1], self.answer[at : at + 1])[0])
        return Verdict(False, error / (float(_sizes(self.answer[at : at + 1])[0]) or 1.0), f"{self.name} {what}")


def _sizes(values: Array) -> Array:
    """Of the finite ones, and 0 for the others."""
    sizes: Array = np.abs(values.astype(float, copy=False))
    sizes[~(sizes < np.inf)] = 0
    return sizes


def _distance(found: Array, wanted: Array) -> Array:
    """Equal infinities are no distance apart, and nor are two NaNs. Unequal integers are at least 1 apart."""
    if found.dtype.kind != "f" and wanted.dtype.kind != "f":
        return np.where(found == wanted, 0, np.maximum(np.abs(found.astype(float) - wanted.astype(float)), 1))
    gaps: Array = np.abs(found - wanted.astype(float, copy=False))
    if (odd := np.flatnonzero(np.isnan(gaps))).size:
        one, other = found[odd].astype(float), wanted[odd].astype(float)
        gaps[odd] = np.where((one == other) | (np.isnan(one) & np.isnan(other)), 0, np.inf)
    return gaps
