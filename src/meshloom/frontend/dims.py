"""The user's values for a file's symbolic sizes."""

from collections.abc import Collection, Mapping

from meshloom.errors import BadInput, Span, suggest
from meshloom.ir.gemm import MAX_DIMENSION


def check_dims(dims: Mapping[str, int], symbols: Collection[str], span: Span) -> None:
    """Each of the file's `symbols` needs a size, and each size a symbol."""
    for name, size in dims.items():
        if name not in symbols:
            message = f"it has no symbolic size '{name}'; {suggest(name, symbols)}"
            raise BadInput(message, Span(span.file), field="dim")
        if isinstance(size, bool) or not isinstance(size, int) or not 1 <= size <= MAX_DIMENSION:
            raise BadInput(f"the size {name} must be from 1 to {MAX_DIMENSION:,}, not {size!r}", field="dim")
    if unbound := [name for name in symbols if name not in dims]:
        options = " ".join(f"--dim {name}=N" for name in unbound)
        raise BadInput(f"no value for the symbolic size {', '.join(unbound)}; give {options}", span, field="dim")
