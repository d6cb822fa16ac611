"""A compiled network: a row for each layer, and their total."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from meshloom.cost.energy import EnergyParts, energy
from meshloom.cost.graph_bound import compulsory_bytes, lower_bound, useful_macs
from meshloom.design.certificate import Certificate
from meshloom.design.design import Design
from meshloom.design.overlap import elapsed
from meshloom.errors import Refused
from meshloom.ir.formats import Array
from meshloom.ir.function import Function
from meshloom.ir.graph import Call, Operation
from meshloom.ir.network import Network, Skipped
from meshloom.ir.workload import Options
from meshloom.network.chips import of_all_chips
from meshloom.pipeline.reported import Reported
from meshloom.pipeline.result import Result
from meshloom.report.describe import energy_fields
from meshloom.report.document import Entry, Section
from meshloom.report.row import WorkloadRow
from meshloom.report.what_if import WhatIf
from meshloom.target.families import AnyTarget


class SimulatedTotal(msgspec.Struct, frozen=True):
    """`max_error` is that of a graph's outputs, and for a list the worst layer's. `reason` is as a row's."""

    cycles: int
    matches_reference: bool
    max_error: float
    dram_bytes: int
    reason: str | None = None


class Total(msgspec.Struct, frozen=True):
    """`cycles` are the layers' and the `reconfigure_cycles` between them. docs/networks.md describes each field."""

    cycles: int
    time_us: float
    macs: int
    dram_bytes: int
    reconfigure_cycles: int
    lower_bound_cycles: int
    compulsory_bytes: int
    useful_macs: int
    cycles_by_operator: dict[str, int]
    declined: tuple[str, ...]
    certificate: Certificate | None
    skipped: tuple[Skipped, ...]
    notes: tuple[str, ...]
    energy_uj: float | None = None
    energy: EnergyParts | None = None
    power_w: float | None = None
    area_mm2: float | None = None
    area: dict[str, float] | None = None
    what_if: tuple[WhatIf, ...] | None = None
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
    design: Design | None

    @property
    def rows(self) -> list[WorkloadRow]:
        return [entry.row for entry in self.entries]

    @property
    def section(self) -> Section:
        return Section(self.name, self.target, self.entries, self.total, self.outputs, self.design)


class Layer(NamedTuple):
    """One call of the network's design, and the fused `group` that it runs. `equal_to` is the number of the first
    layer with an equal group."""

    call: Call
    group: Call
    result: Result
    equal_to: int


