"""Maps seeded random programs onto an RDU, and compares each simulation with CPython or the LOGOS interpreter.

    python benchmarks/random_nests.py [PROGRAMS] [FIRST SEED] [nests|loops|affine]

Every fourth program has early exits, every fifth nest has floats, and every third pins a schedule. A pinned schedule
that the program's dependences forbid is refused, and the program is then mapped freely. Affine nests have triangular
bounds and updates in place, and are transformed wherever that is no slower, however short they are.
"""

import sys
from collections import Counter
from pathlib import Path
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.affine_nests import affine_nest
from support.kernels import trial
from support.programs import random_loop, random_nest

from meshloom.errors import MeshloomError, Refused
from meshloom.frontend.functions import read_function
from meshloom.mapping.rdu.cells import optimiser, search
from meshloom.verify import certify

PINS = ({"tile": (3,)}, {"par": 2}, {"lanes": 3}, {"tile": (2, 5)}, {"as_written": True})


def attempt(seed, kind):
    if kind == "affine":
        source, args = affine_nest(seed, 6 if seed % 3 else 20)
        with patch.object(search, "SHORT_PHASE", 0), patch.object(optimiser, "LEAST_GAIN", 0.7):
            return trial(read_function(source, "f", args), args)
    exits = seed % 4 == 3
    source, args = random_nest(seed, exits, seed % 5 == 4) if kind == "nests" else random_loop(seed, exits)
    function, target = read_function(source, "f", args), "plasticine" if seed % 7 else "plasticine-sara"
    if seed % 3 == 2:
        try:
            return trial(function, args, target, **PINS[seed // 3 % len(PINS)])
        except Refused:
            pass
    return trial(function, args, target)


def main(programs=2000, first=0, kind="nests"):
    tally = Counter()
    for seed in range(int(first), int(first) + int(programs)):
        try:
            found = attempt(seed, kind)
        except MeshloomError as error:
            print(f"seed {seed}: {error}")
            tally[error.kind] += 1
            continue
        checks = {
            "same as the reference": found.is_right(),
            "proved": certify(found.design).verdict == "proved",
            "modelled closely": found.model_is_within(0.05 if kind == "loops" else 0.1),
            "above the lower bound": found.model.lower_bound_cycles <= found.run.cycles,
        }
        tally["transformed"] += bool(found.design.rewrites)
        tally.update(check for check, holds in checks.items() if holds)
        for check in (check for check, holds in checks.items() if not holds):
            print(f"seed {seed}: not {check} (modelled {found.model.modeled_cycles}, simulated {found.run.cycles})")
    print(f"{programs} {kind}: " + ", ".join(f"{count} {what}" for what, count in tally.items()))
    return tally["same as the reference"] != int(programs)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
