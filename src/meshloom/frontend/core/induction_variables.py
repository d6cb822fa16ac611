"""Variables that are stepped by hand: a While that counts becomes a For, and a cursor a linear index."""

from collections.abc import Callable
from functools import partial

from meshloom.errors import Span
from meshloom.frontend.core.terms import ONE, ZERO, can_fail, fold, negated, trip_count
from meshloom.ir import walk
from meshloom.ir.affine import linear, single, spelled
from meshloom.ir.function import Apply, Assign, Check, Const, Expr, For, If, Stmt, Var, While
from meshloom.ir.limits import WRONG_WAY
from meshloom.ir.walk import Body

Fresh = Callable[[str], str]


def _step(statement: Stmt, name: str) -> int | None:
    """c, if the statement is `name = name + c`, or a branch that adds c on both sides."""
    if isinstance(statement, If) and name in walk.writes([statement]):
        stride = _stride(statement.then, name)
        return stride if stride is not None and stride == _stride(statement.otherwise, name) else None
    if isinstance(statement, Assign) and statement.target.name == name and (form := linear(statement.value)):
        return form.plus(single(name), -1).constant
    return None


def _stride(body: Body, name: str) -> int | None:
    """What an iteration adds to a variable, if that is always the same."""
    steps = [_step(statement, name) for statement in body]
    if name in walk.writes(statement for statement, step in zip(body, steps, strict=True) if step is None):
        return None
    return sum(step for step in steps if step is not None)


def _unstepped(body: Body, name: str, value: Expr) -> Body:
    """The body without its steps of a variable whose value at the start of an iteration is `value`."""
    kept: list[Stmt] = []
    offset = 0
    for statement in body:
        now = fold("add", statement.span, value, Const(offset))
        if (step := _step(statement, name)) is None:
            kept += walk.rewritten((statement,), partial(walk.substitute, values={name: now}))
            continue
        if isinstance(statement, If):
            tested = walk.with_operands(statement, partial(walk.substitute, values={name: now}))
            kept.append(walk.with_blocks(tested, partial(_unstepped, name=name, value=now)))
        offset += step
    return tuple(kept)


def _advanced(counter: Var, stride: int, iterations: Expr, span: Span) -> Assign:
    return Assign(counter, fold("add", span, counter, fold("mul", span, iterations, Const(stride))), span)


def count_whiles(body: Body, fresh: Fresh) -> Body:
    made: list[Stmt] = []
    for statement in body:
        statement = walk.with_blocks(statement, partial(count_whiles, fresh=fresh))
        made += _counted(statement, fresh) if isinstance(statement, While) else (statement,)
    return tuple(made)


def _counted(loop: While, fresh: Fresh) -> Body:
    written = walk.writes(loop.body)
    test = _one_test(loop.condition, written)
    if not isinstance(test, Apply) or test.op not in ("lt", "le", "ne"):
        return (loop,)
    counted = _by_counter(loop, test, written, fresh) if test.op != "ne" else None
    return counted or _by_gap(loop, test, written, fresh) or (loop,)


def _one_test(test: Expr, written: set[str]) -> Expr:
    """`i < a and i < b` is `i < min(a, b)`."""
    match test:
        case Apply("select", (first, Const(1), Const(0))):
            return _one_test(first, written)
        case Apply("select", (first, Apply("lt" | "le" as op, (counter, bound)), Const(0))):
            one = _one_test(first, written)
            same = isinstance(one, Apply) and one.op == op and isinstance(counter, Var) and one.args[0] == counter
            if same and isinstance(one, Apply) and not can_fail(bound) and not written & walk.reads(bound):
                return Apply(op, (counter, fold("min", one.span, one.args[1], bound)), one.span)
    return test


