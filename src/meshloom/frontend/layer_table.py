"""The rows of a layer list in CSV, as spreadsheets and people save it."""

import csv
import io
import re
from collections.abc import Container, Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from meshloom.errors import BadInput, Span
from meshloom.ir.network import MAX_LAYERS
from meshloom.ir.reading import read_text

GEMM = ("m", "n", "k")
CONVOLUTION = ("height", "width", "filter height", "filter width", "channels", "filters")
WINDOW = {"stride": "strides?", "padding": "pad(s|ding)?", "dilation": "dilations?(rate)?|dilate"}
"""How a filter slides. Each is one column for both sides, or a column for each, such as "stride height"."""
SIDES = {"height": "h|height|y|rows?|vertical", "width": "w|width|x|col(umn)?s?|horizontal"}
SLIDING = (*WINDOW, *(f"{what} {side}" for what in WINDOW for side in SIDES))
SIZES = (*GEMM, *CONVOLUTION, *SLIDING, "groups", "batch")
TRUTH = {"true": True, "t": True, "yes": True, "y": True, "1": True}
TRUTH |= {"false": False, "f": False, "no": False, "n": False, "0": False, "": False}

# Each column's headings, in lower case and with all but letters taken out.
HEADINGS = {
    "name": "layer|layername|name|set|l|",
    "m": "m",
    "n": "n",
    "k": "k",
    "height": "(ifmap|input)?(height|h)",
    "width": "(ifmap|input)?(width|w)",
    "filter height": "(filter|kernel)(height|h)|r",
    "filter width": "(filter|kernel)(width|w)|s",
    "channels": "(num|in|input)?channels?|c",
    "filters": "(num)?filters?|(out|output)channels?",
    **WINDOW,
    **{
        f"{what} {side}": f"({word})({mark})|({mark})({word})"
        for what, word in WINDOW.items()
        for side, mark in SIDES.items()
    },
    "groups": "(num|n)?groups?|g",
    "batch": "batch(size|es)?|b|bs",
    "sparsity": "sparsity(ratio)?",
    "a_t": "at|transa|transposea",
    "b_t": "bt|transb|transposeb",
}
CHANGES_THE_WORK = re.compile("pad|group|dilat|stride|batch|trans(?!former)|repeat|count|heads|^g$")
COMMENT_LINE = re.compile(r"(?m)^[ \t]*#(?![,;\t|0-9])(.*)")
SEPARATOR = re.compile("[,;\t|]")


class Row(NamedTuple):
    """One layer's cells by column. It has all the sizes of `GEMM` or of `CONVOLUTION`."""

    span: Span
    cells: dict[str, str]

    @property
    def sizes(self) -> dict[str, str]:
        return {column: self.cells[column] for column in SIZES if column in self.cells}


class LayerTable(NamedTuple):
    """`notes` says which lines and columns were not read as layers."""

    rows: list[Row]
    notes: list[str]


def read_table(path: Path, symbols: Container[str] = ()) -> LayerTable:
    """`symbols` are the sizes that have been given a value by name."""
    text = read_text(path)
    lines = list(_lines(COMMENT_LINE.sub("", text), path))
    if not any(_header(_uncommented(cells)) for _, cells in lines):
        lines = list(_lines(COMMENT_LINE.sub(_commented_header, text), path))
    first_header = next((span for span, cells in lines if _header(_uncommented(cells))), None)
    columns: list[str] = []
    headings: list[str] = []
    rows, titles, ignored, unheaded = [], [], [], 0
    commented = [number for number, line in enumerate(text.split("\n"), 1) if _is_commented_layer(line)]
    for span, written in lines:
        cells = _uncommented(written, columns.index("name") if "name" in columns else 0)
        if not cells:
            continue
        if span == first_header or cells == headings or _is_next_header(cells, columns):
            columns, headings = _header(cells) or [], cells
            ignored += _unread_headings(cells, columns, span)
        elif _is_title(cells, above_header=bool(first_header and span < first_header)):
            titles.append(span.line)
        elif re.match(r"#\d", cells[0]) and columns and columns[0] in SIZES:
            commented.append(span.line)
        else:
            _check_not_header(cells, columns, symbols, span)
            columns = columns or _by_position(cells, span)
            rows.append(_row(cells, columns, span))
            unheaded += "batch" not in columns and rows[-1].cells.get("batch", "1") != "1"
    if not rows:
        raise BadInput("it lists no layers", Span(str(path)))
    passed_over = {
        "Lines that are titles or totals, not layers": titles,
        "Lines whose layers are commented out with #, and do not run": sorted(commented),
        "Columns that are not read": dict.fromkeys(ignored),
    }
    notes = [f"{what}: {', '.join(map(str, found))}." for what, found in passed_over.items() if found]
    notes += [f"A column with no heading is read as the batch size of {unheaded} of the layers."] if unheaded else []
    return LayerTable(rows, notes)


