"""A product's design on an RDU writes every element of C once, with the value that the workload gives it."""

from collections.abc import Iterator

from meshloom.design.design import Design
from meshloom.ir.gemm import Gemm
from meshloom.verify.findings import Findings, Refuted, Undecided, require
from meshloom.verify.iteration_domain import normal
from meshloom.verify.pieces import Sum, plus, triple
from meshloom.verify.tiling import Repeat, Tile, miscounted
from meshloom.verify.tracing import Store, Tracer


def check(design: Design, findings: Findings) -> None:
    gemm = design.workload
    assert isinstance(gemm, Gemm)
    check_tensors(design, gemm)
    tiles: list[Tile] = []
    for phase in design.phases:
        tracer = Tracer(design, gemm, phase)
        for store in tracer.stores:
            tiles += _tiles(store, tracer)
        findings.steps += tracer.steps
        findings.vars += len({axis[:2] for store in tracer.stores for axis in store.domain}) + 4
    if wrong := miscounted(tiles, (gemm.batch, gemm.m, gemm.n)):
        raise Refuted(f"C{list(wrong[0])} is written {wrong[1]} times")
    findings.steps += len(tiles)
    findings.width = gemm.accumulator.bits
    findings.prove("coverage: each element of C is written once, from each k once, and every box is in bounds")
    if gemm.epilogue:
        findings.prove("coverage: the steps after the product are the workload's, on the same element of each operand")
    if not gemm.precision("C").is_float:
        findings.assume(f"the sums fit {gemm.accumulator.bits} bits, and the results {gemm.precision('C')}")
    elif not design.options.ordered_floats:
        findings.assume("the float products along k may be added in any order")


def check_tensors(design: Design, gemm: Gemm) -> None:
    """The design's tensors are the product's operands."""
    tensors = {tensor.name: tensor for tensor in design.tensors}
    logical = {"A": (gemm.m, gemm.k), "B": (gemm.k, gemm.n)}
    for name, operand in gemm.storage.items():
        shape = (gemm.batch, *logical.get(name, (gemm.m, gemm.n)))
        require(operand.layout.shape == shape, f"the workload lays {name} out in another shape than {shape}")
        tensor = tensors.pop(name, None)
        wanted = (gemm.precision(name), operand.shape, "output" if name == "C" else "input")
        require(
            tensor and (tensor.precision, tensor.shape, tensor.role) == wanted,
            f"the design has no {wanted[2]} tensor {name} of {wanted[0]} and shape {wanted[1]}",
        )
    for name, tensor in tensors.items():
        require(tensor.role == "temporary", f"tensor '{name}' is no operand of the product")


def _tiles(store: Store, tracer: Tracer) -> Iterator[Tile]:
    """Where a store writes, once it is shown to write the right values there."""
    stage = f"stage '{store.stage}'"
    origin = [normal(axis, store.domain) for axis in store.access.box.origin]
    start, terms = triple(axis.const for axis in origin), tuple(axis.terms for axis in origin)
    for piece in store.block.pieces:
        if isinstance(piece.value, Sum) and (gap := tracer.gap(piece.value.tiles)):
            raise Refuted(f"{stage} stores sums that take k = {gap[0][0]} {gap[1]} times")
        require(piece.value == tracer.result, f"{stage} stores another value than the workload's")
        require(
            (piece.at, piece.terms) == (plus(start, piece.low), terms), f"{stage} stores elements of C out of place"
        )
    repeats = []
    for axis in store.domain:
        moves = [Repeat(step, at, axis.size) for at in range(3) for name, step in terms[at] if name == axis.counter]
        if len(moves) > 1:
            raise Undecided(f"{stage} moves along two axes of C with one counter")
        if axis.size > 1:
            repeats.append(moves[0] if moves else Repeat(0, 0, axis.size))
    first = {axis.counter: axis.start for axis in store.domain}
    yield Tile(tuple(axis.at(first) for axis in origin), store.block.extent, tuple(sorted(repeats)))
