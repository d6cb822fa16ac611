"""Cuts a LOGOS file into sections, and a section into tokens."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from meshloom.errors import BadInput, Span
from meshloom.ir.function import Source
from meshloom.ir.ops import wrap64

_UNSUPPORTED = "A An Theorem Definition Define Axiom Theory Proof Example Logic Policy Requires Hardware Property"
_HEADINGS = {word.lower(): word for word in [*_UNSUPPORTED.split(), "Main"]}
_PROSE = {"note", "notes", "design"}
_STATEMENT = re.compile(
    r"\s*((let|show|set|if|while|repeat|for|push|assert|require|call|return|mut)\b|\w+\s*(=|:\s*\w+\s*=))",
    re.IGNORECASE,
)
_HEADING = re.compile(r"[ \t]*##(?!#)[ \t]*(\w*)")
_TOKEN = re.compile(
    r"""(?P<space>[^\S\n]+) | (?P<comment>\#.*)
    | (?P<radix>0[xXbBoO]\w+)
    | (?P<number>[0-9][0-9_]*(?P<thousands>(,[0-9]{3}(?![0-9]))*)(\.[0-9][0-9_]*)?([eE][-+]?[0-9]+)?)
    | (?P<word>[^\W\d]\w*)
    | (?P<text>"(\\.|[^"\\])*")
    | (?P<symbol>\*\*|//|->|<<|>>|&&|\|\||[-+*/%=!<>]=|[-+*/%=<>&|^~()\[\],:.{}!])""",
    re.VERBOSE,
)
_PLAIN_NUMBER = re.compile(r"[0-9][0-9_]*")
_FOREIGN = {"<<": "shifted left by", ">>": "shifted right by", "&&": "and", "||": "or", "!": "not"}
TOO_WIDE = "this number does not fit 64 bits; build a larger one by arithmetic"
_ESCAPES = {"n": "\n", "t": "\t", "r": "\r"}


class Token(NamedTuple):
    """`kind` is word, number, text, symbol, indent, dedent or end. `key` is what the grammar matches."""

    kind: str
    key: str
    text: str
    span: Span
    value: int | float | str = 0
    starts_line: bool = False
    glued: bool = False  # to the token before it

    @property
    def end(self) -> Span:
        """The place just after it."""
        return self.span._replace(column=self.span.column + len(self.text))


class SourceSection(NamedTuple):
    """The lines of a function, its heading included, or of Main."""

    is_main: bool
    lines: list[tuple[int, str]]
    span: Span


def sections(source: Source) -> list[SourceSection]:
    lines = list(enumerate(re.split(r"\r\n?|\n", source.text.removeprefix("\ufeff")), 1))
    found: list[SourceSection] = []
    current: list[tuple[int, str]] = []
    for number, line in lines:
        heading = _HEADING.match(line)
        if not heading or not heading[1]:
            current.append((number, line))
            continue
        word, span = heading[1].lower(), Span(source.file, number, heading.start(1) + 1)
        if word in ("no", "tier") and len(line[heading.end() :].split()) == (1 if word == "no" else 2):
            continue
        rest = " " * heading.end() + line[heading.end() :]
        current = [(number, rest)] if word == "to" else []
        if word == "main" and rest.strip(" \t:") and not rest.lstrip().startswith("#"):
            raise BadInput("Main's statements start on the next line", span)
        if word in ("to", "main"):
            found.append(SourceSection(word == "main", current, span))
        else:
            _check_heading(heading[1], span)
    if not any(_HEADING.match(line) for _, line in lines):
        first = next((line for _, line in lines if line.strip() and not line.lstrip().startswith("#")), "")
        if _STATEMENT.match(first):
            return [SourceSection(True, lines, Span(source.file, 1, 1))]
    return found


def _check_heading(word: str, span: Span) -> None:
    if word.lower() in _HEADINGS:
        what = "a type definition" if word.lower() in ("a", "an") else f"a '{word}' section"
        raise BadInput(f"{what} is outside the numeric subset of LOGOS", span)
    for known, spelled in _HEADINGS.items():
        if len(known) > 2 and word.lower() not in _PROSE and _within_edits(word.lower(), known, 2):
            raise BadInput(f"unknown heading '{word}'; did you mean '## {spelled}'?", span)


