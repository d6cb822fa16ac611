"""The Verilog fabric's float units against NumPy."""

import ml_dtypes
import numpy as np
from support.cgra import in_folder

from meshloom.emit.verilog import fabric
from meshloom.target.cgra_encoding import OPCODES
from meshloom.target.load import load_target

NUMPY = {
    "fadd": np.add,
    "fsub": np.subtract,
    "fmul": np.multiply,
    "fdiv": np.divide,
    "fmin": np.minimum,
    "fmax": np.maximum,
    "pymin": lambda a, b: np.where(b < a, b, a),
    "pymax": lambda a, b: np.where(b > a, b, a),
    "feq": np.equal,
    "fne": np.not_equal,
    "flt": np.less,
    "fle": np.less_equal,
    "fneg": lambda a, _: -a,
    "fabs": lambda a, _: np.abs(a),
    "sqrt": lambda a, _: np.sqrt(a),
    "ffloor": lambda a, _: np.floor(a),
    "frint": lambda a, _: np.rint(a),
    "round_fp32": lambda a, _: a,
    "round_fp16": lambda a, _: a.astype(np.float16).astype(np.float32),
    "round_bf16": lambda a, _: a.astype(ml_dtypes.bfloat16).astype(np.float32),
}
EDGES = [0.0, np.inf, np.nan, 1e-45, 2**-126, 2**-127, 3.4028235e38, 0.5, 1, 1.5, 2.5, 2**-25, 65520, 2**31, 2**63]


def floats(random, count, near=None):
    """Any patterns, subnormals, ordinary sizes and edges. Many have few bits, which makes ties, and some lie `near`
    others, which makes sums cancel."""
    bits, kind = random.integers(0, 2**32, count), random.integers(0, 8, count)
    bits &= -1 << random.choice([0, 0, 0, 8, 12, 15, 20], count)
    sign, fraction = bits & 2**31, bits & (2**23 - 1)
    choices = [
        sign | fraction >> random.integers(0, 23, count),
        sign | fraction | random.integers(98, 195, count) << 23,
        sign | fraction | random.integers(120, 135, count) << 23,
        sign | random.choice(np.array(EDGES, np.float32).view(np.uint32), count),
        bits if near is None else sign ^ (near.view(np.uint32) + random.integers(-3, 4, count)),
    ]
    return np.select([kind == number for number in range(len(choices))], choices, bits).astype(np.uint32).view("f4")


def cases(op, count, word_bits):
    """Operands as words, NumPy's results, and where there is none."""
    random = np.random.default_rng(OPCODES.index(op))
    a, faults = floats(random, count), np.zeros(count, bool)
    b = floats(random, count, a)
    with np.errstate(all="ignore"):
        c = floats(random, count, a * b)
        if op == "itof":
            a = random.integers(-(2 ** (word_bits - 1)), 2 ** (word_bits - 1), count)
            a = (a & -1 << random.integers(0, word_bits, count)) >> random.integers(0, word_bits, count)
            expected = a.astype(np.float32)
        elif op == "ftoi":
            faults = ~((a >= -(2.0 ** (word_bits - 1))) & (a < 2.0 ** (word_bits - 1)))
            expected = np.where(faults, 0, a).astype(np.int64)
        else:
            expected = a * b + c if op == "fmac" else NUMPY[op](a, b)
    return np.stack([as_words(each) for each in (a, b, c)], 1), expected, faults


def as_words(values):
    return (values.view(np.int32) if values.dtype == np.float32 else values).astype(np.int64)


def differences(ops, count, word_bits=64, edit=lambda text: text):
    """For each operation, the operands on which its unit and NumPy differ. Any NaN equals any other, and NumPy leaves
    open which zero is the lesser."""
    made = {op: cases(op, count, word_bits) for op in ops}
    lines = [f"{OPCODES.index(op):02x}{row.astype('>i8').tobytes().hex()}\n" for op in ops for row in made[op][0]]
    top = word_bits - 1
    bench = f"""module bench;
      reg [199:0] cases [0:{len(lines) - 1}];
      reg [7:0] op; reg [63:0] a, b, c; wire signed [{top}:0] result; wire bad; integer n;
      cgra_fpu #({word_bits}, ~64'd0) fpu (op[5:0], a[{top}:0], b[{top}:0], c[{top}:0], result, bad);
      initial begin
        $readmemh("cases.hex", cases);
        for (n = 0; n < {len(lines)}; n = n + 1) begin
          {{op, a, b, c}} = cases[n];
          #1 $display("%0d %0d", bad ? 0 : result, bad);
        end
      end
    endmodule"""
    text = edit(fabric(load_target("cgra-4x4", {"mesh.rows": 1, "mesh.cols": 1})))
    texts = {"fabric.v": text, "bench.v": bench, "cases.hex": "".join(lines)}
    done = in_folder(texts, "iverilog -g2012 -s bench -o tb *.v && vvp tb")
    assert done.returncode == 0, done.stderr
    printed, wrong = np.array(done.stdout.split(), np.int64).reshape(len(ops), count, 2), {}
    for (op, (operands, expected, faults)), (found, bad) in zip(made.items(), printed.transpose(0, 2, 1), strict=True):
        same, values = found == as_words(expected), found.astype(np.int32).view(np.float32)
        if expected.dtype == np.float32:
            same |= np.isnan(expected) & np.isnan(values) | (values == expected) & (op in ("fmin", "fmax"))
        if (failed := ~same | (bad != faults)).any():
            wrong[op] = [[f"{word % 2**64:x}" for word in row] for row in operands[failed].tolist()]
    return wrong
