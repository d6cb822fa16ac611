"""What a loop leaves in the buffers that it carries from one iteration to the next.

The body has been followed once, with a symbol for what each such buffer held before. An update that combines that
symbol with a block of one dimension makes a fold over all of it.

One more pattern is online softmax. While m is raised to m', a sum s becomes s * exp(m - m') + sum(exp(x - m') * w). By
induction s is then always the sum so far of exp(x - m) * w with the present m, whatever values m took on the way.

An iteration may be left out where a mask hides all of its block, so that each fold would stay as it is.
"""

from collections import Counter
from math import isfinite

from meshloom.design.access import Affine
from meshloom.design.program import Loop
from meshloom.design.tensix_groups import FloatImmediate
from meshloom.ir.ops import IDENTITIES
from meshloom.target.tensix import TILE
from meshloom.verify.findings import Refuted, require
from meshloom.verify.tensix.groups.blocks import BlockSpace, TermBlock, together

BELOW_BF16 = -3.39e38
"""No finite bf16 number is lower, so a maximum may start from here."""
HIDDEN_SCORE = -1e30


def after(
    loop: Loop, space: BlockSpace, states: list[tuple[int, TermBlock, TermBlock]], margins: list[list[Affine]]
) -> list[TermBlock]:
    """Each state is a buffer's symbol, its block before the loop, and its block after an iteration. The `margins` get
    lists of forms of the arguments. One of each list must be no less than 0 on every core."""
    symbols, found = space.symbols, dict[int, TermBlock]()
    own = frozenset(symbol for symbol, _, _ in states)
    peaks: dict[int, tuple[int, int]] = {}
    for symbol, start, update in sorted(states, key=lambda state: len(symbols.carried[state[2].term] & own)):
        dimension = _dimension(loop, space, update)
        op, _, args = symbols.forms[update.term]
        rest = symbols.summands(update.term) if op == "fadd" else Counter(args)
        rescaled = [
            (each, peak)
            for peak, (before, _) in peaks.items()
            if (each := _rescaled(space, symbol, before, peak)) in rest
        ]
        kept = rescaled[0][0] if rescaled else symbol
        require(
            op in IDENTITIES and rest[kept] == 1 and rest.total() > 1, "carries a value round a loop that is no fold"
        )
        rest -= Counter([kept])
        body = _body(space, op, dimension, symbols.total(rest) if op == "fadd" else next(iter(rest)))
        if rescaled:
            require(op == "fadd" and start.term == symbols.zero, "rescales a sum that does not start from zero")
            body = _at_last(space, body, rescaled[0][1], peaks[rescaled[0][1]][1])
        require(own.isdisjoint(symbols.carried[body]), "folds values that depend on the fold so far")
        margins += (_margins(space, guard, _hiding(space, op, body), update) for guard in loop.guards)
        total = symbols.fold(op, frozenset([dimension]), body)
        value, at = _started(space, op, start.term, total), {n: at for n, at in update.at.items() if n != dimension}
        found[symbol] = together(value, start, update._replace(at=at))
        kind, first, _ = symbols.forms[start.term]
        if op == "fmax" and kind == "literal" and isfinite(first.value):
            peaks[update.term] = symbol, value
    return [found[symbol] for symbol, _, _ in states]


def _hiding(space: BlockSpace, op: str, body: int) -> frozenset[Affine]:
    """The tests outside which a term adds nothing to its fold: it is a hidden score, or has its exp as a factor."""
    forms = space.symbols.forms
    scores = [body] * (op == "fmax")
    for factor in (forms[body][2] if forms[body][0] == "fmul" else (body,)) if op == "fadd" else ():
        if forms[factor][0] == "exp" and (shifted := forms[forms[factor][2][0]])[0] == "fsub":
            peaks = (shifted[2][1], *forms[shifted[2][1]][2] * (forms[shifted[2][1]][0] == "fmax"))
            score = shifted[2][0]
            scores += [score] * any(
                forms[each][0] == "fold" and forms[each][1][0] == "fmax" and forms[each][2] == (score,)
                for each in peaks
            )
    for kind, _, args in (forms[each] for each in scores):
        if (
            kind == "fselect"
            and forms[args[2]][0] == "literal"
            and not (fill := forms[args[2]][1]).scalar
            and fill.value <= HIDDEN_SCORE
        ):
            return space.symbols.tests.get(args[0], frozenset())
    return frozenset()


def _margins(space: BlockSpace, guard: Affine, tests: frozenset[Affine], block: TermBlock) -> list[Affine]:
    """How far a guard lies above the largest value that each test has in the block."""
    found = []
    for test in tests:
        largest = test
        for dimension, origin in block.at.items():
            side, name = space.blocks[dimension] * TILE or 1, f"#{dimension}"
            largest = largest.substituted({name: origin.times(side).shifted((side - 1) * (test.coefficient(name) > 0))})
        found.append(guard.plus(largest, -1))
    return found


def _started(space: BlockSpace, op: str, start: int, total: int) -> int:
    """A fold from `start`. Where the source does not guard a maximum, one from the lowest number stands for it: the two
    differ only if every term is minus infinity."""
    kind, first, _ = space.symbols.forms[start]
    if kind == "literal" and first == FloatImmediate.of(IDENTITIES[op]):
        return total
    lowest = kind == "literal" and op == "fmax" and first.value <= BELOW_BF16
    return total if lowest and not space.symbols.has(op, start, total) else space.symbols.apply(op, start, total)


def _dimension(loop: Loop, space: BlockSpace, update: TermBlock) -> int:
    moved = [each for each, place in update.at.items() if loop.counter in dict(place.terms)]
    whole = len(moved) == 1 and (update.at[moved[0]], space.count(moved[0])) == (
        Affine(0, ((loop.counter, 1),)),
        loop.count,
    )
    require(whole, "has a fold that does not take each block of one dimension once")
    return moved[0]


def _body(space: BlockSpace, op: str, dimension: int, step: int) -> int:
    """What is folded. Along a tiled dimension, an iteration must already have folded its own block."""
    if not space.blocks[dimension]:
        return step
    kind, detail, args = space.symbols.forms[step]
    require((kind, detail) == ("part", (op, dimension)), "carries blocks round a loop without folding their elements")
    return args[0]


def _rescaled(space: BlockSpace, symbol: int, before: int, now: int) -> int:
    apply = space.symbols.apply
    return apply("fmul", symbol, apply("exp", apply("fsub", before, now)))


def _at_last(space: BlockSpace, body: int, now: int, last: int) -> int:
    """A term exp(x - now) * w, with the last maximum in place of the present one."""
    symbols = space.symbols
    op, _, args = symbols.forms[body]
    for power, *weight in (args, args[::-1]) if op == "fmul" else ((body,),):
        kind, _, inner = symbols.forms[power]
        if kind == "exp" and (shifted := symbols.forms[inner[0]])[0] == "fsub" and shifted[2][1] == now:
            power = symbols.apply("exp", symbols.apply("fsub", shifted[2][0], last))
            return symbols.apply("fmul", power, *weight) if weight else power
    raise Refuted("rescales a sum whose terms do not shrink with the maximum")
