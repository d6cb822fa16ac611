"""Each kind of bad program gets a message with its place. The messages are kept in golden files."""

import numpy as np
import pytest

from meshloom.errors import BadInput
from meshloom.frontend.functions import read_function
from meshloom.frontend.reference import run_function, run_source
from meshloom.ir.function import Source

X = np.arange(4, dtype=np.int8)

PYTHON_BODIES = [
    "return n +",
    "return nn",
    "return f(x, n - 1)",
    "return x[n]",
    "return x[-n]",
    "return x[n / 2]",
    "return x[1, 2]",
    "return [1, 2, 3][x]",
    "return [1] - [2]",
    "return max(v for v in x if v > 9)",
    "best = None\n while x[0] < n:\n  best = x[0]\n return best",
    "return 1 // (n - 7)",
    "return math.sqrt(-n)",
    "return math.sqr(n)",
    "return np.linalg.eig(x)",
    "return np.zeros(x[1])",
    "return np.zeros(10**12)",
    "return n ** 10**9",
    "x[0] = n * 100",
    "print(n)",
    "assert n < 0",
    "if n < 0:\n  v = 1\n return v",
    "if n < 0:\n  return 1",
    "i = 0\n while i < n:\n  x[0] = 1",
    "while n > 0:\n  n += 1",
    "while n:\n  n = n * n",
    "for i in range(10**12):\n  n += i\n return n",
    "for i in range(n, 9, n - 7):\n  pass",
    "try:\n  pass\n finally:\n  pass",
    "return COUNT",
    "return " + "-" * 1500 + "n",
    "".join(f"for i{d} in x:\n{' ' * (d + 2)}" for d in range(17)) + "n += 1",
]
LOGOS_MAINS = [
    "Show 1 +.",
    "Show (1.",
    'Show "open.',
    "Show 1 << 2.",
    "Show 9223372036854775808.",
    "Show item 0 of [1].",
    "Show [1][2].",
    "Show [1][1 - 1].",
    "Show 1.0 / 0.",
    "Show 1.5 % 2.",
    "Show true + 1.",
    "Show 2 ** 64 & 1.",
    "Show 2 ** -1.",
    "Show word32(1) + 1.",
    "Show min(1).",
    "Show popcount(1).",
    "Let total be 1. Set totl to 2.",
    "Let m be a new Map of Int to Int.",
    "Let r: Rational be 1.",
    "Let xs be []. Pop from xs.",
    "Let n: Int where n > 0 be 0.",
    "Assert that 1 is 2.",
    "Break.",
    "Shwo 1.",
    "Launch a task.",
    "While true: Break.",
    "If true:\n    Show 1.\n  Show 2.",
    "Let i be 0. Let s be 0.\nWhile i < 3:\n  s += 1.",
    "Repeat forever:\n  Let v be 1.",
    "Let v be 2.\nWhile v > 0:\n  v = v * v.",
    "Let xs be [].\nWhile length of xs < 2:\n  xs = [xs].",
    "Repeat for i from 1 to 10 ** 12:\n  Let v be 1.",
    "Let i be 0.\nWhile i < 10 ** 12:\n  i += 1.",
    "Let i be 1.\nWhile i > 0:\n  i += 1.",
    "Let v be [1].\nfor i from 1 to 20:\n  v = [v, v, v, v].\nAssert v == v. Show v.",
    "Show [0] * 10 ** 12.",
    "Show " + "(" * 200 + "1" + ")" * 200,
    "Show f(1).\n## To f (n: Int):\n  Return 1 + f(n).",
    "Show 1.\n## Mian",
    "Show 1.\n## A Point has:",
    "Show 1.\n## To f (n):\n  Return n.",
    "Show 1.\n## To f:\n  Return 1.\nSome prose.",
]
LOGOS_BODIES = [
    "Return f(x, n).",
    "Show n.",
    "Return limit.",
    "Return n % 1.5.",
    "Return x[n].",
    "Push 1 to x.",
    "Set x[1] to 1.5.",
    "Set x[1] to 300.",
    "If n > 9:\n  Set n to 1.5.\n Return n / 2.",
    "If n > 9:\n  Set n to true.",
    "If n > 9:\n  Return 1.",
]
ARGUMENTS = [
    {"n": 1},
    {"x": X, "m": 1},
    {"x": X, "n": 1.5},
    {"x": X, "n": X},
    {"x": "text", "n": 1},
    {"x": [[1], []], "n": 1},
]


def message(action, *args):
    with pytest.raises(BadInput) as error:
        action(*args)
    return error.value.message


def compile_and_run(language, text, args, fn=None):
    run_function(read_function(Source(language, "k", text), fn, args), args)


def report(cases, describe):
    return "".join(f"{str(case)[:70]!r}\n    {describe(case)}\n" for case in cases)


def test_python(golden):
    def describe(body):
        text = f"import math, numpy as np\nCOUNT = 1; COUNT += 1\ndef f(x, n):\n {body}"
        return message(compile_and_run, "python", text, {"x": X, "n": 7})

    golden("python_errors.txt", report(PYTHON_BODIES, describe))


def test_logos(golden):
    def run(main):
        return message(run_source, Source("logos", "k", f"## Main\n{main}"), None, {}, lambda _: None)

    def lower(body):
        text = f"## To f (x: mutable Seq of Int, n: Int):\n {body}\n## Main\nLet limit be 1."
        return message(compile_and_run, "logos", text, {"x": X, "n": 7})

    golden("logos_errors.txt", report(LOGOS_MAINS, run) + report(LOGOS_BODIES, lower))


def test_arguments_and_the_choice_of_function(golden):
    texts = {"python": "def f(x, n: int):\n return n\n", "logos": "## To f (x: Seq of Int, n: Int):\n Return n.\n"}
    lines = ""
    for language, text in texts.items():
        lines += report(ARGUMENTS, lambda args, case=(language, text): message(compile_and_run, *case, args))
        both = text + text.replace("f", "g", 1 + (language == "python")).replace("deg", "def")
        lines += message(compile_and_run, language, both, {}) + "\n"
        lines += message(compile_and_run, language, both, {}, "ff") + "\n"
        lines += message(compile_and_run, language, "", {}) + "\n"
        lines += message(compile_and_run, language, "#" * 2**20, {}) + "\n"
    golden("argument_errors.txt", lines)


def test_output_before_a_fault_stays():
    lines = []
    message(run_source, Source("logos", "k", "Show 1.\nShow 1 / 0."), None, {}, lines.append)
    assert lines == ["1"]
