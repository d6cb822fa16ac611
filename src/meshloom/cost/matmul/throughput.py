"""How fast tiles follow one another, given the depths of the buffers and the changes of panel."""

from typing import NamedTuple

import numpy as np

from meshloom.cost.matmul.flows import largest, together
from meshloom.cost.matmul.plan import ProductPlan
from meshloom.cost.matmul.problem import Many


class CreditLoop(NamedTuple):
    """A buffer's blocks for a tile, its depth, a credit's round trip, and the compute for a block."""

    blocks: Many
    depth: Many
    round_trip: Many
    step: Many


class Pace:
    """A buffer of depth d passes d blocks in a credit's round trip.

    It does not keep the plan, which keeps it: in a cycle, the arrays of both would wait for the garbage collector."""

    def __init__(self, plan: ProductPlan) -> None:
        self._tile, self._results, self._funnel = plan.tile, plan.s.c_depth, plan.slowest_funnel
        self._loops = [loop for loop in _credit_loops(plan) if np.any(loop.round_trip > loop.depth * loop.step)]

    def cycles(self, tiles: Many, started: bool = False) -> Many:
        """For so many tiles, from the end of the tile before, or if `started` from the arrival of the first block."""
        paces = [tiles * self._tile, (tiles - self._results) * self._funnel]
        for blocks, depth, round_trip, step in self._loops:
            rounds = np.floor(np.maximum(0, tiles * blocks - started) / depth + 1e-9)
            paces.append(paces[0] + rounds * (round_trip - depth * step))
        return largest(*paces)


def _credit_loops(plan: ProductPlan) -> list[CreditLoop]:
    s, tiling, latency = plan.s, plan.tiling, plan.latency
    storing = together((plan.result, 1 / tiling.tiles))
    loops = []
    for feed in (plan.outer, plan.inner):
        blocks = feed.blocks / tiling.tiles
        rest = feed.latency + feed.held * plan.step + latency.spill + latency.credit
        # Once a tile, a store's many streams crowd a load out.
        crowded = together((feed.flow, feed.total / feed.blocks), (plan.result, 1 / tiling.tiles)) + rest
        usual = np.maximum(feed.block_cycles + rest, feed.depth * plan.tile / blocks)
        round_trip = usual + np.maximum(0, crowded - usual) * np.minimum(1, feed.depth / blocks)
        unhindered = (s.keeps & (feed is plan.outer)) | (feed.blocks <= feed.depth)
        loops.append(CreditLoop(blocks, feed.depth, np.where(unhindered, 0, round_trip), plan.tile / blocks))
    round_trip = (
        plan.last_step
        + latency.product
        + latency.credit
        + np.where(s.funnels, plan.slowest_funnel, storing + latency.store)
    )
    return [*loops, CreditLoop(1, s.c_depth, round_trip, plan.tile)]


def panel_stall(plan: ProductPlan) -> Many:
    """What the multipliers lose at each change of a kept panel."""
    s, tiling, latency, outer, inner = plan.s, plan.tiling, plan.latency, plan.outer, plan.inner
    slots, back = s.panel * tiling.chunks, latency.load + latency.spill + latency.credit
    panel = plan.one / tiling.panels
    sweep_inner, sweep_result = plan.one / tiling.streamed, panel / tiling.streamed
    sweep = s.panel * plan.tile
    # With one set of slots, the next panel comes in as the last sweep frees them and the first one needs them.
    # Further slots take a part of it early, and leave only the rest to come `late`.
    sweeps = 2 * (1 - 1 / slots)
    late = np.clip(2 - outer.depth / slots, 0, 1)
    refill = plan.move(panel * late, sweep_inner * sweeps, sweep_result * sweeps) + back - sweeps * sweep
    refill = np.maximum(refill, outer.block_cycles + back - (outer.depth - 1) * plan.step)
    # With two sets it comes in early, and takes its share of the bandwidth from the sweeps meanwhile.
    beside = np.minimum(panel, sweep_inner * inner.flow.own / outer.flow.own)
    crowded = plan.move(beside, sweep_inner, sweep_result) - sweep
    prefetch = np.minimum(panel / beside, tiling.streamed) * crowded
    # But a set is refilled only once it is free, so two panels take at least the round trip of one.
    own, whole = panel * outer.flow.own, tiling.streamed * sweep
    loading = plan.move(panel, np.minimum(plan.one, own / inner.flow.own), np.minimum(panel, own / plan.result.own))
    refill = np.maximum(0, refill) + (1 - late) * np.maximum(0, prefetch)
    round_trip = whole + loading + back - sweeps * sweep
    prefetch = np.maximum(prefetch, round_trip / np.maximum(1, outer.depth // slots) - whole)
    return s.keeps * np.maximum(0, np.where(outer.depth < 2 * slots, refill, prefetch))
