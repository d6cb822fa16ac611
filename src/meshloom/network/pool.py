"""Many independent jobs on all cores, where that pays."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import TypeVar

Job = TypeVar("Job")
Done = TypeVar("Done")

WORTH_SECONDS = 1.0


def each(work: Callable[[Job], Done], jobs: Sequence[Job]) -> Iterator[Done]:
    """The results in order. The first jobs run here, which shows what the rest would take and warms what workers
    inherit. Workers are forked, so they import nothing again and a user's script needs no main guard."""
    may_fork = sys.platform == "linux" and multiprocessing.parent_process() is None
    cores = len(os.sched_getaffinity(0)) if may_fork else 1
    for index, job in enumerate(jobs):
        start = time.process_time()
        done = work(job)
        took, rest = time.process_time() - start, jobs[index + 1 :]
        yield done
        if index and min(cores, len(rest)) > 1 and took * len(rest) > WORTH_SECONDS:
            pool = ProcessPoolExecutor(min(cores, len(rest)), multiprocessing.get_context("fork"), _serve)
            try:
                yield from pool.map(work, rest)
            finally:
                pool.shutdown(cancel_futures=True)
            return


def _serve() -> None:
    """A worker ends without a word on Ctrl-C, and with its parent however that ends."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
