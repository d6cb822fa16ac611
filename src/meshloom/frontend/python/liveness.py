"""Which names a Python function may still read, and which a loop only passes round among themselves."""

import ast
import copy
from collections.abc import Collection, Iterable, Sequence

from meshloom.frontend.python.scopes import own_nodes

NameSet = frozenset[str]
MAX_PERIOD = 6


def loaded(*nodes: ast.AST | None) -> NameSet:
    parts = (part for node in nodes if node for part in ast.walk(node))
    return frozenset(part.id for part in parts if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Load))


def rebound(body: Iterable[ast.AST]) -> list[str]:
    """The names that plain assignments and loops set, once for each place. `x += ...` keeps an array's identity."""
    nodes = list(own_nodes(body))
    updated = {node.target for node in nodes if isinstance(node, ast.AugAssign)}
    return [n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store) and n not in updated]


def updated(body: Iterable[ast.AST]) -> list[str]:
    """The names under `+=` and its kin, and those whose items are assigned."""
    nodes = list(own_nodes(body))
    augmented = [node.target for node in nodes if isinstance(node, ast.AugAssign)]
    owners = [node.value for node in nodes if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store)]
    return [node.id for node in (*augmented, *owners) if isinstance(node, ast.Name)]


def leaves_early(body: Iterable[ast.stmt], *kinds: type[ast.stmt]) -> bool:
    """Whether a loop with this body has a `break` or a `continue` of its own, of the given kinds."""
    return any(
        isinstance(node, kinds) or (isinstance(node, ast.If) and leaves_early([*node.body, *node.orelse], *kinds))
        for node in body
    )


def without_loop_else(body: Sequence[ast.stmt], flag: str = "") -> list[ast.stmt]:
    """A loop's `else` becomes a test of a flag. A `break` of the innermost loop clears `flag`, if it has one."""
    made: list[ast.stmt] = []
    for node in body:

        def setting(name: str, value: bool, place: ast.stmt = node) -> ast.stmt:
            assignment = ast.Assign([ast.Name(name, ast.Store())], ast.Constant(value))
            return ast.fix_missing_locations(ast.copy_location(assignment, place))

        if isinstance(node, ast.For | ast.While):
            loop, own = copy.copy(node), f"finished_line_{node.lineno}" if node.orelse else ""
            loop.body, loop.orelse = without_loop_else(node.body, own), []
            after = ast.If(ast.Name(own, ast.Load()), without_loop_else(node.orelse, flag), [])
            made += (
                [setting(own, value=True), loop, ast.fix_missing_locations(ast.copy_location(after, node))]
                if own
                else [loop]
            )
        elif isinstance(node, ast.If):
            sides = (without_loop_else(side, flag) for side in (node.body, node.orelse))
            made.append(ast.copy_location(ast.If(node.test, *sides), node))
        elif isinstance(node, ast.With):  # only np.errstate is read, and it changes no value
            made += [ast.copy_location(ast.With(node.items, [], None), node), *without_loop_else(node.body, flag)]
        else:
            made += [setting(flag, value=False), node] if flag and isinstance(node, ast.Break) else [node]
    return made


class Liveness:
    """`joined` has the names that are live where paths meet: at the head of each loop, and after each `if`.
    `grown` has those of the lists that the function adds to."""

    def __init__(self, body: Sequence[ast.stmt]) -> None:
        self.joined: dict[ast.stmt, NameSet] = {}
        self.after: dict[ast.stmt, NameSet] = {}
        self._captured = loaded(*(n for n in own_nodes(body) if isinstance(n, ast.FunctionDef | ast.Lambda)))
        nodes = own_nodes(body)
        self.grown = loaded(
            *(n.value for n in nodes if isinstance(n, ast.Attribute) and n.attr in ("append", "extend", "pop"))
        )
        self._block(body, self._captured, frozenset(), frozenset())

    def _block(self, body: Sequence[ast.stmt], live: NameSet, at_break: NameSet, at_continue: NameSet) -> NameSet:
        for node in reversed(body):
            self.after[node] = live
            match node:
                case ast.If(test, then, otherwise):
                    self.joined[node] = live | (at_break | at_continue if _jumps(node) else frozenset())
                    sides = [self._block(side, live, at_break, at_continue) for side in (then, otherwise)]
                    live = loaded(test).union(*sides)
                case ast.For() | ast.While():
                    live = self._loop(node, live)
                case ast.Break():
                    live = at_break
                case ast.Continue():
                    live = at_continue
                case ast.Return() | ast.Raise():
                    live = loaded(node)
                case ast.AugAssign(ast.Name(name)):
                    live = live | loaded(node) | {name}
                case _:
                    live = live.difference(rebound([node])) | loaded(node)
            live |= self._captured
        return live

    def _loop(self, node: ast.For | ast.While, after: NameSet) -> NameSet:
        own = rebound([node.target]) if isinstance(node, ast.For) else []
        head = self.joined.get(node, after) | after | loaded(getattr(node, "test", None))
        while not (inside := self._block(node.body, head, after, head).difference(own)) <= head:
            head |= inside
        self.joined[node] = head
        return head | loaded(getattr(node, "iter", None))


def _jumps(node: ast.If) -> bool:
    return leaves_early([node], ast.Break, ast.Continue)


def _moves(statement: ast.stmt) -> dict[str, str]:
    """What `a = b` or `a, b = b, a` gives each name."""
    match statement:
        case ast.Assign([ast.Name(name)], ast.Name(other)):
            return {name: other}
        case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)) if len(targets) == len(values):
            pairs = [(getattr(a, "id", ""), getattr(b, "id", "")) for a, b in zip(targets, values, strict=True)]
            return {name: other for name, other in pairs if name and other}
    return {}


def rotation(loop: ast.For | ast.While, live: NameSet, arrays: Collection[str]) -> tuple[list[str], int]:
    """The names that the loop only swaps, as in `old, new = new, old`, and after how many iterations they are back."""
    moves = [_moves(statement) for statement in loop.body]
    everywhere, moved = rebound([loop]), [name for move in moves for name in move]
    names = {name for name in moved if moved.count(name) == everywhere.count(name)}
    names -= live.difference(arrays)
    while strays := {name for move in moves for name in move.keys() & names if move[name] not in names}:
        names -= strays
    holds = {name: name for name in names}
    for period in range(1, MAX_PERIOD + 1):
        for move in moves:
            holds |= {name: holds[other] for name, other in move.items() if name in names}
        if all(holds[name] == name for name in names & live):
            return sorted(names), period
    return [], 1
