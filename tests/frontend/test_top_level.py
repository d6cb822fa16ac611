"""A file's top level is never run, so whatever it could change is honoured or refused with its line."""

import pytest
from support import programs
from support.paths import CASES

from meshloom.errors import BadInput
from meshloom.frontend.functions import read_function
from meshloom.frontend.reference import run_function
from meshloom.ir.function import Source

BEFORE = """\
import math, sys, functools, numpy as np
K = 1
T = [1, 2, 3]
A = np.ones((2, 3))
ROWS = [[1, 2], [3, 4]]
PAIR = (K, [5, 6])
NAMED = {'k': 3}
def twice(v, by=[2]): return v * by[0]
def f(n):
    total = K + T[1] + A[1, 1] + ROWS[1][0] + PAIR[1][0] + twice(n) + math.pi + abs(n)
    total += NAMED['k']
    for row in A:
        value = row[0]
        value += 1
        total += value
    return total
"""

# The line at fault ends with "#".
CHANGES = [
    "K = 7 #",
    "K += 1 #",
    "del K #",
    "for K in range(3): pass #",
    "print(K := 9) #",
    "from math import e as K #",
    "class K: pass #",
    "if len(sys.argv):\n K = 2 #",
    "if __name__ != '__main__':\n K = 2 #",
    "if __name__ == '__main__':\n T[1] = 0 #",
    "def init():\n global K\n K = 7 #\ninit()",
    "def init():\n def inner():\n  global K\n  K = 7 #\n inner()\ninit()",
    "globals()['K'] = 7 #",
    "exec('K = 7') #",
    "setattr(sys.modules[__name__], 'K', 7) #",
    "T[1] = 9 #",
    "T.reverse() #",
    "T += [1] #",
    "del T[0] #",
    "U = T\nU[1] = 9 #",
    "U = T\nU *= 0 #",
    "U = V = T\nV.sort(reverse=True) #",
    "U, _ = T, 0\nU.insert(0, 5) #",
    "box = {'t': T}\nbox['t'][1] = 9 #",
    "box = []\nbox.append(T) #\nbox[0][1] = 9",
    "poke = T.__setitem__\npoke(1, 9) #",
    "[T.pop(0) for _ in range(1)] #",
    "(lambda t: t.reverse())(T) #",
    "def fill(t):\n t[1] = 9 #\nfill(T)",
    "def fill(t=T):\n t[1] = 9 #\nfill()",
    "def fill(*ts):\n ts[0][1] = 9\nfill(T) #",
    "def fill(t):\n t[1] = 9 #\n return t\nU = fill(t=T)",
    "def get(): return T\nget()[1] = 9 #",
    "def get(): return T\nother = get #\nother()[1] = 9",
    "def mark(g):\n T[1] = 9 #\n return g\n@mark\ndef other(): pass",
    "class Setup:\n T[1] = 9 #",
    "U: T.pop(0) = 1 #",
    "def other(t: T.pop(0)): pass #",
    "class Setup:\n def __init__(self):\n  T[1] = 9 #\nSetup()",
    "class Setup:\n def copy(self, t):\n  t[1] = 9\nSetup().copy(T) #",
    "import random\nrandom.shuffle(T) #",
    "np.copyto(A, 3) #",
    "np.add(A, 1, A) #",
    "np.multiply(A, 2, out=A) #",
    "np.cumsum(A, 0, None, A) #",
    "np.fill_diagonal(A, 0) #",
    "np.add.at(A, 1, 1) #",
    "np.random.default_rng(0).shuffle(A) #",
    "A.fill(2) #",
    "A.shape = 3, 2 #",
    "A.flat[4] = 2 #",
    "A.clip(0, 0, out=A) #",
    "np.asarray(A).T[1] = 2 #",
    "V = A.reshape(6)[2:]\nV += 1 #",
    "for row in A:\n row *= 2 #",
    "for i, row in enumerate(ROWS):\n row[0] = i #",
    "for _, row in zip(T, A):\n row[:] = 0 #",
    "s = slice(0, 3)\nV = A[1][s]\nV += 1 #",
    "list(ROWS)[1][0] = 0 #",
    "(ROWS * 2)[1][0] = 0 #",
    "ROWS.copy()[1][0] = 0 #",
    "max(ROWS)[0] = 0 #",
    "PAIR[1][0] = 0 #",
    "NAMED['k'] = 4 #",
    "NAMED.update(k=4) #",
    "f = abs #",
    "U = f(1)\ndef twice(v): return v #",
    "twice.__defaults__ = ([3],) #",
    "math.pi = 3 #",
    "import math as m\nm.pi = 3 #",
    "import builtins\nbuiltins.abs = lambda v: 0 #",
    "from os.path import * #",
]
HARMLESS = [
    "print(f(3), T, A.sum(), len(ROWS), f'{T}', np.mean(A), sorted(T), T[0] + K)",
    "if __name__ == '__main__':\n import time\n x = np.zeros(3)\n x[0] = f(K) + T[0]\n print(x, time.time())",
    "def test_f():\n T[0] = 5\n assert f(1)",
    "def main():\n T = [0]\n T[0] = K\n for v in ROWS[0]:\n  v += 1\n print(f(2))\nif __name__ == '__main__':\n main()",
    "B = A * 2\nB[0] = 1\nB[0][0] += 1\nC = A.copy()\nC[1][1] = 0\nU = list(T)\nU[1] = 0\nk = K\nk += 1",
    "np.random.seed(0)\nnp.set_printoptions(precision=3)\nnp.testing.assert_allclose(A, A)\nimport numpy as np",
    "squares = [K * K for K in T]\nout = [0] * 3\nfor i in range(3):\n out[i] = T[i] + A[0, i]",
    "import timeit\ntimeit.timeit(lambda: f(1), number=1)",
    "import argparse\nvars(argparse.Namespace())\nfrom typing import *\nK: int",
]


