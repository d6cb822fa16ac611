"""Plasticine and SambaNova meshes."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from meshloom.cost.estimate import Estimate
from meshloom.cost.group_roofline import is_pipeline
from meshloom.design.design import Design
from meshloom.design.gemm_schedule import GemmSchedule
from meshloom.design.region import StreamSchedule
from meshloom.errors import Refused
from meshloom.ir.function import Function
from meshloom.ir.gemm import Gemm
from meshloom.ir.graph import Graph, Operation
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.workload import Options, Workload
from meshloom.pipeline.families import Family
from meshloom.target.rdu import Rdu

if TYPE_CHECKING:
    from meshloom.transform.lowering import CalleeForm

THIN_FILTERS, THIN_TAPS = 4, 49


class RduFamily(Family[Rdu]):
    takes = (Gemm, Function, Graph)

    def map(self, workload: Workload, options: Options, args: Mapping[str, Any]) -> Design:
        if isinstance(workload, Graph) and self._streams_rows(workload):
            from meshloom.mapping.rdu.rowwise import map_rowwise

            return map_rowwise(workload, self.target, options)
        if isinstance(workload, Gemm | Graph):
            from meshloom.mapping.rdu.matmul import map_gemm

            return map_gemm(workload, self.target, options)
        from meshloom.mapping.rdu.cells import map_function

        assert isinstance(workload, Function)
        return map_function(workload, self.target, options, args)

    def unplaced_cycles(self, workload: Workload, options: Options) -> float | None:
        if isinstance(workload, Graph) and self._streams_rows(workload):
            from meshloom.mapping.rdu import rowwise

            return rowwise.unplaced_cycles(workload, self.target, options)
        if isinstance(workload, Gemm | Graph):
            from meshloom.mapping.rdu import matmul

            return matmul.unplaced_cycles(workload, self.target, options)
        return None

    def _streams_rows(self, group: Graph) -> bool:
        return not self.joins(group) if group.macs else takes_rows(group, self.target)

    def prepare(self, graph: Graph, options: Options) -> list[Rewrite]:
        from meshloom.mapping.rdu.matmul.long_sums import in_parts
        from meshloom.transform.channels_last import channels_last

        if turned := channels_last(graph):
            graph = turned.graph
        return list(filter(None, [turned, in_parts(graph, self.target, options)]))

    def expansion(self, gemm: Gemm, options: Options) -> Rewrite | None:
        from meshloom.mapping.rdu.matmul.long_sums import parts_of

        if gemm.operands or parts_of(gemm, self.target, options) == 1:
            return None
        from meshloom.transform.expansion import expanded

        return expanded(gemm)

    def declines(self, group: Graph) -> str:
        from meshloom.mapping.rdu.matmul import declines

        return declines(group, self.target) if group.nodes[0].macs else ""

    def joins(self, group: Graph) -> str:
        if not is_pipeline(group):
            return "only a product with other products or reductions along its rows is streamed"
        from meshloom.mapping.rdu.rowwise import steps_of

        try:
            steps_of(group, self.target)
        except Refused as refusal:
            return refusal.message
        return ""

    def forms(self, group: Graph) -> "tuple[CalleeForm, ...]":
        """A product fetches its image once for each tap. With few filters to share those fetches, as in a depthwise
        layer, loops that keep the last rows of the image on chip move several times less."""
        from meshloom.mapping.rdu.matmul import declines
        from meshloom.transform.to_matmul import to_matmul

        if not self.joins(group):
            return ("group",)
        if not group.nodes[0].macs or (declines(group, self.target) and not to_matmul(group)):
            return ("loops",)
        if (call := to_matmul(group)) and isinstance(gemm := call.callee, Gemm) and not gemm.operands:
            return ("matmul",)
        return ("group", "loops") if _is_thin(group) else ("group",)

    def estimate(self, design: Design) -> Estimate:
        if len(design.phases[0].regions) > 2 or isinstance(design.phases[0].schedule, StreamSchedule):
            from meshloom.cost import rowwise

            return rowwise.estimate(design)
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


def takes_rows(group: Graph, target: Rdu) -> bool:
    """Whether it can run as a pipeline of rows."""
    from meshloom.mapping.rdu.rowwise import steps_of

    try:
        return bool(steps_of(group, target))
    except Refused:
        return False


def _is_thin(group: Graph) -> bool:
    from meshloom.transform.to_matmul import factors, product_sizes

    contraction, sizes = group.nodes[0], {tensor.name: tensor.size for tensor in group.tensors}
    assert isinstance(contraction, Operation)
    a, b, _ = factors(contraction)
    batch, m, n = product_sizes(contraction)
    k = contraction.macs // (batch * m * n)
    repeats = batch * m * k > sizes[a.tensor] or batch * k * n > sizes[b.tensor]
    return repeats and min(m, n) <= THIN_FILTERS and 1 < k <= THIN_TAPS


FAMILY = RduFamily
