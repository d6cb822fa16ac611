"""A planted fault for each rule, and the words in which the certificate reports it."""

import msgspec
import pytest
from msgspec.structs import replace
from support.faults import put, walk
from support.trials import PRODUCTS, product

from meshloom.design.access import Access, Affine, Box, Pin, Range
from meshloom.design.blocks import Move, Multiplier, Product, StreamCells
from meshloom.design.cells import Cell, Immediate, Local
from meshloom.design.design import Buffer, Channel, Phase, Stage
from meshloom.design.netlist import Net, Route, Unit
from meshloom.design.program import Loop, Wait, When
from meshloom.ir.layout import Digit
from meshloom.ir.precision import Precision
from meshloom.ir.tensor import Tensor
from meshloom.ir.workload import Dataflow
from meshloom.target.base import FuncUnit
from meshloom.verify import certify


def first(kind, where=lambda record: True, **changes):
    """Changes the first such record. A change is a value, or a function of the record."""

    def plant(design):
        path, record = next(found for found in walk(design) if type(found[1]) is kind and where(found[1]))
        values = {field: change(record) if callable(change) else change for field, change in changes.items()}
        return put(design, path, replace(record, **values))

    return plant


def setting(key, value):
    return lambda design: put(design, key.split("."), value)


def together(*plants):
    def plant(design):
        for each in plants:
            design = each(design)
        return design

    return plant


def named(prefix):
    return lambda record: record.name.startswith(prefix)


def of(memory):
    return lambda record: getattr(record, "box", record).memory == memory


def shifted(memory, axis, by):
    def origin(box):
        return put(box.origin, (axis, "const"), box.origin[axis].const + by)

    return first(Box, of(memory), origin=origin)


def crowded(network):
    """Lays a second net along the route of another."""

    def nets(phase):
        return (*phase.nets, next(net for net in phase.nets if net.network == network and net.route.links))

    return first(Phase, nets=nets)


def longer(route):
    return len(route.links) > 1


def nested(depth):
    return lambda stage: stage.program if depth == 0 else (Loop(f"n{depth}", 1, nested(depth - 1)(stage)),)


def second_phase(**changes):
    """An idle phase after the first, with its units."""

    def plant(design):
        idle = replace(design.phases[0], **{"stages": (), "channels": (), **changes})
        return replace(design, phases=(design.phases[0], idle))

    return plant


def with_stage(copied):
    return first(Phase, stages=lambda phase: (*phase.stages, copied(phase)))


def loader_move(phase):
    return next(op for _, op in walk(phase) if isinstance(op, Move))


WELL_FORMED = [
    ("plain", setting("format", 99), "format is not"),
    ("plain", setting("phases", ()), "has no phase"),
    ("plain", first(Unit, site=10**6), "is on no site"),
    ("plain", first(Unit, site=10**30), "wider than 64 bits"),
    ("plain", first(Net, network="radio"), "network that the target lacks"),
    ("plain", first(Net, root=Pin(-1, 0)), "pin that does not exist"),
    ("plain", first(Buffer, depth=0), "impossible size"),
    ("plain", first(Buffer, named("A0"), name="B0.0"), "two buffers are named"),
    ("plain", first(Channel, readers=(99,)), "no stage"),
    ("plain", first(Channel, token=10**4), "net that does not exist"),
    ("plain", first(Wait, channel=99), "channel that does not exist"),
    ("plain", first(Wait, side="credit"), "acts as the writer"),
    ("plain", first(Box, memory="nowhere"), "'nowhere', which does not exist"),
    ("plain", first(Box, extent=(1, 1)), "not three axes"),
    ("plain", first(Box, of("A"), extent=(1, 1)), "another rank"),
    ("plain", first(Box, slot=Affine(0, (("z", 1),))), "counter 'z' outside its loop"),
    ("plain", first(Stage, program=nested(40)), "nests more than 32"),
    ("plain", first(Digit, lambda digit: digit.size == 40, stride=10**4), "runs outside its tensor"),
    ("panels", first(Loop, counter="q"), "loop of the same name"),
    ("epilogue", first(Cell, op="magic"), "unknown operation 'magic'"),
    ("epilogue", first(Cell, args=(Local(1), Local(1))), "value 1 before its unit has it"),
]

