"""What moves and block products ask of compute units: lanes, stages, registers, counters and capabilities."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache
from math import prod

from meshloom.design.access import Box
from meshloom.design.blocks import Move, Multiplier, Product
from meshloom.design.design import Phase
from meshloom.ir.ops import OPS
from meshloom.ir.precision import Precision
from meshloom.ir.workload import Dataflow
from meshloom.target.capability import Capability, for_operation
from meshloom.target.rdu import Rdu
from meshloom.verify.findings import Findings
from meshloom.verify.iteration_domain import Domain, Leaf, accesses
from meshloom.verify.legality import stream_cells
from meshloom.verify.legality.memory import Memories, stream_shapes
from meshloom.verify.legality.stream_cells import ResourceUse

BlockShape = tuple[int, ...]


def check(phase: Phase, programs: list[list[Leaf]], memories: Memories, target: Rdu, findings: Findings) -> None:
    jobs: list[int] = []
    for stage, program in zip(phase.stages, programs, strict=True):
        name = f"stage '{stage.name}'"
        paths = [op.through for op, _, _ in program if isinstance(op, Move) and op.through]
        for path in {(each.cells, each.sends, each.width): each for each in paths}.values():
            jobs += path.units
            operations = [for_operation(cell.op) for cell in path.cells if cell.op in OPS]
            _check_needs(name, stream_cells.demands(path, target), operations, target, findings)
        grids = {(op.multipliers, op.lanes, op.dataflow) for op, _, _ in program if isinstance(op, Product)}
        jobs += (unit.unit for multipliers, _, _ in grids for unit in multipliers)
        for op, _, domain in program:
            demands: list[ResourceUse] = [("counters", _counters(domain), target.pcu.counters)]
            needs: list[Capability] = []
            if isinstance(op, Move):
                demands += _move(op, memories, target)
            elif isinstance(op, Product):
                operands = _operand_formats(op, phase, memories)
                demands += _product(op, operands, phase, target)
                needs += [Capability("Precision", each) for each in operands]
                if op.accumulator.bits == 64:
                    needs.append(Capability("Precision", op.accumulator))
                needs.append(Capability("Dataflow", op.dataflow.name))
                if op.dataflow is Dataflow.WeightStationary:
                    findings.check(_spills(op), f"{name} keeps its weights still, and has no way round for its sums")
            _check_needs(name, demands, needs, target, findings)
    for number, uses in Counter(jobs).items():
        unit = phase.units[number]
        findings.check(unit.kind == "pcu", f"unit '{unit.name}' is a {unit.kind}, which cannot compute or accumulate")
        findings.check(uses == 1, f"unit '{unit.name}' is configured for {uses} jobs")


@lru_cache(maxsize=1024)
def _counters(domain: Domain) -> int:
    return sum(axis.size > 1 for axis in domain)


def _check_needs(
    name: str, demands: Iterable[ResourceUse], needs: list[Capability], target: Rdu, findings: Findings
) -> None:
    for resource, needed, available in demands:
        findings.check(needed <= available, f"{name} needs {needed} {resource}, and has {available}")
    for capability in needs:
        findings.check(capability.held_by(target), f"{name} needs {capability}, which the target lacks")


def _move(move: Move, memories: Memories, target: Rdu) -> Iterator[ResourceUse]:
    widest = max((memories[access.box.memory].precision for access, _ in accesses(move)), key=lambda each: each.bits)
    yield "lanes for a move", move.lanes, target.lanes(widest)
    if through := move.through:
        yield "lanes for its cells", move.lanes, target.lanes(Precision(f"int{through.width}"))
        yield "bits for an integer", widest.bits, through.width


def _operand_formats(product: Product, phase: Phase, memories: Memories) -> list[Precision]:
    """The widest format that reaches an A port, and a B port."""
    found = list(stream_boxes(product, phase))
    sides = ({memories[box.memory].precision for each in found for box in each[side]} for side in (0, 1))
    return [max(side, key=lambda each: (each.bits, each), default=product.accumulator) for side in sides]


def _product(product: Product, operands: list[Precision], phase: Phase, target: Rdu) -> Iterator[ResourceUse]:
    m, n, k = product.lanes
    vector = min(map(target.lanes, operands))
    for name, shape, precision in zip("AB", stream_shapes(product), operands, strict=True):
        yield f"lanes for a stream of {name}", prod(shape), target.lanes(precision)
    if not target.pcu.systolic and product.dataflow is not Dataflow.WeightStationary:
        yield "lanes for an accumulator", m * n * k, vector
    if product.drain is not None:
        yield from _held_sums(product, phase)
    for unit in {(len(u.a), len(u.b), u.addend is None): u for u in product.multipliers}.values():
        accumulators = len(unit.a) * len(unit.b)
        if product.dataflow is Dataflow.Reduction:
            yield "sums at once in a reduction", accumulators * m * n, 1
        if product.dataflow is Dataflow.WeightStationary:
            yield "rows at once past stationary weights", accumulators * m, 1
        yield "stages for a multiplier", _stages(product, unit, vector), target.pcu.stages
        yield (
            "registers for a multiplier",
            len(unit.a) + len(unit.b) + (unit.addend is not None) + 1,
            target.pcu.registers,
        )


def _spills(product: Product) -> bool:
    written = {write.box.memory for write in product.writes}
    spilled = sum(read.box.memory in written for read in product.reads)
    return spilled == len(product.multipliers) and all(unit.addend is not None for unit in product.multipliers)


def _stages(product: Product, unit: Multiplier, vector: int) -> int:
    """A stage for each vector of multiply-adds, a tree to sum the lanes along k, and a stage to add the addend.

    With stationary weights the partial sums pass down the stages, starting from the addend, so there is no tree.
    """
    multiplying = len(unit.a) * len(unit.b) * -(-prod(product.lanes) // vector)
    if product.dataflow is Dataflow.WeightStationary:
        return max(multiplying, product.lanes[2])
    return multiplying + (product.lanes[2] - 1).bit_length() + (unit.addend is not None)


def _held_sums(product: Product, phase: Phase) -> Iterator[ResourceUse]:
    """Sums that stay in the accumulators are those of one pass."""
    blocks = list(stream_extents(product, phase))
    yield "rows of sums in an accumulator", max((a[1] for each, _ in blocks for a in each), default=0), product.lanes[0]
    yield (
        "columns of sums in an accumulator",
        max((b[2] for _, each in blocks for b in each), default=0),
        product.lanes[1],
    )


def stream_extents(product: Product, phase: Phase) -> Iterator[tuple[list[BlockShape], list[BlockShape]]]:
    return (([box.extent for box in a], [box.extent for box in b]) for a, b in stream_boxes(product, phase))


def stream_boxes(product: Product, phase: Phase) -> Iterator[tuple[list[Box], list[Box]]]:
    """The boxes that reach each multiplier's A ports and B ports."""
    boxes = {read.pin: read.box for read in product.reads}
    arriving = {
        (leaf.unit, leaf.port): boxes[net.root]
        for net in phase.nets
        if net.network == "vector" and net.root in boxes
        for leaf in net.leaves
    }
    for unit in product.multipliers:
        a, b = (
            [arriving[key] for port in ports if (key := (unit.unit, port)) in arriving] for ports in (unit.a, unit.b)
        )
        yield a, b
