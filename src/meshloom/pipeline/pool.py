"""Many independent tasks on all cores, where that pays."""

import multiprocessing
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

from meshloom.errors import CheckFailed

Piecework = TypeVar("Piecework")
Done = TypeVar("Done")

WORTH_SECONDS = 1.0

_work: Callable[[Any], Any]
"""In a worker, what it does with each task. It is inherited, so it is never pickled."""


def finishing(work: Callable[[Piecework], Done], tasks: Sequence[Piecework]) -> Iterator[Done]:
    """The results as they finish. The first tasks run here, which shows what the rest would take and warms what
    workers inherit. Workers are forked, so they import nothing again and a user's script needs no main guard."""
    may_fork = sys.platform == "linux" and multiprocessing.parent_process() is None
    cores = len(os.sched_getaffinity(0)) if may_fork else 1
    for index, task in enumerate(tasks):
        start = time.process_time()
        done = work(task)
        took, left = time.process_time() - start, len(tasks) - index - 1
        yield done
        if index and min(cores, left) > 1 and took * left > WORTH_SECONDS:
            pool = ProcessPoolExecutor(min(cores, left), multiprocessing.get_context("fork"), _serve, (work,))
            try:
                for future in as_completed([pool.submit(_do, task) for task in tasks[index + 1 :]]):
                    yield future.result()
            except BrokenProcessPool:
                raise CheckFailed("a worker was killed, perhaps for want of memory") from None
            finally:
                pool.shutdown(cancel_futures=True)
            return


def _serve(work: Callable[[Any], Any]) -> None:
    """A worker ends without a word on Ctrl-C, and with its parent however that ends."""
    global _work
    _work = work
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _do(task: Any) -> Any:
    return _work(task)


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
