"""Keeps in a variable what a loop would pass to its next turn through memory.

`y[i] += x[i, k]` in a loop over k becomes a sum, and `s[i] = s[i - 1] + x[i]` a running total; `x[best]` becomes a
variable that is set with `best`. A variable goes round a datapath in a cycle or a few, where a store and a load
take tens.
"""

from collections.abc import Iterator
from functools import partial
from itertools import count

from msgspec.structs import replace

from meshloom.frontend.core.terms import combined, constant, linear
from meshloom.ir import walk
from meshloom.ir.function import Apply, ArrayVar, Assign, Const, Expr, For, Function, If, Load, Stmt, Store, Var
from meshloom.ir.walk import Body

_Element = tuple[str, tuple[dict[str, int], ...]]
"""An array, and the linear form of each index."""
_Ranges = dict[str, tuple[int, int]]
"""The least and the greatest value of the variables of enclosing loops."""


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

    def block(body: Body, ranges: _Ranges) -> Body:
        done: list[Stmt] = []
        for statement in (walk.with_blocks(each, partial(block, ranges=ranges | _range(each))) for each in body):
            after: list[Stmt] = []
            for array in function.arrays:
                if isinstance(statement, For) and (found := _passed_on(statement, array, ranges)):
                    store, load, variable = *found, register(array)
                    done.append(_started(statement, variable, load))
                    statement, last = _rewritten(statement, store, variable, load)
                    after += last
                elif isinstance(statement, For) and (followed := _followed(statement, array.name)):
                    load, index, variable = *followed, register(array)
                    done.append(_started(statement, variable, load))
                    statement = _following(statement, variable, load, index)
            done += [statement, *after]
        return tuple(done)

    return replace(function, body=block(function.body, {}))


def _element(access: Load | Store) -> _Element | None:
    forms = [linear(index) for index in access.index]
    if None in forms:
        return None
    return access.array, tuple({name: each for name, each in (form or {}).items() if each} for form in forms)


def _before(element: _Element, loop: For) -> _Element:
    """The element that the same index picked one turn earlier."""
    forms = ({**form, "": form.get("", 0) - form.get(loop.var, 0) * loop.step} for form in element[1])
    return element[0], tuple({name: each for name, each in form.items() if each} for form in forms)


def _range(loop: Stmt) -> _Ranges:
    if isinstance(loop, For) and isinstance(loop.start, Const) and isinstance(loop.stop, Const):
        values = range(int(loop.start.value), int(loop.stop.value), loop.step)
        if values and loop.var not in walk.writes(loop.body):
            return {loop.var: (min(values[0], values[-1]), max(values[0], values[-1]))}
    return {}


def _exists(element: _Element, array: ArrayVar, ranges: _Ranges) -> bool:
    """Whether an element is sure to be inside its array."""
    known = ranges | {"": (1, 1)}
    for form, size in zip(element[1], array.shape, strict=True):
        if not form.keys() <= known.keys():
            return False
        ends = [[each * end for end in known[name]] for name, each in form.items()]
        if sum(map(min, ends)) < 0 or sum(map(max, ends)) >= size:
            return False
    return True


def _passed_on(loop: For, array: ArrayVar, ranges: _Ranges) -> tuple[Store, Load] | None:
    """A store, and a load of what it stored the turn before. None unless a variable can do for both.

    The variable is loaded before the loop, so that load must be on every turn, or of an element that exists.
    """
    accesses = [access for access in _accesses(loop.body) if access.array == array.name]
    stores = [access for access in accesses if isinstance(access, Store)]
    if not stores or (stored := _element(stores[0])) is None or _turns(loop) == Const(0):
        return None
    changing, wanted = _changing(loop), _before(stored, loop)
    if wanted == stored:
        others = (access for access in accesses if _element(access) != stored)
        if not all(isinstance(each, Load) and _misses(each, stored, loop) for each in others):
            return None
        loads = accesses if _exists(stored, array, ranges) else _sure_loads_of(loop.body)
    else:
        alone = len(stores) == 1 and stores[0] in loop.body
        loads = _sure_loads_of(loop.body[: loop.body.index(stores[0]) + 1] if alone else ())
    for load in (each for each in loads if isinstance(each, Load) and _element(each) == wanted):
        if not walk.reads(*load.index, *stores[0].index, loop.start, loop.stop) & changing:
            return stores[0], load
    return None


