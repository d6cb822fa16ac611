"""From the blocks' cycles to the time of a token: for our own designs, or under the limits of the vendor's runtime."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from meshloom.cost.collectives import link_load
from meshloom.frontend.llm.padding import evened
from meshloom.ir.collective import Collective
from meshloom.ir.rounding import ceil_div
from meshloom.language_models.steps import MappedBlock, ModelDesigns, ModelStep
from meshloom.mapping.collectives import by_blocks
from meshloom.pipeline.graphs.parts import MappedPart
from meshloom.target.system import VendorRuntime

_LINKS = "links between chips"
_ATTENTION = "attention"


BlockRuns = list[tuple[MappedBlock, float]]
"""Blocks, and how often each runs."""


class PhaseTime:
    """The microseconds of the whole prompt, or of one token: by call in `shares`, and by what binds in `limits`.
    `dram_bytes` is what all chips move meanwhile."""

    def __init__(self) -> None:
        self.shares, self.limits = defaultdict[str, float](float), defaultdict[str, float](float)
        self.dram_bytes = 0.0

    @property
    def time_us(self) -> float:
        return sum(self.limits.values())

    def add(self, time_us: float, limit: str, call: str = "") -> None:
        if time_us > 1e-9:
            self.limits[limit] += time_us
            self.shares[call] += time_us * bool(call)


class ModelClock:
    """With no `runtime`, times are those of the designs as they are."""

    def __init__(self, designs: ModelDesigns, runtime: VendorRuntime | None) -> None:
        self.designs, self.request, self.runtime = designs, designs.request, runtime

    def prefill_runs(self) -> BlockRuns:
        runs = [(block, count * step.repeats) for step in self.designs.prefill for block, count in self._runs(step)]
        return [*runs, (self.designs.first_head, 1)]

    def decode_runs(self) -> BlockRuns:
        """For a token, in the mean."""
        steps = ((step, step.repeats / self.request.generate) for step in self.designs.decode)
        return [
            *((block, count * share) for step, share in steps for block, count in self._runs(step)),
            (self.designs.head, 1),
        ]

    def prefill(self) -> PhaseTime:
        """One user's prompt, a chunk after another, up to the first token."""
        by_scores = bool(self.runtime and self.runtime.score_ps)
        phase = self._added(self.prefill_runs(), without=_ATTENTION if by_scores else None)
        if self.runtime:
            if by_scores:
                phase.add(self._attending(self.runtime), "compute", _ATTENTION)
            phase.add(self.runtime.first_token_us + self._sampling(1), "the host")
        return phase

    def decode(self) -> PhaseTime:
        """A pipeline's microbatches wait for its slowest stage."""
        designs, request, phase = self.designs, self.request, self._added(self.decode_runs())
        phase.add(self._waiting_for_heads(), "the cores of one head", _ATTENTION)
        head = self._added([(designs.head, 1)]).time_us
        phase.add(request.waiting(designs.microbatches, phase.time_us - head, head), "the slowest stage")
        phase.dram_bytes *= designs.microbatches
        if self.runtime:
            phase.add(self.runtime.host_us + self._sampling(request.batch), "the host")
        return phase

    def _runs(self, step: ModelStep) -> Iterator[tuple[MappedBlock, float]]:
        yield step.embedding, 1
        for window, layers in Counter(self.request.model.windows).items():
            yield from ((block, count * layers) for block, count in step.layer(window))
        if step.send:
            yield step.send, self.request.pipeline - 1

    def _added(self, runs: BlockRuns, without: str | None = None) -> PhaseTime:
        """Calls named `without` take no time. Only our own designs work on during a collective."""
        phase, target = PhaseTime(), self.request.target
        for block, count in runs:
            for name, part in block.parts:
                limit = _LINKS if part.design.transfers else part.estimate.bound
                if name != without:
                    phase.add(count * self._call_us(name, part, block.rows), limit, name)
                phase.dram_bytes += count * part.estimate.dram_bytes * self.request.stage_chips
            if block.design.parts and not (self.runtime and self.runtime.fuses == "layer"):
                cycles = target.reconfigure_cycles + sum(block.design.reconfigurations)
                phase.add(target.microseconds(count * cycles), "reconfiguring")
            if block.design.parts and not self.runtime:
                apart = sum(part.estimate.modeled_cycles for _, part in block.parts) + sum(
                    block.design.reconfigurations
                )
                phase.limits[_LINKS] -= target.microseconds(count * (apart - block.estimate.modeled_cycles))
        return phase

    def _call_us(self, name: str, part: MappedPart, rows: int) -> float:
        runtime, (design, estimate) = self.runtime, part
        own = design.target.microseconds(estimate.modeled_cycles)
        if not runtime:
            return own
        if isinstance(design.workload, Collective):
            return collective_us(part, runtime)
        kernel = own / (runtime.multiplying if estimate.bound == "compute" else runtime.streaming)
        if estimate.macs and name != _ATTENTION:
            macs = estimate.macs * self._padded(rows) / rows
            limits = (estimate.dram_bytes / 1e3, runtime.product_gbps), (macs / 1e6, runtime.product_tmacs)
            kernel = max([kernel, *(work / rate for work, rate in limits if rate)])
        return runtime.dispatch_us + kernel

    def _attending(self, runtime: VendorRuntime) -> float:
        """The vendor's attention to the prompt: a launch for each chunk, and a score for each key that a query sees.
        A score takes no less than its two products do at the chip's peak rate."""
        request, prompt = self.request, self.request.prompt
        sizes = evened(request.model, request.stage_chips)
        seen = (min(window or prompt, prompt) for window in request.model.windows)
        scores = sum(keys * (prompt - (keys - 1) / 2) for keys in seen) * sizes.kv_heads * sizes.group
        launches = request.model.layers * ceil_div(prompt, request.chunk)
        target, formats = request.target, request.formats
        cycles = 2 * request.model.head_width / max(map(target.peak_macs, (formats.activations, formats.kv)))
        score_us = max(runtime.score_ps / 1e6, target.microseconds(cycles))
        return launches * runtime.dispatch_us + scores / request.stage_chips * score_us

    def _waiting_for_heads(self) -> float:
        """What a token loses where the vendor's attention cannot spread a long context over all the cores."""
        lost, request, position_us = 0.0, self.request, self.runtime.position_ns / 1e3 if self.runtime else 0
        for step in self.designs.decode:
            for window, layers in Counter(request.model.windows).items():
                block = step.attention[window]
                taken = sum(self._call_us(name, part, block.rows) for name, part in block.parts if name == _ATTENTION)
                least = min(step.bound, window or step.bound) * position_us
                lost += max(0, least - taken) * layers * step.repeats / request.generate
        return lost

    def _padded(self, rows: int) -> int:
        assert self.runtime
        return ceil_div(rows, self.runtime.tile_rows) * self.runtime.tile_rows

    def _sampling(self, users: int) -> float:
        assert self.runtime
        each_ns = users * self.runtime.logit_ns + self._padded(users) * self.runtime.readback_ns
        return self.request.model.vocabulary * each_ns / 1e3


def collective_us(part: MappedPart, runtime: VendorRuntime) -> float:
    """A vendor's all-reduce is two operations: one that sums, and one that gathers."""
    links, collective = part.design.target.interconnect, part.design.workload
    assert links and isinstance(collective, Collective)
    hops, block_bytes = link_load(collective, by_blocks(collective, links))
    own = runtime.collective_us + (collective.chips - 1) * runtime.step_us + block_bytes * runtime.copy_ns / 1e3
    sending = hops * (links.latency_ns + block_bytes / (links.bytes_per_ns * runtime.link_share)) / 1e3
    return own * (2 if collective.kind == "all-reduce" else 1) + sending
