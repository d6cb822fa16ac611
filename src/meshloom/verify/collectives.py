"""A collective's transfers use only links that exist, and leave each chip with every contribution exactly once."""

from collections import Counter

from meshloom.design.design import Design
from meshloom.ir.collective import Collective
from meshloom.ir.ops import OPS
from meshloom.target.system import MAX_CHIPS
from meshloom.verify.findings import Findings, Refuted, require


def check(design: Design, findings: Findings) -> None:
    """`held` has, for a chip and a block, the chips whose values are combined in it."""
    collective, links = design.workload, design.target.interconnect
    if not isinstance(collective, Collective) or not links or design.phases:
        raise Refuted("only a collective has transfers, and only on chips that have links")
    kind, count = collective.kind, collective.chips
    require(0 < count <= MAX_CHIPS, "a collective has an impossible number of chips")
    _check_tensors(design, collective)
    chips, whole = range(count), {each.whole for each in design.transfers}
    require(True not in whole or (kind == "all-reduce" and len(whole) == 1), "its transfers are of different blocks")
    sums = kind == "all-reduce" and True not in whole
    held = {(chip, block): Counter([chip]) for chip in chips for block in (chips if sums else [chip])}
    for each in design.transfers:
        way, span = f"a transfer from chip {each.source} to chip {each.destination}", count * (1 + (kind == "send"))
        closes = kind != "send" and count >= links.ring_chips and {each.source, each.destination} == {0, count - 1}
        require(
            0 <= each.destination < span and (abs(each.source - each.destination) == 1 or closes), f"{way} has no link"
        )
        require((each.source, each.block) in held, f"{way} sends a block that is not there")
        require(sums or not each.adds, f"{way} adds to a block")
        kept = held[each.destination, each.block] if each.adds else Counter()
        held[each.destination, each.block] = kept + held[each.source, each.block]
    for block in chips:
        wanted = Counter(chips if sums else [block])
        for chip in [block + count] if kind == "send" else chips:
            found = held.get((chip, block), Counter())
            wrong = (found - wanted) + (wanted - found)
            require(not wrong, f"block {block} on chip {chip} has not the share of chip {min(wrong, default=0)} once")
    findings.steps += len(design.transfers) + len(held)
    findings.prove("collectives: every partial result is combined exactly once, and every chip gets all of it")


def _check_tensors(design: Design, collective: Collective) -> None:
    shards = collective.chips if collective.kind == "all-gather" else 1
    if collective.kind == "all-gather":
        require(collective.run > 0 and not collective.size % (collective.run * shards), "the shards are not equal")
    if collective.kind == "all-reduce":
        require(OPS[collective.combiner].associates, f"'{collective.combiner}' cannot combine partial results")
    wanted = [
        ("x", collective.carried, collective.size // shards, "input"),
        ("y", collective.precision, collective.size, "output"),
    ]
    found = [(each.name, each.precision, each.size, each.role) for each in design.tensors]
    require(found == wanted and all(each.tier != "sram" for each in design.tensors), "a collective has other tensors")
