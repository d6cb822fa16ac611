"""A contraction, with a bias and a ReLU if it has them, as a matrix product."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from math import prod

from msgspec.structs import replace

from meshloom.ir import views
from meshloom.ir.function import Apply, Assign, Const, Var
from meshloom.ir.gemm import MAX_DIMENSION, Gemm, StoredOperand
from meshloom.ir.graph import Call, Graph, Operation
from meshloom.ir.layout import Layout
from meshloom.ir.tensor import Tensor
from meshloom.transform.iterators import rank
from meshloom.transform.nests import shares_nest


def to_matmul(group: Graph) -> Call | None:
    """The call of a Gemm on the group's tensors. None unless the group is a contraction, and then at most copies, a
    bias and a ReLU, whose last value is its only output."""
    tensors = group.tensors_by_name
    operations = group.operations
    if len(operations) < len(group.nodes) or not _is_product(operations, tensors):
        return None
    a, b, (batch, rows, columns) = factors(operations[0])
    summed = range(rank(operations[0]), len(operations[0].iterators))
    if (epilogue := _epilogue(operations)) is None:
        return None
    bias, relu = epilogue
    layouts = {"A": views.grouped(a, batch, rows, summed), "B": views.grouped(b, batch, summed, columns)}
    for name, layout in (("C", operations[-1].result), ("bias", bias)):
        layouts |= {name: views.grouped(layout, batch, rows, columns)} if layout else {}
    formats = {name: tensors[layout.tensor].precision for name, layout in layouts.items()}
    (count, m, k), n = layouts["A"].shape, layouts["B"].shape[2]
    in_place = [layout.tensor for layout in layouts.values()].count(layouts["C"].tensor) > 1
    mixed = len({each.is_float for each in formats.values()}) > 1 or formats.get("bias", formats["C"]) != formats["C"]
    if in_place or mixed or max(count, m, n, k) > MAX_DIMENSION:
        return None
    gemm = Gemm(m, n, k, count, formats["A"], formats["B"], formats["C"], bias=bool(bias), relu=relu)
    transposed = replace(gemm, transpose_a=True, transpose_b=True)
    swaps = [_same_walk(transposed, name, layouts[name]) and not _same_walk(gemm, name, layouts[name]) for name in "AB"]
    gemm = replace(gemm, transpose_a=swaps[0], transpose_b=swaps[1])
    operands = tuple(
        StoredOperand(tensors[layout.tensor].shape, views.as_operand(layout, name))
        for name, layout in layouts.items()
        if not _is_stored_as(gemm, name, layout, tensors)
    )
    if any(operand.layout.tensor == "bias" for operand in operands):
        return None
    reads = {name: layout.tensor for name, layout in layouts.items() if name != "C"}
    return Call(group.name, replace(gemm, operands=operands), reads, {"C": layouts["C"].tensor})


def factors(contraction: Operation) -> tuple[Layout, Layout, tuple[list[int], list[int], list[int]]]:
    """A and B, and the parallel iterators that are the batch, the rows and the columns. Where each operand has
    iterators of its own, B is the one along which the result is contiguous."""
    a, b = (read.layout for read in contraction.reads)
    parallel = range(rank(contraction))
    in_a, in_b = ({axis for axis in parallel if any(d.stride or d.step for d in each.axes[axis])} for each in (a, b))
    if in_b - in_a and max(in_a - in_b, default=-1) > max(in_b - in_a):
        a, b, in_a, in_b = b, a, in_b, in_a
    return a, b, (sorted(in_a & in_b), sorted(set(parallel) - in_b), sorted(in_b - in_a))


def product_sizes(contraction: Operation) -> tuple[int, int, int]:
    """Its batch, rows and columns."""
    batch, rows, columns = (prod(contraction.sizes[axis] for axis in each) for each in factors(contraction)[2])
    return batch, rows, columns


def _is_product(operations: Sequence[Operation], tensors: Mapping[str, Tensor]) -> bool:
    """A Gemm makes all of C: it cannot keep a part of what was there."""
    if not operations or not operations[0].is_contraction:
        return False
    result, depth = operations[-1].result, rank(operations[0])
    stored = {each.result.tensor for each in operations if tensors[each.result.tensor].role != "temporary"}
    whole = tensors[result.tensor].role == "output" or prod(result.shape[:depth]) == tensors[result.tensor].size
    return (
        stored == {result.tensor}
        and whole
        and "reduce" not in operations[0].iterators[:depth]
        and all(each.iterators == ("parallel",) * depth for each in operations[1:])
        and all(shares_nest(operations[:place], each, tensors) for place, each in enumerate(operations) if place)
    )


def _epilogue(operations: Sequence[Operation]) -> tuple[Layout | None, bool] | None:
    """The layout of the bias, and whether a ReLU follows. None if the work after the contraction is anything else."""
    bias, relu = None, False
    for before, operation in pairwise(operations):
        reads = {read.name: read for read in operation.reads}
        own = [name for name, read in reads.items() if read.layout.tensor == before.result.tensor]
        others = [read for name, read in reads.items() if name not in own]
        match operation.body, others:
            case [Assign(value=Var(name))], [] if name in own:
                pass
            case [Assign(value=Apply("fadd" | "add", (Var(a), Var(b))))], [other] if not (bias or relu):
                made = any(each.result.tensor == other.layout.tensor for each in operations)
                if made or other.lookup or sorted((a, b)) != sorted(reads):
                    return None
                bias = other.layout
            case [Assign(value=Apply("fmax" | "max", (Var(name), Const(zero))))], [] if name in own and not relu:
                if not (relu := repr(zero) in ("0", "0.0")):
                    return None
            case _:
                return None
    return bias, relu


def _same_walk(gemm: Gemm, name: str, view: Layout) -> bool:
    plain = gemm.storage[name].layout
    return replace(view, tensor=name) == views.with_axes(plain, plain.axes)


def _is_stored_as(gemm: Gemm, name: str, view: Layout, tensors: Mapping[str, Tensor]) -> bool:
    """Whether the product's own storage for the operand is this view of a whole tensor."""
    whole = name in gemm.storage and prod(gemm.storage[name].shape) == tensors[view.tensor].size
    return whole and _same_walk(gemm, name, view)
