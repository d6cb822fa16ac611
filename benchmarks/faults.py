"""Plants random faults in saved designs, simulates each, and counts what the checker rejects.

    python benchmarks/faults.py [FAULTS PER DESIGN] [SEED]

A fault has escaped if the checker accepts it though it changes the simulated result or breaks a rule.
"""

import sys
from collections import Counter, defaultdict
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.faults import faults
from support.trials import LOOPS, PRODUCTS, broken_rules, loop, outcome, product, small_integers

from meshloom.design.storage import dumps, loads
from meshloom.errors import MALFORMED
from meshloom.verify import certify

COLUMNS = ("planted", "changed the run", "refuted", "unknown", "accepted", "escaped")


def designs():
    for name in PRODUCTS:
        yield "products", name, product(name), small_integers(product(name))
    for name in LOOPS:
        yield "loops", name, *loop(name)


def changes_the_run(design, arguments, expected):
    """The simulator is only ever given designs that name what exists, so it may fail in any way on others."""
    try:
        return outcome(design, arguments) != expected
    except (*MALFORMED, MemoryError):
        return True


def main(count=70, seed=0):
    table = defaultdict(Counter)
    for group, name, design, arguments in designs():
        assert (certificate := certify(design)).rechecked, (name, certificate.failures)
        expected = outcome(design, arguments)
        for fault in faults(design, count, seed):
            saved = loads(dumps(fault.design))
            verdict, changed = certify(saved).verdict, changes_the_run(saved, arguments, expected)
            escaped = verdict == "proved" and bool(changed or broken_rules(saved))
            if escaped:
                print(f"escaped in {name}: {fault.description}")
            for row in (fault.kind, group, "all"):
                table[row].update({"planted": 1, "changed the run": changed, "escaped": escaped})
                table[row]["accepted" if verdict == "proved" else verdict] += 1
    print(f"{'':10}", *(f"{column:>16}" for column in COLUMNS))
    for row in sorted(table, key=lambda row: (row == "all", row in ("products", "loops"))):
        print(f"{row:10}", *(f"{table[row][column]:16}" for column in COLUMNS))
    return table["all"]["escaped"] > 0


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
