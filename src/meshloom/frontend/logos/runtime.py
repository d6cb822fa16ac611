"""The meaning of each LOGOS operator and builtin."""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from meshloom.frontend.logos.values import (
    Seq,
    UnplacedError,
    WrappingWord,
    check_length,
    formatted,
    sequence,
    shown,
    type_name,
    word,
)
from meshloom.ir.limits import MAX_INTEGER_BITS, TOO_LARGE
from meshloom.ir.ops import OPS, signed_range, wrap64

_NUMBERS = (int, float)
_LEAST, _MOST = signed_range(64)

Binary = Callable[[Any, Any], Any]


def _unfit(name: str, *values: Any) -> UnplacedError:
    return UnplacedError(f"'{name}' does not work on {' and '.join(map(type_name, values))}")


def bounded(value: int) -> int:
    if value.bit_length() > MAX_INTEGER_BITS:
        raise UnplacedError(TOO_LARGE)
    return value


def real(value: Any) -> float:
    if type(value) not in _NUMBERS:
        raise UnplacedError(f"a number is needed here, not {type_name(value)}")
    try:
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf


def integer(value: Any) -> int:
    if type(value) is not int:
        raise UnplacedError(f"an Int is needed here, not {type_name(value)}")
    return value


def _pattern(value: Any) -> int:
    if not _LEAST <= integer(value) <= _MOST:
        raise UnplacedError("this takes an Int that fits 64 bits")
    return int(value)


def items(value: Any) -> Seq:
    if type(value) is not Seq:
        raise UnplacedError(f"a Seq is needed here, not {type_name(value)}")
    return value


def _same_words(a: Any, b: Any) -> bool:
    return type(a) is WrappingWord and type(b) is WrappingWord and a.bits == b.bits


def _arithmetic(name: str, on_ints: Binary, on_floats: Binary | None, a: Any, b: Any) -> Any:
    try:
        if type(a) is int and type(b) is int:
            return bounded(on_ints(a, b))
        if on_floats and type(a) in _NUMBERS and type(b) in _NUMBERS:
            return on_floats(real(a), real(b))
        if _same_words(a, b):
            return word(a.bits, on_ints(a.value, b.value))
    except ZeroDivisionError:
        raise UnplacedError("division by zero") from None
    raise _unfit(name, a, b)


def _add(a: Any, b: Any) -> Any:
    if type(a) is str or type(b) is str:
        return text(a, b)
    return _join(a, b) if type(a) is Seq and type(b) is Seq else _arithmetic("+", operator.add, operator.add, a, b)


