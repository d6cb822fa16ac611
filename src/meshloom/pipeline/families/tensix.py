"""Tenstorrent's chips."""

from collections.abc import Mapping
from typing import Any

from meshloom.cost.estimate import Estimate
from meshloom.design.design import Design
from meshloom.interp.arithmetic import Arithmetic
from meshloom.ir.gemm import Gemm
from meshloom.ir.graph import Graph
from meshloom.ir.precision import Precision
from meshloom.ir.workload import Options, Workload
from meshloom.pipeline.families import Family
from meshloom.target.tensix import PASSES, Tensix


class TensixFamily(Family[Tensix]):
    takes = (Gemm,)
    own_options = ("subblock", "fidelity", "acc")

    def map(self, workload: Workload, options: Options, args: Mapping[str, Any]) -> Design:
        from meshloom.mapping import tensix

        assert isinstance(workload, Gemm)
        return tensix.map_gemm(workload, self.target, options)

    def declines(self, group: Graph) -> str:
        from meshloom.transform.to_matmul import to_matmul

        product = (call := to_matmul(group)) and call.callee
        plain = isinstance(product, Gemm) and not product.steps
        return "a product here takes only a bias and a ReLU" if group.macs and not plain else ""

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

        return metalium.files(design)


FAMILY = TensixFamily
