"""Writes an operator's definition as an ONNX function."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from onnx import FunctionProto, NodeProto, defs, helper, numpy_helper

from meshloom.errors import BadInput
from meshloom.frontend.onnx.call import Unsupported
from meshloom.frontend.onnx.shapes import TensorType, attributes_of

OPSET = min(25, defs.onnx_opset_version())


class FunctionWriter:
    """`writer.Relu(x)` adds a node and gives its output's name. A number, a list or an array becomes a constant, and
    the empty name is an input that is left out."""

    def __init__(self, node: NodeProto, types: Sequence[TensorType | None]) -> None:
        self.op = node.op_type
        self._types = {f"input{index}": each for index, each in enumerate(types) if each}
        self._names = [f"input{index}" for index in range(len(types))]
        self._attributes = attributes_of(node)
        self._nodes: list[NodeProto] = []

    def inputs(self, required: int, most: int | None = None) -> list[str]:
        """The names of `most` inputs, or of all. Any after those must be left out."""
        most = len(self._names) if most is None else most
        names = [name if name in self._types else "" for name in self._names] + [""] * most
        if not all(names[:required]):
            raise BadInput(f"it needs {required} inputs")
        self.refuse_inputs(**{f"input {index + 1}": name for index, name in enumerate(names) if index >= most})
        return names[:most]

    def shape(self, name: str, *ranks: int) -> tuple[int, ...]:
        """Of an input, which must have one of the `ranks` if any are given."""
        shape = self._types[name].shape
        if ranks and len(shape) not in ranks:
            raise BadInput(f"an input of shape {list(shape)} must have {' or '.join(map(str, ranks))} axes")
        return shape

    def element(self, name: str) -> int:
        return self._types[name].element

    def attribute(self, name: str, default: Any = None) -> Any:
        """With no default it is required."""
        if default is None and name not in self._attributes:
            raise BadInput(f"it needs the attribute {name}")
        value = self._attributes.pop(name, default)
        if default is not None and type(value) is not type(default):
            raise BadInput(f"its attribute {name} has the wrong type")
        return value

    def count(self, name: str) -> int:
        """A required attribute that is a positive integer."""
        value: int = self.attribute(name, 0)
        if value < 1:
            raise BadInput(f"it needs the attribute {name}, above 0")
        return value

    def attributes(self, *names: str) -> dict[str, Any]:
        """Those that are given, to pass on to another operator."""
        return {name: self._attributes.pop(name) for name in names if name in self._attributes}

    def ignore(self, *names: str) -> None:
        """Attributes that change nothing here, and so need no note that they were not read."""
        self.attributes(*names)

    def refuse(self, **usual: Any) -> None:
        """Attributes that are read only with their usual values."""
        for name, value in usual.items():
            if self.attribute(name, value) != value:
                raise Unsupported(f"the attribute {name}")

    def refuse_inputs(self, **names: str) -> None:
        for role, name in names.items():
            if name:
                raise Unsupported(f"its {role}")

    def unread(self) -> list[str]:
        return [name for name, value in self._attributes.items() if value]

    def function(self, outputs: Sequence[str]) -> FunctionProto:
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_function("", self.op, self._names, outputs, self._nodes, opsets)

    def several(self, op: str, count: int, *inputs: Any, **attributes: Any) -> list[str]:
        """A node with `count` outputs."""
        names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
        while names and not names[-1]:
            names.pop()
        results = [f"{op}{len(self._nodes)}.{index}" for index in range(count)]
        self._nodes.append(helper.make_node(op, names, results, **attributes))
        return results

    def node(self, op: str, *inputs: Any, **attributes: Any) -> str:
        """A node with one output."""
        return self.several(op, 1, *inputs, **attributes)[0]

    def __getattr__(self, op: str) -> Callable[..., str]:
        return partial(self.node, op)

    def plus(self, x: str, *optional: str) -> str:
        for addend in filter(None, optional):
            x = self.Add(x, addend)
        return x

    def _constant(self, value: Any) -> str:
        values = np.asarray(value)
        return self.Constant(
            value=numpy_helper.from_array(values.astype(np.float32) if values.dtype.kind == "f" else values)
        )


OperatorDefinition = Callable[[FunctionWriter], str | list[str]]
