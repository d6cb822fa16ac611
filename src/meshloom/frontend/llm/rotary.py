"""The angles of rotary position embedding, with the scalings that stretch it to longer contexts."""

import math
from typing import Any

import numpy as np

from meshloom.errors import BadInput
from meshloom.frontend.llm.architecture import Architecture, Rotary
from meshloom.ir.formats import Array

PARAMETERS: dict[str, tuple[set[str], set[str]]] = {
    "default": (set(), set()),
    "linear": ({"factor"}, set()),
    "dynamic": ({"factor"}, set()),
    "llama3": ({"factor", "low_freq_factor", "high_freq_factor"}, set()),
    "yarn": ({"factor"}, {"attention_factor", "beta_fast", "beta_slow", "truncate", "finetuned"}),
    "longrope": ({"short_factor", "long_factor"}, {"factor", "attention_factor"}),
}
"""For each method, the parameters that it needs and those that it may have."""


def head_order(model: Architecture) -> Array:
    """A head's values, reordered so that each half holds one of every rotating pair and half of what does not rotate.
    Queries and keys take the same order, which leaves their products as they are."""
    rotating = model.rotary.width if model.rotary else model.head_width - model.head_width % 2
    parts = (np.array_split(np.arange(*ends), 2) for ends in ((rotating,), (rotating, model.head_width)))
    return np.concatenate([part for half in zip(*parts, strict=True) for part in half])


def tables(model: Architecture, positions: Array, context: int) -> dict[str, Array]:
    """For each position, what a head's two halves are multiplied by, and what the halves exchanged are."""
    assert model.rotary
    frequencies, gain = _frequencies(model.rotary, model.positions, context)
    angles = positions[:, None] * frequencies
    still = (0, 0), (0, (model.head_width - model.rotary.width) // 2)
    cosine, sine = np.pad(gain * np.cos(angles), still, constant_values=1), np.pad(gain * np.sin(angles), still)
    return {"cosine": np.stack([cosine, cosine], 1), "sine": np.stack([-sine, sine], 1)}


def angles_change(model: Architecture, context: int) -> bool:
    """Whether the earlier positions have other angles at this context than at one less, so that the cache is stale."""
    if not model.rotary or model.rotary.method != "longrope":
        return False
    return context - 1 == model.rotary.scaling["original_max_position_embeddings"]


def _frequencies(rotary: Rotary, limit: int, context: int) -> tuple[Array, float]:
    """Radians a position for each pair, and the gain of the rotated values."""
    given: dict[str, Any] = rotary.scaling
    plain = rotary.theta ** -(np.arange(0, rotary.width, 2) / rotary.width)
    trained = given.get("original_max_position_embeddings", limit)
    factor = given.get("factor", limit / trained)
    if rotary.method == "linear":
        return plain / factor, 1.0
    if rotary.method == "llama3":
        low, high = given["low_freq_factor"], given["high_freq_factor"]
        kept = np.clip((trained * plain / math.tau - low) / (high - low), 0, 1)
        return plain * (kept + (1 - kept) / factor), 1.0
    if rotary.method == "yarn":
        turns = given.get("beta_fast", 32), given.get("beta_slow", 1)
        low, high = (
            rotary.width * math.log(trained / (each * math.tau)) / (2 * math.log(rotary.theta)) for each in turns
        )
        low, high = (math.floor(low), math.ceil(high)) if given.get("truncate", True) else (low, high)
        low, high = max(low, 0), min(high, rotary.width - 1)
        slowed = np.clip((np.arange(len(plain)) - low) / ((high - low) or 1e-3), 0, 1)
        return plain * (1 - slowed + slowed / factor), given.get("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
    if rotary.method == "longrope":
        stretch = np.asarray(given["long_factor" if context > trained else "short_factor"])
        if stretch.shape != plain.shape:
            raise BadInput(f"rope_scaling needs {len(plain)} factors in each list", field="rope_scaling")
        gain = math.sqrt(1 + math.log(max(factor, 1)) / math.log(trained))
        return plain / stretch, given.get("attention_factor", gain)
    if rotary.method == "dynamic" and context > limit:
        raise BadInput(f"dynamic rope_scaling past {limit:,} positions is timed, but not simulated", field="generate")
    return plain, 1.0
