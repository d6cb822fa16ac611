"""Where the benchmarks' inputs lie. `SHARED` is outside the repository."""

import csv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
DATA = ROOT / "benchmarks" / "data"
KERNELS = ROOT / "benchmarks" / "loop_kernels"
SHARED = ROOT.parent / "shared" / "data"


def rows_of(path):
    """Those of a CSV file with a header."""
    return list(csv.DictReader(path.read_text(encoding="utf-8").splitlines()))


def published_rows(name):
    """Those of one of the tables of published measurements."""
    return rows_of(DATA / "published" / name)
