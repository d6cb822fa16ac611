"""The rows of a layer list in CSV, as spreadsheets and people save it."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from meshloom.errors import BadInput, Span
from meshloom.ir.network import MAX_LAYERS
from meshloom.ir.reading import read_text

GEMM = ("m", "n", "k")
CONVOLUTION = ("height", "width", "filter height", "filter width", "channels", "filters", "stride")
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
    "stride": "strides?",
    "batch": "batch(size|es)?|b|bs",
    "sparsity": "sparsity(ratio)?",
    "a_t": "at|transa|transposea",
    "b_t": "bt|transb|transposeb",
}
CHANGES_THE_WORK = re.compile("pad|group|dilat|stride|batch|trans(?!former)|repeat|count|heads|^g$")
COMMENT_LINE = re.compile(r"(?m)^[ \t]*#(?![,;\t])(.*)")


class Row(NamedTuple):
    """One layer's cells by column. Its sizes are those of `GEMM` or of `CONVOLUTION`."""

    span: Span
    cells: dict[str, str]

    @property
    def sizes(self) -> dict[str, str]:
        return {column: self.cells[column] for column in (*GEMM, *CONVOLUTION, "batch") if column in self.cells}


class Table(NamedTuple):
    """`notes` says which lines and columns were not read as layers."""

    rows: list[Row]
    notes: list[str]


def read_table(path: Path) -> Table:
    text = read_text(path)
    lines = list(_lines(COMMENT_LINE.sub("", text), path))
    if not any(_header(cells) for _, cells in lines):
        lines = list(_lines(COMMENT_LINE.sub(_commented_header, text), path))
    first_header = next((span for span, cells in lines if _header(cells)), None)
    columns: list[str] = []
    rows, titles, ignored, unheaded = [], [], [], 0
    for span, cells in lines:
        if span == first_header or (_column(cells[0]) == "name" and _header(cells)):
            columns = _header(cells) or []
            ignored += _unread_headings(cells, columns, span)
        elif _is_title(cells, above_header=bool(first_header and span < first_header)):
            titles.append(str(span.line))
        else:
            columns = columns or _by_position(cells, span)
            rows.append(_row(cells, columns, span))
            unheaded += "batch" not in columns and rows[-1].cells.get("batch", "1") != "1"
    if not rows:
        raise BadInput("it lists no layers", Span(str(path)))
    notes = [f"Lines that are titles or totals, not layers: {', '.join(titles)}."] if titles else []
    notes += [f"Columns that are not read: {', '.join(dict.fromkeys(ignored))}."] if ignored else []
    notes += [f"A column with no heading is read as the batch size of {unheaded} of the layers."] if unheaded else []
    return Table(rows, notes)


def _commented_header(comment: re.Match[str]) -> str:
    """NumPy's savetxt writes its header as a comment."""
    return comment[1] if _header([cell.strip() for cell in re.split("[,;\t|]", comment[1])]) else ""


def _lines(text: str, path: Path) -> Iterator[tuple[Span, list[str]]]:
    """The cells of each line that has any, without a comment or empty cells at the end."""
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
    """In a header, # starts a heading such as #MACs, and no comment."""
    cells = [cell.strip() for cell in record]
    if any("#" in cell for cell in cells) and not _header(cells):
        cells = [cells[0], *_before_comment(cells[1:])]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def _before_comment(cells: list[str]) -> Iterator[str]:
    for cell in cells:
        if re.match(r"#(?![A-Z/0]+[!?]|N/A|#)", cell):  # but not a spreadsheet's #REF! or ####
            return
        kept, *comment = re.split(r"\s+#", cell)
        yield kept
        if comment:
            return


def _letters(heading: str) -> str:
    return re.sub(r"[^a-z]", "", re.sub(r"\(.*\)|\[.*\]", "", heading.lower()))


def _column(heading: str) -> str:
    """The column that a heading names, or "?". No heading holds a number."""
    letters = _letters(heading)
    if re.search(r"\d", heading):
        return "?"
    return next((column for column, pattern in HEADINGS.items() if re.fullmatch(pattern, letters)), "?")


def _header(cells: list[str]) -> list[str] | None:
    """The column under each cell, if the line is a header: "" where it is blank, and "?" where it is not read.

    SCALE-Sim goes by position, and some of its files misname a side of the input. So where the names do not make a
    whole convolution, but its last three are in their usual places, position decides.
    """
    columns = [_column(cell) if cell else "" for cell in cells]
    if "name" in columns[1:] and not _letters(cells[0]):
        columns[0] = "?"  # row numbers, as pandas writes them
    if "filter height" in columns and "filters" not in columns:
        columns = ["filters" if column in ("k", "m") else column for column in columns]
    if not all(columns.count(column) == 1 for column in CONVOLUTION):
        if columns[5:8] == list(CONVOLUTION[4:]):
            columns[1:5] = CONVOLUTION[:4]
        elif not all(columns.count(column) == 1 for column in GEMM):
            return None
    form = CONVOLUTION if "stride" in columns and "height" in columns else (*GEMM, "a_t", "b_t")
    read = {*form, "name", "batch", "sparsity", ""}
    columns = [
        name if name in read and (not name or name not in columns[:at]) else "?" for at, name in enumerate(columns)
    ]
    if "name" not in columns and columns[0] in ("?", "") and not _changes_the_work(cells[0]):
        columns[0] = "name"
    return columns


def _unread_headings(cells: list[str], columns: list[str], span: Span) -> list[str]:
    unread = [cell or "the first" for cell, column in zip(cells, columns, strict=True) if column == "?"]
    for heading in filter(_changes_the_work, unread):
        raise BadInput(f"the column '{heading}' is not one of a layer list's; remove it, or give an ONNX file", span)
    return unread


def _changes_the_work(heading: str) -> bool:
    return bool(CHANGES_THE_WORK.search(_letters(heading))) or _column(heading) in (*GEMM, *CONVOLUTION)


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
        return ["name", *CONVOLUTION]
    if len(cells) == 6 and all(cell.lower() in TRUTH for cell in cells[4:]):
        return ["name", *GEMM, "a_t", "b_t"]
    if len(cells) in (4, 5):
        return ["name", *GEMM]
    forms = "'name, M, N, K' or 'name, H, W, R, S, C, filters, stride'"
    raise BadInput(f"this row has {len(cells)} cells, and no header is above it; a layer is {forms}", span)


def _row(cells: list[str], columns: list[str], span: Span) -> Row:
    """The first unnamed column after the sizes is a batch size or an n:m sparsity."""
    named = dict.fromkeys((column for column in columns if column in (*GEMM, *CONVOLUTION)), "")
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
