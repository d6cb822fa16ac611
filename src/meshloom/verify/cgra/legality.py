"""The target's rules, word by word."""

from collections import Counter

from meshloom.design.cgra import (
    CgraCell,
    CgraSchedule,
    Context,
    Fixed,
    Instruction,
    LoopRange,
    Modulo,
    OuterLoop,
    Place,
    Word,
    controls,
    timing_of,
)
from meshloom.design.cgra_wiring import latency_of
from meshloom.design.design import Design
from meshloom.ir.dataflow_graph import DataflowGraph, units_of
from meshloom.ir.ops import OPS
from meshloom.target.cgra import Cgra
from meshloom.target.cgra_encoding import ARITY, PACKED_OPS, fuses, unit_of
from meshloom.verify.findings import Findings, blaming, require


def check(design: Design, op: Modulo, target: Cgra, findings: Findings) -> None:
    phase = design.phases[0]
    rules = _CgraRules(op, target, isinstance(design.workload, DataflowGraph))
    require(len(op.scalars) <= target.scalars, f"the design has {len(op.scalars)} scalars, the target {target.scalars}")
    for scalar in (*op.arguments.values(), *op.results.values()):
        rules.scalar(scalar)
    rules.program()
    for context in op.contexts:
        with blaming(f"in the {context.name},"):
            rules.context(context)
        findings.steps += sum(1 + len(word.moves) for word in context.words)
    used = {word.site for context in op.contexts for word in context.words}
    require(used == {unit.site for unit in phase.units}, "the design's units are not the elements that have words")
    require(sorted(phase.stages[0].units) == list(range(len(phase.units))), "the stage is not on all the units")
    schedule = phase.schedule
    listed = isinstance(schedule, CgraSchedule) and len(schedule.bounds) == len(schedule.trips) == len(op.contexts)
    require(listed, "the schedule does not list the contexts")
    for number, context in enumerate(op.contexts):
        for other in op.contexts[:number]:
            apart = context.base + context.ii <= other.base or other.base + other.ii <= context.base
            shared = f"the {context.name} and the {other.name} share configuration words"
            require(apart or not (context.resident or other.resident), shared)


