"""Names for the variables and arrays that a transformation adds."""

from itertools import count

from meshloom.ir import walk
from meshloom.ir.function import For, Function


class FreshNames:
    def __init__(self, function: Function) -> None:
        everything = list(walk.statements(function.body))
        self._taken = walk.reads(*(operand for each in everything for operand in walk.operands(each)))
        self._taken |= walk.writes(function.body) | {each.var for each in everything if isinstance(each, For)}
        self._taken |= {each.name for own in (function.scalars, function.arrays, function.results) for each in own}

    def fresh(self, hint: str) -> str:
        name = next(name for number in count(1) if (name := f"{hint}_{number}") not in self._taken)
        self._taken.add(name)
        return name
