"""Each operand's way between its memory and the grid: how much moves, and how long that takes."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import product
from math import prod

import numpy as np

from meshloom.cost.matmul.homes import contention
from meshloom.cost.matmul.problem import Many, MatmulProblem, Tiling, Units
from meshloom.cost.matmul.runs import Runs
from meshloom.design.gemm_schedule import GemmSchedule


@dataclass(frozen=True)
class Flow:
    """Cycles for one whole pass over an operand: on each DRAM tier that it shares, on its busiest stream, and with
    nothing else moving. The last is longer than either where ragged tiles leave streams idle."""

    shared: dict[str, Many]
    own: Many
    alone: Many
    streams: Many
    dram_bytes: Many

    @cached_property
    def demand(self) -> dict[str, Many]:
        """The share of each tier's rate that its streams ask for."""
        return {tier: cycles / self.own for tier, cycles in self.shared.items()}

    @cached_property
    def own_on_dram(self) -> Many:
        """`own`, and 0 in a schedule where it does not touch the DRAM."""
        return self.own * (largest(0, *self.shared.values()) > 0)

    @cached_property
    def saturates(self) -> bool:
        """Whether its streams alone can fill the DRAM, in every schedule."""
        return bool(np.all(largest(0, *self.shared.values()) >= self.own))


def largest(*values: Many) -> Many:
    return reduce(np.maximum, values)


def shared_cycles(*parts: tuple[Flow, Many]) -> list[Many]:
    """Each DRAM tier's cycles for so many passes of each flow."""
    return _by_tier((flow.shared, passes) for flow, passes in parts)


def _by_tier(parts: Iterable[tuple[Mapping[str, Many], Many]]) -> list[Many]:
    sums: dict[str, Many] = {}
    for shared, factor in parts:
        for tier, cycles in shared.items():
            sums[tier] = sums[tier] + cycles * factor if tier in sums else cycles * factor
    return list(sums.values())


def together(*parts: tuple[Flow, Many]) -> Many:
    """Cycles to move so many passes of each flow at the same time."""
    parts = tuple(part for part in parts if not (isinstance(part[1], int) and part[1] == 0)) or parts
    cycles = largest(*shared_cycles(*parts), *(flow.alone * passes for flow, passes in parts))
    if len(parts) == 1 or all(flow.saturates for flow, _ in parts) or sum(bool(flow.shared) for flow, _ in parts) < 2:
        return cycles
    # Streams that together ask for more than the DRAM has are all slowed, and cannot catch up later. Those
    # that stay on the chip go on at their own pace.
    parts = tuple(part for part in parts if part[0].shared)
    needs = [flow.own_on_dram * passes for flow, passes in parts]
    contended = start = 0
    for end in _ascending(needs):
        asked = _by_tier((flow.demand, need >= end) for (flow, _), need in zip(parts, needs, strict=True))
        contended, start = contended + (end - start) * largest(1, *asked), end
    return np.maximum(cycles, contended)


def _ascending(values: list[Many]) -> list[Many]:
    """Each schedule's values in order. For so few, this is far quicker than `np.sort` across them."""
    ordered: list[Many] = []
    for value in values:
        for index, other in enumerate(ordered):
            ordered[index], value = np.minimum(other, value), np.maximum(other, value)
        ordered.append(value)
    return ordered


def _parts(size: int, tile: Many, share: Many) -> list[tuple[Many, Many]]:
    """For an axis's whole tiles and for its ragged one: their part of it, and the part that falls to the stream with
    the first `share` of every tile."""
    whole, rest = np.divmod(size, tile)
    return [(1 - rest / size, whole * np.minimum(share, tile) / size), (rest / size, np.minimum(share, rest) / size)]


def _flow(
    problem: MatmulProblem,
    s: GemmSchedule,
    bursts: Mapping[str, Many],
    axes: Sequence[list[tuple[Many, Many]]],
    boxes: Many,
    streams: Many,
) -> Flow:
    """The flow of the operands in `bursts`, which move in step. A stream moves so many `boxes` of each tile."""
    target = problem.target
    shared: dict[str, Many] = {}
    own, dram_bytes = [], 0
    for name, count in bursts.items():
        tier = problem.tiers[name]
        lanes = problem.move_lanes(problem.precision(name), s) if name in ("A", "B") else problem.store_lanes(s)
        own.append(float(np.prod(problem.windows[name].shape, dtype=float)) / lanes)
        if tier == "sram" or (name == "A" and problem.lines):
            own.append(count)
        else:
            size = count * float(target.drams[tier].burst_bytes)
            own.append(size / target.ag.bytes_per_cycle)
            shared[tier] = shared.get(tier, 0) + size / target.bytes_per_cycle(tier, write=name in problem.results)
            dram_bytes = dram_bytes + size
    parts = [(a * b, np.minimum(a * b, a_own * b_own * boxes)) for (a, a_own), (b, b_own) in product(*axes)]
    on_dram, on_one_stream = largest(0, *shared.values()), largest(*own)
    alone = sum(np.maximum(on_dram * part, on_one_stream * busiest) for part, busiest in parts)
    return Flow(shared, on_one_stream * sum(busiest for _, busiest in parts), alone, streams, dram_bytes)


