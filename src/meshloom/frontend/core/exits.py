"""Break, continue and return as structured code.

An exit is first written as `flag = 1`. Here the code that it skips moves under a branch, and each loop that it
leaves becomes a While that tests the flag. A flag that nothing ends up testing is pruned later.
"""

from dataclasses import dataclass

from meshloom.errors import Span
from meshloom.frontend.core.induction_variables import Fresh
from meshloom.frontend.core.terms import ONE, ZERO, fold
from meshloom.ir import walk
from meshloom.ir.function import Assign, Const, For, If, Stmt, Var, While
from meshloom.ir.walk import Body


@dataclass
class Exit:
    """A way out of the innermost iteration, loop or call."""

    flag: Var
    used: bool = False

    def take(self, span: Span) -> Assign:
        self.used = True
        return Assign(self.flag, ONE, span)

    def close(self, body: Body, span: Span, fresh: Fresh) -> Body:
        """`body`, in which taking this exit skips to the end."""
        return (Assign(self.flag, ZERO, span), *self._structured(body, fresh)) if self.used else body

    def is_all_of(self, body: Body) -> bool:
        return len(body) == 1 and self._is_exit(body[0])

    def _is_exit(self, statement: Stmt) -> bool:
        return isinstance(statement, Assign) and statement.target == self.flag

    def _always(self, body: Body) -> bool:
        return any(
            self._is_exit(statement) or (isinstance(statement, If) and all(map(self._always, walk.blocks(statement))))
            for statement in body
        )

    def _structured(self, body: Body, fresh: Fresh) -> Body:
        at = next((at for at, statement in enumerate(body) if self.flag.name in walk.writes([statement])), None)
        if at is None:
            return body
        before, first, rest = body[:at], body[at], body[at + 1 :]
        if isinstance(first, If):
            then, otherwise = first.then, first.otherwise
            if self._always(then):
                otherwise, rest = otherwise + rest, ()
            elif self._always(otherwise):
                then, rest = then + rest, ()
            sides = self._structured(then, fresh), self._structured(otherwise, fresh)
            made: Body = (If(first.condition, *sides, first.span),)
        elif isinstance(first, For | While):
            made = self._stoppable(first, fresh)
        else:
            return (*before, first)
        if rest:
            made += (If(fold("eq", first.span, self.flag, ZERO), self._structured(rest, fresh), (), first.span),)
        return before + made

    def _stoppable(self, loop: For | While, fresh: Fresh) -> Body:
        span = loop.span
        if isinstance(loop, While):
            setup: Body = ()
            condition, body = loop.condition, loop.body
        else:
            counter, stop = Var(loop.var, "int"), Var(fresh("stop"), "int")
            setup = Assign(counter, loop.start, span), Assign(stop, loop.stop, span)
            condition = fold("lt", span, counter, stop) if loop.step > 0 else fold("lt", span, stop, counter)
            body = (*loop.body, Assign(counter, fold("add", span, counter, Const(loop.step)), span))
        going = fold("eq", span, self.flag, ZERO)
        condition = going if condition == ONE else fold("select", span, going, condition, ZERO)
        return (*setup, While(condition, self._structured(body, fresh), span))
