"""Follows a product's data along a phase's nets and through its buffers, for all iterations at once."""

from collections.abc import Iterator, Mapping
from functools import cache, lru_cache
from graphlib import CycleError, TopologicalSorter
from math import gcd, prod
from typing import NamedTuple, TypeVar

from meshloom.design.access import Access, Affine, Pin
from meshloom.design.blocks import Move, Product, RowFold
from meshloom.design.design import Buffer, Design, Phase
from meshloom.design.program import Signal, Wait
from meshloom.ir.layout import Layout, dense
from meshloom.ir.ops import ORDER_DEPENDENT
from meshloom.verify import gathers
from meshloom.verify.findings import Refuted, Undecided, require
from meshloom.verify.iteration_domain import CounterTerms, Domain, Leaf, accesses, active, narrowed, normal, span
from meshloom.verify.matrices import Matrices, simplest
from meshloom.verify.mixed_radix import Solution, solve, substituted
from meshloom.verify.pieces import (
    Block,
    Patch,
    PieceValue,
    Sum,
    Triple,
    constants_and_terms,
    merged,
    minus,
    moved,
    plus,
    triple,
    volume,
    within,
)
from meshloom.verify.products import Grid, carry
from meshloom.verify.slots import Use, slots_of
from meshloom.verify.stream_cells import is_idle, sent_blocks
from meshloom.verify.tiling import RepeatedBox, miscounted

T = TypeVar("T")


class TracedStore(NamedTuple):
    """A block that is written to part of `matrix`, at each point of `domain`. It should hold the value `wanted`."""

    stage: str
    access: Access
    domain: Domain
    block: Block
    matrix: Layout
    wanted: int


