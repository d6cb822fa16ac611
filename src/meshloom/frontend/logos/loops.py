"""What the interpreter can tell about a While loop from its text."""

from meshloom.frontend.logos import syntax as s


def is_counted(loop: s.While) -> bool:
    """Whether each turn steps a counter towards a bound that the loop leaves alone, so that it must end."""
    test = loop.condition
    if (
        not isinstance(test, s.Operation)
        or test.op not in ("<", "<=", ">", ">=")
        or not isinstance(test.args[0], s.Name)
    ):
        return False
    name, towards = test.args[0].name, "+" if "<" in test.op else "-"
    others = tuple(statement for statement in loop.body if not _steps(statement, name, towards))
    return len(others) < len(loop.body) and not s.changed_names(others) & s.names_in(test)


def _steps(statement: s.Stmt, name: str, op: str) -> bool:
    match statement:
        case s.Set(s.Name(target), s.Operation(used, (s.Name(source), s.Literal(int(step))))):
            return target == source == name and used == op and step > 0
    return False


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
