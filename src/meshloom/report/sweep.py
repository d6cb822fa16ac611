"""A sweep's rows, their Pareto front, and their forms in a terminal and in JSON."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from operator import le
from typing import Any, Literal, NamedTuple

import msgspec

from meshloom.errors import printable
from meshloom.report import SCHEMA
from meshloom.report.terminal import labelled, table
from meshloom.report.words import area, duration, joules, size

SHOWN_REASONS = 5


class OptionalCost(NamedTuple):
    """A cost that only some targets give: the field of a point that holds it, its name, and how it is printed."""

    field: str
    name: str
    text: Callable[[float], str]


_PRICES = (OptionalCost("energy_uj", "energy", joules), OptionalCost("area_mm2", "area", area))


Setting = bool | int | float | str
Costs = tuple[float, ...]
"""Units, SRAM and bandwidth; then energy and area, where every point has them."""


class Point(msgspec.Struct, frozen=True, kw_only=True):
    """One combination of a sweep. Every figure is modelled; a point that did not map has none, and a `reason`.

    For a network, the units and the SRAM in use are the most that any layer takes, and `notes` say what its
    figures leave out. The last four fields are a language model's, whose time is that of a step of decoding.
    """

    point: int
    settings: dict[str, Setting]
    workload: str
    target: str
    status: Literal["ok", "refused", "bad_input", "check_failed"]
    time_us: float | None = None
    modeled_cycles: int | None = None
    pct_of_peak: float | None = None
    bound: str | None = None
    macs: int | None = None
    dram_bytes: int | None = None
    pcu_used: int | None = None
    pcu_total: int | None = None
    sram_used_bytes: int | None = None
    sram_total_bytes: int | None = None
    dram_gbps: float | None = None
    instances: int | None = None
    schedule: str | None = None
    proved: bool | None = None
    limited_by: str | None = None
    notes: str | None = None
    reason: str | None = None
    energy_uj: float | None = None
    power_w: float | None = None
    area_mm2: float | None = None
    compute_uj: float | None = None
    sram_uj: float | None = None
    links_uj: float | None = None
    dram_uj: float | None = None
    static_uj: float | None = None
    compute_mm2: float | None = None
    sram_mm2: float | None = None
    links_mm2: float | None = None
    dram_mm2: float | None = None
    registers_mm2: float | None = None
    control_mm2: float | None = None
    ttft_ms: float | None = None
    tokens_per_s_per_user: float | None = None
    tokens_per_s: float | None = None
    joules_per_token: float | None = None

    @property
    def label(self) -> str:
        return ", ".join(f"{key}={value}" for key, value in self.settings.items())


def by_part(parts: Mapping[str, float] | None, unit: str) -> dict[str, float]:
    """The parts of an energy or an area, as a point's fields."""
    return {f"{part}_{unit}": amount for part, amount in (parts or {}).items()}


