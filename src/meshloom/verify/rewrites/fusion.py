"""Fusion: the calls hold the source's operations, in an order that keeps every dependence."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from meshloom.ir.graph import Call, Graph, Operation
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.tensor import Tensor
from meshloom.ir.workload import Options, Workload
from meshloom.verify.findings import Findings, blaming, expect, require
from meshloom.verify.operations import check_form, tensors_of, uses_of
from meshloom.verify.operations.canonical import canonical
from meshloom.verify.steps import graphs, identical


def check(before: Workload, step: Rewrite, options: Options, findings: Findings) -> None:
    source, fused = graphs(before, step.result)
    tensors, kept = tensors_of(source), tensors_of(fused)
    require(fused.scalars == source.scalars, "fusion changes the scalars")
    require(all(tensors.get(name) == tensor for name, tensor in kept.items()), "fusion changes a tensor")
    require(all(name in kept or each.role == "temporary" for name, each in tensors.items()), "fusion drops a tensor")
    order = [int(number) for number in step.witness["order"]]
    require(sorted(order) == list(range(len(source.nodes))), "fusion drops or repeats an operation")
    require(versions(source, order) == versions(source, sorted(order)), "fusion reorders a read and a write")
    uses = uses_of(source)
    filled = {name for name, tensor in tensors.items() if tensor.comes_in}
    pending = [source.nodes[number] for number in reversed(order)]
    for each in fused.nodes:
        call = expect(each, Call, f"'{each.name}' is in no group")
        if isinstance(pending[-1], Call):
            require(identical(call, pending.pop()), f"fusion changes the call '{call.name}'")
        else:
            (group,) = graphs(call.callee)
            members = [node for _ in group.nodes if isinstance(node := pending.pop(), Operation)]
            with blaming(f"the group '{call.name}'"):
                require(set(group.scalars) <= set(source.scalars), "has a scalar that the graph has not")
                names = _check_operations(call, group, members, options.ordered_floats)
                _check_tensors(call, group, members, names, tensors, uses, filled)
            findings.steps += len(members) + len(group.tensors)
        require(kept.keys() >= {*call.sources, *call.destinations}, f"'{call.name}' names no tensor")
        filled.update(call.destinations)
    require(not pending, "fusion drops an operation")


def versions(graph: Graph, order: Iterable[int]) -> dict[int, list[int]]:
    """For each node, the writes that each of its tensors has had when it runs, and the sends to a later stage."""
    writes, sends, seen = defaultdict[str, int](int), 0, {}
    for number in order:
        node = graph.nodes[number]
        seen[number] = [sends, *(writes[name] for name in (*node.sources, *node.destinations))]
        sends += isinstance(node, Call) and node.sends
        for name in node.destinations:
            writes[name] += 1
    return seen


def _check_operations(call: Call, group: Graph, members: Sequence[Operation], ordered: bool) -> dict[str, str]:
    """The source's tensor for each of the group's."""
    require(
        all(call.reads.get(name, tensor) == tensor for name, tensor in call.writes.items()),
        "has a name for two tensors",
    )
    names, own = call.reads | call.writes, tensors_of(group)
    require(len(members) == len(group.nodes), "holds a call")
    for node, theirs in zip(group.nodes, members, strict=True):
        ours = expect(node, Operation, "holds a call")
        names.setdefault(ours.result.tensor, theirs.result.tensor)
        check_form(ours, own)
        same = {name: name for name in (*theirs.sources, *theirs.destinations)}
        require(canonical(ours, names, ordered) == canonical(theirs, same, ordered), f"changes '{theirs.name}'")
    require(names.keys() == own.keys() and len(set(names.values())) == len(names), "has two names for a tensor")
    return names


def _check_tensors(
    call: Call,
    group: Graph,
    members: Sequence[Operation],
    names: dict[str, str],
    tensors: dict[str, Tensor],
    uses: Counter[str],
    filled: set[str],
) -> None:
    """What does not come in starts as zeros, and what does not go out is lost."""
    for ours in group.tensors:
        name = names[ours.name]
        theirs, users = tensors[name], [each for each in members if name in (*each.sources, *each.destinations)]
        require((ours.size, ours.precision) == (theirs.size, theirs.precision), f"misreads the tensor '{name}'")
        crossing = ours.name in call.reads, ours.name in call.writes
        require(crossing == (ours.comes_in, ours.goes_out), f"misbinds '{name}'")
        if ours.name not in call.reads and name in filled:
            replaced = users and name not in users[0].sources and users[0].result_size == theirs.size
            require(replaced, f"loses what '{name}' held")
        if ours.name not in call.writes and any(name in each.destinations for each in users):
            require(theirs.role == "temporary" and uses[name] == len(users), f"does not store '{name}'")
