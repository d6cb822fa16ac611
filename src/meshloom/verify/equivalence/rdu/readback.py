"""Reads a design's phases back as one scalar program, and shows that the placed design runs that program."""

from meshloom.design.cells import Compute, Count
from meshloom.design.design import Design, Phase
from meshloom.errors import BadInput
from meshloom.interp.evaluate import evaluate
from meshloom.ir.function import Function
from meshloom.ir.ops import ORDER_DEPENDENT
from meshloom.ir.precision import Precision
from meshloom.target.rdu import Rdu
from meshloom.verify.equivalence.algebra import Terms
from meshloom.verify.equivalence.execution import constant
from meshloom.verify.equivalence.rdu.datapath import CellLoop, DatapathReader, PhaseContext, Touch
from meshloom.verify.equivalence.rdu.delivery import Delivery
from meshloom.verify.equivalence.rdu.dependence import orders
from meshloom.verify.equivalence.rdu.lanes import check_lanes, splits
from meshloom.verify.equivalence.rdu.moves import Moves
from meshloom.verify.equivalence.rdu.reductions import Parts
from meshloom.verify.equivalence.rdu.tiles import Tiles
from meshloom.verify.equivalence.rdu.times import Times
from meshloom.verify.equivalence.rdu.units import UnitRules
from meshloom.verify.equivalence.rdu.wires import Runner, WireReader
from meshloom.verify.equivalence.summary import BodySummary, LoopSummary, Summary, all_loops, inputs_of, observed_names
from meshloom.verify.equivalence.terms import Term
from meshloom.verify.equivalence.verdict import Claim
from meshloom.verify.findings import Findings, Refuted, Undecided, require
from meshloom.verify.slots import Slots

SHORT_RUN = 2000


