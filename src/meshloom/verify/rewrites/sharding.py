"""Sharding: the chips' operations together cover each of the source's points once, on the right elements.

The check follows what each of a chip's tensors holds of the source's: the whole, a shard, or a partial result.
"""

from collections import Counter
from typing import NamedTuple

from msgspec.structs import replace

from meshloom.ir import walk
from meshloom.ir.collective import Collective
from meshloom.ir.gemm import Gemm
from meshloom.ir.gemm_graph import product_graph
from meshloom.ir.graph import Call, Graph, Operation, index
from meshloom.ir.layout import Layout
from meshloom.ir.ops import ORDER_DEPENDENT
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.workload import Options, Workload
from meshloom.verify.findings import Findings, Refuted, blaming, require
from meshloom.verify.operations import check_form, tensors_of
from meshloom.verify.steps import graphs, identical


class _Holding(NamedTuple):
    """Of the source's `tensor` after so many `writes`: a shard if `run` is not 0, or with a `combiner` a partial
    result. It is on the chips of pipeline stage `stage`."""

    tensor: str
    writes: int
    stage: int
    run: int = 0
    combiner: str = ""


def check(before: Workload, step: Rewrite, options: Options, findings: Findings) -> None:
    source, local = graphs(product_graph(before) if isinstance(before, Gemm) else before, step.result)
    require(source.scalars == local.scalars and not options.chips % options.pipeline, "sharding changes the scalars")
    system = _System(source, local, step, options.stage_chips)
    pending = list(source.nodes[::-1])
    for node in local.nodes:
        with blaming(f"after sharding, '{node.name}'"):
            if isinstance(node, Call) and isinstance(node.callee, Collective):
                system.exchange(node, node.callee)
            else:
                system.run(pending.pop(), node)
    require(not pending, "sharding drops an operation")
    require(system.stage < options.pipeline, "the pipeline has more stages than were asked for")
    for name, tensor in system.wholes.items():
        if tensor.goes_out:
            found, dealt = system.holding(name), step.witness.get(name, (name, 0))
            complete = (found.tensor, found.run) == dealt and found.writes == system.writes[name] and not found.combiner
            require(complete and system.own[name].role == tensor.role, f"the chips do not give back '{name}'")
    findings.steps += len(local.nodes)
    if any(getattr(node.callee, "combiner", "") in ORDER_DEPENDENT for node in local.calls):
        require(not options.ordered_floats, "a float sum is split over chips, against --ordered-floats")
        findings.assume("a float sum that is split over chips is reordered")


