"""Small graphs in index notation, for the mappers that take a fused group."""

import random
from math import prod

import numpy as np

from meshloom.errors import Span
from meshloom.interp.graph import GraphRun
from meshloom.ir.function import Apply, Assign, Const, Scalar, Var
from meshloom.ir.graph import Graph, Operation, TensorRead, index
from meshloom.ir.layout import Border, Digit, Layout, strided
from meshloom.ir.ops import OPS
from meshloom.ir.precision import Precision
from meshloom.ir.tensor import Tensor
from meshloom.sim.formats import rounded
from meshloom.sim.run import run


class Notation:
    """`"a:ik"` is the tensor a, dense over the iterators i and k. An expression is such an access, a number, "$alpha"
    for a scalar, "#i" for an iterator's value, a Layout over the iterators, or a tuple of an operation and its
    arguments. Tensors whose names start with t are temporaries."""

    def __init__(self, dtype="fp32", formats=None, **sizes):
        self.sizes, self.dtype, self.formats = sizes, dtype, formats or {}
        self.shapes, self.roles, self.nodes, self.scalars = {}, {}, [], {}

    def let(self, result, expression, combiner="", over=""):
        letters = result.split(":")[1] + over
        reads, body = {}, []

        def spelled(node):
            if isinstance(node, tuple):
                value = Apply(node[0], tuple(map(spelled, node[1:])), Span())
                body.append(Assign(Var(f"v{len(body)}", OPS[value.op].gives), value, Span()))
                return body[-1].target
            if isinstance(node, int | float):
                return Const(node)
            if isinstance(node, str) and node[0] == "#":
                return index(letters.index(node[1]))
            if isinstance(node, str) and node[0] == "$":
                self.scalars[node[1:]] = Scalar(node[1:], "float", 1.5 + len(node))
                return Var(node[1:], "float")
            layout = node if isinstance(node, Layout) else self._layout(node, letters)
            self.roles.setdefault(layout.tensor, "input")
            reads[f"r{len(reads)}"] = layout
            return Var(f"r{len(reads) - 1}", self._kind(layout.tensor))

        value, stored = spelled(expression), self._layout(result, letters)
        role = "inout" if self.roles.get(stored.tensor) in ("input", "inout") else "output"
        self.roles[stored.tensor] = "temporary" if stored.tensor[0] == "t" else role
        iterators = tuple("reduce" if letter in over else "parallel" for letter in letters)
        body = tuple(body) or (Assign(Var("value", self._kind(stored.tensor)), value, Span()),)
        named = tuple(TensorRead(name, layout) for name, layout in reads.items())
        self.nodes.append(Operation(stored.tensor, iterators, named, body, stored, combiner))
        return self

    def product(self, result, a, b, over="k"):
        prefix = "f" * (self._kind(result.split(":")[0]) == "float")
        return self.let(result, (prefix + "mul", a, b), prefix + "add", over)

    def graph(self):
        tensors = (Tensor(name, self._format(name), self.shapes[name], role) for name, role in self.roles.items())
        return Graph("group", tuple(tensors), tuple(self.nodes), tuple(self.scalars.values()))

    def _format(self, name):
        return Precision(self.formats.get(name, self.dtype))

    def _kind(self, name):
        return "float" if self._format(name).is_float else "int"

    def _layout(self, access, letters):
        name, own = access.split(":")
        shape = tuple(self.sizes[letter] for letter in own)
        self.shapes.setdefault(name, shape or (1,))
        strides = {letter: prod(shape[at + 1 :]) for at, letter in enumerate(own)}
        return strided(name, tuple(self.sizes[each] for each in letters), tuple(strides.get(x, 0) for x in letters))


def convolution(side, channels, filters, taps=3, stride=1, pad=1, images=1, order="nyxc", dtype="fp32", relu=False):
    """A square image stored in `order`, with its results channels last."""
    out = (side + 2 * pad - taps) // stride + 1
    notation = Notation(dtype, n=images, y=out, x=out, f=filters, r=taps, s=taps, c=channels)
    shape = [{"n": images, "c": channels}.get(letter, side) for letter in order]
    apart = {letter: prod(shape[at + 1 :]) for at, letter in enumerate(order)}
    over = "rsc" if order[-1] == "c" else "crs"
    digits = {"n": Digit(images, apart["n"]), "f": Digit(filters, 0), "c": Digit(channels, apart["c"])}
    for border, (place, tap) in enumerate(("yr", "xs")):
        digits[place] = Digit(out, apart[place] * stride, *((border, stride) if pad else ()))
        digits[tap] = Digit(taps, apart[place], *((border, 1) if pad else ()))
    axes, offset = tuple((digits[letter],) for letter in "nyxf" + over), -pad * (apart["y"] + apart["x"])
    notation.shapes["image"] = tuple(shape)
    image = Layout("image", axes, offset, (Border(-pad, side),) * 2 * bool(pad))
    notation.product("t:nyxf" if relu else "y:nyxf", image, f"w:{over}f", over)
    return (notation.let("y:nyxf", ("fmax", ("fadd", "t:nyxf", "bias:f"), 0.0)) if relu else notation).graph()


