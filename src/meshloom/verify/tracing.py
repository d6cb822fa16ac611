"""Follows a product's data along a phase's nets and through its buffers, for all iterations at once."""

from collections.abc import Iterator, Mapping
from functools import cache, lru_cache
from graphlib import CycleError, TopologicalSorter
from math import prod
from typing import NamedTuple, TypeVar

from meshloom.design.access import Access, Affine, Pin
from meshloom.design.blocks import Elementwise, Move, Product
from meshloom.design.design import Design, Phase
from meshloom.design.program import Signal, Wait
from meshloom.ir.gemm import Gemm, Step
from meshloom.ir.layout import dense
from meshloom.ir.ops import OPS
from meshloom.ir.precision import Precision
from meshloom.verify.findings import Refuted, Undecided, require
from meshloom.verify.iteration_domain import Domain, Leaf, active, narrowed, normal, span
from meshloom.verify.mixed_radix import solve, substituted
from meshloom.verify.pieces import (
    Block,
    Piece,
    Sum,
    Terms,
    Triple,
    Value,
    merged,
    minus,
    moved,
    overlaid,
    plus,
    triple,
    volume,
    within,
)
from meshloom.verify.products import Grid, carry
from meshloom.verify.slots import Slots, Use
from meshloom.verify.tiling import Tile, miscounted

T = TypeVar("T")


class Store(NamedTuple):
    """A block that is written to C, at each point of `domain`."""

    stage: str
    access: Access
    domain: Domain
    block: Block