PLACED = [
    ("plain", first(Unit, site=1), "is a pcu on the site of a pmu"),
    ("plain", first(Phase, units=lambda phase: (*phase.units, phase.units[0])), "share site"),
    ("plain", lambda design: setting("options.reserved", (design.phases[0].units[0].site,))(design), "is reserved"),
    ("plain", first(Net, route=None), "has no route"),
    ("plain", first(Route, entry=-1), "its root does not touch"),
    ("plain", first(Route, longer, links=lambda route: route.links[::-1]), "before it gets there"),
    ("plain", first(Route, longer, links=lambda route: route.links[:-1]), "does not reach unit"),
    ("plain", first(Route, longer, links=lambda route: (*route.links, route.links[0][::-1])), "is not a tree"),
    ("plain", first(Route, links=lambda route: (*route.links, (route.entry, 999))), "link that the target lacks"),
    ("plain", first(Route, exits=()), "one exit for each leaf"),
    ("plain", together(crowded("vector"), setting("target.links.vector", 1)), "vector nets, over 1"),
    ("plain", together(crowded("scalar"), setting("target.links.scalar", 1)), "scalar nets, over 1"),
    ("plain", setting("target.pcu.vector_in", 1), "past the 1 vector inputs"),
    ("plain", first(Phase, nets=lambda phase: (*phase.nets, phase.nets[0])), "share a vector input"),
]

