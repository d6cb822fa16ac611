"""A running total over blocks of iterations becomes three passes: each block's sum, the total before each block, and
the blocks, each from its own total.

No term depends on anything that the loop writes. So the first pass finds the same terms, and each block starts from the
sum of all those before it. Integer sums are taken modulo 2^64, which is exact wherever the source's total fits.
"""

from meshloom.ir import walk
from meshloom.ir.function import Apply, Assign, Const, For, Function, Load, Stmt, Store, Var
from meshloom.ir.precision import Precision
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.workload import Options, Workload
from meshloom.verify.findings import Findings, Refuted, require
from meshloom.verify.instances import changed, mentioned, scalar_uses, shape_of

_FAULT = "the passes of a scan are not those of the source's running total"


def check(before: Workload, step: Rewrite, options: Options, findings: Findings) -> None:
    after = step.result
    if not isinstance(before, Function) or not isinstance(after, Function):
        raise Refuted("only a function's running total can become a scan")
    require(not options.as_written, "a running total is reassociated, against the options")
    old, new, _ = changed(before, after)
    match (*(before.body[place] for place in old), *(after.body[place] for place in new)):
        case (
            For(var, Const(0), Const(int(blocks)), 1, (For() as inner,)),
            For(body=(Assign(part), For(), Store(sums))),
            For(body=(Store(starts), Assign(total))),
            For(body=(Assign(own), For())),
        ):
            names = [part.name, own.name, sums, starts]
            require(len(set(names)) == 4 and mentioned(before).isdisjoint(names), _FAULT)
        case _:
            raise Refuted(_FAULT)
    is_float, span, block = total.kind == "float", inner.span, (Var(var, "int"),)
    held = {(each.precision, each.shape) for each in after.arrays if each.name in (sums, starts)}
    require(
        held == {(Precision.Fp32 if is_float else Precision.Int64, (blocks,))} and part.kind == own.kind == total.kind,
        _FAULT,
    )
    op, (leading, term) = "fadd" if is_float else "wadd", _terms(inner, total)
    passes: tuple[tuple[Stmt, ...], ...] = (
        (
            Assign(part, Const(0.0 if is_float else 0), span),
            For(
                inner.var,
                inner.start,
                inner.stop,
                inner.step,
                (*leading, Assign(part, Apply(op, (part, term), span), span)),
                span,
            ),
            Store(sums, block, part, span),
        ),
        (Store(starts, block, total, span), Assign(total, Apply(op, (total, Load(sums, block, span)), span), span)),
        (Assign(own, Load(starts, block, span), span), inner),
    )
    for place, body, renamed in zip(new, passes, ({}, {}, {total.name: own.name}), strict=True):
        require(
            shape_of(after.body[place]) == shape_of(For(var, Const(0), Const(blocks), 1, body, span), renamed), _FAULT
        )
    if is_float:
        require(not options.ordered_floats, f"the float sum '{total.name}' is reordered, against the options")
        findings.assume(f"the float sum '{total.name}' may be taken in any order")


def _terms(loop: For, total: Var) -> tuple[list[Stmt], Var | Load | Apply | Const]:
    """The assignments before the total's one update, and what that adds."""
    updates = [
        each for each in walk.statements(loop.body) if isinstance(each, Assign) and each.target.name == total.name
    ]
    match updates:
        case [Assign(value=Apply("add" | "fadd", (first, term))) as update] if first == total and update in loop.body:
            earlier = loop.body[: loop.body.index(update)]
        case _:
            raise Refuted(_FAULT)
    leading: list[Stmt] = [each for each in earlier if isinstance(each, Assign)]
    slice_ = [*leading, Assign(total, term, loop.span)]
    loaded = {part.array for each in slice_ for part in walk.parts(*walk.operands(each)) if isinstance(part, Load)}
    inputs = scalar_uses(slice_)[0] | loaded | walk.reads(loop.start, loop.stop)
    require(not any(map(walk.blocks, earlier)) and scalar_uses(loop.body)[0].isdisjoint(walk.writes(leading)), _FAULT)
    require(
        inputs.isdisjoint(walk.writes(loop.body)),
        f"a term of the scan at line {loop.span.line} depends on an earlier iteration",
    )
    return leading, term
