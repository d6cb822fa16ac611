"""The operation table, the reference and the simulator each have their own arithmetic. Here they meet."""

import math
from itertools import product

import numpy as np
import pytest

from meshloom.interp.elementwise import ARRAY_MEANINGS
from meshloom.interp.rounding import FORMATS, nearest
from meshloom.ir.ops import OPS
from meshloom.sim.cgra.alu import FLOAT_UNITS, INTEGER_UNITS
from meshloom.sim.formats import rounded

SAMPLES = {
    "i": [0, 1, -1, 2, -7, 63, 64, 3**20],
    "f": [0.0, 1.0, -1.0, 2.5, -3.75, 2049.0, 65520.0, 3 * 2.0**-25, 2.0**70, math.inf, -math.inf, math.nan],
}


@pytest.mark.parametrize("op", [op for op in OPS if "select" not in op])
def test_the_arrays_and_the_cgra_mean_what_the_table_says(op):
    pools = [SAMPLES[letter][:: 1 + 2 * (len(OPS[op].takes) == 3)] for letter in OPS[op].takes]
    for numbers in product(*pools):
        try:
            expected = OPS[op].meaning(*numbers)
        except (ArithmeticError, ValueError):
            continue
        with np.errstate(all="ignore"):
            found = ARRAY_MEANINGS[op](*map(np.asarray, numbers)), (FLOAT_UNITS | INTEGER_UNITS)[op](*numbers)
        if OPS[op].gives == "float":
            for value, digits in zip(found, (1e-14, 1e-7), strict=True):  # a CGRA's word is fp32
                assert value == pytest.approx(expected, rel=digits, nan_ok=True, abs=0), numbers
        elif abs(expected) < 2**63:
            assert found == (expected,) * 2, numbers


@pytest.mark.parametrize("precision", FORMATS)
def test_the_reference_and_the_simulator_round_alike(precision):
    random = np.random.default_rng(0)
    values = (random.normal(size=(200, 40)) * 10.0 ** random.integers(-9, 7, (200, 1))).astype(np.float32)
    values[0] = np.arange(40) / 2 + 120
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(nearest(values.astype(float), precision), rounded(values, precision))
