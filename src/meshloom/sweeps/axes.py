"""What a sweep may vary: which key means what, and how a value is written in a row."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from math import prod
from pathlib import Path
from typing import Any, Literal, NamedTuple
from zlib import crc32

import msgspec
import numpy as np

from meshloom.errors import BadInput, suggest
from meshloom.ir.workload import Options
from meshloom.jobs import LOADING
from meshloom.report.sweep import Setting
from meshloom.sweeps.models import MODEL_OPTIONS
from meshloom.target.base import Target

MAX_POINTS = 10_000

_BY_NAME = {"arg": "args", "dim": "dims", "tier": "tier", "dtype": "dtype"}
"""A key such as tier.A varies one entry of a keyword."""
_NOT_VARIED = (
    "args",
    "dims",
    "sites",
    "reserved",
    "occupied",
    "tentative",
    "feed_room",
    "share",
    "link_loads",
    "name",
    "description",
    "provenance",
)
KEYWORDS = (*Options.__struct_fields__, *LOADING, *MODEL_OPTIONS)
"""All that a sweep takes for its points, whether fixed or varied."""
_OPTIONS = [name for name in KEYWORDS if name not in _NOT_VARIED]


class SweepAxis(NamedTuple):
    """`key` sets the target itself, one of its fields, or a keyword; or where there is an `entry`, that one of it."""

    key: str
    kind: Literal["target", "field", "keyword"]
    keyword: str
    entry: str | None
    values: tuple[Any, ...]

    def label(self, at: int) -> Setting:
        """A value as the command line spells it."""
        return _label(self.values[at], "x" if self.keyword in ("tile", "subblock") else " ")


def listed(vary: Mapping[str, Iterable[Any]]) -> dict[str, tuple[Any, ...]]:
    """Each key's values, as plain Python values."""
    found = {}
    for key, given in vary.items():
        if not isinstance(key, str) or isinstance(given, str | Mapping) or not isinstance(given, Iterable):
            raise BadInput(f"give {key} a list of values, not {given!r}", field="vary")
        found[key] = tuple(v.item() if isinstance(v, np.generic) else v for v in islice(given, MAX_POINTS + 1))
        if not found[key]:
            raise BadInput(f"{key} has no values", field=key)
    if prod(map(len, found.values())) > MAX_POINTS:
        raise BadInput(f"the sweep is over the limit of {MAX_POINTS:,} points; vary fewer values", field="vary")
    return found


def axis(key: str, values: tuple[Any, ...], targets: Sequence[Target]) -> SweepAxis:
    found = _meaning(key, values, targets)
    text, count = Counter(str(found.label(at)) for at in range(len(values))).most_common(1)[0]
    if count > 1:
        raise BadInput(f"{key} has the value {text} more than once", field=key)
    return found


def _meaning(key: str, values: tuple[Any, ...], targets: Sequence[Target]) -> SweepAxis:
    head, _, entry = key.partition(".")
    if key == "target":
        return SweepAxis(key, "target", key, None, values)
    if head in _BY_NAME and entry:
        return SweepAxis(key, "keyword", _BY_NAME[head], entry.upper() if head == "dtype" else entry, values)
    if (keyword := key.replace("-", "_")) in _OPTIONS:
        return SweepAxis(key, "keyword", keyword, None, values)
    fields = dict(field for target in targets for field in _fields(target))
    if key in fields or (entry and fields.get(head)):
        return SweepAxis(key, "field", key, None, values)
    names = [name.replace("_", "-") for name in _OPTIONS] + [f"{head}.NAME" for head in _BY_NAME]
    ending = [name for name in fields if name.endswith(f".{key}")]
    hint = suggest(min(ending, key=len, default=key), ["target", *names, *fields])
    raise BadInput(f"cannot vary '{key}': it is no option, and no field of the target; {hint}", field=key)


def _fields(record: msgspec.Struct, prefix: str = "") -> Iterator[tuple[str, bool]]:
    """Each dotted key, and whether it is a table that takes new names."""
    for name in record.__struct_fields__:
        value = getattr(record, name)
        if name not in _NOT_VARIED:
            yield prefix + name, isinstance(value, dict | None)
        if isinstance(value, msgspec.Struct):
            yield from _fields(value, f"{prefix}{name}.")


def _label(value: Any, joint: str) -> Setting:
    if value is None:
        return "auto"
    if isinstance(value, bool | int | float):
        return value
    if isinstance(value, str | Path):
        return str(value)
    if isinstance(value, Target):
        return value.name
    if isinstance(value, Mapping):
        return joint.join(f"{name}={_label(item, joint)}" for name, item in value.items())
    if isinstance(value, list | tuple):
        items = [_label(item, joint) for item in value]
        return items[0] if len(items) == 1 else joint.join(map(str, items))
    if isinstance(value, np.ndarray):
        return f"array {_label(value.shape, 'x')} ({crc32(value.tobytes()):08x})"
    raise BadInput(f"a sweep cannot vary over a {type(value).__name__}", field="vary")
