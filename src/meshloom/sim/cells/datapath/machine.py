"""Runs a stage's instructions once, a vector of lanes at a time, on the stage's clock."""

import numpy as np

from meshloom import native
from meshloom.sim.cells.datapath import tables as t
from meshloom.sim.cells.datapath.arithmetic import OUTSIDE_ARRAY, TOO_WIDE, CellOp, from_floats, integer, real
from meshloom.sim.cells.datapath.tables import Memory, Registers, Tables


@native.kernel
def run_datapath(tables: Tables, registers: Registers, memory: Memory) -> int:
    """0, or the fault that stopped the run."""
    code, state = tables.code, tables.state
    pc, fault = 0, 0
    state[t.ACTIVE] = 1
    while fault == 0:
        at = pc * t.INSTRUCTION
        op, lanes = code[at + t.OP], code[at + t.LANES] or state[t.ACTIVE]
        tables.executed[pc] += lanes
        pc += 1
        if op < t.COPY:
            _operate(tables, registers, at, lanes, pc * t.FAULTS)
        elif op <= t.REQUIRE:
            fault = _transfer(tables, registers, at, lanes, pc * t.FAULTS)
        elif op <= t.WRITE:
            fault = _access(tables, registers, memory, at, lanes, pc * t.FAULTS)
        elif op == t.STOP:
            return 0
        else:
            fault, following = _steer(tables, registers, at, pc)
            pc = pc if fault else following
    return _placed(fault, pc * t.FAULTS)


def _register(operand: int, lane: int) -> int:
    return (operand >> 1) + lane * (operand & 1)


def _placed(fault: int, here: int) -> int:
    return fault + here if 0 < fault < t.FAULTS else fault


def _operate(tables: Tables, registers: Registers, at: int, lanes: int, here: int) -> None:
    code, ints, reals, faults = tables.code, registers.ints, registers.reals, registers.faults
    op, result, limit = code[at + t.OP], code[at + t.RESULT] >> 1, tables.state[t.LIMIT]
    first, second, third = code[at + t.A], code[at + t.B], code[at + t.C]
    for lane in range(lanes):
        a, b, c, to = _register(first, lane), _register(second, lane), _register(third, lane), result + lane
        taint, fault = faults[a] or faults[b] or faults[c], 0
        if op == CellOp.SELECT:
            chosen = b if ints[a] else c
            ints[to], reals[to], taint = ints[chosen], 0 if faults[a] else reals[chosen], faults[a] or faults[chosen]
        elif op == CellOp.ITOF:
            reals[to] = ints[a]
        elif op >= CellOp.FADD:
            reals[to] = real(op, np.float64(reals[a]), np.float64(reals[b]), np.float64(reals[c]))
        elif op == CellOp.ADD or op == CellOp.SUB or op == CellOp.MAC:
            taint = _add(registers, op, a, b, c, to, limit)
        else:
            value, fault = (
                integer(op, ints[a], ints[b], ints[c]) if op < CellOp.FEQ else from_floats(op, reals[a], reals[b])
            )
            ints[to], reals[to] = value, 0
            fault = fault or (0 if -limit - 1 <= value <= limit else TOO_WIDE)
            if taint and op == CellOp.MUL and (_cancels(registers, a, b) or _cancels(registers, b, a)):
                taint = 0
        faults[to] = _placed(taint or fault, here)


def _add(registers: Registers, op: int, a: int, b: int, c: int, to: int, limit: int) -> int:
    """Adds as the chip does, wrapping, and gives the fault. An integer's entry in `reals` counts its wraps, so a
    lane's sum that wraps is too wide only until another's wrap the other way cancels it."""
    ints, reals, faults = registers.ints, registers.reals, registers.faults
    sign, other = -1 if op == CellOp.SUB else 1, c if op == CellOp.MAC else b
    first, wraps, lasting = ints[a], reals[a], 0 if reals[a] else faults[a]
    if op == CellOp.MAC:
        first, lasting = integer(CellOp.MUL, ints[a], ints[b], 0)
        wraps, lasting = 0, faults[a] or faults[b] or lasting or (0 if -limit - 1 <= first <= limit else TOO_WIDE)
    lasting = lasting or (0 if reals[other] else faults[other])
    value, wrapped = integer(CellOp.SUB if op == CellOp.SUB else CellOp.ADD, first, ints[other], 0)
    wraps += sign * reals[other]
    if wrapped:
        wraps += 1 if value < 0 else -1
    elif not -limit - 1 <= value <= limit:
        carried = 1 if value > 0 else -1
        value, wraps = value - carried * 2 * (limit + 1), wraps + carried
    passing = faults[a] or faults[other] or TOO_WIDE
    ints[to], reals[to] = value, 0 if lasting else wraps
    return int(lasting or (passing if wraps else 0))


