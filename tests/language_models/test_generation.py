"""Tiny models of each family give transformers' tokens and logits, which benchmarks/llm_reference.py stored."""

import json
from pathlib import Path

import numpy as np
import pytest
from support.checkpoints import write_checkpoint

import meshloom
from meshloom.errors import BadInput
from meshloom.language_models import request

MODELS = json.loads(Path(__file__).with_name("transformers.json").read_text())


def generated(folder, family, target="plasticine", **options):
    model = MODELS[family]
    write_checkpoint(folder, model["config"], model["shapes"])
    result = meshloom.llm(folder, target, simulate=True, ids=model["ids"], generate=4, **options)
    assert all(row.certificate for row in result.rows)
    return result, np.abs(result.logits[-1] - model["logits"]).max()


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"chips": 4}),
        ("mistral", {}),
        ("mixtral", {"chips": 2}),
        ("qwen3", {"chips": 2, "pipeline": 2}),
        ("phi3", {}),
        ("gpt2", {"chips": 2}),
    ],
)
def test_the_simulator_generates_what_transformers_does(tmp_path, family, options):
    result, error = generated(tmp_path, family, **options)
    assert result.generated == MODELS[family]["generated"] and error < 1e-4


def test_a_prompt_in_chunks_gives_the_same_tokens(tmp_path, monkeypatch):
    monkeypatch.setattr(request.ModelRequest, "chunk", 4)
    result, error = generated(tmp_path, "qwen2")
    assert [step.bound for step in result.designs.prefill] == [4, 8]
    assert result.generated == MODELS["qwen2"]["generated"] and error < 1e-4


def test_a_sequence_that_outgrows_longrope_s_short_factors_is_read_again_with_the_long_ones(tmp_path):
    model = MODELS["phi3"]
    write_checkpoint(tmp_path, model["config"] | {"original_max_position_embeddings": 2}, model["shapes"])
    grown = meshloom.llm(tmp_path, "wormhole", simulate=True, ids=[5, 17], generate=2)
    given = meshloom.llm(tmp_path, "wormhole", simulate=True, ids=[5, 17, grown.generated[0]], generate=1)
    assert grown.logits[1] == pytest.approx(given.logits[0], abs=0.05)


def test_the_chips_join_a_router_s_scores_once(tmp_path):
    (tmp_path / "config.json").write_text(
        json.dumps(MODELS["mixtral"]["config"] | {"hidden_size": 12, "num_local_experts": 16})
    )
    (step,) = meshloom.llm(tmp_path, "wormhole", chips=2, prompt=1, generate=1).designs.decode
    assert [name for name, _ in step.attention[0].parts if name.startswith("router (")] == ["router (all-gather)"]


@pytest.mark.parametrize(("family", "chips"), [("gpt2", 1), ("mixtral", 4), ("qwen3", 1)])
def test_bf16_on_wormhole_gives_the_same_tokens(tmp_path, family, chips):
    result, error = generated(tmp_path, family, "wormhole", chips=chips)
    assert result.generated == MODELS[family]["generated"] and 1e-4 < error < 0.2
    steps = result.ttft_ms * 1e3 + 3e6 / result.tokens_per_s_per_user
    assert result.simulated_cycles / result.designs.request.target.sustained_ghz / 1e3 == pytest.approx(steps, rel=0.25)


def test_a_checkpoint_of_another_shape_is_named(tmp_path):
    write_checkpoint(tmp_path, MODELS["llama"]["config"] | {"intermediate_size": 32}, MODELS["llama"]["shapes"])
    with pytest.raises(BadInput, match=r"mlp.gate_proj.weight' is F32\[40, 24\]"):
        meshloom.llm(tmp_path, "wormhole", simulate=True, ids=[1], generate=1)
