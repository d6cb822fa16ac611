"""Tensor and pipeline parallelism: one graph that every chip of a stage runs, each on its own shards.

A tensor is whole on every chip, or sharded: the whole then has `run` elements of each chip's in turn. An operation is
split along the iterator that its sharded operands move with, so shards pass from one operation to the next. Splitting a
reduced iterator leaves partial results, which an all-reduce combines. That gives Megatron's scheme for a transformer,
and needs to know nothing of one.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import accumulate

from msgspec.structs import replace

from meshloom.errors import Refused
from meshloom.ir.collective import Collective
from meshloom.ir.graph import Call, Graph, Operation
from meshloom.ir.layout import Digit, Layout
from meshloom.ir.ops import ORDER_DEPENDENT
from meshloom.ir.precision import Precision
from meshloom.ir.rewrites import Rewrite
from meshloom.transform.iterators import counted_axes


def shard(graph: Graph, chips: int, stages: int, partial: Precision, ordered: bool) -> tuple[Rewrite, tuple[str, ...]]:
    """For `stages` stages of `chips` chips each, with the products that stay whole. Partial float sums cross the links
    in `partial` or wider, unless they must stay `ordered`. The witness gives each sharded tensor's source and run."""
    sharder = _Sharder(graph, chips, partial, ordered)
    cuts = _cuts(graph, stages)
    for number, node in enumerate(graph.nodes):
        if number in cuts:
            sharder.next_stage({name for later in graph.nodes[number:] for name in later.sources}, node.name)
        sharder.add(node)
    used = {name for node in sharder.nodes for name in (*node.sources, *node.destinations)}
    tensors = tuple(each for each in sharder.tensors.values() if each.name in used or each.role == "output")
    counts = Counter(
        node.callee.name for node in sharder.nodes if isinstance(node, Call) and node.operators == ("Link",)
    )
    notes = (f"{stages} x {chips} chips", *(f"{count} x {kind}" for kind, count in counts.items()))
    witness: dict[str, tuple[int | str, ...]] = {name: each for name, each in sharder.shards.items() if name in used}
    result = replace(graph, tensors=tensors, nodes=tuple(sharder.nodes))
    return Rewrite("sharding", result, notes, witness), tuple(sharder.declined)


def _cuts(graph: Graph, stages: int) -> set[int]:
    """The nodes that open a stage, so that the stages have about equal shares of the multiply-adds."""
    products = [number for number, node in enumerate(graph.nodes) if node.macs]
    if stages > max(1, len(products)):
        raise Refused(f"{graph.name} has {len(products)} products, too few for {stages} stages", ["Option(--pipeline)"])
    done, places = list(accumulate(graph.nodes[number].macs for number in products)), [0]
    for stage in range(1, stages):
        allowed = range(places[-1] + 1, len(products) - (stages - stage) + 1)
        places.append(min(allowed, key=lambda place: abs(done[place - 1] * stages - done[-1] * stage)))
    return {products[place] for place in places[1:]}


