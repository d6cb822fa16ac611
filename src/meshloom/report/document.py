"""All that one command reports: rows with their designs and runs, and the totals of networks."""

from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, NamedTuple

import msgspec

from meshloom.design.design import Design
from meshloom.ir.formats import Array
from meshloom.report import SCHEMA
from meshloom.report.row import WorkloadRow
from meshloom.sim.timeline import StageTime


class Entry(NamedTuple):
    """`timeline` and `outputs` come from a simulation."""

    row: WorkloadRow
    design: Design | None
    timeline: tuple[StageTime, ...] = ()
    outputs: dict[str, Array] = {}


class Section(NamedTuple):
    """One workload on one target: an entry, or a network's entries with its `total`, `outputs` and `design`."""

    name: str
    target: str
    entries: tuple[Entry, ...]
    total: Any = None
    outputs: dict[str, Array] = {}
    design: Design | None = None

    @property
    def rows(self) -> list[WorkloadRow]:
        return [entry.row for entry in self.entries]

    @property
    def whole(self) -> Any:
        """A network's total, or else the one row. Both have a time, an energy, an area and a simulation."""
        return self.total or self.entries[0].row

    def named(self, name: str) -> "Section":
        if self.total:
            return self._replace(name=name)
        entries = tuple(entry._replace(row=msgspec.structs.replace(entry.row, name=name)) for entry in self.entries)
        return self._replace(name=name, entries=entries)


@dataclass
class Report:
    """`llm` has a language model's figures. Its sections are then the model's blocks."""

    sections: list[Section] = field(default_factory=list)
    llm: Any = None

    @property
    def entries(self) -> list[Entry]:
        return [entry for section in self.sections for entry in section.entries]

    def to_json(self) -> bytes:
        """With several networks or targets, `total` is null and `totals` has one for each. A total's `layers`
        are the rows from number `first_row` on."""
        starts = accumulate((len(section.entries) for section in self.sections), initial=0)
        totals = [
            {"name": section.name, "target": section.target, "first_row": start, "layers": len(section.entries)}
            | msgspec.to_builtins(section.total)
            for section, start in zip(self.sections, starts, strict=False)
            if section.total
        ]
        document = {"schema": SCHEMA, "rows": [entry.row for entry in self.entries], "total": None}
        if totals:
            document |= {"total": totals[0]} if len(self.sections) == 1 else {"totals": totals}
        return msgspec.json.encode(document | ({"llm": self.llm} if self.llm else {})) + b"\n"
