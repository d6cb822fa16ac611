"""Parts that share a phase fit the chip together, and each starts only once the one before it has finished."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby, pairwise

from msgspec.structs import replace

from meshloom.design.access import Pin
from meshloom.design.blocks import Move
from meshloom.design.cells import Compute
from meshloom.design.design import Design, Phase, Stage
from meshloom.design.netlist import Net, Unit
from meshloom.design.program import Signal, Wait, leaves
from meshloom.design.shared_phase import Barrier, SharedPhase
from meshloom.ir.tensor import Tensor
from meshloom.target.rdu import Rdu
from meshloom.verify import netlist
from meshloom.verify.findings import Findings, blaming, require
from meshloom.verify.iteration_domain import accesses


def check(design: Design, findings: Findings) -> None:
    """A part reaches tensors through its address generators and its homes, so it is enough that those keep the
    order."""
    require(isinstance(design.target, Rdu) and design.options.chips == 1, "only one RDU's calls can share a phase")
    ends = [0, *(end for each in design.shared for end in (each.first, each.first + each.calls)), len(design.order)]
    require(all(a <= b for a, b in pairwise(ends)), "a call is in two shared phases, or is not one of the design's")
    for shared in design.shared:
        with blaming(f"in the phase that call {shared.first} starts,"):
            _check_phase(design, shared, findings)
    findings.prove("shared phases: their parts fit the chip together, and a barrier holds each back until its turn")


def _check_phase(design: Design, shared: SharedPhase, findings: Findings) -> None:
    order = design.order[shared.first : shared.first + shared.calls]
    turns = [(part, len(list(calls))) for part, calls in groupby(order)]
    parts = [design.parts[number] for number in dict.fromkeys(order)]
    period = [part for part, repeats in turns[: len(parts)] for _ in range(repeats)]
    require(all(part == period[at % len(period)] for at, part in enumerate(order)), "the parts run in no fixed cycle")
    require(len(shared.barriers) == min(len(turns) - 1, len(parts)), "there is not one barrier between each two parts")
    for part in parts:
        require(len(part.phases) == 1 and not part.parts, f"{part.workload.name} is not of one phase")
        returns = any(isinstance(op, Compute) and op.outputs for op in part.phases[0].ops)
        require(not returns, f"{part.workload.name} leaves the host a scalar, which no barrier hands on")
    for number, barrier in enumerate(shared.barriers):
        _check_barrier(barrier, shared.units, parts[number], parts[(number + 1) % len(parts)])
    netlist.check(replace(design, phases=(_together(parts, shared),)), findings)


def _check_barrier(barrier: Barrier, units: Sequence[Unit], before: Design, after: Design) -> None:
    """Once all of a part's results have landed, nothing that it still reads can matter."""
    arrive, release = barrier.arrive, barrier.release
    require(arrive.join and not release.join, f"'{arrive.name}' is no join, or '{release.name}' is one")
    require(arrive.root.unit == release.root.unit, f"'{arrive.name}' and '{release.name}' do not meet")
    require(units[arrive.root.unit].kind == "pcu", f"'{arrive.name}' does not end at a compute unit")
    for net, part in ((arrive, before), (release, after)):
        (phase,), reached = part.phases, {units[leaf.unit] for leaf in net.leaves}
        own = {number for number, unit in enumerate(phase.units) if unit in reached}
        is_whole = all(number in own for number, unit in enumerate(phase.units) if unit.kind == "ag")
        exact = is_whole and len(own) == len(reached) and net.network == "scalar"
        require(exact, f"'{net.name}' is not a scalar net to just the address generators and stages of {phase.name}")
        if net is arrive:
            waits = _homes(part, lambda tensor: tensor.goes_out) <= own
            require(waits, f"'{net.name}' does not wait for each home that {phase.name} writes")
        for stage in _at_homes(part) if net is release else ():
            require(not own.isdisjoint(stage.units), f"'{net.name}' does not hold back stage '{stage.name}'")


def _homes(part: Design, chosen: Callable[[Tensor], bool]) -> set[int]:
    names = {tensor.name for tensor in part.tensors if chosen(tensor)}
    return {unit for buffer in part.phases[0].buffers if buffer.name in names for unit in buffer.units}


def _is_argument(tensor: Tensor) -> bool:
    return tensor.role != "temporary"


def _at_homes(part: Design) -> Iterator[Stage]:
    """The stages that may read or write the home of an argument. Any that has such a unit may, unless it only moves
    other memories."""
    (phase,), homes = part.phases, _homes(part, _is_argument)
    names = {tensor.name for tensor in part.tensors if _is_argument(tensor) and tensor.tier == "sram"}
    names |= {name for name, window in phase.windows.items() if window.tensor in names}
    for stage in phase.stages:
        ops = [op for op in leaves(stage.program) if not isinstance(op, Wait | Signal)]
        moves = any(access.box.memory in names for op in ops for access, _ in accesses(op))
        if moves or (not homes.isdisjoint(stage.units) and not all(isinstance(op, Move) for op in ops)):
            yield stage


def _together(parts: Sequence[Design], shared: SharedPhase) -> Phase:
    """All the units and nets of the configuration. Parts may have the same unit for their homes, and each part's ports
    on it then follow those of the parts before. The barriers' leaves are the parts' own units."""
    units, nets, homes = list[Unit](), list[Net](), dict[int, int]()
    known, ports = dict[Unit, int](), Counter[tuple[int, str, bool]]()

    def add(own: Sequence[Net], numbers: Sequence[int], first: Mapping[tuple[int, str, bool], int]) -> None:
        for net in own:
            pins = []
            for pin, is_output in ((net.root, not net.join), *((leaf, net.join) for leaf in net.leaves)):
                key = numbers[pin.unit], net.network, is_output
                pins.append(Pin(key[0], port := pin.port + first.get(key, 0)))
                ports[key] = max(ports.get(key, 0), port + 1)
            nets.append(replace(net, root=pins[0], leaves=tuple(pins[1:])))

    for part in parts:
        (phase,), own, numbers = part.phases, _homes(part, _is_argument), []
        for number, unit in enumerate(phase.units):
            numbers.append(homes.setdefault(unit.site, len(units)) if number in own else len(units))
            units += [unit] * (numbers[-1] == len(units))
            known[unit] = numbers[-1]
        add(phase.nets, numbers, dict(ports))
    numbers = []
    for unit in shared.units:
        numbers.append(known.get(unit, len(units)))
        units += [unit] * (unit not in known)
    add([net for barrier in shared.barriers for net in (barrier.arrive, barrier.release)], numbers, {})
    return Phase("the shared phase", tuple(units), tuple(nets), (), (), (), ())
