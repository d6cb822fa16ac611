"""ONNX's own tests of its operators, from the installed package, through `compile` and the simulator.

    python benchmarks/onnx_backend.py [-t TARGET] [--graph] [-v] [PATTERN]

A shape, a list of axes or the like is given as a constant, as exporters write it. Every other input is an argument.
PATTERN picks tests by name. `--graph` only reads each model and evaluates its graph, which takes seconds.

A test is right if its outputs are the expected ones and meshloom says that they match; refused if meshloom stops with
an error; wrong if it says that other outputs match; failed though right, or failed, if it reports a mismatch; and
crashed if it raises anything else. The exit code is 1 unless every test is right or refused.
"""

import argparse
import re
import sys
import time
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from support.graph_values import graph_values

import meshloom
from meshloom.errors import BadInput, MeshloomError, Refused
from meshloom.frontend.onnx import read_onnx

CONSTANT_INPUTS = {"shape", "axes", "axis", "starts", "ends", "steps", "pads", "split", "repeats", "scales", "sizes"}
CONSTANT_INPUTS |= {"roi", "K", "depth", "training_mode", "ratio", "size", "count", "start", "limit", "delta"}
ROUNDING = {"float16": 2.0**-9, "bfloat16": 2.0**-6}
"""ONNX's expected outputs were worked out in these types, and are no closer than this."""


def cases():
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings(action="ignore"):
        return collect_testcases(None)


def as_array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def constant_names(case, by_name):
    """An expanded test has the inputs of the test of the bare operator."""
    bare = by_name.get(re.sub(r"_expanded.*", "", case.name), case).model.graph
    names = set()
    for node in bare.node:
        formal = onnx.defs.get_schema(node.op_type).inputs if onnx.defs.has(node.op_type) else ()
        for parameter, name in zip(formal, node.input, strict=False):
            if parameter.name in CONSTANT_INPUTS or node.op_type == "ConstantOfShape":
                names.add(name)
    return names


def prepared(case, by_name):
    """The model with its constants, and the other inputs."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    constants, args = constant_names(case, by_name), {}
    for info, value in zip(model.graph.input, case.data_sets[0][0], strict=False):
        if not info.type.HasField("tensor_type"):
            continue
        values = as_array(value)
        if info.name in constants:
            model.graph.initializer.append(numpy_helper.from_array(values, info.name))
        else:
            args[info.name] = values.astype(np.int8) if re.fullmatch("u?int[24]", values.dtype.name) else values
    return model, args


def agrees(found, expected, case):
    expected = as_array(expected)
    if found.shape != expected.shape:
        return False
    if "float" not in expected.dtype.name:
        return found.tolist() == expected.astype(object).tolist()
    rounding, expected = ROUNDING.get(expected.dtype.name, 0), expected.astype(float)
    slack = max(case.atol, 1e-6, rounding * np.abs(expected[np.isfinite(expected)]).max(initial=0) / 16)
    return np.allclose(found, expected, max(case.rtol, rounding), slack, equal_nan=True)


def outcome(case, by_name, options):
    model, args = prepared(case, by_name)
    try:
        if options.graph:
            outputs, matches = graph_values(read_onnx(model), args), True
        else:
            run = meshloom.compile(model, options.target, args=args).simulate()
            outputs, matches = run.outputs, run.matches_reference
    except (BadInput, Refused) as error:
        return "refused", error.message
    except MeshloomError as error:
        return "failed", error.message
    except Exception as error:
        return "crashed", repr(error)
    pairs = zip(model.graph.output, case.data_sets[0][1], strict=True)
    right = all(agrees(outputs[info.name], expected, case) for info, expected in pairs)
    return (("right" if right else "wrong") if matches else ("failed though right" if right else "failed")), ""


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("-t", "--target", default="plasticine")
    parser.add_argument("--graph", action="store_true")
    parser.add_argument("-v", "--verbose", action="store_true", help="also list the refusals")
    options = parser.parse_args()
    by_name = {case.name: case for case in cases()}
    counts, start = Counter(), time.process_time()
    for name, case in by_name.items():
        if re.search(options.pattern, name):
            verdict, reason = outcome(case, by_name, options)
            counts[verdict] += 1
            if verdict != "right" and (options.verbose or verdict != "refused"):
                print(f"{verdict}: {name}: {reason[:240]}", flush=True)
    shares = (f"{count} {verdict} ({count / counts.total():.1%})" for verdict, count in counts.most_common())
    print(f"onnx {onnx.__version__}, {counts.total()} tests: {', '.join(shares)}; {time.process_time() - start:.0f} s")
    return not counts.keys() <= {"right", "refused"}


if __name__ == "__main__":
    sys.exit(main())
