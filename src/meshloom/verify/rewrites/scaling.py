"""Scaling: a contraction reads what its scaled operands were made from, and its result is scaled instead."""

from msgspec.structs import replace

from meshloom.ir.function import Apply, Assign, Const, Var
from meshloom.ir.graph import Call, Operation
from meshloom.ir.layout import Layout
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.tensor import Tensor
from meshloom.ir.workload import Options, Workload
from meshloom.verify.findings import Findings, Refuted, require
from meshloom.verify.operations import check_form, tensors_of, writers
from meshloom.verify.steps import graphs, identical
from meshloom.verify.strides import merged_walks


def check(before: Workload, step: Rewrite, options: Options, findings: Findings) -> None:
    source, result = graphs(before, step.result)
    old, new = tensors_of(source), tensors_of(result)
    require(not options.ordered_floats, "a scale moves across a float sum, against the options")
    require(source.scalars == result.scalars, "scaling changes the scalars")
    for name, tensor in (old | new).items():
        alone = (name not in old or name not in new) and tensor.role == "temporary"
        require(alone or old.get(name) == new.get(name), f"scaling changes the tensor '{name}'")
    writes = writers(source)
    waiting: dict[str, Operation] = {}
    nodes = iter(result.nodes)
    for node in source.nodes:
        writes.subtract(node.destinations)
        findings.steps += 1
        if isinstance(node, Operation) and node.result.tensor not in new:
            check_form(node, old)
            unchanged = not any(writes[name] for name in (*node.sources, *node.destinations))
            alike = {old[name].precision for name in node.sources} == {old[node.result.tensor].precision}
            require(unchanged and alike and new.keys() >= set(node.sources), f"'{node.name}' cannot be put off")
            waiting[node.result.tensor] = node
        elif new.keys() >= {*node.sources, *node.destinations}:
            require(identical(next(nodes), node), f"scaling changes '{node.name}'")
        else:
            _check_product(node, next(nodes), next(nodes), waiting, old, new)
    require(next(nodes, None) is None, "scaling adds an operation")
    findings.assume("a constant scale may follow the sum of products that it was written before")


def _check_product(
    was: Operation | Call,
    product: Operation | Call,
    scale: Operation | Call,
    waiting: dict[str, Operation],
    old: dict[str, Tensor],
    new: dict[str, Tensor],
) -> None:
    fault = f"scaling changes what '{was.name}' computes"
    if not (isinstance(was, Operation) and isinstance(product, Operation) and isinstance(scale, Operation)):
        raise Refuted(fault)
    between = product.result.tensor
    require(
        was.is_contraction and between not in old and new[between].precision == old[was.result.tensor].precision, fault
    )
    require(replace(product, reads=was.reads, result=replace(product.result, tensor=was.result.tensor)) == was, fault)
    check_form(product, new)
    factor = 1.0
    for theirs, ours in zip(was.reads, product.reads, strict=True):
        if theirs.layout.tensor in new:
            require(ours == theirs, fault)
        else:
            made = waiting[theirs.layout.tensor]
            factor *= _constant(made)
            require(
                replace(ours, layout=theirs.layout) == theirs and _composes(theirs.layout, made, ours.layout), fault
            )
    each = was.written
    require(_constant(scale) == factor and scale.result == each and len(scale.iterators) == len(each.axes), fault)
    require(scale.reads[0].layout == replace(each, tensor=between), fault)


def _constant(operation: Operation) -> float:
    """What it multiplies its one operand by."""
    match operation.reads, operation.body:
        case [read], [Assign(value=Apply("fmul", args))] if set(operation.iterators) <= {"parallel"}:
            constants = [arg.value for arg in args if isinstance(arg, Const)]
            plain = len(args) == 2 and Var(read.name, "float") in args and not (read.lookup or read.layout.borders)
            if len(constants) == 1 and plain:
                return constants[0]
    raise Refuted(f"'{operation.name}' is not a constant scale")


def _composes(outer: Layout, scale: Operation, found: Layout) -> bool:
    """Whether `found` is, at every point, where the scale read the element that it wrote at `outer`.

    The scale's iterators, with those merged that walk on from one another, are digits of the address. A step of `outer`
    adds to each digit, and so long as none overflows, both addresses are linear in the steps.
    """
    source = scale.reads[0].layout
    walks = ((w.size, w.stride, r.stride) for (w,), (r,) in zip(scale.result.axes, source.axes, strict=True))
    digits = merged_walks(each for each in walks if each[0] > 1)
    if outer.borders or outer.offset != scale.result.offset or replace(found, axes=source.axes) != source:
        return False
    highest = [0] * len(digits)
    for (step,), (ours,) in zip(outer.axes, found.axes, strict=True):
        if step.size == 1 and ours == replace(step, stride=ours.stride):  # it takes no step
            continue
        rest, moved = step.stride, 0
        for place, (_, written, read) in reversed(list(enumerate(digits))):
            units, rest = divmod(rest, written)
            highest[place], moved = highest[place] + units * (step.size - 1), moved + units * read
            if units < 0:
                return False
        if rest or ours != replace(step, stride=moved):
            return False
    return all(top < size for top, (size, _, _) in zip(highest, digits, strict=True))
