"""A network whose layers several chips share."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from meshloom.design.design import Design
from meshloom.ir.formats import Array
from meshloom.ir.graph import Call
from meshloom.ir.network import Network, output_values
from meshloom.pipeline import Simulation
from meshloom.report.row import SimulationRow, WorkloadRow


def of_all_chips(row: WorkloadRow, call: Call, design: Design) -> WorkloadRow:
    """Work and traffic become the system's. The rest stays one chip's."""
    options, shards = design.options, design.shards
    chips = options.stage_chips
    is_split = any(name in shards for name in (*call.sources, *call.destinations))
    share = row.pct_of_peak and row.pct_of_peak / (options.pipeline if is_split else options.chips)
    return replace(
        row, macs=row.macs * (chips if is_split else 1), dram_bytes=row.dram_bytes * chips, pct_of_peak=share
    )


def run_on_chips(
    network: Network, design: Design, rows: Sequence[WorkloadRow], inputs: Mapping[str, Array]
) -> tuple[list[Simulation], dict[str, Array]]:
    """A layer's shards have no reference of their own, so only the network's outputs are judged."""
    from meshloom.sim.counters import counted
    from meshloom.sim.run import run

    given = {name: prepare(inputs) for name, prepare in network.prepared.items()}
    done, runs, chips = run(design, given), [], design.options.stage_chips
    for row, (_, part), each in zip(rows, design.calls, done.calls, strict=True):
        activity = {name: round(count / chips) for name, count in counted(each).items()}
        row = replace(row, simulation=SimulationRow(each.cycles, None, None, None, (), each.dram_bytes, None, activity))
        runs.append(Simulation(part, row, {}, None, each.cycles, None, None, each.stages))
    return runs, output_values(network.outputs, given | done.outputs)
