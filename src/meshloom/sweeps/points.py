"""Mapping one point of a sweep, and making its row."""

from typing import Any

from msgspec.structs import asdict

from meshloom import jobs
from meshloom.errors import MeshloomError, follows_interrupt
from meshloom.report.document import Section
from meshloom.report.overview import notes, overview
from meshloom.report.row import WorkloadRow
from meshloom.report.sweep import Point, by_part
from meshloom.sweeps.models import ModelJob, model_figures
from meshloom.sweeps.plan import SweepPlan
from meshloom.sweeps.resources import resources
from meshloom.target.families import AnyTarget


def evaluate(plan: SweepPlan, index: int) -> Point:
    """An error is a row, so that one point never costs the others."""
    combination = plan.combination(index)
    workload, name = plan.names(combination)
    fields: dict[str, Any]
    try:
        job, target, options = plan.request(combination)
        if isinstance(job, ModelJob):
            fields = {"status": "ok"} | model_figures(job, target, options)
        else:
            section = jobs.compile(job, target, **options).section
            fields = {"status": "ok"} | _figures(section, target, options.get("chips", 1))
    except MeshloomError as error:
        fields = {"status": error.kind, "reason": error.message}
    except Exception as error:
        if follows_interrupt(error):
            raise KeyboardInterrupt from None
        fields = {"status": "check_failed", "reason": f"a fault in meshloom, which `map` will trace: {error!r}"}
    return Point(point=index, settings=plan.settings(combination), workload=workload, target=name, **fields)


def _figures(section: Section, target: AnyTarget, chips: int) -> dict[str, Any]:
    whole, rows = overview(section), section.rows
    priced = section.whole
    return {
        "time_us": whole.time_us,
        "modeled_cycles": whole.cycles,
        "pct_of_peak": whole.pct_of_peak,
        "bound": whole.bound,
        "macs": whole.macs,
        "dram_bytes": whole.dram_bytes,
        **resources(rows, target, chips),
        **{name: getattr(priced, name) for name in ("energy_uj", "power_w", "area_mm2")},
        **by_part(asdict(priced.energy) if priced.energy else None, "uj"),
        **by_part(priced.area, "mm2"),
        "instances": None if section.total else rows[0].par,
        "schedule": None if section.total else _schedule(rows[0]),
        "proved": all(entry.row.certificate for entry in section.entries if entry.design),
        "limited_by": whole.limited_by,
        "notes": " ".join(notes(section)) or None,
    }


def _schedule(row: WorkloadRow) -> str:
    if gemm := row.gemm:
        return f"{gemm.dataflow}, tile {gemm.tile_m}x{gemm.tile_n}, K chunk {gemm.k_tile}"
    return f"II {row.pipeline_ii}"
