"""Hashes, checksums and random number generators run as scans, and nothing that is not affine does."""

import random
from contextlib import suppress

import msgspec
import numpy as np
import pytest
from msgspec.structs import replace
from support.kernels import assert_sound, integers, kernel
from support.programs import python
from support.rewrites import check, planted

from meshloom.errors import MALFORMED, BadInput
from meshloom.interp.evaluate import evaluate
from meshloom.ir.function import For
from meshloom.transform.loops import blocks, scans
from meshloom.verify.findings import Refuted, Undecided

LOOP = "def f(x, y):\n s = 12345\n for i in range(len(x)):\n  d = int(x[i])\n  {}\n return s"
UPDATES = {
    "a hash by a prime": "s = (s * 31 + d) % 1000003",
    "a congruential generator": "s = (1103515245 * s + 12345) & 0x7FFFFFFF\n  y[i] = s >> 16",
    "an alternating sum": "s = d - s\n  y[i] = s",
    "a checksum": "s ^= d\n  for _ in range(3):\n   s = (s >> 1) ^ 0xA001 if s & 1 else s >> 1",
}
STEPS = (
    *("s = (s * {n} + d) % {m}", "s = (s * {n} - d) & {mask}", "s = (d - (s << 2)) % {m}", "s = s + d * {n}"),
    *("s = d - s", "s += {n} if d > 9 else d", "if d > 9:\n   s += d", "s = (s + d) & {mask}", "s = s * d % {m}"),
    *("s ^= d", "s ^= (s << 3) & {mask}", "s ^= s >> 2", "s = (s >> 1) ^ ({m} & -(s & 1))", "s &= {m}", "s &= d"),
    *("s = (s >> 1) ^ {m} if s & 4 else s >> 1", "s = s ^ d if s & 1 else s", "s = s ^ {n} if s & 3 else s", "s |= 4"),
    *("s ^= {n} * ((s ^ d) >> 2 & 1)", "s = 0 if s == {n} else s ^ d", "y[i] = s & 255", "d = d * d", "d = s & 7"),
    "if d > 9:\n   s ^= {m}",
)


def arguments(length):
    return {"x": integers(256, length) - 20, "y": np.zeros(length, np.int32)}


def scan_of(update, args):
    """The function in blocks, and the step that scans it, if there is one."""
    function = python(LOOP.format(update), **args)
    place = next((at for at, each in enumerate(function.body) if isinstance(each, For)), None)
    if place is None or "s" not in [each.scalar.name for each in scans.recurrences(function.body[place].body, False)]:
        return function, None
    function = blocks.blocked(function, place, blocks.Blocking(4)).result
    return function, scans.scanned(function, place, "s")


def agree(one, other, args):
    expected, found = (evaluate(each, args) for each in (one, other))
    return found.scalars == expected.scalars and all((found.arrays[x] == y).all() for x, y in expected.arrays.items())


@pytest.mark.parametrize("name", UPDATES)
def test_an_affine_recurrence_runs_as_a_scan(name):
    found = kernel(LOOP.format(UPDATES[name]), args := arguments(6007))
    assert_sound(found)
    assert "scan" in [step.kind for step in found.design.rewrites]
    assert found.run.cycles < kernel(LOOP.format(UPDATES[name]), args, as_written=True).run.cycles / 2


def test_every_scan_of_a_random_recurrence_is_right_and_proved(seeds=range(300)):
    args, scanned = arguments(37), 0
    for chooser in map(random.Random, seeds):
        numbers = {
            "n": chooser.randint(2, 40),
            "m": chooser.choice([64, 97, 0xEDB8]),
            "mask": chooser.choice([63, 4095]),
        }
        update = "\n  ".join(chooser.choices(STEPS, k=chooser.randint(1, 3))).format(**numbers)
        function, step = scan_of(update, args)
        if step:
            check(function, step)
            assert agree(function, step.result, args), update
            scanned += 1
    assert len(seeds) / 5 < scanned < len(seeds) * 3 / 4


@pytest.mark.parametrize("name", UPDATES)
def test_a_planted_fault_in_a_scan_is_refuted_or_harmless(name):
    args, chooser, refuted = arguments(37), random.Random(0), 0
    function, step = scan_of(UPDATES[name], args)
    for _ in range(60):
        with suppress(msgspec.ValidationError, BadInput):
            wrong = planted(replace(step, result=replace(step.result, as_numpy=None)), chooser)
            try:
                check(function, wrong)
            except (Refuted, Undecided, *MALFORMED):
                refuted += 1
                continue
            assert agree(function, wrong.result, args)
    assert refuted > 40
