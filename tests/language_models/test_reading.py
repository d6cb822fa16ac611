import json
import math
import re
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
        ({"quantization_config": {"bits": 4}}, "quantization_config.*remove it and give --dtype"),
        ({"is_causal": False}, "is_causal may change"),
        ({"interpolate_factor": 2}, "interpolate_factor may change"),
        ({"output_multiplier": 0.5, "num_memory_tokens": 16}, "output_multiplier, num_memory_tokens may change"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "generates no tokens"),
        (
            {"rope_parameters": {"rope_theta": 5}, "rope_scaling": {"type": "linear", "factor": 2}},
            "one field, and differ",
        ),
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
    extras |= {"max_sequence_length": 2048, "no_repeat_ngram_size": 3, "output_past": True, "n_layer": 32}
    extras |= {"full_attn_mod": 1, "interpolate_factor": 1, "is_causal": True, "predict_special_tokens": True}
    plain = read_architecture(config(tmp_path, LLAMA_8B))
    assert read_architecture(config(tmp_path, LLAMA_8B | extras | {"rope_scaling": None})) == plain


def test_a_field_that_is_left_out_has_its_family_s_default(tmp_path):
    fields = {key: value for key, value in LLAMA_8B.items() if key != "num_key_value_heads"}
    assert read_architecture(config(tmp_path, fields | {"model_type": "mistral"})).kv_heads == 8
    qwen = read_architecture(config(tmp_path, LLAMA_8B | {"model_type": "qwen2", "use_sliding_window": True}))
    assert qwen.windows == (0,) * 28 + (4096,) * 4


@pytest.mark.parametrize("name", ["su", "yarn"])
def test_phi3_s_earlier_names_for_longrope_are_read(tmp_path, name):
    fields = MODELS["phi3"]["config"]
    renamed = fields | {"rope_scaling": fields["rope_scaling"] | {"type": name}}
    assert read_architecture(config(tmp_path, renamed)) == read_architecture(config(tmp_path, fields))


def test_a_gguf_file_is_tied_only_if_it_lists_every_tensor_and_no_head(tmp_path):
    def read(more):
        (tmp_path / "model.gguf").write_bytes(gguf_header(more, ["token_embd.weight"]))
        return read_architecture(tmp_path / "model.gguf")

    first = read({"split.count": 3})
    assert read({}).tied and not first.tied and "taken not to be tied" in first.notes[-1]
    with pytest.raises(BadInput, match="is_causal may change"):
        read({"llama.attention.causal": 0})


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
    with pytest.raises(Refused, match=r"--chips 10 --pipeline 5"):
        meshloom.llm(config(tmp_path, LLAMA_8B), "sn40l", chips=8, batch=32, prompt=131071, generate=1)


def asked(folder, fields, target="wormhole", chips=1, pipeline=1, batch=1, prompt=128, generate=1):
    model, chip = read_architecture(config(folder, fields)), meshloom.load_target(target)
    return ModelRequest(model, chip, model_formats(None, chip), chips, pipeline, batch, prompt, generate)


def test_a_refusal_s_advice_works_when_both_the_stages_and_their_chips_must_grow(tmp_path):
    with pytest.raises(Refused, match="It fits with --chips") as refusal:
        asked(tmp_path, LLAMA_8B, generate=4_000_000).check()
    chips, pipeline = map(int, re.search(r"--chips (\d+) --pipeline (\d+)", refusal.value.message).groups())
    assert chips > pipeline and asked(tmp_path, LLAMA_8B, chips=chips, pipeline=pipeline, generate=4_000_000).fits()


def test_a_shorter_context_is_not_advised_alone_where_the_weights_do_not_fit(tmp_path):
    with pytest.raises(Refused, match="--generate; the weights alone need --chips 2 or --dtype bfp8"):
        asked(tmp_path, LLAMA_8B, batch=16384, prompt=100_000).check()


def test_a_chip_s_cache_does_not_grow_as_chips_are_added(tmp_path):
    request = asked(tmp_path, LLAMA_8B)
    heads = [8 * request.kv_bytes(chips) / request.kv_bytes() for chips in range(1, 41)]
    assert heads == [math.ceil(8 / chips) for chips in range(1, 41)]


def test_a_pipeline_s_fullest_stage_has_the_layers_without_a_window(tmp_path):
    kinds = ["full_attention"] * 16 + ["sliding_attention"] * 16
    mixed = asked(tmp_path, LLAMA_8B | {"model_type": "mistral", "sliding_window": 8, "layer_types": kinds})
    assert mixed.kv_bytes(pipeline=2) == asked(tmp_path, LLAMA_8B).kv_bytes(pipeline=2)


def test_a_pipeline_has_fewer_groups_than_stages_if_they_would_wait_for_the_head(tmp_path):
    few, many = (asked(tmp_path, LLAMA_8B, chips=4, pipeline=4, batch=each) for each in (12, 1200))
    assert (few.microbatch_size(), many.microbatch_size()) == (4, 300)


def test_a_context_is_noted_as_too_long_only_if_a_position_past_the_last_is_read(tmp_path):
    model = config(tmp_path, MODELS["llama"]["config"] | {"max_position_embeddings": 2})
    assert [bool(meshloom.llm(model, "wormhole", prompt=1, generate=each).notes) for each in (2, 3)] == [False, True]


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
    assert "meshloom's own design" in few["notes"]
    assert "does not apply" in command("sweep gemm:8x8x8 --vary prompt=1,2").err
