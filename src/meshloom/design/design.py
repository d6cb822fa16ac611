"""The Design and its phases."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from math import prod

from msgspec.structs import replace

from meshloom.design.cgra import Modulo
from meshloom.design.netlist import Net, Unit
from meshloom.design.preload import Preload
from meshloom.design.program import Op, leaves
from meshloom.design.region import Region, Schedule
from meshloom.design.shared_phase import SharedPhase
from meshloom.design.transfer import LinkTransfer
from meshloom.ir.graph import Call, Graph
from meshloom.ir.layout import Layout
from meshloom.ir.precision import Precision
from meshloom.ir.record import Record
from meshloom.ir.rewrites import Rewrite
from meshloom.ir.tensor import Tensor
from meshloom.ir.workload import Options, Workload
from meshloom.target.families import AnyTarget
from meshloom.target.rdu import Rdu

FORMAT = 3


class Buffer(Record, frozen=True):
    """On-chip memory: `depth` slots of `shape`, in `units`. One named after a tensor is that tensor's home, and
    its units hold equal stretches of the tensor's addresses, in order.

    Several units form a chain: a write reaches all of them and each keeps its share; a read leaves from the last,
    and a vector net runs from each to the next. Words are skewed over the banks so that a run along either of the
    last two axes has no conflict, and nor has an aligned box of `banking` rows and columns.
    """

    name: str
    precision: Precision
    shape: tuple[int, ...]
    depth: int
    units: tuple[int, ...]
    banking: tuple[int, int] = (1, 1)

    @property
    def words(self) -> int:
        return prod(self.shape)

    @property
    def bytes(self) -> float:
        """Of all its slots."""
        return self.words * self.depth * self.precision.bytes


class Channel(Record, frozen=True):
    """Orders one stage's writes to `buffers` before other stages' reads.

    The writer starts with `credits`. A token goes to every reader, and a credit comes back once every reader has
    given it. `token` and `credit` are the phase's nets that carry them; None where both ends share a unit.
    """

    name: str
    writer: int
    readers: tuple[int, ...]
    buffers: tuple[str, ...]
    credits: int
    token: int | None = None
    credit: int | None = None


class Stage(Record, frozen=True):
    """One process, on `units` that run in lockstep. Stages of one `level` stand side by side in the metapipeline,
    and make one stage of the report. It belongs to the phase's region number `region`. A loader's first so many
    moves may be `preloaded`: earlier calls have done them, so they take no time."""

    name: str
    host: str
    level: int
    units: tuple[int, ...]
    program: tuple[Op, ...]
    region: int = 0
    preloaded: int = 0


class Phase(Record, frozen=True):
    """One configuration of the chip. `windows` are logical views of tensors, by name.

    Its `regions` run at the same time. `router` says what made the routes, and `narrowed` what stopped a wider
    design, if anything did.
    """

    name: str
    units: tuple[Unit, ...]
    nets: tuple[Net, ...]
    buffers: tuple[Buffer, ...]
    channels: tuple[Channel, ...]
    stages: tuple[Stage, ...]
    regions: tuple[Region, ...]
    windows: dict[str, Layout] = {}
    router: str = ""
    narrowed: str = ""

    @property
    def schedule(self) -> Schedule:
        """The first region's. Most phases have no other."""
        return self.regions[0].schedule

    @property
    def ops(self) -> Iterator[Op]:
        """Every operation in its stages' programs."""
        return (op for stage in self.stages for op in leaves(stage.program))

    @property
    def configuration(self) -> Modulo:
        """The one operation of a CGRA's phase."""
        op = self.stages[0].program[0]
        assert isinstance(op, Modulo)
        return op

    def rescheduled(self, schedule: Schedule) -> "Phase":
        return replace(self, regions=(replace(self.regions[0], schedule=schedule), *self.regions[1:]))


UNDESIGNED = (
    "this is the layer's plain product, which is all that release 0.1.0 designed; map its model again for its layouts"
    " and the work after it"
)


