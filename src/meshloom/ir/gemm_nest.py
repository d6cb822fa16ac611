"""A product as a loop nest, for a chip that has no block operations."""

from collections.abc import Sequence
from functools import reduce
from itertools import product
from math import prod

from meshloom.errors import Span
from meshloom.ir.expressions import scalar, zero_of
from meshloom.ir.function import ArrayVar, Assign, Const, Expr, For, Function, Load, Stmt, Store, Var
from meshloom.ir.gemm import Gemm
from meshloom.ir.layout import Layout
from meshloom.ir.ops import for_kind
from meshloom.ir.rounding import even_cut
from meshloom.ir.workload import Options

BLOCK_SIDE = 4
"""Sixteen sums share eight loads. It is the same on every target, so that a larger array runs the same loop."""
LARGER_BLOCKS = ((6, 6), (4, 8), (8, 4))


def block_of(gemm: Gemm, options: Options) -> tuple[int, int]:
    """The rows and columns of C that one run of the inner loop sums."""
    if options.tile:
        return gemm.clipped(options.tile)
    return _even_block(gemm, BLOCK_SIDE, BLOCK_SIDE)


def larger_blocks(gemm: Gemm) -> list[tuple[int, int]]:
    """Those that load less for each multiply than the usual one."""
    blocks = dict.fromkeys(_even_block(gemm, *sides) for sides in LARGER_BLOCKS)
    return [block for block in blocks if block != _even_block(gemm, BLOCK_SIDE, BLOCK_SIDE)]


def _even_block(gemm: Gemm, rows: int, columns: int) -> tuple[int, int]:
    """The least block that covers C in as many steps."""
    return even_cut(gemm.m, rows), even_cut(gemm.n, columns)


def as_function(workload: Function | Gemm, options: Options) -> Function:
    """A product becomes loops over batch, blocks of C, and K, on flat arrays that it indexes through their layouts."""
    if isinstance(workload, Function):
        return workload
    arrays = tuple(
        ArrayVar(name, workload.precision(name), (prod(operand.shape),), "parameter", writes_through=name == "C")
        for name, operand in workload.storage.items()
    )
    return Function(workload.name, (), arrays, _ProductNest(workload).body(*block_of(workload, options)), ())


class _ProductNest:
    def __init__(self, gemm: Gemm) -> None:
        self.gemm, self.storage, self.span = gemm, gemm.storage, Span(gemm.name)
        self.kind = gemm.precision("C").kind
        self.zero = zero_of(self.kind)

    def body(self, rows: int, columns: int) -> tuple[Stmt, ...]:
        """At a ragged edge the last block moves back to overlap the one before, and stores the same values again."""
        gemm, span = self.gemm, self.span
        b, k = Var("b", "int"), Var("k", "int")
        top, left = self.corner("i", gemm.m, rows), self.corner("j", gemm.n, columns)
        clears, adds, stores = [], [], []
        for row, column in product(range(rows), range(columns)):
            i, j = self.apply("add", top, row), self.apply("add", left, column)
            total = Var(f"sum[{row},{column}]", self.kind)
            term = self.apply(for_kind("mul", self.kind), self.element("A", (b, i, k)), self.element("B", (b, k, j)))
            clears.append(Assign(total, self.zero, span))
            adds.append(Assign(total, self.apply(for_kind("add", self.kind), total, term), span))
            address = self.locate(self.storage["C"].layout, (b, i, j))[0]
            stores.append(Store("C", (address,), self.finished(total, (b, i, j)), span))
        block = (*clears, *self.loop("k", gemm.k, 1, adds), *stores)
        return self.loop("b", gemm.batch, 1, self.loop("i", gemm.m, rows, self.loop("j", gemm.n, columns, block)))

    def apply(self, op: str, *args: Expr | int | float) -> Expr:
        return scalar(op, *args, span=self.span)

    def corner(self, axis: str, size: int, step: int) -> Expr:
        return self.apply("min", Var(axis, "int"), size - step) if size % step else Var(axis, "int")

    def loop(self, axis: str, size: int, step: int, body: Sequence[Stmt]) -> tuple[Stmt, ...]:
        if size == step:
            return (Assign(Var(axis, "int"), Const(0), self.span), *body)
        return (For(axis, Const(0), Const(size), step, tuple(body), self.span),)

    def finished(self, total: Expr, at: Sequence[Expr]) -> Expr:
        """A sum after the epilogue."""
        for op, other in self.gemm.epilogue:
            total = self.apply(op, total, self.element(other, at) if isinstance(other, str) else other)
        return total

    def element(self, name: str, at: Sequence[Expr]) -> Expr:
        address, conditions = self.locate(self.storage[name].layout, at)
        value: Expr = Load(name, (address,), self.span)
        if self.gemm.precision(name).kind != self.kind:
            value = self.apply("itof" if self.kind == "float" else "ftoi", value)
        for inside in conditions:
            value = self.apply(for_kind("select", self.kind), inside, value, self.zero)
        return value

    def locate(self, layout: Layout, at: Sequence[Expr]) -> tuple[Expr, list[Expr]]:
        """An element's address, and the conditions under which it is no padding."""
        digits = []
        for index, parts in zip(at, layout.axes, strict=True):
            for place, digit in enumerate(parts):
                value = self.apply("div", index, prod(lower.size for lower in parts[place + 1 :]))
                digits.append((self.apply("rem", value, digit.size) if place else value, digit))
        conditions = []
        for number, border in enumerate(layout.borders):
            position = self.total(border.start, [(value, d.step) for value, d in digits if d.border == number])
            conditions += [self.apply("le", 0, position), self.apply("lt", position, border.limit)]
        return self.total(layout.offset, [(value, digit.stride) for value, digit in digits]), conditions

    def total(self, start: int, terms: list[tuple[Expr, int]]) -> Expr:
        products = [self.apply("mul", digit, times) for digit, times in terms if times]
        return reduce(lambda left, right: self.apply("add", left, right), products, self.apply("add", start, 0))
