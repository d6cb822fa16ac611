"""A matrix product computes what a contraction and its epilogue do."""

from collections.abc import Mapping, Sequence
from math import prod

from meshloom.ir.function import Apply, Const, Expr, Var
from meshloom.ir.gemm import Gemm
from meshloom.ir.graph import Graph, Operation
from meshloom.ir.layout import Digit, Layout
from meshloom.verify.findings import Findings, Refuted, require
from meshloom.verify.operations import UNROUNDED, check_form, is_cast, tensors_of
from meshloom.verify.operations.values import LinearValues
from meshloom.verify.strides import merged_digits

Roles = Sequence[Sequence[int]]
"""For each axis of a product's operand, the iterators that are its digits."""


def check(graph: Graph, gemm: Gemm, bound: Mapping[str, str], findings: Findings) -> None:
    """`bound` gives the graph's tensor for each of the product's operands."""
    tensors, storage = tensors_of(graph), gemm.storage
    first, *rest = operations = graph.operations
    require(len(operations) == len(graph.nodes) and first.is_contraction, "the group is no contraction")
    require(bound.keys() == storage.keys(), "an operand of the product has no tensor")
    for name, operand in storage.items():
        tensor = tensors[bound[name]]
        require(
            (prod(operand.shape), gemm.precision(name)) == (tensor.size, tensor.precision),
            f"{name} is not {tensor.name}",
        )
    depth, last = first.iterators.count("parallel"), operations[-1]
    for operation in operations:
        check_form(operation, tensors)
        own = first.iterators if operation is first else ()
        require(
            operation.iterators == ("parallel",) * depth + ("reduce",) * own.count("reduce"), "the iterators differ"
        )
        require(operation.sizes[:depth] == first.sizes[:depth], "the epilogue is not of the product's size")
        require(
            tensors[operation.result.tensor].role == "temporary" or operation.result.tensor == bound["C"],
            "a result is lost",
        )
    whole = tensors[bound["C"]].role == "output" or last.result_size == tensors[bound["C"]].size
    require(last.result.tensor == bound["C"] and whole, "the product does not leave C as the group does")
    roles = _roles(first, {name: (bound[name], _walks(storage[name].layout)) for name in "AB"})
    require(
        [prod(first.sizes[axis] for axis in each) for each in roles] == [gemm.batch, gemm.m, gemm.n], "the sizes differ"
    )
    require(_walks(last.result, roles) == _walks(storage["C"].layout), "C is stored at other addresses")

    values = LinearValues(ordered=True)
    found, is_float = values.make("product"), gemm.precision("C").is_float
    made = {first.result.tensor: (first, found)}
    if gemm.bias:
        bias = values.make(bound["bias"], _walks(storage["bias"].layout))
        found = _apply(values, "fadd" if is_float else "add", (found, bias))
    if gemm.relu:
        found = _apply(values, "fmax" if is_float else "max", (found, values.constant(0.0 if is_float else 0)))
    for operation in rest:
        known = {}
        for read in operation.reads:
            require(not read.lookup and not read.fill, "a product's operand is read plainly")
            if read.layout.tensor in made:
                maker, known[read.name] = made[read.layout.tensor]
                in_step = _walks(read.layout, roles) == _walks(maker.result, roles)
                require(in_step and not is_cast(maker, tensors), f"{read.layout.tensor} must be stored")
            else:
                known[read.name] = values.make(read.layout.tensor, _walks(read.layout, roles))
        for assign in operation.body:
            known[assign.target.name] = _expression(assign.value, known, values)
        maker, _ = made.get(operation.result.tensor, (operation, 0))
        require(_walks(maker.result, roles) == _walks(operation.result, roles), "a tensor is written in two ways")
        made[operation.result.tensor] = operation, known[operation.body[-1].target.name]
    require(found == made[bound["C"]][1], "the product's epilogue gives other values")
    if rest and is_float and gemm.precision("C").bits < 32:
        findings.assume(UNROUNDED)
    findings.steps += len(storage) + len(rest)


def _roles(contraction: Operation, operands: Mapping[str, tuple[str, object]]) -> Roles:
    """The iterators of the batch, the rows and the columns, for which its reads are the product's A and B."""
    depth = contraction.iterators.count("parallel")
    summed = range(depth, len(contraction.iterators))
    for a, b in (contraction.reads, contraction.reads[::-1]):
        moves = [
            tuple(any(d.stride or d.step for d in each.layout.axes[axis]) for each in (a, b)) for axis in range(depth)
        ]
        batch, rows, columns = (
            [axis for axis in range(depth) if moves[axis] in wanted]
            for wanted in ([(True, True)], [(True, False), (False, False)], [(False, True)])
        )
        seen = {"A": (a, (batch, rows, summed)), "B": (b, (batch, summed, columns))}
        if operands == {name: (read.layout.tensor, _walks(read.layout, roles)) for name, (read, roles) in seen.items()}:
            return batch, rows, columns
    raise Refuted("the product's A and B are not what the contraction reads")


def _walks(layout: Layout, roles: Roles | None = None) -> object:
    """The addresses along each axis, in a form that does not depend on how they are cut into digits."""
    axes = [[digit for axis in each for digit in layout.axes[axis]] for each in roles] if roles else layout.axes
    return layout.offset, layout.borders, tuple(map(_walk, axes))


def _walk(digits: Sequence[Digit]) -> tuple[Digit, ...]:
    require(all(digit.size > 0 for digit in digits), "an operand's layout is empty")
    return merged_digits(digit if digit.step else Digit(digit.size, digit.stride) for digit in digits)


def _apply(values: LinearValues, op: str, args: Sequence[int]) -> int:
    return values.apply(op, sorted(args) if op == "fadd" else args)


def _expression(value: Expr, known: Mapping[str, int], values: LinearValues) -> int:
    if isinstance(value, Apply):
        return _apply(values, value.op, [_expression(arg, known, values) for arg in value.args])
    if isinstance(value, Const):
        return values.constant(value.value)
    if not isinstance(value, Var) or value.name not in known:
        raise Refuted("the epilogue uses a value that a product does not have")
    return known[value.name]
