"""The loads of a window that slides: each is what the next one loaded a trip earlier."""

from collections.abc import Mapping

from meshloom.mapping.lowering.dependence import NestAccess
from meshloom.mapping.lowering.linear import on_indexes
from meshloom.mapping.lowering.nest import NestValue, around, loops


def sliding_runs(loads: list[NestAccess], lanes: Mapping[int, int]) -> list[list[NestAccess]]:
    """Each load of an array that is only read, in one run. A run's last load is the one that leads."""
    runs: list[list[NestAccess]] = []
    for load in sorted(loads, key=lambda each: [form.const for form in each.index]):
        if (run := next((run for run in runs if _follows(load, run, lanes)), None)) is None:
            runs.append(run := [])
        run.append(load)
    return runs


def shared_nets(found: list[NestAccess], lanes: Mapping[int, int]) -> dict[NestValue, object]:
    """What comes on one net: the loads of a window that slides, and beside those, the taps that its loop holds."""
    written = {each.array for each in found if each.writes}
    loads, nets = {each: each.item for each in found if isinstance(each.item, NestValue)}, dict[NestValue, object]()
    for array in {each.array for each in loads} - written:
        for run in sliding_runs([each for each in loads if each.array == array], lanes):
            nets |= {loads[each]: run[0] for each in run if len(run) > 1}
    outside = {outer for value in nets for outer in around(value.scope)[:-1]}
    return {value: each.array for each, value in loads.items() if value.scope in outside} | nets


def _follows(load: NestAccess, run: list[NestAccess], lanes: Mapping[int, int]) -> bool:
    loop, fills = load.item.scope, {repr(getattr(each.item, "fill", None)) for each in (*run, load)} - {"None"}
    if loop is None or loop is not run[-1].item.scope or loop.number in lanes or len(fills) > 1 or loops(loop.body):
        return False
    later = tuple(form.shifted(form.coefficient(loop.index) * loop.step) for form in run[-1].index)
    return all(map(on_indexes, later)) and later == load.index
