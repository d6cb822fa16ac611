"""Names for the variables and arrays that a transformation adds."""

from itertools import count

from meshloom.ir import walk
from meshloom.ir.function import Function


class FreshNames:
    def __init__(self, function: Function) -> None:
        self._taken = walk.names(function)

    def fresh(self, hint: str) -> str:
        name = next(name for number in count(1) if (name := f"{hint}_{number}") not in self._taken)
        self._taken.add(name)
        return name
