"""The modelled figures of fused groups and whole networks on Wormhole, which docs/tenstorrent.md quotes."""

from pathlib import Path

from processes import reported

ROOT = Path(__file__).resolve().parents[1]
MODELS = ROOT.parent / "shared" / "data" / "models"
HEADS = "float32[8,2048,128]"


def mapped(*arguments):
    """The report, and the CPU seconds and megabytes that it took."""
    return reported("map", *map(str, arguments), "-t", "wormhole")


def main():
    (row,) = mapped("gemm:32x14336x4096", "--dtype", "A=bf16,B=bfp8")[0]["rows"]
    print(f"gemm:32x14336x4096 with bfp8 weights moves {row['dram_bytes'] / row['time_us'] / 1e3:.0f} GB/s")
    (row,) = mapped("gemm:32x256x14336")[0]["rows"]
    print(f"gemm:32x256x14336 takes {row['modeled_cycles'] / row['lower_bound_cycles']:.2f} times its bound")
    (row,) = mapped(ROOT / "examples/attention.py", *(f"--arg={name}={HEADS}" for name in "qkv"))[0]["rows"]
    print(f"attention moves {row['dram_bytes'] / (4 * 2 * 8 * 2048 * 128):.2f} times its compulsory bytes")
    for name, batch in (("resnet50", 16), ("mobilenetv2", 10)) if MODELS.exists() else ():
        report, seconds, _ = mapped(MODELS / f"{name}.onnx", "--dim", f"batch={batch}", "--dtype", "bfp8")
        print(f"{name}: {batch / report['total']['time_us'] * 1e6:,.0f} images a second; mapped in {seconds:.1f} CPU s")


if __name__ == "__main__":
    main()
