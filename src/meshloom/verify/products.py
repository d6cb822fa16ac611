"""What each multiplier of a block product drains, as sums over ranges of k."""

from collections.abc import Callable, Iterator
from functools import cache

from meshloom.design.access import Access, Affine, Pin
from meshloom.design.blocks import Product
from meshloom.verify.findings import Refuted, Undecided, require
from meshloom.verify.iteration_domain import CounterTerms, Domain, at_first, narrowed
from meshloom.verify.matrices import Matrices
from meshloom.verify.pieces import Block, Patch, PieceValue, Sum, merged, moved, overlaid, triple
from meshloom.verify.slots import Use
from meshloom.verify.tiling import RepeatedBox, Stride, miscounted


class Grid:
    """One product. `summed` are the counters that its sums run over: in the accumulators, or through a spill.

    `drained` is where it drains, and `finished` where what it drains is also the end of every spilled sum.
    """

    def __init__(self, product: Product, domain: Domain, spills: list[tuple[Use, Use]], matrices: Matrices) -> None:
        self.product, self.domain, self._contractions = product, domain, matrices.contractions
        self._reads, self._sums = matrices.reads, cache(self._sum)
        self._mixes = cache(lambda terms: any(counter in self.summed for axis in terms for counter, _ in axis))
        drained = narrowed(domain, product.drain)
        if drained is None:
            raise Refuted("never drains its sums")
        self.drained = self.finished = drained
        self.summed = {axis.counter for axis, own in zip(domain, drained, strict=True) if axis != own}
        if self.summed:
            place = next(place for place, axis in enumerate(domain) if axis != drained[place])
            require(drained[place].stop == domain[place].stop, "leaves sums in its accumulators after the last drain")
            if drained[place].size > 1 or any(axis.size > 1 for axis in domain[place + 1 :]):
                raise Undecided("holds sums over other than the whole of its innermost loop")
        self.spills = {read.access.box.memory: write.access for read, write in spills}
        for place in {self._spill_axis(read, write) for read, write in spills}:
            last = drained[place]._replace(start=drained[place].stop - 1)
            self.finished = (*drained[:place], last, *drained[place + 1 :])
            self.summed.add(last.counter)

    def _spill_axis(self, read: Use, write: Use) -> int:
        """The innermost loop, if every iteration but the first reads back just what the one before it wrote."""
        name = read.access.box.memory
        place = max((place for place, axis in enumerate(self.drained) if axis.size > 1), default=0)
        outer, inner = self.drained[:place], self.drained[place + 1 :]
        for axis in self.drained[place : place + 1]:
            later, earlier = axis._replace(start=axis.start + 1), axis._replace(stop=axis.stop - 1)
            if narrowed(self.drained, read.access.when) == (*outer, later, *inner):
                require(
                    write.domain == (*outer, earlier, *inner), f"does not spill to '{name}' just what it reads back"
                )
                require(
                    _same_box(read.access, write.access), f"reads '{name}' back from another place than it spills to"
                )
                return place
        raise Undecided(f"reads '{name}' back in other than all but the first iteration of its innermost loop")

    def outputs(
        self, source: Callable[[Pin], Pin], stream: Callable[[Pin], Block], addend: Callable[[Pin], Block | None]
    ) -> Iterator[tuple[Pin, Block]]:
        """Each multiplier's output and its block, in order. `source` gives the read that feeds an operand's input,
        `stream` the block that a read sends, and `addend` the block that reaches an addend's input."""

        @cache
        def operand(reads: tuple[Pin, ...], axis: int) -> Block:
            return _joined([*map(stream, reads)], axis)

        for unit in self.product.multipliers:
            a = tuple([source(Pin(unit.unit, port)) for port in unit.a])
            b = tuple([source(Pin(unit.unit, port)) for port in unit.b])
            block = self._multiply(operand(a, 1), operand(b, 2))
            if unit.addend is not None and (other := addend(Pin(unit.unit, unit.addend))):
                block = _added(block, other)
            yield Pin(unit.unit, 0), block

    def _multiply(self, a: Block, b: Block) -> Block:
        steps = a.extent[2]
        require(steps == b.extent[1] > self.product.skip, "multiplies streams of different lengths")
        pieces = []
        for left in a.pieces:
            for right in b.pieces:
                factors = self._factors(left.value, right.value)
                if not left.high[2] - left.low[2] == right.high[1] - right.low[1] == steps:
                    raise Undecided("multiplies a block that is pieced together along k")
                require((left.at[0], left.terms[0]) == (right.at[0], right.terms[0]), "multiplies different batches")
                require((left.at[2], left.terms[2]) == (right.at[1], right.terms[1]), "pairs A and B at different k")
                terms = (left.terms[0], left.terms[1], right.terms[2])
                require(not self._mixes(terms), "adds up products that belong to different elements of C")
                low, high = (0, left.low[1], right.low[2]), (1, left.high[1], right.high[2])
                value = self._sums(left.at[2], left.terms[2], steps, factors)
                pieces.append(Patch(low, high, (left.at[0], left.at[1], right.at[2]), terms, value))
        return Block((1, a.extent[1], b.extent[2]), pieces)

    def _factors(self, a: PieceValue, b: PieceValue) -> tuple[int, int]:
        if isinstance(a, Sum) or isinstance(b, Sum) or (a, b) not in self._contractions:
            raise Refuted("multiplies something other than A by B")
        own, policy = self.product.accumulator, self._contractions[a, b].accumulator
        require(own is policy, f"accumulates in {own}, and not in {policy}")
        return a, b

    def _sum(self, first: int, terms: CounterTerms, steps: int, factors: tuple[int, int]) -> Sum:
        depth = self._contractions[factors].depth
        if not self.summed.issuperset(counter for counter, _ in terms):
            raise Undecided("drains sums whose part of K changes from one drain to the next")
        if not {*factors} <= self._reads.keys() and (terms or first < 0 or first + steps > depth):
            raise Refuted("multiplies values from outside their matrix, which need not be zeros")
        tiles = [self._over(self.domain, first, terms, steps, 1)]
        short = narrowed(self.domain, self.product.short) if self.product.short and self.product.skip else None
        if short is not None:
            skipped = self._over(short, first, terms, self.product.skip, -1)
            if all(own == axis or axis.counter in self.summed for own, axis in zip(short, self.domain, strict=True)):
                tiles.append(skipped)
            elif miscounted([skipped, RepeatedBox((0,), (depth,), ())], (depth,)):
                raise Undecided("skips part of K for some elements of C only")
        return Sum(tuple(tiles), (), factors)

    def _over(self, domain: Domain, first: int, terms: CounterTerms, steps: int, weight: int) -> RepeatedBox:
        start = at_first(Affine(first, terms), domain)
        strides = dict(terms)
        summed = [axis for axis in domain if axis.counter in self.summed and axis.size > 1]
        return RepeatedBox(
            (start,), (steps,), tuple(Stride(strides.get(a.counter, 0), 0, a.size) for a in summed), weight
        )


