"""Advice by experiment. A family's model only says what binds; a change is named here, once it has been tried.

Every report tries the changes of rate that leave the design as it is, which takes one more run of the model.
`--what-if` maps the workload again for each of the chip's resources.
"""

from contextlib import suppress

from msgspec.structs import replace

from meshloom.cost.estimate import Estimate
from meshloom.design.design import Design
from meshloom.errors import BadInput
from meshloom.pipeline import families
from meshloom.report.what_if import WORTHWHILE, WhatIf, doubling
from meshloom.target.families import AnyTarget
from meshloom.target.load import load_target
from meshloom.target.resources import rates

SURE_GAIN = WORTHWHILE + 0.02
"""A new search may end a little worse than the old design does on the changed chip."""


def advised(design: Design, estimate: Estimate) -> Estimate:
    """Where DRAM seems to bind but more of it gains too little, what binds is what the model names next."""
    limit, text = estimate.limit or estimate.bound, estimate.limited_by
    if limit not in ("dram", "links"):
        return replace(estimate, limit=limit)
    for resource, change in rates(design.target):
        with suppress(BadInput):  # past the largest rate that a target may have
            tried = families.estimate(_on(design, load_target(design.target, change)))
            if (speedup := estimate.modeled_cycles / max(tried.modeled_cycles, 1)) >= SURE_GAIN:
                advice = f"{text.removesuffix('.')}. {doubling(WhatIf(change, speedup))} with the same design."
                return replace(estimate, limit=resource, limited_by=advice)
            if limit == "dram" and tried.limit not in ("dram", None):
                limit, text = tried.limit or limit, f"{tried.limited_by.removesuffix('.')}. DRAM is about as busy."
    if limit == "dram":
        limit, text = "links", f"{text.removesuffix('.')}. More dram.gbps would gain little."
    return replace(estimate, limit=limit, limited_by=text)


def _on(design: Design, target: AnyTarget) -> Design:
    return replace(design, target=target, parts=tuple(_on(part, target) for part in design.parts))
