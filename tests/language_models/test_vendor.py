import json

import pytest
from msgspec.structs import replace

import meshloom
from meshloom.frontend.llm import read_architecture
from meshloom.language_models.timing import ModelClock
from meshloom.target.system import VendorRuntime

MODEL = {"model_type": "llama", "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 3}
MODEL |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 512}
NO_LIMITS = VendorRuntime("operator", 1, 1, 0, 0, 0, 0, 0, 0, 0, 1)
BATCH, BOUND = 2, 64
WEIGHTS = 3 * (128 * 256 + 128 * 128 + 3 * 128 * 256) + 128 * 512


@pytest.fixture(scope="module")
def designs(tmp_path_factory):
    path = tmp_path_factory.mktemp("vendor") / "model.json"
    path.write_text(json.dumps(MODEL))
    return meshloom.llm(read_architecture(path), "wormhole", batch=BATCH, prompt=BOUND - 1, generate=1).designs


def decode_us(designs, **limits):
    return ModelClock(designs, replace(NO_LIMITS, **limits)).decode().time_us


def test_with_no_limits_the_times_are_our_own(designs):
    own = ModelClock(designs, None)
    assert decode_us(designs) == pytest.approx(own.decode().time_us)
    assert ModelClock(designs, NO_LIMITS).prefill().time_us == pytest.approx(own.prefill().time_us)
    assert ModelClock(designs, designs.request.target.runtime).decode().time_us > own.decode().time_us


def test_the_host_reads_whole_tiles_of_logits_and_samples_only_the_users(designs):
    added = decode_us(designs, tile_rows=32, readback_ns=1000, logit_ns=1000) - decode_us(designs)
    assert added == pytest.approx((32 + BATCH) * MODEL["vocab_size"])


def test_a_product_s_rate_is_of_whole_tiles_of_rows(designs):
    slow, slower = (decode_us(designs, tile_rows=32, product_tmacs=rate) for rate in (1e-4, 0.5e-4))
    assert slower - slow == pytest.approx(32 * WEIGHTS / 100)


def test_a_product_reads_its_weights_no_faster_than_the_vendor_s(designs):
    slow, slower = (decode_us(designs, product_gbps=rate) for rate in (0.1, 0.05))
    assert 2 * WEIGHTS / 100 < slower - slow < 2.2 * 2 * WEIGHTS / 100


def test_decoding_waits_for_each_position_of_each_layer(designs):
    slow, slower = (decode_us(designs, position_ns=each) for each in (1e4, 2e4))
    assert slower - slow == pytest.approx(3 * BOUND * 10)
    assert decode_us(designs, position_ns=0.001) == decode_us(designs)


def test_a_prompt_has_a_score_for_each_head_and_each_key_that_a_query_sees(designs):
    slow, slower = (ModelClock(designs, replace(NO_LIMITS, score_ps=each)) for each in (1e6, 2e6))
    scores = 3 * 4 * sum(range(1, BOUND))
    assert slower.prefill().time_us - slow.prefill().time_us == pytest.approx(scores)
    assert slow.prefill().shares["attention"] == pytest.approx(scores)
    assert slow.decode().time_us == slower.decode().time_us


def test_a_score_is_no_quicker_than_the_chip_multiplies(designs):
    request, spent = designs.request, ModelClock(designs, replace(NO_LIMITS, score_ps=1e-3)).prefill().shares
    macs = 3 * 4 * sum(range(1, BOUND)) * 2 * 32
    assert spent["attention"] == pytest.approx(
        request.target.microseconds(macs / request.target.peak_macs(request.formats.kv))
    )
