"""Lowers calls and comprehensions."""

import ast
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from meshloom.errors import BadInput, Span
from meshloom.frontend.core import terms
from meshloom.frontend.core.values import (
    NOTHING,
    ArrayView,
    Complex,
    NeedsConstant,
    Number,
    Symbol,
    Value,
    describe,
    literal,
    number,
)
from meshloom.frontend.python import complex_numbers, dictionaries, operators
from meshloom.frontend.python.complex_numbers import holds_complex, part_type
from meshloom.frontend.python.library import ItemVisitor, holds_only_numbers, method_name
from meshloom.frontend.python.modules import Helper
from meshloom.frontend.python.numbers import SCALAR_FUNCTIONS
from meshloom.frontend.python.numpy_calls.site import FUNCTIONS, MAX_ITEMS, dtype_named, text
from meshloom.frontend.python.numpy_source import composite

if TYPE_CHECKING:
    from meshloom.frontend.python.expressions import Expressions

Comprehension = ast.ListComp | ast.GeneratorExp


def call(scope: "Expressions", node: ast.Call, wanted: bool) -> Value:
    span = scope.span(node)
    receiver: list[Value] = []
    if isinstance(node.func, ast.Attribute):
        owner = scope.value(node.func.value)
        receiver = [] if isinstance(owner, Symbol) else [owner]
        callee = Symbol(method_name(node.func.attr)) if receiver else scope.attribute(owner, node.func.attr, span)
    else:
        callee = scope.value(node.func)
    if not isinstance(callee, Symbol):
        raise BadInput(f"{describe(callee)} cannot be called", span)
    if callee == Symbol("print"):
        raise BadInput("a design cannot print; return the value", span)
    if any(keyword.arg is None for keyword in node.keywords):
        raise BadInput("'**' unpacking is out of reach; name each argument", span)
    lazy = node.args[0] if len(node.args) == 1 and callee.target is None else None
    if lazy and callee.name in ("any", "all") and not node.keywords:
        return _quantified(scope, lazy, callee.name == "any", span)
    if isinstance(lazy, ast.GeneratorExp) and callee.name in ("sum", "min", "max") and not _is_unrolled(scope, lazy):
        walk = Symbol("generator", partial(_each, scope, lazy))
        keywords = {str(keyword.arg): scope.value(keyword.value) for keyword in node.keywords}
        return _or_unrolled(scope, lazy, lambda: scope.site(span)(callee.name, [walk], keywords))
    takes_lists = not isinstance(callee.target, Helper) and callee.name not in (".append", "len")
    given = scope.values([*node.args, *(keyword.value for keyword in node.keywords)], span, as_tuples=takes_lists)
    count = len(given) - len(node.keywords)
    keywords = {str(keyword.arg): value for keyword, value in zip(node.keywords, given[count:], strict=True)}
    return apply(scope, callee, receiver + given[:count], keywords, span, wanted)


def apply(
    scope: "Expressions", callee: Symbol, args: list[Value], keywords: dict[str, Value], span: Span, wanted: bool = True
) -> Value:
    if isinstance(callee.target, Helper):
        return scope.inline(callee.target, args, keywords, span, wanted)
    at = scope.site(span)
    name = f"numpy.{dtype_named(callee)}" if callee.name == "dtype" else callee.name
    name = {"numpy.conjugate": "numpy.conj", "numpy.absolute": "numpy.abs"}.get(name, name)
    given = (*args, *keywords.values())
    if holds_complex(given) or any(map(part_type, (callee, *given))):
        own = composite(f"numpy._complex_{name.removeprefix('numpy.').replace('.', '_')}", span)
        if own and not (name == "numpy.power" and complex_numbers.factors(at, given[-1])):
            return _inlined(scope, own, args, keywords, span)

        def on_reals(name: str, args: list[Value], keywords: dict[str, Value]) -> Value:
            return apply(scope, Symbol(name), args, keywords, span)

        result = complex_numbers.call(at, partial(operators.binary, at), on_reals, name, args, keywords)
        if result != NOTHING:
            return result
    if name == "dict" and not args:
        return dictionaries.made(at, ((text(key), value) for key, value in keywords.items()))
    if name == "round" and len(args) == 2:
        name = "numpy.round"
    if name == ".sort":
        at.write(args[0], apply(scope, Symbol("numpy.sort"), args, keywords, span))
        return NOTHING
    if name in ("numpy.matmul", "numpy.dot") and len(args) == 3:
        keywords["out"] = args.pop()
    is_scalar = name in SCALAR_FUNCTIONS and not keywords and all(isinstance(arg, Number) for arg in args)
    if name in FUNCTIONS or (is_scalar and len(args) != 2) or not (helper := composite(name, span)):
        return at(name, args, keywords)
    out = keywords.pop("out", NOTHING)
    result = _inlined(scope, helper, args, keywords, span, wanted)
    return result if out == NOTHING else at.write(out, result)


def _inlined(
    scope: "Expressions", helper: Helper, args: list[Value], keywords: dict[str, Value], span: Span, wanted: bool = True
) -> Value:
    with scope.code.instance(scope.code.numbered_key(span, "call")):
        return scope.inline(helper, args, keywords, span, wanted)


