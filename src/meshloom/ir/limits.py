"""How much a reference run may do. A step is one iteration of a loop, or one call."""

from decimal import Decimal

from meshloom.errors import BadInput, Span

MAX_STEPS = 200_000_000
MAX_OPEN_ITERATIONS = 5_000_000  # for one simulated run of a loop whose trip count is not known on entry
MAX_INTEGER_BITS = 2**18
MAX_ELEMENTS = 2**26  # of the arrays that a function makes in a run
MAX_MAPPED_ELEMENTS = 2**36  # of one array in a design

TOO_LARGE = f"an integer here grows past the limit of {MAX_INTEGER_BITS:,} bits"
WRONG_WAY = "this loop never ends: its counter moves away from its bound"
NOT_ENDED = f"this loop has not ended after {MAX_OPEN_ITERATIONS:,} iterations, the limit for one loop"


class OutOfSteps(BadInput):
    """A run used up its step budget. A shorter run may still succeed. It takes `at_least` so many steps."""

    at_least = 0


def out_of_steps(budget: int, span: Span, at_least: int = 0) -> OutOfSteps:
    error = OutOfSteps(f"this loop takes the run past the limit of {budget:,} steps", span)
    error.at_least = at_least
    return error


def digits(value: int) -> str:
    """An integer in decimal. `str` refuses one of over 4,300 digits."""
    return f"{Decimal(value):f}"
