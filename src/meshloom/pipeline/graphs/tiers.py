"""The tier of DRAM for each tensor, so that all that is live at once fits."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate
from math import prod

from meshloom.errors import exhausted
from meshloom.ir.graph import Call, Graph, Operation
from meshloom.target.cgra import Cgra
from meshloom.target.families import AnyTarget
from meshloom.target.rdu import Dram
from meshloom.target.tensix import BankedDram


def lifetimes(graph: Graph) -> dict[str, range]:
    """The calls during which each tensor takes up memory. An input is there from the start and a weight stays, an
    output stays to the end, and a temporary lasts from its first use to its last. In a pipeline over chips, the
    start and the end are those of the stages that use it."""
    lives = graph.spans_of_use()
    sends = [number for number, node in enumerate(graph.nodes) if isinstance(node, Call) and node.sends]
    for tensor in graph.tensors:
        if tensor.name in lives and not graph.independent:
            first, last = lives[tensor.name].start, lives[tensor.name][-1]
            if tensor.comes_in:
                first = max((at + 1 for at in sends if at < first), default=0)
            if tensor.goes_out or tensor.weight:
                last = min((at for at in sends if at >= last), default=len(graph.nodes) - 1)
            lives[tensor.name] = range(first, last + 1)
    return lives


def dram_tiers(graph: Graph, target: AnyTarget, pinned: Mapping[str, str]) -> dict[str, str]:
    """`pinned`, and the tensors that must leave the first tier for the next. `graph` is a graph of fused groups.

    Those go first that are read least for their size, such as a table of embeddings, then the largest.
    """
    if isinstance(target, Cgra):
        return dict(pinned)
    drams: Sequence[Dram | BankedDram] = list(target.drams.values())
    lives, tiers = lifetimes(graph), dict(pinned)
    sizes = {each.name: each.bytes for each in graph.tensors if each.name in lives}
    for dram, spare in zip(drams, [*drams[1:], None], strict=False):
        held = [name for name in sizes if tiers.get(name, drams[0].tier) == dram.tier]
        room = sum(sizes.values()) if dram.bytes is None else dram.bytes
        changes = [0] * (len(graph.nodes) + 1)
        for name in held:
            changes[lives[name].start] += sizes[name]
            changes[lives[name].stop] -= sizes[name]
        live = list(accumulate(changes))
        if max(live) > room and spare:
            uses = _uses(graph)
            for name in sorted(
                (name for name in held[::-1] if name not in pinned), key=lambda name: (uses[name], -sizes[name])
            ):
                span = slice(lives[name].start, lives[name].stop)
                if max(live[span]) > room:
                    live[span], tiers[name] = [each - sizes[name] for each in live[span]], spare.tier
        if max(live) > room:
            raise exhausted(f"all that {graph.name} keeps live", f"{dram.tier.upper()} bytes", max(live), room)
    return tiers


def _uses(graph: Graph) -> Counter[str]:
    """How often each tensor's elements cross the chip's edge, on average, if each call moves what it touches once."""
    uses = Counter[str]()
    for call in graph.nodes:
        assert not isinstance(call, Operation)
        shares = dict.fromkeys(call.bindings, 1.0)
        if isinstance(group := call.callee, Graph):
            sizes = {tensor.name: tensor.size for tensor in group.tensors}
            for read in (read for node in group.operations for read in node.reads):
                shares[read.layout.tensor] = min(1, prod(read.layout.shape) / sizes[read.layout.tensor])
        for name, tensor in (*call.reads.items(), *call.writes.items()):
            uses[tensor] += shares[name]  # type: ignore[assignment]
    return uses