class Tracer:
    """Works out what every write of a phase writes. An operation is traced after those that fill its buffers."""

    def __init__(self, design: Design, gemm: Gemm, phase: Phase) -> None:
        self.gemm, self.phase, self.slots = gemm, phase, Slots(design, phase)
        self.steps = 0
        self._ordered = design.options.ordered_floats and gemm.precision("C").is_float
        self._drivers = {leaf: net.root for net in phase.nets if net.network == "vector" for leaf in net.leaves}
        layouts = {tensor.name: dense(tensor.name, tensor.shape) for tensor in design.tensors} | phase.windows
        storage = gemm.storage
        self._operands = {
            name: layout.tensor
            for name, layout in layouts.items()
            if layout.tensor in storage and storage[layout.tensor].layout == layout
        }
        self._uses = {
            (use.stage, use.leaf.order, id(use.access)): use for uses in self.slots.reads.values() for use in uses
        }
        self._expressions: dict[tuple[object, ...], int] = {}
        self._written: dict[tuple[int, int, int], Block] = {}
        self.gap = cache(lambda tiles: miscounted(tiles, (gemm.k,)))
        """The first k that a sum does not take exactly once."""
        self.result = self._apply(gemm.epilogue, {name: name for name in (*storage, "product")}, "product")
        self.stores: list[Store] = []
        for stage, leaf in self._in_order():
            try:
                self._trace(stage, leaf)
            except (Refuted, Undecided) as fault:
                raise type(fault)(f"stage '{phase.stages[stage].name}' {fault}") from None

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
                for piece in block.pieces:
                    self._check_format(piece.value, buffer.precision, buffer.name)
                self._written[stage, leaf.order, id(write)] = block
            elif self._operands.get(write.box.memory) == "C":
                self.stores.append(Store(self.phase.stages[stage].name, write, domain, block))
            else:
                raise Refuted(f"writes '{write.box.memory}', which is not C as the workload lays it out")

    def _check_format(self, value: Value, held: Precision, buffer: str) -> None:
        """A value is rounded once, as it becomes C."""
        if isinstance(value, str) and value != "product":
            exact = self.gemm.precision(value)
        elif value == self.result:
            exact = self.gemm.precision("C")
        else:
            exact = self.gemm.accumulator.interm_precision
        if held is not exact and (held is not self.gemm.accumulator.interm_precision or held.bits < exact.bits):
            raise Refuted(f"keeps {exact} values as {held} in buffer '{buffer}'")

    def _source(self, pin: Pin, sent: Mapping[Pin, T]) -> T:
        """What the output that drives an input has sent."""
        driver = self._drivers.get(pin)
        if driver is None or driver not in sent:
            raise Refuted(f"sends nothing to input {pin.port} of unit '{self.phase.units[pin.unit].name}'")
        return sent[driver]

    def _move(self, stage: int, leaf: Leaf, move: Move) -> Iterator[tuple[Access, Domain, Block]]:
        @cache
        def sent(domain: Domain) -> dict[Pin, Block]:
            reads = [read for read in move.reads if narrowed(domain, read.when) == domain]
            blocks = {read.pin: self._read(stage, leaf, read, domain) for read in reads}
            for unit in move.through:
                inputs = [self._source(Pin(unit.unit, port), blocks) for port in range(len(unit.inputs))]
                blocks[Pin(unit.unit, 0)] = self._elementwise(unit, inputs)
            return blocks

        if move.through:
            sent(leaf.domain)
        for write in move.writes:
            if (domain := active(leaf, write, True)) is not None:
                yield write, domain, self._source(write.pin, sent(domain))

    def _elementwise(self, unit: Elementwise, inputs: list[Block]) -> Block:
        require(len({block.extent for block in inputs}) == 1, "combines blocks of different sizes")
        pieces = []
        for parts in overlaid(inputs):
            require(len({(part.at, part.terms) for part in parts}) == 1, "combines different elements of its inputs")
            values = {name: part.value for name, part in zip(unit.inputs, parts, strict=True)}
            pieces.append(parts[0]._replace(value=self._apply(unit.steps, values, parts[0].value)))
        return Block(inputs[0].extent, pieces)

    def _apply(self, steps: tuple[Step, ...], inputs: dict[str, Value], last: Value) -> Value:
        """The value of the last step. Equal expressions get one number."""
        values = dict(inputs)
        for step in steps:
            args = [values[arg] if isinstance(arg, str) else (repr(arg),) for arg in step.args]
            key = (step.op, frozenset(args)) if OPS[step.op].commutes and OPS[step.op].func != "FCmp" else None
            last = values[step.name] = self._expressions.setdefault(key or (step.op, *args), len(self._expressions))
        return last

    def _product(self, stage: int, leaf: Leaf, product: Product) -> Iterator[tuple[Access, Domain, Block]]:
        grid = Grid(product, leaf.domain, self._spills(stage, leaf, product), self.gemm.k)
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

        for pin, block in grid.outputs(lambda pin: stream(self._source(pin, reads).pin), addend):
            drained[pin] = block
        read_back = {read.box.memory for read in product.reads} & self.slots.buffers.keys()
        for write in product.writes:
            block, name = self._source(write.pin, drained), write.box.memory
            if name in read_back:
                self._check_format(Sum(()), self.slots.buffers[name].precision, name)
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

    def _finished(self, piece: Piece, domain: Domain) -> Piece:
        assert isinstance(piece.value, Sum)
        if self._ordered:
            rises = all(repeat.stride > 0 for tile in piece.value.tiles for repeat in tile.repeats)
            require(rises, "adds along k in another order than the options ask for")
        value = Sum(piece.value.tiles) if self.gap(piece.value.tiles) else "product"
        shift, terms = _on(piece.terms, domain)
        return Piece(piece.low, piece.high, plus(piece.at, shift), terms, value)

    def _read(self, stage: int, leaf: Leaf, read: Access, domain: Domain) -> Block:
        box = read.box
        name = self._operands.get(box.memory, "C")
        if box.memory not in self.slots.buffers and name == "C":
            raise Refuted(f"reads '{box.memory}', which is not an operand as the workload lays it out")
        require(len(box.extent) == 3, f"reads a box of '{box.memory}' that has not three axes")
        origin = [normal(axis, domain) for axis in box.origin]
        extent, start, terms = triple(box.extent), triple(o.const for o in origin), tuple(o.terms for o in origin)
        if box.memory not in self.slots.buffers:
            return Block(extent, [Piece((0, 0, 0), extent, start, terms, name)])
        low, high = (triple(ends) for ends in zip(*(span(axis, domain) for axis in origin), strict=True))
        use = self._uses[stage, leaf.order, id(read)]
        pieces = []
        for piece in self._contents(use, domain, terms, low, plus(high, extent)):
            # Where the box moves, one piece must lie under all of its path, and moves with it.
            inner = triple(piece.low[axis] if terms[axis] == () else start[axis] for axis in range(3))
            outer = triple(piece.high[axis] if terms[axis] == () else start[axis] + extent[axis] for axis in range(3))
            for axis in range(3):
                if terms[axis] and (piece.low[axis], piece.high[axis]) != (low[axis], high[axis] + extent[axis]):
                    raise Undecided(f"reads '{box.memory}' with a box that moves over the seams of its blocks")
            at = plus(piece.at, minus(inner, piece.low))
            pieces.append(Piece(minus(inner, start), minus(outer, start), at, piece.terms, piece.value))
        return Block(extent, pieces)

    def _contents(self, read: Use, domain: Domain, added: tuple[Terms, ...], low: Triple, high: Triple) -> list[Piece]:
        """What part of the slot holds when it is read, in the reader's counters."""
        name = read.access.box.memory
        writes = self.slots.writes[name]
        one_writer = len({write.stage for write in writes}) == 1
        pieces = []
        for write in writes:
            channel = min(read.blocks.keys() & write.blocks.keys())
            written, wanted = write.blocks[channel], normal(read.blocks[channel], domain)
            (first, last), (least, most) = span(written, write.domain), span(wanted, domain)
            if one_writer and (last < least or most < first):
                continue
            origin = [normal(axis, write.domain) for axis in write.access.box.origin]
            if any(axis.terms for axis in origin):
                raise Undecided(f"reads buffer '{name}', which is filled through a box that moves")
            block = self._written[write.stage, write.leaf.order, id(write.access)]
            for piece in within(moved(block.pieces, triple(axis.const for axis in origin)), low, high):
                solution = solve(written, write.domain, wanted, domain)
                found = None if solution is None else substituted(piece.terms, solution, added, domain)
                if found is None:
                    raise Undecided(f"reads blocks of '{name}' that cannot be matched with the writes")
                pieces.append(Piece(piece.low, piece.high, plus(piece.at, found[0]), found[1], piece.value))
        pieces = merged(pieces)
        if len(pieces) != 1 or volume(pieces[0]) != prod(minus(high, low)):
            tiles = [Tile(minus(piece.low, low), minus(piece.high, piece.low), ()) for piece in pieces]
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
def _on(terms: tuple[Terms, ...], domain: Domain) -> tuple[Triple, tuple[Terms, ...]]:
    """Coordinates on a smaller domain, where some counters have become constants."""
    coordinates = [normal(Affine(0, own), domain) for own in terms]
    return triple(each.const for each in coordinates), tuple(each.terms for each in coordinates)
