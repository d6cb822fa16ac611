"""Layer lists in CSV: SCALE-Sim's GEMM and convolution forms, and DeepBench's."""

import re
from collections.abc import Mapping
from pathlib import Path

from meshloom.errors import BadInput, Span
from meshloom.frontend.convolution import convolution
from meshloom.frontend.dims import check_dims
from meshloom.frontend.layer_table import CONVOLUTION, TRUTH, Row, read_table
from meshloom.ir import views
from meshloom.ir.gemm import MAX_DIMENSION, Gemm, Operand
from meshloom.ir.layout import dense
from meshloom.ir.network import Layer, Network, Output
from meshloom.ir.rounding import ceil_div

SYMBOL = re.compile(r"[A-Za-z_]\w*")
# 1024 or 1024.0; not 1.000, which is a thousand in some countries, nor 024, which is the end of an unquoted 1,024.
PLAIN = re.compile(r"\+?([1-9][0-9]{0,17})(?:[.,]00?)?")
IN_THOUSANDS = re.compile(r"([1-9][0-9]{0,2}(?:[, \u00a0\u202f'][0-9]{3}){1,5})(?:\.00?)?")
SCIENTIFIC = re.compile(r"([1-9])(?:\.([0-9]{1,20}))?[eE]\+?([0-9]{1,2})")


def read_layers(path: str | Path, dims: Mapping[str, int] | None = None) -> Network:
    """A network of independent products. Layer i, from 1, reads the tensors Ai and Bi and writes Ci."""
    path, dims = Path(path), dims or {}
    rows, notes = read_table(path)
    symbols: dict[str, Span] = {}
    for row in rows:
        for cell in filter(SYMBOL.fullmatch, row.sizes.values()):
            symbols.setdefault(cell, row.span)
    check_dims(dims, symbols, next((span for name, span in symbols.items() if name not in dims), Span(str(path))))
    layers, outputs = [], {}
    for number, row in enumerate(rows, 1):
        gemm, operator = _product(row, dims)
        reads = {"A": f"A{number}", "B": f"B{number}"}
        layers.append(Layer(row.cells.get("name", gemm.name), gemm, reads, {"C": f"C{number}"}, (operator,)))
        outputs[f"C{number}"] = Output(f"C{number}", gemm.storage["C"].shape)
    if sparse := sum(row.cells.get("sparsity", "1:1") != "1:1" for row in rows):
        notes.append(f"Sparsity is not modelled: {sparse} of the {len(rows)} layers give one, and run dense.")
    return Network(path.stem, tuple(layers), outputs, notes=tuple(notes))


def _product(row: Row, dims: Mapping[str, int]) -> tuple[Gemm, str]:
    try:
        sizes = {column: _size(column, cell, dims) for column, cell in row.sizes.items()}
        batch = sizes.get("batch", 1)
        if "stride" in sizes:
            return _convolution(sizes, batch, depthwise="DP" in row.cells.get("name", "")), "Conv"
        a_t, b_t = (_truth(column, row.cells.get(column, "")) for column in ("a_t", "b_t"))
        return Gemm(sizes["m"], sizes["n"], sizes["k"], batch, transpose_a=a_t, transpose_b=b_t), "Gemm"
    except BadInput as error:
        raise BadInput(error.message, row.span, field=error.details.get("field")) from None


def _size(column: str, cell: str, dims: Mapping[str, int]) -> int:
    if cell in dims:
        return dims[cell]
    if not cell:
        raise BadInput(f"the row has no value for {column}", field=column)
    size = _whole_number(cell)
    if not 1 <= size <= MAX_DIMENSION:
        raise BadInput(f"{column} must be a whole number from 1 to {MAX_DIMENSION:,}, not '{cell}'", field=column)
    return size


def _whole_number(cell: str) -> int:
    """0 if it is none. 1.024E+03 is one, but 1.02E+03 has been rounded."""
    if number := PLAIN.fullmatch(cell) or IN_THOUSANDS.fullmatch(cell):
        return int(re.sub(r"\D", "", number[1]))
    if number := SCIENTIFIC.fullmatch(cell):
        first, decimals, power = number[1], number[2] or "", int(number[3])
        if len(decimals) >= power and not decimals[power:].strip("0"):
            return int(first + decimals[:power])
    return 0


def _truth(column: str, cell: str) -> bool:
    if cell.lower() not in TRUTH:
        raise BadInput(f"{column} must be true or false, not '{cell}'", field=column)
    return TRUTH[cell.lower()]


def _convolution(sizes: Mapping[str, int], images: int, depthwise: bool) -> Gemm:
    """SCALE-Sim's convolution: a last window may overhang the input, and a depthwise layer gives each channel all
    the filters. Channels are stored last, but first where each is a group of its own."""
    height, width, rows, columns, channels, filters, stride = (sizes[column] for column in CONVOLUTION)
    if rows > height or columns > width:
        raise BadInput(f"the {rows}x{columns} filter is larger than the {height}x{width} input")
    windows = [
        views.Window(taps, stride, 1, 0, ceil_div(side - taps + stride, stride))
        for side, taps in ((height, rows), (width, columns))
    ]
    if depthwise:
        shapes = [(channels * filters, 1, rows, columns), (images, channels, height, width)]
        lowered = convolution(dense("B", shapes[1]), dense("A", shapes[0]), windows, channels, channels_last=False)
    else:
        shapes = [(images, height, width, channels), (rows, columns, channels, filters)]
        image = views.transposed(dense("A", shapes[0]), (0, 3, 1, 2))
        weights = views.transposed(dense("B", shapes[1]), (3, 2, 0, 1))
        lowered = convolution(image, weights, windows, 1, channels_last=True)
    assert lowered, "a dense image has every view"
    a, b = views.summed_in_order(lowered.a, lowered.b, follow_a=not depthwise)
    (batch, m, k), n = a.shape, b.shape[2]
    operands = (Operand(shapes[0], views.as_operand(a, "A")), Operand(shapes[1], views.as_operand(b, "B")))
    return Gemm(m, n, k, batch, operands=operands)
