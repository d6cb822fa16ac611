"""Plasticine and SambaNova meshes."""

from collections.abc import Mapping
from typing import Any

from meshloom.cost.estimate import Estimate
from meshloom.design.design import Design
from meshloom.design.gemm_schedule import GemmSchedule
from meshloom.errors import Refused
from meshloom.ir.function import Function
from meshloom.ir.gemm import Gemm
from meshloom.ir.graph import Graph
from meshloom.ir.workload import Options, Workload
from meshloom.pipeline.families import Family
from meshloom.target.rdu import Rdu


class RduFamily(Family[Rdu]):
    takes = (Gemm, Function, Graph)

    def map(self, workload: Workload, options: Options, args: Mapping[str, Any]) -> Design:
        if isinstance(workload, Gemm | Graph):
            from meshloom.mapping.rdu.matmul import map_gemm

            return map_gemm(workload, self.target, options)
        from meshloom.mapping.rdu.cells import map_function

        assert isinstance(workload, Function)
        return map_function(workload, self.target, options, args)

    def estimate(self, design: Design) -> Estimate:
        if isinstance(design.phases[0].schedule, GemmSchedule):
            from meshloom.cost.matmul.estimate import estimate

            return estimate(design)
        from meshloom.cost import cells

        return cells.estimate(design)

    def emit(self, design: Design, args: Mapping[str, Any]) -> dict[str, str]:
        raise Refused(
            f"{self.target.name} has no public code format: its configuration is the design.json that `map -o` "
            "writes. emit writes TT-Metalium for Tensix targets and Verilog for CGRAs",
            ["Emit(rdu)"],
        )

    def obligation(self, design: Design) -> str:
        if not isinstance(design.program, Function):
            return super().obligation(design)
        from meshloom.verify import equivalence

        return equivalence.smtlib(design.rewritten)


FAMILY = RduFamily
