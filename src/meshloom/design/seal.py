"""Telling a design that is as its mapper made it from one that has been changed.

The proof reads a design's stages, but the model reads its schedules, and only the mapper makes the two agree.
"""

import hashlib
from typing import Any

import msgspec
from msgspec.structs import replace

from meshloom.design.design import Design


def sealed(design: Design) -> Design:
    """For what a mapper has just made."""
    return replace(design, seal=_checksum(design))


def is_intact(design: Design) -> bool:
    return design.seal == _checksum(design)


def same_stages(first: Design, second: Design) -> bool:
    """Whether two designs differ at most in what their mappers say about them."""
    return _checksum(_unexplained(first)) == _checksum(_unexplained(second))


def _checksum(design: Design) -> str:
    return hashlib.sha256(msgspec.json.encode(replace(design, seal=""))).hexdigest()[:32]


def _unexplained(design: Design) -> Design:
    nothing: Any = None
    phases = tuple(
        replace(phase, regions=tuple(replace(each, schedule=nothing) for each in phase.regions), router="", narrowed="")
        for phase in design.phases
    )
    return replace(design, phases=phases, parts=tuple(map(_unexplained, design.parts)), declined=(), seal="")
