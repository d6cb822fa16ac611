"""Which files are meshloom's in a folder with no manifest, such as one that release 0.1.0 wrote.

They are those that the folder's report names, that have meshloom's exact form, and that are no newer than the last
file of that run. Emitted sources could be anyone's, so they never count.
"""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from meshloom.errors import MALFORMED

CLOCK_TICK = 0.01
"""Seconds by which the files of a copied folder may be out of order."""

PAGE_SECONDS = 60
"""The page is written last, at most this long after the report."""


def unlisted_files(folder: Path, wanted: Collection[str]) -> list[str]:
    """A model's report does not name its arrays, so they count only where the new run has `wanted` the same. A
    layer list's are C1, C2 and so on."""
    report, page = folder / "report.json", folder / "report.html"
    document = _compact_json(report, b'{"schema":1,')
    if not isinstance(rows := document.get("rows"), list):
        return []
    found, written = [report], report.stat().st_mtime
    if _is_page(page) and page.stat().st_mtime <= written + PAGE_SECONDS:
        found.append(page)
    last = found[-1].stat().st_mtime + CLOCK_TICK
    if _compact_json(folder / "trace.json", b'{"displayTimeUnit":"ns",'):
        found.append(folder / "trace.json")
    simulated = any(isinstance(row, dict) and row.get("simulation") for row in rows)
    designs = [*folder.glob("design.json")] if len(rows) == 1 else [*folder.glob("[0-9]*-*/design.json")]
    for path in designs:
        if design := _compact_json(path, b'{"format":1,"workload":'):
            with suppress(*MALFORMED):
                found += [path, *(_arrays(path.parent, design) if simulated else ())]
    if simulated and designs and (document.get("total") or document.get("totals")):
        first = min(path.stat().st_mtime for path in designs) - CLOCK_TICK
        names = {*wanted, *(f"C{layer + 1}.npy" for layer in range(len(rows)))}
        arrays = [*(folder / name for name in names if name.endswith(".npy")), *folder.glob("outputs-[0-9]*/*.npy")]
        found += [path for path in arrays if path.is_file() and path.stat().st_mtime >= first]
    return [path.relative_to(folder).as_posix() for path in found if path.is_file() and path.stat().st_mtime <= last]


def _content(path: Path) -> bytes:
    return path.read_bytes() if path.is_file() else b""


def _compact_json(path: Path, opening: bytes) -> dict[str, Any]:
    """What the file holds, if meshloom would write just these bytes for it. Few edits leave that so."""
    data = _content(path)
    try:
        document = msgspec.json.decode(data, type=dict) if data.startswith(opening) else {}
    except (msgspec.MsgspecError, UnicodeError, RecursionError):
        return {}
    return document if msgspec.json.encode(document) + b"\n" == data else {}


def _is_page(path: Path) -> bool:
    data = _content(path)
    return b"content=\"default-src 'none';" in data[:300] and data.rstrip().endswith(b"</body>\n</html>")


def _arrays(folder: Path, design: dict[str, Any]) -> list[Path]:
    """A product's result, or the arrays that a function writes and returns."""
    workload = design["workload"]
    arrays = {array["name"]: array for array in workload.get("arrays", ())}
    names = [name for name, array in arrays.items() if array.get("writes_through")]
    returned = [at for at, result in enumerate(workload.get("results", ())) if result["name"] in arrays]
    names += ["result"] if len(returned) == 1 else [f"result{at}" for at in returned]
    return [folder / f"{name}.npy" for name in (["C"] if workload["node"] == "gemm" else names)]
