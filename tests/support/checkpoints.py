"""Tiny language models with seeded weights."""

import json
import struct
import zlib

import numpy as np
from safetensors.numpy import save_file


def write_checkpoint(folder, config, shapes):
    """A model's folder. Each tensor's values follow from its name and its shape."""
    tensors = {}
    for name, shape in shapes.items():
        values = np.random.default_rng(zlib.crc32(name.encode())).normal(size=shape)
        is_gain = len(shape) == 1 and name.endswith("weight")
        tensors[name] = (1 + 0.3 * values if is_gain else 0.3 * values).astype(np.float32)
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def gguf_header(more=(), names=("token_embd.weight", "output.weight")):
    """Of an 8-billion-parameter Llama, with `more` whole numbers by key, and quantised tensors of these `names`."""

    def text(words):
        return struct.pack("<Q", len(words)) + words.encode()

    sizes = {"embedding_length": 4096, "block_count": 32, "feed_forward_length": 14336}
    sizes |= {"attention.head_count": 32, "attention.head_count_kv": 8}
    entries = [text("general.architecture") + struct.pack("<I", 8) + text("llama")]
    entries += [text(f"llama.{key}") + struct.pack("<II", 4, value) for key, value in sizes.items()]
    entries += [text(key) + struct.pack("<II", 4, value) for key, value in dict(more).items()]
    entries += [text("tokenizer.ggml.tokens") + struct.pack("<IIQ", 9, 8, 2) + text("a") + text("bc")]
    tensors = [text(name) + struct.pack("<IQQIQ", 2, 4096, 128256, 12, 0) for name in names]
    return b"GGUF" + struct.pack("<IQQ", 3, len(tensors), len(entries)) + b"".join(entries + tensors)
