"""Runs LOGOS from outside: arguments go in by their declared types, and results come out as an `Outcome`."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from meshloom.errors import BadInput, Span
from meshloom.frontend.logos import syntax as s
from meshloom.frontend.logos.interpreter import Interpreter
from meshloom.frontend.logos.parser import parse
from meshloom.frontend.logos.runtime import converted
from meshloom.frontend.logos.stack import deep_stack
from meshloom.frontend.logos.values import Seq, UnplacedError, WrappingWord, sequence, shown
from meshloom.interp.outcome import Outcome
from meshloom.ir.arguments import ArgumentValue, argument, as_float, bind, check_names, missing
from meshloom.ir.formats import Array, carrier
from meshloom.ir.function import ArrayVar, Function, Source
from meshloom.ir.limits import MAX_STEPS


class DoesNotFit(BadInput):
    """A sequence ends up as something that its array cannot hold."""


def typed_arguments(function: s.Definition, args: Mapping[str, Any]) -> dict[str, ArgumentValue]:
    check_names(function.name, args, [parameter.name for parameter in function.parameters])
    for parameter in function.parameters:
        if parameter.name not in args:
            raise missing(function.name, parameter.name)
    return {p.name: _typed(p, argument(p.name, args[p.name])) for p in function.parameters}


def _typed(parameter: s.Parameter, value: ArgumentValue) -> ArgumentValue:
    name, element, rank = parameter.name, parameter.type.element, parameter.type.rank
    wanted = "Seq of " * rank + {"float": "Real"}.get(element, element.title())
    unfit = BadInput(f"argument '{name}' must be of the type {wanted}", field=name)
    if isinstance(value, np.ndarray) and not value.size and value.ndim < rank:
        value = value.reshape((0,) * rank)
    if np.ndim(value) != rank or element == "text":
        raise unfit
    if not isinstance(value, np.ndarray):
        if element == "float":
            return as_float(name, value)
        if isinstance(value, float) or (element == "bool" and value not in (0, 1)):
            raise unfit
        return bool(value) if element == "bool" else int(value)
    if element == "float":
        return value if value.dtype.kind == "f" else value.astype(np.float64)
    if value.size and (value.dtype.kind == "f" or (element == "bool" and not np.isin(value, (0, 1)).all())):
        raise unfit
    return value.astype(bool) if element == "bool" else value if value.dtype.kind in "iu" else value.astype(np.int64)


def _value(given: ArgumentValue, element: str) -> Any:
    if not isinstance(given, np.ndarray):
        return converted(given, element)
    if given.ndim > 1:
        return sequence((_value(row, element) for row in given), given.ndim)
    return Seq(converted(item, element) for item in given.tolist()) if "word" in element else Seq(given.tolist())


@contextmanager
def _running(span: Span) -> Iterator[None]:
    try:
        with deep_stack():
            yield
    except UnplacedError as fault:
        raise BadInput(str(fault), span) from None
    except (RecursionError, MemoryError):
        raise BadInput("the program runs out of memory", span) from None


def _call(run: Interpreter, function: s.Definition, args: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """What the function returns, and its mutable sequences afterwards."""
    typed = typed_arguments(function, args)
    result, frame = run.invoke(
        function, [_value(typed[p.name], p.type.element) for p in function.parameters], function.span
    )
    return result, {p.name: frame[at] for at, p in enumerate(function.parameters) if p.mutable and p.type.rank}


def reads_command_line(program: s.Program) -> bool:
    everything = (program.main, *program.functions.values())
    return any(isinstance(node, s.Call) and node.name == "args" for node in s.nodes(everything))


def run_main(
    program: s.Program, file: str, args: Mapping[str, Any], show: Callable[[str], None], patient: bool
) -> None:
    """`args()` gives the file's name, and then the values of `args` in order."""
    run = Interpreter(program, show, MAX_STEPS, patient)
    with _running(Span(file)):
        run.command_line = [file, *(shown(_value(argument(name, value), "")) for name, value in args.items())]
        run.run_main(program.main or ())


def run_named(
    program: s.Program, function: s.Definition, args: Mapping[str, Any], show: Callable[[str], None], patient: bool
) -> None:
    """A function that returns nothing shows its mutable sequences."""
    with _running(function.span):
        result, changed = _call(Interpreter(program, show, MAX_STEPS, patient), function, args)
        if result is not None:
            show(shown(result))
        else:
            for name, value in changed.items():
                show(f"{name} = {shown(value)}")


def outcome(function: Function, source: Source, args: Mapping[str, Any], steps: int) -> Outcome:
    """Runs the source of `function`, and names what comes out as `function` does."""
    program = parse(source)
    if not (definition := program.kernel(function.name)):
        raise BadInput(f"the design's source has no function '{function.name}'", Span(source.file))
    run = Interpreter(program, lambda _: None, steps)
    with _running(definition.span):
        result, changed = _call(run, definition, bind(function, args))
    declared = {array.name: array for array in function.arrays}
    values = {name: value for name, value in changed.items() if declared[name].writes_through}
    for returned in function.results:
        if result is None:
            raise BadInput(f"'{function.name}' ends without returning a value", definition.span)
        values[returned.name] = result
    scalars = {name: _plain(value) for name, value in values.items() if name not in declared}
    arrays = {
        name: _array(value, declared[name], definition.span) for name, value in values.items() if name in declared
    }
    return Outcome(scalars, arrays, steps - run.left)


def _plain(value: Any) -> Any:
    if type(value) is Seq:
        return (
            [_plain(item) for item in value] if value.rank > 1 or (value and type(value[0]) is WrappingWord) else value
        )
    return value.value if type(value) is WrappingWord else int(value) if type(value) is bool else value


def _array(value: Seq, declared: ArrayVar, span: Span) -> Array:
    dtype = np.float64 if declared.precision.is_float else carrier(declared.precision)
    try:
        return np.array(_plain(value), dtype).reshape(len(value), *declared.shape[1:])
    except OverflowError:
        raise DoesNotFit(f"a value in '{declared.name}' does not fit {declared.precision}", span) from None
    except ValueError:
        raise DoesNotFit(f"the rows of '{declared.name}' must all have one length", span) from None
