"""A product as the loop nest that defines it, for a chip that has no block operations."""

from functools import reduce
from math import prod

from meshloom.errors import Span
from meshloom.ir.function import Apply, ArrayVar, Assign, Const, Expr, For, Function, Load, Stmt, Store, Var
from meshloom.ir.gemm import Gemm
from meshloom.ir.layout import Layout
from meshloom.ir.ops import Kind


def as_function(workload: Function | Gemm) -> Function:
    return _nest(workload) if isinstance(workload, Gemm) else workload


def _nest(gemm: Gemm) -> Function:
    """Loops over batch, rows, columns and K. Every array is flat, and indexed through its operand's layout."""
    span, storage = Span(gemm.name), gemm.storage
    kind: Kind = "float" if gemm.precision("C").is_float else "int"
    prefix = "f" * (kind == "float")
    sizes = {"b": gemm.batch, "i": gemm.m, "j": gemm.n, "k": gemm.k}

    def element(name: str, axes: str) -> Expr:
        address, conditions = _locate(storage[name].layout, axes, span)
        value: Expr = Load(name, (address,), span)
        if gemm.precision(name).is_float != (kind == "float"):
            value = Apply("itof" if prefix else "ftoi", (value,), span)
        for inside in conditions:
            value = Apply(prefix + "select", (inside, value, zero), span)
        return value

    def loop(axis: str, *body: Stmt) -> tuple[Stmt, ...]:
        if sizes[axis] == 1:
            return (Assign(Var(axis, "int"), Const(0), span), *body)
        return (For(axis, Const(0), Const(sizes[axis]), 1, body, span),)

    zero, total = Const(0.0 if prefix else 0), Var("sum", kind)
    term = Apply(prefix + "mul", (element("A", "bik"), element("B", "bkj")), span)
    values: dict[str, Expr] = {name: element(name, "bij") for name in storage if name not in ("A", "B", "C")}
    result: Expr = total
    values["product"] = total
    for step in gemm.epilogue:
        args = tuple(values[arg] if isinstance(arg, str) else Const(arg) for arg in step.args)
        values[step.name] = result = Apply(step.op, args, span)
    store = Store("C", (_locate(storage["C"].layout, "bij", span)[0],), result, span)
    summing = loop("k", Assign(total, Apply(prefix + "add", (total, term), span), span))
    body = loop("b", *loop("i", *loop("j", Assign(total, zero, span), *summing, store)))
    arrays = tuple(
        ArrayVar(name, gemm.precision(name), (prod(operand.shape),), "parameter", writes_through=name == "C")
        for name, operand in storage.items()
    )
    return Function(gemm.name, (), arrays, body, ())


def _locate(layout: Layout, axes: str, span: Span) -> tuple[Expr, list[Expr]]:
    """An element's address, and the conditions under which it is no padding."""

    def apply(op: str, *args: Expr | int) -> Expr:
        return Apply(op, tuple(Const(arg) if isinstance(arg, int) else arg for arg in args), span)

    def total(start: int, terms: list[tuple[Expr, int]]) -> Expr:
        products = (apply("mul", digit, times) for digit, times in terms if times)
        return reduce(lambda left, right: apply("add", left, right), products, apply("add", start, 0))

    digits = []
    for axis, parts in zip(axes, layout.axes, strict=True):
        for place, digit in enumerate(parts):
            value = apply("div", Var(axis, "int"), prod(lower.size for lower in parts[place + 1 :]))
            digits.append((apply("rem", value, digit.size) if place else value, digit))
    conditions = []
    for number, border in enumerate(layout.borders):
        position = total(border.start, [(value, digit.step) for value, digit in digits if digit.border == number])
        conditions += [apply("le", 0, position), apply("lt", position, border.limit)]
    return total(layout.offset, [(value, digit.stride) for value, digit in digits]), conditions
