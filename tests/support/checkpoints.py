"""Tiny language models with seeded weights."""

import json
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
