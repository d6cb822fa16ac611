"""One schedule for a run of statements, before it has units: its cells, tiles and storage."""

from dataclasses import dataclass, field
from math import prod

from meshloom.analysis import variables
from meshloom.errors import Refused, exhausted
from meshloom.ir.rounding import ceil_div
from meshloom.mapping.lowering.dependence import Hindrance, carry_hindrance
from meshloom.mapping.lowering.forwarding import Forwarded
from meshloom.mapping.rdu.cells import lower_bounds, relays, tiling
from meshloom.mapping.rdu.cells.passages import Passage, kept_in_order
from meshloom.mapping.rdu.cells.problem import CellsProblem
from meshloom.mapping.rdu.cells.storage import ArrayStorage, Rules, arrange, own_accesses

MAX_COPIES = 16
MAX_TILES = 2**22


@dataclass(frozen=True)
class Choice:
    """`lanes` are by loop number. The loops `tops` are cut into tiles of `tile` and dealt to `par` instances; with
    none, the passage runs once on one. `direct` arrays stay in DRAM, and `chained` ones may take several memory units.
    An array has up to `copies`, but just one in a recurrence through memory, unless `copied_in_recurrences`.
    `ways` pins how many instances share each level. A `tight` partition spends units to make recurrences short."""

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
    apart: frozenset[str] = frozenset()
    """The arrays of which each line of a window has its own buffers."""
    pools: int = 0
    """The memory units of an instance that its small, seldom used buffers share."""
    tight: bool = False
    forwarded: Forwarded = frozenset()


class Plan:
    def __init__(self, problem: CellsProblem, passage: Passage, choice: Choice) -> None:
        self.problem, self.passage, self.choice = problem, passage, choice
        self.cells = cells = passage.cells(
            problem,
            choice.lanes,
            dict.fromkeys(choice.tops, choice.par),
            choice.forwarded,
            choice.relayed,
            choice.tight,
            bool(choice.pools),
        )
        self.tops, self.partition, self.found, self.joined = cells.tops, cells.partition, cells.found, cells.joined
        self.levels = self._levels()
        splits = self._splits()
        self.ways = splits[0] if splits else [1] * len(self.levels)
        later = variables.loaded(problem.function.body[passage.stop :])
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
            problem.halo_slots,
            problem.function.is_fused,
            [ceil_div(level.chunks, ways) for level, ways in zip(self.levels, self.ways, strict=True)],
            {name: tensor.tier for name, tensor in problem.tensors.items()},
            choice.apart,
            choice.pools,
            self.partition,
        )
        self.storages, hindrance = arrange(self.found, problem.arrays, self.rules)
        self.hindrance = next(filter(None, [*map(carry_hindrance, self.tops), hindrance]), None)
        self._check_order(hindrance)
        self._check_places()
        self._check_tiles(splits)

    @property
    def is_buffered(self) -> bool:
        return all(each.box for each in self.storages)

    @property
    def most_copies(self) -> int:
        return max((len(each.copies) for each in self.storages), default=1)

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
            raise kept_in_order(self.hindrance)
        if hindrance and len(self.tops) > 1:
            raise kept_in_order(hindrance)
        for access in self.joined:
            if any(other.array == access.array and (other.writes or access.writes) for other in self.found):
                raise kept_in_order(Hindrance(f"the use of {access.array}", access.item.span))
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
                size = int(tiling.words(box) * array.precision.bytes) * (1 + tiling.moves(box))
                raise exhausted(f"the tile of {array.name}", "PMU bytes", size, self.problem.target.pmu.bytes)

    def _splits(self) -> list[list[int]]:
        """The best first. Instances that were asked for go to the outer loop, and others wherever they share the tiles
        most evenly."""
        found = tiling.pinned_splits(self.levels, self.choice.par, self.choice.ways) if self.levels else [[]]
        return found if self.problem.options.par else sorted(found, key=lambda ways: tiling.rounds(self.levels, ways))

    def _check_tiles(self, splits: list[list[int]]) -> None:
        if (tiles := prod(level.chunks for level in self.levels)) > MAX_TILES:
            raise exhausted(f"the loop at {self.tops[0].span}", "tiles", tiles, MAX_TILES)
        if not splits:
            raise Refused(
                f"{self.choice.par} instances cannot share the {tiles} tiles of the loop at {self.tops[0].span}"
            )

    def compulsory(self, writes: bool) -> dict[str, int]:
        """Elements of each array that any design must read, or write."""
        problem = self.problem
        stale = variables.stored(problem.function.body[: self.passage.start])
        stale |= {each.array.name for each in self.storages if each.stores and (each.coherent or each.box is None)}
        found: dict[str, int] = {}
        for access in self.found:
            array = problem.arrays[access.array]
            counts = problem.seen(array.name) if writes else array.role == "parameter" and array.name not in stale
            if counts and access.writes == writes and access.item in self.cells.needed:
                found[array.name] = max(lower_bounds.moved_elements(problem, access), found.get(array.name, 0))
        return {name: count for name, count in found.items() if count}
