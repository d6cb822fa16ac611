"""Counting whole parts. The simulator and the checker keep their own arithmetic."""

from typing import Any, overload


@overload
def ceil_div(a: int, b: int) -> int: ...
@overload
def ceil_div(a: Any, b: Any) -> Any: ...
def ceil_div(a: Any, b: Any) -> Any:
    """Exact at any size, which `ceil(a / b)` is not; element by element on arrays."""
    return -(-a // b)
