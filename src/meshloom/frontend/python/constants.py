"""Values that come from outside a kernel's own code: literals, globals, and a library's constants."""

import numpy as np

from meshloom.frontend.core.values import (
    NOTHING,
    ArrayView,
    Complex,
    Dictionary,
    NdArray,
    Symbol,
    Value,
    literal,
    pieces,
    rebuilt,
    typed,
)
from meshloom.frontend.python.numbers import CONSTANTS
from meshloom.frontend.python.numpy_calls import indexing
from meshloom.frontend.python.numpy_calls.site import CallSite, text

MAX_TABLE = 4096  # elements of an array that a live function closes over


def of_data(at: CallSite, value: object) -> Value:
    """What stands for one of Python's own objects."""
    if isinstance(value, np.integer | np.floating | np.bool_):
        return typed(literal(value.item()), value.dtype.name)
    if isinstance(value, int | float):
        return literal(value)
    if value is None or isinstance(value, str):
        return NOTHING if value is None else text(value)
    if value is Ellipsis:
        return indexing.ELLIPSIS
    if isinstance(value, complex):
        return Complex(literal(value.real), literal(value.imag))
    if isinstance(value, tuple):
        return tuple(of_data(at, item) for item in value)
    if isinstance(value, list | np.ndarray):
        return _table(at, value)
    raise at.error(f"a {type(value).__name__} is out of reach; use numbers and arrays")


def _table(at: CallSite, value: object) -> Value:
    try:
        table = np.asarray(value)
    except ValueError:
        raise at.error("the rows of this array differ in length") from None
    if table.dtype.kind not in "biuf" or table.size > MAX_TABLE:
        raise at.error(f"an array from outside holds up to {MAX_TABLE} numbers; pass this one as an argument")
    return at.arrays.table(table, at.span) if table.ndim else literal(table.item())


def read_only(at: CallSite, value: Value) -> Value:
    """With each of its arrays in memory, where a store to it is an error."""
    if (parts := pieces(value)) is not None:
        return rebuilt(value, [read_only(at, part) for part in parts])
    if isinstance(value, NdArray):
        value = at.as_view(value)
    if isinstance(value, ArrayView):
        value.storage.role = "constant"
    return value


def can_change(value: Value, depth: int, needs_list: bool) -> bool:
    """Whether a list or an array lies `depth` indexes into the value, or further."""
    if isinstance(value, Complex):
        return can_change(value.real, depth, needs_list)
    if isinstance(value, Dictionary) and not depth:
        return True
    if (parts := pieces(value)) is not None:
        return any(can_change(part, max(depth - 1, 0), needs_list and depth > 1) for part in parts)
    return isinstance(value, ArrayView) and depth < len(value.shape) and not (needs_list and value.storage.dtype)


def of_library(name: str) -> Value:
    """A constant such as math.pi. Any other name of a library stands for itself."""
    module, _, last = name.partition(".")
    if name in ("sys.maxsize", "numpy.newaxis"):
        return literal(2**63 - 1) if module == "sys" else NOTHING
    return literal(CONSTANTS[last]) if module in ("math", "numpy") and last in CONSTANTS else Symbol(name)
