"""Reading a dataflow graph from DOT."""

import re
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from itertools import accumulate, product
from pathlib import Path
from typing import Any

from meshloom import progress
from meshloom.errors import BadInput, Span
from meshloom.ir.dataflow_graph import UNITS, DataflowGraph, Dependence
from meshloom.ir.reading import read_text

MAX_BYTES = 2**20
MAX_STATEMENTS = 8000
MAX_NESTING = 3
"""The parser's time doubles and more with each level of braces."""
MAX_DISTANCE = 64

_QUOTED_OR_COMMENT = re.compile(r'"(?:[^"\\]|\\.)*"|//[^\n]*|/\*.*?\*/', re.DOTALL)
_PORT = re.compile(r'(?s)("(?:[^"\\]|\\.)*"|[^:]*).*')
_NO_OPERATION = re.compile(r"\\.|<[^<>]*>|[%@][\w.]+", re.DOTALL)
"""In a label: escapes such as \\N, tags and ports, and LLVM's names for values."""

Attributes = dict[str, str]


def read_dot(path: Path) -> DataflowGraph:
    """An edge crosses as many iterations as its `distance`; without one, an edge into a phi, or from a node to itself,
    crosses one."""
    span = Span(str(path))
    nodes: dict[str, Attributes] = {}
    arrows: list[tuple[str, str, Attributes]] = []
    parsed = _parse(read_text(path, MAX_BYTES), span).obj_dict
    _collect(parsed, {"node": {}, "edge": {}, "graph": {}}, nodes, arrows, span)
    if not nodes:
        raise BadInput("the graph has no nodes", span)
    numbers = {name: number for number, name in enumerate(nodes)}
    operations = tuple(_operation(name, attributes) for name, attributes in nodes.items())
    edges = []
    for tail, head, attributes in arrows:
        distance = attributes.get("distance", "1" if operations[numbers[head]] == "phi" or tail == head else "0")
        if not re.fullmatch(r"[0-9]{1,3}", distance) or int(distance) > MAX_DISTANCE:
            raise BadInput(f"{tail} -> {head}: distance must be from 0 to {MAX_DISTANCE}, not '{distance}'", span)
        edges.append(Dependence(numbers[tail], numbers[head], int(distance)))
    graph = DataflowGraph(path.stem, operations, tuple(dict.fromkeys(edges)), tuple(nodes))
    _check_acyclic(graph, span)
    return graph


def _check_size(statements: int, span: Span) -> None:
    if statements > MAX_STATEMENTS:
        raise BadInput(f"the graph is over the limit of {MAX_STATEMENTS:,} nodes and edges", span)


def _parse(text: str, span: Span) -> Any:
    import pyparsing
    from pydot import dot_parser

    bare = _QUOTED_OR_COMMENT.sub("", text)
    if max(accumulate(1 if brace == "{" else -1 for brace in re.findall("[{}]", bare)), default=0) > MAX_NESTING:
        raise BadInput(f"braces nest deeper than the limit of {MAX_NESTING}", span)
    _check_size(max(len(re.findall(r"->|\[", bare)), len(re.findall(r"\w+", bare)) // 8), span)
    try:
        with progress.step(f"reading {span.file}"):
            graphs = list(dot_parser.GraphParser.parser.parse_string(text, parse_all=True))
    except pyparsing.ParseBaseException as error:
        found = f"not valid DOT at {error.found or 'the end'}"
        raise BadInput(found, Span(span.file, error.lineno, error.column)) from None
    except RecursionError:
        raise BadInput("a label nests too deeply", span) from None
    if len(graphs) != 1 or graphs[0].get_type() != "digraph":
        raise BadInput("the file must hold exactly one digraph", span)
    return graphs[0]


def _collect(
    graph: Any,
    inherited: dict[str, Attributes],
    nodes: dict[str, Attributes],
    arrows: list[tuple[str, str, Attributes]],
    span: Span,
) -> list[str]:
    """Adds a graph's statements in their order, and gives the nodes that it names."""
    named: list[str] = []
    defaults = {kind: dict(attributes) for kind, attributes in inherited.items()}

    def ends(point: Any) -> list[str]:
        if not isinstance(point, str):
            return _collect(point, defaults, nodes, arrows, span)
        name = _unquoted(_PORT.sub(r"\1", point, count=1))
        nodes.setdefault(name, dict(defaults["node"]))
        return [name]

    for statement in sorted(_statements(graph), key=lambda statement: statement.get("sequence") or 0):
        attributes = {key: _unquoted(value or "") for key, value in statement["attributes"].items()}
        if statement["type"] == "edge":
            tails, heads = map(ends, statement["points"])
            _check_size(len(arrows) + len(tails) * len(heads), span)
            arrows += [(tail, head, defaults["edge"] | attributes) for tail, head in product(tails, heads)]
            named += tails + heads
        elif statement["type"] != "node":
            named += ends(statement)
        elif statement["name"] in defaults:
            defaults[statement["name"]] |= attributes
        else:
            named += ends(statement["name"])
            nodes[named[-1]] |= attributes
    return list(dict.fromkeys(named))


def _statements(graph: Any) -> Iterator[Any]:
    for kind in ("nodes", "edges", "subgraphs"):
        for statements in graph[kind].values():
            yield from statements


def _unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] == '"' else text


def _operation(name: str, attributes: Attributes) -> str:
    """The `opcode`; or else the first word of the label or the name that is an operation, or failing that any word."""
    label = attributes.get("label", "")
    label = _NO_OPERATION.sub(" ", label[1:-1] if label.startswith("<") and label.endswith(">") else label)
    words = re.findall("[a-z]+", (attributes.get("opcode") or f"{label} {name}").lower())
    return str(next((word for word in words if word in UNITS), words[0] if words else "op"))


def _check_acyclic(graph: DataflowGraph, span: Span) -> None:
    order: TopologicalSorter[int] = TopologicalSorter()
    for edge in graph.edges:
        if not edge.distance:
            order.add(edge.consumer, edge.producer)
    try:
        order.prepare()
    except CycleError as error:
        cycle = " -> ".join(map(graph.label, error.args[1]))
        raise BadInput(
            f"{cycle} is a cycle within one iteration; lead it through a phi, or set a distance", span
        ) from None