@dataclass(frozen=True, repr=False)
class Sweep:
    """`points` are in the order of the combinations. `id` stands for all that decides them, and `resumed` counts
    those that an earlier run had stored."""

    id: str
    name: str
    keys: tuple[str, ...]
    points: tuple[Point, ...]
    resumed: int = 0

    @cached_property
    def mapped(self) -> list[Point]:
        """The points that have a design, the fastest first."""
        return sorted((point for point in self.points if point.status == "ok"), key=lambda point: point.time_us or 0)

    @cached_property
    def chips_differ(self) -> tuple[bool, bool]:
        """Whether the chips differ in their units, and in their SRAM."""
        units, sram = ({getattr(p, field) for p in self.mapped} for field in ("pcu_total", "sram_total_bytes"))
        return len(units) > 1, len(sram) > 1

    @cached_property
    def prices(self) -> list[OptionalCost]:
        """Those that every mapped point has."""
        return [each for each in _PRICES if self.mapped and all(getattr(point, each.field) for point in self.mapped)]

    @property
    def against(self) -> str:
        *names, last = "units", "SRAM", "bandwidth", *(price.name for price in self.prices)
        return f"{', '.join(names)} and {last}"

    @property
    def cost_names(self) -> tuple[str, ...]:
        units, sram = ("on the chip" if each else "in use" for each in self.chips_differ)
        return f"units {units}", f"SRAM {sram}", "DRAM GB/s", *(price.name for price in self.prices)

    def costs(self, point: Point) -> Costs:
        """Where the chips differ in a resource, a point costs what its chip has. Otherwise it costs what it uses."""
        units = point.pcu_total if self.chips_differ[0] else point.pcu_used
        sram = point.sram_total_bytes if self.chips_differ[1] else point.sram_used_bytes
        return units or 0, sram or 0, point.dram_gbps or 0, *(getattr(point, price.field) for price in self.prices)

    @cached_property
    def front(self) -> list[Point]:
        """The points that no other beats without costing more, the fastest first. Of equal points, the first counts.
        A language model's point is also kept for making more tokens a second."""
        kept: dict[Costs, Point] = {}
        for point in sorted(self.mapped, key=lambda point: (point.time_us, self.costs(point))):
            costs = (*self.costs(point), -(point.tokens_per_s or 0))
            if costs not in kept and not any(all(map(le, other, costs)) for other in kept):
                kept[costs] = point
        return list(kept.values())

    @cached_property
    def front_numbers(self) -> list[int]:
        return [point.point for point in self.front]

    @property
    def tally(self) -> str:
        counts = Counter[str](point.status for point in self.points)
        words = {"ok": "mapped", "refused": "refused", "bad_input": "not valid", "check_failed": "failed a check"}
        return ", ".join(f"{counts[status]:,} {word}" for status, word in words.items() if counts[status])

    @property
    def reasons(self) -> list[tuple[str, int]]:
        """Why points did not map, the commonest reason first."""
        return Counter(point.reason for point in self.points if point.reason).most_common()

    def front_table(self) -> tuple[list[str], list[list[str]]]:
        def line(point: Point) -> list[str]:
            units, sram, gbps, *_ = self.costs(point)
            figures = [duration(point.time_us or 0), f"{units:,}", size(sram), f"{gbps:,g}"]
            figures += [price.text(getattr(point, price.field)) for price in self.prices]
            figures += (
                [duration(1e3 * (point.ttft_ms or 0)), f"{point.tokens_per_s:,.0f}"] if tokens else [point.bound or ""]
            )
            return [*map(str, point.settings.values()), *figures]

        tokens = any(point.tokens_per_s for point in self.front)
        last = ("first token", "tokens a second") if tokens else ("bound",)
        return [*self.keys, "time", *self.cost_names, *last], [line(point) for point in self.front]

    def to_dataframe(self) -> Any:
        """A row for each point, with a column for each key and `on_front` for the Pareto front."""
        from meshloom.report.table import dataframe

        frame = dataframe(self.points)
        frame = frame.drop(columns=[key for key in self.keys if key in frame.columns])
        frame = frame.rename(columns={f"settings.{key}": key for key in self.keys})
        return frame.assign(on_front=frame["point"].isin(self.front_numbers))

    def to_json(self) -> bytes:
        document: dict[str, Any] = {"schema": SCHEMA, "sweep": self.id, "rows": self.points, "total": None}
        document |= {"pareto": self.front_numbers, "resumed": self.resumed}
        return msgspec.json.encode(document) + b"\n"

    def __str__(self) -> str:
        return "\n".join(map(printable, self._lines()))

    def __repr__(self) -> str:
        return f"<Sweep: {printable(next(self._lines()))}>"

    def _repr_html_(self) -> str:
        from meshloom.report.html import fragment

        return fragment(self)

    def _facts(self) -> Iterator[tuple[str, str]]:
        for best in self.front[:1]:
            yield "fastest", f"{duration(best.time_us or 0)} ({best.modeled_cycles:,} cycles, modelled) at {best.label}"
            yield "limited by", str(best.limited_by)
            if best.notes:
                yield "note", best.notes
        for reason, count in self.reasons[:SHOWN_REASONS]:
            yield "no design", f"{count:,} x {reason}"
        if others := sum(count for _, count in self.reasons[SHOWN_REASONS:]):
            yield "no design", f"{others:,} more, each with its reason in its row"

    def _lines(self) -> Iterator[str]:
        resumed = f"; {self.resumed:,} from an earlier run" if self.resumed else ""
        yield f"{self.name}: {len(self.points):,} points ({self.tally}{resumed})"
        yield from labelled(self._facts())
        if self.front:
            yield from ("", f"Pareto front of modelled time against {self.against}:")
            yield from table(*self.front_table(), left=len(self.keys))
