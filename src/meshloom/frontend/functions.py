"""Reads a function of either language into the IR."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from meshloom.errors import BadInput, Span, suggest
from meshloom.ir.function import Function, Source

if TYPE_CHECKING:
    from meshloom.frontend.logos.syntax import Definition, Program
    from meshloom.frontend.python.modules import Helper

MAX_SOURCE_CHARACTERS = 2**18


def read_function(source: Source, fn: str | None, args: Mapping[str, Any]) -> Function:
    """The function `fn`, typed and sized by `args`. With no `fn`, the one that no other function calls."""
    check_size(source)
    if source.language == "python":
        from meshloom.frontend.python import lower

        return lower.lower(_python_kernel(fn, source), source, args)
    from meshloom.frontend.logos import lower as logos_lower
    from meshloom.frontend.logos.parser import parse

    program = parse(source)
    return logos_lower.lower(program, _logos_kernel(program, fn, source), source, args)


def read_callable(function: Callable[..., Any], args: Mapping[str, Any]) -> Function:
    """A live Python function, read from its source and never called."""
    from meshloom.frontend.python import live, lower

    helper = live.helper_for(function)
    return lower.lower(helper, live.source_of(helper), args)


def parameter_names(source: Source, fn: str | None) -> list[str]:
    """In order, so that arguments can be given by position."""
    check_size(source)
    if source.language == "python":
        from meshloom.frontend.python import lower

        return list(lower.parameters(_python_kernel(fn, source)))
    from meshloom.frontend.logos.parser import parse

    program = parse(source)
    return [parameter.name for parameter in _logos_kernel(program, fn, source).parameters]


def _python_kernel(fn: str | None, source: Source) -> "Helper":
    from meshloom.frontend.python.modules import File

    file = File(source)
    return file.kernel(chosen_function(fn, file.calls(fn), source))


def _logos_kernel(program: "Program", fn: str | None, source: Source) -> "Definition":
    """A file with no function stands for its Main."""
    named = program.kernel(fn or "Main") if fn or not program.functions else None
    return named or program.functions[chosen_function(fn, program.calls(), source)]


def check_size(source: Source) -> None:
    if len(source.text) > MAX_SOURCE_CHARACTERS:
        raise BadInput(f"the program is over the limit of {MAX_SOURCE_CHARACTERS:,} characters", Span(source.file))


def chosen_function(fn: str | None, calls: Mapping[str, set[str]], source: Source) -> str:
    """`fn`, or else the one function that no other calls. `calls` has the names that each function mentions."""
    span = Span(source.file)
    if not calls:
        example = "def f(x):" if source.language == "python" else "## To f (n: Int) -> Int:"
        raise BadInput(f"there is no function here; one starts like '{example}'", span, field="fn")
    if fn is not None:
        if fn not in calls:
            raise BadInput(f"there is no function '{fn}'; {suggest(fn, calls)}", span, field="fn")
        return fn
    called = {callee for caller, callees in calls.items() for callee in callees if callee != caller}
    roots = [name for name in calls if name not in called]
    if len(roots) != 1:
        raise BadInput(
            f"there are several functions; choose one with --fn: {', '.join(roots or calls)}", span, field="fn"
        )
    return roots[0]
