"""What a model uses that the reader lacks, as one error."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from meshloom.errors import BadInput


class Gap(NamedTuple):
    """A node that cannot be read. It is `light` if leaving it out drops no product."""

    node: str
    operator: str
    message: str
    light: bool


class ModelUnsupported(BadInput):
    """`skips` are the operators that would have to be left out, or none if that would drop the model's work."""

    def __init__(self, gaps: Sequence[Gap], uses: Counter[str]) -> None:
        kinds: dict[tuple[str, str], list[Gap]] = {}
        for gap in gaps:
            kinds.setdefault((gap.operator, gap.message), []).append(gap)
        parts = [
            f"node '{first.node}'{f' and {len(rest)} more' if rest else ''} ({first.operator}): {first.message}"
            for first, *rest in kinds.values()
        ]
        super().__init__("; ".join(parts))
        operators = Counter(gap.operator for gap in gaps)
        self.details |= {"node": gaps[0].node, "operator": gaps[0].operator, "operators": list(operators)}
        harmless = all(gap.light for gap in gaps) and all(uses[name] <= count for name, count in operators.items())
        self.skips = list(operators) if harmless else []

    def advise(self) -> None:
        """For when the model has been read with the `skips`."""
        options = " ".join(f"--skip {operator}" for operator in self.skips)
        self.message += f"; {options} leaves {'it' if len(self.skips) == 1 else 'them'} out"