def _is_commented_layer(line: str) -> bool:
    if not (comment := COMMENT_LINE.match(line)):
        return False
    cells = [cell.strip(' "') for cell in SEPARATOR.split(comment[1].split(" #")[0])]
    return sum(bool(re.fullmatch(r"\S+", cell)) for cell in cells) >= len(GEMM) and not _header(cells)


def _is_next_header(cells: list[str], columns: list[str]) -> bool:
    """A layer whose sizes are the symbols M, N and K is no header, unless its name is one too."""
    header = _header(cells)
    return header is not None and (_column(cells[0]) == "name" or ("m" in header) != ("m" in columns))


def _check_not_header(cells: list[str], columns: list[str], symbols: Container[str], span: Span) -> None:
    """A header that lacks a column has no number in it, and would pass for a layer of symbolic sizes."""
    if len(cells) < len(GEMM) or any(cell[:1].isdigit() for cell in cells):
        return
    found = [_column(cell) for cell in cells]
    named = bool(cells[0]) and found[0] == "name" and not all(cell in symbols for cell in cells[1:])
    if named or (not columns and not any(cell in symbols for cell in cells[1:])):
        form = CONVOLUTION if len(cells) >= len(CONVOLUTION) else GEMM
        lacking = ", ".join(column for column in form if found.count(column) != 1)
        advice = "" if named else ". If it is a layer, give its sizes with --dim"
        raise BadInput(f"this line looks like a header, but it must name each of these once: {lacking}{advice}", span)


def _commented_header(comment: re.Match[str]) -> str:
    """NumPy's savetxt writes its header as a comment."""
    return comment[1] if _header([cell.strip() for cell in SEPARATOR.split(comment[1])]) else ""


def _lines(text: str, path: Path) -> Iterator[tuple[Span, list[str]]]:
    """The cells of each line that has any, without empty cells at the end."""
    delimiter = max(",;\t|", key=lambda mark: len(re.findall(rf"[^\s,;] *{re.escape(mark)}", text)))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for count, record in enumerate(filter(None, map(_trimmed, reader))):
            span = Span(str(path), reader.line_num)
            if count > MAX_LAYERS:
                raise BadInput(f"the list is over the limit of {MAX_LAYERS:,} layers", span)
            if any(cell.count(delimiter) > 2 and "\n" in cell for cell in record):
                raise BadInput("a quotation mark on an earlier line is not closed", span)
            yield span, record
    except csv.Error as error:
        raise BadInput(f"not valid CSV: {error}", Span(str(path), reader.line_num)) from None


def _trimmed(record: list[str]) -> list[str]:
    cells = [cell.strip() for cell in record]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _uncommented(cells: list[str], name_at: int = 0) -> list[str]:
    """In a header, # starts a heading such as #MACs, and in the column of names it may be part of one."""
    if not any("#" in cell for cell in cells) or _header(cells):
        return cells
    kept = cells[:1]
    for place, cell in enumerate(cells[1:], 1):
        if place == name_at and re.search(r"#\d", cell):
            kept.append(cell)
            continue
        if re.match(r"#(?![A-Z/0]+[!?]|N/A|#)", cell):  # but not a spreadsheet's #REF! or ####
            break
        before, *comment = re.split(r"\s#", cell)
        kept.append(before)
        if comment:
            break
    return _trimmed(kept)


def _letters(heading: str) -> str:
    return re.sub(r"[^a-z]", "", re.sub(r"\(.*\)|\[.*\]", "", heading.lower()))


@cache
def _column(heading: str) -> str:
    """The column that a heading names, or "?". No heading holds a number."""
    if re.search(r"\d", heading):
        return "?"
    letters = _letters(heading)
    if side := re.search(r"[(\[]\s*([hwxy]|height|width)\s*[)\]]", heading.lower()):  # Stride (H)
        letters += side[1] if re.fullmatch("|".join(WINDOW.values()), letters) else ""
    return next((column for column, pattern in HEADINGS.items() if re.fullmatch(pattern, letters)), "?")


