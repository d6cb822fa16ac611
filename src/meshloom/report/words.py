"""Quantities and verdicts in words, as the terminal and the page both give them."""

from collections.abc import Mapping

from msgspec.structs import asdict

from meshloom.cost.energy import EnergyParts


def duration(microseconds: float) -> str:
    value, prefix = prefixed(microseconds)
    return f"{microseconds * 1e3:.0f} ns" if prefix == "n" else f"{value:,.{3 if value < 10 else 1}f} {prefix}s"


def size(count: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= scale:
            return f"{count / scale:,.1f} {unit}"
    return f"{count:.0f} B"


def joules(microjoules: float) -> str:
    value, prefix = prefixed(microjoules)
    return f"{_three_digits(value)} {prefix}J"


def prefixed(millionths: float) -> tuple[float, str]:
    """The same amount with the largest SI prefix, from none down to nano, that leaves at least 1."""
    prefix, scale = next((each for each in (("", 1e6), ("m", 1e3), ("u", 1)) if millionths >= each[1]), ("n", 1e-3))
    return millionths / scale, prefix


def watts(power: float) -> str:
    return f"{_three_digits(power)} W" if power >= 1 else f"{_three_digits(power * 1e3)} mW"


def area(mm2: float) -> str:
    return f"{_three_digits(mm2)} mm2"


def _three_digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def shares(parts: Mapping[str, float]) -> str:
    """The largest first."""
    whole, names = sum(parts.values()), {"sram": "SRAM", "dram": "DRAM"}
    ranked = sorted(parts.items(), key=lambda part: -part[1])
    return ", ".join(f"{names.get(name, name)} {part / whole:.0%}" for name, part in ranked if part > whole / 200)


def energy_shares(parts: EnergyParts) -> str:
    return shares(asdict(parts))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("s" if count != 1 else "")


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1f}%" if value >= 0.1 else "<0.1%"


def agreement(matches: bool | None, error: float | None) -> str:
    if matches is None:
        return "no values to compare"
    return ("matches the reference" if matches else "DIFFERS from the reference") + (
        f" (error {error:.1e})" if error else ""
    )
