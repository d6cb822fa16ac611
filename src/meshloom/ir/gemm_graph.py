"""A product as a graph, for the code that takes only graphs."""

from collections.abc import Sequence
from typing import Any

from meshloom.errors import Span
from meshloom.ir.function import Apply, Assign, Const, Expr, Var
from meshloom.ir.gemm import Gemm
from meshloom.ir.graph import Graph, Operation, TensorRead
from meshloom.ir.layout import Digit, Layout, dense
from meshloom.ir.ops import for_kind
from meshloom.ir.tensor import Tensor


def product_graph(gemm: Gemm) -> Graph:
    """A product as a contraction, and then its epilogue. The tensors have the operands' names."""
    storage, box, kind = gemm.storage, (gemm.batch, gemm.m, gemm.n), gemm.precision("C").kind
    tensors = operand_tensors(gemm)

    def operand(arg: str | float) -> Expr:
        return Var(arg, kind) if isinstance(arg, str) else Const(arg)

    def assign(name: str, op: str, args: Sequence[str | float]) -> Assign:
        return Assign(Var(name, kind), Apply(op, tuple(map(operand, args)), Span()), Span())

    sums = dense("product", box) if gemm.epilogue else storage["C"].layout
    a, b, result = contraction_layouts(gemm, sums)
    reads, body = (TensorRead("A", a), TensorRead("B", b)), (assign("product", for_kind("mul", kind), "AB"),)
    parallel: Any = ("parallel",) * 3
    nodes = [Operation(gemm.name, (*parallel, "reduce"), reads, body, result, for_kind("add", kind))]
    if gemm.epilogue:
        tensors.append(Tensor("product", gemm.accumulator.value, box, "temporary"))
        extras = [TensorRead(name, each.layout) for name, each in storage.items() if name not in ("A", "B", "C")]
        names = ["product", *(op for op, _ in gemm.epilogue)]
        steps = tuple(assign(op, op, (last, other)) for last, (op, other) in zip(names, gemm.epilogue, strict=False))
        nodes.append(Operation(gemm.name, parallel, (TensorRead("product", sums), *extras), steps, storage["C"].layout))
    return Graph(gemm.name, tuple(tensors), tuple(nodes))


def operand_tensors(gemm: Gemm) -> list[Tensor]:
    return [
        Tensor(name, gemm.precision(name), operand.shape, "output" if name == "C" else "input")
        for name, operand in gemm.storage.items()
    ]


def contraction_layouts(gemm: Gemm, sums: Layout) -> tuple[Layout, Layout, Layout]:
    """Those of A, B and the `sums`, over the four iterators: the batch, m, n and k."""
    sizes, storage = (gemm.batch, gemm.m, gemm.n, gemm.k), gemm.storage

    def over(layout: Layout, order: Sequence[int | None]) -> Layout:
        axes = [(Digit(size, 0),) if at is None else layout.axes[at] for at, size in zip(order, sizes, strict=True)]
        return Layout(layout.tensor, tuple(axes), layout.offset, layout.borders)

    a, b = over(storage["A"].layout, (0, 1, None, 2)), over(storage["B"].layout, (0, None, 2, 1))
    return a, b, over(sums, (0, 1, 2, None))
