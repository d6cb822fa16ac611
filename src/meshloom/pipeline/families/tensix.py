"""Tenstorrent's chips."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from meshloom.cost.estimate import Estimate
from meshloom.design.design import Design
from meshloom.design.tensix_error import A_CUT_ERROR, B_CUT_ERROR, MULTIPLIER_ERROR
from meshloom.interp.arithmetic import Arithmetic
from meshloom.ir.gemm import Gemm
from meshloom.ir.graph import Call, Graph
from meshloom.ir.precision import Precision
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.workload import Options, Workload
from meshloom.pipeline.families import Family
from meshloom.target.tensix import FACE, PASSES, Tensix, tiles

if TYPE_CHECKING:
    from meshloom.pipeline.graphs.parts import MappedPart, PartMapper, PartRequest
    from meshloom.transform.lowering import CalleeForm

_NARROW = {Precision.Bf16, Precision.Bfp8, Precision.Bfp4}
_LARGE_TILES = 512
"""An operand of so many tiles takes a few launches' time to read."""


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

    def prepare(self, graph: Graph, options: Options) -> list[Rewrite]:
        from meshloom.mapping.tensix.groups.preparing import prepared

        return prepared(graph, self.target, options)

    def expansion(self, gemm: Gemm, options: Options) -> Rewrite | None:
        """A group's mapper can split K and put readers beside the banks. Its results are at most 16 bits wide, and it
        reads their padding to no effect only where a block format's faces are whole."""
        formats = {gemm.precision(name) for name in "ABC"}
        ragged = gemm.precision("C").is_block and gemm.n % FACE
        free = Options(seed=options.seed, fidelity=options.fidelity, minimize=options.minimize)
        if options != free or not formats <= _NARROW or ragged:
            return None
        if gemm.batch > 1 or gemm.operands or not self._is_thin(gemm):
            return None
        from meshloom.transform.expansion import expanded

        return expanded(gemm)

    def _is_thin(self, gemm: Gemm) -> bool:
        """Whether a large product has too few rows or columns, or too few results, to keep the matrix units busy."""
        m, n, k = map(tiles, (gemm.m, gemm.n, gemm.k))
        return k * max(m, n) >= _LARGE_TILES and (min(m, n) <= 2 or 4 * m * n <= self.target.cores)

    def declines(self, group: Graph) -> str:
        from meshloom.mapping.tensix.groups.fusing import declines

        return "" if _plain_product(group) else declines(group, self.target)

    def joins(self, group: Graph) -> str:
        from meshloom.mapping.tensix.groups.fusing import joins

        return joins(group, self.target)

    def always_joins(self, group: Graph) -> bool:
        from meshloom.mapping.tensix.groups.fusing import is_large_sum

        return is_large_sum(group, self.target)

    def forms(self, group: Graph) -> "tuple[CalleeForm, ...]":
        if any(each.paging is not None for each in group.tensors) or not (gemm := _plain_product(group)):
            return ("group",)
        narrow = {each.precision for each in group.tensors if each.role != "temporary"} <= _NARROW
        return ("matmul", "group") if narrow and self._is_thin(gemm) else ("matmul",)

    def place(self, graph: Graph, options: Options) -> Rewrite:
        """A plain product that shares no tensor with another call has a mapper of its own."""
        from meshloom.mapping.tensix.groups.placement import place

        users = graph.user_counts()

        def stands_alone(call: Call) -> bool:
            alone = all(users[name] == 1 for name in (*call.sources, *call.destinations))
            return alone and isinstance(call.callee, Graph) and bool(_plain_product(call.callee))

        return place(graph, self.target, not options.no_fuse, stands_alone)

    def preloading(self, graph: Graph, requests: "list[PartRequest]", mapper: "PartMapper") -> "list[MappedPart]":
        from meshloom.pipeline.families.tensix_preloads import preloading

        return preloading(graph, requests, mapper, self.target)

    def estimate(self, design: Design) -> Estimate:
        from meshloom.cost import tensix

        return tensix.estimate(design)

    def arithmetic(self, workload: Workload, options: Options) -> Arithmetic:
        """A plain product's sums go straight to the packer; other work passes through bf16 tiles."""
        passes, is_native = PASSES[options.fidelity or "hifi4"], options.acc == "native"
        coarse = {"--acc native": is_native, f"--fidelity {options.fidelity}": passes < 3}
        chosen = " and ".join(option for option, is_chosen in coarse.items() if is_chosen)
        return Arithmetic(
            working=Precision.Fp32 if isinstance(workload, Gemm) and not is_native else Precision.Bf16,
            function_error=2.0**-19,
            product_error=MULTIPLIER_ERROR + {1: B_CUT_ERROR, 2: A_CUT_ERROR}.get(passes, 0),
            accumulator=Precision.Bf16 if is_native else Precision.Fp32,
            roundings=(passes + 1) / 16 * is_native,
            advice=chosen and f"leave out {chosen}",
            running_error=2.0**-11,  # it goes through the unpacker, which keeps 11 bits
            ordering="scale its terms down, or centre them",  # the matrix unit refuses --ordered-floats
        )

    def emit(self, design: Design, args: Mapping[str, Any]) -> dict[str, str]:
        from meshloom.emit import metalium

        return metalium.files(design, args)


def _plain_product(group: Graph) -> Gemm | None:
    from meshloom.transform.to_matmul import to_matmul

    product = (call := to_matmul(group)) and call.callee
    return product if isinstance(product, Gemm) and not product.operands else None


FAMILY = TensixFamily
