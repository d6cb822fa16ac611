"""Brings the JSON of a design that an earlier release stored up to the present format."""

from collections.abc import Iterator
from typing import Any

import msgspec

from meshloom.errors import Span
from meshloom.ir.ops import OPS

Json = dict[str, Any]


def from_format_1(design: Json) -> Json:
    """Changes the design in place, and gives it."""
    for phase in design["phases"]:
        phase["regions"] = [{"schedule": phase.pop("schedule")}]
        ops = [op for stage in phase["stages"] for op in _leaves(stage["program"])]
        wide = any(op.get("accumulator") == "int64" for op in ops)
        for op in ops:
            if op["node"] == "move" and (through := op.pop("through", None)):
                (unit,) = through
                op["through"] = _stream_cells(unit, design["target"]) | {"width": 64 if wide else 32}
    return design | {"format": 2}


def _leaves(program: list[Json]) -> Iterator[Json]:
    for op in program:
        yield from _leaves(op["body"]) if op["node"] in ("loop", "when") else [op]


def _stream_cells(unit: Json, target: Json) -> Json:
    """Format 1 had one unit on a move's path, with named inputs and steps. The last step drove output 0."""
    known: dict[str, Json] = {
        name: {"node": "input", "network": "vector", "port": port} for port, name in enumerate(unit["inputs"])
    }
    cells: list[Json] = []
    stage = 0
    for step in unit["steps"]:
        args = [known[arg] if isinstance(arg, str) else {"node": "immediate", "value": arg} for arg in step["args"]]
        place = {"unit": unit["unit"], "stage": stage, "time": stage, "span": msgspec.to_builtins(Span())}
        known[step["name"]] = {"node": "local", "id": len(cells)}
        cells.append({"node": "cell", "id": len(cells), "op": step["op"], "args": args} | place)
        stage += target["funcs"][func]["latency"] if (func := OPS[step["op"]].func) else 1
    send = {"unit": unit["unit"], "network": "vector", "port": 0, "values": [len(cells) - 1]}
    return {"cells": cells, "sends": [send]}
