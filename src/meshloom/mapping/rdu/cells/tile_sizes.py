"""Chooses the sizes of a phase's tiles, for a number of instances."""

from collections import defaultdict
from dataclasses import replace
from math import ceil, lcm, prod

from meshloom.mapping.lowering.dependence import NestAccess, memory_hindrance
from meshloom.mapping.rdu.cells import tiling
from meshloom.mapping.rdu.cells.pins import Pins
from meshloom.mapping.rdu.cells.plan import Choice
from meshloom.mapping.rdu.cells.problem import CellsProblem

TILES, TILES_EACH = 64, 24
"""Tiles in all and for each instance: enough that the first load and the last store are a small share of the run."""
LEAST_TILE_WORDS = 256


class TileSizes:
    """For the accesses `found` in the loops of a `chain`."""

    def __init__(self, problem: CellsProblem, pins: Pins, found: list[NestAccess], chain: list[tiling.Level]) -> None:
        self.problem, self.pins, self.found, self.chain, self.forms = problem, pins, found, chain, problem.forms

    def widened(self, choice: Choice, par: int) -> Choice:
        """The choice for `par` instances, or for as many fewer as can share its tiles as evenly."""
        finest = self.finest(choice)
        if self.problem.tile:
            finest = [level._replace(size=size) for level, size in zip(finest, self.problem.tile, strict=False)]
        if finest and not self.pins.par:
            found = (
                (tiling.rounds(finest, ways), count)
                for count in range(1, par + 1)
                for ways in tiling.splits(finest, count)
            )
            par = min(found)[1]
        return replace(choice, par=par, tile=self.problem.tile or self._tile(choice, finest, par))

    def finest(self, choice: Choice) -> list[tiling.Level]:
        """The choice's levels with their smallest chunks, or none if it has no tiles. An outer level whose stores
        keep it in order stays whole. Bursts are wasted only to make a tile fit a memory unit, and lanes only to
        give each instance of --par a tile."""
        levels = self.chain[: len(choice.tile)] if len(self.chain) >= len(choice.tile) else []
        whole = self._in_order(levels)
        sizes = {at: self._grain(level, choice.lanes) for at, level in enumerate(levels) if level not in whole}
        narrow = {at: min(size, self._lanes_of(levels[at], choice.lanes)) for at, size in sizes.items()}

        def resized(sizes: dict[int, int]) -> list[tiling.Level]:
            return [level._replace(size=sizes.get(at, level.size)) for at, level in enumerate(levels)]

        if not self.fits(resized(sizes), []) and self.fits(resized(narrow), []):
            sizes = narrow
        while True:
            finest = resized(sizes)
            if tiling.pinned_splits(finest, self.pins.par or 1, self.pins.ways) or max(sizes.values(), default=1) == 1:
                return finest
            sizes = {at: ceil(size / 2) for at, size in sizes.items()}

    def _in_order(self, levels: list[tiling.Level]) -> list[tiling.Level]:
        return [level for level in levels[:-1] if any(memory_hindrance(loop, self.forms) for loop in level.loops)]

    def _tile(self, choice: Choice, levels: list[tiling.Level], par: int) -> tuple[int, ...]:
        """Outer levels are cut as fine as they go, and the last into as many tiles as the run needs. Each tile
        pays again for the iterations of a level that stays in order, so under one an instance takes the fewest."""
        if not levels:
            return (choice.lanes.get(choice.tops[0], 1),) * len(choice.tile)
        last, grain = levels[-1], levels[-1].size
        sizes = [(self._words(access, levels), self._words(access, [])) for access in self.found]
        moving = max((whole for tile, whole in sizes if tile < whole), default=0)
        wanted = par * max(1, min(max(TILES // par, TILES_EACH), moving // (par * LEAST_TILE_WORDS)))
        chunks = ceil((par if self._in_order(levels) else wanted) / prod(level.chunks for level in levels[:-1]))
        size = grain * ceil(len(last.values) / (chunks * grain))
        while size > grain and not self._shares_out([*levels[:-1], last._replace(size=size)], levels, par):
            size = grain * min(size // grain - 1, ceil(size / grain * 0.8))
        if len(levels) == 1 and size < (lined := grain * ceil(self._line_size(last) / grain)) <= len(last.values) / par:
            size = lined
        return (*(level.size for level in levels[:-1]), size)

    def _line_size(self, level: tiling.Level) -> int:
        """The least chunk whose halo fits a line buffer, which then loads each row once; 1 if none fits."""
        boxes, sizes = defaultdict[str, list[tiling.TileFootprint]](list), [1]
        for access in self.found:
            shape = self.problem.arrays[access.array].shape
            boxes[access.array].append(tiling.footprint(access, shape, [level._replace(size=1)], self.forms))
        for name, own in boxes.items():
            if len(set(map(tiling.motions, own))) == 1 and len(box := tiling.hull(own)) > 1 and box[0].motion[0] > 0:
                rows = box[0].motion[0]
                size = ceil((ceil(box[0].size / rows) - 1) / self.problem.halo_slots)
                words = (2 + self.problem.halo_slots) * size * rows * tiling.words(box[1:])
                if self.problem.target.pmus_for(words * self.problem.arrays[name].precision.bytes) > 1:
                    return 1
                sizes.append(size)
        return max(sizes)

    def _shares_out(self, levels: list[tiling.Level], finest: list[tiling.Level], par: int) -> bool:
        return bool(tiling.pinned_splits(levels, par, self.pins.ways)) and self.fits(levels, finest)

    def _lanes_of(self, level: tiling.Level, lanes: dict[int, int]) -> int:
        return lcm(*(lanes.get(loop.number, 1) for loop in level.loops))

    def _grain(self, level: tiling.Level, lanes: dict[int, int]) -> int:
        """The least chunk that wastes neither lanes nor bursts."""
        grain = self._lanes_of(level, lanes)
        burst = self.problem.target.dram.burst_bytes // 4
        steps = (
            abs(each.index[-1].coefficient(loop.index)) for each in self.found if each.index for loop in level.loops
        )
        if any(0 < step * abs(level.values.step) < burst for step in steps):
            grain = lcm(grain, burst)
        return min(grain, len(level.values))

    def _words(self, access: NestAccess, levels: list[tiling.Level]) -> int:
        return tiling.words(tiling.footprint(access, self.problem.arrays[access.array].shape, levels, self.forms))

    def fits(self, levels: list[tiling.Level], finest: list[tiling.Level]) -> bool:
        """Whether a memory unit holds three tiles of every array, as far as the `finest` tiles would help."""
        for access in self.found:
            size = self._words(access, levels)
            too_large = 3 * size * self.problem.arrays[access.array].precision.bytes > self.problem.target.pmu.bytes
            if too_large and (not finest or size > self._words(access, finest)):
                return False
        return True
