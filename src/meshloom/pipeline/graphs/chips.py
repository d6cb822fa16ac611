"""Sharding a graph over the chips that the user asks for."""

from meshloom.errors import BadInput, Refused
from meshloom.ir.graph import Graph
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.workload import Options
from meshloom.target.families import AnyTarget
from meshloom.target.system import MAX_CHIPS
from meshloom.transform.sharding import shard


def check_chips(target: AnyTarget, options: Options) -> None:
    if options.chips > MAX_CHIPS:
        raise BadInput(f"--chips must be at most {MAX_CHIPS}, not {options.chips}", field="chips")
    if options.chips % options.pipeline:
        raise BadInput(f"{options.chips} chips do not make {options.pipeline} equal stages", field="pipeline")
    if options.chips > 1 and not target.interconnect:
        raise Refused(f"{target.name} has no [interconnect], so its chips cannot be joined", ["Option(--chips)"])


def sharded(graph: Graph, target: AnyTarget, options: Options) -> tuple[list[Rewrite], tuple[str, ...]]:
    """The step, and the products that every chip does whole."""
    check_chips(target, options)
    if graph.independent:
        raise Refused("a list's layers are independent; give one as gemm:MxNxK to split it", ["Option(--chips)"])
    if options.tier or options.sites:
        raise BadInput("--tier does not apply to several chips: the compiler places the shards", field="tier")
    chips = options.stage_chips
    step, declined = shard(graph, chips, options.pipeline, target.usual_precision, options.ordered_floats)
    if declined and len(declined) == sum(bool(node.macs) for node in graph.nodes) and not step.witness:
        raise Refused(f"no size of {graph.name} divides by {chips}, so it cannot be split evenly", ["Option(--chips)"])
    return [step], declined
