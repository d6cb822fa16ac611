"""The elements, stepping through one context's words."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from itertools import count
from operator import itemgetter
from typing import Any, NamedTuple

from meshloom.design import events
from meshloom.design.cgra import CgraCell, CgraOperand, Context, Fixed, Instruction, Place, Word
from meshloom.design.cgra_wiring import latency_of
from meshloom.errors import BadInput
from meshloom.ir.limits import MAX_OPEN_ITERATIONS, NOT_ENDED
from meshloom.sim.cgra.element import Meaning, as_fp32, packed_meaning, scalar_meaning, value_of
from meshloom.sim.cgra.heap import HeapMemory
from meshloom.sim.counters import EventCounters
from meshloom.target.cgra import Cgra

_INDEX, _CHAIN, _STOP = range(3)
_OperandFetch = Callable[[list[Any]], Any]


class _Action(NamedTuple):
    """One cell, or a capture or a stop: where its result goes, and how its operands are read."""

    stage: int
    meaning: Meaning
    result: int
    first: _OperandFetch
    later: _OperandFetch


class Elements:
    """Every link, register, unit and immediate is one entry of a list of words. `busy` and `stalled` count the
    cycles of all runs."""

    def __init__(self, context: Context, target: Cgra, heap: HeapMemory) -> None:
        self.busy = self.stalled = self.trips = 0
        self._rounds = [0] * context.ii
        self._context, self._target, self._heap = context, target, heap
        self._entries: dict[Hashable, int] = defaultdict(count(_STOP + 1).__next__)
        self._fixed: dict[int, Fixed] = {}
        self._actions: list[list[_Action]] = [[] for _ in range(context.ii)]
        self._moves: list[list[tuple[int, int]]] = [[] for _ in range(context.ii)]
        for word in sorted(context.words, key=_stores):
            self._decode(word)
        self._slots = [
            (actions, [to for to, _ in moves], _reader([source for _, source in moves]))
            for actions, moves in zip(self._actions, self._moves, strict=True)
        ]
        self._words: list[Any] = [0] * (len(self._entries) + _STOP + 1)
        self._captured: dict[int, Any] = {}
        self._stop = 0
        ports = {word.site for word in context.words if word.instruction and word.instruction.cells[0].array}
        self._stalls = target.access_cycles(8 * len(ports)) > 1

    def _place(self, site: int, place: Place, written: bool = False) -> int:
        if place.kind == "link":
            return self._entries[(site, place.number) if written else (place.number, site)]
        return self._entries[site, place, place.number if place.kind == "result" else 0]

    def _operand(self, site: int, operand: CgraOperand, first: bool) -> int:
        if operand.routed and not (first and operand.fixed):
            return self._place(site, operand.routed)
        assert operand.fixed
        if operand.fixed.kind in ("index", "chain"):
            return _INDEX if operand.fixed.kind == "index" else _CHAIN
        entry = self._entries[repr(operand.fixed)]
        self._fixed[entry] = operand.fixed
        return entry

    def _decode(self, word: Word) -> None:
        site, ii = word.site, self._context.ii
        self._moves[word.slot] += [
            (self._place(site, to, written=True), self._place(site, at)) for to, at in word.moves
        ]
        if not (instruction := word.instruction):
            return
        latency = latency_of(instruction, self._target)
        unit = [self._entries[site, Place("result", latency), age] for age in range(1, latency + 1)]
        for age in range(1, latency):
            self._moves[(word.slot + age - 1) % ii].append((unit[age], unit[age - 1]))
        actions = self._actions[word.slot]
        for place, cell in enumerate(instruction.cells, 1):
            first, later = (_reader([self._operand(site, each, f) for each in cell.operands]) for f in (True, False))
            result = unit[0] if place == len(instruction.cells) else _CHAIN
            actions.append(_Action(instruction.stage, self._meaning(cell, instruction), result, first, later))
        if instruction.capture is not None or instruction.stops:
            read = _reader(unit[:1])
            actions.append(_Action(instruction.stage, self._reporter(instruction), _STOP, read, read))

    def _meaning(self, cell: CgraCell, instruction: Instruction) -> Meaning:
        lanes, bits = self._target.lanes, self._target.word_bits

        def live() -> int:
            return min(self._context.lanes, self._stop - int(self._words[_INDEX]))

        if cell.op in ("load", "store"):
            return self._heap.packed_port(cell, lanes, live) if instruction.packed else self._heap.port(cell)
        return packed_meaning(cell, bits, lanes, live) if instruction.packed else scalar_meaning(cell, bits)

    def _reporter(self, instruction: Instruction) -> Meaning:
        """Captures a result, and says whether it stops the loop."""

        def report(word: Any) -> bool:
            if instruction.capture is not None:
                self._captured[instruction.capture] = word
            return instruction.stops and not value_of(word)

        return report

    def run(self, scalars: list[Any], indexes: range | None) -> int:
        """Runs the loop over `indexes`, or until it is stopped. Updates `scalars`, and gives the cycles taken."""
        context, words, heap, ii = self._context, self._words, self._heap, self._context.ii
        for entry, fixed in self._fixed.items():
            words[entry] = read_fixed(fixed, scalars)
        start, self._stop, step = (0, 0, 0) if indexes is None else (indexes.start, indexes.stop, indexes.step)
        trips = MAX_OPEN_ITERATIONS if indexes is None else -((start - self._stop) // step)
        self._captured = {}
        time, stalled, end = 0, 0, (trips - 1) * ii + context.length
        while time < end:
            period, slot = divmod(time, ii)
            actions, targets, sources = self._slots[slot]
            moved, last = heap.moved, None
            for stage, meaning, result, first, later in actions:
                trip = period - stage
                if 0 <= trip < trips:
                    words[_INDEX] = start + trip * step
                    words[result] = meaning(*(later if trip else first)(words))
                    if result == _STOP and words[_STOP]:
                        last = trip
            for to, word in zip(targets, sources(words), strict=True):
                words[to] = word
            if self._stalls:
                stalled += self._target.access_cycles(heap.moved - moved) - 1
            if last is not None:
                trips, end = last + 1, last * ii + context.length
            time += 1
        if indexes is None and trips == MAX_OPEN_ITERATIONS:
            spans = (word.instruction.cells[-1].span for word in context.words if word.instruction)
            raise BadInput(NOT_ENDED, next(spans, None))
        for scalar, word in self._captured.items():
            scalars[scalar] = word
        self.busy, self.stalled = self.busy + time, self.stalled + stalled
        self.trips += trips
        self._rounds = [rounds + (time - slot + ii - 1) // ii for slot, rounds in enumerate(self._rounds)]
        return time + stalled

    def count(self, counters: EventCounters) -> None:
        bits = self._target.word_bits
        for word in self._context.words:
            for to, source in word.moves:
                moved = bits // 8 * self._rounds[word.slot]
                counters.counts[events.HOPS if to.kind == "link" else events.SRAM_WRITE] += moved
                counters.touched(moved * (source.kind == "register"), writes=False)
            for cell in word.instruction.cells if word.instruction else ():
                lanes = self._context.lanes if word.instruction and word.instruction.packed else 1
                counters.worked(cell.op, lanes * self.trips, bits // lanes)
                for operand in cell.operands:
                    if operand.routed and operand.routed.kind == "register":
                        counters.touched(bits // 8 * self.trips, writes=False)


def read_fixed(fixed: Fixed, scalars: list[Any]) -> Any:
    if fixed.kind == "scalar":
        return scalars[int(fixed.value)]
    return as_fp32(fixed.value) if isinstance(fixed.value, float) else fixed.value


def _reader(entries: list[int]) -> _OperandFetch:
    if len(entries) > 1:
        return itemgetter(*entries)
    return itemgetter(slice(entries[0], entries[0] + 1) if entries else slice(0))


def _stores(word: Word) -> bool:
    return bool(word.instruction and word.instruction.cells[0].op == "store")
