"""Each family's mapper, model and emitter. They are imported late, so that one family never loads another."""

from collections.abc import Mapping
from typing import Any

from meshloom.cost.estimate import Estimate
from meshloom.design.design import Design
from meshloom.errors import BadInput, Refused
from meshloom.ir.function import Function
from meshloom.ir.gemm import Gemm
from meshloom.ir.graph import Graph
from meshloom.ir.workload import Options, Workload
from meshloom.target.cgra import Cgra
from meshloom.target.families import AnyTarget
from meshloom.target.tensix import Tensix


def map_workload(workload: Workload, target: AnyTarget, options: Options, args: Mapping[str, Any]) -> Design:
    if isinstance(target, Cgra):
        from meshloom.mapping.cgra import map_loop

        assert not isinstance(workload, Graph)
        return map_loop(workload, target, options, args)
    if isinstance(target, Tensix):
        from meshloom.mapping import tensix

        assert isinstance(workload, Gemm)
        return tensix.map_gemm(workload, target, options)
    if isinstance(workload, Gemm):
        from meshloom.mapping.rdu.matmul import map_gemm

        return map_gemm(workload, target, options)
    from meshloom.mapping.rdu.cells import map_function

    assert isinstance(workload, Function)
    return map_function(workload, target, options, args)


def estimate(design: Design) -> Estimate:
    if isinstance(design.target, Cgra):
        from meshloom.cost import cgra

        return cgra.estimate(design)
    if isinstance(design.target, Tensix):
        from meshloom.cost import tensix

        return tensix.estimate(design)
    if isinstance(design.workload, Gemm):
        from meshloom.cost.matmul.estimate import estimate as estimate_product

        return estimate_product(design, design.workload)
    from meshloom.cost import cells

    return cells.estimate(design)


def emitted(design: Design, args: Mapping[str, Any]) -> dict[str, str]:
    """The chip's code: each file's text, by its path."""
    if isinstance(design.target, Cgra):
        from meshloom.emit import verilog

        return verilog.files(design, args)
    if isinstance(design.target, Tensix):
        from meshloom.emit import metalium

        return metalium.files(design)
    raise Refused(
        f"{design.target.name} has no public code format: its configuration is the design.json that `map -o` writes. "
        "emit writes TT-Metalium for Tensix targets and Verilog for CGRAs",
        ["Emit(rdu)"],
    )


def obligation(design: Design) -> str:
    """The equivalence of a loop's datapath and its source, as SMT-LIB."""
    if isinstance(design.target, Cgra):
        from meshloom.verify import cgra

        return cgra.smtlib(design)
    if not isinstance(design.workload, Function):
        raise BadInput("only a loop's datapath has an SMT-LIB obligation; a product is proved by coverage", field="smt")
    from meshloom.verify import equivalence

    return equivalence.smtlib(design)
