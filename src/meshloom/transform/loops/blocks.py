"""Cuts a loop into blocks that instances can run apart, and gives each its own copy of the arrays that it sums into."""

from functools import partial
from math import prod
from typing import NamedTuple

from msgspec.structs import replace

from meshloom.analysis.polyhedra import Polyhedra, size, users
from meshloom.ir import walk
from meshloom.ir.affine import Affine, linear, single
from meshloom.ir.expressions import zero_of
from meshloom.ir.function import Apply, ArrayVar, Assign, Const, Expr, For, Function, Load, Stmt, Store, Var
from meshloom.ir.ops import for_kind
from meshloom.ir.precision import Precision
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.walk import Body
from meshloom.transform.loops.names import FreshNames
from meshloom.transform.loops.statements import Copier, StandIn


class Blocking(NamedTuple):
    """About so many `blocks`. Within one, `interleaved` iterations in a row each get a copy of the sums, so that none
    waits for the store of the one before."""

    blocks: int
    interleaved: int = 1


def values_of(function: Function, loop: For) -> range:
    """Empty unless constants and sizes give the bounds."""
    sizes = {name: Affine[str](value) for name, value in function.size_values.items()}
    ends = [form and form.substituted(sizes).constant for form in map(linear, (loop.start, loop.stop))]
    fixed = (
        isinstance(ends[0], int) and isinstance(ends[1], int) and sizes.keys().isdisjoint(walk.writes(function.body))
    )
    return range(ends[0], ends[1], loop.step) if fixed else range(0)  # type: ignore[arg-type]


