"""A nest of cells: the datapath of a function, placed on units.

Values. A nest is in single-assignment form. Each value has an `id`, unique in the phase, and is made on one unit.
Another unit gets it only through a `Send`, a routed net and an `Input`. There are no branches: both sides of a
condition are computed and a select picks one. Integers are exact and floats are fp32.

Faults. An operation that has no value (a zero divisor, an index outside the array, an integer that does not fit
`Compute.width`) gives a fault, which taints whatever reads it, but for the side that a select does not pick. A fault
stops the run, with its line, once it reaches a carry's `next`, an enabled store or loop, a check or an output.
A partial result may be too wide for a while: a later factor of 0 mends a product, and a sum that wraps is right
again once it has wrapped back.

Time. A stage has one clock. It advances by a loop's `ii` between two trips of that loop, by `Compute.ii` after a
run, and at no other point. A step happens at the clock plus its `time`, so trips overlap. What a step reads must have
arrived by its `time`:

- A compute unit holds cells of one straight run of steps, which pass through it together: `time - stage` is the same
  for all, and their inputs are due then. A later stage may read a cell's value; it leaves after the last stage.
  But a relay, which only copies its inputs, may hold copies of any loops, and each passes through it by itself.
- A load's value leaves `pmu.stages` cycles after its time, or the DRAM's read latency. A store can be seen one cycle
  after its time, or the DRAM's write latency.
- An access to a buffer of several units is on the last. Its operands' nets must reach them all by its time, and a
  load's value passes through the stages of each and the nets between them.
- A net takes its hops, and one more cycle for each earlier word that the port sends from the same loop body.
- Literals, arguments and indexes are on every unit from the start. Inputs queue until they are read.

Pairs. A vector holds twice as many 16-bit words as a compute unit has lanes. So a loop may have that many lanes, if
each compute unit with such values has a partner, which runs the same cells on the upper lanes, with the same ports. A
net from any other unit goes to both. Each vector output of a pair has a net from both, and a memory unit or a fold
takes them on two inputs. An operand has arrived when both halves have.

A loop's `ii` is at least the words on any port, the cycles of any bank and the interval of any function unit, over
one trip of it and of each loop inside it. `Compute.ii` is bound in the same way.

Windows. An output slides if it carries only loads of one time from an array that stays as it is, and each is the
next one's of the trip before. Its readers' queues still hold those, so a later trip of their loop reads and sends just
the last.
"""

from collections.abc import Iterator
from typing import Literal

from meshloom.errors import Span
from meshloom.ir.affine import Affine
from meshloom.ir.ops import Kind
from meshloom.ir.record import Node, Record

ACCUMULATING = frozenset({"add", "wadd", "mul", "wmul", "mac", "min", "max", "and", "or", "xor"}) | frozenset(
    {"fadd", "fmul", "fmac", "fmin", "fmax", "pymin", "pymax"}
)
"""What a stage may do to its own register every cycle."""


class Immediate(Node, frozen=True):
    value: int | float


class Argument(Node, frozen=True):
    """A scalar parameter, or an `Output` of an earlier phase. The host sets it with the configuration."""

    name: str
    kind: Kind


class Index(Node, frozen=True):
    """The variable of the enclosing `Count` whose number is `loop`. Every unit has a copy of the counter."""

    loop: int


class Local(Node, frozen=True):
    """A value made on the reader's own unit."""

    id: int


class Input(Node, frozen=True):
    """Word number `word` of whichever `Send` is routed to this input of the reader's unit."""

    network: str
    port: int
    word: int = 0


Operand = Immediate | Argument | Index | Local | Input


class Send(Record, frozen=True):
    """An output of `unit` carries each of `values` whenever it is made. A value with lanes needs the vector network."""

    unit: int
    network: str
    port: int
    values: tuple[int, ...]


Position = Affine[Operand]
"""An index or a bound, which counters and address stages work out exactly."""


class Cell(Node, frozen=True):
    """An operation of `ir.ops.OPS`, or "copy", on a compute unit. From `stage` on it takes a stage for each cycle of
    its latency. It has lanes inside a loop that has them, or where an operand does. "fmac" rounds its product."""

    id: int
    op: str
    args: tuple[Operand, ...]
    unit: int
    stage: int
    time: int
    span: Span


class Fold(Node, frozen=True):
    """Makes one value of `lanes`, by a tree of ceil(log2(lanes)) times the operation's stages.

    `op` associates and has one argument; or it is "pick", which gives `args[1]` on the first lane where `args[0]`
    is not 0.
    """

    id: int
    op: str
    args: tuple[Operand, ...]
    lanes: int
    unit: int
    stage: int
    time: int
    span: Span


class Require(Node, frozen=True):
    """Stops the run with `message` when `condition` is 0. It takes one stage of a compute unit."""

    condition: Operand
    message: str
    unit: int
    stage: int
    time: int
    span: Span


class View(Record, frozen=True):
    """Where cells find part of the source's `array`: in DRAM, or in `buffer`.

    Element `index` of the array is at `index - origin` of `slot`. A line buffer has several `slots`: the first axis
    runs on into the following ones. A word's bank is the sum of its last indexes, each times its `skew`, modulo the
    banks; with no skew, the last two count once each.
    """

    array: str
    buffer: str | None = None
    origin: tuple[Affine, ...] = ()
    slot: Affine = Affine()
    slots: int = 1
    skew: tuple[int, ...] = ()


class Read(Node, frozen=True):
    """A load from view number `view`, at the source's own index. `unit` holds the buffer, or is an address generator
    that does nothing else, and that moves a burst whenever the address leaves the one it last touched. With a
    `fill`, an index outside the array is no fault: the address stages give that number instead."""

    id: int
    view: int
    index: tuple[Position, ...]
    unit: int
    time: int
    span: Span
    fill: Immediate | None = None


