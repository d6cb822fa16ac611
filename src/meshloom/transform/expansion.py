"""A plain product as a graph: a contraction, and then an operation each for its bias and its ReLU."""

from meshloom.errors import Span
from meshloom.ir.function import Apply, Assign, Const, Expr, Var
from meshloom.ir.gemm import Gemm
from meshloom.ir.gemm_graph import contraction_layouts, operand_tensors
from meshloom.ir.graph import Graph, IteratorKind, Operation, TensorRead
from meshloom.ir.layout import Layout, dense
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.tensor import Tensor


def expanded(gemm: Gemm) -> Rewrite:
    """Of floats. The tensors have the operands' names."""
    storage, box = gemm.storage, (gemm.batch, gemm.m, gemm.n)
    tensors = operand_tensors(gemm)
    steps = ["product", *(["biased"] if gemm.bias else []), *(["clamped"] if gemm.relu else [])]
    tensors += [Tensor(name, gemm.precision("C"), box, "temporary") for name in steps[:-1]]
    results = [dense(name, box) for name in (*steps[:-1], "C")]

    def operation(op: str, first: Layout, second: Layout | None, result: Layout) -> Operation:
        reads = (TensorRead("a", first), *([TensorRead("b", second)] if second else []))
        other: Expr = Var("b", "float") if second else Const(0.0)
        body = (Assign(Var("v", "float"), Apply(op, (Var("a", "float"), other), Span()), Span()),)
        kinds: tuple[IteratorKind, ...] = ("parallel", "parallel", "parallel", "reduce")
        return Operation(gemm.name, kinds[: len(result.axes)], reads, body, result, "fadd" if op == "fmul" else "")

    nodes = [operation("fmul", *contraction_layouts(gemm, results[0]))]
    nodes += [operation("fadd", results[0], storage["bias"].layout, results[1])] if gemm.bias else []
    nodes += [operation("fmax", results[-2], None, results[-1])] if gemm.relu else []
    return Rewrite("expansion", Graph(gemm.name, tuple(tensors), tuple(nodes)))
