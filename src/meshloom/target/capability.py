"""What a workload needs, what a target has, and the refusal that lists the difference."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum
from typing import Literal, get_args

from meshloom.errors import BadInput, suggest
from meshloom.ir.function import Apply, For, Function, While
from meshloom.ir.gemm import Gemm
from meshloom.ir.ops import OPS
from meshloom.ir.precision import AccPolicy, Precision
from meshloom.ir.record import Node
from meshloom.ir.workload import Dataflow, Options, Workload
from meshloom.target.base import Target
from meshloom.target.cgra import Cgra

CapabilityKind = Literal[
    "Alu", "Func", "Select", "Memory", "Simd", "Dataflow", "Precision", "MemTier",
    "Fusion", "Metapipeline", "Banks", "CounterNest",
]  # fmt: skip
_ENUMS: dict[CapabilityKind, Iterable[Enum]] = {"Precision": Precision, "Dataflow": Dataflow}


@dataclass(frozen=True)
class Capability:
    """One thing that a chip can do, written as `Precision(Bf16)` or `Select`.

    A `Precision`, an `AccPolicy` or a `Dataflow` as the detail, or its value such as "bf16", stands for its name.
    """

    kind: CapabilityKind
    detail: str | int | Enum | None = None

    def __post_init__(self) -> None:
        if self.kind not in get_args(CapabilityKind):
            raise BadInput(f"there is no capability '{self.kind}'; {suggest(str(self.kind), get_args(CapabilityKind))}")
        detail = self.detail.interm_precision if isinstance(self.detail, AccPolicy) else self.detail
        names: dict[object, str] = {each.value: each.name for each in _ENUMS.get(self.kind, ())}
        if self.kind == "MemTier" and isinstance(detail, str):
            detail = detail.title()
        object.__setattr__(self, "detail", names.get(detail, detail))

    def __str__(self) -> str:
        return self.kind if self.detail is None else f"{self.kind}({self.detail})"

    def held_by(self, target: Target) -> bool:
        if isinstance(self.detail, int):
            return self.detail <= target.limits[self.kind]
        listed: dict[CapabilityKind, Collection[object]] = {
            "Alu": target.alu,
            "Func": target.funcs,
            "Select": [None],
            "Memory": [None] if target.tiers else [],
            "Simd": target.simd,
            "Dataflow": [flow.name for flow in (Dataflow.Reduction, *target.dataflows)],
            "Precision": [precision.name for precision in target.precisions],
            "MemTier": [tier.title() for tier in target.tiers],
        }
        return self.detail in listed[self.kind]


def for_operation(op: str) -> Capability:
    operation = OPS[op]
    if operation.alu:
        return Capability("Alu", operation.alu)
    return Capability("Func", operation.func) if operation.func else Capability("Select")


def needs(workload: Workload, options: Options, target: Target) -> list[Capability]:
    """What any design for this workload and these options uses, each once."""
    found = [Capability("Fusion", 1), Capability("Metapipeline", 1)]
    found += [Capability("MemTier", tier.title()) for tier in options.tier.values()]
    if options.dataflow:
        found.append(Capability("Dataflow", options.dataflow.name))
    if isinstance(workload, Gemm):
        found += _gemm_needs(workload, target)
    elif isinstance(workload, Function):
        found += _function_needs(workload)
    return list(dict.fromkeys(found))


def lacking(workload: Workload, options: Options, target: Target) -> list[Capability]:
    return [capability for capability in needs(workload, options, target) if not capability.held_by(target)]


def _gemm_needs(gemm: Gemm, target: Target) -> Iterator[Capability]:
    yield from (Capability("Memory"), Capability("Banks", 1), Capability("CounterNest", 1))
    yield from (Capability("Precision", gemm.precision(operand).name) for operand in "AB")
    if isinstance(target, Cgra):  # it runs a product as a loop of plain operations
        yield from map(for_operation, ("fadd", "fmul") if gemm.precision("A").is_float else ("add", "mul"))
    if gemm.accumulator.interm_precision is Precision.Int64:
        yield Capability("Precision", Precision.Int64.name)
    yield from (for_operation(op) for op, _ in gemm.epilogue)


def _function_needs(function: Function) -> Iterator[Capability]:
    if function.arrays:
        yield from (Capability("Memory"), Capability("Banks", 1))
    pending: list[tuple[object, int]] = [(function.body, 0)]
    deepest = 1
    while pending:
        item, depth = pending.pop()
        if isinstance(item, Apply):
            yield for_operation(item.op)
            if item.op in ("fmul", "fmac"):
                yield Capability("Precision", Precision.Fp32.name)
        if isinstance(item, Node):
            depth += isinstance(item, For | While)
            deepest = max(deepest, depth)
            item = tuple(getattr(item, field) for field in item.__struct_fields__)
        if isinstance(item, tuple):
            pending += [(part, depth) for part in reversed(item)]
    yield Capability("CounterNest", deepest)
