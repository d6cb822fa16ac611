"""How a chip's arithmetic departs from IEEE fp32."""

from dataclasses import dataclass

from meshloom.ir.precision import Precision


@dataclass(frozen=True)
class Arithmetic:
    """By default every operation is fp32's, and a sum may be taken in any order.

    Any value but a running sum may be rounded to `working`. A function such as exp, or a quotient, may be off by the
    share `function_error`, and each term of a sum of products by `product_error`. Such a sum is rounded to
    `accumulator`, `roundings` times for each term. Where the user chose these, `advice` names the finer choice.
    Each step of a running product may be off by `running_error`. `ordering` is the way out where a sum's order matters.
    Where chips share a sum, rounding its parts for their links may move it by `shared_error` of its terms' norm.
    """

    working: Precision = Precision.Fp32
    function_error: float = 0.0
    product_error: float = 0.0
    accumulator: Precision = Precision.Fp32
    roundings: float = 0.0
    advice: str = ""
    running_error: float = 0.0
    ordering: str = "give --ordered-floats"
    shared_error: float = 0.0