def _multiply(a: Any, b: Any) -> Any:
    if type(a) is Seq or type(b) is Seq:
        pattern, times = (a, b) if type(a) is Seq else (b, a)
        check_length(len(pattern) * integer(times))
        for row in pattern if pattern.rank > 1 else ():
            check_length(times * len(row) // 8 if type(row) is Seq else 0)
        return sequence(pattern * max(times, 0) if pattern else (), pattern.rank)
    return _arithmetic("*", operator.mul, operator.mul, a, b)


def text(*parts: Any) -> str:
    texts = [shown(part) for part in parts]
    check_length(sum(map(len, texts)))
    return "".join(texts)


def _join(a: Any, b: Any) -> Seq:
    check_length(len(items(a)) + len(items(b)))
    return sequence([*a, *b], max(a.rank, b.rank))


def _floor_divide(a: float, b: float) -> float:
    return float(OPS["ffloor"].meaning(a / b))


def _power(a: Any, b: Any) -> Any:
    if type(a) is int and type(b) is int:
        try:
            return bounded(OPS["pow"].meaning(a, b))
        except ValueError:
            raise UnplacedError("an Int to a negative power is not an Int; make one side a Float") from None
        except OverflowError:
            raise UnplacedError(TOO_LARGE) from None
    base, exponent = real(a), real(b)
    try:
        return math.pow(base, exponent)
    except (OverflowError, ValueError):
        if base < 0 and exponent % 1:
            return math.nan
        return math.copysign(math.inf, base) if exponent % 2 == 1 else math.inf


def _bitwise(name: str, combine: Binary, a: Any, b: Any) -> Any:
    if type(a) is bool and type(b) is bool:
        return combine(a, b)
    if _same_words(a, b):
        return word(a.bits, combine(a.value, b.value))
    if type(a) is not int or type(b) is not int:
        raise _unfit(name, a, b)
    return combine(_pattern(a), _pattern(b))


def _count(value: Any) -> int:
    return value.value if type(value) is WrappingWord else _pattern(value)


def _shift(move: Binary, a: Any, count: Any) -> Any:
    if type(a) is WrappingWord:
        return word(a.bits, move(a.value, _count(count) % a.bits))
    return wrap64(move(_pattern(a), _pattern(count) % 64))


def _rotate(a: Any, count: int) -> WrappingWord:
    count %= _word(a).bits
    return word(a.bits, a.value << count | a.value >> (a.bits - count))


def _word(value: Any, bits: int | None = None) -> WrappingWord:
    if type(value) is not WrappingWord or value.bits != (bits or value.bits):
        raise UnplacedError(f"a Word{bits or ''} is needed here, not {type_name(value)}")
    return value


def _equal_sequences(a: Seq, b: Seq, same: set[tuple[int, int]]) -> bool:
    """`same` holds the pairs of rows already found equal, so that shared rows are compared once."""
    if (id(a), id(b)) in same:
        return True
    same.add((id(a), id(b)))
    return len(a) == len(b) and all(
        _equal_sequences(x, y, same) if type(x) is type(y) is Seq else equal(x, y) for x, y in zip(a, b, strict=True)
    )


def equal(a: Any, b: Any) -> bool:
    if type(a) is Seq and type(b) is Seq:
        return _equal_sequences(a, b, set())
    return (type(a) is bool) == (type(b) is bool) and bool(a == b)


def _ordering(name: str, compare: Binary, a: Any, b: Any) -> Any:
    if (type(a) in _NUMBERS and type(b) in _NUMBERS) or (type(a) is str and type(b) is str):
        return compare(a, b)
    if _same_words(a, b):
        return compare(a.value, b.value)
    raise _unfit(name, a, b)


def _approximately(a: Any, b: Any) -> bool:
    x, y = real(a), real(b)
    return x == y or abs(x - y) <= max(1e-9 * max(abs(x), abs(y)), 1e-12) < math.inf


def _contains(among: Any, sought: Any) -> bool:
    if type(among) is str and type(sought) is str:
        return sought in among
    if type(sought) is float:
        return any(
            equal(item, sought) or (type(item) is float and abs(item - sought) < 2**-52) for item in items(among)
        )
    return any(equal(item, sought) for item in items(among))


def position(among: Any, index: Any) -> int:
    """Where an index of the language falls in a Python list."""
    length = len(among if type(among) is str else items(among))
    if not 0 < abs(integer(index)) <= length:
        what = f"index {index}" if abs(index) < 2**64 else "the index"
        raise UnplacedError(
            f"{what} is out of range: " + (f"the length is {length}" if index else "indexes start at 1")
        )
    return int(index - (index > 0))


def _item(among: Any, index: Any) -> Any:
    return among[position(among, index)]


def _slice(among: Any, low: Any, high: Any) -> Seq:
    in_range = integer(low) >= 1 and integer(high) <= len(items(among)) and low <= high
    return sequence(among[low - 1 : high] if in_range else (), items(among).rank)


def _extreme(pick: Binary, a: Any, b: Any) -> Any:
    if type(a) is int and type(b) is int:
        return pick(_pattern(a), _pattern(b))
    x, y = (real(_pattern(value) if type(value) is int else value) for value in (a, b))
    return y if math.isnan(x) else pick(x, y)


def _whole(rounding: Callable[[float], int], value: Any) -> int:
    if type(value) is int:
        return value
    return 0 if math.isnan(real(value)) else max(_LEAST, min(_MOST, rounding(max(-1e19, min(1e19, value)))))


def _half_away(value: float) -> int:
    whole = math.trunc(value)
    return whole + (int(math.copysign(1, value)) if abs(value - whole) >= 0.5 else 0)


def _exp(value: Any) -> float:
    try:
        return math.exp(real(value))
    except OverflowError:
        return math.inf


def _parse_int(value: Any) -> int:
    try:
        return _pattern(int(shown(value)))
    except ValueError:
        raise UnplacedError(f"'{shown(value)[:40]}' is not an Int") from None


BUILTINS: dict[str, Callable[..., Any]] = {
    "abs": lambda v: abs(v if type(v) is int else real(v)),
    "min": lambda a, b: _extreme(min, a, b),
    "max": lambda a, b: _extreme(max, a, b),
    "sqrt": lambda v: math.sqrt(real(v)) if real(v) >= 0 else math.nan,
    "exp": _exp,
    "ln": lambda v: math.log(real(v)) if real(v) > 0 else -math.inf if v == 0 else math.nan,
    "tanh": lambda v: math.tanh(real(v)),
    "floor": lambda v: _whole(math.floor, v),
    "ceil": lambda v: _whole(math.ceil, v),
    "round": lambda v: _whole(_half_away, v),
    "pow": lambda a, b: _power(real(a) if type(b) is int and b < 0 else a, b),
    "count_ones": lambda v: (_count(v) % 2**64).bit_count(),
    "length": lambda v: len(v if type(v) is str else items(v)),
    "copy": lambda v: sequence(v, v.rank) if type(v) is Seq else v,
    "parseInt": _parse_int,
    "word32": lambda v: word(32, v.value if type(v) is WrappingWord else integer(v)),
    "word64": lambda v: word(64, v.value if type(v) is WrappingWord else integer(v)),
    "intOfWord32": lambda v: _word(v, 32).value,
    "intOfWord64": lambda v: wrap64(_word(v, 64).value),
    "rotl": lambda v, n: _rotate(v, _count(n)),
    "rotr": lambda v, n: _rotate(v, -_count(n)),
    "word_and": lambda a, b: _bitwise("word_and", operator.and_, _word(a), b),
    "word_or": lambda a, b: _bitwise("word_or", operator.or_, _word(a), b),
    "word_not": lambda v: word(_word(v).bits, ~v.value),
    "word32Shr": lambda v, n: _shift(operator.rshift, _word(v, 32), n),
    "word64Shl": lambda v, n: _shift(operator.lshift, _word(v, 64), n),
    "word64Shr": lambda v, n: _shift(operator.rshift, _word(v, 64), n),
    "word64And": lambda a, b: _bitwise("word64And", operator.and_, _word(a, 64), b),
}

ORDERINGS: dict[str, Binary] = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}