def carry(access: Access) -> Block:
    """The block that is read back from a spill. It takes its elements from the sums that it is added to."""
    extent = triple(access.box.extent)
    return Block(extent, [Patch((0, 0, 0), extent, (0, 0, 0), (), Sum((), (access.box.memory,)))])


def _same_box(read: Access, write: Access) -> bool:
    fixed = not any(address.terms for address in (*read.box.origin, read.box.slot))
    return fixed and read.box == write.box and not any(write.offset)


def _joined(blocks: list[Block], axis: int) -> Block:
    """Blocks one above the other (axis 1) or side by side (2)."""
    pieces: list[Patch] = []
    extent = [*blocks[0].extent]
    extent[axis] = 0
    for block in blocks:
        require(block.extent[0] == 1, "multiplies several batches in one block")
        require(block.extent[3 - axis] == extent[3 - axis], "multiplies streams of different lengths")
        pieces += moved(block.pieces, (0, extent[1], 0) if axis == 1 else (0, 0, extent[2]))
        extent[axis] += block.extent[axis]
    return Block(triple(extent), merged(pieces))


def _added(own: Block, addend: Block) -> Block:
    require(own.extent == addend.extent, "adds a block of another size to its sums")
    pieces = []
    for mine, other in overlaid([own, addend]):
        if not (isinstance(mine.value, Sum) and isinstance(other.value, Sum)):
            raise Undecided("adds something other than a partial sum to its sums")
        same = (mine.at, mine.terms, mine.value.factors) == (other.at, other.terms, other.value.factors)
        require(same or not other.value.tiles, "adds partial sums of different elements of C")
        tiles = other.value.tiles + mine.value.tiles
        pieces.append(mine._replace(value=Sum(tiles, other.value.carried, mine.value.factors)))
    return Block(own.extent, pieces)
