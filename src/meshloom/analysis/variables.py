"""Facts about the source's variables: which are assigned, which are live, and which size the design."""

from collections.abc import Iterable, Sequence

from meshloom.ir.function import ArrayVar, Assign, Expr, For, Function, If, Load, Stmt, Store, Var, While
from meshloom.ir.tensor import Tensor
from meshloom.ir.walk import Effect, accesses, expressions, feeding, loops, operands, parts, statements


def names(roots: Iterable[Expr]) -> set[str]:
    return {part.name for part in parts(*roots) if isinstance(part, Var)}


def assigned(body: Iterable[Stmt]) -> dict[str, Var]:
    return {each.target.name: each.target for each in statements(body) if isinstance(each, Assign)}


def stored(body: Iterable[Stmt]) -> set[str]:
    return {each.array for each in statements(body) if isinstance(each, Store)}


def loaded(body: Iterable[Stmt]) -> set[str]:
    return {part.array for part in parts(*expressions(body)) if isinstance(part, Load)}


def accessed(body: Sequence[Stmt]) -> set[str]:
    """The arrays that it loads or stores."""
    return loaded(body) | stored(body)


def returned(function: Function) -> list[str]:
    """The variables that the host reads at the end."""
    arrays = {array.name for array in function.arrays}
    return list(dict.fromkeys(name for name in function.result_names if name not in arrays))


def live_before(body: Iterable[Stmt], after: set[str]) -> set[str]:
    """The variables that may be read before they are assigned, from `body` on."""
    live = set(after)
    for statement in reversed(tuple(body)):
        if isinstance(statement, Assign):
            live.discard(statement.target.name)
        elif isinstance(statement, If):
            live = live_before(statement.then, live) | live_before(statement.otherwise, live)
        elif isinstance(statement, For):
            live |= live_before(statement.body, set()) - {statement.var}
        elif isinstance(statement, While):
            live |= live_before(statement.body, set())
        live |= names(operands(statement))
    return live


def steering(body: Iterable[Stmt]) -> set[str]:
    """The variables that can decide how many iterations a loop in `body` has."""
    everything = list(statements(body))
    steered = (each for each in everything if isinstance(each, For | While) or loops([each]))
    return _feeding(everything, names(operand for each in steered for operand in operands(each)))


def _feeding(everything: list[Stmt], found: set[str]) -> set[str]:
    """`found`, and the variables that are assigned to those."""
    assignments = (each for each in everything if isinstance(each, Assign))
    return feeding(found, [Effect({each.target.name}, names([each.value])) for each in assignments])


def sizing(function: Function) -> dict[str, int]:
    """The integer arguments that fix a shape, or in a function with arrays reach a bound or an index."""
    found = set(function.sizes)
    everything = list(statements(function.body)) if function.arrays else []
    for statement in everything:
        if isinstance(statement, For):
            found |= names(operands(statement))
    if function.arrays:
        found |= names(index for each in accesses(function.body) for index in each.index)
    found = _feeding(everything, found)
    return {each.name: int(each.value) for each in function.scalars if each.kind == "int" and each.name in found}


def is_seen(function: Function, array: ArrayVar) -> bool:
    """Whether the caller gets what the function leaves in an array."""
    return array.writes_through or any(result.name == array.name for result in function.results)


def as_tensor(function: Function, array: ArrayVar) -> Tensor:
    seen = is_seen(function, array)
    if array.role != "parameter":
        return Tensor(array.name, array.precision, array.shape, "output" if seen else "temporary")
    is_written = seen or array.name in stored(function.body)
    return Tensor(array.name, array.precision, array.shape, "inout" if is_written else "input")
