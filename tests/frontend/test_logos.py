"""The interpreter follows the language's description, and the lowering follows the interpreter."""

import numpy as np
import pytest
from support import programs

from meshloom.frontend.functions import read_function
from meshloom.frontend.reference import run_function, run_source
from meshloom.interp.evaluate import evaluate
from meshloom.ir.function import Source


def shows(text, fn=None, **args):
    lines = []
    run_source(Source("logos", "k.lg", text), fn, args, lines.append)
    return lines


VALUES = {
    "1_000 + 0xFF + 0b101 + 0o17 + 7,500": "8775",
    "0xFFFFFFFFFFFFFFFF": "-1",
    "[max(1,200), 6/3, 5-2,]": "[200, 2, 3]",
    "[-9 / 4, -9 // 4, -9 % 4, 9 % -4, 9 / 4.0, -9 // 4.0]": "[-2, -3, -1, 1, 2.25, -3]",
    "[-9223372036854775808 / -1, 2 ** 100 / 2 ** 99]": "[9223372036854775808, 2]",
    "[1 + 1 shifted left by 3, 1 shifted left by -1, -8 shifted right by 65]": "[9, -9223372036854775808, -4]",
    "[-3 ** 2, 2 ** 3 ** 2, 2 to the power of 3, pow(2, -1), ~5]": "[9, 512, 8, 0.5, -6]",
    "[1 | 2 ^ 7 & 4, 3 xor 1, 7 mod 4 times 2 plus 1 minus 8 divided by 4]": "[7, 2, 5]",
    "[6 and 1, 0 or [], not 1 < 2, true ^ true, not nan, 1 & 3 == 1]": "[true, false, false, false, false, true]",
    "[2 == 2.0, 9007199254740993 > 9007199254740992.0, nan == nan, 1 == true]": "[true, true, false, false]",
    "[-3 is odd, -4 is even, 9 is divisible by 3, 3 is 3, 3 is not 3]": "[false, true, true, true, false]",
    "[2 is between 2 and 3, 1 <= 3 < 3, 1 is before 2, 2 is less than or equal to 2]": "[true, false, true, true]",
    "[0.1 + 0.2 is approximately 0.3, 2 in [1, 2], 2 not in [2], [0.3] contains (0.1 + 0.2)]": (
        "[true, true, false, true]"
    ),
    "[the sum of 1 and 2, the remainder of 7 and 4, the count of [1], length([1, 2]) - 1]": "[3, 3, 1, 1]",
    "[6.0, 1e-5, 1e21, -1 * 0.0, infinity, sqrt(-1)]": "[6, 0.00001, 1000000000000000000000, -0, inf, NaN]",
    "[round(2.5), round(-2.5), floor(1e30), ceil(nan), min(1, 2.5), count_ones(-1)]": (
        "[3, -3, 9223372036854775807, 0, 1, 64]"
    ),
    "[word32(-1) + word32(2), rotl(word32(0x80000001), 1), word64(-1), intOfWord64(word64(-1))]": (
        "[1, 3, 18446744073709551615, -1]"
    ),
    "[item -1 of [4, 5], item 1 of [4, 5] * 2, item 2 of item 1 of [[1, 2]], [7][1]]": "[5, 8, 2, 7]",
    "[[0] * 2 + [1], 2 copies of 3 followed by [4], [1] * -1, [] of Int]": "[[0, 0, 1], [3, 3, 4], [], []]",
    "[items 2 through 3 of [1, 2, 3], items 0 through 1 of [1], a 2 by 2 tensor of Real]": "[[2, 3], [], [0, 0, 0, 0]]",
    '"n = " + 2.0 + "{1 + 1:>3}|{2.5:.2}|{7:<2}|{1:^3}|{3.5:$}|{pi=:.1}|{{}}"': "n = 2  2|2.50|7 | 1 |$3.50|pi=3.1|{}",
}


@pytest.mark.parametrize("expression", VALUES)
def test_values(expression):
    assert shows(f"Show {expression}.") == [VALUES[expression]]


