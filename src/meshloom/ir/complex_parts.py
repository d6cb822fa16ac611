"""A function holds a complex argument or result `z` as two real ones, `z.real` and `z.imag`."""

from collections.abc import Collection, Mapping
from itertools import accumulate
from typing import Any

import numpy as np

from meshloom.ir.function import Function

REAL, IMAGINARY = PARTS = ".real", ".imag"


def is_complex(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(is_complex, value))
    return isinstance(value, complex) or np.dtype(getattr(value, "dtype", None)).kind == "c"


def parted(args: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    """With the two parts in place of each argument whose parts are among `names`. They share its memory."""
    found = {}
    for name, value in args.items():
        if name + REAL in names:
            whole = value if isinstance(value, complex | float | int) else np.asarray(value)
            found[name + REAL], found[name + IMAGINARY] = whole.real, whole.imag
        else:
            found[name] = value
    return found


def numbered(function: Function) -> list[str]:
    """Each result's place among those that the source returns, and its part: "0", "1.real", "1.imag"."""
    places = accumulate(result.part != IMAGINARY for result in function.results)
    return [f"{place - 1}{result.part}" for place, result in zip(places, function.results, strict=True)]


def other_part(name: str) -> str | None:
    whole, dot, part = name.rpartition(".")
    return whole + PARTS[dot + part == REAL] if dot + part in PARTS else None


def joined(values: Mapping[str, Any]) -> dict[str, Any]:
    """With one complex value in place of each pair of parts."""
    found = {}
    for name, value in values.items():
        if (other := other_part(name)) is None or other not in values:
            found[name] = value
        elif name.endswith(REAL):
            whole = np.array(value, np.result_type(np.asarray(value), np.complex64))
            whole.imag = values[other]  # an infinite part times 1j would spoil the other
            found[name.removesuffix(REAL)] = whole if whole.ndim else whole.item()
    return found
