"""Hugging Face's config.json, in its old and new spellings."""

import json
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from meshloom.errors import BadInput, suggest
from meshloom.frontend.llm.architecture import MAX_LAYERS, Activation, Architecture, ModelSize, Rotary
from meshloom.frontend.llm.rotary import PARAMETERS
from meshloom.ir.reading import convert, not_json, read_text

Real = Annotated[float, Meta(gt=0, le=1e30)]

_QWEN = {"rms_norm_eps": 1e-6, "max_position_embeddings": 32768, "sliding_window": 4096, "use_sliding_window": False}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"rms_norm_eps": 1e-6, "max_position_embeddings": 2048},
    "mistral": {"rms_norm_eps": 1e-6, "sliding_window": 4096, "num_key_value_heads": 8},
    "mixtral": {"rope_theta": 1e6, "num_local_experts": 8, "num_experts_per_tok": 2, "num_key_value_heads": 8},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "phi3": {"max_position_embeddings": 4096},
    "gpt2": {"hidden_act": "gelu_new", "max_position_embeddings": 1024, "tie_word_embeddings": True},
}
"""Each family, and where its defaults in transformers differ from those of `_Config`."""
_SPELLINGS = {
    "n_embd": "hidden_size",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_inner": "intermediate_size",
    "n_positions": "max_position_embeddings",
    "activation_function": "hidden_act",
    "layer_norm_epsilon": "rms_norm_eps",
    "rope_scaling": "rope_parameters",
}
_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "swish": "silu", "gelu": "gelu", "relu": "relu"}
_ACTIVATIONS |= dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh")
_LOGARITHM_BASES = {"yarn": "rope_theta", "longrope": "original_max_position_embeddings"}
"""For a way to scale the angles, the parameter by whose logarithm it divides."""
_HARMLESS = re.compile(
    r"_.*|.*(_id|_ids|_version|dropout|pdrop|_penalty|no_repeat_ngram_size)|(summary|return|unsloth|transformers)[_.].*"
    r"|.*(suppress|special|new)_tokens|output_(past|attentions|hidden_states|scores|logits|router_logits)"
    r"|architectures|auto_map|torch_dtype|dtype|use_cache|initializer_range|pretraining_tp|n_ctx|n_special|id2label"
    r"|label2id|num_labels|task_specific_params|finetuning_task|problem_type|prefix|tokenizer_class|is_llama_config"
    r"|do_sample|temperature|top_[kp]|typical_p|(max|min)(_sequence)?_length|num_beam.*|num_return_sequences|early_stopping"
    r"|is_decoder|tie_encoder_decoder|gradient_checkpointing|reorder_and_upcast_attn|attn_implementation|name_or_path"
    r"|router_aux_loss_coef|router_jitter_noise|cache_implementation|chunk_size_feed_forward|use_bfloat16|license"
)
"""Fields about training, sampling, tokens or tools, which leave one step's work as it is."""
_NEUTRAL = {"is_causal": True, "full_attn_mod": 1, "interpolate_factor": 1}
"""Fields that are not read, and the value at which they change nothing. For all others that is false, 0 or null."""
_OTHER_HEADS = re.compile(r"\w+For(SequenceClassification|TokenClassification|QuestionAnswering)")


class _Config(msgspec.Struct):
    hidden_size: ModelSize
    num_hidden_layers: Annotated[int, Meta(ge=1, le=MAX_LAYERS)]
    num_attention_heads: ModelSize
    vocab_size: ModelSize
    intermediate_size: ModelSize | None = None
    num_key_value_heads: ModelSize | None = None
    head_dim: ModelSize | None = None
    hidden_act: str = "silu"
    max_position_embeddings: Annotated[int, Meta(ge=1)] = 131072
    original_max_position_embeddings: ModelSize | None = None
    rms_norm_eps: Real = 1e-5
    rope_theta: Real = 10000.0
    rope_parameters: dict[str, Any] | None = None
    partial_rotary_factor: Annotated[float, Meta(gt=0, le=1)] = 1.0
    attention_bias: bool = False
    mlp_bias: bool = False
    scale_attn_weights: bool = True
    tie_word_embeddings: bool = False
    sliding_window: ModelSize | None = None
    use_sliding_window: bool = True
    max_window_layers: int = 28
    layer_types: list[Literal["full_attention", "sliding_attention"]] | None = None
    num_local_experts: ModelSize | None = None
    num_experts_per_tok: ModelSize | None = None


def read_config(path: Path, name: str) -> Architecture:
    try:
        fields = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise not_json(str(path), error) from None
    except (RecursionError, ValueError):
        raise BadInput("it is nested too deeply, or holds a number that cannot be read") from None
    if not isinstance(fields, dict) or not isinstance(fields.get("model_type"), str):
        raise BadInput("this is not a model's config.json: it has no 'model_type'", field="model_type")
    return architecture(name, fields)


