"""Python's arithmetic, and the scalar functions of the builtins, `math` and NumPy."""

import ast
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial, reduce

from meshloom.errors import BadInput, Span
from meshloom.frontend.core import dtypes
from meshloom.frontend.core.code import Code
from meshloom.frontend.core.dtypes import Rule, is_float
from meshloom.frontend.core.values import PYTHON, Number, literal, typed

CONSTANTS = {"pi": math.pi, "e": math.e, "tau": math.tau, "inf": math.inf, "nan": math.nan}

_ARITHMETIC = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul"}
_BITWISE = {ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor", ast.LShift: "shl", ast.RShift: "shr"}


class Numbers:
    """Operations at one place of the program. `by_numpy`, they are NumPy's functions, and not Python's operators."""

    def __init__(self, code: Code, span: Span, by_numpy: bool = False) -> None:
        self.by_numpy = by_numpy
        self.code = code
        self.span = span

    def op(self, name: str, *args: Number | float, type: str | None = None) -> Number:
        return self.code.apply(name, self.span, *args, type=type)

    def promoting(
        self, work: Callable[..., Number], *numbers: Number, rule: Rule = "same", grows: bool = False
    ) -> Number:
        """`work` on the numbers in their common type, with its result in that type."""
        common = dtypes.promoted(numbers, rule, self.by_numpy)
        result = work(*dtypes.operands(self.code, numbers, common, self.span))
        if result.type == "bool" and is_float(common):
            return typed(result, "bool")
        return dtypes.narrowed(self.code, result, common, self.span, grows)

    def binary(self, operator: ast.operator, left: Number, right: Number) -> Number:
        code, span = self.code, self.span
        if code.has_large_integers and {left.type, right.type} <= {"unbounded", "int"}:
            left, right = code.finite_integer(left, span), code.finite_integer(right, span)
        common = dtypes.promoted((left, right), by_numpy=self.by_numpy)
        if common == {"bool"} and isinstance(operator, ast.Add | ast.Mult):
            operator = ast.BitOr() if isinstance(operator, ast.Add) else ast.BitAnd()
        elif common == {"bool"} and isinstance(operator, ast.Sub):
            raise BadInput("NumPy does not subtract truth values; write ^, or int() of one", span)
        if common == {"uint32"} and isinstance(operator, ast.Mult):  # the whole product may not fit a word
            return self.promoting(partial(self.op, "wmul"), left, right, grows=True)
        if name := _ARITHMETIC.get(type(operator)):
            return self.promoting(partial(code.arithmetic, name, span=span), left, right, grows=True)
        if name := _BITWISE.get(type(operator)):
            if left.is_float or right.is_float or is_float(common):
                raise BadInput("a bitwise operator takes integers, and this can be a float", span)
            shifts = name[0] == "s"
            work = partial(self.op, name, type="bool" if left.type == right.type == "bool" and not shifts else None)
            return self.promoting(work, left, right, rule="number" if shifts else "same", grows=name == "shl")
        if isinstance(operator, ast.Pow):
            return self.promoting(self.power, left, right, rule="number", grows=True)
        if isinstance(operator, ast.MatMult):
            raise BadInput("'@' works on whole arrays; write the product as loops, which go to the GEMM mapper", span)
        if common == PYTHON and not right.constant and (left.is_float or right.is_float or type(operator) is ast.Div):
            right = dtypes.required(code, right, lambda number: code.truth(number, span), "division by zero", span)
        if isinstance(operator, ast.Div):
            return self.promoting(partial(self.op, "fdiv"), left, right, rule="quotient")
        if isinstance(operator, ast.Mod):
            return self.promoting(self.remainder, left, right, rule="number")
        grows = (right.constant or -1) < 0 and not any(name.startswith("u") for name in common)
        return self.promoting(self.quotient, left, right, rule="number", grows=grows)

    def unary(self, operator: ast.unaryop, number: Number) -> Number:
        if self.code.has_large_integers:
            number = self.code.finite_integer(number, self.span)
        if number.dtypes == {"bool"}:
            if not isinstance(operator, ast.Invert):
                raise BadInput("NumPy's truth values have no sign; write ~ or not, or int() of it", self.span)
            return typed(self.code.negation(number, self.span), "bool")
        if isinstance(operator, ast.UAdd):
            return number if number.is_float else replace(number, type="int")
        if isinstance(operator, ast.USub) and number.is_float:
            negated = replace(self.op("fneg", number), dtypes=number.dtypes)
            return dtypes.unambiguous(self.code, negated, number.dtypes, self.span)
        if isinstance(operator, ast.USub):
            return self.promoting(partial(self.op, "sub", 0), number, grows=True)
        if number.type != "int" or "bool" in number.dtypes:
            raise BadInput("'~' takes an integer; for a truth value write 'not'", self.span)
        is_unsigned = any(name.startswith("u") for name in number.dtypes)
        return self.promoting(lambda x: self.op("xor", x, -1), number, grows=is_unsigned)

    def _inexact(self, left: Number, right: Number) -> tuple[Number, Number, Number]:
        """The divisor, C's remainder, and whether that has the wrong sign for Python's."""
        left, right = (self.code.reusable(self.code.as_float(each, self.span), self.span) for each in (left, right))
        rest = self.code.temporary(self.op("frem", left, right), self.span)
        beyond = self.op("select", self.op("flt", right, 0.0), self.op("flt", 0.0, rest), self.op("flt", rest, 0.0))
        return right, rest, beyond

    def remainder(self, left: Number, right: Number) -> Number:
        if not left.is_float and not right.is_float:
            return self.op("mod", left, right)
        right, rest, beyond = self._inexact(left, right)
        return self.op("fselect", beyond, self.op("fadd", rest, right), rest)

    def quotient(self, left: Number, right: Number) -> Number:
        """Of floats, what the exact remainder leaves. The floor of a rounded quotient may be one too many."""
        if not left.is_float and not right.is_float:
            return self.op("floordiv", left, right)
        left = self.code.reusable(left, self.span)
        right, rest, beyond = self._inexact(left, right)
        rest = self.op("fselect", self.op("feq", right, 0.0), 0.0, rest)
        return self.op("fsub", self.op("frint", self.op("fdiv", self.op("fsub", left, rest), right)), beyond)

    def power(self, base: Number, exponent: Number) -> Number:
        if exponent.constant == 0.5:
            return self.defined("**", partial(self.op, "sqrt"), base)
        if exponent.constant in (2, 3, 4) or not (base.is_float or exponent.is_float or (exponent.constant or 0) < 0):
            return self.code.power(base, exponent, self.span)
        return self.defined("**", partial(self.op, "fpow"), base, exponent)

    def defined(self, name: str, work: Callable[..., Number], *numbers: Number) -> Number:
        """Python raises an error where NumPy makes a NaN of numbers, or an infinity of finite ones."""
        if self.by_numpy or not dtypes.is_python(*numbers) or not self.code.reads_as_numpy():
            return work(*numbers)
        numbers = tuple(self.code.reusable(number, self.span) for number in numbers)
        total = reduce(partial(self.op, "fmax"), (self.op("fabs", number) for number in numbers))

        def holds(result: Number) -> Number:
            excused = self.op(
                "select",
                self.op("fne", result, result),
                self.op("fne", total, total),
                self.op("eq", self.finite(total), 0),
            )
            return self.op("select", self.finite(result), 1, excused)

        message = f"{name} has no value here: an operand is outside its domain, or the result is too large"
        return dtypes.required(self.code, work(*numbers), holds, message, self.span)

    def finite(self, number: Number) -> Number:
        return self.op("flt", self.op("fabs", number), math.inf, type="bool")

    def extreme(self, name: str, *numbers: Number) -> Number:
        """NumPy's minimum or maximum, which keeps a NaN; or Python's, which is one of its operands."""

        def better(best: Number, number: Number) -> Number:
            made = self.code.arithmetic(name, best, number, self.span, keeps_nans=self.by_numpy)
            return replace(made, type="bool") if best.type == number.type == "bool" else made

        best = numbers[0]
        for number in numbers[1:]:
            if self.by_numpy:
                best = self.promoting(better, best, number)
            else:
                best = replace(better(best, number), dtypes=best.dtypes | number.dtypes)
        return best

    def where(self, test: Number, one: Number, other: Number) -> Number:
        """NumPy wraps a Python integer into the other side's type."""
        may_wrap = any("" in each.dtypes and each.constant not in range(128) for each in (one, other))
        chosen = partial(self.code.select, self.code.truth(test, self.span), span=self.span)
        return self.promoting(chosen, one, other, grows=may_wrap)

    def whole(self, number: Number, rounding: Callable[[Number], Number] = lambda number: number) -> Number:
        number = self.code.finite_integer(number, self.span)
        return self.op("ftoi", rounding(number)) if number.is_float else replace(number, type="int")

    def floor(self, number: Number) -> Number:
        return self.op("ffloor", number)

    def ceiling(self, number: Number) -> Number:
        return self.op("fneg", self.floor(self.op("fneg", number)))

    def nearest(self, number: Number) -> Number:
        return self.op("frint", number)

    def absolute(self, number: Number) -> Number:
        if self.code.has_large_integers:
            number = self.code.finite_integer(number, self.span)
        if number.dtypes == {"bool"} or all(name.startswith("u") for name in number.dtypes):
            return number
        return self.promoting(lambda x: self.code.absolute(x, self.span), number, grows=True)

    def sign(self, number: Number) -> Number:
        positive, negative = (self.code.compare(symbol, number, literal(0), self.span) for symbol in "><")
        difference = self.op("sub", positive, negative)
        return self.op("fselect", self.op("feq", number, number), difference, number) if number.is_float else difference

    def cosh(self, number: Number) -> Number:
        """Squaring exp(x / 2) puts off the overflow until the result's own."""
        root = self.code.temporary(self.op("exp", self.op("fmul", self.op("fabs", number), 0.5)), self.span)
        rising, falling = self.op("fmul", self.op("fmul", root, 0.5), root), self.op("fdiv", 0.5, root)
        return self.op("fadd", rising, self.op("fdiv", falling, root))

    def hypot(self, x: Number, y: Number) -> Number:
        """Scaled, since a square leaves fp32's range long before the result does."""
        x, y = (self.code.temporary(self.op("fabs", each), self.span) for each in (x, y))
        large = self.code.temporary(self.op("fmax", x, y), self.span)
        ratio = self.op("fselect", self.op("feq", x, y), 1.0, self.op("fdiv", self.op("fmin", x, y), large))
        ratio = self.code.temporary(ratio, self.span)
        scaled = self.op("fmul", large, self.op("sqrt", self.op("fadd", self.op("fmul", ratio, ratio), 1.0)))
        is_infinite = self.op("or", self.op("feq", x, math.inf), self.op("feq", y, math.inf))
        return self.op("fselect", is_infinite, math.inf, scaled)

    def logarithm(self, number: Number, base: float) -> Number:
        """Exact at the powers of `base`, where a quotient of logarithms can fall just short."""
        rough = self.code.temporary(self.op("fdiv", self.op("log", number), math.log(base)), self.span)
        whole = self.code.temporary(self.floor(self.op("fadd", rough, 0.001)), self.span)
        return self.op("fselect", self.op("feq", self.op("fpow", base, whole), number), whole, rough)

    def logical(self, name: str, *numbers: Number) -> Number:
        return self.op(name, *(self.code.truth(number, self.span) for number in numbers), type="bool")


ScalarFunction = Callable[..., Number]

# In both `math` and NumPy: they take floats.
_SHARED: dict[str, ScalarFunction] = {
    "sqrt": lambda at, x: at.op("sqrt", x),
    "exp": lambda at, x: at.op("exp", x),
    "exp2": lambda at, x: at.op("fpow", 2.0, x),
    "log": lambda at, x: at.op("log", x),
    "log2": lambda at, x: at.logarithm(x, 2.0),
    "log10": lambda at, x: at.logarithm(x, 10.0),
    "log1p": lambda at, x: at.op("log1p", x),
    "expm1": lambda at, x: at.op("expm1", x),
    "tanh": lambda at, x: at.op("tanh", x),
    "sin": lambda at, x: at.op("sin", x),
    "cos": lambda at, x: at.op("cos", x),
    "radians": lambda at, x: at.op("fmul", x, math.pi / 180),
    "degrees": lambda at, x: at.op("fmul", x, 180 / math.pi),
    "fabs": lambda at, x: at.op("fabs", x),
    "fmod": lambda at, x, y: at.op("frem" if x.is_float or y.is_float or not at.by_numpy else "rem", x, y),
    "isinf": lambda at, x: at.op("feq", at.op("fabs", x), math.inf, type="bool"),
    "isfinite": lambda at, x: at.finite(x),
    "isnan": lambda at, x: at.op("fne", x, x, type="bool"),
    "tan": lambda at, x: at.op("fdiv", at.op("sin", x), at.op("cos", x)),
    "sinh": lambda at, x: at.op("fmul", at.op("tanh", x), at.cosh(x)),
    "cosh": lambda at, x: at.cosh(x),
    "hypot": lambda at, x, y: at.hypot(x, y),
}
# These follow their operands' types by themselves.
_TYPED: dict[str, ScalarFunction] = {
    "abs": lambda at, x: at.absolute(x),
    "pow": lambda at, x, y: at.binary(ast.Pow(), x, y),
    "numpy.abs": lambda at, x: at.absolute(x),
    "numpy.absolute": lambda at, x: at.absolute(x),
    "numpy.negative": lambda at, x: at.unary(ast.USub(), x),
    "numpy.power": lambda at, x, y: at.binary(ast.Pow(), x, y),
    "numpy.square": lambda at, x: at.binary(ast.Pow(), x, literal(2)),
    "numpy.minimum": lambda at, x, y: at.extreme("min", x, y),
    "numpy.maximum": lambda at, x, y: at.extreme("max", x, y),
    "numpy.clip": lambda at, x, low, high: at.extreme("min", at.extreme("max", x, low), high),
    "numpy.logical_and": lambda at, x, y: typed(at.logical("and", x, y), "bool"),
    "numpy.logical_or": lambda at, x, y: typed(at.logical("or", x, y), "bool"),
    "numpy.logical_xor": lambda at, x, y: typed(at.logical("xor", x, y), "bool"),
    "numpy.logical_not": lambda at, x: typed(at.code.negation(at.code.truth(x, at.span), at.span), "bool"),
    "numpy.add": lambda at, x, y: at.binary(ast.Add(), x, y),
    "numpy.subtract": lambda at, x, y: at.binary(ast.Sub(), x, y),
    "numpy.multiply": lambda at, x, y: at.binary(ast.Mult(), x, y),
    "numpy.divide": lambda at, x, y: at.binary(ast.Div(), x, y),
    "numpy.floor_divide": lambda at, x, y: at.binary(ast.FloorDiv(), x, y),
    "numpy.mod": lambda at, x, y: at.binary(ast.Mod(), x, y),
    "numpy.where": lambda at, test, x, y: at.where(test, x, y),
}
_PLAIN: dict[str, ScalarFunction] = {
    "int": lambda at, x: at.whole(x),
    "float": lambda at, x: replace(at.code.as_float(x, at.span), type="float"),
    "bool": lambda at, x: at.code.truth(x, at.span),
    "round": lambda at, x: at.whole(x, at.nearest),
    "math.erf": lambda at, x: at.op("erf", x),
    "math.erfc": lambda at, x: at.op("erfc", x),
    "math.pow": lambda at, x, y: at.power(at.code.as_float(x, at.span), y),
    "math.floor": lambda at, x: at.whole(x, at.floor),
    "math.ceil": lambda at, x: at.whole(x, at.ceiling),
    "math.trunc": lambda at, x: at.whole(x),
    "numpy.floor": lambda at, x: at.floor(x) if x.is_float else x,
    "numpy.ceil": lambda at, x: at.ceiling(x) if x.is_float else x,
    "numpy.rint": lambda at, x: at.nearest(x),
    "numpy.round": lambda at, x: at.nearest(x) if x.is_float else x,
    "numpy.sign": lambda at, x: at.sign(x),
}
SCALAR_FUNCTIONS = _TYPED | _PLAIN
SCALAR_FUNCTIONS |= {f"{module}.{name}": f for name, f in _SHARED.items() for module in ("math", "numpy")}

# These repeat an operand, or must evaluate one that they may not use.
_EAGER = {"isnan", "tan", "sinh", "sign", "where", "log2", "log10"}
# Those of `math` that raise an error for some operands.
_PARTIAL = {"sqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "fmod"}
_PARTIAL |= {"sin", "cos", "tan", "sinh", "cosh"}


def arity(function: ScalarFunction) -> int:
    """How many numbers it takes, after its `Numbers`."""
    return function.__code__.co_argcount - 1


def check_arity(name: str, wanted: int, given: int, span: Span) -> None:
    if given != wanted:
        raise BadInput(f"{name} takes {wanted} argument{'s' if wanted > 1 else ''} here, not {given}", span)


def call_scalar(code: Code, name: str, args: list[Number], span: Span) -> Number:
    module, _, last = name.rpartition(".")
    at = Numbers(code, span, by_numpy=module == "numpy")
    if name == "math.log" and len(args) == 2:
        return at.binary(ast.Div(), *(call_scalar(code, name, [arg], span) for arg in args))
    function = SCALAR_FUNCTIONS[name]
    check_arity(name, arity(function), len(args), span)
    if last in _EAGER:
        args = [code.reusable(arg, span) for arg in args]
    work = partial(function, at)
    if name in _TYPED:
        return work(*args)
    if at.by_numpy:
        return at.promoting(work, *args, rule="float" if last in (*_SHARED, "rint") and last != "fmod" else "same")
    args = [typed(arg, None) for arg in args]
    return at.defined(name, work, *args) if last in _PARTIAL else work(*args)
