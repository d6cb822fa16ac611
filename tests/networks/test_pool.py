import contextlib
import os
import signal
import subprocess
import sys

import pytest

from meshloom.pipeline import pool

pytestmark = pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="no workers here")

ENDLESS = """
import os, time
from meshloom.pipeline import pool
pool.WORTH_SECONDS = -1
def work(job):
    if job > 1:
        os.write(1, b"working\\n")
        time.sleep(600)
list(pool.finishing(work, range(4)))
"""


def test_workers_start_only_where_they_pay(monkeypatch):
    def run():
        return dict(pool.finishing(lambda job: (job, os.getpid()), range(6)))

    assert run() == dict.fromkeys(range(6), os.getpid())
    monkeypatch.setattr(pool, "WORTH_SECONDS", -1)
    assert [pid == os.getpid() for _, pid in sorted(run().items())] == [True] * 2 + [False] * 4


@pytest.mark.parametrize("end", [lambda pid: os.killpg(pid, signal.SIGINT), lambda pid: os.kill(pid, signal.SIGKILL)])
def test_no_worker_outlives_its_parent(end):
    """Workers hold the output open, so it ends only when all of them have."""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([sys.executable, "-c", ENDLESS], start_new_session=True, **pipes) as parent:
        try:
            assert [parent.stdout.readline() for _ in range(2)] == [b"working\n"] * 2
            end(parent.pid)
            assert parent.communicate(timeout=60)[0] == b""
        except BaseException:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(parent.pid, signal.SIGKILL)
            raise
