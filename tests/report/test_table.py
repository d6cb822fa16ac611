import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from meshloom.errors import printable
from meshloom.report.table import csv_cells, csv_line


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1+1", "@SUM(A1)", "  =1+1", "'quoted"])
def test_a_formula_stays_text(text):
    assert csv_line([text, -1, None]) == f'"\'{text}",-1,""\n'


@given(st.lists(st.text("=+-@'\", \t\r\n\0a;", min_size=1), min_size=1))
def test_any_text_is_one_line_that_reads_back(cells):
    line = csv_line(cells)
    assert len(line.splitlines()) == 1
    assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in next(csv.reader([line])))
    assert csv_cells(line) == [printable(cell) for cell in cells]
