"""The model of a CGRA design: each context's II and length, times its expected trips."""

from collections import Counter
from typing import NamedTuple

from msgspec.structs import replace

from meshloom.cost.estimate import Estimate, GemmRow, Limit, OperandRow, StageRow, unshared_operand
from meshloom.design.cgra import Bounds, CgraSchedule, Context, LoopCounts, Modulo
from meshloom.design.cgra_wiring import Issue, trace
from meshloom.design.design import Design
from meshloom.ir.dataflow_graph import DataflowGraph
from meshloom.ir.gemm import Gemm
from meshloom.ir.gemm_nest import block_of
from meshloom.ir.ops import OPS
from meshloom.ir.precision import Precision
from meshloom.ir.rounding import ceil_div
from meshloom.ir.workload import Dataflow
from meshloom.target.cgra import MEMORY, Cgra

_FLOPS = {"fadd": 1, "fsub": 1, "fmul": 1, "fdiv": 1, "fmac": 2}
_PAIRS = (("mul", "add"), ("fmul", "fadd"))


class _ContextCost(NamedTuple):
    """One context. `stall` is the cycles that a trip waits for the heap."""

    context: Context
    bounds: Bounds
    trips: LoopCounts
    issues: list[Issue]
    stall: int

    @property
    def cycles(self) -> int:
        return self.context.cycles(self.trips)

    @property
    def repeats(self) -> bool:
        """Whether this is the body of an innermost loop, or a graph."""
        return self.context.loop is not None or bool(self.bounds.serial) or self.issues[0].instruction.node is not None

    @property
    def macs(self) -> int:
        """A multiply counts only where there is an add to go with it."""
        pairs = (min(self.count({multiply: 1}), self.count({add: 1})) for multiply, add in _PAIRS)
        return sum(pairs) + self.count({"mac": 1, "fmac": 1})

    def count(self, weights: dict[str, int]) -> int:
        """Operations over all trips, each with its weight."""
        each = (
            weights.get(cell.op, 0) * (self.context.lanes if issue.instruction.packed else 1)
            for issue in self.issues
            for cell in issue.instruction.cells
        )
        return sum(each) * self.trips.total


def estimate(design: Design) -> Estimate:
    target, (phase,), workload = design.target, design.phases, design.workload
    op, plan = phase.configuration, phase.schedule
    assert isinstance(target, Cgra) and isinstance(plan, CgraSchedule)
    costs = [_context_cost(*each, op, target) for each in zip(op.contexts, plan.bounds, plan.trips, strict=True)]
    loops = [cost for cost in costs if cost.repeats] or costs
    main = max(loops, key=lambda cost: (cost.trips.total > 0, cost.cycles), default=None)
    compute = sum(cost.cycles for cost in costs) + sum(trips.reached + trips.total for trips in plan.outer)
    stalled = sum(cost.stall * cost.trips.total for cost in costs)
    loaded, stored = _moved("load", plan.loaded, costs, op), _moved("store", plan.stored, costs, op)
    size = sum(loaded.values()) + sum(stored.values())
    heap_cycles = target.access_cycles(size) if size else 0
    stages = tuple(_row(cost, _interval(cost, costs)) for cost in costs)
    # Where loops differ in their pace, an iteration is the largest II of the longest loop, and the rest joins the fill.
    pace = max((stage.ii for stage in stages), default=1)
    iterations = (main.trips.total - 1) * _interval(main, costs) // pace + 1 if main and main.trips.total else 0
    ops = {cell.op for cost in costs for issue in cost.issues for cell in issue.instruction.cells}
    floats = any(OPS[name].gives == "float" for name in ops & OPS.keys())
    lanes = max((context.lanes for context in op.contexts), default=1)
    precision = Precision.Fp32 if floats else Precision(f"int{target.word_bits // lanes}")
    macs = sum(cost.macs for cost in costs)
    flops = sum(cost.count(_FLOPS) for cost in costs)
    if isinstance(workload, Gemm):
        precision, macs = workload.precision("A"), workload.macs
    elif isinstance(workload, DataflowGraph):
        macs = flops = 0
    guessed = {"trip_counts": "guessed"} if any(each.guessed for each in (*plan.trips, *plan.outer)) else {}
    starved = bool(main and main.stall)
    limit, limited_by = _limit(main, target) if main else ("latency", "the function computes nothing")
    return Estimate(
        precision=precision,
        par=1,
        par_capacity=1,
        stages=stages,
        token_cycles=((),),
        fu_share=len(main.issues) / (len(phase.units) * main.context.ii) if main else None,
        iterations=iterations,
        fill_cycles=compute - max(0, iterations - 1) * pace,
        compute_cycles=compute if iterations else 0,
        operand_stall_cycles=stalled,
        dram_bytes=size,
        dram_cycles=heap_cycles,
        modeled_cycles=compute + stalled,
        lower_bound_cycles=_lower_bound(design, target, costs, plan),
        bound="dram" if starved else "compute",
        limit=limit,
        limited_by=limited_by,
        macs=macs,
        flops=flops,
        operands=_operands(loaded, op) or None,
        gemm=_product(design, workload, main) if main and isinstance(workload, Gemm) else None,
        fabric=_links(costs),
        assumed=plan.assumed,
        details=(_details(main, costs) if main and main.repeats else {}) | guessed,
    )


