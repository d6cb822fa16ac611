"""A passage (a run of top-level statements) and its cells for some lanes and instances, cut over compute units."""

from collections.abc import Container, Hashable
from dataclasses import dataclass, field
from functools import partial

from meshloom.analysis import variables
from meshloom.errors import BadInput, Refused
from meshloom.mapping.lowering.dependence import Hindrance, NestAccess, accesses, carry_hindrance
from meshloom.mapping.lowering.forwarding import Forwarded
from meshloom.mapping.lowering.linear import on_indexes
from meshloom.mapping.lowering.lower import Env
from meshloom.mapping.lowering.nest import Assertion, Item, Nest, NestValue, loops
from meshloom.mapping.lowering.reductions import Spread
from meshloom.mapping.rdu.cells import lower_bounds, relays
from meshloom.mapping.rdu.cells.datapath import walk_steps
from meshloom.mapping.rdu.cells.partition import EVERYWHERE, Partition, copied, give_carries_cells
from meshloom.mapping.rdu.cells.problem import CellsProblem
from meshloom.mapping.rdu.cells.tight_partition import Grouping, TightPartition, best_grouping
from meshloom.mapping.rdu.cells.windows import shared_nets


@dataclass(frozen=True)
class Passage:
    """Top-level statements `start` to `stop`, and the variables as they find them."""

    start: int
    stop: int
    env: Env
    _nests: dict[object, Nest] = field(default_factory=dict, compare=False)
    _cells: dict[object, "PassageCells"] = field(default_factory=dict, compare=False)
    _groupings: dict[object, list[Grouping]] = field(default_factory=dict, compare=False)

    def lowered(
        self,
        problem: CellsProblem,
        lanes: dict[int, int],
        instances: dict[int, int],
        forwarded: Forwarded = frozenset(),
    ) -> tuple[Nest, Env]:
        spread = Spread(problem.width, problem.options.ordered_floats, lanes, instances)
        return problem.lowering.passage(
            self.start, self.stop, self.env, None if problem.options.as_written else spread, forwarded
        )

    def cells(
        self,
        problem: CellsProblem,
        lanes: dict[int, int],
        instances: dict[int, int],
        forwarded: Forwarded,
        relayed: relays.Relays,
        tight: bool,
        slides: bool,
    ) -> "PassageCells":
        """Plans that differ only in their tiles or their storage share these. With `slides`, they count on windows
        that slide."""
        if (spread := (tuple(lanes.items()), tuple(instances.items()), forwarded, tight)) not in self._nests:
            self._nests[spread] = self.lowered(problem, lanes, instances, forwarded)[0]
            give_carries_cells(self._nests[spread].body, sparing=tight and not lanes)
        if (key := (spread, tuple(relayed.items()), slides)) not in self._cells:
            groupings = self._groupings.setdefault(spread, []) if tight else None
            self._cells[key] = PassageCells(problem, self._nests[spread], lanes, instances, relayed, groupings, slides)
        return self._cells[key]

    def signature(self, problem: CellsProblem, nest: Nest) -> Hashable:
        """What its best schedule depends on, among the forms of one function."""
        body = problem.function.body
        own = body[self.start : self.stop]
        stored = variables.stored(own)
        arrays = frozenset(problem.arrays[name] for name in variables.accessed(own))
        kept = frozenset(stored & variables.loaded(body[self.stop :]))
        constants = frozenset((name, value.constant) for name, value in self.env.items() if value.op == "const")
        return own, arrays, kept, constants, len(nest.outputs), problem.width


class PassageCells:
    """`partition` is an instance's cells, and `join` those that merge the instances' results, if there are any. Their
    accesses are `found` and `joined`. The loops `tops` are those that instances share."""

    def __init__(
        self,
        problem: CellsProblem,
        nest: Nest,
        lanes: dict[int, int],
        tops: Container[int],
        relayed: relays.Relays,
        groupings: list[Grouping] | None,
        slides: bool,
    ) -> None:
        """With `groupings` the partition is tight. The first that is found for a nest is kept there."""
        self._problem, self.nest, self._lanes, self._relayed = problem, nest, lanes, relayed
        self._groupings, self._slides = groupings, slides
        self.outputs = {
            name: copied(value, None) if value.op in EVERYWHERE or value.op == "instance" else value
            for name, value in self.nest.outputs.items()
        }
        self.tops = [loop for loop in nest.tops if loop.number in tops]
        self.join: Partition | None = None
        self.partition = self._spread() if self.tops else self._partitioned(self.nest.body, list(self.outputs.values()))
        self.found = list(accesses(walk_steps(self.partition), problem.forms))
        self.joined: list[NestAccess] = list(accesses(walk_steps(self.join), problem.forms)) if self.join else []
        self.needed = lower_bounds.needed_items(problem, self.nest)
        self._check_indexes()

    def _partitioned(self, body: list[Item], outputs: list[NestValue]) -> Partition:
        problem = self._problem
        given = body, outputs, problem.forms, self._lanes, problem.target, problem.accumulates
        relayed = relays.relayed(Partition(*given), self._relayed) if self._relayed else {}
        if self._groupings is None or not loops(body):
            partition = Partition(*given, relayed)
            if self._slides and not relayed:
                partition.nets = shared_nets(list(accesses(partition.scopes, problem.forms)), self._lanes)
            return partition.cut()
        counts = {loop: problem.trip_counts.of(loop.number) for loop in loops(body)}
        trips = {loop: each.total(self._lanes.get(loop.number, 1)) - each.entries for loop, each in counts.items()}
        if not self._groupings:
            self._groupings.append(best_grouping(partial(TightPartition, trips, *given)))
        ((groups, clones),) = self._groupings
        return TightPartition(trips, *given, {**relayed, **clones}).cut_round(groups)

    def _spread(self) -> Partition:
        """What follows the last loop goes to the join, with the outputs."""
        if endless := [loop for loop in self.tops if not loop.bounds]:
            raise kept_in_order(Hindrance.of_condition(endless[0]))
        if self._problem.options.as_written and (carried := next(filter(None, map(carry_hindrance, self.tops)), None)):
            raise kept_in_order(carried)
        end = self.nest.body.index(self.tops[-1]) + 1
        body, rest = self.nest.body[:end], self.nest.body[end:]
        if stray := [item for item in body if not isinstance(item, Assertion) and item not in self.tops]:
            raise kept_in_order(Hindrance("the order of the statement", stray[0].span))
        results = []
        if rest or self.outputs:
            self.join = self._partitioned(rest, list(self.outputs.values()))
            results = [value.args[0] for value in self.join.order.uses if value.op == "instance"]
        partition = self._partitioned(body, results)
        if early := [value for value in partition.order.uses if value.op == "instance"]:
            raise kept_in_order(Hindrance("the use of a whole loop's result", early[0].span))
        return partition

    def _check_indexes(self) -> None:
        """An access that is sure to happen, and sure to leave its array, need not wait for a run to say so."""
        forms = self._problem.forms
        for access in self.found + self.joined:
            if isinstance(access.item, NestValue) and access.item.fill is not None:
                continue
            for form, size in zip(access.index, self._problem.arrays[access.array].shape, strict=True):
                low, high = forms.interval(form)
                if access.item in self.needed and on_indexes(form) and (low < 0 or high >= size):
                    raise BadInput(f"an index is out of range for {access.array}", access.item.span)


def kept_in_order(hindrance: Hindrance) -> Refused:
    return Refused(f"{hindrance} keeps the iterations in order, so the loop cannot be cut that way")
