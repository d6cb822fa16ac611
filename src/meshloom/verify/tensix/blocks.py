"""What each core is fed and where its results go: the same block of C, from the right rows of A and columns of B."""

from itertools import product
from typing import NamedTuple

from meshloom.design.access import Affine
from meshloom.design.design import Stage
from meshloom.design.tensix import FP32_TERMS, TileRead, TileWrite, is_transposed
from meshloom.ir.precision import Precision
from meshloom.target.tensix import NETWORKS, TILE
from meshloom.verify.findings import Refuted, require
from meshloom.verify.iteration_domain import Domain
from meshloom.verify.tensix.cores import Subject, opening
from meshloom.verify.tensix.movement import SlotStream
from meshloom.verify.tensix.noc import Joined
from meshloom.verify.tiling import RepeatedBox, Stride

CountedLoops = tuple[tuple[str, int], ...]
"""The counter and the trip count of each loop, outermost first."""


class BlockStream(NamedTuple):
    """A stream of `buffer`, and the stage that reads or writes its tensor."""

    buffer: str
    stream: SlotStream
    stage: Stage


class Duty(NamedTuple):
    """What a core's compute engine must do: in each iteration of `blocks`, take a slot of `bias`, take a slot of `a`
    and of `b` in each iteration of `chunks`, and give `strips` slots of `out`."""

    blocks: CountedLoops
    chunks: CountedLoops
    strips: int
    a: str
    b: str
    bias: str | None
    out: str


def nest(domain: Domain) -> CountedLoops:
    require(not any(axis.start for axis in domain), "skips the first iterations of a loop that moves data")
    return tuple((axis.counter, axis.stop) for axis in domain)


