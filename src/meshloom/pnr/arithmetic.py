"""Small sums that the kernels share. A random number is a 32-bit state."""

RANDOM_RANGE = 1 << 32


def advance(random: int) -> int:
    return (random * 1664525 + 1013904223) & (RANDOM_RANGE - 1)


def below(random: int, limit: int) -> int:
    return (random * int(limit)) >> 32


def larger(a: float, b: float) -> float:
    """One instruction, where `max` also tests for NaN."""
    return a if a > b else b


def smaller(a: float, b: float) -> float:
    return a if a < b else b
