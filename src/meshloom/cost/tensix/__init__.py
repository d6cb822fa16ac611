"""The analytical model of a Tensix design."""

from meshloom.cost.estimate import Estimate
from meshloom.design.design import Design
from meshloom.ir.gemm import Gemm


def estimate(design: Design) -> Estimate:
    if isinstance(design.workload, Gemm):
        from meshloom.cost.tensix.product import estimate_product

        return estimate_product(design)
    from meshloom.cost.tensix.group_report import estimate_group

    return estimate_group(design)
