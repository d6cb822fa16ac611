"""What a point of a sweep costs in hardware."""

from collections.abc import Sequence
from typing import Any

from meshloom.report.row import WorkloadRow
from meshloom.target.families import AnyTarget


def resources(rows: Sequence[WorkloadRow], target: AnyTarget, chips: int) -> dict[str, Any]:
    """Of all the chips together. What is in use is the most that any row takes.

    A memory unit that holds any buffer counts whole. A CGRA's heap is its DRAM, so it uses no SRAM.
    """
    one_chip = {
        "pcu_used": max((row.pcu_used or 0 for row in rows), default=0),
        "pcu_total": target.graph.count(target.compute_kind),
        "sram_used_bytes": target.memory_unit_bytes * max((row.pmu_used or 0 for row in rows), default=0),
        "sram_total_bytes": target.memory_unit_bytes * target.graph.count(target.memory_kind),
        "dram_gbps": target.dram.gbps,
    }
    return {name: chips * amount for name, amount in one_chip.items()}
