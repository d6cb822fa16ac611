"""Raises a function to a graph. Its regular loop nests become operations, and the other statements calls."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from msgspec.structs import replace

from meshloom.analysis import variables
from meshloom.errors import Span
from meshloom.ir import walk
from meshloom.ir.affine import Affine, single
from meshloom.ir.function import Function, Returned
from meshloom.ir.graph import Call, Graph, Operation
from meshloom.ir.precision import Precision
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.tensor import Tensor
from meshloom.ir.walk import Body
from meshloom.transform.raising.nests import NestReader, RegionWrite
from meshloom.transform.raising.operations import OperationWriter
from meshloom.transform.raising.values import ElementPlace, NotRegular, RaisedValue, RaisedValues, Version
from meshloom.transform.unrolling import unroll


class Raised(NamedTuple):
    """`source` is the function, with the arguments that the graph has built in among its sizes. `declined` has the
    place and the reason for each run of statements that stays a call."""

    source: Function
    steps: list[Rewrite]
    declined: list[tuple[Span, str]]

    @property
    def graph(self) -> Graph:
        return self.steps[-1].graph


class _Kept(NamedTuple):
    """Statements that stay as they are, and the versions that they may read."""

    body: Body
    versions: frozenset[Version]


def raise_function(function: Function, ordered: bool, floats: Precision = Precision.Fp32, loops: int = 0) -> Raised:
    """With `ordered`, no float sum changes its order. `floats` is the format of the variables that become tensors.

    Loops round whole nests are unrolled if that leaves nothing unraised, and no more than so many `loops`.
    """
    fixed = variables.sizing(function)
    source = function.sized_by(fixed)
    first = raised = _raise(source, fixed, ordered, floats)
    steps: list[Rewrite] = []
    while raised.declined:
        calls = (node.callee for node in raised.graph.calls)
        kept = [statement for callee in calls if isinstance(callee, Function) for statement in callee.body]
        if not (step := unroll(raised.source, kept, loops)):
            return first
        steps.append(step)
        raised = _raise(step.function, fixed, ordered, floats)
    return Raised(source, [*steps, *raised.steps], [])


def _raise(function: Function, fixed: dict[str, int], ordered: bool, floats: Precision) -> Raised:
    values = RaisedValues(ordered)
    reader = NestReader(function, values, fixed)
    pieces, declined = _pieces(function, reader)
    writer = partial(OperationWriter, function, values, reader.sizes, floats)
    try:
        graph = _graph(function, _forwarded(pieces, values, reader), writer())
    except NotRegular as reason:
        graph, declined = _graph(function, [_Kept(function.body, frozenset())], writer()), [(reason.span, str(reason))]
    counts = Counter("contraction" if node.macs else "operation" for node in graph.operations)
    notes = tuple(f"{count} {noun}{'s' if count > 1 else ''} from {function.name}" for noun, count in counts.items())
    return Raised(function, [Rewrite("raising", graph, notes)], declined)


def _segments(function: Function) -> Iterator[Body]:
    """The body, cut wherever no variable carries a value from before the cut to after it."""
    live = [set(variables.returned(function))]
    for statement in reversed(function.body):
        live.append(variables.live_before([statement], live[-1]))
    start, assigned = 0, set[str]()
    for stop, (statement, after) in enumerate(zip(function.body, live[-2::-1], strict=True), 1):
        assigned.update(variables.assigned([statement]))
        if not assigned & after or stop == len(function.body):
            yield function.body[start:stop]
            start, assigned = stop, set()


def _pieces(function: Function, reader: NestReader) -> tuple[list[RegionWrite | _Kept], list[tuple[Span, str]]]:
    pieces, declined = list[RegionWrite | _Kept](), []
    segments = list(_segments(function))
    for number, body in enumerate(segments, 1):
        versions, known = dict(reader.versions), dict(reader.variables)
        try:
            writes = reader.read(body)
            if number == len(segments):
                returned = (name for name in variables.returned(function) if name in walk.writes(body))
                writes += [RegionWrite((name, 0), Affine(), reader.variable(name), body[-1].span) for name in returned]
            pieces += writes
        except NotRegular as reason:
            declined.append((reason.span if reason.span.line else body[-1].span, str(reason)))
            reader.variables = known
            reader.versions = {name: count + (name in variables.stored(body)) for name, count in versions.items()}
            kept = _Kept(body, frozenset(versions.items()))
            if pieces and isinstance(last := pieces[-1], _Kept):
                kept = _Kept(last.body + body, last.versions)
                pieces.pop()
            pieces.append(kept)
    return pieces, declined


def _reads(piece: RegionWrite | _Kept) -> frozenset[Version]:
    return piece.versions if isinstance(piece, _Kept) else piece.value.versions


def _forwarded(
    pieces: list[RegionWrite | _Kept], values: RaisedValues, reader: NestReader
) -> list[RegionWrite | _Kept]:
    """A region that is set and then updated, with nothing reading it in between, is written once."""
    readers = Counter(version for piece in pieces for version in _reads(piece))
    done: list[RegionWrite | _Kept | None] = []
    latest: dict[str, int] = {}
    for piece in pieces:
        if isinstance(piece, _Kept):
            latest = {}
        else:
            array = piece.version[0]
            if (at := latest.get(array)) is not None and isinstance(earlier := done[at], RegionWrite):
                unchanged = all(latest.get(name, -1) <= at for name, _ in earlier.value.versions)
                alone = readers[piece.version] == (piece.version in piece.value.versions)
                with suppress(NotRegular):
                    if unchanged and alone and (both := _combined(earlier, piece, values, reader)):
                        done[at], piece = None, both
            latest[array] = len(done)
        done.append(piece)
    return [piece for piece in done if piece]


def _combined(first: RegionWrite, then: RegionWrite, values: RaisedValues, reader: NestReader) -> RegionWrite | None:
    old, new = (sorted(write.address.terms, key=lambda term: term[1]) for write in (first, then))
    shapes = [[(reader.sizes[loop], stride) for loop, stride in terms] for terms in (old, new)]
    if shapes[0] != shapes[1] or first.address.const != then.address.const:
        return None
    set_to = values.renamed(
        first.value, {ours: single(theirs) for (ours, _), (theirs, _) in zip(old, new, strict=True)}
    )
    own = ElementPlace(then.version, then.address)
    value = values.mapped(then.value, lambda part: set_to if part.op == "element" and part.data == own else None)
    return None if then.version in value.versions else then._replace(version=first.version, value=value)


def _graph(function: Function, pieces: Sequence[RegionWrite | _Kept], writer: OperationWriter) -> Graph:
    nodes = list[Operation | Call]()
    tensors = {array.name: variables.as_tensor(function, array) for array in function.arrays}
    users = Counter(name for piece in pieces for name in _arrays(piece))
    private = {name for name, tensor in tensors.items() if tensor.role == "temporary" and users[name] == 1}
    for number, piece in enumerate(pieces):
        if isinstance(piece, _Kept):
            nodes.append(_call(function, piece.body, private, last=number == len(pieces) - 1))
            continue
        name = piece.version[0]
        if name not in tensors:
            precision = writer.floats if piece.value.kind == "float" else Precision.Int64
            tensors[name] = Tensor(name, precision, (1,), "output")
        for later in pieces[number + 1 :]:
            if isinstance(later, RegionWrite):
                for value in _about_to_change(later.value, piece.version):
                    writer.keep(value, later.span)
        writer.write(piece, tensors[name].precision)
        nodes += writer.operations
        writer.operations = []
    return Graph(function.name, (*tensors.values(), *writer.temporaries), tuple(nodes), function.scalars).pruned()


def _about_to_change(value: RaisedValue, version: Version) -> Iterator[RaisedValue]:
    """The folds of that version alone, and its elements outside those."""
    seen, pending = set(), [value]
    while pending:
        part = pending.pop()
        if version in part.versions and part not in seen:
            seen.add(part)
            if part.op == "element" or (part.op == "fold" and part.versions == {version}):
                yield part
            else:
                pending += part.args


def _arrays(piece: RegionWrite | _Kept) -> set[str]:
    if isinstance(piece, _Kept):
        return variables.accessed(piece.body)
    return {name for name, _ in (piece.version, *piece.value.versions)}


def _call(function: Function, body: Body, private: set[str], last: bool) -> Call:
    """An array that only these statements use stays their own, so that it need never leave the chip."""
    stored, touched = variables.stored(body), variables.accessed(body)
    arrays = tuple(
        array if array.name in private else replace(array, role="parameter", writes_through=array.name in stored)
        for array in function.arrays
        if array.name in touched
    )
    results = tuple(Returned(name) for name in variables.returned(function) if last and name in walk.writes(body))
    callee = Function(function.name, function.scalars, arrays, body, results, sizes=function.sizes)
    reads = {array.name: array.name for array in arrays if array.role == "parameter"}
    return Call(f"line {body[0].span.line}", callee, reads, {name: name for name in reads if name in stored})
