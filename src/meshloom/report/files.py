"""Writing a report's files, each whole or not at all."""

import io
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from meshloom.design.storage import dumps
from meshloom.errors import BadInput, Span
from meshloom.ir.formats import Array
from meshloom.report.document import Report


def write_file(path: Path, content: bytes | str) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}.part")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(content.encode() if isinstance(content, str) else content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise BadInput(f"cannot write it: {error.strerror}", Span(str(path))) from None


def save(report: Report, folder: Path) -> None:
    """One row's files go in `folder`; several rows get a numbered folder each."""
    from meshloom.report.html import page
    from meshloom.report.trace import trace

    entries = report.entries
    for number, entry in enumerate(entries, 1):
        own = folder / f"{number:0{len(str(len(entries)))}}-{_file_name(f'{entry.row.name}-{entry.row.target}')}"
        own = own if len(entries) > 1 else folder
        if entry.design:
            write_file(own / "design.json", dumps(entry.design))
        _save_arrays(own, entry.outputs)
    for number, section in enumerate(report.sections, 1):
        own = folder / f"outputs-{number}-{_file_name(section.target)}"
        _save_arrays(own if len(report.sections) > 1 else folder, section.outputs)
    if any(entry.timeline for entry in entries):
        write_file(folder / "trace.json", trace(report))
    write_file(folder / "report.json", report.to_json())
    write_file(folder / "report.html", page(report))


def _file_name(text: str) -> str:
    return re.sub(r"[^\w.-]+", "_", text, flags=re.ASCII).strip("._")[:80] or "unnamed"


def _distinct(names: Iterable[str]) -> Iterator[str]:
    """File names that differ even where a file system ignores case."""
    taken = set()
    for name in map(_file_name, names):
        while name.lower() in taken:
            name += "_"
        taken.add(name.lower())
        yield name


def _save_arrays(folder: Path, arrays: Mapping[str, Array]) -> None:
    for name, array in zip(_distinct(arrays), arrays.values(), strict=True):
        data = io.BytesIO()
        np.save(data, array)
        write_file(folder / f"{name}.npy", data.getvalue())
