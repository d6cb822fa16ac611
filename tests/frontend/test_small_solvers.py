"""A small matrix is solved by the same loops as a large one, so it takes no more of a memory's ports."""

import numpy as np
import pytest
from support.programs import python

from meshloom.ir import walk


@pytest.mark.parametrize("name", ["inv", "cholesky"])
@pytest.mark.parametrize("size", [3, 4])
def test_a_small_solver_is_not_unrolled(name, size):
    text = f"import numpy as np\ndef f(a):\n return np.linalg.{name}(a)"
    small, large = (python(text, a=np.eye(n)) for n in (size, 16))
    assert len(walk.loops(small.body)) == len(walk.loops(large.body))