def _header(cells: list[str]) -> list[str] | None:
    """The column under each cell, if the line is a header: "" where it is blank, and "?" where it is not read.

    SCALE-Sim goes by position, and some of its files misname a side of the input. So where the names do not make a
    whole convolution, but its last three are in their usual places, position decides.
    """
    columns = [_column(cell) if cell else "" for cell in cells]
    if "name" in columns[1:] and not _letters(cells[0]):
        columns[0] = "?"  # row numbers, as pandas writes them
    for at, column in enumerate(columns):  # a side's own column says that the plain one is the other side's
        others = [f"{column} {side}" for side in SIDES if f"{column} {side}" not in columns]
        if column in WINDOW and len(others) == 1:
            columns[at] = others[0]
    if "filter height" in columns and "filters" not in columns:
        columns = ["filters" if column in ("k", "m") else column for column in columns]
    if columns[5:7] == list(CONVOLUTION[4:]) and columns[7:8] == ["stride"] and not _names(columns, CONVOLUTION):
        columns[1:5] = CONVOLUTION[:4]
    if _names(columns, CONVOLUTION):
        form = (*CONVOLUTION, *SLIDING, "groups")
        if "batch" not in columns:
            columns = ["batch" if column == "n" else column for column in columns]
    elif _names(columns, GEMM):
        form = (*GEMM, "a_t", "b_t")
    else:
        return None
    read = {*form, "name", "batch", "sparsity", ""}
    columns = [
        name if name in read and (not name or name not in columns[:at]) else "?" for at, name in enumerate(columns)
    ]
    if "name" not in columns and columns[0] in ("?", "") and not _changes_the_work(cells[0]):
        columns[0] = "name"
    return columns


def _names(columns: list[str], form: tuple[str, ...]) -> bool:
    return all(columns.count(column) == 1 for column in form)


def _unread_headings(cells: list[str], columns: list[str], span: Span) -> list[str]:
    for what in WINDOW:
        if what in columns and all(f"{what} {side}" in columns for side in SIDES):
            raise BadInput(f"the {what} is given for both sides, and again for each; remove one", span)
    unread = [cell or "the first" for cell, column in zip(cells, columns, strict=True) if column == "?"]
    for heading in filter(_changes_the_work, unread):
        raise BadInput(f"the column '{heading}' is not one of a layer list's; remove it, or give an ONNX file", span)
    return unread


def _changes_the_work(heading: str) -> bool:
    return bool(CHANGES_THE_WORK.search(_letters(heading))) or _column(heading) in SIZES


def _is_title(cells: list[str], above_header: bool) -> bool:
    """A line of text, or a spreadsheet's total. One with a layer's worth of numbers is never passed over."""
    if cells[0].lower().rstrip(":") in ("total", "totals", "grand total", "subtotal"):
        return True
    if len(cells) == 1:
        return above_header or not re.search(r"(?:[\s,;|]+\d+){3}", cells[0])
    return above_header and sum(cell.isdigit() for cell in cells) < 3


def _by_position(cells: list[str], span: Span) -> list[str]:
    """The columns of a list with no header, from its first row."""
    if len(cells) in (8, 9, 10):
        return ["name", *CONVOLUTION, "stride"]
    if len(cells) == 6 and all(cell.lower() in TRUTH for cell in cells[4:]):
        return ["name", *GEMM, "a_t", "b_t"]
    if len(cells) in (4, 5):
        return ["name", *GEMM]
    forms = "'name, M, N, K' or 'name, H, W, R, S, C, filters, stride'"
    raise BadInput(f"this row has {len(cells)} cells, and no header is above it; a layer is {forms}", span)


def _row(cells: list[str], columns: list[str], span: Span) -> Row:
    """The first unnamed column after the sizes is a batch size or an n:m sparsity."""
    named = dict.fromkeys((column for column in columns if column in SIZES and column != "batch"), "")
    further = max(map(columns.index, named)) + 1
    for place, cell in enumerate(cells):
        column = columns[place] if place < len(columns) else ""
        if not cell or column == "?":
            continue
        if not column:
            column = "sparsity" if re.fullmatch(r"\d+ *: *\d+", cell) else "batch"
            if column in named or column in columns or (place != further and column == "batch"):
                raise BadInput(f"the value '{cell}' in column {place + 1} has no heading", span)
        named[column] = cell
    return Row(span, named)
