"""From what a user names, on the command line or in Python, to a workload and its compiled result."""

import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial, update_wrapper
from pathlib import Path
from tokenize import TokenError
from typing import TYPE_CHECKING, Any, NamedTuple, TypeGuard

import numpy as np
from msgspec import to_builtins
from msgspec.structs import replace

from meshloom.design.design import Design
from meshloom.errors import BadInput, Span, flag_of
from meshloom.ir.array_shapes import array_shape, is_shape, with_values
from meshloom.ir.dataflow_graph import DataflowGraph
from meshloom.ir.function import Function, Source
from meshloom.ir.gemm import Gemm
from meshloom.ir.network import Network
from meshloom.ir.precision import precision_named
from meshloom.ir.reading import convert, read_text, unreadable
from meshloom.ir.workload import Options
from meshloom.pipeline import Result, assess, compile_workload
from meshloom.target.base import Target
from meshloom.target.load import load_target

if TYPE_CHECKING:
    from onnx import ModelProto

    from meshloom.network import NetworkResult

DEFAULT_TARGET = "plasticine"
_LANGUAGES = {".lg": "logos", ".py": "python"}


class Job(NamedTuple):
    """A workload with its arguments, and for a network the formats to run it in. `sources` are the files that they
    were read from."""

    workload: Gemm | Function | DataflowGraph | Network | Design
    args: Mapping[str, Any] = {}
    formats: Mapping[str, Any] = {}
    sources: tuple[Path, ...] = ()


@dataclass(frozen=True)
class CountedLoop:
    """A function in LOGOS source text, with its arguments in order."""

    source: str
    fn_name: str | None = None
    params: Sequence[Any] = field(default_factory=tuple)

    def job(self) -> Job:
        from meshloom.frontend.functions import parameter_names, read_function

        source = Source("logos", "<source>", self.source)
        names = parameter_names(source, self.fn_name)
        if len(names) != len(self.params):
            raise BadInput(
                f"the function takes {len(names)} arguments ({', '.join(names)}), not {len(self.params)}",
                field="params",
            )
        args = dict(zip(names, self.params, strict=True))
        return Job(read_function(source, self.fn_name, args), args)


WorkloadKind = CountedLoop | Gemm
"""The workloads that are built by a constructor, for annotations and `isinstance`."""


