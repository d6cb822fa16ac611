"""A design of block products on an RDU writes every element of its results once, with the workload's value."""

from collections import defaultdict

from meshloom.design.blocks import Move
from meshloom.design.design import Design
from meshloom.ir.gemm import Gemm
from meshloom.ir.graph import Graph
from meshloom.ir.layout import Layout
from meshloom.verify import masks
from meshloom.verify.findings import Findings, Refuted, Undecided, require
from meshloom.verify.iteration_domain import normal
from meshloom.verify.matrices import Matrices
from meshloom.verify.pieces import Sum, constants_and_terms, plus
from meshloom.verify.tiling import RepeatedBox, miscounted, swept
from meshloom.verify.tracing import TracedStore, Tracer


def check(design: Design, findings: Findings) -> None:
    workload = design.workload
    assert isinstance(workload, Gemm | Graph)
    matrices = Matrices(workload)
    check_tensors(design, workload)
    tiles: dict[Layout, list[RepeatedBox]] = defaultdict(list)
    for phase in design.phases:
        tracer = Tracer(design, matrices, phase)
        for store in tracer.stores:
            tiles[store.matrix].append(_written(store, tracer))
        findings.steps += tracer.steps
        findings.vars += len({axis[:2] for store in tracer.stores for axis in store.domain}) + 4
    for name in sorted(matrices.written):
        own = [matrix for matrix in tiles if matrix.tensor == name]
        require(own, f"{name}[0, 0, 0] is written 0 times")
        if len(own) > 1:
            raise Undecided(f"{name} is written through several windows")
        if wrong := miscounted(tiles[own[0]], own[0].shape):
            raise Refuted(f"{name}{list(wrong[0])} is written {wrong[1]} times")
        findings.steps += len(tiles[own[0]])
    _conclude(design, matrices, findings)


def _conclude(design: Design, matrices: Matrices, findings: Findings) -> None:
    names = " and ".join(sorted(matrices.written))
    findings.prove(f"coverage: each element of {names} is written once, from each k once, and every box is in bounds")
    moves = [op for phase in design.phases for op in phase.ops]
    widths = {move.through.width for move in moves if isinstance(move, Move) and move.through}
    if widths:
        findings.prove("coverage: the cells after the product are the workload's, on the same element of each operand")
    for accumulator in dict.fromkeys(each.accumulator for each in matrices.contractions.values()):
        findings.width = max(findings.width, accumulator.bits)
        if not accumulator.is_float:
            formats = " and ".join(sorted({matrices.tensors[name].precision for name in matrices.written}))
            findings.assume(f"the sums fit {accumulator.bits} bits, and the results {formats}")
        elif not design.options.ordered_floats:
            findings.assume("the float products along k may be added in any order")
    if matrices.folds and not design.options.ordered_floats:
        findings.assume("the floats along a row may be combined in any order")
    if matrices.skips:
        findings.assume(masks.ASSUMPTION)
    if widths and isinstance(design.workload, Graph):
        findings.assume(f"values that are not stored need no rounding, and their integers fit {min(widths)} bits")


def check_tensors(design: Design, workload: Gemm | Graph) -> None:
    """The design's tensors are those that the workload takes and gives."""
    tensors = design.tensors_by_name
    for name, wanted in Matrices(workload).tensors.items():
        tensor = tensors.pop(name, None)
        require(
            tensor and (tensor.precision, tensor.shape, tensor.role) == (wanted.precision, wanted.shape, wanted.role),
            f"the design has no {wanted.role} tensor {name} of {wanted.precision} and shape {wanted.shape}",
        )
    for name, tensor in tensors.items():
        require(tensor.role == "temporary", f"tensor '{name}' is no operand of the product")


def _written(store: TracedStore, tracer: Tracer) -> RepeatedBox:
    """Where a store writes, once it is shown to write the right values there."""
    stage, name = f"stage '{store.stage}'", store.matrix.tensor
    origin = [normal(axis, store.domain) for axis in store.access.box.origin]
    start, terms = constants_and_terms(origin)
    rounded = tracer.matrices.number("rounded", store.wanted, tracer.matrices.tensors[name].precision)
    for piece in store.block.pieces:
        if isinstance(piece.value, Sum) and (gap := tracer.gap(piece.value)):
            raise Refuted(f"{stage} stores sums that take k = {gap[0][0]} {gap[1]} times")
        require(piece.value in (store.wanted, rounded), f"{stage} stores another value than the workload's")
        placed = (piece.at, piece.terms) == (plus(start, piece.low), terms)
        require(placed, f"{stage} stores elements of {name} out of place")
    return swept(origin, store.block.extent, store.domain, f"{stage} moves along two axes of {name} with one counter")
