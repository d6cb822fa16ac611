"""`--what-if`: the workload is mapped again with each of the chip's resources doubled."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from msgspec.structs import replace

from meshloom import progress
from meshloom.errors import BadInput, Refused
from meshloom.network import NetworkResult
from meshloom.pipeline import Result, pool
from meshloom.report.what_if import WhatIf, concluding_sentence
from meshloom.target.families import AnyTarget
from meshloom.target.resources import resources

AnyResult = Result | NetworkResult


def with_what_if(
    result: AnyResult, target: AnyTarget, compile_on: Callable[[Mapping[str, Any]], AnyResult]
) -> AnyResult:
    """A change that the target does not allow, or with which it refuses the workload, is left out. A network's layers
    are compared only where it has the same ones."""
    changes, (names, times) = resources(target), _times(result)

    def attempt(number: int) -> tuple[int, list[float | None] | None]:
        try:
            new_names, new_times = _times(compile_on(changes[number]))
        except (BadInput, Refused):
            return number, None
        speedups: list[float | None] = [old / new if new else 1.0 for old, new in zip(times, new_times, strict=False)]
        return number, speedups if new_names == names else [speedups[0], *[None] * len(names)]

    with progress.step(f"trying {len(changes)} changes to {target.name}"):
        found = sorted((number, each) for number, each in pool.finishing(attempt, range(len(changes))) if each)
    ranked = []
    for place in range(len(times)):
        tried = (WhatIf(changes[number], round(gain, 4)) for number, each in found if (gain := each[place]))
        ranked.append(tuple(sorted(tried, key=lambda each: -each.speedup)))
    whole, *of_rows = ranked
    if isinstance(result, Result):
        limited_by = f"{result.row.limited_by.removesuffix('.')}. {concluding_sentence(whole)}"
        return dataclasses.replace(result, row=replace(result.row, what_if=whole, limited_by=limited_by))
    layers = [
        layer._replace(result=layer.result and Result(layer.result.design, replace(layer.result.row, what_if=own)))
        for layer, own in zip(result.layers, of_rows, strict=True)
    ]
    return dataclasses.replace(result, layers=layers, what_if=whole)


def _times(result: AnyResult) -> tuple[list[str], list[float]]:
    """The rows' names; and the whole time, then each row's."""
    section = result.section
    rows = section.rows
    return [row.name for row in rows], [section.whole.time_us, *(row.time_us for row in rows)]
