"""Choose the formats and each layer's form, keep activations on chip, and map each distinct layer."""

from collections.abc import Mapping, Sequence
from math import inf
from typing import Any

from msgspec.structs import asdict

from meshloom import progress
from meshloom.errors import BadInput
from meshloom.frontend.nests.depthwise import as_kernel
from meshloom.ir.gemm import Gemm
from meshloom.ir.network import Layer, Network
from meshloom.ir.precision import Precision
from meshloom.ir.workload import Options
from meshloom.network import residency
from meshloom.network.formats import in_formats
from meshloom.network.inputs import given_inputs
from meshloom.network.mapper import Mapped, Mapper, Step
from meshloom.network.result import NetworkResult
from meshloom.target.families import AnyTarget
from meshloom.target.rdu import Rdu
from meshloom.target.tensix import Tensix


def compile_network(
    network: Network,
    target: AnyTarget,
    options: Options,
    args: Mapping[str, Any],
    *,
    dtype: Precision | None = None,
    dtype_b: Precision | None = None,
    out_dtype: Precision | None = None,
) -> NetworkResult:
    """The schedule that `options` give is that of every product, or in a network with none, of every kernel. `args`
    are what a simulation runs on unless it is given others."""
    network = in_formats(network, target, dtype, dtype_b, out_dtype)
    given_inputs(network, args)
    general = Options(seed=options.seed, ordered_floats=options.ordered_floats, reserved=options.reserved)
    _check_options(network, target, options, general)
    flow = _Flow(network, target, options, general if network.macs else options)
    with progress.step(f"mapping the {len(network.layers)} layers of {network.name} onto {target.name}"):
        layers = list(network.layers)
        # A kernel has no use for a product's schedule, and sums its taps as a tree.
        if isinstance(target, Rdu) and options == general and not options.ordered_floats:
            layers = flow.thinned(layers)
        mapped = flow.mapped(layers)
    if network.reference:
        residency.check_handovers(mapped)
    return NetworkResult(network, target, mapped, options.seed, dict(args))


def _check_options(network: Network, target: AnyTarget, options: Options, general: Options) -> None:
    if network.reference and (options.tier or options.sites):
        raise BadInput("--tier does not apply to an ONNX model: the compiler places its tensors", field="tier")
    if not any(_has_design(layer, target) for layer in network.layers):
        for name in (name for name, value in asdict(options).items() if value != getattr(general, name)):
            option = f"--{name.replace('_', '-')}"
            raise BadInput(f"{option} does not apply: no layer of {network.name} has a design here", field=name)


def _has_design(layer: Layer, target: AnyTarget) -> bool:
    return isinstance(layer.workload, Gemm) or not isinstance(target, Tensix)


class _Flow:
    def __init__(self, network: Network, target: AnyTarget, for_products: Options, for_kernels: Options) -> None:
        self.target, self.mapper = target, Mapper(target)
        self.for_products, self.for_kernels = for_products, for_kernels
        self.outputs = {output.tensor for output in network.outputs.values()}

    def step(self, layer: Layer) -> Step:
        return Step(layer, self.for_products if isinstance(layer.workload, Gemm) else self.for_kernels)

    def thinned(self, layers: Sequence[Layer]) -> list[Layer]:
        """A depthwise convolution runs as a kernel where that is faster. What the target refuses as a product, such
        as a format that it does not multiply, stays refused."""
        rivals = {index: kernel for index, layer in enumerate(layers) if (kernel := as_kernel(layer))}
        self.mapper.prepare(self.step(form) for index, kernel in rivals.items() for form in (layers[index], kernel))
        chosen = list(layers)
        for index, kernel in rivals.items():
            plain = self.step(layers[index])
            as_product = self.mapper.cycles(map(self.step, self._parts(plain, plain)))
            if self.mapper.cycles([self.step(kernel)]) < as_product < inf:
                chosen[index] = kernel
        return chosen

    def mapped(self, layers: Sequence[Layer]) -> tuple[Mapped, ...]:
        """A product with no room for its epilogue becomes two layers, which changes what can stay on chip."""
        steps = [self.step(layer) for layer in layers]
        kept = residency.planned(steps, self.outputs, self.target) if isinstance(self.target, Rdu) else []
        tried = residency.keeping(steps, kept)
        self.mapper.prepare(step for step in tried if _has_design(step.layer, self.target))
        parted = [part for each in zip(tried, steps, strict=True) for part in self._parts(*each)]
        if len(parted) > len(layers):
            return self.mapped(parted)
        if isinstance(self.target, Rdu):
            tried = residency.keeping(steps, residency.paying(steps, kept, self.target, self.mapper))
        return tuple(
            Mapped(step.layer, self.mapper.required(step) if _has_design(step.layer, self.target) else None)
            for step in tried
        )

    def _parts(self, tried: Step, plain: Step) -> Sequence[Layer]:
        layer = plain.layer
        return layer.unfused if layer.unfused and not any(map(self.mapper.fitting, (tried, plain))) else [layer]
