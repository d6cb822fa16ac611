"""The graphs that a step of a language model runs in turn. Every layer runs the same ones, on its own weights.

A step works on `tokens` new tokens of each of `sequences` sequences. The host chooses only addresses: which layer's
weights a block reads, and which rows of the cache and of the tables of angles. So the cache is never copied.

A block that makes the hidden state "x" also normalises it for the next layer, or for the head, since the two then fuse.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from msgspec.structs import replace

from meshloom.frontend.graph_builder import GraphBuilder, scalar
from meshloom.frontend.llm.architecture import Activation, Architecture
from meshloom.frontend.llm.padding import evened
from meshloom.frontend.llm.weight_shapes import weight_shapes
from meshloom.ir import views
from meshloom.ir.function import Expr, Scalar, Var
from meshloom.ir.graph import Graph
from meshloom.ir.layout import Layout, dense
from meshloom.ir.precision import Precision
from meshloom.ir.tensor import Tensor


class ModelFormats(NamedTuple):
    """`weights` is for every matrix but those of the feed-forward network."""

    weights: Precision
    gate_up: Precision
    down: Precision
    kv: Precision
    activations: Precision

    def of(self, weight: str) -> Precision:
        own = {"gate": self.gate_up, "up": self.gate_up, "down": self.down}
        return own.get(
            weight, self.weights if weight in ("table", "qkv", "out", "head", "router") else self.activations
        )


class ModelBlock(NamedTuple):
    """A graph whose inputs have telling names, and the tensor for each of its results."""

    graph: Graph
    outputs: dict[str, str]


def _sigmoid_times(x: Expr, gain: Expr) -> Expr:
    return scalar("fdiv", x, scalar("fadd", 1.0, scalar("exp", scalar("fneg", gain))))


def _gelu_tanh(x: Expr) -> Expr:
    cubic = scalar("fmul", x, scalar("fadd", 1.0, scalar("fmul", 0.044715, scalar("fmul", x, x))))
    return _sigmoid_times(x, scalar("fmul", cubic, 2 * math.sqrt(2 / math.pi)))


_ACTIVATIONS: dict[Activation, Callable[[Expr], Expr]] = {
    "silu": lambda x: _sigmoid_times(x, x),
    "relu": lambda x: scalar("fmax", x, 0.0),
    "gelu_tanh": _gelu_tanh,
    "gelu": lambda x: scalar(
        "fmul", scalar("fmul", x, 0.5), scalar("fadd", 1.0, scalar("erf", scalar("fmul", x, math.sqrt(0.5))))
    ),
}


class BlockBuilder:
    """Builds one block, for a model that `chips` chips share."""

    def __init__(self, model: Architecture, formats: ModelFormats, chips: int, sequences: int, tokens: int) -> None:
        self.model, self.formats, self.chips, self.sizes = model, formats, chips, evened(model, chips)
        self.shapes = weight_shapes(model, self.sizes)
        self.sequences, self.tokens, self.rows = sequences, tokens, sequences * tokens
        self.builder, self.weights, self.scalars = GraphBuilder(), set[str](), list[Scalar]()

    def embedding(self) -> ModelBlock:
        model, builder = self.model, self._operator("embedding", "Gather")
        ids = self._input("ids", (self.sequences, self.tokens), Precision.Int32)
        x = builder.gather(self._weight("table"), ids, 0)
        if not model.rotary:
            x = builder.apply("fadd", x, self._input("places", (self.tokens, model.hidden)))
        return self._hand_on("embedding", self._on_every_chip(x, "x"))

    def projection(self) -> ModelBlock:
        """Queries, and the cache's new rows."""
        model, sizes, builder = self.model, self.sizes, self.builder
        x = self._input("normed", (self.rows, model.hidden))
        box = self.sequences, self.tokens, sizes.kv_heads, sizes.group + 2, model.head_width
        heads = builder.reshape(self._linear(x, "qkv"), box)
        cuts = range(sizes.group), range(sizes.group, sizes.group + 1), range(sizes.group + 1, sizes.group + 2)
        q, k, v = (_sliced(heads, 3, cut) for cut in cuts)
        if model.head_norm:
            q, k = self._norm(q, "q_norm"), self._norm(k, "k_norm")
        self._operator("rotary", "RotaryEmbedding")
        q, k = self._rotated(q, model.head_width**-0.5 if model.scaled else 1.0), self._rotated(k, 1.0)
        return self._finish("projection", queries=q, keys=k, values=builder.copy(v))

    def attention(self, capacity: int, window: int, start: int | None) -> ModelBlock:
        """The rest of a layer, over `capacity` rows of the cache. One token sees what the input "mask" lets it. Of
        several, the first is at row 0, or else where the scalar "start" says, which is timed at `start`."""
        model, sizes, builder = self.model, self.sizes, self._operator("attention", "Attention")
        sequences, tokens, width = self.sequences, self.tokens, model.head_width
        q = self._input("queries", (sequences, tokens, sizes.kv_heads, sizes.group, width))
        k, v = (
            self._input(name, (sequences, capacity, sizes.kv_heads, width), self.formats.kv)
            for name in ("keys", "values")
        )
        scores = builder.product(views.grouped(q, [2, 0], [3, 1], [4]), views.grouped(k, [2, 0], [3], [1]))
        scores = builder.reshape(scores, (sizes.kv_heads * sequences, sizes.group, tokens, capacity))
        scores = self._masked(scores, window, start)
        powers = builder.apply("exp", builder.apply("fsub", scores, builder.reduce("fmax", scores, [3])))
        shares = builder.apply("fmul", powers, builder.apply("fdiv", 1.0, builder.reduce("fadd", powers, [3])))
        mixed = builder.product(views.grouped(shares, [0], [1, 2], [3]), views.grouped(v, [2, 0], [1], [3]))
        mixed = builder.reshape(mixed, (sizes.kv_heads, sequences, sizes.group, tokens, width))
        change = self._linear(views.grouped(mixed, [1, 3], [0, 2, 4]), "out")
        x = builder.apply("fadd", change, self._input("x", (self.rows, model.hidden)))
        normed = self._norm(x, "mlp_norm")
        if model.experts:
            return self._finish("attention", x=x, normed=normed, gates=self._gates(normed))
        return self._hand_on("layer", builder.apply("fadd", self._feed_forward(normed), x))

    def expert(self, share: int) -> ModelBlock:
        """One expert, on the `share` tokens that the input "routed" lists."""
        builder = self._operator("routing", "Gather")
        normed = self._input("normed", (self.rows, self.model.hidden))
        routed = (
            builder.gather(normed, self._input("routed", (share,), Precision.Int32), 0) if self.rows > 1 else normed
        )
        return self._finish("expert", answers=self._feed_forward(routed))

    def mixture(self, slots: int) -> ModelBlock:
        """Adds to each token the answers of its experts, which are in the rows that the input "slots" lists."""
        model, builder = self.model, self._operator("mixture", "Gather")
        places = (self._input(name, (self.rows, model.chosen), Precision.Int32) for name in ("slots", "picks"))
        answers = builder.gather(self._input("answers", (slots, model.hidden)), next(places), 0)
        gates = builder.gather(self._input("gates", (self.rows * model.experts, 1)), next(places), 0)
        mixed = views.grouped(builder.reduce("fadd", builder.apply("fmul", answers, gates), [1]), [0], [2])
        return self._hand_on("mixture", builder.apply("fadd", mixed, self._input("x", (self.rows, model.hidden))))

    def head(self) -> ModelBlock:
        """The logits of each sequence's last token."""
        x = self._input("normed", (self.sequences, self.model.hidden))
        table = views.transposed(self._weight("head"), (1, 0))
        return self._finish("head", logits=self._operator("head", "MatMul").product(_stacked(x), _stacked(table)))

    def _hand_on(self, name: str, x: Layout) -> ModelBlock:
        x = self.builder.dense(x)
        return self._finish(name, x=x, normed=self._norm(x, "next_norm"))

    def _masked(self, scores: Layout, window: int, start: int | None) -> Layout:
        if self.tokens == 1:
            return self.builder.apply("fadd", scores, self._input("mask", scores.shape[3:]))
        if start is not None:
            self.scalars.append(Scalar("start", "int", start))

        def visible(score: Expr, token: Expr, row: Expr) -> Expr:
            own = token if start is None else scalar("add", token, Var("start", "int"))
            seen = scalar("le", row, own)
            seen = scalar("and", seen, scalar("le", scalar("add", own, 1 - window), row)) if window else seen
            return scalar("fselect", seen, score, -math.inf)

        return self.builder.map(visible, scores, *(self.builder.positions(scores.shape, axis) for axis in (2, 3)))

    def _rotated(self, heads: Layout, scale: float) -> Layout:
        builder, half = self.builder, self.model.head_width // 2
        if not self.model.rotary:
            return builder.apply("fmul", heads, scale) if scale != 1 else builder.copy(heads)
        halves = builder.reshape(heads, (*heads.shape[:4], 2, half))
        tables = (self._input(name, (self.tokens, 1, 1, 2, half)) for name in ("cosine", "sine"))

        def rotated(own: Expr, other: Expr, cosine: Expr, sine: Expr) -> Expr:
            value = scalar("fadd", scalar("fmul", own, cosine), scalar("fmul", other, sine))
            return value if scale == 1 else scalar("fmul", value, scale)

        return builder.map(rotated, halves, _sliced(halves, 4, range(1, -1, -1)), *tables)

    def _feed_forward(self, x: Layout) -> Layout:
        model = self.model
        inner = self._linear(x, "gate" if model.gated else "up")
        inner = self.builder.map(_ACTIVATIONS[model.activation], inner)
        if model.gated:
            inner = self.builder.apply("fmul", self._linear(x, "up"), inner)
        return self._linear(inner, "down")

    def _gates(self, x: Layout) -> Layout:
        """Each token's softmax over the experts that score highest, and -1 for the others."""
        scores = self._on_every_chip(self._linear(x, "router"), "affinities")
        builder = self._operator("router", "TopK")
        own, other = views.grouped(scores, [0], [1], []), views.grouped(scores, [0], [], [1])

        def beaten(own: Expr, other: Expr, first: Expr, second: Expr) -> Expr:
            tie = scalar("and", scalar("feq", own, other), scalar("lt", second, first))
            return scalar("fselect", scalar("or", scalar("flt", own, other), tie), 1.0, 0.0)

        def kept(rank: Expr, value: Expr, otherwise: Expr) -> Expr:
            return scalar("fselect", scalar("flt", rank, float(self.model.chosen)), value, otherwise)

        places = (builder.positions((*scores.shape, scores.shape[1]), axis) for axis in (1, 2))
        ranks = views.grouped(builder.reduce("fadd", builder.map(beaten, own, other, *places), [2]), [0], [1])
        powers = builder.apply("exp", builder.apply("fsub", scores, builder.reduce("fmax", scores, [1])))
        total = builder.reduce("fadd", builder.map(kept, ranks, powers, 0.0), [1])
        return builder.dense(builder.map(kept, ranks, builder.apply("fdiv", powers, total), -1.0))

    def _norm(self, x: Layout, name: str) -> Layout:
        model, last, width = self.model, len(x.shape) - 1, x.shape[-1]
        builder = self._operator(name, "LayerNormalization" if model.layer_norm else "RMSNormalization")
        if model.layer_norm:
            x = builder.apply("fsub", x, builder.apply("fmul", builder.reduce("fadd", x, [last]), 1 / width))

        def inverse_root(total: Expr) -> Expr:
            return scalar("fdiv", 1.0, scalar("sqrt", scalar("fadd", scalar("fmul", total, 1 / width), model.epsilon)))

        scale = builder.map(inverse_root, builder.reduce("fadd", builder.apply("fmul", x, x), [last]))
        x = builder.apply("fmul", builder.apply("fmul", x, scale), self._weight(name))
        return self._biased(x, name)

    def _linear(self, x: Layout, name: str) -> Layout:
        builder = self._operator(name, "MatMul")
        y = views.grouped(builder.product(_stacked(x), _stacked(self._weight(name))), [1], [2])
        return self._biased(y, name)

    def _biased(self, x: Layout, name: str) -> Layout:
        return self.builder.apply("fadd", x, self._weight(bias)) if (bias := f"{name}_bias") in self.shapes else x

    def _on_every_chip(self, value: Layout, name: str) -> Layout:
        """A tensor that is updated in place is never sharded."""
        if self.chips == 1:
            return value
        self.builder.write(value, place := self._input(name, value.shape))
        self.builder.tensors[name] = replace(self.builder.tensors[name], role="inout")
        return place

    def _weight(self, name: str) -> Layout:
        self.weights.add(name)
        return self._input(name, self.shapes[name], self.formats.of(name))

    def _input(self, name: str, shape: tuple[int, ...], precision: Precision | None = None) -> Layout:
        self.builder.tensors[name] = Tensor(name, precision or self.formats.activations, shape, "input")
        view = dense(name, shape)
        return views.with_axes(view, view.axes)

    def _operator(self, name: str, operator: str) -> GraphBuilder:
        self.builder.origin = name, operator
        return self.builder

    def _finish(self, name: str, **results: Layout) -> ModelBlock:
        outputs = {result: self.builder.dense(view).tensor for result, view in results.items()}
        graph, _ = self.builder.finish(name, outputs.values())
        cached = [outputs.get("keys"), outputs.get("values")]

        def typed(tensor: Tensor) -> Tensor:
            if tensor.role == "input" or not tensor.precision.is_float:
                return replace(tensor, weight=tensor.name in self.weights)
            return replace(tensor, precision=self.formats.kv if tensor.name in cached else self.formats.activations)

        return ModelBlock(replace(graph, tensors=tuple(map(typed, graph.tensors)), scalars=(*self.scalars,)), outputs)


def _stacked(matrix: Layout) -> Layout:
    return views.grouped(matrix, [], [0], [1])


def _sliced(view: Layout, axis: int, taken: range) -> Layout:
    found = views.sliced(view, axis, taken)
    assert found, "each axis is one digit"
    return found
