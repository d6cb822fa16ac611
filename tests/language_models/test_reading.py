import json
import math
from pathlib import Path

import pytest
from support.checkpoints import gguf_header
from support.command import meshloom as command

import meshloom
from meshloom.errors import BadInput, Refused
from meshloom.frontend.llm import read_architecture
from meshloom.language_models.request import ModelRequest, model_formats

MODELS = json.loads(Path(__file__).with_name("transformers.json").read_text())
LLAMA_8B = {"model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
LLAMA_8B |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256}


def config(folder, fields):
    (folder / "model.json").write_text(json.dumps(fields))
    return folder / "model.json"


@pytest.mark.parametrize("family", MODELS)
def test_the_weights_counted_are_the_checkpoint_s(tmp_path, family):
    model, target = read_architecture(config(tmp_path, MODELS[family]["config"])), meshloom.load_target("plasticine")
    request = ModelRequest(model, target, model_formats(None, target), 1, 1, 1, 4, 4)
    assert request.weight_bytes() == 4 * sum(map(math.prod, MODELS[family]["shapes"].values()))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"model_type": "gemma2"}, "family 'gemma2'"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping may change"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"hidden_act": "mish"}, "activation 'mish'"),
        ({"rope_scaling": {"rope_type": "ntk"}}, "rope_type 'ntk'"),
        ({"rope_scaling": {"type": "linear"}}, "'factor' is missing"),
        ({"rope_scaling": {"type": "linear", "factor": 0}}, "'factor': expected float >="),
        ({"rope_scaling": {"type": "yarn", "factor": [2.0]}}, "'factor': expected float, got array"),
        ({"rope_scaling": {"original_max_position_embeddings": 0}}, "'original_max_position_embeddings': expected"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "rope_theta": 1}}, "'rope_theta' above 1"),
        ({"num_key_value_heads": 5}, "32 heads cannot share 5"),
        ({"hidden_size": "big"}, "hidden_size"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
    ],
)
def test_what_is_not_read_is_named(tmp_path, change, words):
    with pytest.raises(BadInput, match=rf"model\.json.*{words}"):
        read_architecture(config(tmp_path, LLAMA_8B | change))


def test_fields_that_change_no_work_are_passed_over(tmp_path):
    extras = {"architectures": ["X"], "bos_token_id": 1, "torch_dtype": "bfloat16", "rope_interleaved": False}
    plain = read_architecture(config(tmp_path, LLAMA_8B))
    assert read_architecture(config(tmp_path, LLAMA_8B | extras | {"rope_scaling": None})) == plain


def test_a_gguf_header_gives_the_same_shape(tmp_path):
    header = gguf_header()
    (tmp_path / "model.gguf").write_bytes(header)
    found, plain = read_architecture(tmp_path / "model.gguf"), read_architecture(config(tmp_path, LLAMA_8B))
    assert "2 of the file's tensors are quantised" in found.notes[0]
    assert all(getattr(found, name) == getattr(plain, name) for name in plain.__struct_fields__ if name != "notes")
    for length in range(0, len(header), 7):
        (tmp_path / "model.gguf").write_bytes(header[:length])
        with pytest.raises(BadInput, match="GGUF"):
            read_architecture(tmp_path / "model.gguf")


def test_a_model_that_does_not_fit_is_refused_with_what_would(tmp_path):
    with pytest.raises(Refused, match=r"16\.1 GB of weights.*--chips 2 or with --dtype bfp8"):
        meshloom.llm(config(tmp_path, LLAMA_8B), "wormhole", set={"interconnect": {"gbps": 1, "latency_ns": 1}})


def test_a_cache_that_no_count_of_chips_can_share_is_cured_by_a_pipeline(tmp_path):
    with pytest.raises(Refused, match=r"--chips 16 --pipeline 2"):
        meshloom.llm(config(tmp_path, LLAMA_8B), "sn40l", chips=8, batch=32, prompt=131071, generate=1)


def test_a_few_users_cost_a_step_little_more_than_one(tmp_path):
    model = config(tmp_path, LLAMA_8B | {"hidden_size": 1024, "intermediate_size": 2048, "vocab_size": 1024})
    one, four = (meshloom.llm(model, "wormhole", chips=2, batch=each, prompt=8, generate=1) for each in (1, 4))
    assert four.tokens_per_s_per_user > 0.75 * one.tokens_per_s_per_user


def test_decoding_streams_each_weight_once(tmp_path):
    result = meshloom.llm(config(tmp_path, LLAMA_8B), "wormhole", dtype="bfp8", prompt=32, generate=32)
    assert result.dram_bytes_per_step < result.weight_bytes < 8.6e9 and 60 < result.pct_of_roofline < 100
    assert result.kv_bytes == 64 * 32 * 2 * 1024 * 17 / 16 and result.generated is None


def test_the_command_and_a_sweep_agree_and_a_larger_batch_trades_latency_for_throughput(tmp_path):
    model = config(tmp_path, MODELS["llama"]["config"])
    row = command(f"llm {model} -t wormhole --batch 64 --chips 2 --prompt 8 --generate 8 --json").json["llm"]
    assert row["tokens_per_s"] == pytest.approx(64 * row["tokens_per_s_per_user"]) and row["shown"] == "design"
    swept = command(f"sweep {model} -t wormhole --chips 2 --vary batch=1,64 --prompt 8 --generate 8 --json").json
    few, many = swept["rows"]
    assert many["tokens_per_s"] == row["tokens_per_s"] > few["tokens_per_s"] and sorted(swept["pareto"]) == [0, 1]
    assert "does not apply" in command("sweep gemm:8x8x8 --vary prompt=1,2").err
