"""design.json: a design as text, and back."""

import json
import math
from pathlib import Path
from typing import Any

import msgspec

from meshloom.design.design import FORMAT, Design
from meshloom.errors import MALFORMED, BadInput, Span
from meshloom.ir.reading import convert, not_json, read_text

MAX_DESIGN_BYTES = 64 * 2**20


def dumps(design: Design) -> bytes:
    return msgspec.json.encode(_spell_floats(msgspec.to_builtins(design))) + b"\n"


def loads(text: str | bytes, name: str = "") -> Design:
    try:
        data = json.loads(text, object_hook=_read_float)
        if not isinstance(data, dict) or "format" not in data:
            raise BadInput("this is not a saved design: it has no 'format'", Span(name), field="format")
        if data["format"] in range(1, FORMAT):
            data = _migrated(data, name)
        if data["format"] != FORMAT:
            message = f"the design has format {data['format']!r}, and this release reads formats 1 to {FORMAT}"
            raise BadInput(message, Span(name), field="format")
        return convert(data, Design, Span(name))
    except json.JSONDecodeError as error:
        raise not_json(name, error) from None
    except (RecursionError, ValueError):
        raise BadInput(
            "the design is nested too deeply, or holds text or a number that cannot be read", Span(name)
        ) from None


def _migrated(data: dict[str, Any], name: str) -> dict[str, Any]:
    from meshloom.design.migration import from_format_1, from_format_2

    stored = data["format"]
    try:
        return from_format_2(from_format_1(data) if stored == 1 else data)
    except MALFORMED as error:
        raise BadInput(f"this is not a design of format {stored}: reading it stops at {error!r}", Span(name)) from None


def read_design(path: str | Path) -> Design:
    return loads(read_text(Path(path), MAX_DESIGN_BYTES), str(path))


def _spell_floats(value: Any) -> Any:
    """JSON has no infinity and no NaN, so they are written as {"$float": "inf"}."""
    if isinstance(value, dict):
        return {key: _spell_floats(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_spell_floats(item) for item in value]
    return {"$float": str(value)} if isinstance(value, float) and not math.isfinite(value) else value


def _read_float(table: dict[str, Any]) -> Any:
    return float(table["$float"]) if table.get("$float") in ("inf", "-inf", "nan") else table