class _CgraRules:
    def __init__(self, op: Modulo, target: Cgra, graph: bool) -> None:
        self.op, self.target, self.graph = op, target, graph

    def scalar(self, number: int | float) -> None:
        require(isinstance(number, int) and 0 <= number < len(self.op.scalars), f"there is no scalar {number}")

    def fixed(self, fixed: Fixed, *kinds: str) -> None:
        require(fixed.kind in ("const", "scalar", *kinds), f"a value of kind '{fixed.kind}' cannot be read there")
        if fixed.kind == "scalar":
            self.scalar(fixed.value)
        elif isinstance(fixed.value, int):
            require(self.target.holds(fixed.value), "a constant does not fit a word")

    def counter(self, counter: LoopRange) -> None:
        self.fixed(counter.start)
        self.fixed(counter.stop)
        require(counter.step and self.target.holds(counter.step), "a counter's step is 0, or does not fit a word")

    def program(self) -> None:
        run = []
        for step in controls(self.op.program):
            self.fixed(step.guard)
            if isinstance(step, OuterLoop):
                for scalar in (step.scalar, *step.carries):
                    self.scalar(scalar)
                if step.counter:
                    self.counter(step.counter)
            else:
                run.append(step.context)
        require(sorted(run) == list(range(len(self.op.contexts))), "the program does not name each context once")

    def context(self, context: Context) -> None:
        target, ii = self.target, context.ii
        fits = ii >= 1 and 0 <= context.base <= target.config_words - ii
        require(fits, f"{ii} words from {context.base} do not fit an element's {target.config_words}")
        require(1 <= context.length <= target.stages * ii, f"there are not 1 to {target.stages} stages")
        require(context.lanes in (1, target.lanes), f"there are {context.lanes} lanes; the target has {target.lanes}")
        if context.counter:
            self.counter(context.counter)
        require(len({(w.site, w.slot) for w in context.words}) == len(context.words), "two words share a slot")
        busy: Counter[tuple[int, int]] = Counter()
        for word in context.words:
            require(0 <= word.site < target.elements and 0 <= word.slot < ii, "a word is in no element or slot")
            with blaming(f"element {word.site} in slot {word.slot}:"):
                self.word(word, context)
            if word.instruction:
                held = 1 if self.graph else timing_of(word.instruction.cells[-1].op, target)[1]
                busy.update((word.site, (word.slot + cycle) % ii) for cycle in range(held))
        for (site, slot), instructions in busy.items():
            require(instructions == 1, f"element {site} is still busy with another operation in slot {slot}")
        captures = [w.instruction.capture for w in context.words if w.instruction and w.instruction.capture is not None]
        require(len(set(captures)) == len(captures), "two instructions capture into one scalar")
        require(any(word.instruction for word in context.words), "there is no instruction")

    def place(self, site: int, place: Place) -> None:
        if place.kind == "register":
            require(0 <= place.number < self.target.registers, f"there is no register {place.number}")
        elif place.kind == "link":
            require(place.number in self.target.neighbours(site), f"element {place.number} is no neighbour")
        else:
            latencies = {1, *(unit.latency for unit in self.target.funcs.values())}
            require(place.number in latencies, f"no unit has a latency of {place.number}")

    def word(self, word: Word, context: Context) -> None:
        require(len(dict(word.moves)) == len(word.moves), "two moves drive one link or register")
        for to, source in word.moves:
            require(to.kind != "result", "a move drives a unit's result")
            self.place(word.site, to)
            self.place(word.site, source)
        if not (instruction := word.instruction):
            return
        require(1 <= len(instruction.cells) <= self.target.fusion, f"{len(instruction.cells)} cells cannot be fused")
        require((instruction.node is not None) == self.graph, "only a graph's instructions name a node, and all do")
        for number, cell in enumerate(instruction.cells):
            for operand in cell.operands:
                require(operand.routed or operand.fixed, "an operand has no source")
                if operand.routed:
                    require(operand.routed.kind != "result", "an operand is read in the cycle that makes it")
                    self.place(word.site, operand.routed)
                if operand.fixed:
                    self.fixed(operand.fixed, *([] if operand.routed else ["index", "chain"][: 1 + bool(number)]))
            for unit in units_of(cell.op) if self.graph else [self.cell(cell, instruction, context)]:
                require(self.target.has(word.site, unit), f"it has no {unit} for '{cell.op}'")
        latency = latency_of(instruction, self.target)
        require(0 <= instruction.stage * context.ii + word.slot <= context.length - latency, "it is outside the length")
        require(latency == 1 or (instruction.capture is None and not instruction.stops), "its result comes too late")
        if instruction.capture is not None:
            self.scalar(instruction.capture)

    def cell(self, cell: CgraCell, instruction: Instruction, context: Context) -> str | None:
        """Gives the unit that the cell needs."""
        require(cell.op in OPS or cell.op in ARITY, f"there is no operation '{cell.op}'")
        arity = ARITY.get(cell.op) or len(OPS[cell.op].takes)
        require(len(cell.operands) == arity, f"'{cell.op}' takes {arity} operands")
        require(len(instruction.cells) == 1 or fuses(cell.op), f"'{cell.op}' cannot be fused")
        memory = cell.op in ("load", "store")
        require(cell.array in self.op.heap if memory else not cell.array, f"'{cell.op}' cannot use '{cell.array}'")
        require(self.target.holds(cell.offset), "an offset does not fit a word")
        if instruction.packed:
            packs = context.lanes > 1 and (memory or cell.op in (*PACKED_OPS, "lanesum"))
            require(packs, f"'{cell.op}' cannot be packed here")
        require(instruction.packed or cell.op != "lanesum", "a sum of lanes is not packed")
        return unit_of(cell.op)
