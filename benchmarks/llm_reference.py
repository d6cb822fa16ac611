"""Compares greedy decoding with transformers, which must be installed beside torch.

python benchmarks/llm_reference.py          rewrites the tokens that the tests expect of their tiny models
python benchmarks/llm_reference.py MODEL    prints a real model's folder, a prompt, and the 16 tokens that follow
"""

import json
import sys
import tempfile
from pathlib import Path

TESTS = Path(__file__).parents[1] / "tests"
sys.path[0] = str(TESTS)  # in place of this folder, whose kernels.py transformers would take for a package of its own

import torch  # noqa: E402
from safetensors.numpy import load_file  # noqa: E402
from support.checkpoints import write_checkpoint  # noqa: E402
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer  # noqa: E402

IDS = [5, 17, 3, 40, 11, 29]
SMALL = {"hidden_size": 24, "intermediate_size": 40, "num_hidden_layers": 2, "vocab_size": 50, "pad_token_id": 0}
SMALL |= {"num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 32, "eos_token_id": None}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 16}
CONFIGS = {
    "llama": SMALL | {"head_dim": 8, "tie_word_embeddings": True, "rope_scaling": {"rope_type": "llama3", **LLAMA3}},
    "mistral": SMALL | {"sliding_window": 4, "hidden_act": "gelu"},
    "mixtral": SMALL | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen2": SMALL
    | {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 1, "rope_theta": 100.0}
    | {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8}},
    "qwen3": SMALL
    | {"head_dim": 8, "attention_bias": True}
    | {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 50.0}},
    "phi3": SMALL
    | {"num_attention_heads": 3, "num_key_value_heads": 3, "partial_rotary_factor": 0.5}
    | {"original_max_position_embeddings": 16}
    | {"rope_scaling": {"type": "longrope", "short_factor": [1.5, 2.0], "long_factor": [3.0, 4.0]}},
    "gpt2": {"n_embd": 24, "n_layer": 2, "n_head": 3, "n_positions": 16, "vocab_size": 50},
}


def greedy(model, ids, count):
    """With no cache and no end token, and the last token's logits."""
    ids = list(ids)
    for _ in range(count):
        with torch.no_grad():
            logits = model(torch.tensor([ids])).logits[0, -1]
        ids.append(int(logits.argmax()))
    return ids[-count:], [round(each, 5) for each in logits.tolist()]


def tiny(family, fields):
    config = {"model_type": family, **fields}
    with tempfile.TemporaryDirectory() as folder:
        AutoModelForCausalLM.from_config(AutoConfig.for_model(**json.loads(json.dumps(config)))).save_pretrained(folder)
        shapes = {name: each.shape for name, each in load_file(Path(folder, "model.safetensors")).items()}
        model = AutoModelForCausalLM.from_pretrained(write_checkpoint(Path(folder), config, shapes)).eval()
    generated, logits = greedy(model, IDS, 4)
    return {"config": config, "shapes": shapes, "ids": IDS, "generated": generated, "logits": logits}


if __name__ == "__main__":
    if len(sys.argv) > 1:
        from huggingface_hub import snapshot_download

        folder = snapshot_download(sys.argv[1], allow_patterns=["*.json", "model*.safetensors", "merges.txt"])
        ids = AutoTokenizer.from_pretrained(folder)("The three primary colours are")["input_ids"]
        tokens, _ = greedy(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval(), ids, 16)
        print(folder, ",".join(map(str, ids)), ",".join(map(str, tokens)), sep="\n")
    else:
        lines = (f"{json.dumps(family)}: {json.dumps(tiny(family, each))}" for family, each in CONFIGS.items())
        (TESTS / "language_models/transformers.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
