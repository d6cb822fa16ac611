"""Maps a function onto an RDU, runs it, and holds the run beside CPython's and the model's."""

from functools import cache
from typing import NamedTuple

import numpy as np
from support.programs import cpython

from meshloom.cost.estimate import Estimate
from meshloom.design.cells import Compute
from meshloom.design.design import Design
from meshloom.design.program import leaves
from meshloom.frontend.functions import read_function
from meshloom.frontend.reference import run_function
from meshloom.ir.function import Source
from meshloom.ir.workload import Options
from meshloom.mapping.rdu.cells import map_function
from meshloom.pipeline.families import estimate
from meshloom.pipeline.functions import outcome
from meshloom.sim.run import Run, run
from meshloom.target.load import load_target
from meshloom.verify import certify

target_named = cache(load_target)


class Trial(NamedTuple):
    design: Design
    model: Estimate
    run: Run
    args: dict

    @property
    def schedule(self):
        (phase,) = self.design.phases
        return phase.schedule

    @property
    def returned(self):
        return outcome(self.design.workload, self.run).returned(self.design.workload)

    def model_is_within(self, share):
        return abs(self.model.modeled_cycles - self.run.cycles) <= max(50, share * self.run.cycles)

    def is_right(self, tolerance=1e-4):
        """Against CPython, on Python's own numbers, or the LOGOS interpreter. Integers must be exact."""
        function = self.design.workload
        if function.source.language == "python":
            wide = {name: _widened(value) for name, value in self.args.items()}
            expected, left = cpython(function.source, function.name, wide)
        else:
            reference = run_function(function, self.args)
            expected, left = reference.returned(function), reference.arrays
        pairs = list(zip(self.returned, expected, strict=True))
        pairs += [(self.run.outputs[array.name], left[array.name]) for array in function.output_arrays]
        return not self.run.notes.get("hazards") and all(_same(*pair, tolerance) for pair in pairs)


def _widened(value):
    """NumPy's narrow scalars would wrap or round where Python's do not."""
    return value.astype(float if value.dtype.kind == "f" else object) if isinstance(value, np.ndarray) else value


def _same(ours, theirs, tolerance):
    ours, theirs = np.asarray(ours), np.asarray(theirs)
    if ours.shape != theirs.shape or ours.dtype.kind != "f":
        return ours.tolist() == theirs.tolist()
    theirs = theirs.astype(float)
    return np.allclose(ours, theirs, rtol=0, atol=tolerance * max(1.0, np.abs(theirs).max(initial=0)))


def computes(phase):
    return [op for stage in phase.stages for op in leaves(stage.program) if isinstance(op, Compute)]


def floats(*shape):
    return np.random.default_rng(sum(shape)).uniform(-1, 1, shape).astype(np.float32)


def integers(below, *shape):
    return np.random.default_rng(sum(shape)).integers(0, below, shape, dtype=np.int32)


def assert_sound(found):
    assert found.is_right()
    assert certify(found.design).verdict == "proved"
    assert found.model_is_within(0.1)
    assert found.model.lower_bound_cycles <= min(found.run.cycles, found.model.modeled_cycles)


def trial(function, args, target="plasticine", **options):
    design = map_function(
        function, target_named(target) if isinstance(target, str) else target, Options(**options), args
    )
    return Trial(design, estimate(design), run(design, args), args)


def kernel(text, args, target="plasticine", **options):
    """A trial of the one function in some Python."""
    return trial(read_function(Source("python", "kernel.py", text), None, args), args, target, **options)