class Readback:
    """Building it checks everything but the `claim`, which is that the scalar program equals the source."""

    def __init__(self, design: Design, function: Function, target: Rdu, findings: Findings) -> None:
        self.design, self.function, self.target, self.findings = design, function, target, findings
        self.arrays = {array.name: array for array in function.arrays}
        self.tensors = design.tensors_by_name
        computes = [op for phase in design.phases for op in phase.ops if isinstance(op, Compute)]
        self.terms = Terms(self._width(computes))
        inputs = inputs_of(self.terms, function, self._fixed(computes))
        self._check_tensors()
        self.state, self.body = dict(inputs), BodySummary()
        self.outputs: dict[str, Term] = {}
        for phase in design.phases:
            require(inputs.keys().isdisjoint(self.outputs), "an earlier phase's output has the name of a parameter")
            self._phase(phase)
        results = self.outputs | {name: self.state[name] for name in self.arrays}
        self.claim = Claim(self.terms, function, Summary(inputs, self.body, results))
        self._note_reductions()

    def _width(self, computes: list[Compute]) -> int:
        widths = {compute.width for compute in computes} or {32}
        width = widths.pop()
        require(not widths and width in (32, 64), "the cells are not all 32 or all 64 bits wide")
        require(width == 32 or Precision.Int64 in self.target.precisions, "the target has no 64-bit integers")
        if width == 32 and Precision.Int64 in self.target.precisions:
            self._check_narrow()
        return width

    def _check_narrow(self) -> None:
        """That the source's integers fit is assumed. A design that could be wider must not break the assumption on its
        own arguments, as far as a short run shows."""
        if self.function.arrays or (self.design.options.lanes or 1) > self.target.lanes(Precision.Int64):
            return
        try:
            seen = evaluate(self.function, {}, steps=SHORT_RUN, observe=True).observed
        except BadInput:
            return
        if seen and seen.bits > 32:
            raise Refuted(f"the cells are 32 bits wide, and the integer at line {seen.widest.line} needs {seen.bits}")

    def _fixed(self, computes: list[Compute]) -> dict[str, int]:
        sized = {scalar.name: scalar.value for scalar in self.function.scalars if scalar.kind == "int"}
        fixed = {}
        for name, value in (item for compute in computes for item in compute.fixed.items()):
            require(sized.get(name) == value, f"the design is built for '{name}' = {value}, and its source is not")
            fixed[name] = constant(self.terms, value).data
        return fixed

    def _check_tensors(self) -> None:
        """A parameter's tensor starts as the argument and a local's as zeros, and the host gets the results."""
        results = observed_names(self.function)
        for name, array in self.arrays.items():
            tensor = self.tensors.get(name)
            if tensor is None or (tensor.precision, tensor.shape) != (array.precision, array.shape):
                raise Refuted(f"the design has no tensor '{name}' of {array.precision} and shape {array.shape}")
            given, returned = tensor.comes_in, tensor.goes_out
            right = given == (array.role == "parameter") and (returned or name not in results)
            require(right, f"tensor '{name}' cannot have the role {tensor.role}")

    def _phase(self, phase: Phase) -> None:
        wires = WireReader(phase, Slots(self.design, phase), self.target)
        moves = Moves(wires, self.arrays)
        instances = [runner for runner in wires.runners if _is_instance(runner)]
        others = [runner for runner in wires.runners if not _is_instance(runner)]
        if len(others) > 1:
            raise Undecided(f"phase '{phase.name}' has several nests of cells that share no loop")
        parts = Parts(self.terms)

        def split(level: CellLoop, loop: LoopSummary, partials: dict[Term, list[str]], touches: list[Touch]) -> None:
            check_lanes(self.terms, level, loop, touches)
            found = splits(self.terms, level, loop, partials, touches, len(instances))
            parts.splits |= {each.register.now: each for each in found}

        context = PhaseContext(self.terms, self.function, wires, self.state, parts, split)
        claimed: set[str] = set()
        groups = [self._group(context, moves, runners, claimed) for runners in (instances, others) if runners]
        if stray := moves.drains.keys() - claimed:
            raise Refuted(f"buffer '{min(stray)}' is written to an array, but no cell uses it")
        if len(groups) == 2:
            for path in groups[0]:
                _check_unrelated(path, groups[1][0])
        outputs = [item for paths in groups for path in paths for item in path.outputs.items()]
        names = [output.name for runner in wires.runners for output in runner.compute.outputs]
        require(len(set(names)) == len(names) and self.arrays.keys().isdisjoint(names), "two outputs have one name")
        self.outputs |= outputs
        self.state |= outputs

    def _group(
        self, context: PhaseContext, moves: Moves, runners: list[Runner], claimed: set[str]
    ) -> list[DatapathReader]:
        """Stages with the same cells, which between them run one scalar program."""
        paths = [DatapathReader(context, runner, instance) for instance, runner in enumerate(runners)]
        first = paths[0]
        for path in paths[1:]:
            if _program(path) != _program(first):
                raise Undecided(f"stages '{first.runner.name}' and '{path.runner.name}' do not have the same cells")
        tiles = Tiles(self.terms, paths)
        needed = orders(self.terms, first.touches)
        delivery = Delivery(context.wires, moves, tiles, needed, claimed)
        for path in paths:
            units = UnitRules(context.wires, path.runner, self.tensors)
            Times(units, path.touches, needed)
            self.findings.steps += len(units.steps) + len(needed)
            if units.has_sliding_windows:
                self.findings.assume("a compute unit can read the last few vectors that an input's queue has brought")
            if units.has_padded_loads:
                self.findings.assume("a load's address stages can give a constant for an index outside its array")
        for array in delivery.written:
            require(self.tensors[array].role != "input", f"cells store to the input '{array}'")
        self.body.loops += first.body.loops
        self.body.checks += first.body.checks
        self.state |= first.arrays
        self.state |= {name: self.terms.symbol(f"lost {name}", self.state[name].sort) for name in sorted(delivery.lost)}
        return paths

    def _note_reductions(self) -> None:
        """Lists each float reduction that does not keep the source's order."""
        for loop in all_loops(self.body):
            for register in loop.registers:
                is_apart = register.reduces or not register.variable
                require(
                    not (is_apart and self.design.options.as_written), "a loop is reassociated, against the options"
                )
                if register.reduces in ORDER_DEPENDENT:
                    what = f"the float {'sum' if register.reduces == 'fadd' else 'product'} '{register.variable}'"
                    require(not self.design.options.ordered_floats, f"{what} is reordered, against the options")
                    self.findings.assume(f"{what} may be taken in any order")


def _is_instance(runner: Runner) -> bool:
    return any(isinstance(step, Count) and step.share for step in runner.compute.body)


def _program(path: DatapathReader) -> tuple[object, ...]:
    return path.body, [touch.key for touch in path.touches], [level.lanes for level in path.levels]


def _check_unrelated(first: DatapathReader, second: DatapathReader) -> None:
    """The stage that merges the instances' results keeps off the arrays that either side writes."""
    require(not first.outputs, f"stage '{first.runner.name}' has an output, though another stage merges its results")
    used = {touch.array for touch in first.touches} & {touch.array for touch in second.touches}
    for touch in (*first.touches, *second.touches):
        if touch.value and touch.array in used:
            raise Undecided(f"stages '{first.runner.name}' and '{second.runner.name}' both use '{touch.array}'")
