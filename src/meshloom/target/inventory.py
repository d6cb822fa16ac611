"""What a chip is made of, counted from its fields. A target's `[area]` table prices each item."""

from meshloom.target.cgra_inventory import fabric_inventory
from meshloom.target.families import AnyTarget
from meshloom.target.rdu import Rdu
from meshloom.target.tensix import TILE, Tensix

Inventory = dict[str, dict[str, float]]
"""For each part of the chip, such as compute, sram, links and dram, how many of each item it has."""


def inventory(target: AnyTarget) -> Inventory:
    if isinstance(target, Rdu):
        return _mesh(target)
    return _torus(target) if isinstance(target, Tensix) else fabric_inventory(target)


def areas_mm2(target: AnyTarget) -> dict[str, float] | None:
    """By part, if the target gives areas. An item that it leaves out takes none."""
    if not target.area:
        return None
    parts = inventory(target).items()
    return {part: sum(target.area.get(item, 0) * count for item, count in items.items()) / 1e6 for part, items in parts}


def _mesh(target: Rdu) -> Inventory:
    """A switch's crossbar grows as the square of its links."""
    pcu, pmu, ag, links = target.pcu, target.pmu, target.ag, target.links
    units, switches = target.pcus * pcu.lanes * pcu.stages, (target.mesh.rows + 1) * (target.mesh.cols + 1)
    return {
        "compute": {
            "functional_unit": units,
            "register": units * pcu.registers,
            "pcu_input_word": target.pcus * (pcu.vector_in * pcu.lanes + pcu.scalar_in),
            "pcu_output_word": target.pcus * (pcu.vector_out * pcu.lanes + pcu.scalar_out),
        },
        "sram": {
            "kib": target.pmus * pmu.kib,
            "bank": target.pmus * pmu.banks,
            "pmu_stage": target.pmus * pmu.stages,
            "pmu_input_word": target.pmus * (pmu.vector_in * pmu.banks + pmu.scalar_in),
            "pmu_output_word": target.pmus * (pmu.vector_out * pmu.banks + pmu.scalar_out),
        },
        "links": {
            "link_word": switches * (links.vector * pcu.lanes + links.scalar),
            "crossbar_word": switches * (links.vector**2 * pcu.lanes + links.scalar**2),
        },
        "dram": {
            "address_generator": ag.count,
            "ag_port_word": ag.count * (ag.bytes_per_cycle / 4 + ag.scalar_in + ag.scalar_out),
            "gbps": sum(dram.gbps for dram in target.drams.values()),
        },
    }


def _torus(target: Tensix) -> Inventory:
    cores, core, noc = target.cores, target.core, target.noc
    return {
        "compute": {
            "core": cores,
            "multiplier": cores * TILE**3 / core.pass_cycles,
            "vector_lane": cores * target.vector.lanes,
            "dst_tile": cores * core.dst_tiles,
        },
        "sram": {"kib": target.sram_bytes / 1024},
        "links": {"link_byte": 2 * noc.width * noc.height * noc.bytes_per_cycle},
        "dram": {"gbps": target.dram.gbps},
    }
