"""A local array that is never filled from memory must be stored before it is read, at whatever index."""

import numpy as np
from support.kernels import assert_sound, kernel
from support.proofs import spoiled

from meshloom.design.cells import Immediate, Write
from meshloom.verify import certify

CHASE = """import numpy as np
def f(x, y):
    for t in range(len(y)):
        table = x * (t + 1) % len(x)
        at = x[t]
        for step in range(3):
            at = table[at * at - at]
        y[t] = at"""


def test_a_table_that_is_stored_whole_may_be_read_at_any_index():
    found = kernel(CHASE, {"x": np.arange(8) % 2, "y": np.zeros(1, np.int64)})
    assert_sound(found)
    assert not certify(spoiled(found.design, Write, lambda _: {"guard": Immediate(0)}, lambda _: True, True)).rechecked
