"""Turns a function into the machine's instructions."""

from collections.abc import Iterable
from math import prod

from meshloom.interp.rounding import FORMATS
from meshloom.interp.vm.machine import Opcode
from meshloom.ir.function import Apply, Assign, Check, Const, Expr, For, Function, If, Load, Stmt, Store, Var, While
from meshloom.ir.ops import OPS, signed_range


class Listing:
    """Arrays lie from their `bases` on, and registers after them. Register 0 holds zero. `sites` has the operation
    behind an instruction, by its place in `code`."""

    def __init__(self, function: Function) -> None:
        self.arrays = {array.name: array for array in function.arrays}
        self.size = 1
        self.bases = {array.name: self._reserve(prod(array.shape)) for array in function.arrays}
        self.code: list[int] = []
        self.constants: list[tuple[int, int | float]] = []
        self.sites: dict[int, Apply] = {}
        self.variables: dict[str, int] = {}
        self.float_variables = {scalar.name for scalar in function.scalars if scalar.kind == "float"}
        for name in (*(each.name for each in function.scalars), *(each.name for each in function.results)):
            self.variable(name)
        self._block(function.body)
        self._emit(Opcode.STOP)

    def variable(self, name: str) -> int:
        if name not in self.variables:
            self.variables[name] = self._reserve()
        return self.variables[name]

    def _reserve(self, entries: int = 1) -> int:
        self.size += entries
        return self.size - entries

    def _emit(self, code: Opcode, to: int = 0, a: int = 0, b: int = 0, c: int = 0) -> int:
        """Gives the place of the result's word, where a jump's target is filled in."""
        self.code += int(code), to, a, b, c
        return len(self.code) - 4

    def _land(self, jump: int) -> None:
        self.code[jump] = len(self.code)

    def _block(self, body: Iterable[Stmt]) -> None:
        for statement in body:
            self._statement(statement)

    def _statement(self, node: Stmt) -> None:
        match node:
            case Assign(target, value):
                self.float_variables |= {target.name} if target.kind == "float" else set()
                self._value(value, self.variable(target.name), target, target.kind == "float")
            case Store(name, index, value):
                precision = self.arrays[name].precision
                stored = self._value(value, None, Load(name, index, node.span), precision.is_float)
                limit = FORMATS[precision].bits if precision.is_float else signed_range(precision.bits)[1]
                code = Opcode.FSTORE if precision.is_float else Opcode.STORE
                self._emit(code, self._address(node), stored, self.bases[name], limit)
            case Check(condition):
                failed, passed = self._emit(Opcode.UNLESS, 0, self._value(condition)), self._emit(Opcode.JUMP)
                self._land(failed)
                self._emit(Opcode.STOP, 0, 1)
                self._land(passed)
            case If(condition, then, otherwise):
                skip = self._emit(Opcode.UNLESS, 0, self._value(condition))
                self._block(then)
                done = self._emit(Opcode.JUMP)
                self._land(skip)
                self._block(otherwise)
                self._land(done)
            case For(name, start, stop, step, body):
                left = self._value(stop, self._reserve())
                counter = self._value(start, self.variable(name))
                done, first = self._emit(Opcode.ENTER, 0, counter, left, step), len(self.code)
                self._block(body)
                self._emit(Opcode.NEXT, first, counter, left, step)
                self._land(done)
            case While(condition, body):
                first = len(self.code)
                done = self._emit(Opcode.UNLESS, 0, self._value(condition))
                self._block(body)
                self._emit(Opcode.AGAIN, first)
                self._land(done)

    def _address(self, access: Load | Store) -> int:
        address = 0
        for index, size in zip(access.index, self.arrays[access.array].shape, strict=True):
            at, outer, address = self._value(index), address, self._reserve()
            self._emit(Opcode.INDEX, address, outer, at, size)
        return address

    def _value(self, node: Expr, to: int | None = None, target: Expr | None = None, is_float: bool = False) -> int:
        """The register that holds it, which is `to` if that is given. `target` is where its statement puts it."""
        if isinstance(node, Const | Var):
            source = self.variable(node.name) if isinstance(node, Var) else self._reserve()
            if isinstance(node, Const):
                self.constants.append((source, float(node.value) if is_float else node.value))
            if to is not None:
                self._emit(Opcode.FMOVE if is_float else Opcode.MOVE, to, source)
            return source if to is None else to
        to = self._reserve() if to is None else to
        if isinstance(node, Load):
            code = Opcode.FLOAD if self.arrays[node.array].precision.is_float else Opcode.LOAD
            self._emit(code, to, self._address(node), self.bases[node.array])
        elif node.op.endswith("select"):
            skip = self._emit(Opcode.UNLESS, 0, self._value(node.args[0]))
            self._value(node.args[1], to, target, node.op == "fselect")
            done = self._emit(Opcode.JUMP)
            self._land(skip)
            self._value(node.args[2], to, target, node.op == "fselect")
            self._land(done)
        elif node.op.endswith("mac"):
            product = Apply(node.op.replace("mac", "mul"), node.args[:2], node.span)
            self._value(Apply(node.op.replace("mac", "add"), (product, node.args[2]), node.span), to, target)
        else:
            target = target if node.op in ("fadd", "fsub") else None
            kinds = OPS[node.op].takes
            args = [self._value(arg, None, target, kind == "f") for arg, kind in zip(node.args, kinds, strict=True)]
            running = next((at + 1 for at, arg in enumerate(node.args) if target and _sums(arg, target)), 0)
            self.sites[len(self.code)] = node
            self._emit(Opcode[node.op.upper()], to, args[0], args[-1] if len(args) > 1 else 0, running)
        return to


def _sums(node: Expr, target: Expr) -> bool:
    """Whether it is the target, or a sum with the target among its terms."""
    if isinstance(node, Apply):
        return node.op in ("fadd", "fsub") and any(_sums(arg, target) for arg in node.args)
    return _bare(node) == _bare(target)


def _bare(node: Expr) -> object:
    """An expression without its places in the source."""
    if isinstance(node, Load):
        return node.array, *map(_bare, node.index)
    return (node.op, *map(_bare, node.args)) if isinstance(node, Apply) else node
