"""What a network's layers compute, read straight from their workloads with no design."""

import numpy as np

from meshloom.interp.evaluate import evaluate
from meshloom.ir.gemm import Gemm
from meshloom.ir.ops import OPS


def addresses(layout):
    """Each element's address, and whether it is inside the borders."""
    digits = [digit for axis in layout.axes for digit in axis]
    places = np.indices([digit.size for digit in digits]).reshape(len(digits), *layout.shape)
    address = layout.offset + sum(place * digit.stride for place, digit in zip(places, digits, strict=True))
    real = np.ones(layout.shape, bool)
    for number, border in enumerate(layout.borders):
        steps = [place * digit.step for place, digit in zip(places, digits, strict=True) if digit.border == number]
        real &= (border.start + sum(steps) >= 0) & (border.start + sum(steps) < border.limit)
    return address, real


def product_values(gemm, tensors):
    values = {}
    for name, tensor in tensors.items():
        address, real = addresses(gemm.storage[name].layout)
        assert address[real].min(initial=0) >= 0
        values[name] = np.where(real, tensor.reshape(gemm.storage[name].shape).ravel()[address * real], 0).astype(float)
    result = values["product"] = values["A"] @ values["B"]
    for step in gemm.epilogue:
        result = values[step.name] = np.vectorize(OPS[step.op].meaning)(*(values.get(arg, arg) for arg in step.args))
    stored = np.full(gemm.storage["C"].shape, np.nan)
    stored.ravel()[addresses(gemm.storage["C"].layout)[0]] = result
    return {"C": stored}


def network_values(network, inputs, unfused=False):
    memory = {name: make(inputs) for name, make in network.prepared.items()}
    for layer in (part for whole in network.layers for part in (unfused and whole.unfused) or [whole]):
        tensors = {name: memory[tensor] for name, tensor in layer.reads.items()}
        if isinstance(layer.workload, Gemm):
            made = product_values(layer.workload, tensors)
        else:
            args = {
                array.name: tensors.get(array.name, np.zeros(array.shape))
                .reshape(array.shape)
                .astype(float if array.precision.is_float else int)
                for array in layer.workload.arrays
            }
            made = evaluate(layer.workload, args).arrays
        memory |= {tensor: made[name] for name, tensor in layer.writes.items()}
    return {name: memory[output.tensor].reshape(output.shape) for name, output in network.outputs.items()}
