"""A CGRA's configuration: the words of each element, and the sequencer's program over them.

A context is one modulo-scheduled loop. In cycle t every element obeys its word for slot t mod II, and an instruction
of stage s works on trip t // II - s, if there is one. Straight-line code is a loop of one trip.

A word of data is a value or a fault. An operation gives a fault if it has no value that fits, or if an operand that it
uses is one. The run stops when a fault is stored, checked, branched on or returned, so work may be speculated.
"""

from collections.abc import Iterator
from typing import Literal

from meshloom.errors import Span
from meshloom.ir.ops import OPS, Kind
from meshloom.ir.precision import Precision
from meshloom.ir.record import Node, Record
from meshloom.target.cgra import Cgra


class Place(Record, frozen=True, array_like=True):
    """A register; the link to or from the neighbour at site `number`; or the result, complete in this cycle, of the
    element's operation whose latency is `number`."""

    kind: Literal["register", "link", "result"]
    number: int


class Fixed(Record, frozen=True, array_like=True):
    """A value that needs no route: a constant, the sequencer's scalar number `value`, the loop counter, or the result
    of the cell before this one in a fused instruction."""

    kind: Literal["const", "scalar", "index", "chain"]
    value: int | float = 0


ZERO, ONE = Fixed("const", 0), Fixed("const", 1)


class CgraOperand(Record, frozen=True):
    """With both parts it is carried: `fixed` in the first trip, and `routed` after that. `variable` then hints
    at the source's name for it."""

    routed: Place | None = None
    fixed: Fixed | None = None
    variable: str = ""


class CgraCell(Record, frozen=True):
    """`message` is what a failed check says."""

    op: str
    operands: tuple[CgraOperand, ...]
    span: Span = Span()
    array: str = ""
    offset: int = 0
    message: str = ""


class Instruction(Record, frozen=True):
    """`cells` are fused into one cycle. A `packed` instruction works on lanes. `node` is its place in a dataflow graph.

    A result that takes one cycle may also go to the scalar `capture`, which shows it once the context has ended; and
    where the instruction `stops`, a result of 0 cancels all later trips from the next cycle on.
    """

    stage: int
    cells: tuple[CgraCell, ...]
    capture: int | None = None
    stops: bool = False
    packed: bool = False
    node: int | None = None

    @property
    def operands(self) -> list[CgraOperand]:
        """Of all its cells."""
        return [operand for cell in self.cells for operand in cell.operands]


class Word(Record, frozen=True):
    """What one element does in one slot. Each move is (to, from): a link or register that shows, from the next cycle
    on, what the other place has in this one. One that no move names keeps its value."""

    site: int
    slot: int
    instruction: Instruction | None = None
    moves: tuple[tuple[Place, Place], ...] = ()


class LoopRange(Record, frozen=True):
    """Runs over range(start, stop, step)."""

    start: Fixed
    stop: Fixed
    step: int


ONCE = LoopRange(ZERO, ONE, 1)


class Context(Record, frozen=True):
    """With no `counter` it runs until an instruction stops it. A trip takes `length` cycles, and covers `lanes`
    steps of the counter. The words lie at `base` in each element; unless `resident`, they are fetched for each run.

    `loop` numbers the source's loops from 0 in the order of the text, and is None for straight-line code.
    """

    name: str
    ii: int
    length: int
    counter: LoopRange | None
    words: tuple[Word, ...]
    loop: int | None = None
    lanes: int = 1
    base: int = 0
    resident: bool = True

    @property
    def start_cycles(self) -> int:
        """A cycle to start, after one for each word that must be fetched."""
        return 1 if self.resident else 1 + self.ii

    def cycles(self, trips: "LoopCounts") -> int:
        """Those of all its runs, with no stall."""
        return trips.reached * self.start_cycles + trips.entered * (self.length - self.ii) + trips.total * self.ii


class RunContext(Node, frozen=True):
    """Starts a context, which has no trip where `guard` is 0."""

    context: int
    guard: Fixed = ONE


class OuterLoop(Node, frozen=True):
    """A loop over other steps, skipped where `guard` is 0. It takes a cycle to enter, and one after each iteration.

    With a `counter` it counts in `scalar`; without one it runs until an iteration leaves `scalar` at 0. `carries` hints
    at the scalars that pass from one iteration to the next.
    """

    loop: int
    guard: Fixed
    counter: LoopRange | None
    scalar: int
    body: tuple["Control", ...]
    carries: tuple[int, ...] = ()


Control = RunContext | OuterLoop


class HeapArray(Record, frozen=True):
    """`size` elements from the byte address `base`."""

    precision: Precision
    base: int
    size: int

    @property
    def end(self) -> int:
        return self.base + self.size * self.precision.bits // 8


class ScalarWord(Record, frozen=True):
    """One of the sequencer's words. `variable` hints at the source's name for it."""

    kind: Kind
    variable: str = ""


class Modulo(Node, frozen=True):
    """Runs a whole configuration. The host puts `arguments` in their scalars, and reads `results` from theirs; any
    other scalar starts as 0."""

    contexts: tuple[Context, ...]
    program: tuple[Control, ...]
    scalars: tuple[ScalarWord, ...] = ()
    arguments: dict[str, int] = {}
    results: dict[str, int] = {}
    heap: dict[str, HeapArray] = {}


class Bounds(Record, frozen=True):
    """What holds a context's II up. No II below `least` can be mapped: by counting, and past the largest count by SAT.
    `in_flight` is the least that both the recurrences and the sequencer's stages allow. `scarce` is the unit behind
    `resource`, and `carried` names the longest recurrence. Where the context is the body of a loop that could not be
    pipelined, `serial` says why."""

    resource: int
    recurrence: int
    memory: int
    in_flight: int
    least: int
    method: Literal["annealing", "sat"]
    scarce: str = ""
    carried: str = ""
    serial: str = ""

    @property
    def counted(self) -> int:
        return max(self.resource, self.memory, self.in_flight)


class LoopCounts(Record, frozen=True):
    """A loop is `reached` so many times, has a trip on `entered` of them, and has `total` trips. These
    are `guessed` where neither its bounds nor a run gave them."""

    reached: int
    entered: int
    total: int
    guessed: bool = False


class CgraSchedule(Node, frozen=True):
    """`bounds` and `trips` have an item for each context, and `outer` for each outer loop. `assumed` is what the
    design and those counts take for granted. `loaded` and `stored` are the elements of each array that pass the ports;
    of an array that they leave out, every access is taken to."""

    bounds: tuple[Bounds, ...]
    trips: tuple[LoopCounts, ...]
    outer: tuple[LoopCounts, ...] = ()
    assumed: tuple[str, ...] = ()
    loaded: dict[str, int] = {}
    stored: dict[str, int] = {}


def timing_of(op: str, target: Cgra) -> tuple[int, int]:
    """Cycles until the result, and cycles for which the operation holds its element."""
    return (target.latency(op), target.interval(op)) if op in OPS else (1, 1)


def controls(program: tuple[Control, ...]) -> Iterator[Control]:
    """Every step in a program's text, a loop before its body."""
    for step in program:
        yield step
        if isinstance(step, OuterLoop):
            yield from controls(step.body)
