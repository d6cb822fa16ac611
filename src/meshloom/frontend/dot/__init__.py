"""Reading a dataflow graph from DOT."""

import re
from pathlib import Path

from meshloom.errors import BadInput, Span
from meshloom.frontend.dot.distances import Arc, with_distances
from meshloom.frontend.dot.parser import DotAttributes, DotEdge, parse
from meshloom.ir.dataflow_graph import UNITS, DataflowGraph
from meshloom.ir.reading import read_text

MAX_BYTES = 2**20
MAX_DISTANCE = 64

_NO_OPERATION = re.compile(r"\\.|<[^<>]*>|[%@][\w.]+", re.DOTALL)
"""In a label: escapes such as \\N, tags and ports, and LLVM's names for values."""
_PART = "|".join(sorted((name for name in UNITS if len(name) > 2 or name in ("br", "or")), key=len, reverse=True))
_POSITION = re.compile(r"\(([0-9]{1,9})\)")
"""CGRA-Mapper starts a label with the operation's place in the program."""


def read_dot(path: Path) -> DataflowGraph:
    span = Span(str(path))
    nodes, edges = parse(read_text(path, MAX_BYTES), span.file)
    if not nodes:
        raise BadInput("the graph has no nodes", span)
    numbers = {name: number for number, name in enumerate(nodes)}
    operations = tuple(_operation(name, attributes) for name, attributes in nodes.items())
    arcs = [Arc(numbers[edge.tail], numbers[edge.head], _distance(edge, span)) for edge in edges]
    marks = [_POSITION.match(attributes.get("label", "")) for attributes in nodes.values()]
    order = [int(mark[1]) for mark in marks if mark] if all(marks) else range(len(nodes))
    return with_distances(DataflowGraph(path.stem, operations, (), tuple(nodes)), arcs, order, span)


def _distance(edge: DotEdge, span: Span) -> int | None:
    if (text := edge.attributes.get("distance")) is None:
        return None
    if not re.fullmatch(r"[0-9]{1,3}", text) or int(text) > MAX_DISTANCE:
        message = f"{edge.tail} -> {edge.head}: distance must be from 0 to {MAX_DISTANCE}, not '{text}'"
        raise BadInput(message, span._replace(line=edge.line))
    return int(text)


def _operation(name: str, attributes: DotAttributes) -> str:
    """The `opcode`; or else the first word of the label or the name that is an operation, or failing that any word."""
    label = _NO_OPERATION.sub(" ", attributes.get("label", ""))
    words = re.findall("[a-z]+", (attributes.get("opcode") or attributes.get("op") or f"{label} {name}").lower())
    known = (word for word in words if word in UNITS)
    return next(known, None) or next(filter(None, map(_fused, words)), words[0] if words else "op")


def _fused(word: str) -> str | None:
    """CGRA-Mapper puts a v before a vector operation, and runs the names of fused ones together."""
    if word in ("mac", "fmac", "fma"):
        return "mul+add" if word == "mac" else "fmul+fadd"
    parts = re.findall(f"v?({_PART})", word) if re.fullmatch(f"(?:v?(?:{_PART})){{1,4}}", word) else []
    return "+".join(parts) or None
