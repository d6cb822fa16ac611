"""Each preloaded buffer starts with its first block on every core, in room that nothing else has for both calls."""

from collections.abc import Iterator, Mapping
from itertools import combinations, product
from typing import NamedTuple

from meshloom.design.design import Design, Phase
from meshloom.design.engines import ports_of, preloaded, preloads, slots_bytes
from meshloom.design.program import counted
from meshloom.design.tensix import Pair, TilePreload
from meshloom.design.tensix_groups import Gather
from meshloom.design.tensix_storage import slot_tiles
from meshloom.ir.graph import Call
from meshloom.verify.findings import Refuted, blaming, require
from meshloom.verify.tensix.cores import opening


class RowPages(NamedTuple):
    """A row of a slot starts with `length` pages of a tensor, from the `first` on."""

    tensor: str
    first: int
    length: int


RowPlace = tuple[int, str, int]
"""A site, a buffer, and a row of its first slot."""


def check_preloaded(design: Design, places: list[dict[str, range]], tensors: list[list[range]]) -> None:
    """For each call, `places` has the bytes of the arena that its preloaded buffers take, and `tensors` those of the
    tensors that are there."""
    calls, roles, proved = design.calls, {each.name: each.role for each in design.tensors}, set[tuple[int, int]]()
    require(
        not any(map(preloaded, calls[0][1].running_phases)),
        f"'{calls[0][0].name}' expects weights that no call has loaded",
    )
    require(not any(map(preloads, calls[-1][1].running_phases)), f"'{calls[-1][0].name}' loads weights for no call")
    for at in range(1, len(calls)):
        (_, courier), (call, user) = calls[at - 1 : at + 1]
        with blaming(f"before '{call.name}'"):
            if (key := (design.order[at - 1], design.order[at])) not in proved:
                _check_blocks(courier, user)
                proved.add(key)
            if places[at]:
                _check_weights(call, user.phases[0], roles)
                require(tensors[at - 1] and tensors[at], "weights are left in an arena that is not kept")
            taken = [*tensors[at - 1], *tensors[at], *places[at - 1].values()]
            for one, other in (*product(places[at].values(), taken), *combinations(places[at].values(), 2)):
                require(one.stop <= other.start or other.stop <= one.start, "a preload overwrites what is in use")
            for buffer in (each for phase in user.phases for each in phase.buffers if each.name in preloaded(phase)):
                require(
                    len(places[at].get(buffer.name, ())) == slots_bytes(buffer), f"buffer '{buffer.name}' has no room"
                )


def _check_weights(call: Call, phase: Phase, roles: Mapping[str, str]) -> None:
    for op in (op for op in phase.ops if isinstance(op, Gather) and op.preloaded) if preloaded(phase) else ():
        require(roles[name := call.reads[op.window.tensor]] == "input", f"'{name}' is loaded while it may be written")


def _check_blocks(courier: Design, user: Design) -> None:
    nested = (phase for part in (*courier.parts, *user.parts) for phase in part.running_phases)
    require(not any(preloads(phase) or preloaded(phase) for phase in nested), "a call within a call has preloads")
    wanted = dict(each for phase in user.phases for each in _first_blocks(phase))
    for phase in courier.phases:
        for stage, op in preloads(phase):
            _check_slot(op, user)
            sites = _reached(op, phase.units[stage.units[0]].site, opening(stage).noc, courier)
            for site, row in product(sites, range(op.shape[0])):
                given = RowPages(op.tensor, op.first + row * op.pitch, op.shape[1])
                if wanted.pop((site, op.buffer, op.top + row), None) != given:
                    raise Refuted(f"buffer '{op.buffer}' is preloaded twice, or with other pages, on site {site}")
    for site, buffer, row in wanted:
        raise Refuted(f"row {row} of buffer '{buffer}' is not preloaded on site {site}")


def _check_slot(op: TilePreload, user: Design) -> None:
    slots = {b.name: (b.precision, slot_tiles(b.shape)) for phase in user.phases for b in phase.buffers}
    require(
        slots.get(op.buffer) == (op.precision, op.slot) and min(op.shape) > 0,
        f"a preload misreads the slots of buffer '{op.buffer}'",
    )


def _reached(op: TilePreload, site: int, noc: int, courier: Design) -> list[int]:
    if not op.fanout:
        return [site]
    mesh, corners = courier.target.mesh, (op.fanout.start, op.fanout.end)
    require(all(0 <= x < mesh.cols and 0 <= y < mesh.rows for x, y in corners), "a preload goes outside the mesh")
    others = [each for each in op.fanout.sites(mesh.cols, noc) if each != site]
    require(0 < op.fanout.num_dests == len(others), f"a preload's corners or num_dests do not suit NOC {noc}")
    return [site, *others]


def _first_blocks(phase: Phase) -> Iterator[tuple[RowPlace, RowPages]]:
    """A core that receives a buffer's blocks needs its sender's first."""
    names = preloaded(phase).keys()
    for number, stage in enumerate(phase.stages if names else ()):
        gathers = [(op, counts) for op, counts in counted(stage.program, {}) if isinstance(op, Gather) and op.preloaded]
        ports = ports_of(stage, phase) if gathers else {}
        for op, counts in gathers:
            sent = (phase.channels[n] for n, port in ports.items() if port.remote and port.buffer == op.buffer)
            ends = (number, *(reader for channel in sent for reader in channel.readers))
            (slot,) = (slot_tiles(each.shape) for each in phase.buffers if each.name == op.buffer)
            rows = _first_block(op, dict.fromkeys(counts, 0) | opening(stage).arguments, slot)
            for site in (phase.units[phase.stages[end].units[0]].site for end in ends):
                yield from (((site, op.buffer, row), pages) for row, pages in enumerate(rows))


def _first_block(op: Gather, values: dict[str, int], slot: Pair) -> list[RowPages]:
    """Its rows, short of the window's end."""
    first, pitch, shape = op.window.offset, 0, [1, 1]
    for number, (axis, size, origin) in enumerate(zip(op.window.axes, op.window.shape, op.origin, strict=True)):
        index = origin.at(values)
        if number in (op.rows, op.columns):
            side = int(number == op.columns)
            require(len(axis) == 1, f"the first block of buffer '{op.buffer}' is not evenly spaced")
            index *= slot[side]
            shape[side] = min(slot[side], size - index)
            pitch = axis[0].stride if not side else pitch
        if index >= size:
            return []
        for digit in reversed(axis):
            first, index = first + index % digit.size * digit.stride, index // digit.size
    return [RowPages(op.window.tensor, first + row * pitch, shape[1]) for row in range(shape[0])]
