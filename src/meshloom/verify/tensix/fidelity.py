"""The fidelities at which the matrix unit may multiply, where the user asks for none."""

from meshloom.design.tensix import Math
from meshloom.ir.precision import Precision
from meshloom.target.tensix import PASSES, Tensix, full_fidelity
from meshloom.verify.findings import require


def has_hifi4_fault(math: Math, target: Tensix) -> bool:
    return target.core.hifi4_fp32_fault and math.accumulator is Precision.Fp32


def check_fidelity(math: Math, a: Precision, b: Precision, target: Tensix) -> None:
    """It uses every bit of the operands, or as many as it can without the chip's fault."""
    passes, most = PASSES[math.fidelity], PASSES["hifi3" if has_hifi4_fault(math, target) else "hifi4"]
    require(passes >= min(PASSES[full_fidelity(a, b)], most), f"drops bits of its operands at {math.fidelity}")
    require(passes <= most, "uses HiFi4 with an fp32 DST, which gives rare wrong floats here")
