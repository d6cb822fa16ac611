"""The ways in which a fused group may run on a chip, for the model to choose among."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from meshloom.ir.graph import Graph, Operation
from meshloom.ir.tensor import Tensor
from meshloom.pipeline.families import family
from meshloom.pipeline.families.rdu import takes_rows
from meshloom.pipeline.graphs.home_choice import SRAM_SHARE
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
MANY_STREAMS = 4
"""Where fewer streams fill the DRAM, a reduction gains nothing by taking more words a cycle."""
MOST_PARTS = 4096
"""Partial results go through DRAM."""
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
        found[-1] = GroupForm(by_lines(group) or by_channels(group) or group, "loops")
    if isinstance(target, Rdu) and found[0].form == "loops":
        has_streams, spread = target.filling_streams() >= MANY_STREAMS, None
        if chunk := _chunk(group, target, has_streams):
            spread = split(group, chunk, ABREAST if has_streams else 1)
        elif is_model and not group.macs and _has_many_rows(group, target):
            found.append(GroupForm(group, "group"))
        elif has_streams:
            spread = by_blocks(group)
        found += [GroupForm(spread, "loops")] if spread else []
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
    size = sum(tensor.bytes for tensor in group.tensors if tensor.role != "temporary")
    return _is_interleaved(first) and size <= SRAM_SHARE * target.sram_bytes


def _is_interleaved(reduction: Operation) -> bool:
    steps = [abs(digit.stride) for (digit,) in reduction.reads[0].layout.axes] if reduction.reads else []
    return 0 < max(steps[: rank(reduction)], default=0) < max(steps[rank(reduction) :], default=0)


def _chunk(group: Graph, target: Rdu, has_streams: bool) -> int:
    """0 unless the group's rows are too few for the mesh, too long for a tile, or interleaved in a norm, and long
    enough that further configurations could pay."""
    reductions = [node for node in group.operations if "reduce" in node.iterators]
    if not reductions:
        return 0
    rows, columns = reductions[0].result_size, reductions[0].fold_size
    least, most = CHUNKS
    chunk = min(most, max(least, rows * columns // (2 * target.ag.count)))
    long = columns > target.pcu.lanes * target.reconfigure_cycles / 2 and columns > least
    if has_streams and _is_interleaved(reductions[0]):
        is_norm = group.operations[-1].result_size == rows * columns
        if long or (is_norm and rows * columns > 12 * target.pcu.lanes * target.reconfigure_cycles):
            return min(4 * most, max(chunk, rows * rows * columns // MOST_PARTS))
    return chunk if long and (rows < FEW_ROWS_SHARE * target.pcus or columns > most) else 0
