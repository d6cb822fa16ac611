"""How often each loop is expected to turn, for the model and for choosing which contexts stay resident."""

from collections.abc import Mapping
from contextlib import suppress

from meshloom import progress
from meshloom.design.cgra import Turns
from meshloom.interp.outcome import Trips
from meshloom.ir.arguments import Argument
from meshloom.ir.function import Function
from meshloom.ir.limits import OutOfSteps
from meshloom.mapping.lowering.linear import Forms
from meshloom.mapping.lowering.nest import Loop, Nest, Value, loops

MEASURED_STEPS = 2_000_000
TOP = Turns(1, 1, 1)


def count_turns(
    function: Function, nest: Nest, args: Mapping[str, Argument]
) -> tuple[dict[Loop | None, Turns], list[str]]:
    """The turns of each loop, and what they assume. They come from the bounds, or else from a run of the source."""
    forms = Forms({each.name: int(each.value) for each in function.scalars if each.kind == "int"})
    unknown = [loop for loop in loops(nest.body) if not loop.guard.constant or forms.values(loop) is None]
    measured = _measure(function, args) if unknown else None
    turns: dict[Loop | None, Turns] = {None: TOP}
    for loop in loops(nest.body):
        reached = turns[loop.scope].total
        if measured:
            entered, total = measured[loop.number].entries, measured[loop.number].total
        else:
            entered, total = reached, round(reached * _mean_trips(loop, forms))
        turns[loop] = Turns(reached, min(entered, total), total)
    lines = ", ".join(dict.fromkeys(str(loop.span.line) for loop in unknown))
    how = (
        "as often as with these arguments" if measured else "as their bounds suggest, or else once: no run counted them"
    )
    return turns, [f"the loops at line {lines} turn {how}"] if unknown else []


def _measure(function: Function, args: Mapping[str, Argument]) -> tuple[Trips, ...] | None:
    from meshloom.interp.evaluate import evaluate

    if all(array.name in args for array in function.arrays if array.role == "parameter"):
        with suppress(OutOfSteps), progress.step("counting the loops' turns"):
            observed = evaluate(function, args, steps=MEASURED_STEPS, observe=True).observed
            return observed.trips if observed else None
    return None


def _mean_trips(loop: Loop, forms: Forms) -> int | float:
    if (values := forms.values(loop)) is not None:
        return max(0, -((values.start - values.stop) // values.step))
    ends = [_mean(bound, forms) for bound in loop.bounds]
    if not ends or ends[0] is None or ends[1] is None:
        return 1
    return max(0.0, (ends[1] - ends[0]) / loop.step)


def _mean(value: Value, forms: Forms) -> float | None:
    """A bound with each outer index in the middle of its range; None if it depends on data."""
    form = forms.of(value)
    total = float(form.const)
    for term, coefficient in form.terms.items():
        start = _mean(term.detail.bounds[0], forms) if term.op == "index" else None
        if start is None:
            return None
        total += coefficient * (start + (_mean_trips(term.detail, forms) - 1) * term.detail.step / 2)
    return total
