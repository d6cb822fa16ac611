"""Chan's formula, undone: where chunks sum their squared deviations from their own means, and a last reduction moves
each to another centre, they might as well have subtracted that centre."""

from collections.abc import Sequence

from msgspec.structs import replace

from meshloom.ir.function import Apply, Assign, Const, Var
from meshloom.ir.graph import Operation, TensorRead
from meshloom.ir.layout import Digit
from meshloom.ir.tensor import Tensor
from meshloom.verify.findings import Refuted, require
from meshloom.verify.operations import copied


def with_one_centre(operations: Sequence[Operation], tensors: dict[str, Tensor]) -> list[Operation]:
    """Operations that give the same reals. Each tensor must be assigned once, before it is read."""
    done = list(operations)
    for final in operations:
        if terms := _moved_terms(final):
            *chain, plain = _undone(final, terms, done, tensors)
            moved = {each.result.tensor for each in chain}
            done = [each for each in done if each.result.tensor not in moved]
            at = done.index(final)
            done[at : at + 1] = [*chain, plain]
    return done


def _moved_terms(final: Operation) -> float:
    """The `n` of a sum of `part + (total - n centre)² / n`, and 0 for any other operation."""
    names = [read.name for read in final.reads]
    match [(step.target.name, step.value) for step in final.body]:
        case [
            ("gap", Apply("fmac", (Var("centre"), Const(minus), Var("total")))),
            ("shift", Apply("fmul", (Var("gap"), Const(share)))),
            ("term", Apply("fmac", (Var("shift"), Var("gap"), Var("part")))),
        ] if minus < 0 and share == 1 / -minus and names == ["part", "total", "centre"] and final.combiner == "fadd":
            return -minus
    return 0


def _undone(
    final: Operation, terms: float, operations: Sequence[Operation], tensors: dict[str, Tensor]
) -> list[Operation]:
    makers, (part, total, centre) = {each.result.tensor: each for each in operations}, final.reads
    fault = Refuted(f"{final.result.tensor} does not combine the variances of chunks")
    if not {part.layout.tensor, total.layout.tensor} <= makers.keys():
        raise fault
    squares, sums = makers[part.layout.tensor], makers[total.layout.tensor]
    chain = [squares]
    for _ in range(2 if copied(squares) else 1):
        if len(chain[0].reads) != 1 or (maker := makers.get(chain[0].sources[0])) is None:
            raise fault
        require(_is_result(chain[0].reads[0], maker) and not maker.combiner, f"{maker.result.tensor} is misread")
        chain.insert(0, maker)
    for each, reader in zip(chain, [*chain[1:], final], strict=True):
        name = each.result.tensor
        private = [other for other in operations if name in other.sources] == [reader]
        require(private and tensors[name].role == "temporary", f"{name} is about a chunk's mean, and has other uses")
    subtraction, square = chain[:2]
    match subtraction.reads, subtraction.body, square.body:
        case (
            [value, own],
            [Assign(value=Apply("fmac", (Var(factor), Const(share), Var(addend)))) as step],
            [Assign(value=Apply("fmul", (Var(a), Var(b))))],
        ) if (addend, factor, share) == (value.name, own.name, -1 / terms) and a == b == square.reads[0].name:
            pass
        case _:
            raise fault
    means = copied(sums) and replace(sums.reads[0], name=value.name) == value and _is_result(own, sums)
    chunks = (sums.combiner, sums.iterators, sums.fold_size) == ("fadd", squares.iterators, terms)
    beside = replace(sums.result, tensor=part.layout.tensor) == squares.result and squares.combiner == "fadd"
    together = replace(total.layout, tensor=part.layout.tensor) == part.layout and not total.lookup
    exact = tensors[sums.result.tensor].precision.bits >= 32 and not (centre.lookup or centre.layout.borders)
    if not (means and chunks and beside and together and exact):
        raise fault
    centres = dict(zip(part.layout.axes, centre.layout.axes, strict=True))
    axes = tuple(centres.get(axis, (Digit(axis[0].size, 0),)) for axis in squares.result.axes)
    difference = Apply("fsub", (Var(value.name, "float"), Var(own.name, "float")), step.span)
    plain = replace(
        subtraction,
        reads=(value, replace(own, layout=replace(centre.layout, axes=axes))),
        body=(replace(step, value=difference),),
    )
    copy = replace(final.body[-1], value=Var("part", "float"))
    return [plain, *chain[1:], replace(final, reads=(part,), body=(copy,))]


def _is_result(read: TensorRead, maker: Operation) -> bool:
    return read.layout == maker.result and not read.lookup
