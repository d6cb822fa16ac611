"""Online softmax: a factor that is the same for all the terms of a contraction's sum is applied to the sum instead."""

from msgspec.structs import replace

from meshloom.ir.function import Apply, Assign, Var
from meshloom.ir.graph import Graph, Operation
from meshloom.ir.layout import Layout
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.workload import Options, Workload
from meshloom.verify.findings import Findings, Refuted, require
from meshloom.verify.operations import check_form, tensors_of, writers
from meshloom.verify.steps import graphs, identical
from meshloom.verify.strides import merged_walks

Walks = list[tuple[int, ...]]
"""Each iterator's size, and then its stride in each of some layouts."""


def check(before: Workload, step: Rewrite, options: Options, findings: Findings) -> None:
    source, result = graphs(before, step.result)
    old, new = tensors_of(source), tensors_of(result)
    require(not options.ordered_floats, "a division is moved, against --ordered-floats")
    require(result.scalars == source.scalars, "online softmax changes a scalar")
    changed = {name for name in old.keys() | new.keys() if old.get(name) != new.get(name)}
    only = all((name in old) != (name in new) and (old | new)[name].role == "temporary" for name in changed)
    require(only, "online softmax changes a tensor")
    writes = writers(source)
    nodes, scalings, written = iter(result.nodes), dict[str, Operation](), set[str]()
    for node in source.nodes:
        findings.steps += 1
        if not changed.isdisjoint(node.destinations):
            settled = all(name in written and writes[name] == 1 for name in node.sources)
            if not isinstance(node, Operation) or not settled or writes[node.result.tensor] > 1:
                raise Refuted(f"online softmax drops '{node.name}'")
            scalings[node.result.tensor] = node
        elif changed.isdisjoint(node.sources):
            require(identical(next(nodes), node), f"online softmax changes '{node.name}'")
        else:
            _check_moved(node, next(nodes), next(nodes), scalings, result, set(old))
        written.update(node.destinations)
    require(next(nodes, None) is None, "online softmax adds an operation")
    findings.assume("a softmax's division is made after the product that reads it, which rounds differently")


def _check_moved(
    whole: object, product: object, after: object, scalings: dict[str, Operation], graph: Graph, old: set[str]
) -> None:
    if not (isinstance(whole, Operation) and isinstance(product, Operation) and isinstance(after, Operation)):
        raise Refuted("online softmax changes a call")
    what, tensors = f"online softmax changes what '{whole.name}' gives", tensors_of(graph)
    check_form(product, tensors)
    ((scaled, unscaled),) = ((a, b) for a, b in zip(whole.reads, product.reads, strict=True) if a != b)
    rest = replace(product, reads=whole.reads, result=whole.result)
    require(whole.is_contraction and product.is_contraction and whole.combiner == "fadd", what)
    require(identical(rest, whole) and scaled.name == unscaled.name, what)
    scaling, sums, depth = scalings[scaled.layout.tensor], product.result, whole.iterators.count("parallel")
    require(sums.tensor not in old and tensors[sums.tensor].precision is tensors[whole.result.tensor].precision, what)
    require(set(whole.iterators[depth:]) == {"reduce"} and set(scaling.iterators) == {"parallel"}, what)
    require(after.iterators == ("parallel",) * depth and identical(after.body, scaling.body), what)
    require(not after.combiner and after.result == replace(whole.result, axes=whole.result.axes[:depth]), what)
    theirs, ours = ({read.name: read for read in each.reads} for each in (scaling, after))
    match scaling.body:
        case [Assign(value=Apply("fdiv" | "fmul" as op, (Var(powers), Var(scale))))] if powers != scale:
            if op == "fmul" and ours[scale].layout.tensor == sums.tensor:
                powers, scale = scale, powers
        case _:
            raise Refuted(what)
    plain = not any(read.lookup or read.layout.borders for read in (*scaling.reads, *after.reads, scaled, unscaled))
    require(plain and ours[powers].layout == replace(sums, axes=sums.axes[:depth]), what)
    require(ours[scale].layout.shape == whole.sizes[:depth] and unscaled.layout.shape == whole.sizes, what)
    seen = (scaled.layout, unscaled.layout, ours[scale].layout)
    made = (scaling.result, theirs[powers].layout, theirs[scale].layout)
    require([(each.tensor, each.offset) for each in seen] == [(each.tensor, each.offset) for each in made], what)
    require(among(walks(whole.sizes, seen), walks(scaling.sizes, made)), what)


def walks(sizes: tuple[int, ...], layouts: tuple[Layout, ...]) -> Walks:
    """A layout with fewer axes stays still along the last."""
    strides = [[digit.stride for (digit,) in each.axes] + [0] * len(sizes) for each in layouts]
    return [(size, *(each[axis] for each in strides)) for axis, size in enumerate(sizes) if size > 1]


def among(seen: Walks, made: Walks) -> bool:
    """Whether each point of one box has, in every layout at once, the addresses of a point of the other."""
    lines = merged_walks(made)
    left = [line[0] - 1 for line in lines]
    for size, *strides in (walk for walk in seen if any(walk[1:])):
        along = [n for n, line in enumerate(lines) if 0 < line[1] <= strides[0]]
        if not along or strides != [
            (times := strides[0] // lines[along[-1]][1]) * each for each in lines[along[-1]][1:]
        ]:
            return False
        left[along[-1]] -= times * (size - 1)
    return min(left, default=0) >= 0
