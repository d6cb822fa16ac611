import numpy as np
import pytest
from support.command import meshloom

KERNEL = """
def f(a, b, c):
    for i in range(1, 64):
        a[i, 0] += a[i - 1, 0] * a[i - 1, 1] * a[i, 0]
    c += a @ b
"""


@pytest.mark.parametrize(
    ("form", "words"),
    [
        ("graph", ["contraction of 262,144 points", "= fadd over (a[64*i0 + k2] * b[i1 + 64*k2])", "call line 4("]),
        ("loops", ["part for line 4", "for i in range(1, 64)"]),
        ("design", ["region GemmSchedule(", "wait token of", "buffer "]),
    ],
)
def test_a_form_is_shown_with_what_was_applied_and_declined(tmp_path, form, words):
    (tmp_path / "k.py").write_text(KERNEL)
    np.save(tmp_path / "ones.npy", np.ones((64, 64), np.float32))
    shapes = " ".join(f"--arg {name}={tmp_path}/ones.npy" for name in "abc")
    out = meshloom(f"map {tmp_path}/k.py {shapes} --show {form}").out
    assert all(each in out for each in (*words, "applied raising: 1 contraction", "declined raising line 4")), out


def test_json_stays_one_object():
    ran = meshloom("map gemm:8x8x8 --show loops --json")
    assert ran.json["rows"] and "product C[8, 8] = A[8, 8] @ B[8, 8]" in ran.err
