"""Tenstorrent's chips."""

from collections.abc import Mapping
from typing import Any

from meshloom.cost.estimate import Estimate
from meshloom.design.design import Design
from meshloom.ir.gemm import Gemm
from meshloom.ir.graph import Graph
from meshloom.ir.workload import Options, Workload
from meshloom.pipeline.families import Family
from meshloom.target.tensix import Tensix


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

    def emit(self, design: Design, args: Mapping[str, Any]) -> dict[str, str]:
        from meshloom.emit import metalium

        return metalium.files(design)


FAMILY = TensixFamily
