"""A language model's designs: for each step, the blocks that it runs, each mapped and proved once."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping
from itertools import pairwise
from typing import NamedTuple

from msgspec.structs import replace

from meshloom.cost.estimate import Estimate
from meshloom.cost.parts import in_sequence
from meshloom.design.certificate import Certificate
from meshloom.design.design import Design
from meshloom.design.seal import sealed
from meshloom.errors import CheckFailed
from meshloom.frontend.llm.blocks import BlockBuilder, ModelBlock
from meshloom.ir.collective import Collective
from meshloom.ir.rounding import ceil_div
from meshloom.ir.workload import Options
from meshloom.language_models.request import ModelRequest
from meshloom.mapping.collectives import map_collective
from meshloom.pipeline import families
from meshloom.pipeline.graphs import map_calls
from meshloom.pipeline.graphs.parts import MappedPart, PartMapper
from meshloom.pipeline.graphs.precedent import Precedent
from meshloom.target.tensix import TILE
from meshloom.verify import certify

MAX_BOUNDS = 4
"""A design serves every context up to its bound, and reads that much of the cache. So a long run has several."""
WASTE = 0.03
"""It has more than one only if one would read this share more than is needed, of a step's weights."""


class MappedBlock(NamedTuple):
    """`parts` has the name and the mapped part of each call, in order. Its weights multiply so many `rows`."""

    design: Design
    outputs: dict[str, str]
    parts: list[tuple[str, MappedPart]]
    estimate: Estimate
    certificate: Certificate
    rows: int


class ExpertLoad(NamedTuple):
    """Tokens are taken to spread evenly over as many experts as they can: `working` of them, `share` tokens each.
    However they spread, their answers fit in `slots` rows."""

    working: int
    share: int
    slots: int


class ModelStep(NamedTuple):
    """The blocks for `tokens` tokens of each sequence, up to a context of `bound`, which runs `repeats` times.
    `attention` has a block for each window. A pipeline's stages hand on with `send`."""

    tokens: int
    bound: int
    repeats: int
    embedding: MappedBlock
    projection: MappedBlock
    attention: dict[int, MappedBlock]
    experts: tuple[ExpertLoad, MappedBlock, MappedBlock] | None
    send: MappedBlock | None

    def layer(self, window: int) -> list[tuple[MappedBlock, int]]:
        """Each block of a layer, and how often it runs there."""
        mixing = [(self.experts[1], self.experts[0].working), (self.experts[2], 1)] if self.experts else []
        return [(self.projection, 1), (self.attention[window], 1), *mixing]


