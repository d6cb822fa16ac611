"""The choices that the model made for a graph, so that the same graph at another size need not try them all."""

from collections.abc import Hashable

from meshloom.ir.graph import Graph
from meshloom.ir.workload import Workload


class Precedent:
    """A choice has a name, such as "join", and is about a group, whose sizes do not count. One that each of the
    `earlier` graphs turned down every time is turned down again, untried."""

    def __init__(self, *earlier: "Precedent") -> None:
        self._taken: dict[Hashable, bool] = {}
        refused = [{key for key, taken in each._taken.items() if not taken} for each in earlier]
        self._refused: set[Hashable] = set.intersection(*refused) if refused else set()

    def rules_out(self, choice: Hashable, group: Workload) -> bool:
        return bool(self._refused) and (choice, _without_sizes(group)) in self._refused

    def record(self, choice: Hashable, group: Workload, taken: bool) -> None:
        key = choice, _without_sizes(group)
        self._taken[key] = taken or self._taken.get(key, False)


def _without_sizes(group: Workload) -> Hashable:
    operations = group.operations if isinstance(group, Graph) else ()
    return tuple((each.iterators, each.body, each.combiner) for each in operations)
