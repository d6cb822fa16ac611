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