def _cancels(registers: Registers, zero: int, other: int) -> bool:
    """Zero times an integer that was too wide is still zero, so one lane's product may outgrow the whole."""
    return bool(
        registers.ints[zero] == 0 and not registers.faults[zero] and registers.faults[other] % t.FAULTS == TOO_WIDE
    )


def _transfer(tables: Tables, registers: Registers, at: int, lanes: int, here: int) -> int:
    """Copies, picks and checks. A commit is a copy that lets no fault through, and a start one for the first run."""
    code, ints, reals, faults = tables.code, registers.ints, registers.reals, registers.faults
    op, result, first = code[at + t.OP], code[at + t.RESULT] >> 1, code[at + t.A]
    if op == t.START and tables.state[t.RUNS]:
        return 0
    for lane in range(lanes):
        source, to = _register(first, lane), result + lane
        if faults[source] and (op == t.COMMIT or op == t.REQUIRE):
            return int(faults[source])
        if op == t.REQUIRE:
            if ints[source] == 0:
                return t.REFUSED
            continue
        if op == t.PICK:
            if ints[source] == 0 and not faults[source] and lane < lanes - 1:
                continue
            source, to = source if faults[source] else _register(code[at + t.B], lane), result
        ints[to], reals[to], faults[to] = ints[source], reals[source], _placed(faults[source], here)
        if op == t.PICK:
            break
    return 0


def _linear(tables: Tables, registers: Registers, number: int, lane: int) -> tuple[int, int]:
    row, terms = number * t.LINEAR, tables.terms
    total, fault = tables.linears[row + t.CONST], 0
    for term in range(tables.linears[row + t.FIRST_TERM], tables.linears[row + t.END_TERM]):
        at = term * t.TERM
        source = _register(terms[at + t.OPERAND], lane)
        value = registers.ints[source]
        if registers.faults[source] or not -terms[at + t.LARGEST] <= value <= terms[at + t.LARGEST]:
            fault = registers.faults[source] or TOO_WIDE
        else:
            total += value * terms[at + t.COEFFICIENT]
    return total, fault


def _address(tables: Tables, registers: Registers, access: int, lane: int) -> tuple[int, int]:
    view = tables.accesses[access + t.VIEW] * t.MEMORY
    address, fault = tables.views[view + t.SLOT], 0
    for axis in range(tables.views[view + t.RANK]):
        at = (tables.views[view + t.FIRST_AXIS] + axis) * t.AXIS
        index, taint = _linear(tables, registers, tables.accesses[access + t.INDEX] + axis, lane)
        if taint or not 0 <= index < tables.axes[at + t.LENGTH]:
            return 0, taint or OUTSIDE_ARRAY
        index -= tables.axes[at + t.CORNER]
        fault = fault if 0 <= index < tables.axes[at + t.EXTENT] else t.OUTSIDE_BUFFER
        address += index * tables.axes[at + t.STRIDE]
    words = tables.views[view + t.WORDS]
    return address - words if address >= words else address, fault


def _load(memory: Memory, bits: int, at: int) -> int:
    if bits == 32:
        return int(memory.int32[at])
    if bits == 64:
        return int(memory.int64[at])
    return int(memory.int16[at] if bits == 16 else memory.int8[at])


def _store(memory: Memory, bits: int, at: int, value: int) -> None:
    if bits == 32:
        memory.int32[at] = value
    elif bits == 64:
        memory.int64[at] = value
    elif bits == 16:
        memory.int16[at] = value
    else:
        memory.int8[at] = value


def _access(tables: Tables, registers: Registers, memory: Memory, at: int, lanes: int, here: int) -> int:
    """A load before a store can be seen gets what was there before, and counts as a hazard. A load's
    operands are its fill, and whether it has one."""
    code, state, ints, reals, faults = tables.code, tables.state, registers.ints, registers.reals, registers.faults
    access, writes = code[at + t.ROW] * t.ACCESS, code[at + t.OP] == t.WRITE
    view, now = tables.accesses[access + t.VIEW] * t.MEMORY, state[t.CLOCK] + code[at + t.TIME]
    bits = tables.views[view + t.BITS]
    stamps = tables.views[view + t.STAMPS]
    burst_words = tables.views[view + t.BURST_WORDS]
    for lane in range(lanes):
        data = _register(code[at + t.A], lane) if writes else (code[at + t.RESULT] >> 1) + lane
        guard = _register(code[at + t.B], lane)
        if writes and ints[guard] == 0 and faults[guard] == 0:
            continue
        address, fault = _address(tables, registers, access, lane)
        if writes and (faults[guard] or faults[data] or fault):
            return int(faults[guard] or faults[data] or fault)
        if fault == OUTSIDE_ARRAY and ints[guard]:
            fill = code[at + t.A] >> 1
            ints[data], reals[data], faults[data] = ints[fill], reals[fill], faults[fill]
            continue
        if fault:
            faults[data] = _placed(fault, here)
            continue
        if burst_words and address // burst_words != tables.accesses[access + t.BURST]:
            tables.accesses[access + t.BURST] = address // burst_words
            tables.accesses[access + t.BURSTS] += 1
        word, stamp = tables.views[view + t.BASE] + address, stamps + address
        number, fraction = (_load(memory, bits, word), 0.0) if bits else (0, np.float64(memory.fp32[word]))
        if stamps >= 0 and now < registers.stamps[stamp]:
            number, fraction = registers.former_ints[stamp], registers.former_reals[stamp]
            state[t.HAZARDS] += 0 if writes else 1
        if not writes:
            ints[data], reals[data] = number, fraction
            faults[data] = 0 if -state[t.LIMIT] - 1 <= number <= state[t.LIMIT] else TOO_WIDE + here
            continue
        if stamps >= 0:
            registers.stamps[stamp] = now + tables.accesses[access + t.LATENCY]
            registers.former_ints[stamp], registers.former_reals[stamp] = number, fraction
        if bits == 0:
            memory.fp32[word] = reals[data]
        elif bits < 64 and not -(1 << bits - 1) <= ints[data] < 1 << bits - 1:
            state[t.DETAIL] = ints[data]
            return t.TOO_WIDE_TO_STORE
        else:
            _store(memory, bits, word, ints[data])
    return 0


