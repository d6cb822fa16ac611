"""What the interpreter can tell about a While loop from its text."""

from meshloom.frontend.logos import syntax as s


def stride(loop: s.While) -> int:
    """How far each turn moves a counter towards a bound that the loop leaves alone; 0 if that is unknown."""
    match loop.condition:
        case s.Operation("<" | "<=" | ">" | ">=" as test, (s.Name(name), bound)) if name not in s.names_in(bound):
            steps = [_step(statement, name) * (1 if "<" in test else -1) for statement in loop.body]
            others = tuple(statement for statement, step in zip(loop.body, steps, strict=True) if not step)
            return 0 if s.changed_names(others) & s.names_in(loop.condition) else sum(steps)
    return 0


def _step(statement: s.Stmt, name: str) -> int:
    match statement:
        case s.Set(s.Name(target), s.Operation("+" | "-" as op, (s.Name(source), s.Literal(int(step))))):
            return (step if op == "+" else -step) if target == source == name else 0
    return 0


def may_leave(body: s.Block) -> bool:
    return any(isinstance(node, s.Break | s.Return) for node in s.nodes(body))


def deciders(loop: s.While) -> set[str] | None:
    """The variables whose values decide whether the loop goes on. None if a call could, too."""
    if any(isinstance(node, s.Call) for node in s.nodes(loop)):
        return None
    influences = [(_affected(node), _read(node)) for node in s.nodes(loop.body) if isinstance(node, s.Stmt)]
    names = s.names_in(loop.condition) | {""}
    while not (more := {name for affected, read in influences if affected & names for name in read}) <= names:
        names |= more
    return names - {""}


def _affected(statement: s.Stmt) -> set[str]:
    """The variables that a statement may bind or change, and "" if it may leave the loop."""
    names = s.changed_names(statement)
    for node in s.nodes(statement):
        if isinstance(node, s.Let | s.Count | s.Each):
            names.add(node.name)
        elif isinstance(node, s.Break | s.Return | s.Assert):
            names.add("")
        elif isinstance(node, s.Pop):
            names |= {"", node.into or ""}
    return names


def _read(statement: s.Stmt) -> set[str]:
    """What a statement reads, not counting the blocks that it holds."""
    return s.names_in(tuple(part for part in statement if type(part) is not tuple))
