"""The tables that the compiled loop runs from. Each is flat, with a fixed number of words to a row.

An operand is twice its first register, plus 1 if it has a register for each lane. A fault is one of
`arithmetic`'s, plus `FAULTS` times one more than the instruction that first met it.
"""

from typing import NamedTuple

from meshloom.ir.formats import Array

# Instructions: the operations of `arithmetic.CellOp`, and these.
COPY, START, COMMIT, PICK, REQUIRE, READ, WRITE, ENTER, NEXT, BEGIN, AGAIN, STOP = range(64, 76)
OP, LANES, RESULT, A, B, C, ROW, TIME = range(8)
"""An instruction. `LANES` 0 means those that are active. `ROW` is its loop, or its access."""
INSTRUCTION = 8

CONST, FIRST_TERM, END_TERM = range(3)
LINEAR = 3
OPERAND, COEFFICIENT, LARGEST = range(3)
TERM = 3

BOUNDS, STEP, WIDTH, II, STALE, BODY, EXIT, CHUNK, SIZE, EVERY, ORIGIN, COUNT, AT, END = range(14)
"""A loop. `BOUNDS` is its first linear form, and the words from `ORIGIN` on are its state."""
LOOP = 14

VIEW, INDEX, LATENCY, BURST, BURSTS = range(5)
"""An access. `INDEX` is its first linear form, `BURST` the last that it touched, and `BURSTS` how many it moved."""
ACCESS = 5

BITS, BASE, WORDS, SLOT, FIRST_AXIS, RANK, STAMPS, BURST_WORDS = range(8)
"""A view. `BITS` is 0 for floats, and `STAMPS` -1 unless cells both read and write it."""
MEMORY = 8
LENGTH, CORNER, EXTENT, STRIDE = range(4)
AXIS = 4

CLOCK, HAZARDS, RUNS, STEPS_LEFT, ITERATION_LIMIT, LIMIT, ACTIVE, DETAIL = range(8)
"""The machine's state. Integers lie from -`LIMIT` - 1 to `LIMIT`."""
STATE = 8

FAULTS = 16
REFUSED, OUTSIDE_BUFFER, NEVER_ENDS, OUT_OF_STEPS, TOO_WIDE_TO_STORE = range(5, 10)


class Tables(NamedTuple):
    code: Array
    linears: Array
    terms: Array
    loops: Array
    accesses: Array
    views: Array
    axes: Array
    state: Array
    executed: Array
    """The lanes that each instruction has run on."""


class Registers(NamedTuple):
    """`stamps` says when each word of a view can be seen to hold its last store, and `former` what it held before."""

    ints: Array
    reals: Array
    faults: Array
    stamps: Array
    former_ints: Array
    former_reals: Array


class Memory(NamedTuple):
    """One address, as each type. A view's `BASE` counts elements from there to its own array."""

    int8: Array
    int16: Array
    int32: Array
    int64: Array
    fp32: Array
