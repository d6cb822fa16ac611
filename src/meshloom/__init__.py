"""A compiler for spatial dataflow chips. docs/api.md describes these names, which are imported on first use."""

TYPE_CHECKING = False  # and no import, since Ctrl-C here would come before the command line can keep it quiet
if TYPE_CHECKING:
    from typing import Any

    from meshloom.design.design import Design as Design
    from meshloom.design.kernel import Kernel as Kernel
    from meshloom.design.kernel import KernelRole as KernelRole
    from meshloom.design.kernel import Launch as Launch
    from meshloom.errors import BadInput as BadInput
    from meshloom.errors import CheckFailed as CheckFailed
    from meshloom.errors import MeshloomError as MeshloomError
    from meshloom.errors import Refused as Refused
    from meshloom.hints import par as par
    from meshloom.hints import place as place
    from meshloom.ir.gemm import Gemm as Gemm
    from meshloom.ir.precision import AccPolicy as AccPolicy
    from meshloom.ir.precision import Precision as Precision
    from meshloom.ir.workload import Dataflow as Dataflow
    from meshloom.jobs import CountedLoop as CountedLoop
    from meshloom.jobs import WorkloadKind as WorkloadKind
    from meshloom.jobs import compile as compile
    from meshloom.jobs import kernel as kernel
    from meshloom.jobs import load as load
    from meshloom.language_models import llm as llm
    from meshloom.pipeline import Result as Result
    from meshloom.pipeline import Simulation as Simulation
    from meshloom.report.row import WorkloadRow as WorkloadRow
    from meshloom.sweeps import sweep as sweep
    from meshloom.target.base import Target as Target
    from meshloom.target.capability import Capability as Capability
    from meshloom.target.load import load_target as load_target
    from meshloom.verify import certify as certify

__version__ = "0.1.0"

_MODULES = {
    "design.design": "Design",
    "design.kernel": "Kernel KernelRole Launch",
    "errors": "BadInput CheckFailed MeshloomError Refused",
    "hints": "par place",
    "ir.gemm": "Gemm",
    "ir.precision": "AccPolicy Precision",
    "ir.workload": "Dataflow",
    "jobs": "CountedLoop WorkloadKind compile kernel load",
    "language_models": "llm",
    "pipeline": "Result Simulation",
    "report.row": "WorkloadRow",
    "sweeps": "sweep",
    "target.base": "Target",
    "target.capability": "Capability",
    "target.load": "load_target",
    "verify": "certify",
}
_MODULE_OF = {name: module for module, names in _MODULES.items() for name in names.split()}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> "Any":
    from importlib import import_module

    if name not in _MODULE_OF:
        raise AttributeError(f"module 'meshloom' has no attribute '{name}'")
    return getattr(import_module(f"meshloom.{_MODULE_OF[name]}"), name)


def __dir__() -> list[str]:
    return __all__
