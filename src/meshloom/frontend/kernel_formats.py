"""`--dtype` and `--out-dtype` on a kernel: the formats that its float arrays have on the chip."""

from collections.abc import Mapping

from msgspec.structs import replace

from meshloom.errors import BadInput, suggest
from meshloom.ir.function import Function
from meshloom.ir.precision import Precision, precision_named


def with_dtypes(function: Function, dtype: str | Mapping[str, str] | None, out_dtype: str | None) -> Function:
    """`dtype` is one format for them all, or one for each that it names. `out_dtype` is that of those it returns."""
    if not dtype and not out_dtype:
        return function
    floats = [array.name for array in function.arrays if array.precision.is_float]
    named = dict.fromkeys(floats, dtype) if isinstance(dtype, str) else dict(dtype or {})
    if dtype and not floats:
        raise BadInput(f"--dtype is the format of float arrays, and '{function.name}' has none", field="dtype")
    chosen = {_array_named(name, floats): _float_format(text, "dtype") for name, text in named.items()}
    if out_dtype:
        returned = [result.name for result in function.results if result.name in floats]
        if not returned:
            message = f"--out-dtype is the format of returned float arrays, and '{function.name}' returns none"
            raise BadInput(f"{message}; name an argument, as in --dtype y=fp32", field="out_dtype")
        chosen |= dict.fromkeys(returned, _float_format(out_dtype, "out_dtype"))
    arrays = (replace(a, precision=chosen[a.name], is_pinned=True) if a.name in chosen else a for a in function.arrays)
    return replace(function, arrays=tuple(arrays))


def _array_named(name: str, floats: list[str]) -> str:
    alike = [each for each in floats if each.lower() == name.lower()]
    if name not in floats and len(alike) != 1:
        raise BadInput(f"--dtype names '{name}', which is no float array; {suggest(name, floats)}", field="dtype")
    return name if name in floats else alike[0]


def _float_format(text: str, field: str) -> Precision:
    if not (precision := precision_named(text, field)).is_float:
        message = f"a kernel's floats cannot be held as {precision}; pass arrays of integers to compute with them"
        raise BadInput(message, field=field)
    return precision
