"""A model's shape from the header of a GGUF file. The tensors' data need not be there."""

import os
import struct
from pathlib import Path
from typing import Any, BinaryIO

from msgspec.structs import replace

from meshloom.errors import BadInput
from meshloom.frontend.llm.architecture import Architecture
from meshloom.frontend.llm.config import architecture
from meshloom.ir.reading import unreadable

MAX_ENTRIES = 2**21
MAX_TEXT_BYTES = 2**26
_NUMBERS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_FLOAT_TENSORS = (0, 1, 30)
_FIELDS = {
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "context_length": "max_position_embeddings",
    "vocab_size": "vocab_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
}


def read_gguf(path: Path, name: str) -> Architecture:
    try:
        with path.open("rb") as file:
            metadata, tensors = _header(file)
    except OSError as error:
        raise unreadable(path, error) from None
    except (struct.error, KeyError):
        raise BadInput("the GGUF header is damaged or cut short") from None
    if "general.architecture" not in metadata:
        raise BadInput("the GGUF header has no general.architecture; of a model in several files, give the first")
    family = str(metadata["general.architecture"])
    own = {key.removeprefix(f"{family}."): value for key, value in metadata.items() if key.startswith(f"{family}.")}
    if own.pop("attention.value_length", own.get("attention.key_length")) != own.get("attention.key_length"):
        raise BadInput("attention.value_length differs from the keys', which is not read", field="value_length")
    # A header is never simulated, and how the angles are scaled changes no work.
    fields = {_FIELDS.get(key, key): value for key, value in own.items() if value and not key.startswith("rope.")}
    tokens = tensors["token_embd.weight"][0][-1] if "token_embd.weight" in tensors else None
    fields.setdefault("vocab_size", tokens or metadata.get("tokenizer.ggml.tokens"))
    is_whole = bool(tensors) and metadata.get("split.count", 0) in (0, 1)
    fields.pop("attention.causal", None)
    fields |= {
        "is_causal": own.get("attention.causal", True),
        "model_type": "mixtral" if family == "llama" and "num_local_experts" in fields else family,
        "tie_word_embeddings": is_whole and "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_output.bias" in tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in tensors,
    }
    notes = []
    if quantised := sum(kind not in _FLOAT_TENSORS for _, kind in tensors.values()):
        notes.append(f"{quantised} of the file's tensors are quantised, but it is timed in the formats that are shown.")
    if not is_whole and "output.weight" not in tensors:
        notes.append("The file does not list all the tensors, so the embeddings are taken not to be tied.")
    return replace(architecture(name, fields), notes=tuple(notes))


def _header(file: BinaryIO) -> tuple[dict[str, Any], dict[str, tuple[tuple[int, ...], int]]]:
    """The metadata, in which an array stands for its length, and each tensor's sizes and type."""

    def number(code: str) -> Any:
        return struct.unpack(f"<{code}", file.read(struct.calcsize(code)))[0]

    def count(limit: int = MAX_ENTRIES, code: str = "Q") -> int:
        if (found := int(number(code))) > limit:
            raise BadInput(f"the GGUF header counts {found:,} of something, over the limit of {limit:,}")
        return found

    def text() -> str:
        return file.read(count(MAX_TEXT_BYTES)).decode(errors="replace")

    def value(kind: int) -> Any:
        if kind != _ARRAY:
            return text() if kind == _STRING else number(_NUMBERS[kind])
        inner, length = number("I"), count()
        for _ in range(length if inner == _STRING else 1):
            file.seek(
                count(MAX_TEXT_BYTES) if inner == _STRING else length * struct.calcsize(_NUMBERS[inner]), os.SEEK_CUR
            )
        return [length]

    if file.read(4) != b"GGUF" or number("I") not in (2, 3):
        raise BadInput("this is not a little-endian GGUF file of version 2 or 3")
    tensors, entries = count(), count()
    metadata = {text(): value(number("I")) for _ in range(entries)}
    if isinstance(tokens := metadata.get("tokenizer.ggml.tokens"), list):
        metadata["tokenizer.ggml.tokens"] = tokens[0]
    found = {}
    for _ in range(tensors):
        name, sizes = text(), tuple(number("Q") for _ in range(count(4, "I")))
        found[name], _offset = (sizes or (1,), number("I")), number("Q")
    return metadata, found
