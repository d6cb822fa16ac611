"""What a schedule keeps in each core's L1."""

from math import prod
from typing import NamedTuple

from meshloom.cost.tensix.problem import TensixProblem
from meshloom.design.tensix import Pair, TensixSchedule, Triple
from meshloom.ir.precision import Precision
from meshloom.ir.rounding import ceil_div, even_cut
from meshloom.target.tensix import tile_bytes

MAX_SIDE = 128


class CircularBuffer(NamedTuple):
    """A circular buffer of `depth` slots, each `shape` tiles."""

    precision: Precision
    shape: Pair
    depth: int


def circular_buffers(problem: TensixProblem, schedule: TensixSchedule) -> dict[str, CircularBuffer]:
    """Results leave in strips one subblock high. Where the packer can add in C's own format, "out" holds the whole
    block and there is no second buffer for the sums."""
    (height, width), chunk = schedule.block, schedule.chunk
    rounds, down, across, chunks = problem.trip_counts(schedule)
    blocks = rounds * down * across
    copies = min(2, blocks * chunks)
    strip, strips = (schedule.subblock[0], width), height // schedule.subblock[0]
    found = {
        "a": CircularBuffer(problem.a, (height, chunk), copies),
        "b": CircularBuffer(problem.b, (chunk, width), copies),
    }
    if problem.bias:
        found["bias_row"] = CircularBuffer(problem.c, (schedule.bias_terms, width), min(2, blocks))
    if problem.transpose_a:
        found["a_upright"] = CircularBuffer(problem.multiplied_a, (height, chunk), 1)
    if schedule.carry == "reload":
        found["sums"] = CircularBuffer(schedule.accumulator, schedule.subblock, strips * width // schedule.subblock[1])
    elif problem.finishes(schedule.carry, schedule.accumulator):
        found["sums"] = CircularBuffer(schedule.accumulator, strip, strips)
    in_place = schedule.carry == "packer" and "sums" not in found
    found["out"] = CircularBuffer(problem.c, strip, strips if in_place else min(schedule.out_strips, strips))
    return found


def shards(problem: TensixProblem, schedule: TensixSchedule) -> dict[str, Triple]:
    """The logical shard of each tensor in L1. Tensors are cut as the work is, and along K by the team's other side."""
    rounds, down, across, _ = problem.trip_counts(schedule)
    (rows, columns), (height, width) = schedule.split, schedule.block
    m, n = min(problem.m, down * height), min(problem.n, across * width)
    every = {
        "A": (rounds, m, ceil_div(problem.k, columns)),
        "B": (rounds, ceil_div(problem.k, rows), n),
        "C": (rounds, m, n),
        "bias": (1, 1, n),
    }
    return {name: shard for name, shard in every.items() if name in problem.sharded}


def even_sides(length: int) -> set[int]:
    """The sides of blocks, up to `MAX_SIDE` tiles, that cut a core's share evenly."""
    return {even_cut(length, side) for side in range(1, min(length, MAX_SIDE) + 1)}


def semaphores(problem: TensixProblem, split: Pair) -> int:
    """Two for each buffer that is multicast."""
    rows, columns = split
    return 2 * ((columns > 1) + (rows > 1) * (1 + problem.bias))


def l1_bytes(problem: TensixProblem, schedule: TensixSchedule, buffers: dict[str, CircularBuffer]) -> int:
    total = sum(prod(shape) * depth * tile_bytes(precision) for precision, shape, depth in buffers.values())
    if problem.sharded:
        total += sum(
            prod(shard) * tile_bytes(problem.precision(name)) for name, shard in shards(problem, schedule).items()
        )
    return total
