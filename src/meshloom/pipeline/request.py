"""What is settled before mapping: default formats, options that apply, and the capabilities that are needed."""

from collections.abc import Iterable

from msgspec.structs import replace

from meshloom.errors import BadInput, Refused, suggest
from meshloom.ir.dataflow_graph import DataflowGraph
from meshloom.ir.function import Function
from meshloom.ir.gemm import Gemm
from meshloom.ir.graph import Graph
from meshloom.ir.precision import Precision
from meshloom.ir.workload import Options, Workload
from meshloom.pipeline.families import family
from meshloom.target.capability import lacking
from meshloom.target.families import AnyTarget
from meshloom.target.load import load_target, preset_names

_FAMILY_OPTIONS = ("subblock", "fidelity", "acc")


def checked(workload: Workload, target: AnyTarget, options: Options) -> Workload:
    """The workload with its formats filled in, once it is known that the target can do it."""
    complete = with_formats(workload, target)
    _check_options(complete, options)
    if missing := _missing(complete, target, options):
        presets = [load_target(name) for name in preset_names()]
        able = [each.name for each in presets if not _missing(with_formats(workload, each), each, options)]
        others = f"Shipped targets that can: {', '.join(able)}" if able else "No shipped target has all of that"
        raise Refused(f"{target.name} cannot run {workload.name}: it lacks {', '.join(missing)}. {others}", missing)
    return complete


def with_formats(workload: Workload, target: AnyTarget) -> Workload:
    """A product's formats are the target's usual one unless they are given. So are a kernel's fp32 arrays, on a chip
    that runs only operations on whole arrays."""
    usual = target.usual_precision
    if isinstance(workload, Function) and Function not in family(target).takes and usual.is_float:
        arrays = (
            replace(a, precision=usual) if a.precision is Precision.Fp32 and not a.is_pinned else a
            for a in workload.arrays
        )
        return replace(workload, arrays=tuple(arrays))
    if not isinstance(workload, Gemm):
        return workload
    gemm = replace(workload, dtype=workload.dtype or usual)
    gemm = replace(gemm, dtype_b=gemm.precision("B"), out_dtype=gemm.precision("C"))
    if len({gemm.precision(name).is_float for name in "ABC"}) > 1:
        formats = ", ".join(f"{name} is {gemm.precision(name)}" for name in "ABC")
        raise BadInput(f"a product's formats must be all integers or all floats, but {formats}", field="dtype")
    return gemm


def _check_options(workload: Workload, options: Options) -> None:
    if options.tile is not None and len(options.tile) not in (1, 2):
        raise BadInput("a tile has one size or two", field="tile")
    operands: Iterable[str] = ()
    if isinstance(workload, Gemm | Function):
        operands = workload.storage if isinstance(workload, Gemm) else [array.name for array in workload.arrays]
    elif isinstance(workload, Graph):
        operands = [tensor.name for tensor in workload.tensors]
    for name in options.tier:
        if name not in operands:
            raise BadInput(
                f"--tier names '{name}', which is no operand of {workload.name}; {suggest(name, operands)}",
                field="tier",
            )


def _missing(workload: Workload, target: AnyTarget, options: Options) -> list[str]:
    chip = family(target)
    if isinstance(workload, chip.takes):
        missing = [str(capability) for capability in lacking(workload, options, target)]
    elif isinstance(workload, Graph) or (isinstance(workload, Function) and workload.arrays):
        missing = []  # each of its parts is checked as it is mapped
    else:
        return ["Workload(DataflowGraph)" if isinstance(workload, DataflowGraph) else "Workload(Loop)"]
    if isinstance(workload, Function) and workload.is_hinted and target.family != "rdu":
        if workload.hints:
            missing.append("Hint(par)")
        if any(each.place for each in workload.arrays):
            missing.append("Hint(place)")
    foreign = (name for name in _FAMILY_OPTIONS if getattr(options, name) and name not in chip.own_options)
    return missing + [f"Option(--{name})" for name in foreign]
