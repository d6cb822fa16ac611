"""What no design for an RDU can get round: a capability that the chip lacks, or more units, lanes or bytes."""

from collections.abc import Collection, Iterable

from meshloom.errors import Refused, exhausted
from meshloom.ir.tensor import Tensor
from meshloom.ir.workload import Options
from meshloom.target.capability import Capability
from meshloom.target.rdu import Rdu

WORKING_SHARE = 0.75
"""Of the memory units of a shared phase, what its homes are taken to leave."""


def check_spread(options: Options, target: Rdu, kind: object, lanes: int) -> None:
    """A PCU has so many `lanes` of that `kind`."""
    if options.lanes and options.lanes > lanes:
        raise exhausted(f"--lanes {options.lanes}", f"{kind} lanes", options.lanes, lanes)
    if options.par and options.par > target.pcus:
        raise exhausted(f"--par {options.par}", "PCUs", options.par, target.pcus)


def check_dram(name: str, tensors: Collection[Tensor], target: Rdu) -> None:
    for tier, dram in target.drams.items():
        size = sum(each.bytes for each in tensors if each.tier == tier)
        if dram.bytes is not None and size > dram.bytes:
            raise exhausted(name, f"{tier.upper()} bytes", size, dram.bytes)


def check_capabilities(name: str, needs: Iterable[Capability], target: Rdu) -> None:
    if missing := list(dict.fromkeys(str(need) for need in needs if not need.held_by(target))):
        raise Refused(f"{target.name} cannot run {name}: it lacks {', '.join(missing)}", missing)


def free_sites(target: Rdu, options: Options, kind: str) -> int:
    """The units of that kind that are not reserved, or else its share of them and its homes."""
    graph = target.graph
    free = graph.count(kind) - sum(graph.sites[site].kind == kind for site in options.reserved)
    if options.share == 1:
        return free
    if kind == "pmu":
        return min(free, int(options.share * WORKING_SHARE * target.pmus) + sum(map(len, options.sites.values())))
    return min(free, max(1, int(options.share * graph.count(kind)) - (kind == "pcu")))
