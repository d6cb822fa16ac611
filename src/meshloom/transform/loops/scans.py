"""Runs an affine recurrence in blocks that instances and lanes can take apart: a running total, a hash, a CRC."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from meshloom.analysis import variables
from meshloom.analysis.recurrences import WORD, Columns, Multiple, linear_part, repeated
from meshloom.analysis.width import integers_fit
from meshloom.errors import Span
from meshloom.ir import expressions, walk
from meshloom.ir.function import Apply, ArrayVar, Assign, Const, Expr, For, Function, Load, Stmt, Store, Var
from meshloom.ir.ops import wrap64
from meshloom.ir.precision import Precision
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.walk import Body
from meshloom.transform.loops.blocks import values_of
from meshloom.transform.loops.names import FreshNames


class Recurrence(NamedTuple):
    """The statements of a loop's body that `update` a `scalar`, and the linear part of what they do to it."""

    scalar: Var
    update: Body
    linear: Multiple | Columns

    @property
    def is_sum(self) -> bool:
        return isinstance(self.linear, Multiple) and not self.linear.modulus


def recurrences(body: Body, ordered_floats: bool) -> Iterator[Recurrence]:
    """Those in which no other result of an earlier iteration has a hand. A sum that nothing reads is a reduction."""
    assigned = variables.assigned(body)
    for name in sorted(variables.live_before(body, set()) & assigned.keys()):
        names, update = {name}, _slice(body, {name})
        while more := _read(update) & assigned.keys() - names:
            update = _slice(body, names := names | more)
        inputs = variables.live_before(update, set()) | variables.loaded(update)
        is_ordered = ordered_floats and assigned[name].kind == "float"
        if inputs & walk.writes(body) == {name} and not is_ordered and (linear := linear_part(update, assigned[name])):
            found = Recurrence(assigned[name], update, linear)
            if not found.is_sum or _times_read(body, name) > _times_read(update, name):
                yield found


def _slice(body: Body, names: set[str]) -> Body:
    """What assigns these scalars, with the loops and branches round it."""
    wanted = (each for each in body if not names.isdisjoint(variables.assigned([each])))
    return tuple(walk.with_blocks(each, partial(_slice, names=names)) for each in wanted)


def _read(body: Body) -> set[str]:
    return variables.names(walk.expressions(body))


def _times_read(body: Body, name: str) -> int:
    return sum(isinstance(part, Var) and part.name == name for part in walk.parts(*walk.expressions(body)))


def scanned(function: Function, place: int, name: str) -> Rewrite | None:
    """The nest of blocks at `place` in three passes: each block from zero, the scalar before each block, and then the
    blocks from those. Integer sums wrap, since only the totals need fit. None where another value might not fit."""
    nest, names = function.body[place], FreshNames(function)
    assert isinstance(nest, For)
    (inner,) = nest.body
    assert isinstance(inner, For)
    recurrence = next(each for each in recurrences(inner.body, ordered_floats=False) if each.scalar.name == name)
    scalar, span, block = recurrence.scalar, recurrence.update[-1].span, (Var(nest.var, "int"),)
    zero, precision = (0.0, Precision.Fp32) if scalar.kind == "float" else (0, Precision.Int64)
    apart = {old: Var(names.fresh(old), each.kind) for old, each in variables.assigned(recurrence.update).items()}
    part, own = apart[scalar.name], Var(names.fresh(scalar.name), scalar.kind)
    sums, starts = (
        ArrayVar(names.fresh(scalar.name), precision, (len(values_of(function, nest)),), "local") for _ in range(2)
    )
    update = _renamed(recurrence.update, apart)
    update = _wrapping(update, part.name) if recurrence.is_sum else update
    first = Assign(part, Const(zero), span), replace(inner, body=update), Store(sums.name, block, part, span)
    before, arrays = (*function.body[:place], replace(nest, body=first)), (*function.arrays, sums, starts)
    if not recurrence.is_sum and not integers_fit(replace(function, arrays=arrays, body=before), WORD):
        return None
    length, term = len(values_of(function, inner)), Load(sums.name, block, span)
    if isinstance(recurrence.linear, Multiple):
        if (after := _multiplied(scalar, recurrence.linear, length, term, span)) is None:
            return None
        jump: Body = (Assign(scalar, after, span),)
    else:
        table = ArrayVar(names.fresh("jump"), precision, (WORD,), "local")
        columns = enumerate(repeated(recurrence.linear, length))
        before += tuple(Store(table.name, (Const(bit),), Const(column), span) for bit, column in columns)
        arrays, jump = (*arrays, table), _mixed(scalar, table.name, term, names, span)
    second = Store(starts.name, block, scalar, span), *jump
    third = Assign(own, Load(starts.name, block, span), span), *_renamed((inner,), {scalar.name: own})
    body = (*before, replace(nest, body=second), replace(nest, body=third), *function.body[place + 1 :])
    what = "running total" if recurrence.is_sum else "recurrence of"
    note = f"the {what} {scalar.name} at line {span.line} becomes a scan over blocks"
    return Rewrite("scan", replace(function, arrays=arrays, body=body), (note,))


def _multiplied(scalar: Var, linear: Multiple, length: int, term: Expr, span: Span) -> Expr | None:
    """The scalar after a block of that length. None if the product might not fit."""
    apply = partial(expressions.scalar, span=span)
    if scalar.kind == "float":
        return apply("fadd", scalar, term)
    modulus = linear.modulus or 2**WORD
    factor = wrap64(pow(linear.factor, length, modulus))
    if 2**WORD % modulus:
        return (
            apply("mod", apply("add", apply("mul", apply("mod", scalar, modulus), factor), term), modulus)
            if modulus <= 2**31
            else None
        )
    wrapped = apply("wadd", scalar if factor == 1 else apply("wmul", scalar, factor), term)
    return wrapped if modulus == 2**WORD else apply("and", wrapped, modulus - 1)


def _mixed(scalar: Var, table: str, term: Expr, names: FreshNames, span: Span) -> Body:
    """Sets the scalar to the term, with the table's column for each of its own bits put in."""
    bit, mix = Var(names.fresh("bit"), "int"), Var(names.fresh(scalar.name), "int")
    is_set = Apply("and", (Apply("shr", (scalar, bit), span), Const(1)), span)
    column = Apply("select", (is_set, Load(table, (bit,), span), Const(0)), span)
    gather = For(bit.name, Const(0), Const(WORD), 1, (Assign(mix, Apply("xor", (mix, column), span), span),), span)
    return Assign(mix, term, span), gather, Assign(scalar, mix, span)


def _wrapping(body: Body, name: str) -> Body:
    """With wrapping operations on all that a scalar has a hand in."""
    reached, assignments = {name}, [each for each in walk.statements(body) if isinstance(each, Assign)]
    while more := {each.target.name for each in assignments if reached & walk.reads(each.value)} - reached:
        reached |= more

    def wrapped(part: Expr) -> Expr:
        if not isinstance(part, Apply) or reached.isdisjoint(walk.reads(part)):
            return part
        op = f"w{part.op}" if part.op in ("add", "sub", "mul") else part.op
        return Apply(op, tuple(map(wrapped, part.args)), part.span)

    return walk.rewritten(body, wrapped)


def _renamed(body: Body, names: Mapping[str, Var]) -> Body:
    def renamed(statement: Stmt) -> Stmt:
        statement = walk.with_operands(statement, partial(walk.substitute, values=names))
        if isinstance(statement, Assign):
            return replace(statement, target=names.get(statement.target.name, statement.target))
        return walk.with_blocks(statement, partial(_renamed, names=names))

    return tuple(map(renamed, body))
