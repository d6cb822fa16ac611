"""The meaning of a function: exact integers and double floats.

The function is printed as Python and run. That text holds only numbered names and numbers, never a user's words.
"""

import math
from collections.abc import Iterable, Mapping
from types import TracebackType
from typing import Any, NoReturn

import numpy as np

from meshloom.errors import BadInput, Span
from meshloom.interp import watchdog
from meshloom.interp.loop_probe import LoopProbe, work
from meshloom.interp.outcome import Observed, Outcome
from meshloom.ir import limits, walk
from meshloom.ir.arguments import bind
from meshloom.ir.formats import Array, carrier
from meshloom.ir.function import Apply, Assign, Check, Const, Expr, For, Function, If, Load, Stmt, Store, Var, While
from meshloom.ir.ops import OPS, signed_range

__all__ = ["Outcome", "evaluate"]

# Operations that Python spells the same way. A comparison gives a bool, which counts as 0 or 1.
_INLINE = {
    "add": "{} + {}",
    "sub": "{} - {}",
    "mul": "{} * {}",
    "mac": "{} * {} + {}",
    "and": "{} & {}",
    "or": "{} | {}",
    "xor": "{} ^ {}",
    "shr": "{} >> {}",
    "eq": "{} == {}",
    "ne": "{} != {}",
    "lt": "{} < {}",
    "le": "{} <= {}",
    "select": "{1} if {0} else {2}",
    "floordiv": "{} // {}",
    "mod": "{} % {}",
}
_INLINE |= {f"f{op}": _INLINE[op] for op in ("add", "sub", "mul", "mac", "eq", "ne", "lt", "le", "select")}
_FILE = "<function>"


def evaluate(
    function: Function,
    args: Mapping[str, Any],
    *,
    steps: int = limits.MAX_STEPS,
    observe: bool = False,
    spare: int = 0,
    patient: bool = False,
) -> Outcome:
    """Run `function`, leaving `args` untouched. A fault is a `BadInput` at its line; past `steps`, an `OutOfSteps`.

    `spare` of the arrays' elements are only room to grow into, and earn a loop no more time. A `patient` run
    gives up on a loop only when it is sure to.
    """
    bound = bind(function, args)
    memory = _memory(function, bound)
    run = _Evaluation(function, steps, observe, sum(array.size for array in memory.values()) - spare, patient)
    variables = run.execute({scalar.name: bound[scalar.name] for scalar in function.scalars}, memory)
    return Outcome.of(
        function, memory.__getitem__, variables.__getitem__, steps - run.left, run.observed() if observe else None
    )


def _memory(function: Function, bound: Mapping[str, Any]) -> dict[str, Array]:
    if sum(math.prod(array.shape) for array in function.arrays if array.role == "local") > limits.MAX_ELEMENTS:
        raise BadInput(f"'{function.name}' makes more than the limit of {limits.MAX_ELEMENTS:,} array elements")
    memory: dict[str, Array] = {}
    for array in function.arrays:
        dtype = np.dtype(np.float64) if array.precision.is_float else carrier(array.precision)
        given = array.role == "parameter"
        memory[array.name] = np.array(bound[array.name], dtype, order="C") if given else np.zeros(array.shape, dtype)
    return memory


