"""The floor plan: every site of the chip, the units on them, the routes, and the load on each link."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from math import ceil, hypot

from meshloom.design.design import Design
from meshloom.report.html.parts import Drawing, Figure, Shape, box, line, number, shape, shortened
from meshloom.report.html.usage import Link, Usage, Wire, usage
from meshloom.report.text import counted
from meshloom.target.graph import ResourceGraph

PITCH = 60
"""The distance between neighbouring switches. Sizes below are in the same units."""
LANE = 5
SHADES = 4
MAX_NAMED_UNITS = 600
MAX_TRACED_LINKS = 2000

_KINDS = {
    "pcu": ("compute", "PCU"),
    "pmu": ("memory", "PMU"),
    "ag": ("edge", "address generator"),
    "core": ("compute", "core"),
    "bank": ("edge", "DRAM bank"),
    "element": ("compute", "element"),
}


def floor_plan(design: Design) -> Figure:
    used, graph = usage(design), design.target.graph
    plan, traced = _Plan(graph), _longest(used.wires)
    top = used.budget or max(used.loads.values(), default=1)
    shades = defaultdict[int, list[Link]](list)
    for link, load in used.loads.items():
        shades[ceil(SHADES * min(load, top) / top)].append(link)
    shapes = [
        shape("path", "mesh", d=plan.mesh()),
        shape("path", "pin", d="".join(map(plan.pin, sorted({pin for wire in used.wires for pin in wire.pins})))),
        *(shape("path", f"link load{shade}", d="".join(map(plan.link, shades[shade]))) for shade in sorted(shades)),
        shape("path", "arrow", d="".join(map(plan.arrow, used.loads)) if used.labels else ""),
        *plan.units(used),
        *(shape("path", "wire", tip=_describe(wire), d=plan.wire(wire)) for wire in traced),
    ]
    kinds = Counter(site.kind for site in graph.sites)
    legend = [_KINDS[kind] for kind in kinds] + [("idle", "unused")] * (len(used.units) < len(graph.sites))
    for shade in sorted(shades):
        least, most = (pick(used.loads[link] for link in shades[shade]) for pick in (min, max))
        legend.append((f"link load{shade}", f"{least} to " * (least < most) + counted(most, used.noun)))
    note = used.note
    if traced:
        note += "Point at a route to follow it" + f" (the {len(traced)} longest)" * (traced != used.wires) + "."
    drawing = Drawing(plan.width, plan.height, shapes)
    return Figure(
        "plan", "Floor plan", "placed and routed", _sentence(used, graph), [drawing], legend=legend, note=note
    )


def _sentence(used: Usage, graph: ResourceGraph) -> str:
    taken = Counter(graph.sites[site].kind for site in used.units)
    units = ", ".join(f"{taken[k]:,} of {counted(graph.count(k), _KINDS[k][1])}" for k in _KINDS if taken[k])
    text, busiest = f"It takes {units or 'no unit'}.", max(used.loads.values(), default=0)
    if not busiest:
        return f"{text} No link is in use, so the network limits nothing."
    if used.budget is None:
        return f"{text} Links are shared, and up to {counted(busiest, used.noun)} divide one link's bandwidth."
    if full := sum(load >= used.budget for load in used.loads.values()):
        return f"{text} Of the chip's {len(graph.links):,} links, {full:,} have no room left."
    return f"{text} No link is full: the busiest has {busiest} of {counted(used.budget, used.noun)}."


def _longest(wires: list[Wire]) -> list[Wire]:
    """All the wires, or else the longest ones, with the short ones last so that they are drawn on top."""
    if sum(len(wire.links) + len(wire.pins) for wire in wires) <= MAX_TRACED_LINKS:
        return wires
    kept, room = [], MAX_TRACED_LINKS
    for wire in sorted(wires, key=lambda wire: -len(wire.links)):
        if (room := room - len(wire.links) - len(wire.pins)) < 0:
            break
        kept.append(wire)
    return kept


def _describe(wire: Wire) -> str:
    return f"{wire.name}: {counted(len(wire.links), 'link')}, {counted(len(wire.pins), 'unit')}"


class _Plan:
    """Where things are drawn."""

    def __init__(self, graph: ResourceGraph) -> None:
        places = [(site.x, site.y) for site in graph.sites] + list(graph.switches)
        xs, ys = zip(*places, strict=True)
        left, top = min(xs) - 0.5, min(ys) - 0.5
        placed = [(PITCH * (x - left), PITCH * (y - top)) for x, y in places]
        self.graph, self.sites, self.switches = graph, placed[: len(graph.sites)], placed[len(graph.sites) :]
        self.width, self.height = PITCH * (max(xs) + 0.5 - left), PITCH * (max(ys) + 0.5 - top)

    def mesh(self) -> str:
        xs, ys = (sorted(set(each)) for each in zip(*self.switches, strict=True))
        return "".join([line((x, ys[0]), (x, ys[-1])) for x in xs] + [line((xs[0], y), (xs[-1], y)) for y in ys])

    def heading(self, link: Link) -> tuple[float, float, bool]:
        """The direction in which a link leaves, and whether it goes round the back of a torus."""
        (x0, y0), (x1, y1) = (self.switches[end] for end in link)
        length = hypot(x1 - x0, y1 - y0) or 1
        wraps = length > 1.5 * PITCH
        sign = -1 if wraps else 1
        return sign * (x1 - x0) / length, sign * (y1 - y0) / length, wraps

    def link(self, link: Link) -> str:
        """Traffic keeps to the right, so both directions show. A link that wraps is two stubs."""
        (x0, y0), (x1, y1) = (self.switches[end] for end in link)
        dx, dy, wraps = self.heading(link)

        def stroke(x: float, y: float, reach: float) -> str:
            return line((x - LANE * dy, y + LANE * dx)) + (f"h{number(reach * dx)}" if dx else f"v{number(reach * dy)}")

        return stroke(x0, y0, PITCH / 2) + stroke(x1, y1, -PITCH / 2) if wraps else stroke(x0, y0, PITCH)

    def arrow(self, link: Link) -> str:
        (x, y), (dx, dy, _) = self.switches[link[0]], self.heading(link)
        corners = ((PITCH / 2 - 3, LANE - 2), (PITCH / 2, LANE), (PITCH / 2 - 3, LANE + 2))
        return line(*((x + ahead * dx - aside * dy, y + ahead * dy + aside * dx) for ahead, aside in corners))

    def pin(self, pin: Link) -> str:
        site, switch = self.sites[pin[0]], self.switches[pin[1]]
        return "" if site == switch else line(site, switch)

    def wire(self, wire: Wire) -> str:
        return "".join([*map(self.link, wire.links), *map(self.pin, wire.pins)])

    def units(self, used: Usage) -> Iterator[Shape]:
        """On a large chip, units of one kind are one shape, and so have no names."""
        side = 36 if used.labels else 32
        merged = defaultdict[str, list[str]](list)
        for index, (site, (x, y)) in enumerate(zip(self.graph.sites, self.sites, strict=True)):
            style, noun = _KINDS[site.kind]
            outline = box(x - side / 2, y - side / 2, side, side)
            if index in used.units and len(used.units) <= MAX_NAMED_UNITS:
                faint = " relay" if used.labels.get(index) == [] else ""
                yield shape("path", f"unit {style}{faint}", tip=f"{noun}: {used.units[index]}", d=outline)
            else:
                merged[f"unit {style}" if index in used.units else "idle"].append(outline)
        yield from (shape("path", style, d="".join(outlines)) for style, outlines in merged.items())
        for index, words in used.labels.items():
            (x, y), shown = self.sites[index], words if len(words) <= 4 else [*words[:3], f"+{len(words) - 3}"]
            for row, word in enumerate(shown):
                yield shape("text", "op middle", shortened(word, 8), x=x, y=y + 8.5 * (row - len(shown) / 2) + 6.5)
