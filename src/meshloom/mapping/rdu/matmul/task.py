"""A group with one product, as the search and the builder take it."""

from typing import NamedTuple

from meshloom.cost.matmul.problem import Epilogue, MatmulProblem
from meshloom.errors import Refused, exhausted
from meshloom.ir.layout import Layout
from meshloom.ir.precision import AccPolicy
from meshloom.ir.workload import Options
from meshloom.mapping.rdu.capacity import check_capabilities, check_dram, check_spread
from meshloom.mapping.rdu.group import Group
from meshloom.mapping.rdu.home_sites import in_its_tier
from meshloom.mapping.rdu.stream_cells import CellChain
from meshloom.mapping.rdu.terms import MatrixTerm, upstream
from meshloom.target.capability import Capability, for_operation
from meshloom.target.rdu import Rdu


class MatmulTask(NamedTuple):
    """`epilogue` makes the results from the `product` and from the `extras`, each read through the window named."""

    problem: MatmulProblem
    epilogue: CellChain
    product: MatrixTerm
    extras: dict[MatrixTerm, str]


def task_of(group: Group, target: Rdu, options: Options) -> MatmulTask:
    """Refuses what no schedule could mend."""
    terms = upstream(group.results.values())
    products = [term for term in terms if term.op == "product"]
    if (
        len(products) != 1
        or any(term.op == "fold" for term in terms)
        or any(factor.op != "read" for factor in products[0].args)
    ):
        raise Refused("it is not one product of stored operands", ["Fusion(product)"])
    (product,), tensors = products, {tensor.name: tensor for tensor in group.tensors}
    a, b = (_layout(factor) for factor in product.args)
    assert product.precision
    accumulator = AccPolicy.for_result(product.precision).interm_precision
    needs = [Capability("Precision", each) for each in (tensors[a.tensor].precision, tensors[b.tensor].precision)]
    needs += [Capability("Precision", accumulator)] * (accumulator.bits == 64)
    needs += [for_operation(term.op) for term in terms if term.is_cell]
    check_capabilities(group.name, needs, target)
    chain = CellChain(group.name, list(group.results.values()), target, group.wide or accumulator.bits == 64)
    reads = [term for term in chain.sources if term is not product]
    windows = {"A": a, "B": b}
    results = [_window(windows, "C", layout) for layout in group.results]
    extras = {term: _window(windows, _layout(term).tensor, _layout(term)) for term in reads}
    written = {layout.tensor for layout in group.results}
    for layout in (a, b, *(each for each in map(_layout, reads) if each not in group.results)):
        if layout.tensor in written:
            raise Refused(f"{group.name} overwrites {layout.tensor} while it still reads it", ["Fusion(product)"])
    problem = MatmulProblem(
        group.name,
        windows,
        [in_its_tier(each, target, options) for each in group.tensors],
        accumulator,
        Epilogue(tuple(results), len(chain.cells), len(chain.runs), chain.depth, chain.interval, chain.width),
        target,
        options,
    )
    _check(problem)
    return MatmulTask(problem, chain, product, extras)


def _layout(read: MatrixTerm) -> Layout:
    assert read.layout
    return read.layout


def _window(windows: dict[str, Layout], wish: str, layout: Layout) -> str:
    """Adds a window, and gives its name."""
    name = f"{wish}#{len(windows)}" if wish in windows else wish
    windows[name] = layout
    return name


def _check(problem: MatmulProblem) -> None:
    name, target, options = problem.gemm.name, problem.target, problem.options
    check_spread(options, target, problem.widest, problem.lanes)
    if len({problem.precision(each).is_float for each in "AB"} | {problem.accumulator.is_float}) > 1:
        raise Refused(f"{name} multiplies integers into floats, or floats into integers", ["Fusion(product)"])
    for resource, needed, available in (
        ("PCU vector inputs", 2, target.pcu.vector_in),
        ("PCU registers", 3, target.pcu.registers),
    ):
        if needed > available:
            raise exhausted(f"a multiplier of {name}", resource, needed, available)
    if problem.epilogue.pcus >= target.pcus:
        raise exhausted(f"the element-wise work of {name}", "PCUs", problem.epilogue.pcus + 1, target.pcus)
    streams = sum(tier != "sram" for tier in problem.tiers.values())
    if streams > target.ag.count:
        raise exhausted(name, "AGs", streams, target.ag.count)
    read = [layout.tensor for each, layout in problem.windows.items() if each not in problem.results]
    for tensor in problem.tensors.values():
        if tensor.tier == "sram" and read.count(tensor.name) > 1:
            raise exhausted(name, f"streams of {tensor.name} in SRAM", read.count(tensor.name), 1)
    check_dram(name, problem.tensors.values(), target)
