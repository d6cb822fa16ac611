"""Fits a preset's [runtime] table to published runs of language models and of collectives, and prints the errors.

    python benchmarks/fit_runtime.py wormhole|sn40l

A time is linear in the constants, or in their inverses where they are shares. The fit lowers the mean relative error,
by reweighted least squares. Each model is also left out in turn, and predicted from the others.
"""

import csv
import sys
from pathlib import Path

import numpy as np
from msgspec.structs import asdict

import meshloom
from meshloom.cost.collectives import estimate
from meshloom.ir.collective import Collective
from meshloom.ir.precision import Precision
from meshloom.ir.workload import Options
from meshloom.language_models.timing import ModelClock, collective_us
from meshloom.mapping.collectives import map_collective
from meshloom.pipeline.graphs.parts import MappedPart
from meshloom.target.system import VendorRuntime

DATA = Path(__file__).parent / "data"
SHARES = ("streaming", "multiplying", "link_share")
OF_LINKS = ("collective_us", "step_us", "copy_ns", "link_share")
OF_MODELS = ("streaming", "multiplying", "dispatch_us", "host_us", "logit_ns", "first_token_us")


def runtime(base, names, values):
    own = {name: 1 / value if name in SHARES else value for name, value in zip(names, values, strict=True)}
    return VendorRuntime(**asdict(base) | own)


def fitted(base, names, runs):
    """`runs` pairs a function from a runtime to a time with the measured time. No kernel is faster than ours."""
    least = np.array([float(name in SHARES) for name in names])
    start = np.array([time(runtime(base, names, least)) / measured for time, measured in runs])
    steps = [runtime(base, names, least + step) for step in np.eye(len(names))]
    slopes = np.array([[time(step) / measured for step in steps] for time, measured in runs]) - start[:, None]
    extra = np.zeros(len(names))
    for _ in range(10_000):
        weights = 1 / np.maximum(np.abs(1 - start - slopes @ extra), 0.02)
        for at, column in enumerate(slopes.T):
            if column.any():
                step = (weights * column) @ (1 - start - slopes @ extra) / ((weights * column) @ column)
                extra[at] = max(0, extra[at] + step)
    return runtime(base, names, [float(f"{each:.3g}") for each in least + extra])


def errors(constants, runs):
    return np.array([time(constants) / measured - 1 for time, measured in runs])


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
            yield lambda constants, part=part: collective_us(part, constants), float(row["time_us"])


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
            token_us = 1e6 / float(row["tok_s_user"])
            yield row, "token", (lambda each, designs=designs: ModelClock(designs, each).decode().time_us, token_us)
            if row["ttft_ms"]:
                first_us = 1e3 * float(row["ttft_ms"])
                yield (
                    row,
                    "first",
                    (lambda each, designs=designs: ModelClock(designs, each).prefill().time_us, first_us),
                )


def main(chip):
    def table(name):
        return list(csv.DictReader((DATA / "published" / name).read_text().splitlines()))

    constants = meshloom.load_target(chip).runtime
    if exchanges := list(collectives(table("tenstorrent_collectives.csv"), chip)):
        constants = fitted(constants, OF_LINKS, exchanges)
        summary("collectives", errors(constants, exchanges))
    measured = list(models(table("llm.csv"), chip))
    # One model on one system cannot tell more than one constant apart.
    names = OF_MODELS if len({row["model"] for row, *_ in measured}) > 1 else OF_MODELS[:1]
    constants = fitted(constants, names, [run for *_, run in measured]) if measured else constants
    for row, kind, run in measured:
        print(*list(row.values())[:8], kind, f"{errors(constants, [run])[0]:+.0%}")
    for left_out in [None, *dict.fromkeys(row["model"] for row, *_ in measured)]:
        if others := [run for row, _, run in measured if row["model"] != left_out]:
            for kind in dict.fromkeys(kind for _, kind, _ in measured):
                runs = [run for row, each, run in measured if each == kind and left_out in (None, row["model"])]
                found = errors(fitted(constants, names, others), runs)
                label = "tokens a second" if kind == "token" else "first token"
                summary(
                    label + f", {left_out} left out" * bool(left_out), 1 / (1 + found) - 1 if kind == "token" else found
                )
    print(
        "\n[runtime]",
        *(f"{name} = {value:.3g}" for name, value in asdict(constants).items() if name != "fuses"),
        sep="\n",
    )


if __name__ == "__main__":
    main(sys.argv[1])
