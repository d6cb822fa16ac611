"""A checkpoint's safetensors, arranged as the layers' graphs read them."""

from functools import cache
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  It gives NumPy the bfloat16 that safetensors asks for.
import numpy as np
from safetensors import SafetensorError, safe_open

from meshloom.errors import BadInput, Span
from meshloom.frontend.llm.architecture import Architecture
from meshloom.frontend.llm.padding import Evened, evened
from meshloom.frontend.llm.rotary import head_order
from meshloom.frontend.llm.weight_shapes import weight_shapes
from meshloom.ir.formats import Array

_USUAL = {
    "table": "embed_tokens",
    "final_norm": "norm",
    "norm": "layers.{}.input_layernorm",
    **{name: f"layers.{{}}.self_attn.{name}_proj" for name in ("q", "k", "v", "qkv")},
    **{name: f"layers.{{}}.self_attn.{name}" for name in ("q_norm", "k_norm")},
    "out": "layers.{}.self_attn.o_proj",
    "mlp_norm": "layers.{}.post_attention_layernorm",
    **{name: f"layers.{{}}.mlp.{name}_proj" for name in ("gate", "up", "down", "gate_up")},
}
_NAMES = {
    "gpt2": {
        "table": "wte",
        "places": "wpe",
        "final_norm": "ln_f",
        "norm": "h.{}.ln_1",
        "qkv": "h.{}.attn.c_attn",
        "out": "h.{}.attn.c_proj",
        "mlp_norm": "h.{}.ln_2",
        "up": "h.{}.mlp.c_fc",
        "down": "h.{}.mlp.c_proj",
    },
    "mixtral": _USUAL
    | {"router": "layers.{}.block_sparse_moe.gate"}
    | {name: f"layers.{{}}.block_sparse_moe.experts.{{}}.w{at}" for at, name in enumerate(("gate", "down", "up"), 1)},
}


class Checkpoint:
    """`weight` gives a graph's tensor by its name. `sizes` are those that it is padded to."""

    def __init__(self, folder: Path, model: Architecture, sizes: Evened) -> None:
        self.model, self.sizes, self.span = model, sizes, Span(str(folder))
        self.weight, self._shapes = cache(self._weight), weight_shapes(model, evened(model, 1))
        self._names = _NAMES.get(model.family, _USUAL) | {"head": "lm_head"}
        self._stored = {}
        for path in sorted(folder.glob("*.safetensors")) if folder.is_dir() else ():
            try:
                file: Any = safe_open(path, "numpy")
            except (SafetensorError, OSError) as error:
                raise BadInput(f"cannot read it as safetensors: {error}", Span(str(path))) from None
            for key in file.keys():  # noqa: SIM118  It is no mapping.
                self._stored[key.removeprefix("model.").removeprefix("transformer.")] = file, key
        if not self._stored:
            raise BadInput("--simulate needs a folder with the model's .safetensors files", self.span, field="simulate")

    def _weight(self, name: str, *place: int) -> Array:
        """`place` is the layer, and then the expert."""
        model, sizes, shape = self.model, self.sizes, self._shapes[name]
        role, kind = name.removesuffix("_bias"), "bias" if name.endswith("_bias") else "weight"
        if role in ("table", "head"):
            table = self._read("table" if model.tied else role, kind, (), shape)
            return _padded(table, 0, sizes.vocabulary)
        if role == "places":
            return self._read(role, kind, (), shape)
        if role == "next_norm":
            layer = place[0] + 1 if place else 0
            role, place = "norm" if layer < model.layers else "final_norm", (layer,)
        if role.endswith("norm"):
            is_head = role in ("q_norm", "k_norm")
            gains = self._read(role, kind, place, shape)
            return gains[head_order(model)] if is_head else gains
        if role == "qkv":
            return self._projections(kind, place)
        if role in ("gate", "up"):
            if model.family != "phi3":
                return _padded(self._matrix(role, kind, place, shape), -1, sizes.intermediate)
            both = np.split(self._matrix("gate_up", kind, place, (*shape[:-1], 2 * shape[-1])), 2, -1)
            return _padded(both[role == "up"], -1, sizes.intermediate)
        if kind == "bias" or role == "router":
            return self._matrix(role, kind, place, shape)
        if role == "down":
            return _padded(self._matrix(role, kind, place, shape), 0, sizes.intermediate)
        rows = self._matrix(role, kind, place, shape).T
        return np.ascontiguousarray(self._by_head(rows, model.group, sizes.group).reshape(model.hidden, -1).T)

    def _projections(self, kind: str, place: tuple[int, ...]) -> Array:
        """For each head of keys: its queries, then itself, then its values."""
        model = self.model
        inputs = (model.hidden,) if kind == "weight" else ()
        widths = [count * model.head_width for count in (model.heads, model.kv_heads, model.kv_heads)]
        if model.family in ("gpt2", "phi3"):
            q, k, v = np.split(self._matrix("qkv", kind, place, (*inputs, sum(widths))), np.cumsum(widths[:2]), -1)
        else:
            q, k, v = (self._matrix(name, kind, place, (*inputs, n)) for name, n in zip("qkv", widths, strict=True))
        order = head_order(model)
        heads = (
            self._by_head(q, model.group, self.sizes.group)[..., order],
            self._by_head(k)[..., order],
            self._by_head(v),
        )
        return np.concatenate(heads, -2).reshape(*inputs, -1)

    def _by_head(self, columns: Array, group: int = 0, dealt: int = 1) -> Array:
        """The last axis as [head of keys, member of its group, width]. With no `group`, each copy has the same."""
        model, sizes, outer = self.model, self.sizes, columns.shape[:-1]
        heads = columns.reshape(*outer, model.kv_heads, group or 1, model.head_width)
        heads = _padded(heads, -2, sizes.copies * dealt) if group else heads.repeat(sizes.copies, -2)
        return _padded(heads.reshape(*outer, -1, dealt, model.head_width), -3, sizes.kv_heads)

    def _matrix(self, role: str, kind: str, place: tuple[int, ...], shape: tuple[int, ...]) -> Array:
        if self.model.family == "gpt2":
            return self._read(role, kind, place, shape)
        return np.ascontiguousarray(self._read(role, kind, place, shape[::-1]).T)

    def _read(self, role: str, kind: str, place: tuple[int, ...], shape: tuple[int, ...]) -> Array:
        name = f"{self._names[role].format(*place)}.{kind}"
        if name not in self._stored:
            raise BadInput(f"the checkpoint has no tensor '{name}'", self.span)
        file, key = self._stored[name]
        found = file.get_slice(key)
        if tuple(found.get_shape()) != shape or found.get_dtype() not in ("F16", "BF16", "F32", "F64"):
            problem = (
                f"'{key}' is {found.get_dtype()}{found.get_shape()}, but config.json calls for floats {list(shape)}"
            )
            raise BadInput(problem, self.span)
        return np.asarray(file.get_tensor(key), np.float32)


def _padded(values: Array, axis: int, size: int) -> Array:
    widths = [(0, 0)] * values.ndim
    widths[axis] = 0, size - values.shape[axis]
    return np.pad(values, widths) if widths[axis][1] else values
