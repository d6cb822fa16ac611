"""Gemm, MatMul and Einsum, as products."""

from collections import Counter
from collections.abc import Sequence
from functools import partial
from math import prod, sqrt
from typing import NamedTuple

import numpy as np

from meshloom.errors import BadInput
from meshloom.frontend.graph_builder import GraphBuilder, GraphValue
from meshloom.frontend.onnx.call import NodeCall, Operator, Quantised, Unsupported
from meshloom.frontend.onnx.operators import quantisation
from meshloom.frontend.onnx.operators.elementwise import number_like, op_for
from meshloom.ir import views
from meshloom.ir.layout import Digit, Layout


def seed_as_weight(builder: GraphBuilder, call: NodeCall, weight: GraphValue, terms: int) -> None:
    """A seeded weight keeps the variance of what it multiplies, so a deep network stays in range."""
    call.seed_within(weight, builder, -sqrt(3 / terms), sqrt(3 / terms))


def matmul(builder: GraphBuilder, a: Layout, b: Layout) -> Layout:
    """Of two stacks of matrices, which broadcast."""
    if a.shape[-1] != b.shape[-2]:
        raise BadInput(f"it sums over {a.shape[-1]} elements of one operand and {b.shape[-2]} of the other")
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    rank = len(batch)
    a, b = (views.grouped(views.broadcast(x, (*batch, *x.shape[-2:])), range(rank), [rank], [rank + 1]) for x in (a, b))
    return builder.reshape(builder.product(a, b), (*batch, a.shape[1], b.shape[2]))


def _as_matrix(builder: GraphBuilder, call: NodeCall, operand: int, value: GraphValue) -> GraphValue:
    """An operand, or its scales: a vector as a row or a column, and a Gemm's transposed if it says so."""
    if len(value.shape) == 1:
        return views.grouped(builder.view(value), *([[], [0]] if operand == 0 else [[0], []]))
    if value.shape and call.attributes.get(f"trans{'AB'[operand]}"):
        *outer, rows, columns = range(len(value.shape))
        return views.transposed(builder.view(value), (*outer, columns, rows))
    return value


def _integer_matmul(builder: GraphBuilder, operands: Sequence[GraphValue], zeros: Sequence[GraphValue]) -> GraphValue:
    a, b = map(builder.view, operands)
    totals = [partial(quantisation.total, builder, x, [len(x.shape) - axis]) for x, axis in ((a, 1), (b, 2))]
    return quantisation.centred(builder, matmul(builder, a, b), a.shape[-1], zeros, totals)


def _decoded_by_column(builder: GraphBuilder, parts: Sequence[GraphValue]) -> Layout:
    """Quantised weights in the order that one row's sums take them, so that each can be used as it is decoded."""
    stored = (builder.as_read(views.transposed(builder.view(part), (1, 0))) if part.shape else part for part in parts)
    return views.transposed(quantisation.dequantised(builder, Quantised(*stored)), (1, 0))


def _matmul(builder: GraphBuilder, call: NodeCall) -> GraphValue:
    matrix = partial(_as_matrix, builder, call)
    last = [
        len(x.shape) == 1 or bool(call.attributes.get(f"trans{name}")) == (name == "B")
        for name, x in zip("AB", call.inputs, strict=False)
    ]
    if quantised := quantisation.byte_operands(builder, call, [[-1 if each else -2] for each in last]):
        codes, scales, zeros = ([matrix(0, a), matrix(1, b)] for a, b in zip(*quantised, strict=True))
        result = quantisation.rescaled(builder, _integer_matmul(builder, codes, zeros), *scales)
    else:
        a, b = (builder.view(matrix(operand, call.inputs[operand])) for operand in range(2))
        seed_as_weight(builder, call, b, b.shape[-2])
        if (weights := call.required(1).quantised) and len(b.shape) == 2 and prod(a.shape[:-1]) == 1:
            b = _decoded_by_column(builder, [matrix(1, part) for part in weights])
        result = matmul(builder, a, b)
    return builder.reshape(result, call.shape)


def _matmul_integer(builder: GraphBuilder, call: NodeCall) -> GraphValue:
    """A vector of zero points has one for each row of A, or each column of B."""
    codes, zeros = [], []
    for operand in range(2):
        given = call.required(operand)
        codes.append(_as_matrix(builder, call, operand, quantisation.signed(builder, call, given)))
        zero = quantisation.zero_point(builder, call, 2 + operand, given.element)
        zeros.append(
            quantisation.shaped(builder, zero, (*zero.shape, 1) if (operand, len(zero.shape)) == (0, 1) else zero.shape)
        )
    return builder.reshape(_integer_matmul(builder, codes, zeros), call.shape)


