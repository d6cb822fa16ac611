import json

import meshloom

MODEL = {"model_type": "llama", "hidden_size": 2048, "intermediate_size": 256, "num_hidden_layers": 1}
MODEL |= {"num_attention_heads": 4, "head_dim": 32, "vocab_size": 256}


def test_two_users_on_tensix_are_each_as_fast_as_eight(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(MODEL))
    two, eight = (meshloom.llm(tmp_path, "wormhole", batch=batch, prompt=1, generate=1) for batch in (2, 8))
    assert two.tokens_per_s_per_user >= eight.tokens_per_s_per_user
