"""The floor plan: every site of the chip, the units on them, the routes, and the load on each link."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from math import ceil, floor, hypot

from meshloom.design.design import Design
from meshloom.errors import abridged
from meshloom.report.html.parts import Drawing, Figure, Shape, box, line, number, shape, shortened
from meshloom.report.html.usage import DrawnNet, Usage, usage
from meshloom.report.words import counted
from meshloom.target.graph import Link, ResourceGraph

PITCH = 60
"""The distance between neighbouring switches. Sizes below are in the same units."""
LANE = 5
SHADES = 4
MAX_LISTED_NETS = 12
LABELLED_ZOOM = 1.35
"""Pixels to a unit at which the words on an element can still be read."""
REGION_STYLES = 4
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
    plan, traced = _FloorPlan(graph), _longest(used.wires)
    top = used.budget or max(used.loads.values(), default=1)
    shades = defaultdict[int, list[Link]](list)
    for link, load in used.loads.items():
        shades[ceil(SHADES * min(load, top) / top)].append(link)
    busiest = [link for link, _ in used.loads.most_common(1)]
    shapes = [
        shape("path", "mesh", d=plan.mesh()),
        shape("path", "pin", d="".join(map(plan.pin, sorted({pin for wire in used.wires for pin in wire.pins})))),
        *(shape("path", f"link load{shade}", d="".join(map(plan.link, shades[shade]))) for shade in sorted(shades)),
        shape("path", "arrow", d="".join(map(plan.arrow, used.loads)) if used.labels else ""),
        *(shape("path", "wire", tip=_describe(wire), d=plan.wire(wire)) for wire in traced),
        *plan.units(used),
        *(shape("path", "busiest", tip=_busiest(used, graph), d=plan.ring(link)) for link in busiest),
    ]
    kinds = Counter(site.kind for site in graph.sites)
    legend = [_KINDS[kind] for kind in kinds] + ([("idle", "unused")] if len(used.units) < len(graph.sites) else [])
    for shade in sorted(shades):
        least, most = (pick(used.loads[link] for link in shades[shade]) for pick in (min, max))
        legend.append((f"link load{shade}", (f"{least} to " if least < most else "") + counted(most, used.noun)))
    if busiest:
        legend.append(("busiest", "the most loaded link"))
    legend += [(f"region{n % REGION_STYLES}", f"region {n}: {name}") for n, name in enumerate(used.region_names)]
    note = used.note
    if traced:
        which = f" (the {len(traced)} longest)" if traced != used.wires else ""
        note += f"Point at a route to follow it{which}."
    drawing = Drawing(plan.width, plan.height, shapes, least_width=LABELLED_ZOOM * plan.width if used.labels else 0)
    sentence = " ".join([_sentence(used, graph), *([_busiest(used, graph)] if busiest else [])])
    return Figure("plan", "Floor plan", "placed and routed", sentence, [drawing], legend=legend, note=note)


def _busiest(used: Usage, graph: ResourceGraph) -> str:
    ((link, load),) = used.loads.most_common(1)
    start, end = (f"({x:g}, {y:g})" for x, y in (map(floor, graph.switches[switch]) for switch in link))
    nets = [wire.name for wire in used.wires if link in wire.links]
    names = f": {abridged(nets, MAX_LISTED_NETS)}" if nets else ""
    ties = sum(each == load for each in used.loads.values()) - 1
    text = f"The most loaded link, from {start} to {end}, carries {counted(load, used.noun)}{names}"
    return f"{text}." + (f" {counted(ties, 'other')} {'carry' if ties > 1 else 'carries'} as many." if ties else "")


def _sentence(used: Usage, graph: ResourceGraph) -> str:
    taken = Counter(graph.sites[site].kind for site in used.units)
    units = ", ".join(f"{taken[k]:,} of {counted(graph.count(k), _KINDS[k][1])}" for k in _KINDS if taken[k])
    text, busiest = f"It takes {units or 'no unit'}.", max(used.loads.values(), default=0)
    if not busiest:
        return f"{text} No link is in use, so the network limits nothing."
    if used.budget is None:
        return f"{text} The routes on a link divide its bandwidth."
    if full := sum(load >= used.budget for load in used.loads.values()):
        return f"{text} Of the chip's {len(graph.links):,} links, {full:,} have no room left."
    return f"{text} No link is full: each has room for {counted(used.budget, used.noun)}."


def _longest(wires: list[DrawnNet]) -> list[DrawnNet]:
    """All the wires, or else the longest ones, with the short ones last so that they are drawn on top."""
    if sum(len(wire.links) + len(wire.pins) for wire in wires) <= MAX_TRACED_LINKS:
        return wires
    kept, room = [], MAX_TRACED_LINKS
    for wire in sorted(wires, key=lambda wire: -len(wire.links)):
        if (room := room - len(wire.links) - len(wire.pins)) < 0:
            break
        kept.append(wire)
    return kept


def _describe(wire: DrawnNet) -> str:
    return f"{wire.name}: {counted(len(wire.links), 'link')}, {counted(len(wire.pins), 'unit')}"


class _FloorPlan:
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

    def ring(self, link: Link) -> str:
        """A circle round the middle of a link, or of its first stub."""
        (x, y), (dx, dy, _) = self.switches[link[0]], self.heading(link)
        left = x + PITCH / 2 * dx - LANE * dy - 10, y + PITCH / 2 * dy + LANE * dx
        return f"{line(left)}a10 10 0 1 0 20 0a10 10 0 1 0-20 0"

    def arrow(self, link: Link) -> str:
        (x, y), (dx, dy, _) = self.switches[link[0]], self.heading(link)
        corners = ((PITCH / 2 - 3, LANE - 2), (PITCH / 2, LANE), (PITCH / 2 - 3, LANE + 2))
        return line(*((x + ahead * dx - aside * dy, y + ahead * dy + aside * dx) for ahead, aside in corners))

    def pin(self, pin: Link) -> str:
        site, switch = self.sites[pin[0]], self.switches[pin[1]]
        return "" if site == switch else line(site, switch)

    def wire(self, wire: DrawnNet) -> str:
        return "".join([*map(self.link, wire.links), *map(self.pin, wire.pins)])

    def units(self, used: Usage) -> Iterator[Shape]:
        side = 36 if used.labels else 32
        idle = []
        for index, (site, (x, y)) in enumerate(zip(self.graph.sites, self.sites, strict=True)):
            style, noun = _KINDS[site.kind]
            outline = box(x - side / 2, y - side / 2, side, side)
            if index in used.units:
                faint = " relay" if used.labels.get(index) == [] else ""
                tip = f"{noun}: {used.units[index]}"
                if (region := used.regions.get(index)) is not None:
                    style, tip = f"{style} region{region % REGION_STYLES}", f"{tip}; region {region}"
                yield shape("path", f"unit {style}{faint}", tip=tip, d=outline)
            else:
                idle.append(outline)
        yield shape("path", "idle", d="".join(idle))
        for index, words in used.labels.items():
            (x, y), shown = self.sites[index], words if len(words) <= 4 else [*words[:3], f"+{len(words) - 3}"]
            for row, word in enumerate(shown):
                yield shape("text", "op middle", shortened(word, 8), x=x, y=y + 8.5 * (row - len(shown) / 2) + 6.5)
