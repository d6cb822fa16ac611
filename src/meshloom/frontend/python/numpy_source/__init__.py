"""NumPy's functions that are written in the kernel language itself, and inlined like a user's helpers.

The modules here are parsed, not imported. Each function stands for NumPy's of the same name; a prefix such as
`linalg_` stands for another module. Errors in one are reported at the user's call.
"""

import ast
import re
from functools import cache
from importlib.resources import files

from meshloom.errors import Span
from meshloom.frontend.python.modules import GlobalMeaning, Helper, Library

_PREFIXES = {
    "numpy.fft.": "fft_",
    "scipy.fft.": "fft_",
    "numpy.linalg.": "linalg_",
    "scipy.linalg.": "linalg_",
    "scipy.special.": "special_",
    "numpy.": "",
}
_PREFIXES |= {"math.": "_math_", "functools.": "_functools_", "": "_builtin_"}
_SYNONYMS = {
    "around": "round",
    "trapz": "trapezoid",
    "row_stack": "vstack",
    "fix": "trunc",
    "positive": "conj",
    "bitwise_not": "invert",
    "array_split": "_uneven_split",
}


@cache
def _definitions() -> dict[str, ast.FunctionDef]:
    texts = (
        (files(__name__) / f"{name}.py").read_text("utf-8")
        for name in ("arranging", "elementwise", "numerics", "solvers", "spectral")
    )
    return {node.name: node for text in texts for node in ast.parse(text).body if isinstance(node, ast.FunctionDef)}


def names() -> list[str]:
    return [
        "numpy." + re.sub("^(linalg|fft)_", r"\1.", name)
        for name in _definitions()
        if not name.startswith(("_", "special"))
    ]


def composite(name: str, call: Span) -> Helper | None:
    """The function with this full name, as called at a place."""
    prefix = next(prefix for prefix in _PREFIXES if name.startswith(prefix))
    own = _PREFIXES[prefix] + name.removeprefix(prefix)
    node = _definitions().get(_SYNONYMS.get(own, own))

    def outside(name: str, span: Span) -> GlobalMeaning:
        if name.startswith(("_", "linalg_")):
            return Helper(_definitions()[name], call.file, outside, call)
        return Library("numpy" if name == "np" else name)

    return Helper(node, call.file, outside, call) if node else None
