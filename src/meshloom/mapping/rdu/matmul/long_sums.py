"""Cuts a K whose panels do not fit the chip into parts whose panels do. The parts are a batch of products, and a second
phase adds their results up."""

from math import inf

from msgspec.structs import replace

from meshloom.errors import Refused
from meshloom.ir.gemm import MAX_DIMENSION, Gemm
from meshloom.ir.graph import Graph, Operation
from meshloom.ir.precision import Precision
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.rounding import divisors
from meshloom.ir.workload import Options
from meshloom.mapping.rdu.matmul import unplaced_cycles
from meshloom.target.rdu import Rdu

_ROWS_HELD = (8, 32)
"""How many rows of one part a memory unit is to hold. Shorter parts have more results to add up."""
_THIN = 32
"""With fewer rows or columns, a product fetches its operands once however long K is."""
_LEAST_GAIN = 1.15
_MOST_GIB = 4096
"""Partial results may take half of a DRAM. One of no stated size is taken to hold this."""


def parts_of(gemm: Gemm, target: Rdu, options: Options) -> int:
    """As many as the model finds fastest. A schedule that the user gives is for the whole product."""
    rows = target.pmu.bytes / gemm.k / max(gemm.precision(name).bytes for name in "AB")
    is_free = options == Options(seed=options.seed, minimize=options.minimize)
    if not is_free or rows >= _ROWS_HELD[0] or min(gemm.m, gemm.n) < _THIN or not gemm.precision("A").is_float:
        return 1
    plain = Gemm(gemm.m, gemm.n, gemm.k, gemm.batch, gemm.precision("A"), gemm.precision("B"))
    choices = [each for each in divisors(gemm.k) if each * gemm.batch <= MAX_DIMENSION]
    counts = {next((each for each in choices if each * rows >= held), 1) for held in _ROWS_HELD} - {1}
    return min([1, *sorted(counts)], key=lambda parts: _cycles(plain, parts, target))


def in_parts(graph: Graph, target: Rdu, options: Options) -> Rewrite | None:
    """A product of a temporary may be attention's, which is better left whole to be fused."""
    from meshloom.transform.iterators import rank
    from meshloom.transform.partial_folds import partial_folds
    from meshloom.transform.to_matmul import factors, product_sizes

    stored = {each.name: each.precision for each in graph.tensors if each.role != "temporary"}

    def parts(fold: Operation) -> int:
        if not fold.is_contraction or len(fold.sizes) != rank(fold) + 1 or set(fold.sources) - stored.keys():
            return 1
        a, b, _ = factors(fold)
        batch, m, n = product_sizes(fold)
        if max(batch, m, n, fold.sizes[-1]) > MAX_DIMENSION:
            return 1
        return parts_of(Gemm(m, n, fold.sizes[-1], batch, stored[a.tensor], stored[b.tensor]), target, options)

    return partial_folds(graph, parts, in_runs=False)


def _cycles(gemm: Gemm, parts: int, target: Rdu) -> float:
    tier = target.tiers[0]
    partial = replace(gemm, k=gemm.k // parts, batch=gemm.batch * parts, out_dtype=Precision.Fp32)
    result_bytes = gemm.batch * gemm.m * gemm.n * Precision.Fp32.bytes
    if parts > 1 and 2 * parts * result_bytes > (target.drams[tier].gib or _MOST_GIB) * 2**30:
        return inf
    try:
        cycles = unplaced_cycles(partial if parts > 1 else gemm, target, Options())
    except Refused:
        return inf
    adding = (parts + 1) * result_bytes / target.bytes_per_cycle(tier, write=False) + target.reconfigure_cycles
    return cycles if parts == 1 else _LEAST_GAIN * (cycles + adding)
