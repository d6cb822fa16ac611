"""Coarse-grained reconfigurable arrays."""

from collections.abc import Mapping
from typing import Any

from meshloom.cost.estimate import Estimate
from meshloom.design.design import Design
from meshloom.ir.dataflow_graph import DataflowGraph
from meshloom.ir.function import Function
from meshloom.ir.gemm import Gemm
from meshloom.ir.workload import Options, Workload
from meshloom.pipeline.families import Family
from meshloom.target.cgra import Cgra


class CgraFamily(Family[Cgra]):
    takes = (Gemm, Function, DataflowGraph)
    claims = ("ii_bound", "ii_proved_least", "ii_proof")

    def map(self, workload: Workload, options: Options, args: Mapping[str, Any]) -> Design:
        from meshloom.mapping.cgra import map_loop

        assert isinstance(workload, Gemm | Function | DataflowGraph)
        return map_loop(workload, self.target, options, args)

    def estimate(self, design: Design) -> Estimate:
        from meshloom.cost import cgra

        return cgra.estimate(design)

    def emit(self, design: Design, args: Mapping[str, Any]) -> dict[str, str]:
        from meshloom.emit import verilog

        return verilog.files(design.rewritten, args)

    def obligation(self, design: Design) -> str:
        from meshloom.verify import cgra

        return cgra.smtlib(design.rewritten)


FAMILY = CgraFamily
