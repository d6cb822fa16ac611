"""Units and the nets between them: what placement and routing fill in."""

from meshloom.design.access import Pin
from meshloom.ir.record import Record
from meshloom.target.graph import Link


class Unit(Record, frozen=True):
    """A piece of hardware in use. `site` indexes the target's resource graph, and is -1 before placement."""

    name: str
    kind: str
    site: int = -1


class Route(Record, frozen=True):
    """A tree of switches. The root's pin meets it at `entry`, each link leads away from `entry` and comes after
    the link that reaches its start, and each leaf's pin meets it at its switch in `exits`."""

    entry: int
    links: tuple[Link, ...]
    exits: tuple[int, ...]

    @property
    def hops_to(self) -> dict[int, int]:
        """For each switch that it reaches, the switches on the way there, that one included."""
        hops = {self.entry: 1}
        for start, end in self.links:
            if start in hops and end not in hops:
                hops[end] = hops[start] + 1
        return hops


class Net(Record, frozen=True):
    """Carries values from the output `root` to the inputs `leaves`, at a cycle for each switch on the way.

    A `join` runs the other way, over the reverse of each link: its leaves are outputs, and its root is an input
    that gets a credit when every leaf has given one.
    """

    name: str
    network: str
    root: Pin
    leaves: tuple[Pin, ...]
    join: bool = False
    route: Route | None = None

    @property
    def directed_links(self) -> tuple[tuple[int, int], ...]:
        """The links of its route, each the way that its words go: towards the root, in a join."""
        links = self.route.links if self.route else ()
        return tuple((end, start) for start, end in links) if self.join else links
