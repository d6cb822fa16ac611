"""Icarus and yosys on the emitted text."""

import itertools

import numpy as np
import pytest
from msgspec.structs import replace
from support.cgra import (
    VARIANTS,
    YOSYS_CHECK,
    agree,
    icarus,
    in_folder,
    mapped,
    needs_icarus,
    needs_yosys,
    prints_the_simulators_bits,
    random_control,
)
from support.float_units import differences

from meshloom.design.cgra import CgraCell
from meshloom.emit.verilog import fabric, files
from meshloom.errors import BadInput, Refused
from meshloom.ir.gemm import Gemm
from meshloom.ir.ops import OPS
from meshloom.sim.cgra.element import Fault, scalar_meaning
from meshloom.sim.run import run
from meshloom.target.cgra_encoding import ARITY, FLOAT_OPCODES, INTEGER_OPCODES, OPCODES, built_opcodes
from meshloom.target.load import load_target

ONE_ELEMENT = {"mesh.rows": 1, "mesh.cols": 1, "scalars": 2, "registers": 2}
PACKED = ONE_ELEMENT | {"packed": "I32x2", "fusion": 2, "funcs": {}}
DIVIDE = "def f(a, n, d):\n    s = 0\n    for i in range(n):\n        s += a[i] * a[i] // d\n    return s\n"


@needs_icarus
@pytest.mark.parametrize("seed", range(6))
def test_icarus_prints_the_result_and_the_simulators_cycles(seed):
    text, args = random_control(seed)
    agree(mapped(text, args, VARIANTS[seed % len(VARIANTS)]), args, outside=True)


@needs_icarus
def test_a_product_runs_in_icarus():
    rng = np.random.default_rng(0)
    args = {"A": rng.integers(-9, 9, (3, 7), np.int8), "B": rng.integers(-9, 9, (2, 7), np.int8)}
    design = mapped(Gemm(3, 2, 7, dtype="int8", transpose_b=True), args, {"packed": "I16x4", "dram.gbps": 3})
    product = args["A"].astype(int) @ args["B"].T
    assert icarus(files(design, args)) == {"C": str(product.ravel().tolist()), "cycles": str(run(design, args).cycles)}


