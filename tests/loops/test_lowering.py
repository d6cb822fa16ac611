import numpy as np
import pytest
from support.programs import python

from meshloom.analysis.width import integer_width
from meshloom.mapping.lowering.dependence import accesses, distance, hindrance
from meshloom.mapping.lowering.linear import Forms
from meshloom.mapping.lowering.lower import lower
from meshloom.mapping.lowering.nest import NestValue, loops, walk
from meshloom.mapping.lowering.order import Ordered
from meshloom.mapping.lowering.reductions import Spread

INTEGERS = np.zeros(64, np.int32)


def scalar_loop(body, start="0"):
    return python(f"def f(n, x):\n    s = {start}\n    for i in range(n):\n        {body}\n    return s\n", n=9, x=3)


def cells(function):
    """The operations before the loop, and those in it."""
    nest = lower(function, {})
    order = Ordered(nest.body, nest.outputs.values(), Forms({}), fuse=True)
    scopes = order.steps[None], order.steps[nest.body[0]]
    return [[order.operation(item)[0] for item in items if isinstance(item, NestValue)] for items in scopes]


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("s = s * 2 * 3 * 5 + i", [[], ["mac"]]),
        ("s = (s ^ i) * (i ^ s)", [[], ["xor", "mul"]]),
        ("s = (s + 0) * 1 ^ (x * x)", [["mul"], ["xor"]]),
        ("unused = s // i; s = s ^ i", [[], ["xor"]]),
    ],
)
def test_folding_sharing_and_hoisting(body, expected):
    assert cells(scalar_loop(body)) == expected


@pytest.mark.parametrize(
    ("body", "spreads"),
    [
        ("s = i + s - x", True),
        ("s = s + i if i > x else s - 1", True),
        ("s = i * x if i * x > s else s", True),
        ("s = x - s", False),
        ("s = s + s", False),
        ("s = s + i if s > 3 else s", False),
        ("s = (s + i) * 2", False),
        ("s = s + i if i > x else s * 2", False),
        ("s = s + i if i > x else 0", False),
    ],
)
def test_only_reductions_spread(body, spreads):
    (loop,) = lower(scalar_loop(body), {}, Spread()).body
    assert (hindrance(loop, Forms({})) is None) == spreads


def test_ordered_floats_keep_a_sum_serial():
    function = scalar_loop("s = s + i * 0.1", "0.0")
    free, ordered = (lower(function, {}, Spread(ordered_floats=flag)).body[0] for flag in (False, True))
    assert hindrance(free, Forms({})) is None
    assert str(hindrance(ordered, Forms({}))) == "the recurrence of s on line 4"


@pytest.mark.parametrize(
    ("store", "load", "expected"),
    [
        ("i", "i", None),
        ("i + 3", "i", 3),
        ("i", "i + 1", 1),
        ("2 * i", "2 * i + 1", None),
        ("i", "i + 30", None),
        ("i", "19 - i", 1),
        ("3", "i", 1),
        ("2 * i", "2 * (i // 2) + 41", None),
        ("3 * i", "2 * i + 38", 10),
        ("i", "b[i] % 20", 1),
    ],
)
def test_dependence_distance(store, load, expected):
    function = python(
        f"def f(a, b):\n    for i in range(20):\n        a[{store}] = a[{load}] + 1\n", a=INTEGERS, b=INTEGERS + 1
    )
    nest, forms = lower(function, {}), Forms({})
    read, write = accesses(walk(nest.body), forms)
    loop = loops(nest.body)[0]
    assert (distance(read, write, loop, forms) or distance(write, read, loop, forms)) == expected


@pytest.mark.parametrize(
    ("body", "n", "width"),
    [
        ("s = s + i", 1000, 32),
        ("s = s + i", 70_000, 64),
        ("s = (s * 31 + i) % 1009", 10**6, 32),
        ("s = 3 * s + i", 30, 64),
    ],
)
def test_width_follows_the_ranges(body, n, width):
    text = f"def f(n):\n    s = 1\n    for i in range(n):\n        {body}\n    return s\n"
    assert integer_width(python(text, n=n)) == width
