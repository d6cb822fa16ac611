"""The DOT language, as far as it says which nodes and edges a digraph has. It takes time in proportion to the text."""

import re
from collections.abc import Iterator
from itertools import pairwise, product
from typing import NamedTuple

from meshloom.errors import BadInput, Span

MAX_STATEMENTS = 8000
MAX_NESTING = 32
MAX_ATTRIBUTES = 256

DotAttributes = dict[str, str]

_KEYWORDS = ("strict", "graph", "digraph", "subgraph", "node", "edge")
_TOKEN = re.compile(
    r"""(?:\s|//[^\n]*|/\*.*?\*/|\#[^\n]*)*+
    (?: (?P<mark>->|--|[{}\[\]=;,:+<]) | "(?P<quoted>(?:[^"\\]|\\.)*+)"
      | (?P<word>-?(?:[\w.]|[^\x00-\x7f\s])++) | (?P<end>\Z) | (?P<other>.) )""",
    re.VERBOSE | re.DOTALL,
)
_ANGLE = re.compile("[<>]")


class DotEdge(NamedTuple):
    tail: str
    head: str
    attributes: DotAttributes
    line: int


class _DotToken(NamedTuple):
    """`kind` is "id", "end", a keyword or a mark. `at` is where it starts in the text."""

    kind: str
    text: str
    at: int
    line: int


def parse(text: str, file: str) -> tuple[dict[str, DotAttributes], list[DotEdge]]:
    """The nodes in the order that they are first named, and the edges."""
    parser = _DotParser(text, file)
    parser.digraph()
    return parser.nodes, parser.edges


def _tokens(text: str) -> Iterator[_DotToken]:
    position, counted, line = 0, 0, 1
    while found := _TOKEN.match(text, position):
        group = found.lastgroup or ""
        kind, value, at, position = group, found[group], found.start(group), found.end()
        line, counted = line + text.count("\n", counted, at), at
        if group == "word":
            kind = value.lower() if value.lower() in _KEYWORDS else "id"
        elif group == "quoted":
            kind, value = "id", value.replace("\\\n", "").replace('\\"', '"')
        elif value == "<" and (end := _html_end(text, at)):
            kind, value, position = "id", text[at + 1 : end - 1], end
        elif group == "mark":
            kind = value
        yield _DotToken(kind, value, at, line)


def _html_end(text: str, start: int) -> int | None:
    depth = 0
    for angle in _ANGLE.finditer(text, start):
        depth += 1 if angle[0] == "<" else -1
        if not depth:
            return angle.end()
    return None


class _DotParser:
    def __init__(self, text: str, file: str) -> None:
        self.nodes: dict[str, DotAttributes] = {}
        self.edges: list[DotEdge] = []
        self._text, self._file, self._tokens = text, file, _tokens(text)
        self._token = next(self._tokens)

    def digraph(self) -> None:
        self._accept("strict")
        if self._token.kind != "graph":
            self._expect("digraph")
            self._accept("id")
            self._block({"node": {}, "edge": {}, "graph": {}}, 1)
        if self._token.kind in ("strict", "graph", "digraph"):
            raise self._error("the file must hold exactly one digraph")
        self._expect("end")

    def _block(self, inherited: dict[str, DotAttributes], depth: int) -> list[str]:
        """Reads the statements between braces, and gives the nodes that they name."""
        if depth > MAX_NESTING:
            raise self._error(f"braces nest deeper than the limit of {MAX_NESTING}")
        self._expect("{")
        defaults, named = dict(inherited), list[str]()
        while not self._accept("}"):
            if (kind := self._token.kind) in defaults:
                self._expect(kind)
                defaults[kind] = self._attributes(defaults[kind])
            elif not self._accept(";"):
                named += self._statement(defaults, depth)
        return list(dict.fromkeys(named))

    def _statement(self, defaults: dict[str, DotAttributes], depth: int) -> list[str]:
        line, first = self._token.line, self._id() if self._token.kind == "id" else None
        if first is not None and self._accept("="):
            self._id()
            return []
        groups = [self._group(first, defaults, depth)]
        while self._accept("->"):
            groups.append(self._group(self._id() if self._token.kind == "id" else None, defaults, depth))
        attributes = self._attributes(defaults["edge"] if groups[1:] else {})
        for tails, heads in pairwise(groups):
            self._make_room(len(tails) * len(heads))
            self.edges += [DotEdge(tail, head, attributes, line) for tail, head in product(tails, heads)]
        for name in groups[0] if first is not None and not groups[1:] else ():
            self.nodes[name] = self._limited(self.nodes[name] | attributes)
        return [name for group in groups for name in group]

    def _group(self, first: str | None, defaults: dict[str, DotAttributes], depth: int) -> list[str]:
        """One end of an edge: a subgraph, or nodes with commas between, of which the `first` has been read."""
        if first is None:
            if self._accept("subgraph"):
                self._accept("id")
            return self._block(defaults, depth + 1)
        names = [first]
        while self._token.kind in (":", ","):
            if self._accept(":"):
                self._id()  # a port
            elif self._accept(","):
                names.append(self._id())
        for name in names:
            self._make_room(name not in self.nodes)
            self.nodes.setdefault(name, defaults["node"])
        return names

    def _attributes(self, defaults: DotAttributes) -> DotAttributes:
        found = {}
        while self._accept("["):
            while not self._accept("]"):
                key = self._id()
                found[key] = self._id() if self._accept("=") else ""
                if self._token.kind in (",", ";"):
                    self._expect(self._token.kind)
        return self._limited(defaults | found) if found else defaults

    def _limited(self, attributes: DotAttributes) -> DotAttributes:
        if len(attributes) > MAX_ATTRIBUTES:
            raise self._error(f"a node or an edge has more than the limit of {MAX_ATTRIBUTES} attributes")
        return attributes

    def _make_room(self, more: int) -> None:
        if len(self.nodes) + len(self.edges) + more > MAX_STATEMENTS:
            raise self._error(f"the graph is over the limit of {MAX_STATEMENTS:,} nodes and edges")

    def _id(self) -> str:
        parts = [self._expect("id")]
        while self._accept("+"):
            parts.append(self._expect("id"))
        return "".join(parts)

    def _accept(self, kind: str) -> bool:
        if found := self._token.kind == kind:
            self._token = next(self._tokens)
        return found

    def _expect(self, kind: str) -> str:
        token = self._token
        if not self._accept(kind):
            raise self._error("not valid DOT at " + ("the end" if token.kind == "end" else f"'{token.text[:40]}'"))
        return token.text

    def _error(self, message: str) -> BadInput:
        token = self._token
        return BadInput(message, Span(self._file, token.line, token.at - self._text.rfind("\n", 0, token.at)))
