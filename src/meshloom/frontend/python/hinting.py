"""Reads `meshloom.par` and `meshloom.place`."""

from meshloom.frontend.core.values import NOTHING, Storage, Symbol, Value, is_ndarray
from meshloom.frontend.python.numpy_calls.site import FUNCTIONS, CallSite
from meshloom.ir.function import Hint

PAR = (Symbol("meshloom.par"), Symbol("meshloom.hints.par"))


def hinted_loop(at: CallSite, iterable: Value, instances: Value = NOTHING, *, lanes: Value = NOTHING) -> Value:
    """`at` is the place of the `for` statement."""
    counts = [0 if given == NOTHING else at.constant(given, "a hint") for given in (instances, lanes)]
    if not any(counts) or any(given != NOTHING and n < 1 for given, n in zip((instances, lanes), counts, strict=True)):
        raise at.error("par takes a number of instances, of lanes or of both, each at least 1")
    if at.code.hints.setdefault(at.span, hint := Hint(at.span, *counts)) != hint:
        raise at.error("each call of this function must give its loop the same hint")
    return iterable


def _misplaced(at: CallSite, *args: Value, **keywords: Value) -> Value:
    raise at.error("write par(...) directly after the 'in' of a for statement")


def _place(at: CallSite, array: Value, memory: Value) -> Value:
    where = at.word(memory, "sram", "dram")
    held = at.in_memory(at.of(array)) if is_ndarray(array) else None
    if not held or not isinstance(held.source, Storage):
        raise at.error("place takes one of NumPy's arrays")
    if held.source.place not in ("", where):
        raise at.error(f"'{held.source.name}' is already placed in {held.source.place}")
    held.source.place = "sram" if where == "sram" else "dram"
    return array


FUNCTIONS.update(
    {symbol.name: _misplaced for symbol in PAR} | {"meshloom.place": _place, "meshloom.hints.place": _place}
)
