"""Counting whole parts. The simulator and the checker keep their own arithmetic."""

from math import isqrt
from typing import Any, overload


@overload
def ceil_div(a: int, b: int) -> int: ...
@overload
def ceil_div(a: Any, b: Any) -> Any: ...
def ceil_div(a: Any, b: Any) -> Any:
    """Exact at any size, which `ceil(a / b)` is not; element by element on arrays."""
    return -(-a // b)


@overload
def even_cut(length: int, most: int) -> int: ...
@overload
def even_cut(length: Any, most: Any) -> Any: ...
def even_cut(length: Any, most: Any) -> Any:
    """The least size of part that covers a length in as few parts as `most` does."""
    return ceil_div(length, ceil_div(length, most))


def divisors(number: int) -> list[int]:
    """In rising order."""
    small = [each for each in range(1, isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def tree_levels(lanes: int) -> int:
    """Of a binary tree that combines so many lanes."""
    return (int(lanes) - 1).bit_length()
