"""A layer while operators are still being fused into it."""

from collections.abc import Collection
from dataclasses import dataclass, field

from meshloom.ir import views
from meshloom.ir.layout import Digit, Layout
from meshloom.ir.views import Axis

Argument = str | int | float


@dataclass(frozen=True)
class Lookup:
    """A gather: the value `index`, below `limit` and counted from the end if negative, moves a read by `stride`."""

    index: str
    stride: int
    limit: int


@dataclass(frozen=True)
class Read:
    """An element of an earlier tensor for each of the draft's points. `view` has one axis; borders read as `fill`."""

    view: Layout
    fill: int | float = 0.0
    lookup: Lookup | None = None


@dataclass(frozen=True)
class Work:
    """A value at each point, or for each row. It is named as the tensor that holds it if anyone reads it.

    It is stored along `walk`, from `offset`. `op` is one of `ir.ops.OPS`, "product" or "copy".
    One that `reduces` combines its argument over each row.
    """

    op: str
    args: tuple[Argument, ...]
    walk: Axis
    per_row: bool = False
    reduces: bool = False
    offset: int = 0


@dataclass(eq=False)
class Draft:
    """Values over `size` points, which a reduction cuts into rows of `columns`.

    A product's points are the elements of its result, and its first value is the product of `factors`. `frame` views
    the points in the shape of what was reduced. A concatenation has `parts` and no points of its own.
    """

    name: str
    size: int
    columns: int = 1
    factors: tuple[Layout, Layout] | None = None
    frame: Layout | None = None
    reads: dict[str, Read] = field(default_factory=dict)
    works: dict[str, Work] = field(default_factory=dict)
    parts: list["Draft"] = field(default_factory=list)
    operators: dict[str, tuple[int, str]] = field(default_factory=dict)
    """For each value, the number and the operator of the node that made it."""

    @property
    def rows(self) -> int:
        return self.size // self.columns

    @property
    def product_shape(self) -> tuple[int, int, int]:
        assert self.factors
        (batch, m, _), (_, _, n) = (factor.shape for factor in self.factors)
        return batch, m, n

    def walk(self, per_row: bool) -> Axis:
        """The points as addresses in a dense tensor of one value for each point, or for each row."""
        return views.merged([Digit(self.rows, 1), Digit(self.columns, 0)] if per_row else [Digit(self.size, 1)])

    def walks(self) -> list[Axis]:
        """Every walk that one nest of loops must follow."""
        reads = [read.view.axes[0] for read in self.reads.values()]
        return [self.walk(per_row=True), *reads, *(work.walk for work in self.works.values())]

    def needed(self, wanted: Collection[Argument]) -> set[str]:
        """The values and reads that those `wanted` depend on, and themselves."""
        found = {name for name in (*self.works, *self.reads) if name in wanted}
        for name in reversed(self.works):
            if name in found:
                found.update(arg for arg in self.works[name].args if isinstance(arg, str))
        return found | {read.lookup.index for name, read in self.reads.items() if read.lookup and name in found}
