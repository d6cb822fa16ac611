"""A sweep's results on disk: a line for each point, added as it finishes and read back to resume.

Every line carries the format's version and the sweep's id, so the file needs no other to say whose it is.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

import msgspec
from msgspec.structs import asdict

from meshloom.errors import BadInput, Span
from meshloom.report.files import REPORTS
from meshloom.report.output import SWEEP_RESULTS, WAY_OUT, Destination, swept_by, writing
from meshloom.report.sweep import Point, Sweep
from meshloom.report.table import csv_cells, csv_line
from meshloom.sweeps.plan import SweepPlan

FORMAT = 1
MAX_LINE_BYTES = 2**20

_FORMS = (".csv", ".jsonl")
_OTHER_FORMS = (".json", ".tsv", ".txt", ".html", ".xlsx", ".parquet")
_LATER_COLUMNS = Point.__struct_fields__[Point.__struct_fields__.index("energy_uj") :]
"""Release 0.1.0 had none of these. A file gains them with its next row."""
_WAY_OUT = f"{WAY_OUT} it"


@contextmanager
def opened(output: Path, plan: SweepPlan, force: bool = False) -> Iterator["ResultsFile"]:
    """`output` is a results file, or a folder for results.csv and the reports. Nothing in it changes until all of it
    is known to be this sweep's, or with `force` until there is a row to put there."""
    with writing(output):
        folder = output if output.is_dir() or output.suffix.lower() not in _FORMS else None
        path = folder / SWEEP_RESULTS if folder else output
        if folder and folder.suffix.lower() in _OTHER_FORMS and not folder.is_dir():
            raise BadInput("a sweep writes a .csv file, a .jsonl file or a folder", Span(str(output)))
        if path.exists() and not path.is_file():
            raise BadInput("results go in an ordinary file, and this is not one", Span(str(path)))
        reports = Destination(folder, plan.sources, force) if folder else None
        if reports:
            reports.check("sweep", REPORTS)
            if not force and swept_by(reports.path) not in (None, plan.id):
                raise BadInput(f"this is not the report of this sweep; {_WAY_OUT}", Span(str(output / REPORTS[0])))
        path.parent.mkdir(parents=True, exist_ok=True)
    with writing(path):
        store = ResultsFile(path, reports, plan)
    try:
        with writing(path):
            store.resume(force)
        yield store
    finally:
        with writing(path):
            store.close()


class ResultsFile:
    """`points` are those that the file had when it was opened."""

    def __init__(self, path: Path, reports: Destination | None, plan: SweepPlan) -> None:
        self._file: BinaryIO = path.open("a+b")
        self._path, self._reports, self._plan = path, reports, plan
        figures = [name for name in Point.__struct_fields__ if name != "settings"]
        self._columns = list(dict.fromkeys(["point", *plan.keys, *figures, "format", "sweep"]))
        self._is_csv = path.suffix.lower() == ".csv"
        self._header = csv_line(self._columns).encode() if self._is_csv else b""
        self._stamp = {"format": FORMAT, "sweep": plan.id}
        self._is_outdated = False
        self.points: dict[int, Point] = {}

    def resume(self, force: bool) -> None:
        self._lock()
        try:
            length = self._read()
        except BadInput:
            if not force:
                raise
            self.points, self._is_outdated = {}, True
            return
        self._file.truncate(length)
        if not length:
            self._write(self._header)

    def add(self, point: Point) -> None:
        if self._is_outdated:
            lines = map(self._line, (*self.points.values(), point))
            Destination(self._path, force=True).replace_file(b"".join([self._header, *lines]))
            with writing(self._path):
                self.close()
                self._file, self._is_outdated = self._path.open("a+b"), False
                self._lock()
        else:
            self._write(self._line(point))

    def finish(self, sweep: Sweep) -> None:
        if self._reports:
            from meshloom.report.html import page

            self._reports.write_folder("sweep", zip(REPORTS, (sweep.to_json(), page(sweep)), strict=True))

    def close(self) -> None:
        self._file.close()

    def _line(self, point: Point) -> bytes:
        row = self._stamp | asdict(point)
        flat = row | point.settings
        return csv_line(flat[name] for name in self._columns).encode() if self._is_csv else _json_line(row)

    def _write(self, line: bytes) -> None:
        with writing(self._path):
            self._file.write(line)
            self._file.flush()

    def _lock(self) -> None:
        """A lock of this kind ends with its process, and workers do not inherit it."""
        if sys.platform != "win32":
            self._file.seek(0)
            try:
                os.lockf(self._file.fileno(), os.F_TLOCK, 0)
            except (BlockingIOError, PermissionError):
                raise BadInput("another sweep is writing this file", Span(str(self._path))) from None

    def _read(self) -> int:
        """Fills `points`, and gives the length of the file without a last line that a kill cut short."""
        self._file.seek(0)
        length, header = 0, list[str | None]()
        for number, line in enumerate(iter(lambda: self._file.readline(MAX_LINE_BYTES), b""), 1):
            span = Span(str(self._path), number)
            if not line.endswith(b"\n") and len(line) < MAX_LINE_BYTES and self._is_torn(line, number):
                break
            try:
                if not line.endswith(b"\n"):
                    raise ValueError("the line has no end")
                if not self._is_csv:
                    self._keep(msgspec.json.decode(line, type=dict), span)
                elif header:
                    self._keep(dict(zip(header, csv_cells(line.decode()), strict=True)), span)
                elif (header := csv_cells(line.decode("utf-8-sig")))[-2:] != ["format", "sweep"]:
                    raise ValueError("it has other columns")
            except (ValueError, msgspec.MsgspecError, RecursionError):
                what = "this line is not a row of this sweep" if self.points else "this is not a sweep's results file"
                raise BadInput(f"{what}; {_WAY_OUT}", span) from None
            length += len(line)
        if header == [name for name in self._columns if name not in _LATER_COLUMNS]:
            self._is_outdated = True
        elif header and header != self._columns:
            raise BadInput(f"it has the columns of a different sweep; {_WAY_OUT}", Span(str(self._path), 1))
        return length

    def _is_torn(self, line: bytes, number: int) -> bool:
        """Whether a line could be the start of one that this sweep writes. After a power cut it may end in zeros."""
        if self._is_csv and number > 1:
            return line[:1] in b"\x000123456789"
        opening = self._header or _json_line(self._stamp).removesuffix(b"}\n")
        text = line.rstrip(b"\0") if number > 1 else line
        return opening.startswith(text[: len(opening)])

    def _keep(self, row: dict[Any, Any], span: Span) -> None:
        """A row's settings follow from its number, so they are not read back from their text."""
        if not (row.get("format") and row.get("sweep")):
            raise ValueError("it names no sweep")
        if str(row["format"]) != str(FORMAT):
            raise BadInput(f"these results have format {row['format']}, and this release reads format {FORMAT}", span)
        if row["sweep"] != self._plan.id:
            what = "its workload, targets, options, values or release of meshloom differ"
            raise BadInput(f"these are the results of a different sweep: {what}; {_WAY_OUT}", span)
        point = msgspec.convert(row | {"settings": {}}, Point, strict=False)
        if not 0 <= point.point < self._plan.size or point.point in self.points:
            raise ValueError("the sweep has no such point, or has it already")
        if "Caught keyboard interrupt" in (point.reason or ""):  # release 0.1.0 stored this as a failure
            self._is_outdated = True
            return
        settings = self._plan.settings(self._plan.combination(point.point))
        self.points[point.point] = msgspec.structs.replace(point, settings=settings)


def _json_line(row: dict[str, Any]) -> bytes:
    return msgspec.json.encode(row) + b"\n"
