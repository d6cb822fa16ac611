"""A graph as the reference of a design: exact, in the chip's formats, and with its roundings disturbed."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from itertools import count
from math import prod, sqrt
from typing import Any

import numpy as np
from msgspec.structs import replace

from meshloom.interp.arithmetic import Arithmetic
from meshloom.interp.comparison import LOST, Reference, Results
from meshloom.interp.graph import GraphRun, product
from meshloom.interp.rounding import FORMATS, last_place, nearest
from meshloom.interp.vm import Mode, VirtualMachine
from meshloom.ir.formats import Array
from meshloom.ir.function import Function
from meshloom.ir.graph import Graph, Operation
from meshloom.ir.network import NetworkOutput, output_values
from meshloom.ir.ops import OPS, ORDER_DEPENDENT
from meshloom.ir.precision import Precision
from meshloom.ir.tensor import Tensor

NARROW_GAIN, FP32_GAIN = 2.5, 16.0
"""fp32 has digits to spare, so a wider allowance hides nothing of note, and needs fewer trials."""

_FP32_UNIT = 2.0**-24
_SAMPLES = 4096


class GraphReference(Reference):
    """An input in a format narrower than fp32 counts as it is stored. One in fp32 counts as it is given."""

    def __init__(self, graph: Graph, inputs: Mapping[str, Any], arithmetic: Arithmetic) -> None:
        self.graph, self.arithmetic, self.given = graph, arithmetic, inputs
        fp32 = (tensor.name for tensor in graph.tensors if tensor.precision is Precision.Fp32)
        self.has_doubles = any(np.asarray(inputs[name]).dtype == np.float64 for name in fp32 if name in inputs)
        self.formats = {tensor.name: tensor.precision for tensor in graph.tensors}
        worked = {tensor.precision for tensor in graph.tensors if tensor.role != "input"} | {arithmetic.working}
        is_narrow = worked & FORMATS.keys() - {Precision.Fp32} or arithmetic.product_error
        self.gain = NARROW_GAIN if is_narrow else FP32_GAIN

    @cached_property
    def stored(self) -> dict[str, Any]:
        """The inputs as the chip holds them."""
        stored = dict(self.given)
        with np.errstate(all="ignore"):
            for each in self.graph.tensors:
                if each.precision.is_float and np.size(stored.get(each.name, ())) == each.size:
                    values = np.reshape(stored[each.name], each.shape)
                    wide = values if each.precision is Precision.Fp32 else nearest(values, each.precision)
                    stored[each.name] = wide.astype(np.float32, copy=False)
        return stored

    @cached_property
    def exact_inputs(self) -> Mapping[str, Any]:
        fp32 = {name: values for name, values in self.given.items() if self.formats.get(name) is Precision.Fp32}
        return self.stored | fp32

    def results(self, run: GraphRun, inputs: Mapping[str, Any]) -> Results:
        return run.graph(self.graph, inputs)

    @property
    def answer(self) -> Results:
        return self.exact

    @cached_property
    def exact(self) -> Results:
        return self.results(_Doubles(self), self.exact_inputs)

    @cached_property
    def nearest(self) -> Results:
        """With each value rounded to its format, and each sum rounded once."""
        return self.results(_Rounded(self), self.stored)

    def trials(self) -> Iterator[tuple[Results, bool]]:
        for seed in count(1):
            if seed == 4 and self.answer is self.exact:
                yield self.nearest, False
            yield self.results(_Disturbed(self, seed, self.arithmetic), self.stored), True

    def strong_trials(self) -> Iterator[Results]:
        for seed in count(1) if self.gain == NARROW_GAIN else ():
            yield self.results(_Disturbed(self, seed, self.arithmetic, self.gain), self.stored)

    def own_answers(self) -> Iterator[Results]:
        if not self.has_doubles:
            yield self.nearest
            working = self.arithmetic.working  # in a narrow type, NumPy rounds each step of a product to it
            own = Arithmetic(working, running_error=0.0 if working is Precision.Fp32 else 2.0 ** -FORMATS[working].bits)
            for seed in count(1):
                yield self.results(_Disturbed(self, seed, own), self.stored)

    def cause(self, name: str, at: int) -> str:
        runs = _Doubles(self), _Rounded(self)
        for run, inputs in zip(runs, (self.exact_inputs, self.stored), strict=True):
            run.samples = []
            run.graph(self.graph, inputs)
        for (node, tensor, exact), (_, _, ours) in zip(runs[0].samples or (), runs[1].samples or (), strict=True):
            overflows = np.any(np.isfinite(exact) & ~np.isfinite(ours))
            is_off = np.abs(ours - exact) > LOST * np.abs(exact) + last_place(exact, tensor.precision)
            if node.is_contraction and self.arithmetic.advice:
                return f"They go in the sums of {_named(node)}; {self.arithmetic.advice}"
            if overflows or 2 * np.count_nonzero(is_off) > is_off.size:
                wider = "use a wider --dtype, or " if self.gain == NARROW_GAIN else ""
                what, way = (
                    ("overflows", "scale its operands down") if overflows else ("cancels", "centre its operands")
                )
                return f"{_named(node)} {what} in {tensor.precision}; {wider}{way}"
        return ""


class NetworkReference(GraphReference):
    """The `answers` are another evaluator's, in fp32, by the names of the `outputs`. It does not round the inputs, so
    what that does is a part of each trial's departure."""

    slack = 2.0**-20
    stays_finite = True

    def __init__(
        self,
        graph: Graph,
        inputs: Results,
        arithmetic: Arithmetic,
        outputs: Mapping[str, NetworkOutput],
        answers: Results,
    ) -> None:
        wanted = {output.tensor for output in outputs.values()}
        tensors = [replace(t, role="inout") if t.name in wanted and t.role == "input" else t for t in graph.tensors]
        super().__init__(replace(graph, tensors=tuple(tensors)), inputs, arithmetic)
        self.outputs, self.answers, self.has_doubles = outputs, answers, False
        self.formats = {name: self.formats[output.tensor] for name, output in outputs.items()}

    @cached_property
    def exact_inputs(self) -> Mapping[str, Any]:
        return self.given

    def results(self, run: GraphRun, inputs: Mapping[str, Any]) -> Results:
        return output_values(self.outputs, super().results(run, inputs))

    @property
    def answer(self) -> Results:
        return self.answers

    def own_answers(self) -> Iterator[Results]:
        yield self.answers
        yield from super().own_answers()


