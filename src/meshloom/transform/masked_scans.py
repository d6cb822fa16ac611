"""A running total as a reduction over the whole axis, in which the elements after the present one count for nothing.

It does more work, but no step waits for another, so a chip that only maps and reduces can run it.
"""

from msgspec.structs import replace

from meshloom.ir import walk
from meshloom.ir.function import Apply, Assign, Const, Var
from meshloom.ir.graph import Graph, IteratorKind, Operation, index
from meshloom.ir.layout import Digit, Layout
from meshloom.ir.ops import IDENTITIES, for_kind
from meshloom.ir.rewrites import Rewrite

LONGEST = 8192
"""The work grows with the square of the axis, so a longer scan is left as it is."""


def masked_scans(graph: Graph) -> Rewrite | None:
    nodes = tuple(_masked(node) if isinstance(node, Operation) else node for node in graph.nodes)
    changed = (new for old, new in zip(graph.nodes, nodes, strict=True) if old is not new)
    notes = tuple(f"the running total of '{each.name}' is a masked reduction" for each in changed)
    return Rewrite("masked_scans", replace(graph, nodes=nodes), notes) if notes else None


def _masked(scan: Operation) -> Operation:
    if scan.iterators.count("scan") != 1 or "reduce" in scan.iterators or scan.combiner not in IDENTITIES:
        return scan
    axis, added, last = scan.iterators.index("scan"), index(len(scan.iterators)), scan.body[-1].target
    if scan.sizes[axis] > LONGEST:
        return scan
    still = (Digit(scan.sizes[axis], 0),)

    def moved(layout: Layout) -> Layout:
        return replace(layout, axes=(*layout.axes[:axis], still, *layout.axes[axis + 1 :], layout.axes[axis]))

    body = [replace(step, value=walk.substitute(step.value, {index(axis).name: added})) for step in scan.body]
    counts = Apply("le", (added, index(axis)), scan.span)
    term = Apply(for_kind("select", last.kind), (counts, last, Const(IDENTITIES[scan.combiner])), scan.span)
    kinds: list[IteratorKind] = ["parallel"] * len(scan.iterators)
    return replace(
        scan,
        iterators=(*kinds, "reduce"),
        reads=tuple(replace(read, layout=moved(read.layout)) for read in scan.reads),
        body=(*body, Assign(Var(f"{last.name} so far", last.kind), term, scan.span)),
        result=replace(scan.result, axes=(*scan.result.axes, still)),
    )
