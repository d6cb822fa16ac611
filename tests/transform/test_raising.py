"""A raised graph computes what its loops do, and the checker proves no other."""

import random
from textwrap import indent

import numpy as np
import pytest
from msgspec.structs import replace
from support.faults import put, walk
from support.programs import python

from meshloom.errors import MALFORMED, MeshloomError
from meshloom.interp.evaluate import evaluate
from meshloom.interp.graph import GraphRun
from meshloom.ir.graph import Call
from meshloom.ir.workload import Options
from meshloom.transform.raising import raise_function
from meshloom.verify.findings import Findings, Refuted, Undecided
from meshloom.verify.rewrites import raising, unrolling

_rng = np.random.default_rng(0)
ARGS = {name: _rng.uniform(-1, 1, (6, 6)).astype(np.float32) for name in "abc"} | {"n": 5, "alpha": 1.5}
ARGS["ids"] = _rng.integers(-6, 6, 6, dtype=np.int32)

ADDS = """
for i in range(n):
    for k in range(n):
        for j in range(n):
            c[i, j] += a[i, k] * b[k, j]
"""
OVERWRITES = """
for i in range(6):
    for j in range(6):
        s = 0.0
        for k in range(6):
            s += a[i, k] * b[k, j]
        c[i, j] = s
"""
SCALES = """
for i in range(6):
    for j in range(6):
        c[i, j] *= 0.5
    for k in range(6):
        for j in range(6):
            c[i, j] += alpha * a[i, k] * b[k, j]
"""
SOFTMAX = """
for i in range(6):
    m = -math.inf
    for j in range(6):
        if a[i, j] > m:
            m = a[i, j]
    s = 0.0
    for j in range(6):
        a[i, j] = math.exp(a[i, j] - m)
        s += a[i, j]
    for j in range(6):
        c[i, j] = a[i, j] / s
"""
PADDED = """
for i in range(6):
    for j in range(6):
        s = 0.0
        for k in range(3):
            for q in range(6):
                s += (a[i + k - 1, q] if 0 <= i + k - 1 < 6 else 0.0) * b[q, j]
        c[i, j] = s
"""
RECURRENCE = """
for i in range(1, 6):
    a[i, 0] += a[i - 1, 0]
"""
SWAP = """
for i in range(6):
    t = a[i, 0]
    a[i, 0] = b[0, i]
    b[0, i] = t
"""
GATHER = """
for i in range(6):
    for j in range(6):
        c[i, j] = a[ids[i], j] + i
"""
TOTAL = """
s = 1.0
for i in range(6):
    for j in range(6):
        if a[i, j] > 0:
            s += a[i, j]
return s * alpha
"""
# Each has the contractions, the other operations and the calls of its graph.
KERNELS = {
    ADDS: (1, 1, 0),
    ADDS.replace("a[i, k] * b[k, j]", "b[j, k] * a[k, i]"): (1, 1, 0),
    ADDS.replace("for k in range(n)", "for k in range(5, 0, -2)").replace("+=", "-="): (1, 1, 0),
    ADDS.replace("a[i, k] *", "math.exp(a[i, k]) * b[i, 0] *"): (1, 2, 0),
    OVERWRITES: (1, 0, 0),
    OVERWRITES.replace("c[i, j] = s", "if s > 0:\n            c[i, j] = s"): (1, 1, 0),
    SCALES: (1, 1, 0),
    SCALES.replace("*= 0.5", "= 0.0").replace("alpha * ", ""): (1, 0, 0),
    SCALES.replace("alpha", "1e-30"): (1, 2, 0),
    RECURRENCE + OVERWRITES + RECURRENCE: (1, 0, 2),
    SOFTMAX: (0, 4, 0),
    PADDED: (1, 1, 0),
    SWAP: (0, 3, 0),
    GATHER: (0, 1, 0),
    TOTAL: (0, 2, 0),
}


def function(body):
    return python(f"import math\ndef f(a, b, c, n, alpha, ids):{indent(body, '    ')}", **ARGS)


def proves(source, step, ordered=False):
    try:
        raising.check(source, step, Options(ordered_floats=ordered), Findings())
    except (Refuted, Undecided, *MALFORMED):
        return False
    return True


def agrees(source, graph):
    expected = evaluate(source, ARGS)
    found = GraphRun().graph(graph, ARGS)
    wanted = {array.name: expected.arrays[array.name] for array in source.arrays if array.writes_through}
    wanted |= {result.name: expected.scalars[result.name] for result in source.results if result.name in found}
    return all(np.allclose(found[name], value, rtol=1e-4, atol=1e-5, equal_nan=True) for name, value in wanted.items())


@pytest.mark.parametrize("body", KERNELS)
def test_a_kernel_is_raised_and_proved(body):
    source, (step,), _ = raise_function(function(body), ordered=False)
    kinds = [2 if isinstance(node, Call) else 0 if node.is_contraction else 1 for node in step.result.nodes]
    assert tuple(map(kinds.count, range(3))) == KERNELS[body]
    raising.check(source, step, Options(), Findings())
    assert agrees(source, step.result)


def test_a_recurrence_is_declined_with_its_line():
    ((span, reason),) = raise_function(function(RECURRENCE), ordered=False).declined
    assert span.line == 4 and "recurrence" in reason


def raises_provably(body, ordered):
    source, (step,), _ = raise_function(function(body), ordered)
    return proves(source, step, ordered=True)


