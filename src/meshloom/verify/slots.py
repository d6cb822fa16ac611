"""Which block of which channel each access to a buffer touches."""

from collections import defaultdict
from typing import NamedTuple

from meshloom.design.access import Access, Affine
from meshloom.design.design import Design, Phase
from meshloom.ir.record import by_identity
from meshloom.verify.findings import Refuted
from meshloom.verify.iteration_domain import Domain, Leaf, accesses, active, programs_of, span
from meshloom.verify.slot_ownership import block_number, ends


class Use(NamedTuple):
    """An access to a buffer. `blocks` is the number of the block that it touches, on each channel that orders it."""

    stage: int
    leaf: Leaf
    access: Access
    domain: Domain
    blocks: dict[int, Affine]


class Slots:
    """The moves' and products' `reads` and `writes` of each buffer that is not a tensor's home.

    Building it shows that each stays inside a slot that its stage holds on every channel that it is an end of.
    """

    def __init__(self, design: Design, phase: Phase) -> None:
        tensors = {tensor.name for tensor in design.tensors}
        self.phase = phase
        self.buffers = {buffer.name: buffer for buffer in phase.buffers if buffer.name not in tensors}
        self.programs = programs_of(phase)
        self.ends = [ends(program) for program in self.programs]
        self.reads: dict[str, list[Use]] = defaultdict(list)
        self.writes: dict[str, list[Use]] = defaultdict(list)
        self._uses: dict[tuple[int, int, int], Use] = {}
        self.channels: dict[str, list[int]] = defaultdict(list)
        for number, channel in enumerate(phase.channels):
            for name in channel.buffers:
                self.channels[name].append(number)
        for stage, program in enumerate(self.programs):
            for leaf in program:
                for access, writing in accesses(leaf.op):
                    if access.box.memory in self.buffers and (domain := active(leaf, access, writing)) is not None:
                        use = Use(stage, leaf, access, domain, self._blocks(stage, leaf, access, domain, writing))
                        (self.writes if writing else self.reads)[access.box.memory].append(use)
                        self._uses[stage, leaf.order, id(access)] = use

    def use(self, stage: int, leaf: Leaf, access: Access) -> Use:
        return self._uses[stage, leaf.order, id(access)]

    def _blocks(self, stage: int, leaf: Leaf, access: Access, domain: Domain, writing: bool) -> dict[int, Affine]:
        box = access.box
        buffer = self.buffers[box.memory]

        def fault(how: str) -> Refuted:
            verb = "writes" if writing else "reads"
            return Refuted(f"stage '{self.phase.stages[stage].name}' {verb} buffer '{buffer.name}' {how}")

        for origin, extent, size in zip(box.origin, box.extent, buffer.shape, strict=True):
            low, high = span(origin, domain)
            if low < 0 or high + extent > size:
                raise fault("outside its bounds")
        blocks = {}
        for number in self.channels[buffer.name]:
            channel = self.phase.channels[number]
            if stage == channel.writer if writing else stage in channel.readers:
                block = block_number(self.ends[stage][number, writing], leaf.order, domain, box.slot, buffer.depth)
                if block is None:
                    raise fault(f"in a slot for which it holds no {'credit' if writing else 'token'}")
                blocks[number] = block
                if access.gather:
                    further = access.gather.slots - 1
                    last = Affine(box.slot.const + further, box.slot.terms)
                    found = block_number(self.ends[stage][number, writing], leaf.order, domain, last, buffer.depth)
                    if found != Affine(block.const + further, block.terms):
                        raise fault("in more slots than it holds tokens for")
        return blocks


@by_identity(4)
def slots_of(design: Design, phase: Phase) -> Slots:
    """Liveness, and then the proof of the values, read the same."""
    return Slots(design, phase)
