"""Scores that a mask on their indexes hides, and the products whose work on them is of no use."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from fractions import Fraction
from math import inf, prod

import numpy as np

from meshloom.analysis.intervals import ANY, Interval
from meshloom.ir.affine import Affine, combine, single
from meshloom.ir.function import Apply, Assign, Const, Expr, Scalar, Var
from meshloom.ir.graph import Graph, Operation, index

HIDING = -1e30
"""A score this low has no weight in a softmax."""
HIDDEN: Interval = (-inf, -inf)
ZERO: Interval = (0, 0)
MAX_LISTED = 2**24

PointSet = tuple[Affine[str], ...]
"""A set of points: those at which no form is negative."""


def visible_shares(graph: Graph) -> dict[int, Fraction]:
    """By node number: the share of its multiply-adds that count, for a product that makes scores which are then
    masked, and for one that multiplies by their softmax."""
    readers, writers = defaultdict[str, list[int]](list), dict[str, int]()
    for number, node in enumerate(graph.nodes):
        for name in node.sources:
            readers[name].append(number)
        writers |= dict.fromkeys(node.destinations, number)
    kept = {tensor.name for tensor in graph.tensors if tensor.role != "temporary"}
    shares = {}
    for node in graph.nodes:
        if isinstance(node, Operation) and (mask := masked_read(node, graph.scalars)):
            scores, share = mask[0], _share(mask[1], node.sizes)
            while len(readers[scores]) == 1 and scores not in kept and scores in writers:
                maker = graph.nodes[writers[scores]]
                if not isinstance(maker, Operation) or maker.result_size != prod(node.sizes):
                    break
                if maker.is_contraction:
                    shares[writers[scores]] = share
                if maker.combiner or not maker.reads:
                    break
                scores = max(maker.sources, key=lambda name: writers.get(name, -1))
            shares |= dict.fromkeys(_weighted_sums(graph, node, readers), share)
    return shares


def masked_read(operation: Operation, scalars: Sequence[Scalar]) -> tuple[str, PointSet] | None:
    """For an operation that passes a tensor on at some points, and hides it at the others: it, and those points."""
    match operation.body[-1].value:
        case Apply("fselect", (Var(test), Var(name), Const(fill))) if fill <= HIDING and not operation.combiner:
            source = next((read.layout.tensor for read in operation.reads if read.name == name), None)
            visible = _constraints(operation, scalars).get(test)
            return (source, visible) if source and visible else None
    return None


def _constraints(operation: Operation, scalars: Sequence[Scalar]) -> dict[str, PointSet]:
    """The variables that are conjunctions of affine comparisons of the iterators."""
    forms = {index(axis).name: single(index(axis).name) for axis in range(len(operation.iterators))}
    forms |= {each.name: Affine(int(each.value)) for each in scalars if each.kind == "int"}
    tests: dict[str, PointSet] = {}

    def form(value: Expr) -> Affine[str] | None:
        if isinstance(value, Const) and isinstance(value.value, int):
            return Affine(value.value)
        return forms.get(value.name) if isinstance(value, Var) else None

    for step in operation.body:
        match step.value:
            case Apply("and", (Var(a), Var(b))) if a in tests and b in tests:
                tests[step.target.name] = tests[a] + tests[b]
            case Apply(op, (a, b)) if (left := form(a)) is not None and (right := form(b)) is not None:
                if op in ("le", "lt"):
                    tests[step.target.name] = (right.plus(left, -1).shifted(-(op == "lt")),)
                elif op in ("add", "sub", "mul") and (made := combine(op, left, right)) is not None:
                    forms[step.target.name] = made
    return tests


def _share(constraints: PointSet, sizes: Sequence[int]) -> Fraction:
    """The longest iterator is solved for, at each value of the others. If those are too many, it is 0."""
    extents = {name: sizes[int(name[1:])] for form in constraints for name in form.unknowns}
    *others, longest = sorted(extents, key=extents.__getitem__) or [""]
    shape = [extents[name] for name in others]
    if prod(shape) > MAX_LISTED:
        return Fraction(0)
    places = dict(zip(others, np.indices(shape, sparse=True), strict=True))
    low, high = np.zeros(shape, int), np.full(shape, extents.get(longest, 1) - 1)
    for form in constraints:
        rest = form.const + sum(form.coefficient(name) * places[name] for name in others)
        step = form.coefficient(longest)
        if step > 0:
            low = np.maximum(low, -(rest // step))
        else:
            high = np.minimum(high, rest // -step if step else np.where(rest < 0, -1, high))
    return Fraction(int(np.maximum(high - low + 1, 0).sum()), prod(extents.values()))


def _weighted_sums(graph: Graph, mask: Operation, readers: Mapping[str, Sequence[int]]) -> list[int]:
    """The products that read a tensor which is 0 wherever the mask hides a score."""
    hidden, products = {mask.result.tensor: HIDDEN}, []
    waiting = [mask.result.tensor]
    while waiting:
        tensor = waiting.pop()
        for number in readers.get(tensor, ()):
            node = graph.nodes[number]
            if not isinstance(node, Operation):
                continue
            if node.is_contraction and hidden[tensor] == ZERO:
                products.append(number)
            elif not node.combiner and prod(node.sizes) == prod(mask.sizes) and node.result.tensor not in hidden:
                known = {read.name: hidden.get(read.layout.tensor, ANY) for read in node.reads}
                if (value := _where_hidden(node.body, known)) != ANY:
                    hidden[node.result.tensor] = value
                    waiting.append(node.result.tensor)
    return products


def _where_hidden(body: Sequence[Assign], known: dict[str, Interval]) -> Interval:
    """What a body gives at a hidden point."""
    for step in body:
        op, args = (step.value.op, step.value.args) if isinstance(step.value, Apply) else ("copy", (step.value,))
        values = [
            known.get(arg.name, ANY) if isinstance(arg, Var) else ZERO if arg == Const(0) else ANY for arg in args
        ]
        is_last = op in ("copy", "round_fp16", "round_bf16") or (op == "fselect" and values[1:] == [ZERO, ZERO])
        known[step.target.name] = values[-1] if is_last else of_float_operation(op, values)
    return known[body[-1].target.name]


def of_float_operation(op: str, args: Sequence[Interval]) -> Interval:
    """`HIDDEN` or `ZERO` where its operands make it so, and else `ANY`. What is not known is taken to be finite."""
    match op, args:
        case "fadd", [a, b] if HIDDEN in (a, b) and (inf, inf) not in (a, b):
            return HIDDEN
        case "fsub", [a, b] if a == HIDDEN != b:
            return HIDDEN
        case "exp", [a] if a == HIDDEN:
            return ZERO
        case "fmul", [a, b] if ZERO in (a, b) and HIDDEN not in (a, b):
            return ZERO
        case "fdiv", [a, _] if a == ZERO:
            return ZERO
    return ANY
