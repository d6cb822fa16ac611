"""A run's energy: its events at the target's prices, and static power for as long as it lasts."""

from collections.abc import Mapping
from math import sqrt

import msgspec

from meshloom.design import events
from meshloom.ir.precision import Precision
from meshloom.target.cgra import Cgra
from meshloom.target.families import AnyTarget
from meshloom.target.inventory import areas_mm2
from meshloom.target.rdu import Rdu


class EnergyParts(msgspec.Struct, frozen=True):
    """In µJ. `compute` includes loading the configurations."""

    compute: float = 0.0
    sram: float = 0.0
    links: float = 0.0
    dram: float = 0.0
    static: float = 0.0

    @property
    def total(self) -> float:
        return float(sum(msgspec.structs.astuple(self)))


def energy(target: AnyTarget, activity: Mapping[str, float], cycles: float, chips: int = 1) -> EnergyParts | None:
    """None for a target that gives no energies. `activity` is that of all the `chips`."""
    if not target.energy:
        return None
    prices, parts = Prices(target), dict.fromkeys(EnergyParts.__struct_fields__, 0.0)
    for event, count in activity.items():
        part, price = prices.of(event)
        parts[part] += count * price / 1e6
    return EnergyParts(**parts | {"static": chips * cycles * prices.cycle / 1e6})


def dram_weight(target: Rdu, minimize: str) -> float:
    """What a cycle of DRAM traffic is worth in cycles of the run. For the product with time, a cycle also counts for
    all the power that the chip draws, which is taken as its static power and its DRAM's."""
    prices, tier = Prices(target), target.dram.tier
    moving = prices.of(events.dram_bytes(tier))[1] * target.bytes_per_cycle(tier, write=False)
    return moving / max(prices.cycle if minimize == "energy" else 2 * prices.cycle + moving, 1e-9)


class Prices:
    """Picojoules on this chip: the table's, scaled to its clock, its memories' size and its links."""

    def __init__(self, target: AnyTarget) -> None:
        assert target.energy
        self.target, self.table = target, target.energy
        self.voltage = 1 + self.table.voltage_slope * (target.clock_ghz / self.table.nominal_ghz - 1)
        if isinstance(target, Rdu):
            self.kib, self.links, self.registers = float(target.pmu.kib), target.links.vector, target.pcu.registers
        elif isinstance(target, Cgra):
            self.kib = target.registers * target.word_bits / 2**13
            self.links = 1
            self.registers = target.word_bits // 16
        else:
            self.kib, self.links, self.registers = target.core.l1_bytes / 1024, 1, 1

    @property
    def cycle(self) -> float:
        """Static energy. The whole chip leaks, whether or not a design uses it."""
        leakage = self.table.leakage_w_per_mm2 * sum((areas_mm2(self.target) or {}).values()) * self.voltage
        return (leakage + self.table.idle_w) * 1e3 / self.target.sustained_ghz

    def of(self, event: str) -> tuple[str, float]:
        """The part of the chip that an event takes energy in, and how much."""
        table, switching = self.table, self.voltage**2
        if event in (events.SRAM_READ, events.SRAM_WRITE):
            return "sram", table.sram_pj_per_byte * sqrt(self.kib / table.sram_kib) * switching
        if event == events.HOPS:
            return "links", (table.hop_pj_per_byte + table.hop_pj_per_byte_per_link * self.links) * switching
        if event == events.CHIP_LINKS:
            return "links", table.chip_link_pj_per_byte
        if event == events.CONFIGURED:
            return "compute", table.configure_pj * switching
        for tier, price in table.dram_pj_per_byte.items():
            if event == events.dram_bytes(tier):
                return "dram", price
        unit, _, name = event.partition(" ")
        if not name:  # a tier that the table does not price costs as much as its dearest
            return "dram", max(table.dram_pj_per_byte.values())
        return "compute", self._operation(unit, Precision(name)) * switching

    def _operation(self, unit: str, precision: Precision) -> float:
        """A multiply-add passes a stage's registers once, which the add pays for. A function unit does a multiply and
        an add in each cycle of its latency."""
        add, multiply = (
            _at(prices, precision, power) for prices, power in ((self.table.add_pj, 1), (self.table.multiply_pj, 2))
        )
        if unit == events.PASS:
            return _at(self.table.multiply_pj, Precision.Int8, 2) + _at(self.table.add_pj, Precision.Bf16, 1)
        if unit in ("Mul", "FMul"):
            return multiply
        is_slow = unit in self.target.funcs and unit not in ("FAdd", "FCmp", "Convert", "Popcount")
        return self.registers * self.table.register_pj + (
            self.target.funcs[unit].latency * (add + multiply) if is_slow else add
        )


def _at(prices: Mapping[Precision, float], precision: Precision, power: int) -> float:
    """A format that is not listed scales from the nearest of its kind, as this power of its bits."""
    listed = min(
        prices,
        key=lambda each: (each is not precision, each.is_float != precision.is_float, abs(each.bits - precision.bits)),
    )
    return float(prices[listed] * (precision.bits / listed.bits) ** power)