class Write(Node, frozen=True):
    """A store, unless `guard` is 0. A source store is one `Write` for each view that must see it, in a row."""

    view: int
    index: tuple[Position, ...]
    value: Operand
    guard: Operand
    unit: int
    time: int
    span: Span


class Carry(Record, frozen=True):
    """A register of a compute unit: value `id` in a trip, and value `final` after the loop, one for each lane.

    It is `init` on the first trip and then what `next` was on the trip before. In a loop at the top of a `Compute`,
    it is set to `init` only on the first run, and later runs carry on. `id` can be read or sent at `time`. `init` is
    due by `time`; `next` must have left its unit and arrived a cycle before `time + ii`; `final` can be read or sent
    once both have come. But where it `accumulates`, `next` is a cell of `ACCUMULATING` on the same unit and the only
    reader of `id`, and `ii` need only be that cell's latency.

    The rest are hints. A carry's `role` is to be the source's `variable`; or a "partial" result of it, which starts
    from the identity of `next`'s operation; or the "stamp" of the last trip that assigned it.
    """

    id: int
    final: int
    kind: Kind
    init: Operand
    next: Operand
    unit: int
    time: int
    span: Span
    accumulates: bool = False
    variable: str = ""
    role: Literal["variable", "partial", "stamp"] = "variable"


class Share(Record, frozen=True):
    """Cuts a loop's iterations into chunks of `size`, numbered from 0. One run takes chunk number `chunk`, which
    depends on the stage's counters; and, with `every`, each that many chunks later too."""

    size: int
    chunk: Affine
    every: int = 0


class Sequencer(Record, frozen=True):
    """A compute unit that runs loops whose bounds come from data, as many as its inputs allow. The phase's scalar
    net number `net` takes its decisions to every other unit with a step, a carry or a sequencer in those loops."""

    unit: int
    net: int | None


class Count(Node, frozen=True):
    """Runs over range(start, stop, step), or not at all if `guard` is 0. A trip takes `lanes` iterations in a row.

    `loop` numbers the source's For and While statements from 0, in the order of the text. Nothing in the body is
    earlier than `time`. Bounds and guard are read on its `sequencer`, and must get from there to its followers by
    `time`. Inside a loop with lanes, a loop has no lanes of its own and the same bounds on every lane.
    """

    loop: int
    start: Position
    stop: Position
    step: int
    guard: Operand
    carries: tuple[Carry, ...]
    body: tuple["Step", ...]
    ii: int
    time: int
    span: Span
    lanes: int = 1
    share: Share | None = None
    sequencer: Sequencer | None = None


class Repeat(Node, frozen=True):
    """Runs a first trip unless `first` is 0, and another until `again`, a value of the body, is 0. Both are read on
    the sequencer, and must get to its followers by `time` and a cycle before `time + ii`."""

    loop: int
    first: Operand
    again: Operand
    carries: tuple[Carry, ...]
    body: tuple["Step", ...]
    ii: int
    time: int
    span: Span
    sequencer: Sequencer | None = None


Step = Cell | Fold | Require | Read | Write | Count | Repeat


class Output(Record, frozen=True):
    """A scalar that the host reads from `unit` after the last run: a returned variable, or a later `Argument`."""

    name: str
    kind: Kind
    value: Operand
    unit: int


class Compute(Node, frozen=True):
    """Runs `body` once. All has landed `latency` cycles after the clock's last step within the run.

    A stage has one `Compute`. An `Input` may come from another stage's, whose token this stage has waited for: it is
    then that stage's last value, there from the start. The design is valid only for the arguments in `fixed`, which
    its bounds and addresses have built in. `pairs` are compute units, each with its partner.
    """

    body: tuple[Step, ...]
    width: int
    ii: int
    latency: int
    sends: tuple[Send, ...] = ()
    views: tuple[View, ...] = ()
    outputs: tuple[Output, ...] = ()
    fixed: dict[str, int] = {}
    pairs: tuple[tuple[int, int], ...] = ()


class LoopFacts(Record, frozen=True):
    """What the mapper found for the source's loop number `loop`.

    With the sizing arguments it has `iterations`, in `trips` of its lanes, over the `entries` that have any; `counted`
    says how that is known. The three IIs are the bounds that set its `ii`, and `carried` names what keeps it in order.
    Where its lengths vary, `loads` has the work that equal groups of the instances get, over their fair share.
    """

    loop: int
    entries: int
    iterations: int
    trips: int
    counted: Literal["bounds", "run", "guess"]
    resource_ii: int
    recurrence_ii: int
    memory_ii: int
    carried: str = ""
    loads: tuple[float, ...] = ()


class LoopSchedule(Node, frozen=True):
    """The mapper's choices for one phase of a function. `serial` says why it has no more lanes or instances.

    Any design must read `must_read` elements of each array from memory and write `must_write`, and its loops
    `must_take` so many cycles.
    """

    par: int
    lanes: int
    tile: tuple[int, ...]
    loops: tuple[LoopFacts, ...]
    serial: str = ""
    must_read: dict[str, int] = {}
    must_write: dict[str, int] = {}
    must_take: int = 0


def walk(body: tuple[Step, ...]) -> Iterator[Step]:
    """Every step in the order of the text, a loop before its body."""
    for step in body:
        yield step
        if isinstance(step, Count | Repeat):
            yield from walk(step.body)


def loops_in(body: tuple[Step, ...]) -> list[Count | Repeat]:
    """At any depth, each before those inside it."""
    return [step for step in walk(body) if isinstance(step, Count | Repeat)]
