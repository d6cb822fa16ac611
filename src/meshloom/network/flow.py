"""Choose the formats, map the graph, and prove each part and the whole."""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from meshloom import progress
from meshloom.cost.estimate import Estimate
from meshloom.cost.preloads import courier_estimates
from meshloom.design.seal import sealed
from meshloom.errors import BadInput, in_layer, suggest
from meshloom.ir.network import Network
from meshloom.ir.precision import Precision
from meshloom.ir.workload import Options
from meshloom.network.formats import in_formats
from meshloom.network.inputs import given_inputs
from meshloom.network.result import Layer, NetworkResult
from meshloom.network.weights import by_columns
from meshloom.pipeline import Result, pool
from meshloom.pipeline.advice import advised
from meshloom.pipeline.graphs import MappedGraph, map_calls
from meshloom.pipeline.graphs.parts import MappedPart
from meshloom.pipeline.objective import Spending
from meshloom.report.describe import describe
from meshloom.target.families import AnyTarget
from meshloom.target.rdu import Rdu
from meshloom.verify import certify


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
    if isinstance(target, Rdu) and options.chips == 1:
        network = by_columns(network, target)
    given_inputs(network, args)
    with progress.step(f"mapping {network.name} onto {target.name}"):
        mapped = map_calls(network.graph, target, _by_tensor(network, options), {}, is_model=True)
        if options.minimize != "time" and mapped.parts:  # thriftier parts may fuse or keep their tensors otherwise
            fastest = map_calls(
                network.graph, target, _by_tensor(network, replace(options, minimize="time")), {}, is_model=True
            )
            spent, usual = (Spending.of(each.design(network.graph, (), target, options)) for each in (mapped, fastest))
            mapped = mapped if spent.improves(usual, options.minimize) else fastest
    with progress.step(f"checking {network.name}"):
        results = _results(mapped)
        design = certificate = None
        if mapped.parts:
            design = sealed(mapped.design(network.graph, (), target, options))
            proofs = [proof for each in design.parts if (proof := results[id(each)].row.certificate)]
            certificate = certify(design, proofs).unless_refuted()
    each = [results[id(part.design)] for part in mapped.parts]
    if design and design.preloads:
        estimates = {id(part.design): part.estimate for part in mapped.parts}
        for courier, estimate in courier_estimates(design, [estimates[id(part)] for part in design.parts]).items():
            each[courier] = _as_courier(each[courier], estimate)
    firsts: dict[int, int] = {}
    layers = tuple(
        Layer(call, group, result, firsts.setdefault(id(group.callee), number))
        for number, (call, group, result) in enumerate(zip(mapped.calls, mapped.groups, each, strict=True))
    )
    return NetworkResult(network, target, layers, design, certificate, mapped.declined, options.seed, dict(args))


def _as_courier(alone: Result, estimate: Estimate) -> Result:
    """A layer that also loads weights for later ones. What limits it stays the same."""
    row = alone.row
    proof = row.certificate or certify(alone.design)
    return Result(
        alone.design, replace(describe(alone.design, estimate, proof), limit=row.limit, limited_by=row.limited_by)
    )


def _by_tensor(network: Network, options: Options) -> Options:
    """A list's options name the operands of every product."""
    if not network.graph.independent:
        if options.tier or options.sites:
            raise BadInput("--tier does not apply to an ONNX model: the compiler places its tensors", field="tier")
        return options
    for name in options.tier.keys() - set("ABC"):
        raise BadInput(f"--tier names '{name}', which is no operand of a layer; {suggest(name, 'ABC')}", field="tier")
    names = [tensor.name for tensor in network.graph.tensors]
    tier = {name: options.tier[name[0]] for name in names if name[0] in options.tier}
    return replace(
        options, tier=tier, sites={name: options.sites[name[0]] for name in names if name[0] in options.sites}
    )


def _results(mapped: MappedGraph) -> dict[int, Result]:
    """Each distinct part with its row and its certificate, by the identity of its design."""
    parts: dict[int, tuple[str, MappedPart]] = {}
    for call, part in zip(mapped.calls, mapped.parts, strict=True):
        parts.setdefault(id(part.design), (call.name, part))
    results = {}
    for key, certificate in pool.finishing(lambda key: (key, certify(parts[key][1].design)), list(parts)):
        name, (design, estimate) = parts[key]
        with in_layer(name):
            certificate.unless_refuted()
        results[key] = Result(design, describe(design, advised(design, estimate), certificate))
    return results
