"""Split softmax: exp(s - c) * exp(c - m) is exp(s - m), so a sum may be made in parts that each have their own c, if
each part's weight has that very c. Nothing overflows, since c is the part's largest score."""

from collections import Counter

from msgspec import msgpack
from msgspec.structs import replace

from meshloom.ir import walk
from meshloom.ir.function import Apply, Assign, Const, Expr, Var
from meshloom.ir.graph import Graph, Operation, TensorRead
from meshloom.ir.layout import Digit, Layout
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.workload import Options, Workload
from meshloom.verify.findings import Findings, Refuted, require
from meshloom.verify.operations import check_form, tensors_of, writers
from meshloom.verify.operations.canonical import canonical
from meshloom.verify.rewrites.online_softmax import among, walks
from meshloom.verify.rewrites.splitting import as_one, holds
from meshloom.verify.steps import graphs

LOW = -3.39e38
"""A floor under a part's peak changes nothing unless all of a row's scores are lower."""
_WRONG = "the parts of a softmax do not add up to it"


def check(before: Workload, step: Rewrite, options: Options, findings: Findings) -> None:
    source, result = graphs(before, step.result)
    require(not options.ordered_floats, "a float sum is reordered, against the options")
    proof = _SplitProof(source, result)
    for peaks, names in step.witness.items():
        proof.softmax(peaks, *map(str, names))
    proof.rest()
    findings.steps += len(result.nodes)
    findings.assume("a softmax's sums are made in parts, which are rounded as the whole sums are")


