"""Brings the JSON of a design that an earlier release stored up to the present format."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec
from msgspec.structs import replace

from meshloom.errors import Span
from meshloom.ir.function import Apply, Assign, Const, Var
from meshloom.ir.gemm import Gemm
from meshloom.ir.graph import Graph, IteratorKind, Operation, TensorRead
from meshloom.ir.layout import Digit, Layout, dense
from meshloom.ir.ops import OPS, Kind, for_kind
from meshloom.ir.precision import AccPolicy
from meshloom.ir.tensor import Tensor

Json = dict[str, Any]


def from_format_1(design: Json) -> Json:
    """Changes the design in place, and gives it."""
    for phase in design["phases"]:
        if "turns" in phase["schedule"]:
            phase["schedule"]["trips"] = phase["schedule"].pop("turns")
        phase["regions"] = [{"schedule": phase.pop("schedule")}]
        ops = [op for stage in phase["stages"] for op in _leaves(stage["program"])]
        wide = any(op.get("accumulator") == "int64" for op in ops)
        for op in ops:
            if op["node"] == "move" and (through := op.pop("through", None)):
                (unit,) = through
                op["through"] = _stream_cells(unit, design["target"]) | {"width": 64 if wide else 32}
    workload, first = design["workload"], design["phases"][0]
    if workload["node"] == "gemm" and design["target"]["family"] == "tensix":
        if rest := {field: value for field in ("operands", "steps") if (value := workload.pop(field, None))}:
            design["undesigned"] = json.dumps(rest)
    elif workload["node"] == "gemm" and workload.get("steps"):
        design["workload"] = msgspec.to_builtins(_with_steps(workload, design["tensors"]))
    elif workload["node"] == "function" and first["regions"][0]["schedule"]["node"] == "gemmschedule":
        raised = _over_windows(workload["name"], first["windows"], design["tensors"])
        design["rewrites"] = [{"kind": "raising", "result": msgspec.to_builtins(raised)}]
    return design | {"format": 2}


def from_format_2(design: Json) -> Json:
    """Changes the design in place, and gives it. Tensix had an operation of its own for what a sweep now does, and
    the runtime a factor `attending`, which no design depends on."""
    (design["target"].get("runtime") or {}).pop("attending", None)
    for part in design.get("parts", ()):
        part |= from_format_2(part)
    programs = (stage["program"] for phase in design.get("phases", ()) for stage in phase["stages"])
    for op in (op for program in programs for op in _leaves(program) if op["node"] == "retile"):
        step = {"node": "unpack", "register": 0, "buffer": op.pop("source"), "plane": op.pop("plane", 0)}
        op |= {"node": "sweep", "steps": [step | {"mode": "copy" if op.get("flatten") else "tilize"}]}
    return design | {"format": 3}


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


_NamedStep = tuple[str, str, tuple[str | float, ...]]
"""A name, an operation and its arguments, which are numbers or names."""


@dataclass
class _Writer:
    """Writes a product's operations. A matrix is a layout [batch, rows, columns] with one digit on each axis."""

    name: str
    tensors: dict[str, Tensor]
    nodes: list[Operation]

    @classmethod
    def over(cls, name: str, tensors: list[Json]) -> "_Writer":
        return cls(name, {each["name"]: replace(msgspec.convert(each, Tensor), tier="") for each in tensors}, [])

    def graph(self) -> Graph:
        return Graph(self.name, tuple(self.tensors.values()), tuple(self.nodes))

    def temporary(self, like: Layout, precision: str) -> Layout:
        tensor = msgspec.convert(
            {"name": f"value {len(self.tensors)}", "precision": precision, "shape": like.shape, "role": "temporary"},
            Tensor,
        )
        self.tensors[tensor.name] = tensor
        return dense(tensor.name, like.shape)

    def matrix(self, layout: Layout, stored: bool = False) -> Layout:
        """A matrix that is copied from the layout, or to it if that is `stored`."""
        flat = replace(layout, axes=tuple((digit,) for digit in layout.digits))
        matrix = self.temporary(layout, self.tensors[layout.tensor].precision)
        ends = dense(matrix.tensor, flat.shape), flat
        self.apply({"x": ends[not stored]}, [], ends[stored])
        return matrix

    def apply(self, reads: dict[str, Layout], steps: list[_NamedStep], result: Layout, combiner: str = "") -> None:
        kind: Kind = self.tensors[result.tensor].precision.kind
        known = {name: Var(name, kind) for name in reads}
        body = []
        for name, op, args in steps:
            value = Apply(op, tuple(known[arg] if isinstance(arg, str) else Const(arg) for arg in args), Span())
            known[name] = Var(name, OPS[op].gives)
            body.append(Assign(known[name], value, Span()))
        kinds: dict[int, IteratorKind] = {at: "parallel" for at, size in enumerate(result.shape) if size > 1}
        if combiner:
            kinds[len(result.axes) - 1] = "reduce"

        def kept(layout: Layout) -> Layout:
            return replace(layout, axes=tuple(layout.axes[at] for at in kinds))

        named = tuple(TensorRead(name, kept(layout)) for name, layout in reads.items())
        body = body or [Assign(Var("y", kind), known["x"], Span())]
        self.nodes.append(Operation(self.name, tuple(kinds.values()), named, tuple(body), kept(result), combiner))

    def multiply(self, a: Layout, b: Layout, result: Layout) -> None:
        sizes, kind = (*result.shape, a.shape[2]), self.tensors[result.tensor].precision.kind

        def over(layout: Layout, *axes: int) -> Layout:
            own = dict(zip(axes, layout.axes, strict=True))
            return replace(layout, axes=tuple(own.get(at, (Digit(size, 0),)) for at, size in enumerate(sizes)))

        reads = {"a": over(a, 0, 1, 3), "b": over(b, 0, 3, 2)}
        self.apply(
            reads, [("product", for_kind("mul", kind), ("a", "b"))], over(result, 0, 1, 2), for_kind("add", kind)
        )

    def sums(self, a: Layout, b: Layout, result: Layout) -> Layout:
        sums = self.temporary(result, AccPolicy.for_result(self.tensors[result.tensor].precision).value)
        self.multiply(a, b, sums)
        return sums


