"""Brings the JSON of a design that an earlier release stored up to the present format."""

from typing import Any

Json = dict[str, Any]


def from_format_1(design: Json) -> Json:
    """Changes the design in place, and gives it."""
    for phase in design["phases"]:
        phase["regions"] = [{"schedule": phase.pop("schedule")}]
    return design | {"format": 2}
