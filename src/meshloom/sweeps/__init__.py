"""Sweeps: one workload, mapped for every combination of some options and target fields."""

import time
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from meshloom import progress
from meshloom.errors import CheckFailed
from meshloom.pipeline import pool
from meshloom.report.sweep import Point, Sweep
from meshloom.sweeps.plan import SweepPlan, TargetName, make_plan
from meshloom.sweeps.points import evaluate
from meshloom.sweeps.store import opened

PROGRESS_SECONDS = 2.0


def sweep(
    workload: Any,
    vary: Mapping[str, Iterable[Any]],
    target: TargetName | Sequence[TargetName] | None = None,
    *,
    set: Mapping[str, Any] | None = None,
    output: str | Path | None = None,
    force: bool = False,
    scheduler: str | None = None,
    **options: Any,
) -> Sweep:
    """Maps `workload` for every combination of the values in `vary`, whose keys are options or fields of the target.

    `workload`, `set` and `options` are as for `compile` and `load`, and hold for every point. `output` is a .csv or
    .jsonl file, or a folder: it gets each row as it finishes, and rows that it already has are not mapped again.
    `force` replaces an output that is not this sweep's. `scheduler` is the address of a Dask cluster to run on.
    """
    plan = make_plan(workload, vary, target, set or {}, options)
    with nullcontext() if output is None else opened(Path(output), plan, force) as store:
        done = dict(store.points) if store else {}
        resumed, reported = len(done), time.monotonic()
        if resumed:
            progress.log.info("%s has %d of %d points", output, resumed, plan.size)
        with closing(_finishing(plan, [index for index in range(plan.size) if index not in done], scheduler)) as points:
            for point in points:
                done[point.point] = point
                if store:
                    store.add(point)
                if time.monotonic() - reported > PROGRESS_SECONDS:
                    progress.log.info("%d of %d points ...", len(done), plan.size)
                    reported = time.monotonic()
        result = Sweep(plan.id, plan.name, plan.keys, tuple(done[index] for index in range(plan.size)), resumed)
        if store:
            store.finish(result)
    return result


def _finishing(plan: SweepPlan, indexes: list[int], scheduler: str | None) -> Generator[Point, None, None]:
    try:
        if scheduler is not None and indexes:
            from meshloom.sweeps import cluster

            yield from cluster.finishing(plan, indexes, scheduler)
        else:
            yield from pool.finishing(partial(evaluate, plan), indexes)
    except CheckFailed as error:
        raise CheckFailed(f"{error.message}; a stored sweep can be resumed") from None
