"""A nest adds into fresh copies of arrays that it only ever added to, and the nests after it add the copies up.

Whichever copy a term goes to, it is added to its element exactly once. So only the order of each sum changes.
"""

from collections.abc import Iterable

from msgspec.structs import replace

from meshloom.ir import walk
from meshloom.ir.function import Apply, ArrayVar, Assign, Const, Expr, For, Load, Stmt, Store, Var
from meshloom.ir.precision import Precision
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.workload import Options, Workload
from meshloom.verify.findings import Findings, Refuted, require
from meshloom.verify.instances import changed, shape_of
from meshloom.verify.steps import functions

_Keys = dict[str, int]
"""The variables of the enclosing loops that count from 0, and their lengths."""


def check(before: Workload, step: Rewrite, options: Options, findings: Findings) -> None:
    before, after = functions(before, step.result)
    require(not options.as_written, "a sum is privatised, against the options")
    old, new, _ = changed(before, after)
    require(len(old) == 1 and len(new) > 1, "privatising changes more than one nest")
    arrays, taken = {array.name: array for array in after.arrays}, walk.names(before)
    copies = dict(_merge(after.body[place], arrays, taken) for place in new[1:])
    distinct = len({each.name for each in copies.values()}) == len(copies) == len(new) - 1
    require(distinct, "the copies of an array are added up twice")
    nest = after.body[new.start]
    if not isinstance(nest, For) or not _from_zero(nest):
        raise Refuted("the sums of a privatised array are in no loop over blocks")
    for clearing, copy in zip(nest.body, copies.values(), strict=False):
        _check_clearing(clearing, copy, nest.var, taken)
    _compare(before.body[old.start], replace(nest, body=nest.body[len(copies) :]), copies, {})
    for name in copies:
        if arrays[name].precision.is_float:
            require(not options.ordered_floats, f"the sums in '{name}' are reordered, against the options")
            findings.assume(f"the float sums in '{name}' may be taken in any order")
        else:
            findings.assume(f"a part of a sum in '{name}' that does not fit its array stops the run")


def _counted(body: tuple[Stmt, ...], keys: _Keys) -> tuple[Stmt, ...]:
    """Goes into loops from 0 that are each a whole body, and notes them."""
    while len(body) == 1 and (loop := _from_zero(body[0])):
        require(loop[0] not in keys, "two loops have one variable")
        keys[loop[0]], body = loop[1], walk.blocks(body[0])[0]
    return body


def _from_zero(statement: Stmt) -> tuple[str, int] | None:
    match statement:
        case For(var, Const(0), Const(int(length)), 1):
            return var, length
    return None


def _merge(nest: Stmt, arrays: dict[str, ArrayVar], taken: set[str]) -> tuple[str, ArrayVar]:
    """The array that a nest adds to, and the fresh array, every element of which it adds once."""
    axes, keys = _Keys(), _Keys()
    match _counted((nest,), axes):
        case (Assign(total, Load(name, first)), gather, Store(stored, last, value)) if (name, value) == (stored, total):
            match _counted((gather,), keys):
                case (Assign(target, Apply(op, (so_far, Load(copy, index)))),) if target == so_far == total:
                    array, copies, (block, *lanes) = arrays[name], arrays[copy], keys
                    fresh = taken.isdisjoint([copy, total.name, *axes, *keys]) and axes.keys().isdisjoint(keys)
                    whole = array.shape == (*axes.values(),) and copies.shape == (
                        keys[block],
                        *array.shape,
                        *map(keys.get, lanes),
                    )
                    placed = first == last == _variables(axes) and index == _variables([block, *axes, *lanes])
                    exact = (
                        array.precision is Precision.Fp32
                        if op == "fadd"
                        else op == "add" and not array.precision.is_float
                    )
                    alike = copies.precision is array.precision and (total.kind == "float") == array.precision.is_float
                    if fresh and total.name not in (*axes, *keys) and whole and placed and exact and alike:
                        return name, copies
    raise Refuted(f"the nest at line {nest.span.line} does not add up the copies of an array")


def _check_clearing(nest: Stmt, copies: ArrayVar, block: str, taken: set[str]) -> None:
    """A block starts by storing zeros in its own copy, which no earlier block has added to."""
    keys = _Keys()
    match _counted((nest,), keys):
        case (Store(name, index, Const(0)),) if name == copies.name and index == _variables([block, *keys]):
            if taken.isdisjoint(keys) and copies.shape[1:] == (*keys.values(),):
                return
    raise Refuted(f"the nest at line {nest.span.line} does not clear a block's copy of an array")


def _variables(names: Iterable[str]) -> tuple[Expr, ...]:
    return tuple(Var(name, "int") for name in names)


def _compare(old: Stmt, new: Stmt, copies: dict[str, ArrayVar], keys: _Keys) -> None:
    fault = f"the statement at line {old.span.line} does more than add to a privatised array"
    if isinstance(old, Store) and old.array in copies:
        if not (isinstance(new, Store) and isinstance(old.value, Apply) and isinstance(new.value, Apply)):
            raise Refuted(fault)
        copy, op, (was, term) = copies[old.array], old.value.op, old.value.args
        rank, own = len(old.index), Load(new.array, new.index, new.span)
        require(
            op in ("add", "sub", "fadd", "fsub") and shape_of(was) == shape_of(Load(old.array, old.index, old.span)),
            fault,
        )
        require(shape_of(new.value) == shape_of(Apply(op, (own, term), new.span)), fault)
        require(
            new.array == copy.name and [*map(shape_of, new.index[1 : 1 + rank])] == [*map(shape_of, old.index)], fault
        )
        chosen = [each for axis, each in enumerate(zip(new.index, copy.shape, strict=True)) if not 1 <= axis <= rank]
        require(all(isinstance(key, Var) and keys.get(key.name) == length for key, length in chosen), fault)
        require(new.index[0] == Var(next(iter(keys)), "int"), fault)
        require(walk.reads(term, *old.index).isdisjoint(copies), fault)
        return
    bare = [walk.with_blocks(each, lambda body: ()) for each in (old, new)]
    require(repr(bare[0]) == repr(bare[1]) and walk.reads(*walk.operands(old)).isdisjoint(copies), fault)
    inner = keys | dict(filter(None, [_from_zero(old)]))
    for blocks in zip(walk.blocks(old), walk.blocks(new), strict=True):
        require(len(blocks[0]) == len(blocks[1]), fault)
        for first, second in zip(*blocks, strict=True):
            _compare(first, second, copies, inner)
