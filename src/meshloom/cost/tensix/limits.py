"""What the reports of a product and of a group both say about their limits."""

from meshloom.cost.estimate import Limit
from meshloom.target.tensix import Tensix


def slow_start(cycles: float, first: str) -> tuple[Limit, str]:
    return "launch", f"The launch and the first {first}'s load take {cycles:,.0f} cycles."


def idle_cores(used: int, target: Tensix, reason: str = "") -> str:
    """A further sentence, unless all are used."""
    return f" It uses {used} of {target.cores} cores{reason and ', '}{reason}." * (used < target.cores)
