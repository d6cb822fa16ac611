"""Kernels whose arrays start or end in memory units."""

import numpy as np
import pytest
from support import programs
from support.faults import put

import meshloom
from meshloom.ir.workload import Options
from meshloom.mapping.rdu.home_sites import central_memories
from meshloom.pipeline.flow import compile_workload
from meshloom.target.load import load_target
from meshloom.verify import certify


def on_chip(name, size=1024):
    function, arguments = programs.example(name, size)
    tier = {array.name: "sram" for array in function.arrays}
    return compile_workload(function, load_target("plasticine"), Options(tier=tier), arguments)


@pytest.mark.parametrize("name", ["dot", "saxpy", "stencil", "softmax", "spmv"])
def test_no_byte_crosses_the_pins(name):
    result = on_chip(name)
    run = result.simulate()
    assert result.row.certificate and run.matches_reference
    assert result.row.dram_bytes == run.row.simulation.dram_bytes == 0
    assert result.row.lower_bound_cycles <= run.cycles == pytest.approx(result.row.modeled_cycles, rel=0.05)


def test_an_array_over_several_memory_units():
    result = on_chip("saxpy", 100_000)
    assert [len(each.units) for each in result.design.phases[0].buffers if each.name in "xy"] == [2, 2]
    assert result.row.certificate and result.simulate().matches_reference


def test_a_home_that_is_too_small_is_refuted():
    design = on_chip("dot").design
    assert design.phases[0].buffers[0].name == "x"
    assert "does not fit the buffer" in certify(put(design, ("phases", 0, "buffers", 0, "shape"), (8,))).failures[0]


def test_an_array_that_is_larger_than_the_chip_is_refused():
    large = np.zeros(5_000_000, np.float32)
    with pytest.raises(meshloom.Refused, match="x in SRAM does not fit"):
        meshloom.compile("examples/dot.py", args={"x": large, "y": large}, tier={"x": "sram"})


def spread(name, size, par, units):
    """Every array of the full size has so many memory units."""
    function, arguments = programs.example(name, size)
    target = load_target("plasticine")
    large = [array.name for array in function.arrays if np.prod(array.shape) > size // 2]
    free = iter(central_memories(target))
    sites = {array: tuple(next(free) for _ in range(units)) for array in large}
    options = Options(tier=dict.fromkeys(large, "sram"), sites=sites, par=par)
    return compile_workload(function, target, options, arguments)


@pytest.mark.parametrize(("name", "par", "units"), [("saxpy", 4, 4), ("saxpy", 3, 7), ("stencil", 4, 4), ("dot", 2, 2)])
def test_instances_stream_from_their_own_units_of_a_home(name, par, units):
    one, many = (spread(name, 32768, each, units) for each in (1, par))
    run = many.simulate()
    assert many.row.certificate and run.matches_reference
    assert run.cycles == pytest.approx(many.row.modeled_cycles, rel=0.05)
    assert run.cycles < 1.25 / par * one.row.modeled_cycles
