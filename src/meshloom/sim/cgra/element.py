"""What an element's cells do to words: values, faults, and tuples of those in packed lanes."""

from collections.abc import Callable
from ctypes import c_float
from dataclasses import dataclass
from itertools import repeat
from typing import Any

from meshloom.design.cgra import CgraCell
from meshloom.errors import BadInput, Span
from meshloom.sim.cgra.alu import FLOAT_UNITS, INTEGER_UNITS

Meaning = Callable[..., Any]


@dataclass(frozen=True, slots=True)
class Fault:
    """A word that has no value, and why."""

    message: str
    span: Span


def value_of(word: Any) -> Any:
    """Where a word must have a value, a fault stops the run."""
    if type(word) is Fault:
        raise BadInput(word.message, word.span)
    return word


def as_fp32(number: float) -> float:
    return c_float(number).value


def too_wide(cell: CgraCell, bits: int, lane: bool = False) -> Fault:
    advice = " of a packed lane; map again with these arguments, or with --lanes 1" if lane else ""
    return Fault(f"integer overflow: a value here does not fit the {bits} bits{advice or ' of a word'}", cell.span)


def scalar_meaning(cell: CgraCell, bits: int, lane: bool = False) -> Meaning:
    """A cell that touches no memory, on words of `bits` bits."""
    if cell.op in ("select", "fselect"):
        return lambda condition, a, b: condition if type(condition) is Fault else a if condition else b
    if cell.op == "copy":
        return lambda a: a
    if cell.op == "check":
        return lambda condition: value_of(condition if value_of(condition) else Fault(cell.message, cell.span))
    floating = cell.op in FLOAT_UNITS
    meaning = FLOAT_UNITS[cell.op] if floating else INTEGER_UNITS[cell.op]
    low, high, overflow = -(2 ** (bits - 1)), 2 ** (bits - 1), too_wide(cell, bits, lane)

    def run(*words: Any) -> Any:
        for word in words:
            if type(word) is Fault:
                return word
        try:
            result = meaning(*words)
        except ZeroDivisionError:
            return Fault("division by zero", cell.span)
        except IndexError:
            return Fault(f"index {words[0]} is out of range for an axis of {words[1]}", cell.span)
        except OverflowError:
            return overflow
        except (ArithmeticError, ValueError):
            return Fault(f"{cell.op} has no value for {' and '.join(map(str, words))}", cell.span)
        if floating:
            return c_float(result).value
        return result if low <= result < high else overflow

    return run


def packed_meaning(cell: CgraCell, bits: int, lanes: int, live: Callable[[], int]) -> Meaning:
    """The same lane by lane. `live` gives the lanes that the trip in hand really has."""
    if cell.op == "lanesum":
        return lambda word: _total(spread(word, cell, bits // lanes, lanes)[: live()])
    each = scalar_meaning(cell, bits // lanes, lane=True)
    return lambda *words: tuple(map(each, *(spread(word, cell, bits // lanes, lanes) for word in words)))


def spread(word: Any, cell: CgraCell, bits: int, lanes: int) -> tuple[Any, ...]:
    """A packed word as it is, and any other on every lane."""
    if type(word) is tuple:
        return word
    fits = type(word) is Fault or -(2 ** (bits - 1)) <= word < 2 ** (bits - 1)
    return tuple(repeat(word if fits else too_wide(cell, bits, lane=True), lanes))


def _total(lanes: tuple[Any, ...]) -> Any:
    return next((lane for lane in lanes if type(lane) is Fault), None) or sum(lanes)
