"""A contraction, and the element-wise work after it, as a matrix product."""

from collections.abc import Mapping, Sequence
from math import prod

from msgspec.structs import replace

from meshloom.ir import views
from meshloom.ir.function import Apply, Const, Expr, Var
from meshloom.ir.gemm import MAX_DIMENSION, Gemm, Operand, Step
from meshloom.ir.graph import Call, Graph, Operation
from meshloom.ir.layout import Layout
from meshloom.ir.tensor import Tensor
from meshloom.transform.iterators import rank
from meshloom.transform.nests import shares_nest

Argument = str | int | float


def to_matmul(group: Graph) -> Call | None:
    """The call of a Gemm on the group's tensors. None unless the group is a contraction with an epilogue that a Gemm's
    steps can spell, whose last value is its only output."""
    tensors = {tensor.name: tensor for tensor in group.tensors}
    operations = [node for node in group.nodes if isinstance(node, Operation)]
    if len(operations) < len(group.nodes) or not _is_product(operations, tensors):
        return None
    contraction, *epilogue = operations
    a, b, (batch, rows, columns) = factors(contraction)
    summed = range(rank(contraction), len(contraction.iterators))
    layouts = {"A": views.grouped(a, batch, rows, summed), "B": views.grouped(b, batch, summed, columns)}
    extras: dict[Layout, str] = {}
    if (steps := _steps(contraction, epilogue, extras)) is None:
        return None
    layouts["C"] = views.grouped(operations[-1].result, batch, rows, columns)
    layouts |= {name: views.grouped(layout, batch, rows, columns) for layout, name in extras.items()}
    formats = {name: tensors[layout.tensor].precision for name, layout in layouts.items()}
    (count, m, k), n = layouts["A"].shape, layouts["B"].shape[2]
    if any(formats[name] != formats["C"] for name in extras.values()) or max(count, m, n, k) > MAX_DIMENSION:
        return None
    in_place = [layout.tensor for layout in layouts.values()].count(layouts["C"].tensor) > 1
    if in_place or len({each.is_float for each in formats.values()}) > 1:
        return None
    gemm = Gemm(m, n, k, count, formats["A"], formats["B"], formats["C"], steps=steps)
    gemm, layouts = _in_plain_words(gemm, layouts, tensors)
    operands = tuple(
        Operand(tensors[layout.tensor].shape, views.as_operand(layout, name))
        for name, layout in layouts.items()
        if not _is_stored_as(gemm, name, layout, tensors)
    )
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


def _steps(contraction: Operation, epilogue: Sequence[Operation], extras: dict[Layout, str]) -> tuple[Step, ...] | None:
    """Names each further operand in `extras`. None if a body uses a scalar or an iterator, or a read is not plain."""
    made: dict[str, Argument] = {contraction.result.tensor: "product"}
    steps: list[Step] = []

    def argument(value: Expr, names: Mapping[str, Argument]) -> Argument:
        if isinstance(value, Apply):
            args = tuple(argument(arg, names) for arg in value.args)
            steps.append(Step(f"s{len(steps)}", value.op, args))
            return steps[-1].name
        assert isinstance(value, Const | Var)
        return value.value if isinstance(value, Const) else names[value.name]

    last: Argument = "product"
    for operation in epilogue:
        names: dict[str, Argument] = {}
        for read in operation.reads:
            if read.lookup or read.layout.borders:
                return None
            own = read.layout.tensor in made
            names[read.name] = made[read.layout.tensor] if own else extras.setdefault(read.layout, f"x{len(extras)}")
        for step in operation.body:
            try:
                last = names[step.target.name] = argument(step.value, names)
            except KeyError:
                return None
        made[operation.result.tensor] = last
    return tuple(steps) if last == (steps[-1].name if steps else "product") else None


def _in_plain_words(
    gemm: Gemm, layouts: dict[str, Layout], tensors: Mapping[str, Tensor]
) -> tuple[Gemm, dict[str, Layout]]:
    """Transposes, a bias and a ReLU as the options of those names, which every family takes."""
    turned = replace(gemm, transpose_a=True, transpose_b=True)
    a, b = (_same_walk(turned, name, layouts[name]) and not _same_walk(gemm, name, layouts[name]) for name in "AB")
    gemm, prefix = replace(gemm, transpose_a=a, transpose_b=b), "f" * gemm.precision("C").is_float
    steps = [(step.op, set(step.args)) for step in gemm.steps]
    bias = steps[:1] == [(f"{prefix}add", {"product", "x0"})]
    bias = bias and _is_stored_as(replace(gemm, bias=True), "bias", layouts["x0"], tensors)
    last = "s0" if bias else "product"
    relu = [(step.op, step.args) for step in gemm.steps[bias:]] == [(f"{prefix}max", (last, 0))]
    if len(steps) != bias + relu:
        return gemm, layouts
    renamed = {"bias" if name == "x0" else name: view for name, view in layouts.items()}
    return replace(gemm, bias=bias, relu=relu, steps=()), renamed


def _same_walk(gemm: Gemm, name: str, view: Layout) -> bool:
    plain = gemm.storage[name].layout
    return replace(view, tensor=name) == views.with_axes(plain, plain.axes)


def _is_stored_as(gemm: Gemm, name: str, view: Layout, tensors: Mapping[str, Tensor]) -> bool:
    """Whether the product's own storage for the operand is this view of a whole tensor."""
    whole = name in gemm.storage and prod(gemm.storage[name].shape) == tensors[view.tensor].size
    return whole and _same_walk(gemm, name, view)
