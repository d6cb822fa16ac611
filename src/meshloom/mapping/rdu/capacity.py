"""What no design for an RDU can get round: more instances, lanes or bytes than the chip has."""

from collections.abc import Collection

from meshloom.errors import exhausted
from meshloom.ir.tensor import Tensor
from meshloom.ir.workload import Options
from meshloom.target.rdu import Rdu


def check_spread(options: Options, target: Rdu, kind: object, lanes: int) -> None:
    """A PCU has so many `lanes` of that `kind`."""
    if options.lanes and options.lanes > lanes:
        raise exhausted(f"--lanes {options.lanes}", f"{kind} lanes", options.lanes, lanes)
    if options.par and options.par > target.pcus:
        raise exhausted(f"--par {options.par}", "PCUs", options.par, target.pcus)


def check_dram(name: str, tensors: Collection[Tensor], target: Rdu) -> None:
    for tier, dram in target.drams.items():
        size = sum(each.bytes for each in tensors if each.tier == tier)
        if dram.gib and size > dram.gib * 2**30:
            raise exhausted(name, f"{tier.upper()} bytes", size, int(dram.gib * 2**30))
