"""Whether a design's results match their reference. This is the one rule, for every workload and family.

Two things must hold. Each element is as near the answer as the roundings of its own computation allow, which trials of
the source program with randomly disturbed roundings show. And those roundings have left each result its digits.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import NamedTuple

import numpy as np

from meshloom.interp.rounding import is_block, last_place, nearest
from meshloom.ir.formats import Array
from meshloom.ir.precision import Precision

Results = Mapping[str, Array]

LOST = 0.01
"""A result has lost its digits when its median element is off by more than this share."""
TRIALS = 24
"""The most that are run. A right result needs few, and the chance that it needs more is about 1e-9 an element."""
_OWN_RUNS, _AS_FAR = 8, 1.5
"""A result is as far from the exact one as NumPy's own if it is within this factor of any of so many."""
_NO_DIGITS = 0.5
"""Where NumPy's own median element is off by this share, rounding decides the result, and trials cannot cover it."""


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

    @abstractmethod
    def own_answers(self) -> Iterator[Results]:
        """What NumPy may give in the arguments' types."""

    @abstractmethod
    def cause(self, name: str, at: int) -> str:
        """The operation where a result's element lost its digits, and the way out; or nothing, if there is none."""

    def written(self, name: str) -> Array | bool:
        """Which elements of a result the program sets."""
        return True


def compare(found: Results, reference: Reference) -> Verdict:
    answer = reference.answer
    for name, values in found.items():
        if values.shape != answer[name].shape:
            return Verdict(False, np.inf, f"{name} has the shape {values.shape}, not {answer[name].shape}")
    with np.errstate(all="ignore"):
        results = [_Result(name, values, answer[name], reference) for name, values in found.items()]
        _explain(results, reference)
        for result in results:
            if failure := result.failure():
                return failure
        warning = next(filter(None, (result.warning for result in results)), "")
        return Verdict(True, max((result.error for result in results), default=0.0), warning)


def _explain(results: list["_Result"], reference: Reference) -> None:
    trials = islice(reference.trials(), TRIALS)
    while any(result.open.size for result in results) and (trial := next(trials, None)):
        for result in results:
            result.explain(trial[0][result.name], trial[1])