def _with_steps(stored: Json, tensors: list[Json]) -> Graph:
    """Format 1's product had a list of element-wise steps, over operands in any layouts."""
    steps = [(step["name"], step["op"], tuple(step["args"])) for step in stored.pop("steps")]
    gemm = msgspec.convert(stored, Gemm)
    for op, other in gemm.epilogue:
        steps.append((f"then {op}", op, (steps[-1][0], other)))
    writer, layouts = _Writer.over(gemm.name, tensors), {name: each.layout for name, each in gemm.storage.items()}
    result = layouts.pop("C")
    reads = {name: writer.matrix(layout) for name, layout in layouts.items()}
    reads["product"] = writer.sums(reads.pop("A"), reads.pop("B"), result)
    writer.apply(reads, steps, writer.matrix(result, stored=True))
    writer.nodes[-2:] = writer.nodes[:-3:-1]  # the copy to C comes last
    return writer.graph()


def _over_windows(name: str, windows: Json, tensors: list[Json]) -> Graph:
    """Format 1 mapped a function that was one product straight onto windows over its arrays."""
    writer, (a, b, c) = _Writer.over(name, tensors), (msgspec.convert(windows[each], Layout) for each in "ABC")
    if "addend" in windows:
        add = for_kind("add", writer.tensors[c.tensor].precision.kind)
        writer.apply({"product": writer.sums(a, b, c), "addend": c}, [("sum", add, ("product", "addend"))], c)
    else:
        writer.multiply(a, b, c)
    return writer.graph()
