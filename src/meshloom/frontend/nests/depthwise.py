"""A thin convolution as a kernel.

A product fetches its image once for each tap. With few filters to share those fetches, as in a depthwise layer, a
kernel that keeps the last rows of the image on chip moves several times less.
"""

from dataclasses import replace as replace_fields
from math import prod

from msgspec.structs import replace

from meshloom.frontend.nests.draft import Draft, Read, Work
from meshloom.frontend.nests.kernels import Tensors, kernel
from meshloom.ir import views
from meshloom.ir.function import Function
from meshloom.ir.gemm import Gemm
from meshloom.ir.layout import Digit
from meshloom.ir.network import Layer
from meshloom.ir.ops import OPS, Kind

MAX_FILTERS = 4
MAX_TAPS = 49


def as_kernel(layer: Layer) -> Layer | None:
    """The same work on the same tensors. None unless the layer is such a convolution, and one nest can follow it."""
    gemm = layer.workload
    if not isinstance(gemm, Gemm) or not _is_thin(gemm):
        return None
    kind: Kind = "float" if gemm.precision("C").is_float else "int"
    draft = _draft(gemm, "f" if kind == "float" else "")
    if views.aligned(draft.walks()) is None:
        return None
    sizes = {name: prod(operand.shape) for name, operand in gemm.storage.items()}
    kinds = {name: OPS[work.op].gives for name, work in draft.works.items() if name != "C"} | dict.fromkeys(sizes, kind)
    made = kernel(Tensors(sizes, kinds), draft, ["C"], layer.operators)
    assert isinstance(made.workload, Function)
    operands = made.reads | made.writes
    arrays = tuple(replace(array, precision=gemm.precision(operands[array.name])) for array in made.workload.arrays)
    return replace_fields(
        made,
        name=layer.name,
        workload=replace(made.workload, arrays=arrays),
        reads={array: layer.reads[operand] for array, operand in made.reads.items()},
        writes={array: layer.writes[operand] for array, operand in made.writes.items()},
        product=layer,
    )


def _is_thin(gemm: Gemm) -> bool:
    repeats = any(prod(operand.layout.shape) > prod(operand.shape) for operand in map(gemm.storage.__getitem__, "AB"))
    return repeats and min(gemm.m, gemm.n) <= MAX_FILTERS and 1 < gemm.k <= MAX_TAPS


def _draft(gemm: Gemm, prefix: str) -> Draft:
    """A row for each element of C, and a column for each of its terms."""
    draft = Draft(gemm.name, gemm.macs, columns=gemm.k)
    every_m, every_n, every_k = ((Digit(size, 0),) for size in (gemm.m, gemm.n, gemm.k))
    for name, operand in gemm.storage.items():
        batch, down, across = operand.layout.axes
        axes = {"A": (batch, down, every_n, across), "B": (batch, every_m, across, down)}
        view = views.with_axes(operand.layout, [views.flat(axes.get(name, (batch, down, across, every_k)))])
        draft.reads[name] = Read(view)
    stored, each_row = draft.reads.pop("C").view, draft.walk(per_row=True)
    draft.works["term"] = Work(prefix + "mul", ("A", "B"), draft.walk(per_row=False))
    draft.works["product"] = Work(prefix + "add", ("term",), each_row, per_row=True, reduces=True)
    draft.works |= {step.name: Work(step.op, step.args, each_row, per_row=True) for step in gemm.epilogue}
    draft.works["C"] = Work("copy", (next(reversed(draft.works)),), stored.axes[0], per_row=True, offset=stored.offset)
    return draft
