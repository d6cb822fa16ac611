"""Python's arithmetic, and the scalar functions of the builtins, `math` and NumPy."""

import ast
import math
from collections.abc import Callable
from dataclasses import replace

from meshloom.errors import BadInput, Span
from meshloom.frontend.core.code import Code
from meshloom.frontend.core.values import Number, literal

CONSTANTS = {"pi": math.pi, "e": math.e, "tau": math.tau, "inf": math.inf, "nan": math.nan}

_ARITHMETIC = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul"}
_BITWISE = {ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor", ast.LShift: "shl", ast.RShift: "shr"}


class Numbers:
    """Operations at one place of the program."""

    def __init__(self, code: Code, span: Span) -> None:
        self.code = code
        self.span = span

    def op(self, name: str, *args: Number | float, type: str | None = None) -> Number:
        numbers = (arg if isinstance(arg, Number) else literal(arg) for arg in args)
        return self.code.apply(name, self.span, *numbers, type=type)

    def binary(self, operator: ast.operator, left: Number, right: Number) -> Number:
        code, span = self.code, self.span
        floats = left.is_float or right.is_float
        if name := _ARITHMETIC.get(type(operator)):
            return code.arithmetic(name, left, right, span)
        if name := _BITWISE.get(type(operator)):
            if floats:
                raise BadInput("a bitwise operator takes integers, and this can be a float", span)
            return self.op(
                name, left, right, type="bool" if left.type == right.type == "bool" and name[0] != "s" else None
            )
        match operator:
            case ast.Div():
                return self.op("fdiv", left, right)
            case ast.FloorDiv():
                return self.op("ffloor", self.op("fdiv", left, right)) if floats else self.op("floordiv", left, right)
            case ast.Mod() if floats:
                left, right = code.reusable(left, span), code.reusable(right, span)
                return self.op("fsub", left, self.op("fmul", right, self.binary(ast.FloorDiv(), left, right)))
            case ast.Mod():
                return self.op("mod", left, right)
            case ast.Pow():
                return self.power(left, right)
        raise BadInput("'@' works on whole arrays; write the product as loops, which go to the GEMM mapper", span)

    def unary(self, operator: ast.unaryop, number: Number) -> Number:
        if isinstance(operator, ast.UAdd):
            return number if number.is_float else replace(number, type="int")
        if isinstance(operator, ast.USub):
            return self.op("fneg", number) if number.is_float else self.op("sub", 0, number)
        if number.type != "int":
            raise BadInput("'~' takes an integer; for a truth value write 'not'", self.span)
        return self.op("xor", number, -1)

    def power(self, base: Number, exponent: Number) -> Number:
        if exponent.constant == 0.5:
            return self.op("sqrt", base)
        if (exponent.constant or 0) < 0:
            return self.op("fpow", base, exponent)
        return self.code.power(base, exponent, self.span)

    def extreme(self, name: str, *numbers: Number) -> Number:
        best = numbers[0]
        for number in numbers[1:]:
            made = self.code.arithmetic(name, best, number, self.span)
            best = replace(made, type="bool") if best.type == number.type == "bool" else made
        return best

    def whole(self, number: Number, rounding: Callable[[Number], Number] = lambda number: number) -> Number:
        return self.op("ftoi", rounding(number)) if number.is_float else replace(number, type="int")

    def floor(self, number: Number) -> Number:
        return self.op("ffloor", number)

    def ceiling(self, number: Number) -> Number:
        return self.op("fneg", self.floor(self.op("fneg", number)))

    def nearest(self, number: Number) -> Number:
        """Halves go to the even neighbour."""
        code, span = self.code, self.span
        number = code.reusable(number, span)
        below = code.temporary(self.floor(number), span)
        excess = code.temporary(self.op("fsub", number, below), span)
        is_odd = self.op("fne", below, self.op("fmul", self.floor(self.op("fmul", below, 0.5)), 2.0))
        goes_up = self.op("or", self.op("flt", 0.5, excess), self.op("and", self.op("feq", excess, 0.5), is_odd))
        return self.op("fselect", goes_up, self.op("fadd", below, 1.0), below)

    def sign(self, number: Number) -> Number:
        positive, negative = (self.code.compare(symbol, number, literal(0), self.span) for symbol in "><")
        difference = self.op("sub", positive, negative)
        return self.op("itof", difference) if number.is_float else difference

    def cosh(self, number: Number) -> Number:
        return self.op("fmul", self.op("fadd", self.op("exp", number), self.op("exp", self.op("fneg", number))), 0.5)

    def expm1(self, number: Number) -> Number:
        """tanh(x / 2) (exp(x) + 1), which loses nothing near zero."""
        return self.op(
            "fmul", self.op("tanh", self.op("fmul", number, 0.5)), self.op("fadd", self.op("exp", number), 1)
        )

    def log1p(self, number: Number) -> Number:
        """Near zero it takes back what rounding added to 1 + x."""
        near = self.code.temporary(self.op("fadd", number, 1.0), self.span)
        added = self.op("fdiv", self.op("fsub", self.op("fsub", near, 1.0), number), near)
        return self.op("fsub", self.op("log", near), self.op("fselect", self.op("flt", near, 2.0), added, 0.0))

    def logarithm(self, number: Number, base: float) -> Number:
        """Exact at the powers of `base`, where a quotient of logarithms can fall just short."""
        rough = self.code.temporary(self.op("fdiv", self.op("log", number), math.log(base)), self.span)
        whole = self.code.temporary(self.floor(self.op("fadd", rough, 0.001)), self.span)
        return self.op("fselect", self.op("feq", self.op("fpow", base, whole), number), whole, rough)

    def logical(self, name: str, *numbers: Number) -> Number:
        return self.op(name, *(self.code.truth(number, self.span) for number in numbers), type="bool")


Scalar = Callable[..., Number]

# In both `math` and NumPy.
_SHARED: dict[str, Scalar] = {
    "sqrt": lambda at, x: at.op("sqrt", x),
    "exp": lambda at, x: at.op("exp", x),
    "exp2": lambda at, x: at.op("fpow", 2.0, x),
    "log": lambda at, x: at.op("log", x),
    "log2": lambda at, x: at.logarithm(x, 2.0),
    "log10": lambda at, x: at.logarithm(x, 10.0),
    "log1p": lambda at, x: at.log1p(x),
    "expm1": lambda at, x: at.expm1(x),
    "tanh": lambda at, x: at.op("tanh", x),
    "sin": lambda at, x: at.op("sin", x),
    "cos": lambda at, x: at.op("cos", x),
    "radians": lambda at, x: at.op("fmul", x, math.pi / 180),
    "degrees": lambda at, x: at.op("fmul", x, 180 / math.pi),
    "fabs": lambda at, x: at.op("fabs", x),
    "isinf": lambda at, x: at.op("feq", at.op("fabs", x), math.inf, type="bool"),
    "isfinite": lambda at, x: at.op("flt", at.op("fabs", x), math.inf, type="bool"),
    "isnan": lambda at, x: at.op("fne", x, x, type="bool"),
    "tan": lambda at, x: at.op("fdiv", at.op("sin", x), at.op("cos", x)),
    "sinh": lambda at, x: at.op("fmul", at.op("tanh", x), at.cosh(x)),
    "cosh": lambda at, x: at.cosh(x),
    "hypot": lambda at, x, y: at.op("sqrt", at.op("fadd", at.op("fmul", x, x), at.op("fmul", y, y))),
}
_OWN: dict[str, Scalar] = {
    "abs": lambda at, x: at.code.absolute(x, at.span),
    "int": lambda at, x: at.whole(x),
    "float": lambda at, x: replace(at.code.as_float(x, at.span), type="float"),
    "bool": lambda at, x: at.code.truth(x, at.span),
    "round": lambda at, x: at.whole(x, at.nearest),
    "pow": lambda at, x, y: at.power(x, y),
    "math.erf": lambda at, x: at.op("erf", x),
    "math.erfc": lambda at, x: at.op("fsub", 1.0, at.op("erf", x)),
    "math.pow": lambda at, x, y: at.power(at.code.as_float(x, at.span), y),
    "math.floor": lambda at, x: at.whole(x, at.floor),
    "math.ceil": lambda at, x: at.whole(x, at.ceiling),
    "math.trunc": lambda at, x: at.whole(x),
    "numpy.floor": lambda at, x: at.floor(x) if x.is_float else x,
    "numpy.ceil": lambda at, x: at.ceiling(x) if x.is_float else x,
    "numpy.rint": lambda at, x: at.nearest(x),
    "numpy.round": lambda at, x: at.nearest(x) if x.is_float else x,
    "numpy.abs": lambda at, x: at.code.absolute(x, at.span),
    "numpy.absolute": lambda at, x: at.code.absolute(x, at.span),
    "numpy.power": lambda at, x, y: at.power(x, y),
    "numpy.square": lambda at, x: at.power(x, literal(2)),
    "numpy.minimum": lambda at, x, y: at.extreme("min", x, y),
    "numpy.maximum": lambda at, x, y: at.extreme("max", x, y),
    "numpy.clip": lambda at, x, low, high: at.extreme("min", at.extreme("max", x, low), high),
    "numpy.sign": lambda at, x: at.sign(x),
    "numpy.logical_and": lambda at, x, y: at.logical("and", x, y),
    "numpy.logical_or": lambda at, x, y: at.logical("or", x, y),
    "numpy.logical_not": lambda at, x: at.code.negation(at.code.truth(x, at.span), at.span),
    "numpy.add": lambda at, x, y: at.binary(ast.Add(), x, y),
    "numpy.subtract": lambda at, x, y: at.binary(ast.Sub(), x, y),
    "numpy.multiply": lambda at, x, y: at.binary(ast.Mult(), x, y),
    "numpy.divide": lambda at, x, y: at.binary(ast.Div(), x, y),
    "numpy.floor_divide": lambda at, x, y: at.binary(ast.FloorDiv(), x, y),
    "numpy.mod": lambda at, x, y: at.binary(ast.Mod(), x, y),
    "numpy.where": lambda at, test, x, y: at.code.select(at.code.truth(test, at.span), x, y, at.span),
}
SCALAR_FUNCTIONS = _OWN | {f"{module}.{name}": f for name, f in _SHARED.items() for module in ("math", "numpy")}

# These repeat an operand, or must evaluate one that they may not use.
_EAGER = {"isnan", "tan", "sinh", "cosh", "hypot", "sign", "where", "log2", "log10", "log1p", "expm1"}


def call_scalar(code: Code, name: str, args: list[Number], span: Span) -> Number:
    at = Numbers(code, span)
    if name == "math.log" and len(args) == 2:
        return at.op("fdiv", at.op("log", args[0]), at.op("log", args[1]))
    function = SCALAR_FUNCTIONS[name]
    if len(args) != (count := function.__code__.co_argcount - 1):
        raise BadInput(f"{name} takes {count} argument{'s' * (count > 1)} here, not {len(args)}", span)
    if name.rpartition(".")[2] in _EAGER:
        args = [code.reusable(arg, span) for arg in args]
    return function(at, *args)
