"""A loop that will not end is stopped after little work, and one that is getting somewhere is left alone."""

import pytest

from meshloom.errors import BadInput
from meshloom.frontend.reference import run_source
from meshloom.interp import watchdog
from meshloom.ir.function import Source

NO_NEARER, TOO_LONG, STUCK = "no nearer its end", "past the limit of 200,000,000 steps", "never ends"

ENDLESS = [
    ("logos", "Let x be 1.\nWhile x > 0:\n x = x * 48271 % 2147483647.", NO_NEARER),
    ("logos", "Let x be 1.\nWhile x is not 0:\n Show x. x += 2.", NO_NEARER),
    ("logos", "Let xs be [].\nWhile length of xs >= 0:\n xs = xs + [1].", NO_NEARER),
    ("logos", "Let s be 0.\nWhile s >= 0:\n for i from 1 to 9000:\n  s += i.", NO_NEARER),
    ("logos", "## Main\nShow f(1).\n## To f (n: Int):\n If n is 0: Return 0.\n Return f(n + 1).", NO_NEARER),
    ("logos", "Repeat forever:\n for i from 1 to 10 ** 8:\n  Let v be i.", STUCK),
    ("logos", "for a from 1 to 10 ** 4:\n for b from 1 to 10 ** 4:\n  for c in [0] * 10 ** 4:\n   Show c.", TOO_LONG),
    ("logos", "Let i be 0.\nWhile i < 99:\n Let j be 0.\n While j < 10 ** 8:\n  j += 1.\n i += 1.", TOO_LONG),
    ("logos", "for a from 1 to 10 ** 6:\n for b from 1 to a:\n  Let v be b.", TOO_LONG),
    ("logos", "for a from 1 to 10 ** 12:\n If a < 0: Break.", TOO_LONG),
    ("python", "while n > 0: n = n * 48271 % 2147483647", NO_NEARER),
    ("python", "out = []\n while len(out) != n: out.append(1); out.append(1)", NO_NEARER),
    ("python", "while n:\n  for i in range(10 ** 8): s += i * i", STUCK),
    ("python", "for a in range(99):\n  for b in range(10 ** 8): s += a * b", TOO_LONG),
    ("python", "for a in range(10 ** 6):\n  for b in range(a): s += b", TOO_LONG),
]
FLAGGED = "Let k be 0. Let going be true.\nWhile going:\n k += 1.\n going = not (k // 30000).\nShow k."
HONEST = [
    ("logos", "Let i be 0.\nWhile i is not 50000:\n i += 1.\nShow i.", 50000),
    ("logos", "Let i be 1.\nRepeat forever:\n If i * i > 50000 ** 2: Break.\n i += 1.\nShow i.", 50001),
    ("logos", "Let s be 0.\nfor i from 1 to 300000:\n for j from 1 to 9000 / i:\n  s += 1.\nShow s.", 83358),
    ("logos", f"Let data be [0] * 9000.\n{FLAGGED}", 30000),
    ("logos", "## Main\nShow f(30000).\n## To f (n: Int):\n If n is 0: Return 7.\n Return f(n - 1).", 7),
    ("python", "x = 1.0\n while x > 1e-3: x *= 0.99995; s += 1", 138152),
    ("python", "for i in range(1, 10 ** 5):\n  for j in range(10 ** 5 // i): s += 1", 1166749),
]


@pytest.fixture(autouse=True)
def short_patience(monkeypatch):
    monkeypatch.setattr(watchdog, "IDLE_WORK", 200_000)


def last_line(language, text, patient=False):
    lines = []
    text = text if language == "logos" else f"def f(n=3):\n s = 0\n {text}\n return s"
    run_source(Source(language, "k", text), None, {}, lines.append, patient)
    return int(lines[-1])


@pytest.mark.parametrize(("language", "text", "words"), ENDLESS)
def test_an_endless_loop_is_stopped_at_its_line(language, text, words):
    with pytest.raises(BadInput, match=words) as error:
        last_line(language, text)
    assert error.value.details["line"]


@pytest.mark.parametrize(("language", "text", "result"), HONEST)
def test_a_loop_that_makes_progress_goes_past_the_allowance(language, text, result):
    assert last_line(language, text) == result


def test_a_patient_run_finishes_a_loop_whose_progress_cannot_be_seen():
    with pytest.raises(BadInput, match="--patient"):
        last_line("logos", FLAGGED)
    assert last_line("logos", FLAGGED, patient=True) == 30000
