"""The events of a CGRA's configuration. Its registers count as its SRAM."""

from collections import defaultdict

from meshloom.design import events
from meshloom.design.cgra import CgraSchedule, Context, LoopCounts
from meshloom.design.design import Design, Phase
from meshloom.target.cgra import Cgra


def phase_events(design: Design, phase: Phase) -> dict[str, float]:
    target, op, plan = design.target, phase.configuration, phase.schedule
    assert isinstance(target, Cgra) and isinstance(plan, CgraSchedule)
    counts = defaultdict[str, float](float)
    for context, trips in zip(op.contexts, plan.trips, strict=True):
        for event, count in context_events(context, trips, target).items():
            counts[event] += count
    return counts


def context_events(context: Context, trips: LoopCounts, target: Cgra) -> dict[str, float]:
    """An instruction runs once for each iteration. A move has no stage, so it runs whenever its slot comes round."""
    counts, size = defaultdict[str, float](float), target.word_bits // 8
    counts[events.CONFIGURED] += len(context.words) * (1 if context.resident else trips.reached)
    for word in context.words:
        rounds = trips.total + trips.entered * (len(range(word.slot, context.length, context.ii)) - 1)
        for to, source in word.moves:
            counts[events.HOPS if to.kind == "link" else events.SRAM_WRITE] += size * rounds
            counts[events.SRAM_READ] += size * rounds * (source.kind == "register")
        lanes = context.lanes if word.instruction and word.instruction.packed else 1
        for cell in word.instruction.cells if word.instruction else ():
            for name in events.operations(cell.op, "fp32", f"int{target.word_bits // lanes}"):
                counts[name] += lanes * trips.total
            registers = sum(each.routed.kind == "register" for each in cell.operands if each.routed)
            counts[events.SRAM_READ] += size * registers * trips.total
            counts[events.dram_bytes("sram")] += bool(cell.array) * trips.total
    return counts
