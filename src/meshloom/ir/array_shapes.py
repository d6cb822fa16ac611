"""An array argument that is given by its type and shape alone, as in float32[4096,4096]."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import Any
from zlib import crc32

import numpy as np

from meshloom.errors import BadInput, suggest
from meshloom.ir.formats import Array
from meshloom.ir.limits import MAX_MAPPED_ELEMENTS

_FORM = re.compile(r"\s*(?:np\.|numpy\.)?(\w+)\s*\[([^\]]*)\]\s*")
_TYPES = {f"{kind}{bits}": f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}
_TYPES |= {f"{name}{bits}": f"float{bits}" for name in ("float", "fp") for bits in (16, 32, 64)}
_TYPES |= {"bool": "bool", "int": "int64", "float": "float64", "complex": "complex128"}
_TYPES |= {"complex64": "complex64", "complex128": "complex128"}
_MAX_AXES, _LARGEST_INTEGER = 8, 100


@dataclass(frozen=True)
class ArrayShape:
    """To NumPy it is an array of zeros that takes no memory, which is enough to check and to read a program."""

    dtype: str
    shape: tuple[int, ...]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.broadcast_to(np.zeros((), dtype or self.dtype), self.shape)


def is_shape(value: object) -> bool:
    return isinstance(value, str) and _FORM.fullmatch(value) is not None


def array_shape(name: str, text: str) -> ArrayShape:
    found = _FORM.fullmatch(text)
    assert found
    kind, sizes = found[1].lower(), re.split(r"[,x\N{MULTIPLICATION SIGN}]", found[2].lower().strip().removesuffix(","))
    if kind not in _TYPES:
        chip_format = kind in ("bf16", "fp8", "bfp8", "bfp4")
        advice = f"give float32 and --dtype {kind}" if chip_format else suggest(kind, _TYPES)
        raise BadInput(f"argument '{name}': '{kind}' is not a type of NumPy's; {advice}", field=name)
    if len(sizes) > _MAX_AXES or not all(re.fullmatch(r"\s*[0-9]{1,18}\s*", size) for size in sizes):
        message = f"argument '{name}': a shape is 1 to {_MAX_AXES} whole numbers, as in {kind}[64,32]"
        raise BadInput(message, field=name)
    if prod(max(size, 1) for size in map(int, sizes)) > MAX_MAPPED_ELEMENTS:
        raise BadInput(f"argument '{name}' passes the limit of {MAX_MAPPED_ELEMENTS:,} elements", field=name)
    return ArrayShape(_TYPES[kind], tuple(map(int, sizes)))


def with_values(args: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that are more than a shape."""
    return {name: value for name, value in args.items() if not isinstance(value, ArrayShape)}


def generator_for(name: str, seed: int) -> "np.random.Generator":
    """Each input has its own, so its values do not depend on which others are given."""
    return np.random.default_rng([seed % 2**64, crc32(name.encode())])


def seeded(args: Mapping[str, Any], seed: int) -> dict[str, Any]:
    """Floats lie between -1 and 1. Integers start at 0 and stay below 100 and below the length of every argument's
    axes, so that they can be indexes."""
    lengths = (size for value in args.values() for size in getattr(value, "shape", ()) if size > 1)
    most = min([_LARGEST_INTEGER, *lengths])

    def values(name: str, array: ArrayShape) -> Array:
        rng = generator_for(name, seed)
        if "complex" in array.dtype:
            return rng.uniform(-1, 1, (*array.shape, 2)).view(complex)[..., 0].astype(array.dtype)
        if "float" not in array.dtype:
            return rng.integers(0, 2 if array.dtype == "bool" else most, array.shape, np.dtype(array.dtype))
        floats = rng.random(array.shape, np.float32)
        floats *= 2
        floats -= 1
        return floats.astype(array.dtype, copy=False)

    return {name: values(name, value) if isinstance(value, ArrayShape) else value for name, value in args.items()}


def distinct(array: Array) -> Array:
    """One element along each axis that only repeats it."""
    return array[tuple(slice(None) if stride else slice(1) for stride in array.strides)] if array.ndim else array
