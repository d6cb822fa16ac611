"""Keeps in a variable what a loop would pass to its next turn through memory.

`y[i] += x[i, k]` in a loop over k becomes a sum, and `s[i] = s[i - 1] + x[i]` a running total. A variable goes round a
datapath in a cycle or a few, where a store and a load take tens.
"""

from collections.abc import Iterator
from itertools import count

from msgspec.structs import replace

from meshloom.frontend.core.terms import linear
from meshloom.ir import walk
from meshloom.ir.function import Apply, ArrayVar, Assign, Const, Expr, For, Function, If, Load, Stmt, Store, Var
from meshloom.ir.walk import Body

_Element = tuple[str, tuple[dict[str, int], ...]]
"""An array, and the linear form of each index."""


def keep_in_registers(function: Function) -> Function:
    everything = list(walk.statements(function.body))
    taken = walk.writes(function.body) | walk.reads(
        *(each for statement in everything for each in walk.operands(statement))
    )
    taken |= {each.name for each in function.scalars} | {each.name for each in function.arrays}
    taken |= {loop.var for loop in everything if isinstance(loop, For)} | {result.name for result in function.results}

    def register(array: ArrayVar) -> Var:
        taken.add(
            name := next(name for number in count() if (name := f"{array.name}_element{number or ''}") not in taken)
        )
        return Var(name, "float" if array.precision.is_float else "int")

    def block(body: Body) -> Body:
        done: list[Stmt] = []
        for statement in (walk.with_blocks(each, block) for each in body):
            after: list[Stmt] = []
            for array in function.arrays:
                if isinstance(statement, For) and (found := _passed_on(statement, array.name)):
                    store, load, variable = *found, register(array)
                    done.append(_started(statement, variable, load))
                    statement, last = _rewritten(statement, store, variable, load)
                    after += last
            done += [statement, *after]
        return tuple(done)

    return replace(function, body=block(function.body))


def _element(access: Load | Store) -> _Element | None:
    forms = [linear(index) for index in access.index]
    if None in forms:
        return None
    return access.array, tuple({name: each for name, each in (form or {}).items() if each} for form in forms)


def _before(element: _Element, loop: For) -> _Element:
    """The element that the same index picked one turn earlier."""
    forms = ({**form, "": form.get("", 0) - form.get(loop.var, 0) * loop.step} for form in element[1])
    return element[0], tuple({name: each for name, each in form.items() if each} for form in forms)


def _passed_on(loop: For, array: str) -> tuple[Store, Load] | None:
    """A store, and a load on every turn of what it stored the turn before. None unless a variable can do for both."""
    accesses = [access for access in _accesses(loop.body) if access.array == array]
    stores = [access for access in accesses if isinstance(access, Store)]
    if not stores or (stored := _element(stores[0])) is None or _turns(loop) == Const(0):
        return None
    changing = walk.writes(loop.body) | {inner.var for inner in walk.loops(loop.body) if isinstance(inner, For)}
    wanted = _before(stored, loop)
    if wanted == stored:
        searched = loop.body if all(_element(access) == stored for access in accesses) else ()
    else:
        searched = loop.body[: loop.body.index(stores[0]) + 1] if len(stores) == 1 and stores[0] in loop.body else ()
    for statement in searched:
        for load in (load for operand in walk.operands(statement) for load in _sure_loads(operand)):
            if (
                _element(load) == wanted
                and not walk.reads(*load.index, *stores[0].index, loop.start, loop.stop) & changing
            ):
                return stores[0], load
    return None


def _accesses(body: Body) -> Iterator[Load | Store]:
    for statement in walk.statements(body):
        yield from (part for part in walk.parts(*walk.operands(statement)) if isinstance(part, Load))
        if isinstance(statement, Store):
            yield statement


def _sure_loads(expression: Expr) -> Iterator[Load]:
    """Those that no select can skip."""
    if isinstance(expression, Load):
        yield expression
    elif isinstance(expression, Apply):
        for arg in expression.args[:1] if expression.op.endswith("select") else expression.args:
            yield from _sure_loads(arg)


def _turns(loop: For) -> Expr:
    """Whether the loop turns at all."""
    low, high = (loop.start, loop.stop) if loop.step > 0 else (loop.stop, loop.start)
    if isinstance(low, Const) and isinstance(high, Const):
        return Const(int(low.value < high.value))
    return Apply("lt", (low, high), loop.span)


def _started(loop: For, register: Var, load: Load) -> Assign:
    """A loop that never turns must not touch the element, which may not exist."""
    first, turns = walk.substitute(load, {loop.var: loop.start}), _turns(loop)
    if not isinstance(turns, Const):
        op, nothing = ("fselect", 0.0) if register.kind == "float" else ("select", 0)
        first = Apply(op, (turns, first, Const(nothing)), load.span)
    return Assign(register, first, load.span)


def _rewritten(loop: For, store: Store, register: Var, load: Load) -> tuple[For, Body]:
    """The loop with the register for the element, and the store that must follow it if the element stays put."""
    element = _element(load)

    def expression(each: Expr) -> Expr:
        if isinstance(each, Load):
            return (
                register
                if _element(each) == element
                else Load(each.array, tuple(map(expression, each.index)), each.span)
            )
        return Apply(each.op, tuple(map(expression, each.args)), each.span) if isinstance(each, Apply) else each

    def block(body: Body) -> Body:
        changed = (walk.with_blocks(walk.with_operands(statement, expression), block) for statement in body)
        return tuple(
            Assign(register, each.value, each.span) if isinstance(each, Store) and each.array == store.array else each
            for each in changed
        )

    put, turns = Store(store.array, store.index, register, store.span), _turns(loop)
    if _element(store) == element:
        last = put if isinstance(turns, Const) else If(turns, (put,), (), loop.span)
        return For(loop.var, loop.start, loop.stop, loop.step, block(loop.body), loop.span), (last,)
    end = loop.body.index(store) + 1
    return For(
        loop.var, loop.start, loop.stop, loop.step, (*block(loop.body[:end]), put, *loop.body[end:]), loop.span
    ), ()
