"""Chooses which of a group's variables run along the rows and the columns of tiles."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import product
from math import prod
from typing import NamedTuple

from msgspec.structs import replace

from meshloom.cost.tensix.cache import lines_touched
from meshloom.cost.tensix.groups import leading
from meshloom.design.tensix_groups import BF16_EXACT, UNPACKED_EXACT, Gather
from meshloom.ir.layout import Layout
from meshloom.mapping.tensix.groups.terms import TileTerm, TileTerms, moving, refusal
from meshloom.mapping.tensix.groups.windows import (
    FLAT,
    AlignedWindow,
    Paging,
    TransferPlan,
    by_dimension,
    flat_transfer,
    plane_of,
    tiled_transfer,
)
from meshloom.target.tensix import TILE, tiles

Dimension = tuple[int, ...]
MAX_CHOICES = 3000
"""Of ways to tile a group. Past it, only the innermost variables of each kind are tried."""

_TILE, _PRODUCT, _TRANSFER, _ELEMENT, _MISS = 130, 40, 60, 6, 300
"""Rough cycles, which only rank the choices."""


class Dimensions(NamedTuple):
    """The `variables` of each. The first `tiled` of them are tiled, and the others are one variable each."""

    variables: tuple[Dimension, ...]
    tiled: int
    sizes: tuple[int, ...]

    def of(self, variables: frozenset[int]) -> frozenset[int]:
        return frozenset(n for n, each in enumerate(self.variables) if not variables.isdisjoint(each))

    def tiled_of(self, variables: frozenset[int]) -> list[int]:
        """The tiled dimensions that hold any of the variables."""
        return [n for n in range(self.tiled) if not variables.isdisjoint(self.variables[n])]

    def extent(self, dimension: int) -> int:
        """In tiles, or in indexes."""
        return tiles(self.sizes[dimension]) if dimension < self.tiled else self.sizes[dimension]

    def count(self, variables: frozenset[int]) -> int:
        return prod(map(self.extent, self.of(variables)))

    def factors(self, fold: TileTerm) -> tuple[TileTerm, ...]:
        """The operands of a sum that the matrix unit can make, or none."""
        (body,), along = fold.args, self.tiled_of(fold.over)
        if (fold.op, body.op, len(along)) != ("fadd", "fmul", 1) or body.over or fold.bound is not None:
            return ()
        a, b = (set(self.tiled_of(arg.variables)) for arg in body.args)
        exact = all((arg.bound or 0) <= BF16_EXACT for arg in body.args)
        return body.args if exact and a & b == set(along) and a != b and max(len(a), len(b)) <= 2 else ()

    def access(self, layout: Layout, term: TileTerm | None = None) -> AlignedWindow:
        """A read's, or with no `term` a write's."""
        lookup = term.lookup if term else None
        lookup = lookup and replace(lookup, window=by_dimension(lookup.window, self.variables))
        return AlignedWindow(by_dimension(layout, self.variables), term is None, lookup)


def planned_transfer(
    terms: TileTerms, dimensions: Dimensions, layout: Layout, term: TileTerm | None, paging: Paging | None
) -> TransferPlan:
    """The best way to move an access. It is a flat one if the tensor's `paging` does not suit it."""
    access, tensor = dimensions.access(layout, term), terms.tensors.get(layout.tensor)
    tiled = dimensions.tiled_of(term.variables if term else moving(layout))
    found = tensor and tiled_transfer(access, tiled, tensor, paging)
    return found or flat_transfer(access, tiled, tensor, terms.target)


def accesses(terms: TileTerms) -> list[tuple[Layout, TileTerm | None]]:
    reads = [(term.layout, term) for term in terms.every if term.layout and not term.byte]
    return [*reads, *((layout, None) for layout, _ in terms.outputs)]


def chosen(terms: TileTerms, pagings: Mapping[str, Paging | None], fixed: bool) -> Dimensions:
    """The choice that looks cheapest. Unless the `pagings` are `fixed`, a tensor can be made flat to suit it."""
    moves, costs = accesses(terms), dict[object, float]()
    factors = {arg for fold in terms.folds if fold.args[0].op == "fmul" for arg in fold.args[0].args}
    written, tilized = frozenset[int]().union(*(moving(layout) for layout, _ in terms.outputs)), set[object]()

    def moving_cost(dimensions: Dimensions, layout: Layout, term: TileTerm | None) -> float:
        variables = term.variables if term else moving(layout)
        key = id(layout), *(dimensions.variables[dimension] for dimension in dimensions.tiled_of(variables))
        if key not in costs:
            paging = pagings.get(layout.tensor)
            transfer = planned_transfer(terms, dimensions, layout, term, paging)
            costs[key] = _transfer_cost(transfer, dimensions, variables)
            tilized.update([key] * (transfer.grain == "runs" and term in factors))
            if paging and transfer.paging == FLAT:
                costs[key] *= float("inf") if fixed else 2
        return costs[key] * (_repeats(dimensions, variables, written) if key in tilized else 1)

    best, least = None, float("inf")
    for dimensions, cycles in sorted(workable(terms), key=lambda choice: choice[1]):
        if cycles < least and (total := cycles + sum(moving_cost(dimensions, *each) for each in moves)) < least:
            best, least = dimensions, total
    if best is None:
        raise refusal(terms.operations[-1], "cut this work into tiles", "Tiling")
    return best


