"""CPU time to certify a mapped product, once the checker is imported.

python benchmarks/certify.py
"""

import time

from meshloom.ir.gemm import Gemm
from meshloom.ir.workload import Options
from meshloom.mapping.rdu.matmul import map_gemm
from meshloom.target.load import load_target
from meshloom.verify import certify

CASES = [
    ("plasticine", Gemm(640, 640, 640)),
    ("plasticine", Gemm(4096, 4096, 4096)),
    ("plasticine-sara", Gemm(4096, 4096, 4096)),
    ("sn40l", Gemm(8192, 8192, 8192, dtype="bf16")),
]


def main():
    certify(map_gemm(Gemm(1, 1, 1), load_target("plasticine"), Options()))
    for target, gemm in CASES:
        design = map_gemm(gemm, load_target(target), Options())
        start = time.process_time()
        certificate = certify(design)
        spent = time.process_time() - start
        pcus = sum(unit.kind == "pcu" for unit in design.phases[0].units)
        print(
            f"{target:16} {gemm.name:24} {pcus:5} PCUs {certificate.steps:7} steps {spent * 1e3:6.0f} ms",
            certificate.verdict,
        )


if __name__ == "__main__":
    main()
