"""A product's blocking as a program config of `ttnn.matmul`, for those who keep ttnn's own kernels."""

from meshloom.design.tensix import TensixSchedule
from meshloom.ir.gemm import Gemm
from meshloom.ir.rounding import ceil_div
from meshloom.target.tensix import tiles


def program_config(gemm: Gemm, schedule: TensixSchedule) -> str | None:
    """Python text. None where ttnn's multicast kernels cannot follow: they take no integers, and no batch spread over
    teams. Their chunk must divide K, so it is the longest that does and is within the schedule's."""
    if schedule.teams > 1 or not schedule.accumulator.is_float:
        return None
    (rows, columns), (height, width), depth = schedule.split, schedule.block, tiles(gemm.k)
    fields: dict[str, object] = {
        "compute_with_storage_grid_size": schedule.team[::-1],
        "in0_block_w": max(chunk for chunk in range(1, schedule.chunk + 1) if not depth % chunk),
        "out_subblock_h": schedule.subblock[0],
        "out_subblock_w": schedule.subblock[1],
        "out_block_h": height,
        "out_block_w": width,
        "per_core_M": ceil_div(tiles(gemm.m), rows * height) * height,
        "per_core_N": ceil_div(tiles(gemm.n), columns * width) * width,
    }
    folded = schedule.split != schedule.team
    fields |= {"mcast_in0": rows == 1} if folded else {"transpose_mcast": False}
    fields |= {"fuse_batch": False, "fused_activation": "ttnn.UnaryOpType.RELU" if gemm.relu else None}
    arguments = ", ".join(f"{name}={value}" for name, value in fields.items())
    return f"ttnn.MatmulMultiCoreReuseMultiCast{'1D' * folded}ProgramConfig({arguments})"
