import re

import pytest

from meshloom.errors import BadInput
from meshloom.frontend.suite import read_suite
from meshloom.target.load import load_target, to_toml


@pytest.fixture
def read(tmp_path):
    def suite(text):
        (tmp_path / "suite.toml").write_text(text)
        return read_suite(tmp_path / "suite.toml")

    return suite


def test_entries_carry_their_options_and_find_files_beside_the_suite(read, tmp_path):
    (tmp_path / "mine.toml").write_text(to_toml(load_target("plasticine", {"name": "mine"})))
    suite = read("""
        workloads = ["gemm:1x2x3", { source = "dot.py", args = { n = 3, x = "x.npy" }, tile = 64, par = 2 }]
        targets = ["mine.toml", { source = "plasticine", set = { mesh.rows = 8, "dram.gbps" = 100 } }]
    """)
    product, kernel = suite.workloads
    assert (product.source, product.tile) == ("gemm:1x2x3", None)
    assert (kernel.source, kernel.tile, kernel.par) == (str(tmp_path / "dot.py"), (64,), 2)
    assert kernel.args == {"n": 3, "x": str(tmp_path / "x.npy")}
    assert [(target.name, target.mesh.rows, target.mesh.cols, target.dram.gbps) for target in suite.targets] == [
        ("mine", 16, 8, 51.2),
        ("plasticine mesh.rows=8 dram.gbps=100", 8, 8, 100),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[[workload]]\nsource = 'a'", "unknown field 'workload'; did you mean 'workloads'?"),
        ("[[workloads]]\nsource = 'a'\ntiles = 2", "unknown field 'workloads[0].tiles'; did you mean 'tile'?"),
        ("[[workloads]]\nsource = 'a'\npar = 0", "workloads[0].par: expected int >= 1"),
        ("[[workloads]]\nname = 'a'", "the field 'workloads[0].source' is missing"),
        ("workloads = []", "it lists no workloads"),
        ("workloads = ['a']\ntargets = ['plasticin']", "targets[0]: unknown target 'plasticin'; did you mean"),
        ("workloads = ['a']\ntargets = [{source = 'plasticine', set = {mesh.row = 2}}]", "did you mean 'rows'?"),
        ("family = 'rdu'", "this is a target, not a suite"),
        ("workloads = [\n1 2]", "suite.toml:2:3: not valid TOML"),
    ],
)
def test_a_wrong_suite_names_its_field(read, text, message):
    with pytest.raises(BadInput, match=re.escape(message)):
        read(text)
