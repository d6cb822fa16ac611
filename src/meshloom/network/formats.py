"""The number formats that a network's layers run in."""

from dataclasses import replace as replace_fields

from msgspec.structs import replace

from meshloom.errors import BadInput
from meshloom.ir.gemm import Gemm
from meshloom.ir.network import Layer, Network
from meshloom.ir.precision import Precision
from meshloom.pipeline.request import with_formats
from meshloom.target.families import AnyTarget


def in_formats(
    network: Network, target: AnyTarget, dtype: Precision | None, dtype_b: Precision | None, out_dtype: Precision | None
) -> Network:
    """A list's products take the formats as one product would. In a graph each result is another layer's operand, so
    there is one format, and `dtype_b` is the weights'. Left out, it is the file's, if the target multiplies that."""
    usual = with_formats(Gemm(1, 1, 1), target).dtype  # type: ignore[union-attr]
    if network.reference is None:
        layers = tuple(_product_in(layer, dtype or usual, dtype_b, out_dtype) for layer in network.layers)
        return replace_fields(network, layers=layers)
    chosen = dtype or (network.precision if network.precision in target.precisions else usual)
    assert chosen
    of_weights = dtype_b or chosen
    if not (chosen.is_float and of_weights.is_float):
        raise BadInput("an ONNX model runs in float formats", field="dtype")
    if dtype_b and not any(layer.weights for layer in network.layers):
        raise BadInput("--dtype B= is the format of the products' weights, and the model has none", field="dtype")
    if out_dtype not in (None, chosen):
        raise BadInput(
            f"each layer's result is another's operand, so it is {chosen}, not {out_dtype}", field="out_dtype"
        )
    notes = network.notes
    if not dtype and network.precision not in (None, chosen):
        notes += (f"The file is in {network.precision}, which {target.name} does not multiply; it runs in {chosen}.",)

    def retyped(layer: Layer) -> Layer:
        layer = replace_fields(layer, unfused=tuple(map(retyped, layer.unfused)))
        if isinstance(layer.workload, Gemm):
            a, b = (of_weights if layer.weights == operand else chosen for operand in "AB")
            return _product_in(layer, a, b, chosen)
        arrays = (
            replace(each, precision=chosen) if each.precision.is_float else each for each in layer.workload.arrays
        )
        return replace_fields(layer, workload=replace(layer.workload, arrays=tuple(arrays)))

    coarsest = min(chosen, of_weights, key=lambda precision: precision.bits)
    return replace_fields(network, layers=tuple(map(retyped, network.layers)), precision=coarsest, notes=notes)


def _product_in(layer: Layer, dtype: Precision | None, dtype_b: Precision | None, out_dtype: Precision | None) -> Layer:
    return replace_fields(layer, workload=replace(layer.workload, dtype=dtype, dtype_b=dtype_b, out_dtype=out_dtype))
