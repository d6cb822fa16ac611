"""A claim as an SMT-LIB script, for a second opinion. It is unsatisfiable if every step of the proof is right.

There are two kinds of step: each operation that either program applies equals its normal form, and each obligation of
the induction holds. Integers are bit-vectors and arrays are functions. A float is its rank in the order of all floats,
with opaque arithmetic; an operation that the certificate may reorder is modelled by adding ranks.
"""

import math
import struct
from functools import reduce

from meshloom.ir.ops import OPS
from meshloom.verify.equivalence.algebra import unwrapped
from meshloom.verify.equivalence.summary import is_scalar
from meshloom.verify.equivalence.terms import Term, reachable
from meshloom.verify.equivalence.verdict import Claim

_FLOAT = "(_ BitVec 64)"
_BINARY = {"add": "bvadd", "sub": "bvsub", "mul": "bvmul", "and": "bvand", "or": "bvor", "xor": "bvxor"}
_BINARY |= {"all": "bvand", "shl": "bvshl", "shr": "bvashr", "div": "bvsdiv", "rem": "bvsrem", "mod": "bvsmod"}
_TESTS = {"eq": "=", "ne": "distinct", "lt": "bvslt", "le": "bvsle"}
_TESTS |= {f"f{op}": test for op, test in _TESTS.items()}


def script(claim: Claim) -> str:
    found = [each for each in claim.obligations() if is_scalar(each.source)]
    printer = _SmtPrinter(claim.terms.width, {each.reorder for each in found if each.reorder})
    lemmas = [(key[0], key[1:], result) for key, result in claim.terms.rewrites.items() if _has_lemma(key, result)]
    roots = [term for each in found for term in (each.source, each.design, each.given)]
    roots += [term for _, args, result in lemmas for term in (*args, result)]
    definitions = [line for term in reachable(roots) for line in printer.definition(term)]
    goals = [f"(distinct {printer.operation(op, [*map(_name, args)])} {_name(result)})" for op, args, result in lemmas]
    for each in found:
        differs = (
            f"(and (= {_name(each.given)} {printer.word(1)}) (distinct {_name(each.source)} {_name(each.design)}))"
        )
        goals.append(f"{differs} ; {ascii(each.what)[1:-1]}")
    lines = ["(set-logic QF_UFBV)", *printer.functions.values(), *definitions]
    return "\n".join([*lines, "(assert (or false", *(f"  {goal}" for goal in goals), "))", "(check-sat)", ""])


def _has_lemma(key: tuple[object, ...], result: Term) -> bool:
    """An operation that is its own normal form has nothing to show, and nor has an opaque one."""
    op = unwrapped(str(key[0]))
    if result.op == op and result.args == key[1:]:
        return False
    return (
        op in _TESTS
        or op in ("select", "fmin", "fmax")
        or (OPS[op].gives == "int" and op not in ("pow", "popcount", "ftoi"))
    )


def _name(term: Term) -> str:
    return f"t{term.number}"


def _rank(value: float) -> str:
    """Floats in order as signed words, with the infinities at the ends."""
    if math.isinf(value):
        rank = 2**63 - 1 if value > 0 else -(2**63)
    else:
        rank = struct.unpack("<q", struct.pack("<d", abs(value)))[0] * (-1 if value < 0 else 1)
    return f"(_ bv{rank % 2**64} 64)"


class _SmtPrinter:
    def __init__(self, width: int, reordered: set[str]) -> None:
        self.width, self.reordered = width, reordered
        self.functions: dict[str, str] = {}

    def word(self, value: int) -> str:
        return f"(_ bv{value % 2**self.width} {self.width})"

    def sort(self, kind: str) -> str:
        return _FLOAT if kind.startswith("f") else f"(_ BitVec {self.width})"

    def definition(self, term: Term) -> list[str]:
        """An array has none: it is declared as a function where it is read."""
        if not is_scalar(term):
            return []
        name, sort = _name(term), self.sort(term.sort)
        if term.op != "symbol":
            return [f"(define-fun {name} () {sort} {self._value(term)})"]
        lines = [f"(declare-const {name} {sort}) ; {ascii(term.data)[1:-1]}"]
        if term.sort == "int" and term.high - term.low < 2**self.width - 1:
            lines.append(f"(assert (and (bvsle {self.word(term.low)} {name}) (bvsle {name} {self.word(term.high)})))")
        return lines

    def _value(self, term: Term) -> str:
        match term.op:
            case "const":
                return self.word(term.data) if term.sort == "int" else _rank(term.data)
            case "poly":
                products = [
                    reduce("(bvmul {} t{})".format, monomial, self.word(factor))
                    for monomial, factor in term.data.items()
                ]
                return reduce("(bvadd {} {})".format, products)
            case "read":
                array, *index = term.args
                return self._opaque(_name(array), "i" * len(index), term.sort, [*map(_name, index)])
            case "all" | "and" | "or" | "xor" | "min" | "max":
                return reduce(lambda a, b: self.operation(term.op, [a, b]), map(_name, term.args))
        return self.operation(term.op, [*map(_name, term.args)])

    def _opaque(self, name: str, takes: str, gives: str, args: list[str]) -> str:
        self.functions[name] = f"(declare-fun {name} ({' '.join(map(self.sort, takes))}) {self.sort(gives)})"
        return f"({name} {' '.join(args)})" if args else name

    def operation(self, op: str, args: list[str]) -> str:
        """An operation of the table, on words."""
        op, text, zero, one = unwrapped(op), " ".join(args), self.word(0), self.word(1)
        if op in _BINARY:
            return f"({_BINARY[op]} {text})"
        if op in _TESTS:
            return f"(ite ({_TESTS[op]} {text}) {one} {zero})"
        match op:
            case "mac":
                return f"(bvadd (bvmul {args[0]} {args[1]}) {args[2]})"
            case "select":
                return f"(ite (= {args[0]} {zero}) {args[2]} {args[1]})"
            case "min" | "fmin" | "max" | "fmax":
                return f"(let ((a {args[0]}) (b {args[1]})) (ite (bvslt a b) {'a b' if op.endswith('min') else 'b a'}))"
            case "floordiv":
                rounds = f"(distinct (bvsrem {text}) (bvsmod {text}))"
                return f"(bvsub (bvsdiv {text}) (ite {rounds} {one} {zero}))"
            case "wshl":
                return f"(bvshl {args[0]} (bvand {args[1]} {self.word(63)}))"
            case "ushr":
                wide = [f"((_ sign_extend {64 - self.width}) {arg})" for arg in args]
                return f"((_ extract {self.width - 1} 0) (bvlshr {wide[0]} (bvand {wide[1]} (_ bv63 64))))"
            case "fadd" | "fmul":
                return self._float(op, *args)
        return self._opaque(f"op_{op}", OPS[op].takes, OPS[op].gives, args)

    def _float(self, op: str, a: str, b: str) -> str:
        identity = _rank(0.0 if op == "fadd" else 1.0)
        if op in self.reordered:
            return f"(bvsub (bvadd {a} {b}) {identity})"
        ordered = [self.operation(extreme, [a, b]) for extreme in ("fmin", "fmax")]
        opaque = self._opaque(f"op_{op}", "ff", "float", ordered)
        return f"(ite (= {a} {identity}) {b} (ite (= {b} {identity}) {a} {opaque}))"
