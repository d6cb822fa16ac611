"""A compiled network: a row for each layer, and their total."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec
from msgspec.structs import replace

from meshloom.ir.formats import Array
from meshloom.ir.gemm import Gemm
from meshloom.ir.network import Layer, Network, Skipped
from meshloom.network.mapper import Mapped
from meshloom.pipeline.result import Reported, Result
from meshloom.report.document import Entry, Section
from meshloom.report.row import WorkloadRow
from meshloom.target.families import AnyTarget
from meshloom.target.rdu import Rdu
from meshloom.target.tensix import Tensix


class SimulatedTotal(msgspec.Struct, frozen=True):
    """`max_error` is that of a graph's outputs, and for a list the worst layer's."""

    cycles: int
    matches_reference: bool
    max_error: float
    dram_bytes: int


class Total(msgspec.Struct, frozen=True):
    """`cycles` are the layers' and the `reconfigure_cycles` between them."""

    cycles: int
    time_us: float
    macs: int
    dram_bytes: int
    reconfigure_cycles: int
    skipped: tuple[Skipped, ...]
    notes: tuple[str, ...]
    simulation: SimulatedTotal | None = None


@dataclass(frozen=True, repr=False)
class NetworkSimulation(Reported):
    """`inputs` are the values that it ran on, the seeded ones included. `outputs` are the network's own."""

    name: str
    target: str
    entries: tuple[Entry, ...]
    total: Total
    inputs: dict[str, Array]
    outputs: dict[str, Array]
    cycles: int
    matches_reference: bool
    max_error: float

    @property
    def rows(self) -> list[WorkloadRow]:
        return [entry.row for entry in self.entries]

    @property
    def section(self) -> Section:
        return Section(self.name, self.target, self.entries, self.total, self.outputs)


@dataclass(frozen=True, repr=False)
class NetworkResult(Reported):
    """`mapped` has the layers as they run: one whose epilogue did not fit is two. `args` are those that it was
    compiled with."""

    network: Network
    target: AnyTarget
    mapped: Sequence[Mapped]
    seed: int
    args: dict[str, Any]

    @cached_property
    def results(self) -> list[Result | None]:
        """None stands for a layer that is only costed."""
        return [result and Result(result.design, _named(result.row, layer, result)) for layer, result in self.mapped]

    @cached_property
    def rows(self) -> list[WorkloadRow]:
        steps = zip(self.mapped, self.results, strict=True)
        return [result.row if result else self._costed(step.layer) for step, result in steps]

    @cached_property
    def total(self) -> Total:
        """On Tensix a layer's own cycles hold its launch."""
        between = self.target.timing.reconfigure_cycles if isinstance(self.target, Rdu) else 0
        reconfiguring = between * max(0, len(self.rows) - 1)
        cycles = reconfiguring + sum(row.modeled_cycles for row in self.rows)
        notes = self.network.notes
        if costed := self.results.count(None):
            notes += (f"Layers that are not products are costed, and not emitted: {costed} of {len(self.rows)}.",)
        assumed = Counter(each for row in self.rows for each in row.assumed)
        notes += tuple(f"Assumed in {count} of the layers: {each}." for each, count in assumed.items())
        return Total(
            cycles=cycles,
            time_us=cycles / self.target.sustained_ghz / 1e3,
            macs=sum(row.macs for row in self.rows),
            dram_bytes=sum(row.dram_bytes for row in self.rows),
            reconfigure_cycles=reconfiguring,
            skipped=self.network.skipped,
            notes=notes,
        )

    @property
    def section(self) -> Section:
        entries = (Entry(row, each.design if each else None) for row, each in zip(self.rows, self.results, strict=True))
        return Section(self.network.name, self.target.name, tuple(entries), self.total)

    def simulate(self, /, **inputs: Any) -> NetworkSimulation:
        """Runs each layer's design on what the designs before it made. Inputs that are left out are seeded."""
        from meshloom.network.simulation import simulate

        return simulate(self, self.args | inputs).made_from(self.sources)

    def _costed(self, layer: Layer) -> WorkloadRow:
        from meshloom.network.costing import costed_row

        assert isinstance(self.target, Tensix) and not isinstance(layer.workload, Gemm)
        return _named(costed_row(layer.workload, self.target), layer)


def _named(row: WorkloadRow, layer: Layer, result: Result | None = None) -> WorkloadRow:
    """The row of a design that equal layers share, as this layer's. Only a product's multiply-adds count, so only
    they have a share of the peak."""
    details = {"operators": ", ".join(layer.operators)}
    if result and (on_chip := sorted(name for name, tier in result.design.options.tier.items() if tier == "sram")):
        details["on_chip"] = ", ".join(on_chip)
    row = replace(row, name=layer.name, macs=layer.macs, details=row.details | details)
    if result and layer.product and isinstance(gemm := layer.product.workload, Gemm):
        peak = result.design.target.peak_macs(gemm.precision("A"))
        return replace(
            row, pct_of_peak=100 * gemm.macs / row.modeled_cycles / peak, precision=gemm.precision("A").value
        )
    return row if layer.macs else replace(row, pct_of_peak=None, pct_of_peak_fp32=None)
