"""The share of loop designs that are proved, the CPU time of a certificate, and bitwuzla's opinion of each proof.

python benchmarks/proofs.py [RANDOM PROGRAMS OF EACH KIND]
"""

import statistics
import sys
import time
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support import programs
from support.proofs import mapped, opinion

from meshloom.errors import Refused
from meshloom.frontend.functions import read_function
from meshloom.verify import certify

TARGETS = ("plasticine", "plasticine-sara")
PINS = ({"par": 2, "tile": (2,)}, {"tile": (3,)}, {"lanes": 4}, {"tile": (2, 3)}, {"lanes": 1, "par": 1})
SOLVER_MILLISECONDS = 2000


def designs(count):
    """Each random program is mapped freely, and again with a pinned schedule if it can take that."""
    for target in TARGETS:
        for name in programs.SEVEN_LOOPS:
            yield "seven loops", mapped(*programs.seven_loop(name)[:2], target)
        for size in (1000, 1_000_000):
            for name in programs.EXAMPLES:
                yield f"examples, {size:,} elements", mapped(programs.example(name, size)[0], {}, target)
    for seed in range(count):
        exits = seed % 4 == 3
        for group, (source, arguments) in (
            ("random loops", programs.random_loop(seed, exits)),
            ("random nests", programs.random_nest(seed, exits, floats=seed % 3 == 2)),
        ):
            function = read_function(source, "f", arguments)
            for options in ({}, PINS[seed % len(PINS)]):
                with suppress(Refused):
                    yield group, mapped(function, arguments, **options)


def main(count=300):
    certify(next(designs(0))[1])
    times, tally = defaultdict(list), defaultdict(Counter)
    for group, design in designs(count):
        start = time.process_time()
        certificate = certify(design)
        times[group].append(1e3 * (time.process_time() - start))
        tally[group][certificate.verdict] += 1
        if certificate.rechecked:
            with suppress(Refused):
                tally[group][f"solver {opinion(design, SOLVER_MILLISECONDS)}"] += 1
        else:
            print(f"{design.workload.source.text}\n{design.options}\n{certificate.failures}")
    for group, spent in times.items():
        counts = ", ".join(f"{number} {what}" for what, number in sorted(tally[group].items()))
        taken = f"median {statistics.median(spent):.1f} ms, most {max(spent):.0f} ms"
        print(f"{group:29} {len(spent):4} designs, {taken}: {counts}")
    return any(each["solver sat"] or each["refuted"] for each in tally.values())


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
