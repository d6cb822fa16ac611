"""The runs of a phase's instances take each iteration once, in an order that breaks no dependence."""

from collections.abc import Sequence
from typing import NamedTuple

from meshloom.design.access import Affine
from meshloom.design.cells import Count, Share
from meshloom.verify.equivalence.algebra import Terms
from meshloom.verify.equivalence.rdu.datapath import CellLoop, DatapathReader
from meshloom.verify.equivalence.rdu.dependence import conflicts, may_cross
from meshloom.verify.equivalence.rdu.lanes import observed, steering
from meshloom.verify.equivalence.rdu.wires import Runner
from meshloom.verify.equivalence.summary import BodySummary, CounterSymbol, LoopSummary, is_scalar
from meshloom.verify.equivalence.terms import own_symbol, symbols_of
from meshloom.verify.findings import Refuted, Undecided, require
from meshloom.verify.iteration_domain import Domain, normal, runs, span
from meshloom.verify.tiling import miscounted, swept


class ChunkedLoop(NamedTuple):
    """The loops at `depth` of each fused nest run from `start` in several chunks of `size`."""

    depth: int
    start: int
    step: int
    size: int


def share_of(level: CellLoop) -> Share | None:
    return level.step.share if isinstance(level.step, Count) else None


def iterations(counter: CounterSymbol | None) -> int | None:
    """None unless the bounds are constants."""
    if counter is None or counter.start.op != "const" or counter.stop.op != "const":
        return None
    return max(0, -int((counter.start.data - counter.stop.data) // counter.step))


def _chain(path: DatapathReader, top: CellLoop) -> list[tuple[CellLoop, Share]]:
    """A top-level loop and the shared loops in it, each right inside the one before."""
    chain = [(level, share) for level in path.levels if (share := share_of(level)) and top in (level, *level.around)]
    if not chain or any(level.around != tuple(each for each, _ in chain[:at]) for at, (level, _) in enumerate(chain)):
        raise Undecided(f"{top.name} is not cut into chunks as one nest, but its stage's other loops are")
    return chain


def _values(counter: CounterSymbol | None) -> object:
    """Equal for counters that take the same values, though a step may take them past different stops."""
    if counter is None:
        return None
    count = iterations(counter)
    return counter.start, counter.step, (counter.stop,) if count is None else count


def _shares(path: DatapathReader) -> list[Share]:
    """The share at each depth, which fused nests have in common with their ranges."""
    forms = {
        tuple((share, _values(level.counter)) for level, share in _chain(path, top))
        for top in path.levels
        if top.is_outermost
    }
    if len(forms) > 1:
        raise Undecided("fused loops differ in their ranges or their chunks")
    return [share for share, *_ in forms.pop()]


class Tiles:
    """`cuts` are the depths that have several chunks, and `chunks[instance]` the number that a run takes at each.

    The arrays in `crossed` may pass a value from one tile to another, so the tiles are known to run in order.
    """

    def __init__(self, terms: Terms, paths: Sequence[DatapathReader]) -> None:
        self.terms, self.paths = terms, paths
        self.cuts: list[ChunkedLoop] = []
        self.chunks: list[list[Affine]] = [[] for _ in paths]
        self.crossed: set[str] = set()
        first = paths[0]
        if not any(map(share_of, first.levels)):
            require(runs(first.runner.leaf.domain) == 1, f"stage '{first.runner.name}' runs its loops more than once")
            return
        shares = [_shares(path) for path in paths]
        if len({tuple((share.size, share.every) for share in own) for own in shares}) > 1:
            raise Undecided("the instances differ in the size of their chunks")
        require(all(share.size > 0 for share in shares[0]), "a loop is cut into chunks of no iterations")
        for path, own in zip(paths, shares, strict=True):
            check_counters([share.chunk for share in own], path.runner)
        depths = self._dealt(shares) if any(share.every for share in shares[0]) else self._counted(shares)
        if depths:
            self._check_apart(depths)

    def _dealt(self, shares: list[list[Share]]) -> list[int]:
        """Instance p of P takes the chunks p, p + P and so on, however many there turn out to be."""
        every = shares[0][0].every
        firsts = sorted(
            normal(own[0].chunk, path.runner.leaf.domain).const for own, path in zip(shares, self.paths, strict=True)
        )
        once = all(runs(path.runner.leaf.domain) == 1 for path in self.paths)
        dealt = once and len(shares[0]) == 1 and every == len(firsts) and firsts == list(range(every))
        require(dealt, "the instances do not take each chunk of their loop once")
        return [0]

    def _counted(self, shares: list[list[Share]]) -> list[int]:
        first = self.paths[0]
        totals = []
        for depth, (level, share) in enumerate(_chain(first, first.levels[0])):
            count = iterations(level.counter)
            if count is None or level.counter is None:
                raise Undecided(f"{level.name} is cut into a fixed number of chunks, but its bounds are not fixed")
            totals.append(max(1, -(-count // share.size)))
            if totals[-1] > 1:
                self.cuts.append(ChunkedLoop(depth, level.counter.start.data, level.counter.step, share.size))
        tiles = []
        for number, (path, own) in enumerate(zip(self.paths, shares, strict=True)):
            domain = path.runner.leaf.domain
            chunks = [normal(share.chunk, domain) for share in own]
            for chunk, total in zip(chunks, totals, strict=True):
                low, high = span(chunk, domain)
                require(low >= 0 and high < total, f"stage '{path.runner.name}' takes a chunk that its loop lacks")
            if max(totals[1:], default=1) == 1 and not rises(chunks[0], domain):
                raise Undecided(f"stage '{path.runner.name}' does not take its chunks in order")
            self.chunks[number] = [chunks[cut.depth] for cut in self.cuts]
            tiles.append(swept(chunks, (1,) * len(chunks), domain, "one counter moves the chunks of two loops"))
        if wrong := miscounted(tiles, tuple(totals)):
            raise Refuted(f"chunk {list(wrong[0])} of {first.levels[0].name} is run {wrong[1]} times")
        return [cut.depth for cut in self.cuts]

    def _check_apart(self, depths: list[int]) -> None:
        first, deepest = self.paths[0], depths[-1]
        tops = [level for level in first.levels if level.is_outermost]
        written = {touch.array for touch in first.touches if touch.value}
        for touch in first.touches:
            if touch.array in written and (len(touch.levels) <= deepest or not share_of(touch.levels[deepest])):
                raise Undecided(f"'{touch.array}' is written, and is used outside the loops that are cut")
        for top, loop in zip(tops, first.body.loops, strict=True):
            self._check_alone(top, loop)
            for _ in range(deepest):
                loop = self._passed_through(top, loop)
        varying = sum(top.inside for top in tops)
        for a, b in ((first.touches[x], first.touches[y]) for x, y in conflicts(first.touches)):
            counters = ((a.levels[depth].counter, b.levels[depth].counter) for depth in depths)
            if any(may_cross(self.terms, a, b, *pair, varying) for pair in counters):
                self.crossed.add(a.array)
        if self.crossed and (len(self.paths) > 1 or len(tops) > 1 or deepest > 0):
            raise Undecided(f"two tiles may meet in '{min(self.crossed)}', and they do not keep the source's order")

    def _check_alone(self, top: CellLoop, loop: LoopSummary) -> None:
        """A loop's result is whole only after the last run, so nothing that each run does may depend on it."""
        first = self.paths[0]
        finals = sum(own_symbol(register.final) for register in loop.registers if is_scalar(register.final))
        if symbols_of(observed(first.body, [touch for touch in first.touches if touch.levels])) & finals:
            raise Undecided(f"the result of {top.name} is used before its last chunk has run")

    def _passed_through(self, top: CellLoop, outer: LoopSummary) -> LoopSummary:
        """The one loop in `outer`. It is entered again for each of its chunks, so all that `outer` may do is to
        gather what it gathers."""
        if len(outer.body.loops) != 1 or outer.body.checks:
            raise Undecided(f"{top.name} is cut at two depths, but is no perfect nest")
        inner = outer.body.loops[0]
        gathered = {(each.reduces, each.after) for each in inner.registers if each.reduces}
        scalars = [each for each in (*outer.registers, *inner.registers) if is_scalar(each.now)]
        carried = symbols_of(each.now for each in scalars)
        passes = all((each.reduces, each.element) in gathered for each in outer.registers if is_scalar(each.now))
        touches = [touch for touch in self.paths[0].touches if touch.levels[:1] == (top,)]
        used = [*observed(BodySummary([], inner.body.checks), touches), *observed(inner.body, []), *steering(inner)]
        used += [each.element or each.now for each in inner.registers if is_scalar(each.now)]
        if not passes or symbols_of(used) & carried:
            raise Undecided(f"{top.name} is cut at two depths, but carries more than a reduction")
        return inner


def check_counters(addresses: Sequence[Affine], runner: Runner) -> None:
    used = {counter for address in addresses for counter, _ in address.terms}
    require(
        used <= {axis.counter for axis in runner.leaf.domain}, f"stage '{runner.name}' uses a counter outside its loop"
    )


def rises(number: Affine, domain: Domain) -> bool:
    """Whether a number grows from each point of a domain to the next."""
    weights, reach = dict(normal(number, domain).terms), 0
    for axis in reversed(domain):
        if axis.size > 1:
            if weights.get(axis.counter, 0) <= reach:
                return False
            reach += weights[axis.counter] * (axis.size - 1)
    return True
