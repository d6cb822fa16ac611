"""A suite: a TOML file of workloads and targets, which gives a row for each pair."""

from pathlib import Path
from typing import Any, Literal

import msgspec

from meshloom.errors import BadInput, Span
from meshloom.ir.array_shapes import is_shape
from meshloom.ir.reading import convert, dotted, read_toml
from meshloom.ir.record import Record
from meshloom.ir.workload import Options, Positive
from meshloom.target.families import AnyTarget
from meshloom.target.load import load_target

MAX_PAIRS = 10_000


class SuiteWorkload(Options, frozen=True, kw_only=True):
    """A workload as the command line gives it. `source` is gemm:MxNxK or a file, and `name` is its row's.

    An argument is a number, a list, a shape or the path of a .npy file. `dtype` is a format, or one for each operand.
    """

    source: str
    name: str | None = None
    fn: str | None = None
    args: dict[str, int | float | list[Any] | str] = {}
    dims: dict[str, Positive] = {}
    skip: tuple[str, ...] = ()
    dtype: str | dict[str, str] | None = None
    out_dtype: str | None = None
    transpose: tuple[Literal["A", "B"], ...] = ()
    batch: Positive | None = None
    bias: bool = False
    relu: bool = False


class Suite(Record, frozen=True):
    """With no `targets`, the command line's are used."""

    workloads: tuple[SuiteWorkload, ...]
    targets: tuple[AnyTarget, ...]


class _TargetEntry(Record, frozen=True):
    source: str
    name: str | None = None
    set: dict[str, Any] = {}


class _SuiteFile(Record, frozen=True):
    workloads: tuple[SuiteWorkload, ...]
    targets: tuple[_TargetEntry, ...] = ()


def read_suite(path: str | Path) -> Suite:
    """Files that the suite names are found from its own folder."""
    path = Path(path)
    span = Span(str(path))
    table = read_toml(path)
    if "family" in table:
        raise BadInput("this is a target, not a suite; give it with -t", span)
    for key in ("workloads", "targets"):
        if isinstance(table.get(key), list):
            table[key] = [_spelled_out(entry) for entry in table[key]]
    file = convert(table, _SuiteFile, span)
    if not file.workloads:
        raise BadInput("it lists no workloads", span, field="workloads")
    if len(file.workloads) * max(1, len(file.targets)) > MAX_PAIRS:
        raise BadInput(f"the suite is over the limit of {MAX_PAIRS:,} pairs of a workload and a target", span)
    workloads = tuple(_located(workload, path.parent) for workload in file.workloads)
    return Suite(workloads, tuple(_target(entry, index, path) for index, entry in enumerate(file.targets)))


def _spelled_out(entry: Any) -> Any:
    """A bare string stands for a table with that `source`, and one value for a list of one."""
    if not isinstance(entry, dict):
        return {"source": entry}
    single = {key for key in ("tile", "transpose", "skip") if isinstance(entry.get(key), int | str)}
    return {key: [value] if key in single else value for key, value in entry.items()}


def _located(workload: SuiteWorkload, folder: Path) -> SuiteWorkload:
    source = workload.source if workload.source.lower().startswith("gemm:") else str(folder / workload.source)
    files = {
        name: str(folder / each) for name, each in workload.args.items() if isinstance(each, str) and not is_shape(each)
    }
    return msgspec.structs.replace(workload, source=source, args=workload.args | files)


def _target(entry: _TargetEntry, index: int, suite: Path) -> AnyTarget:
    """A changed target's name says what changed, unless the entry names it, so that its rows can be told apart."""
    source = suite.parent / entry.source if entry.source.lower().endswith(".toml") else entry.source
    changes = dotted(entry.set)
    try:
        target = load_target(source, changes)
    except BadInput as error:
        field = f"targets[{index}]"
        raise BadInput(f"{field}: {error.message}", Span(str(suite)), field=field) from None
    name = entry.name or " ".join([target.name, *(f"{key}={value}" for key, value in changes.items() if key != "name")])
    return msgspec.structs.replace(target, name=name)