class _SplitProof:
    """`old` and `new` have the one operation that writes all of a temporary. `done` are the tensors accounted for."""

    def __init__(self, source: Graph, result: Graph) -> None:
        self.source, self.result, self.tensors, self.done = source, result, tensors_of(result), set[str]()
        self.known = tensors_of(source)
        require(result.scalars == source.scalars and self.known.items() <= self.tensors.items(), "a tensor changes")
        self.old, self.new = self._makers(source), self._makers(result)

    def _makers(self, graph: Graph) -> dict[str, Operation]:
        writes = writers(graph)
        return {
            tensor.name: node
            for node in graph.nodes
            if isinstance(node, Operation) and (tensor := self.tensors[node.result.tensor]).role == "temporary"
            if writes[tensor.name] == 1 and node.result_size == tensor.size
        }

    def _made(self, name: str, fresh: bool) -> Operation:
        require(name in self.new and (name not in self.known) == fresh and name not in self.done, _WRONG)
        self.done.add(name)
        check_form(self.new[name], self.tensors)
        return self.new[name]

    def _is_source(self, operation: Operation | None, name: str) -> bool:
        same = {each: each for each in self.tensors}
        return operation is not None and canonical(operation, same, ordered=False) == canonical(
            self.old[name], same, ordered=False
        )

    def softmax(self, peaks: str, tops: str, largest: str, shifted: str, powers: str, weights: str) -> None:
        top, guard, weigh = (self._made(name, fresh=True) for name in (tops, peaks, weights))
        require(all(holds(self.tensors[name], self.known[largest]) for name in (tops, peaks, weights)), _WRONG)
        match _value(guard), guard.reads:
            case Apply("fmax", (Var(name), Const(floor))), [read] if read == TensorRead(
                name, replace(guard.result, tensor=tops)
            ):
                require(-(2.0**128) < floor <= LOW and not guard.combiner, _WRONG)
            case _:
                raise Refuted(_WRONG)
        final = self._made(largest, fresh=False)
        reads = tuple(replace(each, layout=replace(each.layout, tensor=tops)) for each in final.reads)
        require([*final.sources] == [peaks] and final.combiner == "fmax" and isinstance(_value(top), Var), _WRONG)
        require(self._is_source(as_one(top, replace(final, reads=reads)), largest), _WRONG)

        # Weight number a is exp(peak a - whole peak (a // parts)).
        own, whole = _exp_of_difference(_value(weigh), weigh)
        rows, parts = weigh.sizes
        strides = [[digit.stride for (digit,) in each.axes] for each in (weigh.result, own, whole)]
        require(
            strides == [[parts, 1], [parts, 1], [1, 0]] and own.tensor == peaks and not own.offset and not whole.offset,
            _WRONG,
        )

        shift, value = self._made(shifted, fresh=False), _value(self.new[shifted])
        if powers != shifted:
            power = self._made(powers, fresh=False)
            (read,) = power.reads
            require(
                self._is_source(power, powers) and read == TensorRead(read.name, replace(power.result, tensor=shifted)),
                _WRONG,
            )
            require(not power.combiner and [each.result for each in self._readers(shifted)] == [power.result], _WRONG)
            value = walk.substitute(_value(power), {read.name: value})
        scores, local = _exp_of_difference(value, shift)
        steps = [digit for (digit,) in local.axes]
        require(
            local.tensor == peaks
            and not local.offset
            and [each for each in steps if each.stride % parts] == [Digit(parts, 1)],
            _WRONG,
        )
        rowwise = Layout(whole.tensor, tuple((Digit(each.size, each.stride // parts),) for each in steps))
        undone = tuple(replace(each, layout=rowwise) if each.layout is local else each for each in shift.reads)
        require(
            self._is_source(replace(shift, reads=undone), shifted) and self.tensors[peaks].size == rows * parts, _WRONG
        )
        seen = top.reads[0].layout
        require((seen.tensor, seen.offset, top.result.offset) == (scores.tensor, scores.offset, 0), _WRONG)
        require(among(walks(shift.sizes, (scores, local)), walks(top.sizes, (seen, top.result))), _WRONG)
        for partial in self._readers(powers):
            self._sum(partial, powers, weights, shift, local)

    def _sum(self, partial: Operation, powers: str, weights: str, shift: Operation, local: Layout) -> None:
        (view,) = (read for read in partial.reads if read.layout.tensor == powers)
        linear = partial.is_contraction or (isinstance(_value(partial), Var) and len(partial.reads) == 1)
        require(
            linear and partial.combiner == "fadd" and view == TensorRead(view.name, replace(view.layout, borders=())),
            _WRONG,
        )
        (final,) = self._readers(self._made(partial.result.tensor, fresh=True).result.tensor)
        name, (part, weight) = self._made(final.result.tensor, fresh=False).result.tensor, final.reads
        require(final.is_contraction and weight.layout == Layout(weights, weight.layout.axes), _WRONG)
        plain = replace(final, reads=(part,), body=(Assign(final.body[0].target, Var(part.name, "float"), final.span),))
        require(self._is_source(as_one(partial, plain), name), _WRONG)
        kept, whole = self.tensors[partial.result.tensor], self.known[name]
        require(kept.precision is whole.precision or holds(kept, whole), "the parts of a softmax lose digits")
        beside = dict(zip(part.layout.axes, weight.layout.axes, strict=True))
        weighing = Layout(
            weights,
            tuple(
                beside[axis] if kind != "reduce" else axis
                for axis, kind in zip(partial.result.axes, partial.iterators, strict=True)
            ),
        )
        require(view.layout.offset == shift.result.offset, _WRONG)
        require(among(walks(partial.sizes, (view.layout, weighing)), walks(shift.sizes, (shift.result, local))), _WRONG)

    def _readers(self, name: str) -> list[Operation]:
        found = [node for node in self.result.nodes if name in node.sources]
        require(all(isinstance(node, Operation) for node in found), _WRONG)
        return [node for node in found if isinstance(node, Operation)]

    def rest(self) -> None:
        """All else is the source's, and in its order but for operations on values that are written once."""
        writes = writers(self.result)
        others = []
        for graph in (self.source, self.result):
            made, once, ordered = set[str](), Counter[bytes](), []
            for node in graph.nodes:
                settled = all(not writes[name] or (writes[name] == 1 and name in made) for name in node.sources)
                if not self.done.isdisjoint(node.destinations):
                    require(settled and len(node.destinations) == 1, _WRONG)
                elif settled and all(name in self.new for name in node.destinations):
                    once[msgpack.encode(node)] += 1
                else:
                    ordered.append(msgpack.encode(node))
                    require(
                        all(name in made for name in node.sources if name in self.new),
                        "a value is read before it is made",
                    )
                made.update(node.destinations)
            others.append((once, ordered))
        require(others[0] == others[1], "split softmax changes another operation")


def _value(operation: Operation) -> Expr:
    values: dict[str, Expr] = {}
    for step in operation.body:
        values[step.target.name] = walk.substitute(step.value, values)
    return values[operation.body[-1].target.name]


def _exp_of_difference(value: Expr, operation: Operation) -> tuple[Layout, Layout]:
    reads = {each.name: each.layout for each in operation.reads if not each.lookup and not each.layout.borders}
    match value:
        case Apply("exp", (Apply("fsub", (Var(a), Var(b))),)) if (
            a != b and reads.keys() == {a, b} and not operation.combiner
        ):
            return reads[a], reads[b]
    raise Refuted(_WRONG)