class _Evaluation:
    """One run. Each operation starts a line of its own, after a comment with its site, so a traceback names it."""

    def __init__(self, function: Function, steps: int, observe: bool, elements: int, patient: bool) -> None:
        self.function = function
        self.elements, self.patient = elements, patient
        self.watches: dict[int, watchdog.Watchdog] = {}
        self.steps = self.left = steps
        self.observe = observe
        self.arrays = {array.name: array for array in function.arrays}
        self.names: dict[str, str] = {}
        self.sites: list[Apply | Load | Stmt] = []
        self.lines: list[str] = []
        self.trip_counts: list[list[int]] = []
        self.depth = 0  # of the loop being printed
        self.bits = 1
        self.widest = Span()
        self.scope: dict[str, Any] = {f"op_{name}": operation.meaning for name, operation in OPS.items()}
        huge = 2**limits.MAX_INTEGER_BITS
        self.scope |= {"run": self, "low": -1, "high": 0, "huge": huge, "minus_huge": -huge}

    def execute(self, scalars: Mapping[str, Any], memory: Mapping[str, Array]) -> dict[str, Any]:
        """The value of every variable at the end. One that is never assigned is 0."""
        given = {**scalars, **{name: array.reshape(-1).data for name, array in memory.items()}}
        returned = self.function.result_names
        try:
            self._block(self.function.body, "  ")
            self.lines.append(f"  return left, [{', '.join(map(self._name, returned))}]")
            header = f"def body(left, work, {', '.join(self.names.values())}):"
            text = "\n".join([header, *self.lines])
            exec(compile(text, _FILE, "exec"), self.scope)
        except (SyntaxError, RecursionError, MemoryError):
            raise BadInput(f"'{self.function.name}' is nested too deeply to run") from None
        try:
            self.left, values = self.scope["body"](self.steps, 0, *(given.get(name, 0) for name in self.names))
        except (ArithmeticError, ValueError) as error:
            raise self._fault(error, text.split("\n")) from None
        return {
            name: int(value) if isinstance(value, bool) else value for name, value in zip(returned, values, strict=True)
        }

    def observed(self) -> Observed:
        return Observed(self.bits, self.widest, tuple(self.trip_counts))

    def _fault(self, error: Exception, lines: list[str]) -> BadInput:
        frame: TracebackType | None = error.__traceback__
        while frame and frame.tb_frame.f_code.co_filename != _FILE:
            frame = frame.tb_next
        assert frame is not None
        site = self.sites[int(lines[frame.tb_lineno - 2].rpartition("#")[2])]
        if isinstance(site, Store):
            precision = self.arrays[site.array].precision
            return BadInput(f"the value stored does not fit '{site.array}', which holds {precision}", site.span)
        if isinstance(error, ZeroDivisionError):
            return BadInput("division by zero", site.span)
        reason = "the result is too large" if isinstance(error, OverflowError) else str(error)
        return BadInput(f"{site.op if isinstance(site, Apply) else 'this'} has no value: {reason}", site.span)

    # What the printed function calls.

    def outside(self, site: int, axis: int, index: int) -> NoReturn:
        access = self.sites[site]
        assert isinstance(access, Load | Store)
        shape = self.arrays[access.array].shape
        first = int(self.function.source is not None and self.function.source.language == "logos")
        where = f"axis {axis} of '{access.array}'" if len(shape) > 1 else f"'{access.array}'"
        what = f"index {index + first} is out of range" if 0 <= index < 2**64 else "an index is out of range"
        raise BadInput(f"{what}: {where} has {shape[axis]} elements", access.span)

    def stop(self, site: int) -> NoReturn:
        statement = self.sites[site]
        if isinstance(statement, Check):
            raise BadInput(statement.message, statement.span)
        if isinstance(statement, Assign):
            raise BadInput(limits.TOO_LARGE, statement.span)
        raise limits.out_of_steps(self.steps, statement.span)

    def widen(self, site: int, value: int) -> int:
        bits = (value if value >= 0 else ~value).bit_length() + 1
        if bits > self.bits:
            self.bits, self.widest = bits, self.sites[site].span
            self.scope["low"], self.scope["high"] = signed_range(bits)
        return value

    def foresee(self, site: int, probe: LoopProbe, variables: Mapping[str, Any]) -> None:
        span = self.sites[site].span
        if probe.is_endless:
            raise watchdog.stuck(span)
        if (sure := probe.sure_steps(lambda name: variables[self.names[name]])) > variables["left"]:
            raise limits.out_of_steps(self.steps, span, sure)

    def look(self, site: int, probe: LoopProbe, variables: Mapping[str, Any], iterations_left: float = math.inf) -> int:
        began = variables[f"began{site}"]
        if site not in self.watches or self.watches[site].began != began:
            self.watches[site] = watchdog.Watchdog(
                self.sites[site].span, self.steps, began, self.elements, self.patient
            )
        gaps, state = probe.seen(lambda name: variables[self.names[name]])
        return self.watches[site].look(
            variables["work"], variables["left"], [watchdog.gap(iterations_left, 0), *gaps], state
        )

    def count(self, loop: int, iterations: int) -> None:
        self.trip_counts[loop].append(iterations)

    # Printing.

    def _name(self, name: str) -> str:
        return self.names.setdefault(name, f"v{len(self.names)}")

    def _hold(self, value: object) -> str:
        name = f"held{len(self.scope)}"
        self.scope[name] = value
        return name

    def _site(self, node: Apply | Load | Stmt) -> int:
        self.sites.append(node)
        return len(self.sites) - 1

    def _watched(self, text: str, site: int) -> str:
        return f"(w if low <= (w := {text}) <= high else run.widen({site}, w))" if self.observe else text

    def _operand(self, node: Expr, site: int) -> str:
        """A parameter or a constant is observed where it is used."""
        text = self._expression(node)
        if isinstance(node, Const) and isinstance(node.value, int):
            self.widen(site, node.value)
        elif isinstance(node, Var) and node.kind == "int" and any(s.name == node.name for s in self.function.scalars):
            return self._watched(text, site)
        return text

    def _expression(self, node: Expr) -> str:
        if isinstance(node, Const):
            return f"({node.value!r})" if abs(node.value) < 2**64 else self._hold(node.value)
        if isinstance(node, Var):
            return self._name(node.name)
        site = self._site(node)
        if isinstance(node, Load):
            text, is_integer = self._element(node, site), not self.arrays[node.array].precision.is_float
        else:
            is_integer = OPS[node.op].gives == "int"
            args = [self._operand(arg, site) for arg in node.args]
            spelled = _INLINE[node.op].format(*args) if node.op in _INLINE else f"op_{node.op}({', '.join(args)})"
            text = f"(#{site}\n{spelled})"
        return self._watched(text, site) if is_integer else text

    def _element(self, access: Load | Store, site: int) -> str:
        shape = self.arrays[access.array].shape
        terms = []
        for axis, (index, size) in enumerate(zip(access.index, shape, strict=True)):
            checked = f"(t if 0 <= (t := {self._operand(index, site)}) < {size:d} else run.outside({site}, {axis}, t))"
            terms.append(checked if axis == len(shape) - 1 else f"{checked} * {math.prod(shape[axis + 1 :])}")
        return f"{self._name(access.array)}[{' + '.join(terms)}]"

    def _block(self, body: Iterable[Stmt], indent: str) -> None:
        self.lines.append(f"{indent}pass")
        for statement in body:
            self._statement(statement, indent)

    def _statement(self, node: Stmt, indent: str) -> None:
        site = self._site(node)
        write = self.lines.append
        match node:
            case Assign():
                name = self._name(node.target.name)
                write(f"{indent}{name} = {self._operand(node.value, site)}")
                if node.target.kind == "int" and isinstance(node.value, Apply):
                    write(f"{indent}if not minus_huge < {name} < huge: run.stop({site})")
            case Store():
                write(f"{indent}stored = {self._operand(node.value, site)} #{site}")
                write(f"{indent}{self._element(node, site)} = stored")
            case Check():
                write(f"{indent}if not {self._expression(node.condition)}: run.stop({site})")
            case If():
                write(f"{indent}if {self._expression(node.condition)}:")
                self._block(node.then, indent + " ")
                write(f"{indent}else:")
                self._block(node.otherwise, indent + " ")
            case For():
                self._counted(node, site, indent)
            case While():
                self._open(node, site, indent)

    def _counted(self, loop: For, site: int, indent: str) -> None:
        """All its iterations are charged on entry, so a loop that is too long is refused at once."""
        self.trip_counts.append([])
        start, stop = self._operand(loop.start, site), self._operand(loop.stop, site)
        step, counter = self._hold(loop.step), self._name(loop.var)
        lines = [
            f"start = {start}; stop{site} = {stop}; iterations = -((start - stop{site}) // {step})",
            f"if iterations > 0: left -= iterations; work += iterations * {work(loop)}",
            f"if left < 0: run.stop({site})",
            *([f"run.count({len(self.trip_counts) - 1}, max(iterations, 0))"] if self.observe else []),
            f"for {counter} in range(start, stop{site}, {step}):",
        ]
        if walk.loops(loop.body):
            before, inside = self._watching(loop, site, f", stop{site} - {counter}")
            lines = [*lines[:-1], *before, lines[-1], inside]
        self._loop(loop, lines, indent)

    def _open(self, loop: While, site: int, indent: str) -> None:
        number = len(self.trip_counts)
        self.trip_counts.append([])
        before, inside = self._watching(loop, site, "")
        lines = [
            f"iterations{number} = 0",
            *before,
            f"while {self._expression(loop.condition)}:",
            f" iterations{number} += 1; left -= 1; work += {work(loop)}",
            f" if left < 0: run.stop({site})",
            inside,
        ]
        self._loop(loop, lines, indent)
        if self.observe:
            self.lines.append(f"{indent}run.count({number}, iterations{number})")

    def _watching(self, loop: For | While, site: int, iterations_left: str) -> tuple[list[str], str]:
        """The lines before a loop and the line that starts its iteration."""
        probe = LoopProbe(loop, self.arrays.keys())
        seen = f"{site}, {self._hold(probe)}, locals()"
        before = [f"began{site} = work; look{site} = work + {watchdog.FIRST_LOOK}"]
        if probe.is_endless:
            return before, f" run.foresee({seen})"
        if isinstance(loop, For) and not self.depth:
            before.append(f"run.foresee({seen})")
        return before, f" if work > look{site}: look{site} = run.look({seen}{iterations_left})"

    def _loop(self, loop: For | While, header: list[str], indent: str) -> None:
        self.lines += [indent + line for line in header]
        self.depth += 1
        self._block(loop.body, indent + " ")
        self.depth -= 1
