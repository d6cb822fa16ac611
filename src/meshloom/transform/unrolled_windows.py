"""The maximum or minimum of a small window is written out, with a read for each tap, so no running value is stored."""

from functools import reduce
from itertools import product

from msgspec.structs import replace

from meshloom.ir.function import Apply, Assign, Expr, Var
from meshloom.ir.graph import Graph, Operation
from meshloom.ir.layout import Layout
from meshloom.ir.rewrites import Rewrite

MAX_TAPS = 9


def unrolled_windows(graph: Graph, aligned: int) -> Rewrite | None:
    """Only where each tap is a whole run of a multiple of `aligned` channels."""
    pools = [node for node in graph.operations if _is_pool(node, aligned)]
    nodes = tuple(_unrolled(node) if isinstance(node, Operation) and node in pools else node for node in graph.nodes)
    notes = tuple(f"'{each.name}' reads its {each.fold_size} taps at once" for each in pools)
    return Rewrite("unrolled_windows", replace(graph, nodes=nodes), notes) if pools else None


def _is_pool(fold: Operation, aligned: int) -> bool:
    if fold.combiner not in ("fmax", "fmin") or "scan" in fold.iterators or not 1 < fold.fold_size <= MAX_TAPS:
        return False
    match fold.reads, fold.body:
        case [read], [Assign(value=Var(name))] if name == read.name and not read.lookup:
            digits = zip(read.layout.axes, fold.iterators, strict=True)
            runs = [d for (d,), kind in digits if kind == "parallel" and d.stride == 1 and d.border < 0]
            return read.layout.tensor != fold.result.tensor and any(not each.size % aligned for each in runs)
    return False


def _unrolled(fold: Operation) -> Operation:
    (read,), taps = fold.reads, [axis for axis, kind in enumerate(fold.iterators) if kind == "reduce"]
    places = product(*(range(fold.sizes[axis]) for axis in taps))
    layouts = (_at(read.layout, dict(zip(taps, place, strict=True))) for place in places)
    reads = tuple(replace(read, name=f"tap{number}", layout=layout) for number, layout in enumerate(layouts))
    values: list[Expr] = [Var(each.name, "float") for each in reads]
    value = reduce(lambda so_far, tap: Apply(fold.combiner, (so_far, tap), fold.span), values)
    return replace(
        fold,
        iterators=("parallel",) * len(fold.written.axes),
        reads=reads,
        body=(Assign(Var("v", "float"), value, fold.span),),
        result=fold.written,
        combiner="",
    )


def _at(layout: Layout, fixed: dict[int, int]) -> Layout:
    """Without the axes that are `fixed` at an index."""
    offset, borders = layout.offset, list(layout.borders)
    for axis, at in fixed.items():
        (digit,) = layout.axes[axis]
        offset += at * digit.stride
        if digit.border >= 0:
            borders[digit.border] = replace(borders[digit.border], start=borders[digit.border].start + at * digit.step)
    axes = tuple(axis for number, axis in enumerate(layout.axes) if number not in fixed)
    return Layout(layout.tensor, axes, offset, tuple(borders))