class Tracer:
    """Works out what every write of a phase writes. An operation is traced after those that fill its buffers."""

    def __init__(self, design: Design, matrices: Matrices, phase: Phase) -> None:
        self.matrices, self.phase, self.slots = matrices, phase, slots_of(design, phase)
        self.steps = 0
        self._ordered = design.options.ordered_floats
        self._drivers = {leaf: net.root for net in phase.nets if net.network == "vector" for leaf in net.leaves}
        layouts = {tensor.name: dense(tensor.name, tensor.shape) for tensor in design.tensors} | phase.windows
        self._matrices = {name: simplest(layout) for name, layout in layouts.items()}
        self._wanted = dict(self._results())
        self._operands = set(matrices.reads.values())
        self._lines = {name for name, uses in self.slots.reads.items() if any(use.access.gather for use in uses)}
        self._written: dict[tuple[int, int, int], Block] = {}
        self.gap = cache(lambda total: miscounted(total.tiles, (matrices.contractions[total.factors].depth,)))
        """The first k that a sum does not take exactly once."""
        self.stores: list[TracedStore] = []
        for stage, leaf in self._in_order():
            try:
                self._trace(stage, leaf)
            except (Refuted, Undecided) as fault:
                raise type(fault)(f"stage '{phase.stages[stage].name}' {fault}") from None

    def _results(self) -> Iterator[tuple[str, int]]:
        """Each window that is written, and what the workload puts there."""
        writers = {
            access.box.memory: stage.name
            for stage, program in zip(self.phase.stages, self.slots.programs, strict=True)
            for leaf in program
            for access, writing in accesses(leaf.op)
            if writing and access.box.memory not in self.slots.buffers
        }
        for name, stage in writers.items():
            try:
                yield name, self.matrices.stored(self._matrices[name])
            except (Refuted, Undecided) as fault:
                raise type(fault)(f"stage '{stage}' writes '{name}', which {fault}") from None

    def _in_order(self) -> Iterator[tuple[int, Leaf]]:
        leaves = {(stage, leaf.order): leaf for stage, program in enumerate(self.slots.programs) for leaf in program}
        sources: dict[tuple[int, int], set[tuple[int, int]]] = {
            key: set() for key, leaf in leaves.items() if not isinstance(leaf.op, Wait | Signal)
        }
        for name, reads in self.slots.reads.items():
            writers = {(write.stage, write.leaf.order) for write in self.slots.writes[name]}
            for read in reads:
                key = (read.stage, read.leaf.order)
                sources[key] |= writers - {key} if isinstance(read.leaf.op, Product) else writers
        try:
            return ((key[0], leaves[key]) for key in list(TopologicalSorter(sources).static_order()))
        except CycleError:
            raise Undecided("data goes round a cycle of buffers") from None

    def _trace(self, stage: int, leaf: Leaf) -> None:
        if isinstance(leaf.op, Move):
            arrivals = self._move(stage, leaf, leaf.op)
        elif isinstance(leaf.op, Product):
            arrivals = self._product(stage, leaf, leaf.op)
        else:
            raise Undecided("does something other than moves and block products")
        for write, domain, block in arrivals:
            block = _share(write, block)
            self.steps += len(block.pieces)
            if buffer := self.slots.buffers.get(write.box.memory):
                kept = [Patch(*piece[:4], self._held(piece.value, buffer)) for piece in block.pieces]
                self._written[stage, leaf.order, id(write)] = Block(block.extent, kept)
            else:
                matrix, wanted = self._matrices[write.box.memory], self._wanted[write.box.memory]
                self.stores.append(TracedStore(self.phase.stages[stage].name, write, domain, block, matrix, wanted))

    def _held(self, value: PieceValue, buffer: Buffer) -> PieceValue:
        """What a buffer makes of a value. A result may be rounded on its way to a tensor of the same format."""
        held, matrices = buffer.precision, self.matrices
        if isinstance(value, Sum):
            if held is matrices.contractions[value.factors].accumulator:
                return value
        elif matrices.may_hold(value, held):
            return value
        if (value, held) in matrices.roundings:
            return matrices.number("rounded", value, held)
        for name, wanted in self._wanted.items():
            rounded = matrices.number("rounded", wanted, held)
            if value in (wanted, rounded) and matrices.tensors[self._matrices[name].tensor].precision is held:
                return rounded
        raise Refuted(f"keeps values as {held} in buffer '{buffer.name}', which the workload does not round them to")

    def _source(self, pin: Pin, sent: Mapping[Pin, T]) -> T:
        """What the output that drives an input has sent."""
        driver = self._drivers.get(pin)
        if driver is None or driver not in sent:
            raise Refuted(f"sends nothing to input {pin.port} of unit '{self.phase.units[pin.unit].name}'")
        return sent[driver]

    def _move(self, stage: int, leaf: Leaf, move: Move) -> Iterator[tuple[Access, Domain, Block]]:
        sent = {leaf.domain: self._sent(stage, leaf, move, leaf.domain)} if move.through else {}
        for write in move.writes:
            if (domain := active(leaf, write, True)) is not None:
                if domain not in sent:
                    sent[domain] = self._sent(stage, leaf, move, domain)
                yield write, domain, self._source(write.pin, sent[domain])

    def _sent(self, stage: int, leaf: Leaf, move: Move, domain: Domain) -> dict[Pin, Block]:
        reads = [read for read in move.reads if narrowed(domain, read.when) == domain]
        blocks = {read.pin: self._read(stage, leaf, read, domain) for read in reads}
        if move.through:
            sums = any(isinstance(cell, RowFold) and cell.op in ORDER_DEPENDENT for cell in move.through.cells)
            require(not (sums and self._ordered), "adds along a row in another order than the options ask for")
            blocks |= sent_blocks(move.through, blocks, domain, self.matrices, self._source)
        return blocks

    def _product(self, stage: int, leaf: Leaf, product: Product) -> Iterator[tuple[Access, Domain, Block]]:
        grid = Grid(product, leaf.domain, self._spills(stage, leaf, product), self.matrices)
        reads = {read.pin: read for read in product.reads}
        drained: dict[Pin, Block] = {}

        @cache
        def stream(pin: Pin) -> Block:
            read = reads[pin]
            require(read.when is None, "has an operand stream that stops at times")
            require(read.box.memory in self.slots.buffers, "streams an operand that is not in a buffer")
            require(read.box.memory not in grid.spills, "multiplies its own spilled sums")
            return self._read(stage, leaf, read, leaf.domain)

        def addend(pin: Pin) -> Block | None:
            if self._drivers.get(pin) not in reads:
                return self._source(pin, drained)
            read = self._source(pin, reads)
            if narrowed(grid.drained, read.when) is None:
                return None
            if read.box.memory in grid.spills:
                return carry(read)
            if grid.spills or narrowed(grid.drained, read.when) != grid.drained:
                raise Undecided("adds sums from another stage in only some iterations")
            return self._read(stage, leaf, read, grid.drained)

        for pin, block in grid.outputs(lambda pin: self._source(pin, reads).pin, stream, addend):
            drained[pin] = block
        read_back = {read.box.memory for read in product.reads} & self.slots.buffers.keys()
        for write in product.writes:
            block, name = self._source(write.pin, drained), write.box.memory
            if name in read_back:
                held = self.slots.buffers[name].precision
                require(held is product.accumulator, f"keeps {product.accumulator} values as {held} in buffer '{name}'")
                require(block.extent == write.box.extent, f"spills only part of its sums to '{name}'")
            carried = {piece.value.carried for piece in block.pieces if isinstance(piece.value, Sum)}
            if grid.spills.get(name) is write:
                require(carried == {(name,)}, "spills sums that lack their earlier iterations")
            elif (domain := active(leaf, write, True)) is not None:
                if grid.spills:
                    self._check_last(grid, write, domain, carried)
                yield write, domain, Block(block.extent, [self._finished(piece, domain) for piece in block.pieces])

    def _spills(self, stage: int, leaf: Leaf, product: Product) -> list[tuple[Use, Use]]:
        """The read and the write of each buffer that the product both reads and writes."""
        spills = []
        for name in dict.fromkeys(read.box.memory for read in product.reads):
            reads, writes = self.slots.reads[name], self.slots.writes[name]
            if reads and any(write.stage == stage and write.leaf is leaf for write in writes):
                if len(reads) > 1 or len(writes) > 1 or reads[0].leaf is not leaf:
                    raise Undecided(f"shares buffer '{name}', to which it spills, with another access")
                spills.append((reads[0], writes[0]))
        return spills

    def _check_last(self, grid: Grid, write: Access, domain: Domain, carried: set[tuple[str, ...]]) -> None:
        """A spilled sum is whole in its last iteration, on the output that it was spilled from."""
        last = all(own.start >= axis.start for own, axis in zip(domain, grid.finished, strict=True))
        require(last, f"writes sums to '{write.box.memory}' before their last iteration")
        for names in carried:
            same = len(names) == 1 and self._drivers.get(grid.spills[names[0]].pin) == self._drivers[write.pin]
            require(same, f"writes sums to '{write.box.memory}' that lack their earlier iterations")

    def _finished(self, piece: Patch, domain: Domain) -> Patch:
        assert isinstance(piece.value, Sum)
        contraction = self.matrices.contractions[piece.value.factors]
        if self._ordered and contraction.accumulator.is_float:
            rises = all(repeat.stride > 0 for tile in piece.value.tiles for repeat in tile.repeats)
            require(rises, "adds along k in another order than the options ask for")
        shift, terms = _on(piece.terms, domain)
        total = Sum(piece.value.tiles, (), piece.value.factors)
        piece = Patch(piece.low, piece.high, plus(piece.at, shift), terms, piece.value)
        if gap := self.gap(total):
            (first,), count = gap
            alone = count == 0 and total.tiles == (RepeatedBox((0,), (first,), ()),)
            if not (alone and is_idle(self.matrices, total.factors[0], piece, domain, first, 0.0)):
                return Patch(*piece[:4], total)
        return Patch(*piece[:4], contraction.value)

    def _read(self, stage: int, leaf: Leaf, read: Access, domain: Domain) -> Block:
        if read.gather:
            return self._gathered(stage, leaf, read, domain)
        box = read.box
        require(len(box.extent) == 3, f"reads a box of '{box.memory}' that has not three axes")
        origin = batch, row, column = [normal(axis, domain) for axis in box.origin]
        extent, start = triple(box.extent), (batch.const, row.const, column.const)
        terms = batch.terms, row.terms, column.terms
        if box.memory not in self.slots.buffers:
            return Block(extent, [Patch((0, 0, 0), extent, start, terms, self._operand(leaf, read))])
        use = self.slots.use(stage, leaf, read)
        if not any(terms):
            held = self._contents(use, domain, terms, start, plus(start, extent))
            return Block(extent, moved(held, minus((0, 0, 0), start)))
        low, high = (triple(ends) for ends in zip(*(span(axis, domain) for axis in origin), strict=True))
        pieces = []
        for piece in self._contents(use, domain, terms, low, plus(high, extent)):
            # Where the box moves, one piece must lie under all of its path, and moves with it.
            inner = triple(piece.low[axis] if terms[axis] == () else start[axis] for axis in range(3))
            outer = triple(piece.high[axis] if terms[axis] == () else start[axis] + extent[axis] for axis in range(3))
            for axis in range(3):
                if terms[axis] and (piece.low[axis], piece.high[axis]) != (low[axis], high[axis] + extent[axis]):
                    raise Undecided(f"reads '{box.memory}' with a box that moves over the seams of its blocks")
            at = plus(piece.at, minus(inner, piece.low))
            pieces.append(Patch(minus(inner, start), minus(outer, start), at, piece.terms, piece.value))
        return Block(extent, pieces)

    def _gathered(self, stage: int, leaf: Leaf, read: Access, domain: Domain) -> Block:
        gather, name = read.gather, read.box.memory
        assert gather
        buffer = self.slots.buffers.get(name)
        require(buffer and read.box.extent == buffer.shape, f"gathers from other than whole slots of '{name}'")
        use, held = self.slots.use(stage, leaf, read), []
        for slot in range(gather.slots):
            blocks = {channel: Affine(block.const + slot, block.terms) for channel, block in use.blocks.items()}
            held += self._contents(use._replace(blocks=blocks), domain, ((),) * 3, (0, 0, 0), triple(read.box.extent))
        values = {piece.value for piece in held}
        source = next((layout for value, layout in self.matrices.reads.items() if values == {value}), None)
        require(len(held) == gather.slots and source, f"gathers from '{name}', which holds no copy of a tensor")
        assert source
        gathers.check(gather, self.phase.windows[gather.box.memory], source, held, domain)
        return self._read(stage, leaf, Access(gather.box, read.pin, when=read.when), domain)

    def _operand(self, leaf: Leaf, read: Access) -> int:
        """A tensor that changes may be read only by the move that then overwrites just those elements."""
        name = read.box.memory
        matrix = self._matrices[name]
        copied = {access.box.memory for access, writing in accesses(leaf.op) if writing} <= self._lines
        known = matrix in self._operands or (copied and matrix.tensor in self.matrices.tensors)
        require(known, f"reads '{name}', which is not an operand as the workload lays it out")
        if matrix.tensor in self.matrices.written:
            own = read.box.origin, read.box.extent, read.when
            writes = [each for each, writing in accesses(leaf.op) if writing and not any(each.offset)]
            alike = [each for each in writes if (each.box.origin, each.box.extent, each.when) == own]
            if not any(self._matrices.get(each.box.memory) == matrix for each in alike):
                raise Refuted(f"reads elements of '{matrix.tensor}' that may have been overwritten")
        return self.matrices.read(matrix)

    def _contents(
        self, read: Use, domain: Domain, added: tuple[CounterTerms, ...], low: Triple, high: Triple
    ) -> list[Patch]:
        """What part of the slot holds when it is read, in the reader's counters."""
        name = read.access.box.memory
        writes = self.slots.writes[name]
        one_writer = len(writes) == 1 or len({write.stage for write in writes}) == 1
        pieces = []
        for write in writes:
            channel = min(read.blocks.keys() & write.blocks.keys())
            written, wanted = write.blocks[channel], read.blocks[channel]
            meet, solution = _meeting(written.const, written.terms, write.domain, wanted.const, wanted.terms, domain)
            if one_writer and not meet:
                continue
            batch, row, column = [normal(axis, write.domain) for axis in write.access.box.origin]
            if batch.terms or row.terms or column.terms:
                raise Undecided(f"reads buffer '{name}', which is filled through a box that moves")
            block = self._written[write.stage, write.leaf.order, id(write.access)]
            for piece in within(moved(block.pieces, (batch.const, row.const, column.const)), low, high):
                found = None if solution is None else substituted(piece.terms, solution, added, domain)
                if found is None:
                    raise Undecided(f"reads blocks of '{name}' that cannot be matched with the writes")
                pieces.append(Patch(piece.low, piece.high, plus(piece.at, found[0]), found[1], piece.value))
        pieces = merged(pieces)
        if len(pieces) != 1 or volume(pieces[0]) != prod(minus(high, low)):
            tiles = [RepeatedBox(minus(piece.low, low), minus(piece.high, piece.low), ()) for piece in pieces]
            if wrong := miscounted(tiles, minus(high, low)):
                raise Refuted(f"reads words of '{name}' that are written {wrong[1]} times for one block")
        return pieces