def architecture(name: str, fields: dict[str, Any]) -> Architecture:
    family = fields["model_type"].lower()
    if family not in _DEFAULTS:
        raise BadInput(f"the family '{family}' is not read; {suggest(family, _DEFAULTS)}", field="model_type")
    config = convert(_DEFAULTS[family] | _fields_read(fields), _Config)
    if config.hidden_act not in _ACTIVATIONS:
        problem = f"the activation '{config.hidden_act}' is not read; {suggest(config.hidden_act, _ACTIVATIONS)}"
        raise BadInput(problem, field="hidden_act")
    is_gpt2, heads = family == "gpt2", config.num_attention_heads
    if not config.intermediate_size and not is_gpt2:
        raise BadInput("the field 'intermediate_size' is missing", field="intermediate_size")
    if not config.head_dim and config.hidden_size % heads:
        raise BadInput(f"{heads} heads do not divide a hidden_size of {config.hidden_size}", field="head_dim")
    if config.num_local_experts and family != "mixtral":
        raise BadInput(f"num_local_experts is not read for the family '{family}'", field="num_local_experts")
    width = config.head_dim or config.hidden_size // heads
    return Architecture(
        name=name,
        family=family,
        hidden=config.hidden_size,
        heads=heads,
        kv_heads=config.num_key_value_heads or heads,
        head_width=width,
        intermediate=config.intermediate_size or 4 * config.hidden_size,
        vocabulary=config.vocab_size,
        windows=_windows(config, family),
        positions=config.max_position_embeddings,
        rotary=None if is_gpt2 else _rotary(config, family, width),
        epsilon=config.rms_norm_eps,
        activation=_ACTIVATIONS[config.hidden_act],
        gated=not is_gpt2,
        layer_norm=is_gpt2,
        scaled=config.scale_attn_weights,
        qkv_bias=config.attention_bias or family in ("gpt2", "qwen2"),
        out_bias=(config.attention_bias and family != "qwen2") or is_gpt2,
        mlp_bias=config.mlp_bias or is_gpt2,
        head_norm=family == "qwen3",
        tied=config.tie_word_embeddings,
        experts=config.num_local_experts or 0,
        chosen=(config.num_experts_per_tok or 1) if config.num_local_experts else 0,
    )


def _fields_read(fields: dict[str, Any]) -> dict[str, Any]:
    """Those of `_Config`, by its spellings. Any other must leave the work as it is."""
    given: dict[str, Any] = {}
    for key, value in fields.items():
        if given.get(own := _SPELLINGS.get(key, key)) is None:
            given[own] = value
        elif value not in (None, given[own]):
            both = " and ".join(each for each in fields if _SPELLINGS.get(each, each) == own)
            raise BadInput(f"{both} are one field, and differ", field=key)
    if other := _OTHER_HEADS.search(str(given.get("architectures"))):
        raise BadInput(f"architectures has {other[0]}, which generates no tokens", field="architectures")
    read = {key: given.pop(key) for key in _Config.__struct_fields__ if key in given}
    changed = (key for key, value in given.items() if (value != _NEUTRAL[key] if key in _NEUTRAL else value))
    if unread := [key for key in changed if key != "model_type" and not _HARMLESS.fullmatch(key)]:
        advice = "; to time the model, remove it and give --dtype" if unread == ["quantization_config"] else ""
        raise BadInput(f"{', '.join(unread)} may change the model's work, and is not read{advice}", field=unread[0])
    return read


def _windows(config: _Config, family: str) -> tuple[int, ...]:
    layers, window = config.num_hidden_layers, (config.sliding_window or 0) * config.use_sliding_window
    if config.layer_types is None:
        first = config.max_window_layers if family.startswith("qwen") else 0
        return tuple(window * (layer >= first) for layer in range(layers))
    if len(config.layer_types) != layers:
        raise BadInput(f"layer_types has {len(config.layer_types)} entries for {layers} layers", field="layer_types")
    return tuple(window * (kind == "sliding_attention") for kind in config.layer_types)


def _rotary(config: _Config, family: str, head_width: int) -> Rotary:
    given = {key: value for key, value in (config.rope_parameters or {}).items() if value is not None}
    old = given.pop("type", "default")
    method = str(given.pop("rope_type", old))
    if method == "su" or (method, family) == ("yarn", "phi3"):  # Phi-3's earlier names for it
        method = "longrope"
    if method not in PARAMETERS:
        raise BadInput(f"the rope_type '{method}' is not read; {suggest(method, PARAMETERS)}", field="rope_scaling")
    shared = ("rope_theta", "partial_rotary_factor", "original_max_position_embeddings")
    values = {name: getattr(config, name) for name in shared if getattr(config, name)}
    values = {"original_max_position_embeddings": config.max_position_embeddings} | values | given
    needed, optional = PARAMETERS[method]
    for key in (*(needed - values.keys()), *(values.keys() - {*shared, *needed, *optional})):
        raise BadInput(f"rope_scaling's '{key}' is {'missing' if key in needed else 'not read'}", field="rope_scaling")
    scaling = {key: _rope_parameter(key, value) for key, value in values.items()}
    if (key := _LOGARITHM_BASES.get(method, "")) and scaling[key] <= 1:
        raise BadInput(f"the rope_type '{method}' needs a '{key}' above 1", field="rope_scaling")
    theta, share = (scaling.pop(name) for name in shared[:2])
    return Rotary(int(head_width * share), theta, method, scaling)


def _rope_parameter(key: str, value: Any) -> Any:
    kind: Any = Annotated[float, Meta(ge=1e-30, le=1e30)]
    if key in ("short_factor", "long_factor"):
        kind = tuple[kind, ...]
    elif key in ("truncate", "finetuned"):
        kind, value = float, float(value) if isinstance(value, bool) else value
    try:
        return convert(value, kind)
    except BadInput as error:
        raise BadInput(f"rope_scaling's '{key}': {error.message}", field="rope_scaling") from None
