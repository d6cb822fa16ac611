"""Space to depth: a product's row is cut in two, and a longer sum takes the place of those over a tap and a channel.

Each old term is found at its own place in the new sum. The copy of the filters has nothing written at any other place,
so the other terms are zeros.
"""

from msgspec.structs import replace

from meshloom.ir.graph import Operation
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.workload import Options, Workload
from meshloom.verify.findings import Findings, Refuted, require
from meshloom.verify.rewrites.unfolding import FINITE, IteratorForm, address, bounds, copied_from, with_their_copies
from meshloom.verify.steps import identical
from meshloom.verify.strides import is_one_to_one


def check(before: Workload, step: Rewrite, options: Options, findings: Findings) -> None:
    for old, new, copies, tensors in with_their_copies(before, step, findings):
        what = f"space to depth changes what '{old.name}' gives"
        if len(copies) != 1 or not old.is_contraction or old.combiner != "fadd":
            raise Refuted(what)
        ((name, copy),) = copies.items()
        require(tensors[name].precision == tensors[copied_from(copy, what).tensor].precision, what)
        place, row, tap, channel = map(int, step.witness[name])
        require(_has_the_same_terms(old, new, copy, place, row, tap, channel), what)
        findings.assume(FINITE)


def _has_the_same_terms(
    old: Operation, new: Operation, copy: Operation, place: int, row: int, tap: int, channel: int
) -> bool:
    """Both are written in the old iterators, with the row's cut in two: `row` and `row + 1`."""
    image, filters = old.reads[place].layout, old.reads[1 - place].layout
    (down,), rows, kinds = image.axes[row], new.sizes[row + 1], (*old.iterators[: row + 1], *old.iterators[row:])
    sizes = (*old.sizes[:row], old.sizes[row] // rows, rows, *old.sizes[row + 1 :])
    tap, channel = (axis + (axis > row) for axis in (tap, channel))
    depth, every = sizes[channel] if channel >= 0 else 1, range(len(sizes))

    def form(*factors: tuple[int, int]) -> IteratorForm:
        return 0, *(dict(factors).get(axis, 0) for axis in every)

    own = [form((axis, 1)) for axis in every]
    term = form((row + 1, depth * down.step), (tap, depth), (channel, 1))
    before = [*own[:row], form((row, rows), (row + 1, 1)), *own[row + 2 :]]
    now = [term if axis == tap else form() if axis == channel else own[axis] for axis in every]
    longest = depth * (down.step * (rows - 1) + sizes[tap])
    box = tuple(max(longest, new.sizes[tap]) if n == tap else 1 if n == channel else sizes[n] for n in every)
    summed = tap != channel and {kinds[axis] for axis in (tap, channel) if axis >= 0} == {"reduce"}
    if not summed or kinds[row] != "parallel" or down.step < 0 or old.sizes[row] % rows or new.sizes != box:
        return False
    reads = tuple(replace(ours, layout=theirs.layout) for ours, theirs in zip(new.reads, old.reads, strict=True))
    rest = replace(new, iterators=old.iterators, reads=reads, result=old.result)
    if new.iterators != kinds or not identical(rest, old) or any(each.lookup for each in reads):
        return False

    window, stored, source = new.reads[place].layout, new.reads[1 - place].layout, copy.reads[0].layout
    moving = [axis for axis in every if stored.axes[axis][0].stride or axis in (tap, channel)]
    copying = [own[axis] for axis in moving]
    if copy.sizes != tuple(sizes[axis] for axis in moving) or filters.borders or stored.borders or source.borders:
        return False
    apart = row + 1 in moving and is_one_to_one([(box[n], stored.axes[n][0].stride) for n in moving if n != channel])
    pairs = [(old.result, before, new.result, now), (image, before, window, now)]
    pairs += [(filters, before, source, copying), (stored, now, copy.result, copying)]
    same = all((a.tensor, address(a, x, sizes)) == (b.tensor, address(b, y, sizes)) for a, x, b, y in pairs)
    # A row is inside the image just where depth * row + channel is inside one that is so many times as tall.
    inside = {
        (tuple(depth * a + b for a, b in zip(at, form((channel, 1)), strict=True)), depth * limit)
        if at[1 + tap]
        else (at, limit)
        for at, limit in bounds(image, before, sizes)
    }
    return apart and same and inside == bounds(window, now, sizes)
