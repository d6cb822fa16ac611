"""Lowers the statements of one inlined Python function."""

import ast
from collections.abc import Sequence

from meshloom.errors import BadInput, Span
from meshloom.frontend.core.values import (
    NOTHING,
    ArrayView,
    Complex,
    Dictionary,
    Number,
    Symbol,
    Value,
    is_ndarray,
    literal,
)
from meshloom.frontend.python import calls, complex_numbers, dictionaries, operators
from meshloom.frontend.python.constants import of_library
from meshloom.frontend.python.control import ControlFlow
from meshloom.frontend.python.expressions import NOT_ASSIGNABLE
from meshloom.frontend.python.library import LibraryCall
from meshloom.frontend.python.modules import imported
from meshloom.frontend.python.numpy_calls import indexing, ufuncs

_ADVICE = {
    ast.Try: "try is out of reach; test the condition with if",
    ast.With: "with is out of reach; open files outside the kernel and pass arrays in",
    ast.Global: "global is out of reach; pass the value in and return the new one",
    ast.Nonlocal: "nonlocal is out of reach; pass the value in and return the new one",
    ast.Match: "match is out of reach; write if and elif",
}


class Statements(ControlFlow):
    def run(self, body: Sequence[ast.stmt]) -> None:
        for statement in self.names.until_return(body):
            self._statement(statement)

    def _statement(self, node: ast.stmt) -> None:
        span, code = self.span(node), self.code
        match node:
            case ast.Pass() | ast.Expr(ast.Constant()) | ast.AnnAssign(value=None):
                pass
            case ast.Import() | ast.ImportFrom():
                for name, meaning in imported(node).items():
                    self.names.declare(name, of_library(meaning.name), span)
            case ast.FunctionDef(name):
                self.slots.assign(name, self.closure(node), span)
            case ast.Expr(ast.Call() as call):
                code.pinned(calls.call(self, call, wanted=False), span)
            case ast.Expr(value):
                code.pinned(self.value(value), span)
            case ast.Assign([ast.Subscript() as target], value) if self._is_masked(target, value):
                self._masked(target, value, span)
            case ast.Assign(targets, value):
                self._assign(targets, value)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._assign([target], value)
            case ast.AugAssign():
                self._update(node, span)
            case ast.Delete(targets) if all(isinstance(target, ast.Name) for target in targets):
                if used := [name for name in map(ast.unparse, targets) if name in self.liveness.after[node]]:
                    raise BadInput(f"'{used[0]}' is used after it is deleted", span)
            case ast.If():
                self.branch(node, span)
            case ast.With([ast.withitem(ast.Call(func), None)]) if self.value(func) == Symbol("numpy.errstate"):
                pass
            case ast.Global(names) if self.locals.isdisjoint(names):
                pass
            case ast.For():
                self.count(node, span)
            case ast.While():
                self.repeat(node, span)
            case ast.Break() | ast.Continue():
                self.names.leave_loop(type(node).__name__.lower(), span)
            case ast.Return(value):
                self.arrays.hint = self.arrays.hint if self.helper.call else "result"
                self.names.give_back(self.value(value) if value else NOTHING, span)
            case ast.Assert(test, ast.Constant(message)) if self.helper.call:
                if (holds := self.condition(test)).constant == 0:
                    raise BadInput(str(message), span)
                code.check(holds.expr, str(message), span)
            case ast.Assert(test):
                code.check(self.condition(test).expr, f"the assertion fails: {ast.unparse(test)}", span)
            case ast.Raise():
                code.check(literal(0).expr, f"the kernel stops at {ast.unparse(node)}", span)
            case _:
                raise BadInput(_ADVICE.get(type(node), "this kind of statement is out of reach in a kernel"), span)

    def _assign(self, targets: list[ast.expr], node: ast.expr) -> None:
        name, span = targets[0].id if isinstance(targets[0], ast.Name) else "", self.span(node)
        self.arrays.hint = self.arrays.hint if self.helper.call else name or "array"
        match targets[0], node:
            case ast.Name(), ast.List() if name in self.liveness.grown:
                value = self.listed(node)
            case ast.Tuple(parts), ast.Tuple(items) if len(parts) == len(items) and not self.helper.call:
                value = tuple(self.values(items, span, hints=[getattr(part, "id", "array") for part in parts]))
            case _:
                value = self.value(node)
        if len(targets) > 1:
            value = self.code.pinned(value, span)
        if isinstance(value, Symbol) and value.name in ("zip", "enumerate", "reversed", "itertools.product"):
            raise BadInput(f"write {value.name}(...) in the for statement that uses it", span)
        for target in targets:
            self.unpack(target, value, self.set)

    def _update(self, node: ast.AugAssign, span: Span) -> None:
        target, at = node.target, self.site(span)
        if isinstance(target, ast.Name):
            old = self.value(target)
            if isinstance(old, ArrayView) and not is_ndarray(old) and isinstance(node.op, ast.Add):
                at.extend(old, self.value(node.value))
            elif isinstance(old, Complex) and is_ndarray(old.real):
                complex_numbers.store(at, old, self.combined(old, node.op, node.value, span), at.write)
            elif is_ndarray(old):
                old = at.value(at.in_memory(at.of(old)))
                at.write(old, self.combined(old, node.op, node.value, span))
            else:
                self.set(target, self.combined(old, node.op, node.value, span))
        elif not isinstance(target, ast.Subscript):
            raise BadInput(NOT_ASSIGNABLE, span)
        elif self._is_masked(target, whole := ast.copy_location(ast.BinOp(target, node.op, node.value), node)):
            self._masked(target, whole, span, is_update=True)
        else:
            base, index = self.values([target.value, target.slice], span)
            self._update_part(at, base, self._reusable(index, span), node)

    def _reusable(self, index: Value, span: Span) -> Value:
        if isinstance(index, tuple):
            return tuple(self._reusable(part, span) for part in index)
        return self.code.reusable(index, span) if isinstance(index, Number) else index

    def _update_part(self, at: LibraryCall, base: Value, index: Value, node: ast.AugAssign) -> None:
        if is_ndarray(base) and not (isinstance(base, ArrayView) and operators.is_element(base, index)):
            place = indexing.place(at, at.of(base), index)
            if place.shape:
                at.write(place, self.combined(place, node.op, node.value, at.span))
                return
        old = operators.item(at, base, index)
        if is_ndarray(old):
            at.write(old, self.combined(old, node.op, node.value, at.span))
        elif isinstance(base, Dictionary) and isinstance(name := getattr(node.target, "value", None), ast.Name):
            new = self.combined(old, node.op, node.value, at.span)
            self.set(name, dictionaries.with_item(at, name.id, base, index, new))
        else:
            operators.store(at, base, index, self.combined(old, node.op, node.value, at.span))

    # `y[mask] = f(x[mask])` is one select, with no list of the chosen elements.

    def _local(self, node: ast.expr) -> Value | None:
        binding = self.names.find(node.id) if isinstance(node, ast.Name) else None
        return binding.value if binding else None

    def _operands(self, node: ast.expr) -> list[ast.expr]:
        """The leaves of an element-wise expression."""
        match node:
            case ast.BinOp(left, op, right) if not isinstance(op, ast.MatMult):
                return self._operands(left) + self._operands(right)
            case ast.Compare(left, [_], [right]):
                return self._operands(left) + self._operands(right)
            case ast.UnaryOp(op, operand) if not isinstance(op, ast.Not):
                return self._operands(operand)
            case ast.Call(ast.Attribute(ast.Name(owner) as module, name), args, []) if owner not in self.locals:
                if f"numpy.{name}" in ufuncs.UFUNCS and self.value(module) == Symbol("numpy"):
                    return [leaf for arg in args for leaf in self._operands(arg)]
        return [node]

    def _is_masked(self, target: ast.Subscript, value: ast.expr) -> bool:
        base = self._local(target.value)
        if base is None or not is_ndarray(base):
            return False
        at = self.site(self.span(target))

        def is_alike(node: ast.expr) -> bool:
            return (
                (each := self._local(node)) is not None and is_ndarray(each) and at.shape_of(each) == at.shape_of(base)
            )

        def is_number(node: ast.expr) -> bool:
            return isinstance(node, ast.Constant) or isinstance(self._local(node), Number)

        def is_picked(node: ast.expr) -> bool:
            return (
                isinstance(node, ast.Subscript)
                and ast.dump(node.slice) == ast.dump(target.slice)
                and is_alike(node.value)
            )

        tested, leaves = self._operands(target.slice), self._operands(value)
        if not any(map(is_alike, tested)) or not all(is_alike(leaf) or is_number(leaf) for leaf in tested):
            return False
        with self.code.writing([]):
            is_mask = at.of(self.value(target.slice)).dtype == "bool"
        return is_mask and all(is_picked(leaf) or is_number(leaf) for leaf in leaves)

    def _masked(self, target: ast.Subscript, value: ast.expr, span: Span, is_update: bool = False) -> None:
        at = self.site(span)
        base, mask = self.values([target.value, target.slice], span)
        self.unpicked = {leaf for leaf in self._operands(value) if isinstance(leaf, ast.Subscript)}
        result, self.unpicked = at.of(self.value(value)), set()
        if is_update:
            at.require_room(result.dtype, at.of(base).dtype)
        indexing.assign_where(at, at.of(base), at.of(mask), result)
