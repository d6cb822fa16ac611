"""A sweep's points on a Dask cluster."""

import logging
import time
from collections import Counter, deque
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pkgutil import resolve_name
from typing import Any, NamedTuple

from meshloom import __version__, progress
from meshloom.errors import BadInput, CheckFailed
from meshloom.report.sweep import Point
from meshloom.sweeps.plan import SweepPlan
from meshloom.sweeps.points import evaluate

CONNECT_SECONDS = 10
POLL_SECONDS = 0.25
REJOIN_SECONDS = 20
"""How long a cluster may have no worker, as when its workers are being restarted."""
MAX_LOSSES = 4
"""A point that is lost with this many workers may be what kills them."""


def finishing(plan: SweepPlan, indexes: list[int], address: str) -> Iterator[Point]:
    try:
        from distributed import Client, KilledWorker
        from distributed.comm import resolve_address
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
            yield from _Dispatcher(client, plan, indexes).points()
        except (OSError, CancelledError, KilledWorker, CheckFailed) as error:
            cause = str(error).partition("\n")[0].rstrip(".")
            raise CheckFailed(f"the cluster at {address} failed: {cause}") from None


class _Worker(NamedTuple):
    """The futures of its copy of the plan, and of each point that it has been given."""

    plan: Any
    running: dict[int, Any]


class _Dispatcher:
    """Gives points to named workers, and only once their release is known: another release may give other figures,
    and the rows would not show it."""

    def __init__(self, client: Any, plan: SweepPlan, indexes: list[int]) -> None:
        from distributed.protocol import pickle

        self.client, self.waiting = client, deque(indexes)
        self.unpickling = pickle.loads, pickle.dumps(plan)
        self.workers: dict[str, _Worker] = {}
        self.unfit: dict[str, str] = {}
        self.losses = Counter[int]()

    def points(self) -> Iterator[Point]:
        from distributed import wait

        threads = self._roll_call()
        for reason in self.unfit.values():
            raise BadInput(reason, field="scheduler")
        while running := self._hand_out(threads if self.workers or not self.waiting else self._await_worker()):
            with suppress(TimeoutError), self.client.as_current():
                wait(running, POLL_SECONDS, "FIRST_COMPLETED")
            for worker in self.workers.values():
                for index in [index for index, future in worker.running.items() if future.done()]:
                    yield worker.running.pop(index).result()
            threads = self._roll_call()

    def _hand_out(self, threads: dict[str, int]) -> list[Any]:
        """Each thread gets a point to run and one to go on with. Gives the futures of all that are out."""
        for share in (1, 2):
            for name, (plan, running) in self.workers.items():
                while self.waiting and len(running) < share * max(1, threads[name]):
                    index = self.waiting.popleft()
                    running[index] = self.client.submit(evaluate, plan, index, workers=[name], pure=False)
        return [future for worker in self.workers.values() for future in worker.running.values()]

    def _roll_call(self) -> dict[str, int]:
        """Takes back the points of workers that have left, admits those that have joined, and counts threads."""
        threads: dict[str, int] = self.client.nthreads()
        self.unfit = {name: reason for name, reason in self.unfit.items() if name in threads}
        for name in self.workers.keys() - threads.keys():
            lost = self.workers.pop(name).running
            self.client.cancel(list(lost.values()))
            self.waiting.extendleft(lost)
            self.losses.update(list(lost))
            if any(self.losses[index] >= MAX_LOSSES for index in lost):
                raise CheckFailed(f"{MAX_LOSSES} workers were lost with the same point, perhaps for want of memory")
        for name in threads.keys() - self.workers.keys() - self.unfit.keys():
            with suppress(OSError, KeyError):  # it has left again
                self._admit(name)
        return threads

    def _admit(self, name: str) -> None:
        probes: list[tuple[Any, str, str]] = [(resolve_name, "meshloom:__version__", __version__)]
        with suppress(PackageNotFoundError):
            probes.append((version, "meshloom", version("meshloom")))
        for function, argument, ours in probes:
            release = self.client.run(function, argument, workers=[name], on_error="return")[name]
            if isinstance(release, OSError):
                raise release
            if release != ours:
                has = f"meshloom {release}" if isinstance(release, str) else "no meshloom"
                self.unfit[name] = f"the worker at {name} has {has}, and needs {ours}"
                progress.log.info("%s, so it gets no points", self.unfit[name])
                return
        self.workers[name] = _Worker(self.client.submit(*self.unpickling, workers=[name], pure=False), {})

    def _await_worker(self) -> dict[str, int]:
        progress.log.info("the cluster has no worker left; waiting %d s for one", REJOIN_SECONDS)
        for _ in range(round(REJOIN_SECONDS / POLL_SECONDS)):
            time.sleep(POLL_SECONDS)
            threads = self._roll_call()
            if self.workers:
                return threads
        raise CheckFailed("; ".join(["it has no worker left", *self.unfit.values()]))
