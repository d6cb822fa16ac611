"""Target files and saved designs with a few fields changed, as a careless hand or a fuzzer would change them."""

import json
from collections import defaultdict
from functools import cache

from support.paths import EXAMPLES_DIR

import meshloom
from meshloom.design.storage import dumps

REMOVED = object()
ODD_VALUES = [0, 1, 1, 1, 2, 3, 7, -1, 4096, 10**7, 2**62, 10**30, 0.001, 0.5, 1e300, True, "", "x", [], {}, REMOVED]

SAVED = [
    ("gemm:20x12x40", "plasticine", {}, {"par": 2}),
    ("gemm:64x64x64", "wormhole", {}, {}),
    ("gemm:3x4x5", "cgra-4x4", {}, {}),
    ("loops.lg", "plasticine", {"fn": "total", "args": {"n": 50}}, {}),
    ("loops.lg", "cgra-4x4", {"fn": "total", "args": {"n": 50}}, {}),
    ("fir.py", "plasticine", {"args": {"x": [1.0] * 40, "taps": [1.0, 2.0]}}, {"par": 2}),
]


def workload(name, **given):
    return meshloom.load(name if name.startswith("gemm:") else EXAMPLES_DIR / name, **given)


@cache
def saved_designs():
    """The text of a small design of each kind, with its arguments."""
    jobs = [(workload(name, **given), target, options) for name, target, given, options in SAVED]
    return [(dumps(meshloom.compile(job, target, **options).design), job.args) for job, target, options in jobs]


def edited(text, choices):
    """The JSON document with up to three changes, and what they were. Each takes four bytes of `choices`."""
    document, changes = json.loads(text), []
    for at in range(0, min(len(choices) - 3, 12), 4):
        field, which, twin, how = choices[at : at + 4]
        fields = defaultdict(list)
        for path, holder in _places(document):
            fields[tuple(part for part in path if isinstance(part, str))[-3:]].append((path, holder))
        places = list(fields.values())[(field + 256 * (twin % 2)) % len(fields)]
        (path, holder), (other_path, other) = places[which % len(places)], places[twin % len(places)]
        old = holder[path[-1]]
        values = [*ODD_VALUES, *3 * [other[other_path[-1]], *_near(old)]]
        value = values[how % len(values)]
        if value is REMOVED:
            del holder[path[-1]]
        else:
            holder[path[-1]] = json.loads(json.dumps(value))
        changes.append(f"{'.'.join(map(str, path))}={'removed' if value is REMOVED else repr(value)[:60]}")
    return document, changes


def _near(value):
    if type(value) is int:
        return [value + 1, value - 1, value * 2, value // 2]
    return [value * 2, value[:1]] if type(value) is list else []


def _places(holder, path=()):
    for key, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if key != "provenance":
            yield (*path, key), holder
            if isinstance(value, dict | list):
                yield from _places(value, (*path, key))