LEGAL = [
    ("plain", setting("target.precisions", (Precision.Int32,)), "lacks Precision(Fp32)"),
    ("plain", setting("target.dataflows", ()), "needs Dataflow(OutputStationary)"),
    ("plain", first(Product, dataflow=Dataflow.Reduction), "sums at once in a reduction"),
    ("plain", first(Product, accumulator=Precision.Bf16), "accumulates in bf16, and not in fp32"),
    ("plain", first(Product, lanes=(4, 4, 4)), "needs 64 lanes for an accumulator, and has 16"),
    ("plain", setting("target.pcu.registers", 2), "registers for a multiplier"),
    ("plain", first(Move, lanes=17), "needs 17 lanes for a move"),
    ("plain", first(Buffer, depth=10**5), "over its 256 KiB"),
    ("plain", first(Buffer, units=(0,)), "is not in memory units"),
    (
        "plain",
        first(Buffer, units=lambda buffer: (buffer.units[0] + 1, *buffer.units)),
        "no net from each of its units",
    ),
    ("plain", first(Buffer, units=lambda buffer: (buffer.units[0] + 1,)), "from other than the last of its units"),
    (
        "plain",
        first(Buffer, named("C"), units=lambda buffer: (buffer.units[0] - 2,)),
        "does not reach all of its units",
    ),
    ("plain", first(Box, of("A"), extent=(1, 2**40, 70)), "larger than its tensor and the whole chip"),
    ("plain", first(Access, of("A"), pin=Pin(0, 0)), "without an address generator"),
    ("plain", setting("target.pmu.banks", 8), "over its 8 banks"),
    ("plain", setting("target.dram.gib", 1e-6), "over its 1e-06 GiB"),
    ("plain", first(Tensor, tier="hbm"), "'hbm', which the target lacks"),
    ("plain", first(Tensor, tier="sram"), "which its buffers contradict"),
    ("plain", first(Multiplier, unit=1), "is configured for 2 jobs"),
    ("plain", lambda d: first(Multiplier, unit=d.phases[0].buffers[0].units[0])(d), "cannot compute or accumulate"),
    ("plain", first(Product, reads=lambda op: (*op.reads, op.reads[0])), "drives one output with two reads"),
    (
        "plain",
        with_stage(
            lambda phase: replace(phase.stages[1], program=(Loop("p", 1, (Loop("t", 1, (loader_move(phase),)),)),))
        ),
        "another stage uses",
    ),
    ("plain", with_stage(lambda phase: Stage("again", "pcu", 0, (0,), ())), "is in 2 stages"),
    ("plain", lambda d: first(Access, of("C"), pin=loader_move(d.phases[0]).reads[0].pin)(d), "streams the other way"),
    ("plain", first(Channel, token=None), "have no net"),
    ("plain", first(Channel, token=0), "not on the scalar network"),
    ("plain", first(Channel, token=lambda c: c.credit, credit=lambda c: c.token), "runs the wrong way"),
    ("plain", first(Channel, credit=lambda c: c.token), "carries 2 kinds of signal"),
    ("plain", lambda d: first(Channel, token=d.phases[0].channels[1].token)(d), "does not reach the writer"),
    ("split", setting("target.pcu.stages", 4), "needs 5 stages for a multiplier, and has 4"),
    ("split", setting("target.pcu.lanes", 2), "lanes for a stream of A"),
    ("panels", setting("target.pcu.counters", 2), "counters, and has 2"),
    ("spilled", first(Product, drain=Range("q", 3, 4)), "of sums in an accumulator"),
    ("epilogue", first(Cell, lambda cell: cell.stage, stage=7, time=7), "needs 8 stages for its cells"),
    ("epilogue", first(Cell, lambda cell: cell.stage, stage=0, time=0), "stages before cell 1"),
    ("epilogue", first(StreamCells, width=64), "lanes for its cells"),
    ("epilogue", setting("target.pcu.registers", 1), "registers for its cells"),
    (
        "epilogue",
        together(first(Cell, op="fdiv"), setting("target.funcs", dict.fromkeys(["FAdd", "FCmp"], FuncUnit(1)))),
        "Func(FDiv)",
    ),
    ("systolic", setting("target.pcu.systolic", False), "lanes for an accumulator"),
    ("systolic", together(first(Product, lanes=(2, 2, 2)), first(Buffer, banking=(1, 1))), "is not banked"),
    ("systolic", first(Product, dataflow=Dataflow.WeightStationary), "no way round for its sums"),
    ("on chip", first(Buffer, lambda buffer: buffer.name == "A", shape=(2, 2)), "does not fit the buffer"),
    ("on chip", second_phase(buffers=()), "does not keep its memory units"),
    ("on chip", setting("options.sites", {"A": (999,)}), "not on the sites that the options ask for"),
    ("on chip", setting("options.tier", {"B": "sram"}), "the options ask for sram"),
    ("plain", setting("options.dataflow", Dataflow.Reduction), "option dataflow"),
    ("plain", setting("options.lanes", 8), "option lanes"),
    ("panels", setting("options.par", 5), "option par"),
    ("panels", setting("options.tile", (2,)), "option tile"),
    ("panels", setting("options.tile_k", 8), "option tile_k"),
    ("split", setting("options.ordered_floats", True), "option ordered_floats"),
]


def is_loader(loop):
    return any(isinstance(op, Move) for op in loop.body)


def reordered(*order):
    return first(Loop, is_loader, body=lambda loop: tuple(loop.body[index] for index in order))


LIVE = [
    ("short", first(Channel, credits=0), "deadlock: "),
    ("short", first(Channel, credits=99), "overrun: channel"),
    ("short", first(Buffer, depth=1), "overrun: channel"),
    ("short", first(Loop, is_loader, count=2), "is given 2 tokens, but stage 'multiply' takes 3"),
    (
        "short",
        first(Loop, body=lambda loop: (*loop.body[:4], *loop.body[4:], When(Range("q", 2, 3), loop.body[4:6]))),
        "gives 4 credits",
    ),
    ("short", reordered(1, 0, 2), "for which it holds no credit"),
    ("short", reordered(0, 2, 1), "for which it holds no credit"),
    ("short", reordered(2, 0), "before it has waited"),
    ("short", first(Box, slot=lambda box: replace(box.slot, const=1)), "for which it holds no token"),
    ("short", first(Channel, buffers=()), "no channel orders"),
    ("short", shifted("A0.0", 1, 1), "outside its bounds"),
    ("panels", first(When, range=lambda when: replace(when.range, start=1, stop=2)), "holds no token"),
    ("panels", first(Channel, lambda channel: channel.credits > 4, credits=2), "deadlock: "),
]