def _quantified(scope: "Expressions", items: ast.expr, is_any: bool, span: Span) -> Value:
    """`any` and `all` evaluate no item after the one that settles them."""
    code, settled = scope.code, scope.names.binding("settled", literal(False), span)

    def iteration(item: Callable[[], Value]) -> None:
        def test() -> None:
            truth = code.truth(number(item(), span), span)
            scope.names.assign("settled", settled, truth if is_any else code.negation(truth, span), span)

        code.branch(number(settled.value, span), lambda: None, test, span)

    if isinstance(items, ast.GeneratorExp):
        _clauses(scope, items.generators, lambda: iteration(partial(scope.value, items.elt)))
    else:
        scope.site(span).loop(scope.value(items), "k", lambda item: iteration(lambda: item))
    return settled.value if is_any else code.negation(number(settled.value, span), span)


def _is_unrolled(scope: "Expressions", node: Comprehension) -> bool:
    return (scope.code.path, node) in scope.code.lessons.remedies


def _or_unrolled(scope: "Expressions", node: Comprehension, attempt: Callable[[], Value]) -> Value:
    key = scope.code.path, node
    try:
        return attempt()
    except NeedsConstant:
        if not scope.code.lessons.news:
            scope.code.lessons.start_again(key, "unrolled")
        raise


def comprehension(scope: "Expressions", node: Comprehension) -> Value:
    """A list where a loop can fill one, and otherwise a tuple, which is made item by item."""
    if isinstance(node, ast.GeneratorExp) or _is_unrolled(scope, node):
        return tuple(_unrolled(scope, node.elt, node.generators))
    return _or_unrolled(scope, node, partial(_listed, scope, node))


def dict_comprehension(scope: "Expressions", node: ast.DictComp) -> Value:
    pair = ast.copy_location(ast.Tuple([node.key, node.value], ast.Load()), node)
    pairs = [each for each in _unrolled(scope, pair, node.generators) if isinstance(each, tuple)]
    return dictionaries.made(scope.site(scope.span(node)), ((key, value) for key, value in pairs))


def _unrolled(scope: "Expressions", item: ast.expr, clauses: list[ast.comprehension]) -> list[Value]:
    span = scope.span(item)
    if not clauses:
        return [scope.code.pinned(scope.value(item), span)]
    at, items = scope.site(span), []
    for k, value in enumerate(at.items(scope.iterable(clauses[0].iter))):
        with scope.names.scope(), scope.code.instance(k):
            _bind(scope, clauses[0].target, value)
            if all(at.constant(scope.condition(test), "this condition") for test in clauses[0].ifs):
                items += _unrolled(scope, item, clauses[1:])
    at.few(range(len(items)))
    return items


def _listed(scope: "Expressions", node: ast.ListComp) -> Value:
    span, code, first = scope.span(node), scope.code, node.generators[0]
    at, over = scope.site(span), scope.iterable(first.iter)
    if isinstance(over, tuple) and not holds_only_numbers(over):
        raise NeedsConstant(f"a comprehension over arrays takes at most {MAX_ITEMS}", span)
    made: list[ArrayView] = []
    counted = at.from_zero(over)
    count = code.known(Number(counted.stop, "int")) if len(node.generators) == 1 and not first.ifs else None

    def take(value: Value, k: Number) -> None:
        if isinstance(value, tuple | Symbol | Complex):
            raise NeedsConstant(f"a long list holds numbers or arrays, not {describe(value)}", span)
        if not made:
            row = () if isinstance(value, Number) else at.extents.constants(at.shape_of(value))
            element = value.type if isinstance(value, Number) else at.element_type(value)
            made.append(scope.arrays.allocate((count or 0, *row), element, span, "listed"))
        if count and count > 0:
            at.keep(made[0], value, partial(scope.arrays.put, made[0], k.expr, span=span))
        else:
            at.append(made[0], value)

    def iteration(k: Number) -> None:
        _clause(scope, node.generators, counted.at(k), lambda: take(scope.value(node.elt), k))

    if not count or count < 0:
        made.append(scope.arrays.listed([], span))
    code.count("k", terms.ZERO, counted.stop, 1, iteration, span)
    return made[0]


def _each(scope: "Expressions", node: Comprehension, take: ItemVisitor) -> None:
    _clauses(scope, node.generators, lambda: take(scope.value(node.elt)))


def _bind(scope: "Expressions", target: ast.expr, value: Value) -> None:
    scope.unpack(target, value, lambda name, value: scope.names.declare(name.id, value, scope.span(name)))


def _clauses(scope: "Expressions", clauses: list[ast.comprehension], innermost: Callable[[], None]) -> None:
    if clauses:
        at, over = scope.site(scope.span(clauses[0].iter)), scope.iterable(clauses[0].iter)
        at.loop(over, "k", lambda value: _clause(scope, clauses, value, innermost))
    else:
        innermost()


def _clause(
    scope: "Expressions", clauses: list[ast.comprehension], value: Value, innermost: Callable[[], None]
) -> None:
    first, rest = clauses[0], partial(_clauses, scope, clauses[1:], innermost)
    with scope.names.scope():
        _bind(scope, first.target, value)
        if first.ifs:
            test = scope.condition(ast.copy_location(ast.BoolOp(ast.And(), first.ifs), first.iter))
            scope.code.branch(test, rest, lambda: None, scope.span(first.iter))
        else:
            rest()
