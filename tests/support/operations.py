"""Seeded random graphs of operations, with what no ONNX model has: updates in place, partial writes and scalars."""

import math
import random

import numpy as np

from meshloom.errors import Span
from meshloom.ir.function import Apply, Assign, Const, Scalar, Var
from meshloom.ir.graph import Graph, Lookup, Operation, TensorRead, index
from meshloom.ir.layout import Border, Digit, Layout
from meshloom.ir.precision import Precision
from meshloom.ir.tensor import Tensor

SHAPES = [(24,), (4, 6), (6, 4), (2, 12), (2, 3, 4), (4, 1, 6)]
A, B = Var("a", "float"), Var("b", "float")


def call(op, *args):
    return Apply(op, args, Span())


def layout(tensor, sizes, strides=None, offset=0):
    strides = strides or [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]
    return Layout(tensor, tuple((Digit(*each),) for each in zip(sizes, strides, strict=True)), offset)


def operation(value, layouts, result, kinds=None, combiner="", name=""):
    reads = (
        each if isinstance(each, TensorRead) else TensorRead(n, each) for n, each in zip("ab", layouts, strict=False)
    )
    body = (Assign(Var("v", "float"), value, Span()),)
    kinds = tuple(kinds or ["parallel"] * len(result.axes))
    return Operation(name or result.tensor, kinds, tuple(reads), body, result, combiner, name)


def random_operations(seed, count=7):
    """A graph, and values for its inputs."""
    maker = _Maker(seed)
    while len(maker.nodes) < count:
        maker.random.choice(MOVES)(maker)
    maker.tensors[maker.full[-1]] = Tensor(maker.full[-1], Precision.Fp32, (24,), "output")
    maker.tensors["x"] = Tensor("x", Precision.Fp32, (24,), "inout")
    values = np.random.default_rng(seed)
    inputs = {"x": values.uniform(-1, 1, 24), "w": values.uniform(-1, 1, 144), "at": values.integers(-4, 4, 4)}
    graph = Graph("random", tuple(maker.tensors.values()), tuple(maker.nodes), (Scalar("alpha", "float", 0.75),))
    return graph, {name: each.astype(np.float32 if name != "at" else np.int32) for name, each in inputs.items()}


class _Maker:
    def __init__(self, seed):
        self.random, self.nodes, self.full = random.Random(seed), [], ["x"]
        self.tensors = {
            "w": Tensor("w", Precision.Fp32, (144,), "input"),
            "at": Tensor("at", Precision.Int32, (4,), "input"),
        }

    def new(self, size=24):
        name = f"t{len(self.tensors)}"
        self.tensors[name] = Tensor(name, Precision.Fp32, (size,), "temporary")
        return name

    def source(self):
        return self.random.choice(self.full[-2:])

    def destination(self):
        if self.random.random() < 0.2:
            return self.random.choice(self.full)
        self.full.append(self.new())
        return self.full[-1]

    def view(self, tensor, sizes):
        order = list(range(len(sizes)))
        if self.random.random() < 0.3:
            self.random.shuffle(order)
        strides = [math.prod(sizes[each] for each in order[order.index(axis) + 1 :]) for axis in range(len(sizes))]
        return layout(tensor, sizes, strides)

    def elementwise(self):
        sizes = self.random.choice(SHAPES)
        other = self.random.choice([self.view(self.source(), sizes), layout("w", sizes, [0] * (len(sizes) - 1) + [1])])
        counted = call("itof", index(self.random.randrange(len(sizes))))
        term = self.random.choice([B, B, B, B, Const(0.5), Var("alpha", "float"), counted])
        value = call(self.random.choice(["fadd", "fsub", "fmul", "fmax"]), A, term)
        reads = [self.view(self.source(), sizes), other][: 1 + (term is B)]
        self.nodes.append(operation(value, reads, self.view(self.destination(), sizes)))

    def centre(self):
        (rows, columns), source = self.random.choice(SHAPES[1:4]), self.source()
        whole, totals = self.view(source, (rows, columns)), layout(self.new(rows), (rows, columns), (1, 0))
        self.nodes.append(operation(A, [whole], totals, ["parallel", "reduce"], self.random.choice(["fadd", "fmax"])))
        self.nodes.append(operation(call("fsub", A, B), [whole, totals], layout(self.destination(), (rows, columns))))

    def product(self):
        (m, k), source = self.random.choice(SHAPES[1:4]), self.source()
        a, b = layout(source, (m, k, k), (k, 1, 0)), layout("w", (m, k, k), (0, k, 1))
        result = layout(self.destination(), (m, k, k), self.random.choice([(k, 0, 1), (1, 0, m)]))
        self.nodes.append(operation(call("fmul", A, B), [a, b], result, ["parallel", "reduce", "parallel"], "fadd"))

    def window(self):
        turn = self.random.choice([1, -1])
        axes = (Digit(4, 6),), (Digit(6, turn, 0, 1),), (Digit(3, turn, 0, 1),)
        read = TensorRead("a", Layout(self.source(), axes, -1 if turn > 0 else 6, (Border(-1, 6),)), 0.25)
        result = layout(self.destination(), (4, 6, 3), (6, 1, 0))
        self.nodes.append(operation(A, [read], result, ["parallel", "parallel", "reduce"], "fadd"))

    def shift(self):
        size = self.random.choice([6, 20])
        read, written = (
            layout(each, (size,), offset=self.random.choice([0, 4, 24 - size]))
            for each in (self.source(), self.source())
        )
        self.nodes.append(operation(call("fneg", A), [read], written))

    def scan(self):
        read = self.view(self.source(), (4, 6))
        kinds = self.random.sample(["parallel", "scan"], 2)
        self.nodes.append(operation(A, [read], layout(self.destination(), (4, 6)), kinds, "fadd"))

    def gather(self):
        rows = TensorRead("b", layout(self.source(), (4, 6), (0, 1)), lookup=Lookup("a", 6, 4))
        self.nodes.append(operation(B, [layout("at", (4, 6), (1, 0)), rows], layout(self.destination(), (4, 6))))


MOVES = [
    *[_Maker.elementwise] * 6,
    *[_Maker.centre, _Maker.product] * 2,
    _Maker.window,
    _Maker.shift,
    _Maker.scan,
    _Maker.gather,
]
