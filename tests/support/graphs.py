"""Seeded random ONNX graphs that mix views, element-wise work, reductions and products."""

import math
import random

import numpy as np
from onnx import TensorProto
from support.models import Graph

MAX_ELEMENTS = 400


def random_graph(path, seed, nodes=10):
    """Saves a model, and gives values for its inputs."""
    maker = _Maker(seed)
    while len(maker.values) < nodes:
        name, shape = maker.random.choice(maker.values[-3:])
        before = len(maker.graph.nodes)
        made = maker.random.choice(MOVES)(maker, name, shape)
        if made and math.prod(made[1]) <= MAX_ELEMENTS:
            maker.values.append((made[0], tuple(made[1])))
        else:
            del maker.graph.nodes[before:]
    outputs = {maker.values[-1][0], maker.random.choice(maker.values[1:])[0]}
    maker.graph.save(path, *sorted(outputs))
    return maker.inputs


class _Maker:
    def __init__(self, seed):
        self.graph, self.random = Graph(18, seed), random.Random(seed)
        shape = tuple(self.random.choice([1, 2, 3, 4, 6]) for _ in range(self.random.choice([2, 3, 4, 4])))
        shape = shape if math.prod(shape) <= MAX_ELEMENTS else shape[1:]
        self.inputs = {"x": self.graph.random.uniform(-1, 1, shape).astype(np.float32)}
        self.values = [(self.graph.input("x", shape), shape)]

    def axis(self, shape):
        return self.random.randrange(len(shape))

    def transpose(self, x, shape):
        order = self.random.sample(range(len(shape)), len(shape))
        return self.graph.Transpose(x, perm=order), [shape[axis] for axis in order]

    def reshape(self, x, shape):
        left, sizes = math.prod(shape), []
        for _ in range(self.random.randrange(4)):
            sizes.append(self.random.choice([size for size in range(1, left + 1) if left % size == 0]))
            left //= sizes[-1]
        return self.graph.Reshape(x, [*sizes, -1]), [*sizes, left]

    def slice(self, x, shape):
        axis, step = self.axis(shape), self.random.choice([1, 1, 2, -1])
        start = self.random.randrange(shape[axis])
        stop = self.random.randint(start + 1, shape[axis]) if step > 0 else -999
        size = len(range(shape[axis])[start:stop:step])
        return self.graph.Slice(x, [start], [stop], [axis], [step]), _with(shape, axis, size)

    def unary(self, x, shape):
        return getattr(self.graph, self.random.choice(["Relu", "Tanh", "Sigmoid", "Neg", "Erf"]))(x), shape

    def binary(self, x, shape):
        fitting = [name for name, other in self.values if _broadcasts(other, shape)]
        weight = self.graph.weight(*(self.random.choice([1, size]) for size in shape[self.axis(shape) :]))
        other = self.random.choice([*fitting, weight])
        op = self.random.choice(["Add", "Sub", "Mul", "Max", "Where"])
        if op == "Where":
            return self.graph.Where(self.graph.Less(other, 0.123), x, other), shape
        return getattr(self.graph, op)(other, x), shape

    def reduce(self, x, shape):
        axes = {self.axis(shape), self.axis(shape)}
        op = getattr(self.graph, self.random.choice(["ReduceMean", "ReduceMax", "ReduceSumSquare"]))
        return op(x, sorted(axes)), [1 if axis in axes else size for axis, size in enumerate(shape)]

    def softmax(self, x, shape):
        return self.graph.Softmax(x, axis=self.axis(shape)), shape

    def norm(self, x, shape):
        axis = self.axis(shape)
        return self.graph.LayerNormalization(x, self.graph.weight(*shape[axis:]), axis=axis, epsilon=0.1), shape

    def matmul(self, x, shape):
        if len(shape) > 1 and self.random.random() < 0.4:
            order = [*range(len(shape) - 2), len(shape) - 1, len(shape) - 2]
            return self.graph.MatMul(x, self.graph.Transpose(x, perm=order)), [*shape[:-1], shape[-2]]
        width = self.random.choice([2, 4, 6])
        return self.graph.MatMul(x, self.graph.weight(shape[-1], width, terms=shape[-1])), [*shape[:-1], width]

    def window(self, x, shape):
        if len(shape) < 3:
            return None
        taps, strides, dilations = ([self.random.randint(1, most) for _ in shape[2:]] for most in (3, 2, 2))
        pads = [self.random.randrange(size) for size in taps * 2]
        op = self.random.choice(["Conv", "Conv", "MaxPool", "AveragePool"])
        dilations = dilations if op == "Conv" else [1] * len(taps)
        sides = [
            (side + pads[axis] + pads[axis + len(taps)] - (taps[axis] - 1) * dilations[axis] - 1) // strides[axis] + 1
            for axis, side in enumerate(shape[2:])
        ]
        if min(sides) < 1:
            return None
        if op != "Conv":
            return getattr(self.graph, op)(x, kernel_shape=taps, strides=strides, pads=pads), [*shape[:2], *sides]
        groups = self.random.choice([1, 1, shape[1]])
        weight = self.graph.weight(2 * groups, shape[1] // groups, *taps, terms=shape[1] * math.prod(taps))
        y = self.graph.Conv(
            x, weight, self.graph.weight(2 * groups), strides=strides, pads=pads, dilations=dilations, group=groups
        )
        return y, [shape[0], 2 * groups, *sides]

    def concat(self, x, shape):
        axis = self.axis(shape)
        fitting = [
            value
            for value in self.values
            if len(value[1]) == len(shape) and _with(value[1], axis, shape[axis]) == shape
        ]
        other, size = self.random.choice(fitting)
        return self.graph.Concat(x, other, axis=axis), _with(shape, axis, shape[axis] + size[axis])

    def pad(self, x, shape):
        axis, mode = self.axis(shape), self.random.choice(["constant", "edge"])
        return self.graph.Pad(x, [1, 2], 0.5, [axis], mode=mode), _with(shape, axis, shape[axis] + 3)

    def gather(self, x, shape):
        axis = self.axis(shape)
        chosen = self.graph.random.integers(-shape[axis], shape[axis], 2)
        if self.random.random() < 0.5:
            self.inputs[name := f"chosen{len(self.inputs)}"] = chosen
            chosen = self.graph.input(name, [2], TensorProto.INT64)
        return self.graph.Gather(x, chosen, axis=axis), _with(shape, axis, 2)

    def tile(self, x, shape):
        axis = self.axis(shape)
        return self.graph.Tile(x, _with([1] * len(shape), axis, 2)), _with(shape, axis, 2 * shape[axis])


MOVES = [_Maker.transpose, _Maker.reshape, _Maker.unary, _Maker.binary, _Maker.binary, _Maker.window] * 2
MOVES += [_Maker.slice, _Maker.reduce, _Maker.reduce, _Maker.softmax, _Maker.norm, _Maker.matmul, _Maker.matmul]
MOVES += [_Maker.concat, _Maker.pad, _Maker.gather, _Maker.tile]


def _with(shape, axis, size):
    return (*shape[:axis], size, *shape[axis + 1 :])


def _broadcasts(small, large):
    return len(small) <= len(large) and all(a in (1, b) for a, b in zip(small[::-1], large[::-1], strict=False))
