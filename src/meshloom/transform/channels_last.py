"""Images between grouped convolutions are stored with their channels last, so that a window moves whole runs of them.

Such a temporary holds `places` elements for each channel, one channel after another. It is stored transposed instead.
The change spreads from each grouped convolution to every temporary that shares its places through some operation.
"""

from collections import defaultdict

from msgspec.structs import replace

from meshloom.ir.graph import Graph, Operation
from meshloom.ir.layout import Digit, Layout
from meshloom.ir.rewrites import Rewrite


def channels_last(graph: Graph) -> Rewrite | None:
    """The witness has the `places` of each tensor that is transposed."""
    sizes = {each.name: each.size for each in graph.tensors if each.role == "temporary"}
    users, pending = defaultdict[str, list[Operation]](list), list[tuple[Operation, set[int]]]()
    for node in graph.nodes:
        for name in (*node.sources, *node.destinations):
            if not isinstance(node, Operation) or any(read.lookup for read in node.reads):
                sizes.pop(name, None)
            else:
                users[name].append(node)
        if isinstance(node, Operation) and (axes := _places_of_grouped(node)):
            pending.append((node, axes))
    transposed: dict[str, int] = {}
    while pending:
        operation, axes = pending.pop()
        for layout in operation.layouts:
            if (name := layout.tensor) in sizes and name not in transposed and (places := _places(layout, axes)):
                own = [(user, each) for user in users[name] for each in user.layouts if each.tensor == name]
                if not sizes[name] % places and all(_transposed(each, places, sizes[name]) for _, each in own):
                    transposed[name] = places
                    pending += [
                        (user, {n for n, (d,) in enumerate(each.axes) if d.stride % places}) for user, each in own
                    ]

    def stored(layout: Layout) -> Layout:
        return (
            layout.tensor in transposed and _transposed(layout, transposed[layout.tensor], sizes[layout.tensor])
        ) or layout

    nodes = (node.with_layouts(stored) if isinstance(node, Operation) else node for node in graph.nodes)
    notes = (f"{len(transposed)} images are stored with their channels last",)
    result = replace(graph, nodes=tuple(nodes))
    return (
        Rewrite("channels_last", result, notes, {name: (each,) for name, each in transposed.items()})
        if transposed
        else None
    )


def _places_of_grouped(operation: Operation) -> set[int]:
    """The iterators over a grouped convolution's places: its groups are a batch, and its windows overlap."""
    if not operation.is_contraction:
        return set()
    kept = [axis for axis, kind in enumerate(operation.iterators) if kind == "parallel"]
    strides = [[digit.stride for (digit,) in read.layout.axes] for read in operation.reads]
    for image, filters in (strides, strides[::-1]):
        groups = [axis for axis in kept if image[axis] and filters[axis]]
        places = {axis for axis in kept if not filters[axis]}
        taps = [(image[axis], size) for axis, size in enumerate(operation.sizes) if axis not in kept and image[axis]]
        if groups and any(image[axis] in range(step, step * size, step) for axis in places for step, size in taps):
            return places
    return set()


def _places(layout: Layout, axes: set[int]) -> int:
    """The elements of one channel, if these iterators all move within it; else 0."""
    strides = [digit.stride for (digit,) in layout.axes]
    within = max((strides[axis] for axis in axes), default=0)
    return min((each for each in strides if each > within > 0), default=0)


def _transposed(layout: Layout, places: int, size: int) -> Layout | None:
    """None unless each iterator moves either from channel to channel, or within one."""
    channels, first, reach = size // places, layout.offset, 0
    for number, border in enumerate(layout.borders):
        units = {digit.stride / digit.step for (digit,) in layout.axes if digit.border == number and digit.step}
        if len(units) != 1 or (unit := units.pop()) % 1 or not 0 < unit < places:
            return None
        first, reach = first - int(unit) * border.start, reach + int(unit) * (border.limit - 1)
    inner = [digit for (digit,) in layout.axes if digit.border < 0 and digit.stride % places]
    if any(digit.stride < 0 for digit in inner):
        return None
    channel, start = divmod(first, places)
    if start + reach + sum(digit.stride * (digit.size - 1) for digit in inner) >= places:
        return None

    def moved(digit: Digit) -> Digit:
        is_within_channel = digit.stride % places or digit.border >= 0
        return replace(digit, stride=digit.stride * channels if is_within_channel else digit.stride // places)

    axes = tuple((moved(digit),) for (digit,) in layout.axes)
    return replace(layout, axes=axes, offset=channel + (layout.offset - channel * places) * channels)