PROGRAMS = {
    "sections": (
        "Prose.\n## Main\n  Show f(2).\n## No Memo\n  Show 2.\n## Note\nShow 9.\n## To f (n: Int):\n"
        "\t### a comment\n\tReturn n.",
        "2 2",
    ),
    "headers": (
        "## To a1 (p: Int) (q: Int) by (k: Nat where k > 0) -> Int is exported for c:\n  Return p + q * k.\n"
        "## To seed -> Int:\n  Return 4.\n## To say (p: Int, q: Int):\n  Show p - q.\n"
        "## To native parseInt (s: Text) -> Int\n"
        '## Main\nShow seed().a1(2, 3). Call say with 1 and 2. say(5,\n1). Show parseInt("12"). Show say(0, 0).',
        "10 -1 4 12 0 nothing",
    ),
    "bindings": (
        "LET a be 1\nmut items = 2. add: Int = 3. values = 4. values *= 2. Let r: Real be 3. Increase a by 4.\n"
        "Swap a and items. Show [a, items, add, values, r / 2].",
        "[2, 5, 3, 8, 1.5]",
    ),
    "scopes": ("Let x be 1.\nIf x then:\n  Let x be x + 1.\n  Show x.\nShow x.", "2 1"),
    "ranges": (
        "Let n be 2.\nRepeat for i from 1 to n:\n  Set n to 9.\n  Show i.\n  Set i to 7.\nfor k from 2 to 1:\n"
        "  Show k.",
        "1 2",
    ),
    "snapshot": (
        "Let xs be [1, 2].\nRepeat for each v in xs:\n  Push v, 0 to xs.\nPop from xs into z. Show xs. Show z.",
        "[1, 2, 1, 0, 2] 0",
    ),
    "branches": (
        "Let i be 0.\nRepeat forever:\n  i += 1.\n  If i is 4: Break.\n  If i = 1:\n    Show 10.\n"
        "  Else If i equals 2:\n    Show 20.\n"
        "  Otherwise:\n    Show 30.\nWhile i > 3 (decreasing i):\n  i -= 1.\nReturn.\nShow 0.",
        "10 20 30",
    ),
    "values": (
        "## To poke (xs: Seq of Int) and (ys: mutable Seq of Int):\n  Set xs[1] to 7. Set ys at 1 to 8. Push 9 to ys.\n"
        "## Main\nLet xs be [1]. Let ys be xs. Call poke with xs, ys. Show xs. Show ys.\n"
        "Let g be [[0] * 2] * 2. Let h be g. Set item 2 of (item 1 of g) to 5. g[2][1] += 1. Show g. Show h.",
        "[1] [8, 9] [[0, 5], [1, 0]] [[0, 0], [0, 0]]",
    ),
    "kept": (
        "## To keep (xs: Seq of Int):\n  Set last to xs. Set calls to calls + 1.\n"
        "## Main\nLet last be []. Let calls be 0. Let xs be [1]. keep(xs). Set xs[1] to 2. Show last. Show calls.",
        "[1] 1",
    ),
    "recursion": (
        "## To down (n: Int) -> Int:\n  Return 0 if n is 0.\n  Return 1 + down(n - 1).\n"
        "## To tail (n: Int) -> Int:\n  Requires n >= 0.\n  Return 0 if n is 0.\n  Return tail(n - 1).\n"
        "## Main\nShow down(2499). Show tail(10000).",
        "2499 0",
    ),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_programs(name):
    text, expected = PROGRAMS[name]
    assert " ".join(shows(text)) == expected


def test_main_reads_its_arguments():
    text = "## To native args () -> Seq of Text\n## Main\nShow parseInt(item 2 of args()) + 1."
    assert shows(text, n=41) == ["42"]


def test_a_large_integer_prints_in_full():
    assert shows("Show 10 ** 5000.") == ["1" + "0" * 5000]


@pytest.mark.parametrize("name", programs.SEVEN_LOOPS)
def test_the_seven_loops(name):
    function, args, result = programs.seven_loop(name)
    assert run_function(function, args).returned(function) == evaluate(function, args).returned(function) == (result,)


def assert_lowered_like_interpreted(function, args):
    lowered, interpreted = evaluate(function, args), run_function(function, args)
    assert lowered.scalars == pytest.approx(interpreted.scalars, rel=0, abs=1e-12)
    assert lowered.arrays.keys() == interpreted.arrays.keys()
    for name, array in lowered.arrays.items():
        assert array.tolist() == interpreted.arrays[name].tolist()


@pytest.mark.parametrize("batch", range(6))
def test_random_loops(batch):
    for seed in range(batch * 50, batch * 50 + 50):
        source, args = programs.random_loop(seed, exits=seed % 2)
        function = read_function(source, None, args)
        assert_lowered_like_interpreted(function, args)
        assert_lowered_like_interpreted(function, {"n": 9, "k": -args["k"]})


HELPERS = """
## To poke (zs: Seq of Int) -> Int:
    Set zs[1] to 50.
    Return zs[1] + zs[2].
## To grow (zs: mutable Seq of Int) and (v: Int):
    Push v to zs.
## To doubled (zs: Seq of Int) -> Seq of Int:
    Return [] if length of zs is 0.
    Let out be a new Seq of Int.
    Repeat for z in zs:
        Push 2 * z % 7 to out.
    Return out.
## To same (zs: Seq of Int) -> Seq of Int:
    Return zs.
## To half (v: Real) -> Real:
    Ensures result * 2 equals v.
    Return v / 2.
"""
BODIES = [
    "Return [xs[-1], item n of xs, xs[0 - n], -n / 2, -n // 2, -n % 2, n shifted left by 65, -n shifted right by 65].",
    "Return [round(n / -2.0), round(n * 0.07), floor(n / -2.0), ceil(n / 2.0), abs(-n), count_ones(-n), n ** 7].",
    "Return [n in xs, 9 in xs, n is odd, 1 < n <= 7, n * 0.1 is approximately 0.7, not xs, (n > 1) ^ (n > 9)].",
    "Return 9007199254740993 > 9007199254740992.0.",
    "Return half(n) + sqrt(n) + ln(n) + exp(1) + pow(n, -1) + min(n, 2.5) + n // 2.0.",
    "Let s be 0.\nRepeat for v in xs:\n    Set s to s + v * 0.5.\nReturn s / n.",
    "Let zs be xs. Set zs[1] to 9. Set xs[2] to 8.\nReturn xs + zs.",
    "Return xs[1] + poke(xs) + xs[1].",
    "Let zs be same(xs). Set xs[1] to 0.\nReturn zs.",
    "Let zs be [1]. grow(zs, 2). Let ws be zs. grow(ws, 3). grow(xs, 4).\nReturn zs followed by ws followed by xs.",
    "Repeat for i from 1 to 3:\n    Set xs to doubled(xs).\nReturn xs.",
    "Repeat for v in ys:\n    Set ys[4] to ys[4] + v.",
    "Let i be 1.\nWhile i is less than length of ys:\n    Swap ys[i] and ys[i + 1].\n    Set i to i + 1.\nReturn i.",
    (
        "Let out be [].\nRepeat for v in xs:\n    If v > 0:\n        Push v to out.\nPop from out into top.\n"
        "Push top + out[-1] to out.\nReturn out."
    ),
    (
        "Let out be [].\nWhile n > 1:\n    Push n to out.\n    If n is even:\n        n /= 2.\n    Otherwise:\n"
        "        n = 3 * n + 1.\nReturn out."
    ),
    (
        "Let g be a new Seq of Seq of Int.\nfor i from 1 to 3:\n    Let row be [].\n    for j from 1 to n:\n"
        "        Push i * j to row.\n    Push row to g.\nReturn g."
    ),
    "Let g be [[0] * 3] * 2. Set g[1][2] to n. Let row be g[1]. Set g[1][2] to 1. Set g[2] to row.\nReturn g.",
    (
        "Let w be a 2 by n tensor of Real.\nfor i from 1 to 2:\n    for j from 1 to n:\n"
        "        w[(i - 1) * n + j] = xs[j] / 2.0.\nReturn w."
    ),
    "Return (items 2 through n of xs) + (items 2 through 99 of xs) + [n, 1] * 2.",
    "Let fib be [1, 1].\nfor i from 3 to n:\n    Push fib[i - 1] + fib[i - 2] to fib.\nReturn fib.",
    "Let zs be [0] * 8.\nfor i from 1 to 3:\n    Swap xs and zs.\n    zs[i] += i.\nReturn zs + xs.",
    (
        "Let h be word32(n).\nfor v in xs:\n"
        "    h = rotl(h * word32(0x9E3779B1) xor word32(v), 5) - (h shifted right by 3).\nReturn h."
    ),
    (
        "Let h be word64(-n).\nfor v in xs:\n    If h > word64(v):\n"
        "        h = rotr(h * word64(0x9E3779B97F4A7C15), v) + h % word64(9).\nReturn h."
    ),
]


@pytest.mark.parametrize("body", BODIES, ids=lambda body: body[:40])
def test_lowering(body):
    header = "## To f (xs: Seq of Int, ys: mutable Seq of Int, n: Int):\n"
    args = {"xs": [3, -1, 4, -1, 5, 9, -2, 6], "ys": np.array([2, 7, 1, 8], np.int32), "n": 7}
    text = header + "".join(f"    {line}\n" for line in body.split("\n")) + HELPERS
    assert_lowered_like_interpreted(programs.logos(text, "f", **args), args)


def test_run_prints_what_a_function_returns_or_changes():
    text = "## To f (xs: mutable Seq of Real):\n    Set xs[1] to xs[1] / 2.\n## To g (b: Bool):\n    Return not b."
    assert shows(text, "f", xs=[1, 2]) == ["xs = [0.5, 2]"]
    assert shows(text, "g", b=0) == ["true"]


def test_a_mutable_number_writes_through():
    text = """## To bump (count: mutable Int) and (by: Int) -> Int:
    If by is 0: Return 0.
    Set count to count + by.
    Set by to 0.
    Return 1.
## To f (n: Int) -> Int:
    Let xs be [1, 2].
    Let step be 10.
    Repeat for i from 0 to 2:
        bump(n, i).
    bump(xs[2], step).
    Return n + bump(n, 100) + n + xs[2] + step.
"""
    function = programs.logos(text, n=1)
    assert run_function(function, {}).returned(function) == evaluate(function, {}).returned(function) == (131,)


def test_main_compiles_and_returns_what_it_shows_last():
    function = programs.logos("Let s be 0.\nRepeat for i from 1 to 10:\n    s += i.\nShow s * 2.")
    assert run_function(function, {}).returned(function) == evaluate(function, {}).returned(function) == (110,)
