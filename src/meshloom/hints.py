"""Hints that steer the mapping of one loop or one array. When Python runs the kernel they do nothing."""

from typing import Literal, TypeVar

T = TypeVar("T")


def par(iterable: T, instances: int | None = None, *, lanes: int | None = None) -> T:
    """`for i in par(range(n), 8)` shares the loop among 8 instances, and `lanes` is how many iterations each takes
    at once. What is given is obeyed or refused."""
    return iterable


def place(array: T, memory: Literal["sram", "dram"]) -> T:
    """With "sram", memory units on the chip serve all the loads and stores of the array. With "dram", none do."""
    return array
