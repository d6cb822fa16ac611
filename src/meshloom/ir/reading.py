"""Reading users' files into records, with errors that name the place or the field."""

import json
import re
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from meshloom.errors import BadInput, Span, suggest

T = TypeVar("T")

MAX_TEXT_BYTES = 4 * 2**20
MAX_TOML_BYTES = 2**19
MAX_KEY_PARTS = 32

# tomllib takes time and memory as the square of a key's parts.
_DEEP_KEY = re.compile(rf"""(?:\.[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+){{{MAX_KEY_PARTS}}}""")


def unreadable(path: Path, error: OSError) -> BadInput:
    return BadInput(f"cannot read it: {error.strerror}", Span(str(path)))


def not_json(file: str, error: json.JSONDecodeError) -> BadInput:
    return BadInput(f"not valid JSON: {error.msg}", Span(file, error.lineno, error.colno))


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise unreadable(path, error) from None
    if len(data) > limit:
        raise BadInput(f"the file is over the limit of {limit / 2**20:g} MiB", Span(str(path)))
    return data


def read_text(path: Path, limit: int = MAX_TEXT_BYTES) -> str:
    """UTF-8 text, with every line end as a newline."""
    data = read_bytes(path, limit)
    try:
        return re.sub(r"\r\n?", "\n", data.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInput("this is not UTF-8 text; save the file as UTF-8", Span(str(path), line)) from None


def read_toml(path: Path) -> dict[str, Any]:
    return parse_toml(read_text(path, MAX_TOML_BYTES), str(path))


def parse_toml(text: str, file: str = "") -> dict[str, Any]:
    if deep := _DEEP_KEY.search(text):
        line = text.count("\n", 0, deep.start()) + 1
        raise BadInput(f"a key has more than the limit of {MAX_KEY_PARTS} parts", Span(file, line))
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise BadInput("arrays or tables are nested too deeply", Span(file)) from None
    except ValueError as error:
        place = re.search(r" \(at line (\d+), column (\d+)\)", str(error))
        span = Span(file, *map(int, place.groups() if place else ()))
        raise BadInput(f"not valid TOML: {str(error).split(' (at line')[0]}", span) from None


def dotted(table: dict[str, Any]) -> dict[str, Any]:
    """Tables inside a table, flattened to keys such as mesh.rows."""
    flat: dict[str, Any] = {}
    for key, value in table.items():
        if isinstance(value, dict):
            flat |= {f"{key}.{inner}": item for inner, item in dotted(value).items()}
        else:
            flat[key] = value
    return flat


def convert(data: Any, record: type[T], span: Span | None = None) -> T:
    """`data` as a `record`. An unknown field or choice is reported with the nearest valid one."""
    try:
        return msgspec.convert(data, record)
    except msgspec.ValidationError as error:
        problem, _, place = str(error).partition(" - at `")
    path, is_key = place.partition("$")[2].strip(".`"), place.startswith("key")
    inner = list(_types_at(msgspec.inspect.type_info(record), re.findall(r"\.\.\.|[^.\[\]]+", path)))
    if is_key:
        inner = [info.key_type for info in inner if isinstance(info, msgspec.inspect.DictType)]
    if unknown := re.match(r"Object contains unknown field `(.*)`", problem, re.DOTALL):
        path = f"{path}.{unknown[1]}".lstrip(".")
        names = [field.name for info in inner for field in getattr(info, "fields", ())]
        raise BadInput(f"unknown field '{path}'; {suggest(unknown[1], names)}", span, field=path)
    if absent := re.match(r"Object missing required field `(.*)`", problem):
        path = f"{path}.{absent[1]}".lstrip(".")
        raise BadInput(f"the field '{path}' is missing", span, field=path)
    if choice := re.match(r"Invalid enum value '?(.*?)'?$", problem):
        values = [str(value) for info in inner for value in getattr(info, "values", getattr(info, "cls", ()))]
        problem = f"unknown {'key' if is_key else 'value'} '{choice[1]}'; {suggest(choice[1], values)}"
    problem = problem[0].lower() + problem[1:].replace("`", "")
    raise BadInput(f"{path}: {problem}" if path else problem, span, field=path)


def _types_at(info: Any, path: list[str]) -> Iterator[Any]:
    """The types that a value at `path` may have."""
    if isinstance(info, msgspec.inspect.UnionType):
        for member in info.types:
            yield from _types_at(member, path)
    elif not path:
        yield info
    elif isinstance(info, msgspec.inspect.StructType):
        for field in info.fields:
            if field.name == path[0]:
                yield from _types_at(field.type, path[1:])
    elif item := getattr(info, "item_type", None) or getattr(info, "value_type", None):
        yield from _types_at(item, path[1:])