def random_epilogue(seed):
    """A batched product, and a chain of operations that mix in operands of every shape."""
    rng = random.Random(seed)
    notation = Notation(**{letter: rng.choice((1, 2, 3, 7, 16, 20)) for letter in "hijk"})
    notation.product("t0:hij", rng.choice(("a:hik", "a:hki", "a:ik")), rng.choice(("b:hkj", "b:jk")))
    made = ["t0:hij"]
    for number in range(1, rng.randint(2, 12)):
        extra = f"x{number}:{rng.choice(('hij', 'j', 'i', 'hji', '', 'ij'))}"
        other = rng.choice((extra, extra, "$alpha", 0.25, ("itof", "#j"), rng.choice(made)))
        value = (rng.choice(("fadd", "fsub", "fmul", "fmax")), made[-1], other)
        value = rng.choice((value, ("tanh", value), ("fselect", ("le", "#j", "#i"), value, rng.choice(made))))
        made.append(f"t{number}:{rng.choice(('hij', 'hij', 'jhi'))}")
        notation.let(made[-1], value)
    if rng.random() < 0.3:
        notation.let("z:hij", rng.choice(made))
    result = f"y:{rng.choice(('hij', 'ihj', 'hji'))}"
    return notation.let(result, ("fadd", made[-1], result) if rng.random() < 0.3 else made[-1]).graph()


def seeded(graph):
    rng = np.random.default_rng(0)
    return {
        each.name: rounded(rng.uniform(-1, 1, each.shape) * (1 if each.precision.is_float else 9), each.precision)
        for each in graph.tensors
        if each.comes_in
    }


def simulated(design, tolerance=1e-4):
    """A run on seeded values, once its results are shown to be the graph's."""
    inputs = seeded(design.workload)
    done = run(design, inputs)
    for name, wanted in GraphRun().graph(design.workload, inputs).items():
        assert np.abs(done.outputs[name] - wanted).max() <= tolerance * max(1, np.abs(wanted).max()), name
    return done


def softmax(notation, scores, letters):
    """Along the last of `letters`. Gives the access to its result."""
    rows, last = letters[:-1], letters[-1]
    notation.let(f"tmax:{rows}", scores, "fmax", last).let(f"texp:{letters}", ("exp", ("fsub", scores, f"tmax:{rows}")))
    notation.let(f"tsum:{rows}", f"texp:{letters}", "fadd", last).let(f"tinv:{rows}", ("fdiv", 1.0, f"tsum:{rows}"))
    notation.let(f"tp:{letters}", ("fmul", f"texp:{letters}", f"tinv:{rows}"))
    return f"tp:{letters}"


def attention(tokens, width=16, heads=2, sharing=1, mask="", dtype="fp32"):
    """Each of `heads` of keys serves `sharing` heads of queries. The `mask` is "causal", "given" or none."""
    notation = Notation(dtype, h=heads, g=sharing, i=tokens, j=tokens, d=width)
    scaled = "tc:hgij"
    masks = {"causal": ("fselect", ("le", "#j", "#i"), scaled, -np.inf), "given": ("fadd", scaled, "mask:ij")}
    notation.product("ts:hgij", "q:hgid", "k:hjd", "d").let(scaled, ("fmul", "ts:hgij", width**-0.5))
    notation.let("tm:hgij", masks.get(mask, scaled))
    return notation.product("y:hgid", softmax(notation, "tm:hgij", "hgij"), "v:hjd", "j").graph()


def random_rows(seed):
    """Two to four products and row reductions in a row, with element-wise work and residuals among them."""
    rng = random.Random(seed)
    sizes = {letter: rng.choice((2, 5, 16, 24, 50)) for letter in "jklmn"}
    notation = Notation(h=rng.choice((1, 2, 3)), i=rng.choice((1, 7, 40, 90)), **sizes)
    (last, *letters), value, earlier = "jklmn", "x:hij", ["x:hij"]
    kinds = ["product", *rng.choices(("product", "fold"), k=rng.randint(1, 3))]
    for number, kind in enumerate(rng.sample(kinds, len(kinds))):
        if kind == "product":
            over, last = last, letters.pop(0)
            factor = f"w{number}:" + rng.choice((f"h{over}{last}", f"{over}{last}", f"h{last}{over}"))
            notation.product(f"tp{number}:hi{last}", value, factor, over)
            value, other = f"tp{number}:hi{last}", f"b{number}:" + rng.choice((last, "i", f"hi{last}", f"i{last}"))
        else:
            notation.let(f"tf{number}:hi", ("fabs", value), rng.choice(("fadd", "fmax", "fmin")), last)
            other = f"tf{number}:hi"
        earlier += [other] * (kind == "fold")
        mixed = (rng.choice(("fadd", "fmul", "fsub")), value, other)
        fitting = [each for each in earlier if each.endswith((last, "i"))]
        value = f"t{number}:hi{last}"
        notation.let(value, ("tanh", ("fadd", mixed, rng.choice(fitting)) if fitting and rng.random() < 0.5 else mixed))
        earlier.append(value)
    return notation.let(f"y:{rng.choice(('hi', 'ih'))}{last}", value).graph()
