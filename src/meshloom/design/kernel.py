"""Kernels for TT-Metalium, and how a host launches them."""

from typing import Literal

import msgspec

from meshloom.ir.precision import Precision

LogicalCore = tuple[int, int]
"""A core's logical (x, y)."""


class KernelRole(msgspec.Struct, frozen=True, omit_defaults=True):
    """Movement, on RISC-V `engine` 0 or 1; or compute, with its fidelity and the format of its accumulator."""

    kind: Literal["movement", "compute"]
    engine: int | None = None
    fidelity: str | None = None
    accumulator: Precision | None = None


class Launch(msgspec.Struct, frozen=True):
    """One CreateKernel, on one NOC (None for compute), over rectangles given by their first and last cores.

    `runtime_args` pairs each core with its arguments, in the order of the kernel's `runtime_args`.
    """

    noc: int | None
    rectangles: tuple[tuple[LogicalCore, LogicalCore], ...]
    runtime_args: tuple[tuple[LogicalCore, tuple[int | str, ...]], ...] = ()


class Kernel(msgspec.Struct, frozen=True):
    """One source and its launches.

    `runtime_args` names the run-time arguments in order. A value that is text is one that only the host knows:
    "address:A" is a tensor's, and "x:3" and "y:3" the NOC coordinate of logical column or row 3. The accessor
    arguments of `tensors` are the positional compile-time arguments.
    """

    name: str
    role: KernelRole
    source: str
    launches: tuple[Launch, ...]
    compile_args: dict[str, int]
    runtime_args: tuple[str, ...] = ()
    tensors: tuple[str, ...] = ()