def test_a_time_loop_is_unrolled_so_that_its_nests_can_be_raised():
    body = f"\nfor t in range(n - 2):{indent(OVERWRITES + SWAP.replace('t ', 'v ').replace('= t', '= v'), '    ')}"
    assert raise_function(function(body), False, loops=11).declined
    source, (unrolled, raised), declined = raise_function(function(body), False, loops=12)
    assert not declined and raised.result.macs == 3 * 216 and agrees(source, raised.result)
    assert proves(unrolled.result, raised)
    unrolling.check(source, unrolled, Options(), Findings())
    for wrong in (unrolled.result.body[:-1], unrolled.result.body[::-1], unrolled.result.body * 2):
        with pytest.raises(Refuted):
            unrolling.check(source, put(unrolled, ("result", "body"), wrong), Options(), Findings())


def test_ordered_floats_are_kept_in_order():
    assert raise_function(function(OVERWRITES), ordered=True).graph.macs == 216
    assert raise_function(function(ADDS), ordered=True).graph.macs == 0
    assert raises_provably(OVERWRITES, ordered=True)
    for body in (ADDS, SCALES.replace("*= 0.5", "= 0.0")):
        assert not raises_provably(body, ordered=False)


@pytest.mark.parametrize(
    ("body", "old", "new"),
    [
        (ADDS, "b[k, j]", "b[j, k]"),
        (ADDS, "b[k, j]", "c[k, j]"),
        (ADDS, "for k in range(n)", "for k in range(n - 1)"),
        (ADDS, "+=", "-="),
        (ADDS, "for j in range(n)", "for j in range(i)"),
        (OVERWRITES, "s = 0.0", "s = 1.0"),
        (OVERWRITES, "    for j in range(6):\n        s = 0.0", "    s = 0.0\n    for j in range(6):"),
        (SCALES, "c[i, j] *=", "c[j, i] *="),
        (SOFTMAX, "a[i, j] > m", "a[i, j] < m"),
        (SWAP, "b[0, i] = t", "b[0, i] = a[i, 0]"),
    ],
)
def test_another_source_is_not_proved(body, old, new):
    source, (step,), _ = raise_function(function(body), ordered=False)
    assert not proves(replace(function(body.replace(old, new)), sizes=source.sizes), step)


@pytest.mark.parametrize("body", KERNELS)
def test_a_changed_graph_is_proved_only_if_it_gives_the_same_values(body):
    source, (step,), _ = raise_function(function(body), ordered=False)
    others = {"fadd": "fmul", "fmul": "fadd", "a": "b", "b": "a", "c": "a", "reduce": "parallel", "inout": "input"}
    refused = 0
    fields = (
        ((*path, name), getattr(node, name)) for path, node in walk(step.result) for name in node.__struct_fields__
    )
    for path, value in fields:
        if "span" in path or not (type(value) in (int, float) or (isinstance(value, str) and value in others)):
            continue
        graph = put(step.result, path, others[value] if isinstance(value, str) else value + 1)
        if proves(source, replace(step, result=graph)):
            assert agrees(source, graph), path
        else:
            refused += 1
    assert refused > 10


def random_body(seed):
    rng = random.Random(seed)

    def element(loops):
        choices = [*loops, *loops, *(f"{loop} + 1" for loop in loops), "0"]
        return f"{rng.choice('abc')}[{rng.choice(choices)}, {rng.choice(choices)}]"

    def value(loops, depth=0):
        if depth > 1 or rng.random() < 0.4:
            return rng.choice([element(loops)] * 4 + ["s", "t", "alpha"])
        form = rng.choice(["({} * {})"] * 3 + ["({} + {})", "({} - {})", "max({}, {})"])
        return form.format(value(loops, depth + 1), value(loops, depth + 1))

    def block(loops):
        for _ in range(rng.choice([1, 1, 2])):
            if len(loops) < 3 and rng.random() < 0.9 - 0.25 * len(loops):
                yield from [f"{rng.choice('st')} = 0.0"] * (rng.random() < 0.5)
                yield f"for {'ijk'[len(loops)]} in range({rng.choice([1, 4, 5])}):"
                yield from (f"    {line}" for line in block([*loops, "ijk"[len(loops)]]))
                yield from [f"{element(loops)} = {rng.choice('st')}"] * (rng.random() < 0.4)
            else:
                target = rng.choice(["s", "t", element(loops), f"c[{', '.join([*loops, '0', '0'][:2])}]"])
                guard = f"if {element(loops)} > 0: " * (rng.random() < 0.2)
                yield f"{guard}{target} {rng.choice(['=', '+=', '+=', '-=', '*='])} {value(loops)}"

    return "\n" + "\n".join(["s = 0.5", "t = 0.0", *block([])]) + "\n"


def check_random(seed):
    """Whether anything was raised."""
    ordered = seed % 4 == 0
    try:
        source, (step,), _ = raise_function(function(random_body(seed)), ordered)
        evaluate(source, ARGS)
    except MeshloomError:
        return False
    raising.check(source, step, Options(ordered_floats=ordered), Findings())
    assert agrees(source, step.result), random_body(seed)
    return not all(isinstance(node, Call) for node in step.result.nodes)


def test_random_nests_keep_their_values():
    assert sum(map(check_random, range(300))) > 50