def _by_gap(loop: While, test: Apply, written: set[str], fresh: Fresh) -> Body | None:
    """A test whose sides draw together evenly, such as `i < j`, `2 * i < n` or `i != n`, runs over its iterations."""
    span, (left, right) = loop.span, map(linear, test.args)
    if left is None or right is None:
        return None
    gap = right.plus(left, -1)
    strides = {name: _stride(loop.body, name) for name in sorted(written.intersection(gap.unknowns))}
    closing = -sum(gap.coefficient(name) * (stride or 0) for name, stride in strides.items())
    if test.op == "ne" and closing < 0:
        gap, closing = gap.times(-1), -closing
    if None in strides.values() or closing <= 0 or (test.op == "ne" and closing != 1):
        return None
    distance = spelled(gap.shifted(int(test.op == "le")), span)
    iteration, iterations = Var(fresh("iteration"), "int"), Var(fresh("iterations"), "int")
    body, after = loop.body, []
    for name, stride in strides.items():
        counter = Var(name, "int")
        body = _unstepped(body, name, _advanced(counter, stride or 0, iteration, span).value)
        after.append(_advanced(counter, stride or 0, iterations, span))
    checks = [Check(fold("le", span, ZERO, distance), WRONG_WAY, span)] if test.op == "ne" else []
    counting = Assign(iterations, trip_count(ZERO, distance, closing, span), span)
    return (*checks, counting, For(iteration.name, ZERO, iterations, 1, body, span), *after)


def _by_counter(loop: While, test: Apply, written: set[str], fresh: Fresh) -> Body | None:
    span = loop.span
    left, right = test.args
    for side, bound, direction in ((left, right, 1), (right, left, -1)):
        counter, bound = _isolated(side, bound, written, span)
        if not isinstance(counter, Var) or written & walk.reads(bound):
            continue
        stride = _stride(loop.body, counter.name)
        if not stride:
            continue
        if stride * direction < 0:
            return (Check(negated(test, span), WRONG_WAY, span),)
        index, stop = Var(fresh(counter.name), "int"), Var(fresh("stop"), "int")
        limit = fold("add" if direction > 0 else "sub", span, bound, ONE) if test.op == "le" else bound
        return (
            Assign(stop, limit, span),
            For(index.name, counter, stop, stride, _unstepped(loop.body, counter.name, index), span),
            _advanced(counter, stride, trip_count(counter, stop, stride, span), span),
        )
    return None


def open_steps(loop: While) -> set[str]:
    """The variables that a loop adds to what it tests. It would be counted if they were constants."""
    if not isinstance(loop.condition, Apply) or loop.condition.op not in ("lt", "le"):
        return set()
    tested, written = walk.reads(loop.condition), walk.writes(loop.body)
    updates = [update.value for update in loop.body if isinstance(update, Assign) and update.target.name in tested]
    return walk.reads(*(value for value in updates if linear(value))) - written


def _isolated(side: Expr, bound: Expr, written: set[str], span: Span) -> tuple[Expr, Expr]:
    """Moves what a loop does not change to the other side of its test: i + 1 < n gives i and n - 1."""
    match side:
        case Apply("add" | "sub" as op, (counter, rest)) if not written & walk.reads(rest):
            return _isolated(counter, fold("sub" if op == "add" else "add", span, bound, rest), written, span)
        case Apply("add", (rest, counter)) if not written & walk.reads(rest):
            return _isolated(counter, fold("sub", span, bound, rest), written, span)
    return side, bound


def indexes(body: Body) -> list[Expr]:
    """Every index of every load and store."""
    return [at for access in walk.accesses(body) for at in access.index]


def close_cursors(body: Body) -> Body:
    """Each variable that indexes an array and moves evenly with a For is written in terms of that loop's variable."""
    made: list[Stmt] = []
    for statement in body:
        statement = walk.with_blocks(statement, close_cursors)
        made += _closed(statement) if isinstance(statement, For) else (statement,)
    return tuple(made)


def _closed(loop: For) -> Body:
    written, span = walk.writes(loop.body), loop.span
    if written & walk.reads(loop.start, loop.stop):
        return (loop,)
    body, after = loop.body, []
    moved = fold("sub", span, Var(loop.var, "int"), loop.start)
    for name in sorted(written & walk.reads(*indexes(body))):
        stride = _stride(body, name)
        if not stride or linear(loop.start) is None:
            continue
        cursor = Var(name, "int")
        if stride % loop.step:
            iteration = fold("floordiv", span, moved, Const(loop.step))
            body = _unstepped(body, name, _advanced(cursor, stride, iteration, span).value)
        else:
            body = _unstepped(body, name, _advanced(cursor, stride // loop.step, moved, span).value)
        after.append(_advanced(cursor, stride, trip_count(loop.start, loop.stop, loop.step, span), span))
    return For(loop.var, loop.start, loop.stop, loop.step, body, span), *after