class _System:
    def __init__(self, source: Graph, local: Graph, step: Rewrite, chips: int) -> None:
        self.wholes, self.own, self.dealt, self.chips = tensors_of(source), tensors_of(local), step.witness, chips
        self.held: dict[str, _Holding] = {}
        self.writes, self.stage, self.sending = Counter[str](), 0, False

    def holding(self, name: str) -> _Holding:
        """The host deals out an input to whichever stage reads it, and anything else starts as zeros."""
        if name in self.held:
            return self.held[name]
        tensor, run = self.dealt.get(name, (name, 0))
        assert isinstance(tensor, str) and isinstance(run, int)
        ours, theirs = self.own[name], self.wholes[tensor]
        require(ours.role == theirs.role and (not run or ours.role == "input"), f"reads '{name}' before it is made")
        return self._sized(name, _Holding(tensor, 0, self.stage, run))

    def _sized(self, name: str, holding: _Holding) -> _Holding:
        ours, theirs = self.own[name], self.wholes[holding.tensor]
        wider = holding.combiner and ours.precision.is_float and ours.precision.bits > theirs.precision.bits
        require(ours.precision == theirs.precision or wider, f"has '{name}' in another format")
        equal = holding.run >= 0 and not (holding.run and theirs.size % (holding.run * self.chips))
        require(
            equal and ours.size * (self.chips if holding.run else 1) == theirs.size, f"misjudges the size of '{name}'"
        )
        return holding

    def _read(self, name: str, tensor: str) -> _Holding:
        found = self.holding(name)
        current = (found.tensor, found.writes, found.stage) == (tensor, self.writes[tensor], self.stage)
        require(current and not found.combiner, f"reads '{name}', which does not hold '{tensor}' here")
        return found

    def _write(self, name: str, tensor: str, fills: bool, run: int = 0, combiner: str = "") -> None:
        require(fills or not (run or combiner or self._read(name, tensor).run), f"writes only a part of '{name}'")
        require(self.own[name].role != "input", f"overwrites '{name}'")
        self.writes[tensor] += 1
        self.held[name] = self._sized(name, _Holding(tensor, self.writes[tensor], self.stage, run, combiner))

    def exchange(self, call: Call, collective: Collective) -> None:
        require(collective.chips == self.chips and (*call.reads, *call.writes) == ("x", "y"), "has other chips")
        found = self.holding(call.reads["x"])
        if collective.kind == "send":
            self.stage, self.sending = self.stage + (not self.sending), True
            require(found.stage == self.stage - 1, "sends what its stage does not have")
            found = found._replace(stage=self.stage)
        else:
            self.sending = False
            reduces = collective.kind == "all-reduce"
            wanted = (0, collective.combiner) if reduces else (collective.run, "")
            require(any(wanted) and (found.run, found.combiner) == wanted, "combines what is not split that way")
            require(found.stage == self.stage, "combines what its stage does not have")
            found = found._replace(run=0, combiner="")
        require(self.own[call.writes["y"]].role != "input", "overwrites an input")
        self.held[call.writes["y"]] = self._sized(call.writes["y"], found)

    def run(self, whole: Operation | Call, part: Operation | Call) -> None:
        self.sending = False
        if isinstance(whole, Call) or isinstance(part, Call):
            if not (isinstance(whole, Call) and isinstance(part, Call)):
                raise Refuted("is not the source's")
            require(identical(replace(part, reads=whole.reads), whole), "is not the source's")
            require(not any(self._read(part.reads[own], name).run for own, name in whole.reads.items()), "gets a shard")
            for name in whole.destinations:
                self._write(name, name, fills=name not in whole.sources)
            return
        check_form(part, self.own)
        same = replace(part, reads=whole.reads, result=whole.result)
        require(identical(same, whole) and len(part.reads) == len(whole.reads), "does other work")
        split = [axis for axis, sizes in enumerate(zip(whole.sizes, part.sizes, strict=True)) if len({*sizes}) > 1]
        require(len(split) < 2 and all(whole.sizes[at] == part.sizes[at] * self.chips for at in split), "misses points")
        axis = split[0] if split else None
        counted = axis is not None and index(axis).name in walk.reads(*(each.value for each in whole.body))
        require(not counted and (axis is None or whole.iterators[axis] != "scan"), "needs its place on a split axis")
        for theirs, ours in zip(whole.reads, part.reads, strict=True):
            run = self._read(ours.layout.tensor, theirs.layout.tensor).run
            self._same_elements(theirs.layout, ours.layout, axis, run)
            lookup = ours.lookup
            if lookup and run:
                require(not lookup.stride % run, "gathers across shards")
                lookup = replace(lookup, stride=lookup.stride * self.chips)
            require(replace(ours, layout=theirs.layout, lookup=lookup) == theirs, "reads in another way")
        run = 0 if axis is None else whole.result.axes[axis][0].stride * part.sizes[axis]
        self._same_elements(whole.result, part.result, axis, run)
        combiner = whole.combiner if axis is not None and whole.iterators[axis] == "reduce" else ""
        fills = whole.result_size == self.wholes[whole.result.tensor].size
        self._write(part.result.tensor, whole.result.tensor, fills, run, combiner)

    def _same_elements(self, whole: Layout, part: Layout, axis: int | None, run: int) -> None:
        """Element e of chip c's shard is element (e // run * chips + c) * run + e % run of the whole."""
        wrong = f"has other elements of '{whole.tensor}'"
        theirs, ours = ([digit for (digit,) in layout.axes] for layout in (whole, part))
        borders = [[(digit.border, digit.step) for digit in digits] for digits in (theirs, ours)]
        require(borders[0] == borders[1] and whole.borders == part.borders, wrong)
        require((0 if axis is None else theirs[axis].stride * ours[axis].size) == run, wrong)
        require(axis is None or ours[axis].border < 0, wrong)
        if not run:
            require(
                (whole.offset, [each.stride for each in theirs]) == (part.offset, [each.stride for each in ours]), wrong
            )
            return
        walks = {
            (at, True): (a.size, a.stride, b.stride)
            for at, (a, b) in enumerate(zip(ours, theirs, strict=True))
            if a.border < 0
        }
        first, their_first = part.offset, whole.offset
        for a, b in ((a, b) for a, b in zip(ours, theirs, strict=True) if a.border >= 0):
            border, unit = part.borders[a.border], (a.stride // a.step, b.stride // a.step)
            if (a.border, False) not in walks:
                walks[a.border, False] = border.limit, *unit
                first, their_first = first - border.start * unit[0], their_first - border.start * unit[1]
            require((a.stride, b.stride) == tuple(each * a.step for each in walks[a.border, False][1:]), wrong)
        low = high = first % run
        require(their_first == first // run * run * self.chips + low, wrong)
        for size, stride, their_stride in walks.values():
            if size > 1 and (stride % run or their_stride != stride * self.chips):
                require(their_stride == stride, wrong)
                low, high = low + min(0, stride * (size - 1)), high + max(0, stride * (size - 1))
        require(low >= 0 and high < run, wrong)
