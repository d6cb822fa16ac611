"""Tensors that the host holds before the run: inputs, weights, and what is worked out from weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import prod

import numpy as np

from meshloom.errors import BadInput
from meshloom.ir import views
from meshloom.ir.formats import Array, carrier
from meshloom.ir.layout import Layout
from meshloom.ir.network import NamedArrays
from meshloom.ir.ops import Kind
from meshloom.ir.precision import Precision

MAX_FOLDED_ELEMENTS = 2**27
USUAL: dict[Kind, Precision] = {"float": Precision.Fp32, "int": Precision.Int32}


@dataclass(eq=False)
class Host:
    """Its values are computed only when asked for, from those of the network's inputs.

    A `known` one depends on no input. A `streamed` one is the model's own input, so work on it is the chip's to do;
    work on any other is done once, ahead of the run. `origin` is the input that it mainly comes from.
    """

    shape: tuple[int, ...]
    precision: Precision
    compute: Callable[[NamedArrays], Array]
    known: bool = False
    streamed: bool = False
    origin: str = ""
    _last: tuple[NamedArrays, Array] | None = None

    @property
    def kind(self) -> Kind:
        return self.precision.kind

    def value(self, inputs: NamedArrays) -> Array:
        if self._last is None or not (self.known or self._last[0] is inputs):
            if not inputs and prod(self.shape) > MAX_FOLDED_ELEMENTS:
                raise BadInput(f"a constant of shape {list(self.shape)} is too large to fold")
            with np.errstate(all="ignore"):
                self._last = inputs, np.asarray(self.compute(inputs)).reshape(self.shape)
        return self._last[1]


def constant(values: Array, precision: Precision | None = None) -> Host:
    usual = USUAL["float" if values.dtype.kind == "f" else "int"]
    return Host(values.shape, precision or usual, lambda _: values, known=True)


def derived(
    compute: Callable[..., Array], shape: Sequence[int], *sources: Host, precision: Precision = Precision.Fp32
) -> Host:
    """`compute` of the sources' values."""
    return Host(
        tuple(shape),
        precision,
        lambda inputs: compute(*(source.value(inputs) for source in sources)),
        known=all(source.known for source in sources),
        streamed=any(source.streamed for source in sources),
        origin=sources[0].origin if sources else "",
    )


def stored(source: Host, inputs: NamedArrays) -> Array:
    """The values as the chip's memory takes them."""
    values = source.value(inputs)
    with np.errstate(all="ignore"):
        held = values.astype(carrier(source.precision), copy=False)
    if source.kind == "int" and held is not values and not np.array_equal(held, values):
        what = f"'{source.origin}'" if source.origin else "a constant"
        raise BadInput(f"{what} holds {values[held != values].flat[0]}, which does not fit the chip's {held.dtype}")
    return held


def packed(source: Host, view: Layout) -> Host:
    """A view with no borders, as a dense tensor."""
    digits = views.flat(view.axes)

    def pack(values: Array) -> Array:
        start = np.ascontiguousarray(values).reshape(-1)[view.offset :]
        strides = [digit.stride * start.itemsize for digit in digits]
        return np.lib.stride_tricks.as_strided(start, [digit.size for digit in digits], strides).copy()

    return derived(pack, view.shape, source, precision=source.precision)