COVERED = [
    ("plain", first(Tensor, shape=(70, 40)), "no input tensor A"),
    ("plain", setting("workload.transpose_a", True), "no input tensor A"),
    ("plain", first(Digit, lambda digit: digit.size == 70, stride=0), "not an operand as the workload lays it out"),
    ("plain", first(Box, of("A"), memory="B"), "something other than A by B"),
    ("plain", first(Box, of("C"), memory="B"), "writes 'B'"),
    ("plain", shifted("A", 1, 1), "out of place"),
    ("plain", shifted("C", 2, 1), "out of place"),
    ("plain", shifted("A", 2, 1), "pairs A and B at different k"),
    ("plain", shifted("A", 0, 1), "different batches"),
    ("plain", first(Buffer, precision=Precision.Bf16), "values as bf16"),
    ("plain", first(Multiplier, a=lambda unit: (2,) * len(unit.a), b=lambda unit: (0,) * len(unit.b)), "multiplies"),
    ("plain", first(Multiplier, a=(7,)), "sends nothing to input 7"),
    ("plain", first(Access, lambda access: any(access.offset), offset=(0, 0, 0)), "out of place"),
    ("plain", first(Access, lambda access: any(access.offset), offset=(0, 999, 0)), "overhangs the arriving block"),
    ("plain", first(Product, writes=lambda op: op.writes[1:]), "written 0 times for one block"),
    ("plain", first(Product, writes=lambda op: (*op.writes, op.writes[0])), "written 2 times for one block"),
    (
        "plain",
        first(Move, lambda move: of("C")(move.writes[0]), writes=lambda move: move.writes * 2),
        "C[0, 0, 0] is written 2",
    ),
    ("short", first(Product, skip=17), "take k = 0 0 times"),
    ("short", first(Product, short=Range("q", 0, 2)), "take k = 16 0 times"),
    ("split", first(Multiplier, lambda unit: unit.addend is not None, addend=None), "take k = 0 0 times"),
    ("spilled", first(Multiplier, addend=None), "lack their earlier iterations"),
    (
        "spilled",
        first(Access, lambda access: access.when == Range("q", 0, 3), when=Range("q", 0, 2)),
        "just what it reads back",
    ),
    ("spilled", first(Buffer, named("sum"), precision=Precision.Bf16), "values as bf16"),
    ("epilogue", first(Cell, op="fsub"), "another value than the workload's"),
    (
        "epilogue",
        first(Cell, lambda cell: cell.stage, args=(Local(0), Immediate(1.0))),
        "another value than the workload's",
    ),
    ("epilogue", shifted("bias", 2, 1), "combines different elements"),
]

FAULTS = [*WELL_FORMED, *PLACED, *LEGAL, *LIVE, *COVERED]


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_mapped_product_is_proved(name):
    design = product(name)
    certificate = certify(msgspec.json.decode(msgspec.json.encode(design), type=type(design)))
    assert (certificate.verdict, certificate.rechecked, certificate.failures) == ("proved", True, ())
    assert {claim.split(":")[0] for claim in certificate.proves} - {"ports"} == {"legality", "liveness", "coverage"}


@pytest.mark.parametrize(("name", "plant", "words"), FAULTS, ids=[words for _, _, words in FAULTS])
def test_a_planted_fault_is_refuted(name, plant, words):
    certificate = certify(plant(product(name)))
    assert (certificate.verdict, certificate.rechecked) == ("refuted", False)
    assert any(words in failure for failure in certificate.failures), certificate.failures


def test_what_cannot_be_decided_is_unknown():
    certificate = certify(
        first(Access, lambda access: access.when == Range("q", 1, 4), when=Range("q", 2, 4))(product("spilled"))
    )
    assert (certificate.verdict, certificate.rechecked) == ("unknown", False)
    assert certificate.failures[0].startswith("unknown: stage 'multiply' reads 'sum0.0' back")
