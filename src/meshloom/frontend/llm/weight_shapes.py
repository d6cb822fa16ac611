"""The shape of each weight, by the name that the blocks give it.

A matrix is [inputs, outputs], but a table has a row for each token or place.
"""

from meshloom.frontend.llm.architecture import Architecture
from meshloom.frontend.llm.padding import Evened

WeightShapes = dict[str, tuple[int, ...]]

SHARDED = ("qkv", "out", "gate", "up", "down", "router", "qkv_bias", "gate_bias", "up_bias", "table", "head")
"""Those of which each of a stage's chips holds a share. It holds the others whole."""


def weight_shapes(model: Architecture, sizes: Evened) -> WeightShapes:
    return (
        attention_shapes(model, sizes)
        | network_shapes(model, sizes)
        | head_shapes(model, sizes)
        | table_shapes(model, sizes)
    )


def attention_shapes(model: Architecture, sizes: Evened) -> WeightShapes:
    """All of a layer but its feed-forward networks."""
    hidden, heads = model.hidden, sizes.kv_heads * model.head_width
    shapes = _linear("qkv", hidden, heads * (sizes.group + 2), model.qkv_bias)
    shapes |= _linear("out", heads * sizes.group, hidden, model.out_bias)
    shapes |= _norm(model, "mlp_norm", hidden) | _norm(model, "next_norm", hidden)
    for name in ("q_norm", "k_norm") if model.head_norm else ():
        shapes |= _norm(model, name, model.head_width)
    return shapes | (_linear("router", hidden, model.experts, biased=False) if model.experts else {})


def network_shapes(model: Architecture, sizes: Evened) -> WeightShapes:
    """A layer's feed-forward network, or one of its experts."""
    shapes = _linear("down", sizes.intermediate, model.hidden, model.mlp_bias)
    for name in ("gate", "up") if model.gated else ("up",):
        shapes |= _linear(name, model.hidden, sizes.intermediate, model.mlp_bias)
    return shapes


def head_shapes(model: Architecture, sizes: Evened) -> WeightShapes:
    """With the one norm that a model has beyond two for each layer."""
    return {"head": (sizes.vocabulary, model.hidden), **_norm(model, "next_norm", model.hidden)}


def table_shapes(model: Architecture, sizes: Evened) -> WeightShapes:
    """What the embedding looks rows up in."""
    places = {} if model.rotary else {"places": (model.positions, model.hidden)}
    return {"table": (sizes.vocabulary, model.hidden), **places}


def _linear(name: str, inputs: int, outputs: int, biased: bool) -> WeightShapes:
    return {name: (inputs, outputs), **({f"{name}_bias": (outputs,)} if biased else {})}


def _norm(model: Architecture, name: str, width: int) -> WeightShapes:
    return dict.fromkeys((name, f"{name}_bias") if model.layer_norm else (name,), (width,))