def _named(node: Operation) -> str:
    return f"{node.operator} '{node.name}'".lstrip() + (f" at {node.span}" if node.span.line else "")


class _Doubles(GraphRun):
    """With `samples`, it lists a part of each float operation's result."""

    mode = Mode.EXACT

    def __init__(self, reference: GraphReference) -> None:
        self.reference, self.seed, self.arithmetic = reference, 0, reference.arithmetic
        self.samples: list[tuple[Operation, Tensor, Array]] | None = None
        self.given = {tensor.name for tensor in reference.graph.tensors if tensor.role == "input"}

    def finished(self, at: Operation, tensor: Tensor, flat: Array) -> None:
        if self.samples is not None and tensor.precision.is_float:
            self.samples.append((at, tensor, self.stored(flat, tensor)[:: max(1, flat.size // _SAMPLES)].copy()))

    def function(self, function: Function, args: Mapping[str, Any]) -> Mapping[str, Array]:
        ran = VirtualMachine(function, self.arithmetic).run(args, self.mode, self.seed)
        return ran.arrays if ran else super().function(function, args)


class _Rounded(_Doubles):
    mode = Mode.NEAREST

    def worked(self, op: str, values: Array, at: Operation) -> Array:
        return nearest(values, Precision.Fp32)

    def stored(self, values: Array, tensor: Tensor) -> Array:
        return nearest(values.reshape(tensor.shape), tensor.precision).reshape(-1)

    def graph(self, graph: Graph, inputs: Mapping[str, Any]) -> dict[str, Array]:
        results = super().graph(graph, inputs)
        for tensor in graph.tensors:
            if tensor.name in results and tensor.precision.is_float:
                results[tensor.name] = nearest(results[tensor.name], tensor.precision)
        return results


class _Disturbed(_Doubles):
    """A value that its format cannot hold is moved by up to a place before it is rounded. Equal values move alike, as
    they round alike on a chip. A result's last rounding is left to the comparison."""

    mode = Mode.DISTURBED

    def __init__(self, reference: GraphReference, seed: int, arithmetic: Arithmetic, strength: float = 1) -> None:
        super().__init__(reference)
        self.seed, self.arithmetic, self._strength = seed, arithmetic, strength
        self._random = np.random.default_rng((seed + 1) // 2)
        self._narrow_sums: dict[str, float] = {}
        """For each tensor of sums from a narrow accumulator, the share that its roundings take of what it holds."""

    def _noise(self, values: Array) -> Array:
        """Up to its strength, either way. Each even seed gives the negative of the seed before it."""
        mixed = np.atleast_1d(values).view(np.uint64) ^ np.uint64((self.seed + 1) // 2 * 0x9E3779B97F4A7C15 % 2**64)
        for factor in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
            mixed ^= mixed >> np.uint64(31)
            mixed *= np.uint64(factor)
        scale = self._strength * (2.0**-63 if self.seed % 2 else -(2.0**-63))
        return (mixed.view(np.int64) * scale).reshape(values.shape)

    def _dithered(self, values: Array, precision: Precision) -> Array:
        plain = nearest(values, precision)
        if np.array_equal(plain, values):
            return values
        return np.where(plain == values, values, nearest(values, precision, self._noise(values)))

    def worked(self, op: str, values: Array, at: Operation) -> Array:
        unit = OPS[op].func
        if self.arithmetic.function_error and unit not in (None, "FAdd", "FMul", "FCmp", "Convert"):
            has_root = unit in ("Log", "Trig", "Tanh", "Erf")  # near which no approximation keeps a relative error
            values = values + self.arithmetic.function_error * (np.abs(values) + has_root) * self._noise(values)
        if op == "fadd" and (narrow := max(self._narrow_sums.get(name, 0) for name in ("", *at.sources))):
            values = values * (1 + narrow * self._noise(values))  # a bias is in the accumulator from the start
        return self._dithered(values, Precision.Fp32)

    def stored(self, values: Array, tensor: Tensor) -> Array:
        if tensor.name in self.given and self.depth == 1:
            return values
        shaped = self._dithered(values.reshape(tensor.shape), tensor.precision)
        working = self.arithmetic.working
        return (shaped if working is Precision.Fp32 else self._dithered(shaped, working)).reshape(-1)

    def folded(self, totals: Array, terms: Sequence[Array], axes: tuple[int, ...], at: Operation) -> Array:
        """The chip may add in any order, so a partial sum may be as large as all the terms' sizes together."""
        if at.combiner not in ORDER_DEPENDENT:
            return totals
        length, sizes = prod(terms[0].shape[axis] for axis in axes), np.abs(totals)
        mass = _summed([np.abs(each) for each in terms], axes, at) if at.combiner == "fadd" else sizes
        # Roundings walk at random, but those of equal terms lean one way.
        reach = _FP32_UNIT * (sqrt(length) * mass + length * sizes / 4) * NARROW_GAIN / self.reference.gain
        chip = self.arithmetic
        if at.combiner == "fmul":
            reach = reach + chip.running_error * (sqrt(length) + length / 4) * sizes
        if len(terms) == 2 and (chip.product_error or chip.roundings):
            narrow = 2.0 ** -FORMATS[chip.accumulator].bits * sqrt(chip.roundings * (length + 32))
            self._narrow_sums[at.result.tensor] = narrow
            norm = _norm(terms, axes, at)
            reach = reach + (0.7 * chip.product_error + narrow) * (norm + 0.7 * sizes)
        if chip.shared_error and at.combiner == "fadd":
            reach = reach + chip.shared_error * _norm(terms, axes, at)
        # Equal totals may have the same terms, and so the same error, or not. Pairs of trials take turns at each.
        if (self.seed - 1) & 2:
            signs = self._noise(totals)
        else:
            signs = self._random.integers(-128, 128, totals.shape, np.int8) + np.float32(0.5)
            signs *= 1 if self.seed % 2 else -1
        return totals + np.copysign(np.where(reach < np.inf, self._strength * reach, 0), signs)


def _summed(terms: Sequence[Array], axes: tuple[int, ...], at: Operation) -> Array:
    if len(terms) == 2:
        return product(terms[0], terms[1], axes)
    total: Array = terms[0]
    for axis in axes:
        total = total.cumsum(axis) if at.iterators[axis] == "scan" else total.sum(axis, keepdims=True)
    return total


def _norm(terms: Sequence[Array], axes: tuple[int, ...], at: Operation) -> Array:
    norm: Array = np.sqrt(_summed([np.square(each) for each in terms], axes, at))
    return norm
