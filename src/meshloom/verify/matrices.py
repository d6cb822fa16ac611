"""What a product, or a graph round one, says that each matrix of elements is.

A matrix is a layout with the axes [batch, rows, columns]. Its value is a number, and equal expressions get the same
one. A design is asked nothing but the matrices that it stores: the rest follows backwards from those.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

from meshloom.ir.function import Apply, Const, Expr, Var
from meshloom.ir.gemm import Gemm
from meshloom.ir.graph import Graph, Operation, index
from meshloom.ir.layout import Digit, Layout
from meshloom.ir.ops import OPS
from meshloom.ir.precision import AccPolicy, Precision
from meshloom.ir.tensor import Tensor
from meshloom.verify.findings import Refuted, Undecided, require
from meshloom.verify.strides import is_one_to_one, merged_digits

MAX_OPERATIONS = 128

Walk = list[list[tuple[int, int, int]]]
"""A matrix's way through an operation's points. Each digit of each axis has its size, the iterator that it moves, and
by how much."""


class Contraction(NamedTuple):
    value: int
    depth: int
    accumulator: Precision


class Matrices:
    """`tensors` are those that come in or go out, and `written` names the ones that change. `contractions` has each
    product that a stored matrix needs, by its factors."""

    def __init__(self, workload: Gemm | Graph) -> None:
        self._workload = workload
        self._numbers: dict[tuple[object, ...], int] = {}
        self.keys: list[tuple[object, ...]] = []
        """What each number stands for."""
        self.folds: dict[tuple[str, int], tuple[int, int]] = {}
        """By its combiner and its argument, each fold's value and the length of its rows."""
        self.roundings: set[tuple[int, Precision]] = set()
        """The factors, and the formats that the workload multiplies them in."""
        self._values: dict[tuple[Layout, int], int] = {}
        self._formats: dict[int, set[Precision]] = defaultdict(set)
        self.contractions: dict[tuple[int, int], Contraction] = {}
        self.skips = False
        """Whether a proof has left masked columns out."""
        self.reads: dict[int, Layout] = {}
        if isinstance(workload, Gemm):
            self._operations: list[Operation] = []
            self._all = {
                name: Tensor(name, workload.precision(name), operand.shape, "output" if name == "C" else "input")
                for name, operand in workload.storage.items()
            }
            self.written = {"C"}
        else:
            self._operations = workload.operations
            if len(workload.nodes) > min(len(self._operations), MAX_OPERATIONS):
                raise Undecided(f"the graph has calls, or over {MAX_OPERATIONS} operations")
            self._all = workload.tensors_by_name
            changed = {operation.result.tensor for operation in self._operations}
            self.written = {name for name in changed if self._all[name].role != "temporary"}
        self.tensors = {name: tensor for name, tensor in self._all.items() if tensor.role != "temporary"}

    def number(self, *key: object) -> int:
        if key not in self._numbers:
            self._numbers[key] = len(self.keys)
            self.keys.append(key)
        return self._numbers[key]

    def literal(self, value: float) -> int:
        return self.number("literal", repr(value))

    def applied(self, op: str, args: Sequence[int]) -> int:
        if op == "copy":
            return args[0]
        return self.number(op, *(sorted(args) if OPS[op].commutes and OPS[op].func != "FCmp" else args))

    def position(self, layout: Layout) -> int:
        return self.number("position", simplest(layout))

    def read(self, layout: Layout) -> int:
        """Elements of a tensor as they are when the workload starts."""
        value = self.number("read", simplest(layout))
        self.reads[value] = simplest(layout)
        self._formats[value].add(self.tensors[layout.tensor].precision)
        return value

    def may_hold(self, value: int, held: Precision) -> bool:
        """Whether a buffer of that format rounds the value no more than the workload may."""
        formats, op = self._formats[value], self.keys[value][0]
        if not formats and op in OPS:
            return held.bits >= 32 and held.is_float == (OPS[str(op)].gives == "float")
        wide = held.bits >= 32 and all(each.is_float == held.is_float and each.bits <= held.bits for each in formats)
        return formats == {held} or (wide and bool(formats))

    def stored(self, matrix: Layout) -> int:
        """What the workload leaves in `matrix`, which must be just the elements of its tensor that it writes."""
        matrix, workload = simplest(matrix), self._workload
        require(len(matrix.axes) == 3 and matrix.tensor in self.written, "is not a result as the workload lays it out")
        if isinstance(workload, Gemm):
            require(matrix == simplest(workload.storage["C"].layout), "is not C as the workload lays it out")
            return self._of_gemm(workload)
        require(_is_one_to_one(matrix), "has two elements at one address")
        for operation in self._operations:
            if operation.result.tensor == matrix.tensor:
                _walk(matrix, operation)
                points = prod(size for size, kind in _iterators(operation) if kind == "parallel")
                require(points == prod(matrix.shape), f"lacks elements that '{operation.name}' writes")
        return self._value(matrix, len(self._operations))

    def _of_gemm(self, gemm: Gemm) -> int:
        logical = {"A": (gemm.m, gemm.k), "B": (gemm.k, gemm.n)}
        for name, operand in gemm.storage.items():
            shape = (gemm.batch, *logical.get(name, (gemm.m, gemm.n)))
            require(
                operand.layout.shape == shape, f"is of a workload that lays {name} out in another shape than {shape}"
            )
        values = {name: self.read(operand.layout) for name, operand in gemm.storage.items() if name != "C"}
        last = self._product(values["A"], values["B"], gemm.k, gemm.precision("C"))
        self._formats[last].add(gemm.accumulator.interm_precision)
        for op, other in gemm.epilogue:
            last = self.applied(op, [last, values[other] if isinstance(other, str) else self.literal(other)])
        return last

    def _product(self, a: int, b: int, depth: int, result: Precision) -> int:
        accumulator = AccPolicy.for_result(result).interm_precision
        found = Contraction(self.number("product", a, b, depth), depth, accumulator)
        if self.contractions.setdefault((a, b), found) != found:
            raise Undecided("is made from two products of the same factors")
        return found.value

    def _value(self, matrix: Layout, before: int) -> int:
        """Once the first `before` operations have run."""
        writers = [at for at in range(before) if self._operations[at].result.tensor == matrix.tensor]
        if not writers:
            if matrix.tensor not in self.tensors:
                raise Undecided(f"is made from '{matrix.tensor}' before that is written")
            return self.read(matrix)
        if (matrix, writers[-1]) not in self._values:
            value = self._values[matrix, writers[-1]] = self._made(matrix, writers[-1])
            self._formats[value].add(self._all[matrix.tensor].precision)
        return self._values[matrix, writers[-1]]

    def _made(self, matrix: Layout, at: int) -> int:
        operation = self._operations[at]
        batch, rows, columns = _walk(matrix, operation)
        reduced = [(size, axis, 1) for axis, (size, kind) in enumerate(_iterators(operation)) if kind == "reduce"]
        depth = prod(size for size, _, _ in reduced)
        if operation.is_contraction and operation.reads[0].layout != operation.reads[1].layout:
            for a, b in (operation.reads, operation.reads[::-1]):
                if _is_still(a.layout, columns) and _is_still(b.layout, rows):
                    left = self._value(_along(a.layout, [batch, rows, reduced]), at)
                    right = self._value(_along(b.layout, [batch, reduced, columns]), at)
                    self.roundings.add((left, self._all[a.layout.tensor].precision))
                    value = self._product(left, right, depth, self._all[matrix.tensor].precision)
                    rounded = self.number("rounded", left, self._all[a.layout.tensor].precision)
                    self.contractions[rounded, right] = self.contractions[left, right]
                    return value
        if not reduced:
            return self._body(at, [batch, rows, columns])
        if any(by for _, _, by in columns):
            raise Undecided(f"is made from '{operation.name}', which is no product, and no total of each row")
        key = operation.combiner, self._body(at, [batch, rows, reduced])
        fold = self.number("fold", *key, depth), depth
        if self.folds.setdefault(key, fold) != fold:
            raise Undecided("is made from totals of one value over rows of different lengths")
        return fold[0]

    def _body(self, at: int, walk: Walk) -> int:
        operation, graph = self._operations[at], self._workload
        assert isinstance(graph, Graph)
        values = {scalar.name: self.number("scalar", scalar.name) for scalar in graph.scalars}
        for axis in range(len(operation.iterators)):
            values[index(axis).name] = self.position(_along(operation.counting(axis), walk))
        values |= {read.name: self._value(_along(read.layout, walk), at) for read in operation.reads}
        for step in operation.body:
            values[step.target.name] = self._expression(step.value, values)
        return values[operation.body[-1].target.name]

    def _expression(self, node: Expr, values: Mapping[str, int]) -> int:
        match node:
            case Var(name):
                return values[name]
            case Const(value):
                return self.literal(value)
            case Apply(op, args) if op in OPS and len(args) == len(OPS[op].takes):
                return self.applied(op, [self._expression(arg, values) for arg in args])
        raise Refuted("is made from an expression that means nothing")