def answer(text, fn="f"):
    function = programs.python(text, fn, n=5)
    return run_function(function, {}).returned(function)


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_refused_with_its_line(change):
    text = BEFORE + change
    line = next(at for at, each in enumerate(text.split("\n"), 1) if each.endswith("#"))
    with pytest.raises(BadInput, match=f"line {line} can change"):
        answer(text)


@pytest.mark.parametrize("script", HARMLESS)
def test_a_harmless_script_keeps_working(script):
    text = BEFORE + script
    assert answer(text) == programs.cpython(Source("python", "k.py", "__name__ = 'k'\n" + text), "f", {"n": 5})[0]


@pytest.mark.parametrize("name", ["filled_table", "global_set"])
def test_cases(name):
    with pytest.raises(BadInput, match="line 6 can change"):
        read_function(programs.source_of(CASES / f"{name}.py"), "f", {"n": 5})


def test_a_table_that_a_function_builds_is_honoured():
    text = "def make():\n t = [0] * 3\n for i in range(3):\n  t[i] = i + 10\n return t\nT = U = make()\n"
    assert answer(text + "def f(n): return U[1] + n") == (16,)


def test_a_function_that_is_used_and_then_replaced_is_refused():
    with pytest.raises(BadInput, match="line 3 can change 'g'"):
        answer("def g(): return 1\nK = g()\ndef g(): return 2\ndef f(n): return K")


def test_only_known_decorators_are_harmless():
    kernel = "@njit\ndef f(n): return n"
    assert answer("try:\n from numba import njit\nexcept ImportError:\n def njit(g): return g\n" + kernel) == (5,)
    with pytest.raises(BadInput, match="a decorator may change"):
        answer("def njit(g): return lambda n: 0\n" + kernel)
    with pytest.raises(BadInput, match="line 4 can change"):
        answer("from functools import cache\n@cache\ndef get(): return [1]\nget()[0] = 2\ndef f(n): return get()[0]")


def test_tests_and_a_main_that_prints_are_not_the_kernel():
    assert answer("def f(n): return n\ndef test_f(): assert f(1)\ndef main(): print(f(2))", None) == (5,)
