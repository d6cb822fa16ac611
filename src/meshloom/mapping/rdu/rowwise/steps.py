"""Cuts a group into steps that each take a block of whole rows: products, and sweeps of cells along the rows."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import NamedTuple

from meshloom.cost.matmul.lines import held_words
from meshloom.errors import Refused
from meshloom.ir.layout import Layout
from meshloom.ir.ops import OPS
from meshloom.ir.precision import AccPolicy, Precision
from meshloom.mapping.rdu.capacity import check_capabilities
from meshloom.mapping.rdu.group import Group
from meshloom.mapping.rdu.stream_cells import CellChain
from meshloom.mapping.rdu.terms import MatrixTerm, upstream
from meshloom.target.capability import Capability, for_operation
from meshloom.target.rdu import Rdu

SMALL_BYTES = 2**14


@dataclass(eq=False)
class RowProduct:
    """A block of rows, `depth` long, times the whole of the stored matrix `b`, which is `width` wide."""

    term: MatrixTerm
    b: Layout
    depth: int
    width: int
    accumulator: Precision
    level: int = 0


@dataclass(eq=False)
class RowSweep:
    """One pass along rows that are `width` long. It makes what later steps take from it, and its `stores`."""

    width: int
    stores: dict[Layout, MatrixTerm] = field(default_factory=dict)
    level: int = 0


RowStep = RowProduct | RowSweep


class StepLink(NamedTuple):
    """A buffer that takes `term` to `user`, from its `maker` or, with none, from its tensor."""

    term: MatrixTerm
    maker: RowStep | None
    user: RowStep
    precision: Precision

    @property
    def joins_sweeps(self) -> bool:
        return isinstance(self.maker, RowSweep) and isinstance(self.user, RowSweep)


class Steps:
    """`steps` are in order, and each is a level after those that feed it. `held` has the words of each small operand
    that stays on the chip whole, which is of `most_held` bytes at most. Values between the steps have 32 bits or, if
    `narrow`, the format of the tensor that the group gives them. `homes` counts the units of each tensor in SRAM."""

    def __init__(
        self,
        group: Group,
        target: Rdu,
        homes: Mapping[str, int] = {},
        most_held: int = SMALL_BYTES,
        narrow: bool = False,
    ) -> None:
        self.group, self.target, self.homes, self.narrow = group, target, homes, narrow
        self.tensors = {tensor.name: tensor for tensor in group.tensors}
        self.batch, self.rows, _ = next(iter(group.results)).shape
        self.links: list[StepLink] = []
        self._sweeps: dict[tuple[int, int], RowSweep] = {}
        self._wanted: dict[RowSweep, list[MatrixTerm]] = {}
        self._makers: dict[MatrixTerm, RowStep] = {}
        self._rank = cache(self._ranked)
        for layout, term in group.results.items():
            self._want(term, layout.shape[2]).stores[layout] = term
        sweeps = [self._sweeps[key] for key in sorted(self._sweeps)]
        made: dict[MatrixTerm, RowSweep] = {}
        for sweep in sweeps:
            self._link_inputs(sweep, made)
        self.steps = self._levelled(
            [*(each for each in self._makers.values() if isinstance(each, RowProduct)), *sweeps]
        )
        self.chains = {sweep: self._chain(sweep) for sweep in sweeps}
        self.sweep_lanes = {sweep: self._lanes(sweep) for sweep in sweeps}
        small = {link: held_words(link.term.layout) for link in self.links if link.term.layout and link.user in sweeps}
        self.held = {
            link: n for link, n in small.items() if 0 < n * link.precision.bytes <= min(most_held, target.pmu.bytes)
        }
        self._check()

    @property
    def multiplies(self) -> list[RowProduct]:
        return [step for step in self.steps if isinstance(step, RowProduct)]

    def inputs(self, step: RowStep) -> list[StepLink]:
        return [link for link in self.links if link.user is step]

    def outputs(self, step: RowStep) -> list[StepLink]:
        return [link for link in self.links if link.maker is step]

    def layout_of(self, operand: StepLink | RowProduct) -> Layout:
        """That of a link which is loaded, or of a product's second factor."""
        layout = operand.b if isinstance(operand, RowProduct) else operand.term.layout
        assert layout
        return layout

    def tensor_of(self, operand: StepLink | RowProduct) -> str:
        return self.layout_of(operand).tensor

    @cached_property
    def rows_at_home(self) -> list[Layout]:
        """The results and the streamed operands that are in homes."""
        loaded = (self.layout_of(link) for link in self.links if not link.maker and link not in self.held)
        return [layout for layout in (*self.group.results, *loaded) if layout.tensor in self.homes]

    @property
    def dram_results(self) -> int:
        """Each takes an address generator of every team."""
        return sum(layout.tensor not in self.homes for layout in self.group.results)

    @property
    def home_outputs(self) -> int:
        """The streams that can start at one memory unit, each with its tokens and credits."""
        pmu = self.target.pmu
        return min(pmu.vector_out, pmu.scalar_in, pmu.scalar_out)

    def refusal(self, why: str) -> Refused:
        return Refused(f"rows cannot stream through them, as {why}", ["Fusion(rows)"])

    def _ranked(self, term: MatrixTerm) -> int:
        """How many products and folds must finish, one after another, before the term is known."""
        ends = [each for each in upstream([term]) if each.op in ("product", "fold")]
        return max((1 + self._rank(each.args[0]) for each in ends), default=0)

    def _want(self, term: MatrixTerm, width: int, through: MatrixTerm | None = None) -> RowSweep:
        """The sweep that makes `term`, and then the fold `through` if there is one."""
        sweep = self._sweeps.setdefault((self._rank(term), width), RowSweep(width))
        self._wanted.setdefault(sweep, []).append(term)
        if through:
            self._makers[through] = sweep
        for each in upstream([term]):
            if each.op == "fold" and each not in self._makers:
                self._want(each.args[0], each.depth, each)
            elif each.op == "product" and each not in self._makers:
                self._multiply(each)
        return sweep

    def _multiply(self, term: MatrixTerm) -> None:
        a, b = term.args
        if b.op != "read" or not b.layout or not term.precision or not term.factor:
            raise self.refusal("a product's second factor is made in the group")
        accumulator = AccPolicy.for_result(term.precision).interm_precision
        step = self._makers[term] = RowProduct(term, b.layout, term.depth, b.layout.shape[2], accumulator)
        self.links.append(StepLink(a, None if a.op == "read" else self._want(a, term.depth), step, term.factor))

    def _link_inputs(self, sweep: RowSweep, made: dict[MatrixTerm, RowSweep]) -> None:
        """What an earlier sweep has loaded, or made from streamed values, is passed on. The rest is made again."""
        earlier = {term for term, maker in made.items() if maker.width == sweep.width}
        streamed = set[MatrixTerm]()
        for term in upstream(self._wanted[sweep], earlier):
            if term.is_cell and term not in earlier:
                if streamed.intersection(term.args):
                    streamed.add(term)
                    made.setdefault(term, sweep)
            elif term.op not in ("scalar", "position"):
                maker = made[term] if term in earlier else self._makers.get(term)
                self.links.append(StepLink(term, maker, sweep, self._format(term)))
                streamed |= {term} if term.op != "fold" else set()
                if term.op == "read" and term.layout and not held_words(term.layout):
                    made.setdefault(term, sweep)
        if not streamed:
            raise self.refusal("a step has no operand that moves along its rows")

    def _format(self, term: MatrixTerm) -> Precision:
        if term.op == "read" and term.layout:
            return self.tensors[term.layout.tensor].precision
        own = list(self.group.formats.get(term, set()))
        if self.narrow and len(own) == 1 and own[0].is_float and term.op != "fold":
            return own[0]
        if term.op == "product" and term.precision:
            return AccPolicy.for_result(term.precision).interm_precision
        if term.op == "fold" or OPS[term.op].gives == "float":
            return Precision.Fp32
        return Precision.Int64 if self.group.wide else Precision.Int32

    def _levelled(self, steps: list[RowStep]) -> list[RowStep]:
        for _ in steps:
            for link in self.links:
                link.user.level = max(link.user.level, 1 + (link.maker.level if link.maker else 0))
        return sorted(steps, key=lambda step: step.level)

    def _chain(self, sweep: RowSweep) -> CellChain:
        """Its results are the sweep's links in order, and then its stores."""
        outputs = [link.term for link in self.outputs(sweep)]
        folds = {
            each: MatrixTerm("accumulate", each.args, combiner=each.combiner) for each in outputs if each.op == "fold"
        }
        results = [*(folds.get(term, term) for term in outputs), *sweep.stores.values()]
        stops = [link.term for link in self.inputs(sweep)]
        return CellChain(self.group.name, results, self.target, self.group.wide, stops)

    def _lanes(self, sweep: RowSweep) -> int:
        formats = [link.precision for link in (*self.inputs(sweep), *self.outputs(sweep))]
        formats += [self.tensors[layout.tensor].precision for layout in sweep.stores]
        formats += [Precision(f"int{self.chains[sweep].width}")] * bool(self.chains[sweep].cells)
        return min(map(self.target.move_lanes, formats))

    def _check(self) -> None:
        written = {layout.tensor for layout in self.group.results}
        read = [link.term.layout for link in self.links if link.term.op == "read"] + [x.b for x in self.multiplies]
        if any(layout and layout.tensor in written for layout in read):
            raise self.refusal("an operand is overwritten")
        if len({layout.shape[:2] for layout in self.group.results}) > 1:
            raise self.refusal("the results differ in their rows")
        cells = [cell for chain in self.chains.values() for cell in chain.cells]
        needs = [for_operation(op) for cell in cells if (op := cell.combiner or cell.op) in OPS]
        for step in self.multiplies:
            formats = self.inputs(step)[0].precision, self.tensors[step.b.tensor].precision
            if {each.is_float for each in formats} != {step.accumulator.is_float} or step.accumulator.bits > 32:
                raise self.refusal("a product mixes integers and floats, or needs 64 bits")
            needs += [Capability("Precision", each) for each in formats]
        check_capabilities(self.group.name, needs, self.target)