def blocked(function: Function, place: int, blocking: Blocking) -> Rewrite | None:
    """The top-level loop at `place` as a nest of equal blocks, and then a loop for what is left over."""
    loop = function.body[place]
    assert isinstance(loop, For)
    values, width = values_of(function, loop), blocking.interleaved
    if len(values) < 4 * blocking.blocks * width:
        return None
    counts = range(blocking.blocks * 3 // 4, blocking.blocks * 5 // 4 + 1)
    blocks = min(counts, key=lambda count: (len(values) % (count * width), abs(count - blocking.blocks)))
    names, copier, first = FreshNames(function), Copier(), size(function.body[:place]) + 1
    lengths = [blocks, len(values) // (blocks * width), *([width] if width > 1 else [])]
    indexes = [names.fresh(hint) for hint in ("block", loop.var, "lane")[: len(lengths)]]
    index = Affine(values.start, tuple((var, prod(lengths[at + 1 :]) * loop.step) for at, var in enumerate(indexes)))
    body = walk.in_loops(indexes, lengths, copier.copy(loop.body, first, {loop.var: index}), loop.span)
    if rest := values[prod(lengths) :]:
        body += (replace(loop, start=Const(rest.start), body=copier.copy(loop.body, first, {})),)
    note = f"the loop at line {loop.span.line} is cut into {blocks} blocks"
    return copier.step(function, range(place, place + 1), body, [], [note])


def summed_arrays(function: Function, loop: For, ordered_floats: bool) -> list[ArrayVar]:
    """The arrays that a loop only ever adds to, at elements that its own index does not keep apart."""
    found, everything = [], list(walk.statements(loop.body))
    loads = [part for each in everything for part in walk.parts(*walk.operands(each)) if isinstance(part, Load)]
    for array in function.arrays:
        stores = [each for each in everything if isinstance(each, Store) and each.array == array.name]
        terms = [term for each in stores if (term := _term(each))]
        only_summed = stores and len(terms) == len(stores) == sum(load.array == array.name for load in loads)
        shared = any(all(Var(loop.var, "int") != index for index in each.index) for each in stores)
        exact = (
            not ordered_floats
            if array.precision is Precision.Fp32
            else all(map(partial(_cannot_overflow, function, array), terms))
        )
        if only_summed and shared and exact:
            found.append(array)
    return found


def _term(store: Store) -> Expr | None:
    """What a store adds to its element."""
    if isinstance(store.value, Apply) and store.value.op in ("add", "fadd", "fsub"):
        old, term = store.value.args
        if isinstance(old, Load) and old.array == store.array and all(map(_is_same, old.index, store.index)):
            return term
    return None


def _is_same(a: Expr, b: Expr) -> bool:
    """But for where in the source they stand."""
    if isinstance(a, Apply) and isinstance(b, Apply):
        return a.op == b.op and all(map(_is_same, a.args, b.args))
    if isinstance(a, Load) and isinstance(b, Load):
        return a.array == b.array and all(map(_is_same, a.index, b.index))
    return a == b


def _cannot_overflow(function: Function, array: ArrayVar, term: Expr) -> bool:
    """A block's own integer sum must fit wherever the source's does: a count does, and so do narrow terms."""
    if isinstance(term, Load):
        source = next(each for each in function.arrays if each.name == term.array)
        return array.precision is Precision.Int64 and source.precision.bits <= 32
    return term == Const(1) and not array.precision.is_float and array.precision.bits >= 32


def privatised(function: Function, place: int, arrays: list[ArrayVar], is_interleaved: bool) -> Rewrite:
    """In the nest of blocks at `place`, each block, and each interleaved iteration, sums into copies of the arrays.
    A block first clears its copies, which saves loading their zeros. Nests after it add the copies up."""
    nest, names = function.body[place], FreshNames(function)
    assert isinstance(nest, For)
    loops = [loop for loop in walk.loops([nest])[: 3 if is_interleaved else 1 : 2] if isinstance(loop, For)]
    counts, span = [len(values_of(function, loop)) for loop in loops], nest.span
    copies = {
        each.name: ArrayVar(names.fresh(each.name), each.precision, (counts[0], *each.shape, *counts[1:]), "local")
        for each in arrays
    }

    def element(array: str, index: tuple[Expr, ...], keys: list[Var]) -> Load:
        return Load(copies[array].name, (keys[0], *index, *keys[1:]), span)

    def redirected(statement: Stmt) -> Stmt:
        if not isinstance(statement, Store) or statement.array not in copies:
            return walk.with_blocks(statement, lambda body: tuple(map(redirected, body)))
        assert isinstance(statement.value, Apply)
        own = element(statement.array, statement.index, [Var(loop.var, "int") for loop in loops])
        return Store(
            own.array, own.index, replace(statement.value, args=(own, statement.value.args[1])), statement.span
        )

    def merge(array: ArrayVar) -> Stmt:
        index, keys = ([Var(names.fresh("index"), "int") for _ in each] for each in (array.shape, counts))
        total = Var(names.fresh(array.name), array.precision.kind)
        add = Apply(for_kind("add", array.precision.kind), (total, element(array.name, tuple(index), keys)), span)
        gather = _nested(keys, counts, (Assign(total, add, span),), nest)
        body = (
            Assign(total, Load(array.name, tuple(index), span), span),
            *gather,
            Store(array.name, tuple(index), total, span),
        )
        return _nested(index, list(array.shape), body, nest)[0]

    def clear(array: ArrayVar) -> Stmt:
        index = [Var(names.fresh("index"), "int") for _ in array.shape[1:]]
        zero = zero_of(array.precision.kind)
        return _nested(
            index, list(array.shape[1:]), (Store(array.name, (Var(nest.var, "int"), *index), zero, span),), nest
        )[0]

    summing = walk.with_blocks(redirected(nest), lambda body: (*map(clear, copies.values()), *body))
    body = (*function.body[:place], summing, *map(merge, arrays), *function.body[place + 1 :])
    note = f"the loop at line {span.line} sums into {prod(counts)} copies of {' and '.join(copies)}"
    return Rewrite("privatise", replace(function, arrays=(*function.arrays, *copies.values()), body=body), (note,))


def with_own_scratch(function: Function, place: int, is_interleaved: bool) -> Rewrite | None:
    """Gives each block, and each interleaved iteration, a copy of the arrays that every iteration fills afresh."""
    nest, names, copier = Polyhedra(function, place, place + 1), FreshNames(function), Copier()
    arrays, stand_ins = {array.name: array for array in function.arrays}, {}
    for variable in users(nest.pieces):
        if variable.name in nest.temporaries and len(variable.private) > 1 + is_interleaved:
            loops, array = variable.private[: 3 if is_interleaved else 1 : 2], arrays[variable.name]
            copies = replace(
                array, name=names.fresh(array.name), shape=(*(loop.stop.const for loop in loops), *array.shape)
            )
            stand_ins[array.name] = StandIn(copies, tuple(single(loop.var) for loop in loops))
    body = copier.copy(
        function.body[place : place + 1], size(function.body[:place]), {}, lambda name, _: stand_ins.get(name)
    )
    added = [stand_in.holder for stand_in in stand_ins.values() if isinstance(stand_in.holder, ArrayVar)]
    notes = [f"{name} gets a copy for each block" for name in stand_ins]
    return copier.step(function, range(place, place + 1), body, added, notes) if stand_ins else None


def _nested(indexes: list[Var], lengths: list[int], body: Body, like: For) -> Body:
    return walk.in_loops([each.name for each in indexes], lengths, body, like.span)
