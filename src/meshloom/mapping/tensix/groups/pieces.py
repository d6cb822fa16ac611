"""The ways to bring a block of a product's operand in several pieces, each in a buffer of its own."""

from collections.abc import Iterator
from math import gcd, prod

from meshloom.design.tensix_groups import (
    Grain,
)
from meshloom.mapping.tensix.groups.dimensions import planned_transfer
from meshloom.mapping.tensix.groups.plan import Blocks
from meshloom.mapping.tensix.groups.registers import RegisterAllocator
from meshloom.mapping.tensix.groups.sharing import CoreSharing
from meshloom.mapping.tensix.groups.terms import TileTerm
from meshloom.target.tensix import TILE

MOST_PIECES, PIECE_TILES = 9, 12
"""A piece of fewer tiles waits long for its barrier, and one of under half as many is not tried."""
HALVED_TILES = 8
"""The fewest tiles that are worth two multicasts."""

Pieces = tuple[tuple[TileTerm, int], ...]
"""Operands of products, each with the number of buffers that its block comes in."""


class OperandCutter:
    """`weights` are those that a courier may preload."""

    def __init__(self, registers: RegisterAllocator, weights: frozenset[str]) -> None:
        self.registers, self.terms, self.dimensions = registers, registers.terms, registers.dimensions
        self._tiled, self._windows = dict(self._stored_operands("tiles")), dict(self._stored_operands("runs"))
        self._weights = {term for term in self._tiled if term.layout and term.layout.tensor in weights}
        runs = {along: self._run(along) for along, _ in self._windows.values() if self.dimensions.variables[along][1:]}
        self.runs = {along: run // TILE for along, run in runs.items() if not run % TILE}
        """For each sum that goes along a window's runs, their tiles."""

    def _run(self, dimension: int) -> int:
        return self.terms.variables.sizes[self.dimensions.variables[dimension][-1]]

    def choices(self, sharing: CoreSharing, blocks: Blocks) -> list[Pieces]:
        """The first cuts nothing."""
        return [(*runs, *halves) for runs in self._of_runs(blocks) for halves in self._halves(sharing, blocks)]

    def _of_runs(self, blocks: Blocks) -> list[Pieces]:
        """A long block of runs, in as many pieces as stay worth a barrier each."""
        for term, (along, own) in self._windows.items():
            most = prod(blocks[each] for each in own) / PIECE_TILES
            run = self._run(along)
            widths = {n: blocks[along] // n * TILE for n in range(2, MOST_PIECES + 1) if not blocks[along] % n}
            if counts := [n for n, width in widths.items() if gcd(width, run) in (width, run) and n <= 2 * most]:
                return [(), ((term, max((n for n in counts if n <= most), default=counts[0])),)]
        return [()]

    def _halves(self, sharing: CoreSharing, blocks: Blocks) -> list[Pieces]:
        """Where all multicasts go along one line, both engines can share the largest. They do where a team is one
        line, or the weights are one block that may be preloaded."""
        lines = {n for n, cores in zip((sharing.down, sharing.across), sharing.grid.split, strict=True) if cores > 1}
        operands = self._tiled.items()
        if len(lines) > 1:
            whole = (
                all(blocks[n] * sharing.splits[n] >= self.dimensions.extent(n) for n in own)
                for term, (_, own) in operands
                if term in self._weights
            )
            operands = {term: at for term, at in operands if term not in self._weights}.items()
            lines = lines if self._weights and all(whole) else set()
        sizes = {term: prod(blocks[n] for n in own) for term, (k, own) in operands if lines - own and not blocks[k] % 2}
        largest = sorted(sizes, key=sizes.__getitem__)[-1:]
        return [(), *(((term, 2),) for term in largest if sizes[term] >= HALVED_TILES)]

    def _stored_operands(self, grain: Grain) -> Iterator[tuple[TileTerm, tuple[int, frozenset[int]]]]:
        """Those that one product reads so, with no padding along its sum; that dimension; and all of their own."""
        dimensions = self.dimensions
        for fold in self.terms.folds:
            for term in dimensions.factors(fold):
                (along,), layout = dimensions.tiled_of(fold.over), term.layout
                whole = len(self.registers.users[term]) == 1 and not dimensions.sizes[along] % TILE
                if (
                    whole
                    and layout
                    and (tensor := self.terms.tensors.get(layout.tensor))
                    and tensor.precision.bits <= 16
                ):
                    moved = planned_transfer(self.terms, dimensions, layout, term, tensor.paging).grain
                    yield from [(term, (along, dimensions.of(term.variables)))] * (moved == grain)
