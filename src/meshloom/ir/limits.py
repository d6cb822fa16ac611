"""How much a reference run may do. A step is one turn of a loop, or one call."""

from decimal import Decimal

from meshloom.errors import BadInput, Span

MAX_STEPS = 200_000_000
MAX_OPEN_TURNS = 5_000_000  # for one run of a loop whose trip count is not known on entry
MAX_INTEGER_BITS = 2**18
MAX_ELEMENTS = 2**26  # of the arrays that a function makes

# An open loop's state is compared at this turn and at twice it, which finds every cycle of up to 8 turns.
STUCK_TURN = 840
WRONG_WAY = "this loop never ends: its counter moves away from its bound"


class OutOfSteps(BadInput):
    """A run used up its step budget. A shorter run may still succeed."""


def out_of_steps(budget: int, span: Span) -> OutOfSteps:
    return OutOfSteps(f"this loop takes the run past the limit of {budget:,} steps", span)


def too_large(span: Span) -> BadInput:
    return BadInput(f"an integer here grows past the limit of {MAX_INTEGER_BITS:,} bits", span)


class Watch:
    """Looks at an open loop now and then, to stop one that will not end."""

    def __init__(self, span: Span, most_turns: int = MAX_OPEN_TURNS) -> None:
        self.span = span
        self.most_turns = most_turns
        self.earlier: object = None

    def look(self, turns: int, state: object) -> int:
        """`state` is all that decides whether the loop goes on, or None. Returns the turn at which to look again."""
        if turns == STUCK_TURN:
            self.earlier = state
            return 2 * STUCK_TURN
        if turns == 2 * STUCK_TURN:
            if state is not None and state == self.earlier:
                raise BadInput("this loop never ends: nothing that it tests makes progress", self.span)
            return self.most_turns + 1
        raise BadInput(f"this loop has not ended after {self.most_turns:,} turns, the limit for one loop", self.span)


def digits(value: int) -> str:
    """An integer in decimal. `str` refuses one of over 4,300 digits."""
    return f"{Decimal(value):f}"
