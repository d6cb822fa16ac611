"""A product costs the same however it is written, and whatever else its function does."""

from itertools import permutations

import numpy as np
import pytest
from msgspec.structs import replace
from support.kernels import floats, integers

import meshloom
from meshloom.design.storage import dumps, loads
from meshloom.errors import BadInput, Refused
from meshloom.verify import certify

RELU = """
def f(a, b, c):
    for i in range(a.shape[0]):
        for j in range(b.shape[1]):
            s = 0.0
            for k in range(a.shape[1]):
                s += a[i, k] * b[k, j]
            c[i, j] = max(s, 0.0)
"""
AROUND = """
def f(a, b, c, alpha):
    for i in range(1, 96):
        a[i, 0] = a[i, 0] + 0.5 * a[i - 1, 0]
    for i in range(96):
        for k in range(96):
            for j in range(96):
                c[i, j] -= alpha * a[i, k] * b[k, j]
    trace = 0.0
    for i in range(96):
        trace += c[i, i]
    return trace
"""


@pytest.fixture
def compiled(tmp_path):
    def compile(text, target="plasticine", options={}, **args):  # noqa: B006
        (tmp_path / "kernel.py").write_text(text)
        return meshloom.compile(tmp_path / "kernel.py", target, args=args, **options)

    return compile


def is_raised(result):
    assert result.row.certificate, result.row.certificate_omitted
    return "raising" in [step.kind for step in result.design.rewrites]


@pytest.mark.parametrize("target", ["plasticine", "plasticine-sara"])
def test_loops_cost_what_the_product_does(compiled, target):
    loops = compiled(RELU, target, a=floats(128, 96), b=floats(96, 160), c=floats(128, 160))
    product = meshloom.compile("gemm:128x160x96", target, relu=True)
    assert is_raised(loops) and loops.row.modeled_cycles == pytest.approx(product.row.modeled_cycles, rel=0.02)
    assert loops.simulate().matches_reference


@pytest.mark.parametrize("order", list(permutations("ijk")))
def test_any_order_of_the_loops_is_raised(compiled, order):
    sizes = {"i": 20, "j": 17, "k": "n"}
    nest = "".join(f"{' ' * depth}for {name} in range({sizes[name]}):\n" for depth, name in enumerate(order, 1))
    b, a, out = integers(9, 20, 33), integers(9, 33, 17), integers(9, 20, 17)
    result = compiled(f"def f(B, A, out, n):\n{nest}    out[i, j] += B[i, k] * A[k, j]\n", B=b, A=a, out=out, n=30)
    assert is_raised(result) and np.array_equal(result.simulate().outputs["out"], out + b[:, :30] @ a[:30])
    with pytest.raises(BadInput, match="n"):
        result.simulate(n=31)


def test_other_work_may_come_before_and_after(compiled):
    result = compiled(AROUND, a=floats(96, 96), b=floats(96, 96), c=floats(96, 96), alpha=1.5)
    assert is_raised(result) and len(result.design.order) == 3
    assert result.design.declined[0].startswith("raising line 4")
    run = result.simulate(alpha=-2.0)
    assert run.matches_reference and run.result == pytest.approx(np.trace(run.outputs["c"]), rel=1e-4)
    assert run.cycles == pytest.approx(result.row.modeled_cycles, rel=0.05)
    assert result.row.lower_bound_cycles < run.cycles
    saved = loads(dumps(result.design))
    assert certify(saved).rechecked
    for fault in ({"order": saved.order[::-1]}, {"order": saved.order[:2]}, {"rewrites": saved.rewrites[1:]}):
        assert certify(replace(saved, **fault)).verdict == "refuted"


def test_ordered_floats_start_from_the_former_result(compiled):
    text = "def f(a, b, c):\n for i in range(9):\n  for j in range(9):\n   for k in range(70):\n"
    text += "    c[i, j] += a[i, k] * b[k, j]\n"
    a, b, c = floats(9, 70), floats(70, 9) / 3, floats(9, 9)
    ordered = compiled(text, options={"ordered_floats": True}, a=a, b=b, c=c)
    assert np.array_equal(ordered.simulate().outputs["c"], sum((a[:, k, None] * b[k] for k in range(70)), c))
    free = compiled(text, a=a, b=b, c=c)
    assert is_raised(free) and not certify(replace(free.design, options=ordered.design.options)).rechecked


def test_tensix_runs_a_matmul_loop_and_refuses_a_recurrence_with_its_line(compiled):
    result = compiled(
        RELU.replace("max(s, 0.0)", "s"), "wormhole", a=floats(64, 56), b=floats(56, 33), c=floats(64, 33)
    )
    assert is_raised(result) and result.simulate().matches_reference
    with pytest.raises(Refused, match=r"kernel\.py:4"):
        compiled(AROUND, "wormhole", a=floats(96, 96), b=floats(96, 96), c=floats(96, 96), alpha=1.5)


def test_a_sum_into_a_new_array_of_zeros_is_proved(compiled):
    nest = " for i in range(12):\n  for k in range(12):\n   for j in range(12):\n    c[i, j] += a[i, k] * b[k, j]\n"
    text = f"import numpy as np\ndef f(a, b):\n c = np.zeros((12, 12), a.dtype)\n{nest} return c\n"
    assert is_raised(compiled(text, a=floats(12, 12), b=floats(12, 12)))
