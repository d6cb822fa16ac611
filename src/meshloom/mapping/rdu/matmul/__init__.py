"""Maps a product onto an RDU: ranks schedules with the model, then places and routes the best that will go."""

from meshloom.design.design import FORMAT, Design
from meshloom.errors import Refused
from meshloom.ir.gemm import Gemm
from meshloom.ir.graph import Graph
from meshloom.ir.workload import Options
from meshloom.mapping.rdu.group import group_of
from meshloom.mapping.rdu.matmul.route_fallback import best_routed
from meshloom.mapping.rdu.matmul.search import first_choice
from meshloom.mapping.rdu.matmul.task import task_of
from meshloom.target.rdu import Rdu


def map_gemm(workload: Gemm | Graph, target: Rdu, options: Options) -> Design:
    """A graph is one contraction, and element-wise operations on its result."""
    task = task_of(group_of(workload), target, options)
    return Design(FORMAT, workload, target, options, tuple(task.problem.tensors.values()), (best_routed(task),))


def unplaced_cycles(workload: Gemm | Graph, target: Rdu, options: Options) -> float:
    return first_choice(task_of(group_of(workload), target, options).problem).cycles


def declines(graph: Graph, target: Rdu) -> str:
    """Why `map_gemm` does not take this group; "" if it does. It makes no search."""
    try:
        task_of(group_of(graph), target, Options())
    except Refused as refusal:
        return refusal.message
    return ""
