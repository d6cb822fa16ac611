"""What each family of chips adds to the flow. A family's module is imported late, so that one never loads another."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Any, ClassVar, Generic, TypeVar

from meshloom.cost.estimate import Estimate
from meshloom.design.design import Design
from meshloom.errors import BadInput
from meshloom.interp.arithmetic import Arithmetic
from meshloom.ir.collective import Collective
from meshloom.ir.gemm import Gemm
from meshloom.ir.graph import Graph
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.workload import Options, Workload
from meshloom.target.families import AnyTarget

if TYPE_CHECKING:
    from meshloom.pipeline.graphs.parts import MappedPart, PartMapper, PartRequest
    from meshloom.transform.lowering import CalleeForm

FamilyTarget = TypeVar("FamilyTarget", bound=AnyTarget)


@dataclass(frozen=True)
class Family(ABC, Generic[FamilyTarget]):
    """One chip's mapper, model and emitter."""

    target: FamilyTarget
    takes: ClassVar[tuple[type, ...]]
    """The workloads that `map` takes."""
    own_options: ClassVar[tuple[str, ...]] = ()
    """The options that mean nothing to another family."""
    claims: ClassVar[tuple[str, ...]] = ()
    """The keys of a row's `details` that pass on a promise of the schedule's."""

    @abstractmethod
    def map(self, workload: Workload, options: Options, args: Mapping[str, Any]) -> Design: ...

    @abstractmethod
    def estimate(self, design: Design) -> Estimate:
        """The model's cycles for a design with phases, whose workload is its program."""

    @abstractmethod
    def emit(self, design: Design, args: Mapping[str, Any]) -> dict[str, str]:
        """The chip's code: each file's text, by its path."""

    def unplaced_cycles(self, workload: Workload, options: Options) -> float | None:
        """The cycles of the best schedule before it is placed, where those are far quicker to find than a design."""
        return None

    def prepare(self, graph: Graph, options: Options) -> list[Rewrite]:
        """The transformations that a graph takes before it is fused."""
        return []

    def expansion(self, gemm: Gemm, options: Options) -> Rewrite | None:
        """A product as a graph, where that may map better than the product as it is."""
        return None

    def declines(self, group: Graph) -> str:
        """Why the chip cannot run these operations as one call, or nothing if it may."""
        return ""

    def joins(self, group: Graph) -> str:
        """Why the chip cannot stream between the fused groups that these operations are, or nothing if it may."""
        return f"{self.target.name} runs them one after the other"

    def always_joins(self, group: Graph) -> bool:
        """Whether fused groups that it `joins` gain so surely that the model need not compare."""
        return False

    def forms(self, group: Graph) -> "tuple[CalleeForm, ...]":
        """The forms in which `map` takes a fused group. The model chooses among them."""
        return ("matmul",)

    def place(self, graph: Graph, options: Options) -> Rewrite | None:
        """What the parts of a graph of fused groups must agree on before they are mapped."""
        return None

    def preloading(self, graph: Graph, requests: "list[PartRequest]", mapper: "PartMapper") -> "list[MappedPart]":
        """The parts of a model's calls, if they can themselves load weights for one another; or none."""
        return []

    def arithmetic(self, workload: Workload, options: Options) -> Arithmetic:
        """How the chip rounds in any right design for the workload."""
        return Arithmetic()

    def obligation(self, design: Design) -> str:
        """The equivalence of a loop's datapath and its source, as SMT-LIB."""
        raise BadInput("only a loop's datapath has an SMT-LIB obligation; a product is proved by coverage", field="smt")


def family(target: AnyTarget) -> Family[Any]:
    found: Family[Any] = import_module(f"{__name__}.{target.family}").FAMILY(target)
    return found


def estimate(design: Design) -> Estimate:
    if design.parts:
        from meshloom.cost.parts import in_sequence

        return in_sequence(design, [estimate(part) for part in design.parts])
    if isinstance(design.workload, Collective):
        from meshloom.cost import collectives

        return collectives.estimate(design)
    return family(design.target).estimate(design.rewritten)
