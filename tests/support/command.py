"""Runs the command line inside the test's own process."""

import contextlib
import io
import json
import shlex
from typing import NamedTuple

from support.paths import ROOT as ROOT

from meshloom.cli import run


class Ran(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def meshloom(line):
    streams = [io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True) for _ in range(2)]
    with contextlib.redirect_stdout(streams[0]), contextlib.redirect_stderr(streams[1]):
        code = run(shlex.split(line))
    return Ran(code, *(stream.buffer.getvalue().decode() for stream in streams))
