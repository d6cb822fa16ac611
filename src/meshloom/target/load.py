"""Reading, changing and printing target files."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, get_args

import msgspec
import numpy as np

from meshloom.errors import BadInput, Span, suggest
from meshloom.ir.ops import OPS
from meshloom.ir.reading import convert, parse_toml, read_toml
from meshloom.target.base import Provenance, Target
from meshloom.target.families import AnyTarget
from meshloom.target.inventory import inventory

SET_BY_USER = "Set by the user"
PRESETS = Path(__file__).with_name("presets")
FAMILIES: dict[str, type[AnyTarget]] = {family.family: family for family in get_args(AnyTarget)}


def preset_names() -> list[str]:
    return sorted(path.stem for path in PRESETS.glob("*.toml"))


def load_target(name: str | Path | Target, changes: Mapping[str, Any] | None = None) -> AnyTarget:
    """A preset, a TOML file or a target, with `changes` by dotted key. A text value is read as TOML if it can be."""
    if isinstance(name, Target):
        target = _from_table(msgspec.to_builtins(name), Span())
    elif str(name).lower() in preset_names():
        target = _preset(str(name).lower())
    elif Path(str(name)).suffix.lower() == ".toml":
        target = _from_table(read_toml(Path(name)), Span(str(name)))
    else:
        raise BadInput(f"unknown target '{name}'; {suggest(str(name), preset_names())}", field="target")
    return _changed(target, changes) if changes else target


def to_toml(target: Target) -> str:
    return msgspec.toml.encode(_without_nulls(msgspec.to_builtins(target))).decode()


@cache
def _preset(name: str) -> AnyTarget:
    return _from_table(read_toml(PRESETS / f"{name}.toml"), Span(name))


def _from_table(table: dict[str, Any], span: Span) -> AnyTarget:
    family = table.get("family")
    if not isinstance(family, str) or family not in FAMILIES:
        raise BadInput(f"family must be one of {', '.join(FAMILIES)}, not {family!r}", span, field="family")
    target = convert(table, FAMILIES[family], span)
    for field, names, valid in (
        ("alu", target.alu, {op.alu for op in OPS.values() if op.alu}),
        ("funcs", target.funcs, {op.func for op in OPS.values() if op.func}),
        ("area", target.area, {item for items in inventory(target).values() for item in items}),
    ):
        what = "item" if field == "area" else "operation"
        for name in names:
            if name not in valid:
                raise BadInput(
                    f"unknown {what} '{name}' in {field}; {suggest(name, sorted(valid))}",
                    span,
                    field=field,
                )
    return target


def _changed(target: AnyTarget, changes: Mapping[str, Any]) -> AnyTarget:
    table = msgspec.json.decode(msgspec.json.encode(target))
    table["provenance"].append(msgspec.to_builtins(Provenance(tuple(changes), "assumed", SET_BY_USER)))
    for key, value in changes.items():
        *path, last = key.split(".")
        inner = table
        for part in path:
            inner[part] = {} if inner.get(part) is None else inner[part]
            inner = inner[part]
            if not isinstance(inner, dict):
                raise BadInput(f"cannot set {key}: {part} is not a table", field=key)
        is_text = key in ("name", "description")
        value = value.item() if isinstance(value, np.generic) else value
        inner[last] = _toml_value(value) if isinstance(value, str) and not is_text else value
    return _from_table(table, Span())


def _toml_value(text: str) -> Any:
    try:
        return parse_toml(f"value = {text}")["value"]
    except BadInput:
        return text


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return value
