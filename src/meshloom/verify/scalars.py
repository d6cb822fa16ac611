"""The scalars that constants and loop indexes alone decide at one point of a function, and what follows from them."""

from contextlib import suppress
from dataclasses import dataclass

from meshloom.ir import walk
from meshloom.ir.function import Apply, Assign, Const, Expr, For, Function, Load, Stmt, Var
from meshloom.ir.ops import OPS
from meshloom.verify import instances
from meshloom.verify.findings import Undecided

_ORDERS = {"lt": "<", "le": "<=", "min": "<=", "max": ">="}


@dataclass
class Scalars:
    """`values` are over the variables of `loops`, of which the `facts` hold."""

    values: dict[str, Expr]
    loops: tuple[str, ...] = ()
    facts: tuple[str, ...] = ()

    @classmethod
    def of(cls, function: Function) -> "Scalars":
        sizes = (each for each in function.scalars if each.kind == "int" and each.name in function.sizes)
        return cls({each.name: Const(int(each.value)) for each in sizes})

    def text(self, expression: Expr) -> str | None:
        """A reduced expression in isl's notation, if it has one."""
        return instances.integer_text(expression, instances.indexes(self.loops))

    def implies(self, claim: str) -> bool:
        import islpy

        names = ", ".join(f"i{level}" for level in range(len(self.loops)))
        return bool(islpy.Set(f"{{ [{names}] : {' and '.join([*self.facts, f'not ({claim})'])} }}").is_empty())

    def without(self, names: set[str]) -> "Scalars":
        return Scalars({name: each for name, each in self.values.items() if name not in names}, self.loops, self.facts)

    def after(self, statement: Stmt) -> None:
        value = self.reduced(statement.value) if isinstance(statement, Assign) else None
        self.values = self.without(walk.writes([statement])).values
        if isinstance(statement, Assign) and value is not None and _is_brief(value) and self.text(value):
            self.values[statement.target.name] = value

    def inside(self, loop: For) -> "Scalars":
        """At the start of any iteration."""
        if loop.var in self.loops or loop.var in walk.writes(loop.body):
            raise Undecided(f"the loop at line {loop.span.line} takes the name of another variable")
        inner, ends = self.without({loop.var, *walk.writes(loop.body)}), [*map(self.reduced, (loop.start, loop.stop))]
        start, stop = map(self.text, ends)
        inner.facts += tuple(instances.range_facts(f"i{len(self.loops)}", start, stop, loop.step))
        inner.loops += (loop.var,)
        match ends:
            case Const(int(first)), Const(int(last)) if len(range(first, last, loop.step)[:2]) == 1:
                inner.values[loop.var] = ends[0]
        return inner

    def reduced(self, expression: Expr) -> Expr:
        """With the values in place of their scalars, and without the choices that always go one way."""
        if isinstance(expression, Const | Var):
            return self.values.get(expression.name, expression) if isinstance(expression, Var) else expression
        if isinstance(expression, Load):
            return Load(expression.array, tuple(map(self.reduced, expression.index)), expression.span)
        op, args = expression.op, tuple(map(self.reduced, expression.args))
        whole, numbers = Apply(op, args, expression.span), [arg.value for arg in args if isinstance(arg, Const)]
        if op in ("select", "fselect"):
            return OPS[op].meaning(args[0].value, *args[1:]) if isinstance(args[0], Const) else whole
        if len(numbers) == len(args) and OPS[op].gives == "int" and "f" not in OPS[op].takes:
            with suppress(ArithmeticError, ValueError):
                return Const(OPS[op].meaning(*numbers))
        total = instances.sum_of(whole, instances.indexes(self.loops))
        if total is not None and total.keys() <= {""}:
            return Const(total.get("", 0))
        return self._settled(whole) if op in _ORDERS else whole

    def _settled(self, choice: Apply) -> Expr:
        first, second = map(self.text, choice.args)
        if first is None or second is None:
            return choice
        holds, is_test = f"{first} {_ORDERS[choice.op]} {second}", choice.op in ("lt", "le")
        if self.implies(holds):
            return Const(1) if is_test else choice.args[0]
        if self.implies(f"not ({holds})" if is_test else f"{second} {_ORDERS[choice.op]} {first}"):
            return Const(0) if is_test else choice.args[1]
        return choice


def _is_brief(expression: Expr) -> bool:
    """A chain of assignments can double an expression's length with each."""
    return all(count < 1000 for count, _ in zip(range(1001), walk.parts(expression), strict=False))
