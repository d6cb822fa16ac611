"""What a whole `meshloom` command costs."""

import json
import os
import subprocess
import sys
from typing import NamedTuple


class Usage(NamedTuple):
    """A command's CPU seconds with its workers', and the megabytes of its largest process."""

    seconds: float
    megabytes: float

    def __str__(self):
        return f"{self.seconds:.2f} s, {self.megabytes:,.0f} MB"


def meshloom(*arguments):
    return [sys.executable, "-m", "meshloom", *map(str, arguments)]


def waited(process):
    """Waits for a process to end, and sets its return code."""
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    return Usage(usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024)


def reported(*arguments):
    """The command's report, then its seconds and its megabytes."""
    with subprocess.Popen(meshloom(*arguments, "--json"), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        output = process.stdout.read()
        usage = waited(process)
    if process.returncode:
        raise SystemExit(f"meshloom {' '.join(map(str, arguments))} failed:\n{output.decode()[-2000:]}")
    return json.loads(output), *usage