class kernel:
    """Marks a Python function as a kernel. Calling it runs it as ever; `compile` maps it for the given arguments.
    There, a keyword that names one of its parameters is an argument, and any other is an option."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        update_wrapper(self, function)

    def __call__(self, *args: Any, **named: Any) -> Any:
        return self.function(*args, **named)

    def compile(self, *args: Any, target: str | Path | Target | None = None, **options: Any) -> Any:
        code = self.function.__code__
        if len(args) > code.co_argcount:
            raise BadInput(f"'{code.co_name}' takes {code.co_argcount} arguments, not {len(args)}")
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        named = {name: options.pop(name) for name in names[len(args) :] if name in options}
        return compile(
            self, target, args=dict(zip(names, args, strict=False)) | named | options.pop("args", {}), **options
        )


def read_source(path: str | Path) -> Source:
    path = Path(path)
    if path.suffix.lower() not in _LANGUAGES:
        raise BadInput("a program is a LOGOS (.lg) or a Python (.py) file", Span(str(path)))
    return Source(_LANGUAGES[path.suffix.lower()], str(path), read_text(path))  # type: ignore[arg-type]


def read_arguments(args: Mapping[str, Any] | None) -> dict[str, Any]:
    """An argument that is text or a path is a shape, such as float32[64,32], or names a .npy file."""

    def read(name: str, value: Any) -> Any:
        if is_shape(value):
            return array_shape(name, value)
        return _read_array(Path(value)) if isinstance(value, str | Path) else value

    return {name: read(name, value) for name, value in (args or {}).items()}


def _files(*given: Any) -> tuple[Path, ...]:
    return tuple(Path(each).absolute() for each in given if isinstance(each, str | Path) and os.path.isfile(each))


def _read_array(path: Path) -> Any:
    try:
        return np.asarray(np.lib.format.open_memmap(path, mode="r"))
    except OSError as error:
        raise unreadable(path, error) from None
    except (ValueError, SyntaxError, TokenError) as error:
        raise BadInput(f"not a .npy file of numbers: {error}", Span(str(path))) from None


def load(
    source: "str | Path | ModelProto",
    *,
    fn: str | None = None,
    args: Mapping[str, Any] | None = None,
    dims: Mapping[str, int] | None = None,
    skip: Iterable[str] = (),
    dtype: str | Mapping[str, str] | None = None,
    out_dtype: str | None = None,
    transpose: Iterable[str] = (),
    batch: int | None = None,
    bias: bool = False,
    relu: bool = False,
) -> Job:
    """Reads gemm:MxNxK, a program, a network, a dataflow graph or a saved design. No file is executed."""
    model, source = (source, "an ONNX model") if _is_onnx_model(source) else (None, str(source))
    path, sources, args = Path(source), _files(source, *(args or {}).values()), read_arguments(args)
    kind = ".onnx" if model is not None else "gemm" if str(source).lower().startswith("gemm:") else path.suffix.lower()
    formats = {} if kind in _LANGUAGES else _formats(dtype, out_dtype)
    for name in args.keys() - with_values(args).keys() if kind in ("gemm", ".onnx", ".csv", ".tsv") else ():
        raise BadInput(f"{source} has its own shapes; leave '{name}' out, and it is seeded", field=name)
    given: dict[str, object] = {"fn": fn, "dim": dims, "skip": skip, "dtype": dtype, "out_dtype": out_dtype}
    given |= {"transpose": transpose, "batch": batch is not None, "bias": bias, "relu": relu}

    def takes(*names: str) -> None:
        for name in given:
            if given[name] and name not in names:
                raise BadInput(f"{flag_of(name)} does not apply to {source}", field=name)

    job = partial(Job, args=args, sources=sources)
    if kind == "gemm":
        takes("dtype", "out_dtype", "transpose", "batch", "bias", "relu")
        gemm = _gemm(str(source), [*transpose])
        return job(replace(gemm, batch=1 if batch is None else batch, bias=bias, relu=relu, **formats))
    if kind in _LANGUAGES:
        from meshloom.frontend.functions import read_function
        from meshloom.frontend.kernel_formats import with_dtypes

        takes("fn", "dtype", "out_dtype")
        return job(with_dtypes(read_function(read_source(path), fn, args), dtype, out_dtype))
    if kind == ".onnx":
        from meshloom.frontend.onnx import read_onnx

        takes("dim", "skip", "dtype", "out_dtype")
        return job(read_onnx(model or path, dims, (skip,) if isinstance(skip, str) else tuple(skip)), formats=formats)
    if kind in (".csv", ".tsv"):
        from meshloom.frontend.layers import read_layers

        takes("dim", "dtype", "out_dtype")
        return job(read_layers(path, dims), formats=formats)
    if kind == ".dot":
        from meshloom.frontend.dot import read_dot

        takes()
        return job(read_dot(path))
    if kind == ".json":
        from meshloom.design.storage import read_design

        takes()
        return job(read_design(path))
    if kind == ".toml":
        raise BadInput("a suite lists several workloads, and only one can be used here", Span(str(path)))
    raise BadInput(
        f"'{source}' is no workload: give gemm:MxNxK, or a .lg, .py, .onnx, .csv, .dot, .toml or .json file",
        field="workload",
    )


LOADING = tuple(inspect.signature(load).parameters)[1:]
"""The keywords that say what the workload is. Those of `Options` say how to map it."""


def _gemm(text: str, transpose: list[str]) -> Gemm:
    sizes = re.fullmatch(
        r"gemm:(-?\d{1,18})x(-?\d{1,18})x(-?\d{1,18})", text.lower().replace("\N{MULTIPLICATION SIGN}", "x")
    )
    if not sizes:
        raise BadInput(f"'{text}' is not of the form gemm:MxNxK, such as gemm:640x640x640", field="workload")
    transposed = {name.upper() for name in transpose}
    if transposed - {"A", "B"}:
        raise BadInput(f"--transpose takes A or B, not {', '.join(transpose)}", field="transpose")
    m, n, k = map(int, sizes.groups())
    return Gemm(m, n, k, transpose_a="A" in transposed, transpose_b="B" in transposed)


def _formats(dtype: str | Mapping[str, str] | None, out_dtype: str | None) -> dict[str, Any]:
    each = {"A": dtype} if isinstance(dtype, str) else {name.upper(): value for name, value in (dtype or {}).items()}
    if each.keys() - {"A", "B"}:
        raise BadInput(f"--dtype names the operands A and B, not {', '.join(each)}", field="dtype")
    named = {"dtype": each.get("A"), "dtype_b": each.get("B"), "out_dtype": out_dtype}
    return {name: precision_named(value, name.removesuffix("_b")) for name, value in named.items() if value is not None}


def make_options(given: Mapping[str, Any]) -> Options:
    """Options from keywords, where None means that the compiler chooses and one number is a square tile."""
    plain = to_builtins(
        dict(given), enc_hook=lambda value: np.asarray(value).tolist() if hasattr(value, "dtype") else repr(value)
    )
    plain = {name: [value] if name == "tile" and isinstance(value, int) else value for name, value in plain.items()}
    return convert({name: value for name, value in plain.items() if value is not None}, Options)


def compile(
    workload: Any,
    target: str | Path | Target | None = None,
    *,
    set: Mapping[str, Any] | None = None,
    args: Mapping[str, Any] | None = None,
    what_if: bool = False,
    **options: Any,
) -> "Result | NetworkResult":
    """Maps, places, routes, proves and models a workload.

    `workload` is a Gemm, a CountedLoop, a kernel, an onnx.ModelProto, what `load` gives, or what it takes. `set`
    changes the target's fields, and `options` are those of the command line: tile, tile_k, par, lanes, dataflow, tier
    and so on, and for a workload given by name those of `load`. `what_if` maps it again with each of the chip's
    resources doubled.
    """
    loading = {name: options.pop(name) for name in LOADING if name in options}
    job = job_of(workload, args, **loading)
    if isinstance(gemm := job.workload, Gemm):
        options |= {name: getattr(gemm, name) for name in ("tile", "par") if options.get(name) is None}
        job = job._replace(workload=replace(gemm, tile=None, par=None))
    chosen = make_options(options)
    result = _compile(job, target, set, chosen)
    if what_if:
        from meshloom.what_if import with_what_if

        chip = result.design.target if isinstance(result, Result) else result.target

        def again(change: Mapping[str, Any]) -> "Result | NetworkResult":
            if isinstance(saved := job.workload, Design):
                return compile_workload(saved.workload, load_target(chip, change), saved.options, job.args)
            return _compile(job, chip, change, chosen)

        result = with_what_if(result, chip, again)
    return result.made_from(job.sources)


def _compile(
    job: Job, target: str | Path | Target | None, changes: Mapping[str, Any] | None, chosen: Options
) -> "Result | NetworkResult":
    if isinstance(job.workload, Design):
        if target or changes or chosen != Options():
            raise BadInput("a saved design has its target and its schedule; compile its source to change them")
        return assess(job.workload, job.args)
    chip = load_target(DEFAULT_TARGET if target is None else target, changes)
    if isinstance(job.workload, Network):
        from meshloom.network import compile_network

        return compile_network(job.workload, chip, chosen, job.args, **job.formats)
    return compile_workload(job.workload, chip, chosen, job.args)


def _is_onnx_model(workload: object) -> "TypeGuard[ModelProto]":
    """Whoever holds one has imported onnx, and nobody else should wait for that."""
    return "onnx" in sys.modules and isinstance(workload, sys.modules["onnx"].ModelProto)


def job_of(workload: Any, args: Mapping[str, Any] | None = None, **loading: Any) -> Job:
    """Anything that `compile` takes, read. `loading` are further keywords of `load`."""
    if isinstance(workload, str | Path) or _is_onnx_model(workload):
        return load(workload, args=args, **loading)
    formats = [loading.pop(name, None) for name in ("dtype", "out_dtype")] if isinstance(workload, kernel) else []
    for name in loading:
        raise BadInput(f"{name} applies to a workload given by name, such as 'gemm:64x64x64'", field=name)
    sources, args = _files(*(args or {}).values()), read_arguments(args)
    if isinstance(workload, kernel):
        from meshloom.frontend.functions import read_callable
        from meshloom.frontend.kernel_formats import with_dtypes

        return Job(with_dtypes(read_callable(workload.function, args), *formats), args, sources=sources)
    if isinstance(workload, CountedLoop):
        workload = workload.job()
    job = workload if isinstance(workload, Job) else Job(workload)
    if not isinstance(job.workload, Gemm | Function | DataflowGraph | Network | Design):
        raise BadInput(
            f"cannot compile a {type(workload).__name__}; a function needs @meshloom.kernel", field="workload"
        )
    return job._replace(args={**job.args, **args}, sources=job.sources + sources)
