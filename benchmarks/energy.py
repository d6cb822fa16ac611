"""ResNet-18's energy by part on `plasticine`, beside ZigZag's for a like machine with the same unit costs.

    python benchmarks/energy.py [LAYERS.csv]

Both map each layer of the list alone, in fp32, from DRAM to DRAM, for the least energy.
"""

import csv
import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import peers
from inputs import SHARED

import meshloom
from meshloom.cost.energy import Prices

ZIGZAG = """
import json, logging, sys
from zigzag.api import get_hardware_performance_zigzag
logging.disable()
*_, found = get_hardware_performance_zigzag(*sys.argv[1:], opt="energy", loma_show_progress_bar=False)
layers = []
for cost, _ in found[0][1]:
    levels = cost.mem_energy_breakdown.values()
    sram, dram = (sum(each[at] for each in levels) for at in (-2, -1))
    compute, macs = cost.energy_total - sram - dram, cost.layer.total_mac_count
    layers.append({"compute": compute, "sram": sram, "dram": dram, "macs": macs})
print(json.dumps(layers))
"""
PORTS = {"I1": ("fh", "tl"), "I2": ("fh", "tl"), "O": ("fh", "fl", "tl", "th")}


def memory(bytes_held, pj_per_byte, operands, shared):
    """Its port is one 64-byte word wide, or 4 bytes for a multiplier's own."""
    bits, uses = 512 if shared else 32, [f"{operand}, {way}" for operand in operands for way in PORTS[operand]]
    port = {"name": "rw_port_1", "type": "read_write", "bandwidth_min": 32, "bandwidth_max": bits, "allocation": uses}
    costs = dict.fromkeys(("r_cost", "w_cost"), pj_per_byte * bits / 8)
    served = ["D1", "D2"] if shared else []
    return {
        "size": 8 * bytes_held,
        **costs,
        "area": 0,
        "latency": 1,
        "operands": operands,
        "ports": [port],
        "served_dimensions": served,
    }


def machine(target):
    """64 x 32 multipliers, which is what the chip's vector inputs can feed, round one SRAM."""
    price = lambda event: Prices(target).of(event)[1]  # noqa: E731
    memories = {
        "accumulator": memory(8, 0, ["O"], shared=False),
        "sram": memory(target.sram_bytes, price("sram_read_bytes"), list(PORTS), shared=True),
        "dram": memory(2**34, price("ddr_bytes"), list(PORTS), shared=True),
    }
    array = {"unit_energy": price("FMul fp32") + price("FAdd fp32"), "unit_area": 1}
    return {
        "name": "like",
        "memories": memories,
        "operational_array": array | {"dimensions": ["D1", "D2"], "sizes": [64, 32]},
    }


def layer(number, height, width, rows, columns, channels, filters, stride):
    outputs = [(side - taps) // stride + 1 for side, taps in ((height, rows), (width, columns))]
    return {
        "id": number,
        "operator_type": "Conv",
        "equation": "O[k][oy][ox]+=W[k][c][fy][fx]*I[c][iy][ix]",
        "dimension_relations": [f"ix={stride}*ox+1*fx", f"iy={stride}*oy+1*fy"],
        "loop_dims": ["K", "OY", "OX", "C", "FY", "FX"],
        "loop_sizes": [filters, *outputs, channels, rows, columns],
        "operand_precision": {"I": 32, "W": 32, "O": 32, "O_final": 32},
        "operand_source": {"I": number, "W": number},
    }


def zigzag(path, target):
    lines = list(csv.reader(path.read_text().splitlines()))[1:]
    shapes = Counter(tuple(map(int, line[1:8])) for line in lines if line)
    mapping = [{"name": "default", "memory_operand_links": {"O": "O", "W": "I2", "I": "I1"}}]
    files = {
        "layers": [layer(at, *shape) for at, shape in enumerate(shapes)],
        "machine": machine(target),
        "mapping": mapping,
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, content in files.items():
            Path(folder, f"{name}.yaml").write_text(json.dumps(content))
        command = [peers.environment("zigzag") / "bin/python", "-c", ZIGZAG, *(f"{name}.yaml" for name in files)]
        printed = subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE).stdout
    total = Counter()
    for parts, count in zip(json.loads(printed.splitlines()[-1]), shapes.values(), strict=True):
        total.update({name: value * count for name, value in parts.items()})
    return total


def main():
    path = Path(sys.argv[1] if sys.argv[1:] else SHARED / "layers/Resnet18.csv")
    target = meshloom.load_target("plasticine")
    ours, theirs = meshloom.compile(path, target, minimize="energy").total, zigzag(path, target)
    print(f"multiply-adds: meshloom {ours.macs:,}, ZigZag {theirs['macs']:,}")
    print("| part | meshloom, mJ | ZigZag, mJ | ratio |\n| --- | --- | --- | --- |")
    for part in ours.energy.__struct_fields__:
        one, other = getattr(ours.energy, part) / 1e3, theirs[part] / 1e9
        print(
            f"| {part} | {one:.2f} | {other:.2f} | {one / other:.2f} |" if other else f"| {part} | {one:.2f} | none | |"
        )


if __name__ == "__main__":
    main()
