"""Perfect loop nests over a shape, and whether one may read what it has already overwritten."""

from collections.abc import Callable, Sequence

from meshloom.errors import Span
from meshloom.frontend.core.code import Code
from meshloom.frontend.core.extents import Extents
from meshloom.frontend.core.terms import ONE, ZERO, fold
from meshloom.frontend.core.values import ElementIndexes
from meshloom.ir import walk
from meshloom.ir.function import Apply, Const, Expr, For, Load, Stmt, Store, Var
from meshloom.ir.walk import Body


def nest(code: Code, shape: ElementIndexes, body: Callable[[ElementIndexes], None], span: Span) -> None:
    """Runs `body` at every index of `shape`, in row-major order. An axis of one element gets no loop."""
    index = tuple(ZERO if extent == ONE else _counter(code, extent) for extent in shape)
    with code.writing([]) as statements:
        body(index)
    made: Body = tuple(statements)
    for counter, extent in reversed([*zip(index, shape, strict=True)]):
        if isinstance(counter, Var):
            made = (_loop(code, counter, extent, made, span),)
    code.emit(*made)


def _counter(code: Code, extent: Expr) -> Var:
    counter = Var(code.fresh("i"), "int")
    code.counters[counter.name] = ZERO, extent, 1
    return counter


def _loop(code: Code, counter: Var, extent: Expr, body: Body, span: Span) -> For:
    """A counter that a reshape divides by a constant becomes two, which makes its indexes affine."""
    divisors = [
        int(part.args[1].value)
        for part in walk.parts(*walk.expressions(body))
        if isinstance(part, Apply) and part.op in ("floordiv", "mod")
        if part.args[0] == counter and isinstance(part.args[1], Const) and part.args[1].value > 1
    ]
    if not divisors or not isinstance(extent, Const) or extent.value % (size := min(divisors)):
        return For(counter.name, ZERO, extent, 1, body, span)
    rows = Const(extent.value // size)
    high, low = _counter(code, rows), _counter(code, Const(size))

    def split(node: Expr) -> Expr:
        match node:
            case Apply("floordiv" | "mod" as op, (dividend, Const(value))) if dividend == counter and value == size:
                return high if op == "floordiv" else low
            case Apply() | Load():
                return walk.with_children(node, split)
        return fold("add", span, fold("mul", span, high, Const(size)), low) if node == counter else node

    return _loop(code, high, rows, (For(low.name, ZERO, Const(size), 1, walk.rewritten(body, split), span),), span)


def overlapping(code: Code, index: ElementIndexes, body: Sequence[Stmt], span: Span) -> list[Load]:
    """The loads of `body`, which ends with its one store, that may read at one `index` what it stores at another."""
    store = body[-1]
    assert isinstance(store, Store)
    loads = [
        part for part in walk.parts(*walk.expressions(body)) if isinstance(part, Load) and part.array == store.array
    ]
    if not loads:
        return []
    extents = Extents(code, span)
    counters = {counter.name for counter in index if isinstance(counter, Var)}
    stored = [extents.simplest(at) for at in store.index]
    if not code.is_settled(*stored) or (walk.reads(*stored) & walk.writes(body)):
        return loads
    others = {name: _counter(code, code.counters[name][1]) for name in sorted(counters)}
    elsewhere = [walk.substitute(at, others) for at in stored]

    def is_safe(load: Load) -> bool:
        loaded = [extents.simplest(at) for at in load.index]
        pinned = [
            walk.reads(ours) & counters
            for ours, theirs in zip(loaded, stored, strict=True)
            if ours == theirs and extents.form(ours) is not None
        ]
        if loaded == stored or all({name} in pinned for name in counters):
            return True
        return any(
            code.is_settled(ours) and extents.never_meet(ours, at) for ours, at in zip(loaded, elsewhere, strict=True)
        )

    return [load for load in loads if not is_safe(load)]
