"""A network's total: its bounds, its memory tiers, and the summary of many layers."""

import numpy as np
import pytest
from msgspec.structs import replace
from support import command, models
from support.graphs import random_graph
from support.models import Graph
from support.paths import SHARED

import meshloom
from meshloom.cost.graph_bound import compulsory_bytes, useful_macs
from meshloom.errors import Refused
from meshloom.frontend.onnx import read_onnx
from meshloom.verify import certify

MODELS = SHARED / "models"
MIB = 2**-10


def tower(path, layers, width=512):
    """Equal layers, each with weights of 4 x width x width bytes."""
    graph = Graph()
    x = graph.input("x", [4, width])
    for _ in range(layers):
        x = graph.Relu(graph.MatMul(x, graph.weight(width, width, terms=width)))
    return graph.save(path, x)


@pytest.mark.parametrize(
    ("stride", "pad", "dilation"), [(1, 0, 1), (1, 1, 1), (2, 3, 1), (3, 0, 1), (1, 6, 6), (4, 1, 1)]
)
def test_useful_work_and_compulsory_bytes_are_what_a_convolution_touches(stride, pad, dilation, tmp_path):
    graph, window = Graph(), {"strides": [stride] * 2, "pads": [pad] * 4, "dilations": [dilation] * 2}
    y = graph.Conv(graph.input("x", [1, 2, 9, 9]), graph.weight(5, 2, 3, 3), **window)
    read = read_onnx(graph.save(tmp_path / "m.onnx", y)).graph
    places = (9 + 2 * pad - 2 * dilation - 1) // stride + 1
    taps = np.add.outer(np.arange(places) * stride, np.arange(3) * dilation) - pad
    real = taps[(taps >= 0) & (taps < 9)]
    assert useful_macs(read) == 5 * 2 * real.size**2
    assert compulsory_bytes(read) == 4 * (2 * len(set(real)) ** 2 + 5 * 2 * 9 + 5 * places**2)


@pytest.mark.parametrize("seed", range(20, 26))
def test_random_graphs_match_with_and_without_fusion_and_keep_above_their_bounds(seed, tmp_path):
    inputs = random_graph(tmp_path / "m.onnx", seed, nodes=7)
    fused, apart = (meshloom.compile(tmp_path / "m.onnx", no_fuse=each) for each in (False, True))
    assert fused.total.cycles <= apart.total.cycles and not any("on_chip" in row.details for row in apart.rows)
    for result in (fused, apart):
        run = result.simulate(**inputs)
        assert run.matches_reference and result.total.lower_bound_cycles <= run.cycles
        assert result.total.compulsory_bytes <= run.total.simulation.dram_bytes


def test_weights_that_do_not_fit_one_tier_move_to_the_next_or_are_refused(tmp_path):
    path, chip = tower(tmp_path / "m.onnx", 4), {"mesh.rows": 6, "mesh.cols": 6, "ag.count": 12, "dram.gib": 2.5 * MIB}
    result = meshloom.compile(path, "sn40l", set=chip)
    assert [each.tier for each in result.design.tensors if each.weight] == ["hbm", "hbm", "ddr", "ddr"]
    assert result.simulate().matches_reference
    with pytest.raises(Refused, match="keeps live does not fit") as refusal:
        meshloom.compile(path, "sn40l", set=chip | {"capacity_dram.gib": 1.5 * MIB})
    assert refusal.value.missing == ["DDR bytes: needs 2097152, has 1572864"]


def test_a_design_whose_live_tensors_outgrow_their_tier_is_refuted(tmp_path):
    design = meshloom.compile(tower(tmp_path / "m.onnx", 4)).design
    small = replace(design.target, dram=replace(design.target.dram, gib=2.5 * MIB))
    parts = tuple(replace(part, target=small) for part in design.parts)
    assert all(certify(part).rechecked for part in parts)
    assert "over its" in certify(replace(design, target=small, parts=parts)).failures[0]


def test_the_layers_of_a_list_need_only_fit_one_at_a_time(tmp_path):
    (tmp_path / "list.csv").write_text("a,4,512,512\n" * 4)
    assert meshloom.compile(tmp_path / "list.csv", set={"dram.gib": 2.5 * MIB}).certificate.rechecked


@pytest.mark.skipif(not MODELS.is_dir(), reason="the shared data is absent")
def test_a_language_model_that_outgrows_the_board_is_refused_with_its_bytes():
    ran = command.meshloom(f"map {MODELS}/llama8b_decode.onnx -t wormhole --dim batch=1,past=1023,total=1024")
    assert ran.code == 3 and "needs 16" in ran.err and "has 12884901888" in ran.err


def test_equal_layers_in_a_row_share_a_configuration(tmp_path):
    (tmp_path / "list.csv").write_text("a,8,8,8\nb,8,8,8\nc,8,8,16\nd,8,8,8\n")
    result = meshloom.compile(tmp_path / "list.csv")
    assert result.total.reconfigure_cycles == 2 * result.target.reconfigure_cycles
    assert [row.details["equal_to"] for row in result.rows] == [0, 0, 2, 0]


def test_the_summary_of_many_layers_fits_a_screen(tmp_path):
    path = models.gpt2(tmp_path / "m.onnx", layers=12, width=16, heads=2, words=50, context=8, weights=False)
    result = meshloom.compile(path, dims={"batch": 1, "tokens": 8})
    lines, total = str(result).splitlines(), result.total
    assert len(result.rows) > 30 and len(lines) <= 40
    table = lines[lines.index("") + 2 :]
    assert sum(int(line.split()[1]) for line in table) == len(result.rows)
    assert f"no legal design beats {total.lower_bound_cycles:,} cycles" in str(result)
    assert sum(total.cycles_by_operator.values()) + total.reconfigure_cycles == total.cycles
    assert any(line.startswith("  not fused") for line in lines)
