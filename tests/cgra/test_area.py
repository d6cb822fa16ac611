"""The area table, against what yosys gave for fabrics that the fit did not see (benchmarks/cgra_area.py)."""

import pytest
from msgspec.structs import replace

from meshloom.target.inventory import areas_mm2
from meshloom.target.load import load_target

KEYS = ("word_bits", "mesh.rows", "mesh.cols", "registers", "config_words", "scalars", "stages")


def area(changes, units=None):
    target = load_target("cgra-4x4", changes)
    funcs = {name: unit for name, unit in target.funcs.items() if units is None or name in units}
    return areas_mm2(replace(target, funcs=funcs))


@pytest.mark.parametrize(
    ("fields", "units", "synthesised"),
    [((32, 4, 4, 8, 32, 16, 64), None, 78.4), ((32, 2, 2, 4, 8, 8, 8), ["FAdd", "FMul", "FCmp"], 6.4)],
)
def test_the_model_is_near_yosys(fields, units, synthesised):
    assert sum(area(dict(zip(KEYS, fields, strict=True)), units).values()) == pytest.approx(synthesised, rel=0.1)


def test_a_unit_takes_area_only_where_it_is():
    everywhere, once, nowhere = (
        area(changes, units)["compute"]
        for changes, units in (({}, ["FDiv"]), ({"only.FDiv.at": [[0, 0]]}, ["FDiv"]), ({}, []))
    )
    assert everywhere - nowhere == pytest.approx(16 * (once - nowhere)) and once > nowhere
    assert area({"precisions": ["int32"]}, ["FDiv"])["compute"] == nowhere