class Design(Record, frozen=True):
    """A program on a chip. It holds its source and its target, so it can be checked alone.

    `rewrites` lead from the `workload` to the `program`. Either `phases` run that, one after another, passing data
    through `tensors`; or it is a graph of calls, and call number i is the design `parts[order[i]]`, so that equal
    calls share one; or it is a collective, which `transfers` carry out. Each call has phases of its own, unless it is
    in one that is `shared`, and `preloads` add streams to those. The phases of a function may be shared too.

    `declined` says which transformations were not applied, and why. `seal` is the checksum of all the rest, as the
    mapper made it. `undesigned` keeps, as JSON, the layouts and steps that release 0.1.0 stored beside a Tensix product
    and gave no stages.
    """

    format: int
    workload: Workload
    target: AnyTarget
    options: Options
    tensors: tuple[Tensor, ...]
    phases: tuple[Phase, ...]
    rewrites: tuple[Rewrite, ...] = ()
    parts: tuple["Design", ...] = ()
    order: tuple[int, ...] = ()
    declined: tuple[str, ...] = ()
    transfers: tuple[LinkTransfer, ...] = ()
    seal: str = ""
    undesigned: str = ""
    shared: tuple[SharedPhase, ...] = ()
    preloads: tuple[Preload, ...] = ()

    @property
    def program(self) -> Workload:
        return last_program(self.workload, self.rewrites)

    @property
    def rewritten(self) -> "Design":
        """The same design with its program for its source, which is all that a family's model and checker see."""
        return replace(self, workload=self.program, rewrites=())

    @property
    def first_graph(self) -> Graph | None:
        """The source or the first program that is a graph: its operations before any are fused."""
        programs = (self.workload, *(step.result for step in self.rewrites))
        return next((program for program in programs if isinstance(program, Graph)), None)

    @property
    def shards(self) -> dict[str, tuple[int | str, ...]]:
        """For each tensor that is sharded over chips, the source's tensor and the length of each chip's runs in it."""
        return next((step.witness for step in self.rewrites if step.kind == "sharding"), {})

    @property
    def chips(self) -> int:
        """Those that it runs on. A part is one chip's, whatever its options say."""
        return self.options.chips if self.parts else 1

    def part_of(self, call: int) -> "Design":
        return self.parts[self.order[call]]

    @property
    def calls(self) -> list[tuple[Call, "Design"]]:
        """Each call with its part, in the order that they run."""
        calls = self.program.calls if isinstance(self.program, Graph) and self.parts else ()
        return [(call, self.parts[number]) for call, number in zip(calls, self.order, strict=True)]

    @property
    def preloads_by_courier(self) -> dict[int, list[Preload]]:
        """The preloads of each call that carries any. A new dictionary each time."""
        found: dict[int, list[Preload]] = {}
        for preload in self.preloads:
            found.setdefault(preload.courier, []).append(preload)
        return found

    @property
    def reconfigurations(self) -> list[int]:
        """The cycles before each call. A part of one phase that runs again at once keeps its configuration: a counter
        steps the addresses of its tensors. Preloads change it, and a collective has none. Within a shared phase, a call
        waits for its barrier."""
        phases = [len(part.running_phases) for part in self.parts]
        kept = (not phases[then] or (first == then and phases[then] == 1) for first, then in pairwise(self.order))
        cycles = [0, *(0 if each else self.target.reconfigure_cycles for each in kept)][: len(self.order)]
        for at in {each.courier + later for each in self.preloads for later in (0, 1)} - {0}:
            cycles[at] = self.target.reconfigure_cycles
        for shared in self.shared:
            assert isinstance(self.target, Rdu)
            cycles[shared.first] = self.target.reconfigure_cycles if shared.first else 0
            for at, barrier in shared.turns(self.order).items():
                cycles[at] = barrier.hops + self.target.timing.handover_cycles
        return cycles

    @property
    def by_phases(self) -> "Design":
        """A design with no parts, as if each phase were a call. That is what its `shared` phases count."""
        parts = tuple(replace(self, phases=(phase,), shared=()) for phase in self.phases)
        return replace(self, phases=(), parts=parts, order=tuple(range(len(parts))), preloads=())

    @property
    def tensors_by_name(self) -> dict[str, Tensor]:
        """A new dictionary each time."""
        return {tensor.name: tensor for tensor in self.tensors}

    @property
    def running_phases(self) -> list[Phase]:
        """Its own phases, or those of its parts as they run."""
        return [*self.phases, *(phase for _, part in self.calls for phase in part.running_phases)]


def last_program(source: Workload, rewrites: Sequence[Rewrite]) -> Workload:
    return rewrites[-1].result if rewrites else source


def composed(
    source: Workload, target: AnyTarget, options: Options, rewrites: Sequence[Rewrite], designs: Sequence[Design]
) -> Design:
    """The design that runs one of `designs` for each call of the rewritten source. A tensor is where they keep it."""
    graph = last_program(source, rewrites)
    assert isinstance(graph, Graph)
    parts, tiers = {id(design): design for design in designs}, dict[str, str]()
    for call, design in zip(graph.nodes, designs, strict=True):
        assert isinstance(call, Call)
        bound = call.bindings
        tiers |= {bound[tensor.name]: tensor.tier for tensor in design.tensors if tensor.name in bound}
    tensors = tuple(replace(tensor, tier=tiers.get(tensor.name, target.tiers[0])) for tensor in graph.tensors)
    numbers = {key: number for number, key in enumerate(parts)}
    order = tuple(numbers[id(design)] for design in designs)
    return Design(FORMAT, source, target, options, tensors, (), (*rewrites,), (*parts.values(),), order)
