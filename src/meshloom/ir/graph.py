"""A graph of structured operations: what networks are read into, and what regular loop nests are raised to.

Nodes run in order, over tensors that are flat runs of elements. A node reads all its operands before it writes, and
leaves alone the elements that it does not address. So several nodes may each fill a part of one tensor.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from math import prod
from typing import Literal

from msgspec.structs import replace

from meshloom.errors import Span
from meshloom.ir.collective import Collective
from meshloom.ir.function import Apply, Assign, Function, Scalar, Var
from meshloom.ir.gemm import Gemm
from meshloom.ir.layout import Layout, strided
from meshloom.ir.record import Node, Record
from meshloom.ir.tensor import Tensor

IteratorKind = Literal["parallel", "reduce", "scan"]


class Lookup(Record, frozen=True):
    """A gather: the value of the earlier read `index` moves an address by `stride` for each unit. It must be below
    `limit`, and counts from there if it is negative."""

    index: str
    stride: int
    limit: int


class TensorRead(Record, frozen=True):
    """One element at each point of an operation, which its body knows as the variable `name`. Outside the layout's
    borders it is `fill`."""

    name: str
    layout: Layout
    fill: int | float = 0
    lookup: Lookup | None = None


class Operation(Node, frozen=True):
    """A scalar body at every point of a box: an element-wise map, a reduction, a contraction or a scan.

    Every layout has one axis for each of the `iterators`, and each axis is one digit, so addresses are affine. The
    body assigns each of its variables once, and has no loads. It may use the reads, the graph's scalars, and the
    iterators' values as `index(axis)`. Its last assignment gives the point's value.

    `result` has no borders, does not move along a reduce iterator, and is one to one on the others. The `combiner`, an
    operation that associates, folds the values over the reduce iterators, or gives their running total along a scan
    iterator. Floats are worked in fp32, and rounded to the tensor's format when they are stored.

    `name` and `operator` say where it came from, such as an ONNX node, and several operations may share them.
    """

    name: str
    iterators: tuple[IteratorKind, ...]
    reads: tuple[TensorRead, ...]
    body: tuple[Assign, ...]
    result: Layout
    combiner: str = ""
    operator: str = ""
    span: Span = Span()

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.result.shape

    @property
    def layouts(self) -> list[Layout]:
        """Its result's, and then each read's."""
        return [self.result, *(read.layout for read in self.reads)]

    def counting(self, axis: int) -> Layout:
        """The layout whose address is the value of that iterator."""
        return strided("", self.sizes, tuple(int(each == axis) for each in range(len(self.sizes))))

    @property
    def written(self) -> Layout:
        """The elements that it writes, each once: its `result` without the axes of reduce iterators."""
        axes = zip(self.result.axes, self.iterators, strict=True)
        return replace(self.result, axes=tuple(axis for axis, kind in axes if kind != "reduce"))

    @property
    def result_size(self) -> int:
        return prod(size for size, kind in zip(self.sizes, self.iterators, strict=True) if kind != "reduce")

    @property
    def fold_size(self) -> int:
        """How many points it folds into each."""
        return prod(size for size, kind in zip(self.sizes, self.iterators, strict=True) if kind == "reduce")

    @property
    def sources(self) -> tuple[str, ...]:
        """The tensors that it reads."""
        return tuple(dict.fromkeys(read.layout.tensor for read in self.reads))

    @property
    def destinations(self) -> tuple[str, ...]:
        return (self.result.tensor,)

    @property
    def is_contraction(self) -> bool:
        """Whether it sums the products of two reads, and does nothing else."""
        match self.body:
            case [Assign(value=Apply("fmul" | "mul" as op, (Var(a), Var(b))))] if "scan" not in self.iterators:
                plain = sorted(read.name for read in self.reads if not read.lookup and not read.fill)
                return self.combiner == op.replace("mul", "add") and plain == sorted((a, b)) and len(self.reads) == 2
        return False

    @property
    def macs(self) -> int:
        """Only a contraction's multiply-adds count."""
        return prod(self.sizes) if self.is_contraction else 0

    def with_layouts(self, change: Callable[[Layout], Layout]) -> "Operation":
        """With `change` applied to the layout of each read, and of the result."""
        reads = tuple(replace(read, layout=change(read.layout)) for read in self.reads)
        return replace(self, reads=reads, result=change(self.result))

    def on_tensors(self, names: Mapping[str, str]) -> "Operation":
        """With a new name for each of its tensors that is among the keys."""
        return self.with_layouts(lambda each: replace(each, tensor=names.get(each.tensor, each.tensor)))


class Call(Node, frozen=True):
    """Runs a program of its own: a loop that is no operation, a product, a group of fused operations, or a collective.

    `reads` and `writes` give the tensor behind each of the callee's operands, arrays or tensors that comes in or goes
    out; one that is written only in part is in both. The callee sees each in its own shape, and has the graph's
    scalars by their own names. Equal work on other tensors is an equal callee, which is mapped once.
    """

    name: str
    callee: "Gemm | Function | Graph | Collective"
    reads: dict[str, str]
    writes: dict[str, str]
    operators: tuple[str, ...] = ()

    @property
    def sources(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.reads.values()))

    @property
    def destinations(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(self.writes.values()))

    @property
    def bindings(self) -> dict[str, str]:
        """The tensor behind each of the callee's names."""
        return self.reads | self.writes

    @property
    def sends(self) -> bool:
        """Whether it ends a stage of a pipeline over several chips."""
        return isinstance(self.callee, Collective) and self.callee.kind == "send"

    @property
    def macs(self) -> int:
        return 0 if isinstance(self.callee, Function) else self.callee.macs


class Graph(Node, frozen=True):
    """A program as a list of operations and calls. `scalars` are parameters that the host sets.

    The nodes of an `independent` graph, such as a layer list, share no tensor, and each has the memory to itself.
    """

    name: str
    tensors: tuple[Tensor, ...]
    nodes: tuple[Operation | Call, ...]
    scalars: tuple[Scalar, ...] = ()
    independent: bool = False

    @property
    def macs(self) -> int:
        return sum(node.macs for node in self.nodes)

    @property
    def tensors_by_name(self) -> dict[str, Tensor]:
        """A new dictionary each time."""
        return {tensor.name: tensor for tensor in self.tensors}

    @property
    def operations(self) -> list[Operation]:
        return [node for node in self.nodes if isinstance(node, Operation)]

    @property
    def calls(self) -> list[Call]:
        return [node for node in self.nodes if isinstance(node, Call)]

    def user_counts(self) -> Counter[str]:
        """How many nodes read or write each tensor."""
        return Counter(name for node in self.nodes for name in {*node.sources, *node.destinations})

    def writer_counts(self) -> Counter[str]:
        return Counter(name for node in self.nodes for name in node.destinations)

    def spans_of_use(self) -> dict[str, range]:
        """The nodes from each tensor's first use to its last."""
        spans: dict[str, range] = {}
        for number, node in enumerate(self.nodes):
            for name in (*node.sources, *node.destinations):
                spans[name] = range(spans[name].start if name in spans else number, number + 1)
        return spans

    def pruned(self) -> "Graph":
        """Without the temporaries that no node uses."""
        used = self.spans_of_use()
        return replace(self, tensors=tuple(t for t in self.tensors if t.name in used or t.role != "temporary"))


def index(axis: int) -> Var:
    """The value of an operation's iterator number `axis`, in its body."""
    return Var(f"#{axis}", "int")
