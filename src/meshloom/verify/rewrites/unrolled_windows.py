"""Unrolled windows: a maximum or a minimum becomes a tree of that operation, with a leaf for each of its taps."""

from collections import Counter
from collections.abc import Iterator

from msgspec.structs import replace

from meshloom.ir.function import Apply, Assign, Expr, Var
from meshloom.ir.graph import Operation, TensorRead
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.workload import Options, Workload
from meshloom.verify.findings import Findings, Refuted
from meshloom.verify.steps import identical, same_tensors

Tap = tuple[int, ...]
"""An offset, and then the start of each border."""


def check(before: Workload, step: Rewrite, options: Options, findings: Findings) -> None:
    source, result = same_tensors(before, step)
    for old, new in zip(source.nodes, result.nodes, strict=True):
        findings.steps += 1
        if not identical(old, new) and not (
            isinstance(old, Operation) and isinstance(new, Operation) and _is_unrolled(old, new)
        ):
            raise Refuted(f"unrolling its window changes what '{old.name}' gives")


def _is_unrolled(fold: Operation, tree: Operation) -> bool:
    match fold.reads, fold.body, tree.body:
        case [read], [Assign(value=Var(name))], [Assign(Var(_, "float"), value)] if name == read.name:
            kept = [axis for axis, kind in enumerate(fold.iterators) if kind == "parallel"]
        case _:
            return False
    if fold.combiner not in ("fmax", "fmin") or "scan" in fold.iterators or read.lookup:
        return False
    if (tree.iterators, tree.combiner, tree.result) != (("parallel",) * len(kept), "", fold.written):
        return False
    names, axes = [each.name for each in tree.reads], tuple(read.layout.axes[axis] for axis in kept)
    if Counter(_leaves(value, fold.combiner)) != Counter(set(names)) or len(names) != fold.fold_size:
        return False
    wanted = _shape(replace(read, layout=replace(read.layout, axes=axes)))
    alike = len(set(names)) == len(names) and all(_shape(each) == wanted for each in tree.reads)
    return alike and {_tap(each) for each in tree.reads} == _taps(fold, read)


def _leaves(value: Expr, combiner: str) -> Iterator[str | None]:
    if isinstance(value, Apply) and value.op == combiner and len(value.args) == 2:
        for each in value.args:
            yield from _leaves(each, combiner)
    else:
        yield value.name if isinstance(value, Var) else None


def _shape(read: TensorRead) -> object:
    """All of a read but its name and its tap."""
    return read.layout.tensor, read.layout.axes, [each.limit for each in read.layout.borders], read.fill, read.lookup


def _tap(read: TensorRead) -> Tap:
    return read.layout.offset, *(each.start for each in read.layout.borders)


def _taps(fold: Operation, read: TensorRead) -> set[Tap]:
    taps = {_tap(read)}
    for (digit,), kind in zip(read.layout.axes, fold.iterators, strict=True):
        if kind == "reduce":
            move = digit.stride, *(digit.step * (digit.border == n) for n in range(len(read.layout.borders)))
            steps = range(digit.size)
            taps = {tuple(at + by * n for at, by in zip(tap, move, strict=True)) for tap in taps for n in steps}
    return taps
