"""Which edges of a graph cross an iteration, where its file does not say.

A phi at a loop's head takes its value from the iteration before. One that ends an if/else takes it from the same
iteration. Tools write both alike, so they are told apart by what feeds them.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from meshloom.errors import BadInput, Span, abridged
from meshloom.ir.dataflow_graph import DataflowGraph, Dependence

MAX_ROUNDS = 64
"""How deeply the cycles that have no distance may nest."""
MAX_SHOWN = 8

Pair = tuple[int, int]


class Arc(NamedTuple):
    """An edge, with the distance that the file gives it, if any."""

    tail: int
    head: int
    distance: int | None


def with_distances(graph: DataflowGraph, arcs: list[Arc], order: Sequence[int], span: Span) -> DataflowGraph:
    """`order` has each node's place in the program. A cycle that no loop's phi closes is closed at its first phi, or
    failing that at its first node."""
    phis = {node for node, operation in enumerate(graph.operations) if "phi" in operation.split("+")}
    heads = phis - _merges(graph, phis, arcs, order)
    free = {(tail, head) for tail, head, distance in arcs if distance is None}
    carried = {(tail, head) for tail, head in free if head in heads or tail == head}
    fixed = {(tail, head) for tail, head, distance in arcs if distance == 0}
    if cycle := _on_cycles(fixed):
        names = _listed(graph.label(node) for node in sorted({head for _, head in cycle}))
        raise BadInput(f"{names} make a cycle within one iteration; give one of its edges a distance", span)
    rounds, within = 0, fixed | free - carried
    while within := _on_cycles(within):
        if (rounds := rounds + 1) > MAX_ROUNDS:
            raise BadInput(f"cycles nest deeper than the limit of {MAX_ROUNDS}; give their edges a distance", span)
        component, first = _components(within), dict[int, int]()
        for _, head in sorted(within & free - fixed, key=lambda pair: (pair[1] not in phis, order[pair[1]], pair)):
            first.setdefault(component[head], head)
        closing = {pair for pair in within & free - fixed if first[component[pair[1]]] == pair[1]}
        carried, within = carried | closing, within - closing
    edges = (
        Dependence(tail, head, int((tail, head) in carried) if distance is None else distance)
        for tail, head, distance in arcs
    )
    guessed = sorted((tail, head) for tail, head in carried if head not in phis and tail != head)
    merges = sorted({head for _, head in free if head in phis} - {head for _, head in carried})
    arrows = (" -> ".join(map(graph.label, pair)) for pair in guessed)
    notes = {
        "these edges close a cycle with no phi, so they cross one iteration": arrows,
        "these phis join branches, so their edges cross no iteration": map(graph.label, merges),
    }
    said = (f"{what}: {names}" for what, found in notes.items() if (names := _listed(found)))
    return replace(graph, edges=tuple(dict.fromkeys(edges)), notes=tuple(said))


def _merges(graph: DataflowGraph, phis: set[int], arcs: list[Arc], order: Sequence[int]) -> set[int]:
    """A loop's head has one value and one branch that change from iteration to iteration; a merge has two of either.
    Where a recurrence has several phis, one that comes after all that feeds it is a merge too, unless it only delays
    another phi."""
    pairs = {(tail, head) for tail, head, _ in arcs}
    feeding, component = _successors((head, tail) for tail, head in pairs), _components(pairs)
    changing = set(_postorder(_successors(pairs), (head for _, head in _on_cycles(pairs)), set()))
    phis_in = Counter(component.get(phi) for phi in phis)
    merges = set()
    for phi in phis & feeding.keys():
        inputs = [node for node in feeding[phi] if node in changing]
        branches = sum("br" in graph.operations[node].split("+") for node in inputs)
        late = all(order[node] < order[phi] for node in inputs) and not phis.issuperset(inputs)
        if max(branches, len(inputs) - branches) > 1 or (late and phis_in[component[phi]] > 1):
            merges.add(phi)
    return merges


def _on_cycles(pairs: set[Pair]) -> set[Pair]:
    component = _components(pairs)
    return {(tail, head) for tail, head in pairs if component[tail] == component[head]}


def _components(pairs: set[Pair]) -> dict[int, int]:
    """Each node's strongly connected component, by Kosaraju's algorithm."""
    forward, backward = _successors(pairs), _successors((head, tail) for tail, head in pairs)
    seen: set[int] = set()
    roots = reversed(_postorder(forward, list(forward), set()))
    return {node: root for root in roots for node in _postorder(backward, [root], seen)}


def _successors(pairs: Iterable[Pair]) -> dict[int, list[int]]:
    found = defaultdict(list)
    for tail, head in pairs:
        found[tail].append(head)
    return found


def _postorder(successors: dict[int, list[int]], roots: Iterable[int], seen: set[int]) -> list[int]:
    """The nodes that the roots reach, but for those `seen`, which it adds to."""
    done, stack = [], [(-1, iter(roots))]
    while stack:
        for node in stack[-1][1]:
            if node not in seen:
                seen.add(node)
                stack.append((node, iter(successors.get(node, ()))))
                break
        else:
            done.append(stack.pop()[0])
    return done[:-1]


def _listed(names: Iterable[str]) -> str:
    return abridged(list(names), MAX_SHOWN)
