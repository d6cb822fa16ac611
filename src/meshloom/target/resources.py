"""Each resource of a chip, as the change to its fields that doubles it."""

from functools import reduce
from typing import Any, Literal

from meshloom.target.cgra import Cgra, ElementSet
from meshloom.target.families import AnyTarget
from meshloom.target.rdu import Rdu
from meshloom.target.tensix import Tensix

Change = dict[str, Any]
"""What `--set` takes. Its first key names it, and any others must grow with that one."""


def rates(target: AnyTarget) -> list[tuple[Literal["dram", "links"], Change]]:
    """The changes to how fast data reach the chip. They leave every design legal."""
    found: list[tuple[Literal["dram", "links"], Change]] = [("dram", _doubled(target, "dram.gbps"))]
    if isinstance(target, Rdu) and target.capacity_dram:
        found.append(("dram", _doubled(target, "capacity_dram.gbps")))
    if isinstance(target, Tensix):
        links = "noc.bytes_per_cycle dram.read_bytes_per_cycle dram.write_bytes_per_cycle"
        found.append(("links", _doubled(target, links)))
    return found


def resources(target: AnyTarget) -> list[Change]:
    return [change for _, change in rates(target)] + _structures(target)


def _structures(target: AnyTarget) -> list[Change]:
    keys: tuple[str, ...]
    if isinstance(target, Rdu):
        keys = ("mesh.rows", "pcu.lanes pmu.banks ag.bytes_per_cycle", "pcu.stages", "pcu.vector_in", "pcu.registers")
        keys += ("pmu.kib", "pmu.banks", "links.vector", "links.scalar", "ag.count")
        return [_doubled(target, each) for each in keys]
    if isinstance(target, Tensix):
        keys = ("core.l1_bytes", "core.dst_tiles", "core.unpack_bytes_per_cycle", "core.pack_bytes_per_cycle")
        return [_more_cores(target), *(_doubled(target, each) for each in keys)]
    keys = ("mesh.rows", "mesh.cols", "registers", "config_words", "fusion", "stages")
    regions = {"memory": target.memory} | {f"only.{unit}": region for unit, region in target.only.items()}
    wider = [{f"{name}.at": at} for name, region in regions.items() if (at := _widened(target, region))]
    return [*(_doubled(target, each) for each in keys), *wider]


def _doubled(target: AnyTarget, keys: str) -> Change:
    values: Change = {key: reduce(getattr, key.split("."), target) for key in keys.split()}
    return {key: [2 * n for n in value] if isinstance(value, tuple) else 2 * value for key, value in values.items()}


def _more_cores(target: Tensix) -> Change:
    """Rows that the chip has to spare are used first, and the torus grows for the rest."""
    noc, rows = target.noc, 2 * target.mesh.rows
    added = range(noc.height, noc.height + rows - len(noc.core_rows))
    torus = {"noc.height": added.stop, "noc.core_rows": [*noc.core_rows, *added]} if added else {}
    return {"mesh.rows": rows, **torus}


def _widened(target: Cgra, region: ElementSet) -> list[list[int]]:
    """The region's `at`, with as many further elements as it has, the nearest first. Empty if it has them all."""
    places = [divmod(site, target.mesh.cols) for site in range(target.elements)]
    inside = [place for place in places if region.holds(*place)]
    outside = sorted(
        set(places) - set(inside),
        key=lambda place: (min((abs(place[0] - row) + abs(place[1] - col) for row, col in inside), default=0), place),
    )
    return [list(place) for place in (*region.at, *outside[: len(inside)])] if outside else []