def _share(write: Access, block: Block) -> Block:
    """The part of an arriving block that a write keeps."""
    name, extent = write.box.memory, write.box.extent
    if extent == block.extent and not any(write.offset):
        return block
    require(len(extent) == 3 and write.offset, f"sends '{name}' a block of another size than its box")
    low = triple(write.offset)
    high = plus(low, triple(extent))
    require(min(minus(block.extent, high)) >= 0, f"keeps a share in '{name}' that overhangs the arriving block")
    return Block(triple(extent), moved(within(block.pieces, low, high), minus((0, 0, 0), low)))


@lru_cache(maxsize=1024)
def _meeting(
    first: int, steps: CounterTerms, writer: Domain, start: int, strides: CounterTerms, reader: Domain
) -> tuple[bool, Solution | None]:
    """Whether the numbers of the blocks written and of those read overlap, and which write each read sees."""
    written, wanted = Affine(first, steps), normal(Affine(start, strides), reader)
    (low, high), (least, most) = span(written, writer), span(wanted, reader)
    step = gcd(*(by for _, by in (*written.terms, *wanted.terms)))
    in_step = not step or (written.const - wanted.const) % step == 0
    return least <= high and low <= most and in_step, solve(written, writer, wanted, reader)


@lru_cache(maxsize=1024)
def _on(terms: tuple[CounterTerms, ...], domain: Domain) -> tuple[Triple, tuple[CounterTerms, ...]]:
    """Coordinates on a smaller domain, where some counters have become constants."""
    coordinates = [normal(Affine(0, own), domain) for own in terms]
    return constants_and_terms(coordinates)
