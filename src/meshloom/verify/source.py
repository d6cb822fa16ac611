"""The function that a design was compiled from is one that the reference can run.

The other checkers see it only through the rewrites, and never see its `as_numpy` twin.
"""

from collections.abc import Iterator

from meshloom.design.design import Design
from meshloom.ir import walk
from meshloom.ir.function import Apply, Const, Expr, For, Function, Load, Store, Var
from meshloom.ir.ops import OPS
from meshloom.verify.findings import Findings, blaming, require
from meshloom.verify.wellformed import check_function


def check(design: Design, _: Findings) -> None:
    function = design.workload
    assert isinstance(function, Function)
    _runnable(function)
    if twin := function.as_numpy:
        with blaming("in 'as_numpy',"):
            _runnable(twin)
            require(_interface(twin) == _interface(function), "the parameters or results are not the function's")


def _runnable(function: Function) -> None:
    check_function(function)
    floats = {array.name for array in function.arrays if array.precision.is_float}
    for use, value in _integer_uses(function):
        require(not _is_float(value, floats), f"the function has a float for {use}")


def _integer_uses(function: Function) -> Iterator[tuple[str, Expr]]:
    """Each expression that must be an integer, and what it is used for."""
    for statement in walk.statements(function.body):
        for part in (statement, *walk.parts(*walk.operands(statement))):
            match part:
                case For():
                    yield from (("a loop's bound", bound) for bound in (part.start, part.stop))
                case Load() | Store():
                    yield from ((f"an index of '{part.array}'", index) for index in part.index)
                case Apply():
                    operands = zip(OPS[part.op].takes, part.args, strict=True)
                    yield from ((f"an operand of '{part.op}'", arg) for kind, arg in operands if kind == "i")


def _is_float(value: Expr, float_arrays: set[str]) -> bool:
    match value:
        case Const():
            return isinstance(value.value, float)
        case Var():
            return value.kind == "float"
        case Load():
            return value.array in float_arrays
    return OPS[value.op].gives == "float"


def _interface(function: Function) -> tuple[object, ...]:
    """What a caller sees. Two readings of one program may give its results different names."""
    arrays = {array.name for array in function.arrays}
    return (
        {scalar.name for scalar in function.scalars},
        {(array.name, array.shape, array.writes_through) for array in function.parameter_arrays},
        [result.name in arrays for result in function.results],
    )
