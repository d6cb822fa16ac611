"""ONNX's operators as operations of a graph. Each takes the builder and a `NodeCall`, and gives the outputs."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from math import prod

import numpy as np

from meshloom.errors import BadInput
from meshloom.frontend.graph_builder import GraphBuilder, GraphValue, constant
from meshloom.frontend.onnx.call import NodeCall, Quantised, Typed, Unsupported
from meshloom.frontend.onnx.elements import INTEGERS, dtype_of, is_narrow, narrowed, precision_of
from meshloom.frontend.onnx.operators import (
    attention,
    convolutions,
    elementwise,
    indexing,
    masks,
    movement,
    norms,
    products,
    quantisation,
    reductions,
    resize,
)

_MODULES = (attention, convolutions, elementwise, indexing, movement, norms, products, quantisation, reductions, resize)
OPERATORS = {name: operator for module in _MODULES for name, operator in module.OPERATORS.items()}
STAY_IN_TYPE = frozenset(
    (*movement.OPERATORS, *indexing.SELECTING, *elementwise.SELECTING, *reductions.SELECTING, "QuantizeLinear")
)
"""Operators whose results need no rounding or wrapping to their type."""
OPTIONALLY_EMPTY = (*movement.OPERATORS, *resize.OPERATORS, *reductions.OPERATORS, "Attention")
"""Operators whose inputs after the first may have no elements, such as a list of axes or a new cache."""
REARRANGING = ("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Transpose")


def lower(builder: GraphBuilder, call: NodeCall, elements: Sequence[int]) -> list[Typed | None]:
    """The outputs, which have those element types."""
    if call.op != "Concat" and any(
        not prod(value.shape) for value in call.inputs[: 1 if call.op in OPTIONALLY_EMPTY else None]
    ):
        raise Unsupported("an input with no elements")
    precision_of(call.element)
    if quantised := _quantised(builder, call):
        values: list[GraphValue | None] = [quantisation.dequantised(builder, quantised)]
    elif call.op in ("Add", "Where") and (masked := masks.by_indexes(builder, call)):
        values = [masked]
    else:
        made = OPERATORS[call.op](builder, call)
        values = made if isinstance(made, list) else [made]
    if values[0] and values[0].shape != call.shape:
        raise BadInput(f"its inputs do not fit its output of shape {list(call.shape)}")
    outputs: list[Typed | None] = []
    for value, element, shape in zip(values, elements, call.shapes, strict=False):
        wrapped = element in INTEGERS and call.op in elementwise.OPERATORS
        if shape is None or not value:
            outputs.append(None)
            continue
        if is_narrow(element) and not (call.op in STAY_IN_TYPE or wrapped or call.op == "Cast"):
            value = builder.map(partial(narrowed, element), value, precision=precision_of(element))
        if not prod(shape):
            value = constant(np.zeros(shape, dtype_of(element)), precision_of(element))
        outputs.append(Typed(value, element, quantised))
    return outputs


def _quantised(builder: GraphBuilder, call: NodeCall) -> Quantised | None:
    """The result as codes: DequantizeLinear's, and those that an operator only picks from or rearranges."""
    if call.op == "DequantizeLinear":
        return quantisation.quantised_input(builder, call)
    source = call.required(0).quantised
    if not source or call.op not in (*REARRANGING, "Gather"):
        return None
    if call.op not in ("Transpose", "Gather") and any(part.shape for part in source[1:]):
        return None

    def moved(part: GraphValue) -> GraphValue:
        if call.op == "Gather" and part is not source.codes:
            axis, indexes = call.axis(0), call.inputs[1]
            if part.shape[axis] > 1:
                return builder.gather(part, indexes, axis)
            return builder.reshape(part, (*part.shape[:axis], *[1] * len(indexes.shape), *part.shape[axis + 1 :]))
        made: GraphValue | list[GraphValue | None] = OPERATORS[call.op](
            builder, replace(call, typed=[Typed(part, 0), *call.typed[1:]])
        )
        assert not isinstance(made, list)
        return made

    return Quantised(moved(source.codes), *(moved(part) if part.shape else part for part in source[1:]))
