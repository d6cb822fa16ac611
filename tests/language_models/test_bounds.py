"""A long generation has a design for each of several bounds on the context."""

import json
from pathlib import Path

import pytest

import meshloom
from meshloom.language_models import steps
from meshloom.pipeline.graphs.parts import PartMapper
from meshloom.pipeline.graphs.precedent import Precedent

CONFIG = json.loads(Path(__file__).with_name("transformers.json").read_text())["llama"]["config"]


def test_middle_bounds_skip_what_both_ends_turned_down_and_lose_little(tmp_path, monkeypatch):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    asked, hoped = [], PartMapper.hoped_cycles
    monkeypatch.setattr(PartMapper, "hoped_cycles", lambda self, each: asked.append(each.key) or hoped(self, each))

    def answer():
        asked.clear()
        result = meshloom.llm(tmp_path, "plasticine", prompt=4, generate=60000)
        assert [step.bound // 15000 for step in result.designs.decode] == [1, 2, 3, 4]
        assert all(row.certificate for row in result.rows)
        return result.tokens_per_s, len(set(asked))

    speed, tried = answer()
    monkeypatch.setattr(steps, "Precedent", lambda *_: Precedent())
    best_speed, all_tried = answer()
    assert tried < all_tried and speed == pytest.approx(best_speed, rel=0.01)


def test_each_window_s_shortest_bound_is_mapped_with_no_precedent(tmp_path, monkeypatch):
    windows = {"model_type": "mistral", "sliding_window": 700, "layer_types": ["full_attention", "sliding_attention"]}
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | windows))
    guided, map_calls = [], steps.map_calls

    class Noted(Precedent):
        def __init__(self, *earlier):
            super().__init__(*earlier)
            self.earlier = earlier

    def noting(graph, *rest, precedent, **keywords):
        if precedent.earlier:
            guided.append(graph.tensors_by_name["keys"].shape[1])
        return map_calls(graph, *rest, precedent=precedent, **keywords)

    monkeypatch.setattr(steps, "Precedent", Noted)
    monkeypatch.setattr(steps, "map_calls", noting)
    result = meshloom.llm(tmp_path, "wormhole", prompt=1, generate=1023)
    assert [step.bound for step in result.designs.decode] == [256, 512, 768, 1024] and guided == [512, 768]
