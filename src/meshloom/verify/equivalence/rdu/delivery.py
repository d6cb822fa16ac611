"""Each load through a view gets the element that the scalar program reads, and each store reaches its array.

A view of a written array lasts for the whole phase, or else for one tile that meets no other in that array. Either
way it must start with the elements that are loaded before they are stored, see every store that a load may follow,
and write back nothing but what it was given or what was stored.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations, pairwise

from meshloom.design.access import Affine
from meshloom.design.cells import View
from meshloom.design.design import Buffer
from meshloom.verify.equivalence.rdu.datapath import CellLoop, DatapathReader, Touch
from meshloom.verify.equivalence.rdu.dependence import AccessOrder
from meshloom.verify.equivalence.rdu.footprints import Reach, fills, footprint, precedes, weighted
from meshloom.verify.equivalence.rdu.moves import BufferTransfer, Moves
from meshloom.verify.equivalence.rdu.tiles import Tiles, check_counters, iterations, rises, share_of
from meshloom.verify.equivalence.rdu.wires import WireReader
from meshloom.verify.findings import Refuted, Undecided, require
from meshloom.verify.iteration_domain import Domain, normal, runs, span
from meshloom.verify.mixed_radix import solve
from meshloom.verify.slot_ownership import block_number

MAX_SLOTS = 64


@dataclass
class _HeldView:
    """View number `number` of an instance, its buffer, and the places of the accesses that go through it."""

    instance: int
    path: DatapathReader
    number: int
    view: View
    buffer: Buffer
    places: list[int]
    words: dict[Domain, list[tuple[int, int]]] = field(default_factory=dict)

    @property
    def domain(self) -> Domain:
        return self.path.runner.leaf.domain

    @property
    def name(self) -> str:
        return f"buffer '{self.buffer.name}'"


class Delivery:
    """Checks the views of a group of instances. `lost` are the written arrays whose stores do not all reach them.

    The buffers that it has checked are added to `claimed`.
    """

    def __init__(
        self, wires: WireReader, moves: Moves, tiles: Tiles, orders: Sequence[AccessOrder], claimed: set[str]
    ) -> None:
        self.wires, self.moves, self.tiles, self.terms = wires, moves, tiles, tiles.terms
        first = tiles.paths[0]
        self.touches, self.arrays = first.touches, {array.name: array for array in first.context.function.arrays}
        self.written = {touch.array for touch in self.touches if touch.value}
        self.reaches = [footprint(self.terms, each, self.arrays[each.array].shape, tiles.cuts) for each in self.touches]
        self.lost: set[str] = set()
        self._drained: dict[str, list[_HeldView]] = {array: [] for array in self.written}
        for instance, path in enumerate(tiles.paths):
            for number, view in enumerate(path.runner.compute.views):
                if view.buffer is not None:
                    require(view.buffer not in claimed, f"buffer '{view.buffer}' is in two views")
                    claimed.add(view.buffer)
                    self._check_view(self._held(instance, path, number, view, view.buffer))
            self._check_stores(path, orders)
        for drained in filter(None, self._drained.values()):
            self._check_disjoint(drained)

    def _held(self, instance: int, path: DatapathReader, number: int, view: View, name: str) -> _HeldView:
        buffer, array = self.wires.slots.buffers.get(name), self.arrays.get(view.array)
        if buffer is None or array is None or not len(view.origin) == len(buffer.shape) == len(array.shape):
            raise Refuted(f"buffer '{name}' cannot hold a box of '{view.array}'")
        require(buffer.precision is array.precision, f"buffer '{name}' keeps {array.precision} as {buffer.precision}")
        require(1 <= view.slots <= min(buffer.depth, MAX_SLOTS), f"a view has more slots than buffer '{name}'")
        check_counters([*view.origin, view.slot], path.runner)
        places = [at for at, touch in enumerate(path.touches) if any(step.view == number for step in touch.steps)]
        return _HeldView(instance, path, number, view, buffer, places)

    def _check_view(self, held: _HeldView) -> None:
        view, name = held.view, held.buffer.name
        filling, draining = self.moves.fills.get(name, []), self.moves.drains.get(name, [])
        for transfer in (*filling, *draining):
            require(
                transfer.array == view.array, f"{held.name} stands for '{view.array}', but moves '{transfer.array}'"
            )
        self._words(held, held.domain)
        if view.array in self.written:
            self._check_lifetime(held, filling, draining)
        require(len(draining) <= (view.array in self.written), f"{held.name} is written back to '{view.array}' wrongly")
        if filling:
            self._check_filled(held, filling, whole=bool(draining))
        else:
            self._check_fresh(held)
        for drain in draining:
            self._check_drained(held, drain, bool(filling))

    def _words(self, held: _HeldView, domain: Domain) -> list[tuple[int, int]]:
        """The first and the last word that the accesses touch, on each axis of the view."""
        if domain not in held.words:
            held.words[domain] = self._touched_words(held, domain)
        return held.words[domain]

    def _touched_words(self, held: _HeldView, domain: Domain) -> list[tuple[int, int]]:
        found, chunks, live = [], self.tiles.chunks[held.instance], list(self._live(held.places))
        for axis, (origin, size) in enumerate(zip(held.view.origin, held.buffer.shape, strict=True)):
            ranges = [self.reaches[place][axis].within(origin, chunks, domain) for place in live]
            low, high = min((each[0] for each in ranges), default=0), max((each[1] for each in ranges), default=-1)
            if low < 0 or high >= size * (1 if axis else held.view.slots):
                raise Undecided(f"an access to '{held.view.array}' may fall outside {held.name}")
            found.append((low, high))
        return found

    def _live(self, places: Sequence[int]) -> Iterator[int]:
        """Those accesses that can be made, at an index inside their array."""
        for place in places:
            made = self.terms.zero not in self.touches[place].conditions
            if made and all(reach.first <= reach.last for reach in self.reaches[place]):
                yield place

    def _block(self, held: _HeldView, transfer: BufferTransfer, writing: bool, ahead: int = 0) -> tuple[Affine, Affine]:
        """The number of the block in the view's slot, to the cells and to a move, on a channel between them."""
        runner = held.path.runner
        slot = Affine(held.view.slot.const + ahead, held.view.slot.terms)
        for number, theirs in transfer.use.blocks.items():
            channel = self.wires.phase.channels[number]
            if runner.stage == channel.writer if writing else runner.stage in channel.readers:
                end = self.wires.slots.ends[runner.stage][number, writing]
                if (own := block_number(end, runner.leaf.order, held.domain, slot, held.buffer.depth)) is not None:
                    return normal(own, held.domain), theirs
        raise Refuted(
            f"stage '{runner.name}' uses a slot of {held.name} for which it holds no {'credit' if writing else 'token'}"
        )

    def _check_lifetime(self, held: _HeldView, filling: list[BufferTransfer], draining: list[BufferTransfer]) -> None:
        view, domain = held.view, held.domain
        blocks = {self._block(held, each, writing=False)[0] for each in filling}
        blocks |= {self._block(held, each, writing=True)[0] for each in draining}
        require(len(blocks) <= 1, f"stage '{held.path.runner.name}' fills and drains {held.name} out of step")
        block = blocks.pop() if blocks else normal(view.slot, domain)
        if view.slots > 1:
            raise Undecided(f"{held.name} is a line buffer of the written array '{view.array}'")
        if not block.terms and not any(normal(axis, domain).terms for axis in view.origin):
            return
        if view.array in self.tiles.crossed or not rises(block, domain):
            raise Undecided(f"{held.name} holds '{view.array}' a tile at a time, but tiles may meet in that array")
        if not (filling or draining):
            self._check_reuse(held, block)

    def _check_reuse(self, held: _HeldView, slot: Affine) -> None:
        """With no channel to guard it, a slot must not be written again while an earlier run still uses it."""
        (low, high), compute, depth = span(slot, held.domain), held.path.runner.compute, held.buffer.depth
        times = [step.time for at in held.places for step in held.path.touches[at].steps if step.view == held.number]
        if high - low < depth or not times:
            return
        tops = [level for level in held.path.levels if level.is_outermost]
        run = compute.ii + sum(self._least_cycles(held.path, top) for top in tops)
        apart = compute.ii + (depth - 1) * run
        if high - low + 1 != runs(held.domain) or max(times) - min(times) >= apart:
            raise Undecided(f"a slot of {held.name} may be written while an earlier tile still uses it")

    def _least_cycles(self, path: DatapathReader, level: CellLoop) -> int:
        """How far a loop advances the clock, at least, in a run that is not its stage's last."""
        count = iterations(level.counter) if level.entered is self.terms.one else 0
        if count and (share := share_of(level)):
            is_only_cut = [cut.depth for cut in self.tiles.cuts] == [len(level.around)]
            count = min(count, share.size if is_only_cut else count % share.size or share.size)
        trips = -(-(count or 0) // level.lanes)
        inner = sum(self._least_cycles(path, each) for each in path.levels if each.around[-1:] == (level,))
        return max(0, trips - 1) * level.step.ii + trips * inner

    def _check_filled(self, held: _HeldView, filling: list[BufferTransfer], whole: bool) -> None:
        """Each block that the cells see was filled by one move, with the elements that the view says."""
        shape = self.arrays[held.view.array].shape
        if any(fill.window != tuple((0, size - 1) for size in shape) for fill in filling):
            raise Undecided(f"{held.name} is filled from only a part of '{held.view.array}'")
        rows = held.buffer.shape[0]
        for ahead in range(held.view.slots):
            origin = (weighted([(held.view.origin[0], 1), (Affine(rows), ahead)]), *held.view.origin[1:])
            blocks = [(fill, *self._block(held, fill, False, ahead)) for fill in filling]
            for domain in _first_apart(held.domain, len(filling) - 1) if len(filling) > 1 else [held.domain]:
                (low, high), *rest = (
                    [(0, size - 1) for size in held.buffer.shape] if whole else self._words(held, domain)
                )
                wanted = [(max(low - ahead * rows, 0), min(high - ahead * rows, rows - 1)), *rest]
                if all(low <= high for low, high in wanted):
                    _check_source(held, blocks, origin, wanted, domain)

    def _check_fresh(self, held: _HeldView) -> None:
        """A buffer that is never filled holds only what was stored in it."""
        stores = [place for place in held.places if self.touches[place].value]
        shape = self.arrays[held.view.array].shape
        for load in self._live([place for place in held.places if place not in stores]):
            if not any(
                at < load and precedes(self.terms, self.touches[at], self.touches[load], shape) for at in stores
            ):
                raise Undecided(f"{held.name} is never filled, and a load may come before the store of its element")

    def _check_drained(self, held: _HeldView, drain: BufferTransfer, is_filled: bool) -> None:
        """Each block is written back once, whole, to where the view says. The window holds all that is stored, and
        unless the buffer was filled, no more."""
        array, domain = held.view.array, held.domain
        own, theirs = self._block(held, drain, writing=True)
        once = runs(drain.domain) == (runs(domain) if own.terms else 1)
        whole = drain.words == [(0, size - 1) for size in held.buffer.shape]
        right = once and whole and _moves_box(drain, theirs, own, held.view.origin, domain)
        require(right, f"{held.name} is not written back to the elements of '{array}' that it holds")
        stores = [place for place, touch in enumerate(self.touches) if touch.value and touch.array == array]
        require(set(stores) <= set(held.places), f"{held.name} is written back, but misses a store to '{array}'")
        for place in self._live(stores):
            for reach, (first, last) in zip(self.reaches[place], drain.window, strict=True):
                if reach.first < first or last < reach.last:
                    raise Undecided(f"a store to '{array}' may fall outside the window that is written back")
        if not is_filled and not fills(self.terms, [self.touches[place] for place in stores], drain.window):
            raise Undecided(f"{held.name} may write back words that were neither filled nor stored")
        self._drained[array].append(held)

    def _check_stores(self, path: DatapathReader, orders: Sequence[AccessOrder]) -> None:
        for order in orders:
            store, load = path.touches[order.before], path.touches[order.after]
            if store.value and not load.value and not memories(path, load) <= memories(path, store):
                raise Undecided(f"a load of '{load.array}' may miss a store, which goes to another copy")
        for array, drained in self._drained.items():
            direct = [None in memories(path, touch) for touch in path.touches if touch.value and touch.array == array]
            drains = sum(held.path is path for held in drained)
            require(drains + any(direct) <= 1, f"stage '{path.runner.name}' writes '{array}' in two ways")
            if not (drains or all(direct)):
                self.lost.add(array)

    def _check_disjoint(self, drained: list[_HeldView]) -> None:
        """No two blocks are written back to one element: along some axis, each cut moves the box by its length."""
        first, cuts = drained[0], self.tiles.cuts
        array, shape = first.view.array, first.buffer.shape
        if all(runs(self.moves.drains[held.buffer.name][0].domain) == 1 for held in drained) and _are_apart(drained):
            return
        store = next(place for place in first.places if self.touches[place].value)
        alike = len(drained) == len(self.tiles.paths) and all(held.buffer.shape == shape for held in drained)
        apart = {
            cut
            for axis, reach in enumerate(self.reaches[store])
            for cut in range(len(cuts))
            if _moves_alone(reach, cut) >= shape[axis] and self._follows(drained, axis, reach)
        }
        if not (alike and cuts and len(apart) == len(cuts)):
            raise Undecided(f"two tiles may write back the same element of '{array}'")

    def _follows(self, drained: list[_HeldView], axis: int, reach: Reach) -> bool:
        """Whether, on one axis, the box of every run and instance moves just as a store's indexes do."""
        offsets = {
            normal(reach.offset(held.view.origin[axis], self.tiles.chunks[held.instance]), held.domain)
            for held in drained
        }
        return len(offsets) == 1 and not offsets.pop().terms


def _are_apart(views: list[_HeldView]) -> bool:
    """Whether their boxes stay where they are, and no two of them meet."""
    corners = [[normal(axis, held.domain) for axis in held.view.origin] for held in views]
    if len(views) > 1 and any(axis.terms for corner in corners for axis in corner):
        return False
    boxes = (
        [(axis.const, axis.const + size) for axis, size in zip(corner, held.buffer.shape, strict=True)]
        for corner, held in zip(corners, views, strict=True)
    )
    return all(any(a[1] <= b[0] or b[1] <= a[0] for a, b in zip(*pair, strict=True)) for pair in combinations(boxes, 2))


def memories(path: DatapathReader, touch: Touch) -> set[str | None]:
    """The buffers that an access uses, with None for DRAM."""
    return {path.runner.compute.views[step.view].buffer for step in touch.steps}


def _moves_alone(reach: Reach, cut: int) -> int:
    """How far one cut moves an axis that no other cut moves."""
    return abs(reach.motion[cut]) if sum(map(bool, reach.motion)) == 1 else 0


def _first_apart(domain: Domain, count: int) -> list[Domain]:
    """So many first blocks of a line buffer come from moves of their own, so as many runs are taken apart."""
    for at, axis in enumerate(domain):
        if axis.size > 1:
            edges = [*range(axis.start, min(axis.start + count + 1, axis.stop)), axis.stop]
            return [(*domain[:at], axis._replace(start=a, stop=b), *domain[at + 1 :]) for a, b in pairwise(edges)]
    return [domain]


def _check_source(
    held: _HeldView,
    blocks: list[tuple[BufferTransfer, Affine, Affine]],
    origin: tuple[Affine, ...],
    wanted: list[tuple[int, int]],
    domain: Domain,
) -> None:
    """Just one move fills the blocks seen on `domain`, and it puts the right elements in the `wanted` words."""
    writers = []
    for fill, own, theirs in blocks:
        (first, last), (least, most) = span(theirs, fill.domain), span(own, domain)
        if fill.use.stage != blocks[0][0].use.stage or (first <= most and least <= last):
            writers.append((fill, own, theirs))
    if len(writers) == 1:
        fill, own, theirs = writers[0]
        covered = all(
            first <= low and high <= last for (first, last), (low, high) in zip(fill.words, wanted, strict=True)
        )
        if covered and _moves_box(fill, theirs, own, origin, domain):
            return
    raise Refuted(f"{held.name} is not filled with the elements of '{held.view.array}' that its view names")


def _moves_box(
    transfer: BufferTransfer, theirs: Affine, own: Affine, origin: tuple[Affine, ...], domain: Domain
) -> bool:
    """Whether a move handles each of the cells' blocks, and takes its first word for the element at `origin`."""
    solution = solve(normal(theirs, transfer.domain), transfer.domain, normal(own, domain), domain)
    if solution is None:
        return False
    counters = dict(solution)
    for moved, seen in zip(transfer.origin, origin, strict=True):
        if any(counter not in counters for counter, _ in moved.terms):
            return False
        there = weighted([(Affine(moved.const), 1), *((counters[name], weight) for name, weight in moved.terms)])
        if normal(there, domain) != normal(seen, domain):
            return False
    return True
