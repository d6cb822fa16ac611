"""Checking a rewrite of a graph, and planting faults in one."""

from importlib import import_module

import msgspec
import numpy as np

from meshloom.errors import MALFORMED, BadInput
from meshloom.interp.graph import GraphRun
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.workload import Options
from meshloom.verify.findings import Findings, Refuted

SWAPS = {"fadd": "fsub", "fsub": "fadd", "fmul": "fadd", "fmax": "fmin", "lt": "le", "le": "lt", "reduce": "parallel"}
SWAPS |= {"inout": "output", "output": "temporary", "x0": "x1", "x1": "x0", "y0": "x0", "a": "b", "x": "w"}


def planted(step, chooser):
    """The rewrite with one number, operation, name or role changed, or one item of a list dropped or moved."""
    document, places = msgspec.json.decode(msgspec.json.encode(step)), []

    def visit(holder):
        for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
            if isinstance(value, int | float) or (isinstance(value, str) and value in SWAPS):
                places.append((holder, key))
            elif isinstance(value, dict | list) and key != "span":
                places.extend([(holder, key)] * (isinstance(value, list) and len(value) > 1))
                visit(value)

    visit(document)
    holder, key = chooser.choice(places)
    if isinstance(old := holder[key], list):
        moved = old.pop(chooser.randrange(1, len(old)))
        old[:0] = [moved] * chooser.randrange(2)
    elif isinstance(old, str):
        holder[key] = SWAPS[old]
    else:
        holder[key] = not old if isinstance(old, bool) else old + chooser.choice([1, -1])
    return msgspec.convert(document, Rewrite)


def check(before, step, ordered=False):
    import_module(f"meshloom.verify.rewrites.{step.kind}").check(
        before, step, Options(ordered_floats=ordered), Findings()
    )


def agree(graph, other, inputs):
    expected, found = GraphRun().graph(graph, inputs), GraphRun().graph(other, inputs)
    return expected.keys() == found.keys() and all(
        np.allclose(found[name], expected[name], 1e-4, 1e-5) for name in found
    )


def refuted_faults(graph, inputs, before, step, chooser, count):
    """How many of so many planted faults are refuted. Each other must leave the graph's values as they are."""
    refuted = 0
    for _ in range(count):
        try:
            wrong = planted(step, chooser)
        except (msgspec.ValidationError, BadInput):
            continue
        try:
            check(before, wrong)
        except (Refuted, *MALFORMED):
            refuted += 1
        else:
            assert agree(graph, wrong.result, inputs), step.kind
    return refuted
