"""An affine recurrence over blocks of iterations becomes three passes: each block from zero, the scalar before each
block, and the blocks, each from its own start.

The statements that update the scalar read nothing else that the loop writes, so the first pass finds the same terms.
An iteration is a fixed linear map plus its term, so a block is a power of that map plus what it makes of zero. Integer
sums are taken modulo 2^64, which is exact wherever the source's total fits.
"""

from collections.abc import Iterator

from msgspec.structs import replace

from meshloom.ir import walk
from meshloom.ir.function import Apply, Assign, Const, Expr, For, Load, Stmt, Store, Var
from meshloom.ir.ops import wrap64
from meshloom.ir.precision import Precision
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.walk import Body
from meshloom.ir.workload import Options, Workload
from meshloom.verify import linear_maps
from meshloom.verify.findings import Findings, Refuted, require
from meshloom.verify.instances import changed, scalar_uses, shape_of
from meshloom.verify.steps import functions

_FAULT = "the passes of a scan are not those of the source's recurrence"


def check(before: Workload, step: Rewrite, options: Options, findings: Findings) -> None:
    before, after = functions(before, step.result)
    require(not options.as_written, "a recurrence is reassociated, against the options")
    old, new, _ = changed(before, after)
    match [before.body[place] for place in old], [after.body[place] for place in new]:
        case [For(var, Const(0), Const(int(blocks)), 1, (For(_, Const(0), Const(int(length)), 1) as inner,)) as nest], [
            For(body=(Assign(part), For(body=update), Store(sums))) as first,
            *table,
            For(body=(Store(starts, value=Var() as scalar), *jump)) as second,
            For(body=(Assign(own), For())) as third,
        ] if length > 0:
            span, block, is_float = inner.span, (Var(var, "int"),), scalar.kind == "float"
        case _:
            raise Refuted(_FAULT)
    kept, apart = _update(inner, update, scalar, part)
    term, added = Load(sums, block, span), [*apart.values(), own.name, sums, starts]
    sizes = {sums: blocks, starts: blocks}
    if table:
        name, locals_ = _check_table(table, jump, scalar, term, linear_maps.columns(kept, scalar, length))
        added, sizes[name] = [*added, name, *locals_], 64
    else:
        factor, modulus = linear_maps.factor(kept, scalar)
        require(shape_of(tuple(jump)) == shape_of((_jump(scalar, factor, modulus, length, term),)), _FAULT)
        if not modulus:
            require(_reads(inner.body, scalar) > _reads(kept, scalar), "nothing would show that a scan's sum overflows")
            kept, update = _unwrapped(kept), _unwrapped(update)
    require(len(set(added)) == len(added) and walk.names(before).isdisjoint(added), _FAULT)
    held = {each.name: (each.precision, each.shape) for each in after.arrays if each.name in sizes}
    precision = Precision.Fp32 if is_float else Precision.Int64
    require(held == {name: (precision, (size,)) for name, size in sizes.items()}, _FAULT)
    require(part.kind == own.kind == scalar.kind and shape_of(update) == shape_of(kept, apart), _FAULT)
    assert isinstance(first.body[1], For)
    from_zero = Assign(part, Const(0.0 if is_float else 0), span), replace(inner, body=first.body[1].body)
    passes: tuple[tuple[For, Body, dict[str, str]], ...] = (
        (first, (*from_zero, Store(sums, block, part, span)), {}),
        (second, (Store(starts, block, scalar, span), *jump), {}),
        (third, (Assign(own, Load(starts, block, span), span), inner), {scalar.name: own.name}),
    )
    for loop, body, renamed in passes:
        require(shape_of(loop) == shape_of(replace(nest, body=body), renamed), _FAULT)
    if is_float:
        require(not options.ordered_floats, f"the float sum '{scalar.name}' is reordered, against the options")
        findings.assume(f"the float sum '{scalar.name}' may be taken in any order")


def _update(loop: For, copy: Body, scalar: Var, part: Var) -> tuple[Body, dict[str, str]]:
    """The loop's statements that the scalar needs, and the name that each of their scalars has in the `copy`."""
    names, written = {scalar.name}, walk.writes(loop.body)
    while True:
        kept = tuple(_assigning(loop.body, names))
        read = {each.name for each in _parts(kept) if isinstance(each, Var)} & written
        if read <= names:
            break
        names |= read
    inputs = scalar_uses(kept)[0] | {each.array for each in _parts(kept) if isinstance(each, Load)}
    require(
        inputs & written <= {scalar.name},
        f"a term of the scan at line {loop.span.line} depends on an earlier iteration",
    )
    olds, news = ([each.target.name for each in walk.statements(x) if isinstance(each, Assign)] for x in (kept, copy))
    apart = dict(zip(olds, news, strict=False))
    require(apart.get(scalar.name) == part.name, _FAULT)
    return kept, apart


def _assigning(body: Body, names: set[str]) -> Iterator[Stmt]:
    for statement in body:
        if names & walk.writes([statement]):
            yield walk.with_blocks(statement, lambda inner: tuple(_assigning(inner, names)))


def _parts(body: Body) -> Iterator[Expr]:
    return walk.parts(*walk.expressions(body))


def _reads(body: Body, scalar: Var) -> int:
    return sum(part == scalar for part in _parts(body))


def _unwrapped(body: Body) -> Body:
    def plain(part: Expr) -> Expr:
        if not isinstance(part, Apply):
            return part
        return Apply(part.op[part.op in ("wadd", "wsub", "wmul") :], tuple(map(plain, part.args)), part.span)

    return tuple(walk.with_blocks(walk.with_operands(each, plain), _unwrapped) for each in body)


def _jump(scalar: Var, factor: int, modulus: int, length: int, term: Load) -> Assign:
    def chain(*steps: tuple[str, Expr]) -> Assign:
        value: Expr = scalar
        for op, operand in steps:
            value = Apply(op, (value, operand), term.span)
        return Assign(scalar, value, term.span)

    power = Const(wrap64(pow(factor, length, modulus or 2**64)))
    if scalar.kind == "float":
        return chain(("fadd", term))
    if modulus & (modulus - 1):
        return chain(("mod", Const(modulus)), ("mul", power), ("add", term), ("mod", Const(modulus)))
    masks = [("and", Const(modulus - 1))] if 0 < modulus < 2**64 else []
    return chain(*([("wmul", power)] if power.value != 1 else []), ("wadd", term), *masks)


def _check_table(
    table: list[Stmt], jump: list[Stmt], scalar: Var, term: Load, columns: list[int]
) -> tuple[str, list[str]]:
    """A table holds the columns, and the jump puts in those of the scalar's bits. Gives the names that it uses."""
    match table, jump:
        case [Store(name), *_], [Assign(Var(_, "int") as mix), For(bit), Assign()]:
            span, index = term.span, Var(bit, "int")
        case _:
            raise Refuted(_FAULT)
    is_set = Apply("and", (Apply("shr", (scalar, index), span), Const(1)), span)
    mixed = Apply("xor", (mix, Apply("select", (is_set, Load(name, (index,), span), Const(0)), span)), span)
    expected = (
        *(Store(name, (Const(place),), Const(column), span) for place, column in enumerate(columns)),
        Assign(mix, term, span),
        For(bit, Const(0), Const(64), 1, (Assign(mix, mixed, span),), span),
        Assign(scalar, mix, span),
    )
    require(shape_of((*table, *jump)) == shape_of(expected), _FAULT)
    return name, [mix.name, bit]
