"""Gathers the engines that run one program into a kernel, with a launch for each NOC."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import product

from msgspec.structs import replace

from meshloom.design.design import Design, Phase, Stage
from meshloom.design.engines import EngineProgram, program_of
from meshloom.design.kernel import Kernel, KernelRole, Launch, LogicalCore
from meshloom.design.program import Signal, leaves
from meshloom.design.tensix import PRODUCT_ARGUMENTS, Fanout, Math, Movement, TilePreload
from meshloom.emit.metalium.compute import ComputePrinter
from meshloom.emit.metalium.movement import MovementPrinter, of_next_call, slot_of
from meshloom.emit.metalium.printer import check_names
from meshloom.emit.metalium.sweeps import SweepPrinter
from meshloom.ir.gemm import Gemm


def kernels(design: Design, scalars: Mapping[str, float]) -> tuple[Kernel, ...]:
    """Of a design with one phase. `scalars` are the values of its graph's, which become constants."""
    (phase,) = design.phases
    groups: dict[tuple[EngineProgram, tuple[object, ...]], list[Stage]] = defaultdict(list)
    for stage in phase.stages:
        opening = stage.program[0]
        engine = (opening.processor, *opening.arguments) if isinstance(opening, Movement) else ()
        groups[program_of(stage, phase), engine].append(stage)
    found: dict[str, Kernel] = {}
    for (program, moves), stages in groups.items():
        kernel = (_movement if moves else _compute)(program, stages, design, scalars)
        while kernel.name in found:
            kernel = replace(kernel, name=f"{kernel.name}_2")
        found[kernel.name] = kernel
    return tuple(found[name] for name in sorted(found))


def core_of(unit: int, design: Design) -> LogicalCore:
    y, x = divmod(design.phases[0].units[unit].site, design.target.mesh.cols)
    return x, y


def rectangles(cores: Iterable[LogicalCore]) -> tuple[tuple[LogicalCore, LogicalCore], ...]:
    """Covers the cores, each time with the largest rectangle that starts at the first one left."""
    left = set(cores)
    found = []
    while left:
        x, y = min(left, key=lambda core: core[::-1])
        sizes: list[tuple[int, int]] = []
        width = len(left)
        while width := next((n for n in range(width) if (x + n, y + len(sizes)) not in left), width):
            sizes.append((width, len(sizes) + 1))
        width, height = max(sizes, key=lambda size: size[0] * size[1])
        left -= set(product(range(x, x + width), range(y, y + height)))
        found.append(((x, y), (x + width - 1, y + height - 1)))
    return tuple(found)


def _compute(program: EngineProgram, stages: list[Stage], design: Design, scalars: Mapping[str, float]) -> Kernel:
    math, is_product = program.ops[0], isinstance(design.workload, Gemm)
    assert isinstance(math, Math)
    given = {
        core_of(each.units[0], design): dict(op.arguments) for each in stages if isinstance(op := each.program[0], Math)
    }
    names = tuple(next(iter(given.values())))
    check_names(names, ())
    printer = ComputePrinter(program, design) if is_product else SweepPrinter(program, design, scalars, names)
    role = KernelRole("compute", fidelity=math.fidelity, accumulator=math.accumulator)
    values = tuple((core, tuple(own[name] for name in names)) for core, own in given.items() if names)
    return Kernel(
        "compute", role, printer.print(), (Launch(None, rectangles(given), values),), printer.constants, names
    )


def _movement(program: EngineProgram, stages: list[Stage], design: Design, scalars: Mapping[str, float]) -> Kernel:
    """The source and every launch take their arguments from one table, so they cannot disagree on the order."""
    printer = MovementPrinter(program, design, scalars)
    by_noc: dict[int, dict[LogicalCore, tuple[int | str, ...]]] = defaultdict(dict)
    for stage in stages:
        opening = stage.program[0]
        assert isinstance(opening, Movement)
        engine, table = opening.processor, _arguments(stage, opening, printer.accessors, design)
        by_noc[opening.noc][core_of(stage.units[0], design)] = tuple(table.values())
    launches = tuple(Launch(noc, rectangles(cores), tuple(cores.items())) for noc, cores in sorted(by_noc.items()))
    name = ("writer" if printer.writes else "reader") + "_sender" * bool(printer.sent)
    role, names = KernelRole("movement", engine), tuple(table)
    return Kernel(
        name, role, printer.print(names, engine), launches, printer.constants, names, tuple(printer.accessors)
    )


def _arguments(stage: Stage, opening: Movement, accessors: dict[str, str], design: Design) -> dict[str, int | str]:
    table: dict[str, int | str] = {f"{name}_address": f"address:{tensor}" for tensor, name in accessors.items()}
    check_names(opening.arguments, PRODUCT_ARGUMENTS)
    table |= opening.arguments
    table |= _rectangle(opening.fanout)
    if (sender := _sender(stage, design.phases[0])) is not None:
        table |= _place("sender", core_of(sender, design))
    for op in (op for op in stage.program if isinstance(op, TilePreload)):
        slot, (rows, columns) = f"address:{of_next_call(slot_of(op.buffer))}", op.shape
        own: dict[str, int | str] = {
            "slot": slot,
            "first": op.first,
            "rows": rows,
            "cols": columns,
            **_rectangle(op.fanout),
        }
        table |= {f"next_{op.buffer}_{name}": value for name, value in own.items()}
    return table


def _rectangle(fanout: Fanout | None) -> dict[str, int | str]:
    if not fanout:
        return {}
    return {**_place("start", fanout.start), **_place("end", fanout.end), "num_dests": fanout.num_dests}


def _place(name: str, core: LogicalCore) -> dict[str, int | str]:
    return {f"{name}_x": f"x:{core[0]}", f"{name}_y": f"y:{core[1]}"}


def _sender(stage: Stage, phase: Phase) -> int | None:
    """The unit whose multicasts the stage receives."""
    for op in leaves(stage.program):
        if isinstance(op, Signal) and op.side == "credit" and not phase.channels[op.channel].buffers:
            return phase.stages[phase.channels[op.channel].writer].units[0]
    return None