def _within_edits(a: str, b: str, edits: int) -> bool:
    if abs(len(a) - len(b)) > edits or not a or not b:
        return abs(len(a) - len(b)) <= edits
    if a[0] == b[0]:
        return _within_edits(a[1:], b[1:], edits)
    return edits > 0 and any(_within_edits(x, y, edits - 1) for x, y in ((a[1:], b), (a, b[1:]), (a[1:], b[1:])))


def tokens(section: SourceSection) -> list[Token]:
    """A function's heading counts as a line at the margin. Main's first line sets its own margin."""
    made: list[Token] = []
    widths: list[int] = []
    brackets: list[Token] = []
    file = section.span.file
    for number, line in section.lines:
        in_brackets = bool(brackets)
        found = list(line_tokens(line, Span(file, number, 1), brackets))
        if not found:
            continue
        if not in_brackets:
            margin = line[: len(line) - len(line.lstrip())]
            width = len(margin) + 3 * margin.count("\t") if widths or section.is_main else 0
            made += _layout(widths, width, found[0].span)
            found[0] = found[0]._replace(starts_line=True)
        made += found
    if brackets:
        raise BadInput(f"this '{brackets[-1].text}' is never closed", brackets[-1].span)
    end = made[-1].end if made else section.span
    return [*made, *(Token("dedent", "", "", end) for _ in widths[1:]), Token("end", "", "", end)]


def _layout(widths: list[int], width: int, span: Span) -> Iterator[Token]:
    if not widths or width > widths[-1]:
        if widths:
            yield Token("indent", "", "", span)
        widths.append(width)
    while width < widths[-1]:
        widths.pop()
        if not widths or width > widths[-1]:
            raise BadInput("this line's indentation matches no enclosing block", span)
        yield Token("dedent", "", "", span)


def line_tokens(line: str, start: Span, brackets: list[Token]) -> Iterator[Token]:
    """`brackets` holds those still open, and is kept up to date."""
    at, glued, listing = 0, False, False
    while at < len(line):
        span = start._replace(column=start.column + at)
        match = _TOKEN.match(line, at)
        if not match:
            raise BadInput(
                "this text is never closed" if line[at] == '"' else f"unexpected character {line[at]!r}", span
            )
        kind = str(match.lastgroup)
        if match["thousands"] and (brackets or listing):
            match = _PLAIN_NUMBER.match(line, at) or match
        text, at = match[0], match.end()
        if kind not in ("space", "comment"):
            token = _token(kind, text, span)._replace(glued=glued)
            listing = token.key == "call" or (listing and text != ".")
            if text in ("(", "["):
                brackets.append(token)
            elif text in (")", "]") and brackets:
                brackets.pop()
            yield token
        glued = kind != "space"


def _token(kind: str, text: str, span: Span) -> Token:
    if text in _FOREIGN:
        raise BadInput(f"LOGOS has no '{text}'; write '{_FOREIGN[text]}'", span)
    if kind == "text":
        return Token(
            kind, "", text, span, re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[1]), text[1:-1])
        )
    if kind in ("number", "radix"):
        return Token("number", "", text, span, _number(kind, text, span))
    return Token(kind, text.lower(), text, span)


def _number(kind: str, text: str, span: Span) -> int | float:
    """2^63 is let through, since a minus sign may come before it."""
    digits = text.replace("_", "").replace(",", "")
    if kind == "number" and not digits.isdigit():
        return float(digits)
    try:
        value = int(digits, 0 if kind == "radix" else 10)
    except ValueError:
        raise BadInput(f"'{text[:30]}' is not a number that fits 64 bits", span) from None
    if value > (2**64 - 1 if kind == "radix" else 2**63):
        raise BadInput(TOO_WIDE, span)
    return wrap64(value) if kind == "radix" else value
