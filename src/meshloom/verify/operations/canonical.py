"""An operation with its choice of iterators taken out. Two with equal forms do the same at the same addresses."""

from collections.abc import Mapping
from itertools import permutations
from typing import NamedTuple

from meshloom.ir.function import Apply, Const, Expr, Var
from meshloom.ir.graph import Operation
from meshloom.verify.findings import Refuted


class _Iterator(NamedTuple):
    """`moves` is how far a unit of it moves each address, each border and each integer that the body counts."""

    kind: str
    size: int
    moves: tuple[int, ...]


def canonical(operation: Operation, names: Mapping[str, str], ordered: bool) -> object:
    """`names` renames its tensors. With `ordered`, the order of its reduction's terms is part of the form."""
    counts: list[dict[int, int]] = []
    body = [(step.target, _shape(step.value, counts)) for step in operation.body]
    layouts = operation.layouts
    iterators = []
    for axis, (kind, size) in enumerate(zip(operation.iterators, operation.sizes, strict=True)):
        moves = [count.get(axis, 0) for count in counts]
        for layout in layouts:
            (digit,) = layout.axes[axis]
            moves += [digit.stride, *(digit.step * (digit.border == each) for each in range(len(layout.borders)))]
        if size > 1:
            iterators.append(_Iterator(kind, size, tuple(moves)))
    in_order = {"parallel": False, "reduce": ordered, "scan": True}
    return (
        [_merged([each for each in iterators if each.kind == kind], fixed) for kind, fixed in in_order.items()],
        [(names[layout.tensor], layout.offset, layout.borders) for layout in layouts],
        [(read.name, repr(read.fill), read.lookup) for read in operation.reads],
        body,
        operation.combiner,
    )


def _merged(iterators: list[_Iterator], in_order: bool) -> list[_Iterator]:
    """Two iterators are one where a unit of the outer moves everything as far as the whole of the inner."""
    while True:
        for outer, inner in permutations(range(len(iterators)), 2):
            (kind, count, far), (_, size, near) = iterators[outer], iterators[inner]
            if (inner == outer + 1 or not in_order) and far == tuple(size * move for move in near):
                iterators[inner] = _Iterator(kind, count * size, near)
                del iterators[outer]
                break
        else:
            return iterators if in_order else sorted(iterators)


def _shape(value: Expr, counts: list[dict[int, int]]) -> object:
    """The expression, with each largest part that is linear in the iterators moved to `counts`."""
    if (linear := _linear(value)) is not None:
        counts.append(linear)
        return "count", linear.get(-1, 0)
    if isinstance(value, Apply):
        return value.op, [_shape(arg, counts) for arg in value.args]
    if isinstance(value, Const | Var):
        return repr(value)
    raise Refuted("an operation's body loads from an array")


def _linear(value: Expr) -> dict[int, int] | None:
    """The coefficient of each iterator, and under -1 the constant."""
    match value:
        case Const(int(number)):
            return {-1: number}
        case Var(name) if name.startswith("#"):
            return {int(name[1:]): 1}
        case Apply("add", (left, right)) if (a := _linear(left)) is not None and (b := _linear(right)) is not None:
            return {key: a.get(key, 0) + b.get(key, 0) for key in a | b}
        case Apply("mul", (left, Const(int(factor)))) if (a := _linear(left)) is not None:
            return {key: factor * each for key, each in a.items()}
    return None
