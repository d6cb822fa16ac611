"""The command line's process. It takes Ctrl-C over before it imports anything more."""

import gc
import os
import signal
import sys

INTERRUPTED = 130
PIPE_CLOSED = 141


def run(arguments: list[str]) -> int:
    """Runs a command, reports its error if it has one, and gives the exit code."""
    from meshloom.cli.group import run_command

    return run_command(arguments)


def main() -> None:
    # A design's blocks are small, so more BLAS threads would only spin; networks and sweeps use processes.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    signal.signal(signal.SIGINT, _interrupt)
    try:
        from meshloom.progress import RARE_COLLECTIONS

        gc.set_threshold(*RARE_COLLECTIONS)
        _keep_freed_memory()
        code = run(sys.argv[1:])
    except KeyboardInterrupt:
        code = INTERRUPTED
    except BrokenPipeError:
        os._exit(PIPE_CLOSED)  # a usual exit would try to write again
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    gc.freeze()  # which spares the interpreter a last walk over every object
    sys.exit(code)


def _keep_freed_memory() -> None:
    """A search makes and frees arrays of megabytes all the time, and glibc would have the kernel map each afresh."""
    import ctypes

    trim_threshold, mmap_threshold = -1, -3
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(trim_threshold, 64 << 20)
        mallopt(mmap_threshold, 16 << 20)


def _interrupt(*_: object) -> None:
    """Ctrl-C inside an import or a native library may come out as any error, or none: show no traceback for it."""
    sys.excepthook = lambda *_: os._exit(INTERRUPTED)
    sys.unraisablehook = lambda _: None
    raise KeyboardInterrupt
