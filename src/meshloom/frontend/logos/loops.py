"""Compiles LOGOS loops to closures. A body's closure gives None to go on, `BREAK`, or what leaves the function."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from meshloom.errors import BadInput
from meshloom.frontend.logos import survey
from meshloom.frontend.logos import syntax as s
from meshloom.frontend.logos.closures import ExpressionCompiler, placed
from meshloom.frontend.logos.meter import CallFrame, Closure, Lookout
from meshloom.frontend.logos.runtime import integer, items
from meshloom.frontend.logos.values import Seq, sequence
from meshloom.interp.watchdog import FIRST_LOOK, stuck
from meshloom.ir.limits import WRONG_WAY

BREAK = object()

BlockCompiler = Callable[[s.Statements], Closure]


def while_loop(compiler: ExpressionCompiler, node: s.While, block: BlockCompiler) -> Closure:
    first = len(compiler.comparisons)
    test, body, meter, span = compiler.value(node.condition), block(node.body), compiler.meter, node.span
    lookout = Lookout(meter, span, compiler.comparisons[first:], _state(compiler, node))
    work, foresee = survey.work((node.condition, node.body)), _early_refusal(compiler, node)
    looks_ahead = compiler.survey.holds_loops(node) and not compiler.survey.has_calls(node.condition)

    def loop(frame: CallFrame) -> Any:
        if looks_ahead and test(frame):
            foresee(frame)
        began, watch, leave = meter.work, None, None
        look = began + FIRST_LOOK
        while test(frame):
            meter.work += work
            meter.left -= 1
            if meter.left < 0:
                meter.spend(0, 0, span)
            if meter.work > look:
                foresee(frame)
                look = lookout.look(watch := watch or lookout.watch(frame, began), frame)
            if (leave := body(frame)) is not None:
                break
        return None if leave is BREAK else leave

    return loop


def counted_loop(compiler: ExpressionCompiler, node: s.Count | s.Each, block: BlockCompiler) -> Closure:
    """One that cannot be left early is charged on entry, so a loop that is too long is refused at once."""
    meter, span, points, work = compiler.meter, node.span, _points(compiler, node), survey.work(node.body)
    may_leave = compiler.survey.may_leave(node)
    is_flat = not may_leave and not compiler.survey.holds_loops(node) and not compiler.survey.has_calls(node.body)
    foresee, first = _early_refusal(compiler, node), len(compiler.comparisons)
    compiler.scopes.append({})
    slot, body = compiler.declare(node.name), block(node.body)
    compiler.scopes.pop()
    lookout = Lookout(meter, span, compiler.comparisons[first:] if may_leave else [])

    def flat_loop(frame: CallFrame) -> None:
        values, iterations = points(frame)
        meter.spend(iterations, work, span)
        for frame[slot] in values:
            body(frame)

    def watched_loop(frame: CallFrame) -> Any:
        foresee(frame)
        values, iterations = points(frame)
        began, watch = meter.work, None
        look = began + FIRST_LOOK
        for iteration, frame[slot] in enumerate(values):
            meter.spend(1, work, span)
            if meter.work > look:
                watch = watch or lookout.watch(frame, began)
                look = lookout.look(watch, frame, min(iterations - iteration, 2**99))
            if (leave := body(frame)) is not None:
                return None if leave is BREAK else leave
        return None

    return flat_loop if is_flat else watched_loop


def _points(compiler: ExpressionCompiler, node: s.Count | s.Each) -> Callable[[CallFrame], tuple[Iterable[Any], int]]:
    """What the loop's variable runs over, and how many iterations that makes."""
    if isinstance(node, s.Each):
        among, snapshot = compiler.value(node.items), placed(lambda v: sequence(items(v), items(v).rank), node.span)
        return lambda frame: ((values := snapshot(among(frame))), len(values))
    low, high, whole = compiler.value(node.low), compiler.value(node.high), placed(integer, node.span)

    def points(frame: CallFrame) -> tuple[Iterable[Any], int]:
        first, last = whole(low(frame)), whole(high(frame))
        return range(first, last + 1), max(last + 1 - first, 0)

    return points


def _state(compiler: ExpressionCompiler, node: s.While) -> Closure:
    visible = [dict(scope) for scope in compiler.scopes]

    def state(frame: CallFrame) -> object:
        if (deciders := compiler.survey.deciders(node)) is None:
            return None
        values = [frame[scope[name]] for scope in visible for name in sorted(deciders & scope.keys())]
        values += [compiler.meter.main[compiler.shared[name]] for name in sorted(deciders & compiler.shared.keys())]
        return [(type(v), sequence(v, v.rank) if type(v) is Seq else v) for v in values]

    return state


def _early_refusal(compiler: ExpressionCompiler, node: survey.AnyLoop) -> Closure:
    """Before an iteration, refuses a loop whose text shows that it never ends or will pass the limit of steps."""
    if isinstance(node, s.While) and compiler.survey.is_endless(node):
        error = BadInput(WRONG_WAY, node.span) if compiler.survey.stride(node) else stuck(node.span)

        def refuse(_: CallFrame) -> None:
            raise error

        return refuse
    if (iterations := compiler.survey.sure_iterations(node, partial(_counting, compiler))) is None:
        return lambda _: None
    return lambda frame: compiler.meter.foresee(iterations.steps(frame) - 1, node.span)


def _counting(compiler: ExpressionCompiler, distance: s.Expr, stride: int) -> Closure:
    measure = compiler.value(distance)

    def count(frame: CallFrame) -> int:
        try:
            return gap // stride if type(gap := measure(frame)) is int else 0
        except BadInput:
            return 0

    return count
