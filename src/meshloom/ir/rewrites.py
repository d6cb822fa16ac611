"""The log of transformations that a design carries."""

from meshloom.ir.function import Function
from meshloom.ir.graph import Graph
from meshloom.ir.record import Record
from meshloom.ir.workload import Workload


class Rewrite(Record, frozen=True):
    """One transformation, and the program after it. The module `verify.rewrites.<kind>` checks it.

    `notes` tell a reader what was done. `witness` helps the checker to find its proof, and is not trusted.
    """

    kind: str
    result: Workload
    notes: tuple[str, ...] = ()
    witness: dict[str, tuple[int | str, ...]] = {}

    @property
    def function(self) -> Function:
        assert isinstance(self.result, Function)
        return self.result

    @property
    def graph(self) -> Graph:
        assert isinstance(self.result, Graph)
        return self.result
