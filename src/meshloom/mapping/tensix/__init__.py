"""Maps a product onto a Tensix chip."""

from msgspec.structs import replace

from meshloom.cost.objective import Objective
from meshloom.design.design import FORMAT, Design
from meshloom.errors import Refused
from meshloom.ir.gemm import Gemm
from meshloom.ir.gemm_graph import operand_tensors
from meshloom.ir.workload import Options
from meshloom.mapping.tensix.assemble import assemble
from meshloom.mapping.tensix.request import read_request
from meshloom.mapping.tensix.search import search
from meshloom.target.tensix import Tensix

__all__ = ["map_gemm"]


def map_gemm(gemm: Gemm, target: Tensix, options: Options) -> Design:
    if gemm.operands:
        raise Refused("on Tensix a product with layouts of its own must be given as a graph", ["Operands"])
    request = read_request(gemm, target, options)
    phase = assemble(gemm, request.problem, target, search(request, target, Objective(target, options.minimize)))
    tensors = tuple(replace(each, tier=options.tier.get(each.name, target.dram.tier)) for each in operand_tensors(gemm))
    return Design(FORMAT, gemm, target, options, tensors, (phase,))
