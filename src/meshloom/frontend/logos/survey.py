"""What the text of a LOGOS loop shows before it runs: what it changes, what it costs, and whether it can end."""

from collections.abc import Callable
from typing import Any

from meshloom.errors import Span
from meshloom.frontend.logos import syntax as s
from meshloom.interp import termination
from meshloom.interp.termination import SureIterations
from meshloom.ir.walk import Effect, feeding

AnyLoop = s.While | s.Count | s.Each
Counting = Callable[[s.Expr, int], Callable[[Any], int]]
"""Compiles a distance and a stride to a function that counts the iterations."""

_SHOW_WORK = 150
_DEEPEST_SIGHT = 4


class Survey:
    """Answers questions about one function's text. Each block is walked once, however deep it lies."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[object, set[type], set[str]]] = {}

    def _contents(self, tree: object) -> tuple[set[type], set[str]]:
        """The kinds of node in a tree, and the variables that it may bind or change."""
        if id(tree) not in self._seen:
            kinds, names, pending = set[type](), set[str](), [tree]
            while pending:
                node = pending.pop()
                if node is not tree and isinstance(node, AnyLoop | s.If):
                    inner = self._contents(node)
                    kinds |= inner[0]
                    names |= inner[1]
                elif isinstance(node, tuple) and not isinstance(node, Span):
                    kinds.add(type(node))
                    names.update(_given(node))
                    pending += node
            self._seen[id(tree)] = tree, kinds, names
        return self._seen[id(tree)][1:]

    def holds(self, tree: object, *kinds: type) -> bool:
        return not self._contents(tree)[0].isdisjoint(kinds)

    def has_calls(self, tree: object) -> bool:
        return self.holds(tree, s.Call)

    def may_leave(self, loop: AnyLoop) -> bool:
        return self.holds(loop, s.Break, s.Return)

    def holds_loops(self, loop: AnyLoop) -> bool:
        return self.holds(loop.body, s.While, s.Count, s.Each)

    def affected(self, tree: object) -> set[str]:
        """The variables that statements may bind or change, and "" if they may end the loop around them."""
        return self._contents(tree)[1]

    def stride(self, loop: s.While) -> int:
        """How far each iteration moves a counter towards a bound that the loop leaves alone; 0 if that is unknown."""
        match loop.condition:
            case s.Operation("<" | "<=" | ">" | ">=" as test, (s.Name(name), bound)) if name not in s.names_in(bound):
                steps = [_step(statement, name) * (1 if "<" in test else -1) for statement in loop.body]
                others = tuple(statement for statement, step in zip(loop.body, steps, strict=True) if not step)
                return 0 if self.affected(others) & s.names_in(loop.condition) else sum(steps)
        return 0

    def is_endless(self, loop: s.While) -> bool:
        written = self.affected(loop)
        may_leave = self.has_calls(loop) or "" in written
        return termination.is_endless(s.names_in(loop.condition), written, may_leave, self.stride(loop) < 0)

    def sure_iterations(self, loop: AnyLoop, counting: Counting) -> SureIterations | None:
        """The iterations that are certain, in terms of the variables as they are before an iteration."""
        if self.may_leave(loop) or self.has_calls(loop):
            return None
        return self._iterations(loop, None, self.affected(loop), 0, counting)

    def _iterations(
        self, loop: AnyLoop, start: s.Expr | None, varying: set[str], depth: int, counting: Counting
    ) -> SureIterations | None:
        """`start` is what a While's counter was last given. An inner loop's count may not read a `varying` name."""
        step, span = 1, loop.span
        if isinstance(loop, s.Count):
            distance = s.Operation("-", (s.Operation("+", (loop.high, s.Literal(1, span)), span), loop.low), span)
        elif isinstance(loop, s.Each):
            distance = s.Operation("length", (loop.items,), span)
        elif (step := self.stride(loop)) > 0 and isinstance(test := loop.condition, s.Operation):
            sides = start or test.args[0], test.args[1]
            distance = s.Operation("-", sides[::-1] if "<" in test.op else sides, span)
        else:
            return None
        if depth and s.names_in(distance) & varying:
            return None
        inner, starts = [], dict[str, s.Expr]()
        for statement in loop.body if depth < _DEEPEST_SIGHT and self.holds_loops(loop) else ():
            if isinstance(statement, AnyLoop):
                inner.append(self._iterations(statement, starts.get(_counter(statement)), varying, depth + 1, counting))
            for name in self.affected(statement):
                starts.pop(name, None)
            match statement:
                case s.Let(name, value) | s.Set(s.Name(name), value):
                    starts[name] = value
        return SureIterations(counting(distance, step), tuple(filter(None, inner)))

    def deciders(self, loop: s.While) -> set[str] | None:
        """The variables whose values decide whether the loop goes on. None if a call could, too."""
        if self.has_calls(loop):
            return None
        effects = [Effect(self.affected(node), _read(node)) for node in s.nodes(loop.body) if isinstance(node, s.Stmt)]
        return feeding(s.names_in(loop.condition) | {""}, effects) - {""}


def work(tree: object) -> int:
    """The operations of one pass over some statements. A loop among them counts its own."""
    if isinstance(tree, AnyLoop | Span) or not isinstance(tree, tuple):
        return 0
    own = _SHOW_WORK if isinstance(tree, s.Show) else 3 * isinstance(tree, s.Stmt) + isinstance(tree, s.Expr)
    return own + sum(map(work, tree))


def _given(node: object) -> list[str]:
    """The variables that one node binds or changes itself, and "" if it may end a loop."""
    match node:
        case s.Set() | s.Push() | s.Swap() | s.Pop():
            changed = s.changed_by(node)
            return [*changed, "", node.into or ""] if isinstance(node, s.Pop) else changed
        case s.Let() | s.Count() | s.Each():
            return [node.name]
        case s.Break() | s.Return() | s.Assert():
            return [""]
    return []


def _step(statement: s.Stmt, name: str) -> int:
    match statement:
        case s.Set(s.Name(target), s.Operation("+" | "-" as op, (s.Name(source), s.Literal(int(step))))):
            return (step if op == "+" else -step) if target == source == name else 0
    return 0


def _counter(loop: AnyLoop) -> str:
    match loop:
        case s.While(s.Operation(_, (s.Name(name), _))):
            return name
    return ""


def _read(statement: s.Stmt) -> set[str]:
    """What a statement reads, not counting the blocks that it holds."""
    return s.names_in(tuple(part for part in statement if type(part) is not tuple))
