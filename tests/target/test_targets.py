"""Target files, their provenance, and capabilities."""

import msgspec
import pytest

import meshloom
from meshloom import AccPolicy, BadInput, Capability, Precision, load_target
from meshloom.ir.workload import Options
from meshloom.target.capability import lacking
from meshloom.target.load import preset_names, to_toml


def figures(table, prefix=""):
    for key, value in table.items():
        if isinstance(value, dict):
            yield from figures(value, f"{prefix}{key}.")
        elif value not in (None, [], ()):
            yield prefix + key


@pytest.mark.parametrize("name", preset_names())
def test_a_printed_target_reads_back(name, tmp_path):
    (path := tmp_path / "chip.toml").write_text(to_toml(load_target(name)))
    assert load_target(path) == load_target(name)


@pytest.mark.parametrize("name", preset_names())
def test_every_figure_says_where_it_comes_from(name):
    target = load_target(name)
    covered = ["family", "name", "description", "provenance", *(key for each in target.provenance for key in each.keys)]
    for key in figures(msgspec.to_builtins(target)):
        assert any(key == each or key.startswith(f"{each}.") for each in covered), key


@pytest.mark.parametrize(
    ("name", "precision", "tflops"),
    [
        ("plasticine", "fp32", 12.3),
        ("plasticine-sara", "fp32", 38.4),
        ("sn40l", "bf16", 638),
        ("sn50", "bf16", 1600),
        ("sn50", "fp8", 3200),
    ],
)
def test_peaks_are_the_published_ones(name, precision, tflops):
    target = load_target(name)
    assert 2 * target.peak_macs(Precision(precision)) * target.clock_ghz / 1e3 == pytest.approx(tflops, rel=0.002)


def test_a_change_is_applied_and_marked_as_the_users():
    target = load_target("plasticine", {"mesh.rows": "4", "dram.gbps": 100})
    assert (target.graph.count("pcu"), target.dram.gbps) == (16, 100)
    assert target.provenance[-1].keys == ("mesh.rows", "dram.gbps")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mesh.row": 4}, "unknown field 'mesh.row'; did you mean 'rows'"),
        ({"mesh.rows": 0}, "mesh.rows: expected int >= 1"),
        ({"mesh.rows": 10**6}, "mesh.rows: expected int <= 128"),
        ({"clock_ghz": "fast"}, "clock_ghz: expected float"),
        ({"dram.gbps": "nan"}, "dram.gbps"),
        ({"dram.tier": "hbn"}, "did you mean 'hbm'"),
        ({"alu": '["Mull"]'}, "did you mean 'Mul'"),
        ({"clock_ghz.x": 1}, "not a table"),
    ],
)
def test_a_wrong_field_is_named(changes, message):
    with pytest.raises(BadInput, match=message):
        load_target("plasticine", changes)


def test_broken_toml_gives_its_line(tmp_path):
    (path := tmp_path / "chip.toml").write_text('family = "rdu"\n[mesh\n')
    with pytest.raises(BadInput) as error:
        load_target(path)
    assert error.value.details["line"] == 2


@pytest.mark.parametrize(
    ("has", "lacks"),
    [
        (Capability("Alu", "Add"), Capability("Simd", "I8x8")),
        (Capability("Func", "Div"), Capability("Fusion", 3)),
        (Capability("Select"), Capability("Metapipeline", 7)),
        (Capability("Memory"), Capability("Banks", 17)),
        (Capability("Banks", 16), Capability("CounterNest", 9)),
        (Capability("Dataflow", "Reduction"), Capability("Dataflow", "WeightStationary")),
        (Capability("Precision", "Fp32"), Capability("Precision", "Bf16")),
        (Capability("MemTier", "Ddr"), Capability("MemTier", "Hbm")),
    ],
    ids=str,
)
def test_what_plasticine_has_and_lacks(has, lacks):
    assert has.held_by(load_target("plasticine"))
    assert not lacks.held_by(load_target("plasticine"))


def test_a_loops_needs_come_from_its_operations():
    loop = meshloom.CountedLoop("## To f (n: Int) -> Int:\n    Return n / 3 + n * n.\n", params=[5])
    bare = load_target("plasticine", {"alu": ["Add"], "funcs": {}})
    assert sorted(map(str, lacking(loop.job().workload, Options(), bare))) == ["Alu(Mul)", "Func(Div)"]


@pytest.mark.parametrize(
    ("result", "bits", "spill"),
    [
        ("int32", 32, "int32"),
        ("int8", 64, "int64"),
        ("int16", 64, "int64"),
        ("int64", 64, "int64"),
        ("bfp4", 32, "fp32"),
    ],
)
def test_the_accumulator_policy(result, bits, spill):
    policy = AccPolicy.for_result(Precision(result))
    assert (policy.bits, policy.interm_precision) == (bits, Precision(spill))
