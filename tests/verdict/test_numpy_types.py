"""A kernel means what NumPy makes of it, and a run that matches agrees with real NumPy."""

import math

import numpy as np
import pytest
from support.typed_kernels import agrees, random_kernel

import meshloom
from meshloom.errors import BadInput, MeshloomError
from meshloom.frontend.functions import read_function
from meshloom.frontend.reference import run_function
from meshloom.interp.arithmetic import Arithmetic
from meshloom.interp.vm import Mode, VirtualMachine
from meshloom.ir.function import Source


def read(text, args):
    return read_function(Source("python", "k.py", text), None, args)


def simulated(text, target="plasticine", **args):
    text = f"import math\nimport numpy as np\n{text}"
    return meshloom.compile(read(text, args), target, args=args).simulate()


def reference_agrees(text, args, wanted):
    """False if it stops with an error, which must have a line."""
    try:
        function = read(text, args)
        outcome = run_function(function, args)
    except BadInput as error:
        assert error.details.get("line"), text
        return False
    meant = function.as_numpy or function
    ran = VirtualMachine(meant, Arithmetic()).run(args, Mode.EXACT)
    for each in (outcome, ran.renamed(meant, function)) if ran else (outcome,):
        found = each.arrays.get("o", args["o"]), each.returned(function)[0]
        assert all(map(agrees, found, wanted)), (text, args, found, wanted)
    return True


def run_agrees(text, args, wanted, target="plasticine"):
    """False unless the run matches."""
    try:
        run = meshloom.compile(read(text, args), target, args=args).simulate()
    except MeshloomError:
        return False
    found = run.outputs.get("o", args["o"]), run.result
    assert not run.matches_reference or all(map(agrees, found, wanted)), (text, args, found, wanted)
    return run.matches_reference


def test_the_reference_gives_numpys_answer_or_an_error_with_the_line():
    random = np.random.default_rng(0)
    assert sum(reference_agrees(*random_kernel(random)) for _ in range(300)) > 255


def test_every_run_that_matches_agrees_with_numpy():
    random = np.random.default_rng(1)
    assert sum(run_agrees(*random_kernel(random)) for _ in range(40)) > 28


@pytest.mark.parametrize(
    ("expression", "x", "wanted"),
    [
        ("~x[0]", np.uint8([200]), 55),
        ("x[0] + x[1]", np.uint8([200, 100]), 44),
        ("x[0] * 2654435761", np.uint32([4000000000]), 4000000000 * 2654435761 % 2**32),
        ("x.sum()", np.uint8([200, 100]), 300),
        ("np.int8(x[0])", np.int32([200]), -56),
        ("x[0] + x[1]", np.array([True, True]), True),
        ("~x[0]", np.array([True]), False),
        ("x[0] // x[1]", np.array([1.0, 0.1]), 9.0),
        ("x[0] % x[1]", np.array([-1e9, 7.0]), 1.0),
        ("x[0] + x[1]", np.float16([2048, 1]), 2048.0),
        ("np.minimum(x[0], x[1])", np.array([1.0, math.nan]), math.nan),
        ("min(x[0], x[1])", np.array([1.0, math.nan]), 1.0),
        ("x.min()", np.array([1.0, math.nan, 0.0]), math.nan),
        ("np.sign(x[0])", np.array([math.nan]), math.nan),
        ("math.erfc(x[0])", np.array([6.0]), math.erfc(6)),
        ("np.expm1(x[0])", np.array([1e-20]), 1e-20),
        ("np.log1p(x[0])", np.array([1e-20]), 1e-20),
        ("np.hypot(x[0], x[0])", np.float32([3e30]), 3e30 * 2**0.5),
        ("1 / (1 + np.exp(-x[0]))", np.array([-1000.0]), 0.0),
        ("np.where(x[0] > 0, np.log(x[0]), 0)", np.array([0.0]), 0.0),
    ],
)
def test_an_expression_has_numpys_value(expression, x, wanted):
    run = simulated(f"def f(x):\n    return {expression}\n", x=x)
    assert run.matches_reference and type(run.result) is type(wanted)
    assert run.result == (pytest.approx(wanted, rel=1e-6, abs=0, nan_ok=True) if type(wanted) is float else wanted)


@pytest.mark.parametrize(
    ("expression", "x", "words"),
    [
        ("x[0] * x[0]", np.int8([100]), "overflows int8"),
        ("x[0] - x[1]", np.uint64([1, 2]), "overflows uint64"),
        ("(x[0] + x[1]) // 2", np.int32([2**31 - 1, 5]), "overflows int32"),
        ("max(0.5, x[0]) - 9", np.uint8([3]), "on others overflows uint8"),
        ("math.log(x[0])", np.zeros(1), "math.log has no value"),
        ("1.0 / float(x[0])", np.zeros(1), "division by zero"),
    ],
)
def test_what_a_design_cannot_do_as_numpy_does_is_an_error(expression, x, words):
    with pytest.raises(BadInput, match=f"k.py:4:.*{words}"):
        simulated(f"def f(x):\n    return {expression}\n", x=x)


@pytest.mark.parametrize("target", ["plasticine", "cgra-4x4"])
def test_an_integer_extreme_that_starts_at_infinity_is_exact(target):
    text = (
        "def f(x, t):\n    m = float('inf')\n    for v in x:\n        if t < v < m:\n            m = v\n    return m\n"
    )
    x = np.array([1700000063, 1700000001, 3])
    assert simulated(text, target, x=x, t=5).result == 1700000001
    assert simulated(text, target, x=x, t=1800000000).result == math.inf


def test_arithmetic_on_such_an_extreme_is_exact():
    text = "def f(x):\n    lo, hi = math.inf, -math.inf\n    for v in x:\n        lo, hi = min(lo, v), max(hi, v)\n"
    run = simulated(text + "    return hi - lo, (hi + lo) // 2, int(hi), -lo\n", x=np.array([1700000063, 1700000001]))
    assert run.matches_reference and run.result == [62, 1700000032, 1700000063, -1700000001]
