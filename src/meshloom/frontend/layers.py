"""Layer lists in CSV: SCALE-Sim's GEMM and convolution forms, and DeepBench's."""

import re
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from meshloom.errors import BadInput, Span
from meshloom.frontend.convolution import convolution
from meshloom.frontend.dims import check_dims
from meshloom.frontend.layer_table import CONVOLUTION, SIDES, SLIDING, TRUTH, Row, read_table
from meshloom.ir import views
from meshloom.ir.function import Apply, Assign, Var
from meshloom.ir.gemm import MAX_DIMENSION, Gemm, StoredOperand
from meshloom.ir.graph import Graph, IteratorKind, Operation, TensorRead
from meshloom.ir.layout import Digit, dense
from meshloom.ir.network import Network, NetworkOutput
from meshloom.ir.precision import Precision
from meshloom.ir.rounding import ceil_div
from meshloom.ir.tensor import Tensor

SYMBOL = re.compile(r"[A-Za-z_]\w*")
# 1024 or 1024.0; not 1.000, which is a thousand in some countries, nor 024, which is the end of an unquoted 1,024.
PLAIN = re.compile(r"\+?(0|[1-9][0-9]{0,17})(?:[.,]00?)?")
IN_THOUSANDS = re.compile(r"([1-9][0-9]{0,2}(?:[, \u00a0\u202f'][0-9]{3}){1,5})(?:\.00?)?")
PAIR = re.compile(r"[(\[]\s*(\d+)\s*[,;x ]\s*(\d+)\s*[)\]]|(\d+)\s*[x\u00d7]\s*(\d+)")
SCIENTIFIC = re.compile(r"([1-9])(?:\.([0-9]{1,20}))?[eE]\+?([0-9]{1,2})")


def read_layers(path: str | Path, dims: Mapping[str, int] | None = None) -> Network:
    """A network of independent products. Layer i, from 1, reads the tensors Ai and Bi and writes Ci."""
    path, dims = Path(path), dims or {}
    rows, notes = read_table(path, dims)
    symbols: dict[str, Span] = {}
    for row in rows:
        for column, cell in row.sizes.items():
            if SYMBOL.fullmatch(cell) and not (column.startswith("padding") and cell.lower() in ("same", "valid")):
                symbols.setdefault(cell, row.span)
    check_dims(dims, symbols, next((span for name, span in symbols.items() if name not in dims), Span(str(path))))
    nodes, tensors, outputs = [], list[Tensor](), {}
    for number, row in enumerate(rows, 1):
        gemm, operator = _product(row, dims)
        nodes.append(_contraction(gemm, number, row.cells.get("name", gemm.name), operator))
        tensors += [
            Tensor(f"{name}{number}", Precision.Fp32, operand.shape, "output" if name == "C" else "input")
            for name, operand in gemm.storage.items()
        ]
        outputs[f"C{number}"] = NetworkOutput(f"C{number}", gemm.storage["C"].shape)
    if sparse := sum(row.cells.get("sparsity", "1:1") != "1:1" for row in rows):
        notes.append(f"Sparsity is not modelled: {sparse} of the {len(rows)} layers give one, and run dense.")
    return Network(Graph(path.stem, tuple(tensors), tuple(nodes), independent=True), outputs, notes=tuple(notes))


def _contraction(gemm: Gemm, number: int, name: str, operator: str) -> Operation:
    """An iterator for each digit of the batch, the rows, the columns and the sum."""
    a, b, c = (operand.layout for operand in gemm.storage.values())
    every_m, every_n, every_k = ((Digit(size, 0),) for size in (gemm.m, gemm.n, gemm.k))
    walks = (*a.axes[:2], every_n, a.axes[2]), (b.axes[0], every_m, b.axes[2], b.axes[1]), (*c.axes, every_k)
    axes = [views.aligned(*each) for each in zip(*walks, strict=True)]
    places = [place for axis in axes for place in axis or ()]
    a, b, c = (
        replace(layout, tensor=f"{layout.tensor}{number}", axes=tuple((place[at],) for place in places))
        for at, layout in enumerate((a, b, c))
    )
    kinds: tuple[IteratorKind, ...] = tuple("parallel" if digit.stride else "reduce" for (digit,) in c.axes)
    term = Assign(Var("v0", "float"), Apply("fmul", (Var("a", "float"), Var("b", "float")), Span()), Span())
    return Operation(name, kinds, (TensorRead("a", a), TensorRead("b", b)), (term,), c, "fadd", operator)


def _product(row: Row, dims: Mapping[str, int]) -> tuple[Gemm, str]:
    try:
        sizes = {column: _size(column, cell, dims) for column, cell in row.sizes.items() if column not in SLIDING}
        batch = sizes.get("batch", 1)
        if "filters" in sizes:
            return _convolution(row, sizes, batch, dims), "Conv"
        a_t, b_t = (_truth(column, row.cells.get(column, "")) for column in ("a_t", "b_t"))
        return Gemm(sizes["m"], sizes["n"], sizes["k"], batch, transpose_a=a_t, transpose_b=b_t), "Gemm"
    except BadInput as error:
        raise BadInput(error.message, row.span, field=error.details.get("field")) from None


