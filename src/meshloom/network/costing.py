"""The cost of a layer that is not a product, on a Tensix chip, for which no design is made."""

from math import ceil, prod

from meshloom.cost.tensix.layers import layer_cost
from meshloom.ir import walk
from meshloom.ir.function import Apply, Const, For, Function, Load, Stmt
from meshloom.ir.ops import OPS
from meshloom.report.row import WorkloadRow
from meshloom.target.tensix import Tensix


def costed_row(function: Function, target: Tensix) -> WorkloadRow:
    """Each array crosses to or from DRAM once, but no more of it than the loops touch."""
    operations, touched = 0, dict.fromkeys((array.name for array in function.arrays), 0)
    pending: list[tuple[Stmt, int]] = [(statement, 1) for statement in function.body]
    while pending:
        statement, runs = pending.pop()
        if isinstance(statement, For):
            assert isinstance(statement.stop, Const), "a network's loops have constant bounds"
            pending += [(inner, runs * int(statement.stop.value)) for inner in statement.body]
        for part in walk.parts(*walk.operands(statement)):
            if isinstance(part, Load):
                touched[part.array] += runs
            operations += runs * (isinstance(part, Apply) and OPS[part.op].gives == "float")
    words = {a: prod(a.shape) if a.writes_through else min(prod(a.shape), touched[a.name]) for a in function.arrays}
    dram_bytes = ceil(sum(count * array.precision.bytes for array, count in words.items()))
    cost = layer_cost(target, dram_bytes, operations)
    return WorkloadRow(
        name=function.name,
        kind="kernel",
        target=target.name,
        dram_bytes=dram_bytes,
        modeled_cycles=cost.cycles,
        bound=cost.bound,
        macs=0,
        time_us=cost.cycles / target.sustained_ghz / 1e3,
        limited_by=cost.limited_by,
        certificate_omitted="costed, not emitted: only products have designs on Tensix",
        details={"emitted": False},
    )
