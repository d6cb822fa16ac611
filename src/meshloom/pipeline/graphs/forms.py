"""The ways in which a fused group may run on a chip, for the model to choose among."""

from collections.abc import Mapping, Sequence
from math import prod
from typing import NamedTuple

from meshloom.ir.graph import Graph, Operation
from meshloom.ir.tensor import Tensor
from meshloom.mapping.rdu.capacity import is_sketched
from meshloom.pipeline.families import family
from meshloom.pipeline.families.rdu import takes_rows
from meshloom.pipeline.graphs.residency import SRAM_SHARE
from meshloom.target.families import AnyTarget
from meshloom.target.rdu import Rdu
from meshloom.transform.iterators import rank
from meshloom.transform.lowering import CalleeForm
from meshloom.transform.splitting import by_blocks, by_channels, by_lines, split

CHUNKS = 2048, 16384
"""The fewest and the most points in one chunk of a split reduction: it pays for a tile, and fits in one."""
FEW_ROWS_SHARE = 0.25
"""A reduction is worth splitting if it has fewer rows than this share of the compute units."""
PIPELINED_ROWS = 32
"""A norm or a softmax with so many rows is faster as a pipeline of them than as loops."""
FEW_INSTANCES = 6
"""A window takes a memory unit for each tap of its image and of its filter. Where that leaves room for fewer instances,
the filter's are worth sparing."""
ABREAST = 4
"""The terms that a partial sum takes at once, so that its two passes keep up with a stream of 16-bit words."""


class GroupForm(NamedTuple):
    """A group, as it was fused or on other iterators, and the form to lower it to."""

    group: Graph
    form: CalleeForm


def variants(group: Graph, target: AnyTarget, is_model: bool = False) -> list[GroupForm]:
    """The first is the usual one. Only in a model may a group with no product be a pipeline of rows."""
    found = [GroupForm(group, form) for form in family(target).forms(group)]
    if isinstance(target, Rdu) and len(found) > 1 and found[-1].form == "loops":
        scarce = target.pmus < FEW_INSTANCES * 2 * group.operations[0].fold_size
        turned = by_channels(group, is_sketched(target)) if scarce or is_sketched(target) else None
        found[-1] = GroupForm(by_lines(group) or turned or group, "loops")
    if isinstance(target, Rdu) and found[0].form == "loops":
        if chunk := _chunk(group, target):
            found += (
                [GroupForm(spread, "loops")]
                if (spread := split(group, chunk, ABREAST if is_sketched(target) else 1))
                else []
            )
        elif is_model and not group.macs and _has_many_rows(group, target):
            found.append(GroupForm(group, "group"))
        elif is_sketched(target) and (blocks := by_blocks(group)):
            found.append(GroupForm(blocks, "loops"))
    return found


def _has_many_rows(group: Graph, target: Rdu) -> bool:
    """Whether it passes over rows that lie together, and has enough of them for its passes to overlap."""
    fold = next((each for each in group.operations if "reduce" in each.iterators), None)
    if not fold or fold.result_size < PIPELINED_ROWS or fold.fold_size < target.pcu.lanes:
        return False
    layouts = (layout for each in group.operations if each.sizes == fold.sizes for layout in each.layouts)
    return all(layout.axes[-1][0].stride in (0, 1) for layout in layouts) and takes_rows(group, target)


def is_norm_pipeline(variant: GroupForm) -> bool:
    """Whether it is a pipeline of rows with no product."""
    return variant.form == "group" and not variant.group.macs


def is_long_and_large(tensors: Mapping[str, Tensor], target: AnyTarget, copies: int, operation: Operation) -> bool:
    """Whether it is a reduction that will be split, of a tensor so large that no such `copies` fit the chip."""
    if not isinstance(target, Rdu) or operation.is_contraction or operation.fold_size <= CHUNKS[-1]:
        return False
    return copies * max((tensors[name].bytes for name in operation.sources), default=0) > SRAM_SHARE * target.sram_bytes


def last_is_best(offered: Sequence[GroupForm], target: AnyTarget) -> bool:
    """Whether a model's group need not be mapped in DRAM just to choose among its variants."""
    if not isinstance(target, Rdu) or len(offered) == 1:
        return False
    group = offered[0].group
    if is_norm_pipeline(offered[-1]):
        return True
    return _channels_are_last(group, target) if group.macs else _needs_split(group, target)


def _channels_are_last(group: Graph, target: Rdu) -> bool:
    """Whether a vector of its image holds one word of each of many products, which only loops can use at once."""
    first = group.operations[0]
    along = [axis for axis in range(rank(first)) if all(each.axes[axis][0].stride == 1 for each in first.layouts)]
    return len(group.nodes) > 1 and any(first.sizes[axis] >= target.pcu.lanes for axis in along)


def _needs_split(group: Graph, target: Rdu) -> bool:
    """Whether a reduction's tensors may stay on the chip, where only its split variant is quick: its rows are
    interleaved, so the instances of the whole one would each need all of a home."""
    first = next(each for each in group.operations if "reduce" in each.iterators)
    steps = [abs(digit.stride) for (digit,) in first.reads[0].layout.axes] if first.reads else []
    size = sum(tensor.bytes for tensor in group.tensors if tensor.role != "temporary")
    interleaved = 0 < max(steps[: rank(first)], default=0) < max(steps[rank(first) :], default=0)
    return interleaved and size <= SRAM_SHARE * target.sram_bytes


def _chunk(group: Graph, target: Rdu) -> int:
    """0 unless the group's rows are too few for the mesh or too long for a tile, and long enough that further
    configurations could pay."""
    reductions = [node for node in group.operations if "reduce" in node.iterators]
    if not reductions:
        return 0
    rows, columns = reductions[0].result_size, reductions[0].fold_size
    least, most = CHUNKS
    long = columns > target.pcu.lanes * target.reconfigure_cycles / 2 and columns > least
    if not long or (rows >= FEW_ROWS_SHARE * target.pcus and columns <= most):
        return 0
    return min(most, max(least, prod(reductions[0].sizes) // (2 * target.ag.count)))