@dataclass(frozen=True, repr=False)
class NetworkResult(Reported):
    """`design` is the whole network's, with a part for each distinct layer, and `certificate` is its proof. Both are
    None if it has no layer. `args` are those that it was compiled with."""

    network: Network
    target: AnyTarget
    layers: Sequence[Layer]
    design: Design | None
    certificate: Certificate | None
    declined: tuple[str, ...]
    seed: int
    args: dict[str, Any]
    what_if: tuple[WhatIf, ...] | None = None

    @cached_property
    def results(self) -> list[Result]:
        return [Result(each.result.design, _named(each)) for each in self.layers]

    @cached_property
    def rows(self) -> list[WorkloadRow]:
        rows = [result.row for result in self.results]
        if self.design and self.design.options.chips > 1:
            return [of_all_chips(row, layer.call, self.design) for row, layer in zip(rows, self.layers, strict=True)]
        return rows

    def elapsed(self, cycles: Sequence[int], pauses: Sequence[int] = ()) -> int:
        """Of the whole network, if its layers take so many `cycles`."""
        return elapsed(self.design, cycles, pauses) if self.design else sum(cycles)

    @cached_property
    def total(self) -> Total:
        """On Tensix a layer's own cycles hold its launch."""
        reconfiguring = sum(self.design.reconfigurations) if self.design else 0
        cycles = self.elapsed([row.modeled_cycles for row in self.rows])
        notes, chips = self.network.notes, self.design.options.chips if self.design else 1
        if chips > 1:
            notes += (
                f"Multiply-adds and traffic are those of all {chips} chips; a layer's units and energy are one's.",
            )
        if hidden := reconfiguring + sum(row.modeled_cycles for row in self.rows) - cycles:
            notes += (f"The chips work on during {hidden:,} cycles of the collectives, which the total counts once.",)
        assumed = Counter(each for row in self.rows for each in row.assumed)
        notes += tuple(f"Assumed in {count} of the layers: {each}." for each, count in assumed.items())
        graph, by_operator = self.network.graph, Counter[str]()
        on_chip = {each.name for each in self.design.tensors if each.tier == "sram"} if self.design else set()
        for layer, row in zip(self.layers, self.rows, strict=True):
            by_operator[_main_operator(layer.group)] += row.modeled_cycles
        return Total(
            cycles=cycles,
            time_us=self.target.microseconds(cycles),
            macs=sum(row.macs for row in self.rows),
            dram_bytes=sum(row.dram_bytes for row in self.rows),
            reconfigure_cycles=reconfiguring,
            lower_bound_cycles=lower_bound(graph, self.target, on_chip) // chips,
            compulsory_bytes=compulsory_bytes(graph, on_chip),
            useful_macs=useful_macs(graph),
            cycles_by_operator=dict(by_operator.most_common()),
            declined=self.declined,
            certificate=self.certificate if self.certificate and self.certificate.rechecked else None,
            skipped=self.network.skipped,
            what_if=self.what_if,
            notes=notes,
            **energy_fields(self.target, self._energy(cycles), cycles),
        )

    @property
    def section(self) -> Section:
        entries = (Entry(each.row, each.design) for each in self.results)
        return Section(self.network.name, self.target.name, tuple(entries), self.total, design=self.design)

    def simulate(self, /, **inputs: Any) -> NetworkSimulation:
        """Runs each layer's design on what the designs before it made. Inputs that are left out are seeded."""
        from meshloom.network.simulation import simulate

        return simulate(self, self.args | inputs).made_from(self.sources)

    def emit(self, folder: str | Path, force: bool = False) -> list[Path]:
        """Writes the whole network as one program for a Tenstorrent chip, and gives the files."""
        files = self.code()
        assert self.design
        return self._write_code(files, self.design, folder, force)

    def code(self) -> dict[str, str | bytes]:
        """The contents of each file that `emit` writes, by its path."""
        from meshloom.network.emitting import network_code

        if self.design is None:
            raise Refused(f"{self.network.name} has no work to emit", ["Emit(network)"])
        return network_code(self.network, self.design, self.args, self.seed)

    def _energy(self, cycles: int) -> EnergyParts | None:
        """A row is one chip's, and every chip of a stage does as much. All leak for the whole time."""
        options, activity = self.design.options if self.design else Options(), Counter[str]()
        for row in self.rows:
            activity.update({name: count * options.stage_chips for name, count in (row.activity or {}).items()})
        return energy(self.target, activity, cycles, options.chips)


def _main_operator(call: Call) -> str:
    """That of its product, or else of its reduction, or else its first."""
    operations = [node for node in getattr(call.callee, "nodes", ()) if isinstance(node, Operation)]
    main = min(operations, key=lambda each: (not each.macs, not each.combiner), default=None)
    return (main.operator if main else "") or next(iter(call.operators), "other")


def _named(layer: Layer) -> WorkloadRow:
    """The row of a design that equal layers share, as this layer's. Only a product's multiply-adds count, so only
    they have a share of the peak."""
    call, group, result, equal_to = layer
    details: dict[str, int | str] = {"operators": ", ".join(call.operators), "equal_to": equal_to}
    row, macs = result.row, group.macs
    if on_chip := sorted(name for name, tier in result.design.options.tier.items() if tier == "sram"):
        details["on_chip"] = ", ".join(on_chip)
    row = replace(row, name=call.name, kind="gemm" if row.gemm else "kernel", macs=macs, details=row.details | details)
    if macs and isinstance(call.callee, Function):
        precision = result.design.tensors[0].precision
        share = macs / row.modeled_cycles / result.design.target.peak_macs(precision)
        return replace(row, pct_of_peak=100 * share, precision=precision.value)
    return row if macs else replace(row, pct_of_peak=None, pct_of_peak_fp32=None)