def _size(column: str, cell: str, dims: Mapping[str, int]) -> int:
    if cell in dims:
        return dims[cell]
    if not cell:
        raise BadInput(f"the row has no value for {column}", field=column)
    size, least = _whole_number(cell), int(not column.startswith("padding"))
    if size is None or not least <= size <= MAX_DIMENSION:
        raise BadInput(f"{column} must be a whole number from {least} to {MAX_DIMENSION:,}, not '{cell}'", field=column)
    return size


def _whole_number(cell: str) -> int | None:
    """1.024E+03 is one, but 1.02E+03 has been rounded."""
    if number := PLAIN.fullmatch(cell) or IN_THOUSANDS.fullmatch(cell):
        return int(re.sub(r"\D", "", number[1]))
    if number := SCIENTIFIC.fullmatch(cell):
        first, decimals, power = number[1], number[2] or "", int(number[3])
        if len(decimals) >= power and not decimals[power:].strip("0"):
            return int(first + decimals[:power])
    return None


def _truth(column: str, cell: str) -> bool:
    if cell.lower() not in TRUTH:
        raise BadInput(f"{column} must be true or false, not '{cell}'", field=column)
    return TRUTH[cell.lower()]


def _sliding(row: Row, what: str, side: str, absent: str) -> str:
    """The stride, padding or dilation along a side. One cell may hold both sides', as (1, 2) or 1x2."""
    cell = row.cells.get(f"{what} {side}", row.cells.get(what, absent))
    if what in row.cells and (pair := PAIR.fullmatch(cell)):
        return [number for number in pair.groups() if number][list(SIDES).index(side)]
    return cell


def _window(row: Row, side: str, sizes: Mapping[str, int], dims: Mapping[str, int]) -> views.Window:
    """A list that gives padding has ONNX's and PyTorch's output size. One that does not has SCALE-Sim's, where a
    last window may overhang the input."""
    length, taps = sizes[side], sizes[f"filter {side}"]
    stride, dilation = (_size(what, _sliding(row, what, side, "1"), dims) for what in ("stride", "dilation"))
    reach = dilation * (taps - 1) + 1
    padding = _sliding(row, "padding", side, "0")
    if padding.lower() == "same":
        window = views.Window(taps, stride, dilation, 0, ceil_div(length, stride))
        return window._replace(pad=max(0, window.extent - length) // 2)
    pad = 0 if padding.lower() == "valid" else _size("padding", padding, dims)
    slack = length + 2 * pad - reach
    if slack < 0:
        filter_, image = (f"{sizes[f'{of}height']}x{sizes[f'{of}width']}" for of in ("filter ", ""))
        dilated = f", dilated by {dilation}," if dilation > 1 else ""
        raise BadInput(
            f"the {filter_} filter{dilated} is larger than the {image} input{' and its padding' if pad else ''}"
        )
    padded = any(column.startswith("padding") for column in row.cells)
    return views.Window(taps, stride, dilation, pad, (slack // stride if padded else ceil_div(slack, stride)) + 1)


def _convolution(row: Row, sizes: Mapping[str, int], images: int, dims: Mapping[str, int]) -> Gemm:
    """Channels are stored last, but first where there are groups. With no column of groups, DP in the name is
    SCALE-Sim's depthwise layer, which gives each channel all the filters."""
    height, width, rows, columns, channels, filters = (sizes[column] for column in CONVOLUTION)
    windows = [_window(row, side, sizes, dims) for side in SIDES]
    groups = sizes.get("groups", 1)
    depthwise = "groups" not in sizes and "DP" in row.cells.get("name", "")
    if depthwise:
        groups, filters = channels, channels * filters
    if channels % groups or filters % groups:
        raise BadInput(f"{groups} groups must divide the {channels} channels and the {filters} filters", field="groups")
    channels_last = groups == 1 and not depthwise
    if not channels_last:
        shapes = [(filters, channels // groups, rows, columns), (images, channels, height, width)]
        lowered = convolution(dense("B", shapes[1]), dense("A", shapes[0]), windows, groups, channels_last=False)
    else:
        shapes = [(images, height, width, channels), (rows, columns, channels, filters)]
        image = views.transposed(dense("A", shapes[0]), (0, 3, 1, 2))
        weights = views.transposed(dense("B", shapes[1]), (3, 2, 0, 1))
        lowered = convolution(image, weights, windows, 1, channels_last=True)
    assert lowered, "a dense image has every view"
    a, b = views.summed_in_order(lowered.a, lowered.b, follow_a=channels_last)
    (batch, m, k), n = a.shape, b.shape[2]
    operands = (StoredOperand(shapes[0], views.as_operand(a, "A")), StoredOperand(shapes[1], views.as_operand(b, "B")))
    return Gemm(m, n, k, batch, operands=operands)
