"""Sums in arrays and running totals are cut into blocks for the instances, and no wrong cut is proved."""

import numpy as np
import pytest
from msgspec.structs import replace
from support.kernels import assert_sound, floats, integers, kernel, trial
from support.programs import example, python

from meshloom.ir import walk
from meshloom.ir.function import Apply, Assign, Const, For, Load, Store
from meshloom.ir.workload import Options
from meshloom.transform.loops import blocks, scans
from meshloom.verify.findings import Findings, Refuted
from meshloom.verify.rewrites import privatise, scan

COUNTS = "def f(x, counts):\n for i in range(len(x)):\n  counts[x[i]] += 1"
TOTALS = "def f(x, y):\n s = 0.0\n for i in range(len(x)):\n  y[i] = s\n  s += x[i] * x[i]\n return s"


@pytest.mark.parametrize(("name", "kind"), [("histogram", "privatise"), ("gda", "privatise"), ("prefix_sum", "scan")])
def test_an_example_runs_in_blocks(name, kind):
    found = trial(*example(name, 20_003))
    assert_sound(found)
    assert kind in [step.kind for step in found.design.rewrites]
    assert found.run.cycles < trial(*example(name, 20_003), as_written=True).run.cycles / 2


def test_a_block_of_a_scan_may_wrap_where_the_totals_do_not():
    x = np.zeros(32_000, np.int64)
    x[[0, 600, 601, 2000]] = -(2**62), 2**62, 2**62, -(2**62)
    found = kernel("def f(x, y):\n s = 0\n for i in range(len(x)):\n  s += x[i]\n  y[i] = s", {"x": x, "y": x * 0})
    assert "scan" in [step.kind for step in found.design.rewrites]
    assert found.is_right()


def test_ordered_floats_keep_a_running_total_whole():
    assert not kernel(TOTALS, {"x": floats(20_000), "y": floats(20_000)}, ordered_floats=True).design.rewrites


def in_blocks(text, **args):
    function = python(text, **args)
    return blocks.blocked(function, len(function.body) - 1, blocks.Blocking(4)).result


def edited(step, change):
    def block(body):
        return tuple(change(walk.with_blocks(each, block)) for each in body)

    result = replace(step.result, body=block(step.result.body))
    assert result != step.result
    return replace(step, result=result)


def is_copy(statement):
    return isinstance(statement, Store) and statement.array == "counts_1" and isinstance(statement.value, Apply)


WRONG_SUMS = {
    "a copy starts from 1": lambda each: (
        replace(each, value=Const(1)) if isinstance(each, Store) and each.value == Const(0) else each
    ),
    "a copy is left out": lambda each: (
        replace(each, stop=Const(3)) if isinstance(each, For) and each.var == "index_3" else each
    ),
    "the former value is lost": lambda each: (
        replace(each, value=Const(0)) if isinstance(each, Assign) and isinstance(each.value, Load) else each
    ),
    "another term": lambda each: (
        replace(each, value=replace(each.value, args=(each.value.args[0], Const(2)))) if is_copy(each) else each
    ),
    "another element": lambda each: replace(each, index=(each.index[0], Const(0))) if is_copy(each) else each,
}


@pytest.mark.parametrize("fault", WRONG_SUMS)
def test_wrong_copies_of_a_sum_are_refuted(fault):
    function = in_blocks(COUNTS, x=integers(8, 64), counts=integers(8, 8))
    step = blocks.privatised(function, 0, [function.arrays[1]], False)
    privatise.check(function, step, Options(), Findings())
    with pytest.raises(Refuted):
        privatise.check(function, edited(step, WRONG_SUMS[fault]), Options(), Findings())


def test_an_array_that_is_also_read_is_not_privatised():
    function = in_blocks(COUNTS.replace("+= 1", "+= counts[0]"), x=integers(8, 64), counts=integers(8, 8))
    assert not blocks.summed_arrays(function, function.body[0], False)
    with pytest.raises(Refuted):
        privatise.check(function, blocks.privatised(function, 0, [function.arrays[1]], False), Options(), Findings())


WRONG_SCANS = {
    "blocks start from 1": lambda each: (
        replace(each, value=Const(1.0))
        if isinstance(each, Assign) and each.target.name == "s_1" and each.value == Const(0.0)
        else each
    ),
    "sums are subtracted": lambda each: (
        replace(each, value=replace(each.value, op="fsub"))
        if isinstance(each, Assign) and isinstance(each.value, Apply) and each.target.name == "s"
        else each
    ),
}


@pytest.mark.parametrize("fault", WRONG_SCANS)
def test_a_wrong_scan_is_refuted(fault):
    function = in_blocks(TOTALS, x=floats(64), y=floats(64))
    step = scans.scanned(function, 1, "s")
    scan.check(function, step, Options(), Findings())
    for wrong, options in ((edited(step, WRONG_SCANS[fault]), Options()), (step, Options(ordered_floats=True))):
        with pytest.raises(Refuted):
            scan.check(function, wrong, options, Findings())


def test_a_term_that_an_earlier_iteration_wrote_is_no_scan():
    source = TOTALS.replace("* x[i]", "* y[0]")
    function = in_blocks(source, x=floats(64), y=floats(64))
    assert not list(scans.recurrences(function.body[1].body[0].body, False))
    step = scans.scanned(in_blocks(source.replace("y[0]", "x[0]"), x=floats(64), y=floats(64)), 1, "s")
    with pytest.raises(Refuted, match="earlier iteration"):
        scan.check(function, step, Options(), Findings())
