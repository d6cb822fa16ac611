"""Keeps in a variable what a loop would pass to its next iteration through memory.

`y[i] += x[i, k]` in a loop over k becomes a sum, and `s[i] = s[i - 1] + x[i]` a running total; `x[best]` becomes a
variable that is set with `best`. A variable goes round a datapath in a cycle or a few, where a store and a load
take tens.
"""

from collections.abc import Iterator
from functools import partial
from itertools import count

from msgspec.structs import replace

from meshloom.analysis import dependence
from meshloom.analysis.intervals import is_inside
from meshloom.analysis.symbols import Symbols, TermDefinition
from meshloom.ir import walk
from meshloom.ir.affine import Affine, linear, single
from meshloom.ir.expressions import zero_of
from meshloom.ir.function import Apply, ArrayVar, Assign, Const, Expr, For, Function, If, Load, Stmt, Store, Var
from meshloom.ir.ops import for_kind
from meshloom.ir.walk import Body

_Element = tuple[str, tuple[Affine, ...]]
"""An array, and the linear form of each index."""
_Around = tuple[For, ...]
"""Enclosing loops, outermost first."""


def keep_in_registers(function: Function) -> Function:
    taken = walk.names(function)

    def register(array: ArrayVar) -> Var:
        name = next(name for number in count() if (name := f"{array.name}_element{number or ''}") not in taken)
        taken.add(name)
        return Var(name, array.precision.kind)

    def block(body: Body, around: _Around) -> Body:
        done: list[Stmt] = []
        for each in body:
            statement = walk.with_blocks(
                each, partial(block, around=(*around, each) if isinstance(each, For) else around)
            )
            after: list[Stmt] = []
            for array in function.arrays:
                if isinstance(statement, For) and (found := _passed_on(statement, array, around)):
                    store, load, variable = *found, register(array)
                    element = _element(load)
                    stays = element and element == _element(store)
                    exists = element and stays and _exists(element, array, _symbols((*around, statement)))
                    entered = Const(1) if exists else _is_entered(statement)
                    done.append(_started(statement, variable, load, entered))
                    statement, last = _rewritten(statement, store, variable, load, entered)
                    after += last
                elif isinstance(statement, For) and (followed := _followed(statement, array.name)):
                    load, index, variable = *followed, register(array)
                    done.append(_started(statement, variable, load, _is_entered(statement)))
                    statement = _following(statement, variable, load, index)
            done += [statement, *after]
        return tuple(done)

    return replace(function, body=block(function.body, ()))


def _element(access: Load | Store) -> _Element | None:
    forms = tuple(filter(None, map(linear, access.index)))
    return (access.array, forms) if len(forms) == len(access.index) else None


def _before(element: _Element, loop: For) -> _Element:
    """The element that the same index picked one iteration earlier."""
    return element[0], tuple(form.shifted(-form.coefficient(loop.var) * loop.step) for form in element[1])


def _symbols(around: _Around) -> Symbols[str]:
    """What is known in the innermost loop. A bound that reads a variable which may have changed since is unknown."""
    changing = walk.varying(around[0].body) - {loop.var for loop in around}

    def define(name: str) -> TermDefinition:
        for depth, loop in enumerate(around, 1):
            if loop.var == name:
                ends = (None if walk.reads(end) & changing else linear(end) for end in (loop.start, loop.stop))
                bounds = tuple(end or single(f"{name} {side}") for side, end in enumerate(ends))
                return TermDefinition(depth, "index", bounds, loop.step)
        return TermDefinition(len(around) - (name not in walk.varying(around[-1].body)))

    return Symbols(define)


def _exists(element: _Element, array: ArrayVar, symbols: Symbols[str]) -> bool:
    return is_inside(map(symbols.interval, element[1]), array.shape)


