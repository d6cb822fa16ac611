"""The mappers get plain loops and linear indexes, and the evaluator reports what they size a design by."""

import numpy as np
import pytest
from support import programs

from meshloom.errors import BadInput
from meshloom.frontend.core.induction_variables import indexes
from meshloom.frontend.reference import run_function
from meshloom.interp.evaluate import evaluate
from meshloom.ir import walk
from meshloom.ir.affine import linear
from meshloom.ir.function import Assign, For, Returned, Store, While
from meshloom.ir.limits import OutOfSteps

X = np.arange(12)
FLAT_PRODUCT = """## To f (a: Seq of Int) and (b: Seq of Int) and (n: Int) -> Seq of Int:
    Let c be a new Seq of Int.
    Let i be 0.
    While i is less than n:
        Let j be 0.
        While j is less than n:
            Let s be 0.
            Let k be 0.
            While k is less than n:
                Set s to s + item (i * n + k + 1) of a * item (k * n + j + 1) of b.
                Let next be k + 1.
                Set k to next.
            Push s to c.
            Set j to j + 1.
        Set i to i + 1.
    Return c.
"""


def assert_regular(function):
    loops = walk.loops(function.body)
    assert all(isinstance(loop, For) for loop in loops)
    allowed = {*(loop.var for loop in loops), *(scalar.name for scalar in function.scalars)}
    for index in indexes(function.body):
        assert allowed.issuperset(linear(index).unknowns)


@pytest.mark.parametrize("name", sorted(set(programs.EXAMPLES) - {"histogram", "kmeans", "spmv"}))
def test_examples_have_linear_indexes(name):
    assert_regular(programs.example(name)[0])


def test_counted_whiles_and_pushes_become_a_plain_nest():
    function = programs.logos(FLAT_PRODUCT, a=X[:9], b=X[:9], n=3)
    assert_regular(function)
    assert [type(statement) for statement in walk.statements(function.body)] == [For, For, Assign, For, Assign, Store]
    assert (function.sizes, function.results, function.arrays[-1].shape) == (("n",), (Returned("c"),), (9,))


@pytest.mark.parametrize(
    "loop",
    [
        "for i in range(n):\n  for k in range(i + 1):\n   s += x[i - k]",
        "for i in range(n):\n  s += x[n - 1 - i]",
        "for i in range(n):\n  for k in range(3):\n   if i >= k:\n    s += x[i - k]",
        "for i in range(n):\n  s += x[i - 1] if i > 0 else 0",
    ],
)
def test_signs_that_follow_from_the_loops_pin_nothing(loop):
    function = programs.python(f"def f(x, n):\n s = 0\n {loop}\n return s", x=X, n=5)
    assert_regular(function)
    assert function.sizes == ()


def test_an_assumption_about_the_arguments_is_checked():
    function, args = programs.example("histogram")
    with pytest.raises(BadInput, match="'bins' fixed a size"):
        evaluate(function, args | {"bins": 65})
    with pytest.raises(BadInput, match="'values' had no negative index"):
        evaluate(function, args | {"values": args["values"] - 1})


@pytest.mark.parametrize(
    "loop",
    [
        "while i != n:\n  s += x[i]; i += 1",
        "while j:\n  j -= 1; s = 2 * s + x[j]",
        "while True:\n  if i >= n: break\n  s += x[i]; i += 2",
        "while i <= j:\n  s = 2 * s + i * j; i += 2; j -= 1",
        "while 2 * i + 1 < n:\n  s += x[2 * i]; i += 1",
        "while i < n and i < len(x):\n  s += x[i]; i += 1",
        "while i < len(x) and i < 99:\n  s += x[i]; i += 1",
        "while i < n:\n  if x[i] % 3:\n   i += 1; s += i\n   continue\n  s = 2 * s + i; i += 1",
    ],
)
@pytest.mark.parametrize("n", [0, 1, 10, 11])
def test_whiles_that_count_in_other_ways(loop, n):
    text = f"def f(x, n):\n s = i = 0; j = n\n {loop}\n return s, i, j"
    function, args = programs.python(text, x=X, n=n), {"x": X, "n": n}
    assert all(isinstance(each, For) for each in walk.loops(function.body))
    assert run_function(function, args).returned(function) == tuple(programs.cpython(function.source, "f", args)[0])


def test_a_counter_that_starts_past_its_only_stop_is_an_error():
    with pytest.raises(BadInput, match="never ends"):
        evaluate(programs.python("def f(n):\n i = 0\n while i != n:\n  i += 1\n return i", n=-1), {})


def test_an_early_exit_is_a_while():
    function = programs.python("def f(x):\n for v in x:\n  if v > 3:\n   return v\n return 0", x=X)
    assert [type(loop) for loop in walk.loops(function.body)] == [While]


def test_observed_widths_and_trips():
    text = "def f(n):\n s = 0\n for i in range(n):\n  for j in range(i):\n   s += (j << 40) % 3\n return s"
    observed = evaluate(programs.python(text, n=4), {}, observe=True).observed
    assert (observed.bits, observed.widest.line) == (43, 5)
    assert list(observed.trip_counts) == [[4], [0, 1, 2, 3]]


def test_a_small_budget_runs_out_in_both_languages():
    for function, args in (programs.seven_loop("sum")[:2], programs.example("dot", 1000)):
        assert run_function(function, args, steps=1001).steps >= 1000
        with pytest.raises(OutOfSteps):
            run_function(function, args, steps=999)