def _enter(tables: Tables, registers: Registers, loop: int) -> int:
    """Reads a counter's bounds, and finds its first chunk."""
    loops, state = tables.loops, tables.state
    start, start_fault = _linear(tables, registers, loops[loop + t.BOUNDS], 0)
    stop, stop_fault = _linear(tables, registers, loops[loop + t.BOUNDS] + 1, 0)
    if start_fault or stop_fault:
        return start_fault or stop_fault
    if abs(float(start) - float(stop)) >= 2.0**63:
        return TOO_WIDE
    step, size = loops[loop + t.STEP], loops[loop + t.SIZE]
    count = max(0, -((start - stop) // step))
    last = start + (count - 1) * step
    if count and not (-state[t.LIMIT] - 1 <= min(start, last) and max(start, last) <= state[t.LIMIT]):
        return TOO_WIDE
    first = loops[loop + t.CHUNK] * size
    end = min(first + size, count) if size else count
    loops[loop + t.ORIGIN], loops[loop + t.COUNT], loops[loop + t.AT], loops[loop + t.END] = start, count, first, end
    state[t.STEPS_LEFT] -= count if loops[loop + t.EVERY] else max(0, end - first)
    return t.OUT_OF_STEPS if state[t.STEPS_LEFT] < 0 else 0


def _steer(tables: Tables, registers: Registers, at: int, pc: int) -> tuple[int, int]:
    """Enters a loop or ends a trip of it. Gives a fault or 0, and the next instruction."""
    code, loops, state = tables.code, tables.loops, tables.state
    op, loop, flag = code[at + t.OP], code[at + t.ROW] * t.LOOP, code[at + t.A] >> 1
    width = loops[loop + t.WIDTH]
    if op != t.NEXT and registers.faults[flag]:
        return registers.faults[flag], pc
    goes = op == t.NEXT or registers.ints[flag] != 0
    if op == t.ENTER and goes:
        fault = _enter(tables, registers, loop)
        if fault:
            return fault, pc
    elif op == t.NEXT:
        loops[loop + t.AT] += width
        if loops[loop + t.AT] >= loops[loop + t.END] and loops[loop + t.EVERY]:
            loops[loop + t.CHUNK] += loops[loop + t.EVERY]
            loops[loop + t.AT] = loops[loop + t.CHUNK] * loops[loop + t.SIZE]
            loops[loop + t.END] = min(loops[loop + t.AT] + loops[loop + t.SIZE], loops[loop + t.COUNT])
    elif goes:
        loops[loop + t.AT] = 0 if op == t.BEGIN else loops[loop + t.AT] + 1
        state[t.STEPS_LEFT] -= 1
        if loops[loop + t.AT] >= state[t.ITERATION_LIMIT] or state[t.STEPS_LEFT] < 0:
            return t.OUT_OF_STEPS if state[t.STEPS_LEFT] < 0 else t.NEVER_ENDS, pc
    if op == t.ENTER or op == t.NEXT:
        active = min(width, loops[loop + t.END] - loops[loop + t.AT]) if goes else 0
        for lane in range(active):
            index = loops[loop + t.ORIGIN] + (loops[loop + t.AT] + lane) * loops[loop + t.STEP]
            registers.ints[(code[at + t.RESULT] >> 1) + lane] = index
        goes = active > 0
        if width > 1:
            state[t.ACTIVE] = max(active, 1)
    if goes and (op == t.NEXT or op == t.AGAIN):
        state[t.CLOCK] += loops[loop + t.II]
        state[t.HAZARDS] += loops[loop + t.STALE]
    return 0, loops[loop + (t.BODY if goes else t.EXIT)]
