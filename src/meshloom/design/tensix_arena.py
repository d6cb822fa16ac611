"""Where preloaded buffers lie in the arena: in room that its tensors leave during their call and the one before."""

from meshloom.design.design import Design
from meshloom.design.engines import preloaded, slots_bytes
from meshloom.design.tensix_storage import lowest_free, offsets, shard_bytes
from meshloom.ir.graph import Graph


def preloaded_bytes(part: Design) -> dict[str, int]:
    names = {name for phase in part.phases for name in preloaded(phase)}
    return {each.name: slots_bytes(each) for phase in part.phases for each in phase.buffers if each.name in names}


class Arena:
    """`taken` has the bytes that are in use during each call."""

    def __init__(self, graph: Graph) -> None:
        self.taken = [list[range]() for _ in graph.nodes]
        tensors, lives = graph.tensors_by_name, graph.spans_of_use()
        for name, start in offsets(graph).items():
            for call in lives[name]:
                self.taken[call].append(range(start, start + shard_bytes(tensors[name])))

    def room(self, call: int, end: int) -> int:
        """The most bytes in one piece, short of `end`, that the call's preloaded buffers could have."""
        most = reached = 0
        for each in sorted((*self.taken[call - 1], *self.taken[call], range(end, end)), key=lambda each: each.start):
            most, reached = max(most, each.start - reached), max(reached, each.stop)
        return most

    def place(self, call: int, part: Design) -> dict[str, range]:
        """Takes the bytes of each of the call's preloaded buffers."""
        sizes = preloaded_bytes(part)
        start, found = lowest_free((*self.taken[call - 1], *self.taken[call]), sum(sizes.values())), {}
        for name, size in sizes.items():
            found[name], start = range(start, start + size), start + size
        self.taken[call] += found.values()
        return found


def preloaded_places(design: Design) -> list[dict[str, range]]:
    """For each call, the bytes of the arena that its preloaded buffers have."""
    graph = design.program
    assert isinstance(graph, Graph)
    arena = Arena(graph)
    return [arena.place(call, part) for call, (_, part) in enumerate(design.calls)]