@needs_icarus
@pytest.mark.parametrize("bits", [16, 64])
def test_the_alu_is_the_operation_table_at_the_edges_of_a_word(bits):
    top = 2 ** (bits - 1)
    edges = [
        0,
        1,
        -1,
        2,
        -2,
        3,
        -7,
        bits - 2,
        bits - 1,
        bits,
        63,
        64,
        65,
        top - 1,
        -top,
        top // 3,
        3 - 2 ** (bits // 2),
    ]
    cases, expected = [], []
    for op in (op for op in INTEGER_OPCODES if op in OPS or op == "bound"):
        arity, meaning = ARITY.get(op) or len(OPS[op].takes), scalar_meaning(CgraCell(op, ()), bits)
        for a, b in itertools.product(edges, edges):
            operands = (a, b, a ^ b)[:arity]
            words = "".join(f"{word % 2**bits:0{bits // 4}x}" for word in (*operands, 0, 0)[:3])
            cases.append(f"{OPCODES.index(op):02x}{words}\n")
            expected.append((op, operands, "fault" if type(result := meaning(*operands)) is Fault else str(result)))
    bench = f"""module bench;
      reg [{3 * bits + 7}:0] cases [0:{len(cases) - 1}];
      reg [7:0] op; reg [{bits - 1}:0] a, b, c; wire signed [{bits - 1}:0] result; wire bad; integer n;
      cgra_alu #({bits}, ~64'd0) alu (op[{len(OPCODES).bit_length() - 1}:0], a, b, c, 1'b0, 1'b0, 1'b0, result, bad);
      initial begin
        $readmemh("cases.hex", cases);
        for (n = 0; n < {len(cases)}; n = n + 1) begin
          {{op, a, b, c}} = cases[n];
          #1 if (bad) $display("fault"); else $display("%0d", result);
        end
      end
    endmodule"""
    texts = {"fabric.v": fabric(load_target("cgra-4x4")), "bench.v": bench, "cases.hex": "".join(cases)}
    found = in_folder(texts, "iverilog -g2012 -s bench -o tb *.v && vvp tb").stdout.split()
    assert [(case, got) for case, got in zip(expected, found, strict=True) if case[2] != got] == []


@needs_icarus
@pytest.mark.parametrize("changed", [{"d": 0}, {"n": 5}, {"a": np.array([1, 2**40, 3, 4])}])
def test_the_fabric_faults_where_the_simulator_names_the_line(changed):
    args = {"a": np.arange(4), "n": 4, "d": 2}
    design = mapped(DIVIDE, args)
    with pytest.raises(BadInput, match=r"k\.py:4"):
        run(design, args | changed)
    assert icarus(files(design, args | changed)) is None


def test_the_fabric_depends_on_the_target_alone():
    texts = [files(mapped(text, args), args) for text, args in map(random_control, (0, 1))]
    assert texts[0]["fabric.v"] == texts[1]["fabric.v"] != fabric(load_target("cgra-8x8"))
    assert texts[0]["config.hex"] != texts[1]["config.hex"]


@needs_icarus
def test_a_name_stays_text_in_the_testbench():
    args = {"a": np.arange(2)}
    design = mapped("def f(a):\n    a[0] = 5\n", args)
    name = '"); $finish; //%d\\é'
    op = design.phases[0].stages[0].program[0]
    stage = replace(design.phases[0].stages[0], program=(replace(op, heap=op.heap | {name: op.heap["a"]}),))
    design = replace(
        design,
        workload=replace(design.workload, arrays=(replace(design.workload.arrays[0], name=name),)),
        tensors=(replace(design.tensors[0], name=name),),
        phases=(replace(design.phases[0], stages=(stage,)),),
    )
    assert icarus(files(design, {name: args["a"]}))[name] == "[5, 1]"


@needs_icarus
@pytest.mark.parametrize("bits", [32, 64])
def test_each_float_unit_is_numpys(bits):
    assert differences(FLOAT_OPCODES if bits == 64 else ("itof", "ftoi", "fmac"), 400, bits) == {}


@needs_icarus
def test_a_unit_that_rounds_ties_up_is_found():
    assert "fadd" in differences(["fadd"], 400, edit=lambda text: text.replace("(kept[3] || kept[1:0] != 0)", "1"))


FLOATS = """import math
def f(x, y, scale):
    total = 0.0
    for i in range(len(x)):
        y[i] = math.sqrt(abs(x[i])) / (x[i] - 2) if x[i] < 3 else max(x[i] * scale, 0.1)
        total += i * 0.3
    return total, int(total)
"""


@needs_icarus
@pytest.mark.parametrize("changes", [{}, {"word_bits": 32, "fusion": 2, "only.FDiv.at": [[1, 1]]}])
def test_a_float_kernel_prints_the_simulators_bits(changes):
    x = np.array([0, 2, -1e-44, 3e38, np.nan, -0.7, 1e-3, 5], np.float32)
    args = {"x": x, "y": np.zeros(8, np.float32), "scale": 1.7}
    assert prints_the_simulators_bits(mapped(FLOATS, args, changes), args)


def test_a_function_that_the_fabric_lacks_is_refused_with_its_line():
    with pytest.raises(Refused, match=r"k\.py:3.*no unit for 'exp'"):
        files(mapped("import math\ndef f(x):\n    return math.exp(x)\n", {"x": 1.0}), {})


def test_float_units_are_built_only_where_the_target_lists_them():
    assert "cgra_fpu" not in fabric(load_target("cgra-4x4", {"precisions": ["int32"]}))
    target = load_target("cgra-4x4", {"only.FDiv.at": [[0, 1]]})
    assert [site for site in range(16) if "fdiv" in built_opcodes(target, site)] == [1]


@needs_yosys
@pytest.mark.parametrize("changes", [PACKED, ONE_ELEMENT | {"word_bits": 32}])
def test_yosys_finds_no_latch_and_no_loop(changes):
    done = in_folder({"fabric.v": fabric(load_target("cgra-4x4", changes))}, f"yosys -q -p '{YOSYS_CHECK}'")
    assert done.returncode == 0, done.stdout + done.stderr


@needs_yosys
@pytest.mark.parametrize(
    ("right", "wrong", "complaint"),
    [
        ("    lane_sum = 0;\n", "", "latch"),
        ("wire [TAGGED-1:0] chain0 = 0;", "wire [TAGGED-1:0] chain0 = chain1;", "check -assert"),
    ],
)
def test_yosys_does_find_a_planted_one(right, wrong, complaint):
    text = fabric(load_target("cgra-4x4", PACKED))
    done = in_folder({"fabric.v": text.replace(right, wrong)}, f"yosys -q -p '{YOSYS_CHECK}'")
    assert done.returncode != 0
    assert complaint in done.stderr
