"""LOGOS's arithmetic in operations of the IR.

A Word8, 16 or 32 is its unsigned value, and a Word64 its bit pattern read as signed.
"""

import math
from collections.abc import Callable
from dataclasses import replace

from meshloom.errors import BadInput, Span
from meshloom.frontend.core.code import Code, float_type
from meshloom.frontend.core.values import Number, describe, literal

_ARITHMETIC = {"+": "add", "-": "sub", "*": "mul", "min": "min", "max": "max"}
_BITWISE = {"&": "and", "|": "or", "^": "xor", "word_and": "and", "word_or": "or", "word64And": "and"}
_SHIFTS = {"shl": "shl", "shr": "shr", "word32Shr": "shr", "word64Shl": "shl", "word64Shr": "shr"}
_FLOAT_UNITS = {"sqrt": "sqrt", "exp": "exp", "ln": "log", "tanh": "tanh"}
_COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")


def _width(number: Number) -> int:
    return int(number.type[4:]) if number.type.startswith("word") else 0


class LogosNumbers:
    """Operations at one place of the program."""

    def __init__(self, code: Code, span: Span) -> None:
        self.code = code
        self.span = span

    def _op(self, name: str, *args: Number | float, type: str | None = None) -> Number:
        return self.code.apply(name, self.span, *args, type=type)

    def _unfit(self, op: str, *args: Number) -> BadInput:
        return BadInput(f"'{op}' does not work on {' and '.join(map(describe, args))}", self.span)

    def converted(self, number: Number, element: str) -> Number:
        """A number as a variable or a parameter of a declared type holds it."""
        if element == "float" and (number.type == "int" or number.is_float):
            return replace(self.code.as_float(number, self.span), type="float")
        return self._word(number, int(element[4:])) if element.startswith("word") and number.type == "int" else number

    def unsigned(self, number: Number) -> Number:
        """The value that Show would print."""
        if _width(number) != 64:
            return number
        number = self.code.reusable(number, self.span)
        return self._op("select", self._op("lt", number, 0), self._op("add", number, 2**64), number)

    def truth(self, number: Number) -> Number:
        return literal(True) if _width(number) else self.code.truth(number, self.span)

    def apply(self, op: str, *args: Number) -> Number:
        first, last = args[0], args[-1]
        if op in ("word32", "word64") and (first.type == "int" or _width(first)):
            return self._word(first, int(op[4:]))
        if any(map(_width, args)):
            return self._on_words(op, first, last)
        if first.type == last.type == "bool" and op in ("==", "!=", "&", "|", "^"):
            return (
                self.code.compare(op, first, last, self.span)
                if "=" in op
                else self._op(_BITWISE[op], *args, type="bool")
            )
        if op in ("==", "!=") and "bool" in (first.type, last.type):
            self.code.pinned(args, self.span)
            return literal(op == "!=")
        if "bool" in (first.type, last.type):
            raise self._unfit(op, *args)
        made = self._on_numbers(op, first, last)
        if made is None and first.type == last.type == "int":
            made = self._on_integers(op, first, last)
        if made is None:
            raise self._unfit(op, *args)
        return made

    def _on_numbers(self, op: str, a: Number, b: Number) -> Number | None:
        code, span = self.code, self.span
        floats = a.is_float or b.is_float
        if op in _ARITHMETIC:
            return code.arithmetic(_ARITHMETIC[op], a, b, span)
        if op in _COMPARISONS:
            return code.compare(op, a, b, span)
        if op in _FLOAT_UNITS:
            return self._op(_FLOAT_UNITS[op], a)
        match op:
            case "/" if floats:
                if "float" not in (a.type, b.type) and a.type != "zeroed":
                    raise BadInput(
                        "this divides Ints on some paths and Floats on others; start the variable as a Float", span
                    )
                return self._op("fdiv", a, b, type="float" if "float" in (a.type, b.type) else "zeroed")
            case "//" if floats:
                return self._op("ffloor", self._op("fdiv", a, b), type=float_type(a, b))
            case "pow" if (b.constant or 0) < 0:
                return self._op("fpow", a, b)
            case "**" | "pow":
                return code.power(a, b, span)
            case "abs":
                return code.absolute(a, span)
            case "floor" | "ceil" | "round":
                return self._whole(op, a) if floats else a
            case "approximately":
                return self._approximately(*(code.reusable(code.as_float(number, span), span) for number in (a, b)))
        return None

    def _on_integers(self, op: str, a: Number, b: Number) -> Number | None:
        if name := {"/": "div", "//": "floordiv", "%": "rem", "&": "and", "|": "or", "^": "xor", "shl": "wshl"}.get(op):
            return self._op(name, a, b)
        if op == "shr":
            return self._op("shr", a, self._op("and", b, 63))
        return self._op("popcount", a) if op == "count_ones" else None

    def _whole(self, op: str, number: Number) -> Number:
        if op == "floor":
            return self._op("ftoi", self._op("ffloor", number))
        if op == "ceil":
            return self._op("sub", 0, self._whole("floor", self._op("fneg", number)))
        number = self.code.reusable(number, self.span)
        whole = self.code.temporary(self._op("ftoi", number), self.span)
        excess = self.code.temporary(self._op("fsub", number, whole), self.span)
        return self._op("sub", self._op("add", whole, self._op("fle", 0.5, excess)), self._op("fle", excess, -0.5))

    def _approximately(self, a: Number, b: Number) -> Number:
        larger = self._op("fmax", self._op("fabs", a), self._op("fabs", b))
        allowed = self._op("fmax", self._op("fmul", larger, 1e-9), 1e-12)
        is_near = self._op("fle", self._op("fabs", self._op("fsub", a, b)), allowed)
        is_near = self._op("and", is_near, self._op("flt", larger, math.inf))
        return self._op("or", self._op("feq", a, b), is_near, type="bool")

    # Words.

    def _word(self, number: Number, bits: int) -> Number:
        type = f"word{bits}"
        return self._op("wadd", number, 0, type=type) if bits == 64 else self._op("and", number, 2**bits - 1, type=type)

    def _shifted(self, op: str, word: Number, count: Number) -> Number:
        bits = _width(word)
        count = self._op("and", count, bits - 1)
        return self._narrowed(self._op("wshl" if op == "shl" else "ushr", word, count), bits)

    def _narrowed(self, pattern: Number, bits: int) -> Number:
        return replace(pattern, type="word64") if bits == 64 else self._word(pattern, bits)

    def _on_words(self, op: str, a: Number, b: Number) -> Number:
        code, span, bits = self.code, self.span, _width(a)
        unary: dict[str, Callable[[], Number]] = {
            f"intOfWord{bits}": lambda: replace(a, type="int"),
            "count_ones": lambda: self._op("popcount", a),
            "word_not": lambda: self._narrowed(self._op("xor", a, -1), bits),
        }
        if op in unary:
            return unary[op]()
        if bits and (b.type == "int" or _width(b)):
            if op in _SHIFTS:
                return self._shifted(_SHIFTS[op], a, b)
            if op in ("rotl", "rotr"):
                a, b = code.reusable(a, span), code.reusable(b, span)
                forth, back = ("shl", "shr") if op == "rotl" else ("shr", "shl")
                return self._op(
                    "or", self._shifted(forth, a, b), self._shifted(back, a, self._op("wsub", 0, b)), type=a.type
                )
        if a.type == b.type:
            if op in ("+", "-", "*"):
                return self._narrowed(self._op(f"w{_ARITHMETIC[op]}", a, b), bits)
            if op in _BITWISE:
                return self._op(_BITWISE[op], a, b, type=a.type)
            if op in ("/", "//", "%"):
                return self._word(self._op("rem" if op == "%" else "div", self.unsigned(a), self.unsigned(b)), bits)
            if op in _COMPARISONS:
                flipped = (self._op("xor", word, -(2**63)) if bits == 64 else word for word in (a, b))
                return code.compare(op, next(flipped), next(flipped), span)
        raise self._unfit(op, a, b)
