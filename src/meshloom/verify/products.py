"""What each multiplier of a block product drains, as sums over ranges of k."""

from collections.abc import Callable, Iterator

from meshloom.design.access import Access, Affine, Pin
from meshloom.design.blocks import Multiplier, Product
from meshloom.verify.digits import solve
from meshloom.verify.findings import Refuted, Undecided, require
from meshloom.verify.nests import Domain, narrowed, normal
from meshloom.verify.pieces import Block, Piece, Sum, Terms, merged, moved, overlaid, triple
from meshloom.verify.slots import Use
from meshloom.verify.tiling import Repeat, Tile, miscounted


class Grid:
    """One product. `summed` are the counters that its sums run over: in the accumulators, or through a spill.

    `drained` is where it drains, and `finished` where what it drains is also the end of every spilled sum.
    """

    def __init__(self, product: Product, domain: Domain, spills: list[tuple[Use, Use]], depth: int) -> None:
        self.product, self.domain, self._depth = product, domain, depth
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
        if len(places := {self._spill_axis(read, write) for read, write in spills}) > 1:
            raise Undecided("spills its sums over different loops")
        for place in places:
            last = drained[place]._replace(start=drained[place].stop - 1)
            self.finished = (*drained[:place], last, *drained[place + 1 :])
            self.summed.add(last.counter)

    def _spill_axis(self, read: Use, write: Use) -> int:
        """The loop in which every iteration but the first reads back just what the one before it wrote."""
        name = read.access.box.memory
        for place, axis in enumerate(self.drained):
            later, earlier = axis._replace(start=axis.start + 1), axis._replace(stop=axis.stop - 1)
            before, after = self.drained[:place], self.drained[place + 1 :]
            if narrowed(self.drained, read.access.when) == (*before, later, *after):
                require(
                    write.domain == (*before, earlier, *after), f"does not spill to '{name}' just what it reads back"
                )
                require(
                    _same_box(read.access, write.access), f"reads '{name}' back from another place than it spills to"
                )
                require(_one_step_behind(read, write, self.drained, place), f"reads back another block of '{name}'")
                return place
        raise Undecided(f"reads '{name}' back in other than all but the first iteration of one loop")

    def outputs(self, operand: Callable[[Pin], Block], addend: Callable[[Pin], Block]) -> Iterator[tuple[Pin, Block]]:
        """Each multiplier's output and its block, in order. The callbacks give the block that reaches an input."""
        for unit in self.product.multipliers:
            block = self._multiply(unit, operand)
            if unit.addend is not None:
                block = _added(block, addend(Pin(unit.unit, unit.addend)))
            yield Pin(unit.unit, 0), block

    def _multiply(self, unit: Multiplier, operand: Callable[[Pin], Block]) -> Block:
        a = _joined([operand(Pin(unit.unit, port)) for port in unit.a], 1)
        b = _joined([operand(Pin(unit.unit, port)) for port in unit.b], 2)
        steps = a.extent[2]
        require(steps == b.extent[1] > self.product.skip, "multiplies streams of different lengths")
        pieces = []
        for left in a.pieces:
            for right in b.pieces:
                require(left.value == "A" and right.value == "B", "multiplies something other than A by B")
                if not left.high[2] - left.low[2] == right.high[1] - right.low[1] == steps:
                    raise Undecided("multiplies a block that is pieced together along k")
                require((left.at[0], left.terms[0]) == (right.at[0], right.terms[0]), "multiplies different batches")
                require((left.at[2], left.terms[2]) == (right.at[1], right.terms[1]), "pairs A and B at different k")
                terms = (left.terms[0], left.terms[1], right.terms[2])
                mixes = any(counter in self.summed for axis in terms for counter, _ in axis)
                require(not mixes, "adds up products that belong to different elements of C")
                low, high = (0, left.low[1], right.low[2]), (1, left.high[1], right.high[2])
                value = self._sum(left.at[2], left.terms[2], steps)
                pieces.append(Piece(low, high, (left.at[0], left.at[1], right.at[2]), terms, value))
        return Block((1, a.extent[1], b.extent[2]), pieces)

    def _sum(self, first: int, terms: Terms, steps: int) -> Sum:
        if not self.summed.issuperset(counter for counter, _ in terms):
            raise Undecided("drains sums whose part of K changes from one drain to the next")
        tiles = [self._over(self.domain, first, terms, steps, 1)]
        short = narrowed(self.domain, self.product.short) if self.product.short and self.product.skip else None
        if short is not None:
            skipped = self._over(short, first, terms, self.product.skip, -1)
            if all(own == axis or axis.counter in self.summed for own, axis in zip(short, self.domain, strict=True)):
                tiles.append(skipped)
            elif miscounted([skipped, Tile((0,), (self._depth,), ())], (self._depth,)):
                raise Undecided("skips part of K for some elements of C only")
        return Sum(tuple(tiles))

    def _over(self, domain: Domain, first: int, terms: Terms, steps: int, weight: int) -> Tile:
        start = Affine(first, terms).at({axis.counter: axis.start for axis in domain})
        strides = dict(terms)
        summed = [axis for axis in domain if axis.counter in self.summed and axis.size > 1]
        return Tile((start,), (steps,), tuple(Repeat(strides.get(a.counter, 0), 0, a.size) for a in summed), weight)


def carry(access: Access) -> Block:
    """The block that is read back from a spill. It takes its elements from the sums that it is added to."""
    extent = triple(access.box.extent)
    return Block(extent, [Piece((0, 0, 0), extent, (0, 0, 0), (), Sum((), (access.box.memory,)))])


def _same_box(read: Access, write: Access) -> bool:
    fixed = not any(origin.terms for origin in read.box.origin) and not any(write.offset)
    return fixed and (read.box.origin, read.box.extent) == (write.box.origin, write.box.extent)


def _one_step_behind(read: Use, write: Use, domain: Domain, place: int) -> bool:
    """Whether the read's block is the one written an iteration of one loop earlier, and written at no other time."""
    channel = min(read.blocks.keys() & write.blocks.keys())
    solution = solve(write.blocks[channel], write.domain, read.blocks[channel], read.domain)
    if solution is None:
        return False
    found = dict(solution)
    return all(
        axis.counter in found
        and normal(found[axis.counter], read.domain)
        == normal(Affine(-(at == place), ((axis.counter, 1),)), read.domain)
        for at, axis in enumerate(write.domain)
        if axis.size > 1
    )


def _joined(blocks: list[Block], axis: int) -> Block:
    """Blocks one above the other (axis 1) or side by side (2)."""
    pieces: list[Piece] = []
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
        same = (mine.at, mine.terms) == (other.at, other.terms)
        require(same or not other.value.tiles, "adds partial sums of different elements of C")
        pieces.append(mine._replace(value=Sum(other.value.tiles + mine.value.tiles, other.value.carried)))
    return Block(own.extent, pieces)
