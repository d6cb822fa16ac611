"""Options that were given are obeyed, where a product's design shows it."""

from collections.abc import Iterator
from math import prod

from meshloom.design.blocks import Move, Product
from meshloom.design.design import Design, Phase
from meshloom.ir.workload import Dataflow, Options
from meshloom.target.rdu import Rdu
from meshloom.verify.findings import Findings
from meshloom.verify.iteration_domain import Leaf
from meshloom.verify.legality.compute import stream_extents


def check(design: Design, phase: Phase, programs: list[list[Leaf]], target: Rdu, findings: Findings) -> None:
    options = design.options
    for op, _, _ in (leaf for program in programs for leaf in program):
        if isinstance(op, Move) and options.lanes:
            findings.check(op.lanes <= options.lanes, "the design does not obey the option lanes")
        if isinstance(op, Product):
            for option, obeyed in _obeyed(options, op, phase, target):
                findings.check(obeyed, f"the design does not obey the option {option}")


def _obeyed(options: Options, product: Product, phase: Phase, target: Rdu) -> Iterator[tuple[str, bool]]:
    if options.dataflow:
        yield "dataflow", product.dataflow is options.dataflow
    if options.par:
        yield "par", len(product.multipliers) == options.par
    if options.lanes:
        per_stage = target.pcu.systolic or product.dataflow is Dataflow.WeightStationary
        used = prod(product.lanes)
        yield "lanes", used <= options.lanes * target.pcu.stages if per_stage else used == options.lanes
    if options.ordered_floats and product.accumulator.is_float:
        yield "ordered_floats", product.lanes[2] == 1 and all(unit.addend is None for unit in product.multipliers)
    if options.tile:
        _, m, n = phase.windows["C"].shape
        tile = min(options.tile[0], m), min(options.tile[-1], n)
        held = {(sum(box[1] for box in a), sum(box[2] for box in b)) for a, b in stream_extents(product, phase)}
        yield "tile", held == {tile}
    if options.tile_k:
        chunks = {box[2] for a, _ in stream_extents(product, phase) for box in a}
        yield "tile_k", chunks == {min(options.tile_k, phase.windows["A"].shape[2])}
