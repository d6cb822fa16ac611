"""A sweep's points on a Dask cluster."""

import logging
from collections.abc import Iterator
from concurrent.futures import CancelledError
from importlib.metadata import version

from meshloom import __version__, progress
from meshloom.errors import BadInput, CheckFailed
from meshloom.report.sweep import Point
from meshloom.sweeps.plan import Plan
from meshloom.sweeps.points import evaluate

CONNECT_SECONDS = 10


def finishing(plan: Plan, indexes: list[int], address: str) -> Iterator[Point]:
    """The plan is sent once, as a task's result, so the scheduler can give it again to a worker that joins later."""
    try:
        from distributed import Client, KilledWorker, as_completed
        from distributed.comm import resolve_address
        from distributed.protocol import pickle
        from distributed.utils import silence_logging_cmgr
    except ImportError:
        raise BadInput("--scheduler needs Dask: install meshloom's 'cluster' extra", field="scheduler") from None
    try:
        with progress.step(f"connecting to {address}"):
            client = Client(resolve_address(address), timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise BadInput(f"cannot reach a Dask scheduler at '{address}': {error}", field="scheduler") from None
    # Dask logs a traceback for a lost connection, which the error below reports.
    with silence_logging_cmgr(logging.CRITICAL), client:
        try:
            with progress.step(f"waiting for a worker of {address}"):
                client.wait_for_workers(1)
            _check_releases(client.run(version, "meshloom", on_error="return"))
            shared = client.submit(pickle.loads, pickle.dumps(plan), pure=False)
            futures = client.map(evaluate, [shared] * len(indexes), indexes, pure=False)
            yield from (future.result() for future in as_completed(futures, loop=client.loop))
        except (OSError, CancelledError, KilledWorker) as error:
            cause = str(error).partition("\n")[0].rstrip(".")
            raise CheckFailed(f"the cluster at {address} failed: {cause}") from None


def _check_releases(releases: dict[str, object]) -> None:
    """Another release may give other figures, and the rows would not show it."""
    for worker, release in releases.items():
        if release != __version__:
            has = f"meshloom {release}" if isinstance(release, str) else "no meshloom"
            raise BadInput(f"the worker at {worker} has {has}, and needs {__version__}", field="scheduler")
