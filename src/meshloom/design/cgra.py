"""A CGRA's configuration: the words of each element, and the sequencer's program over them.

A context is one modulo-scheduled loop. In cycle t every element obeys its word for slot t mod II, and an instruction
of stage s works on iteration t // II - s, if there is one. Straight-line code is a loop of one iteration.

A word of data is a value or a fault. An operation gives a fault if it has no value that fits, or if an operand that it
uses is one. The run stops when a fault is stored, checked, branched on or returned, so work may be speculated.
"""

from collections.abc import Iterator
from typing import Literal

from meshloom.errors import Span
from meshloom.ir.ops import OPS
from meshloom.ir.precision import Precision
from meshloom.ir.record import Node, Record
from meshloom.target.cgra import MEMORY, Cgra

ARITY = {"copy": 1, "bound": 2, "check": 1, "stop": 1, "load": 2, "store": 4, "lanesum": 1}
"""The operations that an element has beside those of `ir.ops.OPS`:

- copy(a) is a; bound(a, n) is a if 0 <= a < n; lanesum(a) adds up the live lanes of a packed word.
- check(c) stops the run if c is 0; stop(c) ends the loop if c is 0, and cancels this iteration and the later ones.
- load(a, b) reads element a + b of the cell's array; store(a, b, value, guard) writes it unless the guard is 0.
"""

PACKED_OPS = ("add", "sub", "mul", "and", "or", "xor", "min", "max", "shr", "eq", "ne", "lt", "le", "select", "copy")
"""The operations that work lane by lane on a packed word."""


class Place(Record, frozen=True, array_like=True):
    """A register; the link to or from the neighbour at site `number`; or the result, complete in this cycle, of the
    element's operation whose latency is `number`."""

    kind: Literal["register", "link", "result"]
    number: int


class Fixed(Record, frozen=True, array_like=True):
    """A value that needs no route: a constant, the sequencer's scalar number `value`, the loop counter plus `value`,
    or the result of the cell before this one in a fused instruction."""

    kind: Literal["const", "scalar", "index", "chain"]
    value: int | float = 0


class Operand(Record, frozen=True):
    """With both parts it is carried: `fixed` in the first iteration, and `routed` after that."""

    routed: Place | None = None
    fixed: Fixed | None = None


class Cell(Record, frozen=True):
    op: str
    operands: tuple[Operand, ...]
    array: str = ""
    span: Span = Span()


class Instruction(Record, frozen=True):
    """`cells` are fused into one cycle. The result also goes to the scalar `capture`, which shows it once the context
    has ended. A `packed` instruction works on lanes, and `node` is its operation in a dataflow graph."""

    stage: int
    cells: tuple[Cell, ...]
    capture: int | None = None
    packed: bool = False
    node: int | None = None


class Word(Record, frozen=True):
    """What one element does in one slot. Each move is (to, from): a link or register that shows, from the next cycle
    on, what the other place has in this one. A register that no move names keeps its value."""

    site: int
    slot: int
    instruction: Instruction | None = None
    moves: tuple[tuple[Place, Place], ...] = ()


class Counter(Record, frozen=True):
    """Runs over range(start, stop, step)."""

    start: Fixed
    stop: Fixed
    step: int


class Context(Record, frozen=True):
    """With no `counter` it runs until an instruction stops it. An iteration takes `length` cycles, and covers `lanes`
    steps of the counter. The words lie at `base` in each element; unless `resident`, they are fetched for each run."""

    name: str
    ii: int
    length: int
    counter: Counter | None
    words: tuple[Word, ...]
    lanes: int = 1
    base: int = 0
    resident: bool = True

    @property
    def instructions(self) -> list[tuple[int, Word, Instruction]]:
        """Each instruction with its cycle in the first iteration, in order of time."""
        issued = [(each.stage * self.ii + word.slot, word, each) for word in self.words if (each := word.instruction)]
        return sorted(issued, key=lambda entry: (entry[0], entry[1].site))


class RunContext(Node, frozen=True):
    """Takes a cycle to start, after a cycle for each word that must be fetched."""

    context: int


class Count(Node, frozen=True):
    """An outer loop that counts in the scalar `index`: a cycle to enter, and a cycle after each turn."""

    index: int
    counter: Counter
    body: tuple["Control", ...]


class Repeat(Node, frozen=True):
    """Runs `test`, and leaves if the scalar `condition` is then 0; otherwise runs `body` and starts again. The branch
    and the jump back take a cycle each."""

    test: tuple["Control", ...]
    condition: int
    body: tuple["Control", ...]


class Branch(Node, frozen=True):
    """A cycle to test the scalar `condition`, and a cycle after `then` to jump over any `otherwise`."""

    condition: int
    then: tuple["Control", ...]
    otherwise: tuple["Control", ...]


Control = RunContext | Count | Repeat | Branch


class HeapArray(Record, frozen=True):
    """`size` elements from the byte address `base`."""

    precision: Precision
    base: int
    size: int

    @property
    def end(self) -> int:
        return self.base + self.size * self.precision.bits // 8


class Modulo(Node, frozen=True):
    """Runs a whole configuration. `scalars` names the variable in each of the sequencer's words: a parameter starts
    as its argument, and any other as 0."""

    contexts: tuple[Context, ...]
    program: tuple[Control, ...]
    scalars: tuple[str, ...] = ()
    heap: dict[str, HeapArray] = {}


class ContextBounds(Record, frozen=True):
    """What holds a context's II up. No II below `least` can be mapped: by counting, and past the largest of the three
    counts by SAT. `scarce` is the unit behind `resource`, and `carried` the place of the longest recurrence."""

    resource: int
    recurrence: int
    memory: int
    least: int
    method: Literal["annealing", "sat"]
    scarce: str = ""
    carried: str = ""


class CgraSchedule(Node, frozen=True):
    """`runs` and `iterations` say how often the model expects each context to start and to turn, and `control` counts
    the cycles of the outer loops and branches. `assumed` is what those counts take for granted."""

    bounds: tuple[ContextBounds, ...]
    runs: tuple[int, ...]
    iterations: tuple[int, ...]
    control: int = 0
    assumed: tuple[str, ...] = ()


CgraOp = Modulo


def unit_of(op: str) -> str | None:
    """What an element needs in order to run `op`; None where every element can."""
    if op in OPS:
        return OPS[op].alu or OPS[op].func
    return {"load": MEMORY, "store": MEMORY, "lanesum": "Add"}.get(op)


def timing_of(op: str, target: Cgra) -> tuple[int, int]:
    """Cycles until the result, and cycles for which the operation holds its element."""
    return (target.latency(op), target.interval(op)) if op in OPS else (1, 1)


def controls(program: tuple[Control, ...]) -> Iterator[Control]:
    """Every step in a program's text."""
    for step in program:
        yield step
        match step:
            case Count():
                yield from controls(step.body)
            case Repeat():
                yield from controls(step.test + step.body)
            case Branch():
                yield from controls(step.then + step.otherwise)
