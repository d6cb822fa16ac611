"""What a page is made of. These hold plain text: only the templates make markup, and they escape all of it."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

FigureOrigin = Literal["modelled", "simulated", "placed and routed"]

BOUNDS = (("compute", "mostly computing"), ("dram", "mostly moving data"))
WIDTHS = {"roomy": 560, "narrow": 340}
"""A plot is drawn once for each kind of screen, so that its text keeps its size."""
MAX_LINES = 500
"""The most that a table lists."""


class Shape(NamedTuple):
    """An SVG element. `tip` shows under the pointer, and when it has the focus."""

    tag: str
    attributes: dict[str, str]
    text: str = ""
    tip: str = ""


class Drawing(NamedTuple):
    """It shows only on `screens` of one of `WIDTHS`, if it names one. Below `least_width` pixels it scrolls."""

    width: float
    height: float
    shapes: Sequence[Shape]
    screens: str = ""
    least_width: float = 0


class Bar(NamedTuple):
    """A table's cell: a bar `share` of the column long."""

    share: float
    style: str


class Opener(NamedTuple):
    """A table's cell: a `name` that opens the chapter's panel of that number."""

    name: str
    panel: int


TableCell = str | Bar | Opener


class SourceLine(NamedTuple):
    """A line of a user's program."""

    number: int
    text: str
    marked: bool


class PageTable(NamedTuple):
    """The first `names` columns hold text, and the others figures. Each line may have a sentence under it. The page
    folds the later lines of a long table away."""

    header: Sequence[str]
    lines: Sequence[Sequence[TableCell]]
    names: int = 1
    sentences: Sequence[str] = ()


class Figure(NamedTuple):
    """`legend` has a style and a label for each entry, and `note` says what is left out."""

    kind: str
    title: str
    provenance: FigureOrigin
    sentence: str
    drawings: Sequence[Drawing] = ()
    table: PageTable | None = None
    legend: Sequence[tuple[str, str]] = ()
    note: str = ""
    listing: Sequence[SourceLine] = ()


class Fact(NamedTuple):
    label: str
    value: str
    detail: str
    alarming: bool = False


class Panel(NamedTuple):
    """A layer's own figures, folded away until it is chosen."""

    title: str
    detail: str
    limit: str
    figures: Sequence[Figure]


class Chapter(NamedTuple):
    title: str
    facts: Sequence[Fact]
    limit: str
    figures: Sequence[Figure]
    notes: Sequence[str] = ()
    panels: Sequence[Panel] = ()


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
