"""The products and the chips that rdu_designs.py tries."""

from msgspec.structs import replace

from meshloom import Gemm
from meshloom.ir.gemm import StoredOperand
from meshloom.ir.layout import Border, Digit, Layout

KINDS = ("plain", "batch", "transposed", "epilogue", "convolution", "on chip", "pinned")
PINS = {
    "tile": (4, 8, 16, 32, 50),
    "tile_k": (16, 32, 64, 100, 512),
    "par": (1, 2, 4, 6, 16),
    "lanes": (1, 4, 5, 8),
    "dataflow": ("reduction", "output-stationary"),
}
SCALED = {
    "cube": [(Gemm(n, n, n), {}) for n in (30, 500, 1080)],
    "long K": [(Gemm(3, 5, k), {}) for k in (1000, 500_000, 5_000_000)],
    "K = 1": [(Gemm(n, n, 1), {}) for n in (30, 700, 2200)],
    "batch": [(Gemm(20, 30, 40, batch), {}) for batch in (2, 200, 2000)],
    "tiny tiles": [(Gemm(n, n, n), {"tile": 2, "tile_k": 2, "par": 1}) for n in (8, 24, 52, 2000)],
}
"""A small size, a usual one and ten times its work. The last tiny tiles make a billion blocks."""


def _side(random, bits):
    """One, a power of two, or anything up to 2**bits."""
    wide = int(2 ** random.uniform(3, bits))
    return random.choice([1, int(2 ** random.uniform(0, bits)), wide, wide, 2 ** random.randint(2, bits)])


def _shape(random, most_macs, bits=(9, 9, 13)):
    while True:
        m, n, k = (_side(random, each) for each in bits)
        if m * n * k <= most_macs:
            return Gemm(m, n, k)


def any_size(random):
    return _shape(random, 2**36, (12, 12, 13))


def product(kind, random):
    """A random product of one of `KINDS`, and its options."""
    match kind:
        case "plain":
            return _shape(random, 2e8), {}
        case "batch":
            return replace(_shape(random, 1e7), batch=random.randint(2, 16)), {}
        case "transposed":
            a, b = random.choice([(True, False), (False, True), (True, True)])
            return replace(_shape(random, 1e8), transpose_a=a, transpose_b=b), {}
        case "epilogue":
            return replace(_shape(random, 1e8), bias=True, relu=random.random() < 0.5), {}
        case "convolution":
            return _convolution(random), {}
        case "on chip":
            operands = random.choice(["A", "B", "C", "AC", "ABC"])
            return _shape(random, 2e7, (9, 9, 10)), {"tier": dict.fromkeys(operands, "sram")}
    return _shape(random, 1e6), {key: random.choice(values) for key, values in PINS.items() if random.random() < 0.4}


def _convolution(random):
    channels, filters, side = _side(random, 6), _side(random, 7), random.randint(7, 40)
    taps, stride = random.choice([1, 3, 3, 5]), random.choice([1, 1, 2])
    out, pad = (side - 1) // stride + 1, taps // 2
    window = (Digit(channels, side * side), Digit(taps, side, 0, 1), Digit(taps, 1, 1, 1))
    pixels = (Digit(out, stride * side, 0, stride), Digit(out, stride, 1, stride))
    layout = Layout("B", ((Digit(1, 0),), window, pixels), -pad * (side + 1), (Border(-pad, side),) * 2)
    label = f"conv:{filters}x{channels}x{side}x{side}, {taps}x{taps}/{stride}"
    image = StoredOperand((channels, side, side), layout)
    return Gemm(filters, out * out, channels * taps * taps, operands=(image,), label=label)


def name(gemm, options):
    flags = [flag for flag in ("transpose_a", "transpose_b", "bias", "relu") if getattr(gemm, flag)]
    settings = {"batch": gemm.batch} if gemm.batch > 1 else {}
    return " ".join([gemm.name, *flags, *(f"{key}={value}" for key, value in (settings | options).items())])


def growing(target, random):
    """The settings of five chips near the target, each with a little more of one thing than the last."""
    chip = {
        "mesh.rows": target.mesh.rows + random.randint(-6, 2),
        "mesh.cols": target.mesh.cols + random.randint(-3, 2),
        "links.vector": random.choice([1, 2, 2, 2]),
        "dram.gbps": round(target.drams[target.tiers[0]].gbps * 2 ** random.uniform(-1, 1)),
    }
    for _ in range(5):
        yield chip
        key = random.choice(list(chip))
        step = round(chip[key] * random.choice([0.03, 0.1, 0.5])) if key == "dram.gbps" else random.choice([1, 1, 2])
        chip = chip | {key: chip[key] + step}