class _Sharder:
    """`current` names the tensor that holds each of the source's now, and `shards` has the sharded ones."""

    def __init__(self, graph: Graph, chips: int, partial: Precision, ordered: bool) -> None:
        self.chips, self.partial, self.ordered = chips, partial, ordered
        self.source = graph.tensors_by_name
        self.tensors, self.nodes, self.declined = dict(self.source), list[Operation | Call](), list[str]()
        self.current = {name: name for name in self.source}
        self.shards: dict[str, tuple[str, int]] = {}
        writers = graph.writer_counts()
        self.mutable = {name for name, count in writers.items() if count > 1 or self.source[name].role == "inout"}
        self.made: set[str] = set()
        self.gathered: dict[str, str] = {}

    def add(self, node: Operation | Call) -> None:
        if isinstance(node, Call):
            reads = {own: self._whole(name, node.name) for own, name in node.reads.items()}
            self.nodes.append(replace(node, reads=reads))
        elif self.chips == 1 or not any(self._split(node, axis) for axis in self._candidates(node)):
            names = {name: self._whole(name, node.name) for name in node.sources}
            self.nodes.append(replace(node, reads=node.on_tensors(names).reads))
            if node.macs and self.chips > 1:
                self.declined.append(
                    f"sharding {node.name}: no size of it splits {self.chips} ways, so each chip does all"
                )
        self.made.update(node.destinations)

    def next_stage(self, needed: set[str], place: str) -> None:
        for name in sorted(needed & self.made):
            if name in self.mutable:
                raise Refused(f"'{name}' is updated in two stages of the pipeline", ["Option(--pipeline)"])
            here = self.tensors[self.current[name]]
            self.current[name] = self._collective(
                Collective("send", self.chips, here.size, here.precision, here.precision), here.name, name, place
            )
            if here.name in self.shards:
                self.shards[self.current[name]] = self.shards[here.name]
        self.gathered = {}

    def _candidates(self, operation: Operation) -> Iterator[int]:
        """First the iterators along which it is given shards. A product may also start sharding its inputs, and
        a gather its weights, which the host deals out: along a parallel iterator if it can, and the largest."""
        axes = [axis for axis, size in enumerate(operation.sizes) if not size % self.chips]
        layouts = [read.layout for read in operation.reads]
        for layout in layouts:
            if held := self.shards.get(self.current[layout.tensor]):
                yield from (axis for axis in axes if self._run(layout, axis) == held[1])
        if operation.macs or any(read.lookup for read in operation.reads):
            inputs = [each for each in layouts if self.source[each.tensor].role == "input"]
            inputs = [each for each in inputs if operation.macs or self.source[each.tensor].weight]

            def dealt(axis: int) -> int:
                return sum(self.source[each.tensor].size for each in inputs if each.axes[axis][0].stride)

            yield from sorted(filter(dealt, axes), key=lambda at: (operation.iterators[at] == "reduce", -dealt(at)))

    def _run(self, layout: Layout, axis: int) -> int:
        (digit,) = layout.axes[axis]
        return digit.stride * digit.size // self.chips

    def _split(self, operation: Operation, axis: int) -> bool:
        """Adds the operation with one iterator split over the chips, if every operand allows that."""
        kind, result = operation.iterators[axis], self.source[operation.result.tensor]
        counts, filled = axis in counted_axes(operation), operation.result_size
        if kind == "scan" or counts or result.name in self.mutable or filled != result.size:
            return False
        if kind == "reduce" and self.ordered and operation.combiner in ORDER_DEPENDENT:
            return False
        stored, reads = self._local(operation.result, axis), []
        for read in operation.reads:
            name, run, layout = read.layout.tensor, self._run(read.layout, axis), self._local(read.layout, axis)
            held, lookup = self.shards.get(self.current[name], ("", 0))[1], read.lookup
            if run and held != run and self.source[name].role != "input":
                return False
            if not layout or not stored or (run and lookup and lookup.stride % (run * self.chips)):
                return False
            lookup = replace(lookup, stride=lookup.stride // self.chips) if lookup and run else lookup
            reads.append((replace(read, lookup=lookup), layout, run))
        assert stored
        local = tuple(
            replace(read, layout=replace(layout, tensor=self._operand(layout.tensor, run, operation.name)))
            for read, layout, run in reads
        )
        if kind == "parallel":
            self.tensors[result.name] = replace(result, shape=(result.size // self.chips,))
            self.shards[result.name] = result.name, self._run(operation.result, axis)
            self.nodes.append(replace(operation, reads=local, result=stored))
            return True
        wider = result.precision.is_float and self.partial.bits > result.precision.bits
        carried = self.partial if wider else result.precision
        partial = self._temporary(result.name, result.size, carried)
        self.nodes.append(replace(operation, reads=local, result=replace(stored, tensor=partial)))
        combined = Collective("all-reduce", self.chips, result.size, carried, result.precision, operation.combiner)
        self.nodes.append(
            Call(f"{operation.name} (all-reduce)", combined, {"x": partial}, {"y": result.name}, ("Link",))
        )
        return True

    def _local(self, layout: Layout, axis: int) -> Layout | None:
        """A chip's part of a layout, in its own shard. None unless that part stays inside the shard."""
        run, chips = self._run(layout, axis), self.chips
        digits = [digit for (digit,) in layout.axes]
        digits[axis] = replace(digits[axis], size=digits[axis].size // chips)
        if digits[axis].border >= 0 or run < 0 or (run and self.source[layout.tensor].size % (run * chips)):
            return None
        if not run:
            return replace(layout, axes=tuple((digit,) for digit in digits))
        units = {digit.border: digit.stride // digit.step for digit in digits if digit.border >= 0 and digit.step}
        before = {number: layout.borders[number].start * unit for number, unit in units.items()}
        walks = [Digit(layout.borders[number].limit, unit) for number, unit in units.items()]
        walks += [digit for digit in digits if digit.border < 0]
        rounds, first = divmod(layout.offset - sum(before.values()), run * chips)
        reaches = [(each.size - 1) * each.stride for each in walks if each.stride % (run * chips)]
        if first + sum(min(0, each) for each in reaches) < 0 or first + sum(max(0, each) for each in reaches) >= run:
            return None

        def own(step: int, unit: int) -> int:
            return step if unit % (run * chips) else step // chips

        axes = tuple((replace(each, stride=own(each.stride, units.get(each.border, each.stride))),) for each in digits)
        offset = rounds * run + first + sum(own(step, units[number]) for number, step in before.items())
        return replace(layout, axes=axes, offset=offset)

    def _operand(self, name: str, run: int, place: str) -> str:
        if not run or self.current[name] in self.shards:
            return self.current[name] if run else self._whole(name, place)
        local = f"{name}/{run}"
        self.tensors[local] = replace(self.source[name], name=local, shape=(self.source[name].size // self.chips,))
        self.shards[local] = name, run
        return local

    def _whole(self, name: str, place: str) -> str:
        held = self.current[name]
        if held in self.shards and held not in self.gathered:
            whole, run = self.source[name], self.shards[held][1]
            gather = Collective("all-gather", self.chips, whole.size, whole.precision, whole.precision, run=run)
            self.gathered[held] = self._collective(gather, held, name, place)
        return self.gathered.get(held, held)

    def _collective(self, collective: Collective, held: str, name: str, place: str) -> str:
        result = self._temporary(name, collective.size, collective.precision)
        self.nodes.append(Call(f"{place} ({collective.kind})", collective, {"x": held}, {"y": result}, ("Link",)))
        return result

    def _temporary(self, name: str, size: int, precision: Precision) -> str:
        local = f"{name}#{len(self.tensors)}"
        self.tensors[local] = replace(
            self.source[name], name=local, precision=precision, shape=(size,), role="temporary"
        )
        return local
