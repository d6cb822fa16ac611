"""The files that a report is saved as."""

import io
import re
from collections.abc import Iterable, Iterator, Mapping

import numpy as np

from meshloom.design.design import Design
from meshloom.design.seal import same_stages
from meshloom.design.storage import dumps, read_design
from meshloom.ir.formats import Array
from meshloom.report.document import Report
from meshloom.report.output import Destination, Files, is_same_file

REPORTS = ("report.json", "report.html")


def save(report: Report, output: Destination, beside: bool = False) -> None:
    design = _only_design(report)
    output.write_folder("report", _files(report, output), dumps(design) if design else b"", beside)


def _only_design(report: Report) -> Design | None:
    """The design of a report of one row. A network of one layer is saved whole, with its names and its chips."""
    if len(report.entries) != 1:
        return None
    return report.sections[0].design or report.entries[0].design


def design_file(name: str, design: Design, output: Destination) -> tuple[str, bytes | None]:
    """Where the design was read from this very file, the file stays as it is."""
    path = output.path / name
    is_source = any(is_same_file(path, each) for each in output.inputs) and same_stages(read_design(path), design)
    return name, None if is_source else dumps(design)


def _files(report: Report, output: Destination) -> Files:
    """One row's files go in the folder itself; several rows get a numbered folder each."""
    from meshloom.report.html import page
    from meshloom.report.trace import trace

    entries = report.entries
    for number, entry in enumerate(entries, 1):
        own = f"{number:0{len(str(len(entries)))}}-{_file_name(f'{entry.row.name}-{entry.row.target}')}/"
        own = own if len(entries) > 1 else ""
        if design := _only_design(report) or entry.design:
            yield design_file(f"{own}design.json", design, output)
        yield from _arrays(own, entry.outputs)
    for number, section in enumerate(report.sections, 1):
        own = f"outputs-{number}-{_file_name(section.target)}/"
        own = own if len(report.sections) > 1 else ""
        if section.design and len(entries) > 1:
            yield design_file(f"{own}design.json", section.design, output)
        yield from _arrays(own, section.outputs)
    if any(entry.timeline for entry in entries):
        yield "trace.json", trace(report)
    yield from zip(REPORTS, (report.to_json(), page(report)), strict=True)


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


def _arrays(folder: str, arrays: Mapping[str, Array]) -> Files:
    for name, array in zip(_distinct(arrays), arrays.values(), strict=True):
        data = io.BytesIO()
        np.save(data, array)
        yield f"{folder}{name}.npy", data.getvalue()