def check_block(subject: Subject, flows: dict[str, BlockStream], joined: Joined) -> tuple[Duty, RepeatedBox]:
    """`flows` are one core's, by tensor. Gives its duty, and the part of C that it writes."""
    for tensor, flow in flows.items():
        _transfer(subject, tensor, flow)
    a, b, c = flows["A"], flows["B"], flows["C"]
    (height, depth), width = subject.tiles(a.buffer), subject.tiles(b.buffer)[1]
    loops, k = nest(a.stream.loops), subject.extents["A"][2]
    require(nest(b.stream.loops) == loops and subject.tiles(b.buffer)[0] == depth, "gets A and B in different chunks")
    blocks, chunks = (loops[:-1], loops[-1:]) if depth < k else (loops, ())
    chunk_count = chunks[0][1] if chunks else 1
    require(chunk_count == -(-k // depth), f"takes {chunk_count} chunks of {depth} tiles, and K has {k}")

    written = nest(c.stream.loops)
    strips, (strip_height, strip_width) = written[len(blocks) :], subject.tiles(c.buffer)
    count = strips[0][1] if strips else 1
    whole = (
        written[: len(blocks)] == blocks and len(strips) <= 1 and (count * strip_height, strip_width) == (height, width)
    )
    require(whole, "does not write each block as a column of strips")

    batch, row, a_k = _origin(a)
    b_batch, b_k, column = _origin(b)
    along_k = Affine(0, tuple((counter, depth) for counter, _ in chunks))
    require(a_k == b_k == along_k, "does not take each tile of K once, and the same of A as of B")
    strip_row = Affine(row.const, tuple(sorted((*row.terms, *((counter, strip_height) for counter, _ in strips)))))
    require(b_batch == batch and _origin(c) == [batch, strip_row, column], "writes another block of C than it is fed")
    for tensor, axis in (("A", 1), ("B", 0)):
        _padding(subject, flows[tensor], axis, chunk_count, depth)
    if bias := flows.get("bias"):
        terms = FP32_TERMS if bias.stream.spread and bias.stream.spread.split else 1
        require(terms == 1 or subject.gemm.precision("C") is Precision.Fp32, "splits a bias that is not fp32")
        fits = nest(bias.stream.loops) == blocks and subject.tiles(bias.buffer) == (terms, width)
        require(fits and _origin(bias) == [Affine(), Affine(), column], "is not fed the bias of its block's columns")

    used = sorted(counter for address in (batch, row, column) for counter, _ in address.terms)
    require(used == sorted(counter for counter, _ in blocks), "does not move to a new block of C in each iteration")
    repeats = tuple(
        Stride(stride, axis, dict(blocks)[counter])
        for axis, address in enumerate((batch, row, column))
        for counter, stride in address.terms
    )
    for tensor, flow in flows.items():
        _reachable(subject, tensor, flow, joined)
    duty = Duty(blocks, chunks, count, a.buffer, b.buffer, bias.buffer if bias else None, c.buffer)
    return duty, RepeatedBox((batch.const, row.const, column.const), (1, height, width), repeats)


def _transfer(subject: Subject, tensor: str, flow: BlockStream) -> None:
    op, gemm = flow.stream.transfer, subject.gemm
    require(isinstance(op, TileWrite if tensor == "C" else TileRead), f"moves {tensor} the wrong way")
    assert isinstance(op, TileRead | TileWrite)
    extent = subject.extents[tensor]
    require(op.limit == extent, f"clips {tensor} at {op.limit} tiles, and its edges are at {extent}")
    precision = next(buffer.precision for buffer in subject.phase.buffers if buffer.name == flow.buffer)
    require(precision is gemm.precision(tensor), f"keeps {tensor} in a buffer of another format")
    transposed = is_transposed(gemm, tensor)
    require(
        isinstance(op, TileWrite) or op.transposed == transposed, f"reads {tensor} in another order than it is stored"
    )
    require(bool(flow.stream.spread) == (tensor == "bias"), "must spread the bias, and nothing else, over its rows")
    require(flow.stream.zeroed is None or tensor in ("A", "B"), f"clears part of {tensor}")


def _origin(flow: BlockStream) -> list[Affine]:
    """With the run-time arguments put in, and in one form. No address wraps in the engine's 32 bits."""
    assert flow.stream.transfer is not None
    arguments, trip_counts = opening(flow.stage).arguments, dict(nest(flow.stream.loops))
    require(not arguments.keys() & trip_counts.keys(), "has a counter and an argument of one name")
    origin = []
    for address in flow.stream.transfer.origin:
        require(
            all(name in arguments or name in trip_counts for name, _ in address.terms), "addresses by an unknown name"
        )
        const = address.const + sum(arguments[name] * step for name, step in address.terms if name in arguments)
        terms = tuple(sorted(term for term in address.terms if term[0] in trip_counts))
        last = const + sum(step * trip_counts[name] for name, step in terms)
        require(const >= 0 and all(step > 0 for _, step in terms) and last < 2**31, "has an address that wraps")
        origin.append(Affine(const, terms))
    return origin


def _padding(subject: Subject, flow: BlockStream, axis: int, chunk_count: int, depth: int) -> None:
    stream, k = flow.stream, subject.gemm.k
    if stream.zeroed is None:
        require(k % TILE == 0, f"does not zero the K padding of buffer '{flow.buffer}'")
        return
    op, domain = stream.zeroed
    last_chunk = (
        (*stream.loops[:-1], stream.loops[-1]._replace(start=chunk_count - 1)) if chunk_count > 1 else stream.loops
    )
    assert isinstance(stream.transfer, TileRead)
    wanted = last_chunk, axis, k - (chunk_count - 1) * depth * TILE, stream.transfer.transposed
    exact = k % TILE and (domain, op.axis, op.length, op.transposed) == wanted
    require(exact, f"zeroes something other than the K padding of buffer '{flow.buffer}'")


def _reachable(subject: Subject, tensor: str, flow: BlockStream, joined: Joined) -> None:
    phase, unit = subject.phase, flow.stage.units[0]
    home = next((buffer for buffer in phase.buffers if buffer.name == tensor), None)
    if home is None:
        homes = [number for number, each in enumerate(phase.units) if each.kind == "bank"]
        require(len(homes) == len(subject.target.dram.banks), f"reaches {tensor} in only some of the DRAM banks")
    else:
        shard, trip_counts = (
            (home.shape[0], home.shape[1] // TILE, home.shape[2] // TILE),
            dict(nest(flow.stream.loops)),
        )
        counts, touched = [], []
        sides = (1, *subject.tiles(flow.buffer))
        for address, side, size, part in zip(_origin(flow), sides, subject.extents[tensor], shard, strict=True):
            stop = min(size, address.const + sum(step * (trip_counts[name] - 1) for name, step in address.terms) + side)
            counts.append(-(-size // part))
            touched.append(range(address.const // part, -(-stop // part)) if address.const < stop else range(0))
        homes = [home.units[(batch * counts[1] + row) * counts[2] + column] for batch, row, column in product(*touched)]
    network = NETWORKS[opening(flow.stage).noc]
    for other in homes:
        if other != unit and (other, unit, network, tensor == "C") not in joined:
            raise Refuted(f"has no net on {network} to the part of {tensor} in '{phase.units[other].name}'")
