import json
from collections import defaultdict
from itertools import pairwise

import pytest

from meshloom.report import trace as tracing
from meshloom.report.document import Report


def tracks(*results):
    """Each track's slices as (start, end, name, args) in nanoseconds, by its process and its name."""
    events = json.loads(tracing.trace(Report([each.section for each in results])))["traceEvents"]
    names = {(each["pid"], each["tid"]): each["args"]["name"] for each in events if each["name"] == "thread_name"}
    found = defaultdict(list)
    for each in (each for each in events if each["ph"] == "X"):
        start, length = round(each["ts"] * 1e3), round(each["dur"] * 1e3)
        key = each["pid"], names[each["pid"], each["tid"]]
        found[key].append((start, start + length, each["name"], each.get("args")))
    return found


def test_each_stage_is_a_track_with_its_busy_time(product, tensix):
    found = tracks(product, tensix)
    for pid, run in enumerate((product, tensix), 1):
        ghz = run.design.target.sustained_ghz
        assert found[pid, "run"][0][:2] == (0, round(run.cycles / ghz))
        for stage in run.timeline:
            busy = sum(end - start for start, end, *_ in found[pid, stage.name])
            assert busy == pytest.approx(stage.busy / ghz, abs=len(stage.spans))


def test_layers_follow_one_another_and_no_slices_overlap(network, names):
    found = tracks(network)
    assert [name for _, _, name, _ in found[1, "run"]] == names
    assert found[1, "run"][-1][1] == network.cycles
    assert all(before[1] <= after[0] for slices in found.values() for before, after in pairwise(slices))


def test_past_the_limit_a_slice_stands_for_the_rest(product, monkeypatch):
    monkeypatch.setattr(tracing, "MAX_SLICES", len(product.timeline))
    found, stage = tracks(product), max(product.timeline, key=lambda stage: len(stage.spans))
    assert sum(name == "busy" for slices in found.values() for _, _, name, _ in slices) <= len(product.timeline)
    (start, end, *_), (since, until, name, args) = found[1, stage.name]
    assert name == "intervals not kept"
    assert end - start + (until - since) * args["busy_share"] == pytest.approx(stage.busy, abs=3)
