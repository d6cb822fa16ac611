"""Reads a product, or a group of fused operations, as terms over matrices."""

from collections.abc import Mapping
from math import prod
from typing import NamedTuple

from msgspec.structs import replace

from meshloom.analysis.masks import visible_shares
from meshloom.design.cells import Argument, Immediate
from meshloom.errors import Refused
from meshloom.ir.function import Apply, Const, Expr, Var
from meshloom.ir.gemm import MAX_DIMENSION, Gemm
from meshloom.ir.gemm_graph import operand_tensors
from meshloom.ir.graph import Graph, Operation, index
from meshloom.ir.layout import Digit, Layout
from meshloom.ir.ops import OPS
from meshloom.ir.precision import Precision
from meshloom.ir.tensor import Tensor
from meshloom.mapping.rdu.folding import FoldedAxis, Folding, folded, folding_of, reordered, whole
from meshloom.mapping.rdu.terms import MatrixTerm, MatrixTerms

MAX_OPERATIONS = 128


class Group(NamedTuple):
    """Each of `results` is stored through its layout. `wide` says that integers need 64 bits. So many of its
    products work on scores that a mask hides in part. `formats` are those of the tensors that hold each term."""

    name: str
    tensors: tuple[Tensor, ...]
    results: dict[Layout, MatrixTerm]
    wide: bool = False
    masked_products: int = 0
    formats: Mapping[MatrixTerm, set[Precision]] = {}


def group_of(workload: Gemm | Graph, row_order: tuple[Digit, ...] = ()) -> Group:
    """Refuses a graph whose operations do not follow the rows of one matrix. `row_order` takes the rows in another
    order: its digits give their usual numbers."""
    return _of_gemm(workload) if isinstance(workload, Gemm) else _GraphReader(workload).group(row_order)


def _of_gemm(gemm: Gemm) -> Group:
    storage = gemm.storage
    values = {name: MatrixTerm("read", layout=operand.layout) for name, operand in storage.items()}
    last = MatrixTerm("product", (values["A"], values["B"]), depth=gemm.k, precision=gemm.precision("C"))
    for op, other in gemm.epilogue:
        last = MatrixTerm(
            op, (last, values[other] if isinstance(other, str) else MatrixTerm("scalar", scalar=Immediate(other)))
        )
    return Group(gemm.name, tuple(operand_tensors(gemm)), {storage["C"].layout: last})


def _refusal(why: str) -> Refused:
    return Refused(why, ["Fusion(product)"])


