"""One schedule for a run of statements, before it has units: its nest, tiles, storage and cuts."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from math import prod

from meshloom.analysis import variables
from meshloom.errors import BadInput, Refused, exhausted
from meshloom.mapping.lowering.dependence import Hindrance, NestAccess, accesses, carry_hindrance
from meshloom.mapping.lowering.linear import on_indexes
from meshloom.mapping.lowering.lower import Env
from meshloom.mapping.lowering.nest import Assertion, Item, Nest, NestLoop, Value
from meshloom.mapping.lowering.reductions import Spread
from meshloom.mapping.rdu.cells import lower_bounds, relays, tiling
from meshloom.mapping.rdu.cells.datapath import walk_steps
from meshloom.mapping.rdu.cells.partition import EVERYWHERE, Partition, copied, give_carries_homes
from meshloom.mapping.rdu.cells.problem import CellsProblem
from meshloom.mapping.rdu.cells.storage import ArrayStorage, Rules, arrange

MAX_COPIES = 16
MAX_TILES = 2**22


@dataclass(frozen=True)
class Part:
    """Top-level statements `start` to `stop`, and the variables as they find them."""

    start: int
    stop: int
    env: Env
    _nests: dict[object, Nest] = field(default_factory=dict, compare=False)

    def lowered(self, problem: CellsProblem, lanes: dict[int, int], instances: dict[int, int]) -> tuple[Nest, Env]:
        spread = Spread(problem.width, problem.options.ordered_floats, lanes, instances)
        return problem.lowering.part(self.start, self.stop, self.env, None if problem.options.as_written else spread)

    def nest(self, problem: CellsProblem, lanes: dict[int, int], instances: dict[int, int]) -> Nest:
        """With a cell for each carry. Plans that differ only in their storage share it."""
        if (key := (tuple(lanes.items()), tuple(instances.items()))) not in self._nests:
            self._nests[key] = self.lowered(problem, lanes, instances)[0]
            give_carries_homes(self._nests[key].body)
        return self._nests[key]

    def signature(self, problem: CellsProblem, nest: Nest) -> Hashable:
        """What its best schedule depends on, among the forms of one function."""
        body = problem.function.body
        own = body[self.start : self.stop]
        stored = variables.stored(own)
        arrays = frozenset(problem.arrays[name] for name in stored | variables.loaded(own))
        kept = frozenset(stored & variables.loaded(body[self.stop :]))
        constants = frozenset((name, value.constant) for name, value in self.env.items() if value.op == "const")
        return own, arrays, kept, constants, len(nest.outputs), problem.width


@dataclass(frozen=True)
class Choice:
    """`lanes` are by loop number. The loops `tops` are cut into tiles of `tile` and dealt to `par` instances; with
    none, the part runs once on one. `direct` arrays stay in DRAM, and `chained` ones may take several memory units.
    An array has up to `copies`, but just one in a recurrence through memory, unless `copied_in_recurrences`.
    `ways` pins how many instances share each level."""

    lanes: dict[int, int]
    tops: tuple[int, ...] = ()
    tile: tuple[int, ...] = ()
    par: int = 1
    copies: int = MAX_COPIES
    direct: frozenset[str] = frozenset()
    chained: frozenset[str] = frozenset()
    relayed: relays.Relays = field(default_factory=dict)
    copied_in_recurrences: bool = False
    ways: tuple[int, ...] = ()


class Plan:
    """`cut` is an instance's cells, and `join` those that merge the instances' results, if there are any."""

    def __init__(self, problem: CellsProblem, part: Part, choice: Choice) -> None:
        self.problem, self.part, self.choice = problem, part, choice
        self.nest = part.nest(problem, choice.lanes, dict.fromkeys(choice.tops, choice.par))
        self.outputs = {
            name: copied(value, None) if value.op in EVERYWHERE or value.op == "instance" else value
            for name, value in self.nest.outputs.items()
        }
        self.tops = [item for item in self.nest.body if isinstance(item, NestLoop) and item.number in choice.tops]
        self.join: Partition | None = None
        self.cut = self._spread() if self.tops else self._cut(self.nest.body, list(self.outputs.values()))
        self.found = list(accesses(walk_steps(self.cut), problem.forms))
        self.joined: list[NestAccess] = list(accesses(walk_steps(self.join), problem.forms)) if self.join else []
        self._needed = lower_bounds.needed_items(problem, self.nest)
        self._check_indexes()
        self.levels = self._levels()
        later = variables.loaded(problem.function.body[part.stop :])
        dead = [name for name in problem.arrays if name not in later and not problem.seen(name)]
        self.rules = Rules(
            problem.target,
            problem.forms,
            self.levels,
            choice.copies,
            choice.direct,
            dead,
            choice.chained,
            choice.copied_in_recurrences,
        )
        self.storages, hindrance = arrange(self.found, problem.arrays, self.rules)
        self.hindrance = next(filter(None, [*map(carry_hindrance, self.tops), hindrance]), None)
        self._check_order(hindrance)
        self._check_places()
        self.ways = self._ways()

    @property
    def is_buffered(self) -> bool:
        return all(each.box for each in self.storages)

    def _cut(self, body: list[Item], outputs: list[Value]) -> Partition:
        problem = self.problem
        given = body, outputs, problem.forms, self.choice.lanes, problem.target, problem.accumulates
        plain = Partition(*given)
        return (Partition(*given, relays.relayed(plain, self.choice.relayed)) if self.choice.relayed else plain).cut()

    def _spread(self) -> Partition:
        """What follows the last loop goes to the join, with the outputs."""
        if endless := [loop for loop in self.tops if not loop.bounds]:
            raise self._serial(Hindrance("the condition of the loop", endless[0].span))
        if self.problem.options.as_written and (carried := next(filter(None, map(carry_hindrance, self.tops)), None)):
            raise self._serial(carried)
        end = self.nest.body.index(self.tops[-1]) + 1
        body, rest = self.nest.body[:end], self.nest.body[end:]
        if stray := [item for item in body if not isinstance(item, Assertion) and item not in self.tops]:
            raise self._serial(Hindrance("the order of the statement", stray[0].span))
        results = []
        if rest or self.outputs:
            self.join = self._cut(rest, list(self.outputs.values()))
            results = [value.args[0] for value in self.join.order.uses if value.op == "instance"]
        cut = self._cut(body, results)
        if early := [value for value in cut.order.uses if value.op == "instance"]:
            raise self._serial(Hindrance("the use of a whole loop's result", early[0].span))
        return cut

    def _serial(self, hindrance: Hindrance) -> Refused:
        return Refused(f"{hindrance} keeps the iterations in order, so the loop cannot be cut that way")

    def _check_indexes(self) -> None:
        """An access that is sure to happen, and sure to leave its array, need not wait for a run to say so."""
        forms = self.problem.forms
        for access in self.found + self.joined:
            for form, size in zip(access.index, self.problem.arrays[access.array].shape, strict=True):
                low, high = forms.interval(form)
                if access.item in self._needed and on_indexes(form) and (low < 0 or high >= size):
                    raise BadInput(f"an index is out of range for {access.array}", access.item.span)

    def _levels(self) -> list[tiling.Level]:
        """None for a loop without arrays, whose chunks the counters deal out at run time."""
        if not self.tops or (not self.found and len(self.tops) == len(self.choice.tile) == 1):
            return []
        whole = tiling.chain(self.tops, self.problem.forms)
        if len(whole) < len(self.choice.tile):
            wanted = "two outer loops, one right inside the other," if whole else "an outer loop"
            raise Refused(f"tiles need {wanted} with bounds that are known before the run, at {self.tops[0].span}")
        sizes = zip(whole, self.choice.tile, strict=False)
        return [level._replace(size=min(size, len(level.values))) for level, size in sizes]

    def _check_order(self, hindrance: Hindrance | None) -> None:
        if self.hindrance and (self.choice.par > 1 or len(self.levels) > 1):
            raise self._serial(self.hindrance)
        if hindrance and len(self.tops) > 1:
            raise self._serial(hindrance)
        for access in self.joined:
            if any(other.array == access.array and (other.writes or access.writes) for other in self.found):
                raise self._serial(Hindrance(f"the use of {access.array}", access.item.span))
        for storage in self.storages if self.problem.tile else ():
            self._check_fits(storage)

    def _check_places(self) -> None:
        in_dram = [each.array.name for each in self.storages if each.box is None] + [each.array for each in self.joined]
        for name in (name for name in in_dram if self.problem.arrays[name].place == "sram"):
            raise Refused(f"{name} cannot be kept on the chip: there are too few memory units, or ports on them")

    def _check_fits(self, storage: ArrayStorage) -> None:
        """A tile that was asked for is not quietly left in DRAM."""
        array = storage.array
        for access in own_accesses(storage) if storage.box is None and array.name not in self.choice.direct else ():
            box = tiling.footprint(access, array.shape, self.levels, self.problem.forms)
            smallest = tiling.footprint(
                access, array.shape, [each._replace(size=1) for each in self.levels], self.problem.forms
            )
            if self.rules.holds(array, smallest) and not self.rules.holds(array, box):
                size = int(tiling.words(box) * array.precision.bytes) * (1 + any(map(any, tiling.motions(box))))
                raise exhausted(f"the tile of {array.name}", "PMU bytes", size, self.problem.target.pmu.kib * 1024)

    def _ways(self) -> list[int]:
        """Instances that were asked for go to the outer loop, and others wherever they share the tiles most evenly."""
        if (tiles := prod(level.chunks for level in self.levels)) > MAX_TILES:
            raise exhausted(f"the loop at {self.tops[0].span}", "tiles", tiles, MAX_TILES)
        found = tiling.pinned_splits(self.levels, self.choice.par, self.choice.ways) if self.levels else [[]]
        if not found:
            raise Refused(
                f"{self.choice.par} instances cannot share the {tiles} tiles of the loop at {self.tops[0].span}"
            )
        return found[0] if self.problem.options.par else min(found, key=lambda ways: tiling.rounds(self.levels, ways))

    def compulsory(self, writes: bool) -> dict[str, int]:
        """Elements of each array that any design must read, or write."""
        problem = self.problem
        stale = variables.stored(problem.function.body[: self.part.start])
        stale |= {each.array.name for each in self.storages if each.stores and (each.coherent or each.box is None)}
        found: dict[str, int] = {}
        for access in self.found:
            array = problem.arrays[access.array]
            counts = problem.seen(array.name) if writes else array.role == "parameter" and array.name not in stale
            if counts and access.writes == writes and access.item in self._needed:
                found[array.name] = max(lower_bounds.moved_elements(problem, access), found.get(array.name, 0))
        return {name: count for name, count in found.items() if count}


def own_accesses(storage: ArrayStorage) -> list[NestAccess]:
    return [*(load for loads in storage.copies for load in loads), *storage.stores]
