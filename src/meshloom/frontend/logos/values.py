"""LOGOS values at run time, and how Show prints them.

An Int is a Python int, a Float a float, a Bool a bool, a Text a str and `nothing` None.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from meshloom.ir.limits import digits

MAX_ITEMS = 2**25  # of one sequence or text
MAX_RANK = 32


class UnplacedError(Exception):
    """A run-time error, before it has been given its place."""


class Seq(list[Any]):
    """Sequences are values. One that two holders may see is `shared`, and a writer copies it first.

    `rank` bounds how deeply sequences nest inside it.
    """

    shared = False
    rank = 1

    def hold(self, item: Any) -> Any:
        """`item`, which is about to be put in this sequence."""
        if type(item) is Seq:
            self.rank = max(self.rank, item.rank + 1)
            if self.rank > MAX_RANK:
                raise UnplacedError(f"sequences are nested deeper than the limit of {MAX_RANK}")
        return item


def sequence(items: Iterable[Any], rank: int) -> Seq:
    """A new sequence of items that others still hold."""
    made = Seq(items)
    if rank > 1:
        for item in made:
            if type(item) is Seq:
                made.hold(item).shared = True
    return made


def check_length(length: int) -> None:
    if length > MAX_ITEMS:
        raise UnplacedError(f"a sequence or a text passes the limit of {MAX_ITEMS:,} items")


@dataclass(frozen=True, slots=True)
class WrappingWord:
    bits: int
    value: int

    def __bool__(self) -> bool:
        return True


def word(bits: int, value: int) -> WrappingWord:
    return WrappingWord(bits, value % 2**bits)


def type_name(value: Any) -> str:
    names = {int: "an Int", float: "a Float", bool: "a Bool", str: "a Text", Seq: "a Seq", type(None): "nothing"}
    return f"a Word{value.bits}" if type(value) is WrappingWord else names[type(value)]


def _shown_sequence(items: Seq, rows: dict[int, str]) -> str:
    """`rows` keeps the text of each row, since shared rows can spell out a great deal from little."""
    if id(items) not in rows:
        texts = [_shown_sequence(item, rows) if type(item) is Seq else shown(item) for item in items]
        check_length(sum(map(len, texts)))
        rows[id(items)] = f"[{', '.join(texts)}]"
    return rows[id(items)]


def shown(value: Any) -> str:
    if type(value) is Seq:
        return _shown_sequence(value, {})
    if type(value) is int:
        return str(value) if value.bit_length() < 1000 else digits(value)
    if type(value) is float:
        if not math.isfinite(value):
            return "NaN" if math.isnan(value) else repr(value)
        return f"{Decimal(repr(value)):f}".removesuffix(".0")
    if type(value) is WrappingWord:
        return str(value.value)
    return value if type(value) is str else {True: "true", False: "false", None: "nothing"}[value]


def formatted(value: Any, form: str) -> str:
    """A field of a text: an optional alignment, width and number of decimals, or `$`."""
    is_number = type(value) is int or (type(value) is float and math.isfinite(value))
    if form == "$":
        return "$" + formatted(value, ".2")
    padding, _, decimals = form.partition(".")
    text = f"{Decimal(value):.{int(decimals)}f}" if decimals and is_number else shown(value)
    width = int(padding.lstrip("<>^") or 0)
    return format(text, f"{padding[0] if padding[:1] in ('<', '^') else '>'}{width or ''}")