def _passed_on(loop: For, array: ArrayVar, around: _Around) -> tuple[Store, Load] | None:
    """A store, and a load of what it stored the iteration before. None unless a variable can do for both.

    The variable is loaded before the loop, so that load must be on every iteration, or of an element that exists.
    """
    accesses = [access for access in walk.accesses(loop.body) if access.array == array.name]
    stores = [access for access in accesses if isinstance(access, Store)]
    if not stores or (stored := _element(stores[0])) is None or _is_entered(loop) == Const(0):
        return None
    changing, wanted = walk.varying(loop.body), _before(stored, loop)
    if wanted == stored:
        symbols = _symbols((*around, loop))
        others = (access for access in accesses if _element(access) != stored)
        if not all(isinstance(each, Load) and _misses(each, stored, (*around, loop), symbols) for each in others):
            return None
        loads = accesses if _exists(stored, array, symbols) else _sure_loads_of(loop.body)
    else:
        alone = len(stores) == 1 and stores[0] in loop.body
        loads = _sure_loads_of(loop.body[: loop.body.index(stores[0]) + 1] if alone else ())
    for load in (each for each in loads if isinstance(each, Load) and _element(each) == wanted):
        if not walk.reads(*load.index, *stores[0].index, loop.start, loop.stop) & changing:
            return stores[0], load
    return None


def _misses(load: Load, element: _Element, around: _Around, symbols: Symbols[str]) -> bool:
    """Whether no iteration of the innermost loop loads an element that stays put in it."""
    loops = tuple(loop.var for loop in around)
    axes = [(index, fixed) for index, fixed in zip(map(linear, load.index), element[1], strict=True) if index]
    a, b = (dependence.Subscripts(tuple(axis[side] for axis in axes), loops) for side in (0, 1))
    return not dependence.meet(a, b, symbols, len(loops) - 1)


def _followed(loop: For, array: str) -> tuple[Load, str] | None:
    """A load that starts every iteration, and its index's variable, if that only moves to elements loaded beside it."""
    changing = walk.varying(loop.body)
    if array in changing or _is_entered(loop) == Const(0):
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
        is_same = isinstance(each, Load) and _element(each) == _element(load)
        return register if is_same else walk.with_children(each, expression)

    return walk.with_operands(statement, expression)


def _sure_loads_of(body: Body) -> list[Load]:
    return [load for statement in body for operand in walk.operands(statement) for load in _sure_loads(operand)]


def _sure_loads(expression: Expr) -> Iterator[Load]:
    """Those that no select can skip."""
    if isinstance(expression, Load):
        yield expression
    elif isinstance(expression, Apply):
        for arg in expression.args[:1] if expression.op.endswith("select") else expression.args:
            yield from _sure_loads(arg)


def _is_entered(loop: For) -> Expr:
    """Whether the loop has any iteration."""
    low, high = (loop.start, loop.stop) if loop.step > 0 else (loop.stop, loop.start)
    if isinstance(low, Const) and isinstance(high, Const):
        return Const(int(low.value < high.value))
    return Apply("lt", (low, high), loop.span)


def _started(loop: For, register: Var, load: Load, entered: Expr) -> Assign:
    """A loop with no iteration must not touch an element that may not exist."""
    first = walk.substitute(load, {loop.var: loop.start})
    if not isinstance(entered, Const):
        first = Apply(for_kind("select", register.kind), (entered, first, zero_of(register.kind)), load.span)
    return Assign(register, first, load.span)


def _rewritten(loop: For, store: Store, register: Var, load: Load, entered: Expr) -> tuple[For, Body]:
    """The loop with the register for the element, and the store that must follow it if the element stays put."""
    element = _element(load)

    def block(body: Body) -> Body:
        changed = (walk.with_blocks(_reading(statement, register, load), block) for statement in body)
        return tuple(
            Assign(register, each.value, each.span) if isinstance(each, Store) and each.array == store.array else each
            for each in changed
        )

    put = Store(store.array, store.index, register, store.span)
    if _element(store) == element:
        last = put if isinstance(entered, Const) else If(entered, (put,), (), loop.span)
        return replace(loop, body=block(loop.body)), (last,)
    end = loop.body.index(store) + 1
    return replace(loop, body=(*block(loop.body[:end]), put, *loop.body[end:])), ()
