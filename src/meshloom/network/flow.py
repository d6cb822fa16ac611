"""Choose the formats, map each distinct layer, part what does not fit together, and keep activations on chip."""

from meshloom import progress
from meshloom.errors import BadInput
from meshloom.ir.gemm import Gemm
from meshloom.ir.network import Layer, Network
from meshloom.ir.precision import Precision
from meshloom.ir.workload import Options
from meshloom.network.formats import in_formats
from meshloom.network.mapper import Mapped, Mapper, Request
from meshloom.network.residency import keep_on_chip
from meshloom.network.result import NetworkResult
from meshloom.target.families import AnyTarget
from meshloom.target.rdu import Rdu
from meshloom.target.tensix import Tensix


def compile_network(
    network: Network,
    target: AnyTarget,
    options: Options,
    *,
    dtype: Precision | None = None,
    dtype_b: Precision | None = None,
    out_dtype: Precision | None = None,
) -> NetworkResult:
    """The schedule that `options` give is that of every product, or in a network with none, of every kernel."""
    if network.reference and (options.tier or options.sites):
        raise BadInput("--tier does not apply to an ONNX model: the compiler places its tensors", field="tier")
    network = in_formats(network, target, dtype, dtype_b, out_dtype)
    general = Options(seed=options.seed, ordered_floats=options.ordered_floats, reserved=options.reserved)
    for_kernels = general if network.macs else options
    mapper = Mapper(target)

    def options_of(layer: Layer) -> Options:
        return options if isinstance(layer.workload, Gemm) else for_kernels

    def has_design(layer: Layer) -> bool:
        return isinstance(layer.workload, Gemm) or not isinstance(target, Tensix)

    def prepare(layers: list[Layer]) -> None:
        mapper.prepare(Request(layer.workload, options_of(layer)) for layer in layers if has_design(layer))

    with progress.step(f"mapping the {len(network.layers)} layers of {network.name} onto {target.name}"):
        prepare(list(network.layers))
        layers = [
            part
            for layer in network.layers
            for part in (layer.unfused if layer.unfused and not mapper.fitting(layer, options) else [layer])
        ]
        prepare(layers)
        mapped = [
            Mapped(layer, mapper.required(layer, options_of(layer)) if has_design(layer) else None) for layer in layers
        ]
        if isinstance(target, Rdu):
            mapped = keep_on_chip(mapped, {output.tensor for output in network.outputs.values()}, target, mapper)
    return NetworkResult(network, target, tuple(mapped), options.seed)