OPERATIONS: dict[str, Callable[..., Any]] = {
    **BUILTINS,
    **{name: partial(_ordering, name, compare) for name, compare in ORDERINGS.items()},
    "+": _add,
    "-": partial(_arithmetic, "-", operator.sub, operator.sub),
    "*": _multiply,
    "/": partial(_arithmetic, "/", OPS["div"].meaning, operator.truediv),
    "//": partial(_arithmetic, "//", operator.floordiv, _floor_divide),
    "%": partial(_arithmetic, "%", OPS["rem"].meaning, None),
    "**": _power,
    "&": partial(_bitwise, "&", operator.and_),
    "|": partial(_bitwise, "|", operator.or_),
    "^": partial(_bitwise, "^", operator.xor),
    "shl": partial(_shift, operator.lshift),
    "shr": partial(_shift, operator.rshift),
    "==": equal,
    "!=": lambda a, b: not equal(a, b),
    "approximately": _approximately,
    "not": operator.not_,
    "contains": _contains,
    "item": _item,
    "slice": _slice,
    "join": _join,
    "list": lambda *values: sequence(values, 2),
    "copies": lambda times, value: _multiply(sequence([value], 2), times),
    "text": text,
    "format": formatted,
}


def converted(value: Any, element: str | None) -> Any:
    """A number, as a variable or a parameter of a declared type holds it."""
    if type(value) is int and element == "float":
        return real(value)
    if type(value) is int and element and element.startswith("word"):
        return word(int(element[4:]), value)
    return value
