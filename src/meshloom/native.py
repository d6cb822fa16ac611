"""Hot loops as machine code that numba compiles once, and that later runs load without importing numba.

A kernel is a plain function that returns an int. Its arguments are ints, floats, contiguous arrays, and named tuples
of those. It sees an array as a bare pointer: one index, never negative, no `len`, no slices and no bounds check. It
may call `math` and plain functions, and may neither allocate nor raise. The cache is keyed by the source files of the
kernel's folder, so the functions, constants and tuples that it uses belong there.
"""

import ctypes
import hashlib
import inspect
import os
import struct
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache, wraps
from importlib.util import find_spec
from pathlib import Path
from typing import Any, ParamSpec

import numpy as np
from numpy.typing import NDArray

from meshloom import progress

Ints = NDArray[np.int32]
Floats = NDArray[np.float32]
Arguments = ParamSpec("Arguments")

_SYMBOL = "kernel"
_OPTIONS = {"error_model": "numpy", "_nrt": False}
_DIGEST_BYTES = 32
_loading = threading.Lock()


def kernel(function: Callable[Arguments, int]) -> Callable[Arguments, int]:
    """Run `function` as machine code. `__wrapped__` is the same function, interpreted, for debugging."""

    @wraps(function)
    def call(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> int:
        if keywords:
            raise TypeError("a kernel takes its arguments by position")
        words: list[bytes] = []
        layout = _pack(arguments, words)
        with _loading:
            entry, _ = _load(function, layout)
        return int(entry(b"".join(words)))

    return call


def _pack(value: Any, words: list[bytes]) -> Any:
    """Append `value` to `words`, eight bytes a field, and return its layout."""
    if isinstance(value, np.ndarray):
        if not value.flags.c_contiguous:
            raise TypeError("a kernel takes only contiguous arrays")
        words.append(struct.pack("Q", value.ctypes.data))
        return value.dtype
    if isinstance(value, tuple):
        return type(value), tuple([_pack(item, words) for item in value])
    code = "d" if isinstance(value, float) else "q"
    words.append(struct.pack(code, value))
    return code == "d"


@cache
def _load(function: Callable[..., int], layout: Any) -> tuple[Callable[[bytes], int], object]:
    """The entry point, and the engine that owns its memory."""
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    cpu = {"cpu": llvm.get_host_cpu_name(), "features": llvm.get_host_cpu_features().flatten()}
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(**cpu, opt=3, jit=True)
    path = _cache_path(function, repr((layout, machine.triple, cpu, llvm.llvm_version_info)))
    code = _read(path)
    if code is None:
        with progress.step(f"compiling the {function.__name__} kernel (first run only)", after_seconds=0):
            code = _compile(function, layout, machine)
        _write(path, code)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)(engine.get_function_address(_SYMBOL)), engine


def _cache_path(function: Callable[..., int], variant: str) -> Path:
    key = hashlib.sha256(variant.encode())
    specs = filter(None, map(find_spec, ("numba", "llvmlite")))
    versions = [Path(str(spec.origin)).with_name("_version.py") for spec in specs]
    for source in (*sorted(Path(inspect.getfile(function)).parent.glob("*.py")), Path(__file__), *versions):
        key.update(source.read_bytes())
    home = os.environ.get("XDG_CACHE_HOME", "")
    if not os.path.isabs(home):  # The working directory may be anyone's, and this code will run.
        home = os.path.expanduser("~/.cache")
    return Path(home, "meshloom", f"{function.__name__}-{key.hexdigest()[:32]}.bin")


def _read(path: Path) -> bytes | None:
    """The stored code, unless it is absent or damaged."""
    with suppress(OSError):
        stored = path.read_bytes()
        code = stored[_DIGEST_BYTES:]
        if stored[:_DIGEST_BYTES] == _digest(path, code):
            return code
    return None


def _write(path: Path, code: bytes) -> None:
    """A cache that cannot be written costs only time. The rename keeps concurrent first runs apart."""
    from tempfile import TemporaryDirectory

    with suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with TemporaryDirectory(dir=path.parent) as folder:
            draft = Path(folder, path.name)
            draft.write_bytes(_digest(path, code) + code)
            draft.replace(path)


def _digest(path: Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def _compile(function: Callable[..., int], layout: Any, machine: Any) -> bytes:
    """An object file that exports `_SYMBOL` and needs nothing of numba's runtime."""
    import llvmlite.binding as llvm
    import numba

    body = _jitted(function)
    signature = numba.int64(numba.types.CPointer(_numba_type(layout)))
    entry = numba.cfunc(signature, **_OPTIONS)(lambda words: body(*words[0]))

    module = llvm.parse_assembly(entry.inspect_llvm())
    module.get_function(entry.native_name).name = _SYMBOL
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != _SYMBOL:
            value.linkage = "internal"
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.slp_vectorization = True
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    if any(value.name.startswith(("numba_", "NRT_", "Py")) for value in module.functions):
        raise TypeError(f"the kernel {function.__name__} may raise or allocate")
    return bytes(machine.emit_object(module))


@cache
def _jitted(function: Any) -> Any:
    """A compiled twin of `function` that calls compiled twins, so that its module need not import numba."""
    import numba

    scope = dict(function.__globals__)
    scope |= {name: _jitted(scope[name]) for name in function.__code__.co_names if inspect.isfunction(scope.get(name))}
    twin = type(function)(function.__code__, scope)
    return numba.njit(twin, no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)


def _numba_type(layout: Any) -> Any:
    import numba

    if isinstance(layout, tuple):
        return numba.types.BaseTuple.from_types([_numba_type(field) for field in layout[1]], layout[0])
    if isinstance(layout, np.dtype):
        return numba.types.CPointer(numba.from_dtype(layout))
    return numba.float64 if layout else numba.int64
