"""Where a stream meets a tensor: at an address generator, or at the memory units that are its home."""

from meshloom.design.design import Buffer
from meshloom.ir.tensor import Tensor
from meshloom.ir.workload import Options
from meshloom.mapping.builder import PhaseBuilder
from meshloom.target.rdu import Rdu


def memory_end(phase: PhaseBuilder, tensor: Tensor, name: str, target: Rdu, options: Options) -> tuple[int, ...]:
    """A new address generator called `name`, or the tensor's home."""
    return home(phase, tensor, target, options).units if tensor.tier == "sram" else (phase.unit(name, "ag"),)


def home(phase: PhaseBuilder, tensor: Tensor, target: Rdu, options: Options) -> Buffer:
    """The buffer of a tensor whose tier is sram, on the sites that the options give it."""
    if tensor.name not in phase.buffers:
        sites = options.sites.get(tensor.name) or (-1,) * target.pmus_for(tensor.size * tensor.precision.bytes)
        units = tuple(phase.unit(f"{tensor.name}.home{index}", "pmu", site) for index, site in enumerate(sites))
        phase.buffer(Buffer(tensor.name, tensor.precision, tensor.shape, 1, units))
    return phase.buffers[tensor.name]