def _context_cost(context: Context, bounds: Bounds, trips: LoopCounts, op: Modulo, target: Cgra) -> _ContextCost:
    """For the stalls, every guarded access is taken to happen."""
    issues, sizes = trace(context, target), Counter[int]()
    for issue in issues:
        sizes[issue.time % context.ii] += _bytes(issue, context, op)
    stall = sum(target.access_cycles(size) - 1 for size in sizes.values())
    return _ContextCost(context, bounds, trips, issues, stall)


def _bytes(issue: Issue, context: Context, op: Modulo) -> int:
    array = op.heap.get(issue.instruction.cells[0].array)
    return (context.lanes if issue.instruction.packed else 1) * array.precision.bits // 8 if array else 0


def _moved(kind: str, counted: dict[str, int], costs: list[_ContextCost], op: Modulo) -> dict[str, int]:
    """The bytes of each array that its loads move, or its stores."""
    moved: Counter[str] = Counter()
    for cost in costs:
        for issue in cost.issues:
            if (cell := issue.instruction.cells[0]).op == kind and cell.array:
                moved[cell.array] += _bytes(issue, cost.context, op) * cost.trips.total
    return {**moved, **{name: counted[name] * op.heap[name].precision.bits // 8 for name in moved if name in counted}}


def _operands(loaded: dict[str, int], op: Modulo) -> tuple[OperandRow, ...]:
    rows, why = [], "The array has no buffers, so each load goes to the heap."
    for name, size in (+Counter(loaded)).items():
        copies = max(1, round(size / max(1, op.heap[name].end - op.heap[name].base)))
        rows.append(unshared_operand(name, size, copies, why))
    return tuple(rows)


def _lower_bound(design: Design, target: Cgra, costs: list[_ContextCost], plan: CgraSchedule) -> int:
    """A product needs its multiplies, and one iteration of a graph its slots. A function may be lowered in other ways,
    to which its IIs' bounds do not apply; but the counter starts at most one word of lanes a cycle."""
    if isinstance(design.workload, Gemm):
        return design.workload.macs // max(1, target.multiplies(design.workload.precision("A")))
    if isinstance(design.workload, DataflowGraph):
        return max(costs[0].bounds.resource, costs[0].bounds.memory, costs[0].bounds.recurrence)
    counted = [cost for cost in costs if cost.context.loop is not None and not cost.trips.guessed]
    inner = sum(cost.trips.total * cost.context.lanes for cost in counted)
    return max([inner, *(trips.total for trips in plan.outer if not trips.guessed)]) // target.lanes


def _product(design: Design, gemm: Gemm, main: _ContextCost) -> GemmRow:
    """All of K is one chunk, whose loads are instructions of the loop."""
    (rows, columns), steps = block_of(gemm, design.options), ceil_div(gemm.k, main.context.lanes)
    return GemmRow(
        m=gemm.m,
        n=gemm.n,
        k=gemm.k,
        tile_m=rows,
        tile_n=columns,
        row_tiles=ceil_div(gemm.m, rows),
        col_tiles=ceil_div(gemm.n, columns),
        k_tile=gemm.k,
        k_chunks=1,
        kk=1,
        lanes=main.context.lanes,
        iters_per_tile=steps,
        chunk_load_cycles=steps * (main.bounds.memory + main.stall),
        chunk_compute_cycles=steps * main.context.ii,
        chunks_in_sequence=1,
        dataflow=Dataflow.Reduction.value,
        accumulator=gemm.accumulator.name,
    )


def _interval(cost: _ContextCost, costs: list[_ContextCost]) -> int:
    """Cycles between two trips: the II, or for a loop that is not pipelined its whole body and the jump back."""
    if not cost.bounds.serial:
        return cost.context.ii
    body = [each.context for each in costs if each.bounds.serial == cost.bounds.serial]
    return 1 + sum(context.start_cycles + context.length for context in body)


def _row(cost: _ContextCost, ii: int) -> StageRow:
    """Straight-line code starts once, so the words that it is folded into are no II."""
    context, bounds = cost.context, cost.bounds
    if not cost.repeats:
        bounds, ii = replace(bounds, resource=0, memory=0), 1
    return StageRow(
        name=context.name,
        host="element",
        resource_ii=bounds.resource,
        recurrence_ii=bounds.recurrence,
        memory_ii=bounds.memory,
        ii=ii,
        latency=context.length,
        cells=sum(len(issue.instruction.cells) for issue in cost.issues),
        pcus=len({word.site for word in context.words}),
        critical=False,
    )


def _limit(cost: _ContextCost, target: Cgra) -> tuple[Limit, str]:
    context, bounds = cost.context, cost.bounds
    counted, place = bounds.counted, "" if context.loop is None else f" in the {context.name}"
    if bounds.serial:
        return "sram", f"running the {context.name} one iteration at a time, since as a pipeline {bounds.serial}"
    if cost.stall:
        return "dram", f"the heap's {target.dram.gbps:g} GB/s, which stalls each iteration{place}"
    if not cost.repeats:
        return "latency", f"the {context.length} cycles of its longest chain of operations; there is no loop to overlap"
    if cost.trips.reached > 1 and cost.cycles > 1.25 * cost.trips.total * context.ii:
        idle = context.start_cycles + context.length - context.ii
        overhead = f"{idle} cycles for each of {cost.trips.reached:,} runs"
        return "latency", f"starting and draining the {context.name}, {overhead} at II {context.ii}"
    if context.ii == 1:
        lanes = f"of {context.lanes} lanes " if context.lanes > 1 else ""
        return (
            "compute",
            f"the counter, which starts one iteration {lanes}a cycle{place} (II 1, the least)",
        )
    if context.ii > counted:
        proof = "proved least by SAT" if context.ii == bounds.least else f"not proved least; {bounds.least} may do"
        return "links", f"routing{place}, at II {context.ii} ({proof})"
    scarce = f"elements that have {bounds.scarce}" if bounds.scarce else f"{target.elements} elements"
    causes: list[tuple[int, Limit, str]] = [
        (bounds.recurrence, "recurrence", f"the recurrence of {bounds.carried}"),
        (bounds.resource, "compute", f"the {scarce}"),
        (bounds.memory, "ports", f"the {len(target.sites_with(MEMORY))} memory ports"),
    ]
    binding = [(limit, cause) for bound, limit, cause in causes if bound == counted]
    binding = binding or [("latency", f"the sequencer's {target.stages} stages, which an iteration must fit")]
    return binding[0][0], f"{', and '.join(cause for _, cause in binding)}, at II {counted} (proved least){place}"


def _details(main: _ContextCost, costs: list[_ContextCost]) -> dict[str, int | float | str | bool | None]:
    """The II is that of the context that takes longest."""
    bounds, ii = main.bounds, _interval(main, costs)
    return {
        "ii": ii,
        "ii_bound": bounds.least,
        "ii_proved_least": ii == bounds.least,
        "ii_proof": "counting" if ii == bounds.counted else "sat" if ii == bounds.least else None,
        "lanes": main.context.lanes,
        "fused": sum(len(issue.instruction.cells) > 1 for cost in costs for issue in cost.issues),
        "config_words": max(cost.context.base + cost.context.ii for cost in costs),
    }


def _links(costs: list[_ContextCost]) -> dict[str, int | bool | None]:
    """Routes are moves in the words, and a link carries one word in each slot."""
    hops = sum(to.kind == "link" for cost in costs for word in cost.context.words for to, _ in word.moves)
    longest = max((origin.hops for p in costs for issue in p.issues for origin in issue.origins.values()), default=0)
    return {
        "total_hops": hops,
        "max_hops": longest,
        "max_link_occupancy": min(1, hops),
        "vector_links": 1,
        "routed_statically": True,
        "control": None,
    }
