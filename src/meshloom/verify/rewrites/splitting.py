"""Splitting: each operation of a new group computes a tensor of the old one, if a partial reduction and the one that
combines its results are taken together."""

from collections.abc import Iterator, Sequence
from math import prod

from msgspec import msgpack
from msgspec.structs import replace

from meshloom.ir import walk
from meshloom.ir.graph import Call, Graph, Operation
from meshloom.ir.layout import Digit, Layout, dense
from meshloom.ir.ops import OPS
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.tensor import Tensor
from meshloom.ir.workload import Options, Workload
from meshloom.verify.findings import Findings, Refuted, blaming, require
from meshloom.verify.operations import check_form, copied, is_cast, may_reassociate, tensors_of
from meshloom.verify.operations.canonical import canonical
from meshloom.verify.steps import graphs, same_tensors
from meshloom.verify.variance import with_one_centre


def check(before: Workload, step: Rewrite, options: Options, findings: Findings) -> None:
    source, result = same_tensors(before, step)
    done = set()
    for old, new in zip(source.nodes, result.nodes, strict=True):
        if not isinstance(old, Call) or not isinstance(new, Call) or replace(new, callee=old.callee) != old:
            raise Refuted(f"splitting changes the tensors of '{old.name}'")
        key = msgpack.encode(old.callee), msgpack.encode(new.callee)
        if key[0] != key[1] and key not in done:
            done.add(key)
            with blaming(f"in the splitting of '{old.name}',"):
                whole, split = graphs(old.callee, new.callee)
                _check_group(whole, split, options.ordered_floats, findings)


def _check_group(old: Graph, new: Graph, ordered: bool, findings: Findings) -> None:
    """Tensors that the old group computes alike have one of their names as their value number."""
    theirs, ours = tensors_of(old), tensors_of(new)
    outside = [{name: each for name, each in side.items() if each.role != "temporary"} for side in (theirs, ours)]
    require(outside[0] == outside[1] and old.scalars == new.scalars, "an argument changes")
    numbers, made = {name: name for name in theirs}, list[tuple[Operation, object]]()
    for operation in _assigned_once(old):
        name, form = operation.result.tensor, canonical(operation, numbers | {operation.result.tensor: ""}, ordered)
        equal = (each.result.tensor for each, other in made if other == form)
        alike = (other for other in equal if replace(theirs[other], name=name, role=theirs[name].role) == theirs[name])
        numbers[name] = numbers[next(alike, name)]
        made.append((operation, form))
    names = {name: name for name, each in theirs.items() if each.role == "input"}
    for operation in _joined(
        with_one_centre(_without_broadcasts(_assigned_once(new), ours, theirs), ours), ours, ordered, findings
    ):
        name, tensor = operation.result.tensor, ours[operation.result.tensor]
        require(names.keys() >= set(operation.sources), f"{name} is made from a tensor that has no value")
        form = canonical(operation, names | {name: ""}, ordered)
        twins = [
            each for each, other in made if other == form and (each.result.tensor == name or name not in outside[0])
        ]
        require(twins, f"{name} is no value of the group")
        twin = next((each for each in twins if each.result.tensor == name), twins[0])
        was, names[name] = theirs[twin.result.tensor], numbers[twin.result.tensor]
        wider = not is_cast(twin, theirs) and holds(tensor, was)
        require(tensor.size == was.size and (tensor.precision == was.precision or wider), f"{name} has another format")
        findings.steps += 1
    require(
        all(each.result.tensor in names for each, _ in made if each.result.tensor in outside[0]), "a result is lost"
    )


def holds(ours: Tensor, theirs: Tensor) -> bool:
    return ours.precision.is_float == theirs.precision.is_float and ours.precision.bits >= max(
        32, theirs.precision.bits
    )


def _assigned_once(group: Graph) -> list[Operation]:
    """Its operations, if each tensor has one value, so that it does not matter when or how often that is computed."""
    operations = group.operations
    require(len(operations) == len(group.nodes), "the group holds a call")
    seen: set[str] = set()
    for operation in operations:
        check_form(operation, tensors_of(group))
        seen.update(operation.sources)
        require(operation.result.tensor not in seen, f"{operation.result.tensor} is updated in place")
        seen.add(operation.result.tensor)
    return operations


