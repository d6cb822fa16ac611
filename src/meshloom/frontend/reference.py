"""The reference that a design's answers are compared with."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from meshloom import progress
from meshloom.errors import BadInput, Span
from meshloom.frontend.functions import check_size, chosen_function, read_function
from meshloom.interp.evaluate import evaluate
from meshloom.interp.function_reference import numpy_outcome
from meshloom.interp.outcome import Outcome
from meshloom.ir.array_shapes import seeded
from meshloom.ir.complex_parts import joined
from meshloom.ir.function import Function, Source
from meshloom.ir.limits import MAX_STEPS, digits


def run_function(function: Function, args: Mapping[str, Any], *, steps: int = MAX_STEPS) -> Outcome:
    """LOGOS runs on its interpreter, from the source text, and Python on the IR. Past `steps` it is `OutOfSteps`."""
    with progress.step(f"running {function.name} for the reference"):
        if function.source is None or function.source.language == "python":
            return numpy_outcome(function, args, steps)
        from meshloom.frontend.logos.entry import DoesNotFit, outcome

        try:
            return outcome(function, function.source, args, steps)
        except DoesNotFit:
            evaluate(function, args, steps=steps)  # it stops at the line that stores the value
            raise


def run_source(
    source: Source, fn: str | None, args: Mapping[str, Any], show: Callable[[str], None], patient: bool = False
) -> None:
    """Runs Main, or a function, and gives `show` each line that it prints and then what it returns."""
    check_size(source)
    args = seeded(args, 0)
    with progress.step(f"running {source.file}"):
        if source.language == "python":
            _run_python(read_function(source, fn, args), args, show, patient)
            return
        from meshloom.frontend.logos import entry
        from meshloom.frontend.logos.parser import parse

        program = parse(source)
        wants_main = fn is None or (fn == "Main" and fn not in program.functions)
        if program.main is not None and wants_main and (not args or entry.reads_command_line(program)):
            entry.run_main(program, source.file, args, show, patient)
        elif args and program.main is not None and not program.functions:
            raise BadInput("Main takes no --arg unless it calls args()", Span(source.file), field=next(iter(args)))
        else:
            entry.run_named(
                program, program.functions[chosen_function(fn, program.calls(), source)], args, show, patient
            )


def _run_python(function: Function, args: Mapping[str, Any], show: Callable[[str], None], patient: bool) -> None:
    """A function that returns nothing shows the arrays that it wrote."""
    function = function.as_numpy or function
    outcome = evaluate(function, args, patient=patient)
    texts = [_printed(value) for value in outcome.returned_whole(function)]
    if texts:
        show(texts[0] if len(texts) == 1 else f"({', '.join(texts)})")
    else:
        for name, array in joined(outcome.arrays).items():
            show(f"{name} = {_printed(array)}")


def _printed(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return str(value.tolist())
    return digits(value) if type(value) is int else str(value)