def _changing(loop: For) -> set[str]:
    return walk.writes(loop.body) | {inner.var for inner in walk.loops(loop.body) if isinstance(inner, For)}


def _misses(load: Load, element: _Element, loop: For) -> bool:
    """Whether, on some axis, the loop's bounds keep a load's index on one side of an element's."""
    start, stop = linear(loop.start), linear(loop.stop)
    if start is None or stop is None:
        return False
    last = combined(stop, {"": 1}, -1 if loop.step > 0 else 1)
    for index, fixed in zip(map(linear, load.index), element[1], strict=True):
        if index is not None:
            gap = dict(combined(index, fixed, -1))
            slope = gap.pop(loop.var, 0)
            at_start, at_last = (constant(combined(gap, end, slope)) for end in (start, last))
            least, most = (at_start, at_last) if slope * loop.step > 0 else (at_last, at_start)
            if (least or 0) > 0 or (most or 0) < 0:
                return True
    return False


def _followed(loop: For, array: str) -> tuple[Load, str] | None:
    """A load that starts every turn, and the variable in its index, if that only moves to elements loaded beside it."""
    changing = _changing(loop)
    if array in changing or _turns(loop) == Const(0):
        return None
    loads = [load for load in _sure_loads_of(loop.body[:1]) if load.array == array]
    beside = [_element(load) for load in loads if not walk.reads(load) & changing]
    for load in loads:
        moving = walk.reads(load) & (changing | {loop.var})
        moves = [each for each in walk.statements(loop.body) if isinstance(each, Assign) and each.target.name in moving]
        reached = [_element(_moved(load, move)) for move in moves]
        if len(moving) == 1 and _element(load) and reached and all(each and each in beside for each in reached):
            return load, moving.pop()
    return None


def _moved(load: Load, move: Assign) -> Load:
    return replace(load, index=tuple(walk.substitute(each, {move.target.name: move.value}) for each in load.index))


def _following(loop: For, register: Var, load: Load, index: str) -> For:
    """The loop with the register for the load. It is set whenever the variable `index` is."""

    def block(body: Body) -> Body:
        done: list[Stmt] = []
        for statement in body:
            done.append(walk.with_blocks(_reading(statement, register, load), block))
            if isinstance(statement, Assign) and statement.target.name == index:
                done.append(Assign(register, _moved(load, statement), statement.span))
        return tuple(done)

    return replace(loop, body=block(loop.body))


def _reading(statement: Stmt, register: Var, load: Load) -> Stmt:
    """The statement with the register for each load of that element."""

    def expression(each: Expr) -> Expr:
        if isinstance(each, Load):
            same = _element(each) == _element(load)
            return register if same else Load(each.array, tuple(map(expression, each.index)), each.span)
        return Apply(each.op, tuple(map(expression, each.args)), each.span) if isinstance(each, Apply) else each

    return walk.with_operands(statement, expression)


def _accesses(body: Body) -> Iterator[Load | Store]:
    for statement in walk.statements(body):
        yield from (part for part in walk.parts(*walk.operands(statement)) if isinstance(part, Load))
        if isinstance(statement, Store):
            yield statement


def _sure_loads_of(body: Body) -> list[Load]:
    return [load for statement in body for operand in walk.operands(statement) for load in _sure_loads(operand)]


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

    def block(body: Body) -> Body:
        changed = (walk.with_blocks(_reading(statement, register, load), block) for statement in body)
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
