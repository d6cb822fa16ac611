"""What a language model's designs come to: its figures, and a row for each distinct block."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from msgspec.structs import replace

from meshloom.errors import printable
from meshloom.ir.formats import Array
from meshloom.language_models.steps import MappedBlock, ModelDesigns
from meshloom.language_models.timing import ModelClock, PhaseTime
from meshloom.pipeline.reported import Reported
from meshloom.report.describe import describe
from meshloom.report.document import Entry, Report, Section
from meshloom.report.language_model import LanguageModelRow, language_model
from meshloom.report.row import WorkloadRow
from meshloom.report.words import shares


@dataclass(frozen=True, repr=False)
class ModelResult(Reported):
    """`llm` has the figures, and each is an attribute of the result too. A simulation gives the tokens that were
    `generated`, and the `logits` that each was chosen from."""

    designs: ModelDesigns
    as_vendor: bool
    generated: list[int] | None = None
    logits: list[Array] | None = None
    simulated_cycles: int | None = None

    def __getattr__(self, name: str) -> object:
        if name not in LanguageModelRow.__struct_fields__:
            raise AttributeError(name)
        return getattr(self.llm, name)

    @cached_property
    def llm(self) -> LanguageModelRow:
        request = self.designs.request
        clock = ModelClock(self.designs, request.target.runtime if self.as_vendor else None)
        first, later = clock.prefill(), clock.decode()
        experts = request.working_experts(self.designs.sequences)
        weights = request.weight_bytes(experts=experts) * self.designs.microbatches
        compulsory = weights + request.kv_bytes(context=request.prompt + (request.generate + 1) / 2)
        roofline_us = compulsory / (request.chips * request.target.dram.gbps * 1e3)
        return LanguageModelRow(
            shown="vendor" if self.as_vendor else "design",
            chips=request.chips,
            pipeline=request.pipeline,
            batch=request.batch,
            prompt=request.prompt,
            generate=request.generate,
            formats={name: precision.value for name, precision in request.formats._asdict().items()},
            ttft_ms=first.time_us / 1e3,
            tokens_per_s_per_user=1e6 / later.time_us,
            tokens_per_s=request.batch * 1e6 / later.time_us,
            weight_bytes=request.weight_bytes(),
            kv_bytes=request.kv_bytes(),
            dram_bytes_per_step=round(later.dram_bytes),
            pct_of_roofline=100 * roofline_us / later.time_us,
            prefill_limited_by=_cause(first),
            decode_limited_by=_cause(later),
            joules_per_token=self._joules(later),
            generated=self.generated,
            simulated_cycles=self.simulated_cycles,
            notes=tuple(self._notes()),
        )

    @cached_property
    def rows(self) -> list[WorkloadRow]:
        return [entry.row for entry in self._entries]

    @property
    def report(self) -> Report:
        return Report([Section(entry.row.name, entry.row.target, (entry,)) for entry in self._entries], self.llm)

    def __str__(self) -> str:
        request = self.designs.request
        return "\n".join(map(printable, language_model(request.model.name, request.target.name, self.llm, self.rows)))

    @cached_property
    def _entries(self) -> tuple[Entry, ...]:
        """`details.runs` is how often a block runs for the prompt, or for a token on average."""
        clock, entries = ModelClock(self.designs, None), []
        for phase, runs in (("prefill", clock.prefill_runs()), ("decode", clock.decode_runs())):
            counts = defaultdict[int, float](float)
            for block, count in runs:
                counts[id(block)] += count
            for block in {id(block): block for block, _ in runs}.values():
                row = _row(block)
                details = row.details | {"phase": phase, "runs": counts[id(block)]}
                entries.append(Entry(replace(row, name=f"{phase} {row.name}", details=details), block.design))
        return tuple(entries)

    def _joules(self, step: PhaseTime) -> float | None:
        """The blocks' own energy, and every chip's static power for the whole step."""
        from meshloom.cost.energy import energy

        request, rows = self.designs.request, [row for row in self.rows if row.details["phase"] == "decode"]
        idle = energy(request.target, {}, request.target.cycles_in(step.time_us))
        if not idle or not all(row.energy for row in rows):
            return None
        active = sum((row.energy_uj - row.energy.static) * row.details["runs"] for row in rows)  # type: ignore[operator, union-attr, misc]
        return (active * self.designs.microbatches + idle.static * request.chips) / request.batch / 1e6

    def _notes(self) -> Iterator[str]:
        request, experts = self.designs.request, self.designs.decode[0].experts
        yield from request.model.notes
        if experts:
            used = f"{experts[0].working} of {request.model.experts}"
            yield f"Tokens are taken to spread evenly over the experts, so a step of decoding uses {used}."
        if request.context - 1 > request.model.positions:  # The last token is never read.
            yield f"The context is longer than the model's {request.model.positions:,} positions."


def _row(block: MappedBlock) -> WorkloadRow:
    return describe(block.design, block.estimate, block.certificate)


def _cause(phase: PhaseTime) -> str:
    split = shares(phase.limits)
    name = max(phase.shares, key=phase.shares.__getitem__)
    return f"Of the time: {split}. The longest call is '{name}', with {phase.shares[name] / phase.time_us:.0%}."
