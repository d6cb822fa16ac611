"""What a whole `meshloom` command costs."""

import json
import os
import subprocess
import sys


def reported(*arguments):
    """The command's report, its CPU seconds with its workers', and the megabytes of its largest process."""
    words = [str(argument) for argument in arguments]
    command = [sys.executable, "-m", "meshloom", *words, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"meshloom {' '.join(words)} failed:\n{output.decode()[-2000:]}")
    return json.loads(output), usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024