def _without_broadcasts(
    operations: list[Operation], ours: dict[str, Tensor], theirs: dict[str, Tensor]
) -> list[Operation]:
    """Where a new tensor only repeats the values of another, its readers read that one."""
    copies, found = dict[str, tuple[Layout, Sequence[int]]](), []
    for operation in operations:
        name, read = operation.result.tensor, copied(operation)
        if read and name not in theirs and not operation.combiner and not read.layout.borders:
            whole = operation.result == dense(name, operation.sizes) and prod(operation.sizes) == ours[name].size
            require(whole and ours[name].precision == ours[read.layout.tensor].precision, f"{name} is no plain copy")
            copies[name] = read.layout, operation.sizes
            continue
        for number, name in enumerate(each.layout.tensor for each in operation.reads):
            if name in copies:
                operation = _reading_through(operation, number, *copies[name])
        found.append(operation)
    return found


def _reading_through(operation: Operation, number: int, source: Layout, sizes: Sequence[int]) -> Operation:
    """The iterators that walk a copy, once and in order, become the copy's own."""
    read = operation.reads[number]
    moving = [at for at, (digit,) in enumerate(read.layout.axes) if digit.stride]
    first, stop = min(moving, default=0), max(moving, default=0) + 1
    counts = any(name.startswith("#") for name in walk.reads(*(step.value for step in operation.body)))
    fault = f"{read.layout.tensor} is a copy, and is not read in its own order"
    require(not (counts or read.lookup or read.layout.offset or read.layout.borders), fault)
    own = dense("", tuple(sizes)).axes
    if read.layout.axes[first:stop] == ((Digit(prod(sizes), 1),),):

        def cut(layout: Layout) -> Layout:
            pieces = ((layout.axes[first][0].scaled(digit.size, digit.stride),) for (digit,) in own)
            return replace(layout, axes=(*layout.axes[:first], *pieces, *layout.axes[first + 1 :]))

        kinds = operation.iterators[:first] + operation.iterators[first:stop] * len(sizes) + operation.iterators[stop:]
        operation, stop = replace(operation.with_layouts(cut), iterators=kinds), first + len(sizes)
    axes = operation.reads[number].layout.axes
    require(axes[first:stop] == own, fault)
    through = replace(read, layout=replace(source, axes=axes[:first] + source.axes + axes[stop:]))
    return replace(operation, reads=(*operation.reads[:number], through, *operation.reads[number + 1 :]))


def _joined(
    operations: Sequence[Operation], tensors: dict[str, Tensor], ordered: bool, findings: Findings
) -> Iterator[Operation]:
    """The operations, with each partial reduction and the next as one. The order of the terms is then lost."""
    pending = list(operations)
    while pending:
        first = pending.pop(0)
        parts = tensors[first.result.tensor]
        if pending and first.combiner and (whole := as_one(first, pending[0])) and parts.role == "temporary":
            require(holds(parts, tensors[whole.result.tensor]), f"{parts.name} loses digits")
            may_reassociate(first.combiner, ordered, findings)
            first = whole
            pending.pop(0)
        yield first


def as_one(partial: Operation, final: Operation) -> Operation | None:
    """The one reduction that they make, if the second combines exactly what the first writes."""
    read = copied(final)
    if not read or read.layout.borders:
        return None
    written = partial.written.axes
    exact = replace(read.layout, axes=()) == replace(partial.result, axes=())
    exact = exact and len(written) == len(read.layout.axes) and set(written) == set(read.layout.axes)
    alike = final.combiner == partial.combiner and OPS[final.combiner].commutes
    if not (exact and alike) or "scan" in (*partial.iterators, *final.iterators):
        return None
    theirs = dict(zip(read.layout.axes, zip(final.iterators, final.result.axes, strict=True), strict=True))
    steps = [
        ("reduce", (Digit(axis[0].size, 0),)) if kind == "reduce" else theirs[axis]
        for axis, kind in zip(partial.result.axes, partial.iterators, strict=True)
    ]
    kinds, axes = zip(*steps, strict=True)
    return replace(partial, iterators=kinds, result=replace(final.result, axes=axes))
