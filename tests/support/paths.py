"""Where the tests' inputs lie. `SHARED` is outside the repository, and a test that needs it skips without it."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CASES = ROOT / "tests" / "cases"
EXAMPLES_DIR = ROOT / "examples"
MEASUREMENTS = ROOT / "benchmarks" / "data" / "published"
SHARED = ROOT.parent / "shared" / "data"
