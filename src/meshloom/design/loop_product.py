"""A function that is a matrix product. Its design is the product's, with windows that lie over the function's arrays.

The windows are "A", "B" and "C", each [batch, rows, columns], and "addend" if the product is added to what C held.
"""

from msgspec.structs import replace

from meshloom.design.design import Design
from meshloom.design.gemm_schedule import GemmSchedule
from meshloom.ir.function import Function
from meshloom.ir.gemm import Gemm, Operand, Step
from meshloom.ir.layout import Layout
from meshloom.ir.tensor import Tensor
from meshloom.ir.workload import Options


def is_loop_product(design: Design) -> bool:
    return isinstance(design.workload, Function) and any(
        isinstance(each.schedule, GemmSchedule) for each in design.phases
    )


def product_over(windows: dict[str, Layout], tensors: dict[str, Tensor], label: str) -> Gemm:
    (batch, m, k), n = windows["A"].shape, windows["B"].shape[2]
    a, b, c = (tensors[windows[name].tensor].precision for name in "ABC")
    operands = tuple(Operand(tensors[at.tensor].shape, replace(at, tensor=name)) for name, at in windows.items())
    steps = (Step("sum", "fadd" if c.is_float else "add", ("product", "addend")),) if "addend" in windows else ()
    return Gemm(m, n, k, batch, a, b, c, operands=operands, steps=steps, label=label)


def by_operand(options: Options, windows: dict[str, Layout]) -> Options:
    """The options with each array's tier given for its operands."""
    return replace(
        options, tier={name: options.tier[at.tensor] for name, at in windows.items() if at.tensor in options.tier}
    )


def as_product(design: Design) -> Design:
    """The same design with a `Gemm` for its workload, and a tensor for each operand."""
    (phase,), tensors = design.phases, {tensor.name: tensor for tensor in design.tensors}
    windows = phase.windows
    own = (
        replace(tensors[at.tensor], name=name, role="output" if name == "C" else "input")
        for name, at in windows.items()
    )
    return replace(
        design,
        workload=product_over(windows, tensors, design.workload.name),
        options=by_operand(design.options, windows),
        tensors=tuple(own),
        phases=(replace(phase, windows={name: replace(at, tensor=name) for name, at in windows.items()}),),
    )
