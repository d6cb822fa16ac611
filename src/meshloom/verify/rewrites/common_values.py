"""Common values: some that were made twice are made once, and every reader gets what it did."""

from meshloom.ir.rewrites import Rewrite
from meshloom.ir.workload import Options, Workload
from meshloom.verify.findings import Findings
from meshloom.verify.value_numbering import check_same_values


def check(before: Workload, step: Rewrite, options: Options, findings: Findings) -> None:
    check_same_values(before, step, findings)
