"""Tenstorrent's chips."""

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from meshloom.cost.estimate import Estimate
from meshloom.design.design import Design
from meshloom.interp.arithmetic import Arithmetic
from meshloom.ir.gemm import Gemm
from meshloom.ir.graph import Call, Graph
from meshloom.ir.precision import Precision
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.workload import Options, Workload
from meshloom.pipeline.families import Family
from meshloom.target.tensix import PASSES, Tensix

if TYPE_CHECKING:
    from meshloom.transform.lowering import Form


class TensixFamily(Family[Tensix]):
    takes = (Gemm, Graph)
    own_options = ("subblock", "fidelity", "acc")

    def map(self, workload: Workload, options: Options, args: Mapping[str, Any]) -> Design:
        if isinstance(workload, Graph):
            from meshloom.mapping.tensix.groups import map_group

            return map_group(workload, self.target, options)
        from meshloom.mapping.tensix import map_gemm

        assert isinstance(workload, Gemm)
        return map_gemm(workload, self.target, options)

    def declines(self, group: Graph) -> str:
        from meshloom.mapping.tensix.groups.fusing import declines

        return "" if _plain_product(group) else declines(group, self.target)

    def joins(self, group: Graph) -> str:
        from meshloom.mapping.tensix.groups.fusing import joins

        return joins(group, self.target)

    def forms(self, group: Graph) -> "tuple[Form, ...]":
        unplaced = all(each.paging is None for each in group.tensors)
        return ("matmul",) if unplaced and _plain_product(group) else ("group",)

    def place(self, graph: Graph, options: Options) -> Rewrite:
        """A plain product that shares no tensor with another call has a mapper of its own."""
        from meshloom.mapping.tensix.groups.placement import place

        users = Counter(name for node in graph.nodes for name in {*node.sources, *node.destinations})

        def stands_alone(call: Call) -> bool:
            alone = all(users[name] == 1 for name in (*call.sources, *call.destinations))
            return alone and isinstance(call.callee, Graph) and _plain_product(call.callee)

        return place(graph, self.target, not options.no_fuse, stands_alone)

    def estimate(self, design: Design) -> Estimate:
        from meshloom.cost import tensix

        return tensix.estimate(design)

    def arithmetic(self, workload: Workload, options: Options) -> Arithmetic:
        """The multiplier rounds each term to the largest of eight. Its first pass takes 5 bits of B, and its first two
        7 of A. A plain product's sums go straight to the packer; other work passes through bf16 tiles."""
        passes, is_native = PASSES[options.fidelity or "hifi4"], options.acc == "native"
        coarse = {"--acc native": is_native, f"--fidelity {options.fidelity}": passes < 3}
        chosen = " and ".join(option for option, is_chosen in coarse.items() if is_chosen)
        return Arithmetic(
            working=Precision.Fp32 if isinstance(workload, Gemm) and not is_native else Precision.Bf16,
            function_error=2.0**-19,
            product_error=2.0**-9 + {1: 2.0**-4, 2: 2.0**-7}.get(passes, 0),
            accumulator=Precision.Bf16 if is_native else Precision.Fp32,
            roundings=(passes + 1) / 16 * is_native,
            advice=chosen and f"leave out {chosen}",
        )

    def emit(self, design: Design, args: Mapping[str, Any]) -> dict[str, str]:
        from meshloom.emit import metalium

        return metalium.files(design, args)


def _plain_product(group: Graph) -> bool:
    from meshloom.transform.to_matmul import to_matmul

    product = (call := to_matmul(group)) and call.callee
    return isinstance(product, Gemm) and not product.operands


FAMILY = TensixFamily
