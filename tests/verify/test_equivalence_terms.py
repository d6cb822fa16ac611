"""The term algebra against the operation table itself, on words narrow enough to try every input."""

import itertools
import random

import pytest

from meshloom.ir.ops import OPS
from meshloom.verify.equivalence.algebra import FUSED, Terms
from meshloom.verify.equivalence.cases import equal
from meshloom.verify.equivalence.gathering import element_of
from meshloom.verify.equivalence.replay import TermEvaluator
from meshloom.verify.findings import Refuted

WIDTH = 4
INTEGER_OPS = [name for name, op in OPS.items() if op.gives == "int" and "f" not in op.takes]
CHOOSING_OPS = ["select", "select", "lt", "le", "eq", "ne", "min", "max", "and", "or", "xor", "add", "sub"]


def expression(rng, ops, depth):
    if depth == 0 or rng.random() < 0.15:
        return rng.choice(["x", "y", "x", "y", "z", 0, 1, rng.randint(-8, 7)])
    op = rng.choice(ops)
    return (op, *(expression(rng, ops, depth - 1) for _ in OPS[op].takes))


def meaning(node, values):
    if not isinstance(node, tuple):
        return values.get(node, node)
    return (OPS[node[0]].meaning(*(meaning(arg, values) for arg in node[1:])) + 8) % 16 - 8


def term_of(terms, node, symbols):
    if isinstance(node, tuple):
        return terms.apply(node[0], *(term_of(terms, arg, symbols) for arg in node[1:]))
    return symbols[node] if node in symbols else terms.const(node)


def setting(rng):
    """Symbols with and without ranges, and every assignment of them."""
    terms = Terms(WIDTH)
    ranges = {"x": (-8, 7), "y": rng.choice([(-8, 7), (0, 3), (-2, 2)]), "z": rng.choice([(0, 1), (2, 4)])}
    symbols = {name: terms.symbol(name, "int", *ends) for name, ends in ranges.items()}
    points = itertools.product(*(range(low, high + 1) for low, high in ranges.values()))
    return terms, symbols, [dict(zip(ranges, point, strict=True)) for point in points]


@pytest.mark.parametrize("ops", [INTEGER_OPS, CHOOSING_OPS], ids=["all", "choices"])
def test_a_normal_form_has_its_expressions_value_and_range(ops, seeds=range(400)):
    compared = 0
    for seed in seeds:
        rng = random.Random(seed)
        terms, symbols, points = setting(rng)
        node = expression(rng, ops, 3)
        term = term_of(terms, node, symbols)
        for values in rng.sample(points, 40):
            try:
                wanted = meaning(node, values)
            except (ArithmeticError, ValueError):
                continue
            assert TermEvaluator(terms).value(term, {symbols[name]: values[name] for name in values}) == wanted, node
            assert term.low <= wanted <= term.high, node
            compared += 1
    assert compared > 10_000


def test_case_splits_prove_only_what_holds_on_every_input(seeds=range(20)):
    by_cases = 0
    for seed in seeds:
        rng = random.Random(seed)
        terms, symbols, points = setting(rng)
        nodes = [expression(rng, CHOOSING_OPS, 2) for _ in range(14)]
        tables = [[meaning(node, values) for values in points] for node in nodes]
        found = [term_of(terms, node, symbols) for node in nodes]
        for a, b in itertools.combinations(range(1, len(nodes)), 2):
            if equal(terms, found[a], found[b], given=terms.truth(found[0])):
                assert all(x == y for x, y, holds in zip(tables[a], tables[b], tables[0], strict=True) if holds)
                by_cases += found[a] is not found[b]
    assert by_cases > 25


def test_a_long_sum_and_a_deep_product_need_no_search():
    terms = Terms(64)
    xs = [terms.symbol("x") for _ in range(100)]
    forward = backward = terms.zero
    for x, y in zip(xs, reversed(xs), strict=True):
        forward, backward = terms.apply("mac", x, terms.const(3), forward), terms.apply("add", y, backward)
    assert forward is terms.apply("mul", backward, terms.const(3))
    power = xs[0]
    for _ in range(2000):
        power = terms.apply("mac", power, power, xs[1])
    assert not equal(terms, power, terms.apply("add", power, terms.one))


def test_a_comparison_keeps_its_sides_where_they_could_wrap():
    terms = Terms(32)
    a, b, small = terms.symbol("a"), terms.symbol("b"), terms.symbol("i", "int", 0, 99)
    assert not equal(terms, terms.apply("lt", a, b), terms.apply("lt", terms.apply("sub", a, b), terms.zero))
    assert not equal(terms, terms.apply("lt", a, terms.apply("add", a, terms.one)), terms.one)
    assert terms.apply("lt", small, terms.apply("add", small, terms.one)) is terms.one


def test_floats_are_reordered_only_when_that_is_allowed():
    terms = Terms(32)
    a, b, c = (terms.symbol(name, "float") for name in "abc")
    left, right = terms.apply("fadd", terms.apply("fadd", a, b), c), terms.apply("fadd", a, terms.apply("fadd", b, c))
    assert not equal(terms, left, right)
    assert equal(terms, left, right, reorder="fadd")
    assert not equal(terms, terms.apply("fadd", left, c), right, reorder="fadd")
    assert not terms.assumed
    assert terms.apply("fmac", a, b, c) is terms.apply("fadd", c, terms.apply("fmul", b, a))
    assert list(terms.assumed) == [FUSED]


def test_a_read_sees_the_last_write_that_may_hit():
    terms = Terms(32)
    array, i, j, guard = terms.symbol("a", "int array"), *(terms.symbol(name) for name in "ijg")
    written = terms.write(terms.write(array, [i], terms.const(5), terms.one), [j], terms.const(7), guard)
    assert equal(terms, terms.read(written, [j]), terms.const(7), given=terms.truth(guard))
    assert equal(terms, terms.read(written, [i]), terms.const(5), given=terms.negation(guard))
    assert not equal(terms, terms.read(written, [i]), terms.const(5))


def test_an_operation_on_the_wrong_kind_is_refuted():
    terms = Terms(32)
    with pytest.raises(Refuted, match=r"no operation fadd\(int, int\)"):
        terms.apply("fadd", terms.one, terms.one)


@pytest.mark.parametrize("op", ["add", "mul", "xor", "and", "max"])
def test_a_term_that_gathers_is_its_operation_on_its_element(op):
    gathering = 0
    for seed in range(300):
        rng = random.Random(seed)
        terms, symbols, points = setting(rng)
        node = expression(rng, [op, op, "select", rng.choice(CHOOSING_OPS)], 2)
        if element := element_of(terms, term_of(terms, node, symbols), symbols["x"], op):
            gathering += 1
            for values in rng.sample(points, 20):
                added = TermEvaluator(terms).value(element, {symbols[name]: values[name] for name in "yz"})
                assert meaning((op, "x", added), values) == meaning(node, values), node
    assert gathering > 30