def _gemm(builder: GraphBuilder, call: NodeCall) -> GraphValue:
    result = _matmul(builder, call)
    alpha, beta, addend = call.attributes.get("alpha", 1.0), call.attributes.get("beta", 1.0), call.optional(2)
    if builder.kind(result) == "int" and (alpha % 1 or beta % 1):
        raise Unsupported("a product of integers scaled by a fraction")
    if alpha != 1:
        result = builder.apply(op_for(builder, "mul", result), result, number_like(builder, alpha, result))
    if addend is None or beta == 0:
        return result
    if beta == 1:
        return builder.apply(op_for(builder, "add", result), result, addend)
    return builder.apply(op_for(builder, "mac", result), addend, number_like(builder, beta, result), result)


class _EinsumOperand(NamedTuple):
    """An operand of an Einsum, with a distinct letter for each axis."""

    letters: str
    view: Layout

    def arranged(self, *groups: Sequence[str]) -> Layout:
        """An axis for each group of letters. A letter that the term lacks has one element."""
        return views.grouped(
            self.view, *([self.letters.index(each) for each in group if each in self.letters] for group in groups)
        )


def _einsum(builder: GraphBuilder, call: NodeCall) -> GraphValue:
    """The operands are taken from left to right, and a letter is summed once nothing later has it."""
    sides, out = _equation(call)
    terms = [_term(builder, letters, x) for letters, x in zip(sides, call.inputs, strict=True)]
    sizes: dict[str, int] = {}
    for letter, size in (pair for term in terms for pair in zip(term.letters, term.view.shape, strict=True)):
        if sizes.setdefault(letter, size) != size:
            raise BadInput(f"a letter of its equation stands for both {size} and {sizes[letter]} elements")
    result = _summed(builder, terms[0], out + "".join(term.letters for term in terms[1:]))
    for place, term in enumerate(terms[1:], 2):
        later = out + "".join(each.letters for each in terms[place:])
        result = _contracted(builder, result, _summed(builder, term, later + result.letters), later, sizes)
    return result.arranged(*out)


def _equation(call: NodeCall) -> tuple[list[str], str]:
    """Each operand's letters and the result's. The axes of an ellipsis are lettered from their end."""
    equation = call.attributes["equation"].decode(errors="replace").replace(" ", "")
    left, arrow, out = equation.partition("->")
    sides = left.split(",")
    hidden = [len(x.shape) - len(side.replace("...", "")) for side, x in zip(sides, call.inputs, strict=False)]
    spare = "".join(chr(0x100 + axis) for axis in range(max(hidden)))
    if not arrow:
        out = "..." + "".join(sorted(letter for letter, count in Counter(left).items() if count == 1 and letter != ","))
    sides = [side.replace("...", spare[len(spare) - count :]) for side, count in zip(sides, hidden, strict=False)]
    out = out.replace("...", spare)
    if [len(side) for side in sides] != [len(x.shape) for x in call.inputs] or len(set(out)) != len(out):
        raise BadInput(f"the equation '{equation}' does not fit its inputs")
    return sides, out


def _term(builder: GraphBuilder, letters: str, x: GraphValue) -> _EinsumOperand:
    """A repeated letter is a diagonal. An axis of one element is dropped, so that it broadcasts."""
    view = builder.view(x) if len(set(letters)) == len(letters) else builder.dense(x)
    axes: dict[str, views.Axis] = {}
    for letter, axis in zip(letters, view.axes, strict=True):
        if axis and letter in axes:
            if axis[0].size != axes[letter][0].size:
                raise BadInput("a diagonal's axes differ in length")
            axis = (Digit(axis[0].size, axis[0].stride + axes[letter][0].stride),)
        axes |= {letter: axis} if axis else {}
    return _EinsumOperand("".join(axes), views.with_axes(view, axes.values()))


def _summed(builder: GraphBuilder, term: _EinsumOperand, needed: str) -> _EinsumOperand:
    axes = [axis for axis, letter in enumerate(term.letters) if letter not in needed]
    kept = "".join(letter for letter in term.letters if letter in needed)
    total = builder.reduce(op_for(builder, "add", term.view), term.view, axes)
    return _EinsumOperand(kept, _EinsumOperand(term.letters, total).arranged(*kept))


def _contracted(
    builder: GraphBuilder, a: _EinsumOperand, b: _EinsumOperand, needed: str, sizes: dict[str, int]
) -> _EinsumOperand:
    """With nothing to sum, and an operand that adds no axis, it only scales the other."""
    shared = [letter for letter in a.letters if letter in b.letters]
    batch, summed = ([letter for letter in shared if (letter in needed) == kept] for kept in (True, False))
    rows, columns = ([letter for letter in term.letters if letter not in shared] for term in (a, b))
    letters = "".join(batch + rows + columns)
    if not summed and not (rows and columns):
        return _EinsumOperand(
            letters, builder.apply(op_for(builder, "mul", a.view), a.arranged(*letters), b.arranged(*letters))
        )
    result = builder.product(a.arranged(batch, rows, summed), b.arranged(batch, summed, columns))
    return _EinsumOperand(letters, builder.reshape(result, [sizes[letter] for letter in letters]))


OPERATORS: dict[str, Operator] = {"Einsum": _einsum, "Gemm": _gemm, "MatMul": _matmul, "MatMulInteger": _matmul_integer}