class _Result:
    """One scalar or array. `gaps` are its errors beyond its own format's rounding, and `open` lists the elements whose
    gap nothing has explained yet."""

    def __init__(self, name: str, found: Array, answer: Array, reference: Reference) -> None:
        self.name, self.reference, self.shape, self.warning = name, reference, found.shape, ""
        self.is_float = found.dtype.kind == "f"
        self.format = reference.formats[name] if self.is_float else Precision.Fp32
        self.found, self.answer = found.reshape(-1), answer.reshape(-1)
        errors = _distance(self.found, self.answer)
        if self.format is not Precision.Fp32 and (beyond := np.flatnonzero(errors == np.inf)).size:
            # A narrow format's own rounding of a huge answer is an infinity.
            errors[beyond[_distance(self.found[beyond], nearest(self.answer[beyond], self.format)) == 0]] = 0
        sizes = np.abs(self.answer, dtype=float) if self.answer.dtype != object else abs(self.answer).astype(float)
        self.sizes = np.where(sizes < np.inf, sizes, 0)
        self.error = float(errors.max(initial=0)) / (float(self.sizes.max(initial=0)) or 1.0)
        self.place = np.zeros(errors.size)
        if self.is_float:
            # A block's largest value sets its last place, and the chip's may be just over a power of two.
            held = np.maximum(self.sizes, np.abs(self.found)) if is_block(self.format) else self.sizes
            self.place = last_place(held.reshape(self.shape), self.format).reshape(-1)
            self.place *= 1.1 if is_block(self.format) else 1
            self.place += reference.slack * np.median(self.sizes) if reference.slack and errors.size else 0
        self.gaps = errors - self.place
        self.open = np.flatnonzero(self.gaps > (2 * self.place if self.format is Precision.Fp32 else 0))

    def explain(self, trial: Array, is_disturbed: bool) -> None:
        exact = self.reference.exact[self.name]
        if not self.open.size or trial.shape != self.shape or exact.shape != self.shape:
            return
        at, reference = self.open, self.reference
        tried = trial.reshape(-1)[at]
        if is_disturbed:
            departure = _distance(tried, exact.reshape(-1)[at])
            explained = (self.gaps[at] <= reference.gain * departure) & (departure < np.inf)
        else:
            explained = _distance(self.found[at], tried) <= self.place[at]
        self.open = at[~explained]

    def failure(self) -> Verdict | None:
        """Lost digits come first, since they have a way out."""
        lost = self._lost()
        cause = self.reference.cause(self.name, lost) if lost is not None else ""
        if lost is not None and (cause or not self.open.size):
            return self._verdict(lost, f"has lost its digits: {self._element(lost)}{'. ' * bool(cause)}{cause}")
        if not self.open.size:
            return None
        if self._is_as_far(np.arange(self.found.size), least=_NO_DIGITS):
            self.warning = f"rounding leaves {self.name} no digits in NumPy either, so comparing it shows little"
            return None
        at = int(self.open[np.argmax(self.gaps[self.open])])
        others = f", and so do {self.open.size - 1:,} more" if self.open.size > 1 else ""
        return self._verdict(at, f"differs by more than rounding: {self._element(at)}{others}")

    def _lost(self) -> int | None:
        """An element that shows it, if the result has lost its digits."""
        reference, is_off = self.reference, self.gaps > LOST * self.sizes
        if self.is_float and reference.stays_finite:
            broken = self.gaps == np.inf
        else:
            broken = (self.gaps > 0) & (reference.exact_integers and not self.is_float)
        if broken.any():
            return int(np.argmax(broken))
        if not (count := int(np.count_nonzero(is_off))):
            return None
        counted = np.flatnonzero(np.broadcast_to(reference.written(self.name), is_off.shape) | is_off)
        if count <= LOST * counted.size:
            return None
        if 2 * count < counted.size or self._is_as_far(counted):
            if self.format is Precision.Fp32:
                self.warning = f"rounding leaves {count:,} of the {counted.size:,} elements of {self.name} over 1% off"
            return None
        off = np.flatnonzero(is_off)
        return int(off[np.argpartition(self.gaps[off] / self.sizes[off], count // 2)[count // 2]])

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
        return any(ours <= _AS_FAR * theirs and theirs > least for theirs in map(median_error, stored))

    def _element(self, at: int) -> str:
        index = ", ".join(map(str, np.unravel_index(at, self.shape))) if self.shape else ""
        found, answer = (
            f"{each[at]:.9g}" if each.dtype.kind == "f" else each[at] for each in (self.found, self.answer)
        )
        return f"{f'element [{index}]' if index else 'it'} is {found} where the reference has {answer}"

    def _verdict(self, at: int, what: str) -> Verdict:
        error = float(_distance(self.found[at : at + 1], self.answer[at : at + 1])[0])
        return Verdict(False, error / (float(self.sizes[at]) or 1.0), f"{self.name} {what}")


def _distance(found: Array, wanted: Array) -> Array:
    """Equal infinities are no distance apart, and nor are two NaNs. Unequal integers are at least 1 apart."""
    if found.dtype.kind != "f" and wanted.dtype.kind != "f":
        return np.where(found == wanted, 0, np.maximum(np.abs(found.astype(float) - wanted.astype(float)), 1))
    gaps: Array = np.abs(found - wanted.astype(float, copy=False))
    if (odd := np.flatnonzero(np.isnan(gaps))).size:
        one, other = found[odd].astype(float), wanted[odd].astype(float)
        gaps[odd] = np.where((one == other) | (np.isnan(one) & np.isnan(other)), 0, np.inf)
    return gaps