def _repeats(dimensions: Dimensions, variables: frozenset[int], written: frozenset[int]) -> int:
    """A product's operand is made again for each index of a result's dimension that it lacks, unless that is tiled."""
    return prod(dimensions.sizes[each] for each in dimensions.of(written - variables) if each >= dimensions.tiled)


def workable(terms: TileTerms) -> Iterator[tuple[Dimensions, float]]:
    """Each choice that the compute engine can follow, with a guess at its cycles."""
    sizes, kinds = terms.variables.sizes, _kinds(terms)
    folds = terms.folds
    planes = {term.variables for term in terms.every if term.over or not term.args}
    planes |= {moving(layout) for layout, _ in terms.outputs}
    layouts = (term.layout for term in terms.every if term.layout and term.layout.tensor)
    in_runs = {n for layout in layouts for n, (digit,) in enumerate(layout.axes) if digit.stride == 1}
    for depth in range(5, 0, -1):
        options = [list(_tilings(kind[-depth:], in_runs)) for kind in kinds]
        if prod(map(len, options)) <= MAX_CHOICES:
            break
    for choice in product(*options):
        tiled = tuple(dimension for each in choice for dimension in each)
        if any(sum(not plane.isdisjoint(dimension) for dimension in tiled) > 2 for plane in planes):
            continue
        every = (*tiled, *((n,) for n in range(len(sizes)) if all(n not in dimension for dimension in tiled)))
        dimensions = Dimensions(every, len(tiled), tuple(prod(sizes[n] for n in each) for each in every))
        products = {fold.args[0] for fold in folds if dimensions.factors(fold)}
        unmatched = [fold.args[0] for fold in folds if not dimensions.factors(fold)]
        plain = [term for term in terms.every if term.args and (term not in products or term in unmatched)]
        plain += [term for term in products if any(term in user.args for user in plain if not user.over)]
        if any(len(dimensions.tiled_of(term.variables)) > 2 for term in plain) or not all(
            _foldable(fold, dimensions) for fold in folds
        ):
            continue
        cycles = _PRODUCT * sum(dimensions.count(term.variables) for term in products)
        cycles += _TILE * sum(dimensions.count(term.variables) for term in plain)
        for fold in folds:
            steps = frozenset(each for each in fold.over if all(each not in dimension for dimension in tiled))
            cycles += _TILE * dimensions.count(fold.variables | steps) * (1 if fold.args[0] in products else 3)
        yield dimensions, cycles + _TRANSFER * prod(dimensions.sizes[len(tiled) :])


def _foldable(fold: TileTerm, dimensions: Dimensions) -> bool:
    along = dimensions.tiled_of(fold.over)
    in_tiles = fold.op != "fmul" and (fold.args[0].bound or 0) <= UNPACKED_EXACT
    return (not along or in_tiles) and dimensions.of(fold.over) <= dimensions.of(fold.args[0].variables)


def _kinds(terms: TileTerms) -> list[list[int]]:
    """Variables that can share a dimension, since each fold, product and result has all or none of them. They are in
    the order of the first tensor that has them all."""
    folds = terms.folds
    sets = [moving(layout) for layout, _ in terms.outputs] + [fold.over for fold in folds]
    sets += [arg.variables for fold in folds if fold.args[0].op == "fmul" for arg in fold.args[0].args]
    kinds = defaultdict(list)
    for variable in range(len(terms.variables.sizes)):
        kinds[tuple(variable in each for each in sets)].append(variable)
    layouts = [layout for layout, _ in terms.outputs] + [term.layout for term in terms.every if term.layout]
    for kind in kinds.values():
        if layout := next((each for each in layouts if moving(each) >= set(kind)), None):
            strides = [-abs(digit.stride) for (digit,) in layout.axes]
            kind.sort(key=strides.__getitem__)
    return [kind for signature, kind in kinds.items() if any(signature)]


def _tilings(kind: list[int], in_runs: set[int]) -> Iterator[tuple[Dimension, ...]]:
    """The last few variables as one tiled dimension, perhaps with a run of the others as a second; or only one that
    some tensor is read `in_runs` of; or none."""
    for start in range(len(kind)):
        last = tuple(kind[start:])
        yield (last,)
        yield from ((tuple(kind[low:high]), last) for high in range(1, start + 1) for low in range(high))
    yield from (((each,),) for each in kind[:-1] if each in in_runs)
    yield ()


def _transfer_cost(transfer: TransferPlan, dimensions: Dimensions, variables: frozenset[int]) -> float:
    count = dimensions.count(variables)
    if transfer.grain == "tiles":
        return _TRANSFER * count
    elements = prod(dimensions.sizes[each] for each in dimensions.of(variables))
    last = transfer.window.axes[transfer.frame[1]][-1] if transfer.frame[1] is not None else None
    runs = elements / (last.size if last and last.stride == 1 else 1)
    if transfer.grain == "runs":
        moved = Gather(transfer.window, "", (), *transfer.frame, transfer.grain)
        if moved.rows is not None and plane_of(moved, tiles(moved.run) * TILE, gaps=True):
            runs = min(runs, runs / transfer.window.axes[moved.rows][-1].size + count * (moved.pitch > moved.run))
        return _TRANSFER * (2 * count + runs)
    tile = [digit for axis in transfer.frame if axis is not None for digit in leading(transfer.window.axes[axis], TILE)]
    return (_TRANSFER + _MISS * lines_touched(tile, 2) * bool(transfer.window.tensor)) * count + _ELEMENT * (
        elements + 2 * runs
    )