class _GraphReader:
    def __init__(self, graph: Graph) -> None:
        self.graph, self.terms = graph, MatrixTerms()
        self.tensors = graph.tensors_by_name
        self.operations = graph.operations
        self._formats: dict[MatrixTerm, set[Precision]] = {}
        self._values: dict[tuple[Layout, int], MatrixTerm] = {}

    def group(self, row_order: tuple[Digit, ...]) -> Group:
        graph, operations = self.graph, self.operations
        if len(operations) < len(graph.nodes) or not any(each.combiner for each in operations):
            raise _refusal("it is not a product or a reduction among other operations")
        if len(operations) > MAX_OPERATIONS:
            raise _refusal(f"it has over {MAX_OPERATIONS} operations")
        for each in operations:
            if "scan" in each.iterators or any(read.lookup or read.fill for read in each.reads):
                raise _refusal("work beside a product cannot scan, gather, or pad with other than zeros")
            if 0 in each.sizes:
                raise _refusal("an operation has no elements")
        frames, results = self._frames(row_order), {}
        for name in dict.fromkeys(each.result.tensor for each in operations):
            if self.tensors[name].role != "temporary":
                sizes = {each.result_size for each in operations if each.result.tensor == name}
                if name not in frames or sizes != {prod(frames[name].shape)}:
                    raise _refusal("a result has not one element for each of the product's")
                results[frames[name]] = self._value(frames[name], len(operations))
        if not results:
            raise _refusal("nothing is stored")
        if max(size for frame in results for size in frame.shape) > MAX_DIMENSION:
            raise _refusal(f"a side of its matrix is over {MAX_DIMENSION:,}")
        stored = tuple(tensor for tensor in graph.tensors if tensor.role != "temporary")
        wide = any(tensor.precision.bits == 64 for tensor in graph.tensors)
        fixed_masks = visible_shares(replace(graph, scalars=()))
        return Group(graph.name, stored, results, wide, len(fixed_masks), self._formats)

    def _frames(self, row_order: tuple[Digit, ...]) -> dict[str, Layout]:
        """Each tensor that follows from the last contraction, as a matrix like that contraction's result."""
        if not has_product(self.graph):
            return self._rows_of_a_nest()
        first = max(at for at, each in enumerate(self.operations) if _is_product(each))
        contraction = self.operations[first]
        made = {each.result.tensor for each in self.operations[:first]}
        batch, rows, columns = _product_axes(contraction, made)
        axes = batch, reordered(rows, row_order) if row_order else rows, columns
        frames = {contraction.result.tensor: folded(contraction.result, axes)}
        for each in self.operations[first + 1 :]:
            layouts = (read.layout for read in each.reads if read.layout.tensor in frames)
            for folding in filter(None, (folding_of(frames[layout.tensor], layout) for layout in layouts)):
                if "reduce" not in each.iterators and prod(_sizes(folding)) == each.result_size:
                    frames[each.result.tensor] = folded(each.result, folding)
                    break
        return frames

    def _rows_of_a_nest(self) -> dict[str, Layout]:
        """With no product, the tensors that are written at each point of a reduction, in the rows that it folds."""
        fold = next(each for each in self.operations if each.combiner)
        sides = ([at for at, each in enumerate(fold.iterators) if each == kind] for kind in ("parallel", "reduce"))
        axes = (), *(whole(side, fold.sizes) for side in sides)
        points = (each for each in self.operations if each.sizes == fold.sizes and not each.combiner)
        return {each.result.tensor: folded(each.result, axes) for each in points}

    def _value(self, matrix: Layout, before: int) -> MatrixTerm:
        """What the elements of `matrix` are once the first `before` operations have run."""
        at = max((at for at in range(before) if self.operations[at].result.tensor == matrix.tensor), default=-1)
        if (matrix, at) not in self._values:
            self._values[matrix, at] = self._made(matrix, at) if at >= 0 else self._read(matrix)
            self._formats.setdefault(self._values[matrix, at], set()).add(self.tensors[matrix.tensor].precision)
        return self._values[matrix, at]

    def _read(self, matrix: Layout) -> MatrixTerm:
        if self.tensors[matrix.tensor].role == "temporary":
            raise _refusal("a temporary is read before it is written")
        return self.terms.of(MatrixTerm("read", layout=matrix))

    def _made(self, matrix: Layout, at: int) -> MatrixTerm:
        operation = self.operations[at]
        if (folding := folding_of(matrix, operation.result)) is None:
            raise _refusal("a value is read in another order than it is made in")
        reduced = whole((axis for axis, kind in enumerate(operation.iterators) if kind == "reduce"), operation.sizes)
        if _is_product(operation) and (product := self._product(at, folding, reduced)):
            return product
        if not reduced:
            return self._body(at, folding)
        batch, rows, columns = folding
        if any(part.weight for part in columns) or OPS[operation.combiner].gives != "float":
            raise _refusal("a sum or a maximum does not run along the last product's rows")
        row = self._body(at, (batch, rows, reduced))
        return self.terms.of(MatrixTerm("fold", (row,), depth=_sizes((reduced,))[0], combiner=operation.combiner))

    def _product(self, at: int, folding: Folding, reduced: FoldedAxis) -> MatrixTerm | None:
        operation, (batch, rows, columns) = self.operations[at], folding
        for a, b in (operation.reads, operation.reads[::-1]):
            if not _moves(a.layout, columns) and not _moves(b.layout, rows):
                left = self._value(folded(a.layout, (batch, rows, reduced)), at)
                right = self._value(folded(b.layout, (batch, reduced, columns)), at)
                result, factor = (self.tensors[each.tensor].precision for each in (operation.result, a.layout))
                depth = _sizes((reduced,))[0]
                return self.terms.of(MatrixTerm("product", (left, right), depth=depth, precision=result, factor=factor))
        return None

    def _body(self, at: int, folding: Folding) -> MatrixTerm:
        operation, sizes = self.operations[at], self.operations[at].sizes
        values = {each.name: MatrixTerm("scalar", scalar=Argument(each.name, each.kind)) for each in self.graph.scalars}
        for axis in range(len(sizes)):
            values[index(axis).name] = MatrixTerm("position", layout=folded(operation.counting(axis), folding))
        for read in operation.reads:
            values[read.name] = self._value(folded(read.layout, folding), at)
        for step in operation.body:
            values[step.target.name] = self._expression(step.value, values)
        return values[operation.body[-1].target.name]

    def _expression(self, node: Expr, values: Mapping[str, MatrixTerm]) -> MatrixTerm:
        if isinstance(node, Var):
            return self.terms.of(values[node.name])
        if isinstance(node, Const):
            return self.terms.of(MatrixTerm("scalar", scalar=Immediate(node.value)))
        assert isinstance(node, Apply)
        return self.terms.of(MatrixTerm(node.op, tuple(self._expression(arg, values) for arg in node.args)))


def has_product(graph: Graph) -> bool:
    return any(map(_is_product, graph.operations))


def _is_product(operation: Operation) -> bool:
    """A sum of squares is a contraction too, but is better taken for a fold."""
    return operation.is_contraction and operation.reads[0].layout != operation.reads[1].layout


def _product_axes(contraction: Operation, made: set[str]) -> Folding:
    """An iterator that moves both factors is a batch, and one that moves a single factor gives rows or columns.

    A factor that the group has `made` has the rows. Else the first does, unless the result's neighbouring elements lie
    along them.
    """
    sizes, (first, second) = contraction.sizes, (read.layout for read in contraction.reads)
    strides = [abs(digit.stride) for (digit,) in contraction.result.axes]
    parallel = [axis for axis, kind in enumerate(contraction.iterators) if kind == "parallel" and sizes[axis] > 1]
    parts = whole(sorted(parallel, key=lambda axis: -strides[axis]), sizes)
    rows = tuple(part for part in parts if not _moves(second, (part,)))
    batch = tuple(part for part in parts if part not in rows and _moves(first, (part,)))
    columns = tuple(part for part in parts if part not in (*rows, *batch))
    swaps = second.tensor in made if made & {first.tensor, second.tensor} else columns and parts[-1] in rows
    return (batch, columns, rows) if swaps else (batch, rows, columns)


def _moves(layout: Layout, axis: FoldedAxis) -> bool:
    return any(digit.stride or digit.step for digit in folded(layout, (axis,)).axes[0])


def _sizes(folding: Folding) -> list[int]:
    return [prod(part.size for part in axis) for axis in folding]