def simplest(layout: Layout) -> Layout:
    """The one way to write a layout: no digit has one value, and none carries on where the next leaves off."""

    def plain(digit: Digit) -> Digit:
        return digit if digit.border >= 0 and digit.step else Digit(digit.size, digit.stride)

    axes = tuple(merged_digits(map(plain, axis)) for axis in layout.axes)
    return Layout(layout.tensor, axes, layout.offset, layout.borders)


def _iterators(operation: Operation) -> list[tuple[int, str]]:
    return list(zip(operation.sizes, operation.iterators, strict=True))


def _is_one_to_one(layout: Layout) -> bool:
    digits = ((digit.size, digit.stride) for digit in simplest(layout).digits)
    return is_one_to_one(digits) and not layout.borders


def _along(layout: Layout, walk: Walk) -> Layout:
    def digit(size: int, iterator: int, by: int) -> Digit:
        own = layout.axes[iterator][0] if by else Digit(1, 0)
        return Digit(size, own.stride * by, own.border, own.step * by)

    axes = tuple(tuple(digit(*each) for each in axis) for axis in walk)
    return simplest(Layout(layout.tensor, axes, layout.offset, layout.borders))


def _is_still(layout: Layout, axis: list[tuple[int, int, int]]) -> bool:
    return not any(digit.stride or digit.step for digit in _along(layout, [axis]).axes[0])


