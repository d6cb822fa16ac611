"""Values as matrices [batch, rows, columns]: what a group's results are made from."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass

from meshloom.design.cells import Argument, Immediate
from meshloom.ir.layout import Layout
from meshloom.ir.ops import OPS
from meshloom.ir.precision import Precision


@dataclass(frozen=True, eq=False)
class MatrixTerm:
    """`op` is an operation of `ir.ops.OPS` or "copy", on each element of `args`; or else one of these.

    read        the elements that `layout` addresses
    position    the addresses themselves, which stand for an iterator's values
    scalar      `scalar`, everywhere
    product     the matrix product of its two arguments, over `depth` terms, for a tensor of `precision`. The first
                is in the format `factor`
    fold        each row of its argument, `depth` long, combined by `combiner` and repeated in every column
    accumulate  the cell that makes a fold
    """

    op: str
    args: tuple["MatrixTerm", ...] = ()
    layout: Layout | None = None
    scalar: Immediate | Argument | None = None
    depth: int = 0
    precision: Precision | None = None
    factor: Precision | None = None
    combiner: str = ""

    @property
    def is_cell(self) -> bool:
        return self.op in OPS or self.op in ("copy", "accumulate")


class MatrixTerms:
    """Makes terms, and gives equal ones the same object."""

    def __init__(self) -> None:
        self._made: dict[tuple[object, ...], MatrixTerm] = {}

    def of(self, term: MatrixTerm) -> MatrixTerm:
        # A literal goes by its text, since 0 == 0.0 == -0.0.
        key = term.op, term.args, term.layout, repr(term.scalar), term.depth, term.precision, term.combiner
        return self._made.setdefault(key, term)


def upstream(results: Iterable[MatrixTerm], stops: Collection[MatrixTerm] = ()) -> list[MatrixTerm]:
    """The terms that the results are worked out from by cells, each after its arguments. Nothing is followed past a
    term that is no cell, or that is in `stops`."""
    found: dict[MatrixTerm, None] = {}
    pending = [(term, False) for term in reversed(list(results))]
    while pending:
        term, ready = pending.pop()
        if ready or not term.is_cell or term in stops:
            found.setdefault(term)
        elif term not in found:
            pending += [(term, True), *((arg, False) for arg in reversed(term.args))]
    return list(found)
