"""Options that were given are obeyed, where the design shows it."""

from meshloom.design.blocks import Move, Product
from meshloom.design.design import Design
from meshloom.verify.findings import Findings
from meshloom.verify.nests import Leaf


def check(design: Design, programs: list[list[Leaf]], findings: Findings) -> None:
    options = design.options
    for op, _, _ in (leaf for program in programs for leaf in program):
        if isinstance(op, Product) and options.dataflow:
            findings.check(op.dataflow is options.dataflow, f"the dataflow is not {options.dataflow}, as asked")
        if isinstance(op, Move) and options.lanes:
            findings.check(op.lanes <= options.lanes, f"a move uses more than the {options.lanes} lanes asked for")
