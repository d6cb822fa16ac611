"""Fits a preset's [runtime] table to published runs of language models and of collectives, and prints the errors.

    python benchmarks/fit_runtime.py wormhole|sn40l

Each model is also left out in turn, and predicted by a fit to the others from the same first guesses.
"""

import sys
from collections.abc import Callable
from functools import partial
from math import log, sqrt
from typing import NamedTuple

import numpy as np
from inputs import DATA, published_rows
from msgspec.structs import asdict, replace

import meshloom
from meshloom.cost.collectives import estimate
from meshloom.ir.collective import Collective
from meshloom.ir.precision import Precision
from meshloom.ir.workload import Options
from meshloom.language_models.timing import ModelClock, collective_us
from meshloom.mapping.collectives import map_collective
from meshloom.pipeline.graphs.parts import MappedPart
from meshloom.target.system import VendorRuntime

SHARES = ("streaming", "multiplying", "link_share")

# The constants that are fitted, each with its first guess. The others stay as the preset has them.
OF_LINKS = {"collective_us": 3, "step_us": 1, "copy_ns": 0.1, "link_share": 0.9}
OF_MODELS = {
    "wormhole": {
        "dispatch_us": 10,
        "product_tmacs": 10,
        "score_ps": 10,
        "position_ns": 10,
        "readback_ns": 1,
        "logit_ns": 1,
        "first_token_us": 10_000,
    },
    "sn40l": {"streaming": 0.9},  # One model on one system cannot tell more than one constant apart.
}

DISPATCH_US, DISPATCH_PULL = sqrt(3 * 23), 0.01
"""Tenstorrent measured 3 to 23 us between launches. Runs of one model cannot tell that from the host's time, so the fit
is drawn to the middle of the range: missing it by a factor of e costs as much as this mean error."""
FIRST_TOKEN_WEIGHT = 0.5
"""The first token's aim is twice as wide, and its measurements repeat only to 10 or 20%."""
SMOOTH = 0.02
"""Errors under this count by their squares."""


class Run(NamedTuple):
    """`time` is a function of the runtime."""

    time: Callable[[VendorRuntime], float]
    measured: float
    weight: float = 1


def fitted(base, guesses, runs):
    """Lowers the mean relative error, by damped and reweighted Gauss-Newton steps on the constants' logarithms."""
    names, weights = list(guesses), np.array([run.weight for run in runs]) / len(runs)
    highest = np.array([0 if name in SHARES else np.inf for name in names])
    pull = DISPATCH_PULL * np.array([name == "dispatch_us" for name in names])

    def runtime(logs, digits=17):
        return replace(base, **{name: float(f"{x:.{digits}g}") for name, x in zip(names, np.exp(logs), strict=True)})

    def loss(logs):
        return weights @ np.hypot(errors(runtime(logs), runs), SMOOTH) + pull @ (logs - log(DISPATCH_US)) ** 2

    logs, damping = np.log(list(guesses.values())), 1e-2
    while damping < 1e3:
        misses = errors(runtime(logs), runs)
        slopes = np.array([misses - errors(runtime(logs - step), runs) for step in 1e-3 * np.eye(len(names))]) / 1e-3
        weighted = slopes * weights / np.hypot(misses, SMOOTH)
        gradient = weighted @ misses + 2 * pull * (logs - log(DISPATCH_US))
        free = (logs < highest) | (gradient > 0)
        curvature = (weighted @ slopes.T + np.diag(2 * pull)) * np.outer(free, free) + damping * np.eye(len(names))
        tried = np.minimum(logs - np.linalg.solve(curvature, gradient * free).clip(-0.5, 0.5), highest)
        logs, damping = (tried, damping / 2) if loss(tried) < loss(logs) - 1e-7 else (logs, damping * 5)
    return runtime(logs, 3)


def errors(constants, runs):
    return np.array([time(constants) / measured - 1 for time, measured, _ in runs])


def summary(label, found):
    print(f"{label}: {len(found)} runs, {np.abs(found).mean():.1%} in the mean, {np.abs(found).max():.1%} at worst")


def collectives(rows, chip):
    for row in rows:
        kind, chips = row["op"].replace("_", "-"), int(row["chips"])
        if row["chip"] == chip and kind in ("all-reduce", "all-gather"):
            links = {"gbps": float(row["link_gb_s"]), "links": int(row["links_per_hop"])}
            links["ring_chips"] = 3 if row["topology"] == "ring" else 1000
            target = meshloom.load_target(chip, {f"interconnect.{key}": value for key, value in links.items()})
            work = Collective(kind, chips, int(row["tensor_bytes"]) // 2, Precision.Bf16, Precision.Bf16, "fadd", 1)
            design = map_collective(work, target, Options())
            part = MappedPart(design, estimate(design))
            yield Run(lambda constants, part=part: collective_us(part, constants), float(row["time_us"]))


def models(rows, chip):
    """Each run's model, what was measured, and the run. The SN40L's batches are left out: no roofline explains them."""
    for row in rows:
        if row["chip"] == chip and (chip == "wormhole" or row["batch"] == "1"):
            formats = {"gate_up": row["ff1_ff3"], "down": row["ff2"], "weights": row["attn_weights"], "kv": row["kv"]}
            sizes = {
                "chips": row["chips"],
                "batch": row["batch"],
                "prompt": row["prompt_len"],
                "generate": row["output_len"],
            }
            designs = meshloom.llm(
                DATA / f"llm/{row['model']}.json",
                chip,
                dtype={name: each for name, each in formats.items() if each},
                as_vendor=True,
                **{name: int(each) for name, each in sizes.items()},
            ).designs
            yield row, "token", Run(partial(time_us, ModelClock.decode, designs), 1e6 / float(row["tok_s_user"]))
            if row["ttft_ms"]:
                first = partial(time_us, ModelClock.prefill, designs)
                yield row, "first", Run(first, 1e3 * float(row["ttft_ms"]), FIRST_TOKEN_WEIGHT)


def time_us(phase, designs, runtime):
    return phase(ModelClock(designs, runtime)).time_us


def main(chip):

    constants = meshloom.load_target(chip).runtime
    if exchanges := list(collectives(published_rows("tenstorrent_collectives.csv"), chip)):
        constants = fitted(constants, OF_LINKS, exchanges)
        summary("collectives", errors(constants, exchanges))
    measured = list(models(published_rows("llm.csv"), chip))
    constants = fitted(constants, OF_MODELS[chip], [run for *_, run in measured])
    for row, kind, run in measured:
        print(*list(row.values())[:8], kind, f"{errors(constants, [run])[0]:+.0%}")
    for left_out in [None, *dict.fromkeys(row["model"] for row, *_ in measured)]:
        if others := [run for row, _, run in measured if row["model"] != left_out]:
            refitted = fitted(constants, OF_MODELS[chip], others)
            for kind in dict.fromkeys(kind for _, kind, _ in measured):
                runs = [run for row, each, run in measured if each == kind and left_out in (None, row["model"])]
                found = errors(refitted, runs)
                label = "tokens a second" if kind == "token" else "first token"
                summary(
                    label + f", {left_out} left out" * bool(left_out), 1 / (1 + found) - 1 if kind == "token" else found
                )
    print(
        "\n[runtime]",
        *(f"{name} = {value}" for name, value in asdict(constants).items() if name != "fuses"),
        sep="\n",
    )


if __name__ == "__main__":
    if len(sys.argv) != 2 or sys.argv[1] not in OF_MODELS:
        raise SystemExit(__doc__)
    main(sys.argv[1])
