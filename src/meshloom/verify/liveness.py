"""No deadlock, no overrun and no read before its write, for any family that uses waits and signals.

A writer holds block n only once every reader has given back block n - credits. With no more credits than slots, the
slot of block n is then free. A reader holds block n only once the writer has given it.
"""

from meshloom.design.blocks import Product
from meshloom.design.design import Channel, Design
from meshloom.verify import deadlock
from meshloom.verify.findings import Findings
from meshloom.verify.slot_ownership import gives_only_what_it_holds, total
from meshloom.verify.slots import Slots, slots_of


def check(design: Design, findings: Findings) -> None:
    for phase in design.phases:
        slots = slots_of(design, phase)
        for number, channel in enumerate(phase.channels):
            _balance(slots, number, channel, findings)
            if channel.buffers:
                _capacity(slots, number, channel, findings)
        _ordering(slots, findings)
        if findings.failed:
            return
        findings.steps += deadlock.check(phase, slots.programs)
    if any(phase.channels for phase in design.phases):
        findings.prove("liveness: no deadlock and no buffer overrun; every token is taken")


def _balance(slots: Slots, number: int, channel: Channel, findings: Findings) -> None:
    """A reader may end with the last blocks in hand, as a line buffer's does. More than that is a deadlock."""
    tokens = total(slots.ends[channel.writer][number, True].signals)
    for reader in channel.readers:
        taken, credits = map(total, slots.ends[reader][number, False])
        findings.check(
            taken == tokens and credits <= tokens,
            f"channel '{channel.name}' is given {tokens} tokens, but stage '{slots.phase.stages[reader].name}' "
            f"takes {taken} and gives {credits} credits",
        )


def _capacity(slots: Slots, number: int, channel: Channel, findings: Findings) -> None:
    """On a channel that starts with no credits, the readers go first: each credit offers a slot."""
    for name in channel.buffers:
        if buffer := slots.buffers.get(name):
            findings.check(
                channel.credits <= buffer.depth,
                f"overrun: channel '{channel.name}' has {channel.credits} credits for {buffer.depth} slots of '{name}'",
            )
    readers = channel.readers if channel.credits else ()
    for stage, writing in ((channel.writer, True), *((reader, False) for reader in readers)):
        findings.check(
            gives_only_what_it_holds(slots.ends[stage][number, writing]),
            f"stage '{slots.phase.stages[stage].name}' signals on channel '{channel.name}' before it has waited",
        )


def _ordering(slots: Slots, findings: Findings) -> None:
    """Each write to a buffer and each read of it are on a common channel, but for a product's own spilled sums."""
    for name in slots.buffers:
        reads, writes = slots.reads[name], slots.writes[name]
        uses = [*reads, *writes]
        if reads and all(use.leaf is reads[0].leaf for use in uses) and isinstance(reads[0].leaf.op, Product):
            continue
        stages = slots.phase.stages
        for use in uses:
            findings.check(
                use.blocks, f"no channel orders the use of buffer '{name}' by stage '{stages[use.stage].name}'"
            )
        for write in {use.stage: use for use in writes}.values():
            for read in {use.stage: use for use in reads}.values():
                findings.check(
                    write.blocks.keys() & read.blocks.keys(),
                    f"no channel orders the writes of stage '{stages[write.stage].name}' to buffer '{name}' "
                    f"before the reads of '{stages[read.stage].name}'",
                )
