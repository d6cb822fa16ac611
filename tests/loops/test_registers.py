import numpy as np
import pytest
from support.kernels import trial
from support.programs import python

from meshloom.errors import BadInput
from meshloom.frontend.core.scalar_replacement import keep_in_registers


def mapped(body, n=40):
    args = {"x": np.arange(40, dtype=np.int32) % 7, "y": np.arange(40, dtype=np.int32), "n": n}
    return trial(keep_in_registers(python(f"def f(x, y, n):\n{body}\n", **args)), args)


@pytest.mark.parametrize(
    ("body", "in_register"),
    [
        (" for i in range(1, n):\n  y[i] = y[i - 1] + x[i]", True),
        (" for i in range(n - 3, -1, -2):\n  y[i] = max(y[i + 2], x[i]) + 0 * y[i]", False),
        (" for i in range(9):\n  for k in range(x[i]):\n   y[i] += x[k]", True),
        (" for i in range(9):\n  for a in range(3):\n   for b in range(3):\n    y[i] += x[i + a + b]", True),
        (" for i in range(2, n):\n  y[i] = y[i - 2] + x[i]", False),
        (" for i in range(1, n):\n  if x[i]:\n   y[i] = y[i - 1] + 1", False),
        (" for i in range(1, n):\n  y[i] = y[i - 1] + 1\n  y[x[i]] = 0", False),
        (" for k in range(n):\n  y[3] += y[k]", False),
        (" for k in range(4, n):\n  y[3] += y[k]", True),
        (" for k in range(3, n):\n  y[3] += y[k]", False),
        (" for k in range(n - 1, 3, -1):\n  y[3] += y[k]", True),
        (" for k in range(n - 1, 2, -1):\n  y[3] += y[k]", False),
        (" for k in range(20):\n  y[3] += y[23 - k]", True),
        (" for k in range(21):\n  y[3] += y[23 - k]", False),
        (" for i in range(9):\n  for k in range(n):\n   if x[k] > i:\n    y[i] += 1", True),
    ],
)
def test_an_element_that_a_turn_passes_on_needs_no_memory(body, in_register):
    found = mapped(body)
    assert found.is_right()
    assert (max(stage.recurrence_ii for stage in found.model.stages) <= 1) == in_register


def test_a_guarded_element_that_may_not_exist_is_left_alone():
    assert mapped(" for i in range(45):\n  for k in range(n):\n   if x[k] > i:\n    y[i] += 1").is_right()


def test_a_triangular_solve_sums_each_row_on_lanes():
    found = mapped(" for i in range(12):\n  for k in range(i):\n   y[i] -= x[k] * y[k]")
    assert found.is_right()
    assert found.schedule.lanes > 1


@pytest.mark.parametrize(("move", "spreads"), [("at = i", True), ("at = i - 1", False), ("at = i; x[i] -= 1", False)])
def test_an_argmax_that_reloads_its_best_gets_lanes(move, spreads):
    found = mapped(f" at = 0\n for i in range(1, n):\n  if x[i] > x[at]:\n   {move}\n return at")
    assert found.is_right()
    assert (found.schedule.lanes > 1) == spreads


def test_an_element_is_touched_only_if_the_loop_turns():
    body = " for k in range(x[n]):\n  y[77] += k"
    assert mapped(body, n=0).is_right()
    with pytest.raises(BadInput, match=r"kernel.py:3"):
        mapped(body, n=1)