class ModelDesigns:
    """A pipeline's stages work on `microbatches` at once, each of `sequences` of the batch's users."""

    def __init__(self, request: ModelRequest, options: Options) -> None:
        self.request, self.options = request, replace(options, chips=request.stage_chips, pipeline=1)
        self._mapper, self._blocks = PartMapper(request.target, {}), dict[Hashable, MappedBlock]()
        self._proofs: dict[int, Certificate] = {}
        self.sequences = request.microbatch_size()
        self.microbatches = ceil_div(request.batch, self.sequences)
        chunk, chunks = request.chunk, ceil_div(request.prompt, request.chunk)
        self.prefill = self._steps(1, chunk, [(last * chunk, count) for last, count in _runs(chunks, MAX_BOUNDS)])
        reads = request.kv_bytes() - request.kv_bytes(context=request.prompt)
        bounds = min(MAX_BOUNDS, 1 + int(reads / (2 * WASTE * (request.weight_bytes() + request.kv_bytes()))))
        runs = [(_rounded_up(request.prompt + last), count) for last, count in _runs(request.generate, bounds)]
        self.decode = self._steps(self.sequences, 1, runs)
        self.first_head, self.head = (self._block(BlockBuilder.head, each, 1) for each in (1, self.sequences))

    def _steps(self, sequences: int, tokens: int, runs: list[tuple[int, int]]) -> list[ModelStep]:
        """For each bound and its repeats. The two ends are mapped first, as precedents for those between."""
        *others, last = runs
        ends = defaultdict[int, list[Precedent]](list)
        longest = self._step(sequences, tokens, *last, ends)
        return [*(self._step(sequences, tokens, *run, ends) for run in others), longest]

    def _step(
        self, sequences: int, tokens: int, bound: int, repeats: int, ends: Mapping[int, list[Precedent]]
    ) -> ModelStep:
        """A prompt's chunks are timed at the mean of their places. `ends` has each window's precedents."""
        model, rows, shape = self.request.model, sequences * tokens, (sequences, tokens)
        attention = {}
        for window in dict.fromkeys(model.windows):
            capacity = min(bound, window + tokens - 1) if window else bound
            acting = window * (0 < window < capacity)
            starts = (min(bound - tokens * back, capacity - tokens) for back in range(1, repeats + 1))
            start = sum(starts) // repeats if 1 < tokens < bound else None
            attention[window] = self._block(BlockBuilder.attention, *shape, capacity, acting, start, ends=ends[window])
        experts = None
        if model.experts:
            working = self.request.working_experts(rows)
            share = ceil_div(rows * model.chosen, working)
            load = ExpertLoad(working, share, rows * model.chosen + working * (share - 1))
            experts = (
                load,
                self._block(BlockBuilder.expert, *shape, share),
                self._block(BlockBuilder.mixture, *shape, load.slots),
            )
        embedding, projection = (
            self._block(build, *shape) for build in (BlockBuilder.embedding, BlockBuilder.projection)
        )
        step = ModelStep(tokens, bound, repeats, embedding, projection, attention, experts, self._send(rows))
        _check_shards([embedding, *(block for window in attention for block, _ in step.layer(window))])
        return step

    def _block(
        self,
        build: Callable[..., ModelBlock],
        sequences: int,
        tokens: int,
        *sizes: int | None,
        ends: list[Precedent] | None = None,
    ) -> MappedBlock:
        """The first two blocks that are given the same `ends` leave their choices there, for the later ones."""
        request = self.request
        if (key := (build, sequences, tokens, sizes)) not in self._blocks:
            builder = BlockBuilder(request.model, request.formats, request.stage_chips, sequences, tokens)
            graph, outputs = build(builder, *sizes)
            # A block with no weights is small, and each chip runs it whole.
            options = self.options if any(each.weight for each in graph.tensors) else replace(self.options, chips=1)
            precedent = Precedent(*ends) if ends and len(ends) == 2 else Precedent()
            if ends is not None and len(ends) < 2:
                ends.append(precedent)
            mapped = map_calls(graph, request.target, options, {}, mapper=self._mapper, precedent=precedent)
            parts = [(call.name, part) for call, part in zip(mapped.calls, mapped.parts, strict=True)]
            rows = sizes[0] if build is BlockBuilder.expert else None
            design = mapped.design(graph, (), request.target, options)
            self._blocks[key] = self._proved(design, outputs, parts, rows or sequences * tokens)
        return self._blocks[key]

    def _send(self, rows: int) -> MappedBlock | None:
        request, precision = self.request, self.request.formats.activations
        if request.pipeline == 1:
            return None
        send = Collective("send", request.stage_chips, 2 * rows * request.model.hidden, precision, precision)
        design = map_collective(send, request.target, self.options)
        return self._proved(design, {}, [("send", MappedPart(design, families.estimate(design)))], rows)

    def _proved(
        self, design: Design, outputs: dict[str, str], parts: list[tuple[str, MappedPart]], rows: int
    ) -> MappedBlock:
        for part in design.parts:
            if id(part) not in self._proofs:
                self._proofs[id(part)] = certify(part)
        certificate = certify(design, [self._proofs[id(part)] for part in design.parts])
        certificate.unless_refuted()
        known = {id(part.design): part.estimate for _, part in parts}
        each = [known[id(part)] for part in design.parts]
        estimate = in_sequence(design, each) if each else known[id(design)]
        return MappedBlock(sealed(design), outputs, parts, estimate, certificate, rows)


def _rounded_up(bound: int) -> int:
    """To whole tiles, and in a long context to a size that splits evenly, for at most 3% more."""
    return bound if bound < TILE else ceil_div(bound, unit := max(TILE, 2 ** (bound.bit_length() - 6))) * unit


def _runs(count: int, pieces: int) -> list[tuple[int, int]]:
    """1 to `count` in runs of about equal length: each run's last number, and its length."""
    ends = sorted({count * piece // pieces for piece in range(pieces + 1)})
    return [(last, last - before) for before, last in pairwise(ends)]


def _check_shards(blocks: list[MappedBlock]) -> None:
    """What one block leaves sharded, the others must want in those very shards, since nothing moves between blocks."""
    left: dict[str, int | str] = {}
    for block in blocks:
        shards = block.design.shards
        for tensor in block.design.tensors:
            name, run = shards.get(tensor.name, (tensor.name, 0))
            if tensor.role == "input" and left.get(str(name), 0) not in (0, run):
                raise CheckFailed(f"{block.design.workload.name} wants '{name}' in other shards than it is left in")
        left |= {result: shards.get(tensor, ("", 0))[1] for result, tensor in block.outputs.items()}
    if left["x"] or left["normed"]:
        raise CheckFailed("a layer leaves its result in shards")
