"""Where a stream meets a tensor: at an address generator, or at the memory units that are its home."""

from collections.abc import Iterable

from msgspec.structs import replace

from meshloom.design.design import Buffer
from meshloom.errors import exhausted
from meshloom.ir.tensor import Tensor
from meshloom.ir.workload import Options
from meshloom.mapping.builder import PhaseBuilder
from meshloom.target.rdu import Rdu


def memory_end(phase: PhaseBuilder, tensor: Tensor, name: str, target: Rdu, options: Options) -> tuple[int, ...]:
    """A new address generator called `name`, or the tensor's home."""
    return home(phase, tensor, target, options).units if tensor.tier == "sram" else (phase.unit(name, "ag"),)


def with_sites(options: Options, tensors: Iterable[Tensor], target: Rdu) -> Options:
    """Gives sites to the tensors in SRAM that have none, so that every phase finds them in the same place."""
    sites = dict(options.sites)
    for tensor in tensors:
        if tensor.tier == "sram" and tensor.name not in sites:
            taken = {*options.reserved, *(site for own in sites.values() for site in own)}
            free = [site for site in central_memories(target) if site not in taken]
            needed = target.pmus_for(tensor.size * tensor.precision.bytes)
            if needed > len(free):
                raise exhausted(f"{tensor.name} in SRAM", "PMUs", needed, len(free))
            sites[tensor.name] = tuple(free[:needed])
    return replace(options, sites=sites)


def central_memories(target: Rdu) -> list[int]:
    """The sites of the memory units, those nearest the middle first."""
    sites, (x, y) = target.graph.sites, (target.mesh.cols / 2, target.mesh.rows / 2)
    memories = [number for number, site in enumerate(sites) if site.kind == target.memory_kind]
    return sorted(memories, key=lambda number: abs(sites[number].x - x) + abs(sites[number].y - y))


def home(phase: PhaseBuilder, tensor: Tensor, target: Rdu, options: Options) -> Buffer:
    """The buffer of a tensor whose tier is sram, on the sites that the options give it."""
    if tensor.name not in phase.buffers:
        sites = options.sites.get(tensor.name) or (-1,) * target.pmus_for(tensor.size * tensor.precision.bytes)
        units = tuple(phase.unit(f"{tensor.name}.home{index}", "pmu", site) for index, site in enumerate(sites))
        phase.buffer(Buffer(tensor.name, tensor.precision, tensor.shape, 1, units))
    return phase.buffers[tensor.name]
