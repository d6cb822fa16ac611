"""A split variance that reads its data once: Chan's formula.

Each chunk sums its squared deviations from its own mean, so it need not wait for the row's. With `n` terms whose sum is
`s`, the squared deviations from any `m` are those and `(s - n m)² / n`. No term is negative, so no digits cancel.
"""

from collections.abc import Mapping
from typing import NamedTuple

from msgspec.structs import replace

from meshloom.ir.function import Apply, Assign, Const, Expr, Var
from meshloom.ir.graph import Operation, TensorRead
from meshloom.ir.layout import Layout


class Deviations(NamedTuple):
    """`subtraction` takes a row's `centre` from a `value`. With any `squaring` of its own, it feeds a sum."""

    subtraction: Operation
    value: TensorRead
    centre: TensorRead
    squaring: tuple[Operation, ...]


def summed(operation: Operation) -> TensorRead | None:
    """What it adds up, if it does nothing else."""
    match operation.combiner, operation.reads, operation.body:
        case "fadd", [read], [Assign(value=Var(name))] if name == read.name and not read.lookup:
            return read
    return None


def deviations(reduction: Operation, points: Mapping[str, Operation]) -> Deviations | None:
    """Those whose squares it sums. `points` are the operations that make a value for each of its points."""
    term = summed(reduction)
    square = points.get(term.layout.tensor) if term else reduction
    if not square or reduction.combiner != "fadd":
        return None
    match square.reads, square.body:
        case [read], [Assign(value=Apply("fmul", (Var(a), Var(b))))] if a == b == read.name:
            subtraction = points.get(read.layout.tensor)
        case _:
            return None
    match subtraction:
        case Operation(reads=[value, centre], body=[Assign(value=Apply("fsub", (Var(a), Var(b))))]):
            along = zip(centre.layout.axes, reduction.iterators, strict=True)
            moves = centre.lookup or centre.layout.borders or any(d.stride for (d,), kind in along if kind == "reduce")
            if (a, b) == (value.name, centre.name) and not moves:
                return Deviations(subtraction, value, centre, (square,) if term else ())
    return None


def about_own_mean(subtraction: Operation, sums: Operation) -> Operation:
    """The subtraction, of the mean of each chunk that `sums` adds up."""
    (value, centre), (step,) = subtraction.reads, subtraction.body
    factors = Var(centre.name, "float"), Const(-1 / sums.fold_size), Var(value.name, "float")
    body = (replace(step, value=Apply("fmac", factors, subtraction.span)),)
    return replace(subtraction, reads=(value, replace(centre, layout=sums.result)), body=body)


def about_centre(final: Operation, sums: Operation, centre: Layout) -> Operation:
    """The sum of the chunks' squared deviations, each moved from its own mean to `centre`."""
    (part,), terms = final.reads, sums.fold_size
    total = TensorRead("total", replace(part.layout, tensor=sums.result.tensor))

    def step(name: str, op: str, *args: str | float) -> Assign:
        operands: tuple[Expr, ...] = tuple(Var(x, "float") if isinstance(x, str) else Const(x) for x in args)
        return Assign(Var(name, "float"), Apply(op, operands, final.span), final.span)

    body = (
        step("gap", "fmac", "centre", -float(terms), "total"),
        step("shift", "fmul", "gap", 1 / terms),
        step("term", "fmac", "shift", "gap", part.name),
    )
    return replace(final, reads=(part, total, TensorRead("centre", centre)), body=body)
