"""What a page is made of. These hold plain text: only the templates make markup, and they escape all of it."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

Provenance = Literal["modelled", "simulated", "placed and routed"]

BOUNDS = (("compute", "bound by compute"), ("dram", "bound by DRAM"))
MAX_LINES = 500
"""The most that a table lists."""


class Shape(NamedTuple):
    """An SVG element. `tip` shows under the pointer."""

    tag: str
    attributes: dict[str, str]
    text: str = ""
    tip: str = ""


class Drawing(NamedTuple):
    width: float
    height: float
    shapes: Sequence[Shape]


class Bar(NamedTuple):
    """A table's cell: a bar `share` of the column long."""

    share: float
    style: str


class Table(NamedTuple):
    """The first `names` columns hold text, and the others figures. Each line may have a sentence under it. The page
    folds the later lines of a long table away."""

    header: Sequence[str]
    lines: Sequence[Sequence[str | Bar]]
    names: int = 1
    sentences: Sequence[str] = ()


class Figure(NamedTuple):
    """`legend` has a style and a label for each entry, and `note` says what is left out."""

    kind: str
    title: str
    provenance: Provenance
    sentence: str
    drawings: Sequence[Drawing] = ()
    table: Table | None = None
    legend: Sequence[tuple[str, str]] = ()
    note: str = ""


class Fact(NamedTuple):
    label: str
    value: str
    detail: str
    alarming: bool = False


class Chapter(NamedTuple):
    title: str
    facts: Sequence[Fact]
    limit: str
    figures: Sequence[Figure]
    notes: Sequence[str] = ()


def shape(tag: str, style: str, text: str = "", tip: str = "", **attributes: float | str) -> Shape:
    written = {name: value if isinstance(value, str) else number(value) for name, value in attributes.items()}
    return Shape(tag, {"class": style, **written}, text, tip)


def number(value: float) -> str:
    return f"{round(value, 1):g}"


def line(*points: tuple[float, float]) -> str:
    """The path through some points."""
    return "M" + " ".join(f"{number(x)} {number(y)}" for x, y in points)


def box(x: float, y: float, width: float, height: float) -> str:
    return f"{line((x, y))}h{number(width)}v{number(height)}h{number(-width)}z"


def shortened(text: str, length: int) -> str:
    return text if len(text) <= length else text[: length - 1] + "\N{HORIZONTAL ELLIPSIS}"