def operand_runs(problem: MatmulProblem, s: GemmSchedule, tiling: Tiling) -> dict[str, Runs]:
    """Each operand in the boxes that one stream moves."""
    a_box, b_box = (s.a_share * s.block_m, s.chunk), (s.chunk, s.b_share * s.block_n)
    return {
        "A": Runs(problem, "A", *a_box, (tiling.tile_m, s.chunk)),
        "B": Runs(problem, "B", *b_box, (s.chunk, tiling.tile_n)),
        **{name: Runs(problem, name, *piece(s), (tiling.tile_m, tiling.tile_n)) for name in ("C", *problem.extras)},
    }


def piece(s: GemmSchedule) -> tuple[Many, Many]:
    """The rows and columns of results that one collector takes from a tile."""
    return s.gather_rows * s.a_streams * s.block_m, s.gather_cols * s.b_streams * s.block_n


def flows(
    problem: MatmulProblem, s: GemmSchedule, tiling: Tiling, units: Units, bursts: Mapping[str, Many]
) -> dict[str, Flow]:
    """The flows of A, B and C, from the bursts of one pass over each operand."""
    gemm, (rows, columns) = problem.gemm, piece(s)
    along_k = _parts(gemm.k, s.groups * s.chunk, s.chunk)
    a_axes = along_k, _parts(gemm.m, tiling.tile_m, s.a_share * s.block_m)
    b_axes = along_k, _parts(gemm.n, tiling.tile_n, s.b_share * s.block_n)
    c_axes = _parts(gemm.m, tiling.tile_m, rows), _parts(gemm.n, tiling.tile_n, columns)
    stored = {name: bursts[name] * contention(problem, s, tiling, units, name) for name in ("C", *problem.extras)}
    loaded = bursts["A"]
    if not problem.lines and (busiest := bursts.get("busiest")):
        loaded = busiest / prod(sum(own for _, own in axis) for axis in a_axes)
    elif not problem.lines:
        loaded = loaded * contention(problem, s, tiling, units, "A")
    return {
        "A": _flow(problem, s, {"A": loaded}, a_axes, 1, units.loaders["A"]),
        "B": _flow(problem, s, {"B": bursts["B"]}, b_axes, 1, units.loaders["B"]),
        "C": _flow(problem, s, stored, c_axes, units.pieces, units.stores),
    }


def fill_flow(problem: MatmulProblem, bands: Many, share: Many, bursts: Many) -> Flow:
    """The way from A's tier into its line buffers. That `share` of the bursts leaves the busiest unit."""
    target, tier, words = problem.target, problem.tiers["A"], problem.source_words("A")
    lanes = min(problem.options.lanes or words, target.lanes(problem.precision("A")))
    own = bursts * share * max(1, words / lanes)
    if tier == "sram":
        return Flow({}, own, own, bands, 0)
    size = bursts * float(target.drams[tier].burst_bytes)
    own, shared = np.maximum(own, size * share / target.ag.bytes_per_cycle), size / target.bytes_per_cycle(tier, False)
    return Flow({tier: shared}, own, np.maximum(own, shared), bands, size)


def fill_bursts(problem: MatmulProblem, bands: Many, blocks: Many) -> Many:
    """For one pass over A, in so many `blocks` for each band. Each band fetches its own halo."""
    assert problem.lines
    lines, gemm, words = problem.lines, problem.gemm, problem.source_words("A")
    fetched = lines.words(gemm.m) + (bands - 1) * lines.halo * (
        1 - np.minimum(0.5, lines.halo / lines.words(gemm.m) / 4)
    )
    return gemm.batch * lines.planes.size * (fetched / words + bands * blocks * 0.5)


def behind(loaders: Flow, fill: Flow, passes: Many) -> Flow:
    """A's flow, where each pass of the loaders takes so many `passes` of the fill."""
    shared = {tier: cycles * passes for tier, cycles in fill.shared.items()}
    own, alone = np.maximum(loaders.own, fill.own * passes), np.maximum(loaders.alone, fill.alone * passes)
    return Flow(shared, own, alone, fill.streams, fill.dram_bytes * passes)


def choose(condition: Many, first: Flow, second: Flow) -> Flow:
    """For each schedule, one flow or the other."""
    shared = {
        tier: np.where(condition, first.shared.get(tier, 0), second.shared.get(tier, 0))
        for tier in {*first.shared, *second.shared}
    }
    fields = (
        np.where(condition, getattr(first, name), getattr(second, name))
        for name in ("own", "alone", "streams", "dram_bytes")
    )
    return Flow(shared, *fields)
