"""Graphs of fused operators for Tensix, built as the ONNX reader builds them, with inputs and exact results."""

from functools import partial, reduce

import numpy as np
from msgspec.structs import replace
from support.graphs import Graph as OnnxGraph

from meshloom.frontend.graph_builder.builder import GraphBuilder
from meshloom.frontend.graph_builder.host import Host
from meshloom.interp.graph import GraphRun
from meshloom.ir import views
from meshloom.ir.expressions import scalar
from meshloom.ir.function import Const, Scalar, Var
from meshloom.ir.layout import Border, Digit
from meshloom.ir.precision import Precision
from meshloom.sim.formats import rounded


class Arrays(GraphBuilder):
    def given(self, *shape, precision=Precision.Fp32):
        return self.view(Host(shape, precision, None, streamed=True))

    def graph(self, *results, precision=Precision.Bf16):
        built, _ = self.finish("kernel", [each.tensor for each in results])
        tensors = (replace(each, precision=precision) if each.precision.is_float else each for each in built.tensors)
        return replace(built, tensors=tuple(tensors))

    def softmax(self, x, axis=-1):
        axes = [axis % len(x.axes)]
        powers = self.apply("exp", self.apply("fsub", x, self.reduce("fmax", x, axes)))
        return self.apply("fdiv", powers, self.reduce("fadd", powers, axes))

    def mean(self, x, axes):
        return self.apply("fmul", self.reduce("fadd", x, axes), 1 / np.prod([x.shape[each] for each in axes]).item())

    def norm(self, x, axes):
        centred = self.apply("fsub", x, self.mean(x, axes))
        variance = self.mean(self.apply("fmul", centred, centred), axes)
        return self.apply("fdiv", centred, self.apply("sqrt", self.apply("fadd", variance, 1e-5)))

    def windows(self, image, size, stride, pad):
        """[n, h, w, c] as [n, h, w, rows, columns, c]."""
        (n, h, w, c), places = image.shape, [(side + 2 * pad - size) // stride + 1 for side in image.shape[1:3]]
        steps = w * c, c
        axes = [(Digit(n, h * w * c),)]
        axes += [(Digit(places[k], stride * steps[k], k if pad else -1, stride * bool(pad)),) for k in (0, 1)]
        axes += [(Digit(size, steps[k], k if pad else -1, int(bool(pad))),) for k in (0, 1)] + [(Digit(c, 1),)]
        borders = (Border(-pad, h), Border(-pad, w)) if pad else ()
        return views.with_axes(replace(image, offset=-pad * sum(steps), borders=borders), axes)


def elementwise(b, m=70, n=100):
    x, y, bias, scale = b.given(m, n), b.given(m, n), b.given(n), b.given(m, 1)
    picked = b.map(lambda p, q: scalar("fselect", scalar("flt", p, q), scalar("tanh", p), scalar("erf", q)), x, y)
    return b.apply("fmul", b.apply("fadd", picked, bias), scale)


def transposed(b, m=70, n=100):
    return b.apply("fsub", b.given(m, n), views.transposed(b.given(n, m), [1, 0]))


def softmax(b, m=70, n=100):
    return b.softmax(b.given(m, n))


def column_softmax(b, m=70, n=100):
    return b.softmax(b.given(m, n), 0)


def layer_norm(b, m=70, n=100):
    return b.apply("fadd", b.apply("fmul", b.norm(b.given(m, n), [1]), b.given(n)), b.given(n))


def total(b, m=70, n=100):
    return b.reduce("fadd", b.apply("fabs", b.given(m, n)), [0, 1])


def linear(b, m=70, n=100, k=150):
    product = b.product(b.given(1, m, k), b.given(1, k, n))
    return b.apply("fmax", b.apply("fadd", b.apply("fadd", product, b.given(n)), b.given(m, n)), 0.0)


def summed(b, m=70, n=96, k=64):
    """Two products with their biases, as where a residual block has a projection."""
    first, second = (b.product(b.given(1, m, depth), b.given(1, depth, n)) for depth in (k, k + 40))
    return b.apply("fadd", b.apply("fadd", first, b.given(n)), b.apply("fadd", second, b.given(n)))


def biased(b, m=70, n=96, k=64):
    return b.apply("fabs", b.apply("fadd", b.product(b.given(1, m, k), b.given(1, k, n)), b.given(n)))


def attention(b, heads=2, queries=70, keys=200, depth=40, causal=False):
    q, k, v = b.given(heads, queries, depth), b.given(heads, keys, depth), b.given(heads, keys, depth)
    scores = b.apply("fmul", b.product(q, views.transposed(k, [0, 2, 1])), depth**-0.5)
    if causal:
        rows, columns = (b.positions(scores.shape, axis) for axis in (1, 2))
        scores = b.map(lambda s, i, j: scalar("fselect", scalar("le", j, i), s, Const(-np.inf)), scores, rows, columns)
    powers = b.apply("exp", b.apply("fsub", scores, b.reduce("fmax", scores, [2])))
    return b.apply("fdiv", b.product(powers, v), b.reduce("fadd", powers, [2]))


def convolution(b, side=9, channels=32, filters=48, stride=1):
    patches = views.grouped(b.windows(b.given(2, side, side, channels), 3, stride, 1), [], [0, 1, 2], [3, 4, 5])
    return b.product(patches, b.given(1, 9 * channels, filters))


def strided(b, side=18, channels=32):
    return convolution(b, side, channels, stride=2)


def depthwise(b, side=9, channels=48):
    terms = b.apply("fmul", b.windows(b.given(2, side, side, channels), 3, 1, 1), b.given(3, 3, channels))
    biased = b.apply("fadd", b.reduce("fadd", terms, [3, 4]), b.given(channels))
    return b.apply("fmin", b.apply("fmax", biased, 0.0), 6.0)


def max_pool(b, side=9, channels=5):
    return b.reduce("fmax", b.windows(b.given(2, side, side, channels), 3, 2, 1), [3, 4], -3.39e38)


def embedding(b, rows=50, width=64):
    return b.gather(b.given(rows, width), b.given(2, 37, precision=Precision.Int32), 0)


def integers(b, m=40, n=37):
    counts = b.given(m, n, precision=Precision.Int32)
    return b.apply("select", b.apply("flt", b.given(m, n), 0.0), b.apply("mul", counts, -3), 70_000)


def sliced(b, m=40, n=96):
    return b.apply("fneg", views.sliced(b.given(m, n + 32), 1, range(16, n + 16)))


def causal_attention(b, **sizes):
    return attention(b, **{"queries": 100, "keys": 100} | sizes, causal=True)


def windowed_chunk(b, queries=128, keys=320, window=100):
    """The first query is at the row that the scalar "start" gives."""

    def visible(score, query, row):
        own = scalar("add", query, Var("start", "int"))
        seen = scalar("and", scalar("le", row, own), scalar("lt", scalar("add", own, -window), row))
        return scalar("fselect", seen, score, Const(-np.inf))

    scores = b.product(b.given(1, queries, 32), views.transposed(b.given(1, keys, 32), [0, 2, 1]))
    scores = b.map(visible, scores, *(b.positions(scores.shape, axis) for axis in (1, 2)))
    mixed = b.product(b.softmax(scores), b.given(1, keys, 32))
    return replace(b.graph(mixed), scalars=(Scalar("start", "int", keys - queries),))


def group_norm(b, groups=3, channels=8, places=50):
    normalised = b.norm(b.given(2, groups, channels, places), [2, 3])
    return b.apply("fmul", normalised, b.given(groups, channels, 1))


def interleaved_norm(b, groups=3, channels=8, places=50):
    return b.norm(b.given(2, places, groups, channels), [1, 3])


def rotary(b, heads=3, tokens=40, half=32):
    x, cos, sin = b.given(heads, tokens, 2 * half), b.given(tokens, half), b.given(tokens, half)
    first, second = (views.sliced(x, 2, range(start, start + half)) for start in (0, half))
    return b.apply("fsub", b.apply("fmul", first, cos), b.apply("fmul", second, sin))


def gated(b, m=70, n=100, k=64):
    x = b.given(1, m, k)
    gate, up = (b.product(x, b.given(1, k, n)) for _ in range(2))
    return b.apply("fmul", b.apply("fdiv", gate, b.apply("fadd", b.apply("exp", b.apply("fneg", gate)), 1.0)), up)


def layers(b, m=1010, n=128):
    """Three programs, between which each core can keep its own rows."""
    x = b.given(1, m, n)
    hidden = b.apply("fmax", b.product(x, b.given(1, n, n)), 0.0)
    scores = b.apply("fadd", b.product(hidden, b.given(1, n, n)), hidden)
    return b.product(b.apply("tanh", b.apply("fmul", scores, 0.01)), b.given(1, n, 32))


def functions(b, m=33, n=35):
    """Every operation of the vector unit that no other kind has, each a term of one sum."""
    x, y, bits = b.given(m, n), b.given(m, n), b.given(m, n, precision=Precision.Int32)

    def formula(x, y, bits):
        positive, wide = scalar("fadd", scalar("fabs", x), Const(0.5)), scalar("fmul", y, Const(3.0))
        terms = [scalar(op, positive) for op in ("log", "log1p", "sqrt")] + [
            scalar("fpow", positive, scalar("tanh", y))
        ]
        terms += [scalar(op, x) for op in ("sin", "cos", "expm1", "erfc")]
        terms += [scalar(op, wide) for op in ("ffloor", "frint", "round_bf16")] + [scalar("fmin", x, y)]
        whole = [
            scalar(op, *pair)
            for op in ("feq", "fne", "flt", "fle")
            for pair in ((x, y), (Const(0.5), x), (x, Const(0.5)))
        ]
        whole += [
            scalar("ftoi", wide),
            scalar("mod", bits, Const(7)),
            scalar("xor", scalar("or", bits, Const(9)), Const(-3)),
        ]
        terms += [scalar("fmul", scalar("itof", each), Const(0.25)) for each in whole]
        terms += [scalar("fsub", Const(1.0), y), scalar("fmin", y, Const(0.5)), scalar("fmax", x, Const(0.5))]
        return reduce(partial(scalar, "fadd"), terms)

    return b.map(formula, x, y, bits)


KINDS = {
    each.__name__: each
    for each in (
        *(elementwise, transposed, softmax, column_softmax, layer_norm, total, linear, attention),
        *(
            convolution,
            strided,
            depthwise,
            max_pool,
            embedding,
            integers,
            sliced,
            causal_attention,
            group_norm,
            rotary,
            gated,
            summed,
            biased,
            functions,
        ),
    )
}


HALVED = {"rows": {"m": 800, "n": 224, "k": 256}, "columns": {"m": 128, "n": 128, "k": 256}}
"""Sizes of `biased` whose rows, or columns, four Wormhole cores in a line share out, with the other operand in halves.
The first is tall enough for its bias to be repeated down a tile."""


def first_layer(path, channels=3, taps=7, stride=2, places=64):
    """A model whose image is large enough for a padded copy, with a pool after its convolution. From 128 `places` a
    side, a window serves several rows."""
    graph, side = OnnxGraph(), places * stride
    image, filters = graph.input("x", [1, channels, side, side]), graph.weight(32, channels, taps, taps, terms=taps**2)
    convolved = graph.Conv(image, filters, strides=[stride] * 2, pads=[taps // 2] * 4)
    return graph.save(path, graph.MaxPool(convolved, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4))


def bottlenecks(path, side=12, channels=128, batch=2):
    """Two residual blocks of a 1x1, a 3x3 and a 1x1 convolution, whose layers load weights for one another."""
    graph = OnnxGraph()

    def layer(x, inputs, filters, taps):
        weights = graph.weight(filters, inputs, taps, taps, terms=inputs * taps**2)
        return graph.Conv(x, weights, graph.weight(filters), pads=[taps // 2] * 4)

    x = graph.Relu(layer(graph.input("x", [batch, 32, side, side]), 32, 4 * channels, 1))
    for _ in range(2):
        y = graph.Relu(layer(graph.Relu(layer(x, 4 * channels, channels, 1)), channels, channels, 3))
        x = graph.Relu(graph.Add(layer(y, channels, 4 * channels, 1), x))
    return graph.save(path, x)


def graph_of(kind, precision=Precision.Bf16, **sizes):
    builder = Arrays()
    return builder.graph(KINDS[kind](builder, **sizes), precision=precision)


def seeded(tensors, seed=0):
    """Inputs, as their formats store them."""
    rng = np.random.default_rng(seed)
    return {
        each.name: rounded(
            rng.normal(size=each.shape) if each.precision.is_float else rng.integers(-50, 50, each.shape),
            each.precision,
        )
        for each in tensors
        if each.role in ("input", "inout")
    }


def error(graph, inputs, found):
    """The largest of the results' errors, in norm and over that of the exact result."""
    wide = (replace(each, precision=Precision.Fp32) if each.precision.is_float else each for each in graph.tensors)
    exact = GraphRun().graph(replace(graph, tensors=tuple(wide)), inputs)
    errors = [np.linalg.norm(found[name].ravel() - each.ravel()) / np.linalg.norm(each) for name, each in exact.items()]
    return float(np.max(errors))