def _walk(matrix: Layout, operation: Operation) -> Walk:
    """The points of the operation that write `matrix`. They are guessed from the strides, and then checked."""
    result, sizes = operation.result, operation.sizes
    layouts = (result, *(read.layout for read in operation.reads))
    regular = all(each.shape == sizes and all(len(axis) == 1 for axis in each.axes) for each in layouts)
    require(regular and len(sizes) == len(operation.iterators), f"is made from the ill-formed '{operation.name}'")
    if "scan" in operation.iterators or any(read.lookup or read.fill for read in operation.reads):
        raise Undecided(f"is made from '{operation.name}', which scans, gathers or fills")
    parallel = [(size, at, 1) for at, (size, kind) in enumerate(_iterators(operation)) if kind == "parallel"]
    others = [(size, at, 1) for at, (size, kind) in enumerate(_iterators(operation)) if kind != "parallel"]
    apart = _is_one_to_one(_along(result, [parallel])) and _is_still(result, others)
    require(apart, f"is made from '{operation.name}', whose results overlap")
    strides = sorted((abs(result.axes[at][0].stride), at) for size, at, _ in parallel if size > 1)
    walk: Walk = [[] for _ in matrix.axes]
    for found, axis in zip(walk, matrix.axes, strict=True):
        for digit in reversed(axis):
            done = 1
            while done < digit.size:
                stride, left = digit.stride * done, digit.size // done
                at = next((at for own, at in reversed(strides) if own <= abs(stride)), 0)
                by = stride // result.axes[at][0].stride if strides and strides[0][0] <= abs(stride) else 0
                size = min(left, max(2, (sizes[at] - 1) // by + 1)) if by > 0 else left
                found.insert(0, (size, at, by))
                done *= size
    digits = [digit for axis in walk for digit in axis]
    inside = all(by >= 0 for _, _, by in digits) and all(
        sum(by * (size - 1) for size, own, by in digits if own == at) < sizes[at] for at in range(len(sizes))
    )
    require(inside and _along(result, walk) == matrix, f"is not in an order in which '{operation.name}' writes")
    return walk
