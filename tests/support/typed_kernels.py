"""Random kernels over NumPy's types, and the rule by which a result agrees with real NumPy."""

import math
import warnings

import numpy as np

DTYPES = ["float32", "float32", "float64", "float64", "float16", "uint8", "uint16", "uint32", "bool", "int8", "int64"]
BINARY = [f"({{}} {op} {{}})" for op in ("+", "-", "*", "+", "-", "*", "/", "%", "//", "<", ">=", "==", "&", "^", ">>")]
BINARY += ["np.maximum({}, {})", "np.minimum({}, {})", "max({}, {})", "min({}, {})", "np.hypot({}, {})"]
BINARY += ["np.where(x[i] > y[i], {}, {})", "({} if y[i] else {})", "np.logical_or({}, {})"]
UNARY = ["(-{})", "(~{})", "abs({})", "({} ** 2)", "float({})", "math.erfc({})", "math.sqrt({})", "({} << 3)"]
UNARY += [
    f"np.{name}({{}})" for name in ("sign", "sqrt", "exp", "log", "log1p", "expm1", "floor", "rint", "isnan", "tanh")
]
UNARY += [f"np.{name}({{}})" for name in ("float32", "float16", "float64", "uint8", "int16", "int64")]
LEAVES = ["x[i]", "y[i]", "x[i]", "y[i]", "x[i - 1]", "0.1", "3", "200", "i"]
WHOLE = ["np.max(x)", "x.min()", "np.sum(x)", "sum(y)", "y.mean()", "np.dot(x, y)", "max(x)"]
FOLDS = [("0", "s + {}"), ("0.0", "s + {}"), ("-math.inf", "max(s, {})"), ("math.inf", "np.minimum(s, {})")]


def pick(random, items):
    return items[random.integers(len(items))]


def expression(random, depth):
    if not depth:
        return pick(random, LEAVES)
    form = pick(random, pick(random, [UNARY, BINARY, BINARY]))
    return form.format(expression(random, depth - 1), expression(random, int(random.integers(depth))))


def array(random, size):
    dtype = np.dtype(pick(random, DTYPES))
    if dtype.kind != "f":
        low, high = (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
        most = pick(random, [9, 9, 2**32])
        return random.integers(max(low, -most), min(high, most), size, endpoint=True).astype(dtype)
    values = random.normal(size=size)
    values = pick(
        random, [values, values, values.round(1), values * 10.0 ** random.integers(-6, 7, size), values + 3e6]
    )
    if random.random() < 0.3:
        values[random.integers(size, size=2)] = pick(random, [math.nan, math.inf, -math.inf, 0.0])
    with np.errstate(over="ignore"):
        return values.astype(dtype)


def random_kernel(random, size=21):
    """A kernel's text and arguments, with what NumPy makes of them: `o`, and the returned value."""
    while True:
        start, fold = pick(random, FOLDS)
        value, shape = expression(random, int(random.integers(1, 4))), random.integers(4)
        line = f"s = {fold.format(value)}" if shape == 0 else f"o[i] = {value}"
        text = f"import math\nimport numpy as np\ndef f(x, y, o):\n    s = {start}\n    for i in range(len(x)):\n"
        text += f"        {line}\n    return {pick(random, WHOLE) if shape == 1 else 's' if shape == 0 else 0}\n"
        args = {"x": array(random, size), "y": array(random, size), "o": np.zeros(size)}
        scope = {}
        exec(text, scope)
        try:
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                probe = eval(value, scope, args | {"i": 1})
                if np.asarray(probe).dtype.kind != "f":
                    args["o"] = np.zeros(size, np.int64)
                written = args["o"].copy()
                return text, args, (written, scope["f"](args["x"], args["y"], written))
        except (ArithmeticError, TypeError, ValueError):
            continue


def agrees(found, wanted):
    """Integers are equal, NaNs and infinities are in the same places, and the median float is within 1%."""
    found, wanted = np.atleast_1d(found), np.atleast_1d(wanted)
    if wanted.dtype.kind != "f" and found.dtype.kind != "f":
        return np.array_equal(found, wanted)
    found, wanted = found.astype(float), wanted.astype(float)
    finite = np.isfinite(wanted)
    if not np.array_equal(found[~finite], wanted[~finite], equal_nan=True) or not np.isfinite(found[finite]).all():
        return False
    is_off = np.abs(found[finite] - wanted[finite]) > 0.01 * np.abs(wanted[finite]) + 2.0**-148
    return 2 * is_off.sum() <= found.size
